"""The columns of the table that a model learnt from."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium import Space

from sb3_ext.datasets.demonstrations import TableTransitions, layout_of
from sb3_ext.datasets.tables.layout import Column, Layout, NoColumn, Order, rearranged
from sb3_ext.utils import extras
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

if TYPE_CHECKING:
    from pandas import DataFrame, Series

    from sb3_ext.datasets.tables.cells import Cells


class RowHistory(NamedTuple):
    """A table's rows as episodes."""

    order: np.ndarray
    starts: np.ndarray  # In that order.
    done: np.ndarray | None  # The logged actions of the rows that another follows from, if the table has actions.
    labels: Sequence[object]  # Of those rows.


class Rows(NamedTuple):
    """Of a table, for ``predict``. A single row is one observation, and no batch."""

    observations: np.ndarray
    masks: np.ndarray | None
    with_actions: Callable[[np.ndarray], "DataFrame | Series"]
    history: RowHistory | None


class Names(Stateful):
    """The first table that a model is given sets them, and any later one is read by them."""

    layout: Layout | None = None
    order = Order()

    def get_state(self) -> State:
        return {} if self.layout is None else {**self.layout.as_data(), "order": list(self.order)}

    def set_state(self, state: State) -> None:
        if state:
            self.layout, self.order = Layout.from_data(state), Order(*state.get("order", ()))

    def adopt(self, demonstrations: object) -> None:
        if self.layout is None and (layout := layout_of(demonstrations)):
            self.layout, self.order = layout, getattr(demonstrations, "sequence", None) or Order()

    def aligned(self, demonstrations: object, action_space: Space, has_env: bool = False) -> object:
        """Another table may have its columns in another order, and only some of the categories."""
        if not isinstance(demonstrations, TableTransitions) or (found := layout_of(demonstrations)) is None:
            return demonstrations
        wanted, logs = self.layout or found, demonstrations.copy()
        try:
            for name in logs.unordered[:1] if has_env and self.layout is None else ():
                raise ValueError(
                    f"it does not show how the environment numbers the values of `{name}`. "
                    f"Give them to `read_table` in that order, as `categories={{{name!r}: [...]}}`."
                )
            wanted.check_labels(action_space)
            for role, columns in wanted._asdict().items():
                if columns and (own := getattr(found, role)) and own != columns:
                    logs.update(
                        {key: rearranged(logs[key], own, columns) for key in logs.keys() & {role, f"next_{role}"}}
                    )
        except ValueError as error:
            raise ValueError(f"The table in `demonstrations`: {error}") from None
        logs.layout = wanted
        return demonstrations if wanted == found else logs

    def is_table(self, observation: object) -> bool:
        """Without names, a DataFrame is an array like any other."""
        return self.layout is not None and (hasattr(observation, "iloc") or isinstance(observation, Mapping))

    def read(self, table: object, space: Space, with_masks: bool = False, as_history: bool = False) -> Rows:
        if (layout := self.layout) is None:
            raise ValueError(
                "This model has no columns' names. It gets them from what `sb3_ext.offline.read_table` returns, "
                "as `demonstrations`. Use `predict` with arrays."
            )
        extras.require("offline", "Reading a table", "pandas", "pyarrow")
        import pandas as pd

        from sb3_ext.datasets.tables import files
        from sb3_ext.datasets.tables.cells import Cells, as_frame

        where = os.fspath(table) if isinstance(table, str | os.PathLike) else "The table"
        if is_one := isinstance(table, pd.Series | Mapping):
            if as_history:
                raise ValueError("A model with `memory` needs the episode's rows so far, as a table, and not one row")
            label = table.name if isinstance(table, pd.Series) and table.name is not None else 0
            table = pd.DataFrame([dict(table)], pd.Index([label], tupleize_cols=False))
        seen, allowed = layout.observations, layout.action_masks if with_masks else []
        try:
            names: list[Hashable] = [column.name for column in (*seen, *allowed)]
            found = files.read(table, names)
            for name in (*self.order[:3], *(column.name for column in layout.actions)) if as_history else ():
                with suppress(NoColumn):
                    found = found if name is None else files.read(table, [*names, name])
                    names = list(found.columns)
            numbers = [column.name for column in (*seen, *layout.actions) if column.kind == "number"]
            cells = Cells(found, [name for name in (*numbers, self.order.time) if name in names])
            history = self._history(cells, layout.actions) if as_history else None
            observations = cells.matrix([column.name for column in seen], seen)
            masks = cells.matrix([column.name for column in allowed], allowed) == 1 if allowed else None
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        observations = observations.reshape(-1, *(space.shape or ())).astype(space.dtype)

        def with_actions(actions: np.ndarray) -> "DataFrame | Series":
            frame = as_frame(actions, layout.actions, cells.index)
            return frame.astype(object).iloc[0] if is_one else frame

        return Rows(observations[0] if is_one else observations, masks, with_actions, history)

    def _history(self, cells: "Cells", actions: list[Column]) -> RowHistory:
        from sb3_ext.datasets.tables import times

        episode, time, terminated = (name if name in cells.columns else None for name in self.order[:3])
        episodes = np.zeros(len(cells.index), int) if episode is None else cells.groups(episode, time is not None)
        chain = times.sequence(cells, time, episodes, self.order.max_gap)
        order, goes_on = chain.order, chain.goes_on
        if terminated is not None and goes_on.any():
            goes_on[goes_on] = ~cells.take(order[:-1][goes_on]).flags(terminated)
        steps, names = cells.take(order[:-1][goes_on]), [column.name for column in actions]
        if 0 < len(absent := [name for name in names if name not in cells.columns]) < len(names):
            raise ValueError(f"it has no column `{absent[0]}`: give all the columns of what was done, or none")
        done = steps.matrix(names, actions) if goes_on.any() and not absent else None
        return RowHistory(order, np.append(True, ~goes_on), done, steps.index)
