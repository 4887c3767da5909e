"""The compiled losses for any torch network on the CPU, with the signatures of :mod:`sb3_ext.losses`."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.fused import loss_kernels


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
    results = loss_kernels.quantile_loss(_array(quantiles), _array(targets), _array(fractions), float(kappa))
    return _WithGradients.apply(results, quantiles)


def quadratic_advantage(offsets: th.Tensor, entries: th.Tensor) -> th.Tensor:
    return _WithGradients.apply(loss_kernels.quadratic_advantage(_array(offsets), _array(entries)), offsets, entries)


def categorical_projection(
    probabilities: th.Tensor, rewards: th.Tensor, discounts: th.Tensor, v_min: float, v_max: float
) -> tuple[th.Tensor, th.Tensor]:
    arrays = _array(probabilities), _array(rewards), _array(discounts)
    projection, clipped = loss_kernels.categorical_projection(*arrays, float(v_min), float(v_max))
    return th.from_numpy(projection), th.from_numpy(clipped)
