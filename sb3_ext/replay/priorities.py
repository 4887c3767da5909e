"""Prioritized sampling (Schaul et al. 2016) from a sum tree."""

from collections.abc import Iterable

import numpy as np

from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Random

# A stored transition always has a chance, also with `eps=0`.
_SMALLEST_LEAF = 1e-100


@kernel
def _set_leaf(tree: np.ndarray, index: int, value: float) -> None:
    node = index + len(tree) // 2
    tree[node] = max(value, _SMALLEST_LEAF)
    while node > 1:
        node //= 2
        # Summed afresh, not adjusted by the difference, so that rounding cannot build up.
        tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def _set_run(tree: np.ndarray, first: int, count: int, value: float) -> None:
    for index in range(first, first + count):
        _set_leaf(tree, index, value)


@kernel
def _update(
    tree: np.ndarray, filled: int, indices: np.ndarray, priorities: np.ndarray, alpha: float, eps: float
) -> float:
    for i in range(len(indices)):
        if not 0 <= indices[i] < filled:
            raise IndexError("`indices` must point at stored transitions")
        if not 0 <= priorities[i] < np.inf:
            raise ValueError("`priorities` must be finite and not negative")
    largest = 0.0
    for i in range(len(indices)):
        value = (priorities[i] + eps) ** alpha
        _set_leaf(tree, indices[i], value)
        largest = max(largest, value)
    return largest


@kernel
def _draw(tree: np.ndarray, uniforms: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
    count, first_leaf = len(uniforms), len(tree) // 2
    remaining = (np.arange(count) + uniforms) * (tree[1] / count)
    nodes = np.ones(count, np.int64)
    # Level by level, so that the cache misses of different samples overlap.
    while nodes[0] < first_leaf:
        for i in range(count):
            left = 2 * nodes[i]
            go_right = (remaining[i] >= tree[left]) & (tree[left + 1] > 0)
            remaining[i] -= tree[left] * go_right
            nodes[i] = left + go_right
    leaves = tree[nodes]
    return nodes - first_leaf, ((leaves.min() / leaves) ** beta).astype(np.float32)


class Priorities:
    """A leaf of ``(priority + eps) ** alpha`` for each slot; empty slots hold 0 and are never drawn."""

    def __init__(self, slots: int, alpha: float, eps: float):
        self.alpha, self.eps = alpha, eps
        self.largest = 1.0
        first_leaf = 1 << (slots - 1).bit_length()
        self.tree = np.zeros(2 * first_leaf)

    @property
    def leaves(self) -> np.ndarray:
        return self.tree[len(self.tree) // 2 :]

    def add(self, first: int, count: int) -> None:
        """Give new transitions the largest priority seen so far."""
        _set_run(self.tree, first, count, self.largest)

    def empty(self, slots: Iterable[int]) -> None:
        for slot in slots:
            _set_run(self.tree, slot, 1, 0.0)

    def update(self, filled: int, indices: np.ndarray, priorities: np.ndarray) -> None:
        self.largest = max(self.largest, _update(self.tree, filled, indices, priorities, self.alpha, self.eps))

    def draw(self, count: int, beta: float, rng: Random) -> tuple[np.ndarray, np.ndarray]:
        """One slot from each of ``count`` equal strata, with importance weights whose largest is 1."""
        return _draw(self.tree, rng.random(count), beta)

    def restore(self, leaves: np.ndarray, largest: float, alpha: float) -> None:
        """Take over the first slots' leaves from a tree whose exponent was ``alpha``."""
        if not (np.isfinite(leaves).all() and (leaves > 0).all() and 0 < largest < np.inf):
            raise ValueError("its priorities are not all positive and finite")
        power = self.alpha / alpha if alpha > 0 else 1.0
        self.largest = largest**power
        self.leaves[: len(leaves)] = np.maximum(leaves**power, _SMALLEST_LEAF)
        level = len(self.tree) // 4
        while level:
            self.tree[level : 2 * level] = self.tree[2 * level : 4 * level].reshape(-1, 2).sum(axis=1)
            level //= 2
