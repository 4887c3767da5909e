"""Kernels that work along one axis of contiguous float32 tensors: reductions, softmax, norms and indexing."""

# Numba's numbers convert freely, as those of mypy do not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

import math
from functools import cache

import numpy as np

from sb3_ext.fused.kernels.pointwise import exp
from sb3_ext.fused.kernels.rows import Kernel, Pointer, f32, floats, longs, number
from sb3_ext.utils.jit import kernel

# `log_softmax` only adds its probabilities to terms of the order of 1, beside which smaller ones are lost in rounding.
# It leaves them out, since they would turn denormal in a backward pass, which is many times slower.
_NEGLIGIBLE_LOG_PROBABILITY = f32(-30)


@Kernel
def add_up(row: Pointer) -> int:
    """The row: results, values, the sizes before, along and after the axis, and a divisor."""
    out, values, length, inner, divisor = floats(row[0]), floats(row[1]), row[3], row[4], f32(row[5])
    for i in range(row[2]):
        if inner == 1:
            total = f32(0)
            for j in range(length):
                total += values[i * length + j]
            out[i] = total / divisor
            continue
        for k in range(inner):
            out[i * inner + k] = 0
        for j in range(length):
            for k in range(inner):
                out[i * inner + k] += values[(i * length + j) * inner + k]
        if divisor != 1:
            for k in range(inner):
                out[i * inner + k] /= divisor
    return 0


@Kernel
def extreme(row: Pointer) -> int:
    """The row: the extremes, their places, values, the three sizes, and 1 for the largest or -1 for the least."""
    out, places, values, length, inner, sign = floats(row[0]), longs(row[1]), floats(row[2]), row[4], row[5], row[6]
    for i in range(row[3]):
        for k in range(inner):
            first = i * length * inner + k
            best, place = f32(sign) * values[first], 0
            for j in range(1, length):
                value = f32(sign) * values[first + j * inner]
                wins = (not value <= best) & (best == best)  # The first NaN does, as in torch.
                best, place = value if wins else best, j if wins else place
            out[i * inner + k], places[i * inner + k] = f32(sign) * best, place
    return 0


@kernel
def _less_largest(out: Pointer, logits: Pointer, count: int, width: int) -> None:
    for first in range(0, count * width, width):
        top = np.int32(-(2**31))
        for k in range(first, first + width):  # With a negative float's other bits flipped, integers order alike.
            bits = f32(logits[k]).view(np.int32)
            top = max(top, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
        largest = np.int32(top ^ ((top >> 31) & 0x7FFFFFFF)).view(f32)
        for k in range(first, first + width):
            out[k] = logits[k] - largest


@kernel
def _probabilities(out: Pointer, logarithms: Pointer, size: int, least: float) -> None:
    """Exponentiate the logarithms. Those below ``least`` give 0."""
    for i in range(size):
        out[i] = exp(f32(-np.inf) if logarithms[i] < least else logarithms[i])


@kernel
def _sum(values: Pointer, first: int, width: int) -> float:
    total = f32(0)
    for k in range(first, first + width):
        total += values[k]
    return total


@Kernel
def softmax(row: Pointer) -> int:
    """The row: the probabilities, their logarithms, the logits, their rows and width, and which to finish."""
    shares, logarithms, count, width = floats(row[0]), floats(row[1]), row[3], row[4]
    _less_largest(logarithms, floats(row[2]), count, width)
    _probabilities(shares, logarithms, count * width, _NEGLIGIBLE_LOG_PROBABILITY if row[5] else f32(-np.inf))
    for first in range(0, count * width, width):
        total = _sum(shares, first, width)
        out, factor, shift = (logarithms, f32(1), f32(-math.log(total))) if row[5] else (shares, f32(1) / total, f32(0))
        for k in range(first, first + width):
            out[k] = out[k] * factor + shift
    return 0


@Kernel
def softmax_back(row: Pointer) -> int:
    """The row: the result, the gradient, the forward outputs, their rows and width, and whether they are logarithms."""
    out, grads, outputs, count, width = floats(row[0]), floats(row[1]), floats(row[2]), row[3], row[4]
    if row[5]:
        _probabilities(out, outputs, count * width, _NEGLIGIBLE_LOG_PROBABILITY)
    for first in range(0, count * width, width):
        if row[5]:
            total = _sum(grads, first, width)
            for k in range(first, first + width):
                out[k] = grads[k] - total * out[k]
            continue
        total = f32(0)
        for k in range(first, first + width):
            total += grads[k] * outputs[k]
        for k in range(first, first + width):
            out[k] = outputs[k] * (grads[k] - total)
    return 0


@Kernel
def layer_norm(row: Pointer) -> int:
    """The row: the outputs, means, inverse deviations, inputs, gains, biases, the rows and width, and epsilon."""
    out, means, inverses, values = floats(row[0]), floats(row[1]), floats(row[2]), floats(row[3])
    gain, bias, width = floats(row[4]), floats(row[5]), row[7]
    for i in range(row[6]):
        mean, squares = _sum(values, i * width, width) / f32(width), f32(0)
        for k in range(width):
            squares += (values[i * width + k] - mean) * (values[i * width + k] - mean)
        inverse = f32(1) / np.sqrt(squares / f32(width) + f32(number(row[8])))
        means[i], inverses[i] = mean, inverse
        for k in range(width):
            out[i * width + k] = (values[i * width + k] - mean) * inverse * gain[k] + bias[k]
    return 0


@Kernel
def layer_norm_back(row: Pointer) -> int:
    """The row: the gradients of the inputs, gains, biases and outputs, then what ``layer_norm`` gave and took."""
    out, d_gain, d_bias, grads = floats(row[0]), floats(row[1]), floats(row[2]), floats(row[3])
    means, inverses, values, gain, width = floats(row[4]), floats(row[5]), floats(row[6]), floats(row[7]), row[9]
    for k in range(width):
        d_gain[k] = d_bias[k] = 0
    for i in range(row[8]):
        mean, inverse, total, along = means[i], inverses[i], f32(0), f32(0)
        for k in range(width):
            grad, unit = grads[i * width + k], (values[i * width + k] - mean) * inverse
            d_gain[k] += grad * unit
            d_bias[k] += grad
            total += grad * gain[k]
            along += grad * gain[k] * unit
        shift, slope = total / f32(width), along / f32(width) * inverse
        for k in range(width):
            out[i * width + k] = (
                grads[i * width + k] * gain[k] - shift - (values[i * width + k] - mean) * slope
            ) * inverse
    return 0


@Kernel
def batch_statistics(row: Pointer) -> int:
    """The row: each column's mean and inverse deviation, its running mean and variance, the values, their rows and
    width, the momentum and epsilon.
    """
    means, inverses, running_mean, running_variance = floats(row[0]), floats(row[1]), floats(row[2]), floats(row[3])
    first, count, width, momentum = floats(row[4]), row[5], row[6], f32(number(row[7]))
    for k in range(width):
        means[k] = inverses[k] = 0
    for i in range(1, count):  # Around the first row, so that one pass loses few digits.
        values = floats(row[4] + 4 * i * width)
        for k in range(width):
            deviation = values[k] - first[k]
            means[k] += deviation
            inverses[k] += deviation * deviation
    for k in range(width):
        shift = means[k] / f32(count)
        variance = max(inverses[k] / f32(count) - shift * shift, f32(0))
        means[k], inverses[k] = first[k] + shift, f32(1) / np.sqrt(variance + f32(number(row[8])))
        running_mean[k] += momentum * (means[k] - running_mean[k])
        running_variance[k] += momentum * (variance * f32(count / (count - 1)) - running_variance[k])
    return 0


@Kernel
def batch_norm(row: Pointer) -> int:
    """The row: the outputs, inputs, means, factors and biases, the rows and width, and a floor for the outputs."""
    means, factors, bias, width, floor = floats(row[2]), floats(row[3]), floats(row[4]), row[6], f32(number(row[7]))
    for i in range(row[5]):
        out, values = floats(row[0] + 4 * i * width), floats(row[1] + 4 * i * width)
        for k in range(width):
            result = (values[k] - means[k]) * factors[k] + bias[k]
            out[k] = floor if result < floor else result
    return 0


@Kernel
def batch_norm_back(row: Pointer) -> int:
    """The row: the gradients of the inputs, gains, biases and outputs, the inputs, means, inverse deviations and gains,
    the rows and width, and whether the statistics were the batch's own.
    """
    d_gain, d_bias, means, inverses = floats(row[1]), floats(row[2]), floats(row[5]), floats(row[6])
    gain, count, width = floats(row[7]), row[8], row[9]
    terms = np.zeros((3, width), f32)
    factors, shifts, slopes = terms[0], terms[1], terms[2]
    for i in range(count):
        grads, values = floats(row[3] + 4 * i * width), floats(row[4] + 4 * i * width)
        for k in range(width):
            shifts[k] += grads[k]
            slopes[k] += grads[k] * (values[k] - means[k])
    share = f32(row[10] / count)
    for k in range(width):
        d_gain[k], d_bias[k], factors[k] = slopes[k] * inverses[k], shifts[k], gain[k] * inverses[k]
        shifts[k], slopes[k] = share * shifts[k], share * slopes[k] * inverses[k] * inverses[k]
    for i in range(count):
        at = 4 * i * width
        out, grads, values = floats(row[0] + at), floats(row[3] + at), floats(row[4] + at)
        for k in range(width):
            out[k] = (grads[k] - shifts[k] - (values[k] - means[k]) * slopes[k]) * factors[k]
    return 0


@cache
def indexing(kind: str) -> Kernel:
    """``gather``, ``scatter`` or ``scatter_add``.

    The row: the indexed tensor, the other, the indices and their three strides, the other's three sizes, and the
    length of the indexed axis, which is the middle one.
    """
    gathers, adds = kind == "gather", kind == "scatter_add"

    def run(row: Pointer) -> int:
        whole, part, indices, count, inner, length = (
            floats(row[0]),
            floats(row[1]),
            longs(row[2]),
            row[7],
            row[8],
            row[9],
        )
        run_length = inner if row[5] == 0 else 1  # Neighbours that share an index move together.
        for i in range(row[6]):
            for j in range(count):
                for first in range(0, inner, run_length):
                    index = indices[i * row[3] + j * row[4] + first * row[5]]
                    if not 0 <= index < length:
                        return 1
                    there, here = (i * length + index) * inner + first, (i * count + j) * inner + first
                    for k in range(run_length):
                        if gathers:
                            part[here + k] = whole[there + k]
                        else:
                            whole[there + k] = whole[there + k] + part[here + k] if adds else part[here + k]
        return 0

    return Kernel(run, kind)


@kernel
def pick_winners(chances: np.ndarray, times: np.ndarray, winners: np.ndarray) -> bool:
    """The largest ``chance / time`` of each row. False if a row is no distribution."""
    for row in range(len(chances)):
        best = np.float32(0)
        for column in range(chances.shape[1]):
            if not 0 <= chances[row, column] < math.inf:
                return False
            ratio = chances[row, column] / times[row, column]
            if ratio > best:
                winners[row, 0] = column
            best = max(best, ratio)
        if best == 0:
            return False
    return True
