"""The Python values that a recording has built in, and whether they are still what they were."""

import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cached_property, partial
from operator import attrgetter
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch as th
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from sb3_ext.compute.tracing import READS_DATA

NOT_ON_THE_CPU = "the weights are not on the CPU"
_MISSING = object()
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, range, slice, Enum, PurePath, frozenset)
_PLAIN += (th.dtype, th.device, np.dtype, np.ufunc, gymnasium.Space)  # type: ignore[assignment]
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Every recorded function sets the mode itself.
_IGNORED = {"training", *vars(nn.Module())}
_PURE_MODULES = ("builtins", "math", "operator", "_operator", "itertools", "_functools", "torch", "numpy")
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "vars", "breakpoint"}
_address_of, _requires_grad = th.Tensor.data_ptr, attrgetter("requires_grad")
_MOST_VALUES = 5000
# These keep their state in modules' attributes. Other code is the user's, and may keep it anywhere.
_LIBRARIES = {
    "torch",
    "numpy",
    "gymnasium",
    "stable_baselines3",
    "sb3_contrib",
    "sb3_ext",
    "sympy",
    "typing_extensions",
}
_OTHER, _METHOD, _USERS = range(3)


def _kind_of(code: CodeType, namespace: dict[str, object]) -> int:
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in _LIBRARIES:
        return _METHOD if code.co_varnames[:1] == ("self",) else _OTHER
    return _OTHER if package in sys.stdlib_module_names or package.startswith("namedtuple_") else _USERS


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    tables = [getattr(module, f"_{name}") for module in modules for name in _HOOKS]
    tables += [getattr(torch_module, f"_global_{name}") for name in _HOOKS]
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    return any(tables) or any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)


def obstacle_in(modules: Collection[nn.Module]) -> str | None:
    """Why these must run on torch, as far as that shows without running them."""
    if has_hooks(modules):
        return "a module or a parameter has hooks"
    for module in modules:
        if isinstance(module, th.jit.ScriptModule) or module._compiled_call_impl or "_orig_mod" in module._modules:
            return f"the module {type(module).__name__} is compiled by torch"
    is_on_the_cpu = all(
        weight.is_cpu for module in modules for weight in module._parameters.values() if weight is not None
    )
    return None if is_on_the_cpu else NOT_ON_THE_CPU


class Guard:
    """Checks in a few microseconds that entries of dicts, lengths and tensors' addresses are as they were noted."""

    def __init__(self, has_hooks: Callable[[], bool]):
        self._entries: list[tuple[dict[str, object], str, object]] = []
        self._sized: list[Sized] = []
        self._others: list[tuple[Callable[[], object], object]] = []
        self.tensors: list[th.Tensor] = []
        self.trained: list[th.Tensor] = []  # Whether they are frozen matters too.
        self._has_hooks, self._had_hooks, self._next_hook = has_hooks, False, 0
        self._sizes: list[tuple[Sized, int]] = []
        self._marks: list[int] = []

    def entry(self, table: dict[str, object], key: str) -> None:
        self._entries.append((table, key, value := table[key]))
        if isinstance(value, th.Tensor):
            self.tensors.append(value)

    def size(self, container: Sized) -> None:
        self._sized.append(container)

    def entries(self, table: dict[str, object], keys: Iterable[str] | None = None) -> None:
        self.size(table)
        for key in table if keys is None else keys:
            self.entry(table, key)

    def result(self, function: Callable[[], object]) -> None:
        self._others.append((function, function()))

    def expire(self) -> None:
        self.result(object)  # No two are equal.

    def _measure(self) -> list[int]:
        addresses = list(map(_address_of, self.tensors))
        return addresses + list(map(_requires_grad, self.trained)) if self.trained else addresses

    def seal(self) -> None:
        self._sizes, self._marks = [(container, len(container)) for container in self._sized], self._measure()
        self._had_hooks, self._next_hook = self._has_hooks(), RemovableHandle.next_id

    def values_hold(self) -> bool:
        try:
            for table, key, value in self._entries:
                if table[key] is not value and not _is_same(table[key], value):
                    return False
        except KeyError:
            return False
        for container, size in self._sizes:
            if len(container) != size:
                return False
        return not self._others or all(function() == value for function, value in self._others)

    def holds(self) -> bool:
        if self._had_hooks or self._next_hook != RemovableHandle.next_id:  # Torch counts the hooks that it registers.
            if self._has_hooks() != self._had_hooks:
                return False
            self._next_hook = RemovableHandle.next_id
        return self.values_hold() and self._measure() == self._marks


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, int | float | str | np.generic) and new == old)


class Witness:
    """Watches a function run, and builds the guard for what it reads.

    That is the modules that it reaches, and some ``holders`` of settings. Of the user's code, it is also each global,
    closure cell and attribute that goes by a name in that code. All are noted before they are used, so it shows when
    the function itself changes one.
    """

    def __init__(self, root: nn.Module, holders: Iterable[object]):
        self._root, self._holders = root, holders
        self.modules: dict[nn.Module, dict[str, object]] = {}  # With their attributes as they were.
        self._temporary: list[object] = []
        self.guard, self.obstacle = Guard(partial(has_hooks, self.modules)), ""
        self._kinds: dict[CodeType, int] = {}
        self._names: set[str] = set()  # In the user's code.
        self._seen: dict[int, object] = {}
        self._namespaces: dict[int, Mapping[str, object]] = {}
        self._generators: list[tuple[Callable[[], object], object]] = []
        self._finds_modules = False
        self.note_module(root)
        self._note_generator(random.getstate)
        self._note_generator(np.random.get_state)

    @property
    def saw_users_code(self) -> bool:
        return _USERS in self._kinds.values()

    @contextmanager
    def watching(self, finds_modules: bool = True) -> Iterator[None]:
        earlier, self._finds_modules = sys.gettrace(), finds_modules
        collects = gc.isenabled()
        gc.disable()  # A finaliser would look like a part of the function.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)
            if collects:
                gc.enable()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if (kind := self._kinds.get(code := frame.f_code)) is None:
            kind = self._kinds[code] = _kind_of(code, frame.f_globals)
        if kind == _OTHER:
            return
        if self._finds_modules and isinstance(module := frame.f_locals.get("self"), nn.Module):
            self._temporary.append(module) if code.co_name == "__init__" else self.note_module(module)
        if kind == _USERS:
            self._on_users_call(frame, code)

    def note_module(self, module: nn.Module) -> None:
        if module not in self.modules and not any(module is other for other in self._temporary):
            self.modules[module] = _members(module)
            for name in _MODULE_TABLES:
                if isinstance(table := vars(module).get(name), dict) and table:
                    self.guard.entries(table)

    def _on_users_call(self, frame: FrameType, code: CodeType) -> None:
        names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
        if {"numpy", "tolist", "data_ptr"} & names:  # Unseen by the tracer, if this is a backward pass.
            self.obstacle = READS_DATA
        for name in _IMPURE_BUILTINS.intersection(code.co_names) - frame.f_globals.keys():
            self.obstacle = f"`{code.co_name}` calls `{name}`"
        new, self._names = names - self._names, self._names | names
        for namespace in list(self._namespaces.values()) if new else ():
            self._note_names(namespace, new)
        self._note_namespace(frame.f_globals, frame.f_globals)
        for value in frame.f_locals.values() if code.co_name != "__init__" else ():
            if not isinstance(value, th.Tensor | np.ndarray | tuple | list | dict):  # Those come from the caller.
                self._follow(value)

    def _note_namespace(self, owner: object, namespace: Mapping[str, object]) -> None:
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = namespace
            self._note_names(namespace, self._names)

    def _note_names(self, namespace: Mapping[str, object], names: set[str]) -> None:
        for name in (names & namespace.keys()) - _IGNORED:
            if type(namespace) is dict:
                self.guard.entry(namespace, name)
            else:
                self.guard.result(lambda name=name: id(namespace.get(name)))  # type: ignore[misc]
            self._follow(namespace[name])

    def _note_generator(self, state: Callable[[], object]) -> None:
        self._generators.append((state, _digest(state())))

    def _follow(self, value: Any) -> None:
        """Guard what can change inside a value."""
        if id(value) in self._seen or isinstance(value, _PLAIN):
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MOST_VALUES:
            self.obstacle = "its code refers to too many Python values"
        elif isinstance(value, th.Tensor):
            self.guard.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self.guard.result(value.tobytes)
        elif isinstance(value, np.random.Generator):
            self._note_generator(lambda: value.bit_generator.state)
        elif isinstance(value, np.random.RandomState | random.Random):
            self._note_generator(value.getstate if isinstance(value, random.Random) else value.get_state)
        elif isinstance(value, dict | list | tuple | set | deque):
            items = (lambda: [*value, *value.values()]) if isinstance(value, dict) else partial(list, value)
            self._seen[-id(value)] = kept = items()  # Kept, so that no other object takes their ids.
            if not isinstance(value, tuple):
                self.guard.result(lambda: list(map(id, items())))
            for item in kept[: _MOST_VALUES + 1]:
                self._follow(item)
        elif isinstance(value, MethodType | partial | property | staticmethod | classmethod):
            for name in ("__self__", "__func__", "func", "args", "keywords", "fget"):
                self._follow(getattr(value, name, None))
        elif isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, BuiltinFunctionType):
            if not isinstance(value.__self__, ModuleType | type | None):
                self._follow(value.__self__)
            elif (value.__module__ or "torch").partition(".")[0] not in _PURE_MODULES:
                self.obstacle = f"it calls `{value.__module__}.{value.__name__}`"
        elif isinstance(value, type):
            for parent in value.__mro__:
                if parent.__module__.partition(".")[0] not in _PURE_MODULES:
                    self._note_namespace(parent, vars(parent))
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in _PURE_MODULES:
                self._note_namespace(value, vars(value))
        elif isinstance(value, th.autograd.function.FunctionCtx | th.distributions.Distribution):
            pass  # Made anew in each run.
        elif hasattr(value, "__dict__"):
            for table in (vars(value), *(map(vars(value).get, _MODULE_TABLES) if isinstance(value, nn.Module) else ())):
                if isinstance(table, dict) and not any(value is other for other in self._temporary):
                    self._note_namespace(table, table)
            self._follow(type(value))
        elif not isinstance(value, CodeType | th.Generator) and not hasattr(value, "__get__"):
            self.obstacle = f"it uses a {type(value).__name__}, whose state cannot be watched"

    def _follow_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or () if _kind_of(function.__code__, function.__globals__) == _USERS else ():
            with suppress(ValueError):  # An empty cell.
                self._follow(cell.cell_contents)
                self.guard.result(lambda cell=cell: id(cell.cell_contents))  # type: ignore[misc]

    def has_moved(self) -> bool:
        """Whether the run itself changed what it rests on."""
        for module, before in self.modules.items():
            now = _members(module)
            for name in (now.keys() | before.keys()) - _IGNORED:
                is_cache = name not in before and isinstance(getattr(type(module), name, None), cached_property)
                if not is_cache and not _is_same(now.get(name, _MISSING), before.get(name, _MISSING)):
                    return True
        return not self.guard.values_hold() or any(_digest(state()) != then for state, then in self._generators)

    def finish(self) -> None:
        names = {name for code in self._kinds for name in code.co_names} | self._names
        for attributes in map(vars, self.modules):  # A method that is replaced on an instance adds an entry.
            self.guard.entries(attributes, (attributes.keys() & names) - _IGNORED)
        for attributes in map(vars, self._holders):
            for name in attributes.keys() & names:
                self.guard.entry(attributes, name)
        for module in self.modules.keys() - set(self._root.modules()):  # Nothing sets the mode of these.
            self.guard.entry(vars(module), "training")
        self.guard.seal()


def _members(module: nn.Module) -> dict[str, object]:
    tables = [table for table in map(vars(module).get, _MODULE_TABLES) if isinstance(table, dict)]
    return {name: value for table in (vars(module), *tables) for name, value in table.items()}


def _digest(state: object) -> object:
    """A generator's state, in a form that can be compared."""
    if isinstance(state, dict | tuple) and len(state) < 9:
        return [_digest(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tobytes() if isinstance(state, np.ndarray) else state
