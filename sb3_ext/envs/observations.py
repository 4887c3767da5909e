"""Helpers for observations, which are either an array or a dict of arrays. A batch has one observation in each row."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Observations, Tensors

# Up to this many numbers, a kernel that tests one at a time is quicker than NumPy's two calls.
_LARGEST_SIZE_FOR_KERNEL = 256
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
# float32 is precise enough for an entry if its rounding error is at most this share of its standard deviation.
_TOLERATED_ROUNDING = 1e-3


def map_observations(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Return ``function(first, *others)``. If ``first`` is a dict, do that key by key, and return a dict."""
    if isinstance(first, dict):
        return {key: function(value, *(other[key] for other in others)) for key, value in first.items()}
    return function(first, *others)


def select_rows(
    observations: Observations, rows: int | slice | list[int] | np.ndarray | tuple[np.ndarray, int]
) -> Observations:
    """Return ``observations[rows]``, key by key for a dict. As in NumPy, an integer or a slice gives views."""
    if isinstance(observations, dict):
        return {key: array[rows] for key, array in observations.items()}
    return observations[rows]


def to_tensors(observations: Observations, device: th.device) -> Any:
    """Convert observations to tensors on ``device``, without a copy where that is possible."""
    return map_observations(lambda array: th.as_tensor(np.asarray(array), device=device), observations)


def arrays_of(observations: Observations) -> list[np.ndarray]:
    """List the values of a dict, or else the one array."""
    return list(observations.values()) if isinstance(observations, dict) else [observations]


def count_rows(observations: Observations | Tensors) -> int:
    """Return the number of observations in a batch."""
    if isinstance(observations, dict):
        return len(observations[next(iter(observations))])
    return len(observations)


def as_batch(observation: Observations, space: spaces.Space) -> tuple[Observations, bool]:
    """Take one observation or a batch, as SB3's ``predict`` does. Return a batch, and whether it was one already."""
    if isinstance(space, spaces.Dict) and isinstance(observation, dict):
        batch: dict[str, Any] = {}
        was_batch = False
        for key, part in space.items():
            batch[key], part_was_batch = as_batch(observation[key], part)
            was_batch = was_batch or part_was_batch
        return batch, was_batch
    if isinstance(space, spaces.Dict) or isinstance(observation, dict):
        raise ValueError(
            f"The observation {observation!r:.200} is not in {space}. Pass a dict for a Dict space, and an array for "
            "any other."
        )
    array = np.asarray(observation)
    if is_vectorized_observation(array, space):
        return array, True
    return array[None], False


def all_finite(values: Observations) -> bool:
    """Whether no value is NaN or infinite. This runs at every step, so small arrays have a kernel."""
    if isinstance(values, dict):
        return all(map(all_finite, values.values()))
    dtype = values.dtype
    is_usual = type(values) is np.ndarray and (dtype is _FLOAT32 or dtype is _FLOAT64)
    if is_usual and values.size <= _LARGEST_SIZE_FOR_KERNEL:
        return _is_each_finite(values)
    return dtype.kind != "f" or bool(np.isfinite(values).all())


@kernel
def _is_each_finite(values: np.ndarray) -> bool:
    for value in values.flat:  # noqa: SIM110  Numba cannot compile a generator.
        if not np.isfinite(value):
            return False
    return True


def as_narrowest_float(rows: np.ndarray) -> np.ndarray:
    """Convert a batch to float32, or to float64 if float32 would blur how an entry varies, as it does a Unix time."""
    as_float32 = rows.astype(np.float32, copy=False)
    if as_float32 is rows:
        return rows
    rounding_errors = abs(as_float32 - rows).max(axis=0, initial=0)
    is_blurred = rounding_errors > _TOLERATED_ROUNDING * rows.std(axis=0)
    varies = rows.max(axis=0) > rows.min(axis=0)
    return rows.astype(np.float64) if (is_blurred & varies).any() else as_float32
