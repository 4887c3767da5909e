"""Copying what an environment's step returned, since the environment may write into the same objects again.

Many environments reuse one observation array or one info dict. Without a copy, an episode's last observation would be
overwritten by the reset that follows it.
"""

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
# The common types whose values cannot change, and so need no copy.
_IMMUTABLE_TYPES = {type(None), bool, int, float, str, np.bool_, np.float32, np.float64, np.int64}


def check_final_not_overwritten(observations: Observations, finals: Any, name: str) -> None:
    """Raise if the reset has overwritten an episode's last observation.

    This is for the user's own vector environment, which resets where no copy can be taken in time.

    :param observations: What the step returned, after the reset.
    :param finals: One last observation, or an object array with those of all environments.
    :param name: The key under which ``finals`` came, for the message.
    """
    is_one_for_each = isinstance(finals, np.ndarray) and finals.dtype == object
    each_final = list(finals) if is_one_for_each else [finals]
    final_arrays = [array for final in each_final for array in arrays_of(final) if isinstance(array, np.ndarray)]
    if any(np.shares_memory(final, current) for final in final_arrays for current in arrays_of(observations)):
        raise ValueError(
            f"The environment's {name} lies in the array that its reset wrote into, so it is the next episode's first "
            "observation. Copy it before the reset."
        )


def quick_deepcopy(value: Any) -> Any:
    """Copy ``value`` deeply. ``deepcopy`` takes as long as a small environment's step, so usual values avoid it."""
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind != "O":
        return value.copy()
    if kind is dict and _IMMUTABLE_TYPES.issuperset(map(type, value.values())):
        return value.copy()
    return deepcopy(value)


def copy_info(info: Info) -> Info:
    """Copy an info dict deeply."""
    return {name: value if type(value) in _IMMUTABLE_TYPES else quick_deepcopy(value) for name, value in info.items()}


def infos_after_resets(dones: np.ndarray, reset_infos: Sequence[Info], step_infos: Sequence[Info]) -> list[Info]:
    """List the info that came with each environment's present observation: the reset's if it was done."""
    return [
        reset_info if done else step_info
        for done, reset_info, step_info in zip(dones, reset_infos, step_infos, strict=True)
    ]


def copy_action_mask(env: gym.Env) -> np.ndarray:
    """Call a single environment's ``action_masks()``, and return a copy with one boolean for each column."""
    return masking.as_flat_masks(env.get_wrapper_attr("action_masks")(), branch_sizes(env.action_space))
