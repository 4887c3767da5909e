"""The update of NAF: Q-learning with a normalised advantage function (Gu et al. 2016).

One network gives the state's value ``V``, the best action ``mu``, and the entries of a triangular matrix ``L``.
Then ``Q(s, a) = V - 1/2 (a - mu)' L L' (a - mu)``, so the maximum over continuous actions is simply ``V``.
"""

import numpy as np
import torch as th

from sb3_ext import losses
from sb3_ext.fused import operators
from sb3_ext.fused.engine import Loss
from sb3_ext.policies.return_scale import V_MIN
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.base import Clock, Rule, Update, summary
from sb3_ext.rules.cloning import cloning_loss
from sb3_ext.utils.type_aliases import Tensors

# Early on, `mu` is apt to stick at a bound, where its tanh has no gradient. So the tanh's slope gets a floor, which
# falls linearly from 1 at a rate that would reach 0 after this many updates. Found by trial.
_RECOVERY_UPDATES = 20_000
# The floor stops falling here. If it stayed high, noisy targets would keep `mu` away from the bounds.
_FINAL_SLOPE_FLOOR = 0.1


class NAFRule(Rule):
    """The update rule of NAF."""

    network_names = ("q_net",)

    def forward(self, observations: Tensors) -> th.Tensor:
        """Return the best actions, ``(B, D)`` in [-1, 1]."""
        _, mu, _ = self.policy.q_net(observations)
        return mu

    def q_values(self, observations: Tensors, actions: th.Tensor | None = None) -> th.Tensor:
        """Return the values of ``actions``, ``(B,)``."""
        value, mu, entries = self.policy.q_net(observations)
        return value + losses.quadratic_advantage(actions - mu, entries)

    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        """Take one gradient step on the network."""
        least_slope = max(1 - clock.n_updates / _RECOVERY_UPDATES, _FINAL_SLOPE_FLOOR)
        return self.descend(self.loss, self.policy.optimizer, batch, np.array(least_slope, np.float32))

    def loss(self, batch: Batch[th.Tensor], least_slope: th.Tensor) -> Loss:
        """Return the TD loss, plus any cloning term. ``least_slope`` is the floor on the slope of ``mu``'s tanh."""
        online, target, _ = self.networks[0]
        functions = losses if self.settings.backend == "torch" else operators  # The same formula, compiled.
        advantage = functions.quadratic_advantage

        # Compute the targets. The best next action has no advantage, but an expert's next action has a negative one.
        with th.no_grad():
            next_values, next_mu, next_entries = target(batch.next_observations)
            if batch.follows_expert is not None:
                expert_advantages = advantage(batch.next_expert_actions - next_mu, next_entries)
                next_values = next_values + batch.follows_expert * expert_advantages
            targets = batch.rewards + batch.discounts * next_values
            if self.settings.auto_scale:
                targets = targets.clamp(min=V_MIN)  # As a head does; see `Head.lowest_target`.

        # Fit the values of the actions that were taken.
        state_values, mu, entries = online(batch.observations, least_slope=least_slope)
        values = state_values + advantage(batch.actions - mu, entries)
        loss = (batch.weights * losses.td_loss(values, targets, self.settings.huber_delta)).mean()
        logged = summary(loss, values, targets)

        # Clone the expert.
        if batch.expert_actions is not None:
            logged["cloning_loss"] = cloning_loss(mu, batch)
            loss = loss + logged["cloning_loss"]

        priorities = (targets - values).abs() if self.settings.prioritized else None
        return Loss(loss, logged, priorities)
