"""Giving each worker an environment like the model's.

A worker gets a function that makes one Gymnasium environment: the user's ``make_env``, or one that copies the model's.
It then adds the vector wrappers that the model's environment has. Those that it could not reproduce are refused before
any worker starts.
"""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecTransposeImage,
)

from sb3_ext.envs.flattening import with_flat_observations
from sb3_ext.envs.layers import layers_of

EnvFactory = Callable[[], gym.Env]
# The vector wrappers that the model's environment may have. A worker applies the first two itself, and the other two
# change nothing that a model sees.
_REPRODUCIBLE = (VecFrameStack, VecTransposeImage, VecMonitor, VecCheckNan)


class _FrameStack(NamedTuple):
    """The arguments of a ``VecFrameStack``."""

    n_stack: int
    channels_order: str | dict[str, str]


def pickled(name: str, value: object, advice: str = "", dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> bytes:
    """Pickle the argument ``name`` for the workers, or raise a ``ValueError`` that names it and ends in ``advice``."""
    try:
        return dumps(value)
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise ValueError(f"`{name}` cannot be sent to the workers: {error}. {advice}".strip()) from error


def checked_factory(make_env: object) -> EnvFactory:
    """Return the user's ``make_env``, or raise if it is not a function."""
    if not callable(make_env):
        raise ValueError(f"`make_env` must be a function that returns an environment, not {make_env!r:.200}")
    return make_env


def _wrappers(env: VecEnv | None) -> list[VecEnvWrapper]:
    """List SB3's vector wrappers in ``env``, from the outside in."""
    return [layer for layer in layers_of(env) if isinstance(layer, VecEnvWrapper)]


def check_reproducible(model: BaseAlgorithm) -> None:
    """Raise if a worker could not reproduce the model's environment."""
    if model.n_envs != 1:
        raise ValueError(f"`n_envs` must be 1, not {model.n_envs}: each of the `n_workers` has its own environment")
    for wrapper in _wrappers(model.env):
        if type(wrapper) not in _REPRODUCIBLE:
            raise ValueError(
                f"`{type(wrapper).__name__}` does not work across workers, since it wraps only the learner's "
                "environment. Use a Gymnasium wrapper inside `make_env`."
            )


def first_env(env: VecEnv | None) -> gym.Env:
    """Return the first Gymnasium environment inside a ``DummyVecEnv``, without SB3's ``Monitor``."""
    if env is None:
        raise ValueError("The model has no environment: pass `env=` or `make_env=` when loading it")
    if not isinstance(env.unwrapped, DummyVecEnv):
        raise ValueError(f"Workers cannot copy the environment in a {type(env.unwrapped).__name__}: pass `make_env=`")
    single = env.unwrapped.envs[0]
    return single.env if type(single) is Monitor else single


def factory_like(env: VecEnv | None, spec: EnvSpec | None) -> EnvFactory:
    """Make a ``make_env`` for a user who gave none.

    :param env: The model's environment, which is copied if there is no ``spec``.
    :param spec: The spec of an environment that was given by its id. Unlike the id, it needs no registration in the
        worker.
    """
    if spec is not None:
        return partial(gym.make, spec)
    return partial(pickle.loads, pickled("env", first_env(env), "Pass `make_env=`."))


def vectorized(make_env: EnvFactory, model: BaseAlgorithm) -> Callable[[], VecEnv]:
    """Turn ``make_env`` into a function that makes a ``VecEnv`` with the same frame stacking as the model's."""
    pickled("make_env", make_env, "Create what it needs inside it.")  # Fail now, not when the workers start.
    frame_stacks = []
    for wrapper in reversed(_wrappers(model.env)):  # From the inside out, as they will be applied.
        if isinstance(wrapper, VecFrameStack):
            stacked = wrapper.stacked_obs
            frame_stacks.append(_FrameStack(stacked.n_stack, _channels_order(stacked)))
    return partial(_make_vec_env, make_env, frame_stacks)


def _channels_order(stacked: Any) -> Any:
    """Recover ``VecFrameStack``'s ``channels_order`` from its ``StackedObservations``; for a Dict, one for each key."""
    if hasattr(stacked, "sub_stacked_observations"):
        return {key: _channels_order(part) for key, part in stacked.sub_stacked_observations.items()}
    return "first" if stacked.channels_first else "last"


def _make_vec_env(make_env: EnvFactory, frame_stacks: list[_FrameStack]) -> VecEnv:
    """Build a worker's environment. Loading the model adds ``VecTransposeImage`` where that is needed."""
    single = with_flat_observations(make_env())
    if not isinstance(single, gym.Env):
        raise ValueError(f"`make_env` must return one Gymnasium environment, not {single!r:.200}")
    if not is_wrapped(single, Monitor):
        single = Monitor(single)
    env: VecEnv = DummyVecEnv([lambda: single])
    for stack in frame_stacks:
        env = VecFrameStack(env, stack.n_stack, stack.channels_order)
    return env
