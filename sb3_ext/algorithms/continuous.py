"""What the classes for a ``Box`` share: actions and Q-values in the environment's units."""

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.envs.actions import BoxActions
from sb3_ext.envs.observations import all_finite, count, to_tensors
from sb3_ext.rules.base import Rule
from sb3_ext.settings import cleaned
from sb3_ext.training.off_policy import ContinuousTrainer
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import Observations, Recalled, Starts, Tensors


class ContinuousAlgorithm(OffPolicy):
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
    )

    action_space: spaces.Box

    def _displaced_by(self, name: str, value: object) -> Keywords:
        if name == "action_noise" and cleaned(name, value) is not None:
            return {"action_noise_std": None}
        return super()._displaced_by(name, value)

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if not np.issubdtype(self.action_space.dtype, np.floating):
            advice = self._advice_for_other_spaces
            raise ValueError(f"{type(self).__name__} needs a Box of floats, not {self.action_space}. {advice}")
        if settings.action_noise is not None and settings.action_noise_std is not None:
            raise ValueError("`action_noise` and `action_noise_std` exclude each other: use one")

    def predict(
        self,
        observation: Observations,
        state: Recalled = None,
        episode_start: Starts = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, Recalled]:
        """The action for one observation or a batch, in the environment's units.

        :param observation: Normalised if the model was trained so, unless it was loaded with ``normalize=True``.
            A model that learnt from a table also takes rows by name.
        :param state: With ``memory``, what the last call returned. Without, it is returned as it is.
        :param episode_start: With ``memory``, whether each observation is its episode's first.
        :param deterministic: With ``False``, SAC and TQC draw from their policy. The other classes add no noise.
        """
        (observation, states), rule = self._recalled(observation, state, episode_start), self._trainer.rule()
        if rule.chooses_itself() or (rule.is_stochastic and not deterministic):
            actions, state = rule.policy_predict(observation, state, episode_start, deterministic)
        else:
            (actions, is_batch), shape = rule.outputs_for(observation), self.action_space.shape
            actions = rule.policy.unscale_action(actions.reshape((-1, *shape) if is_batch else shape))
        return actions, state if states is None else self._next_state(states, actions)

    def q_values(
        self, observation: Observations, actions: np.ndarray, *, state: Recalled = None, episode_start: Starts = None
    ) -> np.ndarray:
        """The expected return: ``(B,)``, or a scalar array for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        :param actions: One for each observation, in the environment's units.
        :param state: With ``memory``, as for ``predict``.
        :param episode_start: Likewise.
        """
        rule, inputs, is_batch = self._inspect_actions(observation, actions, state, episode_start)
        values = self._trainer.scaling.in_env_units(rule.inspect(rule.q_values, *inputs))
        return values if is_batch else values.reshape(())

    def _inspect_actions(
        self, observation: Observations, actions: np.ndarray, state: Recalled, episode_start: Starts
    ) -> tuple[Rule, tuple[Tensors, th.Tensor], bool]:
        rule, tensors, is_batch = self._inspect(observation, state, episode_start)
        actions, shape = np.asarray(actions), (count(tensors), *self.action_space.shape)
        if actions.size != np.prod(shape):
            raise ValueError(f"`actions` has shape {actions.shape} where {shape if is_batch else shape[1:]} is needed")
        if not all_finite(actions):
            raise ValueError("`actions` has a NaN or infinite value")
        scaled = to_tensors(BoxActions(self.action_space).scale(actions), self.policy.device)
        return rule, (tensors, scaled), is_batch
