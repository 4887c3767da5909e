"""Normalisation statistics as plain data, which is how a file holds them.

A state is a dict with the settings and statistics of a ``VecNormalize``. Under the key ``GYMNASIUM`` it may have those
of Gymnasium's wrappers too, which are applied first. Where only those were used, ``"vec_normalize"`` is false, and
the other entries describe a ``VecNormalize`` that does nothing.
"""

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.normalization import vec_normalize
from sb3_ext.normalization.gymnasium_wrappers import OBSERVATIONS, REWARDS
from sb3_ext.normalization.moments import moments, pooled
from sb3_ext.utils.type_aliases import State

GYMNASIUM = "gymnasium"
_NO_VEC_NORMALIZE = {
    "vec_normalize": False,
    "training": False,
    "norm_obs": False,
    "norm_reward": False,
    "clip_obs": 10.0,
    "clip_reward": 10.0,
    "gamma": 0.99,
    "epsilon": 1e-8,
    "norm_obs_keys": None,
    "ret_rms": RunningMeanStd(),
    "returns": np.zeros(1),
}


def joined(wrapper: VecNormalize | None, gymnasium: State | None) -> State | None:
    """Build the state of a ``VecNormalize`` and of Gymnasium's wrappers under it. None if there is neither."""
    if wrapper is None and gymnasium is None:
        return None
    outer = _NO_VEC_NORMALIZE if wrapper is None else vec_normalize.state_of(wrapper)
    return {**outer, GYMNASIUM: gymnasium}


def for_observations(state: State | None) -> State | None:
    """Build the state of a single ``VecNormalize`` that does all that was done to observations. None if nothing was."""
    if state is None:
        return None
    gymnasium = state.get(GYMNASIUM)
    inner = None if gymnasium is None else pooled(gymnasium[OBSERVATIONS])
    if gymnasium is None or inner is None or inner.count < 1:
        return state if state["norm_obs"] else None

    merged = {**state, GYMNASIUM: None, "norm_obs": True, "epsilon": gymnasium["epsilon"]}
    if not state["norm_obs"]:
        return {**merged, "obs_rms": inner, "clip_obs": np.inf}
    outer = state["obs_rms"]
    if isinstance(outer, dict) or outer.mean.shape != inner.mean.shape:  # A wrapper between them changed the shape.
        return state
    # Two standardisations in a row are one standardisation.
    inner_var = inner.var + gymnasium["epsilon"]
    mean = inner.mean + np.sqrt(inner_var) * outer.mean
    var = inner_var * (outer.var + state["epsilon"]) - gymnasium["epsilon"]
    return {**merged, "obs_rms": moments(mean, var, outer.count)}


def checked(state: State) -> State:
    """Validate a state that came from a file, and return it. Raise a ``ValueError`` if it is malformed."""
    has_settings = {*vec_normalize.SETTINGS, "returns"} <= state.keys()
    if not has_settings or any(type(mean) is not RunningMeanStd for mean in vec_normalize.running_means(state)):
        raise ValueError("that is not the state of a VecNormalize")
    gymnasium = state.get(GYMNASIUM)
    if gymnasium is None:
        return state

    # Each of these has a row of moments for each wrapper. Those of the rewards are optional.
    statistics = [gymnasium[OBSERVATIONS]]
    if REWARDS in gymnasium:
        statistics.append(gymnasium[REWARDS])
    for rows in statistics:
        if type(rows) is not RunningMeanStd or not np.isfinite(pooled(rows).var + gymnasium["epsilon"]).all():
            raise ValueError("that is not the state of a NormalizeObservation")
    return state
