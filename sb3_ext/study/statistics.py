"""Statistics for the scores of a few seeds, after Agarwal et al. (2021).

The random draws are seeded, so the same scores always give the same report.
"""

import math
from collections.abc import Sequence

import numpy as np

# A verdict needs a p-value below this conventional level.
SIGNIFICANCE = 0.05
# Enough for a band's edges to be right to within a line's width.
_BAND_RESAMPLES = 2000


def interquartile_mean(scores: Sequence[float] | np.ndarray, axis: int = 0) -> np.ndarray:
    """Average the scores without their lowest and their highest quarter."""
    from scipy import stats

    return stats.trim_mean(scores, 0.25, axis)


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Give the 95% percentile bootstrap interval of the interquartile mean, from two scores or more."""
    from scipy import stats

    return stats.bootstrap((scores,), interquartile_mean, method="percentile", rng=0).confidence_interval


def band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give ``interval`` at each point of curves ``(points, seeds)``, from two seeds or more. NaN gives NaN."""
    n_seeds = curves.shape[1]
    resampled_seeds = np.random.default_rng(0).integers(n_seeds, size=(_BAND_RESAMPLES, n_seeds))
    ends = [np.percentile(interquartile_mean(scores[resampled_seeds], axis=1), [2.5, 97.5]) for scores in curves]
    low, high = np.reshape(ends, (-1, 2)).T
    return low, high


def chance_to_beat(scores: Sequence[float], rivals: Sequence[float]) -> float:
    """Give the share of all pairs of a score and a rival's in which the score is higher. A tie counts as half."""
    from scipy import stats

    n_wins = stats.mannwhitneyu(scores, rivals, method="asymptotic").statistic
    return n_wins / (len(scores) * len(rivals))


def p_value(scores: Sequence[float], rivals: Sequence[float]) -> float:
    """Give the p-value of a two-sided Mann-Whitney test, by permutation.

    On few seeds a bootstrap would be too sure of itself, and so would the usual approximation if there are ties.
    """
    from scipy import stats

    if min(len(scores), len(rivals)) < 2:
        return 1.0
    return stats.mannwhitneyu(scores, rivals, method=stats.PermutationMethod(rng=0)).pvalue


def can_be_significant(n_scores: int, n_rivals: int) -> bool:
    """Whether so many seeds are enough for a verdict, if every score of one side beats every score of the other."""
    smallest_p_value = 2 / math.comb(n_scores + n_rivals, n_scores)
    return min(n_scores, n_rivals) >= 2 and smallest_p_value < SIGNIFICANCE
