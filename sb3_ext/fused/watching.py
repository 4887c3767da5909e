"""Watching which Python code runs while a function is traced, to build the guard of its recording.

The ``Watcher`` uses ``sys.settrace`` to see each call of a Python function, and treats it by where its code comes from:

- This package, SB3, torch and the other known libraries keep their state in the attributes of torch modules. So it is
  enough to guard those attributes, for each module whose methods ran.
- The user's code may keep state anywhere, so the ``Follower`` guards all that it can reach.
- The standard library can read state outside the program, so the user's code may call only its pure parts.

Values are noted before the code uses them. So it also shows when the function itself changes one, which a run of the
recording would not repeat.
"""

import dis
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cached_property, partial
from types import CodeType, FrameType

import numpy as np
import torch as th
from torch import nn

from sb3_ext.fused.following import (
    MODULE_DICTS,
    PURE_STANDARD_PACKAGES,
    STANDARD_MODULE_ATTRIBUTES,
    USES_RANDOM_STATE,
    Follower,
    is_users_module,
    package_of,
)
from sb3_ext.fused.guards import Guard, has_hooks
from sb3_ext.fused.identity import is_same
from sb3_ext.fused.tracing import READS_VALUES
from sb3_ext.utils.user_code import Origin, origin_of

_MISSING = object()
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "vars", "breakpoint"}
_USES_A_FILE = "the code reads or writes a file"
# What these modules of libraries do bypasses torch's dispatcher, so a recording would leave it out.
_OBSTACLE_BY_MODULE = {
    "torch.random": USES_RANDOM_STATE,
    "torch.serialization": _USES_A_FILE,
    "numpy.lib.npyio": _USES_A_FILE,
    "numpy.lib._npyio_impl": _USES_A_FILE,
}


class _CodeKind(Enum):
    LIBRARY_FUNCTION = auto()
    LIBRARY_METHOD = auto()
    STANDARD_LIBRARY = auto()
    USERS = auto()


def _kind_of(code: CodeType, module_name: str) -> _CodeKind:
    if is_users_module(module_name):
        return _CodeKind.USERS
    if origin_of(module_name) is Origin.STANDARD_LIBRARY:
        return _CodeKind.STANDARD_LIBRARY
    if code.co_varnames[:1] == ("self",):
        return _CodeKind.LIBRARY_METHOD
    return _CodeKind.LIBRARY_FUNCTION


class Watcher:
    """Builds ``guard`` from the code that runs inside ``with watcher.watching():``. Call ``finish`` afterwards.

    It also builds ``user_guard``, which has only the conditions on values that the user's code can reach.

    :param root: The network. Its own attributes are always guarded.
    :param holders: Other objects whose attributes the built-in code reads, such as the settings.
    """

    def __init__(self, root: nn.Module, holders: Iterable[object]):
        # The torch modules that took part, each with its members as they were before that.
        self.modules: dict[nn.Module, dict[str, object]] = {}
        self.guard = Guard(partial(has_hooks, self.modules))
        self.user_guard = Guard(partial(has_hooks, self.modules))
        self.follower = Follower(self.user_guard)
        self._root = root
        self._holders = holders
        self._obstacle: str | None = None
        self._kinds: dict[CodeType, _CodeKind] = {}  # For all the code that ran.
        self._imports_followed: set[int] = set()  # The ids of code objects.
        self._finds_modules = False
        self.add_module(root)

    @property
    def obstacle(self) -> str | None:
        """Why no guard can cover the code that ran, or None."""
        return self._obstacle or self.follower.obstacle

    @property
    def saw_user_code(self) -> bool:
        """Whether any of the user's code ran."""
        return _CodeKind.USERS in self._kinds.values()

    @contextmanager
    def watching(self, finds_modules: bool = True) -> Iterator[None]:
        """Watch what this thread does inside the block.

        :param finds_modules: Whether a torch module counts as taking part once a method of its is called.
        """
        self._finds_modules = finds_modules
        earlier_trace_function = sys.gettrace()
        was_collecting = gc.isenabled()
        gc.disable()  # A finaliser would look like a part of the function.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier_trace_function)
            if was_collecting:
                gc.enable()

    def add_module(self, module: nn.Module) -> None:
        """Guard a torch module's parameters, buffers and children. ``finish`` adds its other attributes."""
        if module in self.modules or self.follower.is_temporary(module):
            return
        self.modules[module] = _members_of(module)
        _expect_members(self.guard, module)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        """Note a Python function that is about to run."""
        code = frame.f_code
        kind = self._kinds.get(code)
        if kind is None:
            module_name = str(frame.f_globals.get("__name__"))
            kind = _kind_of(code, module_name)
            self._kinds[code] = kind
            if module_name in _OBSTACLE_BY_MODULE:
                self._obstacle = _OBSTACLE_BY_MODULE[module_name]

        if kind is _CodeKind.LIBRARY_FUNCTION:
            return
        if kind is _CodeKind.STANDARD_LIBRARY:
            self._on_standard_library_call(frame)
            return
        if self._finds_modules:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and code.co_name == "__init__":
                self.follower.temporary_modules.append(owner)
            elif isinstance(owner, nn.Module):
                self.add_module(owner)
        if kind is _CodeKind.USERS:
            self._on_user_call(frame)

    def _on_standard_library_call(self, frame: FrameType) -> None:
        """Note an obstacle if the user's code asks for outside state, such as an environment variable or a file."""
        package = package_of(frame.f_globals.get("__name__"))
        if package in PURE_STANDARD_PACKAGES:
            return
        caller = frame.f_back
        while caller is not None and self._kinds.get(caller.f_code) is _CodeKind.STANDARD_LIBRARY:
            if "importlib" in package_of(caller.f_globals.get("__name__")):  # An import reads files, but only once.
                return
            caller = caller.f_back
        if caller is not None and self._kinds.get(caller.f_code) is _CodeKind.USERS:
            self._obstacle = f"`{caller.f_code.co_name}` uses `{package}`, whose state cannot be checked for changes"

    def _on_user_call(self, frame: FrameType) -> None:
        """Guard what a function of the user's can reach through its globals, its imports and its arguments."""
        code = frame.f_code
        # A string constant may be a name too, as in `getattr(self, "gain")`.
        names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
        self._obstacle = _obstacle_in_names(frame, names) or self._obstacle

        self.follower.add_names(names)
        self.follower.add_namespace(frame.f_globals, frame.f_globals)
        self._follow_imports(code)
        if code.co_name == "__init__":
            return
        for value in frame.f_locals.values():
            if not isinstance(value, th.Tensor | np.ndarray | tuple | list | dict):  # Those are the caller's data.
                self.follower.follow(value)

    def _follow_imports(self, code: CodeType) -> None:
        """Follow the modules that a function imports in its body, since they are not among its globals."""
        if id(code) in self._imports_followed:
            return
        self._imports_followed.add(id(code))
        for bytecode in dis.get_instructions(code):
            if bytecode.opname == "IMPORT_NAME":
                self.follower.follow(sys.modules.get(bytecode.argval))
                self.follower.follow(sys.modules.get(package_of(bytecode.argval)))

    def saw_side_effects(self) -> bool:
        """Whether the function itself changed a Python value that it depends on, or drew numbers outside torch."""
        if any(_has_changed(module, members) for module, members in self.modules.items()):
            return True
        if self.follower.saw_side_effects():
            return True
        return not (self.guard.values_hold() and self.user_guard.values_hold())

    def finish(self) -> None:
        """Guard the attributes that any of the code names, and seal the guards."""
        names = {name for code in self._kinds for name in code.co_names} | self.follower.names
        reached_by_user = self.follower.reached_modules()
        for module in self.modules:
            guard = self.guard
            if module in reached_by_user:
                guard = self.user_guard
                _expect_members(guard, module)  # `add_module` could not know yet that these belong here too.
            attributes = vars(module)
            read = attributes.keys() if self.follower.may_compute_names else attributes.keys() & names
            # This also guards their number, which grows if a method is replaced on the instance.
            guard.expect_entries(attributes, read - STANDARD_MODULE_ATTRIBUTES)
        self.follower.finish()
        for holder in self._holders:
            for name in vars(holder).keys() & names:
                self.guard.expect_entry(vars(holder), name)
        for module in self.modules.keys() - set(self._root.modules()):  # The engine does not set the mode of these.
            self.user_guard.expect_entry(vars(module), "training")
        self._seal_guards()

    def _seal_guards(self) -> None:
        """Give ``user_guard`` its trained weights, give ``guard`` all of ``user_guard``'s conditions, and seal both."""
        user_tensors = set(self.user_guard.tensors)
        self.user_guard.trained = [weight for weight in self.guard.trained if weight in user_tensors]
        self.guard.include(self.user_guard)
        self.guard.seal()
        self.user_guard.seal()


def _expect_members(guard: Guard, module: nn.Module) -> None:
    """Expect a torch module to keep its parameters, buffers and children."""
    for name in MODULE_DICTS:
        members = vars(module).get(name)
        if isinstance(members, dict) and members:
            guard.expect_entries(members)


def _obstacle_in_names(frame: FrameType, names: set[str]) -> str | None:
    """Look among the names in a function of the user's for calls that neither the watcher nor the tracer would see."""
    # The methods of these generators are compiled, so no call shows.
    uses_numpys_state = "random" in names and not names.isdisjoint(("seed", "get_state", "set_state"))
    if uses_numpys_state or "default_generator" in names:
        return USES_RANDOM_STATE
    impure = _IMPURE_BUILTINS.intersection(frame.f_code.co_names) - frame.f_globals.keys()
    if impure:
        return f"`{frame.f_code.co_name}` calls `{min(impure)}`"
    if not names.isdisjoint(("numpy", "tolist", "data_ptr")):  # The tracer misses these in a backward pass.
        return READS_VALUES
    return None


def _members_of(module: nn.Module) -> dict[str, object]:
    """Collect a torch module's attributes, parameters, buffers and children by name."""
    members = dict(vars(module))
    for name in MODULE_DICTS:
        more = vars(module).get(name)
        if isinstance(more, dict):
            members.update(more)
    return members


def _has_changed(module: nn.Module, before: dict[str, object]) -> bool:
    """Whether a torch module's members differ from ``before``. Filling a ``cached_property`` does not count."""
    now = _members_of(module)
    for name in (now.keys() | before.keys()) - STANDARD_MODULE_ATTRIBUTES:
        is_new_cache = name not in before and isinstance(getattr(type(module), name, None), cached_property)
        if not is_new_cache and not is_same(now.get(name, _MISSING), before.get(name, _MISSING)):
            return True
    return False
