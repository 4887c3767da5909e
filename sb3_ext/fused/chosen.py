"""The last layer for each sample's own action alone, where no loss needs the other actions' outputs.

The layer's rows are laid out as ``(K, actions)``. A batch is sorted by action, and each action gets one product.
"""

from typing import Any

import numpy as np

from sb3_ext._jit import kernel
from sb3_ext.fused.mlp import Pass
from sb3_ext.fused.network import FusedNetwork
from sb3_ext.fused.tiles import Operand, multiply

f32 = np.float32


@kernel
def _sort(actions: np.ndarray, n_actions: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's place, and where each action's samples start."""
    places, starts = np.empty(len(actions), np.int64), np.empty(n_actions + 1, np.int64)
    starts[:] = 0
    for b in range(len(actions)):
        if not 0 <= actions[b] < n_actions:
            raise IndexError("The replay buffer holds an action outside the action space")
        places[b] = starts[actions[b] + 1]
        starts[actions[b] + 1] += 1
    for action in range(n_actions):
        starts[action + 1] += starts[action]
    for b in range(len(actions)):
        places[b] += starts[actions[b]]
    return places, starts


@kernel
def _sorted(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    result = np.empty(rows.shape, f32)
    for b in range(len(rows)):
        row, copy = rows[b], result[places[b]]
        for j in range(len(row)):
            copy[j] = row[j]
    return result


@kernel
def _rows(array: np.ndarray, first: int, count: int, step: Any) -> Operand:
    size = 4 * array.shape[1]
    return np.intp(array.ctypes.data) + first * size, count, array.shape[1], step * size, 4


@kernel
def _transposed(matrix: Operand) -> Operand:
    return matrix[0], matrix[2], matrix[1], matrix[4], matrix[3]


@kernel
def _forward(hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray, actions: np.ndarray, n: int) -> np.ndarray:
    (places, starts), size, one = _sort(actions, n), len(bias) // n, np.intp(1)
    inputs, results, outputs = (
        _sorted(hidden, places),
        np.empty((len(hidden), size), f32),
        np.empty((len(hidden), size), f32),
    )
    for action in range(n):
        first, count = starts[action], starts[action + 1] - starts[action]
        if count:
            weights = _transposed(_rows(weight, action, size, n))
            multiply(_rows(inputs, first, count, one), weights, _rows(results, first, count, one))
    for b in range(len(hidden)):
        for k in range(size):
            outputs[b, k] = results[places[b], k] + bias[k * n + actions[b]]
    return outputs


@kernel
def _backward(
    grads: np.ndarray,
    hidden: np.ndarray,
    weight: np.ndarray,
    actions: np.ndarray,
    d_hidden: np.ndarray,
    d_weight: np.ndarray,
    d_bias: np.ndarray,
) -> None:
    size, one = grads.shape[1], np.intp(1)
    n = len(d_bias) // size
    places, starts = _sort(actions, n)
    inputs, d_results, d_inputs = _sorted(hidden, places), _sorted(grads, places), np.empty(hidden.shape, f32)
    for action in range(n):
        first, count = starts[action], starts[action + 1] - starts[action]
        some = _rows(d_results, first, count, one)
        multiply(_transposed(some), _rows(inputs, first, count, one), _rows(d_weight, action, size, n))
        if count:
            multiply(some, _rows(weight, action, size, n), _rows(d_inputs, first, count, one))
    d_bias[:] = 0
    for b in range(len(hidden)):
        row, copy = d_inputs[places[b]], d_hidden[b]
        for j in range(len(row)):
            copy[j] = row[j]
        for k in range(size):
            d_bias[k * n + actions[b]] += grads[b, k]


class ChosenOutputs:
    """For a network without dueling or branches."""

    def __init__(self, network: FusedNetwork, n_actions: int):
        self.network, self.n_actions, flat, last = network, n_actions, network.flat, network.mlps[0][-1].linear
        # With and without the noise.
        self.clean, self.shifted, self.grads = (
            (flat.view(values, last.weight), flat.view(values, last.bias))
            for values in (flat.values, network.shifted, flat.grads)
        )

    def layer(self) -> tuple[np.ndarray, np.ndarray]:
        return self.shifted if self.network.is_shifted else self.clean

    def hidden(self, features: np.ndarray) -> Pass:
        return self.network.run(features, end=-1)

    def forward(self, run: Pass, actions: np.ndarray) -> np.ndarray:
        """``(B, K)``."""
        return _forward(run.outputs, *self.layer(), actions, self.n_actions)

    def backward(self, run: Pass, actions: np.ndarray, grads: np.ndarray) -> None:
        _backward(grads, run.outputs, self.layer()[0], actions, run.d_outputs, *self.grads)
        run.backward()
