"""The warning for a run without ``auto_scale`` whose observations or returns are too large or small to learn from."""

import warnings

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.auto_scale.value_range import RewardHistory
from sb3_ext.policies.observation_scale import ObservationScale
from sb3_ext.settings import Settings

# Gymnasium's own tasks lie within these ranges, so none of them gets the warning.
_USUAL_LARGEST_OBSERVATION = (1e-3, 200.0)
_USUAL_LARGEST_RETURN = (0.05, 2000.0)
# The first check comes when the buffer has this many rows, so that the warning comes early in a run.
_FIRST_CHECK_SIZE = 50
# A check samples the observations of about this many rows, which bounds its time.
_SAMPLE_SIZE = 1000


class UnitsWatch:
    """Checks the replay buffer each time that its contents have doubled, and warns at most once."""

    def __init__(self) -> None:
        self.next_check_size: float = _FIRST_CHECK_SIZE

    def warn_if_far_from_unit_scale(self, buffer: ReplayBuffer, settings: Settings) -> None:
        """Check the buffer's observations and returns, if a check is due."""
        size = buffer.size()
        if size < self.next_check_size:
            return
        self.next_check_size = 2 * size
        finding = _unusual_observations(buffer) or _unusual_returns(buffer, settings.discount)
        if finding:
            self.next_check_size = np.inf
            warnings.warn(
                f"{finding}, which is far from unit scale, and networks learn poorly from such numbers. Pass "
                "`auto_scale=True`, or build the model with `auto(env)`.",
                stacklevel=2,
            )


def _unusual_observations(buffer: ReplayBuffer) -> str | None:
    """Describe the first part of the observations with an unusual size, of those that ``auto_scale`` would scale."""
    stride = max(buffer.size() // _SAMPLE_SIZE, 1)
    rows = np.arange(0, buffer.size(), stride)
    for key in ObservationScale(buffer.observation_space).spans:  # The key is None unless the space is a Dict.
        stored = buffer.observations if key is None else buffer.observations[key]
        # Only the largest entry counts. Beside one of a usual size, a tiny one is more often rounding than a reading.
        largest = abs(stored[rows, 0].astype(float)).max()
        if _is_outside(largest, _USUAL_LARGEST_OBSERVATION):
            subject = "Observations" if key is None else f"Observations under {key!r}"
            return f"{subject} reach a size of {largest:.3g}"
    return None


def _unusual_returns(buffer: ReplayBuffer, gamma: float) -> str | None:
    """Describe the size of the discounted returns, if it is unusual."""
    largest = abs(RewardHistory(buffer, gamma).returns).max()
    if _is_outside(largest, _USUAL_LARGEST_RETURN):
        return f"Discounted returns reach a size of {largest:.3g}"
    return None


def _is_outside(size: float, usual_range: tuple[float, float]) -> bool:
    """Return whether ``size`` is outside the range. Exactly 0 is not, since it shows nothing about the units."""
    low, high = usual_range
    return size > high or 0 < size < low
