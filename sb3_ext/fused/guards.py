"""The Python values that a recording has built in, and whether they are still what they were."""

import dis
import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping, Sized
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cached_property, partial
from operator import attrgetter
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FrameType,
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
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from sb3_ext.fused.identity import is_same
from sb3_ext.fused.kernels.tables import can_follow_storages
from sb3_ext.fused.tracing import READS_DATA
from sb3_ext.utils.user_code import Origin, origin_of

NOT_ON_THE_CPU = "the weights are not on the CPU"
_MISSING = object()
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, range, slice, Enum, PurePath, frozenset)
_PLAIN += (th.dtype, th.device, np.dtype, np.ufunc, gymnasium.Space)  # type: ignore[assignment]
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Attributes of every module. Each recorded function sets the mode itself.
_IGNORED = {"training", *vars(nn.Module())}
_PURE_MODULES = ("builtins", "math", "operator", "_operator", "itertools", "_functools", "torch", "numpy")
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "vars", "breakpoint"}
_address_of, _requires_grad = th.Tensor.data_ptr, attrgetter("requires_grad")
_MOST_VALUES = 5000
# The standard library's code is not watched, so the user's may call only these parts, which rest on nothing outside.
_PURE_STANDARD_MODULES = {
    "abc", "collections", "contextlib", "copy", "copyreg", "dataclasses", "enum", "fractions", "functools",
    "importlib", "_frozen_importlib", "_frozen_importlib_external", "numbers", "operator", "re", "types", "typing",
}  # fmt: skip
_USES_RANDOM_STATE = "it reads or sets the state of a random generator"
# What these parts of libraries do bypasses torch's dispatcher, so a replay would leave it out.
_UNSEEN_EFFECTS = {
    "torch.random": _USES_RANDOM_STATE,
    "torch.serialization": "it reads or writes a file",
    "numpy.lib.npyio": "it reads or writes a file",
    "numpy.lib._npyio_impl": "it reads or writes a file",
}
_OTHER, _METHOD, _USERS, _STANDARD = range(4)


def _package_of(namespace: Mapping[str, object]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _kind_of(code: CodeType, namespace: dict[str, object]) -> int:
    """Known libraries keep their state in modules' attributes. Other code is the user's, and may keep it anywhere."""
    module_name = str(namespace.get("__name__"))
    origin = origin_of(module_name)
    if origin in (Origin.THIS_PACKAGE, Origin.KNOWN_LIBRARY):
        return _METHOD if code.co_varnames[:1] == ("self",) else _OTHER
    if origin is Origin.STANDARD_LIBRARY:
        return _STANDARD
    return _OTHER if module_name.startswith("namedtuple_") else _USERS


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    tables = [getattr(module, f"_{name}") for module in modules for name in _HOOKS]
    tables += [getattr(torch_module, f"_global_{name}") for name in _HOOKS]
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    return any(tables) or any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)


def obstacle_in(modules: Collection[nn.Module]) -> str | None:
    """Why these must run on torch, as far as that shows without running them."""
    if not can_follow_storages():
        return "the kernels do not work with this build of torch"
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
        self._absent: list[tuple[KeysView[str], frozenset[str]]] = []
        self._others: list[tuple[Callable[[], object], object]] = []
        self.tensors: list[th.Tensor] = []
        self.trained: list[th.Tensor] = []  # Whether they are frozen matters too.
        self._has_hooks, self._had_hooks, self._next_hook = has_hooks, False, 0
        self._sizes: list[tuple[Sized, int]] = []
        self._marks: list[int] = []
        self._matrices: list[th.Tensor] = []
        self._layouts: list[th.Tensor] = []

    def entry(self, table: dict[str, object], key: str) -> None:
        self._entries.append((table, key, value := table[key]))
        if isinstance(value, th.Tensor):
            self.tensors.append(value)

    def absence(self, table: Mapping[str, object], keys: Iterable[str]) -> None:
        """Note which of these keys the table lacks. One that appeared could hide a default or a class's attribute."""
        self._absent.append((table.keys(), frozenset(keys).difference(table)))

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
        # After `weight.data = weight.data.T` the address is the same, so the layout is compared with an alias's.
        plain = [each for each in dict.fromkeys(self.tensors) if type(each) in (th.Tensor, nn.Parameter)]
        self._matrices = [each for each in plain if each.is_cpu and each.ndim > 1]
        self._layouts = [each.detach() for each in self._matrices]

    def values_hold(self) -> bool:
        try:
            for table, key, value in self._entries:
                if table[key] is not value and not is_same(table[key], value):
                    return False
        except KeyError:
            return False
        for container, size in self._sizes:
            if len(container) != size:
                return False
        for keys, absent in self._absent:
            if not keys.isdisjoint(absent):
                return False
        for function, value in self._others:  # noqa: SIM110  A generator would slow this hot path.
            if function() != value:
                return False
        return True

    def holds(self) -> bool:
        if self._had_hooks or self._next_hook != RemovableHandle.next_id:  # Torch counts the hooks that it registers.
            if self._has_hooks() != self._had_hooks:
                return False
            self._next_hook = RemovableHandle.next_id
        if not self.values_hold() or self._measure() != self._marks:
            return False
        return all(map(th.Tensor.is_set_to, self._matrices, self._layouts))


class _Namespace(NamedTuple):
    """Where the user's code may look up a name.

    :param entries: The globals of a Python module, or the attributes of a class or an object.
    :param ignored: The names in it that need no guard.
    :param is_instance: Whether these are an object's own attributes.
    :param first_keys: The names that it had when it was first seen.
    """

    entries: Mapping[str, object]
    ignored: Collection[str]
    is_instance: bool
    first_keys: frozenset[str]


class Witness:
    """Watches a function run, and builds the guard for what it reads.

    That is the modules that it reaches, and some ``holders`` of settings. Of the user's code, it is also each global,
    closure cell and attribute that goes by a name in that code, or that such a name is absent. All are noted before
    they are used, so it shows when the function itself changes one.
    """

    def __init__(self, root: nn.Module, holders: Iterable[object]):
        self._root, self._holders = root, holders
        self.modules: dict[nn.Module, dict[str, object]] = {}  # With their attributes as they were.
        self._temporary: list[object] = []
        self.guard, self.obstacle = Guard(partial(has_hooks, self.modules)), ""
        self._kinds: dict[CodeType, int] = {}
        self._names: set[str] = set()  # In the user's code.
        self._seen: dict[int, object] = {}
        self._namespaces: dict[int, _Namespace] = {}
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
            self.obstacle = _UNSEEN_EFFECTS.get(frame.f_globals.get("__name__", ""), self.obstacle)
        if kind == _OTHER:
            return
        if kind == _STANDARD:
            self._on_standard_call(frame)
            return
        if self._finds_modules and isinstance(module := frame.f_locals.get("self"), nn.Module):
            self._temporary.append(module) if code.co_name == "__init__" else self.note_module(module)
        if kind == _USERS:
            self._on_users_call(frame, code)

    def _on_standard_call(self, frame: FrameType) -> None:
        """Refuse what the user's code asks of the standard library, such as an environment variable or a file."""
        package = _package_of(frame.f_globals)
        if package in _PURE_STANDARD_MODULES:
            return
        caller = frame.f_back
        while caller is not None and self._kinds.get(caller.f_code) == _STANDARD:
            if "importlib" in _package_of(caller.f_globals):  # An import reads files, but only once.
                return
            caller = caller.f_back
        if caller is not None and self._kinds.get(caller.f_code) == _USERS:
            self.obstacle = f"`{caller.f_code.co_name}` uses `{package}`, whose state cannot be watched"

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
        uses_numpys_state = "random" in names and not names.isdisjoint(("seed", "get_state", "set_state"))
        if uses_numpys_state or "default_generator" in names:  # Their methods are compiled, so no call shows.
            self.obstacle = _USES_RANDOM_STATE
        new, self._names = names - self._names, self._names | names
        for namespace in list(self._namespaces.values()) if new else ():
            self._note_names(namespace, new)
        self._note_namespace(frame.f_globals, frame.f_globals)
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            self._follow_imports(code)
        for value in frame.f_locals.values() if code.co_name != "__init__" else ():
            if not isinstance(value, th.Tensor | np.ndarray | tuple | list | dict):  # Those come from the caller.
                self.follow(value)

    def _follow_imports(self, code: CodeType) -> None:
        """A module that a function imports itself is not among its globals."""
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                self.follow(sys.modules.get(instruction.argval))
                self.follow(sys.modules.get(instruction.argval.partition(".")[0]))

    def _note_namespace(
        self, owner: object, entries: Mapping[str, object], ignored: Collection[str] = (), is_instance: bool = False
    ) -> None:
        if id(owner) not in self._namespaces:
            namespace = self._namespaces[id(owner)] = _Namespace(entries, ignored, is_instance, frozenset(entries))
            self._note_names(namespace, self._names)

    def _note_names(self, namespace: _Namespace, names: set[str]) -> None:
        entries = namespace.entries
        for name in (names & entries.keys()).difference(namespace.ignored):
            if type(entries) is dict:
                self.guard.entry(entries, name)
            else:
                self.guard.result(lambda name=name: id(entries.get(name)))  # type: ignore[misc]
            self.follow(entries[name])

    def _note_generator(self, state: Callable[[], object]) -> None:
        self._generators.append((state, _digest(state())))

    def follow(self, value: Any) -> None:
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
        elif value is th.default_generator:
            self.obstacle = _USES_RANDOM_STATE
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
                self.follow(item)
        elif isinstance(value, MethodType | partial | property | staticmethod | classmethod):
            for name in ("__self__", "__func__", "func", "args", "keywords", "fget"):
                self.follow(getattr(value, name, None))
        elif isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, BuiltinFunctionType):
            if not isinstance(value.__self__, ModuleType | type | None):
                self.follow(value.__self__)
            elif (value.__module__ or "torch").partition(".")[0] not in _PURE_MODULES:
                self.obstacle = f"it calls `{value.__module__}.{value.__name__}`"
        elif isinstance(value, ClassMethodDescriptorType):  # Such as `datetime.now`.
            if value.__objclass__.__module__.partition(".")[0] not in (*_PURE_MODULES, *_PURE_STANDARD_MODULES):
                self.obstacle = f"it calls `{value.__qualname__}`"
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
            self._follow_object(value)
        elif not isinstance(value, CodeType | th.Generator) and not hasattr(value, "__get__"):
            self.obstacle = f"it uses a {type(value).__name__}, whose state cannot be watched"

    def _follow_object(self, value: object) -> None:
        self.follow(type(value))
        if any(value is other for other in self._temporary):
            return
        attributes = vars(value)
        if isinstance(value, nn.Module):
            self._note_namespace(attributes, attributes, _IGNORED)
            for table in map(attributes.get, _MODULE_TABLES):
                if isinstance(table, dict):
                    self._note_namespace(table, table)
        elif isinstance(attributes, dict):
            self._note_namespace(attributes, attributes, is_instance=True)
        for parent in type(value).__mro__:
            if "__slots__" in vars(parent):
                self._follow_slots(value, parent)

    def _follow_slots(self, value: object, parent: type) -> None:
        for name, member in vars(parent).items():
            if isinstance(member, MemberDescriptorType):
                content = getattr(value, name, None)
                self.guard.result(lambda name=name, content=content: is_same(getattr(value, name, None), content))  # type: ignore[misc]
                self.follow(content)

    def _follow_function(self, function: FunctionType) -> None:
        if _kind_of(function.__code__, function.__globals__) != _USERS:
            return
        self._note_namespace(function, vars(function))
        self.follow(function.__defaults__)
        self.follow(function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                self.follow(cell.cell_contents)
                self.guard.result(lambda cell=cell: id(cell.cell_contents))  # type: ignore[misc]

    def has_moved(self) -> bool:
        """Whether the run itself changed what it rests on."""
        for module, before in self.modules.items():
            now = _members(module)
            for name in (now.keys() | before.keys()) - _IGNORED:
                is_cache = name not in before and isinstance(getattr(type(module), name, None), cached_property)
                if not is_cache and not is_same(now.get(name, _MISSING), before.get(name, _MISSING)):
                    return True
        for namespace in self._namespaces.values():
            if not self._names.isdisjoint(namespace.entries.keys() - namespace.first_keys):
                return True
        return not self.guard.values_hold() or any(_digest(state()) != then for state, then in self._generators)

    def finish(self) -> None:
        names = {name for code in self._kinds for name in code.co_names} | self._names
        computes_names = not self._names.isdisjoint(("getattr", "hasattr", "__dict__"))
        for attributes in map(vars, self.modules):  # A method that is replaced on an instance adds an entry.
            read = attributes.keys() if computes_names else attributes.keys() & names
            self.guard.entries(attributes, read - _IGNORED)
        for namespace in self._namespaces.values():
            self.guard.absence(namespace.entries, self._names)
            if computes_names and namespace.is_instance and isinstance(namespace.entries, dict):
                self.guard.entries(namespace.entries)  # Any of them may have been read.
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
