"""The named columns of a DataFrame or a file, as arrays. A cell that will not do is named."""

import csv
import os
import warnings
from collections.abc import Hashable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_ext._checks import nearest
from sb3_ext.offline import times

_SEPARATORS = ",;\t|"
_LINES_TO_HEADER, _LONGEST_LINE = 50, 100_000
_SAMPLE, _THOUSANDS_POINT = 10_000, r"[-+]?(?:\d{1,3}|[1-9]\d{0,2}\.\d{3})"
_WORDS = dict.fromkeys(["true", "yes", "y", "t"], "1") | dict.fromkeys(["false", "no", "n", "f"], "0")
_DECIMAL_COMMA, _THOUSANDS = r"\s*[-+]?\d*,\d+(?:[eE][-+]?\d+)?\s*", r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*"


def _plain(name: object) -> str:
    return " ".join(str(name).replace("_", " ").split()).casefold()


def _position(name: Hashable, header: Sequence[Hashable]) -> int:
    """Case and spaces count only where they tell two columns apart."""
    found = [index for index, each in enumerate(header) if each == name]
    found = found or [index for index, each in enumerate(header) if _plain(each) == _plain(name)]
    if len(found) > 1:
        raise ValueError(f"it has {len(found)} columns named `{name}`")
    if not found:
        known = [str(each) for each in header]
        raise ValueError(f"it has no column `{name}`, only {known!s:.1000}.{nearest(str(name), known)}")
    return found[0]


def _header(path: Path, names: Sequence[Hashable]) -> tuple[int, str, list[str]]:
    """The first line that holds most of the names, its separator, and its cells."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(iter(lambda: file.readline(_LONGEST_LINE), ""), _LINES_TO_HEADER))
    wanted = set(map(_plain, names))
    readings = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines or [""])
        for separator in _SEPARATORS
    ]
    return max(readings, key=lambda reading: (len(wanted.intersection(map(_plain, reading[2]))), len(reading[2]) > 1))


class Cells:
    """A row is known by its label in a DataFrame, and in a text file by its number in a spreadsheet.

    :param labels: The column among ``names`` that is never read as numbers.
    """

    def __init__(self, source: object, names: Sequence[Hashable], labels: Hashable | None):
        self.has_decimal_commas = False
        if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".parquet", ".pq"):
            source = pd.read_parquet(Path(source).expanduser())
        if isinstance(source, pd.DataFrame):
            frame = source.reset_index() if set(source.index.names) & set(names) - set(source.columns) else source
            self.positions = {name: _position(name, list(frame.columns)) for name in names}
        elif isinstance(source, str | os.PathLike):
            frame = self._read_text(Path(source).expanduser(), names, labels)
        else:
            raise ValueError(f"it must be a DataFrame or a path, not {type(source).__name__}")
        self.frame = frame.dropna(how="all")

    def _read_text(self, path: Path, names: Sequence[Hashable], labels: Hashable | None) -> pd.DataFrame:
        line, separator, header = _header(path, names)
        self.positions = {name: _position(name, header) for name in names}
        options = {"sep": separator, "names": range(len(header)), "index_col": False}
        options.update(skip_blank_lines=False, skipinitialspace=True, keep_default_na=False, na_values=[""])
        options.update(low_memory=False, dtype=None if labels is None else {self.positions[labels]: str})

        def parse(**more: object) -> pd.DataFrame:
            with path.open(encoding="utf-8-sig") as file, warnings.catch_warnings():
                for _ in range(line + 1):  # pandas would skip records, which a title's line breaks do not end.
                    file.readline(_LONGEST_LINE)
                warnings.simplefilter("error", pd.errors.ParserWarning)
                try:
                    return pd.read_csv(file, **{**options, **more}).rename(lambda row: row + line + 2)
                except pd.errors.ParserWarning:
                    raise ValueError("its rows have more cells than its header") from None

        frame, numeric = parse(), [name for name in names if name != labels]
        for position in map(self.positions.get, numeric):
            if not self.has_decimal_commas and not pd.api.types.is_numeric_dtype(frame[position]):
                text = pd.Series(frame[position].dropna().unique()).astype(str)
                # Without semicolons, 1,234 alone could be a thousand.
                is_unclear = text.str.fullmatch(_THOUSANDS) & (separator != ";")
                self.has_decimal_commas = bool((text.str.fullmatch(_DECIMAL_COMMA) & ~is_unclear).any())
        if separator == ";" and not self.has_decimal_commas:  # Where semicolons are usual, 1.234 is a thousand.
            self.frame = parse(dtype=str, nrows=_SAMPLE)
            for name in numeric:
                cells = self.column(name).fillna("0").str.strip()
                if cells.str.fullmatch(_THOUSANDS_POINT).all():
                    self.refuse(name, cells.str.contains(".", regex=False), "a number that cannot be read two ways")
        return parse(decimal=",") if self.has_decimal_commas else frame

    def column(self, name: Hashable) -> pd.Series:
        return self.frame.iloc[:, self.positions[name]]

    def refuse(self, name: Hashable, is_wrong: np.ndarray | pd.Series, needed: str) -> None:
        for index in np.flatnonzero(is_wrong)[:1]:
            value = self.column(name).iloc[index]
            holds = "is blank or NaN" if pd.isna(value) else f"holds {str(value)!r:.100}"
            raise ValueError(f"row {self.frame.index[index]}, column `{name}` {holds} where {needed} is needed")

    def numbers(self, name: Hashable, is_used: bool | np.ndarray = True, is_flag: bool = False) -> np.ndarray:
        """A cell that is not used is NaN unless it holds a number. Yes and no are 1 and 0 where there is no other."""
        column = self.column(name)
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(float, na_value=np.nan)
        else:
            codes, distinct = pd.factorize(column, use_na_sentinel=False)
            text = pd.Series(np.asarray(distinct, object)).astype(str).str.strip().str.lower()
            if is_flag or text[pd.notna(distinct)].isin([*_WORDS, "0", "1"]).all():
                text = text.replace(_WORDS)
            text = text.str.translate(str.maketrans(",.", ".,")) if self.has_decimal_commas else text
            values = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)[codes]
        point = "comma, as in other cells," if self.has_decimal_commas else "point"
        self.refuse(name, is_used & ~np.isfinite(values), f"a number with a decimal {point} and no thousands separator")
        return values

    def flags(self, name: Hashable, is_used: bool | np.ndarray = True) -> np.ndarray:
        values = self.numbers(name, is_used=False, is_flag=True)
        self.refuse(name, is_used & (values != 0) & (values != 1), "true or false, yes or no, or 1 or 0")
        return values == 1

    def groups(self, name: Hashable, in_order: bool) -> np.ndarray:
        """A number for each label, in the order of their first rows or, with ``in_order``, of the labels."""
        self.refuse(name, self.column(name).isna(), "a label")
        codes, distinct = pd.factorize(self.column(name))
        merged, labels = pd.factorize(distinct.astype(str).str.strip())
        order = np.lexsort((labels, pd.to_numeric(labels, errors="coerce"))) if in_order else np.arange(len(labels))
        return order.argsort()[merged][codes]

    def ranks(self, name: Hashable) -> np.ndarray:
        """The order of numbers, or of dates and times."""
        column = self.column(name)
        if column.dtype.kind in "iumM":  # Exact, where floats would round nanoseconds away.
            readings = [column]
        elif (
            column.dtype.kind == "f" or pd.to_numeric(column[:1].replace(",", ".", regex=True), "coerce").notna().all()
        ):
            readings = [pd.Series(self.numbers(name))]
        else:
            readings = times.readings(column.astype(str).str.strip())
        self.refuse(name, min((each.isna() for each in readings), key=np.count_nonzero), "a number or a time")
        first, *others = (pd.factorize(each, sort=True)[0] for each in readings if each.notna().all())
        for other in others:
            self.refuse(name, first != other, "a date that cannot be read two ways, such as 2024-12-31,")
        return first
