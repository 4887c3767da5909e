"""Prioritized sampling (Schaul et al. 2016) from a sum tree.

The tree is one array whose length is a power of two. Node 1 is the root, node ``i`` has the children ``2i`` and
``2i + 1``, and each node holds the sum of its children. The second half of the array holds the leaves, one for each
slot of the buffer. A slot is drawn with a probability in proportion to its leaf.
"""

from collections.abc import Iterable

import numpy as np

from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Random

_ROOT = 1
# The floor of any leaf that has been set. It keeps a transition drawable and its weight finite, also with `eps=0`.
_SMALLEST_LEAF = 1e-100


@kernel
def _set_leaf(tree: np.ndarray, slot: int, value: float) -> None:
    """Set a slot's leaf, and update the sums above it."""
    node = slot + len(tree) // 2
    tree[node] = max(value, _SMALLEST_LEAF)
    while node > _ROOT:
        node //= 2
        # Summed afresh, not adjusted by the difference, so that rounding cannot build up.
        tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def _set_leaves(tree: np.ndarray, first_slot: int, n_slots: int, value: float) -> None:
    """Set the leaves of consecutive slots to one value."""
    for slot in range(first_slot, first_slot + n_slots):
        _set_leaf(tree, slot, value)


@kernel
def _set_priorities(
    tree: np.ndarray, n_filled: int, slots: np.ndarray, priorities: np.ndarray, alpha: float, eps: float
) -> float:
    """Set the leaves of ``slots`` from their priorities, and return the largest of the new leaves."""
    # Check everything first: compiled code checks no bounds, and a refused call must change nothing.
    for i in range(len(slots)):
        if not 0 <= slots[i] < n_filled:
            raise IndexError("`indices` must point at stored transitions. Pass the `indices` of a sample.")
        if not 0 <= priorities[i] < np.inf:
            raise ValueError("`priorities` must be finite and not negative")

    largest = 0.0
    for i in range(len(slots)):
        leaf = (priorities[i] + eps) ** alpha
        _set_leaf(tree, slots[i], leaf)
        largest = max(largest, leaf)
    return largest


@kernel
def _draw_stratified(tree: np.ndarray, uniforms: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
    """Turn ``B`` uniform numbers in [0, 1) into slots and their importance weights, each ``(B,)``."""
    batch_size = len(uniforms)
    first_leaf = len(tree) // 2

    # Cut the total into equal strata, and pick a point in each.
    remaining = (np.arange(batch_size) + uniforms) * (tree[_ROOT] / batch_size)

    # Descend to the leaves that hold those points. All samples go down one level at a time and without branching, so
    # that their cache misses overlap.
    nodes = np.full(batch_size, _ROOT, np.int64)
    while nodes[0] < first_leaf:
        for i in range(batch_size):
            left = 2 * nodes[i]
            go_right = (remaining[i] >= tree[left]) & (tree[left + 1] > 0)  # Rounding must not lead to unused slots.
            remaining[i] -= tree[left] * go_right
            nodes[i] = left + go_right

    # The weights (n * probability) ** -beta, divided by the largest in the batch.
    leaves = tree[nodes]
    weights = (leaves.min() / leaves) ** beta
    return nodes - first_leaf, weights.astype(np.float32)


class Priorities:
    """The sum tree of a buffer, with a leaf of ``(priority + eps) ** alpha`` for each slot.

    A slot that was never filled has the leaf 0, and is never drawn.
    """

    def __init__(self, slots: int, alpha: float, eps: float):
        self.alpha = alpha
        self.eps = eps
        self.largest = 1.0  # The largest leaf so far.
        n_leaves = 1 << (slots - 1).bit_length()  # Rounded up to a power of two.
        self.tree = np.zeros(2 * n_leaves)

    @property
    def leaves(self) -> np.ndarray:
        """A view of the leaves, by slot."""
        return self.tree[len(self.tree) // 2 :]

    def add(self, first: int, count: int) -> None:
        """Give the ``count`` new transitions from slot ``first`` on the largest priority so far."""
        _set_leaves(self.tree, first, count, self.largest)

    def exclude(self, slots: Iterable[int]) -> None:
        """Give slots that hold no transition the smallest possible leaf, so that in practice they are never drawn."""
        for slot in slots:
            _set_leaves(self.tree, slot, 1, 0.0)

    def update(self, filled: int, indices: np.ndarray, priorities: np.ndarray) -> None:
        """Set the ``priorities`` ``(B,)`` of the slots ``indices`` ``(B,)``, which must all be below ``filled``."""
        largest = _set_priorities(self.tree, filled, indices, priorities, self.alpha, self.eps)
        self.largest = max(self.largest, largest)

    def draw(self, count: int, beta: float, rng: Random) -> tuple[np.ndarray, np.ndarray]:
        """Draw one slot from each of ``count`` equal strata. Return the slots, and weights whose largest is 1."""
        return _draw_stratified(self.tree, rng.random(count), beta)

    def restore(self, leaves: np.ndarray, largest: float, alpha: float) -> None:
        """Set the first slots' leaves from those of another tree, whose exponent was ``alpha``."""
        if not (np.isfinite(leaves).all() and (leaves > 0).all() and 0 < largest < np.inf):
            raise ValueError("its priorities are not all positive and finite")
        power = self.alpha / alpha if alpha > 0 else 1.0
        self.largest = largest**power
        self.leaves[: len(leaves)] = np.maximum(leaves**power, _SMALLEST_LEAF)

        # Rebuild the sums from the bottom up. The level of `width` nodes starts at the index `width`.
        width = len(self.tree) // 4
        while width:
            children = self.tree[2 * width : 4 * width]
            self.tree[width : 2 * width] = children.reshape(-1, 2).sum(axis=1)
            width //= 2
