"""The statistics of ``auto_scale``: what turns an environment's units into a network's, and back."""

import math
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Observations, Tensors

# A categorical head's support. The returns seen fill three quarters of it, as values run ahead of behaviour.
V_MIN, V_MAX = -10.0, 10.0
HALF_RANGE = 7.5
_CLIP = 10.0
_COUNT, _MEAN, _VARIANCE, _INVERSE = range(4)
_CENTRE, _UNIT, _LOW, _HIGH, _SETTLED_LOW, _SETTLED_HIGH, _STAGE = range(7)
# While no episode terminates, returns lie in a band that may be far from 0. It is measured, and then put to use.
_STARTING, _MEASURING, _SETTLED, _TERMINATES = range(4)
_NARROWEST_BAND = 1e-3
# A reading this many deviations from the mean of so many others is not counted, unless `refit` finds it usual.
_FAR, _FEWEST_READINGS = 50.0, 100
# In a sample, readings are wild if they are this share at most, and this many times as far out as all others.
_WILD_SHARE, _WILD_GAP = 0.05, 10.0
_FEWEST_CHANGES = 5  # Of an entry that is mostly constant, before any can be told from a wild one.
_MISFIT = 4.0  # A running deviation that is off by this factor is replaced by the sample's.
# Relative changes below these are rounding.
_ROUNDING = {np.float32: 2e-7, np.float64: 1e-12}
_NO_VIEW = -1, np.empty(0)  # No tensor has this address.


@kernel
def _add_observations(rows: np.ndarray, moments: np.ndarray, rounding: float) -> None:
    for j in range(len(moments)):
        count, mean, variance = moments[j, _COUNT], moments[j, _MEAN], moments[j, _VARIANCE]
        for value in rows[:, j]:
            deviation = value - mean
            if count < _FEWEST_READINGS or variance == 0 or deviation**2 <= _FAR**2 * variance:
                count += 1
                mean += deviation / count
                variance += (deviation * (value - mean) - variance) / count
        # An entry that is constant, or varies only by rounding, tells the network nothing.
        std = math.sqrt(max(variance, 0.0))
        moments[j, _INVERSE] = 1 / std if std > max(rounding * abs(mean), 1e-30) else 0.0
        moments[j, _COUNT], moments[j, _MEAN], moments[j, _VARIANCE] = count, mean, variance


def _usual(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which readings are not wild, and for each entry whether enough of them vary to tell.

    Only readings that differ from the median are compared, so a flag that is rarely set is not wild. Nor is the far
    end of a transient, since no gap parts it from the rest.
    """
    distances = abs(rows - np.median(rows, axis=0))
    ordered, n_changes = np.sort(distances, axis=0), np.count_nonzero(distances, axis=0)
    n_beyond = np.arange(len(rows) - 1, 0, -1)[:, None]
    is_few = (n_beyond <= np.maximum(_WILD_SHARE * n_changes, 2)) & (n_changes - n_beyond >= _FEWEST_CHANGES)
    is_gap = is_few & (ordered[1:] > _WILD_GAP * ordered[:-1])
    return distances <= np.where(is_gap, ordered[:-1], np.inf).min(axis=0, initial=np.inf), n_changes > _FEWEST_CHANGES


@kernel
def add_rewards(rewards: np.ndarray, ends: np.ndarray, gamma: float, sums: np.ndarray, returns: np.ndarray) -> None:
    """Widen the range in ``returns`` by ``(steps, n_envs)`` rewards. ``ends`` marks terminations, and NaN a gap.

    ``sums`` has a row for each environment: its discounted sum, and the share of an endless sum that this covers.
    They run on through time limits, as values do.
    """
    for step in range(len(rewards)):
        for env in range(rewards.shape[1]):
            reward = np.float64(rewards[step, env])
            if np.isnan(reward):
                continue
            total, share = gamma * sums[env, 0] + reward, gamma * sums[env, 1] + (1 - gamma)
            returns[_LOW], returns[_HIGH] = min(returns[_LOW], total, reward), max(returns[_HIGH], total, reward)
            if ends[step, env]:
                total, share, returns[_STAGE] = 0.0, 0.0, _TERMINATES
            elif share > 0.6:
                endless, is_first = total / share, returns[_STAGE] == _STARTING
                returns[_SETTLED_LOW] = endless if is_first else min(returns[_SETTLED_LOW], endless)
                returns[_SETTLED_HIGH] = endless if is_first else max(returns[_SETTLED_HIGH], endless)
                returns[_STAGE] = max(returns[_STAGE], _SETTLED if share > 0.95 else _MEASURING)
            sums[env, 0], sums[env, 1] = total, share


@kernel
def _fit(returns: np.ndarray, growth: float) -> tuple[float, float]:
    """The centre and the unit that suit the range, after widening that and the unit in use by the share ``growth``."""
    low, high = _SETTLED_LOW, _SETTLED_HIGH
    # With a constant reward only a termination can make a difference, so the range then reaches to 0 as well.
    if returns[_STAGE] != _SETTLED or returns[high] - returns[low] <= _NARROWEST_BAND * abs(returns[high]):
        low, high = _LOW, _HIGH
    centre, half = (returns[high] + returns[low]) / 2, (1 + growth) * (returns[high] - returns[low]) / 2
    if half <= 1e-30:
        return returns[_CENTRE], returns[_UNIT]
    if growth:
        returns[low], returns[high], returns[_UNIT] = centre - half, centre + half, (1 + growth) * returns[_UNIT]
    return centre, half / HALF_RANGE + 1e-12 * (half == HALF_RANGE)  # Exactly (0, 1) stands for no range yet.


def is_measurement(space: spaces.Space) -> bool:
    """Pixels and grids are at unit scale already, and a convolution needs them all on the same one."""
    if not isinstance(space, spaces.Box) or is_image_space(space):
        return False
    return not (len(space.shape) == 3 and (space.low == 0).all() and (space.high == 1).all())


class Scale(nn.Module):
    """A policy's networks share one. A value in the environment's units is ``centre + unit *`` a network's."""

    moments: th.Tensor
    returns: th.Tensor
    # The keys of observations that float32 would round. They are standardised first. Absent in format 1's pickles.
    wide: tuple[str | None, ...] = ()

    def __init__(self, space: spaces.Space):
        super().__init__()
        self.spans: dict[str | None, slice] = {}  # By the key of a Dict, or under None.
        self._views: dict[str, tuple[int, np.ndarray]] = {}
        self._uploads: dict[Hashable, tuple[object, th.Tensor]] = {}
        size = 0
        for key, part in space.items() if isinstance(space, spaces.Dict) else [(None, space)]:
            if is_measurement(part):
                self.spans[key] = slice(size, size := size + spaces.flatdim(part))
                self.wide += () if np.can_cast(np.dtype(part.dtype), np.float32) else (key,)
        self.register_buffer("moments", th.zeros(size, 4, dtype=th.float64))
        self.register_buffer("returns", th.zeros(7, dtype=th.float64))
        self.moments[:, _INVERSE] = self.returns[_UNIT] = 1

    def _apply(self, *arguments: object, **keywords: object) -> "Scale":
        return self  # Every step updates them, so they stay on the CPU, and in float64, which some devices lack.

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own views and uploads."""
        return {name: value for name, value in super().__getstate__().items() if name not in ("_views", "_uploads")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_views": {}, "_uploads": {}})

    def array(self, name: Literal["moments", "returns"]) -> np.ndarray:
        """Return one of the two buffers as an array in the same memory. Use it at once, and do not keep it.

        Torch moves a tensor's memory when ``multiprocessing`` sends it, and frees the old memory under any view. A new
        view at each step would be slow, so one is reused for as long as the tensor is where the view points.
        """
        tensor: Any = self._buffers[name]
        address, view = self._views.get(name, _NO_VIEW)
        if address != tensor.data_ptr():
            view = tensor.numpy()
            self._views[name] = tensor.data_ptr(), view
        return view

    # ---- Observations

    def _precision(self, key: str | None) -> type[np.floating]:
        return np.float64 if key in self.wide else np.float32

    def forward(self, observations: Tensors) -> Any:
        parts: dict[Any, Any] = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key in self.spans:
            standardize = self._standardize_on_cpu if parts[key].is_cpu else self._standardize_on_device
            parts[key] = standardize(key, parts[key]).clamp(-_CLIP, _CLIP).float()
        return parts.get(None, parts)

    def _standardize_on_cpu(self, key: str | None, values: th.Tensor) -> th.Tensor:
        values = values.double() if key in self.wide else values.float()
        moments = self.moments[self.spans[key]].to(values.dtype)
        mean, inverse = (moments[:, column].reshape(values.shape[1:]) for column in (_MEAN, _INVERSE))
        return (values - mean) * inverse

    def _standardize_on_device(self, key: str | None, values: th.Tensor) -> th.Tensor:
        """Use float64 only for values that come in it, since some devices lack it."""
        span = self.spans[key]
        precision = np.float64 if key in self.wide and values.dtype == th.float64 else np.float32
        moments = self.array("moments")[span]
        mean = moments[:, _MEAN]
        if key in self.wide and not values.is_floating_point():
            # Float32 would round large integers, so the whole part of the mean is subtracted from them first.
            whole_mean = np.rint(mean)
            values = values.long() - self._upload((key, "whole mean"), whole_mean.astype(np.int64), values)
            mean = mean - whole_mean
        factors = self._upload((key, "factors"), np.array([mean, moments[:, _INVERSE]], precision), values)
        return (values.to(factors.dtype) - factors[0]) * factors[1]

    def _upload(self, name: Hashable, array: np.ndarray, like: th.Tensor) -> th.Tensor:
        """Return statistics on the device of the batch ``like``, shaped as its rows. Only changed ones are copied."""
        array = array.reshape(*array.shape[:-1], *like.shape[1:])
        # A tensor that was made in inference mode cannot be used in training.
        contents = like.device, th.is_inference_mode_enabled(), array.shape, array.tobytes()
        uploaded = self._uploads.get(name)
        if uploaded is None or uploaded[0] != contents:
            uploaded = contents, th.as_tensor(array, device=like.device)
            self._uploads[name] = uploaded
        return uploaded[1]

    def add_observations(self, observations: Observations) -> None:
        for key, span in self.spans.items():
            values = np.asarray(observations if key is None else observations[key], precision := self._precision(key))
            rows = values if values.ndim == 2 else values.reshape(len(values), -1)
            moments = self.array("moments")
            _add_observations(rows, moments if key is None else moments[span], _ROUNDING[precision])

    def refit(self, key: str | None, sample: np.ndarray, n_stored: int) -> None:
        """Correct the entries that counted a wild reading, or took usual ones for wild, by a sample of those stored."""
        rows, moments = sample.reshape(len(sample), -1).astype(float), self.array("moments")[self.spans[key]]
        usual, can_tell = _usual(rows)
        mean, variance = rows.mean(axis=0, where=usual), rows.var(axis=0, where=usual)
        # Once most readings are overwritten, a narrower sample may only show a better policy.
        is_wide = can_tell & (moments[:, _COUNT] <= 2 * n_stored) & (moments[:, _VARIANCE] > _MISFIT**2 * variance)
        is_far = np.square(rows - moments[:, _MEAN]) > _FAR**2 * moments[:, _VARIANCE]
        is_narrow = (usual & is_far).any(axis=0) & (variance > _MISFIT**2 * moments[:, _VARIANCE])
        wrong = is_wide | is_narrow
        moments[wrong, _MEAN], moments[wrong, _VARIANCE] = mean[wrong], variance[wrong]
        _add_observations(rows[:0], moments, _ROUNDING[self._precision(key)])

    # ---- Returns

    def centre_and_unit(self) -> list[float]:
        """Those in use."""
        return self.array("returns").tolist()[:2]

    def fitting(self) -> tuple[float, float]:
        """The centre and the unit that suit the returns seen."""
        return _fit(self.array("returns"), 0.0)

    def use(self, centre: float, unit: float) -> None:
        self.array("returns")[:2] = centre, unit

    def widen(self, share: float) -> None:
        _fit(self.array("returns"), share)

    def expect_any_reward(self) -> None:
        """For rewards that are not those that were collected, as HER's: the range always reaches to 0."""
        self.array("returns")[_STAGE] = _TERMINATES

    def largest_return(self) -> float:
        return float(self.returns[_LOW : _HIGH + 1].abs().max())
