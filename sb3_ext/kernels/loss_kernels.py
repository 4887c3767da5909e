"""Each loss of ``sb3_ext.losses`` together with its gradient, per sample and before importance weights."""

import math

import numpy as np

from sb3_ext._jit import kernel
from sb3_ext.losses import CLIP_TOLERANCE, MAX_LOG_SCALE, MAX_SCALE

f32 = np.float32
# Smaller probabilities would become denormal in the backward pass, which is many times slower.
_SMALLEST_LOG_PROBABILITY = f32(-30)
_LOG2_E = math.log2(math.e)


@kernel
def td_loss(values: np.ndarray, targets: np.ndarray, huber_delta: float) -> tuple[np.ndarray, np.ndarray]:
    """A ``huber_delta`` of 0 stands for the squared error."""
    loss, gradient = np.empty(len(values), f32), np.empty(len(values), f32)
    for i in range(len(values)):
        error = values[i] - targets[i]
        if huber_delta == 0:
            loss[i], gradient[i] = error * error, 2 * error
        else:
            gradient[i] = min(max(error, -huber_delta), huber_delta)
            loss[i] = gradient[i] * (error - 0.5 * gradient[i])
    return loss, gradient


@kernel
def quantile_loss(
    quantiles: np.ndarray, targets: np.ndarray, fractions: np.ndarray, kappa: float
) -> tuple[np.ndarray, np.ndarray]:
    """``fractions`` has one row for each sample, or one for all."""
    loss, gradient = np.empty(len(quantiles), f32), np.empty(quantiles.shape, f32)
    n, n_targets, limit, zero, half = quantiles.shape[1], targets.shape[1], f32(kappa), f32(0), f32(0.5)
    scale = f32(1 / (n_targets * (kappa if kappa > 0 else 1)))
    padded = -(-n // 16) * 16  # To whole vectors, which is quicker than a scalar remainder.
    row, above, sums = np.zeros(padded, f32), np.zeros(padded, f32), np.zeros((2, padded), f32)
    slopes, losses = sums[0], sums[1]

    def terms(error: np.float32, fraction: np.float32) -> tuple[np.float32, np.float32]:
        if kappa > 0:
            slope = limit if error > limit else error
            slope = -limit if slope < -limit else slope
            size = error - half * slope
        else:
            slope, size = f32(error > zero) - f32(error < zero), error
        # |fraction - 1[error < 0]| * slope, without a branch.
        weighted = half * slope + (fraction - half) * abs(slope)
        return weighted, weighted * size

    for b in range(len(quantiles)):
        sums[:] = 0
        for i in range(n):
            row[i], above[i] = quantiles[b, i], fractions[b % len(fractions), i]
        # Two targets at a time halve the memory traffic.
        for j in range(0, n_targets - 1, 2):
            first, second = targets[b, j], targets[b, j + 1]
            for i in range(padded):
                one, other = terms(first - row[i], above[i]), terms(second - row[i], above[i])
                slopes[i] += one[0] + other[0]
                losses[i] += one[1] + other[1]
        total = zero
        for i in range(n):
            last = terms(targets[b, -1] - row[i], above[i]) if n_targets % 2 else (zero, zero)
            gradient[b, i] = -(slopes[i] + last[0]) * scale
            total += losses[i] + last[1]
        loss[b] = total * scale
    return loss, gradient


@kernel
def _softmax(logits: np.ndarray) -> np.ndarray:
    """Without ``max`` and ``exp`` of floats, whose loops Numba does not vectorise."""
    result, bits = np.empty(logits.shape, f32), logits.view(np.int32)
    for b in range(len(logits)):
        row, out, keys, largest = logits[b], result[b], bits[b], np.int32(-(2**31))
        for k in range(len(row)):  # With a negative float's other bits flipped, integers order as floats do.
            largest = max(largest, np.int32(keys[k] ^ ((keys[k] >> 31) & 0x7FFFFFFF)))
        top = np.int32(largest ^ ((largest >> 31) & 0x7FFFFFFF)).view(f32)
        for k in range(len(row)):
            out[k] = row[k] - top
    values = result.reshape(-1)
    for i in range(len(values)):
        power = f32(_LOG2_E) * (_SMALLEST_LOG_PROBABILITY if values[i] < _SMALLEST_LOG_PROBABILITY else values[i])
        whole = np.int32(power - f32(0.5))
        x = (power - f32(whole)) * f32(1 / _LOG2_E)  # Under 0.35, where Taylor's series is exact to float32.
        series = f32(1 / 24) + x * (f32(1 / 120) + x * (f32(1 / 720) + x * f32(1 / 5040)))
        series = f32(1) + x * (f32(1) + x * (f32(1 / 2) + x * (f32(1 / 6) + x * series)))
        values[i] = series * np.int32((whole + 127) << 23).view(f32)
    for b in range(len(result)):
        row, total = result[b], f32(0)
        for k in range(len(row)):
            total += row[k]
        scale = f32(1) / total
        for k in range(len(row)):
            row[k] *= scale
    return result


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis."""
    return (
        _softmax(logits) if logits.ndim == 2 else _softmax(logits.reshape(-1, logits.shape[-1])).reshape(logits.shape)
    )


@kernel
def categorical_projection(
    probabilities: np.ndarray, rewards: np.ndarray, discounts: np.ndarray, v_min: float, v_max: float
) -> tuple[np.ndarray, np.ndarray]:
    projection, clipped = np.zeros(probabilities.shape, f32), np.zeros(len(probabilities), f32)
    last = probabilities.shape[1] - 1
    for b in range(len(probabilities)):
        first = (rewards[b] + (discounts[b] - 1.0) * v_min) * last / (v_max - v_min)
        for k in range(last + 1):
            shifted, mass = first + discounts[b] * k, probabilities[b, k]
            position = min(shifted, last) if shifted > 0 else 0.0  # Also for NaN, which must not become an index.
            lower = min(int(position), last - 1)
            upper_mass = mass * f32(position - lower)
            projection[b, lower] += mass - upper_mass
            projection[b, lower + 1] += upper_mass
            if abs(shifted - position) > CLIP_TOLERANCE:
                clipped[b] += mass
    return projection, clipped


@kernel
def cross_entropy(logits: np.ndarray, probabilities: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``probabilities`` is the softmax of ``logits``."""
    loss, gradient, bits = np.empty(len(logits), f32), np.empty(logits.shape, f32), probabilities.view(np.int32)
    for b in range(len(logits)):
        likeliest, normaliser, total = np.int32(0), f32(0), f32(0)
        for k in range(logits.shape[1]):
            likeliest = max(likeliest, bits[b, k])
        for k in range(logits.shape[1]):
            if bits[b, k] == likeliest:
                normaliser = logits[b, k] - f32(math.log(probabilities[b, k]))
                break
        for k in range(logits.shape[1]):
            total += targets[b, k] * (normaliser - logits[b, k])
            gradient[b, k] = probabilities[b, k] - targets[b, k]
        loss[b] = total
    return loss, gradient


@kernel
def quadratic_advantage(offsets: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The advantage, and its gradients for ``offsets`` and for ``entries``."""
    size = offsets.shape[1]
    rows_below = size if entries.shape[1] > size else 0
    advantage = np.zeros(len(offsets), f32)
    d_offsets, d_entries = np.empty(offsets.shape, f32), np.empty(entries.shape, f32)
    diagonal, projected = np.empty(size, f32), np.empty(size, f32)
    for b in range(len(offsets)):
        offset, entry = offsets[b], entries[b]
        for i in range(size):
            diagonal[i] = math.exp(min(max(entry[i], -MAX_LOG_SCALE), MAX_LOG_SCALE))
            projected[i] = offset[i] * diagonal[i]
        at = size
        for i in range(rows_below):
            for j in range(i):
                projected[j] += offset[i] * min(max(entry[at], -MAX_SCALE), MAX_SCALE)
                at += 1
        for i in range(size):
            advantage[b] -= 0.5 * projected[i] * projected[i]
            d_offsets[b, i] = -projected[i] * diagonal[i]
            d_entries[b, i] = d_offsets[b, i] * offset[i] if abs(entry[i]) <= MAX_LOG_SCALE else 0
        at = size
        for i in range(rows_below):
            for j in range(i):
                d_offsets[b, i] -= projected[j] * min(max(entry[at], -MAX_SCALE), MAX_SCALE)
                d_entries[b, at] = -projected[j] * offset[i] if abs(entry[at]) <= MAX_SCALE else 0
                at += 1
    return advantage, d_offsets, d_entries


@kernel
def summary(
    loss: np.ndarray, weights: np.ndarray, values: np.ndarray, targets: np.ndarray
) -> tuple[float, float, float]:
    """The means of the weighted loss, the values and the absolute TD errors."""
    total_loss = total_value = total_error = 0.0
    for i in range(len(loss)):
        total_loss += weights[i] * loss[i]
        total_value += values[i]
        total_error += abs(targets[i] - values[i])
    return total_loss / len(loss), total_value / len(loss), total_error / len(loss)
