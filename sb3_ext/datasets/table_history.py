"""Deciding for the rows of a table with a model that has ``memory``.

Such a model's action depends on the earlier rows of the episode, and on the actions that were taken in them. If the
table has those actions, they are used. Otherwise the model's own decisions are taken to have been carried out.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sb3_ext.envs.observations import select_rows
from sb3_ext.memory.traces import Filter
from sb3_ext.utils.type_aliases import MemoryState, Observations

# A model's `predict` that takes the positions of rows in place of observations, with `state` and `episode_start`.
# It gives the actions as an array, even those of a `Dict` or `Tuple`.
PredictForRows: TypeAlias = Callable[..., tuple[np.ndarray, MemoryState]]


class RowHistory(NamedTuple):
    """The ``N`` rows of a table, arranged as episodes."""

    #: ``(N,)``: the positions of the rows, by episode and then by time.
    order: np.ndarray
    #: ``(N,)``: whether each row, in that order, is the first of an episode.
    starts: np.ndarray
    #: The action of each row that is not the last of its episode, in that order. None if the table has no actions.
    logged_actions: np.ndarray | None
    #: The labels of the rows in ``logged_actions``, for error messages.
    row_labels: Sequence[object]


def predict_along_history(
    predict: PredictForRows, memory: Filter, observations: Observations, history: RowHistory
) -> np.ndarray:
    """Return the model's action for each row, given the rows before it in its episode.

    The observations and the result are both in the table's own order.
    """
    if history.logged_actions is None:
        actions = _predict_row_by_row(predict, history)
    else:
        env_actions = memory.actions.from_table(history.logged_actions)
        logged = memory.actions.from_env(env_actions, len(history.logged_actions), "The table", history.row_labels)
        # No row depends on the action in an episode's last row, so any valid action can stand in for it.
        taken = np.repeat(logged[:1], len(history.order), axis=0)
        has_next_row = np.append(~history.starts[1:], False)
        taken[has_next_row] = logged
        states = memory.along(select_rows(observations, history.order), taken, history.starts)
        actions, _ = predict(history.order, state=(states[:-1],), episode_start=history.starts)
    return actions[history.order.argsort()]


def _predict_row_by_row(predict: PredictForRows, history: RowHistory) -> np.ndarray:
    """Predict in ``history.order``, and let each decision enter the memory as the action that was taken."""
    state = None
    actions = []
    for row, is_first in zip(history.order[:, None], history.starts, strict=True):
        action, state = predict(row, state=state, episode_start=is_first)
        actions.append(action)
    return np.concatenate(actions)
