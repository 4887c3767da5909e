"""Reading and steering SB3's ``VecNormalize``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.utils.type_aliases import Observations, State

SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
STATISTICS = ("obs_rms", "ret_rms")
# The attribute in which a wrapper from `frozen_wrapper` keeps the settings that apply only inside `learn`.
_WHILE_LEARNING = "_while_learning"
# Pairs of an object's `__dict__` and the values to put back into it.
Checkpoint: TypeAlias = list[tuple[dict[str, object], dict[str, object]]]


def state_of(wrapper: VecNormalize) -> State:
    """The wrapper's settings and statistics. The statistics are not copied, so they follow the wrapper's."""
    attributes = vars(wrapper)
    state = {name: attributes[name] for name in (*SETTINGS, *STATISTICS, "returns") if name in attributes}
    return {**state, **attributes.get(_WHILE_LEARNING, {})}


def running_means(state: State) -> list[RunningMeanStd]:
    """List the moments in a state, or in a wrapper's ``__dict__``: the observations' first, and the returns' last."""
    observed = state.get("obs_rms", {})
    of_observations = list(observed.values()) if isinstance(observed, dict) else [observed]
    return [*of_observations, state["ret_rms"]]


def without_env(state: State) -> VecNormalize:
    """Build a wrapper around no environment, for its ``normalize_obs`` and ``unnormalize_obs``."""
    wrapper = object.__new__(VecNormalize)
    vars(wrapper).update(state, venv=None)
    return wrapper


def frozen_wrapper(env: VecEnv, state: State) -> VecNormalize:
    """Wrap ``env`` with a state's settings, so that it updates statistics and scales rewards only inside ``learning``.

    Evaluating on it then leaves the statistics alone, and gives true returns.
    """
    wrapper = VecNormalize(env, **{name: state[name] for name in SETTINGS})
    setattr(wrapper, _WHILE_LEARNING, {"training": wrapper.training, "norm_reward": wrapper.norm_reward})
    wrapper.training = False
    wrapper.norm_reward = False
    return wrapper


@contextmanager
def learning(wrapper: VecNormalize | None) -> Iterator[None]:
    """Let a ``frozen_wrapper`` behave as the model's did in training, for the length of the block."""
    attributes = {} if wrapper is None else vars(wrapper)
    while_learning = attributes.get(_WHILE_LEARNING, {})
    frozen = {name: attributes[name] for name in while_learning}
    attributes.update(while_learning)
    try:
        yield
    finally:
        attributes.update(frozen)


def checkpoint(wrapper: VecNormalize | None) -> Checkpoint:
    """Note the statistics for ``roll_back``. No array is copied: an update replaces them, and never writes into one."""
    if wrapper is None:
        return []
    means = [vars(mean) for mean in running_means(vars(wrapper))]
    return [(vars(wrapper), {"returns": wrapper.returns}), *((mean, dict(mean)) for mean in means)]


def roll_back(noted: Checkpoint) -> None:
    """Put the statistics back as they were at the checkpoint."""
    for attributes, before in noted:
        attributes.update(before)


def raw_observations(wrapper: VecNormalize, observed: Any, original: Any = None) -> Observations:
    """Give observations as they were before the wrapper normalised them.

    Entries that it does not normalise are taken from ``observed``, because a wrapper outside it, such as
    ``VecTransposeImage``, may have changed them.

    :param observed: The observations that the outermost wrapper returned.
    :param original: The same observations as ``wrapper`` received them; by default those of its latest step.
    """
    if not wrapper.norm_obs:
        return observed
    if original is None:
        original = wrapper.get_original_obs()
    if isinstance(original, dict):
        return {**observed, **{key: original[key] for key in wrapper.norm_obs_keys or ()}}
    if np.shape(original) != np.shape(observed):
        raise ValueError("A wrapper outside VecNormalize changes the observations' shape. Apply VecNormalize last.")
    return original


def update_from_logs(wrapper: VecNormalize, observations: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
    """Update the statistics as if these recorded steps had just been played."""
    if wrapper.norm_obs and isinstance(wrapper.obs_rms, dict):
        for key, mean in wrapper.obs_rms.items():
            mean.update(observations[key])
    elif wrapper.norm_obs:
        wrapper.obs_rms.update(observations)
    returns = []
    running_return = 0.0
    for reward, done in zip(rewards.ravel().tolist(), dones.ravel().tolist(), strict=True):
        running_return = running_return * wrapper.gamma + reward
        returns.append(running_return)
        if done:
            running_return = 0.0
    wrapper.ret_rms.update(np.array(returns))
