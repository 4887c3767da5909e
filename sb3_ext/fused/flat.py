"""A network's parameters as one array that shares its memory with torch, and the steps taken on that array."""

import math

import numpy as np
import torch as th
from torch import nn

from sb3_ext._jit import kernel
from sb3_ext.fused.matmul import aligned_zeros

f32 = np.float32
# A dead unit's moments decay for ever. They are cut to 0 before they turn denormal and slow every step.
_NEGLIGIBLE = f32(1e-30)
# The same for a gradient, whose square would be denormal.
_NEGLIGIBLE_GRADIENT = f32(1e-17)


@kernel
def _squared_norm(values: np.ndarray) -> float:
    total = 0.0
    for i in range(len(values)):
        total += np.float64(values[i]) ** 2
    return total


@kernel
def _adam(
    values: np.ndarray,
    grads: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    steps: np.ndarray,
    settings: tuple[float, float, float, float, float],
    max_norm: float,
) -> None:
    """``clip_grad_norm_`` and then ``torch.optim.Adam.step``."""
    rate, beta1, beta2, eps, weight_decay = settings
    if max_norm < np.inf:
        shrink = f32(max_norm / (math.sqrt(_squared_norm(grads)) + 1e-6))
        if shrink < 1:
            for i in range(len(grads)):
                grads[i] *= shrink
    for i in range(len(steps)):
        steps[i] += 1
    step_size = f32(rate / (1 - beta1 ** np.float64(steps[0])))
    unbias = f32(1 / math.sqrt(1 - beta2 ** np.float64(steps[0])))
    gain1, keep2, gain2, floor, decay, zero = (
        f32(1 - beta1),
        f32(beta2),
        f32(1 - beta2),
        f32(eps),
        f32(weight_decay),
        f32(0),
    )
    for i in range(len(values)):
        grad = grads[i] + decay * values[i]
        grad = zero if abs(grad) < _NEGLIGIBLE_GRADIENT else grad
        m = mean[i] + gain1 * (grad - mean[i])
        v = keep2 * square[i] + gain2 * grad * grad
        m = zero if abs(m) < _NEGLIGIBLE else m
        mean[i], square[i] = m, zero if v < _NEGLIGIBLE else v
        values[i] -= step_size * m / (np.sqrt(v) * unbias + floor)


@kernel
def polyak(source: np.ndarray, target: np.ndarray, tau: float) -> None:
    keep, gain = f32(1 - tau), f32(tau)
    for i in range(len(target)):
        target[i] = keep * target[i] + gain * source[i]


class FlatParameters:
    """Moves a module's parameters into ``values``, in their order. The module goes on using them."""

    def __init__(self, module: nn.Module):
        self.parameters = list(module.parameters())
        ends = np.cumsum([parameter.numel() for parameter in self.parameters]).tolist()
        self._spans = {id(p): slice(end - p.numel(), end) for p, end in zip(self.parameters, ends, strict=True)}
        self.values, self.grads = aligned_zeros(ends[-1]), aligned_zeros(ends[-1])
        for parameter in self.parameters:
            parameter.data = self.tensor(self.values, parameter).copy_(parameter.data)

    def start(self, parameter: th.Tensor) -> int:
        return self._spans[id(parameter)].start

    def view(self, flat: np.ndarray, parameter: th.Tensor) -> np.ndarray:
        """The part of any array with this layout that belongs to ``parameter``."""
        return flat[self._spans[id(parameter)]].reshape(parameter.shape)

    def tensor(self, flat: np.ndarray, parameter: th.Tensor) -> th.Tensor:
        return th.from_numpy(self.view(flat, parameter))


class FlatAdam:
    """Steps a torch Adam optimiser, whose state it moves into flat arrays, so either can take the next step."""

    def __init__(self, optimizer: th.optim.Optimizer, flat: FlatParameters):
        self.group, self.flat = optimizer.param_groups[0], flat
        self.mean, self.square = aligned_zeros(len(flat.values)), aligned_zeros(len(flat.values))
        self.steps = aligned_zeros(len(flat.parameters))
        for index, parameter in enumerate(flat.parameters):
            shared = {
                "step": th.from_numpy(self.steps[index : index + 1].reshape(())),
                "exp_avg": flat.tensor(self.mean, parameter),
                "exp_avg_sq": flat.tensor(self.square, parameter),
            }
            for name, value in optimizer.state[parameter].items():
                if name in shared:
                    shared[name].copy_(th.as_tensor(value))
            optimizer.state[parameter].update(shared)
            parameter.grad = flat.tensor(flat.grads, parameter)

    def step(self, max_norm: float | None) -> None:
        group = self.group
        beta1, beta2 = group["betas"]
        settings = float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"])
        limit = math.inf if max_norm is None else float(max_norm)
        _adam(self.flat.values, self.flat.grads, self.mean, self.square, self.steps, settings, limit)
