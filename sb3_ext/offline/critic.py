"""Fitted Q evaluation (Le et al. 2019). The critic is linear in its features, so a fit is one solve at any gamma."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_ext._regression import Rectifiers, at_most, ridge, standardised

# The first fits only find what matters, on fewer rows. The others differ by their features, and are averaged.
_ROUGH_FITS, _ROUGH_ROWS, _FITS = 3, 6000, 4
_SMOOTHING, _RIDGE, _WEAR = 3e-4, 1e-7, 3e-3


class Steps(NamedTuple):
    """``(N,)`` each. The errors of steps in different ``stretches`` are taken to be independent."""

    rewards: np.ndarray
    discounts: np.ndarray
    weights: np.ndarray
    stretches: np.ndarray

    def at(self, rows: np.ndarray | slice) -> "Steps":
        return Steps(*(each[rows] for each in self))


class Value(NamedTuple):
    mean: float
    margin: float  # Half of its interval.
    visits: np.ndarray  # The share of the policy's discounted time that each step stands for. Some may be negative.


def mean_value(
    steps: Steps,
    current: Sequence[np.ndarray],
    following: Sequence[np.ndarray],
    first: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> Value:
    """The mean value at ``first``. The inputs are states, with or without actions."""
    layer, values, variances, visits = Rectifiers(current, rng), [], [], np.zeros(len(steps.rewards))
    for fit in range(_ROUGH_FITS + _FITS):
        rows = at_most(_ROUGH_ROWS, np.arange(len(steps.rewards)), rng) if fit < _ROUGH_FITS else slice(None)
        some = steps.at(rows)
        features, ahead = (layer(*(block[rows] for block in blocks)) for blocks in (current, following))
        value, variance, onward, effects = _solve(some, features, ahead, layer(*first))
        if fit < _ROUGH_FITS:
            layer.focus(ridge(features, standardised(np.stack([some.rewards, onward], axis=1))))
        else:
            values.append(value)
            variances.append(variance)
            visits += effects
            layer.redraw()
    return Value(
        float(np.mean(values)), 2 * math.sqrt(np.mean(variances) + np.var(values, ddof=1)), visits / visits.sum()
    )


def _solve(
    steps: Steps, features: np.ndarray, ahead: np.ndarray, first: np.ndarray
) -> tuple[float, float, np.ndarray, np.ndarray]:
    """LSTD (Bradtke and Barto 1996): the mean value at ``first``, its variance, each step's onward value, and
    the weight of each reward in that mean.
    """
    weighted, size = features * (steps.weights / steps.weights.sum())[:, None], features.shape[1]
    ahead *= steps.discounts[:, None]
    products = weighted.T @ features
    whitening = np.linalg.inv(np.linalg.cholesky(products + _SMOOTHING * np.eye(size)))
    # The equations are met by least squares, since a policy unlike the logs' can make them singular. The penalty spares
    # the constant, and is too small to wear down a difference in value that builds up over the whole horizon.
    penalty = min(_RIDGE, _WEAR * (1 - steps.discounts.max()) ** 2 + 1e-13) ** 0.5 * np.eye(size)[1:]
    left, right = np.linalg.qr(np.vstack([whitening @ (products - weighted.T @ ahead), penalty]))
    inverse = np.linalg.solve(right, left[:size].T @ whitening)
    coefficients = inverse @ (weighted.T @ steps.rewards)
    values, onward = first @ coefficients, ahead @ coefficients
    # What drawing the episodes anew would do, to first order: each step's error, times its effect on the mean.
    effects = weighted @ (first.mean(axis=0) @ inverse)
    errors = np.bincount(steps.stretches, effects * (steps.rewards + onward - features @ coefficients))
    return values.mean(), np.square(errors).sum() + values.var() / len(values), onward, effects
