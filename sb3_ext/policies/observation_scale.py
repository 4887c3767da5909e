"""The first layer of each network of a model with ``auto_scale``, which standardises observations.

Each entry has a running mean and variance. Wild readings, such as a sensor's code for a fault, are kept out of them in
two ways: a reading far from all earlier ones is not counted, and ``refit`` corrects what that test got wrong.

No output is beyond 10, so that a wild reading cannot swamp a network or its batch norms. A plain clip would also hide
the size of a rare event, which easily lies 20 deviations out. So once such events have recurred in different sizes,
the entry's *tail*, beyond 4 deviations, gets a lower slope, at which the largest of them (its *reach*) just gives 10.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.envs.grids import grid_kind
from sb3_ext.policies.cpu_statistics import CpuStatistics
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Observations, Tensors

# The layer's outputs are clipped at this size. A reading more than so many standard deviations out is an *outlier*.
_CLIP = 10.0
# The tail starts this many standard deviations from the mean, beyond nearly all readings of an ordinary entry.
_TAIL_START = 4.0
# The columns of `ObservationScale.moments`. The inverse is 1 over the standard deviation, or 0 for an entry that is
# constant. The reach is a distance from the mean, in the entry's own units.
_N_COLUMNS = 6
_COUNT, _MEAN, _VARIANCE, _INVERSE, _REACH, _TAIL_SLOPE = range(_N_COLUMNS)
# Each entry keeps the distances of this many of its latest outliers.
_KEPT_OUTLIERS = 16
# An outlier recurs if this many of those, itself included, are as far out. So two glitches do not move the reach.
_FEWEST_RECURRENCES = 3
# An outlier is as far out as another if its distance is at least this share of the other's.
_AS_FAR = 0.8
# A reading this many standard deviations from the mean is not counted, unless `refit` finds it usual.
_FAR = 50.0
# Until an entry has this many readings, all are counted.
_FEWEST_READINGS = 100
# In a sample, wild readings are at most this share of all, and at most half of those that differ from the median.
_WILD_SHARE = 0.05
# They also lie this many times as far from the median as all others.
_WILD_GAP = 10.0
# An entry that is mostly constant must have changed this often before a change can be told from a wild reading.
_FEWEST_CHANGES = 5
# A running standard deviation that is off by this factor is replaced by the sample's.
_MISFIT = 4.0
# Relative changes below these are rounding errors.
_ROUNDING = {np.float32: 2e-7, np.float64: 1e-12}


@kernel
def _add_outlier(distance: float, latest: np.ndarray) -> bool:
    """Add an outlier's distance to an entry's ``latest`` ones, and return whether the tail should reach that far.

    It should if the outlier recurs, and smaller ones occur too. A code for a fault, or a flag, has no sizes to tell
    apart. Outliers that a wide gap parts from this one are of another kind, and do not count.
    """
    for index in range(len(latest) - 1):
        latest[index] = latest[index + 1]
    latest[-1] = distance

    n_as_far = 0
    n_smaller = 0
    for other in latest:
        if _AS_FAR * distance <= other <= _WILD_GAP * distance:
            n_as_far += 1
        elif distance / _WILD_GAP <= other < distance:
            n_smaller += 1
    return n_as_far >= _FEWEST_RECURRENCES and n_smaller > 0


@kernel
def _add_observations(rows: np.ndarray, moments: np.ndarray, outliers: np.ndarray, rounding: float) -> None:
    """Update the statistics by ``(n, entries)`` readings. Welford's method counts all but those that are far out."""
    for entry in range(len(moments)):
        count = moments[entry, _COUNT]
        mean = moments[entry, _MEAN]
        variance = moments[entry, _VARIANCE]
        for value in rows[:, entry]:
            deviation = value - mean
            is_outlier = count >= _FEWEST_READINGS and deviation**2 > _CLIP**2 * variance
            if is_outlier and _add_outlier(abs(deviation), outliers[entry]):
                moments[entry, _REACH] = max(moments[entry, _REACH], abs(deviation))
            if count < _FEWEST_READINGS or variance == 0 or deviation**2 <= _FAR**2 * variance:
                count += 1
                mean += deviation / count
                variance += (deviation * (value - mean) - variance) / count
        moments[entry, _COUNT] = count
        moments[entry, _MEAN] = mean
        moments[entry, _VARIANCE] = variance
        # An entry that is constant, or varies only by rounding, tells the network nothing.
        std = math.sqrt(max(variance, 0.0))
        inverse = 1 / std if std > max(rounding * abs(mean), 1e-30) else 0.0
        moments[entry, _INVERSE] = inverse
        # The slope is 1 unless the reach lies beyond the clip.
        standardised_reach = max(moments[entry, _REACH] * inverse, _CLIP)
        moments[entry, _TAIL_SLOPE] = (_CLIP - _TAIL_START) / (standardised_reach - _TAIL_START)


def _usual_readings(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which of ``(n, entries)`` readings are not wild, and for each entry whether enough of them vary to tell.

    Only readings that differ from the median are compared, so a flag that is rarely set is not wild. Nor is the far
    end of a transient, since no gap parts it from the rest.
    """
    distances = abs(rows - np.median(rows, axis=0))
    ordered = np.sort(distances, axis=0)
    n_changes = np.count_nonzero(distances, axis=0)
    # For each place between two sorted distances: are the readings beyond it few, and is there a gap?
    n_beyond = np.arange(len(rows) - 1, 0, -1)[:, None]
    max_wild = np.minimum(_WILD_SHARE * len(rows), n_changes / 2).clip(min=2)
    is_few = (n_beyond <= max_wild) & (n_changes - n_beyond >= _FEWEST_CHANGES)
    is_gap = is_few & (ordered[1:] > _WILD_GAP * ordered[:-1])
    largest_usual = np.where(is_gap, ordered[:-1], np.inf).min(axis=0, initial=np.inf)
    return distances <= largest_usual, n_changes > _FEWEST_CHANGES


def is_measurement(space: spaces.Space) -> bool:
    """Whether a space is standardised. Pixels and grids are not: a convolution needs them all on the same scale."""
    if not isinstance(space, spaces.Box) or is_image_space(space):
        return False
    holds_planes_of_flags = len(space.shape) == 3 and (space.low == 0).all() and (space.high == 1).all()
    return not holds_planes_of_flags


class ObservationScale(CpuStatistics):
    """Standardises observations. All the networks of a policy share one, the target networks included.

    :param skips_grids: Leave all frames and boards as they are, for an extractor that scales them by itself.
    """

    cache_names = ("_views", "_uploads")
    moments: th.Tensor  # A row for each entry that is standardised.
    outliers: th.Tensor  # For each of those entries, the distances of its latest outliers from the mean.

    def __init__(self, space: spaces.Space, skips_grids: bool = False):
        super().__init__()
        # The rows of `moments` for each key of a Dict, or under None for a plain Box.
        self.spans: dict[str | None, slice] = {}
        # The keys of observations that float32 would round. They are standardised in float64.
        self.wide: tuple[str | None, ...] = ()
        parts: Any = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        size = 0
        for key, part in parts.items():
            if not is_measurement(part) or (skips_grids and grid_kind(part) is not None):
                continue
            self.spans[key] = slice(size, size + spaces.flatdim(part))
            size = self.spans[key].stop
            if not np.can_cast(np.dtype(part.dtype), np.float32):
                self.wide += (key,)
        self.register_buffer("moments", th.zeros(size, _N_COLUMNS, dtype=th.float64))
        self.register_buffer("outliers", th.zeros(size, _KEPT_OUTLIERS, dtype=th.float64))
        self.moments[:, _INVERSE] = 1
        self.moments[:, _TAIL_SLOPE] = 1
        self._uploads: dict[Hashable, tuple[object, th.Tensor]] = {}

    @classmethod
    def from_moments(
        cls, moments: th.Tensor, spans: dict[str | None, slice], wide: tuple[str | None, ...]
    ) -> "ObservationScale":
        """Build a layer from the statistics of an earlier release, whose ``moments`` end with the column of inverses.

        The layer has seen no rare events, so it clips at 10 deviations as that release did.
        """
        layer = cls(spaces.Box(-np.inf, np.inf, (len(moments),)))
        layer.spans = spans
        layer.wide = wide
        layer.moments[:, :_REACH] = moments
        return layer

    def extra_repr(self) -> str:
        """Say how many entries are standardised, for when a network is printed."""
        return f"entries={len(self.moments)}"

    # ---- Standardising

    def forward(self, observations: Tensors) -> Any:
        """Standardise and clip a batch of observations. The parts that are no measurements stay as they are."""
        parts: dict[Any, Any] = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key in self.spans:
            standardize = self._standardize_on_cpu if parts[key].is_cpu else self._standardize_on_device
            standardised, tail_slope = standardize(key, parts[key])
            bulk = standardised.clamp(-_TAIL_START, _TAIL_START)
            squeezed = th.addcmul(bulk, standardised - bulk, tail_slope)
            parts[key] = squeezed.clamp(-_CLIP, _CLIP).float()
        return parts.get(None, parts)

    def _standardize_on_cpu(self, key: str | None, values: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return one part of a batch in standard deviations from the mean, and the slopes of its entries' tails."""
        values = values.double() if key in self.wide else values.float()
        moments = self.moments[self.spans[key]].to(values.dtype)
        mean = moments[:, _MEAN].reshape(values.shape[1:])
        inverse = moments[:, _INVERSE].reshape(values.shape[1:])
        tail_slope = moments[:, _TAIL_SLOPE].reshape(values.shape[1:])
        return (values - mean) * inverse, tail_slope

    def _standardize_on_device(self, key: str | None, values: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Do as on the CPU, but use float64 only for values that come in it, since some devices lack it."""
        precision = np.float64 if key in self.wide and values.dtype == th.float64 else np.float32
        moments = self.array("moments")[self.spans[key]]
        mean = moments[:, _MEAN]
        if key in self.wide and not values.is_floating_point():
            # Float32 would round large integers, so the whole part of the mean is subtracted from them first.
            whole_mean = np.rint(mean)
            values = values.long() - self._upload((key, "whole mean"), whole_mean.astype(np.int64), values)
            mean = mean - whole_mean
        factors = np.array([mean, moments[:, _INVERSE], moments[:, _TAIL_SLOPE]], precision)
        device_mean, inverse, tail_slope = self._upload((key, "factors"), factors, values)
        return (values.to(inverse.dtype) - device_mean) * inverse, tail_slope

    def _upload(self, name: Hashable, array: np.ndarray, like: th.Tensor) -> th.Tensor:
        """Return statistics on the device of the batch ``like``, shaped as its rows. Only changed ones are copied."""
        array = array.reshape(*array.shape[:-1], *like.shape[1:])
        # A tensor that was made in inference mode cannot be used in training.
        contents = (like.device, th.is_inference_mode_enabled(), array.shape, array.tobytes())
        uploaded = self._uploads.get(name)
        if uploaded is None or uploaded[0] != contents:
            uploaded = (contents, th.as_tensor(array, device=like.device))
            self._uploads[name] = uploaded
        return uploaded[1]

    # ---- Updating the statistics

    def _precision(self, key: str | None) -> type[np.floating]:
        return np.float64 if key in self.wide else np.float32

    def add_observations(self, observations: Observations) -> None:
        """Count a batch of raw observations."""
        for key, span in self.spans.items():
            precision = self._precision(key)
            values = np.asarray(observations if key is None else observations[key], precision)
            # This runs at every step, so it skips the reshape and the slice where they would change nothing.
            rows = values if values.ndim == 2 else values.reshape(len(values), -1)
            moments = self.array("moments")
            outliers = self.array("outliers")
            if key is not None:
                moments = moments[span]
                outliers = outliers[span]
            _add_observations(rows, moments, outliers, _ROUNDING[precision])

    def refit(self, key: str | None, sample: np.ndarray, n_stored: int) -> None:
        """Correct the entries that have counted a wild reading, or have taken usual readings for wild.

        :param key: The part of a Dict, or None.
        :param sample: Observations of that part, drawn from those that are stored.
        :param n_stored: How many are stored.
        """
        rows = sample.reshape(len(sample), -1).astype(float)
        moments = self.array("moments")[self.spans[key]]
        is_usual, can_tell = _usual_readings(rows)
        mean = rows.mean(axis=0, where=is_usual)
        variance = rows.var(axis=0, where=is_usual)

        # Once most readings are overwritten, a narrower sample may only show a better policy.
        is_mostly_stored = moments[:, _COUNT] <= 2 * n_stored
        is_too_wide = can_tell & is_mostly_stored & (moments[:, _VARIANCE] > _MISFIT**2 * variance)
        is_far = np.square(rows - moments[:, _MEAN]) > _FAR**2 * moments[:, _VARIANCE]
        is_too_narrow = (is_usual & is_far).any(axis=0) & (variance > _MISFIT**2 * moments[:, _VARIANCE])

        is_wrong = is_too_wide | is_too_narrow
        moments[is_wrong, _MEAN] = mean[is_wrong]
        moments[is_wrong, _VARIANCE] = variance[is_wrong]
        # Adding no rows brings the inverse standard deviations and the slopes up to date.
        outliers = self.array("outliers")[self.spans[key]]
        _add_observations(rows[:0], moments, outliers, _ROUNDING[self._precision(key)])
