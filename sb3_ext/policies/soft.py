"""The policies of SAC and TQC: a stochastic actor whose actions are in [-1, 1], and critics.

They are SB3's and sb3-contrib's, with normalisation layers as options. ``continuous.py`` has the critics' base.
"""

import copy
from typing import Any

import torch as th
from sb3_contrib.tqc import policies as sb3_tqc
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.sac import policies as sb3_sac
from torch.distributions import Distribution

from sb3_ext.policies.base import Network, Policy
from sb3_ext.policies.continuous import Critic, CriticNetworks
from sb3_ext.policies.layers import with_norm_layers
from sb3_ext.utils.type_aliases import Tensors


class SoftActor(Network, sb3_sac.Actor):
    """SB3's actor for SAC, which draws its actions from a squashed Gaussian.

    :param layer_norm: Add a layer norm to each hidden layer.
    :param batch_norm: The critics have batch norms. The actor then gets layer norms.
    :param n_atoms: The critics' option, which has no effect here. A policy hands all its options to each network.
    """

    def __init__(
        self, *args: Any, layer_norm: bool = False, batch_norm: bool = False, n_atoms: int | None = None, **kwargs: Any
    ):
        super().__init__(*args, **kwargs)
        self.options.update(layer_norm=layer_norm, batch_norm=batch_norm, n_atoms=n_atoms)
        # A batch norm would act by its running statistics and learn by those of the batch. Where the state hardly
        # varies, the two give very different actions.
        self.latent_pi = with_norm_layers(self.latent_pi, layer_norm or batch_norm, ends_in_output=False)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the autograd graph of the tensors that SB3's distribution keeps, which ``deepcopy`` refuses."""
        detached = copy.copy(self.action_dist)
        for name, value in vars(self.action_dist).items():
            if isinstance(value, th.Tensor):
                setattr(detached, name, value.detach())
            elif isinstance(value, Distribution):
                setattr(detached, name, None)
        return {**super().__getstate__(), "action_dist": detached}

    def forward(self, obs: Tensors, deterministic: bool = False) -> th.Tensor:
        """Draw actions ``(B, D)`` in [-1, 1], or with ``deterministic`` give the distribution's mode."""
        if not deterministic:
            return super().forward(obs)
        # The mode needs no distribution object. Drop the last one, so that nobody takes it for that of `obs`.
        self.action_dist.distribution = None  # type: ignore[assignment]
        mean, _log_std, _keywords = self.get_action_dist_params(obs)
        return mean.tanh()


class QuantileCritic(CriticNetworks, sb3_tqc.Critic):
    """sb3-contrib's critic for TQC, whose ``forward`` gives ``(B, n_critics, n_quantiles)``."""


class SoftPolicy(Policy):
    """What the policies of SAC and TQC share: their options and their actor."""

    option_names = ("layer_norm", "batch_norm", "n_atoms")
    actor_kwargs: dict[str, object]

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """Build the ``SoftActor``, with a new features extractor unless one is given."""
        return SoftActor(**self._network_arguments(self.actor_kwargs, features_extractor)).to(self.device)


class SACPolicy(SoftPolicy, sb3_sac.SACPolicy):
    """SB3's actor and critics, with optional normalisation and a categorical critic."""

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critic:
        """Build the online or the target critics, with a new features extractor unless one is given."""
        return Critic(**self._network_arguments(self.critic_kwargs, features_extractor)).to(self.device)


class SACCnnPolicy(SACPolicy):
    """``SACPolicy`` for images."""

    default_extractor = NatureCNN


class SACMultiInputPolicy(SACPolicy):
    """``SACPolicy`` for ``Dict`` observations."""

    default_extractor = CombinedExtractor


class TQCPolicy(SoftPolicy, sb3_tqc.TQCPolicy):
    """sb3-contrib's actor and critics, with optional normalisation."""

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> QuantileCritic:
        """Build the online or the target critics, with a new features extractor unless one is given."""
        return QuantileCritic(**self._network_arguments(self.critic_kwargs, features_extractor)).to(self.device)


class TQCCnnPolicy(TQCPolicy):
    """``TQCPolicy`` for images."""

    default_extractor = NatureCNN


class TQCMultiInputPolicy(TQCPolicy):
    """``TQCPolicy`` for ``Dict`` observations."""

    default_extractor = CombinedExtractor
