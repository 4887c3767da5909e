"""Kernels that work along one axis of contiguous float32 tensors: reductions, softmax, indexing and sampling.

Reductions and indexing see a tensor as ``(n_outer, length, n_inner)``: the axis itself is in the middle, and the axes
before and after it are merged. Softmax sees it as ``(n_rows, width)``, and works along each row.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

import math
from functools import cache

import numpy as np

from sb3_ext.fused.kernels.base import (
    FLOAT_BYTES,
    INDEX_OUT_OF_RANGE,
    NOT_A_DISTRIBUTION,
    OK,
    WORD_BYTES,
    Kernel,
    Pointer,
    f32,
    floats,
    longs,
)
from sb3_ext.fused.kernels.pointwise import ALL_BUT_SIGN_BIT, exp
from sb3_ext.utils.jit import kernel

# `log_softmax` only adds its probabilities to terms of the order of 1, beside which smaller ones are lost in rounding.
# It leaves them out, since they would turn denormal in a backward pass, which is many times slower.
_NEGLIGIBLE_LOG_PROBABILITY = f32(-30)
# From this many neighbouring results on, extremes are found for all of them at once.
_FEWEST_TO_VECTORISE = 16


@Kernel
def sum_over_axis(args: Pointer) -> int:
    """Sum over the axis, and divide by ``divisor``: 1 for a sum, or the axis's length for a mean."""
    out = floats(args[0])
    values = floats(args[1])
    n_outer = args[2]
    length = args[3]
    n_inner = args[4]
    divisor = f32(args[5])

    for i in range(n_outer):
        if n_inner == 1:
            total = f32(0)
            for j in range(length):
                total += values[i * length + j]
            out[i] = total / divisor
            continue
        for k in range(n_inner):
            out[i * n_inner + k] = 0
        for j in range(length):
            for k in range(n_inner):
                out[i * n_inner + k] += values[(i * length + j) * n_inner + k]
        if divisor != 1:
            for k in range(n_inner):
                out[i * n_inner + k] /= divisor
    return OK


@kernel
def _extremes_of_columns(out: Pointer, indices: Pointer, values: Pointer, n_rows: int, width: int, sign: float) -> None:
    """Do the work of ``extreme_over_axis`` for a wide matrix, a row at a time, so that the columns vectorise."""
    best = np.empty(width, f32)
    best_rows = np.zeros(width, np.int32)
    for k in range(width):
        best[k] = sign * values[k]
    for j in range(1, n_rows):
        for k in range(width):
            value = sign * values[j * width + k]
            # Selecting by arithmetic stops the compiler from using masked stores, which are slow on some processors.
            wins = np.int32(-np.int32((not value <= best[k]) & (best[k] == best[k])))
            best_bits = f32(best[k]).view(np.int32)
            best[k] = np.int32(best_bits ^ ((best_bits ^ f32(value).view(np.int32)) & wins)).view(f32)
            best_rows[k] = max(best_rows[k], np.int32(np.int32(j) & wins))
    for k in range(width):
        out[k] = sign * best[k]
        indices[k] = best_rows[k]


@Kernel
def extreme_over_axis(args: Pointer) -> int:
    """Find the maximum or the minimum over the axis, and its first index. As in torch, the first NaN wins."""
    out = floats(args[0])
    out_indices = longs(args[1])
    values = floats(args[2])
    n_outer = args[3]
    length = args[4]
    n_inner = args[5]
    sign = f32(args[6])  # 1 for the maximum, -1 for the minimum.

    if n_inner >= _FEWEST_TO_VECTORISE:
        for i in range(n_outer):
            first_result = i * n_inner
            _extremes_of_columns(
                floats(args[0] + FLOAT_BYTES * first_result),
                longs(args[1] + WORD_BYTES * first_result),
                floats(args[2] + FLOAT_BYTES * first_result * length),
                length,
                n_inner,
                sign,
            )
        return OK

    for i in range(n_outer):
        for k in range(n_inner):
            first = i * length * n_inner + k
            best = sign * values[first]
            best_index = 0
            for j in range(1, length):
                value = sign * values[first + j * n_inner]
                # Without branches, which the processor could not predict.
                wins = (not value <= best) & (best == best)
                best = value if wins else best
                best_index = j if wins else best_index
            out[i * n_inner + k] = sign * best
            out_indices[i * n_inner + k] = best_index
    return OK


@kernel
def _subtract_row_maxima(out: Pointer, logits: Pointer, n_rows: int, width: int) -> None:
    """Subtract each row's maximum from that row.

    The maximum is taken over integers, where it vectorises. Once a negative float's other bits are flipped, floats and
    their bits have the same order.
    """
    for first in range(0, n_rows * width, width):
        max_bits = np.int32(-(2**31))
        for k in range(first, first + width):
            bits = f32(logits[k]).view(np.int32)
            max_bits = max(max_bits, np.int32(bits ^ ((bits >> 31) & ALL_BUT_SIGN_BIT)))
        maximum = np.int32(max_bits ^ ((max_bits >> 31) & ALL_BUT_SIGN_BIT)).view(f32)
        for k in range(first, first + width):
            out[k] = logits[k] - maximum


@kernel
def _exponentiate(out: Pointer, logarithms: Pointer, size: int, cutoff: float) -> None:
    """Exponentiate the logarithms. Those below ``cutoff`` give 0."""
    for i in range(size):
        out[i] = exp(f32(-np.inf) if logarithms[i] < cutoff else logarithms[i])


@kernel
def sum_of_row(values: Pointer, first: int, width: int) -> float:
    """Sum ``width`` values, from the index ``first`` on."""
    total = f32(0)
    for k in range(first, first + width):
        total += values[k]
    return total


@Kernel
def softmax(args: Pointer) -> int:
    """Compute ``softmax`` or ``log_softmax`` of each row. The output that is not wanted serves as scratch space."""
    probabilities = floats(args[0])
    log_probabilities = floats(args[1])
    logits = floats(args[2])
    n_rows = args[3]
    width = args[4]
    is_log = args[5]

    _subtract_row_maxima(log_probabilities, logits, n_rows, width)
    cutoff = _NEGLIGIBLE_LOG_PROBABILITY if is_log else f32(-np.inf)
    _exponentiate(probabilities, log_probabilities, n_rows * width, cutoff)
    for first in range(0, n_rows * width, width):
        total = sum_of_row(probabilities, first, width)
        # Read anew for each row. Otherwise the compiler splits the loop by case, and then rounds differently.
        is_log = args[5]
        if is_log:
            out = log_probabilities
            factor = f32(1)
            shift = f32(-math.log(total))
        else:
            out = probabilities
            factor = f32(1) / total
            shift = f32(0)
        for k in range(first, first + width):
            out[k] = out[k] * factor + shift
    return OK


@Kernel
def softmax_backward(args: Pointer) -> int:
    """Compute the logits' gradient for ``softmax`` or ``log_softmax``, from its outputs and their gradient."""
    out = floats(args[0])
    grads = floats(args[1])
    outputs = floats(args[2])
    n_rows = args[3]
    width = args[4]
    is_log = args[5]

    if is_log:  # `out` holds the probabilities at first.
        _exponentiate(out, outputs, n_rows * width, _NEGLIGIBLE_LOG_PROBABILITY)
    for first in range(0, n_rows * width, width):
        if is_log:
            total = sum_of_row(grads, first, width)
            for k in range(first, first + width):
                out[k] = grads[k] - total * out[k]
        else:
            total = f32(0)
            for k in range(first, first + width):
                total += grads[k] * outputs[k]
            for k in range(first, first + width):
                out[k] = outputs[k] * (grads[k] - total)
    return OK


@cache
def indexing_kernel(operation: str) -> Kernel:
    """Make the kernel for ``"gather"``, ``"scatter"`` or ``"scatter_add"``.

    The indices point into the middle axis of ``indexed``, which is ``(n_outer, length, n_inner)``. They have the shape
    of ``values``, ``(n_outer, n_indices, n_inner)``. Gathering writes ``values``, and scattering reads them.
    """
    gathers = operation == "gather"
    adds = operation == "scatter_add"

    def move(args: Pointer) -> int:
        indexed = floats(args[0])
        values = floats(args[1])
        indices = longs(args[2])
        index_outer_stride = args[3]
        index_middle_stride = args[4]
        index_inner_stride = args[5]
        n_outer = args[6]
        n_indices = args[7]
        n_inner = args[8]
        length = args[9]

        block_size = n_inner if index_inner_stride == 0 else 1  # Neighbours that share an index move together.
        for i in range(n_outer):
            for j in range(n_indices):
                for first in range(0, n_inner, block_size):
                    index = indices[i * index_outer_stride + j * index_middle_stride + first * index_inner_stride]
                    if not 0 <= index < length:
                        return INDEX_OUT_OF_RANGE
                    in_indexed = (i * length + index) * n_inner + first
                    in_values = (i * n_indices + j) * n_inner + first
                    for k in range(block_size):
                        if gathers:
                            values[in_values + k] = indexed[in_indexed + k]
                        elif adds:
                            indexed[in_indexed + k] += values[in_values + k]
                        else:
                            indexed[in_indexed + k] = values[in_values + k]
        return OK

    return Kernel(move, operation)


@Kernel
def sample_categories(args: Pointer) -> int:
    """Draw one category for each row as torch does: the one with the largest ``probability / noise``."""
    samples = longs(args[0])  # (B, 1)
    probabilities = floats(args[1])  # (B, K). They need not sum to 1.
    noise = floats(args[2])  # (B, K), drawn from the standard exponential distribution.
    n_rows = args[3]
    n_categories = args[4]

    for row in range(n_rows):
        best = np.float32(0)
        for category in range(n_categories):
            at = row * n_categories + category
            if not 0 <= probabilities[at] < math.inf:
                return NOT_A_DISTRIBUTION
            ratio = probabilities[at] / noise[at]
            if ratio > best:
                samples[row] = category
                best = ratio
        if best == 0:
            return NOT_A_DISTRIBUTION
    return OK
