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
            cloning = (batch.weights * batch.cloning_weights * self._margins(head.q_values(outputs), batch)).mean()
            loss, logged["cloning_loss"] = loss + cloning, cloning.detach()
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

    def _margins(self, q_values: th.Tensor, batch: Batch) -> th.Tensor:
        """The mean over branches."""
        total, first, margin = q_values.new_zeros(()), 0, self.settings.expert_margin
        for size, expert in zip(self.actions.sizes, batch.expert_actions.reshape(len(q_values), -1).T, strict=True):
            columns = slice(first, first := first + size)
            masks = None if batch.masks is None else batch.masks[:, columns]
            total = total + losses.margin_loss(q_values[:, columns], expert - columns.start, margin, masks)
        return total / len(self.actions.sizes)
