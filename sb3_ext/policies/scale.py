"""The statistics of ``auto_scale``: what turns an environment's units into a network's, and back."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext._jit import kernel
from sb3_ext._spaces import Observations

# A categorical head's support. The returns seen fill three quarters of it, as values run ahead of behaviour.
V_MIN, V_MAX = -10.0, 10.0
_HALF_RANGE = 7.5
_CLIP = 10.0
_COUNT, _MEAN, _VARIANCE, _INVERSE = range(4)
_CENTRE, _UNIT, _LOW, _HIGH, _SETTLED_LOW, _SETTLED_HIGH, _STAGE = range(7)
# While no episode terminates, returns lie in a band that may be far from 0. It is measured, and then put to use.
_STARTING, _MEASURING, _SETTLED, _TERMINATES = range(4)
_NARROWEST_BAND = 1e-3


@kernel
def _add_observations(rows: np.ndarray, moments: np.ndarray) -> None:
    for j in range(len(moments)):
        count, mean, variance = moments[j, _COUNT], moments[j, _MEAN], moments[j, _VARIANCE]
        for value in rows[:, j]:
            count, deviation = count + 1, value - mean
            mean += deviation / count
            variance += (deviation * (value - mean) - variance) / count
        # An entry that is constant, or varies only by float32's rounding, tells the network nothing.
        std = math.sqrt(max(variance, 0.0))
        moments[j, _INVERSE] = 1 / std if std > max(2e-7 * abs(mean), 1e-30) else 0.0
        moments[j, _COUNT], moments[j, _MEAN], moments[j, _VARIANCE] = count, mean, variance


@kernel
def _standardise(rows: np.ndarray, moments: np.ndarray, result: np.ndarray) -> None:
    limit = np.float32(_CLIP)
    if rows.shape[1] != len(moments):
        raise ValueError("The observations do not have the shape of the model's observation space")
    for j in range(len(moments)):
        mean, inverse = np.float32(moments[j, _MEAN]), np.float32(moments[j, _INVERSE])
        for b in range(len(rows)):
            result[b, j] = min(max((rows[b, j] - mean) * inverse, -limit), limit)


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
    _fit(returns, 0.0)


@kernel
def _fit(returns: np.ndarray, growth: float) -> None:
    """Set the centre and the unit, after widening the range in use by the share ``growth``."""
    low, high = _SETTLED_LOW, _SETTLED_HIGH
    # With a constant reward only a termination can make a difference, so the range then reaches to 0 as well.
    if returns[_STAGE] != _SETTLED or returns[high] - returns[low] <= _NARROWEST_BAND * abs(returns[high]):
        low, high = _LOW, _HIGH
    centre, half = (returns[high] + returns[low]) / 2, (1 + growth) * (returns[high] - returns[low]) / 2
    if growth:
        returns[low], returns[high] = centre - half, centre + half
    if half > 1e-30:
        returns[_CENTRE], returns[_UNIT] = centre, half / _HALF_RANGE


def _is_measurement(space: Any) -> bool:
    """Pixels and grids are at unit scale already, and a convolution needs them all on the same one."""
    if not isinstance(space, spaces.Box) or is_image_space(space):
        return False
    return not (len(space.shape) == 3 and (space.low == 0).all() and (space.high == 1).all())


class Scale(nn.Module):
    """A policy's networks share one. A value in the environment's units is ``centre + unit *`` a network's."""

    moments: th.Tensor
    returns: th.Tensor
    _shared: tuple[Any, Any, list[np.ndarray]] = None, None, []

    def __init__(self, space: spaces.Space):
        super().__init__()
        self.spans: dict[Any, slice] = {}  # By the key of a Dict, or under None.
        size = 0
        for key, part in space.items() if isinstance(space, spaces.Dict) else [(None, space)]:
            if _is_measurement(part):
                self.spans[key] = slice(size, size := size + spaces.flatdim(part))
        self.register_buffer("moments", th.zeros(size, 4, dtype=th.float64))
        self.register_buffer("returns", th.zeros(7, dtype=th.float64))
        self.moments[:, _INVERSE] = self.returns[_UNIT] = 1

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        return self  # Every step updates them, so they stay on the CPU, and in float64, which some devices lack.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shared": (None, None, [])}

    def arrays(self) -> list[np.ndarray]:
        """``moments`` and ``returns``, in the same memory. Asking torch at each step is slow."""
        moments, returns, arrays = self._shared
        if moments is not self._buffers["moments"] or returns is not self._buffers["returns"]:
            self._shared = self.moments, self.returns, (arrays := [self.moments.numpy(), self.returns.numpy()])
        return arrays

    def forward(self, observations: Any) -> Any:
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key, span in self.spans.items():
            values, moments = parts[key].float(), self.moments[span].float().to(parts[key].device)
            mean, inverse = (moments[:, column].reshape(values.shape[1:]) for column in (_MEAN, _INVERSE))
            parts[key] = ((values - mean) * inverse).clamp(-_CLIP, _CLIP)
        return parts.get(None, parts)

    def standardise(self, rows: np.ndarray) -> np.ndarray:
        """As ``forward``, for flattened float32 observations that are no Dict."""
        if not self.spans:
            return rows
        _standardise(rows, self.arrays()[0], result := np.empty(rows.shape, np.float32))
        return result

    def add_observations(self, observations: Observations) -> None:
        for key, span in self.spans.items():
            values = np.asarray(observations if key is None else observations[key], np.float32)
            rows, moments = values if values.ndim == 2 else values.reshape(len(values), -1), self.arrays()[0]
            _add_observations(rows, moments if key is None else moments[span])

    def widen(self, share: float) -> None:
        _fit(self.arrays()[1], share)

    def expect_any_reward(self) -> None:
        """For rewards that are not those that were collected, as HER's: the range always reaches to 0."""
        self.arrays()[1][_STAGE] = _TERMINATES

    def centre_and_unit(self) -> list[float]:
        return self.arrays()[1].tolist()[:2]

    def largest_return(self) -> float:
        return float(self.returns[_LOW : _HIGH + 1].abs().max())
