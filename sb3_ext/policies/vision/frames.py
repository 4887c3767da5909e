"""The extractor for frames: large pictures, such as a game's screen or a camera's image."""

import math

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.fused import operators
from sb3_ext.policies.vision.base import SingleGridExtractor, by_cell, dense_layer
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
# The channels of the maps that `FrameCNN` pools.
_FRAME_MAPS = 32
# The channels that it also reads cell by cell.
_THIN_MAPS = 16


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


class FrameCNN(SingleGridExtractor):
    """A small network for screens and pictures: it shrinks them, removes the background, and convolves them.

    Each map of its third convolution is *pooled* into the maximum over the frame. So the relative position of two
    nearby objects is learnt once, wherever they are. A copy of those maps with fewer channels is not pooled, and tells
    where something is.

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
            nn.Conv2d(16, _FRAME_MAPS, kernel_size=4, stride=2),
            nn.ReLU(),
        )
        with th.no_grad():
            n_rows, n_columns = self.cnn(th.zeros(1, self.channels, *shrunk_sides)).shape[2:]
        # Added to the maps, so that a pooled pattern can still depend on its place.
        self.place_embedding = nn.Parameter(th.zeros(n_rows, n_columns, _FRAME_MAPS))
        self.relations = nn.Sequential(nn.Conv2d(_FRAME_MAPS, _FRAME_MAPS, kernel_size=3, padding=1), nn.ReLU())
        self.pooled_norm = nn.LayerNorm(_FRAME_MAPS)
        self.thinning = nn.Conv2d(_FRAME_MAPS, _THIN_MAPS, kernel_size=1)
        self.linear = dense_layer(_FRAME_MAPS + _THIN_MAPS * n_rows * n_columns, features_dim)
        # With random biases, the maps of a small object would be lost among those of the empty background.
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of frames. Bytes may skip SB3's preprocessing."""
        is_raw_image = observations.dtype == th.uint8 and self.holds_images
        scale = 1 / 255 if is_raw_image else 1.0  # As that preprocessing would have done.
        frames = operators.shrink(self._as_planes(observations), self.shrink_factor, scale)
        maps = self.cnn(self.background(frames).permute(0, 3, 1, 2))
        cells = maps.permute(0, 2, 3, 1) + self.place_embedding
        maps = self.relations(cells.permute(0, 3, 1, 2))

        pooled = by_cell(maps).max(dim=1).values
        thin_maps = by_cell(self.thinning(maps)).flatten(1)
        return self.linear(th.cat([self.pooled_norm(pooled), thin_maps], dim=1))


def takes_raw_bytes(extractor: nn.Module, observations: object) -> bool:
    """Whether a batch may skip SB3's preprocessing. Bytes are shrunk much faster than floats."""
    are_bytes = isinstance(observations, th.Tensor) and observations.dtype == th.uint8
    return are_bytes and isinstance(extractor, FrameCNN) and not is_overridden(extractor, "forward")
