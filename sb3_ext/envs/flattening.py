"""Turning nested observations, which SB3 cannot hold, into flat ones, which it can.

A ``Tuple`` of ``Discrete`` spaces becomes a ``MultiDiscrete``. Any other ``Tuple``, and a ``Dict`` with more than
arrays in it, becomes a ``Dict`` of one level, whose keys are paths such as ``"0"`` and ``"arm/angle"``. Parts that are
no arrays of numbers are left out. In training, a wrapper flattens each observation. ``predict`` does the same from
the flat space alone, so a saved model does not need the original one.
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
# The spaces that networks can read and files can hold. A subclass of one of these does not count.
_PLAIN_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


# ---- Spaces


def parts_of(space: spaces.Space, path: str = "") -> Iterator[tuple[str, spaces.Space]]:
    """Yield the flat key and the space of each innermost part of nested ``Dict`` and ``Tuple`` spaces."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from parts_of(child, f"{path}/{key}" if path else str(key))
    else:
        yield path, space


def as_plain(space: spaces.Space) -> spaces.Space | None:
    """Describe the values of ``space`` by one of Gymnasium's own array spaces. None if they are no numeric arrays."""
    if type(space) in _PLAIN_SPACES:
        return space
    if isinstance(space, spaces.Box):
        return spaces.Box(space.low, space.high, space.shape, space.dtype.type)
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, start=space.start)
    if space.shape is None or space.dtype is None or space.dtype.kind not in "biuf":  # Booleans, integers or floats.
        return None
    float_type = np.result_type(space.dtype, np.float32).type
    return spaces.Box(-np.inf, np.inf, space.shape or (1,), float_type)


def flat_space(space: spaces.Space) -> spaces.Space:
    """Return the space of the flattened observations. That is ``space`` itself, if it needs no change."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return space
    if isinstance(space, spaces.Dict) and all(type(part) in _PLAIN_SPACES for part in space.values()):
        return space
    if isinstance(space, spaces.Tuple):
        choices = [part for part in space if isinstance(part, spaces.Discrete)]
        if choices and len(choices) == len(space):
            return spaces.MultiDiscrete([int(part.n) for part in choices], start=[int(part.start) for part in choices])

    plain_parts = []  # From a list, unlike from a dict, Gymnasium keeps the order of the keys.
    for key, part in parts_of(space):
        plain = as_plain(part)
        if plain is not None:
            plain_parts.append((key, plain))
    return spaces.Dict(plain_parts)


# ---- Observations


def flatten_observation(observation: object, space: spaces.Space) -> Any:
    """Flatten one nested observation, or a batch of them.

    An observation that is flat already, or that does not fit ``space``, is returned as it is, for later checks.

    :param space: The flat space, from ``flat_space``.
    """
    if isinstance(space, spaces.Dict):
        if isinstance(observation, dict) and observation.keys() == space.spaces.keys():
            values = observation
        else:
            values = dict(_values_by_path(observation, space))
        if values.keys() != space.spaces.keys():
            return observation
        return {key: _as_array(values[key], part) for key, part in space.spaces.items()}

    if isinstance(observation, tuple) and isinstance(space, spaces.MultiDiscrete):
        # A tuple that ends in a dict is the whole result of `reset`, passed by mistake.
        is_tuple_of_choices = (len(observation),) == space.shape and not isinstance(observation[-1], dict)
        if is_tuple_of_choices:
            return np.array(observation, space.dtype).T.copy()  # A batch is a tuple of columns.
    return observation


def _values_by_path(value: object, space: spaces.Dict, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield the flat key and the value of each part of a nested observation that the flat ``space`` has."""
    if path in space.spaces:
        yield path, value
    elif isinstance(value, Mapping | tuple):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, child in children:
            yield from _values_by_path(child, space, f"{path}/{key}" if path else str(key))


def _as_array(value: object, space: spaces.Space) -> np.ndarray:
    """Convert a part to an array, and add the axis of length 1 that ``as_plain`` gave to a space of scalars."""
    array = np.asarray(value)
    lacks_axis = space.shape == (1,) and array.shape[-1:] != (1,)
    return array[..., None] if lacks_axis else array


def _flatten_batch(observations: object, space: spaces.Space, n_envs: int) -> Any:
    """Flatten a vector environment's observations, so that each part has the shape ``(n_envs, *part.shape)``."""
    return map_observations(
        lambda rows, part: rows.reshape(n_envs, *part.shape), flatten_observation(observations, space), space
    )


# ---- Environments


def with_flat_observations(env: Env) -> Env:
    """Wrap a single, SB3 vector or Gymnasium vector environment to flatten its observations, if they need that."""
    wrapper_class: type
    if isinstance(env, VectorEnv):
        space = env.single_observation_space
        wrapper_class = _FlatVectorEnv
    elif isinstance(env, VecEnv):
        space = env.observation_space
        wrapper_class = _FlatVecEnv
    elif isinstance(env, gym.Env):
        space = env.observation_space
        wrapper_class = _FlatEnv
    else:
        return env
    return env if flat_space(space) is space else wrapper_class(env)  # type: ignore[arg-type, return-value]


class _FlatEnv(gym.ObservationWrapper, RecordConstructorArgs):
    """Flattens the observations of a single environment."""

    def __init__(self, env: gym.Env):
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space = flat_space(env.observation_space)

    def observation(self, observation: object) -> Observations:
        if isinstance(observation, list):  # A `Tuple` space accepts lists too.
            observation = tuple(observation)
        return flatten_observation(observation, self.observation_space)


class _FlatVecEnv(VecEnvWrapper):
    """Flattens the observations of an SB3 vector environment, each episode's last included."""

    def __init__(self, venv: VecEnv):
        super().__init__(venv, flat_space(venv.observation_space))

    def reset(self) -> VecEnvObs:
        return _flatten_batch(self.venv.reset(), self.observation_space, self.num_envs)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = flatten_observation(info["terminal_observation"], self.observation_space)
        return _flatten_batch(observations, self.observation_space, self.num_envs), rewards, dones, infos


class _FlatVectorEnv(VectorWrapper):
    """Flattens the observations of a Gymnasium vector environment.

    It is no ``VectorObservationWrapper``, because those miss an episode's last observation in ``info["final_obs"]``.
    """

    def __init__(self, env: VectorEnv):
        super().__init__(env)
        self.single_observation_space = flat_space(env.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def reset(self, **arguments: Any) -> tuple:
        observations, info = self.env.reset(**arguments)
        return _flatten_batch(observations, self.single_observation_space, self.num_envs), info

    def step(self, actions: np.ndarray) -> tuple:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        space = self.single_observation_space
        if "final_obs" in info:
            info = {**info, "final_obs": [flatten_observation(final, space) for final in info["final_obs"]]}
        return _flatten_batch(observations, space, self.num_envs), rewards, terminated, truncated, info
