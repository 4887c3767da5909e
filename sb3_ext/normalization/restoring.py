"""Giving a model's statistics to an environment.

A bare environment is wrapped. A wrapper of the user's that has not been used gets the statistics. One that has been
used keeps its own, since another model may need them, and is refused if they are not the model's.
"""

from copy import deepcopy

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize

from sb3_ext.normalization import vec_normalize
from sb3_ext.normalization.gymnasium_wrappers import OBSERVATIONS, GymnasiumWrappers, VecNormalizeObservation
from sb3_ext.normalization.moments import pooled
from sb3_ext.normalization.states import GYMNASIUM
from sb3_ext.utils.type_aliases import State

# A wrapper that has seen no more than this many observations of each environment was only reset or checked.
_UNUSED_COUNT = 20


def with_statistics(env: VecEnv, state: State, resets: bool) -> VecEnv:
    """Return ``env`` normalising with the statistics of ``state``, in new wrappers where it lacks them.

    :param resets: Whether the episodes start again. If not, the running discounted returns are restored too.
    """
    if GYMNASIUM in state and state[GYMNASIUM] is None and GymnasiumWrappers(env):  # Older files lack the key.
        raise ValueError("The model was trained without Gymnasium's NormalizeObservation: pass `env` without it")
    wrapper = unwrap_vec_normalize(env)
    if wrapper is not None and wrapper.norm_obs != state["norm_obs"]:
        raise ValueError(
            f"The environment's VecNormalize has `norm_obs={wrapper.norm_obs}`, unlike the model's training. Pass "
            "`env` without that wrapper, and the model adds what it needs."
        )
    if state.get(GYMNASIUM) is not None:
        env = _with_gymnasium_statistics(env, state)
    if state.get("vec_normalize", True):
        env = _with_vec_normalize_statistics(env, state, resets)
    return env


def _with_gymnasium_statistics(env: VecEnv, state: State) -> VecEnv:
    saved = state[GYMNASIUM]
    wrappers = GymnasiumWrappers(env)
    if not wrappers:
        if env.observation_space.shape != saved[OBSERVATIONS].mean.shape[1:] or state["norm_obs"]:
            raise _wrong_order_error(env)
        env = VecNormalizeObservation(env, saved["epsilon"])
        wrappers = GymnasiumWrappers(env)
    if _needs_statistics([pooled(wrappers.observations.read())], [pooled(saved[OBSERVATIONS])], _UNUSED_COUNT):
        wrappers.write(saved)
    return env


def _with_vec_normalize_statistics(env: VecEnv, state: State, resets: bool) -> VecEnv:
    wrapper = unwrap_vec_normalize(env)
    if wrapper is None and isinstance(env, VecTransposeImage) and not env.skip:
        # In training, SB3 transposed outside the wrapper, and only if the images were still bytes there.
        wrapper = vec_normalize.frozen_wrapper(env.venv, state)
        env = wrapper if wrapper.norm_obs else VecTransposeImage(wrapper)
    elif wrapper is None:
        wrapper = vec_normalize.frozen_wrapper(env, state)
        env = wrapper

    own = vec_normalize.running_means(vars(wrapper))
    saved = vec_normalize.running_means(state)
    if [np.shape(each.mean) for each in own] != [np.shape(each.mean) for each in saved]:
        raise _wrong_order_error(wrapper)
    # The last of each is the returns', which does not change how the model acts.
    needs_statistics = _needs_statistics(own[:-1], saved[:-1], _UNUSED_COUNT * wrapper.num_envs)
    if needs_statistics or all(each.count < 1 for each in own):
        names = [name for name in (*vec_normalize.STATISTICS, "clip_obs", "epsilon") if name in state]
        vars(wrapper).update({name: deepcopy(state[name]) for name in names})
    if not resets:
        wrapper.returns = np.array(state["returns"], dtype=float).reshape(wrapper.num_envs)
    return env


def _wrong_order_error(env: VecEnv) -> ValueError:
    return ValueError(
        f"The saved normalisation statistics do not fit the observations of {env.observation_space}. "
        "If other wrappers went outside the one that normalised, pass the environment wrapped in that same order."
    )


def _needs_statistics(own: list[RunningMeanStd], saved: list[RunningMeanStd], unused_count: int) -> bool:
    """Tell whether a wrapper is unused, and so takes the saved statistics. Raise if it has used ones that differ."""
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
    """Whether the means are within half a deviation and the deviations within a factor of two, over all entries."""
    if saved.count < 1:
        return True
    own_var = own.var + 1e-8
    saved_var = saved.var + 1e-8
    squared_shift = np.square(own.mean - saved.mean) / saved_var
    squared_doublings = np.square(np.log2(own_var / saved_var) / 2)
    return bool(squared_shift.mean() <= 0.25 and squared_doublings.mean() <= 1)


def _may_have_grown_from(own: RunningMeanStd, saved: RunningMeanStd) -> bool:
    """Whether further data could have turned ``saved`` into ``own``, as between a checkpoint and the end of its run.

    It could if the variance that this implies for the further data is not negative.
    """
    n_further = own.count - saved.count
    if n_further <= 0:
        return False
    least_sum_of_squares = saved.count * (saved.var + own.count / n_further * np.square(own.mean - saved.mean))
    return bool((1.01 * own.count * (own.var + 1e-8) >= least_sum_of_squares).all())
