"""Observations that may be dicts, and the units of actions."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces

Observations: TypeAlias = np.ndarray | dict[str, np.ndarray]
# A model's own generator, or the ``numpy.random`` module where SB3 would use that.
Random: TypeAlias = Any


def map_observations(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply ``function`` to arrays, or key by key to dicts of them."""
    if isinstance(first, dict):
        return {key: function(value, *(other[key] for other in others)) for key, value in first.items()}
    return function(first, *others)


def take(observations: Observations, rows: Any) -> Observations:
    return map_observations(lambda array: array[rows], observations)


def to_tensors(observations: Observations, device: th.device) -> Any:
    return map_observations(lambda array: th.as_tensor(np.asarray(array), device=device), observations)


def arrays_of(observations: Observations) -> list[np.ndarray]:
    return list(observations.values()) if isinstance(observations, dict) else [observations]


def count(observations: Observations) -> int:
    return len(arrays_of(observations)[0])


def all_finite(values: Observations) -> bool:
    if isinstance(values, dict):
        return all(map(all_finite, values.values()))
    return values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size


def best_actions(scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """The index of the best allowed action in each row."""
    return (scores if masks is None else np.where(masks, scores, -np.inf)).argmax(axis=1)


class DiscreteActions:
    """Discrete actions are stored as the environment numbers them; networks count from ``start``."""

    def __init__(self, space: spaces.Discrete):
        self.space = space
        self.n, self.start = int(space.n), int(space.start)

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        return stored

    def choose(self, scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        indices = best_actions(scores, masks)
        return indices + self.start if self.start else indices

    def random(self, rng: np.random.Generator, n: int, masks: np.ndarray | None = None) -> np.ndarray:
        if masks is not None:
            return best_actions(rng.random(masks.shape), masks) + self.start
        if type(self.space).sample is not spaces.Discrete.sample:
            return np.array([self.space.sample() for _ in range(n)])
        # The draws that `Discrete.sample` would make. NumPy is quicker without a size.
        return (np.array([rng.integers(self.n)]) if n == 1 else rng.integers(self.n, size=n)) + self.start

    def from_env(self, actions: Any, n: int, source: str) -> np.ndarray:
        """Check ``n`` actions that ``source`` gave, and return them as stored."""
        array = _numbers(actions, [(n,), (n, 1)], source).reshape(n)
        wrong = (array != np.round(array)) | (array < self.start) | (array >= self.start + self.n)
        if wrong.any():
            raise ValueError(f"{source} gave the action {array[wrong][0]}, which is outside {self.space}")
        return array.astype(np.int64)


class BoxActions:
    """Continuous actions are stored flat and scaled to [-1, 1], as SB3 stores them."""

    def __init__(self, space: spaces.Box):
        self.space = space
        self.low, self.high = space.low.ravel(), space.high.ravel()
        self.half_range = 0.5 * self.high - 0.5 * self.low
        self.centre = 0.5 * self.high + 0.5 * self.low
        # An entry with low == high has one value, stored as 0.
        self.inverse = np.divide(1, self.half_range, out=np.zeros_like(self.half_range), where=self.half_range > 0)

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        actions = np.minimum(np.maximum(self.centre + stored * self.half_range, self.low), self.high)
        return actions.astype(self.centre.dtype, copy=False).reshape(-1, *self.space.shape)

    def scale(self, actions: np.ndarray) -> np.ndarray:
        return ((actions.reshape(-1, self.low.size) - self.centre) * self.inverse).astype(np.float32)

    def choose(self, outputs: np.ndarray, masks: Any) -> np.ndarray:
        return outputs

    def random(self, rng: np.random.Generator, n: int, masks: Any = None) -> np.ndarray:
        return (2 * rng.random((n, self.low.size)) - 1).astype(np.float32)

    def from_env(self, actions: Any, n: int, source: str) -> np.ndarray:
        """Check ``n`` actions that ``source`` gave, and return them as stored."""
        shapes = [(n, *self.space.shape), (n, self.low.size), *([(n,)] if self.low.size == 1 else [])]
        array = _numbers(actions, shapes, source).reshape(n, -1)
        rounding = 1e-5 * np.maximum(np.abs(self.low), np.abs(self.high))
        wrong = ((array < self.low - rounding) | (array > self.high + rounding)).any(axis=1)
        if wrong.any():
            raise ValueError(f"{source} gave the action {array[wrong][0]}, which is outside {self.space}")
        return self.scale(array).clip(-1, 1)


Actions: TypeAlias = DiscreteActions | BoxActions


def actions_for(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box):
        return BoxActions(space)
    raise ValueError(f"Only Discrete and Box action spaces are supported, not {space}")


def _numbers(actions: Any, shapes: list[tuple[int, ...]], source: str) -> np.ndarray:
    try:
        array = np.asarray(actions, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{source} gave {actions!r:.200}, which is not an array of actions") from None
    if array.shape not in shapes:
        raise ValueError(f"{source} gave actions of shape {array.shape} where {shapes[0]} is needed")
    if not all_finite(array):
        raise ValueError(f"{source} gave a NaN or infinite action")
    return array
