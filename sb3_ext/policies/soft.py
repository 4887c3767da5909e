"""The policies of SAC and TQC: an actor that draws its actions, in [-1, 1], and critics."""

import copy
from typing import Any

import torch as th
from sb3_contrib.tqc import policies as stock_tqc
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.sac import policies as stock_sac
from torch.distributions import Distribution

from sb3_ext.policies.base import Network, Policy
from sb3_ext.policies.continuous import Critic, CriticNetworks
from sb3_ext.policies.layers import normalized
from sb3_ext.utils.type_aliases import Tensors


class SoftActor(Network, stock_sac.Actor):
    """A policy hands each network all its options, so this takes the critic's ``n_atoms`` too."""

    def __init__(
        self, *args: Any, layer_norm: bool = False, batch_norm: bool = False, n_atoms: int | None = None, **kwargs: Any
    ):
        super().__init__(*args, **kwargs)
        self.options.update(layer_norm=layer_norm, batch_norm=batch_norm, n_atoms=n_atoms)
        # Never batch norm: where the state hardly varies, its running statistics would make it act quite otherwise.
        self.latent_pi = normalized(self.latent_pi, layer_norm or batch_norm, ends_in_output=False)

    def __getstate__(self) -> dict[str, object]:
        """SB3's distribution keeps its latest tensors, whose graph would stop a copy."""
        twin = copy.copy(self.action_dist)
        for name, value in vars(self.action_dist).items():
            if isinstance(value, th.Tensor | Distribution):
                setattr(twin, name, value.detach() if isinstance(value, th.Tensor) else None)
        return {**super().__getstate__(), "action_dist": twin}

    def forward(self, obs: Tensors, deterministic: bool = False) -> th.Tensor:
        if not deterministic:
            return super().forward(obs)
        # No distribution is built for the mode, and an older one must not pass for it.
        self.action_dist.distribution = None  # type: ignore[assignment]
        return self.get_action_dist_params(obs)[0].tanh()


class QuantileCritic(CriticNetworks, stock_tqc.Critic):
    """sb3-contrib's, which gives ``(B, critics, quantiles)``."""


class SoftPolicy(Policy):
    option_names = ("layer_norm", "batch_norm", "n_atoms")
    actor_kwargs: dict[str, object]

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        return SoftActor(**self._network_arguments(self.actor_kwargs, features_extractor)).to(self.device)


class SACPolicy(SoftPolicy, stock_sac.SACPolicy):
    """SB3's actor and critics, with optional normalisation and a categorical critic."""

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critic:
        return Critic(**self._network_arguments(self.critic_kwargs, features_extractor)).to(self.device)


class SACCnnPolicy(SACPolicy):
    default_extractor = NatureCNN


class SACMultiInputPolicy(SACPolicy):
    default_extractor = CombinedExtractor


class TQCPolicy(SoftPolicy, stock_tqc.TQCPolicy):
    """sb3-contrib's actor and critics, with optional normalisation."""

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> QuantileCritic:
        return QuantileCritic(**self._network_arguments(self.critic_kwargs, features_extractor)).to(self.device)


class TQCCnnPolicy(TQCPolicy):
    default_extractor = NatureCNN


class TQCMultiInputPolicy(TQCPolicy):
    default_extractor = CombinedExtractor
