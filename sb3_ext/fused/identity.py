"""Telling whether two callables compute the same, although one may be a lambda that is made anew for each call.

A callable is split into its code, which finds its recordings, and the values that it has captured, which must equal
those of a recording for that to be used.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType

import numpy as np

_COMPARED_BY_VALUE = (int, float, str, np.generic)


def code_of(function: Callable[..., object]) -> Hashable:
    """Return the code that a callable runs, or the class of a callable object."""
    if isinstance(function, MethodType):
        return code_of(function.__func__)
    if isinstance(function, partial):
        return code_of(function.func)
    if isinstance(function, FunctionType):
        return function.__code__
    cls: type = type(function)
    return cls


def captured_by(function: Callable[..., object]) -> list[object]:
    """List all that a callable carries besides its arguments: its code, ``self``, closure and default arguments."""
    captured: list[object] = []
    _flatten(function, captured, parents=[])
    return captured


def _flatten(value: object, captured: list[object], parents: list[object]) -> None:
    """Add a value to ``captured``. A callable or a tuple is added as the number of its parts, and then those parts."""
    if any(value is parent for parent in parents):  # A function that calls itself is in its own closure.
        return
    parts: list[object]
    if isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, partial):
        parts = [value.func, value.args, *value.keywords.items()]
    elif isinstance(value, FunctionType):
        keyword_defaults = value.__kwdefaults__ or {}
        parts = [value.__code__, id(value.__globals__), value.__defaults__, *keyword_defaults.items()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                parts.append(cell.cell_contents)
    elif isinstance(value, tuple):
        parts = [type(value), *value]
    else:
        captured.append(value)
        return
    captured.append(len(parts))
    parents = [*parents, value]
    for part in parts:
        _flatten(part, captured, parents)


def is_same(new: object, old: object) -> bool:
    """Whether these are one object, or equal numbers or strings of one type."""
    return new is old or (type(new) is type(old) and isinstance(new, _COMPARED_BY_VALUE) and new == old)


def are_same(new: Sequence[object], old: Sequence[object]) -> bool:
    """Whether ``is_same`` holds for two sequences, item by item."""
    return len(new) == len(old) and all(map(is_same, new, old))
