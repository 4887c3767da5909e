"""The update of DDPG (Lillicrap et al. 2016), which also serves TD3 and D4PG, and is the base of SAC's.

A critic learns the values of actions, and a deterministic actor climbs them. Settings make the variants:

- TD3 (Fujimoto et al. 2018) has twin critics, noise on the target's action, and a delayed actor.
- D4PG (Barth-Maron et al. 2018) has a head that learns the return's distribution, with ``K`` outputs.
- An expert or demonstrations add a cloning term to the actor's loss, with a Q-filter (Nair et al. 2018).
- ``learn_offline`` adds the penalty of TD3+BC (Fujimoto and Gu 2021).
"""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_ext.fused.engine import Loss
from sb3_ext.fused.stepping import parameters_of
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.base import Clock, Rule, Update, summary
from sb3_ext.rules.cloning import cloning_loss
from sb3_ext.utils.type_aliases import Tensors

# How much the critic's values count against the distance to the logged actions. This is the value of TD3+BC's paper.
_TD3_BC_ALPHA = 2.5


class DDPGRule(Rule):
    """The update rule of DDPG, TD3 and D4PG. As in SB3, the policy's ``critic`` is one module with all critics."""

    network_names = ("actor", "critic")

    def forward(self, observations: Tensors) -> th.Tensor:
        """Return the actor's actions, ``(B, D)`` in [-1, 1]."""
        return self.policy.actor(observations)

    def q_values(self, observations: Tensors, actions: th.Tensor | None = None) -> th.Tensor:
        """Return the first critic's values of ``actions``, ``(B,)``."""
        return self.head.q_values(self.first_outputs(observations, actions))

    def first_outputs(self, observations: Tensors, actions: th.Tensor | None) -> th.Tensor:
        """Return the first critic's outputs, ``(B, K)``."""
        return self.policy.critic.q1_forward(observations, actions)

    def _critic_outputs(self, critic: nn.Module, observations: Tensors, actions: th.Tensor) -> Sequence[th.Tensor]:
        """Return the outputs ``(B, K)`` of each critic in the online or the target module."""
        return critic(observations, actions)

    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        """Take a gradient step on the critics, and then on the actor if that is due."""
        modules = self.policy._modules
        update = self.descend(self.critic_loss, modules["critic"].optimizer, batch)
        update.logged["critic_loss"] = update.logged["loss"]
        if self._is_actor_due(clock):
            optimizer = modules["actor"].optimizer
            actor_update = self.descend(self.actor_loss, optimizer, batch, left_out=self._stepped_by_critic)
            update.logged.update(actor_update.logged)
        return update

    def _is_actor_due(self, clock: Clock) -> bool:
        has_started = clock.pretraining or clock.num_timesteps >= self.settings.actor_learning_starts
        return has_started and (clock.n_updates + 1) % self.settings.policy_delay == 0

    def _stepped_by_critic(self) -> set[th.Tensor]:
        """Return the parameters that the critics' loss reaches. The actor's step leaves any shared ones alone."""
        critic = self.networks[1]
        return {parameter for parameter in parameters_of(critic.optimizer) if parameter.grad is not None}

    # ---- The critics

    def critic_loss(self, batch: Batch[th.Tensor]) -> Loss:
        """Return the sum of the critics' TD losses."""
        with th.no_grad():
            next_outputs = self._bootstrap(batch)
        outputs = self.policy.critic(batch.observations, batch.actions)
        return self._td_loss(batch, outputs, next_outputs, batch.rewards)

    def _bootstrap(self, batch: Batch[th.Tensor]) -> th.Tensor:
        """Return the target critics' outputs for the next state, ``(B, K)``."""
        actor, critic = self.networks
        settings = self.settings
        next_actor = actor.target if settings.target_actor else actor.online
        next_actions = next_actor(batch.next_observations)

        # TD3's target policy smoothing. The noise is from torch's generator, so that a seed gives SB3's run.
        if settings.target_policy_noise:
            noise = th.empty(next_actions.shape).normal_(0, settings.target_policy_noise)
            limit = settings.target_noise_clip
            next_actions = next_actions + noise.clamp(-limit, limit).to(next_actions)
        next_actions = next_actions.clamp(-1, 1)

        # Some targets follow the expert's next action instead.
        if batch.follows_expert is not None and batch.next_expert_actions is not None:
            next_actions = th.where(batch.follows_expert[:, None], batch.next_expert_actions, next_actions)
        return self._min_over_critics(critic.target(batch.next_observations, next_actions))

    def _min_over_critics(self, outputs: Sequence[th.Tensor]) -> th.Tensor:
        """For each sample, take the outputs of the critic that values it lowest: TD3's clipped double Q-learning."""
        lowest, *others = outputs
        for other in others:
            is_lower = self.head.q_values(other) < self.head.q_values(lowest)
            lowest = th.where(is_lower[:, None], other, lowest)
        return lowest

    def _td_loss(
        self,
        batch: Batch[th.Tensor],
        outputs: Sequence[th.Tensor],
        next_outputs: th.Tensor,
        rewards: th.Tensor,
        factor: float = 1.0,
    ) -> Loss:
        """Fit each critic's ``outputs`` to the same target, and return ``factor`` times the sum of their losses.

        The first critic gives the priorities and the logged values.
        """
        head = self.head
        first, *others = [head.learn(each, next_outputs, rewards, batch.discounts) for each in outputs]
        summed_losses = first.loss
        for other in others:
            summed_losses = summed_losses + other.loss
        loss = factor * (batch.weights * summed_losses).mean()

        values = head.q_values(outputs[0])
        targets = rewards + batch.discounts * head.q_values(next_outputs)
        logged = summary(loss, values, targets)
        logged.update({name: per_sample.mean() for name, per_sample in (first.logged or {}).items()})
        return Loss(loss, logged, first.priorities if self.settings.prioritized else None)

    # ---- The actor

    def actor_loss(self, batch: Batch[th.Tensor]) -> Loss:
        """Return the negative score of the actor's actions (the deterministic policy gradient), plus any penalties."""
        actor = self.policy.actor
        # On logs the actor is held near the logged actions, and must be free to reach a bound where they do.
        saturation_penalty = self.settings.saturation_penalty if batch.conservatism is None else 0.0
        if saturation_penalty:
            before_tanh = actor.before_tanh(batch.observations)
            actions = before_tanh.tanh()
        else:
            actions = actor(batch.observations)

        scores = self._action_scores(batch.observations, actions)
        loss = -(batch.weights * scores).mean()
        logged = {"actor_loss": loss}
        if saturation_penalty:  # Keep the tanh out of its flat ends, where the gradient vanishes.
            loss = loss + saturation_penalty * before_tanh.square().mean()
        return self._add_cloning_terms(loss, logged, batch, actions, scores)

    def _action_scores(self, observations: Tensors, actions: th.Tensor) -> th.Tensor:
        """Return what the actor maximises, ``(B,)``: by ``twin_objective``, the first, lowest or mean critic's score.

        A score is the action's value, or its CVaR if the head has ``cvar_alpha``.
        """
        objective = self.settings.twin_objective
        if objective == "first":
            outputs: Sequence[th.Tensor] = [self.first_outputs(observations, actions)]
        else:
            outputs = self._critic_outputs(self.policy.critic, observations, actions)
        scores = [self.head.scores(each[:, None]) for each in outputs]  # Heads expect an axis of actions.
        if len(scores) == 1:
            return scores[0].squeeze(1)
        by_critic = th.cat(scores, dim=1)
        if objective == "min":
            return by_critic.min(dim=1).values
        return by_critic.mean(dim=1)

    def _add_cloning_terms(
        self,
        loss: th.Tensor,
        logged: dict[str, th.Tensor],
        batch: Batch[th.Tensor],
        actions: th.Tensor,
        scores: th.Tensor,
    ) -> Loss:
        """Add to the actor's ``loss`` the terms that pull its actions towards the expert's and the logged ones.

        :param actions: The actor's actions, ``(B, D)``.
        :param scores: The critics' scores of the actor's actions, ``(B,)``.
        """
        if batch.expert_actions is not None:
            is_cloned: th.Tensor | float = 1.0
            if self.settings.q_filter:  # Clone only where the critics prefer the expert's action.
                with th.no_grad():
                    is_cloned = self._action_scores(batch.observations, batch.expert_actions) > scores
            logged["cloning_loss"] = cloning_loss(actions, batch, is_cloned)
            loss = loss + logged["cloning_loss"]

        if batch.conservatism is not None:
            # TD3+BC. The weight grows with the values, so that the balance does not depend on the rewards' units.
            distances = (batch.weights[:, None] * (actions - batch.actions).square()).mean(dim=0)
            logged["conservative_loss"] = distances.mean()
            weight = scores.detach().abs().mean() / _TD3_BC_ALPHA
            loss = loss + weight * (batch.conservatism * distances).mean()
        return Loss(loss, logged)
