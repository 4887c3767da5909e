"""The base of the algorithms for continuous actions.

Their networks work with actions that are scaled to [-1, 1]. The public methods here take and return actions and values
in the environment's units.
"""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext.algorithms import grid_presets
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.envs.action_structure import stack_actions
from sb3_ext.envs.actions import BoxActions
from sb3_ext.envs.observations import all_finite, count_rows, to_tensors
from sb3_ext.settings import cleaned
from sb3_ext.training.off_policy import ContinuousTrainer
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import MemoryState, Observations, Starts, Tensors


class ContinuousAlgorithm(OffPolicy):
    """The base of SAC, TQC, DDPG, TD3, D4PG and NAF, whose networks give actions in a bounded ``Box`` of floats."""

    _action_space_classes = (spaces.Box,)
    _advice_for_other_spaces = "Use DQN, C51, QRDQN, IQN or Rainbow for discrete actions."
    _trainer_class = ContinuousTrainer
    registration = OffPolicy.registration.extended(
        auto={
            "learning_rate": "linear(start=3e-3, end=1e-5)",
            "gamma": 0.98,
            "n_steps": 1,
            "train_freq": 1,
            "tau": 0.05,
            "action_noise_std": "linear(start=0.3, end=0.05)",
        },
        search={
            "tau": (0.001, 0.05),
            "huber_delta": [None, 1.0, 10.0],
            "noise": ["action", "param"],
            "noise_scale": (0.02, 0.6),
        },
        auto_by_grid=grid_presets.CONTINUOUS,
    )

    def _settings_displaced_by(self, name: str, value: object) -> Keywords:
        # Scripts written for SB3 assign `action_noise`, and know nothing of the `action_noise_std` that `auto` sets.
        if name == "action_noise" and cleaned(name, value) is not None:
            return {"action_noise_std": None}
        return super()._settings_displaced_by(name, value)

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if not np.issubdtype(self._trainer.actions.space.dtype, np.floating):
            raise ValueError(
                f"{type(self).__name__} needs a Box of floats, not {self.action_space}. {self._advice_for_other_spaces}"
            )
        if settings.action_noise is not None and settings.action_noise_std is not None:
            raise ValueError("`action_noise` and `action_noise_std` exclude each other: use one")

    def predict(
        self,
        observation: Observations,
        state: MemoryState = None,
        episode_start: Starts = None,
        deterministic: bool = True,
    ) -> tuple[Any, MemoryState]:
        """Choose the action for one observation or a batch. Return it in the environment's units, with the next state.

        :param observation: If the model was trained on normalised observations, this must be normalised too, unless the
            model was loaded with ``normalize=True``. A model that learnt from a table also takes rows by column name.
        :param state: With ``memory``, the state that the last call returned. Otherwise it is returned unchanged.
        :param episode_start: With ``memory``, whether each observation is the first of its episode.
        :param deterministic: With ``False``, SAC and TQC draw from their policy. The other classes add no noise.
        """
        inputs, memory_states = self._network_inputs(observation, state, episode_start)
        converter = self._trainer.actions
        rule = self._trainer.rule()
        if rule.has_user_predict() or (rule.is_stochastic and not deterministic):
            # Go through the policy's own `predict`: the user has overridden part of it, or it has to draw a sample.
            actions, state = rule.policy_predict(inputs, state, episode_start, deterministic)
        else:
            scaled_actions, is_batch = rule.outputs_for(inputs)
            shape = converter.space.shape
            scaled_actions = scaled_actions.reshape((-1, *shape) if is_batch else shape)
            actions = rule.policy.unscale_action(scaled_actions)

        if memory_states is not None:
            state = self._next_state(memory_states, actions)
        return converter.nested(actions), state

    def q_values(
        self, observation: Observations, actions: Any, *, state: MemoryState = None, episode_start: Starts = None
    ) -> np.ndarray:
        """Estimate the return of taking these actions: ``(B,)``, or a scalar array for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        :param actions: One action for each observation, in the environment's units.
        :param state: With ``memory``, as for ``predict``.
        :param episode_start: With ``memory``, as for ``predict``.
        """
        inputs, is_batch = self._input_tensors(observation, state, episode_start)
        scaled_actions = self._action_tensor(actions, inputs, is_batch)
        rule = self._trainer.rule()
        values = rule.inspect(rule.q_values, inputs, scaled_actions)
        values = self._trainer.return_scaling.in_env_units(values)
        return values if is_batch else values.reshape(())

    def _action_tensor(self, actions: Any, inputs: Tensors, is_batch: bool) -> th.Tensor:
        """Check that the caller gave one action for each of ``inputs``, and scale the actions to [-1, 1]."""
        converter = self._trainer.actions
        assert isinstance(converter, BoxActions)
        if converter.structure is not None:
            batch = actions if is_batch else stack_actions([converter.structure.flat_dict(actions, "`actions`")])
            return to_tensors(converter.from_env(batch, count_rows(inputs), "`actions`"), self.policy.device)
        actions = np.asarray(actions)
        batch_shape = (count_rows(inputs), *converter.space.shape)
        if actions.size != np.prod(batch_shape):
            needed = batch_shape if is_batch else converter.space.shape
            raise ValueError(
                f"`actions` has shape {actions.shape} where {needed} is needed. Give one action for each observation."
            )
        if not all_finite(actions):
            raise ValueError("`actions` has a NaN or infinite value")
        return to_tensors(converter.scale(actions), self.policy.device)
