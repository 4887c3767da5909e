"""The steps of torch's optimisers, for one parameter.

A row holds the parameter, its gradient and its size, the address of its group's settings, and those of its state.
"""

# Numba's numbers convert freely, as those of mypy do not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

import math

import numpy as np

from sb3_ext.fused.kernels.rows import Kernel, Pointer, doubles, f32, floats
from sb3_ext.utils.jit import kernel

# A dead unit's moments decay for ever. They are cut to 0 before they turn denormal and slow every step.
_NEGLIGIBLE = f32(1e-30)
# The same for a gradient, whose square would be denormal.
_NEGLIGIBLE_GRADIENT = f32(1e-17)


@kernel
def _cut(value: float, limit: float) -> float:
    return f32(0) if abs(value) < limit else value


@Kernel
def clip(row: Pointer) -> int:
    """``clip_grad_norm_``. The row: the largest norm's address, the count of gradients, and each with its size."""
    if doubles(row[0])[0] == np.inf:
        return 0
    total = 0.0
    for at in range(2, 2 + 2 * row[1], 2):
        grads = floats(row[at])
        for i in range(row[at + 1]):
            total += np.float64(grads[i]) * grads[i]
    shrink = f32(doubles(row[0])[0] / (math.sqrt(total) + 1e-6))
    for at in range(2, 2 if shrink >= 1 else 2 + 2 * row[1], 2):
        grads = floats(row[at])
        for i in range(row[at + 1]):
            grads[i] *= shrink
    return 0


@Kernel
def adam(row: Pointer) -> int:
    values, grads, settings = floats(row[0]), floats(row[1]), doubles(row[3])
    count, mean, square = floats(row[4]), floats(row[5]), floats(row[6])
    rate, eps, decay, beta1, beta2, decouples = (
        settings[0],
        settings[1],
        settings[2],
        settings[3],
        settings[4],
        settings[5],
    )
    count[0] += 1
    step_size, unbias = (
        f32(rate / (1 - beta1 ** np.float64(count[0]))),
        f32((1 - beta2 ** np.float64(count[0])) ** -0.5),
    )
    gain1, keep2, gain2, floor = f32(1 - beta1), f32(beta2), f32(1 - beta2), f32(eps)
    pull, keep = f32(decay * (1 - decouples)), f32(1 - rate * decay * decouples)
    for i in range(row[2]):
        grad = _cut(grads[i] + pull * values[i], _NEGLIGIBLE_GRADIENT)
        m, v = _cut(mean[i] + gain1 * (grad - mean[i]), _NEGLIGIBLE), keep2 * square[i] + gain2 * grad * grad
        mean[i], square[i] = m, _cut(v, _NEGLIGIBLE)
        values[i] = keep * values[i] - step_size * m / (np.sqrt(v) * unbias + floor)
    return 0


@Kernel
def rmsprop(row: Pointer) -> int:
    values, grads, settings, square = floats(row[0]), floats(row[1]), doubles(row[3]), floats(row[5])
    rate, floor, pull, keep, gain = (
        f32(settings[0]),
        f32(settings[1]),
        f32(settings[2]),
        f32(settings[3]),
        f32(1 - settings[3]),
    )
    floats(row[4])[0] += 1
    for i in range(row[2]):
        grad = _cut(grads[i] + pull * values[i], _NEGLIGIBLE_GRADIENT)
        v = keep * square[i] + gain * grad * grad
        square[i] = _cut(v, _NEGLIGIBLE)
        values[i] -= rate * grad / (np.sqrt(v) + floor)
    return 0
