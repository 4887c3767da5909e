"""What the classes for a ``Box`` share: the target's timing, and Q-values in the environment's units."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext._spaces import BoxActions, Observations, count, to_tensors
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.rules.base import Rule
from sb3_ext.schedules import _value_at
from sb3_ext.settings import cleaned

_DEFAULT_DISTANCE = 0.2


class ContinuousAlgorithm(OffPolicy):
    _action_space_classes = (spaces.Box,)
    _advice_for_other_spaces = "Use DQN, C51, QRDQN, IQN or Rainbow for discrete actions."

    action_space: spaces.Box

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "action_noise" and self._parts.is_set_up and cleaned(name, value) is not None:
            self.action_noise_std = None  # It takes the place of that.
        super().__setattr__(name, value)

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._parts.settings
        if not np.issubdtype(self.action_space.dtype, np.floating):
            advice = self._advice_for_other_spaces
            raise ValueError(f"{type(self).__name__} needs a Box of floats, not {self.action_space}. {advice}")
        if settings.action_noise is not None and settings.action_noise_std is not None:
            raise ValueError("`action_noise` and `action_noise_std` exclude each other: use one")

    def _noise_target(self) -> float:
        distance = self.param_noise_distance
        return _DEFAULT_DISTANCE if distance is None else _value_at(distance, self._current_progress_remaining)

    def _after_update(self, rule: Rule) -> None:
        if self._n_updates % (self.target_update_interval * self._parts.settings.policy_delay) == 0:
            rule.update_targets()

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The action for one observation or a batch, in the environment's units and without noise.

        :param observation: Normalised if the model was trained so, unless it was loaded with ``normalize=True``.
        :param state: Returned as it is; for SB3's interface.
        :param episode_start: Unused; for SB3's interface.
        :param deterministic: Unused; for SB3's interface.
        """
        observation, rule, shape = self._observed(observation), self._rule(), self.action_space.shape
        if rule.chooses_itself():
            return super().predict(observation, state, episode_start, deterministic)
        actions, is_batch = rule.outputs_for(observation)
        return rule.policy.unscale_action(actions.reshape((-1, *shape) if is_batch else shape)), state

    def q_values(self, observation: Observations, actions: np.ndarray) -> np.ndarray:
        """The expected return: ``(B,)``, or a scalar array for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        :param actions: One for each observation, in the environment's units.
        """
        rule, inputs, is_batch = self._inspect_actions(observation, actions)
        with th.no_grad():
            values = self._parts.scaling.in_env_units(rule.q_values(*inputs).cpu().numpy())
        return values if is_batch else values.reshape(())

    def _inspect_actions(self, observation: Observations, actions: Any) -> tuple[Rule, tuple[Any, Any], bool]:
        rule, tensors, is_batch = self._inspect(self._observed(observation))
        actions, shape = np.asarray(actions), (count(tensors), *self.action_space.shape)
        if actions.size != np.prod(shape):
            raise ValueError(f"`actions` has shape {actions.shape} where {shape if is_batch else shape[1:]} is needed")
        scaled = to_tensors(BoxActions(self.action_space).scale(actions), self.policy.device)
        return rule, (tensors, scaled), is_batch
