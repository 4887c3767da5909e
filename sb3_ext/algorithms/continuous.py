"""What NAF and DDPG share: action noise, the target's timing, and Q-values in the environment's units."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise

from sb3_ext import losses
from sb3_ext._spaces import BoxActions, Observations, count
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.replay.batch import Batch
from sb3_ext.schedules import Schedule

_DEFAULT_DISTANCE = 0.2


class ContinuousAlgorithm(OffPolicy):
    _space_kind = spaces.Box
    _instead = "Use DQN, C51, QRDQN, IQN or Rainbow for a Discrete, and A2C for MultiDiscrete or MultiBinary."

    policy: Any
    _actions: BoxActions
    action_noise_std: Schedule | None
    huber_delta: float | None

    @abstractmethod
    def _torch_q_values(self, observations: Any, actions: th.Tensor) -> th.Tensor:
        """``(B,)``, for actions in [-1, 1]."""

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if not np.issubdtype(self.action_space.dtype, np.floating):
            raise ValueError(f"{type(self).__name__} needs a Box of floats, not {self.action_space}. {self._instead}")
        if self.action_noise is not None and not callable(self.action_noise):
            raise ValueError("`action_noise` must be an SB3 ActionNoise. For a number, use `action_noise_std`.")
        if self.action_noise is not None and self.action_noise_std is not None:
            raise ValueError("`action_noise` and `action_noise_std` exclude each other: use one")

    def _noise_std(self) -> Schedule | None:
        return self.action_noise_std

    def _choose(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        return outputs

    def _target_distance(self) -> float:
        return self._scheduled(self.param_noise_distance, _DEFAULT_DISTANCE)

    def _checked_exploration(self, actions: Any, n_envs: int, source: str) -> np.ndarray:
        actions, shape = np.asarray(actions, np.float32), (n_envs, self._actions.low.size)
        if actions.shape != shape or not np.isfinite(actions).all():
            raise ValueError(f"{source} must give finite actions of shape {shape}, not {actions!r:.200}")
        return actions.clip(-1, 1)

    def _add_action_noise(self, actions: np.ndarray, action_noise: ActionNoise | None) -> np.ndarray:
        if action_noise is not None:
            noise = np.asarray(action_noise())
            noise = noise.reshape(-1, actions.shape[1]) if noise.size % actions.shape[1] == 0 else noise
        elif (schedule := self._noise_std()) is not None:
            std = self._scheduled(schedule)
            self.logger.record("rollout/action_noise_std", std)
            noise = self._rng.normal(0, std, actions.shape)
        else:
            return actions
        return np.minimum(np.maximum(actions + noise, -1), 1).astype(np.float32)

    def _after_update(self) -> None:
        if self._n_updates % self.target_update_interval == 0:
            self._update_targets()

    @staticmethod
    def _cloning_loss(actions: th.Tensor, batch: Batch, chosen: th.Tensor | float = 1.0) -> th.Tensor:
        errors = losses.cloning_loss(actions, batch.expert_actions)
        return (batch.weights * batch.cloning_weights * chosen * errors).mean()

    def q_values(self, observation: Observations, actions: np.ndarray) -> np.ndarray:
        """The expected return: ``(B,)``, or a scalar array for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        :param actions: One for each observation, in the environment's units.
        """
        tensors, is_batch = self._prepare_to_inspect(observation)
        actions, shape = np.asarray(actions), (count(tensors), *self._actions.space.shape)
        if actions.size != np.prod(shape):
            raise ValueError(f"`actions` has shape {actions.shape} where {shape if is_batch else shape[1:]} is needed")
        with th.no_grad():
            values = self._torch_q_values(tensors, self._to_tensors(self._actions.scale(actions))).cpu().numpy()
        return values if is_batch else values.reshape(())
