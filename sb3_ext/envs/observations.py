"""Observations that may be dicts, and the units of actions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_ext.utils.type_aliases import Observations, Tensors

# For so few numbers, Python is quicker than a call to NumPy.
_FEW = 16


def map_observations(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply ``function`` to arrays, or key by key to dicts of them."""
    if isinstance(first, dict):
        return {key: function(value, *(other[key] for other in others)) for key, value in first.items()}
    return function(first, *others)


def take(
    observations: Observations, rows: int | slice | list[int] | np.ndarray | tuple[np.ndarray, int]
) -> Observations:
    if isinstance(observations, dict):
        return {key: array[rows] for key, array in observations.items()}
    return observations[rows]


def to_tensors(observations: Observations, device: th.device) -> Any:
    return map_observations(lambda array: th.as_tensor(np.asarray(array), device=device), observations)


def arrays_of(observations: Observations) -> list[np.ndarray]:
    return list(observations.values()) if isinstance(observations, dict) else [observations]


def count(observations: Observations | Tensors) -> int:
    return len(observations[next(iter(observations))]) if isinstance(observations, dict) else len(observations)


def as_batch(observation: Observations, space: spaces.Space) -> tuple[Observations, bool]:
    """From one observation or a batch, as SB3's ``predict`` takes them. Also says whether it was a batch."""
    if isinstance(space, spaces.Dict) != isinstance(observation, dict):
        raise ValueError(f"The observation {observation!r:.200} is not in {space}")
    if isinstance(observation, dict):
        parts = {key: as_batch(observation[key], space[key]) for key in space}  # type: ignore[index, attr-defined]
        return {key: part[0] for key, part in parts.items()}, any(part[1] for part in parts.values())  # type: ignore[misc]
    is_batch = is_vectorized_observation(array := np.asarray(observation), space)
    return array if is_batch else array[None], is_batch


def all_finite(values: Observations) -> bool:
    if isinstance(values, dict):
        return all(map(all_finite, values.values()))
    if values.dtype.kind != "f" or (values.size <= _FEW and math.isfinite(sum(values.ravel().tolist()))):
        return True
    return np.count_nonzero(np.isfinite(values)) == values.size


def narrowest(rows: np.ndarray) -> np.ndarray:
    """As float32, unless that would blur an entry's differences, as it does a Unix time's."""
    narrow = rows.astype(np.float32, copy=False)
    blurs = (
        narrow is not rows
        and (abs(narrow - rows).max(axis=0, initial=0) > 1e-3 * rows.std(axis=0))[np.ptp(rows, axis=0) > 0].any()
    )
    return rows.astype(np.float64) if blurs else narrow
