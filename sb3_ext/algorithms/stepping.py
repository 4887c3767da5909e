"""Refusing a step or a reset that is not finite, so that it leaves no trace in the model or in ``VecNormalize``."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext._spaces import all_finite, map_observations, take
from sb3_ext.saving.normalization import running_means

Infos: TypeAlias = list[dict[str, Any]]
# Pairs of an object's attributes and their earlier values.
Statistics: TypeAlias = list[tuple[dict[str, Any], dict[str, Any]]]


def statistics_of(normalizer: VecNormalize | None) -> Statistics:
    """Cheap, since an update replaces the arrays and never writes into them."""
    if normalizer is None:
        return []
    means = [vars(mean) for mean in running_means(vars(normalizer))]
    return [(vars(normalizer), {"returns": normalizer.returns}), *((mean, dict(mean)) for mean in means)]


def checked_step(
    model: BaseAlgorithm, env: VecEnv, actions: np.ndarray, then: Callable[[np.ndarray, Infos], None] | None = None
) -> tuple[Any, np.ndarray, np.ndarray, Infos]:
    """``env.step``, and ``then(dones, infos)``. After any failure, the next ``learn`` resets the environments."""
    normalizer = model._vec_normalize_env
    statistics = statistics_of(normalizer)
    try:
        observations, rewards, dones, infos = env.step(actions)
        raw: Any = (observations, rewards) if normalizer is None else (normalizer.old_obs, normalizer.old_reward)
        if not (all_finite(raw[0]) and all_finite(raw[1])) or np.count_nonzero(dones):
            _check_finite(raw[0], raw[1], infos, model.num_timesteps + env.num_envs)
        if then is not None:
            then(dones, infos)
    except BaseException:
        _abandon(model, statistics)
        raise
    return observations, rewards, dones, infos


def check_reset(model: BaseAlgorithm, statistics: Statistics) -> None:
    """``statistics`` are those from before the reset."""
    raw: Any = model._last_obs if model._vec_normalize_env is None else model._last_original_obs
    if not all_finite(raw):
        _abandon(model, statistics)
        _check_finite(raw, np.zeros(model.n_envs), [{}] * model.n_envs, model.num_timesteps)


def _abandon(model: BaseAlgorithm, statistics: Statistics) -> None:
    model._last_obs = None
    for attributes, before in statistics:
        attributes.update(before)


def _check_finite(observations: Any, rewards: np.ndarray, infos: Infos, step: int) -> None:
    """Name the environment and the value if a step's results hold a NaN or an infinity."""
    # Final observations come last: VecNormalize spoils them all once one environment's observation is NaN.
    found = [
        *(("reward", index, reward) for index, reward in enumerate(rewards)),
        *(("observation", index, take(observations, index)) for index in range(len(infos))),
        *(("final observation", index, info.get("terminal_observation", 0)) for index, info in enumerate(infos)),
    ]
    for name, index, values in found:
        if not all_finite(map_observations(np.asarray, values)):
            raise ValueError(
                f"Environment {index} gave a NaN or infinite {name} at step {step}. Nothing of that step was "
                "stored, and the model can still be saved."
            )
