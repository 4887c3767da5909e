"""The extractor for boards: small grids in which every cell counts, such as a maze or the board of a game."""

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.policies.byte_images import spread_codes
from sb3_ext.policies.vision.base import GridExtractor, SingleGridExtractor, by_cell, dense_layer

# The planes that tell each cell its row and its column run from minus this to plus this.
_COORDINATE_RANGE = 0.3
# The channels of the maps that `BoardCNN` pools.
_BOARD_MAPS = 32
# The channels that it also reads cell by cell. With many, it would learn each pattern anew at each place.
_THIN_MAPS = 4


def _convolution(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1), nn.ReLU()]


def _named_places(counts: dict[str, int], n_actions: int | None, given: str | None) -> str | None:
    """Say which kind of place the actions name, or None. ``counts`` has the number of places of each kind."""
    if given is None:
        matches = [name for name, count in counts.items() if count == n_actions]
        return matches[0] if len(matches) == 1 else None  # The side of a square could mean its columns or its rows.
    if given not in counts:
        raise ValueError(f"`places` must be 'columns', 'rows' or 'cells', not {given!r}")
    has_a_pass = given == "cells" and n_actions == counts[given] + 1  # As in Go.
    if n_actions not in (None, counts[given]) and not has_a_pass:
        raise ValueError(f"The board has {counts[given]} {given}, so {n_actions} actions cannot name them")
    return given


class BoardCNN(SingleGridExtractor):
    """A small network for boards and mazes, which learns a pattern once for all the places where it can occur.

    It *pools* each of its maps into the maximum and the mean over the board. Two planes of coordinates, and a few
    maps that are not pooled, tell where something is. If each action names a place, it also gives each place a score,
    as its first features.

    :param observation_space: A board of flags, whole numbers or pixels.
    :param features_dim: The width of the final layer.
    :param channels_last: Whether the channels come after the sides. Needed only where the shape does not tell.
    :param n_actions: If this is the number of columns, rows or cells, the actions are taken to name those in order.
        Pass None if they do not.
    :param places: What the actions name: ``"columns"``, ``"rows"`` or ``"cells"``. Needed only on a square board.
    """

    coordinates: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 128,
        channels_last: bool | None = None,
        n_actions: int | None = None,
        places: str | None = None,
    ):
        super().__init__(observation_space, features_dim, channels_last)
        low = np.min(getattr(observation_space, "low", 0))
        high = np.max(getattr(observation_space, "high", 1))
        self.holds_bytes = bool(low == 0 and high == 255)
        self.holds_large_numbers = bool(low < -1 or high > 1)
        rows = th.linspace(-_COORDINATE_RANGE, _COORDINATE_RANGE, self.height)
        columns = th.linspace(-_COORDINATE_RANGE, _COORDINATE_RANGE, self.width)
        self.register_buffer("coordinates", th.stack(th.meshgrid(rows, columns, indexing="ij"), dim=2))

        counts = {"columns": self.width, "rows": self.height, "cells": self.height * self.width}
        self.places = _named_places(counts, n_actions, places)

        layers = [*_convolution(self.channels + 2, 16), *_convolution(16, _BOARD_MAPS)]
        if self.places is not None:  # A place's score must see far: three cells in each direction.
            layers += _convolution(_BOARD_MAPS, _BOARD_MAPS)
        self.cnn = nn.Sequential(*layers)
        self.pooled_norm = nn.LayerNorm(2 * _BOARD_MAPS)
        self.thinning = nn.Conv2d(_BOARD_MAPS, _THIN_MAPS, kernel_size=1)
        self.linear = dense_layer(2 * _BOARD_MAPS + _THIN_MAPS * self.height * self.width, features_dim)

        if self.places is not None:
            self.n_place_scores = counts[self.places]
            self.place_scorer = nn.Sequential(
                nn.LayerNorm(_BOARD_MAPS), nn.Linear(_BOARD_MAPS, _BOARD_MAPS), nn.ReLU(), nn.Linear(_BOARD_MAPS, 1)
            )
            self._features_dim += self.n_place_scores

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of boards."""
        cells = self._scaled(self._as_planes(observations)).permute(0, 2, 3, 1)
        coordinates = self.coordinates.expand(cells.shape[0], -1, -1, -1)
        maps = self.cnn(th.cat([cells, coordinates], dim=3).permute(0, 3, 1, 2))

        by_place = self._by_place(maps)
        pooled = th.cat([by_place.max(dim=1).values, by_place.mean(dim=1)], dim=1)
        thin_maps = by_cell(self.thinning(maps)).flatten(1)
        features = self.linear(th.cat([self.pooled_norm(pooled), thin_maps], dim=1))
        if self.places is None:
            return features
        return th.cat([self.place_scorer(by_place).flatten(1), features], dim=1)

    def _scaled(self, planes: th.Tensor) -> th.Tensor:
        """Bring a board's values near 1, if its space allows larger ones."""
        if self.holds_bytes:
            return spread_codes(planes if self.holds_images else planes / 255)
        if self.holds_large_numbers:
            return planes.sign() * th.log(1 + planes.abs())
        return planes

    def _by_place(self, maps: th.Tensor) -> th.Tensor:
        """Arrange maps as ``(B, places, channels)``. A column or a row has the maximum over its cells."""
        if self.places == "columns":
            return maps.permute(0, 2, 3, 1).max(dim=1).values
        if self.places == "rows":
            return maps.permute(0, 2, 3, 1).max(dim=2).values
        return by_cell(maps)


def connect_place_scores(extractor: nn.Module, output_layer: nn.Linear, factors: th.Tensor) -> None:
    """Initialise a network's last layer so that each action's outputs are the score of the place that it names.

    What is learnt about one place then holds for all. The weights are trained like any others, so they can recover if
    the actions name no places after all. Nothing is done if the extractor gives no scores, or if hidden layers lie
    between it and ``output_layer``.

    :param output_layer: Its outputs are laid out as ``(K, columns)``, and the first columns are the actions.
    :param factors: ``(K,)``. Each of an action's outputs is the score times one of these.
    """
    if not isinstance(extractor, GridExtractor) or output_layer.in_features != extractor.features_dim:
        return
    n_scores = extractor.n_place_scores
    weights = output_layer.weight.detach().view(len(factors), -1, output_layer.in_features)
    if n_scores == 0 or weights.shape[1] < n_scores:
        return
    weights[:, :n_scores] = 0
    weights[:, :, :n_scores] = 0
    weights[:, :n_scores, :n_scores] = factors[:, None, None] * th.eye(n_scores)
