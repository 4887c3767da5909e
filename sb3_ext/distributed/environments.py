"""Giving each worker an environment like the model's."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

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

from sb3_ext.envs.flattening import flattened
from sb3_ext.envs.layers import layers_of

EnvFactory = Callable[[], gym.Env]
# Workers apply the first two themselves, and the others change nothing that a model sees.
_REPRODUCIBLE = (VecFrameStack, VecTransposeImage, VecMonitor, VecCheckNan)


def pickled(name: str, value: Any, advice: str = "", dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> bytes:
    try:
        return dumps(value)
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise ValueError(f"`{name}` cannot be sent to the workers: {error}. {advice}".strip()) from error


def checked_factory(make_env: Any) -> EnvFactory:
    if not callable(make_env):
        raise ValueError(f"`make_env` must be a function that returns an environment, not {make_env!r:.200}")
    return make_env


def _wrappers(env: VecEnv | None) -> list[VecEnvWrapper]:
    """List SB3's vector wrappers in ``env``, from the outside in."""
    return [layer for layer in layers_of(env) if isinstance(layer, VecEnvWrapper)]


def check_reproducible(model: BaseAlgorithm) -> None:
    """Refuse a model whose environment a worker could not stand in for."""
    if model.n_envs != 1:
        raise ValueError(f"`n_envs` must be 1, not {model.n_envs}: each of the `n_workers` has its own environment")
    for wrapper in _wrappers(model.env):
        if type(wrapper) not in _REPRODUCIBLE:
            raise ValueError(
                f"`{type(wrapper).__name__}` does not work across workers, since it wraps only the learner's "
                "environment. Use a Gymnasium wrapper inside `make_env`."
            )


def first_env(env: VecEnv | None) -> gym.Env:
    """The environment inside, without SB3's monitor."""
    if env is None:
        raise ValueError("The model has no environment: pass `env=` or `make_env=` when loading it")
    if not isinstance(env.unwrapped, DummyVecEnv):
        raise ValueError(f"Workers cannot copy the environment in a {type(env.unwrapped).__name__}: pass `make_env=`")
    single = env.unwrapped.envs[0]
    return single.env if type(single) is Monitor else single


def factory_like(env: VecEnv | None, spec: EnvSpec | None) -> EnvFactory:
    """Makes environments from ``spec`` if there is one, which needs no registration in the worker, or copies them."""
    if spec is not None:
        return partial(gym.make, spec)
    return partial(pickle.loads, pickled("env", first_env(env), "Pass `make_env=`."))


def vectorized(make_env: EnvFactory, model: BaseAlgorithm) -> Callable[[], VecEnv]:
    """``make_env`` with the wrappers that SB3 and the user put around the model's environment."""
    pickled("make_env", make_env, "Create what it needs inside it.")
    stacks = [
        (wrapper.stacked_obs.n_stack, wrapper.stacked_obs)
        for wrapper in _wrappers(model.env)
        if isinstance(wrapper, VecFrameStack)
    ]
    return partial(_make, make_env, [(n, _channels_order(stacked)) for n, stacked in reversed(stacks)])


def _channels_order(stacked: Any) -> Any:
    if hasattr(stacked, "sub_stacked_observations"):
        return {key: _channels_order(part) for key, part in stacked.sub_stacked_observations.items()}
    return "first" if stacked.channels_first else "last"


def _make(make_env: EnvFactory, stacks: list[tuple[int, Any]]) -> VecEnv:
    single = flattened(make_env())
    if not isinstance(single, gym.Env):
        raise ValueError(f"`make_env` must return one Gymnasium environment, not {single!r:.200}")
    env: VecEnv = DummyVecEnv([lambda: single if is_wrapped(single, Monitor) else Monitor(single)])
    for n_stack, order in stacks:
        env = VecFrameStack(env, n_stack, order)
    return env
