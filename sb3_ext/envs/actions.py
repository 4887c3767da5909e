"""Actions in the environment's units, as a buffer stores them, and as a network takes them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_ext.envs.observations import all_finite
from sb3_ext.utils.type_aliases import Observations

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def branch_sizes(space: Any) -> list[int]:
    """How many choices each entry of a discrete action has. Networks and masks have a column for each choice."""
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.ravel().tolist()


class DiscreteActions:
    """Discrete actions are stored as the environment numbers them. Less ``start``, they are a network's columns."""

    shape: tuple[int, ...] = ()

    def __init__(self, space: spaces.Space):
        self.space, self.sizes = space, branch_sizes(space)
        self.n = sum(self.sizes)
        self.first: Any = 0  # The first column of each branch.
        self.start: Any = int(space.start) if isinstance(space, spaces.Discrete) else 0

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        return stored

    def for_networks(self, stored: np.ndarray) -> np.ndarray:
        columns = stored.reshape(-1, *self.shape).astype(np.int64, copy=False)
        return columns - self.start if self.shape or self.start else columns

    def best(self, scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """The column of the best allowed action in each row."""
        return (scores if masks is None else np.where(masks, scores, -np.inf)).argmax(axis=1)

    def choose(self, scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        columns = self.best(scores, masks)
        return columns + self.start if self.shape or self.start else columns

    def random(self, rng: np.random.Generator, n: int, masks: np.ndarray | None = None) -> np.ndarray:
        if masks is not None:
            return self.choose(rng.random(masks.shape), masks)
        if self.shape:
            return rng.integers(self.sizes, size=(n, *self.shape)) + self.first + self.start
        if type(self.space).sample is not spaces.Discrete.sample:
            return np.array([self.space.sample() for _ in range(n)])
        # The draws that `Discrete.sample` would make. NumPy is quicker without a size.
        return (
            np.array([rng.integers(self.n) + self.start])
            if n == 1
            else rng.integers(self.start, self.start + self.n, n)
        )

    def from_env(self, actions: object, n: int, source: str, rows: Sequence[object] | None = None) -> np.ndarray:
        """Check ``n`` actions that ``source`` gave, and return them as stored. ``rows`` are their names in logs."""
        shapes = [(n, *self.shape), *([(n, 1), (n,)] if len(self.sizes) == 1 else [])]
        array = _numbers(actions, shapes, source).reshape(shapes[0])
        choices = array - self.start - self.first
        wrong = ((array != np.round(array)) | (choices < 0) | (choices >= self.sizes)).reshape(n, -1).any(axis=1)
        if wrong.any():
            raise _outside(self.space, array, int(wrong.argmax()), source, rows)
        return array.astype(np.int64)


class BranchedActions(DiscreteActions):
    """``MultiDiscrete`` and ``MultiBinary`` actions: each entry is chosen among columns of its own."""

    def __init__(self, space: spaces.Space):
        super().__init__(space)
        sizes = np.array(self.sizes)
        self.shape, self.first = sizes.shape, sizes.cumsum() - sizes
        self.start = np.ravel(getattr(space, "start", 0)).astype(np.int64) - self.first

    @cached_property
    def table(self) -> np.ndarray:
        """A row of columns for each branch. A short one repeats its last."""
        return self.first[:, None] + np.minimum(np.arange(max(self.sizes)), np.array(self.sizes)[:, None] - 1)

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(self.space.dtype, copy=False)

    def best(self, scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        scores = scores if masks is None else np.where(masks, scores, -np.inf)
        return scores.take(self.table, axis=1).argmax(axis=2) + self.first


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

    def for_networks(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.float32, copy=False)

    def choose(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        return outputs

    def random(self, rng: np.random.Generator, n: int, masks: np.ndarray | None = None) -> np.ndarray:
        return (2 * rng.random((n, self.low.size)) - 1).astype(np.float32)

    def from_env(self, actions: object, n: int, source: str, rows: Sequence[object] | None = None) -> np.ndarray:
        """Check ``n`` actions that ``source`` gave, and return them as stored. ``rows`` are their names in logs."""
        shapes = [(n, *self.space.shape), (n, self.low.size), *([(n,)] if self.low.size == 1 else [])]
        array = _numbers(actions, shapes, source).reshape(n, -1)
        rounding = 1e-5 * np.maximum(np.abs(self.low), np.abs(self.high))
        wrong = ((array < self.low - rounding) | (array > self.high + rounding)).any(axis=1)
        if wrong.any():
            raise _outside(self.space, array, int(wrong.argmax()), source, rows)
        return self.scale(array).clip(-1, 1)


Actions: TypeAlias = DiscreteActions | BoxActions


def discrete_actions(space: spaces.Space) -> DiscreteActions:
    return DiscreteActions(space) if isinstance(space, spaces.Discrete) else BranchedActions(space)


def actions_for(space: spaces.Space) -> Actions:
    if isinstance(space, DISCRETE_SPACES):
        return discrete_actions(space)
    if isinstance(space, spaces.Box):
        return BoxActions(space)
    raise ValueError(f"Only discrete and Box action spaces are supported, not {space}")


def encoded(space: Actions, stored: np.ndarray) -> np.ndarray:
    """``(N, D)``: in [-1, 1], or one-hot."""
    values = space.for_networks(stored).reshape(len(stored), -1)
    if isinstance(space, BoxActions):
        return values.astype(float)
    np.put_along_axis(one_hot := np.zeros((len(stored), space.n)), values, 1, axis=1)
    return one_hot


def flat(space: spaces.Space, observations: Observations) -> np.ndarray:
    """``(N, S)``. Discrete entries are one-hot."""
    if isinstance(observations, dict):
        assert isinstance(space, spaces.Dict)
        return np.hstack([flat(space[key], observations[key]) for key in space])
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return observations.reshape(len(observations), -1)
    return encoded(actions_for(space), observations)


def _numbers(actions: object, shapes: list[tuple[int, ...]], source: str) -> np.ndarray:
    try:
        array = np.asarray(actions, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{source} gave {actions!r:.200}, which is not an array of actions") from None
    if array.shape not in shapes:
        raise ValueError(f"{source} gave actions of shape {array.shape} where {shapes[0]} is needed")
    if not all_finite(array):
        raise ValueError(f"{source} gave a NaN or infinite action")
    return array


def _outside(
    space: spaces.Space, actions: np.ndarray, index: int, source: str, rows: Sequence[object] | None
) -> ValueError:
    where = "" if rows is None else f", in row {rows[index]}"
    return ValueError(f"{source} gave the action {actions[index]}, which is outside {space}{where}")
