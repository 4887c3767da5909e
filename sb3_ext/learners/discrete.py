"""The update for discrete actions, with any head."""

import math
from typing import Any

import torch as th

from sb3_ext import losses
from sb3_ext._spaces import Random
from sb3_ext.learners.base import Clock, TorchLearner, Update, summary
from sb3_ext.policies.heads import Head
from sb3_ext.policies.layers import noise_on
from sb3_ext.replay.batch import Batch


class DiscreteLearner(TorchLearner):
    head: Head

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
        taken = _select(outputs, batch.actions)
        learned = head.learn(taken, next_outputs, rewards, batch.discounts, **drawn)
        loss = (batch.weights * learned.loss).mean()
        with th.no_grad():
            logged = summary(loss, head.q_values(taken), rewards + batch.discounts * head.q_values(next_outputs))
            logged.update({name: values.mean() for name, values in (learned.logged or {}).items()})
        if batch.expert_actions is not None:
            margin = self.settings.expert_margin
            margins = losses.margin_loss(head.q_values(outputs), batch.expert_actions, margin, batch.masks)
            cloning = (batch.weights * batch.cloning_weights * margins).mean()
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
            allowed = scores if batch.next_masks is None else scores.masked_fill(~batch.next_masks, -math.inf)
            chosen = _select(outputs, allowed.argmax(dim=1))
        if batch.follows_expert is not None:
            chosen = th.where(batch.follows_expert[:, None], _select(outputs, batch.next_expert_actions), chosen)
        return rewards, chosen


def _select(outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """``(B, A, K), (B,) -> (B, K)``."""
    return outputs.gather(1, actions[:, None, None].expand(-1, 1, outputs.shape[2])).squeeze(1)
