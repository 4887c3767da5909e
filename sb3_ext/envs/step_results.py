"""Keeping what a step gave, although an environment may write into the same objects again."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ext.envs import masking
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.observations import arrays_of
from sb3_ext.utils.type_aliases import Observations

Info = dict[str, Any]
_ATOMS = {type(None), bool, int, float, str, np.bool_, np.float32, np.float64, np.int64}


def check_apart(observations: Observations, finals: Any, name: str) -> None:
    """For a vector environment of the user's, which resets where nothing can step in."""
    parts = list(finals) if isinstance(finals, np.ndarray) and finals.dtype == object else [finals]
    arrays = [array for part in parts for array in arrays_of(part) if isinstance(array, np.ndarray)]
    if any(np.shares_memory(array, current) for array in arrays for current in arrays_of(observations)):
        raise ValueError(
            f"The environment's {name} lies in the array that its reset wrote into, so it is the next episode's first "
            "observation. Copy it before the reset."
        )


def copied(value: Any) -> Any:
    """``deepcopy`` takes as long as a small environment's step, so the usual values go without it."""
    kind = type(value)
    if (kind is np.ndarray and value.dtype.kind != "O") or (
        kind is dict and _ATOMS.issuperset(map(type, value.values()))
    ):
        return value.copy()
    return deepcopy(value)


def copied_info(info: Info) -> Info:
    return {name: value if type(value) in _ATOMS else copied(value) for name, value in info.items()}


def current(dones: np.ndarray, reset_infos: Sequence[Info], infos: Sequence[Info]) -> list[Info]:
    return [first if done else info for done, first, info in zip(dones, reset_infos, infos, strict=True)]


def mask_of(env: gym.Env) -> np.ndarray:
    return masking.joined(env.get_wrapper_attr("action_masks")(), branch_sizes(env.action_space))
