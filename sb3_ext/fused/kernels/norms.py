"""Kernels for layer normalisation (Ba et al. 2016) and batch normalisation (Ioffe and Szegedy 2015).

Inputs, outputs and their gradients are contiguous float32 matrices of shape ``(n_rows, width)``. Gains and biases are
``(width,)``. Layer norm has statistics for each row, and batch norm for each column. ``inverse_std`` is
``1 / sqrt(variance + eps)``.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

import numpy as np

from sb3_ext.fused.kernels.axes import sum_of_row
from sb3_ext.fused.kernels.base import FLOAT_BYTES, OK, Kernel, Pointer, as_double, f32, floats


@Kernel
def layer_norm(args: Pointer) -> int:
    """Normalise each row, and keep its statistics for the backward pass."""
    out = floats(args[0])
    means = floats(args[1])
    inverse_stds = floats(args[2])
    inputs = floats(args[3])
    gain = floats(args[4])
    bias = floats(args[5])
    n_rows = args[6]
    width = args[7]
    eps = f32(as_double(args[8]))

    for i in range(n_rows):
        mean = sum_of_row(inputs, i * width, width) / f32(width)
        sum_of_squares = f32(0)
        for k in range(width):
            sum_of_squares += (inputs[i * width + k] - mean) * (inputs[i * width + k] - mean)
        inverse_std = f32(1) / np.sqrt(sum_of_squares / f32(width) + eps)
        means[i] = mean
        inverse_stds[i] = inverse_std
        for k in range(width):
            out[i * width + k] = (inputs[i * width + k] - mean) * inverse_std * gain[k] + bias[k]
    return OK


@Kernel
def layer_norm_backward(args: Pointer) -> int:
    """Compute the gradients of layer norm's inputs, gain and bias."""
    input_grads = floats(args[0])
    gain_grads = floats(args[1])
    bias_grads = floats(args[2])
    output_grads = floats(args[3])
    means = floats(args[4])
    inverse_stds = floats(args[5])
    inputs = floats(args[6])
    gain = floats(args[7])
    n_rows = args[8]
    width = args[9]

    for k in range(width):
        gain_grads[k] = 0
        bias_grads[k] = 0
    for i in range(n_rows):
        mean = means[i]
        inverse_std = inverse_stds[i]
        grad_sum = f32(0)
        grad_dot_normalized = f32(0)
        for k in range(width):
            grad = output_grads[i * width + k]
            normalized = (inputs[i * width + k] - mean) * inverse_std
            gain_grads[k] += grad * normalized
            bias_grads[k] += grad
            grad_sum += grad * gain[k]
            grad_dot_normalized += grad * gain[k] * normalized

        # Each input also acts through the row's mean (`shift`) and through its variance (`slope`).
        shift = grad_sum / f32(width)
        slope = grad_dot_normalized / f32(width) * inverse_std
        for k in range(width):
            at = i * width + k
            input_grads[at] = (output_grads[at] * gain[k] - shift - (inputs[at] - mean) * slope) * inverse_std
    return OK


@Kernel
def batch_statistics(args: Pointer) -> int:
    """Compute each column's statistics over the batch, and update the running mean and variance."""
    means = floats(args[0])
    inverse_stds = floats(args[1])
    running_mean = floats(args[2])
    running_variance = floats(args[3])
    inputs_address = args[4]
    n_rows = args[5]
    width = args[6]
    momentum = f32(as_double(args[7]))
    eps = f32(as_double(args[8]))

    # Sum the deviations from the first row and their squares, in the two outputs. Around that row, a single pass loses
    # few digits.
    first_row = floats(inputs_address)
    sums = means
    sums_of_squares = inverse_stds
    for k in range(width):
        sums[k] = 0
        sums_of_squares[k] = 0
    for i in range(1, n_rows):
        row = floats(inputs_address + FLOAT_BYTES * i * width)
        for k in range(width):
            deviation = row[k] - first_row[k]
            sums[k] += deviation
            sums_of_squares[k] += deviation * deviation

    for k in range(width):
        mean_deviation = sums[k] / f32(n_rows)
        variance = max(sums_of_squares[k] / f32(n_rows) - mean_deviation * mean_deviation, f32(0))
        means[k] = first_row[k] + mean_deviation
        inverse_stds[k] = f32(1) / np.sqrt(variance + eps)
        running_mean[k] += momentum * (means[k] - running_mean[k])
        # As in torch, the running variance is the unbiased one.
        running_variance[k] += momentum * (variance * f32(n_rows / (n_rows - 1)) - running_variance[k])
    return OK


@Kernel
def batch_norm(args: Pointer) -> int:
    """Compute ``max((inputs - means) * factors + bias, floor)``, where ``factors`` is ``gain * inverse_std``."""
    out_address = args[0]
    inputs_address = args[1]
    means = floats(args[2])
    factors = floats(args[3])
    bias = floats(args[4])
    n_rows = args[5]
    width = args[6]
    floor = f32(as_double(args[7]))

    for i in range(n_rows):
        out = floats(out_address + FLOAT_BYTES * i * width)
        inputs = floats(inputs_address + FLOAT_BYTES * i * width)
        for k in range(width):
            result = (inputs[k] - means[k]) * factors[k] + bias[k]
            out[k] = floor if result < floor else result
    return OK


@Kernel
def batch_norm_backward(args: Pointer) -> int:
    """Compute the gradients of batch norm's inputs, gain and bias."""
    input_grads_address = args[0]
    gain_grads = floats(args[1])
    bias_grads = floats(args[2])
    output_grads_address = args[3]
    inputs_address = args[4]
    means = floats(args[5])
    inverse_stds = floats(args[6])
    gain = floats(args[7])
    n_rows = args[8]
    width = args[9]
    is_training = args[10]  # 1 if the statistics were the batch's own, and 0 if they were the running ones.

    # In training, each input also acts through its column's mean (`shifts`) and through its variance (`slopes`).
    scratch = np.zeros((3, width), f32)
    factors = scratch[0]
    shifts = scratch[1]
    slopes = scratch[2]
    for i in range(n_rows):
        grads = floats(output_grads_address + FLOAT_BYTES * i * width)
        inputs = floats(inputs_address + FLOAT_BYTES * i * width)
        for k in range(width):
            shifts[k] += grads[k]
            slopes[k] += grads[k] * (inputs[k] - means[k])

    row_weight = f32(is_training / n_rows)
    for k in range(width):
        gain_grad = slopes[k] * inverse_stds[k]
        bias_grad = shifts[k]
        factor = gain[k] * inverse_stds[k]
        gain_grads[k] = gain_grad
        bias_grads[k] = bias_grad
        factors[k] = factor
        shift = row_weight * shifts[k]
        slope = row_weight * slopes[k] * inverse_stds[k] * inverse_stds[k]
        shifts[k] = shift
        slopes[k] = slope

    for i in range(n_rows):
        offset = FLOAT_BYTES * i * width
        out = floats(input_grads_address + offset)
        grads = floats(output_grads_address + offset)
        inputs = floats(inputs_address + offset)
        for k in range(width):
            out[k] = (grads[k] - shifts[k] - (inputs[k] - means[k]) * slopes[k]) * factors[k]
    return OK
