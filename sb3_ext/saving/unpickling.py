"""Reading SB3's pickles as data, without running any code from them.

A pickle is a program for a small stack machine, which the standard library's ``pickletools`` documents.
``pickle.Unpickler`` with a list of allowed names would still let a file call those names with any arguments, set their
attributes, and allocate any size. So this module is a stack machine of its own, with only the instructions that data
needs. For those that name, call or alter something, it asks a ``pickle_vocabulary.Vocabulary``.
"""

import io
import pickletools
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from sb3_ext.saving.archive import FileError
from sb3_ext.saving.pickle_vocabulary import Vocabulary, checked_scalars

# How deep the values may be nested. It is the same as for JSON.
MAX_DEPTH = 32
# What is built may take this many times the pickle's size in bytes, plus the allowance.
_MAX_EXPANSION = 32
_ALLOWANCE = 2**20
# The bytes that looking up a name counts as. That takes time and not RAM, and this limits both.
_COST_OF_NAME = 2**10
# The bytes that an item of a container counts as: those of a pointer.
_COST_OF_ITEM = 8
_TOO_LARGE = "it would take far more memory than its size"

# The instructions that push their own argument.
_LITERAL_PATTERN = re.compile(r"(SHORT_)?BIN(UNICODE|BYTES)8?|BYTEARRAY8|BININT[12]?|LONG[14]|BINFLOAT|NONE")
_LITERALS = {opcode.name for opcode in pickletools.opcodes if _LITERAL_PATTERN.fullmatch(opcode.name)}
# The instructions that push a new empty container or a boolean.
_FACTORIES: dict[str, Callable[[], object]] = {
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_TUPLE": tuple,
    "EMPTY_SET": set,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
}
# In the next two tables, a count of None stands for all the items since the latest MARK.
# The instructions that make a tuple, and how many items each takes from the stack.
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
# The instructions that add to a container: the types that it may have, and how many items each takes.
_ADDITIONS: dict[str, tuple[tuple[type, ...], int | None]] = {
    "APPEND": ((list, deque), 1),
    "APPENDS": ((list, deque), None),
    "ADDITEMS": ((set,), None),
    "SETITEM": ((dict, OrderedDict), 2),
    "SETITEMS": ((dict, OrderedDict), None),
}


def load(file: IO[bytes], name: str, vocabulary: Vocabulary | None = None) -> object:
    """Return the value of a pickle that holds only data, or raise a ``FileError``. Nothing is run or imported.

    :param file: Open for reading, at the pickle's start.
    :param name: What to call the file in the error.
    :param vocabulary: What the pickle may hold; by default, what SB3 pickles in a model's file.
    """
    vocabulary = vocabulary or Vocabulary()
    start = file.tell()
    size = file.seek(0, io.SEEK_END) - start
    file.seek(start)
    max_bytes = _MAX_EXPANSION * size + _ALLOWANCE
    try:
        value = _follow_instructions(file, max_bytes, vocabulary)
        _check_unfolded_size(value, max_bytes, vocabulary)
    except Exception as error:  # Damaged bytes can cause almost any exception.
        reason = str(error) if isinstance(error, ValueError) else type(error).__name__
        raise FileError(f"{name} is damaged or is a pickle of more than data: {reason:.500}") from error
    return value


def _follow_instructions(file: IO[bytes], bytes_left: int, vocabulary: Vocabulary) -> object:
    """Run the stack machine over a pickle, and return its result. Raise once it has built ``bytes_left`` bytes."""
    stack: list[object] = []
    marks: list[int] = []  # The height of the stack at each MARK that is still open.
    memo: dict[int, object] = {}  # The values that the pickle refers to again.

    def pop_items(count: int | None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        items = stack[start:]
        del stack[start:]
        return items

    argument: Any
    for opcode, argument, _ in pickletools.genops(file):
        name = opcode.name

        # Plain values and containers.
        if name in _LITERALS:
            stack.append(argument)
        elif name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif name in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _FACTORIES:
            stack.append(_FACTORIES[name]())
            # Counted in part, since a real pickle may hold many empty containers at a byte or two each.
            bytes_left -= sys.getsizeof(stack[-1]) // 4
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _TUPLE_SIZES:
            stack.append(tuple(pop_items(_TUPLE_SIZES[name])))
        elif name in _ADDITIONS:
            container_types, count = _ADDITIONS[name]
            items = pop_items(count)
            _add_items(stack[-1], items, container_types)

        # What would run code in `pickle.load`.
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            module_and_name = argument.split(" ") if name == "GLOBAL" else pop_items(2)
            stack.append(vocabulary.named(*module_and_name))
            bytes_left -= _COST_OF_NAME
        elif name in ("REDUCE", "NEWOBJ"):
            make = vocabulary.call if name == "REDUCE" else vocabulary.new
            stack.append(make(*pop_items(2)))
            bytes_left -= sys.getsizeof(stack[-1])
        elif name == "BUILD":
            state = stack.pop()
            target = stack[-1]
            vocabulary.build(target, state)
            bytes_left -= sys.getsizeof(state)
            if type(target) is np.ndarray:
                bytes_left -= target.nbytes
        elif name == "BINPERSID":
            stack.append(vocabulary.stored_outside(stack.pop()))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it has the instruction {name}, which data does not need")

        if bytes_left < 0:
            raise ValueError(_TOO_LARGE)
    return stack.pop()


def _add_items(container: object, items: list[object], allowed_types: tuple[type, ...]) -> None:
    """Add items to a container. For a dict, keys and values alternate."""
    if type(container) not in allowed_types:
        raise ValueError(f"it adds items to a {type(container).__name__}")
    if isinstance(container, dict):
        keys = checked_scalars(items[::2])
        container.update(zip(keys, items[1::2], strict=True))
    elif isinstance(container, set):
        container.update(checked_scalars(items))
    elif isinstance(container, list | deque):
        container.extend(items)


def _check_unfolded_size(value: object, bytes_left: int, vocabulary: Vocabulary) -> None:
    """Raise if a value is too large or too deep when each shared part is counted as often as it occurs.

    A small pickle can hold one list many times over, or inside itself, which copying or printing would unfold.
    """
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[object] = []
        for item in level:
            if isinstance(item, dict):
                next_level.extend(item.keys())
                next_level.extend(item.values())
            elif isinstance(item, list | tuple | deque | set):
                next_level.extend(item)
            elif type(item) is np.ndarray and item.dtype.hasobject:
                next_level.extend(item.ravel().tolist())
            elif vocabulary.has_attributes(type(item)):
                next_level.extend(vars(item).values())

            if type(item) is np.ndarray:
                bytes_left -= item.nbytes
            elif isinstance(item, str | bytes):
                bytes_left -= len(item)
            else:
                bytes_left -= _COST_OF_ITEM
            if _COST_OF_ITEM * len(next_level) > bytes_left:
                raise ValueError(_TOO_LARGE)
        if not next_level:
            return
        level = next_level
    raise ValueError(f"its nesting is past the limit of {MAX_DEPTH} levels")
