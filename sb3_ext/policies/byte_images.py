"""The feature extractors that ``auto`` gives to small images of bytes, which may hold pixels or codes.

SB3 divides every such image by 255. That suits pixels, but a grid world declares the same space and fills it with small
codes: MiniGrid's are 0 to 10. A key and a door then differ by 0.004, and the network cannot tell them apart. The space
does not say which kind it holds, so these extractors read each byte ``b`` as ``log(1 + b)``. That spreads the small
codes out, keeps pixels below 6, and brings no two bytes noticeably closer than the division does.
"""

import torch as th
from gymnasium import spaces

from sb3_ext.policies.extractors import GridCNN, SmallImagesFlat, is_small_image


def _log_of_bytes(images: th.Tensor) -> th.Tensor:
    """Return ``log(1 + byte)`` for images that SB3 has divided by 255."""
    return th.log(1 + 255 * images)


class LogGridCNN(GridCNN):
    """``GridCNN`` on the logarithms of a small image's bytes."""

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of images."""
        return super().forward(_log_of_bytes(observations))


class LogSmallImagesFlat(SmallImagesFlat):
    """``SmallImagesFlat`` on the logarithms of the small images' bytes. The other parts are read as usual."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256):
        super().__init__(observation_space, cnn_output_dim)
        self.small_image_keys = tuple(key for key, part in observation_space.items() if is_small_image(part))

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of observations."""
        logarithms = {key: _log_of_bytes(observations[key]) for key in self.small_image_keys}
        return super().forward({**observations, **logarithms})
