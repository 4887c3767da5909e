"""A table's cells as numbers, and actions as cells. A cell that will not do is named."""

import copy
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from sb3_ext.datasets.tables.files import TEXT, Table
from sb3_ext.datasets.tables.layout import Column, Label, as_label, as_name, plain, plain_label, split, width
from sb3_ext.utils import system_memory

MAX_CATEGORIES = 1000
_FLAGS = (("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))
_WORDS = {word: float(value) for pair in _FLAGS for value, word in enumerate(pair)}
_DECIMAL_COMMA = r"[-+]?(?:\d*|\d{1,3}(?:[. ']\d{3})+),\d+(?:[eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d+)?"
_ACCOUNTANTS_MINUS = r"^\(([\d.,]+)\)$|^([\d.,]+)-$"
_TWO_WAYS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # A thousand in one country, and a little over 1 in the next.
# Such a cell is a number that went wrong, as in "12 kg", "$5" or "#DIV/0!", sooner than a category.
_LIKE_A_NUMBER = r"(?i)[^\pL\d]*\d|#.*[!?]$|#n/a$|[-+]?(?:nan|inf)$"


def _text(column: pd.Series) -> pd.Series:
    return column.astype(TEXT).str.strip().fillna("")


def _is_vector(cell: object) -> bool:
    return isinstance(cell, list | tuple | np.ndarray) or (isinstance(cell, str) and len(_vector(cell)) > 0)


def _vector(cell: object) -> np.ndarray:
    """Empty if it is none. In text it is as Python or NumPy prints it."""
    if isinstance(cell, str):
        ends = (cell := cell.strip())[:1] + cell[-1:]
        inside = cell[1:-1] if ends == "[]" or (ends == "()" and ", " in cell) else ""  # (3.5) is a loss.
        cell = inside.split("," if "," in inside else None)
    with suppress(ValueError, TypeError):
        return np.asarray(cell, float).ravel()
    return np.zeros(0)


class Cells:
    """
    :param numeric: The columns that show whether the table has decimal commas.
    """

    def __init__(self, table: Table, numeric: Collection[Hashable]):
        self.columns, self.is_text, self.separator = table
        self.has_decimal_commas = False
        for column in map(self.columns.__getitem__, numeric):
            if isinstance(next(iter(column.dropna()), None), str):
                text = _text(column)
                is_unclear = text.str.fullmatch(_TWO_WAYS) & (self.separator != ";")
                self.has_decimal_commas |= bool((text.str.fullmatch(_DECIMAL_COMMA) & ~is_unclear).any())

    @property
    def index(self) -> pd.Index:
        return next(iter(self.columns.values())).index

    def take(self, rows: np.ndarray) -> "Cells":
        (some := copy.copy(self)).columns = {name: column.iloc[rows] for name, column in self.columns.items()}
        return some

    def refuse(self, name: Hashable, is_wrong: np.ndarray | pd.Series, needed: str, advice: str = "") -> None:
        for index in np.flatnonzero(is_wrong)[:1]:
            cell = self.columns[name].iloc[index]
            holds = "is blank or NaN" if pd.isna(cell) is True or not str(cell).strip() else f"holds {str(cell)!r:.100}"
            raise ValueError(f"row {self.index[index]}, column `{name}` {holds} where {needed} is needed{advice}")

    # ---- What a column holds

    def describe(
        self, name: Hashable, is_action: bool, is_declared: bool, order: Sequence[object] | None = None
    ) -> Column:
        """
        :param is_declared: Whether it is categories whatever it looks like. Case then counts.
        :param order: Its categories, if the user gave them.
        """
        column, saved = self.columns[name], as_name(name)
        if order is None and isinstance(column.dtype, pd.CategoricalDtype):
            order = list((column if is_action else column.cat.remove_unused_categories()).cat.categories)
        if order is not None:
            labels = [as_label(each, reads_numerals=False) for each in order]
        elif _is_vector(first := column.iloc[0]):
            self.refuse(name, np.array([not len(_vector(first))]), "a vector of numbers")
            return Column(saved, "vector", len(_vector(first)))
        elif not is_declared and column.dtype.kind != "b" and np.isfinite(self.any_numbers(name)).all():
            return Column(saved, "number")
        else:
            counts = (text := _text(column)).value_counts()
            keys = set(map(plain, counts.index[: MAX_CATEGORIES + 1]))
            pair = next((pair for pair in _FLAGS if keys <= {*pair, *(() if is_action or is_declared else "01")}), None)
            if pair and not is_action and not is_declared:
                return Column(saved, "flag")
            if not is_declared and (column.dtype.kind == "f" or text.str.match(_LIKE_A_NUMBER).any()):
                self.numbers(name, f". If these are categories, pass `categories=[{name!r}]`." * all(text != ""))
            self.refuse(name, text == "", "a category")
            if len(counts) > MAX_CATEGORIES:
                raise ValueError(
                    f"column `{name}` has {len(counts):,} categories, past the limit of {MAX_CATEGORIES:,}"
                )
            labels = self._labels(column, is_declared, pair)
        return Column(saved, "label", 1, labels) if is_action else Column(saved, "category", len(labels), labels)

    def _labels(self, column: pd.Series, is_exact: bool, pair: tuple[str, str] | None) -> list[Label]:
        """In order, each in its commonest spelling."""
        spellings: dict[str, Label] = {}
        for cell in column.value_counts().index:
            key = as_label(cell)
            spellings.setdefault(str(key) if is_exact and not pair else plain_label(key), as_label(cell, self.is_text))
        if pair:  # Both, even if one was never logged.
            return [False, True] if pair == _FLAGS[0] else [spellings.get(word, word) for word in pair]
        return sorted(spellings.values(), key=lambda each: (plain(each), each) if isinstance(each, str) else ("", each))

    def has_no_order(self, name: Hashable, column: Column) -> bool:
        """Whether only the alphabet has put its labels in order."""
        is_flag = tuple(map(plain, column.labels)) in _FLAGS
        is_given = isinstance(self.columns[name].dtype, pd.CategoricalDtype)
        return not is_flag and not is_given and any(isinstance(label, str) for label in column.labels)

    # ---- Its numbers

    def encoded(self, name: Hashable, column: Column) -> np.ndarray:
        """``(rows, column.size)``."""
        if column.kind in ("number", "flag"):
            return (self.numbers(name) if column.kind == "number" else self.flags(name))[:, None]
        if column.kind == "vector":
            vectors = list(map(_vector, self.columns[name]))
            is_wrong = [len(each) != column.size or not np.isfinite(each).all() for each in vectors]
            self.refuse(name, np.array(is_wrong), f"a vector of {column.size} numbers")
            return np.reshape(vectors, (-1, column.size))
        found, distinct = pd.factorize(self.columns[name].astype(TEXT))
        codes = np.append(column.codes(distinct), -1)[found]
        self.refuse(name, codes < 0, f"one of {list(column.labels)!s:.1000}")
        return codes[:, None] if column.kind == "label" else codes[:, None] == np.arange(column.size)

    def matrix(self, names: Sequence[Hashable], columns: Sequence[Column]) -> np.ndarray:
        if 24 * len(self.index) * width(columns) > system_memory.available_bytes():  # With the copies that follow.
            raise ValueError(f"{len(self.index):,} rows of {width(columns):,} entries do not fit in the free memory")
        return np.concatenate(list(map(self.encoded, names, columns)), axis=1, dtype=float)

    def any_numbers(self, name: Hashable) -> np.ndarray:
        """NaN where a cell holds none."""
        column = self.columns[name]
        if column.dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan)
        text = _text(column)
        with suppress(ValueError):  # Far quicker, for a column that is clean.
            if not self.has_decimal_commas:
                return text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        if text.str.contains(r"[^ -~]").any():
            text = text.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
        text = text.str.replace(_ACCOUNTANTS_MINUS, r"-\1\2", regex=True)
        if self.has_decimal_commas:
            text = text.str.replace(",", "\0").str.replace(".", ",").str.replace("\0", ".")
        is_grouped = text.str.fullmatch(_THOUSANDS)
        if (is_grouped & ~text.str.fullmatch(_TWO_WAYS)).any():
            text = text.mask(is_grouped, text.str.replace("[, ']", "", regex=True))
        return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)

    def numbers(self, name: Hashable, advice: str = "") -> np.ndarray:
        values, point = self.any_numbers(name), "comma, as in other cells," if self.has_decimal_commas else "point"
        self.refuse(name, ~np.isfinite(values), f"a number with a decimal {point} and no thousands separator", advice)
        if self.separator not in ("", ",") and not self.has_decimal_commas:  # There, 1.234 may be a thousand.
            text = _text(self.columns[name])
            is_unclear, is_small = text.str.fullmatch(_TWO_WAYS), text.str.fullmatch(r"[-+]?\d{1,3}")
            # Three decimals throughout are usual enough, except where semicolons are.
            if (is_unclear | is_small).all() and (self.separator == ";" or is_small.any()):
                self.refuse(name, is_unclear, "a number that cannot be read two ways")
        return values

    def flags(self, name: Hashable) -> np.ndarray:
        values = self.any_numbers(name)
        if np.isnan(values).any():
            words = _text(self.columns[name]).str.lower().map(_WORDS).to_numpy(float, na_value=np.nan)
            values = np.where(np.isnan(values), words, values)
        self.refuse(name, (values != 0) & (values != 1), "true or false, yes or no, or 1 or 0")
        return values == 1

    def rewards(self, name: Hashable) -> np.ndarray:
        """Yes and no, as for a sale, are 1 and 0."""
        column = self.columns[name]
        is_flag = column.dtype.kind not in "biuf" and _text(column).str.lower().isin(_WORDS).all()
        return self.flags(name).astype(float) if is_flag else self.numbers(name)

    def groups(self, name: Hashable, in_order: bool) -> np.ndarray:
        """A number for each label, in the order of their first rows or, with ``in_order``, of the labels."""
        self.refuse(name, (text := _text(self.columns[name])) == "", "a label")
        codes, labels = pd.factorize(text.to_numpy(object))
        is_lone, typed = np.bincount(codes) == 1, pd.Index([plain(label).rstrip(".") for label in labels], object)
        self.refuse(name, (is_lone & typed.isin(typed[~is_lone]))[codes], "the spelling of its episode's other rows")
        order = np.lexsort((labels, pd.to_numeric(labels, errors="coerce"))) if in_order else np.arange(len(labels))
        return order.argsort()[codes]


def as_frame(actions: np.ndarray, columns: Sequence[Column], index: pd.Index) -> pd.DataFrame:
    cells: dict[Hashable, object] = {}
    for column, part in zip(columns, split(actions.reshape(-1, width(columns)), columns), strict=True):
        if column.labels:
            cells[column.name] = pd.Series(column.labels).array[part[:, 0].astype(int)]
        else:
            cells[column.name] = list(part) if column.kind == "vector" else part[:, 0]
    return pd.DataFrame(cells, index)
