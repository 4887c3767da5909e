"""The forward and backward pass of an MLP, as lists of prepared calls on arrays that are allocated once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import nn

from sb3_ext._jit import kernel
from sb3_ext.fused.flat import FlatParameters
from sb3_ext.fused.live_units import LiveProducts
from sb3_ext.fused.matmul import LARGE, aligned_zeros, backward_products, product

f32 = np.float32
LINEAR, RELU, TANH = range(3)
_ACTIVATIONS = {nn.ReLU: RELU, nn.Tanh: TANH}


@kernel
def _add_bias(values: np.ndarray, bias: np.ndarray, relu: bool) -> None:
    floor = f32(0) if relu else f32(-np.inf)
    for b in range(len(values)):
        row = values[b]
        for j in range(len(row)):
            value = row[j] + bias[j]
            row[j] = floor if value < floor else value


@kernel
def _normalise(
    values: np.ndarray, bias: np.ndarray, gain: np.ndarray, eps: float, normal: np.ndarray, inverse_std: np.ndarray
) -> None:
    """Add the bias and apply layer norm up to its own bias, keeping what the backward pass needs."""
    width = values.shape[1]
    for b in range(len(values)):
        row, unit, total, squares = values[b], normal[b], f32(0), f32(0)
        for j in range(width):
            row[j] += bias[j]
            total += row[j]
        mean = total / f32(width)
        for j in range(width):
            squares += (row[j] - mean) * (row[j] - mean)
        scale = inverse_std[b] = f32(1) / np.sqrt(squares / f32(width) + f32(eps))
        for j in range(width):
            unit[j] = (row[j] - mean) * scale
            row[j] = unit[j] * gain[j]


@kernel
def _back_through_activation(grads: np.ndarray, outputs: np.ndarray, activation: int, d_bias: np.ndarray) -> None:
    d_bias[:] = 0
    for b in range(len(grads)):
        row, out = grads[b], outputs[b]
        if activation == RELU:
            for j in range(len(row)):
                row[j] = row[j] if out[j] > 0 else f32(0)
        elif activation == TANH:
            for j in range(len(row)):
                row[j] *= f32(1) - out[j] * out[j]
        for j in range(len(row)):
            d_bias[j] += row[j]


@kernel
def _back_through_norm(
    grads: np.ndarray,
    gain: np.ndarray,
    normal: np.ndarray,
    inverse_std: np.ndarray,
    d_gain: np.ndarray,
    d_bias: np.ndarray,
) -> None:
    width = grads.shape[1]
    d_gain[:] = 0
    d_bias[:] = 0
    for b in range(len(grads)):
        row, unit, total, along = grads[b], normal[b], f32(0), f32(0)
        for j in range(width):
            d_gain[j] += row[j] * unit[j]
            row[j] *= gain[j]
        for j in range(width):
            total += row[j]
            along += row[j] * unit[j]
        mean, slope, scale = total / f32(width), along / f32(width), inverse_std[b]
        for j in range(width):
            row[j] = (row[j] - mean - unit[j] * slope) * scale
            d_bias[j] += row[j]


@dataclass
class Layer:
    linear: nn.Linear
    norm: nn.LayerNorm | None = None
    activation: int = LINEAR


def layers_of(mlp: nn.Sequential) -> list[Layer]:
    """Group the modules into layers. A ``ValueError`` names one that does not fit."""
    layers: list[Layer] = []
    for module in mlp:
        is_open = bool(layers) and layers[-1].activation == LINEAR
        if isinstance(module, nn.Linear) and module.bias is not None:
            layers.append(Layer(module))
        elif is_open and isinstance(module, nn.LayerNorm) and module.bias is not None and layers[-1].norm is None:
            layers[-1].norm = module
        elif is_open and type(module) in _ACTIVATIONS:
            layers[-1].activation = _ACTIVATIONS[type(module)]
        else:
            raise ValueError(f"the network has the layer {module}")
    return layers


class Pass:
    """One MLP at one batch size. Fill ``inputs`` and run forward; fill ``d_outputs`` and run backward.

    :param weights: Where the weights are read: the parameters themselves, or a noisy copy in the same layout.
    """

    def __init__(self, layers: list[Layer], flat: FlatParameters, weights: np.ndarray, batch_size: int):
        self._forward: list[Callable[[], object]] = []
        self._to_weights: list[Callable[[], object]] = []
        self._to_inputs: list[Callable[[], object]] = []
        weight, grad = partial(flat.view, weights), partial(flat.view, flat.grads)
        # Takes the bias gradients of a pass that must leave the real ones alone.
        discarded = partial(flat.view, np.empty_like(flat.grads))
        self.inputs = inputs = aligned_zeros(batch_size, layers[0].linear.in_features)
        self.d_inputs = d_inputs = aligned_zeros(*inputs.shape)
        for layer in layers:
            linear, norm, activation = layer.linear, layer.norm, layer.activation
            outputs, d_outputs = (aligned_zeros(batch_size, linear.out_features) for _ in range(2))
            last_bias = (norm or linear).bias
            self._forward.append(product(inputs, weight(linear.weight).T, outputs))
            if norm is not None:
                kept = aligned_zeros(*outputs.shape), aligned_zeros(batch_size)
                gain = weight(norm.weight)
                self._forward.append(partial(_normalise, outputs, weight(linear.bias), gain, norm.eps, *kept))
            self._forward.append(partial(_add_bias, outputs, weight(last_bias), activation == RELU))
            if activation == TANH:
                self._forward.append(partial(np.tanh, outputs, outputs))

            for calls, into in ((self._to_weights, grad), (self._to_inputs, discarded)):
                back: list[Callable[[], object]] = [
                    partial(_back_through_activation, d_outputs, outputs, activation, into(last_bias))
                ]
                if norm is not None:
                    back.append(
                        partial(_back_through_norm, d_outputs, gain, *kept, into(norm.weight), into(linear.bias))
                    )
                d_weight = grad(linear.weight) if into is grad else None
                products: list[Callable[[], object]] = []
                if layer is layers[0] and d_weight is not None:
                    products.append(product(d_outputs.T, inputs, d_weight))
                elif activation == RELU and norm is None and batch_size * linear.weight.numel() > LARGE:
                    products.append(LiveProducts(d_outputs, weight(linear.weight), inputs, d_inputs, d_weight))
                else:
                    products += backward_products(d_outputs, weight(linear.weight), inputs, d_inputs, d_weight)
                calls[:0] = [*back, *products]
            inputs, d_inputs = outputs, d_outputs
        self.outputs, self.d_outputs = inputs, d_inputs

    def forward(self) -> np.ndarray:
        """Returns ``outputs``, which the next call overwrites."""
        for call in self._forward:
            call()
        return self.outputs

    def backward(self) -> None:
        """Set the parameters' gradients."""
        for call in self._to_weights:
            call()

    def backward_to_inputs(self) -> np.ndarray:
        """Returns the inputs' gradient, and leaves the parameters' alone."""
        for call in self._to_inputs:
            call()
        return self.d_inputs
