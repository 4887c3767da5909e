"""Giving SB3's replay buffers the ``get_state`` and ``set_state`` that the built-in buffer has.

The state has the same layout for all of them, so a file from one kind of buffer can fill another.
"""

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.envs.observations import map_observations
from sb3_ext.replay.any_buffer import oldest_first
from sb3_ext.replay.buffer import COLUMNS
from sb3_ext.replay.observations import check_array
from sb3_ext.saving.archive import FileError
from sb3_ext.utils import sb3_internals
from sb3_ext.utils.type_aliases import State

# HER's further arrays: the row at which each step's episode starts, and that episode's length.
_HER_COLUMNS = ("ep_start", "ep_length")


def get_state(buffer: ReplayBuffer) -> State:
    """Return the filled rows of one of SB3's buffers, in the layout of the built-in ``ReplayBuffer.get_state``."""
    rows: slice | np.ndarray = slice(buffer.size())
    next_rows = rows
    position = buffer.pos
    next_observations = getattr(buffer, "next_observations", None)
    if next_observations is None:
        # With `optimize_memory_usage`, the next observation is in the following row, so the rows are put in order.
        # Otherwise they stay in place, which HER needs because its rows refer to each other by position.
        rows, next_observations, next_rows = oldest_first(buffer)
        position = len(rows)

    state = {name: getattr(buffer, name)[rows] for name in COLUMNS}
    state["actions"] = state["actions"].astype(sb3_internals.stored_dtype(buffer.action_space.dtype), copy=False)
    state["pos"] = position
    state["observations"] = map_observations(
        lambda current, following: {"current": current[rows], "following": following[next_rows]},
        buffer.observations,
        next_observations,
    )
    if isinstance(buffer, HerReplayBuffer):
        her = {name: getattr(buffer, name)[rows] for name in _HER_COLUMNS}
        her["open_since"] = sb3_internals.episode_starts(buffer)
        her["infos"] = buffer.infos[rows] if buffer.copy_info_dict else []
        state["her"] = her
    return state


def set_state(buffer: ReplayBuffer, state: State, file_name: str) -> None:
    """Fill one of SB3's buffers from a saved state. Its size cannot change, so the rows have to fit as they lie."""
    n_filled = len(state["rewards"])
    position = int(state["pos"])
    is_full = n_filled == buffer.buffer_size
    has_wrapped_around = position != n_filled
    if n_filled > buffer.buffer_size or (has_wrapped_around and not is_full):
        raise FileError(f"{file_name} needs a model with `buffer_size={n_filled * buffer.n_envs}`")

    def fill(array: np.ndarray, saved: np.ndarray, rows: slice | np.ndarray = slice(n_filled)) -> None:
        array[rows] = check_array(saved, (n_filled, *array.shape[1:]), array.dtype, "arrays")

    observations = state["observations"]
    if hasattr(buffer, "next_observations"):
        map_observations(lambda array, saved: fill(array, saved["following"]), buffer.next_observations, observations)
    else:  # With `optimize_memory_usage`, each goes in the following row.
        following_rows = np.arange(1, n_filled + 1) % buffer.buffer_size
        fill(buffer.observations, observations["following"], following_rows)
    map_observations(lambda array, saved: fill(array, saved["current"]), buffer.observations, observations)
    for column in COLUMNS:
        fill(getattr(buffer, column), state[column])
    buffer.pos = position % buffer.buffer_size
    buffer.full = is_full

    if isinstance(buffer, HerReplayBuffer):
        her = state["her"]
        for column in _HER_COLUMNS:
            fill(getattr(buffer, column), her[column])
        sb3_internals.episode_starts(buffer)[:] = her["open_since"]
        if her["infos"]:
            buffer.infos[:n_filled] = her["infos"]
