"""Telling whether two callables compute the same, although one may be a lambda that is made anew for each call."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType

import numpy as np


def code_of(function: Callable[..., object]) -> Hashable:
    """Return what a callable runs, without the values that it carries."""
    if isinstance(function, MethodType):
        return code_of(function.__func__)
    if isinstance(function, partial):
        return code_of(function.func)
    if isinstance(function, FunctionType):
        return function.__code__
    kind: type = type(function)
    return kind


def captured_by(function: Callable[..., object]) -> list[object]:
    """List all that a callable carries besides its arguments: its code, ``self``, closure and default arguments."""
    captured: list[object] = []
    _unpack(function, captured, [])
    return captured


def _unpack(value: object, captured: list[object], parents: list[object]) -> None:
    parts: list[object]
    if any(value is parent for parent in parents):  # A function that calls itself is in its own closure.
        return
    if isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, partial):
        parts = [value.func, value.args, *value.keywords.items()]
    elif isinstance(value, FunctionType):
        parts = [value.__code__, id(value.__globals__), value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                parts.append(cell.cell_contents)
    elif isinstance(value, tuple):
        parts = [type(value), *value]
    else:
        captured.append(value)
        return
    captured.append(len(parts))
    for part in parts:
        _unpack(part, captured, [*parents, value])


def is_same(new: object, old: object) -> bool:
    """Whether these are one object, or equal numbers or texts of one type."""
    return new is old or (type(new) is type(old) and isinstance(new, int | float | str | np.generic) and new == old)


def are_same(new: Sequence[object], old: Sequence[object]) -> bool:
    return len(new) == len(old) and all(map(is_same, new, old))
