"""The warning for a run without ``auto_scale`` whose numbers a network cannot learn from."""

import warnings

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.policies.scale import Scale, add_rewards
from sb3_ext.settings import Settings

# Gymnasium's own tasks lie between these, by their largest observation and their largest discounted return.
_OBSERVATIONS, _RETURNS = (1e-3, 200.0), (0.05, 2000.0)
_ROWS = 1000


class UnitsWatch:
    """Looks at the buffer each time that it has doubled, and warns once."""

    def __init__(self) -> None:
        self.due: float = 50

    def look(self, buffer: ReplayBuffer, settings: Settings) -> None:
        if (size := buffer.size()) < self.due:
            return
        self.due = 2 * size
        if finding := _far_from_unit_scale(buffer, settings.discount):
            self.due = np.inf
            warnings.warn(
                f"{finding}, which is far from unit scale, and networks learn poorly from such numbers. Pass "
                "`auto_scale=True`, or build the model with `auto(env)`.",
                stacklevel=2,
            )


def _far_from_unit_scale(buffer: ReplayBuffer, gamma: float) -> str | None:
    size, scale = buffer.size(), Scale(buffer.observation_space)
    some = np.arange(0, size, max(size // _ROWS, 1)), 0
    for key in scale.spans:
        values = (buffer.observations if key is None else buffer.observations[key])[some]
        largest = abs(values.reshape(len(values), -1).astype(float)).max(axis=0)
        # Beside an entry of a usual size, a tiny one is more often rounding than a measurement.
        if largest.max() > _OBSERVATIONS[1] or 0 < largest.max() < _OBSERVATIONS[0]:
            return f"Observations{'' if key is None else f' under {key!r}'} reach a size of {largest.max():.3g}"
    scale.expect_any_reward()
    ends = buffer.dones[:size] > buffer.timeouts[:size]
    add_rewards(buffer.rewards[:size], ends, gamma, np.zeros((buffer.n_envs, 2)), scale.returns.numpy())
    if (reach := scale.largest_return()) > _RETURNS[1] or 0 < reach < _RETURNS[0]:
        return f"Discounted returns reach a size of {reach:.3g}"
    return None
