"""The update of NAF."""

import numpy as np
import torch as th

from sb3_ext import losses
from sb3_ext.fused import operators
from sb3_ext.fused.engine import Loss
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.base import Clock, Rule, Update, summary
from sb3_ext.rules.cloning import cloning_loss
from sb3_ext.utils.type_aliases import Tensors

# The floor on the slope of the tanh in NAF's mu is high while mu is apt to stick at a bound. It falls to its last
# value over about this many updates, or noisy targets would hold mu away from the bounds.
_RECOVERY_UPDATES, _LAST_LEAST_SLOPE = 20_000, 0.1


class NAFRule(Rule):
    network_names = ("q_net",)

    def forward(self, observations: Tensors) -> th.Tensor:
        return self.policy.q_net(observations)[1]

    def q_values(self, observations: Tensors, actions: th.Tensor | None = None) -> th.Tensor:
        value, mu, entries = self.policy.q_net(observations)
        return value + losses.quadratic_advantage(actions - mu, entries)

    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        least_slope = max(1 - clock.n_updates / _RECOVERY_UPDATES, _LAST_LEAST_SLOPE)
        return self.descend(self.loss, self.policy.optimizer, batch, np.array(least_slope, np.float32))

    def loss(self, batch: Batch[th.Tensor], least_slope: th.Tensor) -> Loss:
        online, target, _ = self.networks[0]
        advantage = (losses if self.settings.backend == "torch" else operators).quadratic_advantage
        with th.no_grad():
            next_values, mu, entries = target(batch.next_observations)
            if batch.follows_expert is not None:
                next_values = next_values + batch.follows_expert * advantage(batch.next_expert_actions - mu, entries)
            targets = batch.rewards + batch.discounts * next_values

        value, mu, entries = online(batch.observations, least_slope=least_slope)
        values = value + advantage(batch.actions - mu, entries)
        loss = (batch.weights * losses.td_loss(values, targets, self.settings.huber_delta)).mean()
        logged = summary(loss, values, targets)
        if batch.expert_actions is not None:
            logged["cloning_loss"] = cloning_loss(mu, batch)
            loss = loss + logged["cloning_loss"]
        return Loss(loss, logged, (targets - values).abs() if self.settings.prioritized else None)
