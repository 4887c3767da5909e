"""Finding a table's holes, which are its blank and unreadable cells, and cutting its episodes there.

A cell that could be read in two ways is no hole. It stays an error, since dropping it would hide a misread column.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.datasets.tables.cells import Cells
from sb3_ext.datasets.tables.layout import ColumnRoles
from sb3_ext.datasets.tables.times import RowLinks, link_rows

# An interval of this many times the usual one may hide a missing row.
_LONG_INTERVAL = 1.5


class Holes(NamedTuple):
    """The holes of a table of ``N`` rows."""

    #: For each column, ``(N,)``: the rows in which it has a hole, and its cell is needed.
    by_column: dict[Hashable, np.ndarray]
    #: ``(N,)``: a number for each row's episode, where every row with a hole ends an episode. It rises with time.
    episodes: np.ndarray

    def rows(self) -> np.ndarray:
        """Mark the rows that have a hole, ``(N,)``."""
        return np.any(list(self.by_column.values()), axis=0)

    def summary(self) -> str:
        """Count the holes, in a sentence."""
        counts = {name: int(is_hole.sum()) for name, is_hole in self.by_column.items() if is_hole.any()}
        listed = ", ".join(f"{count:,} in `{name}`" for name, count in counts.items())
        n_cells = sum(counts.values())
        cells = "1 cell is" if n_cells == 1 else f"{n_cells:,} cells are"
        rows = self.rows()
        return f"In all, {cells} blank or unreadable, in {rows.sum():,} of {len(rows):,} rows: {listed:.500}."


def find_holes(
    cells: Cells,
    roles: ColumnRoles,
    categories: Mapping[Hashable, Sequence[object] | None],
    max_gap: float | pd.Timedelta | None,
) -> Holes:
    """Find the holes in the cells that ``read_table`` needs. An episode's last row needs no action and no reward."""
    n_rows = len(cells.index)
    by_column: dict[Hashable, np.ndarray] = {}

    def add(name: Hashable, is_hole: np.ndarray) -> None:
        by_column[name] = is_hole | by_column.get(name, False)

    # Put the rows in order, as far as they say where they belong.
    if roles.episode is not None:
        add(roles.episode, cells.blanks(roles.episode))
    if roles.time is not None:
        add(roles.time, cells.lacks_digits(roles.time))
    has_place = ~np.any([np.zeros(n_rows, bool), *by_column.values()], axis=0)
    placed = np.flatnonzero(has_place)
    placed_cells = cells.take(placed)
    placed_episodes = placed_cells.episodes_by(roles)
    links = link_rows(placed_cells, roles.time, placed_episodes, max_gap)
    order = placed[links.order]

    # Find the rows that are steps, and the holes in what each row needs.
    is_step = np.zeros(n_rows, bool)
    is_step[order[:-1][links.is_linked]] = True
    if roles.terminated is not None:
        flags = cells.flags_or_nan(roles.terminated)
        add(roles.terminated, np.isnan(flags) & (is_step | ~cells.blanks(roles.reward)))
        is_step |= flags == 1
    for name in roles.observations:
        add(name, cells.unreadable(name, name in categories, categories.get(name)))
    for name in roles.action_masks:
        add(name, np.isnan(cells.flags_or_nan(name)))
    for name in roles.actions:
        add(name, is_step & cells.unreadable(name, name in categories, categories.get(name)))
    is_reward = np.isfinite(cells.numbers_or_nan(roles.reward)) | np.isfinite(cells.flags_or_nan(roles.reward))
    add(roles.reward, is_step & ~is_reward)

    # Start a new episode after each hole.
    has_hole = np.any(list(by_column.values()), axis=0)
    starts_anew = np.diff(placed_episodes[links.order]) != 0
    starts_anew |= has_hole[order[:-1]] | _skips_a_row_without_place(order, links, has_place)
    episodes = np.zeros(n_rows, int)
    episodes[order[1:]] = starts_anew.cumsum()
    return Holes(by_column, episodes)


def _skips_a_row_without_place(order: np.ndarray, links: RowLinks, has_place: np.ndarray) -> np.ndarray:
    """Mark the neighbours in ``order``, ``(len(order) - 1,)``, between which a row without time or episode may belong.

    With times, that row has left an interval that is longer than usual. Without, the rows are in their written order.
    """
    if has_place.all():
        return np.zeros(len(links.is_linked), bool)
    if links.intervals is not None and links.is_linked.any():
        return links.intervals > _LONG_INTERVAL * np.median(links.intervals[links.is_linked])
    n_without_place_before = np.cumsum(~has_place)
    return np.diff(n_without_place_before[order]) != 0
