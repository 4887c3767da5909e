"""The critic of ``estimate_return``: fitted Q evaluation (Le et al. 2019) with random ReLU features.

The critic is linear in its features. So a fit is one linear solve (LSTD), however close gamma is to 1, and the
standard error of its result has a closed form.

Shapes: ``N`` logged steps, ``M`` first states of episodes, ``F`` features, ``P`` probes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_ext.utils.regression import RandomReluFeatures, at_most, ridge, standardised

# Preliminary fits, which only turn the features towards the inputs that matter. Found by trial.
_N_FOCUS_FITS = 3
# The most steps in each of those. They need not be exact, and fewer steps are quicker.
_MAX_FOCUS_STEPS = 6000
# Final fits, each with newly drawn features. Their mean is the result, and their spread adds to its margin.
_N_FITS = 4
# Added to the diagonal of the features' second moments, so that whitening does not amplify noise. Found by trial.
_WHITENING_EPSILON = 3e-4
# The ridge penalty on the coefficients is the smaller of this and the next. Found by trial.
_MAX_RIDGE = 1e-7
# Times (1 - gamma)^2, so that the penalty does not shrink differences in value that build up over the whole horizon.
_RIDGE_PER_SQUARED_DECAY = 3e-3
# Added to the latter, to keep the equations solvable at gamma = 1.
_MIN_RIDGE = 1e-13
# The half-width of a 95% interval, in standard errors.
_MARGIN_STANDARD_ERRORS = 2
# The probes must move the value by this many standard errors. A smaller shift is put down to chance.
_SHIFT_STANDARD_ERRORS = 3


class Steps(NamedTuple):
    """What the critic needs of the logged steps besides their inputs. Each array is ``(N,)``."""

    rewards: np.ndarray
    discounts: np.ndarray  # gamma, or 0 at a termination.
    weights: np.ndarray  # How much each step counts in the fit.
    segments: np.ndarray  # The number of each step's episode, or piece of one. Segments are taken as independent.

    def take(self, rows: np.ndarray) -> "Steps":
        """Select some of the steps."""
        return Steps(*(array[rows] for array in self))


class Probes(NamedTuple):
    """Extra features that test a critic: if it is right, adding them does not change its value.

    They are ``(N, P)`` at each step and at its next state, and 0 at the first states.
    """

    current: np.ndarray
    following: np.ndarray


class PolicyValue(NamedTuple):
    """A policy's expected return from the first states, and what is needed to judge that figure."""

    mean: float
    margin: float  # The half-width of its 95% interval.
    visits: np.ndarray  # (N,): the share of the policy's discounted time that each step stands for. May be negative.
    td_errors: np.ndarray  # (N,)
    probe_shift: float  # How far the probes move the mean, or 0 if chance explains that.


class _Features(NamedTuple):
    """The critic's features. The first is a constant."""

    current: np.ndarray  # (N, F), at each step.
    following: np.ndarray  # (N, F), at its next state.
    first: np.ndarray  # (M, F), at the first states.


class _Fit(NamedTuple):
    """The result of one linear solve."""

    mean: float  # The mean value of the first states.
    start_variance: float  # The part of that mean's variance that comes from sampling the first states.
    influences: np.ndarray  # What each segment adds to that mean's error, to first order.
    discounted_next_values: np.ndarray  # (N,)
    td_errors: np.ndarray  # (N,)
    reward_weights: np.ndarray  # (N,): the mean is the sum of the rewards times these.


def fit_policy_value(
    steps: Steps,
    current: Sequence[np.ndarray],
    following: Sequence[np.ndarray],
    first: Sequence[np.ndarray],
    rng: np.random.Generator,
    probes: Probes | None = None,
) -> PolicyValue:
    """Fit a critic to logged steps, and return its mean value at the first states.

    Each of the three inputs is ``[states]`` for the value of the policy that made the logs, or ``[states, actions]``
    for another policy's. That policy's actions go in ``following`` and ``first``, and the logged ones in ``current``.

    :param current: The inputs at each step, ``(N, D)`` each.
    :param following: The inputs at each step's next state, ``(N, D)`` each.
    :param first: The inputs at the first states, ``(M, D)`` each.
    """
    # Turn the features towards the inputs that predict the rewards and the next values.
    layer = RandomReluFeatures(current, rng)
    for _ in range(_N_FOCUS_FITS):
        rows = at_most(_MAX_FOCUS_STEPS, np.arange(len(steps.rewards)), rng)
        sample = steps.take(rows)
        features = _Features(
            current=layer(*(block[rows] for block in current)),
            following=layer(*(block[rows] for block in following)),
            first=layer(*first),
        )
        next_values = _solve_lstd(sample, features).discounted_next_values
        targets = standardised(np.stack([sample.rewards, next_values], axis=1))
        layer.focus(ridge(features.current, targets))

    # Fit to all steps several times, with new features each time.
    fits = []
    for _ in range(_N_FITS):
        layer.redraw()
        features = _Features(layer(*current), layer(*following), layer(*first))
        fits.append(_solve_lstd(steps, features))

    # The result is uncertain both because the logs are a sample, and because the features are.
    means = [fit.mean for fit in fits]
    variance_from_logs = np.mean([np.square(fit.influences).sum() + fit.start_variance for fit in fits])
    variance_from_features = np.var(means, ddof=1)
    reward_weights = np.sum([fit.reward_weights for fit in fits], axis=0)
    return PolicyValue(
        mean=float(np.mean(means)),
        margin=_MARGIN_STANDARD_ERRORS * math.sqrt(variance_from_logs + variance_from_features),
        visits=reward_weights / reward_weights.sum(),
        td_errors=np.mean([fit.td_errors for fit in fits], axis=0),
        probe_shift=0.0 if probes is None else _probe_shift(fits[-1], steps, features, probes),
    )


def _probe_shift(fit: _Fit, steps: Steps, features: _Features, probes: Probes) -> float:
    """Measure how far the mean of ``fit`` moves when the probes join its features, or give 0 if chance explains it.

    This is a specification test (Hausman 1978): the two fits agree unless the features have missed something.
    """
    probes_at_first = np.zeros((len(features.first), probes.current.shape[1]))
    with_probes = _Features(
        current=np.hstack([features.current, probes.current]),
        following=np.hstack([features.following, probes.following]),
        first=np.hstack([features.first, probes_at_first]),
    )
    probed_fit = _solve_lstd(steps, with_probes)
    shift = probed_fit.mean - fit.mean
    standard_error = np.linalg.norm(probed_fit.influences - fit.influences)
    return shift if abs(shift) > _SHIFT_STANDARD_ERRORS * standard_error else 0.0


def _solve_lstd(steps: Steps, features: _Features) -> _Fit:
    """Fit the values by least-squares temporal differences (Bradtke and Barto 1996).

    With features ``x`` and next features ``x'``, the coefficients ``w`` solve ``A w = b``, where ``A`` is the mean of
    ``x (x - gamma x')^T`` and ``b`` that of ``x r``.
    """
    # Build the equations.
    n_features = features.current.shape[1]
    weighted = features.current * (steps.weights / steps.weights.sum())[:, None]
    discounted = weighted * steps.discounts[:, None]
    second_moments = weighted.T @ features.current
    a_matrix = second_moments - discounted.T @ features.following
    b_vector = weighted.T @ steps.rewards

    # Solve them by regularised least squares, because a policy unlike the logs' can make A singular.
    whitening = np.linalg.inv(np.linalg.cholesky(second_moments + _WHITENING_EPSILON * np.eye(n_features)))
    ridge_for_horizon = _RIDGE_PER_SQUARED_DECAY * (1 - steps.discounts.max()) ** 2 + _MIN_RIDGE
    penalty = min(_MAX_RIDGE, ridge_for_horizon) ** 0.5 * np.eye(n_features)[1:]  # The constant is not penalised.
    orthogonal, triangular = np.linalg.qr(np.vstack([whitening @ a_matrix, penalty]))
    a_inverse = np.linalg.solve(triangular, orthogonal[:n_features].T @ whitening)
    coefficients = a_inverse @ b_vector

    first_values = features.first @ coefficients
    discounted_next_values = steps.discounts * (features.following @ coefficients)
    td_errors = steps.rewards + discounted_next_values - features.current @ coefficients

    # To first order, each step adds its TD error, times the weight of its reward, to the error of the mean.
    reward_weights = weighted @ (features.first.mean(axis=0) @ a_inverse)
    return _Fit(
        mean=float(first_values.mean()),
        start_variance=first_values.var() / len(first_values),
        influences=np.bincount(steps.segments, reward_weights * td_errors),
        discounted_next_values=discounted_next_values,
        td_errors=td_errors,
        reward_weights=reward_weights,
    )
