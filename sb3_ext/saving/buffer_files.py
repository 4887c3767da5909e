"""Saving and loading replay buffers, as arrays and plain data in a zip file.

The entries of a buffer's file are:

- ``n_envs`` and the two spaces, which have to match the model that loads it;
- ``state``, the filled rows, for the built-in buffer with its subclasses, and for SB3's own classes;
- ``class`` and ``attributes``, for a class of the user's.

Only a buffer that holds more than data is pickled, as by SB3. In this module, ``ReplayBuffer`` is the built-in class,
and ``buffers.ReplayBuffer`` is SB3's, which all the others extend.
"""

import io
import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import IO, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.her import HerReplayBuffer
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from sb3_ext.envs.action_structure import DISCRETE_SPACES, STRUCTURED_SPACES, check_same_order
from sb3_ext.envs.actions import actions_for
from sb3_ext.envs.observations import all_finite
from sb3_ext.replay.any_buffer import PLAIN_BUFFERS
from sb3_ext.replay.buffer import OPTIONS, ReplayBuffer
from sb3_ext.saving import archive, classes, moved_modules, sb3_buffers, unpickling
from sb3_ext.saving.archive import Archive, FileError, Source
from sb3_ext.saving.codec import Decoder, Encoder, Json, NotData
from sb3_ext.settings import cleaned
from sb3_ext.utils.nested import leaves
from sb3_ext.utils.type_aliases import State

# The file is no pickle, but SB3's callbacks and the zoo look for this suffix.
_SUFFIX = ".pkl"
# The attributes in which a saved buffer and the model's have to agree.
_MUST_MATCH = ("n_envs", "observation_space", "action_space")
# The entry that holds the model's action space, if that is a `Dict` or a `Tuple`.
_STRUCTURE = "structured_action_space"
_SB3_BUFFERS = (HerReplayBuffer, *PLAIN_BUFFERS)


# ---- Saving


def save(buffer: buffers.ReplayBuffer, target: Source, action_space: spaces.Space) -> None:
    """Write a buffer to a file of its own: as data if that can be done, and as a pickle if not.

    :param action_space: The model's. A buffer holds a ``Dict``'s actions flat, and does not know the order of the keys.
    """
    if buffer is None:
        raise ValueError("The model has no replay buffer to save")
    encoder = Encoder(names_classes=True)
    try:
        entries = as_data(buffer, encoder)
    except NotData:
        with archive.atomic_writer(target, _SUFFIX) as file:
            archive.Pickler(file).dump(buffer)
        return
    if isinstance(action_space, STRUCTURED_SPACES):
        entries[_STRUCTURE] = encoder.encode(action_space)
    with archive.write(target, _SUFFIX, {"content": "replay buffer"}, entries, encoder.arrays):
        pass  # A buffer has no further members.


def as_data(buffer: buffers.ReplayBuffer, encoder: Encoder) -> dict[str, Json]:
    """Return a buffer's entries as JSON. If it is not data, raise ``NotData`` and leave ``encoder`` as it was."""
    cls = type(buffer)
    is_users_class = cls is not ReplayBuffer and cls not in _SB3_BUFFERS
    values = {name: getattr(buffer, name) for name in _MUST_MATCH}
    if isinstance(buffer, ReplayBuffer):
        values["state"] = buffer.get_state()
    elif cls in _SB3_BUFFERS:
        values["state"] = sb3_buffers.get_state(buffer)
    if is_users_class:
        values["class"] = classes.name_of(cls)
        values["attributes"] = _users_attributes(buffer)

    n_arrays_before = len(encoder.arrays)
    try:
        if isinstance(buffer, HerReplayBuffer):
            holder = values["attributes"] if is_users_class else values["state"]["her"]
            holder["infos"] = _encode_infos(holder["infos"], encoder)
        entries = {name: encoder.encode(value) for name, value in values.items()}
        # A class that keeps its transitions in Python's lists could pass the limit on JSON.
        if is_users_class and len(json.dumps(entries, indent=1)) > archive.MAX_JSON_BYTES // 2:
            raise NotData
    except NotData:
        encoder.forget_arrays(n_arrays_before)
        raise
    return entries


def _encode_infos(infos: Iterable[Iterable[dict]], encoder: Encoder) -> np.ndarray:
    """Encode HER's ``info`` dicts as an array of bytes with a line of JSON for each row.

    A million of them would not fit in the member ``data``.
    """
    lines = (json.dumps(encoder.encode(list(row))) for row in infos)
    return np.frombuffer("\n".join(lines).encode(), np.uint8)


def _users_attributes(buffer: buffers.ReplayBuffer) -> dict[str, object]:
    """Return what the user's subclass adds to the built-in buffer, or all the attributes of any other class."""
    attributes = classes.state_of(buffer)
    if attributes is None:
        raise NotData
    left_out = {"device"}
    if isinstance(buffer, ReplayBuffer):
        # The size is saved, since the user's arrays may have a row for each of the buffer's.
        left_out = _built_in_attribute_names(buffer) - {"buffer_size"}
    return {name: value for name, value in attributes.items() if name not in left_out}


def _built_in_attribute_names(buffer: buffers.ReplayBuffer) -> set[str]:
    """Return the built-in buffer's attribute names. Compiled code trusts those, so only ``set_state`` sets them."""
    blank = ReplayBuffer(1, buffer.observation_space, buffer.action_space, "cpu")
    return {*vars(blank), *vars(ReplayBuffer)}


# ---- Loading


def load(
    source: Source, empty: buffers.ReplayBuffer, action_space: spaces.Space, allow_pickle: bool
) -> buffers.ReplayBuffer:
    """Read a buffer's file, this package's or SB3's.

    :param empty: The buffer that the model would build.
    :param action_space: The model's.
    :return: ``empty`` filled with the rows, or a new buffer if the file needs another class.
    """
    with archive.opened(source, _SUFFIX) as (file, name):
        start = file.tell()
        is_zip = file.read(2) == archive.ZIP_MAGIC
        file.seek(start)
        if not is_zip:
            return _load_pickled(file, name, empty, allow_pickle)
        with Archive(file, _SUFFIX, name) as zipped:
            if zipped.header is None or zipped.header.get("content") != "replay buffer":
                raise FileError(f"{name} is not a replay buffer. Open a model with `load`.")
            entries = zipped.json("data")
            with zipped.reading():
                saved_space = Decoder(zipped.array).decode(entries.get(_STRUCTURE))
            check_same_order(action_space, saved_space, name)
            return from_data(entries, zipped, empty, allow_pickle)


def from_data(
    entries: dict[str, Any], file: Archive, empty: buffers.ReplayBuffer, may_import: bool
) -> buffers.ReplayBuffer:
    """Rebuild a buffer from the result of ``as_data``. ``empty`` and the result are as for ``load``.

    :param file: The file that holds the arrays.
    :param may_import: Whether the module of the user's class may be imported.
    """
    decoder = Decoder(file.array, partial(classes.find, may_import=may_import))
    with file.reading():
        _check_fit({key: decoder.decode(entries[key]) for key in _MUST_MATCH}, empty, file.name)
        attributes = decoder.decode(entries.get("attributes"))
        if "class" not in entries:
            _fill(empty, entries, file, decoder)
            return empty

        buffer = _blank_users_buffer(entries["class"], empty, may_import)
        if isinstance(buffer, ReplayBuffer):
            added = _set_up_subclass(buffer, attributes, empty)
            _fill(buffer, entries, file, decoder)
            vars(buffer).update(added)  # Again, since filling the buffer may have reset them.
            return buffer

        # Any other class of the user's is rebuilt from its attributes alone.
        if isinstance(buffer, HerReplayBuffer):
            attributes["infos"] = np.array(_decode_infos(attributes["infos"], file, decoder), object)
            strategy = attributes["goal_selection_strategy"]
            if not isinstance(strategy, GoalSelectionStrategy):  # Release 0.2.0 wrote its name.
                attributes["goal_selection_strategy"] = KEY_TO_GOAL_STRATEGY[strategy]
        classes.set_state(buffer, attributes)
        return buffer


def _blank_users_buffer(class_name: str, empty: buffers.ReplayBuffer, may_import: bool) -> buffers.ReplayBuffer:
    """Make an object of the user's buffer class, without attributes. The model's own class is preferred."""
    cls = type(empty)
    if classes.without_mark(class_name) != classes.without_mark(classes.name_of(cls)):
        cls = classes.find(class_name, buffers.BaseBuffer, may_import=may_import)
    if issubclass(cls, ReplayBuffer) and not isinstance(empty, ReplayBuffer):
        raise ValueError(f"it needs a model with `replay_buffer_class={cls.__name__}`")
    return object.__new__(cls)


def _set_up_subclass(buffer: ReplayBuffer, attributes: State, empty: buffers.ReplayBuffer) -> State:
    """Give a blank subclass of the built-in buffer the attributes of ``empty`` and its own, and return its own."""
    saved_size = cleaned("buffer_size", attributes["buffer_size"])
    built_in_names = _built_in_attribute_names(empty)
    added = {name: value for name, value in attributes.items() if name not in built_in_names}
    state = {**vars(empty), **added}
    if added:  # The user's arrays may have a row for each of the buffer's, so the size cannot change.
        state["buffer_size"] = saved_size
    classes.set_state(buffer, state)
    return added


def _fill(buffer: buffers.ReplayBuffer, entries: dict[str, Any], file: Archive, decoder: Decoder) -> None:
    """Check the rows in the entry ``state``, and put them in the buffer."""
    state = decoder.decode(entries["state"])
    _check_values(state, buffer)
    if "her" in state:
        state["her"]["infos"] = _decode_infos(state["her"]["infos"], file, decoder)
    elif isinstance(buffer, HerReplayBuffer):
        raise FileError(f"{file.name} was not filled by HerReplayBuffer, which this model uses")

    if isinstance(buffer, ReplayBuffer):
        buffer.set_state(state)
    else:
        sb3_buffers.set_state(buffer, state, file.name)


def _decode_infos(lines: np.ndarray, file: Archive, decoder: Decoder) -> list[object]:
    """Undo ``_encode_infos``."""
    return [decoder.decode(file.parse(line)) for line in io.BytesIO(lines.tobytes())]


def _load_pickled(file: IO[bytes], name: str, empty: buffers.ReplayBuffer, allow_pickle: bool) -> buffers.ReplayBuffer:
    """Read a pickled buffer. Without ``allow_pickle`` it is read as data, which is enough for SB3's own classes."""
    try:
        buffer = moved_modules.unpickle(file) if allow_pickle else unpickling.load(file, name)
    except FileError as error:
        raise FileError(f"{error}. Unpickling can run any code: pass `allow_pickle=True` if you trust it.") from None
    except Exception as error:
        raise FileError(f"{name} is truncated, damaged or not a replay buffer ({error!r:.300})") from error
    if not isinstance(buffer, buffers.ReplayBuffer):
        raise FileError(f"{name} holds a {type(buffer).__name__}, not a replay buffer")
    _check_fit({key: getattr(buffer, key, None) for key in _MUST_MATCH}, empty, name)
    if not hasattr(buffer, "timeouts"):  # SB3 added them in 1.1.
        buffer.handle_timeout_termination = False
        buffer.timeouts = np.zeros_like(buffer.dones)

    if isinstance(empty, ReplayBuffer) and type(buffer) in PLAIN_BUFFERS:
        # Move SB3's rows into the built-in buffer.
        try:
            state = sb3_buffers.get_state(buffer)
            _check_values(state, empty)
            empty.set_state(state)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise FileError(f"{name} is damaged or cannot be used: {error!s:.600}") from error
        return empty

    if isinstance(empty, ReplayBuffer) and isinstance(buffer, ReplayBuffer):
        # Keep the pickled object, but store its rows anew under the model's options.
        state = buffer.get_state()
        vars(buffer).update({option: getattr(empty, option) for option in (*OPTIONS, "buffer_size")})
        buffer.set_state(state)
    return buffer


def _check_fit(saved: Mapping[str, object], buffer: buffers.ReplayBuffer, file_name: str) -> None:
    """Raise unless each of the saved attributes equals that of the model's buffer."""
    for key, value in saved.items():
        expected = getattr(buffer, key)
        if value != expected:
            raise FileError(f"{file_name} was filled with `{key}` {value!s:.300}, and this model has {expected}")


def _check_values(state: State, buffer: buffers.ReplayBuffer) -> None:
    """Raise for a value that is not finite, or for a discrete action outside its space.

    SB3 stores whatever it is given, and compiled code uses a discrete action as an index without checking it.
    """
    if not all(all_finite(part) for part in leaves(state) if isinstance(part, np.ndarray)):
        raise ValueError("it holds NaN or infinite values")

    for part in (state, state.get("demonstrations")):
        if not part:
            continue
        actions = part["actions"]
        if "gaps" in part:  # The autoreset steps, whose actions are never used.
            actions = actions[~part["gaps"]]
        if isinstance(buffer.action_space, DISCRETE_SPACES):
            actions = actions.reshape(-1, buffer.action_dim)
            if len(actions) > 0:
                actions_for(buffer.action_space).from_env(actions, len(actions), "it")  # It raises for a wrong one.
