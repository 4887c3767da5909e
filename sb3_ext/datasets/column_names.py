"""What a model keeps of the table that it learnt from, so that it can read other tables by their columns' names.

The first table that a model is given as ``demonstrations`` fixes the layout of its observations and actions. Later
demonstrations are converted to that layout, and so are the rows that ``predict`` and ``decide`` are given.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium import Space

from sb3_ext.datasets.table_history import RowHistory
from sb3_ext.datasets.table_transitions import TableTransitions, layout_of, name_in_errors
from sb3_ext.datasets.tables.layout import Column, Layout, MissingColumnError, RowOrder, reencode
from sb3_ext.utils import extras
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

if TYPE_CHECKING:
    from pandas import DataFrame, Series

    from sb3_ext.datasets.tables.cells import Cells


class EncodedRows(NamedTuple):
    """The rows of a table, encoded for ``predict``."""

    #: A batch, or one observation if a single row was given as a Series or a dict.
    observations: np.ndarray
    #: ``(N, n_actions)``, if masks were asked for and the layout has them.
    masks: np.ndarray | None
    #: Decodes the model's actions for these rows into a DataFrame, or a Series for a single row.
    with_actions: Callable[[np.ndarray], "DataFrame | Series"]
    #: The rows as episodes, if that was asked for.
    history: RowHistory | None


class ColumnNames(Stateful):
    """The columns of the table that a model learnt from. ``layout`` is None if it has learnt from no table."""

    layout: Layout | None = None
    order = RowOrder()

    def get_state(self) -> State:
        if self.layout is None:
            return {}
        return {**self.layout.as_data(), "order": list(self.order)}

    def set_state(self, state: State) -> None:
        if state:
            self.layout = Layout.from_data(state)
            self.order = RowOrder(*state.get("order", ()))

    # ---- Tables as demonstrations

    def adopt(self, demonstrations: object) -> None:
        """Take the layout of ``demonstrations``, if they are the first that come from a table."""
        if self.layout is not None or not isinstance(demonstrations, TableTransitions):
            return
        self.layout = layout_of(demonstrations)
        if self.layout is not None:
            self.order = demonstrations.row_order or RowOrder()

    def aligned(self, demonstrations: object, action_space: Space, has_env: bool = False) -> object:
        """Convert a result of ``read_table`` to the model's layout. Any other source is returned as it is.

        A later table may have its columns in another order, and only some of the categories.

        :param has_env: Whether the model has an environment, whose numbering of categories a first table must match.
        """
        found = layout_of(demonstrations)
        if found is None or not isinstance(demonstrations, TableTransitions):
            return demonstrations
        wanted = self.layout or found
        try:
            if has_env and self.layout is None:
                _require_ordered_categories(demonstrations)
            wanted = wanted.in_order_of(action_space)
            wanted.check_labels(action_space)
            if wanted == found:
                return demonstrations
            return _converted(demonstrations, found, wanted)
        except ValueError as error:
            raise ValueError(f"The table in `demonstrations`: {error}") from None

    # ---- Tables as observations

    def is_table(self, observation: object) -> bool:
        """Tell whether to read an observation by name. To a model with no layout, a DataFrame is just an array."""
        return self.layout is not None and (hasattr(observation, "iloc") or isinstance(observation, Mapping))

    def read(self, table: object, space: Space, with_masks: bool = False, as_history: bool = False) -> EncodedRows:
        """Encode the rows of a table as the model's observations.

        :param table: A DataFrame or a path, or a single row as a Series or a dict.
        :param space: The model's observation space.
        :param with_masks: Whether to read the action masks too.
        :param as_history: Whether to arrange the rows as episodes, for a model with ``memory``.
        """
        layout = self.layout
        if layout is None:
            raise ValueError(
                "This model has no columns' names, because it was not trained on a table. Give it the result of "
                "`sb3_ext.offline.read_table` as `demonstrations`, or use `predict` with arrays."
            )
        extras.require("offline", "Reading a table", "pandas", "pyarrow")
        import pandas as pd

        from sb3_ext.datasets.tables.cells import actions_as_frame

        is_single_row = isinstance(table, pd.Series | Mapping)
        if is_single_row:
            if as_history:
                raise ValueError("A model with `memory` needs the episode's rows so far, as a table, and not one row")
            table = _row_as_frame(table)
        mask_columns = layout.action_masks if with_masks else []
        try:
            cells = self._read_cells(table, layout, mask_columns, as_history)
            history = self._read_history(cells, layout.actions) if as_history else None
            observations = _encode(cells, layout.observations)
            masks = _encode(cells, mask_columns) == 1 if mask_columns else None
        except ValueError as error:
            raise ValueError(f"{name_in_errors(table)}: {error}") from None
        observations = observations.reshape(-1, *(space.shape or ())).astype(space.dtype)
        if is_single_row:
            observations = observations[0]

        def with_actions(actions: np.ndarray) -> "DataFrame | Series":
            frame = actions_as_frame(actions, layout.actions, cells.index)
            if is_single_row:
                return frame.astype(object).iloc[0]  # As objects, so that each column keeps its own type.
            return frame

        return EncodedRows(observations, masks, with_actions, history)

    def _read_cells(self, table: object, layout: Layout, mask_columns: list[Column], as_history: bool) -> "Cells":
        """Read the columns of the observations and masks. For a history, add those of order and action that exist."""
        from sb3_ext.datasets.tables import files
        from sb3_ext.datasets.tables.cells import Cells

        found = files.read(table, _names_of(layout.observations + mask_columns))
        if as_history:
            for name in (self.order.episode, self.order.time, self.order.terminated, *_names_of(layout.actions)):
                if name is not None:
                    with suppress(MissingColumnError):
                        found = files.read(table, [*found.columns, name])

        numbers = [column.name for column in layout.observations + layout.actions if column.kind == "number"]
        return Cells(found, numeric=[name for name in (*numbers, self.order.time) if name in found.columns])

    def _read_history(self, cells: "Cells", action_columns: list[Column]) -> RowHistory:
        """Arrange the rows as episodes as ``read_table`` did, by whichever of its columns this table has."""
        from sb3_ext.datasets.tables.times import link_rows

        def if_present(name: Hashable) -> Hashable:
            return name if name in cells.columns else None

        episode = if_present(self.order.episode)
        time = if_present(self.order.time)
        terminated = if_present(self.order.terminated)
        if episode is None:
            episodes = np.zeros(len(cells.index), int)
        else:
            episodes = cells.episode_numbers(episode, sort_labels=time is not None)
        links = link_rows(cells, time, episodes, self.order.max_gap)

        # These two have an entry for each row in order, but the last.
        rows = links.order[:-1]
        has_next_row = links.is_linked.copy()
        if terminated is not None and has_next_row.any():
            has_next_row[links.is_linked] = ~cells.take(rows[links.is_linked]).flags(terminated)

        missing = [name for name in _names_of(action_columns) if name not in cells.columns]
        if 0 < len(missing) < len(action_columns):
            raise ValueError(f"there is no column `{missing[0]}`: give all the columns of the action, or none")
        step_cells = cells.take(rows[has_next_row])
        logged_actions = None
        if has_next_row.any() and not missing:
            logged_actions = _encode(step_cells, action_columns)
        starts = np.append(True, ~has_next_row)
        return RowHistory(links.order, starts, logged_actions, step_cells.index)


def _require_ordered_categories(transitions: TableTransitions) -> None:
    """Raise an error if a column's categories are merely in alphabetical order, which an environment may not share."""
    if transitions.alphabetical_columns:
        name = transitions.alphabetical_columns[0]
        raise ValueError(
            f"nothing shows how the environment numbers the values of `{name}`. "
            f"Give them to `read_table` in the environment's order, as `categories={{{name!r}: [...]}}`."
        )


def _converted(transitions: TableTransitions, found: Layout, wanted: Layout) -> TableTransitions:
    """Return a copy of ``transitions``, which has the layout ``found``, in the layout ``wanted``."""
    converted = transitions.copy()
    for role, found_columns, wanted_columns in zip(Layout._fields, found, wanted, strict=True):
        if found_columns and wanted_columns and found_columns != wanted_columns:
            for key in transitions.keys() & {role, f"next_{role}"}:
                converted[key] = reencode(transitions[key], found_columns, wanted_columns)
    converted.layout = wanted
    return converted


def _row_as_frame(row: "Series | Mapping") -> "DataFrame":
    """Make a DataFrame of one row. A Series keeps its name as the row's label, for error messages."""
    import pandas as pd

    has_label = isinstance(row, pd.Series) and row.name is not None
    label = row.name if has_label else 0  # type: ignore[union-attr]
    return pd.DataFrame([dict(row)], pd.Index([label], tupleize_cols=False))


def _names_of(columns: list[Column]) -> list[Hashable]:
    return [column.name for column in columns]


def _encode(cells: "Cells", columns: list[Column]) -> np.ndarray:
    """Encode columns that were read under their saved names, as ``(N, total_size(columns))``."""
    return cells.matrix(_names_of(columns), columns)
