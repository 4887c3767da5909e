"""The update for discrete actions: Q-learning with a target network (Mnih et al. 2015).

DQN, C51, QR-DQN, IQN and Rainbow all use this rule. They differ in their *head*, which says what the network's ``K``
outputs for an action mean, and gives the loss on them. Options add:

- ``double_q``: the online network chooses the next action (van Hasselt et al. 2016).
- ``munchausen``: a soft target, with a bonus for the log-probability of the action taken (Vieillard et al. 2020).
- ``noisy``: noisy layers (Fortunato et al. 2018).
- An expert or demonstrations: the large-margin loss of DQfD (Hester et al. 2018).
- ``learn_offline``: the penalty of conservative Q-learning, CQL (Kumar et al. 2020).

A ``MultiDiscrete`` or ``MultiBinary`` action has ``N`` *branches*, whose choices lie side by side along the axis ``A``.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_ext import losses
from sb3_ext.envs.actions import DiscreteActions, actions_for
from sb3_ext.fused.engine import Loss
from sb3_ext.fused.tracing import is_tracing
from sb3_ext.policies.discrete import ActionValueNetwork, best_columns
from sb3_ext.policies.heads import Head, ScalarHead
from sb3_ext.policies.layers import noise_on
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.base import Clock, Rule, Update, summary
from sb3_ext.settings import Settings
from sb3_ext.utils.type_aliases import Tensors

# The conservative penalty pulls as hard as the head's own loss does at a value that is off by this much, in the units
# of `auto_scale`. Found by trial.
_CONSERVATIVE_ERROR = 0.01
# A head that learns only the mean takes more: on broad logs, its errors otherwise lead the policy in some runs.
_CONSERVATIVE_ERROR_FOR_MEAN = 0.03

# The random inputs that a head draws for one pass, by keyword, such as IQN's fractions.
HeadDraws = dict[str, th.Tensor]


def has_known_bonus(settings: Settings) -> bool:
    """Whether there is a Munchausen bonus that the Q-values determine. With masks, it also depends on the mask."""
    return settings.munchausen and not settings.use_masking


class DiscreteRule(Rule):
    """The update rule of the DQN family."""

    network_names: ClassVar[tuple[str, ...]] = ("q_net",)
    head: Head
    actions: DiscreteActions

    def __init__(self, policy: BasePolicy, head: Head | None, settings: Settings, report: Callable[[str], None]):
        super().__init__(policy, head, settings, report)
        self.actions = actions_for(self.policy.action_space)  # type: ignore[assignment]
        self.rng: np.random.Generator | None = None  # For a head of the user's, which may draw as it runs.

    def forward(self, observations: Tensors) -> th.Tensor:
        """Return the scores by which actions are chosen, ``(B, A)``: their values, or their CVaR."""
        network = getattr(self.policy, self.network_names[0])
        return self.head.network_scores(network, observations)

    def q_values(self, observations: Tensors, actions: th.Tensor | None = None) -> th.Tensor:
        """Return the mean return of every action, ``(B, A)``."""
        return self.head.q_values(self.outputs_without_bonus(observations))

    def outputs_without_bonus(self, observations: Tensors) -> th.Tensor:
        """Return the online network's outputs ``(B, A, K)``, less the Munchausen bonus that they have learnt."""
        network = self.networks[0].online
        outputs = self.head.outputs(network, observations)
        if not has_known_bonus(self.settings):
            return outputs
        scores = self.head.network_scores(network, observations, outputs)
        return outputs - losses.munchausen_bonuses(scores)[:, :, None]

    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        """Draw the random inputs of the loss, and take one gradient step."""
        self.rng = rng
        head = self.head
        batch_size = len(batch.rewards)

        penalty_weight = None
        if batch.conservatism is not None and batch.value_unit is not None:
            # The weight follows the slope of the head's own loss, so that `conservatism` means the same for any head.
            unit = float(batch.value_unit)
            error = _CONSERVATIVE_ERROR_FOR_MEAN if head.n_outputs == 1 else _CONSERVATIVE_ERROR
            slope = head._loss_slope(error * unit, unit)
            penalty_weight = np.array(batch.conservatism[0] * slope * unit, np.float32)

        noise = self.draw_noise(rng)
        target_noise = self.draw_noise(rng)
        target_draws = head.draw(batch_size, rng) or None
        draws = head.draw(batch_size, rng) or None
        optimizer = self.policy.optimizer
        return self.descend(self.loss, optimizer, batch, noise, target_noise, target_draws, draws, penalty_weight)

    def loss(
        self,
        batch: Batch[th.Tensor],
        noise: th.Tensor | None,
        target_noise: th.Tensor | None,
        target_draws: HeadDraws | None,
        draws: HeadDraws | None,
        penalty_weight: th.Tensor | None,
    ) -> Loss:
        """Return the head's TD loss, plus any cloning and conservative terms.

        :param batch: The transitions.
        :param noise: The noise for the online network's noisy layers.
        :param target_noise: The same for the target network.
        :param target_draws: The head's random inputs for the target network.
        :param draws: The same for the online network.
        :param penalty_weight: The weight of the conservative penalty, or None for no penalty.
        """
        online, target, _ = self.networks[0]
        head = self.head
        draws = draws or {}
        with noise_on(online, noise), noise_on(target, target_noise):
            # Evaluate the next state.
            with th.no_grad():
                rewards, next_outputs = self._bootstrap(batch, target_draws or {})

            # Evaluate the action that was taken. Only the two extra terms need the outputs for the other actions.
            needs_all_actions = batch.expert_actions is not None or penalty_weight is not None
            if not needs_all_actions and self._can_skip_other_actions(online):
                taken_outputs = online.chosen_outputs(batch.observations, batch.actions)
            else:
                outputs = head.outputs(online, batch.observations, self.rng, **draws)
                taken_outputs = self._outputs_of_actions(outputs, batch.actions)

        # The TD loss, weighted for prioritised replay.
        learned = head.learn(taken_outputs, next_outputs, rewards, batch.discounts, **draws)
        weights = batch.weights
        # Logs are not centred on a policy's value, and their penalty is weighed against the plain loss.
        is_centered = self.settings.auto_scale and self.settings.center_returns and penalty_weight is None
        if is_centered and type(head) is ScalarHead:
            weights = weights * losses.low_value_weights(head.q_values(taken_outputs))
        loss = (weights * learned.loss).mean()
        with th.no_grad():
            values = head.q_values(taken_outputs)
            targets = rewards + batch.discounts * head.q_values(next_outputs)
            logged = summary(loss, values, targets)
            logged.update({name: per_sample.mean() for name, per_sample in (learned.logged or {}).items()})

        # DQfD: the expert's action should lead all others by a margin.
        if batch.expert_actions is not None and batch.cloning_weights is not None:
            q_values = head.q_values(outputs)
            shortfalls = self._mean_over_branches(self._margin_loss, q_values, batch.expert_actions, batch.masks)
            logged["cloning_loss"] = (batch.weights * batch.cloning_weights * shortfalls).mean()
            loss = loss + logged["cloning_loss"]

        # CQL: push down the values of actions other than the logged one.
        if penalty_weight is not None and batch.value_unit is not None:
            scaled_values = head.q_values(outputs) / batch.value_unit
            penalties = self._mean_over_branches(losses.conservative_loss, scaled_values, batch.actions, batch.masks)
            logged["conservative_loss"] = (batch.weights * penalties).mean()
            loss = loss + penalty_weight * logged["conservative_loss"]

        return Loss(loss, logged, learned.priorities if self.settings.prioritized else None)

    def _can_skip_other_actions(self, network: th.nn.Module) -> bool:
        """Return whether the last layer may compute the outputs of the taken action alone.

        That goes around the network's ``forward`` and its hooks, which only a recording may do.
        """
        is_built_in = isinstance(network, ActionValueNetwork) and type(self.head).outputs is Head.outputs
        return is_tracing() and is_built_in and self.head.n_outputs > 1 and network.supports_chosen_outputs()  # type: ignore[operator]

    def _bootstrap(self, batch: Batch[th.Tensor], draws: HeadDraws) -> tuple[th.Tensor, th.Tensor]:
        """Return the rewards with any bonus ``(B,)``, and the target's outputs for the next state ``(B, K)``."""
        online, target, _ = self.networks[0]
        head = self.head
        rewards = batch.rewards
        outputs = head.outputs(target, batch.next_observations, self.rng, **draws)

        # Score the next actions.
        if self.settings.double_q:
            online.eval()  # Choosing must not use dropout, or move batch-norm statistics.
            scores = head.network_scores(online, batch.next_observations)
            online.train()
        else:
            scores = head.network_scores(target, batch.next_observations, outputs)

        # Take the best allowed one, or Munchausen's soft maximum.
        if self.settings.munchausen:
            current_scores = head.network_scores(target, batch.observations)
            rewards = rewards + losses.munchausen_bonus(current_scores, batch.actions, batch.masks)
            next_outputs = losses.soft_value(outputs, scores, batch.next_masks)
        else:
            best_actions = best_columns(scores, self.actions, batch.next_masks)
            next_outputs = self._outputs_of_actions(outputs, best_actions)

        # Some targets follow the expert's next action instead.
        if batch.follows_expert is not None and batch.next_expert_actions is not None:
            expert_outputs = self._outputs_of_actions(outputs, batch.next_expert_actions)
            next_outputs = th.where(batch.follows_expert[:, None], expert_outputs, next_outputs)
        return rewards, next_outputs

    def _outputs_of_actions(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Pick each sample's outputs for its action, and average over branches.

        ``(B, A, K)``, and ``(B,)`` or with branches ``(B, N)`` -> ``(B, K)``.
        """
        indices = actions.reshape(len(actions), -1, 1).expand(-1, -1, outputs.shape[2])
        per_branch = outputs.gather(1, indices)
        if actions.ndim == 1:
            return per_branch.squeeze(1)
        return self.head._mean_over_branches(per_branch)

    def _margin_loss(self, q_values: th.Tensor, actions: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        return losses.margin_loss(q_values, actions, self.settings.expert_margin, masks)

    def _mean_over_branches(
        self, loss: Callable[..., th.Tensor], q_values: th.Tensor, actions: th.Tensor, masks: th.Tensor | None
    ) -> th.Tensor:
        """Apply ``loss(q_values, actions, masks)`` to each branch's own columns, and return the mean, ``(B,)``."""
        if actions.ndim == 1:
            return loss(q_values, actions, masks)
        total = q_values.new_zeros(())
        start = 0
        for size, branch_actions in zip(self.actions.sizes, actions.T, strict=True):
            columns = slice(start, start + size)
            branch_masks = None if masks is None else masks[:, columns]
            total = total + loss(q_values[:, columns], branch_actions - start, branch_masks)
            start += size
        return total / len(self.actions.sizes)


class QuantileRule(DiscreteRule):
    """The same rule, for a policy that has sb3-contrib's name for its network."""

    network_names = ("quantile_net",)
