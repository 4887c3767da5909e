"""Reading and writing Gymnasium's ``NormalizeObservation`` and ``NormalizeReward``, wherever in a ``VecEnv`` they are.

Each environment's wrapper has statistics of its own, and may live in another process. As data they are one
``RunningMeanStd`` with a row for each wrapper.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd as GymnasiumMeanStd
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.layers import layers_of
from sb3_ext.normalization.moments import moments, pooled, stacked
from sb3_ext.utils.type_aliases import State

# The attributes in which the two kinds of wrapper keep their statistics. They are also the keys in a state.
OBSERVATIONS = "obs_rms"
REWARDS = "return_rms"


class VecNormalizeObservation(VecEnvWrapper):
    """Does the work of ``NormalizeObservation`` for a bare ``VecEnv``. Its statistics move only in ``learn``."""

    def __init__(self, venv: VecEnv, epsilon: float):
        super().__init__(venv, gym.spaces.Box(-np.inf, np.inf, venv.observation_space.shape, np.float32))
        self.obs_rms = GymnasiumMeanStd(shape=self.observation_space.shape)
        self.epsilon = epsilon
        self.training = False

    def normalize_obs(self, observations: np.ndarray) -> np.ndarray:
        return ((observations - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + self.epsilon)).astype(np.float32)

    def _observe(self, observations: VecEnvObs) -> np.ndarray:
        self.old_obs = np.asarray(observations)  # The name that VecNormalize has for them.
        if self.training and np.isfinite(self.old_obs).all():
            self.obs_rms.update(self.old_obs)
        return self.normalize_obs(self.old_obs)

    def reset(self) -> np.ndarray:
        return self._observe(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        observations = self._observe(observations)
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self.normalize_obs(info["terminal_observation"])
        return observations, rewards, dones, infos


# The first of each is the wrapper of a single environment.
_CLASSES: dict[str, tuple[type, ...]] = {
    OBSERVATIONS: (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation, VecNormalizeObservation),
    REWARDS: (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}


class _FrozenMeanStd(GymnasiumMeanStd):
    """Moments that ignore updates.

    The wrappers have a switch for that, but it has the same name in both kinds. In another process, only the outer
    wrapper's switch could be reached.
    """

    def update(self, x: np.ndarray) -> None:
        pass


class Wrappers:
    """The wrappers of one kind in an environment. It is false if there are none.

    :param kind: ``OBSERVATIONS`` or ``REWARDS``.
    """

    def __init__(self, env: VecEnv | None, kind: str = OBSERVATIONS):
        layers = layers_of(env)
        self.kind = kind
        self.local = [layer for layer in layers if isinstance(layer, _CLASSES[kind])]
        # The vector environment through which wrappers in other processes are reached.
        self.remote = None if self.local else _with_remote_wrappers(layers, kind)

    def __bool__(self) -> bool:
        return bool(self.local) or self.remote is not None

    @property
    def epsilon(self) -> float:
        """What the wrappers add to the variance before they divide by its root."""
        return float(self._get("epsilon")[0])

    def read(self) -> RunningMeanStd:
        """Copy the statistics, as a row for each wrapper."""
        return stacked(self._get(self.kind))

    def write(self, rows: RunningMeanStd, is_frozen: bool = False) -> None:
        """Give each wrapper its row. If there are more or fewer wrappers than rows, each gets all rows pooled."""
        current = self._get(self.kind)
        if np.shape(current[0].mean) != rows.mean.shape[1:]:
            raise ValueError(
                f"The model's statistics have shape {rows.mean.shape[1:]}, and those of the environment's Gymnasium "
                f"wrapper {np.shape(current[0].mean)}. Pass the environment wrapped in that same order."
            )
        if len(current) != len(rows.mean):
            rows = stacked([pooled(rows)] * len(current))
        values = []
        for mean, var, count in zip(rows.mean, rows.var, np.ravel(rows.count), strict=True):
            value = _FrozenMeanStd() if is_frozen else GymnasiumMeanStd()
            value.mean = mean.copy()
            value.var = var.copy()
            value.count = float(count)
            values.append(value)
        self._set(values)

    @contextmanager
    def holding(self, rows: RunningMeanStd, is_frozen: bool = True) -> Iterator[None]:
        """Give the wrappers these statistics for the length of the block, and then their own again."""
        own = self._get(self.kind)
        self.write(rows, is_frozen)
        try:
            yield
        finally:
            self._set(own)

    def switched_off(self) -> AbstractContextManager[None]:
        """Make the wrappers pass their values on unchanged for the length of the block."""
        shape = np.shape(self._get(self.kind)[0].mean)
        identity = moments(np.zeros(shape), np.full(shape, 1 - self.epsilon), 1)
        return self.holding(stacked([identity]))

    def _get(self, name: str) -> list[Any]:
        if self.remote is not None:
            return list(self.remote.get_attr(name))
        return [getattr(wrapper, name) for wrapper in self.local]

    def _set(self, values: list[GymnasiumMeanStd]) -> None:
        if self.remote is None:
            for wrapper, value in zip(self.local, values, strict=True):
                setattr(wrapper, self.kind, value)
        elif isinstance(self.remote, AsyncVectorEnv):
            self.remote.set_attr(self.kind, values)
        else:
            for index, value in enumerate(values):
                self.remote.env_method("set_wrapper_attr", self.kind, value, indices=index)


def _with_remote_wrappers(layers: list[Any], kind: str) -> SubprocVecEnv | AsyncVectorEnv | None:
    """Find the vector environment whose worker processes all have a wrapper of this kind."""
    for layer in layers:
        if isinstance(layer, SubprocVecEnv) and not layer.closed and all(layer.env_is_wrapped(_CLASSES[kind][0])):
            return layer
        if isinstance(layer, AsyncVectorEnv) and not layer.closed and all(layer.call("has_wrapper_attr", kind)):
            return layer
    return None


class GymnasiumWrappers:
    """Both kinds of wrapper in an environment. It is false if its observations are not normalised in this way.

    Reward statistics alone are not kept, because a model acts the same without them.
    """

    def __init__(self, env: VecEnv | None):
        self.observations = Wrappers(env, OBSERVATIONS)
        self.rewards = Wrappers(env if self.observations else None, REWARDS)

    def __bool__(self) -> bool:
        return bool(self.observations)

    def read(self) -> State | None:
        """Copy the statistics, under the keys ``OBSERVATIONS``, ``REWARDS`` and ``"epsilon"``."""
        if not self:
            return None
        state = {each.kind: each.read() for each in (self.observations, self.rewards) if each}
        return {**state, "epsilon": self.observations.epsilon}

    def write(self, state: State) -> None:
        """Give the wrappers what ``read`` returned."""
        for each in (self.observations, self.rewards):
            if each and each.kind in state:
                each.write(state[each.kind])


@contextmanager
def learning(env: VecEnv | None) -> Iterator[None]:
    """Let the statistics of a ``VecNormalizeObservation`` in ``env`` move for the length of the block."""
    with ExitStack() as undo:
        for layer in layers_of(env):
            if isinstance(layer, VecNormalizeObservation):
                undo.callback(setattr, layer, "training", layer.training)
                layer.training = True
        yield
