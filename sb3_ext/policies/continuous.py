"""Policies for continuous actions, which they give in [-1, 1]."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy, ContinuousCritic
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN, create_mlp
from stable_baselines3.dqn import policies as stock_dqn
from stable_baselines3.td3 import policies as stock_td3
from torch import nn

from sb3_ext.policies.base import Network, Policy
from sb3_ext.policies.layers import RecoveringTanh, normalized
from sb3_ext.utils.type_aliases import Tensors


class Actor(Network, stock_td3.Actor):
    """A policy hands each network all its options, so this takes the critic's ``n_atoms`` too."""

    def __init__(self, *args: Any, layer_norm: bool = False, n_atoms: int | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.options.update(layer_norm=layer_norm, n_atoms=n_atoms)
        self.mu = normalized(self.mu, layer_norm)

    def before_tanh(self, obs: Tensors) -> th.Tensor:
        return self.mu[:-1](self.extract_features(obs, self.features_extractor))


class CriticNetworks(Network):
    """Goes ahead of a critic of SB3's. With ``n_atoms``, each network gives that many logits in place of a value."""

    q_networks: list[Any]
    share_features_extractor: bool

    def __init__(
        self, *args: Any, layer_norm: bool = False, batch_norm: bool = False, n_atoms: int | None = None, **kwargs: Any
    ):
        super().__init__(*args, **kwargs)
        self.options.update(layer_norm=layer_norm, batch_norm=batch_norm, n_atoms=n_atoms)
        self._given_keywords = kwargs
        for index, (*hidden, last) in enumerate(self.q_networks):
            layers = [*hidden, nn.Linear(last.in_features, n_atoms) if n_atoms else last]
            self.q_networks[index] = normalized(layers, layer_norm, batch_norm)
            self.add_module(f"qf{index}", self.q_networks[index])

    def _get_constructor_parameters(self) -> dict[str, Any]:
        """SB3's critics do not keep their arguments, and so could not be loaded alone."""
        return {**self._given_keywords, **super()._get_constructor_parameters()}

    def outputs_for(self, rows: slice, obs: Tensors, actions: th.Tensor) -> list[th.Tensor]:
        """Each network's outputs for some rows of a batch. The others count only in the batch's statistics."""
        with th.set_grad_enabled(th.is_grad_enabled() and not self.share_features_extractor):
            features = self.extract_features(obs, self.features_extractor)  # type: ignore[arg-type]
        inputs = th.cat([features, actions], dim=1)
        return [network[-1](network[:-1](inputs)[rows]) for network in self.q_networks]


class Critic(CriticNetworks, ContinuousCritic):
    """SB3's, which gives a ``(B, K)`` tensor for each of its networks."""


class DDPGPolicy(Policy, stock_td3.TD3Policy):
    """SB3's actor and critic, with optional layer normalisation and a categorical critic."""

    option_names = ("layer_norm", "n_atoms")

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        return Actor(**self._network_arguments(self.actor_kwargs, features_extractor)).to(self.device)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critic:
        return Critic(**self._network_arguments(self.critic_kwargs, features_extractor)).to(self.device)


class DDPGCnnPolicy(DDPGPolicy):
    default_extractor = NatureCNN


class DDPGMultiInputPolicy(DDPGPolicy):
    default_extractor = CombinedExtractor


class QuadraticNetwork(Network, BasePolicy):
    """NAF's network. Its last layer gives V, then mu before squashing, then the entries of L."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        features_extractor: nn.Module,
        features_dim: int,
        net_arch: list[int],
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        covariance: str = "full",
        layer_norm: bool = False,
        **options: Any,
    ):
        super().__init__(
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images,
            squash_output=True,
            **options,
        )
        self.options |= {
            "features_extractor": features_extractor,
            "features_dim": features_dim,
            "net_arch": net_arch,
            "activation_fn": activation_fn,
            "covariance": covariance,
            "layer_norm": layer_norm,
        }
        self.action_dim = size = get_action_dim(action_space)
        n_entries = size * (size + 1) // 2 if covariance == "full" else size
        layers = create_mlp(features_dim, 1 + size + n_entries, net_arch, activation_fn)
        self.q_net = normalized(layers, layer_norm)

    def forward(self, obs: Tensors, least_slope: th.Tensor | float = 0.0) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """V ``(B,)``, mu ``(B, D)``, and L's entries as ``sb3_ext.losses.quadratic_advantage`` takes them.

        ``least_slope`` is for the gradient of mu: see ``RecoveringTanh``.
        """
        outputs = self.q_net(self.extract_features(obs, self.features_extractor))
        mu = outputs[:, 1 : 1 + self.action_dim]
        mu = RecoveringTanh.apply(mu, least_slope) if th.is_grad_enabled() else mu.tanh()
        return outputs[:, 0], mu, outputs[:, 1 + self.action_dim :]

    def _predict(self, observation: Tensors, deterministic: bool = True) -> th.Tensor:
        with th.no_grad():  # Also keeps the custom gradient out of a traced or exported policy.
            return self(observation)[1]


class NAFPolicy(Policy, stock_dqn.DQNPolicy):
    """An online and a target network, as in DQN."""

    option_names = ("covariance", "layer_norm")

    @property
    def squash_output(self) -> bool:
        return True

    def make_q_net(self) -> Any:
        return QuadraticNetwork(**self._network_arguments(self.net_args)).to(self.device)


class NAFCnnPolicy(NAFPolicy):
    default_extractor = NatureCNN


class NAFMultiInputPolicy(NAFPolicy):
    default_extractor = CombinedExtractor
