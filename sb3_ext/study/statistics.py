"""What a few seeds can say, after Agarwal et al. (2021). The draws are seeded, so a summary repeats."""

import math
from collections.abc import Sequence

import numpy as np

SIGNIFICANCE = 0.05


def interquartile_mean(scores: Sequence[float] | np.ndarray, axis: int = 0) -> np.ndarray:
    from scipy import stats

    return stats.trim_mean(scores, 0.25, axis)


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the interquartile mean, from two scores or more."""
    from scipy import stats

    return stats.bootstrap((scores,), interquartile_mean, method="percentile", rng=0).confidence_interval


def chance_to_beat(scores: Sequence[float], rivals: Sequence[float]) -> float:
    """The share of all pairs that ``scores`` wins, with a tie as half."""
    from scipy import stats

    return stats.mannwhitneyu(scores, rivals, method="asymptotic").statistic / (len(scores) * len(rivals))


def p_value(scores: Sequence[float], rivals: Sequence[float]) -> float:
    """By permutation. The bootstrap, and with ties the usual approximation, are too sure of themselves on few seeds."""
    from scipy import stats

    if min(len(scores), len(rivals)) < 2:
        return 1.0
    return stats.mannwhitneyu(scores, rivals, method=stats.PermutationMethod(rng=0)).pvalue


def can_be_significant(n_scores: int, n_rivals: int) -> bool:
    """Whether so many seeds are enough for a verdict, if every score of one side beats every score of the other."""
    return min(n_scores, n_rivals) >= 2 and 2 / math.comb(n_scores + n_rivals, n_scores) < SIGNIFICANCE
