"""Deterministic policies for continuous actions: those of DDPG, TD3, D4PG and NAF. SAC shares the critics.

Networks give and take actions in [-1, 1]. Each lets its SB3 twin build plain layers, and then changes them as its
options require. Shapes: ``B`` samples, ``D`` entries of an action, ``K`` outputs of a critic (1, or ``n_atoms``).
"""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy, ContinuousCritic
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN, create_mlp
from stable_baselines3.dqn import policies as sb3_dqn
from stable_baselines3.td3 import policies as sb3_td3
from torch import nn

from sb3_ext.policies.base import Network, Policy
from sb3_ext.policies.layers import RecoveringTanh, with_norm_layers
from sb3_ext.utils.type_aliases import Tensors


class Actor(Network, sb3_td3.Actor):
    """SB3's deterministic actor.

    :param layer_norm: Add a layer norm to each hidden layer.
    :param n_atoms: The critic's option, which has no effect here. A policy hands all its options to each network.
    """

    def __init__(self, *args: Any, layer_norm: bool = False, n_atoms: int | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.options.update(layer_norm=layer_norm, n_atoms=n_atoms)
        self.mu = with_norm_layers(self.mu, layer_norm)

    def before_tanh(self, obs: Tensors) -> th.Tensor:
        """Compute the actions ``(B, D)`` as they are before the final ``tanh`` squashes them."""
        return self.mu[:-1](self.extract_features(obs, self.features_extractor))


class CriticNetworks(Network):
    """The base of the critics, each of which holds one or more Q-networks. It goes ahead of a critic of SB3's.

    :param layer_norm: Add a layer norm to each hidden layer.
    :param batch_norm: Add batch norms instead.
    :param n_atoms: Let each Q-network give this many logits of a categorical distribution, in place of one value.
    """

    # The SB3 twin sets these.
    q_networks: list[Any]
    share_features_extractor: bool

    def __init__(
        self, *args: Any, layer_norm: bool = False, batch_norm: bool = False, n_atoms: int | None = None, **kwargs: Any
    ):
        super().__init__(*args, **kwargs)
        self.options.update(layer_norm=layer_norm, batch_norm=batch_norm, n_atoms=n_atoms)
        self._given_keywords = kwargs
        for index, sb3_network in enumerate(self.q_networks):
            layers = list(sb3_network)
            if n_atoms:
                layers[-1] = nn.Linear(layers[-1].in_features, n_atoms)
            network = with_norm_layers(layers, layer_norm, batch_norm)
            # SB3 keeps each Q-network both in a plain list and as a submodule.
            self.q_networks[index] = network
            self.add_module(f"qf{index}", network)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        """Add the arguments that SB3's critics do not keep, without which a critic could not be loaded alone."""
        return {**self._given_keywords, **super()._get_constructor_parameters()}

    def outputs_for(self, rows: slice, obs: Tensors, actions: th.Tensor) -> list[th.Tensor]:
        """Compute each Q-network's outputs ``(len(rows), K)`` for some rows of a batch.

        The other rows pass through the hidden layers too, so that they count in the statistics of the batch norms.
        """
        # As in SB3, an extractor that is shared with the actor learns only from the actor's loss.
        with th.set_grad_enabled(th.is_grad_enabled() and not self.share_features_extractor):
            features = self.extract_features(obs, self.features_extractor)  # type: ignore[arg-type]
        inputs = th.cat([features, actions], dim=1)
        outputs = []
        for network in self.q_networks:
            hidden = network[:-1](inputs)
            outputs.append(network[-1](hidden[rows]))
        return outputs


class Critic(CriticNetworks, ContinuousCritic):
    """SB3's critic, whose ``forward`` gives a ``(B, K)`` tensor for each of its Q-networks."""


class DDPGPolicy(Policy, sb3_td3.TD3Policy):
    """SB3's actor and critic for DDPG and TD3, with optional layer normalisation and a categorical critic."""

    option_names = ("layer_norm", "n_atoms")

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        """Build the online or the target actor, with a new features extractor unless one is given."""
        return Actor(**self._network_arguments(self.actor_kwargs, features_extractor)).to(self.device)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critic:
        """Build the online or the target critic, with a new features extractor unless one is given."""
        return Critic(**self._network_arguments(self.critic_kwargs, features_extractor)).to(self.device)


class DDPGCnnPolicy(DDPGPolicy):
    """``DDPGPolicy`` for images."""

    default_extractor = NatureCNN


class DDPGMultiInputPolicy(DDPGPolicy):
    """``DDPGPolicy`` for ``Dict`` observations."""

    default_extractor = CombinedExtractor


class QuadraticNetwork(Network, BasePolicy):
    """NAF's network (Gu et al. 2016), for ``Q(s, a) = V - 1/2 (a - mu)' L L' (a - mu)``.

    One MLP gives the state's value ``V``, then the best action ``mu`` before squashing, then the entries of the lower
    triangular matrix ``L``. The arguments not listed here are those of SB3's ``QNetwork``.

    :param covariance: "full" for a triangular ``L``, or "diag" for a diagonal one.
    :param layer_norm: Add a layer norm to each hidden layer.
    """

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
        # There is no SB3 twin to save these arguments, so they all count as options.
        self.options.update(
            features_extractor=features_extractor,
            features_dim=features_dim,
            net_arch=net_arch,
            activation_fn=activation_fn,
            covariance=covariance,
            layer_norm=layer_norm,
        )
        action_dim = get_action_dim(action_space)
        self.action_dim = action_dim
        n_matrix_entries = action_dim * (action_dim + 1) // 2 if covariance == "full" else action_dim
        layers = create_mlp(features_dim, 1 + action_dim + n_matrix_entries, net_arch, activation_fn)
        self.q_net = with_norm_layers(layers, layer_norm)

    def forward(self, obs: Tensors, least_slope: th.Tensor | float = 0.0) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Compute ``V`` ``(B,)``, ``mu`` ``(B, D)``, and ``L``'s entries as ``losses.quadratic_advantage`` takes them.

        :param least_slope: The least slope of the ``tanh`` that squashes ``mu``: see ``RecoveringTanh``.
        """
        outputs = self.q_net(self.extract_features(obs, self.features_extractor))
        matrix_start = 1 + self.action_dim
        unsquashed = outputs[:, 1:matrix_start]
        mu = RecoveringTanh.apply(unsquashed, least_slope) if th.is_grad_enabled() else unsquashed.tanh()
        return outputs[:, 0], mu, outputs[:, matrix_start:]

    def _predict(self, observation: Tensors, deterministic: bool = True) -> th.Tensor:
        """Return the best actions ``(B, D)``."""
        with th.no_grad():  # This also keeps `RecoveringTanh` out of a traced or exported policy.
            _value, mu, _matrix_entries = self(observation)
        return mu


class NAFPolicy(Policy, sb3_dqn.DQNPolicy):
    """NAF's policy: an online and a target ``QuadraticNetwork``, held as SB3's DQN policy holds its Q-networks."""

    option_names = ("covariance", "layer_norm")

    @property
    def squash_output(self) -> bool:
        """Tell SB3's ``predict`` that actions are in [-1, 1], and need scaling to the action space."""
        return True

    def make_q_net(self) -> Any:
        """Build the online or the target ``QuadraticNetwork``."""
        return QuadraticNetwork(**self._network_arguments(self.net_args)).to(self.device)


class NAFCnnPolicy(NAFPolicy):
    """``NAFPolicy`` for images."""

    default_extractor = NatureCNN


class NAFMultiInputPolicy(NAFPolicy):
    """``NAFPolicy`` for ``Dict`` observations."""

    default_extractor = CombinedExtractor
