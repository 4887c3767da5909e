"""Working out which row of a table follows which, from their episodes and times.

Within an episode, the rows either keep their written order or are sorted by time. Sorting is right for rows that were
shuffled. It is wrong where a clock was set back, because it would interleave two stretches of the log. Then the rows
are linked into steps, except across a *time gap* or a place where the clock goes back.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.datasets.tables.cells import Cells
from sb3_ext.datasets.tables.dates import has_only_times_of_day, parse_times

# The default `max_gap` exceeds the median interval by at least this share of it: halfway to one missed row.
_GAP_MARGIN = 0.5
# Where intervals are uneven, it exceeds the median by this many times their spread. Found by trial.
_GAP_MARGIN_IN_SPREADS = 10
# An interval may exceed `max_gap` by this share, which allows for rounding.
_GAP_TOLERANCE = 1e-6
# An interval is regular if it is within this share of the median. Found by trial.
_REGULAR_TOLERANCE = 0.2
# The written order is trusted if at most this share of the rows speak against it. Found by trial.
_MAX_DISORDER = 0.2

_HALF_A_DAY = 12 * 3600
_SECONDS_PER_UNIT = {"D": 24 * 3600, "h": 3600, "min": 60, "s": 1}


class RowLinks(NamedTuple):
    """The order of a table's ``N`` rows, and which neighbours in that order make a step."""

    #: ``(N,)``: the positions of the rows, by episode and then by time.
    order: np.ndarray
    #: ``(N - 1,)``: whether row ``order[i + 1]`` is the next observation of row ``order[i]``.
    is_linked: np.ndarray
    #: The longest interval that counted as a step. None if no times were compared.
    max_gap: float | None = None
    #: ``(N - 1,)``: the time between those two rows. NaN where no ``max_gap`` would link them.
    intervals: np.ndarray | None = None
    #: Whether the times are in seconds, because the column holds dates or times of day and not plain numbers.
    is_in_seconds: bool = False

    def as_argument(self, interval: float) -> str:
        """Write a length of time as a user would pass it for ``max_gap``."""
        if self.is_in_seconds:
            for unit, seconds in _SECONDS_PER_UNIT.items():
                if interval % seconds == 0:
                    return f"max_gap='{interval // seconds:.0f}{unit}'"
        return f"max_gap={interval:.8g}"


def link_rows(cells: Cells, time: Hashable, episodes: np.ndarray, max_gap: float | pd.Timedelta | None) -> RowLinks:
    """Put a table's rows in order, and link each to the row that follows from it.

    :param time: The name of the column of times, or None if each episode's rows are in order already.
    :param episodes: Each row's episode number, ``(N,)``.
    :param max_gap: The longest interval that is a step. By default it is chosen from the median interval.
    """
    if time is None or len(episodes) == 0:
        order = np.argsort(episodes, kind="stable")
        return RowLinks(order, is_linked=np.diff(episodes[order]) == 0)

    interpretations, is_in_seconds = parse_times(cells, time, episodes)
    if isinstance(max_gap, pd.Timedelta):
        if not is_in_seconds:
            raise ValueError(f"column `{time}` holds numbers, so `max_gap` must be a number in its units")
        max_gap = max_gap.total_seconds()

    candidates = [_link_by_times(cells, time, times, episodes, max_gap) for times in interpretations]
    for other in candidates[1:]:
        has_other_rank = candidates[0].order.argsort() != other.order.argsort()
        cells.refuse(time, has_other_rank, "a date that cannot be read two ways, such as 2024-12-31,")
    # All agree on the order. With day and month the wrong way round, each midnight would be a time gap of a month.
    best = max(candidates, key=lambda links: np.count_nonzero(links.is_linked))
    return best._replace(is_in_seconds=is_in_seconds)


def _link_by_times(
    cells: Cells, name: Hashable, times: np.ndarray, episodes: np.ndarray, max_gap: float | None
) -> RowLinks:
    """Link the rows under one interpretation of the column ``name``. ``times`` and ``episodes`` are ``(N,)``."""
    # Every order here is by episode first, so this holds for all of them.
    is_same_episode = np.diff(np.sort(episodes)) == 0
    if not is_same_episode.any():
        return RowLinks(np.lexsort((times, episodes)), is_same_episode)

    order = _choose_order(cells, name, times, episodes, is_same_episode)
    differences = np.diff(times[order])
    goes_forward = is_same_episode & (differences > 0)
    if max_gap is None:
        max_gap = _default_max_gap(differences[goes_forward])
    intervals = np.where(goes_forward, differences, np.nan)
    is_linked = intervals <= max_gap * (1 + _GAP_TOLERANCE)
    return RowLinks(order, is_linked, float(max_gap), intervals)


def _choose_order(
    cells: Cells, name: Hashable, times: np.ndarray, episodes: np.ndarray, is_same_episode: np.ndarray
) -> np.ndarray:
    """Return the rows' positions in written order or sorted by time, or raise an error if neither is clearly right.

    :param is_same_episode: ``(N - 1,)``: which neighbours are in one episode, once the rows are grouped by episode.
    """

    def intervals_in(order: np.ndarray) -> np.ndarray:
        return np.diff(times[order])[is_same_episode]

    written = np.argsort(episodes, kind="stable")
    if np.median(intervals_in(written)) < 0:  # The newest row is on top.
        written = np.lexsort((-np.arange(len(times)), episodes))
    by_time = np.lexsort((times, episodes))
    written_intervals = intervals_in(written)
    sorted_intervals = intervals_in(by_time)

    # Rows that were only out of place become regular when sorted. Two stretches around a clock's reset do not.
    written_irregularity = _irregular_share(written_intervals)
    sorting_helps = sorted_intervals.all() and _irregular_share(sorted_intervals) < written_irregularity / 2
    is_shuffled = np.mean(written_intervals <= 0) > _MAX_DISORDER
    if sorting_helps or is_shuffled:
        is_tied = np.zeros(len(times), bool)
        is_tied[by_time[:-1][is_same_episode][sorted_intervals == 0]] = True
        cells.refuse(name, is_tied, "a time that no other row of its `episode` has")
        may_pass_midnight = np.ptp(times) > _HALF_A_DAY and (written_intervals < 0).any()
        if may_pass_midnight and has_only_times_of_day(cells.columns[name]):
            raise ValueError(f"the times in `{name}` have no dates, and may run past midnight: add the dates")
        return by_time

    written_ranks = written.argsort()
    share_moved_by_sorting = np.mean(np.diff(written_ranks[by_time]) != 1)
    if written_irregularity > _MAX_DISORDER and share_moved_by_sorting > _MAX_DISORDER:
        raise ValueError(
            f"the times in `{name}` are uneven and go back over each other, so the rows' order is unclear. "
            "Sort them by time, or tell the runs apart with `episode`."
        )
    return written


def _irregular_share(intervals: np.ndarray) -> float:
    """Return the share of intervals that are far from the median, or do not go forward."""
    median = np.quantile(intervals, 0.5, method="lower")
    is_irregular = (abs(intervals - median) > _REGULAR_TOLERANCE * median) | (intervals <= 0)
    return float(np.mean(is_irregular))


def _default_max_gap(intervals: np.ndarray) -> float:
    """Choose the longest interval that is still a step: 1.5 times the median, and more if the intervals are uneven."""
    lower_quartile, median = np.quantile(intervals, [0.25, 0.5], method="lower")
    spread = median - lower_quartile  # Only the shorter intervals count, because time gaps would widen the others.
    return median + max(_GAP_MARGIN * median, _GAP_MARGIN_IN_SPREADS * spread)
