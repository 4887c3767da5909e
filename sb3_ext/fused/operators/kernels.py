"""The kernels behind ``sb3_ext.fused.operators``. ``sb3_ext.losses`` has the same mathematics in plain torch.

A kernel's arguments are what its operator passes to ``run_kernel``, in that order. All tensors are contiguous.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

import math
from functools import cache

import numpy as np
from numba import carray

from sb3_ext.fused.kernels.base import (
    FLOAT_BYTES,
    INDEX_OUT_OF_RANGE,
    OK,
    Kernel,
    Pointer,
    as_double,
    f32,
    floats,
    longs,
    unsigned_bytes,
)
from sb3_ext.fused.kernels.matmul import LINE_WIDTH, SKIP_NOTHING, SKIP_ZERO_COLUMNS, multiply
from sb3_ext.losses import CLIP_TOLERANCE, MAX_LOG_SCALE, MAX_SCALE
from sb3_ext.utils.jit import kernel

_NO_BIAS = 0
_NO_FLOOR = -np.inf


@Kernel
def quantile_loss(args: Pointer) -> int:
    """Compute each sample's quantile Huber loss and its gradient, without storing the errors of all the pairs."""
    loss = floats(args[0])  # (B,)
    gradient = floats(args[1])  # (B, K)
    quantiles = floats(args[2])  # (B, K)
    targets = floats(args[3])  # (B, M)
    fractions = floats(args[4])  # (B, K)
    batch_size = args[5]
    n_quantiles = args[6]
    n_targets = args[7]
    kappa = as_double(args[8])

    limit = f32(kappa)
    zero = f32(0)
    half = f32(0.5)
    scale = f32(1 / (n_targets * (kappa if kappa > 0 else 1)))

    # One sample's values, padded to whole vectors, which is quicker than a scalar loop for the remainder.
    n_padded = (n_quantiles + LINE_WIDTH - 1) // LINE_WIDTH * LINE_WIDTH
    sample_quantiles = np.zeros(n_padded, f32)
    sample_fractions = np.zeros(n_padded, f32)
    sums = np.zeros((2, n_padded), f32)
    slope_sums = sums[0]
    loss_sums = sums[1]

    def slope_and_loss(error: np.float32, fraction: np.float32) -> tuple[np.float32, np.float32]:
        # The Huber loss is `slope * length`, where `slope` is its derivative.
        if kappa > 0:
            slope = limit if error > limit else error
            slope = -limit if slope < -limit else slope
            length = error - half * slope
        else:
            slope = f32(error > zero) - f32(error < zero)
            length = error
        # |fraction - 1[error < 0]| * slope, without a branch.
        weighted_slope = half * slope + (fraction - half) * abs(slope)
        return weighted_slope, weighted_slope * length

    for b in range(batch_size):
        for i in range(n_quantiles):
            sample_quantiles[i] = quantiles[b * n_quantiles + i]
            sample_fractions[i] = fractions[b * n_quantiles + i]
            slope_sums[i] = 0
            loss_sums[i] = 0

        # Taking two targets at a time halves the loads and stores of the sums.
        last_target_index = (b + 1) * n_targets - 1
        for j in range(b * n_targets, last_target_index, 2):
            first_target = targets[j]
            second_target = targets[j + 1]
            for i in range(n_padded):
                first_slope, first_loss = slope_and_loss(first_target - sample_quantiles[i], sample_fractions[i])
                second_slope, second_loss = slope_and_loss(second_target - sample_quantiles[i], sample_fractions[i])
                slope_sums[i] += first_slope + second_slope
                loss_sums[i] += first_loss + second_loss

        # Add the target that an odd count leaves over, and sum over the quantiles.
        total = zero
        last_target = targets[last_target_index]
        for i in range(n_quantiles):
            if n_targets % 2:
                last_slope, last_loss = slope_and_loss(last_target - sample_quantiles[i], sample_fractions[i])
            else:
                last_slope = zero
                last_loss = zero
            gradient[b * n_quantiles + i] = -(slope_sums[i] + last_slope) * scale
            total += loss_sums[i] + last_loss
        loss[b] = total * scale
    return OK


@Kernel
def categorical_projection(args: Pointer) -> int:
    """Shift each distribution by its reward and discount, and share each atom's mass between its new neighbours."""
    projection_address = args[0]  # (B, K)
    clipped_mass = floats(args[1])  # (B,)
    probabilities_address = args[2]  # (B, K)
    rewards = floats(args[3])  # (B,)
    discounts = floats(args[4])  # (B,)
    batch_size = args[5]
    n_atoms = args[6]
    v_min = as_double(args[7])
    v_max = as_double(args[8])

    last_atom = n_atoms - 1
    for b in range(batch_size):
        projection = floats(projection_address + FLOAT_BYTES * b * n_atoms)
        probabilities = floats(probabilities_address + FLOAT_BYTES * b * n_atoms)
        mass_outside = f32(0)
        discount = np.float64(discounts[b])
        # Positions count atom spacings from `v_min`.
        first_position = (rewards[b] + (discount - 1) * v_min) * last_atom / (v_max - v_min)
        for k in range(n_atoms):
            projection[k] = 0
        for k in range(n_atoms):
            shifted = first_position + discount * k
            mass = probabilities[k]
            position = min(shifted, last_atom) if shifted > 0 else 0.0  # 0 for NaN too, which must not become an index.
            lower = min(int(position), last_atom - 1)
            upper_mass = mass * f32(position - lower)
            projection[lower] += mass - upper_mass
            projection[lower + 1] += upper_mass
            if abs(shifted - position) > CLIP_TOLERANCE:
                mass_outside += mass
        clipped_mass[b] = mass_outside
    return OK


@Kernel
def move_largest_last(args: Pointer) -> int:
    """Copy each row with its ``n_largest`` largest values moved to the end, by that many rounds of selection sort."""
    out_address = args[0]  # (B, K)
    values_address = args[1]  # (B, K)
    batch_size = args[2]
    width = args[3]
    n_largest = args[4]

    for b in range(batch_size):
        out = floats(out_address + FLOAT_BYTES * b * width)
        values = floats(values_address + FLOAT_BYTES * b * width)
        for k in range(width):
            out[k] = values[k]
        for last in range(width - 1, width - 1 - n_largest, -1):
            largest = out[last]
            largest_index = last
            for k in range(last):
                if out[k] > largest:
                    largest = out[k]
                    largest_index = k
            out[largest_index] = out[last]
            out[last] = largest
    return OK


@Kernel
def quadratic_advantage(args: Pointer) -> int:
    """Compute NAF's advantage ``-1/2 |L' offset|^2``, and its gradients for the offsets and for L's entries."""
    advantages = floats(args[0])  # (B,)
    offset_grads_address = args[1]  # (B, D)
    entry_grads_address = args[2]  # (B, E)
    offsets_address = args[3]  # (B, D)
    entries_address = args[4]  # (B, E): the logarithm of L's diagonal, then any entries below it, row by row.
    batch_size = args[5]
    n_entries = args[6]
    action_size = args[7]

    n_triangle_rows = action_size if n_entries > action_size else 0  # 0 if L is diagonal.
    diagonal = np.empty(action_size, f32)
    projected = np.empty(action_size, f32)  # L' offset
    for b in range(batch_size):
        offset_grads = floats(offset_grads_address + FLOAT_BYTES * b * action_size)
        entry_grads = floats(entry_grads_address + FLOAT_BYTES * b * n_entries)
        offsets = floats(offsets_address + FLOAT_BYTES * b * action_size)
        entries = floats(entries_address + FLOAT_BYTES * b * n_entries)
        advantages[b] = 0

        for i in range(action_size):
            diagonal[i] = math.exp(min(max(entries[i], -MAX_LOG_SCALE), MAX_LOG_SCALE))
            projected[i] = offsets[i] * diagonal[i]
        at = action_size
        for i in range(n_triangle_rows):
            for j in range(i):
                projected[j] += offsets[i] * min(max(entries[at], -MAX_SCALE), MAX_SCALE)
                at += 1

        # The advantage and the gradients. An entry that was clamped has no gradient.
        for i in range(action_size):
            advantages[b] -= 0.5 * projected[i] * projected[i]
            offset_grads[i] = -projected[i] * diagonal[i]
            entry_grads[i] = offset_grads[i] * offsets[i] if abs(entries[i]) <= MAX_LOG_SCALE else 0
        at = action_size
        for i in range(n_triangle_rows):
            for j in range(i):
                offset_grads[i] -= projected[j] * min(max(entries[at], -MAX_SCALE), MAX_SCALE)
                entry_grads[at] = -projected[j] * offsets[i] if abs(entries[at]) <= MAX_SCALE else 0
                at += 1
    return OK


# ---- The last layer, for the chosen action alone. The batch is sorted by action, and each action gets one product.


@kernel
def _sort_by_action(actions: Pointer, batch_size: int, n_actions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples' indices sorted by action, and the position at which each action's samples start.

    ``starts`` has one more element, the number of samples listed. Those with an action out of range are left out.
    """
    order = np.empty(batch_size, np.int64)
    starts = np.zeros(n_actions + 1, np.int64)
    n_listed = 0
    for action in range(n_actions):
        for b in range(batch_size):
            if actions[b] == action:
                order[n_listed] = b
                n_listed += 1
        starts[action + 1] = n_listed
    return order, starts


@kernel
def _permute_rows(target_address: int, source_address: int, width: int, order: np.ndarray, inverse: bool) -> None:
    """Copy a matrix as ``target = source[order]``, or with ``inverse`` as ``target[order] = source``."""
    for position in range(len(order)):
        target_row = order[position] if inverse else position
        source_row = position if inverse else order[position]
        target = floats(target_address + FLOAT_BYTES * target_row * width)
        source = floats(source_address + FLOAT_BYTES * source_row * width)
        for j in range(width):
            target[j] = source[j]


@Kernel
def chosen_outputs(args: Pointer) -> int:
    """Apply a linear layer to each sample, but only the layer's ``K`` rows that belong to the sample's action."""
    outputs = floats(args[0])  # (B, K)
    hidden_address = args[1]  # (B, H)
    weight_address = args[2]  # (K, A, H)
    bias = floats(args[3])  # (K, A)
    actions = longs(args[4])  # (B,)
    batch_size = args[5]
    n_hidden = args[6]
    n_outputs = args[7]
    n_actions = args[8]

    order, starts = _sort_by_action(actions, batch_size, n_actions)
    if starts[n_actions] < batch_size:
        return INDEX_OUT_OF_RANGE

    hidden_row_bytes = FLOAT_BYTES * n_hidden
    output_row_bytes = FLOAT_BYTES * n_outputs
    scratch = np.empty(batch_size * (n_hidden + n_outputs), f32)
    sorted_hidden = np.int64(scratch.ctypes.data)
    sorted_outputs = sorted_hidden + batch_size * hidden_row_bytes
    _permute_rows(sorted_hidden, hidden_address, n_hidden, order, False)

    for action in range(n_actions):
        first = starts[action]
        n_samples = starts[action + 1] - first
        if n_samples:
            hidden = (sorted_hidden + first * hidden_row_bytes, hidden_row_bytes, FLOAT_BYTES)
            transposed_weight = (weight_address + action * hidden_row_bytes, FLOAT_BYTES, n_actions * hidden_row_bytes)
            results = (sorted_outputs + first * output_row_bytes, output_row_bytes, FLOAT_BYTES)
            sizes = (n_samples, n_hidden, n_outputs)
            multiply(hidden, transposed_weight, results, sizes, _NO_BIAS, _NO_FLOOR, SKIP_ZERO_COLUMNS)

    # Undo the sorting, and add the bias. Reading through `scratch` stops Numba from freeing that array earlier.
    for position in range(batch_size):
        b = order[position]
        start = batch_size * n_hidden + position * n_outputs
        for k in range(n_outputs):
            outputs[b * n_outputs + k] = scratch[start + k] + bias[k * n_actions + actions[b]]
    return OK


@Kernel
def chosen_outputs_backward(args: Pointer) -> int:
    """Compute the gradients of ``chosen_outputs``, which has already checked the actions."""
    hidden_grads_address = args[0]  # (B, H)
    weight_grads_address = args[1]  # (K, A, H)
    bias_grads_address = args[2]  # (K, A)
    output_grads_address = args[3]  # (B, K)
    hidden_address = args[4]  # (B, H)
    weight_address = args[5]  # (K, A, H)
    actions = longs(args[6])  # (B,)
    batch_size = args[7]
    n_hidden = args[8]
    n_outputs = args[9]
    n_actions = args[10]

    order, starts = _sort_by_action(actions, batch_size, n_actions)
    hidden_row_bytes = FLOAT_BYTES * n_hidden
    output_row_bytes = FLOAT_BYTES * n_outputs
    scratch = np.empty(batch_size * (2 * n_hidden + n_outputs), f32)
    sorted_hidden = np.int64(scratch.ctypes.data)
    sorted_hidden_grads = sorted_hidden + batch_size * hidden_row_bytes
    sorted_output_grads = sorted_hidden_grads + batch_size * hidden_row_bytes
    _permute_rows(sorted_hidden, hidden_address, n_hidden, order, False)
    _permute_rows(sorted_output_grads, output_grads_address, n_outputs, order, False)

    for action in range(n_actions):
        first = starts[action]
        n_samples = starts[action + 1] - first
        grads_address = sorted_output_grads + first * output_row_bytes

        # The weight's gradient. For an action without samples, this product writes zeros.
        transposed_grads = (grads_address, FLOAT_BYTES, output_row_bytes)
        hidden = (sorted_hidden + first * hidden_row_bytes, hidden_row_bytes, FLOAT_BYTES)
        weight_grads = (weight_grads_address + action * hidden_row_bytes, n_actions * hidden_row_bytes, FLOAT_BYTES)
        sizes = (n_outputs, n_samples, n_hidden)
        multiply(transposed_grads, hidden, weight_grads, sizes, _NO_BIAS, _NO_FLOOR, SKIP_NOTHING)

        # The hidden layer's gradient.
        if n_samples:
            grads = (grads_address, output_row_bytes, FLOAT_BYTES)
            weight = (weight_address + action * hidden_row_bytes, n_actions * hidden_row_bytes, FLOAT_BYTES)
            hidden_grads = (sorted_hidden_grads + first * hidden_row_bytes, hidden_row_bytes, FLOAT_BYTES)
            sizes = (n_samples, n_outputs, n_hidden)
            multiply(grads, weight, hidden_grads, sizes, _NO_BIAS, _NO_FLOOR, SKIP_NOTHING)
    _permute_rows(hidden_grads_address, sorted_hidden_grads, n_hidden, order, True)

    # The bias's gradient. Reading through `scratch` stops Numba from freeing that array earlier.
    bias_grads = carray(floats(bias_grads_address), (n_outputs, n_actions))
    bias_grads[:] = 0
    for position in range(batch_size):
        start = 2 * batch_size * n_hidden + position * n_outputs
        for k in range(n_outputs):
            bias_grads[k, actions[order[position]]] += scratch[start + k]
    return OK


@cache
def shrinking_kernel(factor: int, reads_bytes: bool) -> Kernel:
    """Make the kernel that averages blocks of bytes or of floats. With the factor built in, its loops vectorise."""
    pixels_at = unsigned_bytes if reads_bytes else floats
    pixel_bytes = 1 if reads_bytes else FLOAT_BYTES
    sum_type = np.int32 if reads_bytes else f32

    def shrink(args: Pointer) -> int:
        shrunk = floats(args[0])  # (B, height // factor, width // factor, C)
        images_address = args[1]  # (B, C, height, width)
        n_images = args[2]
        channels = args[3]
        height = args[4]
        width = args[5]
        scale = f32(as_double(args[6]) / (factor * factor))

        out_height = height // factor
        out_width = width // factor
        row_length = out_width * factor
        # For one plane: the sums down each column of each block, and then the blocks' means.
        column_sums = np.empty(out_height * row_length, sum_type)
        means = np.empty(out_height * out_width, f32)

        for image in range(n_images):
            for channel in range(channels):
                first_pixel = (image * channels + channel) * height * width
                for y in range(out_height):
                    rows = pixels_at(images_address + pixel_bytes * (first_pixel + y * factor * width))
                    sums = column_sums[y * row_length :]
                    for x in range(row_length):
                        column_sum = sum_type(0)
                        for i in range(factor):
                            column_sum += rows[i * width + x]
                        sums[x] = column_sum
                for cell in range(len(means)):
                    block_sum = sum_type(0)
                    for j in range(factor):
                        block_sum += column_sums[cell * factor + j]
                    means[cell] = scale * f32(sum_type(block_sum))
                first_mean = image * len(means) * channels + channel
                for cell in range(len(means)):
                    shrunk[first_mean + cell * channels] = means[cell]
        return OK

    return Kernel(shrink, f"shrink_{'bytes' if reads_bytes else 'floats'}_by_{factor}")
