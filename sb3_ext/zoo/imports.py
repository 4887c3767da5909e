"""Control which modules a command imports, since importing a module runs its code.

The user may name any module. A run's folder may come from somebody else, so it may name only classes of installed
packages and functions of the user's modules. The current folder may hold such files too, so it is on ``sys.path``
only once the user has named something that may lie in it.
"""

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
    """Take the current folder off ``sys.path`` for the block, unless ``PYTHONPATH`` puts it there."""
    original_path = list(sys.path)
    current_folder = os.path.realpath(".")
    python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if current_folder not in [os.path.realpath(entry) for entry in python_path if entry]:
        sys.path[:] = [entry for entry in original_path if os.path.realpath(entry) != current_folder]
    try:
        yield
    finally:
        sys.path[:] = original_path


def use_current_folder() -> None:
    """Put the current folder on ``sys.path``. It goes last, so that no file there can stand in for a library."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_users_module(module: str) -> ModuleType:
    """Import a module that the user has named. If it lies in the current folder, it may import its neighbours."""
    if PathFinder.find_spec(_top_package(module), [os.getcwd()]):
        use_current_folder()
    return importlib.import_module(module)


def import_saved_class(name: str, base: type) -> type:
    """Import the subclass of ``base`` that a run names, from a package that is installed or imported already.

    :param name: As ``module.Class``. The standard library and ``__main__`` modules are never imported.
    """
    module, _, class_name = name.rpartition(".")
    package = _top_package(module)
    found = None
    is_ordinary_module = all(part.isidentifier() and part != "__main__" for part in module.split("."))
    if is_ordinary_module and package not in sys.stdlib_module_names:
        if not _is_imported_or_installed(package):
            raise ValueError(f"`{name:.200}` is not installed. If you trust it, pass --gym-packages {module:.200}")
        found = getattr(importlib.import_module(module), class_name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"`{name:.200}` is not a subclass of {base.__name__}")
    return found


def _is_imported_or_installed(package: str) -> bool:
    if package in sys.modules:
        return True
    with without_current_folder():
        # Any folder, even the run's own, passes for a namespace package. Those have no origin.
        return bool(getattr(find_spec(package), "origin", None))


def import_saved_function(name: str, users_modules: Collection[str]) -> object:
    """Import the function that a run names, if it is defined in the package of a module that the user has named."""
    packages = {_top_package(module) for module in users_modules}
    if _top_package(name) in packages and "__" not in name:
        found = pkgutil.resolve_name(name)
        # The user's module may only have imported it, as in `mine.os.system`.
        if _top_package(str(getattr(found, "__module__", None))) in packages:
            return found
    raise ValueError(f"`{name:.200}` is not defined in a module that --gym-packages names")


def _top_package(name: str) -> str:
    """Give ``a`` for ``a.b.c`` or ``a:c``."""
    return name.replace(":", ".").partition(".")[0]
