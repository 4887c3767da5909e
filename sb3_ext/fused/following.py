"""Finding all the Python state that the user's code could read, and adding it to a guard.

Python does not report the reading of an attribute, so this works by names. The ``Watcher`` passes on each name that
appears in a function of the user's. In every *namespace* within reach (a module's globals, or the attributes of a class
or an object), the entries with those names are guarded, and their values are *followed* to further namespaces.

That may guard too much, which costs only time. A value whose state cannot be guarded is an obstacle.
"""

import random
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch as th
from torch import nn

from sb3_ext.fused.guards import Guard
from sb3_ext.fused.identity import is_same
from sb3_ext.utils.user_code import Origin, origin_of

USES_RANDOM_STATE = "the code reads or sets the state of a random generator"
# The dicts in which a torch module keeps its members.
MODULE_DICTS = ("_parameters", "_buffers", "_modules")
# The attributes that every torch module has. `training` needs no guard, since each recording sets the mode itself.
STANDARD_MODULE_ATTRIBUTES = {"training", *vars(nn.Module())}
# The standard library's code is not watched, so the user's may call only these parts, which depend on no outside state.
PURE_STANDARD_PACKAGES = {
    "abc", "collections", "contextlib", "copy", "copyreg", "dataclasses", "enum", "fractions", "functools",
    "importlib", "_frozen_importlib", "_frozen_importlib_external", "numbers", "operator", "re", "types", "typing",
}  # fmt: skip
# The contents of these packages are taken as constant, and their compiled functions as free of outside state.
_PURE_PACKAGES = ("builtins", "math", "operator", "_operator", "itertools", "_functools", "torch", "numpy")
# Values of these types are taken to have nothing inside that changes.
_CONSTANT_TYPES = (
    bool, int, float, complex, str, bytes, type(None), range, slice, frozenset, Enum, PurePath,
    np.generic, np.dtype, np.ufunc, th.dtype, th.device, gymnasium.Space,
)  # fmt: skip
# Following stops after this many values, so that it ends soon and the guard stays quick.
_MAX_VALUES = 5000
# The parts of a random generator's state are short dicts and tuples. A longer tuple holds only plain numbers.
_MAX_STATE_PARTS = 8


def package_of(module_name: object) -> str:
    """Return the top-level package in a module's dotted name."""
    return str(module_name).partition(".")[0]


def is_users_module(module_name: str) -> bool:
    """Whether a Python module's code may keep state anywhere. Known libraries keep theirs in torch modules."""
    is_generated = module_name.startswith("namedtuple_")  # The `__new__` of a named tuple.
    return origin_of(module_name) in (Origin.PROJECT, Origin.OTHER_LIBRARY) and not is_generated


class _Namespace(NamedTuple):
    """A place where the user's code may look up a name.

    :param entries: The globals of a Python module, or the attributes of a class or an object.
    :param ignored: The names in it that need no guard.
    :param is_instance: Whether these are the attributes of an object, other than a torch module.
    :param first_keys: The names that it had when it was first seen.
    """

    entries: Mapping[str, object]
    ignored: Collection[str]
    is_instance: bool
    first_keys: frozenset[str]


class Follower:
    """Adds to ``guard`` whatever the user's code can reach by the names that it uses, or sets ``obstacle``."""

    def __init__(self, guard: Guard):
        self.obstacle: str | None = None
        self.names: set[str] = set()  # All the names in the user's code so far.
        self.temporary_modules: list[nn.Module] = []  # Built during the call, so they need no guard.
        self._guard = guard
        self._followed: dict[int, object] = {}  # By id. The values are kept so that no other object takes their ids.
        self._kept_items: list[list[object]] = []  # Containers' items, kept for the same reason.
        self._namespaces: dict[int, _Namespace] = {}  # By the id of their owner.
        self._generators: list[tuple[Callable[[], object], object]] = []  # How to get a state, and the first state.
        self._add_generator(random.getstate)
        self._add_generator(np.random.get_state)

    def is_temporary(self, value: object) -> bool:
        """Whether this is a torch module that was built during the call."""
        return any(value is module for module in self.temporary_modules)

    def reached_modules(self) -> set[nn.Module]:
        """Return the torch modules that the user's code can reach, with all that are inside them."""
        followed = [value for value in self._followed.values() if isinstance(value, nn.Module)]
        return {inner for module in followed for inner in module.modules()}

    def add_names(self, names: set[str]) -> None:
        """Guard these names too, in all the namespaces that are known now or found later."""
        new_names = names - self.names
        if new_names:
            self.names = self.names | new_names
            for namespace in list(self._namespaces.values()):
                self._guard_names(namespace, new_names)

    def add_namespace(
        self, owner: object, entries: Mapping[str, object], ignored: Collection[str] = (), is_instance: bool = False
    ) -> None:
        """Guard the known names in a namespace, unless that of this owner has been added before."""
        if id(owner) not in self._namespaces:
            namespace = _Namespace(entries, ignored, is_instance, frozenset(entries))
            self._namespaces[id(owner)] = namespace
            self._guard_names(namespace, self.names)

    def _guard_names(self, namespace: _Namespace, names: set[str]) -> None:
        entries = namespace.entries
        for name in (names & entries.keys()).difference(namespace.ignored):
            if type(entries) is dict:
                self._guard.expect_entry(entries, name)
            else:  # Such as the read-only view of a class's attributes.
                self._guard.expect_result(partial(_id_of_entry, entries, name))
            self.follow(entries[name])

    def _add_generator(self, get_state: Callable[[], object]) -> None:
        self._generators.append((get_state, _comparable(get_state())))

    def follow(self, value: Any) -> None:
        """Guard whatever can change inside a value."""
        if id(value) in self._followed or isinstance(value, _CONSTANT_TYPES):
            return
        self._followed[id(value)] = value
        if len(self._followed) + len(self._kept_items) > _MAX_VALUES:
            self.obstacle = f"the code refers to more than {_MAX_VALUES} Python values, too many to check for changes"
        elif isinstance(value, th.Tensor):
            self._guard.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._guard.expect_result(value.tobytes)
        elif value is th.default_generator:
            self.obstacle = USES_RANDOM_STATE
        elif isinstance(value, np.random.Generator):
            self._add_generator(lambda: value.bit_generator.state)
        elif isinstance(value, random.Random):
            self._add_generator(value.getstate)
        elif isinstance(value, np.random.RandomState):
            self._add_generator(value.get_state)
        elif isinstance(value, dict | list | tuple | set | deque):
            self._follow_container(value)
        elif isinstance(value, MethodType | partial | property | staticmethod | classmethod):
            for name in ("__self__", "__func__", "func", "args", "keywords", "fget"):  # What these wrappers hold.
                self.follow(getattr(value, name, None))
        elif isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, BuiltinFunctionType):
            self._follow_compiled_function(value)
        elif isinstance(value, ClassMethodDescriptorType):  # Such as `datetime.now`.
            if package_of(value.__objclass__.__module__) not in (*_PURE_PACKAGES, *PURE_STANDARD_PACKAGES):
                self.obstacle = f"the code calls `{value.__qualname__}`, whose result may change unnoticed"
        elif isinstance(value, type):
            for parent in value.__mro__:
                if package_of(parent.__module__) not in _PURE_PACKAGES:
                    self.add_namespace(parent, vars(parent))
        elif isinstance(value, ModuleType):
            if package_of(value.__name__) not in _PURE_PACKAGES:
                self.add_namespace(value, vars(value))
        elif isinstance(value, th.autograd.function.FunctionCtx | th.distributions.Distribution):
            pass  # These are made anew in each call.
        elif hasattr(value, "__dict__"):
            self._follow_object(value)
        elif not isinstance(value, CodeType | th.Generator) and not hasattr(value, "__get__"):
            self.obstacle = f"the code uses a {type(value).__name__}, whose state cannot be checked for changes"

    def _follow_container(self, container: Collection[object]) -> None:
        items = _items_of(container)
        self._kept_items.append(items)
        if not isinstance(container, tuple):
            self._guard.expect_result(lambda: list(map(id, _items_of(container))))
        for item in items[: _MAX_VALUES + 1]:
            self.follow(item)

    def _follow_function(self, function: FunctionType) -> None:
        """Follow the attributes, default arguments and closure of a function of the user's."""
        if not is_users_module(str(function.__globals__.get("__name__"))):
            return
        self.add_namespace(function, vars(function))
        self.follow(function.__defaults__)
        self.follow(function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                self.follow(cell.cell_contents)
                self._guard.expect_result(lambda cell=cell: id(cell.cell_contents))  # type: ignore[misc]

    def _follow_compiled_function(self, function: BuiltinFunctionType) -> None:
        """Follow the object behind a compiled method. A compiled function cannot be watched, so it must be pure."""
        is_method = not isinstance(function.__self__, ModuleType | type | None)
        if is_method:
            self.follow(function.__self__)
        elif function.__module__ and package_of(function.__module__) not in _PURE_PACKAGES:
            name = f"{function.__module__}.{function.__name__}"
            self.obstacle = f"the code calls `{name}`, whose result may change unnoticed"

    def _follow_object(self, value: object) -> None:
        """Follow an object's class, attributes and slots."""
        self.follow(type(value))
        if self.is_temporary(value):
            return
        attributes = vars(value)
        if isinstance(value, nn.Module):
            self.add_namespace(attributes, attributes, ignored=STANDARD_MODULE_ATTRIBUTES)
            for name in MODULE_DICTS:
                members = attributes.get(name)
                if isinstance(members, dict):
                    self.add_namespace(members, members)
        elif isinstance(attributes, dict):
            self.add_namespace(attributes, attributes, is_instance=True)
        for parent in type(value).__mro__:
            if "__slots__" in vars(parent):
                self._follow_slots(value, parent)

    def _follow_slots(self, value: object, parent: type) -> None:
        for name, member in vars(parent).items():
            if isinstance(member, MemberDescriptorType):
                content = getattr(value, name, None)
                self._guard.expect_result(partial(_slot_holds, value, name, content))
                self.follow(content)

    def saw_side_effects(self) -> bool:
        """Whether a name of the user's has appeared in a namespace, or a generator outside torch has been used."""
        for namespace in self._namespaces.values():
            if not self.names.isdisjoint(namespace.entries.keys() - namespace.first_keys):
                return True
        return any(_comparable(get_state()) != first_state for get_state, first_state in self._generators)

    @property
    def may_compute_names(self) -> bool:
        """Whether the user's code could read attributes whose names do not appear in it."""
        return not self.names.isdisjoint(("getattr", "hasattr", "__dict__"))

    def finish(self) -> None:
        """Add the conditions that need the full set of names."""
        for namespace in self._namespaces.values():
            self._guard.expect_absent(namespace.entries, self.names)
            if self.may_compute_names and namespace.is_instance and isinstance(namespace.entries, dict):
                self._guard.expect_entries(namespace.entries)


def _items_of(container: Collection[object]) -> list[object]:
    """List a container's items: for a dict, its keys and its values."""
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(container)


def _id_of_entry(entries: Mapping[str, object], name: str) -> int:
    return id(entries.get(name))


def _slot_holds(owner: object, name: str, content: object) -> bool:
    return is_same(getattr(owner, name, None), content)


def _comparable(state: object) -> object:
    """Turn a random generator's state, which may hold arrays, into a value that ``==`` can compare."""
    if isinstance(state, dict | tuple) and len(state) <= _MAX_STATE_PARTS:
        parts = state.values() if isinstance(state, dict) else state
        return [_comparable(part) for part in parts]
    if isinstance(state, np.ndarray):
        return state.tobytes()
    return state
