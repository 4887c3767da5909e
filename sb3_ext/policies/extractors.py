"""Feature extractors, for ``policy_kwargs["features_extractor_class"]`` of any algorithm.

The three CNNs share one base, and differ only in their convolutions. ``vision/`` has the extractors that
``auto`` chooses.
"""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn

from sb3_ext.envs.grids import SMALLEST_FRAME_SIDE
from sb3_ext.policies.layers import with_norm_layers


def _has_channels_last(space: spaces.Box) -> bool:
    """Guess whether a Box of three axes is ``(height, width, channels)``, and not ``(channels, height, width)``.

    SB3 moves the channels of uint8 images to the front, but leaves other grids as they come.
    """
    first, middle, last = space.shape
    if is_image_space(space) or len({first, middle, last}) == 3:
        return last < first  # There are fewer channels than cells along a side.
    return first == middle  # Two axes of equal length are the sides of a square.


class _Convolutional(BaseFeaturesExtractor):
    """The base of the built-in CNNs: a subclass's convolutions, and then one fully connected layer."""

    def __init__(self, observation_space: spaces.Space, features_dim: int):
        if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 3:
            raise ValueError(
                f"{type(self).__name__} needs a Box of three dimensions (height, width and channels), not "
                f"{observation_space}. Reshape the observations, or use another `features_extractor_class`."
            )
        super().__init__(observation_space, features_dim)
        self.channels_last = _has_channels_last(observation_space)
        if self.channels_last:
            height, width, channels = observation_space.shape
        else:
            channels, height, width = observation_space.shape

        self.cnn = nn.Sequential(*self._convolutions(channels), nn.Flatten())
        with th.no_grad():
            blank_image = th.empty(1, channels, height, width).zero_()
            n_cnn_outputs = self.cnn(blank_image).shape[1]
        self.linear = nn.Sequential(nn.Linear(n_cnn_outputs, features_dim), nn.ReLU())

    def _convolutions(self, channels: int) -> list[nn.Module]:
        """Build the convolutional layers and their activations, for images with this many channels."""
        raise NotImplementedError

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of observations."""
        return self.linear(self.cnn(self._as_images(observations)))

    def _as_images(self, observations: th.Tensor) -> th.Tensor:
        """Order the axes as ``(B, channels, height, width)``."""
        return observations.permute(0, 3, 1, 2) if self.channels_last else observations


class _Residual(nn.Sequential):
    """IMPALA's residual block: two 3x3 convolutions, whose result is added to their input."""

    def __init__(self, channels: int):
        super().__init__(
            nn.ReLU(),
            nn.Conv2d(channels, channels, kernel_size=3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, channels, kernel_size=3, padding=1),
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
        for in_channels, out_channels in ((channels, 16), (16, 32), (32, 32)):
            layers += [
                nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1),
                nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
                _Residual(out_channels),
                _Residual(out_channels),
            ]
        return [*layers, nn.ReLU()]


class GridCNN(_Convolutional):
    """One 3x3 convolution of 16 channels, for grids of about 10x10 such as MinAtar's (Young and Tian 2019).

    :param observation_space: A Box of any type, with its channels first or last (last, if it is a cube).
    :param features_dim: The width of the final layer.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 128):
        super().__init__(observation_space, features_dim)

    def _convolutions(self, channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, 16, kernel_size=3), nn.ReLU()]

    def _as_images(self, observations: th.Tensor) -> th.Tensor:
        # The fused backend's convolution works on contiguous tensors, and so does the layer that follows.
        return super()._as_images(observations).contiguous()


class A3CCNN(_Convolutional):
    """The small Atari network of A3C (Mnih et al. 2016): 16 filters of 8x8, then 32 of 4x4.

    :param observation_space: An image space.
    :param features_dim: The width of the final layer.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 256):
        super().__init__(observation_space, features_dim)

    def _convolutions(self, channels: int) -> list[nn.Module]:
        return [
            nn.Conv2d(channels, 16, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=4, stride=2),
            nn.ReLU(),
        ]


class SmallImagesFlat(CombinedExtractor):
    """SB3's extractor for a ``Dict``, except that an image too small for ``NatureCNN`` is read as a vector."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256):
        parts = []
        for key, part in observation_space.items():
            if is_small_image(part):
                part = spaces.Box(0, 1, part.shape)  # SB3 does not take a Box of floats for an image.
            parts.append((key, part))
        super().__init__(spaces.Dict(parts), cnn_output_dim)


def add_layer_norm_to_cnns(extractor: nn.Module, spared: list[nn.Module]) -> None:
    """Add a layer norm to the fully connected layer of each built-in CNN and ``NatureCNN`` inside ``extractor``.

    :param spared: Modules to leave as they are.
    """
    for module in list(extractor.modules()):  # A list, since the loop replaces submodules.
        if module in spared or not isinstance(module, NatureCNN | _Convolutional):
            continue
        has_norm = isinstance(module.linear[1], nn.LayerNorm)  # An extractor that networks share comes here twice.
        if not has_norm:
            module.linear = with_norm_layers(module.linear, layer_norm=True, ends_in_output=False)


def is_small_image(space: spaces.Space) -> bool:
    """Whether ``space`` holds images that are too small for SB3's ``NatureCNN``."""
    if not is_image_space(space):
        return False
    _channels, shorter_side, _longer_side = sorted(space.shape or ())
    return shorter_side < SMALLEST_FRAME_SIDE
