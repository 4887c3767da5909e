"""Converting a table's cells to numbers, and actions back to cells.

``Cells.describe`` decides what a column holds, and ``Cells.matrix`` encodes columns by such descriptions. Numbers may
be written as in any usual locale. A cell that is unreadable or ambiguous is never guessed at: the error names its row
and column.
"""

import copy
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from sb3_ext.datasets.tables.files import TEXT, Table
from sb3_ext.datasets.tables.layout import (
    NO_LABEL,
    Column,
    ColumnRoles,
    Label,
    as_label,
    as_name,
    label_key,
    name_key,
    split_by_column,
    total_size,
)
from sb3_ext.utils import system_memory

# The most distinct values in a column of text. Each takes an entry of the one-hot observation.
MAX_CATEGORIES = 1000
# The RAM that one encoded entry needs: a float64, and two copies that are made of it later.
_BYTES_PER_ENTRY = 24

_FALSE_TRUE = ("false", "true")
# The pairs of words that stand for 0 and 1.
_FLAG_PAIRS = (_FALSE_TRUE, ("no", "yes"), ("n", "y"), ("f", "t"))
# As an action, this pair stands for 0 and 1 too.
_OFF_ON = ("off", "on")
_FLAG_VALUES = {word: float(value) for pair in _FLAG_PAIRS for value, word in enumerate(pair)}

# 3,5 or 1.234,5
_WITH_DECIMAL_COMMA = r"[-+]?(?:\d*|\d{1,3}(?:[. ']\d{3})+),\d+(?:[eE][-+]?\d+)?"
# 1,234,567.5 or 1 234 or 1'234
_WITH_THOUSANDS_SEPARATOR = r"[-+]?[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d+)?"
# (3.5) or 3.5-, which both mean -3.5
_WITH_ACCOUNTING_MINUS = r"^\(([\d.,]+)\)$|^([\d.,]+)-$"
# 1.234 or 1,234: over a thousand in one country, and a little over 1 in another
_AMBIGUOUS_NUMBER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_SHORT_INTEGER = r"[-+]?\d{1,3}"
_NOT_PRINTABLE_ASCII = r"[^ -~]"
# "12 kg", "$5" or "#DIV/0!": more likely a number that went wrong than a category
_BROKEN_NUMBER = r"(?i)[^\pL\d]*\d|#.*[!?]$|#n/a$|[-+]?(?:nan|inf)$"
# "#N/A", "#DIV/0!" or "NaN": how spreadsheets and programs write that a value is missing
_MISSING_VALUE = r"(?i)#.*[!?]|#n/a|nan"
# A column holds vectors if any of its first so many filled cells does.
_CELLS_THAT_SHOW_VECTORS = 10


class CellError(ValueError):
    """A cell cannot be used. ``row`` is its row's label, and ``column`` its column's name."""

    def __init__(self, message: str, row: Hashable = None, column: Hashable = None):
        super().__init__(message)
        self.row = row
        self.column = column


class Cells:
    """The requested columns of a table, with methods that read a column by its name.

    :param table: The columns as they came from the file or DataFrame.
    :param numeric: The names of the columns that may hold numbers. They decide whether the table has decimal commas.
    """

    def __init__(self, table: Table, numeric: Collection[Hashable]):
        self.columns = table.columns
        self.is_text = table.is_text
        self.separator = table.separator
        self.has_decimal_commas = any(self._shows_decimal_comma(name) for name in numeric)

    def _shows_decimal_comma(self, name: Hashable) -> bool:
        """Tell whether a column has a cell whose comma can only be a decimal comma."""
        column = self.columns[name]
        first_filled = next(iter(column.dropna()), None)
        if not isinstance(first_filled, str):
            return False
        text = _as_text(column[column.astype(TEXT).str.contains(",", regex=False, na=False)])
        # Semicolons separate the cells in locales with decimal commas, so "1,234" is not ambiguous there.
        is_ambiguous = text.str.fullmatch(_AMBIGUOUS_NUMBER) & (self.separator != ";")
        return bool((text.str.fullmatch(_WITH_DECIMAL_COMMA) & ~is_ambiguous).any())

    @property
    def index(self) -> pd.Index:
        """The labels of the rows: a DataFrame's index, or a file's row numbers."""
        any_column = next(iter(self.columns.values()))
        return any_column.index

    def take(self, rows: np.ndarray) -> "Cells":
        """Select rows, by their positions or by a boolean mask."""
        selected = copy.copy(self)
        selected.columns = {name: column.iloc[rows] for name, column in self.columns.items()}
        return selected

    def refuse(self, name: Hashable, is_wrong: np.ndarray | pd.Series, needed: str, advice: str = "") -> None:
        """Raise a ``ValueError`` that names the first wrong cell of a column, if there is any.

        :param is_wrong: A boolean for each row.
        :param needed: What the cell should hold, to complete "where ... is needed".
        :param advice: Added at the end of the message.
        """
        wrong_rows = np.flatnonzero(is_wrong)
        if len(wrong_rows) == 0:
            return
        row = wrong_rows[0]
        cell = self.columns[name].iloc[row]
        is_blank = pd.isna(cell) is True or not str(cell).strip()  # For a vector, `isna` gives an array.
        content = "is blank or NaN" if is_blank else f"holds {str(cell)!r:.100}"
        label = self.index[row]
        raise CellError(f"row {label}, column `{name}` {content} where {needed} is needed{advice}", label, name)

    # ---- Finding holes. Each method gives a boolean for each row.

    def blanks(self, name: Hashable) -> np.ndarray:
        """Mark the cells that are blank, or hold a code for a missing value."""
        text = _as_text(self.columns[name])
        return ((text == "") | text.str.fullmatch(_MISSING_VALUE)).to_numpy(bool)

    def lacks_digits(self, name: Hashable) -> np.ndarray:
        """Mark the cells that can be neither a number nor a time."""
        return self.blanks(name) | ~_as_text(self.columns[name]).str.contains(r"\d").to_numpy(bool)

    def unreadable(self, name: Hashable, is_declared: bool, order: Sequence[object] | None) -> np.ndarray:
        """Mark the cells that do not hold what most of their column does. The arguments are those of ``describe``."""
        column = self.columns[name]
        if order is not None:
            return self._codes_or_no_label(name, self.describe(name, False, is_declared, order)) == NO_LABEL
        if any(map(_is_vector, column.dropna().iloc[:_CELLS_THAT_SHOW_VECTORS])):
            vectors = [_parse_vector(cell) for cell in column]
            sizes = np.array([len(vector) if np.isfinite(vector).all() else 0 for vector in vectors])
            return sizes != np.bincount(sizes, weights=sizes > 0).argmax()

        is_blank = self.blanks(name)
        if is_declared or isinstance(column.dtype, pd.CategoricalDtype):
            return is_blank
        is_number = np.isfinite(self.numbers_or_nan(name))
        is_flag = np.isfinite(self.flags_or_nan(name))
        # Among words, "maybe" beside yes and no is one more category. Among numbers, any word is a hole.
        holds_numbers = is_number.sum() > np.count_nonzero(~is_blank) / 2
        if not holds_numbers:
            return is_blank
        return ~is_flag if is_flag[is_number].all() else ~is_number

    # ---- Deciding what a column holds

    def describe(
        self, name: Hashable, is_action: bool, is_declared: bool, order: Sequence[object] | None = None
    ) -> Column:
        """Decide whether a column holds numbers, vectors, flags or categories.

        :param is_action: Whether the column is part of the action, and not of the observation.
        :param is_declared: Whether the user named it in ``categories``. Then even numbers are categories, and
            case counts.
        :param order: Its categories in order, if the user gave them.
        """
        column = self.columns[name]
        if order is None and isinstance(column.dtype, pd.CategoricalDtype):
            # An action that was never logged is still possible, but an unused observation would only waste an entry.
            kept = column if is_action else column.cat.remove_unused_categories()
            order = list(kept.cat.categories)
        if order is not None:
            labels = [as_label(category, parse_numbers=False) for category in order]
            return _categorical_column(name, labels, is_action)

        first_cell = column.iloc[0]
        if _is_vector(first_cell):
            size = len(_parse_vector(first_cell))
            self.refuse(name, np.array([size == 0]), "a vector of numbers")
            return Column(as_name(name), "vector", size)
        if not is_declared and column.dtype.kind != "b" and np.isfinite(self.numbers_or_nan(name)).all():
            return Column(as_name(name), "number")
        return self._describe_words(name, is_action, is_declared)

    def _describe_words(self, name: Hashable, is_action: bool, is_declared: bool) -> Column:
        """Finish ``describe`` for a column that holds flags or categories."""
        column = self.columns[name]
        text = _as_text(column)
        values = text.value_counts().index
        may_be_flag = not is_action and not is_declared
        flag_pair = _flag_pair_of(values[: MAX_CATEGORIES + 1], allow_digits=may_be_flag)
        if flag_pair and may_be_flag:
            return Column(as_name(name), "flag")
        if is_action and not is_declared and set(map(name_key, values)) <= set(_OFF_ON):
            flag_pair = _OFF_ON

        is_blank = text == ""
        if not is_declared and (column.dtype.kind == "f" or text.str.match(_BROKEN_NUMBER).any()):
            # These were meant as numbers. Reading them as such raises an error that names the broken cell.
            advice = "" if is_blank.any() else f". If these are categories, pass `categories=[{name!r}]`."
            self.numbers(name, advice)
        self.refuse(name, is_blank, "a category")
        if len(values) > MAX_CATEGORIES:
            raise ValueError(
                f"column `{name}` has {len(values):,} categories, past the limit of {MAX_CATEGORIES:,}. "
                "Leave the column out, or merge its rare values."
            )
        return _categorical_column(name, self._labels(column, is_declared, flag_pair), is_action)

    def _labels(self, column: pd.Series, is_declared: bool, flag_pair: tuple[str, str] | None) -> list[Label]:
        """List a column's distinct labels in sorted order, each in its most common spelling."""
        spelling_counts = is_declared and not flag_pair
        spellings: dict[str, Label] = {}
        for cell in column.value_counts().index:  # The most common comes first.
            label = as_label(cell)
            key = str(label) if spelling_counts else label_key(label)
            spellings.setdefault(key, as_label(cell, parse_numbers=self.is_text))

        # A flag has both labels, even if only one was logged.
        if flag_pair == _FALSE_TRUE:
            return [False, True]
        if flag_pair:
            return [spellings.get(word, word) for word in flag_pair]
        return sorted(spellings.values(), key=_numbers_then_words)

    def is_alphabetical(self, name: Hashable, column: Column) -> bool:
        """Tell whether the labels that ``describe`` found are in no more meaningful order than the alphabet's."""
        words = tuple(map(name_key, column.labels))
        is_flag = words in _FLAG_PAIRS or (words == _OFF_ON and column.kind == "label")
        is_ordered_by_pandas = isinstance(self.columns[name].dtype, pd.CategoricalDtype)
        has_words = any(isinstance(label, str) for label in column.labels)
        return has_words and not is_flag and not is_ordered_by_pandas

    # ---- Encoding columns

    def matrix(self, names: Sequence[Hashable], columns: Sequence[Column]) -> np.ndarray:
        """Encode the named columns by their descriptions, side by side, as floats ``(N, total_size(columns))``."""
        n_rows = len(self.index)
        n_entries = total_size(columns)
        if _BYTES_PER_ENTRY * n_rows * n_entries > system_memory.available_bytes():
            raise ValueError(
                f"{n_rows:,} rows of {n_entries:,} entries do not fit in the free memory. "
                "Use fewer rows, columns or categories."
            )
        parts = [self._encode(name, column) for name, column in zip(names, columns, strict=True)]
        return np.concatenate(parts, axis=1, dtype=float)

    def _encode(self, name: Hashable, column: Column) -> np.ndarray:
        """Encode one column, as ``(N, column.size)``."""
        if column.kind == "number":
            return self.numbers(name)[:, None]
        if column.kind == "flag":
            return self.flags(name)[:, None]
        if column.kind == "vector":
            return self._vectors(name, column.size)
        codes = self._codes(name, column)[:, None]
        if column.kind == "label":
            return codes
        return codes == np.arange(column.size)  # One-hot.

    def _vectors(self, name: Hashable, size: int) -> np.ndarray:
        """Read a column of vectors, as ``(N, size)``."""
        vectors = [_parse_vector(cell) for cell in self.columns[name]]
        is_wrong = [len(vector) != size or not np.isfinite(vector).all() for vector in vectors]
        self.refuse(name, np.array(is_wrong), f"a vector of {size} numbers")
        return np.reshape(vectors, (-1, size))

    def _codes(self, name: Hashable, column: Column) -> np.ndarray:
        """Read each cell's index in ``column.labels``, as ``(N,)``."""
        codes = self._codes_or_no_label(name, column)
        self.refuse(name, codes == NO_LABEL, f"one of {list(column.labels)!s:.1000}")
        return codes

    def _codes_or_no_label(self, name: Hashable, column: Column) -> np.ndarray:
        # Each distinct value is looked up once. pandas gives a blank cell the index -1, which picks the appended code.
        value_of_row, distinct_values = pd.factorize(self.columns[name].astype(TEXT))
        return np.append(column.codes(distinct_values), NO_LABEL)[value_of_row]

    def numbers_or_nan(self, name: Hashable) -> np.ndarray:
        """Read a column as floats ``(N,)``, with NaN where a cell holds no number."""
        column = self.columns[name]
        if _is_numeric(column):
            return column.to_numpy(float, na_value=np.nan)
        text = _as_text(column)
        if not self.has_decimal_commas:
            with suppress(ValueError):  # Arrow's cast is far quicker, but fails unless every cell is a plain number.
                return text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        text = _in_python_notation(text, self.has_decimal_commas)
        return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)

    def numbers(self, name: Hashable, advice: str = "") -> np.ndarray:
        """Read a column as finite floats ``(N,)``, or raise an error that ends in ``advice``."""
        values = self.numbers_or_nan(name)
        mark = "comma, as in other cells," if self.has_decimal_commas else "point"
        self.refuse(name, ~np.isfinite(values), f"a number with a decimal {mark} and no thousands separator", advice)
        if self.separator not in ("", ",") and not self.has_decimal_commas:
            self._refuse_ambiguous_numbers(name)
        return values

    def _refuse_ambiguous_numbers(self, name: Hashable) -> None:
        """Refuse a column such as 980, 1.050, where the point may separate thousands.

        That can happen only in a file whose cells are not separated by commas.
        """
        text = _as_text(self.columns[name])
        is_ambiguous = text.str.fullmatch(_AMBIGUOUS_NUMBER)
        is_short_integer = text.str.fullmatch(_SHORT_INTEGER)
        may_be_integers = (is_ambiguous | is_short_integer).all()
        # Three decimals in every cell are common, so they raise no doubt, except in a file with semicolons.
        if may_be_integers and (self.separator == ";" or is_short_integer.any()):
            self.refuse(name, is_ambiguous, "a number that cannot be read two ways")

    def flags(self, name: Hashable) -> np.ndarray:
        """Read a column of true and false, yes and no, or 1 and 0, as booleans ``(N,)``."""
        values = self.flags_or_nan(name)
        self.refuse(name, np.isnan(values), "true or false, yes or no, or 1 or 0")
        return values == 1

    def flags_or_nan(self, name: Hashable) -> np.ndarray:
        """Read a column as 0 or 1 ``(N,)``, with NaN where a cell holds no flag."""
        values = self.numbers_or_nan(name)
        if np.isnan(values).any():
            words = _as_text(self.columns[name]).str.lower()
            values_of_words = words.map(_FLAG_VALUES).to_numpy(float, na_value=np.nan)
            values = np.where(np.isnan(values), values_of_words, values)
        return np.where((values == 0) | (values == 1), values, np.nan)

    def rewards(self, name: Hashable) -> np.ndarray:
        """Read a column of rewards as floats ``(N,)``. Yes and no, as for whether a sale was made, are 1 and 0."""
        column = self.columns[name]
        if not _is_numeric(column) and _as_text(column).str.lower().isin(_FLAG_VALUES).all():
            return self.flags(name).astype(float)
        return self.numbers(name)

    def episodes_by(self, roles: ColumnRoles) -> np.ndarray:
        """Give the number of each row's episode, ``(N,)``. Without a column for it, all rows are one episode."""
        if roles.episode is None:
            return np.zeros(len(self.index), int)
        return self.episode_numbers(roles.episode, sort_labels=roles.time is not None)

    def episode_numbers(self, name: Hashable, sort_labels: bool) -> np.ndarray:
        """Number the episodes from 0 by their labels in a column, and return each row's number ``(N,)``.

        :param sort_labels: Whether to number them in sorted order, and not in the order of their first rows.
        """
        text = _as_text(self.columns[name])
        self.refuse(name, text == "", "a label")
        codes, labels = pd.factorize(text.to_numpy(object))

        # A label on a single row that differs from a longer episode's only in case or spacing is a typing mistake.
        has_one_row = np.bincount(codes) == 1
        keys = pd.Index([name_key(label).rstrip(".") for label in labels], object)
        is_misspelt = has_one_row & keys.isin(keys[~has_one_row])
        self.refuse(name, is_misspelt[codes], "the spelling of its episode's other rows")

        if not sort_labels:
            return codes
        order = np.lexsort((labels, pd.to_numeric(labels, errors="coerce")))  # Numbers by value, then words.
        return order.argsort()[codes]


def actions_as_frame(actions: np.ndarray, columns: Sequence[Column], index: pd.Index) -> pd.DataFrame:
    """Decode a batch of actions into a DataFrame that has these columns, with labels in place of their indices."""
    parts = split_by_column(actions.reshape(-1, total_size(columns)), columns)
    cells: dict[Hashable, object] = {}
    for column, part in zip(columns, parts, strict=True):
        if column.labels:
            cells[column.name] = pd.Series(column.labels).array[part[:, 0].astype(int)]
        elif column.kind == "vector":
            cells[column.name] = list(part)
        else:
            cells[column.name] = part[:, 0]
    return pd.DataFrame(cells, index)


def _as_text(column: pd.Series) -> pd.Series:
    """Convert cells to stripped text, with "" for a missing value."""
    return column.astype(TEXT).str.strip().fillna("")


def _is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def _in_python_notation(text: pd.Series, has_decimal_commas: bool) -> pd.Series:
    """Rewrite numbers with a leading minus, a decimal point and no thousands separator."""
    if text.str.contains(_NOT_PRINTABLE_ASCII).any():
        text = text.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace(_WITH_ACCOUNTING_MINUS, r"-\1\2", regex=True)
    if has_decimal_commas:  # Swap commas and points, by way of a placeholder.
        text = text.str.replace(",", "\0").str.replace(".", ",").str.replace("\0", ".")

    # The separators are removed only if some cell, such as 1,234,567, proves that they separate thousands.
    has_separator = text.str.fullmatch(_WITH_THOUSANDS_SEPARATOR)
    if (has_separator & ~text.str.fullmatch(_AMBIGUOUS_NUMBER)).any():
        text = text.mask(has_separator, text.str.replace("[, ']", "", regex=True))
    return text


def _is_vector(cell: object) -> bool:
    if isinstance(cell, str):
        return len(_parse_vector(cell)) > 0
    return isinstance(cell, list | tuple | np.ndarray)


def _parse_vector(cell: object) -> np.ndarray:
    """Read a sequence of numbers, or text as Python or NumPy prints one. Anything else gives an empty array."""
    if isinstance(cell, str):
        text = cell.strip()
        is_list = text.startswith("[") and text.endswith("]")
        is_tuple = text.startswith("(") and text.endswith(")") and ", " in text  # (3.5) is a negative number.
        if not (is_list or is_tuple):
            return np.zeros(0)
        inside = text[1:-1]
        cell = inside.split(",") if "," in inside else inside.split()
    try:
        return np.asarray(cell, float).ravel()
    except (ValueError, TypeError):
        return np.zeros(0)


def _flag_pair_of(values: Collection[str], allow_digits: bool) -> tuple[str, str] | None:
    """Return the pair of words, such as no and yes, that covers all these values. None if no pair does.

    :param allow_digits: Whether 0 and 1 may be mixed in with the words.
    """
    words = set(map(name_key, values))
    if allow_digits:
        words -= {"0", "1"}
    for pair in _FLAG_PAIRS:
        if words <= set(pair):
            return pair
    return None


def _categorical_column(name: Hashable, labels: list[Label], is_action: bool) -> Column:
    """Describe a column with these labels. An action is an index into them, and an observation is one-hot."""
    if is_action:
        return Column(as_name(name), "label", 1, labels)
    return Column(as_name(name), "category", len(labels), labels)


def _numbers_then_words(label: Label) -> tuple[str, Label]:
    """Make a key that sorts numbers by value, and after them words regardless of case."""
    if isinstance(label, str):
        return name_key(label), label
    return "", label
