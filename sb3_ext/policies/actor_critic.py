"""The policies of the on-policy algorithms: SB3's and sb3-contrib's, with ``auto_scale`` and a ``load`` without pickle.

Each class has three bases. ``Scalable`` comes first, to take its keyword before SB3's constructor runs.
``ScalesObservations`` comes last, because SB3's policies reach their extractors by ``super().extract_features``.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable import policies as maskable_policies
from stable_baselines3.common import policies as sb3_policies
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import Schedule

from sb3_ext.policies.base import HasOptions
from sb3_ext.policies.mixed_distribution import MixedDistribution
from sb3_ext.policies.scale import Scale
from sb3_ext.policies.vision.boards import connect_place_scores
from sb3_ext.policies.vision.frames import takes_raw_bytes

# With `auto_scale`, continuous actions are in [-1, 1], and their noise starts with this standard deviation. It is
# the best in the study of Andrychowicz et al. (2021).
_INITIAL_ACTION_STD = 0.5
# On a board, an action's logit starts as this multiple of its place's score, so the first policy is nearly uniform.
_INITIAL_LOGIT_PER_SCORE = 0.3


class ScalesObservations(HasOptions):
    """Standardises the observations before any features extractor gets them."""

    def extract_features(self, obs: Any, features_extractor: Any) -> Any:  # SB3's classes differ in these types.
        if self.normalize_images and takes_raw_bytes(features_extractor, obs):
            return features_extractor(obs)
        scale = self.options["auto_scale"]
        if scale is not None:
            obs = scale.observations(obs)
        return super().extract_features(obs, features_extractor)


class Scalable(BasePolicy):
    """Adds ``auto_scale`` to a policy. The critic's outputs are then in scaled units, and actions in [-1, 1].

    :param auto_scale: The statistics of the observations and the returns.
    :param choice_spans: For an action with both choices and amounts, where each choice's options lie in the ``Box``.
    """

    pi_features_extractor: Any
    action_net: Any
    value_net: th.nn.Linear
    action_dist: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        auto_scale: Scale | None = None,
        choice_spans: Sequence[tuple[int, int]] = (),
        **kwargs: Any,
    ):
        self.options: dict[str, Any] = {"auto_scale": auto_scale, "choice_spans": choice_spans}
        scales_actions = auto_scale is not None and isinstance(action_space, spaces.Box)
        if scales_actions:
            kwargs.setdefault("log_std_init", math.log(_INITIAL_ACTION_STD))
        super().__init__(observation_space, action_space, *args, **kwargs)
        if scales_actions:
            self._squash_output = True  # SB3 then takes the actions to be in [-1, 1], and calls `unscale_action`.
        if auto_scale is not None:
            self.auto_scale = auto_scale  # As a submodule, it is saved with the weights.
            th.nn.init.zeros_(self.value_net.weight)  # Random values would be large or small, depending on the units.

    def _build(self, lr_schedule: Schedule) -> None:
        """Build the networks as SB3 does, but for a mixed distribution if the action has choices beside amounts."""
        choice_spans = self.options["choice_spans"]
        if choice_spans:
            self.action_dist = MixedDistribution(get_action_dim(self.action_space), choice_spans)
        super()._build(lr_schedule)  # type: ignore[misc]
        if isinstance(self.action_space, spaces.Discrete):
            connect_place_scores(self.pi_features_extractor, self.action_net, th.tensor([_INITIAL_LOGIT_PER_SCORE]))

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Map actions to the bounds of the ``Box``. A Gaussian draw may lie outside [-1, 1], so it is clipped first."""
        return super().unscale_action(np.minimum(np.maximum(scaled_action, -1), 1))


class ActorCriticPolicy(Scalable, sb3_policies.ActorCriticPolicy, ScalesObservations):
    """For vectors."""


class ActorCriticCnnPolicy(Scalable, sb3_policies.ActorCriticCnnPolicy, ScalesObservations):
    """For images."""


class MultiInputActorCriticPolicy(Scalable, sb3_policies.MultiInputActorCriticPolicy, ScalesObservations):
    """For ``Dict`` observations."""


class MaskableActorCriticPolicy(Scalable, maskable_policies.MaskableActorCriticPolicy, ScalesObservations):
    """For vectors, with action masks."""


class MaskableActorCriticCnnPolicy(Scalable, maskable_policies.MaskableActorCriticCnnPolicy, ScalesObservations):
    """For images, with action masks."""


class MaskableMultiInputActorCriticPolicy(
    Scalable, maskable_policies.MaskableMultiInputActorCriticPolicy, ScalesObservations
):
    """For ``Dict`` observations, with action masks."""


POLICIES: dict[str, type[BasePolicy]] = {
    "MlpPolicy": ActorCriticPolicy,
    "CnnPolicy": ActorCriticCnnPolicy,
    "MultiInputPolicy": MultiInputActorCriticPolicy,
}
MASKABLE_POLICIES: dict[str, type[BasePolicy]] = {
    "MlpPolicy": MaskableActorCriticPolicy,
    "CnnPolicy": MaskableActorCriticCnnPolicy,
    "MultiInputPolicy": MaskableMultiInputActorCriticPolicy,
}


def is_maskable(policy_class: type) -> bool:
    """Whether the policy's methods take ``action_masks``."""
    return issubclass(policy_class, maskable_policies.MaskableActorCriticPolicy)


def is_actor_critic(policy_class: type) -> bool:
    """Whether it is an on-policy algorithm's policy. The maskable ones do not inherit from SB3's."""
    return issubclass(policy_class, sb3_policies.ActorCriticPolicy) or is_maskable(policy_class)


def built_in_for(policy_class: type[BasePolicy], use_masking: bool) -> type[BasePolicy]:
    """Give the built-in class that stands in for one of SB3's or sb3-contrib's. The user's own class stays.

    :param use_masking: Whether the result must take masks.
    """
    for alias, plain in POLICIES.items():
        maskable = MASKABLE_POLICIES[alias]
        if policy_class is plain and use_masking:
            return maskable
        if policy_class in (plain, *plain.__bases__):
            return plain
        if policy_class in (maskable, *maskable.__bases__):
            return maskable
    return policy_class
