"""Compiled operators that save real work, for any rule to call. Each equals a few lines of plain torch. Private.

They take float32 on the CPU, inside a recording or outside one, and leave anything else to those lines.
"""

from typing import Any

import torch as th
from torch.autograd.function import once_differentiable

from sb3_ext import losses
from sb3_ext.fused.kernels.tables import can_follow_storages
from sb3_ext.fused.operators import kernels
from sb3_ext.fused.tracing import run_kernel


def _fit(*tensors: th.Tensor) -> bool:
    return can_follow_storages() and all(tensor.is_cpu and tensor.dtype == th.float32 for tensor in tensors)


class _PerSample(th.autograd.Function):
    """A kernel that gives a value for each sample together with its gradient for each of the first inputs."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, constants: tuple[Any, ...], *inputs: th.Tensor) -> th.Tensor:
        values, ctx.gradients = (
            th.empty(len(inputs[0]), dtype=th.float32),
            [each.new_empty(each.shape) for each in inputs],
        )
        run_kernel(kernel, [values, *ctx.gradients], *inputs, *constants)
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: th.Tensor) -> tuple[th.Tensor | None, ...]:
        return None, None, *(upstream[:, None] * gradient for gradient in ctx.gradients)


def quantile_loss(quantiles: th.Tensor, targets: th.Tensor, fractions: th.Tensor, kappa: float) -> th.Tensor:
    """As ``losses.quantile_loss``."""
    if not _fit(quantiles, targets, fractions) or targets.requires_grad or fractions.requires_grad:
        return losses.quantile_loss(quantiles, targets, fractions, kappa)
    losses.check_shapes(quantiles=(quantiles, "BK"), targets=(targets, "BM"), fractions=(fractions, "BK"))
    constants = targets, fractions, *quantiles.shape, targets.shape[1], float(kappa)
    return _PerSample.apply(kernels.quantile_loss, constants, quantiles)


def quadratic_advantage(offsets: th.Tensor, entries: th.Tensor) -> th.Tensor:
    """As ``losses.quadratic_advantage``."""
    size = offsets.shape[-1]
    if not _fit(offsets, entries) or entries.shape not in (
        (len(offsets), size),
        (len(offsets), size * (size + 1) // 2),
    ):
        return losses.quadratic_advantage(offsets, entries)
    return _PerSample.apply(kernels.quadratic_advantage, (*entries.shape, size), offsets, entries)


def categorical_projection(
    probabilities: th.Tensor, rewards: th.Tensor, discounts: th.Tensor, v_min: float, v_max: float
) -> tuple[th.Tensor, th.Tensor]:
    """As ``losses.categorical_projection``, without gradient."""
    if not _fit(probabilities, rewards, discounts):
        return losses.categorical_projection(probabilities, rewards, discounts, v_min, v_max)
    losses.check_shapes(probabilities=(probabilities, "BK"), rewards=(rewards, "B"), discounts=(discounts, "B"))
    results = [rewards.new_empty(probabilities.shape), rewards.new_empty(rewards.shape)]
    sizes = *probabilities.shape, float(v_min), float(v_max)
    run_kernel(kernels.categorical_projection, results, probabilities, rewards, discounts, *sizes)
    return results[0], results[1]


def without_largest(values: th.Tensor, count: int) -> th.Tensor:
    """As ``losses.without_largest``, without gradient."""
    if not _fit(values) or values.ndim != 2 or not 0 <= count < values.shape[1]:
        return losses.without_largest(values, count)
    reordered = values.new_empty(values.shape)
    run_kernel(kernels.largest_last, [reordered], values, *values.shape, count)
    return reordered[:, : values.shape[1] - count]


class _ChosenOutputs(th.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: th.Tensor, weight: th.Tensor, bias: th.Tensor, actions: th.Tensor, n: int
    ) -> th.Tensor:
        ctx.save_for_backward(hidden, weight, bias, actions)
        ctx.sizes = *hidden.shape, len(bias) // n, n
        outputs = hidden.new_empty(len(hidden), len(bias) // n)
        run_kernel(kernels.chosen_outputs, [outputs], hidden, weight, bias, actions, *ctx.sizes)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: th.Tensor) -> tuple[th.Tensor | None, ...]:
        hidden, weight, bias, actions = ctx.saved_tensors
        grads = [each.new_empty(each.shape) for each in (hidden, weight, bias)]
        run_kernel(kernels.chosen_outputs_back, grads, upstream, hidden, weight, actions, *ctx.sizes)
        return *grads, None, None


def chosen_outputs(
    hidden: th.Tensor, weight: th.Tensor, bias: th.Tensor, actions: th.Tensor, n_actions: int
) -> th.Tensor:
    """A linear layer whose rows are laid out as ``(K, actions)``, for each sample's own action alone. ``-> (B, K)``."""
    losses.check_shapes(hidden=(hidden, "BH"), weight=(weight, "OH"), bias=(bias, "O"), actions=(actions, "B"))
    if _fit(hidden, weight, bias) and actions.is_cpu and actions.dtype == th.int64 and len(bias) % n_actions == 0:
        return _ChosenOutputs.apply(hidden, weight, bias, actions, n_actions)
    outputs = th.addmm(bias, hidden, weight.T).view(len(hidden), -1, n_actions)
    return outputs.take_along_dim(actions[:, None, None], dim=2).squeeze(2)
