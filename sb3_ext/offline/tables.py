"""From a table with a row for each step to transitions."""

import csv
import os
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sb3_ext import _extras
from sb3_ext._spaces import narrowest
from sb3_ext.saving.demonstrations import TableTransitions

if TYPE_CHECKING:
    from pandas import DataFrame

    from sb3_ext.offline.cells import Cells

Names = str | Sequence[Hashable]


def read_table(
    source: "DataFrame | str | os.PathLike",
    *,
    observations: Names,
    actions: Names,
    reward: Hashable,
    episode: Hashable | None = None,
    terminated: Hashable | None = None,
    time: Hashable | None = None,
    action_masks: Names | None = None,
) -> dict[str, np.ndarray]:
    """Logs as the dict that ``demonstrations=`` takes. It needs the extra ``offline``.

    A row holds an observation, the action that was then taken, and the reward that followed. The next row of its
    episode is the next observation. So an episode's last row is only that, unless it terminated.

    :param source: A DataFrame, or the path of a CSV, TSV or Parquet file.
    :param observations: The columns of the observation. Case and spaces in names do not matter.
    :param actions: The columns of the action, in the environment's units.
    :param reward: The column of the reward.
    :param episode: The column that tells runs apart. Their rows may be interleaved. Without it, there is one run.
    :param terminated: The column that is true where no reward can follow this row's. A time limit is no termination.
    :param time: The column of numbers or times that puts rows in order. Without it, they are in order already.
    :param action_masks: A column for each discrete action, which is true where it was allowed.
    """
    _extras.require("offline", "`read_table`", "pandas")
    from sb3_ext.offline.cells import Cells

    seen, done = _listed("observations", observations), _listed("actions", actions)
    allowed = [] if action_masks is None else _listed("action_masks", action_masks)
    single = {"reward": reward, "episode": episode, "terminated": terminated, "time": time}
    for argument, name in single.items():
        if not isinstance(name, Hashable) or (name is None and argument == "reward"):
            raise ValueError(f"`{argument}` must be the name of one column, not {name!r:.200}")
    where = os.fspath(source) if isinstance(source, str | os.PathLike) else "The table"
    try:
        named = [name for name in single.values() if name is not None]
        cells = Cells(source, [*seen, *done, *allowed, *named], episode)
        return _transitions(cells, seen, done, allowed, **single)
    except UnicodeError:
        raise ValueError(f"{where} is not UTF-8 text. Save it as CSV UTF-8, or pass a DataFrame.") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{where}: {str(error).strip()}") from None


def _listed(argument: str, names: Names) -> list[Hashable]:
    listed: list[Hashable] = list(names) if np.iterable(names) and not isinstance(names, str) else [names]
    if not listed or not all(isinstance(name, Hashable) for name in listed):
        raise ValueError(f"`{argument}` must name one column or more, not {names!r:.200}")
    return listed


def _transitions(
    cells: "Cells",
    seen: list[Hashable],
    done: list[Hashable],
    allowed: list[Hashable],
    reward: Hashable,
    episode: Hashable,
    terminated: Hashable,
    time: Hashable,
) -> TableTransitions:
    order, next_rows = _sequence(cells, episode, time)
    is_last = next_rows < 0
    ends = np.zeros(len(order), bool)
    if terminated is not None:  # A last row may hold nothing but the observation.
        ends = cells.flags(terminated, is_used=~is_last | cells.column(reward).notna().to_numpy())
    is_step = ends | ~is_last
    rows = order[is_step[order]]
    if not len(rows):
        raise ValueError("it holds no step: an episode needs two rows, or one that is `terminated`")
    following = np.where(ends[rows], rows, next_rows[rows])
    observed = narrowest(np.stack([cells.numbers(name) for name in seen], axis=1))
    taken = np.stack([cells.numbers(name, is_step)[rows] for name in done], axis=1)
    transitions = TableTransitions(
        observations=observed[rows],
        actions=taken,
        rewards=cells.numbers(reward, is_step)[rows],
        next_observations=observed[following],
        terminations=ends[rows],
        truncations=~is_step[following],
    )
    if allowed:
        masks = np.stack([cells.flags(name) for name in allowed], axis=1)
        transitions.update(action_masks=masks[rows], next_action_masks=masks[following])
    transitions.rows = cells.frame.index[rows]
    return transitions


def _sequence(cells: "Cells", episode: Hashable, time: Hashable) -> tuple[np.ndarray, np.ndarray]:
    """The rows by episode and time, and each row's next one in its episode, or -1."""
    size = len(cells.frame)
    episodes = np.zeros(size, int) if episode is None else cells.groups(episode, in_order=time is not None)
    times = np.arange(size) if time is None else cells.ranks(time)
    order, next_rows = np.lexsort((times, episodes)), np.full(size, -1)
    goes_on = episodes[order[1:]] == episodes[order[:-1]]
    next_rows[order[:-1][goes_on]] = order[1:][goes_on]
    cells.refuse(time, (next_rows >= 0) & (times[next_rows] == times), "a time that no other row of its `episode` has")
    return order, next_rows
