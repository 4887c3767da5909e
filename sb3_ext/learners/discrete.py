"""The update for discrete actions, with any head."""

from functools import cached_property
from typing import Any

import torch as th

from sb3_ext import losses
from sb3_ext._spaces import Random, actions_for
from sb3_ext.learners.base import Clock, TorchLearner, Update, summary
from sb3_ext.policies.discrete import best_columns
from sb3_ext.policies.heads import Head
from sb3_ext.policies.layers import noise_on
from sb3_ext.replay.batch import Batch

# The error in a value, in the units of `auto_scale`, whose pull the conservative loss matches.
_CONSERVATIVE_ERROR = 0.01


def conservative_push(head: Head, batch: Batch) -> float:
    """The largest slope of the conservative loss. It follows the head's own, so it does the same for any."""
    return batch.conservatism * head._slope(_CONSERVATIVE_ERROR * batch.value_unit, batch.value_unit)


class DiscreteLearner(TorchLearner):
    head: Head

    @cached_property
    def actions(self) -> Any:
        return actions_for(self.policy.action_space)

    def forward(self, observations: Any) -> th.Tensor:
        return self.head.network_scores(self.networks[0].online, observations)

    def q_values(self, observations: Any, actions: None = None) -> th.Tensor:
        return self.head.q_values(self.head.outputs(self.networks[0].online, observations))

    def step(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        (online, target, optimizer), head = self.networks[0], self.head
        noise = rng if self.settings.noisy else None
        with noise_on(online, noise), noise_on(target, noise):
            with th.no_grad():
                rewards, next_outputs = self._bootstrap(batch, rng)
            drawn = head.draw(len(rewards), rng)
            outputs = head.outputs(online, batch.observations, rng, **drawn)
        taken = self._select(outputs, batch.actions)
        learned = head.learn(taken, next_outputs, rewards, batch.discounts, **drawn)
        loss = (batch.weights * learned.loss).mean()
        with th.no_grad():
            logged = summary(loss, head.q_values(taken), rewards + batch.discounts * head.q_values(next_outputs))
            logged.update({name: values.mean() for name, values in (learned.logged or {}).items()})
        if batch.expert_actions is not None:
            margins = self._over_branches(self._margin, head.q_values(outputs), batch.expert_actions, batch.masks)
            cloning = (batch.weights * batch.cloning_weights * margins).mean()
            loss, logged["cloning_loss"] = loss + cloning, cloning.detach()
        if batch.conservatism:
            scaled = head.q_values(outputs) / batch.value_unit
            gap = (
                batch.weights * self._over_branches(losses.conservative_loss, scaled, batch.actions, batch.masks)
            ).mean()
            loss, logged["conservative_loss"] = (
                loss + conservative_push(head, batch) * batch.value_unit * gap,
                gap.detach(),
            )
        self.descend(optimizer, loss)
        return learned.priorities, logged

    def _bootstrap(self, batch: Batch, rng: Random) -> tuple[th.Tensor, th.Tensor]:
        """The rewards ``(B,)``, and the target network's outputs for the next action ``(B, K)``."""
        (online, target, _), head, rewards = self.networks[0], self.head, batch.rewards
        outputs = head.outputs(target, batch.next_observations, rng, **head.draw(len(rewards), rng))
        if self.settings.double_q:
            online.eval()  # Choosing must not use dropout, or move batch-norm statistics.
            scores = head.network_scores(online, batch.next_observations)
            online.train()
        else:
            scores = head.network_scores(target, batch.next_observations, outputs)
        if self.settings.munchausen:
            current = head.network_scores(target, batch.observations)
            rewards = rewards + losses.munchausen_bonus(current, batch.actions, batch.masks)
            chosen = losses.soft_value(outputs, scores, batch.next_masks)
        else:
            chosen = self._select(outputs, best_columns(scores, self.actions, batch.next_masks))
        if batch.follows_expert is not None:
            chosen = th.where(batch.follows_expert[:, None], self._select(outputs, batch.next_expert_actions), chosen)
        return rewards, chosen

    def _select(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """``(B, A, K)``, and ``(B,)`` or with branches ``(B, N)`` -> ``(B, K)``."""
        chosen = outputs.gather(1, actions.reshape(len(actions), -1, 1).expand(-1, -1, outputs.shape[2]))
        return chosen.squeeze(1) if actions.ndim == 1 else self.head._joint(chosen)

    def _margin(self, q_values: th.Tensor, actions: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        return losses.margin_loss(q_values, actions, self.settings.expert_margin, masks)

    def _over_branches(self, loss: Any, q_values: th.Tensor, actions: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """The mean of ``loss(q_values, actions, masks)``."""
        total, first = q_values.new_zeros(()), 0
        for size, chosen in zip(self.actions.sizes, actions.reshape(len(q_values), -1).T, strict=True):
            columns = slice(first, first := first + size)
            total = total + loss(
                q_values[:, columns], chosen - columns.start, None if masks is None else masks[:, columns]
            )
        return total / len(self.actions.sizes)
