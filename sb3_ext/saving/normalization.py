"""Normalisation statistics as data, so that they travel with the model.

A state has ``VecNormalize``'s settings and statistics. Under ``GYMNASIUM`` it may have those of Gymnasium's wrappers,
which come first; ``"vec_normalize": False`` then says that the rest only stands in for a wrapper that was not there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from sb3_ext._spaces import Observations
from sb3_ext.saving import gym_statistics
from sb3_ext.saving.gym_statistics import OBSERVATIONS, REWARDS, State, moments, pooled

_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_STATISTICS = ("obs_rms", "ret_rms")
# On a wrapper made by `attach`: the settings that apply only inside `learn`.
_WHILE_LEARNING = "_while_learning"
GYMNASIUM = "gymnasium"
_NO_VEC_NORMALIZE = {
    **dict.fromkeys(("vec_normalize", "training", "norm_obs", "norm_reward"), False),
    **{"clip_obs": 10.0, "clip_reward": 10.0, "gamma": 0.99, "epsilon": 1e-8, "norm_obs_keys": None},
    **{"ret_rms": RunningMeanStd(), "returns": np.zeros(1)},
}
# A wrapper that has seen no more than this from each environment was only reset or checked.
_UNUSED_COUNT = 20
# Objects' attributes, each with the values to put back.
Snapshot: TypeAlias = list[tuple[dict[str, object], dict[str, object]]]


def state_of(env: VecNormalize) -> State:
    """It shares the wrapper's statistics, and so follows them."""
    state = {name: vars(env)[name] for name in (*_SETTINGS, *_STATISTICS, "returns") if name in vars(env)}
    return {**state, **vars(env).get(_WHILE_LEARNING, {})}


def joined(wrapper: VecNormalize | None, gymnasium: State | None) -> State | None:
    if wrapper is None and gymnasium is None:
        return None
    return {**(_NO_VEC_NORMALIZE if wrapper is None else state_of(wrapper)), GYMNASIUM: gymnasium}


def for_observations(state: State | None) -> State | None:
    """The state of one ``VecNormalize`` that would do all that was done to observations. None if nothing was."""
    if state is None:
        return None
    if (first := state.get(GYMNASIUM)) is None or (seen := pooled(first[OBSERVATIONS])).count < 1:
        return state if state["norm_obs"] else None
    merged = {**state, GYMNASIUM: None, "norm_obs": True, "epsilon": first["epsilon"]}
    if not state["norm_obs"]:
        return {**merged, "obs_rms": seen, "clip_obs": np.inf}
    then, var = state["obs_rms"], seen.var + first["epsilon"]
    if isinstance(then, dict) or then.mean.shape != seen.mean.shape:  # Something between them changed the shape.
        return state
    both = seen.mean + np.sqrt(var) * then.mean, var * (then.var + state["epsilon"]) - first["epsilon"]
    return {**merged, "obs_rms": moments(*both, then.count)}


def checked(state: State) -> State:
    """A state from a file."""
    if not {*_SETTINGS, "returns"} <= state.keys() or not all(type(m) is RunningMeanStd for m in running_means(state)):
        raise ValueError("that is not the state of a VecNormalize")
    if (inner := state.get(GYMNASIUM)) is not None:
        for rows in (inner[OBSERVATIONS], inner.get(REWARDS, inner[OBSERVATIONS])):
            if type(rows) is not RunningMeanStd or not np.isfinite(pooled(rows).var + inner["epsilon"]).all():
                raise ValueError("that is not the state of a NormalizeObservation")
    return state


def running_means(holder: State) -> list[RunningMeanStd]:
    observed = holder.get("obs_rms", {})
    return [*(observed.values() if isinstance(observed, dict) else [observed]), holder["ret_rms"]]


def attach(env: VecEnv, state: State, resets: bool) -> VecEnv:
    """Wrap a bare ``env`` with saved statistics. A wrapper of the user's gets them, unless its own will do."""
    inner, wrappers, wrapper = state.get(GYMNASIUM), gym_statistics.Statistics(env), unwrap_vec_normalize(env)
    if wrappers and inner is None and GYMNASIUM in state:  # Older files do not tell.
        raise ValueError("The model was trained without Gymnasium's NormalizeObservation: pass `env` without it")
    if wrapper is not None and wrapper.norm_obs != state["norm_obs"]:
        raise ValueError(
            f"The environment's VecNormalize has `norm_obs={wrapper.norm_obs}`, unlike the model's training. Pass "
            "`env` without that wrapper, and the model adds what it needs."
        )
    if inner is not None:
        if not wrappers:
            if env.observation_space.shape != inner[OBSERVATIONS].mean.shape[1:] or state["norm_obs"]:
                raise _other_order(env)
            wrappers = gym_statistics.Statistics(env := gym_statistics.VecNormalizeObservation(env, inner["epsilon"]))
        if _needs([pooled(wrappers.observations.read())], [pooled(inner[OBSERVATIONS])], _UNUSED_COUNT):
            wrappers.write(inner)
    return _attach_vec_normalize(env, state, resets) if state.get("vec_normalize", True) else env


def _attach_vec_normalize(env: VecEnv, state: State, resets: bool) -> VecEnv:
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
    own, saved = running_means(vars(wrapper)), running_means(state)
    if [np.shape(mean.mean) for mean in own] != [np.shape(mean.mean) for mean in saved]:
        raise _other_order(wrapper)
    if _needs(own[:-1], saved[:-1], _UNUSED_COUNT * wrapper.num_envs) or all(mean.count < 1 for mean in own):
        vars(wrapper).update(
            deepcopy({name: state[name] for name in (*_STATISTICS, "clip_obs", "epsilon") if name in state})
        )
    if not resets:
        wrapper.returns = np.array(state["returns"], dtype=float).reshape(wrapper.num_envs)
    return env


def _other_order(env: VecEnv) -> ValueError:
    return ValueError(
        f"The saved normalisation statistics do not fit the observations of {env.observation_space}. "
        "If other wrappers went outside the one that normalised, pass the environment wrapped in that same order."
    )


def _needs(own: list[RunningMeanStd], saved: list[RunningMeanStd], unused_count: int) -> bool:
    """Whether a wrapper is to take the model's statistics. Used ones stay, since another model may need them."""
    pairs = list(zip(own, saved, strict=True))
    if any(mine.count <= unused_count and mine.count < theirs.count for mine, theirs in pairs):
        return True
    if all(_is_near(*pair) or _may_have_grown_from(*pair) for pair in pairs):
        return False
    raise ValueError(
        "The environment's wrapper normalises with other statistics than those that the model was trained under. Pass "
        "a new wrapper or none, to use the saved ones. To use its own on purpose, make a new model on it and call "
        "`set_parameters`."
    )


def _is_near(own: RunningMeanStd, saved: RunningMeanStd) -> bool:
    """Within half a deviation and a factor of two, as a root mean square over the entries."""
    own_var, saved_var = own.var + 1e-8, saved.var + 1e-8
    shift, stretch = np.square(own.mean - saved.mean) / saved_var, np.square(np.log2(own_var / saved_var) / 2)
    return bool(saved.count < 1 or (shift.mean() <= 0.25 and stretch.mean() <= 1))


def _may_have_grown_from(own: RunningMeanStd, saved: RunningMeanStd) -> bool:
    """As a run's final statistics have from a checkpoint's: what came later has a variance of 0 or more."""
    if (later := own.count - saved.count) <= 0:
        return False
    least = saved.count * (saved.var + own.count / later * np.square(own.mean - saved.mean))
    return bool((1.01 * own.count * (own.var + 1e-8) >= least).all())


@contextmanager
def training(env: VecEnv | None) -> Iterator[None]:
    """Let a wrapper that ``attach`` froze behave as it did in training."""
    attributes = {} if env is None or (wrapper := unwrap_vec_normalize(env)) is None else vars(wrapper)
    settings = attributes.get(_WHILE_LEARNING, {})
    frozen = {name: attributes[name] for name in settings}
    attributes.update(settings)
    try:
        with gym_statistics.training(env):
            yield
    finally:
        attributes.update(frozen)


def detached(state: State) -> VecNormalize:
    """A wrapper around nothing, which can normalise."""
    wrapper = object.__new__(VecNormalize)
    vars(wrapper).update(state, venv=None)
    return wrapper


def snapshot(env: VecNormalize | None) -> Snapshot:
    """For ``roll_back``. Cheap, since an update replaces the arrays and never writes into them."""
    if env is None:
        return []
    means = [vars(mean) for mean in running_means(vars(env))]
    return [(vars(env), {"returns": env.returns}), *((mean, dict(mean)) for mean in means)]


def roll_back(snapshot: Snapshot) -> None:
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
