"""Turning Python values into JSON and back, without pickle.

Numbers, text, lists and dicts with text keys are written as they are. Any other value becomes a *tagged* object such
as ``{":kind:": "tuple", "value": [1, 2]}``. An array is stored beside the JSON, which holds the name of its member.

A value is *data* if it can be written this way and comes back with the type that it had. For any other, ``Encoder``
raises ``NotData``, and its caller falls back to pickle. A class comes back from the lists in ``allow_lists``, or, where
``BASES`` expects one, from among those that the program already has. Decoding calls no function that the file names.

To add a kind of value, give it a branch in ``Encoder`` and a ``case`` in ``Decoder``.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.her import GoalSelectionStrategy
from torch import nn

from sb3_ext import schedules
from sb3_ext.saving import allow_lists, classes
from sb3_ext.saving.allow_lists import BASES, MAPPINGS, PATHS
from sb3_ext.saving.archive import NUMBER_KINDS
from sb3_ext.saving.pickle_vocabulary import set_generator_state

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"
Value = TypeVar("Value")

# The key that marks a tagged object, and says what it stands for.
KIND = ":kind:"
# How deep values may be nested. It is far below Python's recursion limit, and it also stops a value that holds itself.
MAX_DEPTH = 32
# How many entries all the spaces of a file may have together. A few bytes can declare a space of any size.
MAX_SPACE_ENTRIES = 2**25


class NotData(Exception):
    """A value can be stored only by pickle."""


# ---- Encoding


class Encoder:
    """Turns values into JSON, and gathers their arrays in ``arrays``, by the name of the member to write each to.

    In the private methods, ``base`` is the base of the user's classes that may stand at this place, if any may.

    :param names_classes: Also encode tensors and the user's classes and objects, and gather those classes in
        ``named``. Otherwise they are not data.
    """

    def __init__(self, names_classes: bool = False) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.names_classes = names_classes
        self.named: set[type] = set()
        self._seen_ids: set[int] = set()

    def encode(self, value: object, entry: str = "") -> Json:
        """Return a value as JSON. If it is not data, raise ``NotData`` and keep none of its arrays.

        :param entry: The name of the value's entry in the file, which decides what classes it may hold.
        """
        n_arrays_before = len(self.arrays)
        self._seen_ids = set()
        try:
            return self._encode(value, 0, BASES.get(entry))
        except NotData:
            self.forget_arrays(n_arrays_before)
            raise

    def forget_arrays(self, n_kept: int) -> None:
        """Drop all the gathered arrays but the first ``n_kept``."""
        self.arrays = dict(list(self.arrays.items())[:n_kept])

    def _encode(self, value: Any, depth: int, base: type | None) -> Json:
        if depth > MAX_DEPTH:
            raise NotData
        depth += 1

        # Types are compared exactly throughout, since an object of a subclass would not come back as what it was.
        cls = type(value)
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return value if math.isfinite(value) else _tagged("float", repr(value))
        if cls is list:
            return [self._encode(item, depth, base) for item in value]
        if cls is dict and all(type(key) is str and not key.startswith(":") for key in value):
            return {key: self._encode(item, depth, BASES.get(key, base)) for key, item in value.items()}

        # Each of these returns a tagged object, or None for a value that is not of its kinds.
        return (
            self._encode_numpy(value, depth, base)
            or self._encode_standard(value, depth, base)
            or self._encode_setting(value, depth, base)
            or self._encode_users(value, depth, base)
        )

    def _encode_numpy(self, value: Any, depth: int, base: type | None) -> Json:
        """Encode NumPy's scalars, arrays, dtypes and random generators."""
        cls = type(value)
        if cls is np.str_:
            return _tagged("numpy_text", str(value))
        if isinstance(value, np.generic) and value.dtype.kind in NUMBER_KINDS:
            return _tagged("scalar", self._encode(value.item(), depth, base), dtype=value.dtype.name)
        if cls is np.ndarray and value.dtype.kind in NUMBER_KINDS:
            member = f"arrays/{len(self.arrays)}.npy"
            self.arrays[member] = value
            return _tagged("array", member)
        if isinstance(value, np.dtype) and value.kind in NUMBER_KINDS and value.isnative:
            return _tagged("dtype", value.name)
        if cls is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return _tagged("generator", self._encode(value.bit_generator.state, depth, base))
        if cls is np.random.RandomState:
            state = value.get_state(legacy=False)
            if state["bit_generator"] == "MT19937":
                return _tagged("generator", self._encode(state, depth, base))
        return None

    def _encode_standard(self, value: Any, depth: int, base: type | None) -> Json:
        """Encode the standard library's containers, bytes and paths."""
        cls = type(value)
        if cls in (tuple, set):
            return _tagged(cls.__name__, [self._encode(item, depth, base) for item in value])
        if cls is deque:
            return _tagged("deque", [self._encode(item, depth, base) for item in value], maxlen=value.maxlen)
        if cls in MAPPINGS.values():  # As pairs, because JSON's keys can only be text.
            pairs: list[Json] = [
                [self._encode(key, depth, base), self._encode(item, depth, BASES.get(key, base))]
                for key, item in value.items()
            ]
            return _tagged(_name_in(MAPPINGS, cls), pairs)
        if cls is defaultdict and value.default_factory in allow_lists.DEFAULT_FACTORIES.values():
            items = self._encode(dict(value), depth, base)
            return _tagged("default_dict", items, factory=value.default_factory.__name__)
        if cls is bytes:
            return _tagged("bytes", value.hex())
        if cls in PATHS.values():
            return _tagged("path", value.as_posix(), type=_name_in(PATHS, cls))
        return None

    def _encode_setting(self, value: Any, depth: int, base: type | None) -> Json:
        """Encode what a model's settings hold: listed classes, devices, schedules, SB3's small objects, and spaces."""
        cls = type(value)
        if isinstance(value, type) and value in allow_lists.known_classes().values():
            return _tagged("class", _name_in(allow_lists.known_classes(), value))
        if cls is partial and isinstance(value.func, type) and value.func in allow_lists.PARTIAL_ACTIVATIONS.values():
            arguments = self._encode([value.args, value.keywords], depth, base)
            return _tagged("activation", arguments, type=value.func.__name__)
        if cls is th.device:
            return _tagged("device", str(value))
        if cls is schedules._Table:
            return _tagged("table", self._encode([value.progress, value.values], depth, base))
        if cls in (schedules.linear, schedules.sigmoid):
            return _tagged("schedule", repr(value))
        if cls is TrainFreq:
            return _tagged("train_freq", self._encode([value.frequency, value.unit.value], depth, base))
        if cls is GoalSelectionStrategy:
            return _tagged("goal_selection", value.name)
        if cls in allow_lists.OBJECT_ATTRIBUTES:
            names = allow_lists.OBJECT_ATTRIBUTES[cls]
            attributes = {name: self._encode(getattr(value, name), depth, base) for name in names}
            return _tagged("object", attributes, type=cls.__name__)
        if isinstance(value, spaces.Space):
            keywords = {name: self._encode(part, depth, base) for name, part in _space_arguments(value).items()}
            return _tagged("space", keywords, type=cls.__name__)
        return None

    def _encode_users(self, value: Any, depth: int, base: type | None) -> Json:
        """Encode a tensor, or a class or object of the user's. Raise ``NotData`` for anything else."""
        if not self.names_classes:
            raise NotData
        if isinstance(value, type) and base is not None and issubclass(value, base):
            self.named.add(value)
            return _tagged("own_class", classes.name_of(value))

        if id(value) in self._seen_ids:  # Such as tied weights, which would come back as two tensors.
            raise NotData
        self._seen_ids.add(id(value))

        cls = type(value)
        # A tensor comes back on the CPU. That suits one from a GPU only inside a module, which the policy moves.
        if cls in (th.Tensor, nn.Parameter) and (value.is_cpu or base is nn.Module):
            try:
                array = value.detach().cpu().numpy()
            except (TypeError, RuntimeError):  # NumPy lacks its dtype or its layout.
                raise NotData from None
            numbers = self._encode(array, depth, base)
            return _tagged("tensor", numbers, is_parameter=cls is nn.Parameter, has_grad=value.requires_grad)

        attributes = classes.state_of(value) if allow_lists.may_rebuild(cls, base) else None
        if attributes is None:
            raise NotData
        self.named.add(cls)
        return _tagged("own_object", self._encode(attributes, depth, base), type=classes.name_of(cls))


def _tagged(kind: str, value: Json, **details: Json) -> Json:
    return {KIND: kind, "value": value, **details}


def _name_in(table: Mapping[str, object], cls: type) -> str:
    """Return the name under which a table holds a class."""
    return next(name for name, listed in table.items() if listed is cls)


def _space_arguments(space: spaces.Space) -> dict[str, object]:
    """Return the keywords with which the space's class builds the same space."""
    if type(space) is spaces.Box:
        return {"low": _compact(space.low), "high": _compact(space.high), "shape": space.shape, "dtype": space.dtype}
    if type(space) is spaces.Discrete:
        arguments: dict[str, object] = {"n": int(space.n), "start": int(space.start)}
        if space.dtype != np.int64:  # Before 1.2, Gymnasium has no other dtype and does not take the argument.
            arguments["dtype"] = space.dtype
        return arguments
    if type(space) is spaces.MultiDiscrete:
        return {"nvec": space.nvec, "start": space.start, "dtype": space.dtype}
    if type(space) is spaces.MultiBinary:
        return {"n": space.n}
    if type(space) is spaces.Dict:
        return {"spaces": list(space.spaces.items())}  # Pairs, since Gymnasium would sort a dict's keys.
    if type(space) is spaces.Tuple:
        return {"spaces": list(space.spaces)}
    raise NotData


def _compact(bound: np.ndarray) -> float | np.ndarray:
    """Return a Box's bound as one number if all its entries are equal, as those of an image are."""
    if bound.size and bound.dtype != bool and (bound == bound.flat[0]).all():
        return bound.flat[0].item()
    return bound


# ---- Decoding


class Decoder:
    """Turns the JSON of ``Encoder`` back into values. Use it inside ``Archive.reading``, which reports its errors.

    :param read_array: Gives the array that is stored under a member's name.
    :param find_class: Gives the class for a name and a base. Without it, the user's classes and objects come back as
        ``classes.Named``, which is enough to describe a file.
    """

    def __init__(self, read_array: Callable[[str], np.ndarray], find_class: Callable[[str, type], type] | None = None):
        self.read_array = read_array
        self.find_class = find_class
        self._n_space_entries = 0

    def decode(self, value: object, entry: str = "") -> Any:
        """Return the value that some JSON stands for.

        :param entry: The name of the value's entry in the file, which decides what classes it may hold.
        """
        return self._decode(value, 0, BASES.get(entry))

    def _decode(self, value: object, depth: int, base: type | None) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"its nesting is past the limit of {MAX_DEPTH} levels")
        depth += 1
        if isinstance(value, list):
            return [self._decode(item, depth, base) for item in value]
        if not isinstance(value, dict):
            return value
        if KIND not in value:
            return {key: self._decode(item, depth, BASES.get(key, base)) for key, item in value.items()}
        return self._decode_tagged(value, depth, base)

    def _decode_tagged(self, tagged: dict[str, Any], depth: int, base: type | None) -> object:
        """Decode a tagged object. The cases are in the order of the encoder's branches."""

        def decode(item: object, key: object = None) -> Any:
            """Decode a part of the value. The key that it stands under may change what classes it may hold."""
            item_base = BASES.get(key, base) if isinstance(key, str) else base
            return self._decode(item, depth, item_base)

        kind = tagged[KIND]
        content = tagged["value"]
        match kind:
            case "float":
                return float(content)

            # NumPy's values.
            case "numpy_text":
                return np.str_(str(content))
            case "scalar":
                return _number_dtype(tagged["dtype"]).type(decode(content))
            case "array":
                return self.read_array(content)
            case "dtype":
                return _number_dtype(content)
            case "generator":
                generator = _look_up(allow_lists.GENERATORS, content["bit_generator"])()
                set_generator_state(generator, decode(content))
                return generator

            # The standard library's values.
            case "tuple":
                return tuple(map(decode, content))
            case "set":
                return set(map(decode, content))
            case "deque":
                return deque(map(decode, content), tagged["maxlen"])
            case "dict" | "ordered_dict" | "counter":
                return MAPPINGS[kind]({decode(key): decode(item, key) for key, item in content})
            case "default_dict":
                return defaultdict(_look_up(allow_lists.DEFAULT_FACTORIES, tagged["factory"]), decode(content))
            case "bytes":
                return bytes.fromhex(content)
            case "path":
                return _look_up(PATHS, tagged["type"])(content)

            # What settings hold.
            case "class":
                return _look_up(allow_lists.known_classes(), content)
            case "activation":
                arguments, keywords = decode(content)
                return partial(_look_up(allow_lists.PARTIAL_ACTIVATIONS, tagged["type"]), *arguments, **keywords)
            case "device":
                return th.device(str(content))
            case "table":
                return schedules._Table(*decode(content))
            case "schedule":
                return schedules.parse_schedule(content)
            case "train_freq":
                frequency, unit = decode(content)
                return TrainFreq(frequency, TrainFrequencyUnit(unit))
            case "goal_selection":
                return _look_up(GoalSelectionStrategy.__members__, content)
            case "object":
                cls = _look_up(allow_lists.OBJECTS, tagged["type"])
                return _rebuild(cls, {name: decode(content[name]) for name in allow_lists.OBJECT_ATTRIBUTES[cls]})
            case "space":
                space_class = _look_up(allow_lists.SPACES, tagged["type"])
                return self.space(space_class, {name: decode(part) for name, part in content.items()})

            # Tensors, and the user's classes and objects.
            case "own_class":
                return self._users_class(content, base)
            case "tensor":
                tensor = th.from_numpy(decode(content))
                requires_grad = bool(tagged["has_grad"])
                if tagged["is_parameter"]:
                    return nn.Parameter(tensor, requires_grad)
                return tensor.requires_grad_(requires_grad)
            case "own_object":
                users_class = self._users_class(tagged["type"], base)
                if isinstance(users_class, classes.Named):
                    return users_class
                if not allow_lists.may_rebuild(users_class, base):
                    raise ValueError(f"it holds an object of {users_class.__name__}, which a file may not make")
                return _rebuild(users_class, decode(content))
        raise ValueError(f"{kind!r:.100} is not a kind of value")

    def _users_class(self, name: str, base: type | None) -> type | classes.Named:
        if base is None:
            raise ValueError(f"it names {name!r:.100} where no class belongs")
        if self.find_class is None:
            return classes.Named(name)
        return self.find_class(name, base)

    def space(self, cls: type, arguments: Mapping[str, object]) -> spaces.Space:
        """Build a space from its constructor's keywords, unless that passes the limit on all this file's spaces."""
        # Counted in floats, which cannot overflow into a small or negative number.
        if cls is spaces.Box:
            self._n_space_entries += abs(np.array(arguments["shape"], float).prod())
        elif cls is spaces.MultiDiscrete:
            self._n_space_entries += abs(np.array(arguments["nvec"], float)).sum()
        elif cls not in (spaces.Dict, spaces.Tuple):  # Their parts have been counted.
            self._n_space_entries += abs(np.array(arguments["n"], float).prod())
        if not self._n_space_entries <= MAX_SPACE_ENTRIES:  # Written so that NaN fails too.
            raise ValueError(f"its spaces are past the limit of {MAX_SPACE_ENTRIES:,} entries")
        return cls(**arguments)


def _look_up(table: Mapping[str, Value], name: str) -> Value:
    if name not in table:
        raise ValueError(f"it names {name!r:.100}, which is not on the list of what a file may name")
    return table[name]


def _number_dtype(name: str) -> np.dtype:
    dtype = np.dtype(str(name))
    if dtype.kind not in NUMBER_KINDS:
        raise ValueError(f"{name!r:.100} is not a type of number")
    return dtype


def _rebuild(cls: type, attributes: dict[str, object]) -> object:
    """Make an object from its attributes, without calling its constructor."""
    instance: object = object.__new__(cls)
    classes.set_state(instance, attributes)
    return instance
