"""Feature extractors, for ``policy_kwargs["features_extractor_class"]`` of any algorithm."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn

from sb3_ext.policies.layers import normalized
from sb3_ext.policies.scale import is_measurement


def _has_channels_last(space: spaces.Box) -> bool:
    """SB3 puts the channels of uint8 images first, and leaves other grids as they come."""
    shape = space.shape
    return shape[2] < shape[0] if is_image_space(space) or len(set(shape)) == 3 else shape[0] == shape[1]


class _Convolutional(BaseFeaturesExtractor):
    """Convolutions, then one fully connected layer."""

    def __init__(self, observation_space: spaces.Space, features_dim: int):
        if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 3:
            raise ValueError(f"{type(self).__name__} needs a Box of three dimensions, not {observation_space}")
        super().__init__(observation_space, features_dim)
        shape, self.channels_last = observation_space.shape, _has_channels_last(observation_space)
        channels, height, width = (shape[2], *shape[:2]) if self.channels_last else shape
        self.cnn = nn.Sequential(*self._convolutions(channels), nn.Flatten())
        with th.no_grad():
            n_flat = self.cnn(th.empty(1, channels, height, width).zero_()).shape[1]
        self.linear = nn.Sequential(nn.Linear(n_flat, features_dim), nn.ReLU())

    def _convolutions(self, channels: int) -> list[nn.Module]:
        raise NotImplementedError

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(self._as_images(observations)))

    def _as_images(self, observations: th.Tensor) -> th.Tensor:
        return observations.permute(0, 3, 1, 2) if self.channels_last else observations


def normalize_features(extractor: nn.Module, spared: list[nn.Module]) -> None:
    """Add layer normalisation to the fully connected layer of each known CNN inside ``extractor``."""
    for module in [module for module in extractor.modules() if module not in spared]:
        if isinstance(module, NatureCNN | _Convolutional) and not isinstance(module.linear[1], nn.LayerNorm):
            module.linear = normalized(module.linear, layer_norm=True, ends_in_output=False)


class _Residual(nn.Sequential):
    def __init__(self, width: int):
        super().__init__(
            nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
        )

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return inputs + super().forward(inputs)


class ImpalaCNN(_Convolutional):
    """The residual network of IMPALA (Espeholt et al. 2018): three stages of 16, 32 and 32 channels.

    :param observation_space: An image space.
    :param features_dim: The width of the final layer.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 256):
        super().__init__(observation_space, features_dim)

    def _convolutions(self, channels: int) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for inputs, width in ((channels, 16), (16, 32), (32, 32)):
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
            layers += [_Residual(width), _Residual(width)]
        return [*layers, nn.ReLU()]


class GridCNN(_Convolutional):
    """One 3x3 convolution of 16 channels, for grids of about 10x10 such as MinAtar's (Young and Tian 2019).

    :param observation_space: A Box of any type, with its channels first or last (last, if it is a cube).
    :param features_dim: The width of the final layer.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 128):
        super().__init__(observation_space, features_dim)

    def _convolutions(self, channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, 16, 3), nn.ReLU()]

    def _as_images(self, observations: th.Tensor) -> th.Tensor:
        return super()._as_images(observations).contiguous()  # The layout of our kernel, and of the next layer.


class A3CCNN(_Convolutional):
    """The small Atari network of A3C (Mnih et al. 2016): 16 filters of 8x8, then 32 of 4x4.

    :param observation_space: An image space.
    :param features_dim: The width of the final layer.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 256):
        super().__init__(observation_space, features_dim)

    def _convolutions(self, channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()]


def is_small_image(space: spaces.Space) -> bool:
    """SB3's convolutions fail on a side below 36."""
    return is_image_space(space) and sorted(space.shape or ())[1] < 36


def is_board(space: spaces.Space) -> bool:
    """A small image or a grid of flags, with room for a convolution. Other arrays of three axes may be any table."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or is_measurement(space):
        return False
    own, other = (space.shape[:2], space.shape[1:])[:: 1 if _has_channels_last(space) else -1]
    is_clear = own[0] == own[1] or min(other) < 5  # Which axis has the channels.
    return is_clear and min(own) >= 5 and max(own) < 36


class SmallImagesFlat(CombinedExtractor):
    """SB3's extractor for a Dict, which reads an image that is too small for its convolutions as a vector."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256):
        parts = [(key, spaces.Box(0, 1, p.shape) if is_small_image(p) else p) for key, p in observation_space.items()]
        super().__init__(spaces.Dict(parts), cnn_output_dim)
