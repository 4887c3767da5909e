"""Dates and times as spreadsheets and loggers write them."""

import pandas as pd

_CLOCK = r"^(?P<date>.*?)[ T,]*(?:(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))? ?(?P<half>[AaPp][Mm])?)?$"
_DAY_AND_MONTH = ("%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d")
_DATES = ["%Y %m %d", *(f"{start} {year}" for start in _DAY_AND_MONTH for year in ("%Y", "%y"))]


def readings(text: pd.Series) -> list[pd.Series]:
    """The moments under each order of day, month and year. Those that do not fit it are missing."""
    if text[:1].str.match(r"\d{4}\D").all():
        moments = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if moments.notna().all():
            return [moments]
    parts = text.str.extract(_CLOCK)
    hours, half = parts.h.astype(float).fillna(0), parts.half.fillna("").str.lower()
    hours = hours.where(half == "", hours % 12 + 12 * (half == "pm"))
    seconds = parts.s.fillna("0").str.replace(",", ".").astype(float)
    clock = pd.to_timedelta(3600 * hours + 60 * parts.m.astype(float).fillna(0) + seconds, "s")
    if (parts.date == "").all():
        if not clock.is_monotonic_increasing and clock.max() - clock.min() > pd.Timedelta(hours=12):
            raise ValueError("the times in `time` have no dates, and may run past midnight: add the dates")
        return [clock.where(parts.h.notna())]
    codes, dates = pd.factorize(parts.date.fillna(""))
    formats = [*_DATES, *["%y %m %d"] * ("-" in dates[0])]
    days = (
        pd.to_datetime(dates.str.replace(r"[-./, ]+", " ", regex=True), format=each, errors="coerce")
        for each in formats
    )
    return [clock + each[codes] for each in days if each.notna().any()] or [pd.Series(pd.NaT, text.index)]
