"""A wide ReLU layer's backward products, without the units that no sample of the batch activated.

Their gradient is 0, so the result is the same. In a trained network they are often half of a layer.
"""

from collections.abc import Callable

import numpy as np

from sb3_ext._jit import kernel
from sb3_ext.fused.matmul import aligned_zeros, backward_products
from sb3_ext.fused.program import program

# Widths are rounded up to this, so that few shapes need a prepared product.
_STEP = 16
# With a larger share of live units, packing them costs more than it saves.
_WORTHWHILE = 0.8


@kernel
def _live(grads: np.ndarray) -> np.ndarray:
    sizes = np.zeros(grads.shape[1], np.float32)
    for b in range(len(grads)):
        row = grads[b]
        for j in range(len(row)):
            sizes[j] += abs(row[j])
    return np.flatnonzero(sizes).astype(np.uint32)


@kernel
def _pack(
    live: np.ndarray, grads: np.ndarray, weight: np.ndarray, few_grads: np.ndarray, few_weights: np.ndarray
) -> None:
    for b in range(len(grads)):
        row, packed = grads[b], few_grads[b]
        for k in range(len(live)):
            packed[k] = row[live[k]]
        packed[len(live) :] = 0
    for k in range(len(live)):
        row, packed = weight[live[k]], few_weights[k]
        for j in range(len(row)):
            packed[j] = row[j]


@kernel
def _unpack(live: np.ndarray, few_rows: np.ndarray, rows: np.ndarray) -> None:
    k = 0
    for unit in range(len(rows)):
        row = rows[unit]
        if k < len(live) and live[k] == unit:
            packed = few_rows[k]
            for j in range(len(row)):
                row[j] = packed[j]
            k += 1
        else:
            row[:] = 0


class LiveProducts:
    """One call that does what those of ``backward_products`` do."""

    def __init__(
        self,
        d_outputs: np.ndarray,
        weight: np.ndarray,
        inputs: np.ndarray,
        d_inputs: np.ndarray,
        d_weight: np.ndarray | None,
    ):
        self.d_outputs, self.weight, self.inputs, self.d_inputs, self.d_weight = (
            d_outputs,
            weight,
            inputs,
            d_inputs,
            d_weight,
        )
        self._few_grads = aligned_zeros(d_outputs.size)
        self._few_weights, self._few_rows = aligned_zeros(*weight.shape), aligned_zeros(*weight.shape)
        self._all = program(backward_products(d_outputs, weight, inputs, d_inputs, d_weight))
        self._by_width: dict[int, Callable[[], object]] = {}

    def __call__(self) -> None:
        live = _live(self.d_outputs)
        width = (len(live) // _STEP + 1) * _STEP
        if width > _WORTHWHILE * len(self.weight):
            self._all()
            return
        few_grads = self._few_grads[: len(self.d_outputs) * width].reshape(-1, width)
        if width not in self._by_width:
            few_rows = None if self.d_weight is None else self._few_rows[:width]
            self._by_width[width] = program(
                backward_products(few_grads, self._few_weights[:width], self.inputs, self.d_inputs, few_rows)
            )
        _pack(live, self.d_outputs, self.weight, few_grads, self._few_weights)
        self._by_width[width]()
        if self.d_weight is not None:
            _unpack(live, self._few_rows, self.d_weight)
