"""Fingerprint a function or an object of the running script, so that stored runs are reused only while it is the same.

``code.py`` does this for whole modules. A script or a notebook is different: people edit its plots and prints all the
time, which must not throw trained runs away. So only what a candidate really reaches counts: its code, its default
arguments, and the values and definitions that it names. Line numbers and comments do not.
"""

import hashlib
import io
import pickle
import sys
from functools import cached_property
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import torch as th

# What Python puts into a class by itself. It either cannot be pickled, or changes when lines move.
_NOT_PART_OF_A_CLASS = ("__dict__", "__weakref__", "__doc__", "__firstlineno__", "_abc_impl", "__slotnames__")


def fingerprint(value: object) -> str:
    """Give a short digest that changes when ``value``, or a definition of the script that it uses, changes."""
    content = io.BytesIO()
    _DescribingPickler(content).dump(value)
    return hashlib.sha256(content.getvalue()).hexdigest()[:16]


class _DescribingPickler(pickle.Pickler):
    """Writes what objects are made of. The result is only digested, and could not be unpickled."""

    def persistent_id(self, value: object) -> object:
        """Describe the values whose usual pickle differs from one process to the next."""
        if isinstance(value, set | frozenset):
            return sorted(map(fingerprint, value))
        if isinstance(value, th.Tensor):
            return value.tolist()
        return None

    def reducer_override(self, value: Any) -> Any:
        """Describe a definition by its content. That goes in as the state, which may refer back to the definition."""
        content = _content_of(value)
        return NotImplemented if content is None else (object, (), content)


def _content_of(value: Any) -> object:
    """Return what defines ``value``, or None if pickle's own way describes it."""
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, MappingProxyType):
        return [dict(value)]
    is_decorated = not isinstance(value, FunctionType | type) and "__wrapped__" in getattr(value, "__dict__", ())
    if is_decorated:  # Such as by `functools.cache`, whose pickle holds only the function's name.
        return [value.__wrapped__]
    if not isinstance(value, FunctionType | type) or _is_importable(value):
        return None
    if isinstance(value, type):
        members = {name: member for name, member in vars(value).items() if name not in _NOT_PART_OF_A_CLASS}
        return [value.__name__, value.__bases__, members]
    named = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
    captured = [cell.cell_contents for cell in value.__closure__ or ()]
    return [value.__code__, value.__defaults__, value.__kwdefaults__, captured, named]


def _is_importable(definition: FunctionType | type) -> bool:
    """Whether a function or class can be found by its name in a module other than the script."""
    if definition.__module__ in ("__main__", "__mp_main__"):
        return False
    found: object = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition or definition.__module__ == "builtins"


def _names_in(code: CodeType) -> list[str]:
    """List the global and attribute names that some code uses, also in the functions inside it."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *inner]
