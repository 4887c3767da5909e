"""The steps of a pass through an MLP, and the one compiled call that takes a whole table of them."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from sb3_ext._jit import kernel
from sb3_ext.fused.tiles import Operand, multiply, operand, pointer_to

f32 = np.float32
LINEAR, RELU, TANH = range(3)
MULTIPLY, ADD_BIAS, NORMALISE, BACK_THROUGH_ACTIVATION, BACK_THROUGH_NORM = range(5)
_MOST_ARRAYS = 6


class Step(NamedTuple):
    """One of the kernels below, with the arrays that it takes, and its activation or epsilon."""

    kind: int
    arrays: tuple[np.ndarray, ...]
    number: float = 0


@kernel
def _add_bias(values: np.ndarray, bias: np.ndarray, activation: float) -> None:
    floor = f32(0) if activation == RELU else f32(-np.inf)
    for b in range(len(values)):
        row = values[b]
        for j in range(len(row)):
            value = row[j] + bias[j]
            row[j] = floor if value < floor else value


@kernel
def _normalise(
    values: np.ndarray, bias: np.ndarray, gain: np.ndarray, normal: np.ndarray, inverse_std: np.ndarray, eps: float
) -> None:
    """Add the bias and apply layer norm up to its own bias, keeping what the backward pass needs."""
    width = values.shape[1]
    for b in range(len(values)):
        row, unit, total, squares = values[b], normal[b], f32(0), f32(0)
        for j in range(width):
            row[j] += bias[j]
            total += row[j]
        mean = total / f32(width)
        for j in range(width):
            squares += (row[j] - mean) * (row[j] - mean)
        scale = inverse_std[b] = f32(1) / np.sqrt(squares / f32(width) + f32(eps))
        for j in range(width):
            unit[j] = (row[j] - mean) * scale
            row[j] = unit[j] * gain[j]


@kernel
def _back_through_activation(grads: np.ndarray, outputs: np.ndarray, d_bias: np.ndarray, activation: float) -> None:
    d_bias[:] = 0
    for b in range(len(grads)):
        row, out = grads[b], outputs[b]
        if activation == RELU:
            for j in range(len(row)):
                row[j] = row[j] if out[j] > 0 else f32(0)
        elif activation == TANH:
            for j in range(len(row)):
                row[j] *= f32(1) - out[j] * out[j]
        for j in range(len(row)):
            d_bias[j] += row[j]


@kernel
def _back_through_norm(
    grads: np.ndarray,
    gain: np.ndarray,
    normal: np.ndarray,
    inverse_std: np.ndarray,
    d_gain: np.ndarray,
    d_bias: np.ndarray,
) -> None:
    width = grads.shape[1]
    d_gain[:] = 0
    d_bias[:] = 0
    for b in range(len(grads)):
        row, unit, total, along = grads[b], normal[b], f32(0), f32(0)
        for j in range(width):
            d_gain[j] += row[j] * unit[j]
            row[j] *= gain[j]
        for j in range(width):
            total += row[j]
            along += row[j] * unit[j]
        mean, slope, scale = total / f32(width), along / f32(width), inverse_std[b]
        for j in range(width):
            row[j] = (row[j] - mean - unit[j] * slope) * scale
            d_bias[j] += row[j]


@kernel
def _take_steps(table: np.ndarray) -> None:
    """A step has a row for each array, and a last one with its kind and the bits of its number."""

    def strided(i: int, j: int) -> Operand:
        return table[i, j, 0], table[i, j, 1], table[i, j, 2], table[i, j, 3], table[i, j, 4]

    def matrix(i: int, j: int) -> np.ndarray:
        return carray(pointer_to(table[i, j, 0]), (table[i, j, 1], table[i, j, 2]), f32)

    def vector(i: int, j: int) -> np.ndarray:
        return carray(pointer_to(table[i, j, 0]), table[i, j, 2], f32)

    for i in range(len(table)):
        kind, number, first = table[i, -1, 0], np.int64(table[i, -1, 1]).view(np.float64), matrix(i, 0)
        if kind == MULTIPLY:
            multiply(strided(i, 0), strided(i, 1), strided(i, 2))
        elif kind == ADD_BIAS:
            _add_bias(first, vector(i, 1), number)
        elif kind == NORMALISE:
            _normalise(first, vector(i, 1), vector(i, 2), matrix(i, 3), vector(i, 4), number)
        elif kind == BACK_THROUGH_ACTIVATION:
            _back_through_activation(first, matrix(i, 1), vector(i, 2), number)
        else:
            _back_through_norm(first, vector(i, 1), matrix(i, 2), vector(i, 3), vector(i, 4), vector(i, 5))


def _table(steps: list[Step]) -> np.ndarray:
    table = np.zeros((len(steps), _MOST_ARRAYS + 1, 5), np.int64)
    for rows, (kind, arrays, number) in zip(table, steps, strict=True):
        rows[: len(arrays)] = [operand(array) for array in arrays]
        rows[-1, :2] = kind, np.float64(number).view(np.int64)
    return table


def program(steps: Iterable[Step | Callable[[], object]]) -> Callable[[], object]:
    """A call that takes the steps in order, on whatever their arrays hold by then. Neighbours share a compiled call."""
    calls: list[Any] = []
    for are_compiled, group in groupby(steps, lambda step: isinstance(step, Step)):
        some: list[Any] = list(group)
        if are_compiled:
            calls.append(partial(_take_steps, _table(some)))
            calls[-1].steps = some  # The table has only the arrays' addresses.
        else:
            calls += some
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]
