"""Means and variances, held in SB3's ``RunningMeanStd``, for one wrapper or as a row for each of several."""

from collections.abc import Sequence

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd as GymnasiumMeanStd
from stable_baselines3.common.running_mean_std import RunningMeanStd


def moments(mean: np.ndarray, var: np.ndarray, count: float | np.ndarray) -> RunningMeanStd:
    """Build a ``RunningMeanStd`` with these values."""
    result = RunningMeanStd()
    result.mean = mean
    result.var = var
    result.count = count  # type: ignore[assignment]
    return result


def stacked(each: Sequence[RunningMeanStd | GymnasiumMeanStd]) -> RunningMeanStd:
    """Join the moments of several wrappers into one object, with a row for each."""
    return moments(
        mean=np.array([one.mean for one in each]),
        var=np.array([one.var for one in each]),
        count=np.array([one.count for one in each]),
    )


def pooled(rows: RunningMeanStd) -> RunningMeanStd:
    """Merge stacked rows into the moments of all their data.

    The count stays that of one wrapper, so that handing the result to each of them counts nothing twice.
    """
    counts = np.ravel(rows.count)
    mean = np.average(rows.mean, axis=0, weights=counts)
    var = np.average(rows.var + np.square(rows.mean - mean), axis=0, weights=counts)
    return moments(mean, var, float(counts.mean()))
