"""The layers that options add to a network: noisy layers, normalisation, and a ``tanh`` that does not get stuck.

SB3 builds the plain network first. The functions here then replace or insert layers.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
import torch.nn.functional as F
from torch import nn

from sb3_ext.utils.type_aliases import Random

# The initial size of a noisy layer's noise, before division by sqrt(inputs). It is sigma_0 of Fortunato et al. 2018.
_INITIAL_SIGMA = 0.5
# The weight of each new batch in a batch norm's running statistics, which so average over about 100 updates.
_BATCH_NORM_MOMENTUM = 0.01
# Added to a batch's variance. It is far above torch's 1e-5, since an input such as a flag may be constant in nearly
# every batch, and would be blown up in the batch where it is not.
_BATCH_NORM_EPSILON = 1e-2
# Keeps a row of zeros from being divided by 0.
_SMALLEST_ROW_NORM = 1e-12


def modules_in(arguments: object) -> list[nn.Module]:
    """List the modules in nested dicts, lists and tuples, with all their submodules.

    This finds the modules that the user has built and passes in, such as a pretrained encoder. No option changes them.
    """
    if isinstance(arguments, dict | list | tuple):
        values = arguments.values() if isinstance(arguments, dict) else arguments
        return [module for value in values for module in modules_in(value)]
    if isinstance(arguments, nn.Module):
        return list(arguments.modules())
    return []


# ---- Noisy networks


class NoisyLinear(nn.Linear):
    """A linear layer with learnt, factorised Gaussian noise (Fortunato et al. 2018).

    The layer draws nothing itself, so that its ``forward`` can be traced. Outside ``noise_on`` it has no noise.
    """

    def __init__(self, in_features: int, out_features: int):
        super().__init__(in_features, out_features)
        sigma = _INITIAL_SIGMA / math.sqrt(in_features)
        self.weight_sigma = nn.Parameter(th.empty(out_features, in_features).fill_(sigma))
        self.bias_sigma = nn.Parameter(th.empty(out_features).fill_(sigma))
        self.noise: th.Tensor | None = None  # One number for each input, and then one for each output.

    def weight_and_bias(self) -> tuple[th.Tensor, th.Tensor]:
        """Return the weight ``(outputs, inputs)`` and the bias ``(outputs,)``, with the present noise added."""
        if self.noise is None:
            return self.weight, self.bias
        input_noise, output_noise = self.noise.split([self.in_features, self.out_features])
        weight = self.weight + self.weight_sigma * th.outer(output_noise, input_noise)
        bias = self.bias + self.bias_sigma * output_noise
        return weight, bias

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        """Apply the layer with the present noise. ``(..., inputs) -> (..., outputs)``."""
        weight, bias = self.weight_and_bias()
        return F.linear(inputs, weight, bias)


def make_noisy(module: nn.Module, spared: Collection[nn.Module]) -> None:
    """Replace each ``nn.Linear`` inside ``module`` by a ``NoisyLinear`` with the same initial weights.

    :param spared: Modules to leave as they are. A layer without a bias is left too.
    """
    for name, child in module.named_children():
        if child in spared:
            continue
        if type(child) is nn.Linear and child.bias is not None:
            noisy = NoisyLinear(child.in_features, child.out_features)
            noisy.weight = child.weight
            noisy.bias = child.bias
            setattr(module, name, noisy)
        else:
            make_noisy(child, spared)


def draw_noise(size: int, rng: Random) -> np.ndarray:
    """Draw factorised noise ``(size,)`` for ``noise_on``: ``sign(x) * sqrt(|x|)`` of standard normal ``x``."""
    normal = rng.standard_normal(size).astype(np.float32)
    return np.copysign(np.sqrt(np.abs(normal)), normal)


def _noise_sizes(network: nn.Module) -> dict[NoisyLinear, int]:
    """Map each noisy layer of ``network`` to how many random numbers it takes."""
    return {
        layer: layer.in_features + layer.out_features for layer in network.modules() if isinstance(layer, NoisyLinear)
    }


def count_noise(network: nn.Module) -> int:
    """Count the random numbers that all the noisy layers of ``network`` take together."""
    return sum(_noise_sizes(network).values())


@contextmanager
def noise_on(network: nn.Module, noise: th.Tensor | None) -> Iterator[None]:
    """Give the network's noisy layers their noise for the length of a ``with`` block.

    :param noise: ``(count_noise(network),)``, from ``draw_noise``. With None, the layers stay without noise.
    """
    sizes = {} if noise is None else _noise_sizes(network)
    if noise is not None and sizes:
        parts = noise.split(list(sizes.values()))
        for layer, part in zip(sizes, parts, strict=True):
            layer.noise = part.to(layer.weight)
    try:
        yield
    finally:
        for layer in sizes:
            layer.noise = None


# ---- Squashing actions


class RecoveringTanh(th.autograd.Function):
    """``tanh``, with a slope of at least ``least_slope`` for any gradient that leads the output back towards 0.

    The true slope vanishes near -1 and 1, so an output that has run to a bound would never come back.
    """

    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor, least_slope: th.Tensor | float) -> th.Tensor:
        """Return the plain ``tanh`` of ``inputs``."""
        outputs = inputs.tanh()
        ctx.least_slope = least_slope
        ctx.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: th.Tensor) -> tuple[th.Tensor, None]:
        """Return the gradient of the inputs, given that of the outputs. ``least_slope`` has none."""
        (outputs,) = ctx.saved_tensors
        true_slope = 1 - outputs.square()
        leads_inwards = upstream * outputs > 0  # Descent moves against the gradient.
        return upstream * th.maximum(true_slope, ctx.least_slope * leads_inwards), None


# ---- Normalisation


class BatchNorm(nn.BatchNorm1d):
    """Torch's batch norm, except that it does not count batches, which only an average without momentum needs."""

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        """Normalise ``(B, features)``: by the batch's statistics in training mode, and else by the running ones."""
        return F.batch_norm(
            inputs,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training,
            _BATCH_NORM_MOMENTUM,
            self.eps,
        )


class UnitLinear(nn.Linear):
    """A linear layer ahead of a batch norm: it has no bias, and each row of its weight is kept at length 1.

    The batch norm cancels both a bias and a row's length. Left alone, the length would grow, and so lower the
    effective learning rate (Lyle et al. 2024).
    """

    def __init__(self, in_features: int, out_features: int):
        super().__init__(in_features, out_features, bias=False)
        self.normalize_all_rows(self)

    @staticmethod
    @th.no_grad()
    def normalize_all_rows(network: nn.Module) -> tuple[()]:
        """Bring the weight rows of each ``UnitLinear`` in ``network`` back to length 1. Call this after an update.

        The result is an empty tuple of outputs, so that the fused backend can run this function.
        """
        for layer in network.modules():
            if isinstance(layer, UnitLinear):
                lengths = layer.weight.square().sum(dim=1, keepdim=True).sqrt()
                layer.weight *= 1 / lengths.clamp(min=_SMALLEST_ROW_NORM)
        return ()


def with_norm_layers(
    layers: Iterable[nn.Module], layer_norm: bool, batch_norm: bool = False, *, ends_in_output: bool = True
) -> nn.Sequential:
    """Rebuild an MLP with a normalisation layer between each hidden linear layer and its activation.

    :param layers: The MLP's layers, in order. With neither kind of norm, the result has just these.
    :param layer_norm: Insert layer norms.
    :param batch_norm: Insert batch norms instead, with one more on the inputs, and make the hidden layers anew as
        ``UnitLinear``.
    :param ends_in_output: Whether the last linear layer is an output layer, which gets no norm.
    """
    layers = list(layers)
    linear_layers = [layer for layer in layers if isinstance(layer, nn.Linear)]
    hidden_layers = linear_layers[:-1] if ends_in_output else linear_layers

    mlp = nn.Sequential()
    if batch_norm and hidden_layers:
        mlp.append(BatchNorm(hidden_layers[0].in_features, _BATCH_NORM_EPSILON, affine=False))
    for layer in layers:
        if not isinstance(layer, nn.Linear) or layer not in hidden_layers:
            mlp.append(layer)
        elif batch_norm:
            mlp.append(UnitLinear(layer.in_features, layer.out_features))
            mlp.append(BatchNorm(layer.out_features, _BATCH_NORM_EPSILON))
        else:
            mlp.append(layer)
            if layer_norm:
                mlp.append(nn.LayerNorm(layer.out_features))
    return mlp
