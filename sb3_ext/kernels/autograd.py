"""Functions of ``sb3_ext.losses`` for any torch network: compiled for float32 on the CPU, plain otherwise."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext import losses
from sb3_ext.kernels import loss_kernels


def _fits(tensor: th.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == th.float32


def _array(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


class _WithGradients(th.autograd.Function):
    """Attaches per-sample values to their inputs, given the gradients that the kernel computed with them."""

    @staticmethod
    def forward(ctx: Any, results: tuple[np.ndarray, ...], *inputs: th.Tensor) -> th.Tensor:
        values, *ctx.gradients = map(th.from_numpy, results)
        return values

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: th.Tensor) -> tuple[th.Tensor | None, ...]:
        return None, *(upstream[:, None] * gradient for gradient in ctx.gradients)


def quantile_loss(quantiles: th.Tensor, targets: th.Tensor, fractions: th.Tensor, kappa: float) -> th.Tensor:
    if not _fits(quantiles):
        return losses.quantile_loss(quantiles, targets, fractions, kappa)
    results = loss_kernels.quantile_loss(_array(quantiles), _array(targets), _array(fractions), float(kappa))
    return _WithGradients.apply(results, quantiles)


def quadratic_advantage(offsets: th.Tensor, entries: th.Tensor) -> th.Tensor:
    if not _fits(entries):
        return losses.quadratic_advantage(offsets, entries)
    return _WithGradients.apply(loss_kernels.quadratic_advantage(_array(offsets), _array(entries)), offsets, entries)


def categorical_projection(
    probabilities: th.Tensor, rewards: th.Tensor, discounts: th.Tensor, v_min: float, v_max: float
) -> tuple[th.Tensor, th.Tensor]:
    if not _fits(probabilities):
        return losses.categorical_projection(probabilities, rewards, discounts, v_min, v_max)
    arrays = _array(probabilities), _array(rewards), _array(discounts)
    projection, clipped = loss_kernels.categorical_projection(*arrays, float(v_min), float(v_max))
    return th.from_numpy(projection), th.from_numpy(clipped)
