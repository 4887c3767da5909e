"""``read_table``, which turns a table with a row for each step into arrays of transitions.

It reads the named columns, links each row to the row that holds its next observation, and encodes the cells. The parts
that need pandas are in ``tables/``, and are imported only when a table is read.
"""

import codecs
import copy
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sb3_ext.datasets.tables.layout import (
    Column,
    ColumnRoles,
    Layout,
    RowOrder,
    as_label,
    as_name,
    find_column,
    total_size,
)
from sb3_ext.envs.observations import as_narrowest_float
from sb3_ext.utils import extras

if TYPE_CHECKING:
    from pandas import DataFrame, Timedelta

    from sb3_ext.datasets.tables.cells import Cells
    from sb3_ext.datasets.tables.times import RowLinks

# If the default `max_gap` would drop a larger share of a table's decisions, the user has to choose `max_gap`.
_MAX_DROPPED_SHARE = 0.05
_NO_NEXT_ROW = -1

OneOrMoreColumns = str | Sequence[Hashable]
# For each column that the user has declared categorical: its values in order, or None to sort them.
Categories = Mapping[Hashable, Sequence[object] | None]


class TableTransitions(dict):
    """The dict of arrays that ``read_table`` returns. Its attributes describe the table that they came from."""

    #: The label of each transition's row, for error messages.
    rows: Sequence[object] | None = None
    layout: Layout | None = None
    row_order: RowOrder | None = None
    #: As in ``Transitions``.
    n_lost = 0
    #: The columns whose categories are in alphabetical order for want of a better, which an environment may not share.
    alphabetical_columns: Sequence[object] = ()

    def copy(self) -> "TableTransitions":
        """Make a shallow copy that, unlike ``dict.copy``, keeps the attributes."""
        return copy.copy(self)


def layout_of(source: object) -> Layout | None:
    """Return the layout of a result of ``read_table``.

    None for any other source, and if the user has since replaced the observations or actions by some of another size.
    """
    if not isinstance(source, TableTransitions) or source.layout is None:
        return None
    layout = source.layout
    for name, columns in [("observations", layout.observations), ("actions", layout.actions)]:
        row_shape = np.shape(source.get(name, ()))[1:]
        if np.prod(row_shape) != total_size(columns):
            return None
    return layout


def name_in_errors(source: object) -> str:
    """Return what an error message calls a table: its path, if it has one."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The table"


class _Steps(NamedTuple):
    """The rows of a table that are steps, by episode and time. Each array has an entry for each step."""

    rows: np.ndarray  # The position of the step's row.
    next_rows: np.ndarray  # The position of the row with its next observation. A step that terminates has its own.
    terminated: np.ndarray
    truncated: np.ndarray
    n_lost: int  # How many rows have a reward, and so were steps too, but have no next observation.
    max_gap: float | None  # The value that was used, given or default.


def read_table(
    source: "DataFrame | str | os.PathLike",
    *,
    observations: OneOrMoreColumns,
    actions: OneOrMoreColumns,
    reward: Hashable,
    episode: Hashable | None = None,
    terminated: Hashable | None = None,
    time: Hashable | None = None,
    max_gap: float | str | timedelta | None = None,
    action_masks: OneOrMoreColumns | None = None,
    categories: OneOrMoreColumns | Categories | None = None,
    missing: str = "error",
    sheet: str | None = None,
    encoding: str | None = None,
) -> dict[str, np.ndarray]:
    """Read a table of logs into the dict of arrays that ``demonstrations=`` takes. Needs the extra ``offline``.

    Each row holds an observation, the action that was then taken, and the reward that followed. The next row of the
    same episode holds the next observation. So an episode's last row serves only as a next observation, unless it is
    marked as terminated.

    A model that is given the result keeps the names of the columns, so that ``decide`` can take rows by name. Case
    and spaces do not matter in the names of columns, or in categories.

    :param source: A DataFrame, or the path of a Parquet file, a folder of Parquet files, an Excel workbook, or a CSV or
        TSV file, which may be gzipped. A workbook or text file may unpack to at most 1 GiB. A text file may have at
        most 100,000 columns, and 131,072 characters in a cell.
    :param observations: The columns of the observation. Each may hold numbers, vectors, yes or no, or text. Text is
        taken as categories, and is encoded one-hot.
    :param actions: The columns of the action. Each may hold numbers or vectors in the environment's units, or labels
        such as ``"open"`` and ``"shut"``, which become discrete actions.
    :param reward: The column of the reward.
    :param episode: The column that says which episode a row belongs to. The rows of different episodes may be
        interleaved. By default the table is one episode.
    :param terminated: The column that is true in a row after which no more reward can follow. It must be false where
        an episode only reaches a time limit, or where the log ends.
    :param time: The column of numbers or times by which to order the rows. By default they must be in order already.
        An episode is cut at a time gap (see ``max_gap``), and where the clock goes back.
    :param max_gap: The longest time between two rows that still counts as one step: text such as ``"15min"``, a
        ``timedelta``, or a number in the column's units (seconds, for dates). The default is 1.5 times the median
        interval, or more if the intervals are uneven. The decision before a longer gap is dropped, because its outcome
        is unknown. If the default would drop more than 5% of the decisions, an error asks you for ``max_gap``.
    :param action_masks: One column for each discrete action, in order, which is true where that action was allowed.
    :param categories: The columns to take as categories or labels even if they hold numbers. In these columns, case
        matters. Pass a dict, such as ``{"valve": ["shut", "open"]}``, to give the order of each column's values.
        Otherwise the values are sorted, and a column may have at most 1,000 different ones.
    :param missing: What to do about a cell that is blank or unreadable. ``"error"`` refuses the table, and counts such
        cells. ``"cut"`` leaves the cell's row out, and ends the episode there as a time limit would.
    :param sheet: The sheet to read, if several sheets of a workbook have the columns.
    :param encoding: The encoding of a text file, such as ``"cp1251"``. UTF-8, Western Windows text, and UTF-16
        with a byte-order mark are recognised without it.
    :return: The arrays ``observations``, ``actions``, ``rewards``, ``next_observations``, ``terminations`` and
        ``truncations``, with a row for each step. With ``action_masks``, also that and ``next_action_masks``.
    """
    extras.require("offline", "`read_table`", "pandas", "pyarrow")
    import pandas as pd

    from sb3_ext.datasets.tables import files
    from sb3_ext.datasets.tables.cells import Cells

    if missing not in ("error", "cut"):
        raise ValueError(f"`missing` must be 'error' or 'cut', not {missing!r:.200}")
    roles = ColumnRoles(
        observations=_checked_names("observations", observations),
        actions=_checked_names("actions", actions),
        action_masks=[] if action_masks is None else _checked_names("action_masks", action_masks),
        reward=_checked_name("reward", reward, is_required=True),
        episode=_checked_name("episode", episode),
        terminated=_checked_name("terminated", terminated),
        time=_checked_name("time", time),
    )
    declared = _checked_categories(categories, roles)
    checked_gap = _checked_max_gap(max_gap, time)
    if encoding:
        encoding = codecs.lookup(encoding).name

    try:
        if isinstance(source, pd.DataFrame):
            source = source.dropna(how="all")
        names = roles.all_names()
        cells = Cells(files.read(source, names, encoding, sheet), numeric=set(names) - {episode, *declared})
        read = _read_around_holes if missing == "cut" else _read_whole
        return read(cells, roles, declared, checked_gap)
    except ValueError as error:
        raise ValueError(f"{name_in_errors(source)}: {str(error).strip()}") from None


def _read_whole(
    cells: "Cells", roles: ColumnRoles, categories: Categories, max_gap: "float | Timedelta | None"
) -> TableTransitions:
    """Read a table that should have no holes. If the cell that stops it is a hole, the error counts them all."""
    from sb3_ext.datasets.tables.cells import CellError
    from sb3_ext.datasets.tables.holes import find_holes

    try:
        steps = _find_steps(cells, roles, cells.episodes_by(roles), max_gap)
        return _encode_steps(cells, steps, roles, categories)
    except CellError as error:
        try:
            holes = find_holes(cells, roles, categories, max_gap)
        except ValueError:  # The table has another fault, which cutting would not cure.
            raise error from None
        if error.row not in cells.index[holes.by_column.get(error.column, [])]:
            raise
        raise ValueError(
            f"{str(error).removesuffix('.')}. {holes.summary()} To leave those rows out, and end the episode at each, "
            'pass `missing="cut"`.'
        ) from None


def _read_around_holes(
    cells: "Cells", roles: ColumnRoles, categories: Categories, max_gap: "float | Timedelta | None"
) -> TableTransitions:
    """Read a table without the rows that have holes."""
    from sb3_ext.datasets.tables.holes import find_holes

    holes = find_holes(cells, roles, categories, max_gap)
    is_kept = ~holes.rows()
    has_two_rows = np.bincount(holes.episodes[is_kept], minlength=1).max() >= 2
    may_have_last_step = is_kept.any() and roles.terminated is not None  # A termination needs no next row.
    has_step = has_two_rows or may_have_last_step
    if not has_step and not is_kept.all():
        raise ValueError(f"no step is left between the rows that are cut. {holes.summary()}")
    cells = cells.take(is_kept)
    steps = _find_steps(cells, roles, holes.episodes[is_kept], max_gap)
    return _encode_steps(cells, steps, roles, categories)


# ---- Checking the arguments


def _checked_name(argument: str, name: object, is_required: bool = False) -> Hashable:
    """Check an argument that names one column."""
    if not isinstance(name, Hashable) or (is_required and name is None):
        raise ValueError(f"`{argument}` must be the name of one column, not {name!r:.200}")
    return name


def _checked_names(argument: str, names: OneOrMoreColumns) -> list[Hashable]:
    """Check an argument that names one column or several, and return the names as a list."""
    is_several = np.iterable(names) and not isinstance(names, str)
    listed: list[Hashable] = list(names) if is_several else [names]
    if not listed or not all(isinstance(name, Hashable) for name in listed):
        raise ValueError(f"`{argument}` must name one column or more, not {names!r:.200}")
    return listed


def _checked_categories(categories: OneOrMoreColumns | Categories | None, roles: ColumnRoles) -> Categories:
    """Check ``categories``, and return a dict whose keys are spelt as in ``observations`` and ``actions``."""
    if categories is None or (np.iterable(categories) and len(categories) == 0):
        return {}
    if not isinstance(categories, Mapping):
        categories = dict.fromkeys(_checked_names("categories", categories))
    for name, values in categories.items():
        if values is not None and not _is_list_of_distinct_labels(values):
            raise ValueError(f"`categories` must list the values of `{name}`, each once, not {values!r:.200}")

    names = list(dict.fromkeys([*roles.observations, *roles.actions]))
    try:
        return {names[find_column(name, names)]: values for name, values in categories.items()}
    except ValueError as error:
        raise ValueError(f"`categories` must be among `observations` and `actions`: {error}") from None


def _is_list_of_distinct_labels(values: Sequence[object]) -> bool:
    if not np.iterable(values) or isinstance(values, str | set):  # A set has no order.
        return False
    n_distinct = len(set(map(as_label, values)))
    return n_distinct > 0 and n_distinct == len(values)


def _checked_max_gap(max_gap: object, time: Hashable) -> "float | Timedelta | None":
    """Check ``max_gap``, and return it as a number or a ``Timedelta``."""
    import pandas as pd

    if max_gap is None:
        return None
    if time is None:
        raise ValueError("`max_gap` needs `time`: pass the name of the column of times too")
    has_unit = isinstance(max_gap, str) and not max_gap.isdigit()  # pandas would take "15" as nanoseconds.
    if has_unit or isinstance(max_gap, timedelta | np.timedelta64):
        length = pd.to_timedelta(max_gap, errors="coerce")
        if length > pd.Timedelta(0):
            return length
    elif isinstance(max_gap, Real) and float(max_gap) > 0:
        return float(max_gap)
    raise ValueError(f"`max_gap` must be a positive number or a length of time, such as '15min', not {max_gap!r:.200}")


# ---- Finding the steps


def _find_steps(
    cells: "Cells", roles: ColumnRoles, episodes: np.ndarray, max_gap: "float | Timedelta | None"
) -> _Steps:
    """Find the rows that are steps: those that have a next row, and those that terminate.

    :param episodes: The number of each row's episode.
    """
    from sb3_ext.datasets.tables.times import link_rows

    n_rows = len(cells.index)
    links = link_rows(cells, roles.time, episodes, max_gap)
    next_row_of = np.full(n_rows, _NO_NEXT_ROW)
    next_row_of[links.order[:-1][links.is_linked]] = links.order[1:][links.is_linked]
    has_next_row = next_row_of != _NO_NEXT_ROW
    has_reward = cells.columns[roles.reward].notna().to_numpy()

    terminates = np.zeros(n_rows, bool)
    if roles.terminated is not None:
        needs_flag = has_next_row | has_reward  # An episode's last row may hold nothing but the observation.
        terminates[needs_flag] = cells.take(needs_flag).flags(roles.terminated)
    is_step = terminates | has_next_row

    if max_gap is None:
        _check_default_max_gap(cells, roles.time, links, has_reward, is_step)
    rows = links.order[is_step[links.order]]
    if len(rows) == 0:
        raise ValueError(
            "there is no step to learn from: an episode needs two rows with no time gap between them, "
            "or one row that is `terminated`"
        )
    is_next_row = np.isin(np.arange(n_rows), next_row_of)
    is_only_row_of_episode = np.bincount(episodes)[episodes] == 1
    _warn_of_unused_rows(cells, roles.time, is_unused=~(is_step | is_next_row | is_only_row_of_episode))

    next_rows = np.where(terminates[rows], rows, next_row_of[rows])
    return _Steps(
        rows=rows,
        next_rows=next_rows,
        terminated=terminates[rows],
        truncated=~is_step[next_rows],
        n_lost=int(np.count_nonzero(has_reward & ~is_step)),
        max_gap=links.max_gap,
    )


def _warn_of_unused_rows(cells: "Cells", time: Hashable, is_unused: np.ndarray) -> None:
    """Warn of rows that time gaps have cut off on both sides."""
    if is_unused.any():
        warnings.warn(
            f"Gaps in `{time}` leave {is_unused.sum():,} of {len(is_unused):,} rows unused, starting with row "
            f"{cells.index[is_unused.argmax()]}. If the process runs on through these gaps, pass a longer `max_gap`.",
            stacklevel=5,  # The caller of `read_table`.
        )


def _check_default_max_gap(
    cells: "Cells", time: Hashable, links: "RowLinks", is_decision: np.ndarray, is_step: np.ndarray
) -> None:
    """Raise an error that asks for ``max_gap`` if the default drops many decisions.

    The decisions before time gaps are often of one kind, such as Fridays, so dropping them would bias the logs. Only
    the user knows whether the process runs on through a gap.

    :param is_decision: ``(N,)``: which rows have a reward.
    :param is_step: ``(N,)``: which rows are kept as steps.
    """
    if links.intervals is None:
        return
    rows = links.order[:-1]
    is_dropped = is_decision[rows] & ~is_step[rows] & np.isfinite(links.intervals)
    if is_dropped.sum() <= _MAX_DROPPED_SHARE * is_decision.sum():
        return

    gaps = links.intervals[is_dropped]
    median_gap = np.quantile(gaps, 0.5, method="higher")
    how_to_join = f"`{links.as_argument(gaps.max())}` to join the rows across all of them"
    if median_gap < gaps.max():
        n_joined = np.count_nonzero(gaps <= median_gap)
        how_to_join += f", or `{links.as_argument(median_gap)}` to join {n_joined:,} of them"
    how_to_cut = links.as_argument(links.intervals[links.is_linked].max())
    first_dropped = cells.index[rows[is_dropped.argmax()]]
    raise ValueError(
        f"cutting at the gaps in `{time}` would drop {len(gaps):,} of its {is_decision.sum():,} decisions, starting "
        f"with row {first_dropped}. If the process runs on through the gaps, pass {how_to_join}. "
        f"If it starts afresh after each, pass `{how_to_cut}` to cut there."
    )


# ---- Encoding the steps


def _encode_steps(cells: "Cells", steps: _Steps, roles: ColumnRoles, categories: Categories) -> TableTransitions:
    """Build the arrays of the transitions, and the description of the table that goes with them."""
    # Actions and rewards are read only from the steps, since an episode's last row may leave them blank.
    step_cells = cells.take(steps.rows)
    layout = Layout(
        observations=_describe_columns(cells, roles.observations, categories, is_action=False),
        actions=_describe_columns(step_cells, roles.actions, categories, is_action=True),
        action_masks=[Column(as_name(name), "flag") for name in roles.action_masks],
    )
    observations = as_narrowest_float(cells.matrix(roles.observations, layout.observations))
    transitions = TableTransitions(
        observations=observations[steps.rows],
        actions=step_cells.matrix(roles.actions, layout.actions),
        rewards=step_cells.rewards(roles.reward),
        next_observations=observations[steps.next_rows],
        terminations=steps.terminated,
        truncations=steps.truncated,
    )
    if roles.action_masks:
        masks = cells.matrix(roles.action_masks, layout.action_masks) == 1
        transitions["action_masks"] = masks[steps.rows]
        transitions["next_action_masks"] = masks[steps.next_rows]

    transitions.rows = step_cells.index
    transitions.layout = layout
    transitions.n_lost = steps.n_lost
    transitions.row_order = RowOrder(
        episode=_as_optional_name(roles.episode),
        time=_as_optional_name(roles.time),
        terminated=_as_optional_name(roles.terminated),
        max_gap=steps.max_gap,
    )
    named_columns = zip(roles.observations + roles.actions, layout.observations + layout.actions, strict=True)
    transitions.alphabetical_columns = [
        column.name
        for name, column in named_columns
        if categories.get(name) is None and cells.is_alphabetical(name, column)
    ]
    return transitions


def _describe_columns(cells: "Cells", names: list[Hashable], categories: Categories, is_action: bool) -> list[Column]:
    return [
        cells.describe(name, is_action, is_declared=name in categories, order=categories.get(name)) for name in names
    ]


def _as_optional_name(name: Hashable) -> str | int | None:
    return None if name is None else as_name(name)
