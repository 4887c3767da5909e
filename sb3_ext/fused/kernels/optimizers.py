"""Kernels for gradient clipping, and for the steps of torch's optimisers on one contiguous float32 parameter.

Settings that may change between steps, such as the learning rate, are read through a pointer to float64 values. So an
instruction need not be written again when a schedule changes them. ``stepping`` writes these instructions.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

import math

import numpy as np

from sb3_ext.fused.kernels.base import OK, Kernel, Pointer, doubles, f32, floats
from sb3_ext.utils.jit import kernel

# A dead unit's moments decay for ever. Below this they are set to 0, before they turn denormal and slow every step.
_NEGLIGIBLE_MOMENT = f32(1e-30)
# The same for a gradient, whose square would be denormal.
_NEGLIGIBLE_GRADIENT = f32(1e-17)
# What torch's `clip_grad_norm_` adds to the norm.
_NORM_EPS = 1e-6


@kernel
def _flush_to_zero(value: float, limit: float) -> float:
    return f32(0) if abs(value) < limit else value


@Kernel
def clip_grad_norm(args: Pointer) -> int:
    """Scale gradients in place, so that their joint norm is at most ``max_norm``.

    After the first two arguments come the address and the size of each gradient.
    """
    max_norm = doubles(args[0])[0]
    n_gradients = args[1]
    if max_norm == np.inf:
        return OK

    end = 2 + 2 * n_gradients
    sum_of_squares = 0.0
    for at in range(2, end, 2):
        grads = floats(args[at])
        size = args[at + 1]
        for i in range(size):
            sum_of_squares += np.float64(grads[i]) * grads[i]

    factor = f32(max_norm / (math.sqrt(sum_of_squares) + _NORM_EPS))
    if factor >= 1:
        return OK
    for at in range(2, end, 2):
        grads = floats(args[at])
        size = args[at + 1]
        for i in range(size):
            grads[i] *= factor
    return OK


@Kernel
def adam(args: Pointer) -> int:
    """Take a step of Adam (Kingma and Ba 2015), or of AdamW (Loshchilov and Hutter 2019)."""
    weights = floats(args[0])
    grads = floats(args[1])
    size = args[2]
    settings = doubles(args[3])
    step = floats(args[4])
    exp_avg = floats(args[5])
    exp_avg_sq = floats(args[6])

    learning_rate = settings[0]
    eps = settings[1]
    weight_decay = settings[2]
    beta1 = settings[3]
    beta2 = settings[4]
    is_decoupled = settings[5]  # 1 for AdamW's weight decay, 0 for an L2 penalty.

    # The bias corrections.
    step[0] += 1
    step_size = f32(learning_rate / (1 - beta1 ** np.float64(step[0])))
    root_correction = f32((1 - beta2 ** np.float64(step[0])) ** -0.5)

    mean_rate = f32(1 - beta1)
    square_decay = f32(beta2)
    square_rate = f32(1 - beta2)
    eps32 = f32(eps)
    l2_penalty = f32(weight_decay * (1 - is_decoupled))
    weight_factor = f32(1 - learning_rate * weight_decay * is_decoupled)
    for i in range(size):
        grad = _flush_to_zero(grads[i] + l2_penalty * weights[i], _NEGLIGIBLE_GRADIENT)
        mean = _flush_to_zero(exp_avg[i] + mean_rate * (grad - exp_avg[i]), _NEGLIGIBLE_MOMENT)
        square = square_decay * exp_avg_sq[i] + square_rate * grad * grad
        stored_square = _flush_to_zero(square, _NEGLIGIBLE_MOMENT)
        exp_avg[i] = mean
        exp_avg_sq[i] = stored_square
        weights[i] = weight_factor * weights[i] - step_size * mean / (np.sqrt(square) * root_correction + eps32)
    return OK


@Kernel
def rmsprop(args: Pointer) -> int:
    """Take a step of RMSprop (Tieleman and Hinton 2012), without momentum or centring."""
    weights = floats(args[0])
    grads = floats(args[1])
    size = args[2]
    settings = doubles(args[3])
    step = floats(args[4])
    square_avg = floats(args[5])

    learning_rate = f32(settings[0])
    eps = f32(settings[1])
    l2_penalty = f32(settings[2])
    square_decay = f32(settings[3])
    square_rate = f32(1 - settings[3])

    step[0] += 1
    for i in range(size):
        grad = _flush_to_zero(grads[i] + l2_penalty * weights[i], _NEGLIGIBLE_GRADIENT)
        square = square_decay * square_avg[i] + square_rate * grad * grad
        square_avg[i] = _flush_to_zero(square, _NEGLIGIBLE_MOMENT)
        weights[i] -= learning_rate * grad / (np.sqrt(square) + eps)
    return OK
