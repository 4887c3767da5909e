"""Which row follows which, by their times."""

import re
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sb3_ext.datasets.tables.cells import Cells
from sb3_ext.datasets.tables.files import TEXT

_LONGEST_TIME, _HALF_A_DAY = 64, 12 * 3600
# By default, a gap is longer than the usual step by this share of it, and by this many times the steps' spread.
_LATE, _SPREADS = 0.5, 10
# Rows are as they were written if at most this share go back. A step is regular within this share of the usual.
_FEW = 0.2
_DAY = pd.Timedelta(days=1)
_UNITS = {"D": 24 * 3600, "h": 3600, "min": 60, "s": 1}  # In seconds.
_END_OF_DAY = r"(?:^|[\sT])24:00(?::00)?(?:[.,]0+)?(?:$|[\sZ+-])"
_DATE_WITHOUT_YEAR = r"^(\d\d?)[-./](\d\d?)\.?(\s+\d\d?:|$)"


class Chain(NamedTuple):
    order: np.ndarray  # The rows, by episode and time.
    goes_on: np.ndarray  # For each of those but the last, whether the next one follows from it.
    max_gap: float | None = None
    intervals: np.ndarray | None = None  # The time to that next row. NaN where no `max_gap` would join the two.
    is_clock: bool = False  # Whether the times are dates or a clock's, in seconds, and not plain numbers.

    def as_argument(self, interval: float) -> str:
        """Write a length of time as a user would pass it for ``max_gap``."""
        if self.is_clock:
            for unit, seconds in _UNITS.items():
                if interval % seconds == 0:
                    return f"max_gap='{interval // seconds:.0f}{unit}'"
        return f"max_gap={interval:.8g}"


def sequence(cells: Cells, name: Hashable, episodes: np.ndarray, max_gap: float | pd.Timedelta | None) -> Chain:
    """Without the ``name`` of a column of times, each episode's rows are in order already."""
    if name is None or not len(episodes):
        order = np.argsort(episodes, kind="stable")
        return Chain(order, np.diff(episodes[order]) == 0)
    readings, is_clock = _readings(cells, name, episodes)
    if isinstance(max_gap, pd.Timedelta):
        if not is_clock:
            raise ValueError(f"column `{name}` holds numbers, so `max_gap` must be a number in its units")
        max_gap = max_gap.total_seconds()
    found = [_sequence(cells, name, times, episodes, max_gap) for times in readings]
    for other in found[1:]:
        is_unclear = found[0].order.argsort() != other.order.argsort()
        cells.refuse(name, is_unclear, "a date that cannot be read two ways, such as 2024-12-31,")
    # With day and month the wrong way round, each midnight would be a gap of a month.
    return max(found, key=lambda each: np.count_nonzero(each.goes_on))._replace(is_clock=is_clock)


def _sequence(cells: Cells, name: Hashable, times: np.ndarray, episodes: np.ndarray, max_gap: float | None) -> Chain:
    written, by_time = np.argsort(episodes, kind="stable"), np.lexsort((times, episodes))
    is_inside = np.diff(episodes[written]) == 0  # In any of these orders.
    if not is_inside.any():
        return Chain(by_time, is_inside)
    if np.median(np.diff(times[written])[is_inside]) < 0:  # The newest row is on top.
        written = np.lexsort((-np.arange(len(times)), episodes))
    own, in_turn = (np.diff(times[order])[is_inside] for order in (written, by_time))
    # Where a clock went back, sorting would shuffle two stretches into each other. Rows that were only out of
    # place become regular by it.
    is_mended = in_turn.all() and _irregular(in_turn) < _irregular(own) / 2
    order = by_time if is_mended or np.mean(own <= 0) > _FEW else written
    steps = np.diff(times[order])
    if order is by_time:
        is_tie = np.isin(np.arange(len(order)), order[:-1][is_inside & (steps == 0)])
        cells.refuse(name, is_tie, "a time that no other row of its `episode` has")
        if np.ptp(times) > _HALF_A_DAY and (own < 0).any() and _has_no_dates(cells.columns[name]):
            raise ValueError(f"the times in `{name}` have no dates, and may run past midnight: add the dates")
    elif min(_irregular(own), np.mean(np.diff(written.argsort()[by_time]) != 1)) > _FEW:
        raise ValueError(
            f"the times in `{name}` are uneven and go back over each other, so the rows' order is unclear. "
            "Sort them by time, or tell the runs apart with `episode`."
        )
    goes_on = is_inside & (steps > 0)
    if max_gap is None:  # The spread is that of the shorter steps, which no gap widens.
        short, usual = np.quantile(steps[goes_on], [0.25, 0.5], method="lower")
        max_gap = usual + max(_LATE * usual, _SPREADS * (usual - short))
    intervals = np.where(goes_on, steps, np.nan)
    return Chain(order, intervals <= max_gap * (1 + 1e-6), float(max_gap), intervals)


def _irregular(steps: np.ndarray) -> float:
    usual = np.quantile(steps, 0.5, method="lower")
    return float(np.mean((abs(steps - usual) > _FEW * usual) | (steps <= 0)))


def _has_no_dates(column: pd.Series) -> bool:
    return bool(column[:1].astype(TEXT).str.match(r"\s*\d\d?:").all())


def _readings(cells: Cells, name: Hashable, episodes: np.ndarray) -> tuple[list[np.ndarray], bool]:
    """Times from the earliest, for each way to read the dates. Also says whether they are a clock's, in seconds."""
    column = cells.columns[name]
    if column.dtype.kind in "mM":
        readings = [column]
    elif (compact := _compact_dates(column)) is not None:
        readings = [compact]
    elif np.isfinite(cells.take(np.arange(1)).any_numbers(name)).all():
        values, whole = cells.numbers(name), column.astype(TEXT).str.strip()
        if whole.str.fullmatch(r"1?\d{1,18}").all():  # Floats would round nanoseconds away.
            values = whole.astype("int64[pyarrow]").to_numpy()
        return [(values - values.min()).astype(float)], False
    else:
        text = column.astype(TEXT).str.strip().str.upper().fillna("")
        has_no_year = re.match(_DATE_WITHOUT_YEAR, text.iloc[0])
        readings = _dates_without_year(text, episodes) if has_no_year else _dates(text)
    cells.refuse(name, min((each.isna() for each in readings), key=np.count_nonzero), "a number or a time")
    return [(each - each.min()).dt.total_seconds().to_numpy(float) for each in readings if each.notna().all()], True


def _compact_dates(column: pd.Series) -> pd.Series | None:
    """Such as 20240131 or 202401310815. As numbers, they would jump at each month's or hour's end."""
    if not re.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?", first := str(column.iloc[0]).strip()):
        return None
    text = column.astype(TEXT).str.strip()
    is_end_of_day = text.str.fullmatch(r"\d{8}240+").fillna(False)
    at_midnight = text.mask(is_end_of_day, text.str.slice_replace(8, 10, "00"))
    moments = pd.to_datetime(at_midnight, format="%Y%m%d%H%M%S"[: len(first) - 2], errors="coerce")
    return moments.mask(is_end_of_day, moments + _DAY) if moments.notna().all() else None


def _dates_without_year(text: pd.Series, episodes: np.ndarray) -> list[pd.Series]:
    """Read times such as EnergyPlus's ``07/31  24:00:00``. Their year is a leap year only if they have 29 February."""
    is_leap = text.str.match(r"(0?2[-./]29|29[-./]0?2)\b").any()
    year, n_days = (2000, 366) if is_leap else (2001, 365)
    dated = text.str.replace(_DATE_WITHOUT_YEAR, rf"\1/\2/{year}\3", regex=True)
    dated = dated.where(text.str.match(_DATE_WITHOUT_YEAR), "")  # A cell that has a year of its own is refused.
    return [_past_new_year(moments, episodes, n_days * _DAY) for moments in _dates(dated)]


def _past_new_year(moments: pd.Series, episodes: np.ndarray, year: pd.Timedelta) -> pd.Series:
    """Move the January to March of a run from October to March, and the like, into the next year.

    A run that covers a date twice stays as it is: it may be two runs of one year, so it is cut where it goes back.
    """
    runs = moments.groupby(episodes)
    has_wrapped = (runs.diff() < 31 * _DAY - year).groupby(episodes).cummax()
    is_under_a_year = runs.transform("last") < runs.transform("first")
    moved = moments.mask(has_wrapped & is_under_a_year, moments + year)
    is_out_of_order = (moved.groupby(episodes).diff() < pd.Timedelta(0)).groupby(episodes).transform("any")
    return moments.where(is_out_of_order, moved)


def _dates(text: pd.Series) -> list[pd.Series]:
    """In UTC, under each order of day, month and year that the column allows."""
    text = text.where(text.str.len() <= _LONGEST_TIME, "")
    is_end_of_day = text.str.contains(_END_OF_DAY)  # pandas does not know 24:00, which is 0:00 of the next day.
    text = text.mask(is_end_of_day, text.str.replace("24:00", "00:00", n=1))
    past_12, end = r"(?:1[3-9]|[23]\d)", r"[-./ ]+\d"
    orders = [{"dayfirst": False}]
    if text.str.match(rf"\d\d?{end}").any():
        orders = [] if text.str.match(past_12 + end).any() else orders
        orders += [] if orders and text.str.match(rf"\d\d?[-./ ]+{past_12}{end}").any() else [{"dayfirst": True}]
        orders += [{"dayfirst": False, "yearfirst": True}] * bool(text.str.match(r"\d\d-\d\d-\d\d\b").all())
    readings = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They advise on arguments that are not the caller's.
        for order in orders:
            guesses = (guess_datetime_format(cell, order["dayfirst"]) for cell in text.iloc[:: 1 + len(text) // 10])
            usual = None if "yearfirst" in order else next(filter(None, guesses), None)
            moments = pd.to_datetime(text, format=usual or "mixed", errors="coerce", utc=True, **order)
            if usual and moments.isna().any():  # Cell by cell is far slower, so it is for those that are left.
                rest = pd.to_datetime(text.where(moments.isna()), format="mixed", errors="coerce", utc=True, **order)
                moments = moments.dt.as_unit(rest.dt.unit if rest.dt.unit == "ns" else moments.dt.unit).fillna(rest)
            readings.append(moments.mask(is_end_of_day, moments + _DAY))
    return readings
