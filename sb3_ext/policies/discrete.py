"""Policies for discrete actions. With no option set, their weights are laid out as SB3's and sb3-contrib's."""

import math
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn import policies as stock_qrdqn
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN, create_mlp
from stable_baselines3.dqn import policies as stock_dqn
from torch import nn

from sb3_ext import losses
from sb3_ext.envs.actions import BranchedActions, DiscreteActions, actions_for, branch_sizes
from sb3_ext.fused import operators
from sb3_ext.policies.base import Network, Policy
from sb3_ext.policies.heads import Head, ImplicitQuantileHead, QuantileHead, ScalarHead
from sb3_ext.policies.layers import NoisyLinear, count_noise, draw_noise, make_noisy, noise_on, normalized
from sb3_ext.utils.type_aliases import Tensors

_OPTIONS = ("head", "dueling", "noisy", "layer_norm")
_COSINE_TERMS = 64


def best_columns(scores: th.Tensor, actions: DiscreteActions, masks: th.Tensor | None = None) -> th.Tensor:
    """As ``actions.best``, on tensors."""
    scores = scores if masks is None else scores.masked_fill(~masks, -math.inf)
    if not isinstance(actions, BranchedActions):
        return scores.argmax(dim=1)
    table = th.as_tensor(actions.table, device=scores.device)
    return scores[:, table].argmax(dim=2) + table[:, 0]


class ActionValueNetwork(Network):
    """``K`` outputs for each action, of each branch. With ``dueling``, ``K`` more are the state's value."""

    action_space: Any
    activation_fn: type[nn.Module]
    features_dim: int
    features_extractor: Any
    net_arch: list[int]

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        head: Head | None = None,
        dueling: str | None = None,
        noisy: bool = False,
        layer_norm: bool = False,
        **kwargs: Any,
    ):
        sizes = branch_sizes(action_space)
        super().__init__(observation_space, spaces.Discrete(sum(sizes)), *args, **kwargs)
        self.action_space = action_space
        self.dueling, self.noisy, self.layer_norm = dueling, noisy, layer_norm
        self.options |= dict(zip(_OPTIONS, (head or self._default_head(), dueling, noisy, layer_norm), strict=True))
        self.n_columns = sum(sizes) + (dueling is not None)
        self._adapt_layers()
        if noisy:
            make_noisy(self, getattr(self.features_extractor, "_given_by_user", ()))

    @property
    def head(self) -> Head:
        """Not a submodule, since it is the target network's too."""
        return self.options["head"]

    @cached_property
    def actions(self) -> Any:
        return actions_for(self.action_space)

    def _default_head(self) -> Head:
        raise NotImplementedError

    def _adapt_layers(self) -> None:
        raise NotImplementedError

    def _adapted(self, mlp: nn.Sequential) -> nn.Sequential:
        last: Any = mlp[-1]
        if last.out_features != self.n_columns * self.head.n_outputs:
            mlp[-1] = nn.Linear(last.in_features, self.n_columns * self.head.n_outputs)
        return normalized(mlp, self.layer_norm)

    def _per_action(self, outputs: th.Tensor) -> th.Tensor:
        """``(B, K * columns)`` or ``(B, K, columns) -> (B, K, A)``. The value is the last column."""
        outputs = outputs.view(outputs.shape[0], -1, self.n_columns)
        if self.dueling is None:
            return outputs
        *branches, value = outputs.transpose(1, 2).contiguous().split([*self.actions.sizes, 1], dim=1)
        joined = [losses.dueling(value.squeeze(1), advantages, self.dueling) for advantages in branches]
        return (th.cat(joined, dim=1) if self.actions.shape else joined[0]).transpose(1, 2)

    @property
    def mlp(self) -> nn.Sequential:
        return cast(nn.Sequential, self.quantile_net if isinstance(self, QuantileNetwork) else self.q_net)

    def can_choose_early(self) -> bool:
        is_plain = self.dueling is None and not self.actions.shape and "forward" not in vars(self)
        if not (is_plain and type(self) in (QNetwork, QuantileNetwork) and type(self.mlp) is nn.Sequential):
            return False
        return (
            type(last := self.mlp[-1]) in (nn.Linear, NoisyLinear)
            and last.bias is not None
            and "forward" not in vars(last)
        )

    def chosen_outputs(self, obs: Tensors, actions: th.Tensor) -> th.Tensor:
        """``(B, K)``: those of one action for each sample, which spares most of the last layer's work."""
        last = cast(nn.Linear, self.mlp[-1])
        hidden = self.mlp[:-1](self.extract_features(obs, self.features_extractor))
        weight, bias = last.with_noise() if isinstance(last, NoisyLinear) else (last.weight, last.bias)
        return operators.chosen_outputs(hidden, weight, bias, actions, self.n_columns)

    def _predict(self, observation: Tensors, deterministic: bool = True) -> th.Tensor:
        noise = th.from_numpy(draw_noise(count_noise(self), np.random)) if self.noisy and not deterministic else None
        with noise_on(self, noise):
            best = best_columns(self.head.network_scores(self, observation), self.actions)
        return best + th.as_tensor(self.actions.start, device=best.device)


class QNetwork(ActionValueNetwork, stock_dqn.QNetwork):
    """Gives Q-values ``(B, A)``, or ``(B, K, A)`` for a head with several outputs."""

    def _default_head(self) -> Head:
        return ScalarHead()

    def _adapt_layers(self) -> None:
        self.q_net = self._adapted(self.q_net)

    def forward(self, obs: Tensors) -> th.Tensor:
        outputs = self._per_action(super().forward(obs))
        return outputs.squeeze(1) if self.head.n_outputs == 1 else outputs  # ONNX squeezes only what has size 1.


class QuantileNetwork(ActionValueNetwork, stock_qrdqn.QuantileNetwork):
    """Gives quantiles ``(B, K, A)``."""

    def _default_head(self) -> Head:
        return QuantileHead(self.n_quantiles)

    def _adapt_layers(self) -> None:
        self.quantile_net = self._adapted(self.quantile_net)

    def forward(self, obs: Tensors) -> th.Tensor:
        return self._per_action(self.quantile_net(self.extract_features(obs, self.features_extractor)))


class ImplicitQuantileNetwork(QuantileNetwork):
    """Gives quantiles ``(B, K, A)`` at any fractions, whose cosine embedding is multiplied into the features.

    The product is taken before the last hidden layer, or after it if there is only one.
    """

    def _default_head(self) -> Head:
        return ImplicitQuantileHead(self.n_quantiles)

    def _adapt_layers(self) -> None:
        split = max(len(self.net_arch) - 1, 1)
        before, after = list(self.net_arch[:split]), list(self.net_arch[split:])
        width = before[-1] if before else self.features_dim
        torso = create_mlp(self.features_dim, -1, before, self.activation_fn)
        top = create_mlp(width, self.n_columns, after, self.activation_fn)
        self.torso = normalized(torso, self.layer_norm, ends_in_output=False)
        self.embedding = nn.Sequential(nn.Linear(_COSINE_TERMS, width), nn.ReLU())
        self.quantile_net = normalized(top, self.layer_norm)

    def forward(self, obs: Tensors, fractions: th.Tensor | None = None) -> th.Tensor:
        """``fractions`` is ``(B, K)`` or ``(1, K)``; by default, the midpoints."""
        features = self.torso(self.extract_features(obs, self.features_extractor))
        fractions = (cast(QuantileHead, self.head).midpoints[None] if fractions is None else fractions).to(features)
        frequencies = th.pi * th.arange(_COSINE_TERMS, device=features.device)
        embedded = self.embedding(th.cos(fractions[:, :, None] * frequencies))
        return self._per_action(self.quantile_net(features[:, None, :] * embedded))


class DQNPolicy(Policy, stock_dqn.DQNPolicy):
    """SB3's DQN policy, for any head with a fixed number of outputs."""

    option_names = _OPTIONS

    def make_q_net(self) -> QNetwork:
        return QNetwork(**self._network_arguments(self.net_args)).to(self.device)


class DQNCnnPolicy(DQNPolicy):
    default_extractor = NatureCNN


class DQNMultiInputPolicy(DQNPolicy):
    default_extractor = CombinedExtractor


class QRDQNPolicy(Policy, stock_qrdqn.QRDQNPolicy):
    """sb3-contrib's QR-DQN policy."""

    option_names = _OPTIONS

    def make_quantile_net(self) -> QuantileNetwork:
        return QuantileNetwork(**self._network_arguments(self.net_args)).to(self.device)


class QRDQNCnnPolicy(QRDQNPolicy):
    default_extractor = NatureCNN


class QRDQNMultiInputPolicy(QRDQNPolicy):
    default_extractor = CombinedExtractor


class IQNPolicy(QRDQNPolicy):
    """The QR-DQN policy with implicit quantile networks."""

    def make_quantile_net(self) -> QuantileNetwork:
        return ImplicitQuantileNetwork(**self._network_arguments(self.net_args)).to(self.device)


class IQNCnnPolicy(IQNPolicy):
    default_extractor = NatureCNN


class IQNMultiInputPolicy(IQNPolicy):
    default_extractor = CombinedExtractor
