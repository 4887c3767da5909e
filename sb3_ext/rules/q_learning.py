"""The update for discrete actions, with any head."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch as th

from sb3_ext import losses
from sb3_ext.envs.actions import DiscreteActions, actions_for
from sb3_ext.fused.engine import Loss
from sb3_ext.fused.tracing import is_tracing
from sb3_ext.policies.discrete import ActionValueNetwork, best_columns
from sb3_ext.policies.heads import Head
from sb3_ext.policies.layers import noise_on
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.base import Clock, Rule, Update, summary
from sb3_ext.utils.type_aliases import Tensors

# The error in a value, in the units of `auto_scale`, whose pull the conservative loss matches.
# A head that learns only the mean takes more: on broad logs, its errors otherwise lead the policy in some runs.
_CONSERVATIVE_ERROR, _FOR_A_MEAN = 0.01, 0.03
Drawn = dict[str, th.Tensor]


class DiscreteRule(Rule):
    network_names: ClassVar[tuple[str, ...]] = ("q_net",)
    head: Head
    actions: DiscreteActions

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self.actions = actions_for(self.policy.action_space)  # type: ignore[assignment]
        self.rng: np.random.Generator | None = None  # For a head of the user's, which may draw as it runs.

    def forward(self, observations: Tensors) -> th.Tensor:
        return self.head.network_scores(getattr(self.policy, self.network_names[0]), observations)

    def q_values(self, observations: Tensors, actions: th.Tensor | None = None) -> th.Tensor:
        return self.head.q_values(self.head.outputs(self.networks[0].online, observations))

    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        self.rng, head, size, pull = rng, self.head, len(batch.rewards), None
        if batch.conservatism is not None and batch.value_unit is not None:
            # It follows the slope of the head's own loss, so it does the same for any.
            unit, error = float(batch.value_unit), _FOR_A_MEAN if head.n_outputs == 1 else _CONSERVATIVE_ERROR
            pull = np.array(batch.conservatism[0] * head._slope(error * unit, unit) * unit, np.float32)
        drawn = self.draw_noise(rng), self.draw_noise(rng), head.draw(size, rng) or None, head.draw(size, rng) or None
        return self.descend(self.loss, self.policy.optimizer, batch, *drawn, pull)

    def loss(
        self,
        batch: Batch[th.Tensor],
        noise: th.Tensor | None,
        target_noise: th.Tensor | None,
        target_drawn: Drawn | None,
        drawn: Drawn | None,
        pull: th.Tensor | None,
    ) -> Loss:
        (online, target, _), head, drawn = self.networks[0], self.head, drawn or {}
        with noise_on(online, noise), noise_on(target, target_noise):
            with th.no_grad():
                rewards, next_outputs = self._bootstrap(batch, target_drawn or {})
            if batch.expert_actions is None and pull is None and self._can_choose_early(online):
                outputs = taken = online.chosen_outputs(batch.observations, batch.actions)
            else:
                outputs = head.outputs(online, batch.observations, self.rng, **drawn)
                taken = self._select(outputs, batch.actions)

        learned = head.learn(taken, next_outputs, rewards, batch.discounts, **drawn)
        loss = (batch.weights * learned.loss).mean()
        with th.no_grad():
            logged = summary(loss, head.q_values(taken), rewards + batch.discounts * head.q_values(next_outputs))
            logged.update({name: values.mean() for name, values in (learned.logged or {}).items()})
        if batch.expert_actions is not None and batch.cloning_weights is not None:
            margins = self._over_branches(self._margin, head.q_values(outputs), batch.expert_actions, batch.masks)
            logged["cloning_loss"] = (batch.weights * batch.cloning_weights * margins).mean()
            loss = loss + logged["cloning_loss"]
        if pull is not None and batch.value_unit is not None:
            scaled = head.q_values(outputs) / batch.value_unit
            gaps = self._over_branches(losses.conservative_loss, scaled, batch.actions, batch.masks)
            logged["conservative_loss"] = (batch.weights * gaps).mean()
            loss = loss + pull * logged["conservative_loss"]
        return Loss(loss, logged, learned.priorities if self.settings.prioritized else None)

    def _can_choose_early(self, network: th.nn.Module) -> bool:
        """Whether the last layer can run for the taken action alone. It goes around hooks, as only a recording may."""
        is_plain = isinstance(network, ActionValueNetwork) and type(self.head).outputs is Head.outputs
        return is_tracing() and is_plain and self.head.n_outputs > 1 and network.can_choose_early()  # type: ignore[operator]

    def _bootstrap(self, batch: Batch[th.Tensor], drawn: Drawn) -> tuple[th.Tensor, th.Tensor]:
        """The rewards ``(B,)``, and the target network's outputs for the next action ``(B, K)``."""
        (online, target, _), head, rewards = self.networks[0], self.head, batch.rewards
        outputs = head.outputs(target, batch.next_observations, self.rng, **drawn)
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
        if batch.follows_expert is not None and batch.next_expert_actions is not None:
            chosen = th.where(batch.follows_expert[:, None], self._select(outputs, batch.next_expert_actions), chosen)
        return rewards, chosen

    def _select(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """``(B, A, K)``, and ``(B,)`` or with branches ``(B, N)`` -> ``(B, K)``."""
        chosen = outputs.gather(1, actions.reshape(len(actions), -1, 1).expand(-1, -1, outputs.shape[2]))
        return chosen.squeeze(1) if actions.ndim == 1 else self.head._joint(chosen)

    def _margin(self, q_values: th.Tensor, actions: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        return losses.margin_loss(q_values, actions, self.settings.expert_margin, masks)

    def _over_branches(
        self, loss: Callable[..., th.Tensor], q_values: th.Tensor, actions: th.Tensor, masks: th.Tensor | None
    ) -> th.Tensor:
        """The mean of ``loss(q_values, actions, masks)``."""
        if actions.ndim == 1:
            return loss(q_values, actions, masks)
        total, first = q_values.new_zeros(()), 0
        for size, chosen in zip(self.actions.sizes, actions.T, strict=True):
            columns = slice(first, first := first + size)
            total = total + loss(
                q_values[:, columns], chosen - columns.start, None if masks is None else masks[:, columns]
            )
        return total / len(self.actions.sizes)


class QuantileRule(DiscreteRule):
    """The same, with sb3-contrib's name for the network."""

    network_names = ("quantile_net",)
