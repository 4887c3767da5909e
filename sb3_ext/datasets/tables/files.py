"""The named columns of a DataFrame or a file. A file's rows are labelled as a spreadsheet numbers them."""

import csv
import gzip
import io
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from pyarrow import ArrowInvalid, dataset

from sb3_ext.datasets.tables.layout import plain, position
from sb3_ext.utils import extras

MAX_BYTES = 2**30  # Unpacked.
MAX_COLUMNS = 100_000
TEXT = "string[pyarrow]"  # Its patterns take linear time.
_SEPARATORS = ",;\t|"
_ROWS_TO_HEADER, _ROWS_AT_ONCE, _ROWS_OF_A_SHEET = 50, 50_000, 2**20
_DIGIT_FIRST = re.compile(r"\W*\d(?!/[^\W\d]+$)")  # But 1/min is a unit.
_MISSING = re.compile(r"(?i)#?n/?a|nan|null|none|unknown|[-?]+")

Row = Sequence[str]


class Table(NamedTuple):
    columns: dict[Hashable, pd.Series]
    is_text: bool = False  # Whether its numbers have come as text.
    separator: str = ""


class _Header(NamedTuple):
    n_names: int
    row: int  # Its last, from 1.
    cells: Row


def read(source: object, names: Sequence[Hashable], encoding: str | None = None, sheet: str | None = None) -> Table:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, names)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"it must be a DataFrame or a path, not {type(source).__name__}")
    suffix = (path := Path(source).expanduser()).suffix.lower()
    if path.is_dir():
        return _from_frame(_read_parquet_parts(path).dropna(how="all"), names)
    if suffix in (".xls", ".xlsb", ".ods", ".zip"):
        raise ValueError(f"{suffix} files are not read. Save it as .xlsx or .csv, or pass a DataFrame.")
    try:
        if suffix in (".parquet", ".pq"):
            return _from_frame(pd.read_parquet(path).dropna(how="all"), names)
        return _from_workbook(path, names, sheet) if suffix in (".xlsx", ".xlsm") else _from_text(path, names, encoding)
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, KeyError, SyntaxError) as error:
        raise ValueError(f"it is damaged, or no {suffix} file ({error})") from None


def _from_frame(frame: pd.DataFrame, names: Sequence[Hashable]) -> Table:
    header = list(frame.columns)
    levels = [name for name in frame.index.names if name is not None and name not in header]
    columns = {}
    for name in names:
        index = position(name, [*header, *levels]) - len(header)
        columns[name] = (
            frame.iloc[:, index] if index < 0 else frame.index.get_level_values(levels[index]).to_series(frame.index)
        )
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
        raise ValueError("it is a folder with no Parquet files")
    has_named_index = any(name is not None for name in frames[0].index.names)
    return pd.concat(frames, ignore_index=not has_named_index)


def _natural_sort_key(name: str) -> list[str | int]:
    """Make a key under which the numbers in names are compared by their values."""
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ValueError(f"it unpacks past the limit of {MAX_BYTES:,} bytes. Pass a Parquet file or a DataFrame.")


def _from_text(path: Path, names: Sequence[Hashable], encoding: str | None) -> Table:
    extras.require("offline", "Reading text", "bs4")
    from bs4 import UnicodeDammit

    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        _check_size(len(data := file.read(MAX_BYTES + 1)))
    # A byte-order mark comes first. Statistics would guess wrong, since a table has so few letters.
    text = UnicodeDammit(
        data or b"\n", [encoding] if encoding else [], user_encodings=["utf-8", "cp1252"]
    ).unicode_markup
    lines = io.StringIO(text, newline=None)

    def rows(separator: str) -> Iterator[Row]:
        lines.seek(0)
        return csv.reader(lines, delimiter=separator, skipinitialspace=True)

    def first_rows(separator: str) -> Iterator[Row]:
        try:
            yield from islice(rows(separator), _ROWS_TO_HEADER)
        except csv.Error:  # Under the right separator, it comes up again below.
            return

    headers = {separator: _header(list(first_rows(separator)), names) for separator in _SEPARATORS}
    separator = max(headers, key=lambda each: (headers[each].n_names, len(headers[each].cells) > 1))
    header = headers[separator]
    body = islice(_whole(rows(separator), separator, header, names), header.row, None)
    return Table(_columns(body, header, names), True, separator)


def _whole(rows: Iterator[Row], separator: str, header: _Header, names: Sequence[Hashable]) -> Iterator[Row]:
    """Refuses rows that have slipped sideways, and those that a stray quote has made into one cell."""
    n_cells, number = len(header.cells), 0
    fewest = max(1, *(position(name, header.cells) for name in names))  # The separators of a row.
    try:
        for number, row in enumerate(rows, 1):
            if number > header.row:
                if "\n" in "".join(row) and any("\n" in cell and cell.count(separator) >= fewest for cell in row):
                    raise ValueError(f'a stray quote (") in row {number} takes the rows below into its cell')
                if len(row) > n_cells and "".join(row[n_cells:]).strip():
                    raise ValueError(f"row {number} has more cells than its header: quote those with a {separator!r}")
            yield row
    except csv.Error as error:
        raise ValueError(f'row {number + 1} has a stray quote ("), or too long a cell: {error}') from None


def _from_workbook(path: Path, names: Sequence[Hashable], sheet: str | None) -> Table:
    extras.require("offline", "Reading a workbook", "openpyxl")
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:

        def rows(title: str) -> Iterator[Row]:
            book[title].reset_dimensions()  # Some programs state too few rows.
            for row in islice(book[title].iter_rows(values_only=True), _ROWS_OF_A_SHEET):
                yield ["" if cell is None else str(cell) for cell in row]

        titles = [each.title for each in book.worksheets]
        if sheet is not None and sheet not in titles:
            raise ValueError(f"it has no sheet {sheet!r}, only {titles!s:.1000}")
        asked = titles if sheet is None else [sheet]
        headers = {title: _header(list(islice(rows(title), _ROWS_TO_HEADER)), names) for title in asked}
        if len(whole := [title for title in asked if headers[title].n_names == len(set(map(plain, names)))]) > 1:
            raise ValueError(f"the sheets {whole!s:.1000} all have these columns: choose one with `sheet=`")
        header = headers[title := max(asked, key=lambda each: headers[each].n_names)]
        return Table(_columns(islice(rows(title), header.row, None), header, names), True)


def _header(rows: Sequence[Row], names: Sequence[Hashable]) -> _Header:
    """The first row that holds most of the names, or else two rows that hold them between them."""
    if any(len(row) > MAX_COLUMNS for row in rows):
        raise ValueError(f"it has a row past the limit of {MAX_COLUMNS:,} cells")
    pairs = (zip_longest(*rows[index : index + 2], fillvalue="") for index in range(len(rows) - 1))
    candidates = [*enumerate(rows, 1), *enumerate((list(map(" ".join, pair)) for pair in pairs), 2)] or [(1, [])]
    wanted = set(map(plain, names))
    headers = (_Header(len(wanted.intersection(map(plain, set(cells)))), row, cells) for row, cells in candidates)
    return max(headers, key=lambda header: (header.n_names, len(header.cells) > 1))


def _columns(rows: Iterator[Row], header: _Header, names: Sequence[Hashable]) -> dict[Hashable, pd.Series]:
    places = {name: position(name, header.cells) for name in names}
    filled = ((number, row) for number, row in enumerate(rows, header.row + 1) if "".join(row).strip())
    parts = [pd.DataFrame(columns=list(set(places.values())), dtype=TEXT)]
    while some := dict(islice(filled, _ROWS_AT_ONCE)):
        cells = {at: [row[at].strip() or None if at < len(row) else None for row in some.values()] for at in parts[0]}
        parts.append(pd.DataFrame(cells, list(some), dtype=TEXT))
    frame = pd.concat(parts[1:] or parts)
    if len(frame) > 1 and _starts_with_units(frame):
        warnings.warn(
            f"Row {frame.index[0]} is taken as the header's units: {[*frame.iloc[0].dropna()]!s:.200}", stacklevel=2
        )
        frame = frame.iloc[1:]
    return {name: frame[at] for name, at in places.items()}


def _starts_with_units(frame: pd.DataFrame) -> bool:
    """Whether the first row has text above a number or date, and none of those itself, nor a category of the rest."""
    first, second = frame.iloc[0].dropna(), frame.iloc[1].fillna("")
    if any(_DIGIT_FIRST.match(cell) or (frame[at].iloc[1:] == cell).any() for at, cell in first.items()):
        return False
    return any(_DIGIT_FIRST.match(second[at]) and not _MISSING.fullmatch(cell) for at, cell in first.items())
