"""Policies for discrete actions. With no option set, their weights are laid out as SB3's and sb3-contrib's."""

from typing import Any

import numpy as np
import torch as th
from sb3_contrib.qrdqn import policies as stock_qrdqn
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN, create_mlp
from stable_baselines3.dqn import policies as stock_dqn
from torch import nn

from sb3_ext import losses
from sb3_ext.policies.base import Network, Policy
from sb3_ext.policies.heads import Head, ImplicitQuantileHead, QuantileHead, ScalarHead
from sb3_ext.policies.layers import make_noisy, noise_on, with_layer_norm

_OPTIONS = ("head", "dueling", "noisy", "layer_norm")
_COSINE_TERMS = 64


class ActionValueNetwork(Network):
    """``K`` outputs for each action. With ``dueling``, the last layer has ``K`` more for the state's value."""

    action_space: Any
    activation_fn: type[nn.Module]
    features_dim: int
    features_extractor: Any
    net_arch: list[int]

    def __init__(
        self,
        *args: Any,
        head: Head | None = None,
        dueling: str | None = None,
        noisy: bool = False,
        layer_norm: bool = False,
        **kwargs: Any,
    ):
        super().__init__(*args, **kwargs)
        self.dueling, self.noisy, self.layer_norm = dueling, noisy, layer_norm
        self.options = dict(zip(_OPTIONS, (head or self._default_head(), dueling, noisy, layer_norm), strict=True))
        self.n_columns = int(self.action_space.n) + (dueling is not None)
        self._adapt_layers()
        if noisy:
            make_noisy(self, getattr(self.features_extractor, "_given_by_user", ()))

    @property
    def head(self) -> Any:
        """Not a submodule, since it is the target network's too."""
        return self.options["head"]

    def _default_head(self) -> Head:
        raise NotImplementedError

    def _adapt_layers(self) -> None:
        raise NotImplementedError

    def _adapted(self, mlp: nn.Sequential) -> nn.Sequential:
        last: Any = mlp[-1]
        if last.out_features != self.n_columns * self.head.n_outputs:
            mlp[-1] = nn.Linear(last.in_features, self.n_columns * self.head.n_outputs)
        return with_layer_norm(mlp) if self.layer_norm else mlp

    def _per_action(self, outputs: th.Tensor) -> th.Tensor:
        """``(B, K * columns)`` or ``(B, K, columns) -> (B, K, A)``. The value is the last column."""
        outputs = outputs.view(outputs.shape[0], -1, self.n_columns)
        if self.dueling is None:
            return outputs
        return losses.dueling(outputs[:, :, -1], outputs[:, :, :-1].transpose(1, 2), self.dueling).transpose(1, 2)

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        with noise_on(self, np.random if self.noisy and not deterministic else None):
            return self.head.network_scores(self, observation).argmax(dim=1) + int(self.action_space.start)


class QNetwork(ActionValueNetwork, stock_dqn.QNetwork):
    """Gives Q-values ``(B, A)``, or ``(B, K, A)`` for a head with several outputs."""

    def _default_head(self) -> Head:
        return ScalarHead()

    def _adapt_layers(self) -> None:
        self.q_net = self._adapted(self.q_net)

    def forward(self, obs: Any) -> th.Tensor:
        return self._per_action(super().forward(obs)).squeeze(1)


class QuantileNetwork(ActionValueNetwork, stock_qrdqn.QuantileNetwork):
    """Gives quantiles ``(B, K, A)``."""

    def _default_head(self) -> Head:
        return QuantileHead(self.n_quantiles)

    def _adapt_layers(self) -> None:
        self.quantile_net = self._adapted(self.quantile_net)

    def forward(self, obs: Any) -> th.Tensor:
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
        self.torso = with_layer_norm(torso, ends_in_output=False) if self.layer_norm else nn.Sequential(*torso)
        self.embedding = nn.Sequential(nn.Linear(_COSINE_TERMS, width), nn.ReLU())
        self.quantile_net = with_layer_norm(top) if self.layer_norm else nn.Sequential(*top)

    def forward(self, obs: Any, fractions: th.Tensor | None = None) -> th.Tensor:
        """``fractions`` is ``(B, K)`` or ``(1, K)``; by default, the midpoints."""
        features = self.torso(self.extract_features(obs, self.features_extractor))
        fractions = (self.head.midpoints[None] if fractions is None else fractions).to(features)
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
