"""From a table with a row for each step to transitions."""

import codecs
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sb3_ext.datasets.demonstrations import TableTransitions
from sb3_ext.datasets.tables.layout import Column, Layout, Order, as_label, as_name, position
from sb3_ext.envs.observations import narrowest
from sb3_ext.utils import extras

if TYPE_CHECKING:
    from pandas import DataFrame, Timedelta

    from sb3_ext.datasets.tables.cells import Cells
    from sb3_ext.datasets.tables.times import Chain

_MOST_DROPPED = 0.05  # The share of a table's decisions that gaps may cost before `max_gap` has to be given.

Names = str | Sequence[Hashable]
Orders = dict[Hashable, Sequence[object] | None]


def read_table(
    source: "DataFrame | str | os.PathLike",
    *,
    observations: Names,
    actions: Names,
    reward: Hashable,
    episode: Hashable | None = None,
    terminated: Hashable | None = None,
    time: Hashable | None = None,
    max_gap: float | str | timedelta | None = None,
    action_masks: Names | None = None,
    categories: Names | Mapping[Hashable, Sequence[object] | None] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> dict[str, np.ndarray]:
    """Logs as the dict that ``demonstrations=`` takes, with the columns' names. It needs the extra ``offline``.

    A row holds an observation, the action that was then taken, and the reward that followed. The next row of its
    episode is the next observation. So an episode's last row is only that, unless it terminated.

    :param source: A DataFrame, or the path of a Parquet file, a folder of Parquet parts, an Excel workbook, or CSV or
        TSV text, also as ``.gz``. A workbook or text may unpack to 1 GiB. Text may have 100,000 columns, and 131,072
        characters in a cell.
    :param observations: The columns of the observation: numbers, vectors, yes or no, or text, which is taken as
        categories and becomes one-hot. Case and spaces do not matter in names, nor in categories.
    :param actions: The columns of the action: numbers or vectors in the environment's units, or labels.
    :param reward: The column of the reward.
    :param episode: The column that tells runs apart. Their rows may be interleaved. Without it, there is one run.
    :param terminated: The column that is true where no reward can follow this row's. A time limit is no termination.
    :param time: The column of numbers or times that puts rows in order. Without it, they are in order already.
        A gap ends an episode, and so does a clock that goes back.
    :param max_gap: The longest time from a row to the next that is no gap: ``"15min"``, a ``timedelta``, or a number
        in the column's units or seconds. By default it is 1.5 times the median, and more where the steps are uneven.
        The decision before a gap is dropped. If the default would drop more than 5% of them, it has to be given.
    :param action_masks: A column for each discrete action in order, which is true where it was allowed.
    :param categories: Columns that are categories or labels though they look like numbers, or whose case counts. A
        dict gives each one's values in order; they are otherwise sorted, and at most 1,000.
    :param sheet: The workbook's sheet, if several have the columns.
    :param encoding: For text that is not UTF-8, UTF-16 or Western Windows text, such as ``"cp1251"``.
    """
    extras.require("offline", "`read_table`", "pandas", "pyarrow")
    import pandas as pd

    from sb3_ext.datasets.tables import files
    from sb3_ext.datasets.tables.cells import Cells

    seen, done = _listed("observations", observations), _listed("actions", actions)
    allowed = [] if action_masks is None else _listed("action_masks", action_masks)
    single = {"reward": reward, "episode": episode, "terminated": terminated, "time": time}
    for argument, name in single.items():
        if not isinstance(name, Hashable) or (name is None and argument == "reward"):
            raise ValueError(f"`{argument}` must be the name of one column, not {name!r:.200}")
    orders, gap = _orders(categories, list(dict.fromkeys([*seen, *done]))), _checked_gap(max_gap, time)
    encoding = encoding and codecs.lookup(encoding).name
    where = os.fspath(source) if isinstance(source, str | os.PathLike) else "The table"
    names = [*seen, *done, *allowed, *(name for name in single.values() if name is not None)]
    try:
        filled = source.dropna(how="all") if isinstance(source, pd.DataFrame) else source
        cells = Cells(files.read(filled, names, encoding, sheet), set(names) - {episode, *orders})
        transitions = _transitions(cells, steps := _steps(cells, gap, **single), seen, done, allowed, reward, orders)
    except ValueError as error:
        raise ValueError(f"{where}: {str(error).strip()}") from None
    episode, time, terminated = (None if name is None else as_name(name) for name in (episode, time, terminated))
    transitions.sequence = Order(episode, time, terminated, steps.max_gap)
    return transitions


def _listed(argument: str, names: Names) -> list[Hashable]:
    listed: list[Hashable] = list(names) if np.iterable(names) and not isinstance(names, str) else [names]
    if not listed or not all(isinstance(name, Hashable) for name in listed):
        raise ValueError(f"`{argument}` must name one column or more, not {names!r:.200}")
    return listed


def _orders(categories: Names | Mapping[Hashable, Sequence[object] | None] | None, names: list[Hashable]) -> Orders:
    if categories is None or (np.iterable(categories) and not len(categories)):
        return {}
    given = categories if isinstance(categories, Mapping) else dict.fromkeys(_listed("categories", categories))
    for name, order in given.items():
        is_list = np.iterable(order) and not isinstance(order, str | set)
        if order is not None and not (is_list and 0 < len(set(map(as_label, order))) == len(order)):
            raise ValueError(f"`categories` must list the values of `{name}`, each once, not {order!r:.200}")
    try:
        return {names[position(name, names)]: order for name, order in given.items()}
    except ValueError as error:
        raise ValueError(f"`categories` must be among `observations` and `actions`: {error}") from None


def _checked_gap(max_gap: object, time: Hashable) -> "float | Timedelta | None":
    import pandas as pd

    if max_gap is None:
        return None
    if time is None:
        raise ValueError("`max_gap` needs `time`")
    if isinstance(max_gap, timedelta | np.timedelta64) or (isinstance(max_gap, str) and not max_gap.isdigit()):
        if (length := pd.to_timedelta(max_gap, errors="coerce")) > pd.Timedelta(0):
            return length
    elif isinstance(max_gap, Real) and float(max_gap) > 0:
        return float(max_gap)
    raise ValueError(f"`max_gap` must be a positive number or a length of time, such as '15min', not {max_gap!r:.200}")


class _Steps(NamedTuple):
    """The rows that are steps, by episode and time, and for each the row of its next observation."""

    rows: np.ndarray
    following: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    n_lost: int  # Last rows that have a reward, and so were steps too.
    max_gap: float | None


def _steps(
    cells: "Cells",
    max_gap: "float | Timedelta | None",
    reward: Hashable,
    episode: Hashable,
    terminated: Hashable,
    time: Hashable,
) -> _Steps:
    from sb3_ext.datasets.tables import times

    size = len(cells.index)
    episodes = np.zeros(size, int) if episode is None else cells.groups(episode, in_order=time is not None)
    chain = times.sequence(cells, time, episodes, max_gap)
    order, goes_on = chain.order, chain.goes_on
    has_reward = cells.columns[reward].notna().to_numpy()
    next_rows, ends = np.full(size, -1), np.zeros(size, bool)
    next_rows[order[:-1][goes_on]] = order[1:][goes_on]
    if terminated is not None:  # A last row may hold nothing but the observation.
        is_filled = (next_rows >= 0) | has_reward
        ends[is_filled] = cells.take(is_filled).flags(terminated)
    is_step = ends | (next_rows >= 0)
    if max_gap is None:
        _check_default_gap(chain, has_reward, is_step, time, cells)
    if not len(rows := order[is_step[order]]):
        raise ValueError("it holds no step: an episode needs two rows with no gap between, or one that is `terminated`")
    is_cut_off = ~is_step & ~np.isin(np.arange(size), next_rows) & (np.bincount(episodes)[episodes] > 1)
    if is_cut_off.any():
        warnings.warn(
            f"Gaps in `{time}` leave {is_cut_off.sum():,} of {size:,} rows in no step, first row "
            f"{cells.index[is_cut_off.argmax()]}. If those are no gaps, pass a longer `max_gap`.",
            stacklevel=3,
        )
    following = np.where(ends[rows], rows, next_rows[rows])
    n_lost = int(np.count_nonzero(~is_step & has_reward))
    return _Steps(rows, following, ends[rows], ~is_step[following], n_lost, chain.max_gap)


def _check_default_gap(
    chain: "Chain", is_decision: np.ndarray, is_step: np.ndarray, time: Hashable, cells: "Cells"
) -> None:
    """Ask for ``max_gap`` if the default one drops many decisions.

    Those before a gap are often of one kind, such as Fridays, and only the user knows whether the process runs on.
    """
    if chain.intervals is None:
        return
    rows = chain.order[:-1]
    is_dropped = is_decision[rows] & ~is_step[rows] & np.isfinite(chain.intervals)
    if is_dropped.sum() <= _MOST_DROPPED * is_decision.sum():
        return
    gaps = chain.intervals[is_dropped]
    usual_gap = np.quantile(gaps, 0.5, method="higher")
    joining = f"`{chain.as_argument(gaps.max())}` to join the rows across all of them"
    if usual_gap < gaps.max():
        joining += f", or `{chain.as_argument(usual_gap)}` to join {np.count_nonzero(gaps <= usual_gap):,} of them"
    cutting = chain.as_argument(chain.intervals[chain.goes_on].max())
    raise ValueError(
        f"cutting at the gaps in `{time}` would drop {len(gaps):,} of its {is_decision.sum():,} decisions, first that "
        f"of row {cells.index[rows[is_dropped.argmax()]]}. If the process runs on through the gaps, pass {joining}. "
        f"If it starts afresh after each, pass `{cutting}` to cut there."
    )


def _transitions(
    cells: "Cells",
    found: _Steps,
    seen: list[Hashable],
    done: list[Hashable],
    allowed: list[Hashable],
    reward: Hashable,
    orders: Orders,
) -> TableTransitions:
    rows, following, steps = found.rows, found.following, cells.take(found.rows)
    layout = Layout(
        [cells.describe(name, False, name in orders, orders.get(name)) for name in seen],
        [steps.describe(name, True, name in orders, orders.get(name)) for name in done],
        [Column(as_name(name), "flag") for name in allowed],
    )
    observed = narrowest(cells.matrix(seen, layout.observations))
    transitions = TableTransitions(
        observations=observed[rows],
        actions=steps.matrix(done, layout.actions),
        rewards=steps.rewards(reward),
        next_observations=observed[following],
        terminations=found.terminated,
        truncations=found.truncated,
    )
    if allowed:
        masks = cells.matrix(allowed, layout.action_masks) == 1
        transitions.update(action_masks=masks[rows], next_action_masks=masks[following])
    transitions.rows, transitions.layout, transitions.n_lost = steps.index, layout, found.n_lost
    transitions.unordered = [
        column.name
        for name, column in zip([*seen, *done], [*layout.observations, *layout.actions], strict=True)
        if orders.get(name) is None and cells.has_no_order(name, column)
    ]
    return transitions
