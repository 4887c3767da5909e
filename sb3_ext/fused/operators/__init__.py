"""Compiled versions of a few costly tensor functions, for any update rule to call. Private.

Each computes the same as a few lines of plain torch, mostly those in ``sb3_ext.losses``, but with far less work. They
can be called whether or not a function is being traced. They take float32 tensors on the CPU, and fall back to the
plain version for anything else. ``kernels`` has the compiled code.

Shapes: ``B`` samples, ``A`` actions, ``K`` atoms or quantiles, ``H`` hidden units.
"""

from typing import Any

import torch as th
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from sb3_ext import losses
from sb3_ext.fused.kernels.base import Kernel
from sb3_ext.fused.kernels.sequence import can_follow_storages
from sb3_ext.fused.operators import kernels
from sb3_ext.fused.tracing import run_kernel


def _kernels_accept(*tensors: th.Tensor) -> bool:
    return can_follow_storages() and all(tensor.is_cpu and tensor.dtype == th.float32 for tensor in tensors)


class _PerSampleFunction(th.autograd.Function):
    """Runs a kernel that computes one value for each sample, and in the same pass that value's gradients.

    The kernel's arguments are the values ``(B,)``, a gradient for each input, the ``inputs`` and the ``constants``.
    Each input is a matrix with one row for each sample. The constants get no gradient.
    """

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[th.Tensor | float, ...], *inputs: th.Tensor) -> th.Tensor:
        values = th.empty(len(inputs[0]), dtype=th.float32)
        ctx.gradients = [tensor.new_empty(tensor.shape) for tensor in inputs]
        run_kernel(kernel, [values, *ctx.gradients], *inputs, *constants)
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, value_grads: th.Tensor) -> tuple[th.Tensor | None, ...]:
        input_grads = [value_grads[:, None] * gradient for gradient in ctx.gradients]
        return None, None, *input_grads


def quantile_loss(quantiles: th.Tensor, targets: th.Tensor, fractions: th.Tensor, kappa: float) -> th.Tensor:
    """Compute ``losses.quantile_loss``. ``(B, K), (B, M), (B, K) -> (B,)``."""
    if not _kernels_accept(quantiles, targets, fractions) or targets.requires_grad or fractions.requires_grad:
        return losses.quantile_loss(quantiles, targets, fractions, kappa)
    losses.check_shapes(quantiles=(quantiles, "BK"), targets=(targets, "BM"), fractions=(fractions, "BK"))
    constants = (targets, fractions, *quantiles.shape, targets.shape[1], float(kappa))
    return _PerSampleFunction.apply(kernels.quantile_loss, constants, quantiles)


def quadratic_advantage(offsets: th.Tensor, entries: th.Tensor) -> th.Tensor:
    """Compute ``losses.quadratic_advantage``. ``(B, D), (B, E) -> (B,)``."""
    action_size = offsets.shape[-1]
    diagonal_shape = (len(offsets), action_size)
    triangle_shape = (len(offsets), action_size * (action_size + 1) // 2)
    if not _kernels_accept(offsets, entries) or entries.shape not in (diagonal_shape, triangle_shape):
        return losses.quadratic_advantage(offsets, entries)
    return _PerSampleFunction.apply(kernels.quadratic_advantage, (*entries.shape, action_size), offsets, entries)


def categorical_projection(
    probabilities: th.Tensor, rewards: th.Tensor, discounts: th.Tensor, v_min: float, v_max: float
) -> tuple[th.Tensor, th.Tensor]:
    """Compute ``losses.categorical_projection``, without gradient. ``(B, K), (B,), (B,) -> (B, K), (B,)``."""
    if not _kernels_accept(probabilities, rewards, discounts):
        return losses.categorical_projection(probabilities, rewards, discounts, v_min, v_max)
    losses.check_shapes(probabilities=(probabilities, "BK"), rewards=(rewards, "B"), discounts=(discounts, "B"))
    projection = rewards.new_empty(probabilities.shape)
    clipped_mass = rewards.new_empty(rewards.shape)
    arguments = (probabilities, rewards, discounts, *probabilities.shape, float(v_min), float(v_max))
    run_kernel(kernels.categorical_projection, [projection, clipped_mass], *arguments)
    return projection, clipped_mass


def without_largest(values: th.Tensor, count: int) -> th.Tensor:
    """Compute ``losses.without_largest``, without gradient. ``(B, K) -> (B, K - count)``, in any order."""
    if not _kernels_accept(values) or values.ndim != 2 or not 0 <= count < values.shape[1]:
        return losses.without_largest(values, count)
    reordered = values.new_empty(values.shape)
    run_kernel(kernels.move_largest_last, [reordered], values, *values.shape, count)
    return reordered[:, : values.shape[1] - count]


class _ChosenOutputs(th.autograd.Function):
    """The compiled forward and backward pass of ``chosen_outputs``."""

    @staticmethod
    def forward(
        ctx: Any, hidden: th.Tensor, weight: th.Tensor, bias: th.Tensor, actions: th.Tensor, n_actions: int
    ) -> th.Tensor:
        n_outputs = len(bias) // n_actions
        ctx.save_for_backward(hidden, weight, bias, actions)
        ctx.sizes = (*hidden.shape, n_outputs, n_actions)
        outputs = hidden.new_empty(len(hidden), n_outputs)
        run_kernel(kernels.chosen_outputs, [outputs], hidden, weight, bias, actions, *ctx.sizes)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: th.Tensor) -> tuple[th.Tensor | None, ...]:
        hidden, weight, bias, actions = ctx.saved_tensors
        grads = [tensor.new_empty(tensor.shape) for tensor in (hidden, weight, bias)]
        run_kernel(kernels.chosen_outputs_backward, grads, output_grads, hidden, weight, actions, *ctx.sizes)
        return *grads, None, None


def chosen_outputs(
    hidden: th.Tensor, weight: th.Tensor, bias: th.Tensor, actions: th.Tensor, n_actions: int
) -> th.Tensor:
    """Apply a network's last linear layer, but compute only the outputs for each sample's own action.

    ``(B, H), (K * A, H), (K * A,), (B,) -> (B, K)``. The layer's outputs are laid out as ``(K, A)``.
    """
    losses.check_shapes(hidden=(hidden, "BH"), weight=(weight, "OH"), bias=(bias, "O"), actions=(actions, "B"))
    has_plain_actions = actions.is_cpu and actions.dtype == th.int64
    if _kernels_accept(hidden, weight, bias) and has_plain_actions and len(bias) % n_actions == 0:
        return _ChosenOutputs.apply(hidden, weight, bias, actions, n_actions)
    outputs = th.addmm(bias, hidden, weight.T).view(len(hidden), -1, n_actions)
    return outputs.take_along_dim(actions[:, None, None], dim=2).squeeze(2)


def shrink(images: th.Tensor, factor: int, scale: float = 1.0) -> th.Tensor:
    """Average blocks of ``factor`` by ``factor`` pixels, multiply by ``scale``, and move the channels last.

    ``(B, C, height, width) -> (B, height // factor, width // factor, C)``.
    """
    holds_bytes = images.dtype == th.uint8
    suits_kernel = images.is_cpu and (holds_bytes or images.dtype == th.float32) and not images.requires_grad
    if suits_kernel and can_follow_storages() and not th.compiler.is_compiling():  # An export needs torch's operators.
        n_images, channels, height, width = images.shape
        shrunk = th.empty(n_images, height // factor, width // factor, channels, dtype=th.float32)
        run_kernel(kernels.shrinking_kernel(factor, holds_bytes), [shrunk], images, *images.shape, float(scale))
        return shrunk
    means = F.avg_pool2d(images.float(), factor)
    return (scale * means).permute(0, 2, 3, 1).contiguous()
