"""``VecNormalize`` statistics as data, so that they travel with the model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from sb3_ext._spaces import Observations

# For those who apply the statistics, to filter out what `load` says.
RAW_OBSERVATIONS_WARNING = "(?s).* was trained under VecNormalize, so `predict`"
_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_STATISTICS = ("obs_rms", "ret_rms")
# On a wrapper made by `attach`: the settings that apply only inside `learn`.
_WHILE_LEARNING = "_while_learning"


def state_of(env: VecNormalize) -> dict[str, Any]:
    state = {name: vars(env)[name] for name in (*_SETTINGS, *_STATISTICS, "returns") if name in vars(env)}
    return deepcopy({**state, **vars(env).get(_WHILE_LEARNING, {})})


def checked(state: Any) -> dict[str, Any]:
    """A state from a file."""
    if not {*_SETTINGS, "returns"} <= state.keys() or not all(type(m) is RunningMeanStd for m in running_means(state)):
        raise ValueError("that is not the state of a VecNormalize")
    return state


def running_means(holder: dict[str, Any]) -> list[RunningMeanStd]:
    observed = holder.get("obs_rms", {})
    return [*(observed.values() if isinstance(observed, dict) else [observed]), holder["ret_rms"]]


def attach(env: VecEnv, state: dict[str, Any], resets: bool) -> VecEnv:
    """Wrap a bare ``env`` with saved statistics. A wrapper of the user's gets them only if it has none of its own."""
    wrapper = unwrap_vec_normalize(env)
    if wrapper is None:
        # SB3 would have put the transposition outside.
        transposes = isinstance(env, VecTransposeImage) and not env.skip
        inner = env.venv if transposes else env  # type: ignore[attr-defined]
        wrapper = VecNormalize(inner, **{name: state[name] for name in _SETTINGS})
        # Evaluating must neither move the statistics nor report scaled rewards.
        setattr(wrapper, _WHILE_LEARNING, {"training": wrapper.training, "norm_reward": wrapper.norm_reward})
        wrapper.training = wrapper.norm_reward = False
        env = VecTransposeImage(wrapper) if transposes and not wrapper.norm_obs else wrapper
    own = running_means(vars(wrapper))
    if all(mean.count < 1 for mean in own) and wrapper.norm_obs == state["norm_obs"]:
        if [np.shape(mean.mean) for mean in own] != [np.shape(mean.mean) for mean in running_means(state)]:
            raise ValueError(
                f"The saved VecNormalize statistics do not fit the observations of {wrapper.observation_space}. "
                "If other wrappers went outside VecNormalize, pass the environment wrapped in that same order."
            )
        vars(wrapper).update(
            deepcopy({name: state[name] for name in (*_STATISTICS, "clip_obs", "epsilon") if name in state})
        )
    elif wrapper.norm_obs != state["norm_obs"] or own[0].count < running_means(state)[0].count / 2:
        warnings.warn(
            "The environment's VecNormalize keeps its own settings and statistics, which are not those that the model "
            "was trained under. Pass the environment without it to use the saved ones.",
            stacklevel=2,
        )
    if not resets:
        wrapper.returns = np.array(state["returns"], dtype=float).reshape(wrapper.num_envs)
    return env


@contextmanager
def training(env: VecEnv | None) -> Iterator[None]:
    """Let a wrapper that ``attach`` froze behave as it did in training."""
    attributes = {} if env is None or (wrapper := unwrap_vec_normalize(env)) is None else vars(wrapper)
    settings = attributes.get(_WHILE_LEARNING, {})
    frozen = {name: attributes[name] for name in settings}
    attributes.update(settings)
    try:
        yield
    finally:
        attributes.update(frozen)


def detached(state: dict[str, Any]) -> VecNormalize:
    """A wrapper around nothing, which can normalise."""
    wrapper = object.__new__(VecNormalize)
    vars(wrapper).update(state, venv=None)
    return wrapper


def snapshot(env: VecNormalize | None) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """For ``roll_back``. Cheap, since an update replaces the arrays and never writes into them."""
    if env is None:
        return []
    means = [vars(mean) for mean in running_means(vars(env))]
    return [(vars(env), {"returns": env.returns}), *((mean, dict(mean)) for mean in means)]


def roll_back(snapshot: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for attributes, before in snapshot:
        attributes.update(before)


def raw_observations(env: VecNormalize, observed: Any, original: Any = None) -> Observations:
    """What was ``observed``, before ``env`` normalised it: ``original``, by default the latest that it received.

    Images stay as a wrapper further out has transposed them.
    """
    if not env.norm_obs:
        return observed
    original = env.get_original_obs() if original is None else original
    if isinstance(original, dict):
        return {**observed, **{key: original[key] for key in env.norm_obs_keys or ()}}
    if np.shape(original) != np.shape(observed):
        raise ValueError("A wrapper outside VecNormalize changes the observations' shape. Apply VecNormalize last.")
    return original


def absorb(env: VecNormalize, observations: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
    """Update the statistics as if recorded steps had just been played."""
    if env.norm_obs and isinstance(env.obs_rms, dict):
        for key, mean in env.obs_rms.items():
            mean.update(observations[key])
    elif env.norm_obs:
        env.obs_rms.update(observations)
    returns, running = [], 0.0
    for reward, done in zip(rewards.ravel().tolist(), dones.ravel().tolist(), strict=True):
        returns.append(running * env.gamma + reward)
        running = 0.0 if done else returns[-1]
    env.ret_rms.update(np.array(returns))
