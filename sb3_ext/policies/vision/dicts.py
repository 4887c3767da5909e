"""The extractor for a ``Dict`` that has frames or boards among its parts."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn

from sb3_ext.envs.grids import grids_in
from sb3_ext.policies.byte_images import spread_codes
from sb3_ext.policies.vision.base import GridExtractor
from sb3_ext.policies.vision.boards import BoardCNN
from sb3_ext.policies.vision.frames import FrameCNN
from sb3_ext.utils.checks import Keywords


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
    :param cnn_output_dim: The ``features_dim`` of each grid's extractor, as in SB3. By default, that extractor's own.
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        channels_last: bool | None = None,
        n_actions: int | None = None,
        places: str | None = None,
        cnn_output_dim: int | None = None,
    ):
        super().__init__(observation_space, features_dim=1)  # The true width is known only at the end.
        kinds = grids_in(observation_space)
        boards = [key for key, kind in kinds.items() if kind == "board"]
        self.keys = (*boards, *(key for key in observation_space if key not in boards))  # Scores of places go first.
        shared: Keywords = {"channels_last": channels_last}
        if cnn_output_dim is not None:
            shared["features_dim"] = cnn_output_dim
        self.extractors = nn.ModuleList()
        self._features_dim = 0
        for key in self.keys:
            part = observation_space[key]
            extractor: BaseFeaturesExtractor
            if boards and key == boards[0]:
                extractor = BoardCNN(part, n_actions=n_actions, places=places, **shared)
            elif key in boards:
                extractor = BoardCNN(part, **shared)
            elif key in kinds:
                extractor = FrameCNN(part, **shared)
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
