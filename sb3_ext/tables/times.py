"""Which row follows which, by their times."""

import re
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sb3_ext.tables.cells import Cells
from sb3_ext.tables.files import TEXT

_LONGEST_TIME, _HALF_A_DAY = 64, 12 * 3600
# By default, a gap is longer than the usual step by this share of it, and by this many times the steps' spread.
_LATE, _SPREADS = 0.5, 10
# Rows are as they were written if at most this share go back. A step is regular within this share of the usual.
_FEW = 0.2


class Chain(NamedTuple):
    order: np.ndarray  # The rows, by episode and time.
    goes_on: np.ndarray  # For each of those but the last, whether the next one follows from it.
    max_gap: float | None = None


def sequence(cells: Cells, name: Hashable, episodes: np.ndarray, max_gap: float | pd.Timedelta | None) -> Chain:
    """Without the ``name`` of a column of times, each episode's rows are in order already."""
    if name is None or not len(episodes):
        order = np.argsort(episodes, kind="stable")
        return Chain(order, np.diff(episodes[order]) == 0)
    readings, is_clock = _readings(cells, name)
    if isinstance(max_gap, pd.Timedelta):
        if not is_clock:
            raise ValueError(f"column `{name}` holds numbers, so `max_gap` must be a number in its units")
        max_gap = max_gap.total_seconds()
    found = [_sequence(cells, name, times, episodes, max_gap) for times in readings]
    for other in found[1:]:
        is_unclear = found[0].order.argsort() != other.order.argsort()
        cells.refuse(name, is_unclear, "a date that cannot be read two ways, such as 2024-12-31,")
    # With day and month the wrong way round, each midnight would be a gap of a month.
    return max(found, key=lambda each: np.count_nonzero(each.goes_on))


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
    return Chain(order, goes_on & (steps <= max_gap * (1 + 1e-6)), float(max_gap))


def _irregular(steps: np.ndarray) -> float:
    usual = np.quantile(steps, 0.5, method="lower")
    return float(np.mean((abs(steps - usual) > _FEW * usual) | (steps <= 0)))


def _has_no_dates(column: pd.Series) -> bool:
    return bool(column[:1].astype(TEXT).str.match(r"\s*\d\d?:").all())


def _readings(cells: Cells, name: Hashable) -> tuple[list[np.ndarray], bool]:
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
        readings = _dates(column.astype(TEXT).str.strip().str.upper().fillna(""))
    cells.refuse(name, min((each.isna() for each in readings), key=np.count_nonzero), "a number or a time")
    return [(each - each.min()).dt.total_seconds().to_numpy(float) for each in readings if each.notna().all()], True


def _compact_dates(column: pd.Series) -> pd.Series | None:
    """Such as 20240131 or 202401310815. As numbers, they would jump at each month's or hour's end."""
    if not re.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?", first := str(column.iloc[0]).strip()):
        return None
    text = column.astype(TEXT).str.strip()
    moments = pd.to_datetime(text, format="%Y%m%d%H%M%S"[: len(first) - 2], errors="coerce")
    return moments if moments.notna().all() else None


def _dates(text: pd.Series) -> list[pd.Series]:
    """In UTC, under each order of day, month and year that the column allows."""
    text = text.where(text.str.len() <= _LONGEST_TIME, "")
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
            readings.append(moments)
    return readings
