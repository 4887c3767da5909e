"""How ``auto``'s feature extractors read small images of bytes, which may hold pixels or codes.

SB3 divides every such image by 255. That suits pixels, but a grid world declares the same space and fills it with small
codes: MiniGrid's are 0 to 10. A key and a door then differ by 0.004, and the network cannot tell them apart. The space
does not say which kind it holds, so these extractors look at each image. If all its bytes are small, they read each
byte ``b`` as ``log(1 + b)``. Any other image stays as it is, since the logarithm would lower the contrast of pixels.
"""

import torch as th
from gymnasium import spaces

from sb3_ext.policies.extractors import GridCNN, SmallImagesFlat, is_small_image

# An image holds codes if all its bytes are below this. As pixels, they would be nearly black.
_CODE_LIMIT = 32


def spread_codes(images: th.Tensor) -> th.Tensor:
    """Take a batch that SB3 has divided by 255, and replace each image of codes by ``log(1 + byte)``."""
    image_bytes = 255 * images
    largest = image_bytes.flatten(1).amax(dim=1).reshape(-1, 1, 1, 1)
    holds_codes = largest < _CODE_LIMIT - 0.5  # The half allows for rounding.
    return th.where(holds_codes, th.log(1 + image_bytes), images)


class LogGridCNN(GridCNN):
    """``GridCNN`` for a small image of bytes, which reads codes on a log scale. Saved models may name it."""

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of images."""
        return super().forward(spread_codes(observations))


class LogSmallImagesFlat(SmallImagesFlat):
    """``SmallImagesFlat``, but codes in the small images are read on a log scale."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256):
        super().__init__(observation_space, cnn_output_dim)
        self.small_image_keys = tuple(key for key, part in observation_space.items() if is_small_image(part))

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        """Return the features ``(B, features_dim)`` of a batch of observations."""
        small_images = {key: spread_codes(observations[key]) for key in self.small_image_keys}
        return super().forward({**observations, **small_images})
