"""Getting the named columns out of a DataFrame, a Parquet file, an Excel workbook or delimited text.

Parquet keeps its types. Workbooks and text are read as rows of text, which ``cells.py`` converts later. In those, the
header is searched for among the first rows, since a title may come before it, and the rows are labelled from 1, so that
an error names the row that a spreadsheet shows.
"""

import csv
import gzip
import io
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import ArrowInvalid, compute, dataset

from sb3_ext.datasets.tables.layout import find_column, name_key
from sb3_ext.utils import extras

if TYPE_CHECKING:
    from openpyxl import Workbook

# The most that a workbook or text may unpack to, so that a small compressed file cannot fill the RAM.
MAX_BYTES = 2**30
# The most cells in a row that may be the header. It bounds the work of searching for the names.
MAX_COLUMNS = 100_000
# The dtype for text. Arrow matches regular expressions in linear time, so no cell can make a pattern hang.
TEXT = "string[pyarrow]"

# The separators to try, in order of preference.
_SEPARATORS = ",;\t|"
# The header must be within this many rows of the top.
_HEADER_SEARCH_ROWS = 50
# Rows are moved into Arrow's compact storage in chunks of this size, so few are Python lists at any time.
_ROWS_PER_CHUNK = 5_000
# Excel's own limit on the rows of a sheet.
_MAX_SHEET_ROWS = 2**20
# The start of a number or a date, but not of a unit such as 1/min.
_STARTS_WITH_DIGIT = re.compile(r"\W*\d(?!/[^\W\d]+$)")
_MISSING_VALUE = re.compile(r"(?i)#?n/?a|nan|null|none|unknown|[-?]+")

Row = Sequence[str]


class Table(NamedTuple):
    """The requested columns of a table, under the names by which they were requested."""

    columns: dict[Hashable, pd.Series]
    is_text: bool = False  # Whether every cell was read as text, numbers included.
    separator: str = ""  # The character between the cells of a text file. Empty for any other source.


class _Header(NamedTuple):
    """A row, or two rows joined cell by cell, that may be the header."""

    n_names_found: int  # How many of the requested names it has.
    last_row: int  # Counted from 1.
    cells: Row

    def rank(self) -> tuple[int, bool]:
        """Return a key that is larger for a likelier header. A title or a wrong separator gives a single cell."""
        return self.n_names_found, len(self.cells) > 1


def read(source: object, names: Sequence[Hashable], encoding: str | None = None, sheet: str | None = None) -> Table:
    """Read the named columns of a DataFrame or a path. The file's suffix decides its format, and the default is text.

    :param encoding: The encoding of a text file. By default it is detected.
    :param sheet: The sheet of a workbook. By default it is the one that has the columns.
    """
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, names)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a table must be a DataFrame or a path, not {type(source).__name__}")

    path = Path(source).expanduser()
    if path.is_dir():
        return _from_frame(_read_parquet_parts(path).dropna(how="all"), names)
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".zip"):
        raise ValueError(f"{suffix} files are not read. Save the table as .xlsx or .csv, or pass a DataFrame.")
    try:
        if suffix in (".parquet", ".pq"):
            return _from_frame(pd.read_parquet(path).dropna(how="all"), names)
        if suffix in (".xlsx", ".xlsm"):
            return _from_workbook(path, names, sheet)
        return _from_text(path, names, encoding)
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, KeyError, SyntaxError) as error:
        raise ValueError(f"the file is damaged, or is not a {suffix} file ({error})") from None


def _check_unpacked_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ValueError(f"the file unpacks past the limit of {MAX_BYTES:,} bytes. Pass a Parquet file or a DataFrame.")


# ---- DataFrames and Parquet


def _from_frame(frame: pd.DataFrame, names: Sequence[Hashable]) -> Table:
    """Select columns of a DataFrame. A named level of its index counts as a column."""
    header = list(frame.columns)
    index_levels = [level for level in frame.index.names if level is not None and level not in header]
    columns = {}
    for name in names:
        position = find_column(name, [*header, *index_levels])
        if position < len(header):
            columns[name] = frame.iloc[:, position]
        else:
            level = index_levels[position - len(header)]
            columns[name] = frame.index.get_level_values(level).to_series(frame.index)
    return Table(columns)


def _read_parquet_parts(folder: Path) -> pd.DataFrame:
    """Join a folder's Parquet files in the order of their names. A subfolder such as ``run=3`` adds that column."""
    frames = []
    try:
        parts = dataset.dataset(folder, format="parquet", partitioning="hive").get_fragments()
        # pandas would put part 10 before part 2, and turn the subfolders' numbers into categories.
        for part in sorted(parts, key=lambda part: _natural_sort_key(part.path)):
            from_subfolders = dataset.get_partition_keys(part.partition_expression)
            frames.append(part.to_table().to_pandas().assign(**from_subfolders))
    except ArrowInvalid as error:
        raise ValueError(f"a folder must hold only Parquet files ({error})") from None
    if not frames:
        raise ValueError("this is a folder with no Parquet files. For another format, pass the path of the file.")
    has_named_index = any(name is not None for name in frames[0].index.names)
    return pd.concat(frames, ignore_index=not has_named_index)


def _natural_sort_key(name: str) -> list[str | int]:
    """Make a key under which the numbers in names are compared by their values."""
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


# ---- Delimited text


def _from_text(path: Path, names: Sequence[Hashable], encoding: str | None) -> Table:
    """Read CSV or the like, with the separator under which the header has the most of ``names``."""
    lines = io.StringIO(_decode_file(path, encoding), newline=None)
    headers = {separator: _find_header(_first_text_rows(lines, separator), names) for separator in _SEPARATORS}
    separator = max(headers, key=lambda candidate: headers[candidate].rank())
    header = headers[separator]
    if header.n_names_found == 0 and "\0" in "".join(header.cells):
        raise ValueError(
            "the text has NUL characters. If it is UTF-16 without a byte-order mark, pass `encoding='utf-16-le'`."
        )
    body = _checked_body(_text_rows(lines, separator), separator, header, names)
    return Table(_collect_columns(body, header, names), is_text=True, separator=separator)


def _decode_file(path: Path, encoding: str | None) -> str:
    """Read a text file, which may be gzipped."""
    extras.require("offline", "Reading text", "bs4")
    from bs4 import UnicodeDammit

    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    _check_unpacked_size(len(data))

    # The order of trial is the user's encoding, a byte-order mark, UTF-8 and Western Windows text. A statistical
    # guess would often be wrong, because a table has so few letters.
    given_encodings = [encoding] if encoding else []
    return UnicodeDammit(data or b"\n", given_encodings, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def _text_rows(lines: io.StringIO, separator: str) -> Iterator[Row]:
    """Iterate over the rows from the top."""
    lines.seek(0)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _first_text_rows(lines: io.StringIO, separator: str) -> list[Row]:
    """List the rows that may be the header, as far as they can be parsed with this separator."""
    rows = []
    with suppress(csv.Error):  # If this is the right separator, `_checked_body` reports the error.
        for row in islice(_text_rows(lines, separator), _HEADER_SEARCH_ROWS):
            rows.append(row)
    return rows


def _checked_body(rows: Iterator[Row], separator: str, header: _Header, names: Sequence[Hashable]) -> Iterator[Row]:
    """Yield the rows below the header, and raise an error at one that a stray quote or separator has broken."""
    n_columns = len(header.cells)
    # A cell with a line break and as many separators as a row needs has swallowed the rows below it.
    separators_per_row = max(1, *(find_column(name, header.cells) for name in names))
    number = 0
    try:
        for number, row in enumerate(rows, 1):
            if number <= header.last_row:
                continue
            has_line_break = "\n" in "".join(row)
            if has_line_break and any("\n" in cell and cell.count(separator) >= separators_per_row for cell in row):
                raise ValueError(f'a stray quote (") in row {number} takes the rows below into its cell. Remove it.')
            if len(row) > n_columns and "".join(row[n_columns:]).strip():
                raise ValueError(
                    f"row {number} has more cells than its header. Put quotes around cells that hold a {separator!r}."
                )
            yield row
    except csv.Error as error:
        raise ValueError(f'row {number + 1} has a stray quote ("), or too long a cell: {error}') from None


# ---- Workbooks


def _from_workbook(path: Path, names: Sequence[Hashable], sheet: str | None) -> Table:
    """Read an Excel workbook, with the stored values of its formulas."""
    extras.require("offline", "Reading a workbook", "openpyxl")
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_unpacked_size(sum(member.file_size for member in archive.infolist()))
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        title, header = _choose_sheet(book, names, sheet)
        body = islice(_sheet_rows(book, title), header.last_row, None)
        return Table(_collect_columns(body, header, names), is_text=True)


def _choose_sheet(book: "Workbook", names: Sequence[Hashable], sheet: str | None) -> tuple[str, _Header]:
    """Return the title and the header of ``sheet``, or else of the sheet that has the most of ``names``."""
    titles = [worksheet.title for worksheet in book.worksheets]
    if sheet is not None:
        if sheet not in titles:
            raise ValueError(f"the workbook has no sheet {sheet!r}, only {titles!s:.1000}")
        titles = [sheet]

    headers = {}
    for title in titles:
        first_rows = list(islice(_sheet_rows(book, title), _HEADER_SEARCH_ROWS))
        headers[title] = _find_header(first_rows, names)
    n_names = len(set(map(name_key, names)))
    complete = [title for title in titles if headers[title].n_names_found == n_names]
    if len(complete) > 1:
        raise ValueError(f"the sheets {complete!s:.1000} all have these columns: choose one with `sheet=`")
    best = max(titles, key=lambda title: headers[title].n_names_found)
    return best, headers[best]


def _sheet_rows(book: "Workbook", title: str) -> Iterator[Row]:
    """Iterate over the rows of a sheet from the top, as text."""
    worksheet = book[title]
    worksheet.reset_dimensions()  # Some programs state too few rows.
    for row in islice(worksheet.iter_rows(values_only=True), _MAX_SHEET_ROWS):
        yield ["" if cell is None else str(cell) for cell in row]


# ---- From rows of text to columns


def _find_header(rows: Sequence[Row], names: Sequence[Hashable]) -> _Header:
    """Find the first row that has the most of ``names``, or two rows that have more when they are joined."""
    if any(len(row) > MAX_COLUMNS for row in rows):
        raise ValueError(f"a row is past the limit of {MAX_COLUMNS:,} cells. Pass a Parquet file or a DataFrame.")
    if not rows:
        return _Header(n_names_found=0, last_row=1, cells=[])
    wanted = set(map(name_key, names))

    def as_header(last_row: int, cells: Row) -> _Header:
        found = wanted.intersection(map(name_key, set(cells)))
        return _Header(len(found), last_row, cells)

    candidates = [as_header(number, row) for number, row in enumerate(rows, 1)]
    for number, (upper, lower) in enumerate(pairwise(rows), 2):
        joined = [" ".join(cells) for cells in zip_longest(upper, lower, fillvalue="")]
        candidates.append(as_header(number, joined))
    return max(candidates, key=_Header.rank)


def _collect_columns(body: Iterator[Row], header: _Header, names: Sequence[Hashable]) -> dict[Hashable, pd.Series]:
    """Gather the named columns from the rows below the header. Blank rows and a row of units are left out."""
    positions = {name: find_column(name, header.cells) for name in names}
    frame = _frame_of_rows(body, header.last_row + 1, list(set(positions.values())))
    if len(frame) > 1 and _starts_with_units(frame):
        units = list(frame.iloc[0].dropna())
        warnings.warn(f"Row {frame.index[0]} is taken as the header's units: {units!s:.200}", stacklevel=2)
        frame = frame.iloc[1:]
    return {name: frame[position] for name, position in positions.items()}


def _frame_of_rows(rows: Iterator[Row], first_number: int, positions: list[int]) -> pd.DataFrame:
    """Build a frame of the stripped cells at ``positions``, indexed by row number. An empty cell is a missing value."""
    frames = []
    while chunk := list(islice(rows, _ROWS_PER_CHUNK)):
        frames.append(_frame_of_chunk(chunk, first_number, positions))
        first_number += len(chunk)
    if not frames:
        return pd.DataFrame(columns=positions, dtype=TEXT)
    return pd.concat(frames)


def _frame_of_chunk(rows: list[Row], first_number: int, positions: list[int]) -> pd.DataFrame:
    """Do the work of ``_frame_of_rows`` for some rows. Arrow does it for all their cells at once."""
    lists = pa.array(rows, pa.large_list(pa.large_string()))
    # All cells, row after row. Row i has those from `bounds[i]` up to `bounds[i + 1]`.
    cells = compute.utf8_trim_whitespace(lists.values)
    bounds = lists.offsets.to_numpy()
    is_filled = compute.binary_length(cells).to_numpy() > 0

    n_filled_before = np.concatenate([[0], is_filled.cumsum()])[bounds]
    filled_rows = np.flatnonzero(np.diff(n_filled_before))
    starts = bounds[filled_rows]
    ends = bounds[filled_rows + 1]

    columns = {}
    for position in positions:
        places = starts + position
        has_value = places < ends  # A row may be too short.
        has_value[has_value] = is_filled[places[has_value]]
        columns[position] = pd.array(cells.take(pa.array(places, mask=~has_value)), dtype=TEXT)
    return pd.DataFrame(columns, index=first_number + filled_rows)


def _starts_with_units(frame: pd.DataFrame) -> bool:
    """Tell whether the first row holds units, such as "kg", and not data."""
    first_row = frame.iloc[0].dropna()
    for position, cell in first_row.items():
        # A number or a date is data, and so is a word that occurs again below, as a category does.
        if _STARTS_WITH_DIGIT.match(cell) or (frame[position].iloc[1:] == cell).any():
            return False
    # A unit is a word above a number or a date, unless the word stands for a missing value.
    second_row = frame.iloc[1].fillna("")
    return any(
        _STARTS_WITH_DIGIT.match(second_row[position]) and not _MISSING_VALUE.fullmatch(cell)
        for position, cell in first_row.items()
    )
