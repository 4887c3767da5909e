"""The updates of NAF, and of DDPG, TD3 and D4PG."""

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

_ALPHA = 2.5  # Of TD3+BC (Fujimoto and Gu 2021).


class DDPGRule(Rule):
    network_names = ("actor", "critic")

    def forward(self, observations: Tensors) -> th.Tensor:
        return self.policy.actor(observations)

    def q_values(self, observations: Tensors, actions: th.Tensor | None = None) -> th.Tensor:
        return self.head.q_values(self.first_outputs(observations, actions))

    def first_outputs(self, observations: Tensors, actions: th.Tensor | None) -> th.Tensor:
        """The first critic's, ``(B, K)``."""
        return self.policy.critic.q1_forward(observations, actions)

    def _each(self, critic: nn.Module, observations: Tensors, actions: th.Tensor) -> Sequence[th.Tensor]:
        """The outputs of each of the critic's networks, ``(B, K)``."""
        return critic(observations, actions)

    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        modules = self.policy._modules
        update = self.descend(self.critic_loss, modules["critic"].optimizer, batch)
        update.logged["critic_loss"] = update.logged["loss"]
        if self._is_actor_due(clock):
            update.logged.update(
                self.descend(self.actor_loss, modules["actor"].optimizer, batch, left_out=self._critics_own).logged
            )
        return update

    def _is_actor_due(self, clock: Clock) -> bool:
        has_started = clock.pretraining or clock.num_timesteps >= self.settings.actor_learning_starts
        return has_started and (clock.n_updates + 1) % self.settings.policy_delay == 0

    def _critics_own(self) -> set[th.Tensor]:
        """A module that the two share is stepped once: by the critic, if its loss reaches it."""
        return {parameter for parameter in parameters_of(self.networks[1].optimizer) if parameter.grad is not None}

    def critic_loss(self, batch: Batch[th.Tensor]) -> Loss:
        with th.no_grad():
            next_outputs = self._bootstrap(batch)
        return self._fit(batch, self.policy.critic(batch.observations, batch.actions), next_outputs, batch.rewards)

    def _fit(
        self,
        batch: Batch[th.Tensor],
        outputs: Sequence[th.Tensor],
        next_outputs: th.Tensor,
        rewards: th.Tensor,
        share: float = 1.0,
    ) -> Loss:
        """A ``share`` of the sum of the critics' losses."""
        head = self.head
        first, *others = [head.learn(each, next_outputs, rewards, batch.discounts) for each in outputs]
        loss = share * (batch.weights * sum((each.loss for each in others), first.loss)).mean()

        logged = summary(loss, head.q_values(outputs[0]), rewards + batch.discounts * head.q_values(next_outputs))
        logged.update({name: values.mean() for name, values in (first.logged or {}).items()})
        return Loss(loss, logged, first.priorities if self.settings.prioritized else None)

    def _bootstrap(self, batch: Batch[th.Tensor]) -> th.Tensor:
        """The lower target critic's outputs for the next action, ``(B, K)``."""
        (actor, critic), settings = self.networks, self.settings
        actions = (actor.target if settings.target_actor else actor.online)(batch.next_observations)
        if settings.target_policy_noise:  # From torch's generator, so that a seed gives SB3's run.
            noise, limit = th.empty(actions.shape).normal_(0, settings.target_policy_noise), settings.target_noise_clip
            actions = actions + noise.clamp(-limit, limit).to(actions)
        actions = actions.clamp(-1, 1)
        if batch.follows_expert is not None and batch.next_expert_actions is not None:
            actions = th.where(batch.follows_expert[:, None], batch.next_expert_actions, actions)
        return self._cautious(critic.target(batch.next_observations, actions))

    def _cautious(self, outputs: Sequence[th.Tensor]) -> th.Tensor:
        """For each sample, those of the critic that rates it lowest."""
        lowest, *others = outputs
        for other in others:
            lowest = th.where((self.head.q_values(other) < self.head.q_values(lowest))[:, None], other, lowest)
        return lowest

    def _scores(self, observations: Tensors, actions: th.Tensor) -> th.Tensor:
        """What the actor climbs, ``(B,)``."""
        if (objective := self.settings.twin_objective) == "first":
            outputs: Sequence[th.Tensor] = [self.first_outputs(observations, actions)]
        else:
            outputs = self._each(self.policy.critic, observations, actions)
        scores = [self.head.scores(each[:, None]) for each in outputs]
        if len(scores) == 1:
            return scores[0].squeeze(1)
        return th.cat(scores, dim=1).min(dim=1).values if objective == "min" else th.cat(scores, dim=1).mean(dim=1)

    def actor_loss(self, batch: Batch[th.Tensor]) -> Loss:
        actor, penalty = self.policy.actor, self.settings.saturation_penalty
        raw = actor.before_tanh(batch.observations) if penalty else None
        actions = actor(batch.observations) if raw is None else raw.tanh()
        scores = self._scores(batch.observations, actions)
        loss = -(batch.weights * scores).mean()
        logged = {"actor_loss": loss}
        if raw is not None:
            loss = loss + penalty * raw.square().mean()
        return self._guided(Loss(loss, logged), batch, actions, scores)

    def _guided(self, own: Loss, batch: Batch[th.Tensor], actions: th.Tensor, scores: th.Tensor) -> Loss:
        """The actor's loss, with the pull of an expert and of the logs on its ``actions``, which have these scores."""
        loss, logged, _ = own
        if batch.expert_actions is not None:
            with th.no_grad():
                filters = self.settings.q_filter
                better = self._scores(batch.observations, batch.expert_actions) > scores if filters else 1.0
            logged["cloning_loss"] = cloning_loss(actions, batch, better)
            loss = loss + logged["cloning_loss"]
        if batch.conservatism is not None:  # The weight of the distance to the logged actions has the values' own size.
            distances = (batch.weights[:, None] * (actions - batch.actions).square()).mean(dim=0)
            logged["conservative_loss"] = distances.mean()
            loss = loss + scores.detach().abs().mean() / _ALPHA * (batch.conservatism * distances).mean()
        return Loss(loss, logged)
