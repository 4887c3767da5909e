"""The feature extractors that ``auto`` gives to frames and boards. ``envs/grids.py`` tells which a space holds.

They are small enough to learn in minutes on one core, and they bring their inputs to a good scale by themselves. Their
maps are stored with the channels last, which is the layout in which convolutions are fastest on a CPU.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn

from sb3_ext.envs.grids import grid_layout, grids_in
from sb3_ext.fused import operators
from sb3_ext.policies.byte_images import spread_codes
from sb3_ext.utils.user_code import is_overridden

# Frames are shrunk by the whole factor that brings their sides closest to this. Atari's ball is still a pixel then.
_SHRUNK_SIDE = 42
# The least side that the convolutions of `FrameCNN` take.
_SMALLEST_SHRUNK_SIDE = 18
# The standard deviation that frames are given, once their mean is subtracted.
_FRAME_STD = 0.5
# So many frames of each training batch count for the statistics. More would only cost time.
_COUNTED_FRAMES = 4
# Keeps frames that never change from being divided by 0.
_SMALLEST_VARIANCE = 1e-5
# The planes that tell each cell its row and its column run from minus this to plus this.
_COORDINATE_RANGE = 0.3
# The channels of the maps that `BoardCNN` pools.
_BOARD_MAPS = 32
# The channels that it also reads cell by cell. With many, it would learn each pattern anew at each place.
_THIN_MAPS = 4


class GridExtractor(BaseFeaturesExtractor):
    """The base of the extractors that scale grids by themselves. ``auto_scale`` leaves those grids alone."""

    # So many of the first features are scores of places on a board, one for each action.
    n_place_scores = 0


class _SingleGridExtractor(GridExtractor):
    """The base of the extractors for one grid."""

    def __init__(self, observation_space: spaces.Space, features_dim: int, channels_last: bool | None):
        super().__init__(observation_space, features_dim)
        self.axis_order, self.channels, self.height, self.width = grid_layout(observation_space, channels_last)
        self.holds_images = is_image_space(observation_space)  # SB3 divides those by 255.

    def _as_planes(self, observations: th.Tensor) -> th.Tensor:
        """Arrange a batch as ``(B, channels, height, width)``."""
        in_order = observations.permute(0, *(1 + axis for axis in self.axis_order))
        return in_order.reshape(-1, self.channels, self.height, self.width)


def _dense_layer(n_inputs: int, n_units: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(n_inputs, n_units), nn.LayerNorm(n_units), nn.ReLU())


def _convolution(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1), nn.ReLU()]


def _by_cell(maps: th.Tensor) -> th.Tensor:
    """Arrange maps ``(B, channels, height, width)`` as ``(B, cells, channels)``."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


class BackgroundRemoval(nn.Module):
    """Subtracts the mean frame, and scales what is left to a fixed standard deviation.

    A ball of a few pixels then stands out against a screen that hardly changes. Like those of a batch norm, the
    statistics come from the training batches, and their names make SB3 copy them to a target network.

    :param shape: ``(height, width, channels)``.
    """

    running_mean: th.Tensor
    running_var: th.Tensor
    running_count: th.Tensor

    def __init__(self, shape: tuple[int, int, int]):
        super().__init__()
        self.register_buffer("running_mean", th.zeros(shape))
        self.register_buffer("running_var", th.ones(()))
        self.register_buffer("running_count", th.zeros(()))

    def forward(self, frames: th.Tensor) -> th.Tensor:
        """Standardise frames ``(B, height, width, channels)``."""
        if self.training and th.is_grad_enabled():
            self._count(frames[:_COUNTED_FRAMES].detach())
        factor = _FRAME_STD / (self.running_var + _SMALLEST_VARIANCE).sqrt()
        return (frames - self.running_mean) * factor

    def _count(self, frames: th.Tensor) -> None:
        """Update the statistics by Welford's method. Every batch so far has the same weight."""
        self.running_count.add_(1)
        old_deviations = frames - self.running_mean
        self.running_mean.add_(old_deviations.mean(dim=0) / self.running_count)
        variance = (old_deviations * (frames - self.running_mean)).mean()
        self.running_var.add_((variance - self.running_var) / self.running_count)


class FrameCNN(_SingleGridExtractor):
    """A small network for screens and pictures: it shrinks them, removes the background, and convolves them.

    :param observation_space: Frames in any units: grey or in colour, stacked or not.
    :param features_dim: The width of the final layer.
    :param channels_last: Whether the channels come after the sides. Needed only where the shape does not tell.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 128, channels_last: bool | None = None):
        super().__init__(observation_space, features_dim, channels_last)
        shorter_side = min(self.height, self.width)
        if shorter_side < _SMALLEST_SHRUNK_SIDE:
            raise ValueError(
                f"FrameCNN needs sides of at least {_SMALLEST_SHRUNK_SIDE} pixels, not {self.height}x{self.width}. "
                "Use BoardCNN."
            )
        mean_side = math.sqrt(self.height * self.width)
        best_factor = max(round(mean_side / _SHRUNK_SIDE), 1)
        self.shrink_factor = min(best_factor, shorter_side // _SMALLEST_SHRUNK_SIDE)
        shrunk_sides = (self.height // self.shrink_factor, self.width // self.shrink_factor)
        self.background = BackgroundRemoval((*shrunk_sides, self.channels))
        self.cnn = nn.Sequential(
            nn.Conv2d(self.channels, 16, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(16, 16, kernel_size=4, stride=2),
            nn.ReLU(),
        )
        with th.no_grad():
            n_cnn_outputs = self.cnn(th.zeros(1, self.channels, *shrunk_sides)).numel()
        self.linear = _dense_layer(n_cnn_outputs, features_dim)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of frames. Bytes may skip SB3's preprocessing."""
        is_raw_image = observations.dtype == th.uint8 and self.holds_images
        scale = 1 / 255 if is_raw_image else 1.0  # As that preprocessing would have done.
        frames = operators.shrink(self._as_planes(observations), self.shrink_factor, scale)
        maps = self.cnn(self.background(frames).permute(0, 3, 1, 2))
        return self.linear(_by_cell(maps).flatten(1))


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


class BoardCNN(_SingleGridExtractor):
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
        self.linear = _dense_layer(2 * _BOARD_MAPS + _THIN_MAPS * self.height * self.width, features_dim)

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
        thin_maps = _by_cell(self.thinning(maps)).flatten(1)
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
        return _by_cell(maps)


class _TinyImageFlat(FlattenExtractor):
    """Reads an image that is too small to be a board as a vector, with any codes spread out."""

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return super().forward(spread_codes(observations))


class GridsInDict(GridExtractor):
    """For a ``Dict``: it reads frames with ``FrameCNN``, boards with ``BoardCNN``, and any other part as a vector.

    :param observation_space: The ``Dict``.
    :param channels_last: Whether the channels come after the sides. Needed only where a shape does not tell.
    :param n_actions: As for ``BoardCNN``, for the first board.
    :param places: The same.
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        channels_last: bool | None = None,
        n_actions: int | None = None,
        places: str | None = None,
    ):
        super().__init__(observation_space, features_dim=1)  # The true width is known only at the end.
        kinds = grids_in(observation_space)
        boards = [key for key, kind in kinds.items() if kind == "board"]
        self.keys = (*boards, *(key for key in observation_space if key not in boards))  # Scores of places go first.
        self.extractors = nn.ModuleList()
        self._features_dim = 0
        for key in self.keys:
            part = observation_space[key]
            extractor: BaseFeaturesExtractor
            if boards and key == boards[0]:
                extractor = BoardCNN(part, channels_last=channels_last, n_actions=n_actions, places=places)
            elif key in boards:
                extractor = BoardCNN(part, channels_last=channels_last)
            elif key in kinds:
                extractor = FrameCNN(part, channels_last=channels_last)
            elif is_image_space(part):
                extractor = _TinyImageFlat(part)
            else:
                extractor = FlattenExtractor(part)
            self.extractors.append(extractor)
            self._features_dim += extractor.features_dim
        self.n_place_scores = getattr(self.extractors[0], "n_place_scores", 0)

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of observations."""
        features = [extractor(observations[key]) for key, extractor in zip(self.keys, self.extractors, strict=True)]
        return th.cat(features, dim=1)


def takes_raw_bytes(extractor: nn.Module, observations: object) -> bool:
    """Whether a batch may skip SB3's preprocessing. Bytes are shrunk much faster than floats."""
    are_bytes = isinstance(observations, th.Tensor) and observations.dtype == th.uint8
    return are_bytes and isinstance(extractor, FrameCNN) and not is_overridden(extractor, "forward")


def scales_grids(policy_kwargs: Mapping[str, object]) -> bool:
    """Whether these arguments name an extractor that scales its grids by itself."""
    extractor_class = policy_kwargs.get("features_extractor_class")
    return isinstance(extractor_class, type) and issubclass(extractor_class, GridExtractor)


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
