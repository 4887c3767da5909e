"""SB3's pickles, read as data.

``pickle.Unpickler`` with a list of names would still let a file call those names with any arguments, set their
attributes, and have it allocate any size. So the instructions are followed here, and only those that data needs.
Nothing that a file names is called: each name stands for one of the builders below, or is a class that is only held.
"""

import io
import math
import pickletools
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from enum import Enum
from typing import IO, Any, TypeAlias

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
from sb3_ext.saving.archive import FileError

Generator: TypeAlias = np.random.BitGenerator | np.random.Generator | np.random.RandomState

MAX_DEPTH = 32
# What is built may take this many times the pickle's size, plus the allowance.
_EXPANSION, _ALLOWANCE = 32, 2**20

_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict, spaces.Tuple)
# Made without their constructors, from their attributes.
_PLAIN = (*_SPACES, utils.FloatSchedule, utils.ConstantSchedule, utils.LinearSchedule, RunningMeanStd, VecNormalize)
_PLAIN_BASES = (BaseBuffer, noise.ActionNoise)
# Policies, extractors, activations and optimisers are named, and never made.
_BASES = (*_PLAIN_BASES, th.nn.Module, th.optim.Optimizer)
_BIT_GENERATORS = {"PCG64": np.random.PCG64, "MT19937": np.random.MT19937}
_SEED_SEQUENCE = object()  # Only `spawn` would use it.


def _dtype(code: str, *flags: bool) -> np.dtype:
    if not re.fullmatch(r"[biufO]\d|U\d{1,4}", code):
        raise ValueError(f"it holds an array of the type {code!r:.50}")
    return np.dtype(code[0] if code[0] == "O" else code)


def _from_bytes(
    data: bytes, dtype: np.dtype, shape: tuple = (), order: str = "C", axes: tuple[int, ...] | None = None
) -> np.ndarray:
    if type(data) not in (bytes, bytearray) or not isinstance(dtype, np.dtype):
        raise ValueError("it holds an array without its numbers")
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(axes)


def _member(kind: type[Enum], name: str) -> Enum:
    if kind not in (TrainFrequencyUnit, GoalSelectionStrategy):
        raise ValueError("it reads an attribute")
    return kind[name]


def _bit_generator(source: str | type | np.random.BitGenerator, *_: object) -> np.random.BitGenerator:
    """NumPy has given it as a name, as a class and as an object."""
    if isinstance(source, np.random.BitGenerator):
        return source
    return _BIT_GENERATORS[source if isinstance(source, str) else source.__name__]()


def _scalars(items: Iterable[object]) -> list[Any]:
    """Hashing or printing a deeply nested tuple could take for ever."""
    items = list(items)
    parts = (part for item in items for part in (item if type(item) is tuple and len(item) < 32 else [item]))
    if not all(part is None or isinstance(part, str | bytes | int | float | np.generic | type) for part in parts):
        raise ValueError("it has a nested value where a plain one belongs")
    return items


# What a call of each name gives.
_BUILDERS: dict[str, Any] = {
    "numpy.dtype": lambda *arguments: _dtype(*_scalars(arguments)),
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_bytes(data, dtype)[()],
    "numpy.core.numeric._frombuffer": _from_bytes,
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": lambda *arguments: np.random.Generator(_bit_generator(*arguments)),
    "numpy.random._pickle.__randomstate_ctor": lambda *arguments: np.random.RandomState(_bit_generator(*arguments)),
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": lambda *_: _SEED_SEQUENCE,
    "collections.OrderedDict": lambda: OrderedDict(),
    "collections.deque": lambda items=(), maxlen=None: deque(maxlen=maxlen),
    "builtins.getattr": lambda *arguments: _member(*_scalars(arguments)),
    "torch.device": lambda *arguments: th.device(*_scalars(arguments)),
    classes.name_of(TrainFrequencyUnit): lambda *arguments: TrainFrequencyUnit(*_scalars(arguments)),
    classes.name_of(GoalSelectionStrategy): lambda *arguments: GoalSelectionStrategy(*_scalars(arguments)),
}
_HELD: dict[str, type] = {
    classes.name_of(cls): cls
    for cls in (
        *(*_PLAIN, TrainFreq, TrainFrequencyUnit, GoalSelectionStrategy, *_BIT_GENERATORS.values()),
        *(np.ndarray, np.random.SeedSequence, np.float16, np.float32, np.float64),
    )
}


class _Builder:
    """Stands for a function. It cannot be called, so it is harmless wherever a file puts it."""

    def __init__(self, name: str):
        self.name = name


def _named(module: str, name: str) -> object:
    if type(module) is not str or type(name) is not str:
        raise ValueError("it has a name that is no text")
    dotted = re.sub(r"^gym\.", "gymnasium.", f"{module}.{name}".replace("numpy._core.", "numpy.core."))
    if dotted in _HELD or dotted in _BUILDERS:
        return _HELD.get(dotted) or _Builder(dotted)
    if dotted.startswith("cloudpickle."):
        raise ValueError("it holds the code of a class or a function")
    return classes.find(dotted, *_BASES)


def _call(function: object, arguments: tuple) -> object:
    name = classes.name_of(function) if isinstance(function, type) else getattr(function, "name", None)
    if not isinstance(function, type | _Builder) or name not in _BUILDERS:
        raise ValueError("it calls what is not on the list of what a file may call")
    return _BUILDERS[name](*arguments)


def _is_plain(cls: type) -> bool:
    # Compiled code trusts the arrays of our own buffer, so only its `set_state` may fill it.
    return cls in _PLAIN or (issubclass(cls, _PLAIN_BASES) and not issubclass(cls, ReplayBuffer))


def _new(cls: type, arguments: tuple) -> object:
    if cls is TrainFreq:
        return TrainFreq(*arguments)
    if not isinstance(cls, type) or not _is_plain(cls):
        raise ValueError(f"it holds an object of {getattr(cls, '__name__', 'no class')}, which is not plain data")
    return object.__new__(cls)


def set_generator_state(generator: Generator, state: dict[str, Any]) -> None:
    if not 0 <= state["state"].get("pos", 0) <= 624:  # NumPy would read past its array.
        raise ValueError("it holds a damaged random generator")
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        (generator.bit_generator if isinstance(generator, np.random.Generator) else generator).state = state


def _build(target: object, state: Any) -> None:
    if isinstance(target, np.dtype):  # The state could make it claim other contents than it has.
        if state[1] not in ("<", "|") or any(part is not None for part in state[2:5]):
            raise ValueError("it holds an array that is not of plain numbers")
    elif type(target) is np.ndarray and target.shape == (0,) and target.base is None:
        _, shape, dtype, is_fortran, data = state
        if not isinstance(dtype, np.dtype) or type(data) is not (list if dtype.hasobject else bytes):
            raise ValueError("it holds an array without its numbers")
        if len(shape) > 32 or not all(type(size) is int and 0 <= size < 2**62 for size in shape):
            raise ValueError("it holds an array without a shape")
        if math.prod(shape) * (1 if dtype.hasobject else dtype.itemsize) != len(data):
            raise ValueError("it holds an array of another size than it declares")
        target.__setstate__((1, tuple(shape), dtype, bool(is_fortran), data))  # type: ignore[arg-type]
    elif isinstance(target, Generator):
        set_generator_state(target, state[0] if type(state) is tuple else state)
    elif _is_plain(type(target)):
        if any(isinstance(value, type) and not issubclass(value, np.number) for value in dict.values(state)):
            raise ValueError(f"it gives a {type(target).__name__} a class to call")
        if isinstance(target, spaces.Space):
            _check_bounds(target, state)
        classes.set_state(target, state)
    elif target is not _SEED_SEQUENCE:
        raise ValueError(f"it alters a {type(target).__name__}")


def _check_bounds(space: spaces.Space, state: dict[str, Any]) -> None:
    """Its ``__setstate__`` fills in what old versions lack, at any size that the state declares."""
    shape = state.setdefault("_shape", state.get("shape"))
    for name in {spaces.Box: ("low", "high"), spaces.MultiDiscrete: ("nvec",)}.get(type(space), ()):
        bound = state[name]
        if type(bound) is not np.ndarray or bound.shape != tuple(shape) or not isinstance(state["dtype"], np.dtype):
            raise ValueError("it holds a space whose bounds do not have its shape")
        if bound.dtype.kind not in "biuf" or state["dtype"].kind not in "biuf":
            raise ValueError("it holds a space of something other than numbers")


def _add(target: object, items: list[object], kinds: tuple[type, ...]) -> None:
    if type(target) not in kinds:
        raise ValueError(f"it adds items to a {type(target).__name__}")
    if isinstance(target, dict):
        target.update(zip(_scalars(items[::2]), items[1::2], strict=True))
    elif isinstance(target, set):
        target.update(_scalars(items))
    elif isinstance(target, list | deque):
        target.extend(items)


class Vocabulary:
    """What a pickle may name and build. A subclass adds what another kind of file holds."""

    def named(self, module: str, name: str) -> object:
        """Return what stands for a class or a function."""
        return _named(module, name)

    def call(self, function: object, arguments: tuple) -> object:
        """Return what stands for the result of a call."""
        return _call(function, arguments)

    def new(self, cls: type, arguments: tuple) -> object:
        """Return an object that has no state yet."""
        return _new(cls, arguments)

    def build(self, target: object, state: Any) -> None:
        """Give an object its state."""
        _build(target, state)

    def stored_outside(self, reference: Any) -> object:
        """Return a value that the file keeps beside the pickle."""
        raise ValueError("it has the instruction BINPERSID, which data does not need")

    def has_attributes(self, cls: type) -> bool:
        """Whether ``build`` lets a pickle set the attributes of such an object."""
        return _is_plain(cls)


_LITERALS = re.compile(r"(SHORT_)?BIN(UNICODE|BYTES)8?|BYTEARRAY8|BININT[12]?|LONG[14]|BINFLOAT|NONE")
_LITERAL_NAMES = {opcode.name for opcode in pickletools.opcodes if _LITERALS.fullmatch(opcode.name)}
_FRESH: dict[str, Callable[[], object]] = {
    **{"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": tuple, "EMPTY_SET": set},
    **{"NEWTRUE": lambda: True, "NEWFALSE": bool},
}
# The containers that an instruction adds to, and how many items it takes if not all since the mark.
_ADDING: dict[str, tuple[tuple[type, ...], int | None]] = {
    **{"APPEND": ((list, deque), 1), "APPENDS": ((list, deque), None), "ADDITEMS": ((set,), None)},
    **{"SETITEM": ((dict, OrderedDict), 2), "SETITEMS": ((dict, OrderedDict), None)},
}


def _run(file: IO[bytes], room: int, vocabulary: Vocabulary) -> object:
    stack: list[object] = []
    marks: list[int] = []
    memo: dict[int, object] = {}

    def take(count: int | None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(file):
        name: str = opcode.name
        value: Any = argument
        if name in _LITERAL_NAMES:
            stack.append(value)
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if value is None else value] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[value])
        elif name in _FRESH:
            stack.append(_FRESH[name]())
            room -= sys.getsizeof(stack[-1]) // 4
        elif name == "MARK":
            marks.append(len(stack))
        elif name.startswith("TUPLE"):
            stack.append(tuple(take(int(name[5:]) if name[5:] else None)))
        elif name in _ADDING:
            items = take(_ADDING[name][1])
            _add(stack[-1], items, _ADDING[name][0])
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(vocabulary.named(*(take(2) if value is None else value.split(" "))))
            room -= 2**10  # It takes time.
        elif name in ("REDUCE", "NEWOBJ"):
            stack.append((vocabulary.call if name == "REDUCE" else vocabulary.new)(*take(2)))
            room -= sys.getsizeof(stack[-1])
        elif name == "BUILD":
            state = stack.pop()
            vocabulary.build(stack[-1], state)
            room -= sys.getsizeof(state) + (stack[-1].nbytes if type(stack[-1]) is np.ndarray else 0)
        elif name == "BINPERSID":
            stack.append(vocabulary.stored_outside(stack.pop()))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it has the instruction {name}, which data does not need")
        if room < 0:
            raise ValueError("it would take far more memory than its size")
    return stack.pop()


def _check_as_tree(value: object, room: int, vocabulary: Vocabulary) -> None:
    """A small pickle can hold one list many times over, or inside itself, which copying or printing would unfold."""
    level = [value]
    for _ in range(MAX_DEPTH):
        below: list[object] = []
        for item in level:
            if isinstance(item, dict):
                below += (*item, *item.values())
            elif isinstance(item, list | tuple | deque | set):
                below += item
            elif type(item) is np.ndarray and item.dtype.hasobject:
                below += item.ravel().tolist()
            elif vocabulary.has_attributes(type(item)):
                below += vars(item).values()
            room -= item.nbytes if type(item) is np.ndarray else len(item) if isinstance(item, str | bytes) else 8
            if 8 * len(below) > room:
                raise ValueError("it would take far more memory than its size")
        if not (level := below):
            return
    raise ValueError(f"its nesting is past the limit of {MAX_DEPTH} levels")


def load(file: IO[bytes], name: str, vocabulary: Vocabulary | None = None) -> object:
    """The value of a pickle that holds only data. It runs no code from the file, and imports nothing.

    :param file: Open for reading, at the pickle's start.
    :param name: What to call it in the ``FileError`` that anything else gets.
    :param vocabulary: What it may hold; by default, what SB3 pickles in a model's file.
    """
    vocabulary = vocabulary or Vocabulary()
    start = file.tell()
    room = _EXPANSION * (file.seek(0, io.SEEK_END) - start) + _ALLOWANCE
    file.seek(start)
    try:
        value = _run(file, room, vocabulary)
        _check_as_tree(value, room, vocabulary)
    except Exception as error:  # Damaged bytes can surface as almost any exception.
        reason = str(error) if isinstance(error, ValueError) else type(error).__name__
        raise FileError(f"{name} is damaged or is a pickle of more than data: {reason:.500}") from error
    return value
