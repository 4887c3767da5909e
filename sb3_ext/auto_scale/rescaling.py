"""Rewriting a value network's last layer, so that each value ``v`` becomes ``ratio * v + shift``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th
from torch import nn

from sb3_ext import losses
from sb3_ext.policies.continuous import Critic, CriticNetworks, QuadraticNetwork
from sb3_ext.policies.discrete import ImplicitQuantileNetwork, QNetwork, QuantileNetwork
from sb3_ext.policies.heads import CategoricalHead, Head, ImplicitQuantileHead, QuantileHead, ScalarHead
from sb3_ext.policies.layers import NoisyLinear
from sb3_ext.policies.soft import QuantileCritic
from sb3_ext.replay.batch import Batch
from sb3_ext.utils.devices import to_device

_NETWORKS = (QNetwork, QuantileNetwork, ImplicitQuantileNetwork, QuadraticNetwork, Critic, QuantileCritic)
_HEADS = (ScalarHead, QuantileHead, ImplicitQuantileHead, CategoricalHead, type(None))
_FITTING_STEPS = 100


def _mlps(network: Any) -> list[nn.Sequential]:
    if isinstance(network, CriticNetworks):
        return network.q_networks
    return [network.q_net if isinstance(network, QuadraticNetwork) else network.mlp]


def is_known(network: nn.Module, head: Head | None) -> bool:
    """Whether we know what the last layer's outputs mean. A class of the user's may make anything of them."""
    return (
        type(head) in _HEADS
        and type(network) in _NETWORKS
        and all(isinstance(mlp, nn.Sequential) for mlp in _mlps(network))
        and all(type(mlp[-1]) in (nn.Linear, NoisyLinear) and mlp[-1].bias is not None for mlp in _mlps(network))
    )


@th.no_grad()
def rewrite(network: Any, ratio: float, shift: float) -> None:
    """Exactly, for means and quantiles (PopArt, van Hasselt et al. 2016)."""
    for mlp in _mlps(network):
        layer: Any = mlp[-1]
        gains, offsets = th.full_like(layer.bias, ratio), th.full_like(layer.bias, shift)
        if isinstance(network, QuadraticNetwork):  # V, mu, the logarithm of L's diagonal, and the rest of L.
            size = network.action_dim
            gains[1 : 1 + 2 * size], gains[1 + 2 * size :] = 1, math.sqrt(ratio)
            offsets[1:], offsets[1 + size : 1 + 2 * size] = 0, math.log(ratio) / 2
        elif getattr(network, "dueling", None):  # Only the state's value is shifted.
            offsets.view(-1, network.n_columns)[:, :-1] = 0
        for parameter in layer.parameters():
            parameter.view(len(gains), -1).mul_(gains[:, None])
        layer.bias += offsets


def refit(network: Any, head: CategoricalHead, ratio: float, shift: float, batch: Batch) -> None:
    """For a categorical head, whose logits have no such form: fit them to the moved distributions on a batch."""
    with th.no_grad():
        observations, actions = to_device([batch.observations, batch.actions], network.device)
        inputs = network.extract_features(observations, network.features_extractor)
        if isinstance(network, Critic):
            inputs = th.cat([inputs, actions], dim=1)

    def rows_of(outputs: th.Tensor) -> th.Tensor:
        """``(distributions, K)``."""
        return outputs if isinstance(network, Critic) else network._per_action(outputs).transpose(1, 2).flatten(0, 1)

    def loss_of(targets: th.Tensor, outputs: th.Tensor) -> th.Tensor:
        return losses.categorical_loss(rows_of(outputs), targets)[0].mean()

    for mlp in _mlps(network):
        with th.no_grad():
            hidden = mlp[:-1](inputs)
            before = rows_of(mlp[-1](hidden)).softmax(dim=1)
            ones = before.new_ones(len(before))
            moved = losses.categorical_projection(before, shift * ones, ratio * ones, head.v_min, head.v_max)[0]
            _move_rows(mlp[-1], (head.atoms - shift) / ratio, head)
        _fit(mlp[-1], hidden, partial(loss_of, moved))


def _move_rows(layer: Any, origins: th.Tensor, head: CategoricalHead) -> None:
    """The first guess: each atom takes the logit that its return had, between those of two atoms."""
    last = head.n_outputs - 1
    position = ((origins - head.v_min) * (last / (head.v_max - head.v_min))).clamp(0, last)
    mix = (1 - (position[:, None] - th.arange(last + 1, device=position.device)).abs()).clamp(min=0)
    for parameter in layer.parameters():
        parameter.view(last + 1, -1).copy_(mix.to(parameter) @ parameter.view(last + 1, -1))


def _fit(layer: Any, inputs: th.Tensor, loss_of: Callable[[th.Tensor], th.Tensor]) -> None:
    """Minimise a loss of a linear layer's outputs. It moves along whitened inputs, where few steps suffice."""
    with th.no_grad():
        start, inputs = layer(inputs), nn.functional.pad(inputs, (0, 1), value=1)
        _, sizes, directions = th.linalg.svd(inputs, full_matrices=False)
        basis = directions.T * (math.sqrt(len(inputs)) / (sizes + 0.01 * sizes[0]))
    change, whitened = start.new_zeros(len(sizes), start.shape[1], requires_grad=True), inputs @ basis
    optimizer = th.optim.LBFGS([change], max_iter=_FITTING_STEPS, history_size=10, line_search_fn="strong_wolfe")

    def evaluate() -> th.Tensor:
        optimizer.zero_grad()
        (loss := loss_of(start + whitened @ change)).backward()
        return loss

    optimizer.step(evaluate)
    with th.no_grad():
        step = (basis @ change).T
        layer.weight += step[:, :-1]
        layer.bias += step[:, -1]
