"""Layers that options add to a network."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
import torch.nn.functional as F
from torch import nn

from sb3_ext.utils.type_aliases import Random

_INITIAL_SIGMA = 0.5
_MOMENTUM = 0.01
_EPSILON = 1e-2  # Above torch's, since an input may be constant in nearly every batch, as a flag is.


class NoisyLinear(nn.Linear):
    """A linear layer with learnt, factorised Gaussian noise (Fortunato et al. 2018). Off outside ``noise_on``."""

    def __init__(self, in_features: int, out_features: int):
        super().__init__(in_features, out_features)
        sigma = _INITIAL_SIGMA / math.sqrt(in_features)
        self.weight_sigma = nn.Parameter(th.empty(out_features, in_features).fill_(sigma))
        self.bias_sigma = nn.Parameter(th.empty(out_features).fill_(sigma))
        self.noise: th.Tensor | None = None

    def with_noise(self) -> tuple[th.Tensor, th.Tensor]:
        """The weight and the bias."""
        if self.noise is None:
            return self.weight, self.bias
        noise_in, noise_out = self.noise.split([self.in_features, self.out_features])
        return self.weight + self.weight_sigma * th.outer(noise_out, noise_in), self.bias + self.bias_sigma * noise_out

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return F.linear(inputs, *self.with_noise())


def modules_in(arguments: object) -> list[nn.Module]:
    """The modules that a user has built and passes in, such as a pretrained encoder. They stay as they are."""
    if isinstance(arguments, dict | list | tuple):
        values = arguments.values() if isinstance(arguments, dict) else arguments
        return [module for value in values for module in modules_in(value)]
    return list(arguments.modules()) if isinstance(arguments, nn.Module) else []


def make_noisy(module: nn.Module, spared: Collection[nn.Module]) -> None:
    """Replace the fully connected layers inside ``module``, keeping their initial weights."""
    for name, child in module.named_children():
        if child in spared:
            continue
        if type(child) is nn.Linear and child.bias is not None:
            noisy = NoisyLinear(child.in_features, child.out_features)
            noisy.weight, noisy.bias = child.weight, child.bias
            setattr(module, name, noisy)
        else:
            make_noisy(child, spared)


def draw_noise(size: int, rng: Random) -> np.ndarray:
    normal = rng.standard_normal(size).astype(np.float32)
    return np.copysign(np.sqrt(np.abs(normal)), normal)


def _noisy_layers(network: nn.Module) -> dict[NoisyLinear, int]:
    return {each: each.in_features + each.out_features for each in network.modules() if isinstance(each, NoisyLinear)}


def count_noise(network: nn.Module) -> int:
    return sum(_noisy_layers(network).values())


@contextmanager
def noise_on(network: nn.Module, noise: th.Tensor | None) -> Iterator[None]:
    """Hold a draw of ``count_noise`` numbers in the network's noisy layers. None leaves them off."""
    layers = {} if noise is None else _noisy_layers(network)
    if noise is not None and layers:
        for layer, part in zip(layers, noise.split(list(layers.values())), strict=True):
            layer.noise = part.to(layer.weight)
    try:
        yield
    finally:
        for layer in layers:
            layer.noise = None


class RecoveringTanh(th.autograd.Function):
    """``tanh``, whose slope is at least ``least_slope`` for any gradient that leads back towards 0.

    With the true gradient, an output that has run to a bound never comes back.
    """

    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor, least_slope: th.Tensor | float) -> th.Tensor:
        outputs, ctx.least_slope = inputs.tanh(), least_slope
        ctx.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: th.Tensor) -> tuple[th.Tensor, None]:
        (outputs,) = ctx.saved_tensors
        return upstream * th.maximum(1 - outputs.square(), ctx.least_slope * (upstream * outputs > 0)), None


class BatchNorm(nn.BatchNorm1d):
    """Torch's, without the count of batches, which only an average without momentum needs."""

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(inputs, *statistics, self.weight, self.bias, self.training, _MOMENTUM, self.eps)


class UnitLinear(nn.Linear):
    """A layer ahead of a batch norm, which makes a bias and the length of each row idle.

    Left to grow, that length would slow learning down (Lyle et al. 2024).
    """

    def __init__(self, in_features: int, out_features: int):
        super().__init__(in_features, out_features, bias=False)
        self.shorten_all(self)

    @staticmethod
    @th.no_grad()
    def shorten_all(network: nn.Module) -> tuple[()]:
        """Bring each row of these layers back to unit length."""
        for layer in network.modules():
            if isinstance(layer, UnitLinear):
                layer.weight *= 1 / layer.weight.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-12)
        return ()


def normalized(
    layers: Iterable[nn.Module], layer_norm: bool, batch_norm: bool = False, *, ends_in_output: bool = True
) -> nn.Sequential:
    """The same MLP, with either norm between each hidden linear layer and its activation, or with none."""
    layers = list(layers)
    linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
    hidden = linear[:-1] if ends_in_output else linear
    result = nn.Sequential()
    if batch_norm and hidden:
        result.append(BatchNorm(hidden[0].in_features, _EPSILON, affine=False))
    for layer in layers:
        if not isinstance(layer, nn.Linear) or layer not in hidden:
            result.append(layer)
        elif batch_norm:
            result.extend([UnitLinear(layer.in_features, layer.out_features), BatchNorm(layer.out_features, _EPSILON)])
        else:
            result.extend([layer, nn.LayerNorm(layer.out_features)] if layer_norm else [layer])
    return result
