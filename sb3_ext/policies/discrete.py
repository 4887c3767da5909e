"""Policies and networks for discrete actions: those of DQN, C51, Rainbow, QR-DQN and IQN.

Each network lets its SB3 twin build a plain MLP, and then changes the layers as its options require. With no option
set, the weights are laid out as SB3's and sb3-contrib's.

Shapes: ``B`` samples, ``K`` outputs for each action (see ``heads.py``), and ``A`` columns. There is a column for each
action, or for each choice of each branch of a ``MultiDiscrete`` or ``MultiBinary`` action (see ``envs/actions.py``).
"""

import math
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.qrdqn import policies as sb3_qrdqn
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN, create_mlp
from stable_baselines3.dqn import policies as sb3_dqn
from torch import nn

from sb3_ext import losses
from sb3_ext.envs.actions import BranchedActions, DiscreteActions, branch_sizes, discrete_actions
from sb3_ext.fused import operators
from sb3_ext.policies.base import Network, Policy
from sb3_ext.policies.heads import CategoricalHead, Head, ImplicitQuantileHead, QuantileHead, ScalarHead
from sb3_ext.policies.layers import NoisyLinear, count_noise, draw_noise, make_noisy, noise_on, with_norm_layers
from sb3_ext.policies.vision.base import GridExtractor
from sb3_ext.policies.vision.boards import connect_place_scores
from sb3_ext.utils.type_aliases import Tensors

_OPTION_NAMES = ("head", "dueling", "noisy", "layer_norm")
# How many cosines describe a fraction to IQN's embedding layer, as in Dabney et al. 2018.
_COSINE_TERMS = 64


def best_columns(scores: th.Tensor, actions: DiscreteActions, masks: th.Tensor | None = None) -> th.Tensor:
    """Find the column of the best allowed action, as ``DiscreteActions.best`` does on arrays.

    ``(B, A) -> (B,)``, or ``(B, N)`` for ``N`` branches.
    """
    if masks is not None:
        scores = scores.masked_fill(~masks, -math.inf)
    if not isinstance(actions, BranchedActions):
        return scores.argmax(dim=1)
    branch_columns = th.as_tensor(actions.table, device=scores.device)
    best_choices = scores[:, branch_columns].argmax(dim=2)
    return best_choices + branch_columns[:, 0]


class ActionValueNetwork(Network):
    """The base of the networks that give ``K`` outputs for each column. It goes ahead of a network of SB3's.

    :param head: What the outputs mean. Each subclass has a default.
    :param dueling: How to join a state's value and the advantages: "avg", "max" or "naive" (Wang et al. 2016). The
        two streams share all hidden layers, and the value is one more column of the last layer.
    :param noisy: Make the linear layers noisy.
    :param layer_norm: Add a layer norm to each hidden layer.
    """

    # The SB3 twin sets these.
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
        # SB3's networks know only `Discrete`, so they are told that each column is an action.
        n_action_columns = sum(branch_sizes(action_space))
        super().__init__(observation_space, spaces.Discrete(n_action_columns), *args, **kwargs)
        self.action_space = action_space
        self.dueling = dueling
        self.noisy = noisy
        self.layer_norm = layer_norm
        self.options.update(head=head or self._default_head(), dueling=dueling, noisy=noisy, layer_norm=layer_norm)
        self.n_columns = n_action_columns if dueling is None else n_action_columns + 1

        self._adapt_layers()
        self._connect_place_scores()
        if noisy:
            make_noisy(self, spared=getattr(self.features_extractor, "_given_by_user", ()))

    @property
    def head(self) -> Head:
        """The head. It is not a submodule, since the target network has the same one."""
        return self.options["head"]

    @cached_property
    def actions(self) -> DiscreteActions:
        """The mapping between the environment's actions and the columns."""
        return discrete_actions(self.action_space)

    @property
    def mlp(self) -> nn.Sequential:
        """The layers that end in the outputs, which SB3 and sb3-contrib keep under different names."""
        return cast(nn.Sequential, self.quantile_net if isinstance(self, QuantileNetwork) else self.q_net)

    def _default_head(self) -> Head:
        """Make the head for a network that was given none."""
        raise NotImplementedError

    def _adapt_layers(self) -> None:
        """Change the layers that the SB3 twin has built, to suit the head, ``dueling`` and ``layer_norm``."""
        raise NotImplementedError

    def _connect_place_scores(self) -> None:
        """If the extractor scores the places that the actions name, let those scores raise the actions' values."""
        if isinstance(self.features_extractor, GridExtractor):
            output_layer = cast(nn.Linear, self.mlp[-1])
            n_outputs = output_layer.out_features // self.n_columns
            # A higher score raises every quantile, but must shift probability from low returns to high ones.
            is_categorical = isinstance(self.head, CategoricalHead)
            factors = th.linspace(-1, 1, n_outputs) if is_categorical else th.ones(n_outputs)
            connect_place_scores(self.features_extractor, output_layer, factors)

    def multiply_outputs(self, factor: float) -> None:
        """Change the last layer, so that every output becomes ``factor`` times as large."""
        for parameter in self.mlp[-1].parameters():
            parameter.detach().mul_(factor)

    def _adapted_mlp(self, mlp: nn.Sequential) -> nn.Sequential:
        """Return SB3's MLP with ``K`` outputs for each column, and with layer norms if they were asked for."""
        output_layer = cast(nn.Linear, mlp[-1])
        n_outputs = self.n_columns * self.head.n_outputs
        if output_layer.out_features != n_outputs:
            mlp[-1] = nn.Linear(output_layer.in_features, n_outputs)
        return with_norm_layers(mlp, self.layer_norm)

    def _per_action(self, outputs: th.Tensor) -> th.Tensor:
        """Arrange the last layer's outputs by action, and join the dueling streams.

        ``(B, K * n_columns)`` or ``(B, K, n_columns) -> (B, K, A)``. With ``dueling``, the last column is the value.
        """
        outputs = outputs.view(outputs.shape[0], -1, self.n_columns)
        if self.dueling is None:
            return outputs
        by_column = outputs.transpose(1, 2).contiguous()
        *branches, value = by_column.split([*self.actions.sizes, 1], dim=1)
        joined = [losses.dueling(value.squeeze(1), advantages, self.dueling) for advantages in branches]
        by_action = th.cat(joined, dim=1) if self.actions.shape else joined[0]
        return by_action.transpose(1, 2)

    def supports_chosen_outputs(self) -> bool:
        """Whether ``chosen_outputs`` gives the same as picking an action's outputs from those of ``forward``.

        That needs each action's outputs to come straight from a linear layer, with none of the user's code between.
        """
        if self.dueling is not None or self.actions.shape:
            return False
        if "forward" in vars(self) or type(self) not in (QNetwork, QuantileNetwork):
            return False
        if type(self.mlp) is not nn.Sequential:
            return False
        output_layer = self.mlp[-1]
        is_linear = type(output_layer) in (nn.Linear, NoisyLinear)
        return is_linear and output_layer.bias is not None and "forward" not in vars(output_layer)

    def chosen_outputs(self, obs: Tensors, actions: th.Tensor) -> th.Tensor:
        """Compute the outputs ``(B, K)`` of only one action for each sample, which spares most of the last layer.

        :param actions: ``(B,)``, the column of each sample's action.
        """
        output_layer = cast(nn.Linear, self.mlp[-1])
        hidden = self.mlp[:-1](self.extract_features(obs, self.features_extractor))
        weight: th.Tensor
        bias: th.Tensor
        if isinstance(output_layer, NoisyLinear):
            weight, bias = output_layer.weight_and_bias()
        else:
            weight = output_layer.weight
            bias = output_layer.bias
        return operators.chosen_outputs(hidden, weight, bias, actions, self.n_columns)

    def _predict(self, observation: Tensors, deterministic: bool = True) -> th.Tensor:
        """Choose the best actions, numbered as the environment does. Noisy layers are on unless ``deterministic``."""
        noise = None
        if self.noisy and not deterministic:
            noise = th.from_numpy(draw_noise(count_noise(self), np.random))
        with noise_on(self, noise):
            scores = self.head.network_scores(self, observation)
            columns = best_columns(scores, self.actions)
        return columns + th.as_tensor(self.actions.start, device=columns.device)


class QNetwork(ActionValueNetwork, sb3_dqn.QNetwork):
    """SB3's Q-network, for any head with a fixed number of outputs."""

    def _default_head(self) -> Head:
        return ScalarHead()

    def _adapt_layers(self) -> None:
        self.q_net = self._adapted_mlp(self.q_net)

    def forward(self, obs: Tensors) -> th.Tensor:
        """Compute Q-values ``(B, A)``, or outputs ``(B, K, A)`` for a head with several."""
        outputs = self._per_action(super().forward(obs))
        # Torch's `squeeze` would leave a longer axis alone, but ONNX's fails on it.
        return outputs.squeeze(1) if self.head.n_outputs == 1 else outputs


class QuantileNetwork(ActionValueNetwork, sb3_qrdqn.QuantileNetwork):
    """sb3-contrib's network for QR-DQN."""

    def _default_head(self) -> Head:
        return QuantileHead(self.n_quantiles)

    def _adapt_layers(self) -> None:
        self.quantile_net = self._adapted_mlp(self.quantile_net)

    def forward(self, obs: Tensors) -> th.Tensor:
        """Compute the quantiles ``(B, K, A)``."""
        features = self.extract_features(obs, self.features_extractor)
        return self._per_action(self.quantile_net(features))


class ImplicitQuantileNetwork(QuantileNetwork):
    """IQN's network, which gives the quantiles at any fractions (Dabney et al. 2018).

    ``torso`` reads the observation, and ``embedding`` reads the fractions. Their product goes through
    ``quantile_net``, which has the last hidden layer unless that is the only one.
    """

    def _default_head(self) -> Head:
        return ImplicitQuantileHead(self.n_quantiles)

    def _adapt_layers(self) -> None:
        n_torso_layers = max(len(self.net_arch) - 1, 1)
        torso_widths = list(self.net_arch[:n_torso_layers])
        top_widths = list(self.net_arch[n_torso_layers:])
        product_width = torso_widths[-1] if torso_widths else self.features_dim

        torso = create_mlp(self.features_dim, -1, torso_widths, self.activation_fn)  # -1: no output layer.
        top = create_mlp(product_width, self.n_columns, top_widths, self.activation_fn)
        self.torso = with_norm_layers(torso, self.layer_norm, ends_in_output=False)
        self.embedding = nn.Sequential(nn.Linear(_COSINE_TERMS, product_width), nn.ReLU())
        self.quantile_net = with_norm_layers(top, self.layer_norm)

    def forward(self, obs: Tensors, fractions: th.Tensor | None = None) -> th.Tensor:
        """Compute the quantiles ``(B, K, A)``.

        :param fractions: ``(B, K)`` or ``(1, K)``, in [0, 1]. By default, the head's midpoints.
        """
        features = self.torso(self.extract_features(obs, self.features_extractor))
        if fractions is None:
            fractions = cast(QuantileHead, self.head).midpoints[None]
        fractions = fractions.to(features)
        frequencies = th.pi * th.arange(_COSINE_TERMS, device=features.device)
        embedded = self.embedding(th.cos(fractions[:, :, None] * frequencies))
        return self._per_action(self.quantile_net(features[:, None, :] * embedded))


class DQNPolicy(Policy, sb3_dqn.DQNPolicy):
    """SB3's DQN policy, with the options of ``ActionValueNetwork``. C51 and Rainbow use it too."""

    option_names = _OPTION_NAMES

    def make_q_net(self) -> QNetwork:
        """Build the online or the target network."""
        return QNetwork(**self._network_arguments(self.net_args)).to(self.device)


class DQNCnnPolicy(DQNPolicy):
    """``DQNPolicy`` for images."""

    default_extractor = NatureCNN


class DQNMultiInputPolicy(DQNPolicy):
    """``DQNPolicy`` for ``Dict`` observations."""

    default_extractor = CombinedExtractor


class QRDQNPolicy(Policy, sb3_qrdqn.QRDQNPolicy):
    """sb3-contrib's QR-DQN policy, with the options of ``ActionValueNetwork``."""

    option_names = _OPTION_NAMES

    def make_quantile_net(self) -> QuantileNetwork:
        """Build the online or the target network."""
        return QuantileNetwork(**self._network_arguments(self.net_args)).to(self.device)


class QRDQNCnnPolicy(QRDQNPolicy):
    """``QRDQNPolicy`` for images."""

    default_extractor = NatureCNN


class QRDQNMultiInputPolicy(QRDQNPolicy):
    """``QRDQNPolicy`` for ``Dict`` observations."""

    default_extractor = CombinedExtractor


class IQNPolicy(QRDQNPolicy):
    """The QR-DQN policy with implicit quantile networks."""

    def make_quantile_net(self) -> QuantileNetwork:
        """Build the online or the target network."""
        return ImplicitQuantileNetwork(**self._network_arguments(self.net_args)).to(self.device)


class IQNCnnPolicy(IQNPolicy):
    """``IQNPolicy`` for images."""

    default_extractor = NatureCNN


class IQNMultiInputPolicy(IQNPolicy):
    """``IQNPolicy`` for ``Dict`` observations."""

    default_extractor = CombinedExtractor
