"""Lowerings of layer normalisation, and of batch normalisation on ``(batch, features)``."""

import math
from collections.abc import Sequence

import torch as th

from sb3_ext.fused.instructions import Emitter, require
from sb3_ext.fused.kernels import norms
from sb3_ext.fused.lowering.registry import lowers
from sb3_ext.fused.tracing import View
from sb3_ext.fused.views import as_view, expanded, is_contiguous, new_view, numel


def _gradient_outputs(
    out: Sequence[View | None], input_shape: tuple[int, ...], gain_shape: tuple[int, ...]
) -> list[View]:
    """Return views for the gradients of the input, gain and bias.

    ``out`` has None for a gradient that is not needed. The kernels always write all three, so it gets a scratch view.
    """
    shapes = (input_shape, gain_shape, gain_shape)
    outputs = [view or new_view(shape) for view, shape in zip(out, shapes, strict=True)]
    require(all(is_contiguous(view) for view in outputs))
    return outputs


@lowers("native_layer_norm")
def _layer_norm(
    emitter: Emitter,
    out: tuple[View, View, View],
    inputs: View,
    normalized_shape: Sequence[int],
    gain: View,
    bias: View,
    eps: float,
) -> None:
    outputs, means, inverse_stds = out
    require(gain is not None and bias is not None and is_contiguous(outputs))
    operands = [emitter.contiguous(view) for view in (inputs, gain, bias)]
    width = math.prod(normalized_shape)
    emitter.emit(norms.layer_norm, [outputs, means, inverse_stds], *operands, numel(inputs) // width, width, float(eps))


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    emitter: Emitter,
    out: tuple[View | None, ...],
    grads: View,
    inputs: View,
    normalized_shape: Sequence[int],
    means: View,
    inverse_stds: View,
    gain: View,
    bias: View,
    output_mask: object,
) -> None:
    require(gain is not None and bias is not None)
    outputs = _gradient_outputs(out, inputs.shape, gain.shape)
    operands = [emitter.contiguous(view) for view in (grads, means, inverse_stds, inputs, gain)]
    width = math.prod(normalized_shape)
    emitter.emit(norms.layer_norm_backward, outputs, *operands, numel(inputs) // width, width)


def _vector_or_default(emitter: Emitter, vector: View | None, default: float, width: int) -> View:
    """Return a gain or a bias in contiguous form, filled with ``default`` if the layer has none."""
    if vector is None:
        vector = expanded(as_view(default, th.float32), (width,))
    return emitter.contiguous(vector)


def _inverse_std(emitter: Emitter, variance: View, eps: float) -> View:
    """Emit ``1 / sqrt(variance + eps)``, and return the result."""
    std = new_view(variance.shape)
    inverse_std = new_view(variance.shape)
    emitter.apply("affine", std, variance, p=1, q=eps)
    emitter.apply("sqrt", std, std)
    emitter.apply("div", inverse_std, 1, std)
    return inverse_std


@lowers("native_batch_norm")
def _batch_norm(
    emitter: Emitter,
    out: tuple[View, View, View],
    inputs: View,
    gain: View | None,
    bias: View | None,
    running_mean: View,
    running_variance: View,
    is_training: bool,
    momentum: float,
    eps: float,
    applies_relu: bool = False,
) -> None:
    outputs, means, inverse_stds = out
    require(len(inputs.shape) == 2 and numel(inputs) > 0 and is_contiguous(outputs))
    for statistic in (running_mean, running_variance):
        require(statistic is not None and statistic.dtype == th.float32 and is_contiguous(statistic))
    inputs = emitter.contiguous(inputs)
    n_rows, width = inputs.shape

    if is_training:
        statistics = [means, inverse_stds, running_mean, running_variance]
        emitter.emit(norms.batch_statistics, statistics, inputs, n_rows, width, float(momentum), float(eps))
    else:
        means = running_mean
        inverse_stds = _inverse_std(emitter, running_variance, eps)

    factors = new_view((width,))
    emitter.apply("mul", factors, inverse_stds, _vector_or_default(emitter, gain, 1.0, width))
    bias = _vector_or_default(emitter, bias, 0.0, width)
    floor = 0.0 if applies_relu else -math.inf
    emitter.emit(norms.batch_norm, [outputs], inputs, means, factors, bias, n_rows, width, floor)


@lowers("native_batch_norm_backward")
def _batch_norm_backward(
    emitter: Emitter,
    out: tuple[View | None, ...],
    grads: View,
    inputs: View,
    gain: View | None,
    running_mean: View,
    running_variance: View,
    means: View,
    inverse_stds: View,
    is_training: bool,
    eps: float,
    output_mask: object,
) -> None:
    require(len(inputs.shape) == 2 and numel(inputs) > 0)
    n_rows, width = inputs.shape
    outputs = _gradient_outputs(out, inputs.shape, (width,))
    if not is_training:
        means = running_mean
        inverse_stds = _inverse_std(emitter, running_variance, eps)
    operands = [emitter.contiguous(view) for view in (grads, inputs, means, inverse_stds)]
    gain = _vector_or_default(emitter, gain, 1.0, width)
    emitter.emit(norms.batch_norm_backward, outputs, *operands, gain, n_rows, width, int(is_training))
