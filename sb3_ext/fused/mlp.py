"""The forward and backward pass of an MLP, as programs on arrays that are allocated once."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from sb3_ext.fused.flat import FlatParameters
from sb3_ext.fused.live_units import LiveProducts
from sb3_ext.fused.matmul import LARGE, aligned_zeros, backward_products, product
from sb3_ext.fused.program import (
    ADD_BIAS,
    BACK_THROUGH_ACTIVATION,
    BACK_THROUGH_NORM,
    LINEAR,
    NORMALISE,
    RELU,
    TANH,
    Step,
    program,
)

_ACTIVATIONS = {nn.ReLU: RELU, nn.Tanh: TANH}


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
    """One MLP at one batch size. Fill ``inputs`` and call ``forward``; fill ``d_outputs`` and call ``backward``, which
    sets the parameters' gradients, or ``backward_to_inputs``, which sets ``d_inputs`` alone.

    :param weights: Where the weights are read: the parameters themselves, or a noisy copy in the same layout.
    """

    def __init__(self, layers: list[Layer], flat: FlatParameters, weights: np.ndarray, shape: tuple[int, int]):
        forward: list[Any] = []
        to_weights: list[Any] = []
        to_inputs: list[Any] = []
        weight, grad = partial(flat.view, weights), partial(flat.view, flat.grads)
        # Takes the bias gradients of a pass that must leave the real ones alone.
        discarded = partial(flat.view, np.empty_like(flat.grads))
        self.inputs = inputs = aligned_zeros(*shape)
        self.d_inputs = d_inputs = aligned_zeros(*shape)
        for layer in layers:
            linear, norm, activation = layer.linear, layer.norm, layer.activation
            outputs, d_outputs = (aligned_zeros(len(inputs), linear.out_features) for _ in range(2))
            last_bias = (norm or linear).bias
            forward.append(product(inputs, weight(linear.weight).T, outputs))
            if norm is not None:
                kept = weight(norm.weight), aligned_zeros(*outputs.shape), aligned_zeros(len(outputs))
                forward.append(Step(NORMALISE, (outputs, weight(linear.bias), *kept), norm.eps))
            forward.append(Step(ADD_BIAS, (outputs, weight(last_bias)), activation))
            if activation == TANH:  # NumPy's is vectorised, and Numba's is not.
                forward.append(partial(np.tanh, outputs, outputs))

            for steps, into in ((to_weights, grad), (to_inputs, discarded)):
                back: list[Any] = [Step(BACK_THROUGH_ACTIVATION, (d_outputs, outputs, into(last_bias)), activation)]
                if norm is not None:
                    back.append(Step(BACK_THROUGH_NORM, (d_outputs, *kept, into(norm.weight), into(linear.bias))))
                d_weight = grad(linear.weight) if into is grad else None
                if layer is layers[0] and d_weight is not None:
                    back.append(product(d_outputs.T, inputs, d_weight))
                elif activation == RELU and norm is None and len(inputs) * linear.weight.numel() > LARGE:
                    back.append(LiveProducts(d_outputs, weight(linear.weight), inputs, d_inputs, d_weight))
                else:
                    back += backward_products(d_outputs, weight(linear.weight), inputs, d_inputs, d_weight)
                steps[:0] = back
            inputs, d_inputs = outputs, d_outputs
        self.outputs, self.d_outputs = inputs, d_inputs
        self.forward, self.backward, self.backward_to_inputs = map(program, (forward, to_weights, to_inputs))
