"""What updates report: its means for the log, and what they show to be going wrong."""

import math
import warnings
from collections.abc import Callable

from stable_baselines3.common.logger import Logger

from sb3_ext.policies.scale import V_MAX, V_MIN
from sb3_ext.settings import Settings
from sb3_ext.utils.stateful import Stateful

# Reading a GPU's results waits for it, so during `learn` they are read once in this many updates, and for each log.
_READ_EVERY = 100
# The support is too narrow once this share of the targets' mass is clipped, averaged over about this many updates.
_TOO_MUCH_CLIPPED = 0.25
_CLIPPING_WINDOW = 100


class DivergenceError(FloatingPointError, ValueError):
    """A loss is no longer finite. In SB3 that surfaces as a ``ValueError``, which is what tuning scripts catch."""


def check_converging(loss: float, num_timesteps: int) -> None:
    if not math.isfinite(loss):
        raise DivergenceError(
            f"Training diverged at step {num_timesteps}: the loss is {loss}. "
            "Lower `learning_rate`, or scale the rewards and observations."
        )


class UpdateLog:
    """:param watchers: Each gets the means of a categorical head's updates, and the number of updates behind them."""

    def __init__(self, *watchers: Callable[[dict[str, float], int], None]):
        self.watchers = watchers
        self.unread: list[dict[str, float]] = []
        # By the logger's names. Recording takes time, so it waits until someone may look.
        self.unrecorded: dict[str, float] = {}
        self._means: dict[str, float] = {}

    def is_due(self) -> bool:
        return len(self.unread) >= _READ_EVERY

    def record(self, logger: Logger) -> None:
        for name, value in self.unrecorded.items():
            logger.record(name, value, "tensorboard" if name == "train/n_updates" else None)
        for name, value in self._means.items():
            logger.record("train/" + name, value)
        self.unrecorded, self._means = {}, {}

    def read(self, num_timesteps: int) -> None:
        """A mean is over the updates that gave a value of that name."""
        updates, self.unread = self.unread, []
        if not updates:
            return
        if len(updates) == 1:
            means = {name: float(value) for name, value in updates[0].items()}
        else:
            names = {name: None for logged in updates for name in logged}
            columns = {name: [logged[name] for logged in updates if name in logged] for name in names}
            means = {name: float(sum(values)) / len(values) for name, values in columns.items()}
        self._means.update(means)
        check_converging(means.get("loss", 0.0), num_timesteps)
        for watcher in self.watchers if "clipped_mass" in means else ():
            watcher(means, len(updates))


class ClippingWatch(Stateful):
    """A categorical head's support that is too narrow is an error, or if the user has chosen it, a warning."""

    state_names = ("average", "has_warned")

    def __init__(self, settings: Settings):
        self.settings, self.average, self.has_warned = settings, 0.0, False

    def __call__(self, means: dict[str, float], n_updates: int) -> None:
        if self.has_warned or self.settings.auto_scale or self.settings.v_min is None:
            return
        clipped = means["clipped_mass"]
        self.average += min(n_updates / _CLIPPING_WINDOW, 1.0) * (clipped - self.average)
        if self.average > _TOO_MUCH_CLIPPED:  # The average lags far behind, so it only says when to speak.
            message = (
                f"The support [{self.settings.v_min:g}, {self.settings.v_max:g}] is too narrow: {clipped:.0%} of the "
                "latest targets' mass is clipped to its ends. Widen `v_min` and `v_max` to the range of the discounted "
                "return, or leave the support to `auto_scale=True`, without VecNormalize."
            )
            if self.settings.v_min is V_MIN and self.settings.v_max is V_MAX:
                raise ValueError(message)
            self.has_warned = True
            warnings.warn(message, stacklevel=2)
