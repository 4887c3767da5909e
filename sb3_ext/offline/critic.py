"""Fitted Q evaluation (Le et al. 2019). The critic is linear in its features, so a fit is one solve at any gamma."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_ext.utils.regression import Rectifiers, at_most, ridge, standardised

# The first fits only find what matters, on fewer rows. The others differ by their features, and are averaged.
_ROUGH_FITS, _ROUGH_ROWS, _FITS = 3, 6000, 4
_SMOOTHING, _RIDGE, _WEAR = 3e-4, 1e-7, 3e-3
_STANDARD_ERRORS = 3  # A smaller shift is put down to chance.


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
    errors: np.ndarray  # Each step's TD error.
    shift: float  # How far the probes move the mean, if by more than chance.


class Probes(NamedTuple):
    """Features that a right critic has no use for, ``(N, P)`` each. They are 0 at the first states."""

    current: np.ndarray
    following: np.ndarray


class _Fit(NamedTuple):
    mean: float  # Of the values at the first states.
    start_variance: float  # The part of that mean's variance that comes from drawing the first states.
    influences: np.ndarray  # What each stretch of steps adds to that mean's error, to first order.
    onward: np.ndarray  # Each step's discounted next value.
    errors: np.ndarray  # Each step's TD error.
    effects: np.ndarray  # The weight of each step's reward in the mean.


def mean_value(
    steps: Steps,
    current: Sequence[np.ndarray],
    following: Sequence[np.ndarray],
    first: Sequence[np.ndarray],
    rng: np.random.Generator,
    probes: Probes | None = None,
) -> Value:
    """The mean value at ``first``. The inputs are states, with or without actions."""
    layer = Rectifiers(current, rng)
    for _ in range(_ROUGH_FITS):
        rows = at_most(_ROUGH_ROWS, np.arange(len(steps.rewards)), rng)
        some = steps.at(rows)
        features = layer(*(block[rows] for block in current))
        ahead = layer(*(block[rows] for block in following))
        onward = _solve(some, features, ahead, layer(*first)).onward
        layer.focus(ridge(features, standardised(np.stack([some.rewards, onward], axis=1))))

    fits = []
    for _ in range(_FITS):
        layer.redraw()
        features, ahead, at_first = layer(*current), layer(*following), layer(*first)
        fits.append(_solve(steps, features, ahead, at_first))
    means = [fit.mean for fit in fits]
    variance = np.mean([np.square(fit.influences).sum() + fit.start_variance for fit in fits]) + np.var(means, ddof=1)
    visits = np.sum([fit.effects for fit in fits], axis=0)
    return Value(
        mean=float(np.mean(means)),
        margin=2 * math.sqrt(variance),
        visits=visits / visits.sum(),
        errors=np.mean([fit.errors for fit in fits], axis=0),
        shift=0.0 if probes is None else _shift(fits[-1], steps, features, ahead, at_first, probes),
    )


def _shift(
    plain: _Fit, steps: Steps, features: np.ndarray, ahead: np.ndarray, first: np.ndarray, probes: Probes
) -> float:
    """Measure how far the mean moves when the probes join the features, or give 0 if chance explains it.

    This is a specification test (Hausman 1978): the two fits agree unless the features have missed something.
    """
    probed = _solve(
        steps,
        np.hstack([features, probes.current]),
        np.hstack([ahead, probes.following]),
        np.hstack([first, np.zeros((len(first), probes.current.shape[1]))]),
    )
    shift = probed.mean - plain.mean
    standard_error = np.linalg.norm(probed.influences - plain.influences)
    return shift if abs(shift) > _STANDARD_ERRORS * standard_error else 0.0


def _solve(steps: Steps, features: np.ndarray, ahead: np.ndarray, first: np.ndarray) -> _Fit:
    """Fit the values by LSTD (Bradtke and Barto 1996)."""
    weighted, size = features * (steps.weights / steps.weights.sum())[:, None], features.shape[1]
    discounted = weighted * steps.discounts[:, None]
    products = weighted.T @ features
    whitening = np.linalg.inv(np.linalg.cholesky(products + _SMOOTHING * np.eye(size)))
    # The equations are met by least squares, since a policy unlike the logs' can make them singular. The penalty spares
    # the constant, and is too small to wear down a difference in value that builds up over the whole horizon.
    penalty = min(_RIDGE, _WEAR * (1 - steps.discounts.max()) ** 2 + 1e-13) ** 0.5 * np.eye(size)[1:]
    left, right = np.linalg.qr(np.vstack([whitening @ (products - discounted.T @ ahead), penalty]))
    inverse = np.linalg.solve(right, left[:size].T @ whitening)
    coefficients = inverse @ (weighted.T @ steps.rewards)
    values, onward = first @ coefficients, steps.discounts * (ahead @ coefficients)
    # What drawing the episodes anew would do, to first order: each step's error, times its effect on the mean.
    effects = weighted @ (first.mean(axis=0) @ inverse)
    errors = steps.rewards + onward - features @ coefficients
    influences = np.bincount(steps.stretches, effects * errors)
    return _Fit(float(values.mean()), values.var() / len(values), influences, onward, errors, effects)
