"""Deciding with ``memory`` for the rows of a table, which are a history."""

from collections.abc import Callable

import numpy as np

from sb3_ext.datasets.column_names import RowHistory
from sb3_ext.envs.observations import take
from sb3_ext.memory.traces import Filter
from sb3_ext.utils.type_aliases import Observations, Recalled


def along_history(
    predict: Callable[..., tuple[np.ndarray, Recalled]], memory: Filter, observations: Observations, history: RowHistory
) -> np.ndarray:
    """A decision for each row. ``predict`` takes the places of rows, and keywords."""
    order, starts, done, labels = history
    if done is None:
        state, actions = None, []
        for row, is_first in zip(order[:, None], starts, strict=True):
            chosen, state = predict(row, state=state, episode_start=is_first)
            actions.append(chosen)
        return np.concatenate(actions)[order.argsort()]
    some = memory.actions.from_env(done, len(done), "The table", labels)
    (stored := np.repeat(some[:1], len(order), axis=0))[:-1][~starts[1:]] = some  # No row follows from the others.
    states = memory.along(take(observations, order), stored, starts)
    return predict(order, state=(states[:-1],), episode_start=starts)[0][order.argsort()]
