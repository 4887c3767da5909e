"""What updates report: averaging it for the log, and raising or warning when it shows that training goes wrong.

Values reach SB3's logger in two stages, each put off because it takes time. ``read`` turns the updates' results into
means, and checks them. ``record`` hands the means to the logger, when someone may look.
"""

import math
import warnings
from collections.abc import Callable

from stable_baselines3.common.logger import Logger

from sb3_ext.policies.return_scale import V_MAX, V_MIN
from sb3_ext.settings import Settings
from sb3_ext.utils.stateful import Stateful

# Reading a GPU's results waits for it, so during `learn` they are read once in this many updates, and for each log.
_UPDATES_PER_READ = 100
# A categorical head's support is too narrow once this share of the targets' mass is clipped. Found by trial.
_MAX_CLIPPED_MASS = 0.25
# That share is averaged over about this many updates, so that a few odd batches raise no alarm.
_CLIPPING_WINDOW = 100


class DivergenceError(FloatingPointError, ValueError):
    """A loss is no longer finite. In SB3 that surfaces as a ``ValueError``, which is what tuning scripts catch."""


def check_converging(loss: float, num_timesteps: int) -> None:
    """Raise a ``DivergenceError`` if ``loss`` is NaN or infinite."""
    if not math.isfinite(loss):
        raise DivergenceError(
            f"Training diverged at step {num_timesteps}: the loss is {loss}. "
            "Lower `learning_rate`, or scale the rewards and observations."
        )


class UpdateLog:
    """Collects what the updates report, until it goes to the logger.

    :param watch_clipping: Is called with the means of a categorical head's updates, and their number.
    """

    def __init__(self, watch_clipping: Callable[[dict[str, float], int], None]):
        self.watch_clipping = watch_clipping
        self.unread: list[dict[str, float]] = []  # The results of each update since the last `read`.
        self.unrecorded: dict[str, float] = {}  # Other values for the next `record`, under the logger's full names.
        self._means: dict[str, float] = {}  # The latest mean of each result, for the next `record`.

    def is_due(self) -> bool:
        """Return whether enough updates have piled up that they should be read."""
        return len(self.unread) >= _UPDATES_PER_READ

    def read(self, num_timesteps: int) -> None:
        """Average the unread updates' results, and check them for divergence and for clipping."""
        updates = self.unread
        self.unread = []
        if not updates:
            return
        if len(updates) == 1:  # The usual case on the CPU.
            means = {name: float(value) for name, value in updates[0].items()}
        else:
            # Average each value over the updates that gave it: a delayed actor has a loss only in some.
            names = {name: None for logged in updates for name in logged}
            columns = {name: [logged[name] for logged in updates if name in logged] for name in names}
            means = {name: float(sum(values)) / len(values) for name, values in columns.items()}
        self._means.update(means)
        check_converging(means.get("loss", 0.0), num_timesteps)
        if "clipped_mass" in means:
            self.watch_clipping(means, len(updates))

    def record(self, logger: Logger) -> None:
        """Hand the means and the other waiting values to ``logger``."""
        for name, value in self.unrecorded.items():
            exclude = "tensorboard" if name == "train/n_updates" else None  # As SB3 does.
            logger.record(name, value, exclude)
        for name, value in self._means.items():
            logger.record("train/" + name, value)
        self.unrecorded = {}
        self._means = {}


class ClippingWatch(Stateful):
    """Notices when a categorical head's support, from ``v_min`` to ``v_max``, is too narrow for the returns."""

    state_names = ("average", "has_warned")

    def __init__(self, settings: Settings):
        self.settings = settings
        self.average = 0.0  # The moving average of the targets' mass that was clipped.
        self.has_warned = False

    def __call__(self, means: dict[str, float], n_updates: int) -> None:
        """Take the means of some updates. If too much is clipped, raise; or warn once if the user chose the support."""
        settings = self.settings
        if self.has_warned or settings.auto_scale or settings.v_min is None:
            return
        clipped = means["clipped_mass"]
        weight = min(n_updates / _CLIPPING_WINDOW, 1.0)
        self.average += weight * (clipped - self.average)
        if self.average > _MAX_CLIPPED_MASS:
            # The average lags far behind, so the message gives the latest value.
            message = (
                f"The support [{settings.v_min:g}, {settings.v_max:g}] is too narrow: {clipped:.0%} of the "
                "latest targets' mass is clipped to its ends. Widen `v_min` and `v_max` to the range of the discounted "
                "return, or leave the support to `auto_scale=True`, without VecNormalize."
            )
            is_default_support = settings.v_min is V_MIN and settings.v_max is V_MAX
            if is_default_support:
                raise ValueError(message)
            self.has_warned = True
            warnings.warn(message, stacklevel=2)
