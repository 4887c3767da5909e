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

from sb3_ext._spaces import Tensors
from sb3_ext.policies.base import Network, Policy
from sb3_ext.policies.layers import RecoveringTanh, with_layer_norm


class Actor(Network, stock_td3.Actor):
    """A policy hands each network all its options, so this takes the critic's ``n_atoms`` too."""

    def __init__(self, *args: Any, layer_norm: bool = False, n_atoms: int | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.options.update(layer_norm=layer_norm, n_atoms=n_atoms)
        if layer_norm:
            self.mu = with_layer_norm(self.mu)

    def before_tanh(self, obs: Tensors) -> th.Tensor:
        return self.mu[:-1](self.extract_features(obs, self.features_extractor))


class Critic(Network, ContinuousCritic):
    """With ``n_atoms``, each of its networks gives that many logits in place of a value."""

    def __init__(self, *args: Any, layer_norm: bool = False, n_atoms: int | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.options.update(layer_norm=layer_norm, n_atoms=n_atoms)
        for index, network in enumerate(self.q_networks):
            last: Any
            *hidden, last = network.children()
            layers = [*hidden, nn.Linear(last.in_features, n_atoms) if n_atoms else last]
            self.q_networks[index] = with_layer_norm(layers) if layer_norm else nn.Sequential(*layers)
            self.add_module(f"qf{index}", self.q_networks[index])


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
        self.q_net = with_layer_norm(layers) if layer_norm else nn.Sequential(*layers)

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
