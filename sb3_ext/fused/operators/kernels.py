"""The operators' kernels. A row has what its operator passes to ``run_kernel``, in that order."""

# Numba's numbers convert freely, as those of mypy do not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

import math

import numpy as np
from numba import carray

from sb3_ext.fused.kernels.matmul import DENSE, IDLE_COLUMNS, multiply
from sb3_ext.fused.kernels.rows import Kernel, Pointer, f32, floats, longs, number
from sb3_ext.losses import CLIP_TOLERANCE, MAX_LOG_SCALE, MAX_SCALE
from sb3_ext.utils.jit import kernel


@Kernel
def quantile_loss(row: Pointer) -> int:
    loss, gradient, quantiles, targets, fractions = (
        floats(row[0]),
        floats(row[1]),
        floats(row[2]),
        floats(row[3]),
        floats(row[4]),
    )
    n, n_targets, kappa = row[6], row[7], number(row[8])
    limit, zero, half, scale = f32(kappa), f32(0), f32(0.5), f32(1 / (n_targets * (kappa if kappa > 0 else 1)))
    padded = -(-n // 16) * 16  # To whole vectors, which is quicker than a scalar remainder.
    values, above, sums = np.zeros(padded, f32), np.zeros(padded, f32), np.zeros((2, padded), f32)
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

    for b in range(row[5]):
        for i in range(n):
            values[i], above[i], slopes[i], losses[i] = quantiles[b * n + i], fractions[b * n + i], 0, 0
        # Two targets at a time halve the memory traffic.
        for j in range(b * n_targets, (b + 1) * n_targets - 1, 2):
            first, second = targets[j], targets[j + 1]
            for i in range(padded):
                one, other = terms(first - values[i], above[i]), terms(second - values[i], above[i])
                slopes[i] += one[0] + other[0]
                losses[i] += one[1] + other[1]
        total, odd = zero, targets[(b + 1) * n_targets - 1]
        for i in range(n):
            last = terms(odd - values[i], above[i]) if n_targets % 2 else (zero, zero)
            gradient[b * n + i] = -(slopes[i] + last[0]) * scale
            total += losses[i] + last[1]
        loss[b] = total * scale
    return 0


@Kernel
def categorical_projection(row: Pointer) -> int:
    clipped, rewards, discounts, size = floats(row[1]), floats(row[3]), floats(row[4]), row[6]
    v_min, v_max, last = number(row[7]), number(row[8]), size - 1
    for b in range(row[5]):
        projection, probabilities, outside = floats(row[0] + 4 * b * size), floats(row[2] + 4 * b * size), f32(0)
        discount = np.float64(discounts[b])
        first = (rewards[b] + (discount - 1) * v_min) * last / (v_max - v_min)
        for k in range(size):
            projection[k] = 0
        for k in range(size):
            shifted, mass = first + discount * k, probabilities[k]
            position = min(shifted, last) if shifted > 0 else 0.0  # Also for NaN, which must not become an index.
            lower = min(int(position), last - 1)
            upper_mass = mass * f32(position - lower)
            projection[lower] += mass - upper_mass
            projection[lower + 1] += upper_mass
            if abs(shifted - position) > CLIP_TOLERANCE:
                outside += mass
        clipped[b] = outside
    return 0


@Kernel
def largest_last(row: Pointer) -> int:
    width = row[3]
    for b in range(row[2]):
        out, values = floats(row[0] + 4 * b * width), floats(row[1] + 4 * b * width)
        for k in range(width):
            out[k] = values[k]
        for last in range(width - 1, width - 1 - row[4], -1):
            best, place = out[last], last
            for k in range(last):
                best, place = (out[k], k) if out[k] > best else (best, place)
            out[place], out[last] = out[last], best
    return 0


@Kernel
def quadratic_advantage(row: Pointer) -> int:
    advantage, n_entries, size = floats(row[0]), row[6], row[7]
    rows_below, diagonal, projected = size if n_entries > size else 0, np.empty(size, f32), np.empty(size, f32)
    for b in range(row[5]):
        d_offset, d_entry = floats(row[1] + 4 * b * size), floats(row[2] + 4 * b * n_entries)
        offset, entry, advantage[b] = floats(row[3] + 4 * b * size), floats(row[4] + 4 * b * n_entries), 0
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
            d_offset[i] = -projected[i] * diagonal[i]
            d_entry[i] = d_offset[i] * offset[i] if abs(entry[i]) <= MAX_LOG_SCALE else 0
        at = size
        for i in range(rows_below):
            for j in range(i):
                d_offset[i] -= projected[j] * min(max(entry[at], -MAX_SCALE), MAX_SCALE)
                d_entry[at] = -projected[j] * offset[i] if abs(entry[at]) <= MAX_SCALE else 0
                at += 1
    return 0


# ---- The last layer for the chosen action: the batch is sorted by action, and each action gets one product.


@kernel
def _sort(actions: Pointer, count: int, n_actions: int) -> tuple[np.ndarray, np.ndarray]:
    """The samples in order, and where each action's start. Those with an action out of range are left out."""
    order, starts, n_listed = np.empty(count, np.int64), np.zeros(n_actions + 1, np.int64), 0
    for action in range(n_actions):
        for b in range(count):
            if actions[b] == action:
                order[n_listed], n_listed = b, n_listed + 1
        starts[action + 1] = n_listed
    return order, starts


@kernel
def _reorder(result: int, rows: int, width: int, order: np.ndarray, undoes: bool) -> None:
    for place in range(len(order)):
        to, of = (order[place], place) if undoes else (place, order[place])
        copy, row = floats(result + 4 * to * width), floats(rows + 4 * of * width)
        for j in range(width):
            copy[j] = row[j]


@Kernel
def chosen_outputs(row: Pointer) -> int:
    outputs, bias, actions, count, width, size, n = (
        floats(row[0]),
        floats(row[3]),
        longs(row[4]),
        row[5],
        row[6],
        row[7],
        row[8],
    )
    order, starts = _sort(actions, count, n)
    if starts[n] < count:
        return 1
    scratch = np.empty(count * (width + size), f32)
    inputs, results = np.int64(scratch.ctypes.data), np.int64(scratch.ctypes.data) + 4 * count * width
    _reorder(inputs, row[1], width, order, False)
    for action in range(n):
        first, some = starts[action], starts[action + 1] - starts[action]
        left, weights = (inputs + 4 * first * width, 4 * width, 4), (row[2] + 4 * action * width, 4, 4 * n * width)
        if some:
            multiply(
                left, weights, (results + 4 * first * size, 4 * size, 4), (some, width, size), 0, -np.inf, IDLE_COLUMNS
            )
    for place in range(count):
        b = order[place]
        for k in range(size):
            outputs[b * size + k] = scratch[count * width + place * size + k] + bias[k * n + actions[b]]
    return 0


@Kernel
def chosen_outputs_back(row: Pointer) -> int:
    actions, count, width, size, n = longs(row[6]), row[7], row[8], row[9], row[10]
    (order, starts), scratch = _sort(actions, count, n), np.empty(count * (2 * width + size), f32)
    inputs = np.int64(scratch.ctypes.data)
    d_inputs, grads = inputs + 4 * count * width, inputs + 8 * count * width
    _reorder(inputs, row[4], width, order, False)
    _reorder(grads, row[3], size, order, False)
    for action in range(n):
        first, some = starts[action], starts[action + 1] - starts[action]
        own, at, offset = grads + 4 * first * size, 4 * first * width, 4 * action * width
        d_weights, weights = (row[1] + offset, 4 * n * width, 4), (row[5] + offset, 4 * n * width, 4)
        multiply((own, 4, 4 * size), (inputs + at, 4 * width, 4), d_weights, (size, some, width), 0, -np.inf, DENSE)
        if some:
            multiply((own, 4 * size, 4), weights, (d_inputs + at, 4 * width, 4), (some, size, width), 0, -np.inf, DENSE)
    _reorder(row[0], d_inputs, width, order, True)
    d_bias = carray(floats(row[2]), (size, n))
    d_bias[:] = 0
    for place in range(count):
        for k in range(size):
            d_bias[k, actions[order[place]]] += scratch[2 * count * width + place * size + k]
    return 0
