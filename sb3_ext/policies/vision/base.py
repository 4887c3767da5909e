"""What the extractors for frames and boards share."""

from collections.abc import Mapping

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ext.envs.grids import grid_layout


class GridExtractor(BaseFeaturesExtractor):
    """The base of the extractors that scale grids by themselves. ``auto_scale`` leaves those grids alone."""

    # So many of the first features are scores of places on a board, one for each action.
    n_place_scores = 0


class SingleGridExtractor(GridExtractor):
    """The base of the extractors for one grid."""

    def __init__(self, observation_space: spaces.Space, features_dim: int, channels_last: bool | None):
        super().__init__(observation_space, features_dim)
        self.axis_order, self.channels, self.height, self.width = grid_layout(observation_space, channels_last)
        self.holds_images = is_image_space(observation_space)  # SB3 divides those by 255.

    def _as_planes(self, observations: th.Tensor) -> th.Tensor:
        """Arrange a batch as ``(B, channels, height, width)``."""
        in_order = observations.permute(0, *(1 + axis for axis in self.axis_order))
        return in_order.reshape(-1, self.channels, self.height, self.width)


def dense_layer(n_inputs: int, n_units: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(n_inputs, n_units), nn.LayerNorm(n_units), nn.ReLU())


def by_cell(maps: th.Tensor) -> th.Tensor:
    """Arrange maps ``(B, channels, height, width)`` as ``(B, cells, channels)``."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def scales_grids(policy_kwargs: Mapping[str, object]) -> bool:
    """Whether these arguments name an extractor that scales its grids by itself."""
    extractor_class = policy_kwargs.get("features_extractor_class")
    return isinstance(extractor_class, type) and issubclass(extractor_class, GridExtractor)
