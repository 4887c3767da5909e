"""Observations that SB3 cannot hold, as ones that it can.

A Tuple of ``Discrete`` becomes a ``MultiDiscrete``. Any other Tuple, and a Dict with more than arrays in it, becomes a
flat Dict with keys such as ``"0"`` and ``"arm/angle"``. A model's space says all that ``predict`` needs to do the same.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.observations import map_observations
from sb3_ext.utils.type_aliases import Observations

Env = TypeVar("Env")
_PLAIN = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts_of(space: spaces.Space, path: str = "") -> Iterator[tuple[str, spaces.Space]]:
    """The spaces inside, at any depth, each with its flat key."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts_of(part, f"{path}/{key}" if path else str(key))
    else:
        yield path, space


def as_plain(space: spaces.Space) -> spaces.Space | None:
    """One of the kinds that files and networks know. None if its values are no arrays of numbers."""
    if type(space) in _PLAIN:
        return space
    if isinstance(space, spaces.Box):
        return spaces.Box(space.low, space.high, space.shape, space.dtype.type)
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, start=space.start)
    if space.shape is None or space.dtype is None or space.dtype.kind not in "biuf":
        return None
    return spaces.Box(-np.inf, np.inf, space.shape or (1,), np.result_type(space.dtype, np.float32).type)


def flat_space(space: spaces.Space) -> spaces.Space:
    """The same object, if it needs no change."""
    if isinstance(space, spaces.Tuple):
        choices = [part for part in space if isinstance(part, spaces.Discrete)]
        if len(choices) == len(space) > 0:
            return spaces.MultiDiscrete([int(part.n) for part in choices], start=[int(part.start) for part in choices])
    elif not isinstance(space, spaces.Dict) or all(type(part) in _PLAIN for part in space.values()):
        return space
    return spaces.Dict([(key, plain) for key, part in parts_of(space) if (plain := as_plain(part)) is not None])


def flat(observation: object, space: spaces.Space) -> Any:
    """One observation or a batch, for the ``flat_space`` of its own. What does not fit that is returned as it is."""
    if isinstance(space, spaces.Dict):
        if isinstance(observation, dict) and observation.keys() == space.spaces.keys():
            given = observation
        else:
            given = dict(_values_in(observation, space))
        if given.keys() != space.spaces.keys():
            return observation
        return {key: _shaped(given[key], part) for key, part in space.spaces.items()}
    is_tuple = isinstance(observation, tuple) and (len(observation),) == space.shape
    if is_tuple and isinstance(space, spaces.MultiDiscrete) and not isinstance(observation[-1], dict):  # type: ignore[index]
        return np.array(observation, space.dtype).T.copy()
    return observation


def _values_in(value: object, space: spaces.Dict, path: str = "") -> Iterator[tuple[str, object]]:
    if path in space.spaces:
        yield path, value
    elif isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _values_in(part, space, f"{path}/{key}" if path else str(key))


def _shaped(value: object, space: spaces.Space) -> np.ndarray:
    array = np.asarray(value)
    return array[..., None] if space.shape == (1,) and array.shape[-1:] != (1,) else array


def _flat_batch(observations: object, space: spaces.Space, n: int) -> Any:
    return map_observations(lambda rows, part: rows.reshape(n, *part.shape), flat(observations, space), space)


def flattened(env: Env) -> Env:
    """An environment of any of the three kinds, in a wrapper of its kind if it needs one."""
    if isinstance(env, VectorEnv):
        space, wrapper = env.single_observation_space, _FlatVectorEnv
    elif isinstance(env, gym.Env | VecEnv):
        space, wrapper = env.observation_space, _FlatVecEnv if isinstance(env, VecEnv) else _FlatEnv  # type: ignore[assignment]
    else:
        return env
    return env if flat_space(space) is space else wrapper(env)  # type: ignore[arg-type, return-value]


class _FlatEnv(gym.ObservationWrapper, RecordConstructorArgs):
    def __init__(self, env: gym.Env):
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space = flat_space(env.observation_space)

    def observation(self, observation: object) -> Observations:
        is_list = isinstance(observation, list)  # A Tuple contains these too.
        return flat(tuple(observation) if is_list else observation, self.observation_space)  # type: ignore[arg-type]


class _FlatVecEnv(VecEnvWrapper):
    def __init__(self, venv: VecEnv):
        super().__init__(venv, flat_space(venv.observation_space))

    def reset(self) -> VecEnvObs:
        return _flat_batch(self.venv.reset(), self.observation_space, self.num_envs)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = flat(info["terminal_observation"], self.observation_space)
        return _flat_batch(observations, self.observation_space, self.num_envs), rewards, dones, infos


class _FlatVectorEnv(VectorWrapper):
    """Gymnasium's observation wrappers miss the last observation of an episode."""

    def __init__(self, env: VectorEnv):
        super().__init__(env)
        self.single_observation_space = flat_space(env.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def reset(self, **arguments: Any) -> tuple:
        observations, info = self.env.reset(**arguments)
        return _flat_batch(observations, self.single_observation_space, self.num_envs), info

    def step(self, actions: np.ndarray) -> tuple:
        observations, *results, info = self.env.step(actions)
        if "final_obs" in info:
            info = {**info, "final_obs": [flat(final, self.single_observation_space) for final in info["final_obs"]]}
        return _flat_batch(observations, self.single_observation_space, self.num_envs), *results, info
