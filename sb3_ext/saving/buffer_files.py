"""Replay buffers on disk: ours and SB3's own classes as arrays, and anything else pickled as SB3 does."""

import io
import json
import pickle
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.her import HerReplayBuffer

from sb3_ext._spaces import all_finite, map_observations
from sb3_ext.replay.any_buffer import PLAIN_BUFFERS, oldest_first
from sb3_ext.replay.buffer import COLUMNS, OPTIONS, ReplayBuffer
from sb3_ext.replay.observations import check_array
from sb3_ext.saving import archive
from sb3_ext.saving.archive import Archive, FileError, Source
from sb3_ext.saving.codec import Decoder, Encoder, NotData

_SUFFIX = ".pkl"  # What SB3's callbacks and the zoo look for.
_HER_COLUMNS = ("ep_start", "ep_length")
_MUST_MATCH = ("n_envs", "observation_space", "action_space")


def save(buffer: buffers.ReplayBuffer, target: Source) -> None:
    if buffer is None:
        raise ValueError("The model has no replay buffer to save")
    encoder = Encoder()
    try:
        if type(buffer) not in (ReplayBuffer, HerReplayBuffer, *PLAIN_BUFFERS):
            raise NotData
        state = buffer.get_state() if isinstance(buffer, ReplayBuffer) else _stock_state(buffer)
        if "her" in state:
            # A line of JSON for each row, in an array: a million of them would not fit in `data`.
            lines = (json.dumps(encoder.encode(list(row))) for row in state["her"]["infos"])
            state["her"]["infos"] = np.frombuffer("\n".join(lines).encode(), np.uint8)
        data = encoder.encode({**{name: getattr(buffer, name) for name in _MUST_MATCH}, "state": state})
    except NotData:
        with archive.atomic_writer(target, _SUFFIX) as file:
            cloudpickle.dump(buffer, file)  # As for a model, so that a class from `__main__` goes along.
        return
    with archive.write(target, _SUFFIX, {"content": "replay buffer"}, data, encoder.arrays):
        pass


def load(source: Source, empty: Any, allow_pickle: bool) -> Any:
    """Fill ``empty``, the buffer that the model would build, or return a pickled one of another class."""
    with archive.opened(source, _SUFFIX) as (file, name):
        start = file.tell()
        is_zip = file.read(2) == b"PK"
        file.seek(start)
        if not is_zip:
            return _load_pickled(file, name, empty, allow_pickle)
        with Archive(file, _SUFFIX, name) as zipped:
            if zipped.header is None or zipped.header.get("content") != "replay buffer":
                raise FileError(f"{name} is not a replay buffer. Open a model with `load`.")
            entries, decoder = zipped.json("data"), Decoder(zipped.array)
            with zipped.reading():
                _check_fit({key: decoder.decode(entries[key]) for key in _MUST_MATCH}, empty, name)
                state = decoder.decode(entries["state"])
                if not (all_finite(state["rewards"]) and all_finite(state["actions"])):
                    raise ValueError("it holds NaN or infinite values")
                if "her" in state:
                    lines = io.BytesIO(state["her"]["infos"].tobytes())
                    state["her"]["infos"] = [decoder.decode(zipped.parse(line)) for line in lines]
                _restore(empty, state, name)
    return empty


def _load_pickled(file: Any, name: str, empty: Any, allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise FileError(
            f"{name} is damaged or pickled, and unpickling can run any code. Pass `allow_pickle=True` if you trust it."
        )
    try:
        buffer = pickle.load(file)
    except Exception as error:
        raise FileError(f"{name} is truncated, damaged or not a replay buffer ({error!r:.300})") from error
    if not isinstance(buffer, buffers.ReplayBuffer):
        raise FileError(f"{name} holds a {type(buffer).__name__}, not a replay buffer")
    _check_fit({key: getattr(buffer, key) for key in _MUST_MATCH}, empty, name)
    if not hasattr(buffer, "timeouts"):  # Before SB3 1.1.
        buffer.handle_timeout_termination, buffer.timeouts = False, np.zeros_like(buffer.dones)
    if isinstance(empty, ReplayBuffer) and type(buffer) in PLAIN_BUFFERS:
        empty.set_state(_stock_state(buffer))
        return empty
    if isinstance(buffer, ReplayBuffer) and isinstance(empty, ReplayBuffer):  # The model's options apply.
        state = buffer.get_state()
        vars(buffer).update({option: getattr(empty, option) for option in (*OPTIONS, "buffer_size")})
        buffer.set_state(state)
    return buffer


def _check_fit(saved: dict[str, Any], buffer: buffers.ReplayBuffer, name: str) -> None:
    for key, value in saved.items():
        if value != getattr(buffer, key):
            raise FileError(f"{name} was filled with `{key}` {value!s:.300}, and this model has {getattr(buffer, key)}")


def _stock_state(buffer: Any) -> dict[str, Any]:
    """One of SB3's buffers in the layout of ``ReplayBuffer.get_state``."""
    rows: Any = slice(buffer.size())
    pos, next_source, next_rows = buffer.pos, getattr(buffer, "next_observations", None), rows
    if next_source is None:  # Only then must the rows move. HER's refer to each other by position.
        rows, next_source, next_rows = oldest_first(buffer)
        pos = len(rows)
    state = {name: getattr(buffer, name)[rows] for name in COLUMNS}
    state["actions"] = state["actions"].astype(buffer._maybe_cast_dtype(buffer.action_space.dtype), copy=False)
    state["pos"] = pos
    state["observations"] = map_observations(
        lambda current, after: {"current": current[rows], "following": after[next_rows]},
        buffer.observations,
        next_source,
    )
    if isinstance(buffer, HerReplayBuffer):
        state["her"] = {name: getattr(buffer, name)[rows] for name in _HER_COLUMNS}
        state["her"].update(
            open_since=buffer._current_ep_start, infos=buffer.infos[rows] if buffer.copy_info_dict else []
        )
    return state


def _restore(buffer: Any, state: dict[str, Any], name: str) -> None:
    if isinstance(buffer, HerReplayBuffer) and "her" not in state:
        raise FileError(f"{name} was not filled by HerReplayBuffer, which this model uses")
    if isinstance(buffer, ReplayBuffer):
        buffer.set_state(state)
        return
    filled, pos = len(state["rewards"]), int(state["pos"])
    if filled > buffer.buffer_size or (pos != filled and filled != buffer.buffer_size):
        raise FileError(f"{name} needs a model with `buffer_size={filled * buffer.n_envs}`")

    def fill(array: np.ndarray, saved: np.ndarray, rows: Any = slice(filled)) -> None:
        array[rows] = check_array(saved, (filled, *array.shape[1:]), array.dtype, "arrays")

    if hasattr(buffer, "next_observations"):
        map_observations(
            lambda to, saved: fill(to, saved["following"]), buffer.next_observations, state["observations"]
        )
    else:
        fill(buffer.observations, state["observations"]["following"], np.arange(1, filled + 1) % buffer.buffer_size)
    map_observations(lambda to, saved: fill(to, saved["current"]), buffer.observations, state["observations"])
    for column in COLUMNS:
        fill(getattr(buffer, column), state[column])
    buffer.pos, buffer.full = pos % buffer.buffer_size, filled == buffer.buffer_size
    if isinstance(buffer, HerReplayBuffer):
        for column in _HER_COLUMNS:
            fill(getattr(buffer, column), state["her"][column])
        buffer._current_ep_start[:] = state["her"]["open_since"]
        if state["her"]["infos"]:
            buffer.infos[:filled] = state["her"]["infos"]
