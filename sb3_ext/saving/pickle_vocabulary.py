"""What a pickle that is read as data may name and build.

``unpickling`` follows a pickle's instructions, and asks a ``Vocabulary`` at each one that would run code. Nothing that
a file names is ever called: a function's name stands for one of the builders here, which check their arguments, and a
class is either only held, or gets an empty object whose attributes are then set.

The ``ValueError`` messages start with "it", because they continue a sentence about the file.
"""

import math
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import noise, utils
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.saving import classes
from sb3_ext.saving.archive import NUMBER_KINDS

Generator: TypeAlias = np.random.BitGenerator | np.random.Generator | np.random.RandomState

_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict, spaces.Tuple)
# Objects of these classes, and of the subclasses of these bases, are made from their attributes alone.
_PLAIN_CLASSES = (
    *_SPACES,
    utils.FloatSchedule,
    utils.ConstantSchedule,
    utils.LinearSchedule,
    RunningMeanStd,
    VecNormalize,
)
_PLAIN_BASES = (BaseBuffer, noise.ActionNoise)
# A pickle may name any subclass of these. Policies, extractors, activations and optimisers are named, but never made.
_NAMEABLE_BASES = (*_PLAIN_BASES, th.nn.Module, th.optim.Optimizer)
_BIT_GENERATORS = {"PCG64": np.random.PCG64, "MT19937": np.random.MT19937}
# The other classes that a pickle may name, by their dotted names.
_NAMEABLE_CLASSES: dict[str, type] = {
    classes.name_of(cls): cls
    for cls in (
        *_PLAIN_CLASSES,
        *_BIT_GENERATORS.values(),
        TrainFreq,
        TrainFrequencyUnit,
        GoalSelectionStrategy,
        np.ndarray,
        np.random.SeedSequence,
        np.float16,
        np.float32,
        np.float64,
    )
}
# The arrays that a space must have in its own shape.
_BOUNDS: dict[type, tuple[str, ...]] = {spaces.Box: ("low", "high"), spaces.MultiDiscrete: ("nvec",)}
# Stands for a generator's `SeedSequence`, which is dropped since only `spawn` would use it.
_SEED_SEQUENCE = object()

# The number of words in the state of the Mersenne Twister.
_MT19937_STATE_SIZE = 624
# The most dimensions that NumPy 1 allows.
_MAX_DIMENSIONS = 32
# Each dimension of an array is below this, so that it fits in 64 bits.
_DIMENSION_LIMIT = 2**62
# A tuple that serves as a key or an argument is shorter than this, so that hashing it is quick.
_TUPLE_LENGTH_LIMIT = 32


class Vocabulary:
    """Answers the instructions that would run code, for what SB3 pickles in a model, a buffer or a ``VecNormalize``.

    A subclass adds what another kind of file holds.
    """

    def named(self, module: str, name: str) -> object:
        """Return what stands for a class or a function (the instruction GLOBAL)."""
        if type(module) is not str or type(name) is not str:
            raise ValueError("it has a name that is not text")
        # NumPy 2 renamed `core`, and files from before SB3 2.0 name Gym's spaces.
        dotted = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        dotted = re.sub(r"^gym\.", "gymnasium.", dotted)
        if dotted in _NAMEABLE_CLASSES:
            return _NAMEABLE_CLASSES[dotted]
        if dotted in _BUILDERS:
            return _FunctionName(dotted)
        if dotted.startswith("cloudpickle."):
            raise ValueError("it holds the code of a class or a function")
        return classes.find(dotted, *_NAMEABLE_BASES)

    def call(self, function: object, arguments: tuple) -> object:
        """Return what stands for the result of a call (the instruction REDUCE)."""
        name = None
        if isinstance(function, type):
            name = classes.name_of(function)
        elif isinstance(function, _FunctionName):
            name = function.name
        if name is None or name not in _BUILDERS:
            raise ValueError("it calls what is not on the list of what a file may call")
        return _BUILDERS[name](*arguments)

    def new(self, cls: type, arguments: tuple) -> object:
        """Return an object that has no attributes yet (the instruction NEWOBJ)."""
        if cls is TrainFreq:
            return TrainFreq(*arguments)
        if not isinstance(cls, type) or not _is_plain(cls):
            raise ValueError(f"it holds an object of {getattr(cls, '__name__', 'no class')}, which is not plain data")
        return object.__new__(cls)

    def build(self, target: object, state: Any) -> None:
        """Give an object its state (the instruction BUILD)."""
        if isinstance(target, np.dtype):
            _check_dtype_state(state)
        elif type(target) is np.ndarray and target.shape == (0,) and target.base is None:  # From `_reconstruct`.
            _fill_array(target, state)
        elif isinstance(target, Generator):
            # NumPy 2 pickles a bit generator's state together with its seed sequence.
            set_generator_state(target, state[0] if type(state) is tuple else state)
        elif _is_plain(type(target)):
            _set_attributes(target, state)
        elif target is not _SEED_SEQUENCE:
            raise ValueError(f"it alters a {type(target).__name__}")

    def stored_outside(self, reference: Any) -> object:
        """Return a value that the file keeps beside the pickle (the instruction BINPERSID)."""
        raise ValueError("it has the instruction BINPERSID, which data does not need")

    def has_attributes(self, cls: type) -> bool:
        """Whether ``build`` lets a pickle set the attributes of an object of this class."""
        return _is_plain(cls)


class _FunctionName:
    """Stands for a function that a pickle names. It cannot be called, so it is harmless wherever the file puts it."""

    def __init__(self, name: str):
        self.name = name


def checked_scalars(items: Iterable[object]) -> list[Any]:
    """Return the items as a list, if each is a scalar, a class or a short flat tuple of those.

    Keys and arguments go through this, since hashing or printing a deeply nested tuple could take for ever.
    """
    items = list(items)
    for item in items:
        is_short_tuple = type(item) is tuple and len(item) < _TUPLE_LENGTH_LIMIT
        parts: Any = item if is_short_tuple else (item,)
        for part in parts:
            if part is not None and not isinstance(part, str | bytes | int | float | np.generic | type):
                raise ValueError("it has a nested value where a plain one belongs")
    return items


# ---- The builders, which take the place of the functions that a pickle calls


def _dtype(code: str, *flags: bool) -> np.dtype:
    """Build the dtype of numbers, of short text or of objects from a code such as ``f4``."""
    if not re.fullmatch(r"[biufO]\d|U\d{1,4}", code):
        raise ValueError(f"it holds an array of the type {code!r:.50}")
    return np.dtype("O" if code.startswith("O") else code)


def _array_from_bytes(
    data: bytes, dtype: np.dtype, shape: tuple = (), order: str = "C", axes: tuple[int, ...] | None = None
) -> np.ndarray:
    """Build an array on bytes that the pickle holds, so it cannot be larger than they are."""
    if type(data) not in (bytes, bytearray) or not isinstance(dtype, np.dtype):
        raise ValueError("it holds an array without its numbers")
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(axes)


def _enum_member(enum: type[Enum], name: str) -> Enum:
    """Take the place of ``getattr``, by which some versions of Python pickle the member of an enum."""
    if enum not in (TrainFrequencyUnit, GoalSelectionStrategy):
        raise ValueError("it reads an attribute")
    return enum[name]


def _bit_generator(source: str | type | np.random.BitGenerator, *_: object) -> np.random.BitGenerator:
    """Build a bit generator. Versions of NumPy have pickled it as a name, as a class and as an object."""
    if isinstance(source, np.random.BitGenerator):
        return source
    name = source if isinstance(source, str) else source.__name__
    return _BIT_GENERATORS[name]()


def _taking_scalars(builder: Callable[..., object]) -> Callable[..., object]:
    """Wrap a builder so that its arguments go through ``checked_scalars``."""
    return lambda *arguments: builder(*checked_scalars(arguments))


# The builder for each name that a pickle may call. A container starts empty, and later instructions fill it.
_BUILDERS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _taking_scalars(_dtype),
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.multiarray.scalar": lambda dtype, data: _array_from_bytes(data, dtype)[()],
    "numpy.core.numeric._frombuffer": _array_from_bytes,
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": lambda *arguments: np.random.Generator(_bit_generator(*arguments)),
    "numpy.random._pickle.__randomstate_ctor": lambda *arguments: np.random.RandomState(_bit_generator(*arguments)),
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": lambda *_: _SEED_SEQUENCE,
    "collections.OrderedDict": lambda: OrderedDict(),
    "collections.deque": lambda items=(), maxlen=None: deque(maxlen=maxlen),
    "builtins.getattr": _taking_scalars(_enum_member),
    "torch.device": _taking_scalars(th.device),
    classes.name_of(TrainFrequencyUnit): _taking_scalars(TrainFrequencyUnit),
    classes.name_of(GoalSelectionStrategy): _taking_scalars(GoalSelectionStrategy),
}


# ---- Giving objects their state


def _is_plain(cls: type) -> bool:
    """Whether an object of this class may be made from its attributes alone."""
    if cls in _PLAIN_CLASSES:
        return True
    # Compiled code trusts the arrays of the built-in buffer, so only that buffer's `set_state` may fill it.
    return issubclass(cls, _PLAIN_BASES) and not issubclass(cls, ReplayBuffer)


def _check_dtype_state(state: tuple) -> None:
    """Raise unless a dtype's state adds nothing to its code. It is never set, since it could misdescribe the bytes."""
    byte_order = state[1]
    structure = state[2:5]  # The subarray, the names and the fields of a structured dtype.
    if byte_order not in ("<", "|") or any(part is not None for part in structure):
        raise ValueError("it holds an array that is not of plain numbers")


def _fill_array(empty: np.ndarray, state: tuple) -> None:
    """Give an empty array its shape and its contents, if the pickle holds as much as the shape declares."""
    _, shape, dtype, is_fortran, data = state
    if not isinstance(dtype, np.dtype) or type(data) is not (list if dtype.hasobject else bytes):
        raise ValueError("it holds an array without its numbers")
    if len(shape) > _MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < _DIMENSION_LIMIT for size in shape):
        raise ValueError("it holds an array without a shape")
    length_per_entry = 1 if dtype.hasobject else dtype.itemsize
    if math.prod(shape) * length_per_entry != len(data):
        raise ValueError("it holds an array of another size than it declares")
    empty.__setstate__((1, tuple(shape), dtype, bool(is_fortran), data))  # type: ignore[arg-type]


def set_generator_state(generator: Generator, state: dict[str, Any]) -> None:
    """Give one of NumPy's random generators the state that a file holds."""
    position = state["state"].get("pos", 0)
    if not 0 <= position <= _MT19937_STATE_SIZE:  # NumPy does not check it, and would read past its array.
        raise ValueError("it holds a damaged random generator")
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.state = state


def _set_attributes(target: object, state: dict[str, Any]) -> None:
    """Give a plain object its attributes. Only NumPy's number types may be among them as classes."""
    for value in dict.values(state):  # Called on `dict`, so that any other state raises.
        if isinstance(value, type) and not issubclass(value, np.number):
            raise ValueError(f"it gives a {type(target).__name__} a class to call")
    if isinstance(target, spaces.Space):
        _check_bounds(target, state)
    classes.set_state(target, state)


def _check_bounds(space: spaces.Space, state: dict[str, Any]) -> None:
    """Raise unless a space's bounds are arrays of numbers in its shape.

    A space's ``__setstate__`` fills in what old versions lack, and would do so at any size that the state declares.
    """
    shape = state.setdefault("_shape", state.get("shape"))
    for name in _BOUNDS.get(type(space), ()):
        bound = state[name]
        if type(bound) is not np.ndarray or bound.shape != tuple(shape) or not isinstance(state["dtype"], np.dtype):
            raise ValueError("it holds a space whose bounds do not have its shape")
        if bound.dtype.kind not in NUMBER_KINDS or state["dtype"].kind not in NUMBER_KINDS:
            raise ValueError("it holds a space of something other than numbers")
