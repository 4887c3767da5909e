"""Refuse observations that no network can act on: those that are not finite, or are outside a discrete space."""

import math

import numpy as np
from gymnasium import spaces

from sb3_ext.envs.observations import all_finite

_FLOAT32 = np.dtype(np.float32)
# Up to this length, Python's `sum` checks a vector more quickly than a call to NumPy.
_SHORT_VECTOR = 32


def check_observation(observation: object, space: spaces.Space, name: str = "The observation") -> None:
    """Raise a ``ValueError`` if one observation, or any in a batch, has a value that the model cannot act on.

    The bounds of a ``Box`` are not checked, since environments often exceed them. A wrong shape or structure passes
    here, and gets its own error when the observation is turned into tensors.
    """
    if type(observation) is np.ndarray and observation.dtype.kind != "O":
        # `predict` is a hot path, and mostly gets one short vector. For that, Python is quicker than a call to NumPy.
        is_short_vector = observation.dtype is _FLOAT32 and observation.ndim == 1 and len(observation) <= _SHORT_VECTOR
        if is_short_vector and type(space) is spaces.Box and math.isfinite(sum(observation.tolist())):
            return
        values = observation
    elif isinstance(observation, dict):
        if isinstance(space, spaces.Dict):
            for key, part in space.spaces.items():
                if key in observation:
                    check_observation(observation[key], part, f"The observation's `{key}`")
        return
    else:
        try:
            values = np.asarray(observation, dtype=np.float64)  # This turns None into NaN.
        except (TypeError, ValueError, RuntimeError):
            return

    if not all_finite(values):
        raise ValueError(
            f"{name} has a NaN or infinite value{_first_place(~np.isfinite(values))}, so the model cannot act on it. "
            "Replace the missing reading, or fall back to a safe action."
        )
    if type(space) is not spaces.Box:
        _check_discrete(values, space, name)


def _check_discrete(values: np.ndarray, space: spaces.Space, name: str) -> None:
    """Raise if ``space`` is discrete, and a value is outside its range or is no whole number."""
    if values.dtype.kind not in "biuf":  # Booleans, integers or floats.
        return
    if isinstance(space, spaces.Discrete):
        start = int(space.start)
        stop = start + int(space.n)
        if values.size == 1 and start <= values.item() < stop and values.item() % 1 == 0:  # Quicker than NumPy.
            return
        is_outside = (values < start) | (values >= stop)
    elif isinstance(space, spaces.MultiDiscrete) and values.shape[-space.nvec.ndim :] == space.shape:
        is_outside = (values < space.start) | (values - space.start >= space.nvec)
    elif isinstance(space, spaces.MultiBinary):
        is_outside = (values < 0) | (values > 1)
    else:
        return
    if values.dtype.kind == "f":
        is_outside = is_outside | (values != np.floor(values))
    if np.count_nonzero(is_outside):
        raise ValueError(
            f"{name} has the value {values[is_outside][0]:g}{_first_place(is_outside)}, which is outside {space}. "
            "Encode it as the environment did in training."
        )


def _first_place(is_wrong: np.ndarray) -> str:
    """Say where the first wrong value is, for an error message. A scalar has no index."""
    if np.ndim(is_wrong) == 0:
        return ""
    return f" at index {np.argwhere(is_wrong)[0].tolist()}"
