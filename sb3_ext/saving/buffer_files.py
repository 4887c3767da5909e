"""Replay buffers on disk: arrays and plain data. Only a buffer that holds anything else is pickled, as by SB3."""

import io
import json
from collections.abc import Mapping
from functools import partial
from typing import IO, Any

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.her import HerReplayBuffer
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from sb3_ext.envs.actions import DISCRETE_SPACES, actions_for
from sb3_ext.envs.observations import all_finite, map_observations
from sb3_ext.replay.any_buffer import PLAIN_BUFFERS, oldest_first
from sb3_ext.replay.buffer import COLUMNS, OPTIONS, ReplayBuffer
from sb3_ext.replay.observations import check_array
from sb3_ext.saving import archive, classes, moved_modules, unpickling
from sb3_ext.saving.archive import Archive, FileError, Source
from sb3_ext.saving.codec import Decoder, Encoder, Json, NotData
from sb3_ext.settings import cleaned
from sb3_ext.utils import sb3_internals
from sb3_ext.utils.nested import leaves

_SUFFIX = ".pkl"  # What SB3's callbacks and the zoo look for.
_HER_COLUMNS = ("ep_start", "ep_length")
_MUST_MATCH = ("n_envs", "observation_space", "action_space")


def save(buffer: buffers.ReplayBuffer, target: Source) -> None:
    if buffer is None:
        raise ValueError("The model has no replay buffer to save")
    encoder = Encoder(names_classes=True)
    try:
        data = as_data(buffer, encoder)
    except NotData:
        with archive.atomic_writer(target, _SUFFIX) as file:
            archive.Pickler(file).dump(buffer)
        return
    with archive.write(target, _SUFFIX, {"content": "replay buffer"}, data, encoder.arrays):
        pass


def as_data(buffer: buffers.ReplayBuffer, encoder: Encoder) -> dict[str, Json]:
    """Raises ``NotData``, and then leaves none of the buffer's arrays in ``encoder``."""
    kind, before = type(buffer), len(encoder.arrays)
    data = {name: getattr(buffer, name) for name in _MUST_MATCH}
    if isinstance(buffer, ReplayBuffer):
        data["state"] = buffer.get_state()
    elif kind in (HerReplayBuffer, *PLAIN_BUFFERS):
        data["state"] = _stock_state(buffer)
    if kind not in (ReplayBuffer, HerReplayBuffer, *PLAIN_BUFFERS):
        data |= {"class": classes.name_of(kind), "attributes": _own_attributes(buffer)}
    try:
        if isinstance(buffer, HerReplayBuffer):
            # A line of JSON for each row, in an array: a million of them would not fit in `data`.
            holder = data["attributes"] if "class" in data else data["state"]["her"]
            lines = (json.dumps(encoder.encode(list(row))) for row in holder["infos"])
            holder["infos"] = np.frombuffer("\n".join(lines).encode(), np.uint8)
        encoded = {name: encoder.encode(value) for name, value in data.items()}
        if "class" in data and len(json.dumps(encoded, indent=1)) > archive.MAX_JSON_BYTES // 2:
            raise NotData  # Transitions in Python's lists.
    except NotData:
        encoder.forget_arrays(before)
        raise
    return encoded


def _own_attributes(buffer: buffers.ReplayBuffer) -> dict[str, object]:
    """Of a subclass of ours, those that it adds. Of any other class, all."""
    attributes = classes.state_of(buffer)
    if attributes is None:
        raise NotData
    # The user's arrays may have a row for each of the buffer's, so it keeps its size.
    left_out = _our_attributes(buffer) - {"buffer_size"} if isinstance(buffer, ReplayBuffer) else {"device"}
    return {name: value for name, value in attributes.items() if name not in left_out}


def _our_attributes(buffer: buffers.ReplayBuffer) -> set[str]:
    """Compiled code trusts these, so only ``set_state`` may take them from a file."""
    return {*vars(ReplayBuffer(1, buffer.observation_space, buffer.action_space, "cpu")), *vars(ReplayBuffer)}


def load(source: Source, empty: buffers.ReplayBuffer, allow_pickle: bool) -> buffers.ReplayBuffer:
    """Fill ``empty``, the buffer that the model would build, or return one of the class that the file has."""
    with archive.opened(source, _SUFFIX) as (file, name):
        start = file.tell()
        is_zip = file.read(2) == b"PK"
        file.seek(start)
        if not is_zip:
            return _load_pickled(file, name, empty, allow_pickle)
        with Archive(file, _SUFFIX, name) as zipped:
            if zipped.header is None or zipped.header.get("content") != "replay buffer":
                raise FileError(f"{name} is not a replay buffer. Open a model with `load`.")
            return from_data(zipped.json("data"), zipped, empty, allow_pickle)


def from_data(
    entries: dict[str, Any], file: Archive, empty: buffers.ReplayBuffer, may_import: bool
) -> buffers.ReplayBuffer:
    decoder = Decoder(file.array, partial(classes.find, may_import=may_import))

    def infos(lines: np.ndarray) -> list[object]:
        return [decoder.decode(file.parse(line)) for line in io.BytesIO(lines.tobytes())]

    with file.reading():
        _check_fit({key: decoder.decode(entries[key]) for key in _MUST_MATCH}, empty, file.name)
        buffer, attributes = empty, decoder.decode(entries.get("attributes"))
        if "class" in entries:
            buffer = _own_buffer(entries["class"], empty, may_import)
            if not isinstance(buffer, ReplayBuffer):
                if isinstance(buffer, HerReplayBuffer):
                    attributes["infos"] = np.array(infos(attributes["infos"]), object)
                    strategy = attributes["goal_selection_strategy"]
                    if not isinstance(strategy, GoalSelectionStrategy):  # Release 0.2.0 wrote its name.
                        attributes["goal_selection_strategy"] = KEY_TO_GOAL_STRATEGY[strategy]
                classes.set_state(buffer, attributes)
                return buffer
            rows, ours = cleaned("buffer_size", attributes["buffer_size"]), _our_attributes(empty)
            attributes = {name: value for name, value in attributes.items() if name not in ours}
            size = {"buffer_size": rows} if attributes else {}
            classes.set_state(buffer, {**vars(empty), **attributes, **size})
        state = decoder.decode(entries["state"])
        _check_values(state, buffer)
        if "her" in state:
            state["her"]["infos"] = infos(state["her"]["infos"])
        _restore(buffer, state, file.name)
        if "class" in entries:  # Again, since filling the buffer may have reset them.
            vars(buffer).update(attributes)
    return buffer


def _own_buffer(name: str, empty: buffers.ReplayBuffer, may_import: bool) -> buffers.ReplayBuffer:
    """Without attributes."""
    is_the_models = name.partition("#")[0] == classes.name_of(type(empty)).partition("#")[0]
    kind = type(empty) if is_the_models else classes.find(name, buffers.BaseBuffer, may_import=may_import)
    if issubclass(kind, ReplayBuffer) and not isinstance(empty, ReplayBuffer):
        raise ValueError(f"it needs a model with `replay_buffer_class={kind.__name__}`")
    return object.__new__(kind)


def _load_pickled(file: IO[bytes], name: str, empty: buffers.ReplayBuffer, allow_pickle: bool) -> buffers.ReplayBuffer:
    try:
        buffer = moved_modules.unpickle(file) if allow_pickle else unpickling.load(file, name)
    except FileError as error:
        raise FileError(f"{error}. Unpickling can run any code: pass `allow_pickle=True` if you trust it.") from None
    except Exception as error:
        raise FileError(f"{name} is truncated, damaged or not a replay buffer ({error!r:.300})") from error
    if not isinstance(buffer, buffers.ReplayBuffer):
        raise FileError(f"{name} holds a {type(buffer).__name__}, not a replay buffer")
    _check_fit({key: getattr(buffer, key, None) for key in _MUST_MATCH}, empty, name)
    if not hasattr(buffer, "timeouts"):  # Before SB3 1.1.
        buffer.handle_timeout_termination, buffer.timeouts = False, np.zeros_like(buffer.dones)
    if isinstance(empty, ReplayBuffer) and type(buffer) in PLAIN_BUFFERS:
        try:
            _check_values(state := _stock_state(buffer), empty)
            empty.set_state(state)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise FileError(f"{name} is damaged or cannot be used: {error!s:.600}") from error
        return empty
    if isinstance(buffer, ReplayBuffer) and isinstance(empty, ReplayBuffer):  # The model's options apply.
        state = buffer.get_state()
        vars(buffer).update({option: getattr(empty, option) for option in (*OPTIONS, "buffer_size")})
        buffer.set_state(state)
    return buffer


def _check_fit(saved: Mapping[str, object], buffer: buffers.ReplayBuffer, name: str) -> None:
    for key, value in saved.items():
        if value != getattr(buffer, key):
            raise FileError(f"{name} was filled with `{key}` {value!s:.300}, and this model has {getattr(buffer, key)}")


def _check_values(state: dict[str, Any], buffer: buffers.ReplayBuffer) -> None:
    """SB3 stores whatever it is given, and compiled code takes a discrete action as an index."""
    if not all(all_finite(part) for part in leaves(state) if isinstance(part, np.ndarray)):
        raise ValueError("it holds NaN or infinite values")
    for part in filter(None, (state, state.get("demonstrations"))):
        taken = part["actions"][~part["gaps"]] if "gaps" in part else part["actions"]
        if isinstance(buffer.action_space, DISCRETE_SPACES) and len(rows := taken.reshape(-1, buffer.action_dim)):
            actions_for(buffer.action_space).from_env(rows, len(rows), "it")


def _stock_state(buffer: buffers.ReplayBuffer) -> dict[str, Any]:
    """One of SB3's buffers in the layout of ``ReplayBuffer.get_state``."""
    rows: slice | np.ndarray = slice(buffer.size())
    pos, next_source, next_rows = buffer.pos, getattr(buffer, "next_observations", None), rows
    if next_source is None:  # Only then must the rows move. HER's refer to each other by position.
        rows, next_source, next_rows = oldest_first(buffer)
        pos = len(rows)
    state = {name: getattr(buffer, name)[rows] for name in COLUMNS}
    state["actions"] = state["actions"].astype(sb3_internals.stored_dtype(buffer.action_space.dtype), copy=False)
    state["pos"] = pos
    state["observations"] = map_observations(
        lambda current, after: {"current": current[rows], "following": after[next_rows]},
        buffer.observations,
        next_source,
    )
    if isinstance(buffer, HerReplayBuffer):
        state["her"] = {name: getattr(buffer, name)[rows] for name in _HER_COLUMNS}
        state["her"].update(
            open_since=sb3_internals.episode_starts(buffer), infos=buffer.infos[rows] if buffer.copy_info_dict else []
        )
    return state


def _restore(buffer: buffers.ReplayBuffer, state: dict[str, Any], name: str) -> None:
    if isinstance(buffer, HerReplayBuffer) and "her" not in state:
        raise FileError(f"{name} was not filled by HerReplayBuffer, which this model uses")
    if isinstance(buffer, ReplayBuffer):
        buffer.set_state(state)
        return
    filled, pos = len(state["rewards"]), int(state["pos"])
    if filled > buffer.buffer_size or (pos != filled and filled != buffer.buffer_size):
        raise FileError(f"{name} needs a model with `buffer_size={filled * buffer.n_envs}`")

    def fill(array: np.ndarray, saved: np.ndarray, rows: slice | np.ndarray = slice(filled)) -> None:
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
        sb3_internals.episode_starts(buffer)[:] = state["her"]["open_since"]
        if state["her"]["infos"]:
            buffer.infos[:filled] = state["her"]["infos"]
