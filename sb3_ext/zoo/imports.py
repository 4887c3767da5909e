"""Who may have a module imported. The user may name any. A run's folder is data, and may name far less."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType


@contextmanager
def without_current_folder() -> Iterator[None]:
    """It may hold somebody else's files. It stays on the path only if ``PYTHONPATH`` puts it there."""
    before, here = list(sys.path), os.path.realpath(".")
    if here not in map(os.path.realpath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))):
        sys.path[:] = [entry for entry in before if os.path.realpath(entry) != here]
    try:
        yield
    finally:
        sys.path[:] = before


def use_current_folder() -> None:
    """Last, so that a file there stands in for no library."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def named_by_user(module: str) -> ModuleType:
    """If it lies in the current folder, it can go on to import its neighbours."""
    if PathFinder.find_spec(_package(module), [os.getcwd()]):
        use_current_folder()
    return importlib.import_module(module)


def saved_class(name: str, base: type) -> type:
    """The subclass of ``base`` that a run names, from a package that is installed or imported already."""
    module, _, attribute = name.rpartition(".")
    package, found = _package(module), None
    is_plain = all(part.isidentifier() and part != "__main__" for part in module.split("."))
    if is_plain and package not in sys.stdlib_module_names:
        with without_current_folder():
            # Any folder passes for a package without an origin, the run's own too.
            if package not in sys.modules and not getattr(find_spec(package), "origin", None):
                raise ValueError(f"`{name:.200}` is not installed. If you trust it, pass --gym-packages {module:.200}")
        found = getattr(importlib.import_module(module), attribute, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"`{name:.200}` is not a subclass of {base.__name__}")
    return found


def saved_function(name: str, modules: Collection[str]) -> object:
    """The function that a run names, if it is defined in the package of one of the user's ``modules``."""
    packages = set(map(_package, modules))
    if _package(name) in packages and "__" not in name:
        found = pkgutil.resolve_name(name)
        if _package(str(getattr(found, "__module__", None))) in packages:
            return found
    raise ValueError(f"`{name:.200}` is not defined in a module that --gym-packages names")


def _package(name: str) -> str:
    return name.replace(":", ".").partition(".")[0]
