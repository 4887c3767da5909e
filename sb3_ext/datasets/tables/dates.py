"""Parsing a table's column of times, which may hold numbers, dates or times of day.

A date such as 01/02/2024 can be read in more than one way. So the functions here return a list of *interpretations*,
one for each order of day, month and year that the whole column allows. ``times.py`` chooses among them.
"""

import re
import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from sb3_ext.datasets.tables.cells import Cells
from sb3_ext.datasets.tables.files import TEXT

# A longer cell is no time, and is kept from the slow parser.
_MAX_TIME_CHARACTERS = 64
# About this many cells, spread over the column, are tried for the format of its dates.
_N_FORMAT_GUESSES = 10
_DAY = pd.Timedelta(days=1)

_END_OF_DAY = r"(?:^|[\sT])24:00(?::00)?(?:[.,]0+)?(?:$|[\sZ+-])"
_DATE_WITHOUT_YEAR = r"^(\d\d?)[-./](\d\d?)\.?(\s+\d\d?:|$)"
_LEAP_DAY = r"(0?2[-./]29|29[-./]0?2)\b"
_COMPACT_DATE = r"(19|20)\d{6}(\d{4}|\d{6})?"
_FITS_IN_INT64 = r"1?\d{1,18}"

# The orders of a date's fields, as keywords of `pd.to_datetime`.
_MONTH_FIRST = {"dayfirst": False}
_DAY_FIRST = {"dayfirst": True}
_YEAR_FIRST = {"dayfirst": False, "yearfirst": True}


def parse_times(cells: Cells, name: Hashable, episodes: np.ndarray) -> tuple[list[np.ndarray], bool]:
    """Read a column of times, as floats ``(N,)`` that count from the earliest.

    :param episodes: Each row's episode number, ``(N,)``.
    :return: An array for each interpretation under which every cell is valid, and whether the column holds dates or
        times of day. If so, the unit is seconds, and otherwise the column's own.
    """
    column = cells.columns[name]
    if column.dtype.kind in "mM":  # pandas' own timedelta or datetime.
        interpretations = [column]
    elif (compact_dates := _parse_compact_dates(column)) is not None:
        interpretations = [compact_dates]
    elif _starts_with_number(cells, name):
        return [_parse_numbers(cells, name)], False
    else:
        text = column.astype(TEXT).str.strip().str.upper().fillna("")
        if re.match(_DATE_WITHOUT_YEAR, text.iloc[0]):
            interpretations = _parse_dates_without_year(text, episodes)
        else:
            interpretations = _parse_dates(text)

    fewest_unreadable = min((moments.isna() for moments in interpretations), key=np.count_nonzero)
    cells.refuse(name, fewest_unreadable, "a number or a time")
    valid = [moments for moments in interpretations if moments.notna().all()]
    return [(moments - moments.min()).dt.total_seconds().to_numpy(float) for moments in valid], True


def has_only_times_of_day(column: pd.Series) -> bool:
    """Tell whether a column holds times such as 23:59 with no date, judging by its first cell."""
    return bool(column[:1].astype(TEXT).str.match(r"\s*\d\d?:").all())


def _starts_with_number(cells: Cells, name: Hashable) -> bool:
    first_row = cells.take(np.arange(1))
    return bool(np.isfinite(first_row.numbers_or_nan(name)).all())


def _parse_numbers(cells: Cells, name: Hashable) -> np.ndarray:
    """Read plain numbers, less the smallest."""
    values = cells.numbers(name)
    text = cells.columns[name].astype(TEXT).str.strip()
    if text.str.fullmatch(_FITS_IN_INT64).all():  # Subtract as integers: floats would round nanoseconds away.
        values = text.astype("int64[pyarrow]").to_numpy()
    return (values - values.min()).astype(float)


def _parse_compact_dates(column: pd.Series) -> pd.Series | None:
    """Read dates such as 20240131 or 202401310815, or return None if the column holds anything else.

    Taken as numbers, they would jump at the end of each month or hour.
    """
    first_cell = str(column.iloc[0]).strip()
    if not re.fullmatch(_COMPACT_DATE, first_cell):
        return None
    text = column.astype(TEXT).str.strip()
    is_end_of_day = text.str.fullmatch(r"\d{8}240+").fillna(False)
    text = text.mask(is_end_of_day, text.str.slice_replace(8, 10, "00"))  # The hour, from 24 to 00.
    date_format = "%Y%m%d%H%M%S"[: len(first_cell) - 2]  # Each field is two digits long, but the year four.
    moments = pd.to_datetime(text, format=date_format, errors="coerce")
    if moments.isna().any():
        return None
    return moments.mask(is_end_of_day, moments + _DAY)


def _parse_dates_without_year(text: pd.Series, episodes: np.ndarray) -> list[pd.Series]:
    """Read times such as EnergyPlus's ``07/31  24:00:00``. Their year is a leap year only if they have 29 February."""
    is_leap_year = text.str.match(_LEAP_DAY).any()
    year = 2000 if is_leap_year else 2001
    year_length = (366 if is_leap_year else 365) * _DAY
    dated = text.str.replace(_DATE_WITHOUT_YEAR, rf"\1/\2/{year}\3", regex=True)
    dated = dated.where(text.str.match(_DATE_WITHOUT_YEAR), "")  # A cell that has a year of its own is refused.
    return [_continue_past_new_year(moments, episodes, year_length) for moments in _parse_dates(dated)]


def _continue_past_new_year(moments: pd.Series, episodes: np.ndarray, year_length: pd.Timedelta) -> pd.Series:
    """Move the dates after an episode's New Year into the next year, as January to March in a run from October.

    An episode that covers a date twice stays as it is. It may be two runs in one year, so it is cut where it goes back.
    """
    by_episode = moments.groupby(episodes)
    is_new_year = by_episode.diff() < 31 * _DAY - year_length  # The date jumps back by over eleven months.
    is_after_new_year = is_new_year.groupby(episodes).cummax()
    is_under_a_year = by_episode.transform("last") < by_episode.transform("first")
    moved = moments.mask(is_after_new_year & is_under_a_year, moments + year_length)

    goes_back = moved.groupby(episodes).diff() < pd.Timedelta(0)
    is_episode_out_of_order = goes_back.groupby(episodes).transform("any")
    return moments.where(is_episode_out_of_order, moved)


def _parse_dates(text: pd.Series) -> list[pd.Series]:
    """Read dates and times in UTC, under each order of fields that the column allows. An unreadable cell is NaT."""
    text = text.where(text.str.len() <= _MAX_TIME_CHARACTERS, "")
    is_end_of_day = text.str.contains(_END_OF_DAY)  # pandas does not know 24:00, which is 0:00 of the next day.
    text = text.mask(is_end_of_day, text.str.replace("24:00", "00:00", n=1))
    interpretations = []
    for field_order in _possible_field_orders(text):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # pandas' warnings advise on arguments that the user cannot pass.
            moments = _to_datetime(text, field_order)
            interpretations.append(moments.mask(is_end_of_day, moments + _DAY))
    return interpretations


def _possible_field_orders(text: pd.Series) -> list[dict[str, bool]]:
    """List the orders of day, month and year that these dates may have. A field above 12 cannot be the month."""
    field = r"\d\d?"
    field_above_12 = r"(?:1[3-9]|[23]\d)"
    separator = r"[-./ ]+"
    if not text.str.match(rf"{field}{separator}\d").any():  # As in 2024-01-31 or 23:59, which have one meaning.
        return [_MONTH_FIRST]

    if text.str.match(rf"{field_above_12}{separator}\d").any():
        orders = [_DAY_FIRST]
    elif text.str.match(rf"{field}{separator}{field_above_12}{separator}\d").any():
        orders = [_MONTH_FIRST]
    else:
        orders = [_MONTH_FIRST, _DAY_FIRST]
    if text.str.match(r"\d\d-\d\d-\d\d\b").all():
        orders.append(_YEAR_FIRST)
    return orders


def _to_datetime(text: pd.Series, field_order: dict[str, bool]) -> pd.Series:
    """Parse by the column's usual format. Only the cells that do not fit it are parsed singly, which is far slower."""
    usual_format = None if field_order == _YEAR_FIRST else _guess_format(text, field_order["dayfirst"])
    moments = pd.to_datetime(text, format=usual_format or "mixed", errors="coerce", utc=True, **field_order)
    if not usual_format or moments.notna().all():
        return moments
    others = pd.to_datetime(text.where(moments.isna()), format="mixed", errors="coerce", utc=True, **field_order)
    if others.dt.unit == "ns":
        moments = moments.dt.as_unit("ns")
    return moments.fillna(others)


def _guess_format(text: pd.Series, is_day_first: bool) -> str | None:
    """Return the format of the first sampled cell for which pandas can tell one."""
    for cell in text.iloc[:: 1 + len(text) // _N_FORMAT_GUESSES]:
        date_format = guess_datetime_format(cell, is_day_first)
        if date_format:
            return date_format
    return None
