"""Fingerprint the code that a run used, so that its score is not reported once that code has changed.

The fingerprint of an RL library is its version. That of any other module is a digest of its source file.
"""

import hashlib
import importlib
import sys
from collections.abc import Callable, Collection
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from sb3_ext.study.cases import Result
from sb3_ext.utils.user_code import Origin, origin_of

_KNOWN_BY_VERSION = ("sb3_ext", "stable_baselines3", "sb3_contrib", "rl_zoo3", "gymnasium")
# These never count, even where a config names one of their classes.
_IGNORED = ("torch", "numpy")
# The names of the running script, in the main process and in a worker.
_SCRIPT_NAMES = ("__main__", "__mp_main__")
# Each module's digest when it was first seen. This process goes on running that code, even if the file is edited.
_FIRST_DIGESTS: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()


def in_use(packages: Collection[str]) -> dict[str, str]:
    """Give a fingerprint, by module name, for the RL libraries and for the user's modules that are imported so far.

    :param packages: Packages whose modules count even if they are installed, and not part of the user's project.
    """
    fingerprints = {name: fingerprint(name) for name in _KNOWN_BY_VERSION}
    for name, module in list(sys.modules.items()):
        # Only plain modules, and through `vars`, since a lazy module would load itself when it is asked.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not file or not _counts(name, packages):
            continue
        if module not in _FIRST_DIGESTS:
            if _top_package(name) not in _SCRIPT_NAMES and _file_of(name) != file:
                continue  # A module that was made on the fly cannot be looked for later.
            _FIRST_DIGESTS[module] = _digest(file)
        fingerprints[name] = _FIRST_DIGESTS[module]
    return fingerprints


def is_unchanged(result: Result, fingerprint_of: Callable[[str], str]) -> bool:
    """Whether no module that a stored run used has changed since. A crash names none, and is tried again anyway.

    :param fingerprint_of: ``fingerprint``, usually with a cache.
    """
    if "error" in result:
        return True
    return "code" in result and all(fingerprint_of(module) == stored for module, stored in result["code"].items())


def fingerprint(name: str) -> str:
    """Give the fingerprint of a module as it is on disk now. It is found by its name, so a project may move."""
    if name in _KNOWN_BY_VERSION:
        return importlib.import_module(name).__version__
    return _digest(_file_of(name))


def _counts(name: str, packages: Collection[str]) -> bool:
    """Whether a module's source is part of a run's fingerprint."""
    package = _top_package(name)
    if package in _KNOWN_BY_VERSION or package in _IGNORED:
        return False
    if package in packages:
        return True
    return package not in _SCRIPT_NAMES and origin_of(name) is Origin.PROJECT


def _top_package(name: str) -> str:
    return name.partition(".")[0]


def _file_of(name: str) -> str | None:
    """Find a module's file without importing the module or its parents."""
    if name in _SCRIPT_NAMES:
        return getattr(sys.modules["__main__"], "__file__", None)
    package, *submodules = name.split(".")
    try:
        spec = find_spec(package)
    except ValueError:  # An imported module that has no spec.
        return None
    for submodule in submodules:
        if spec is None:
            return None
        spec = PathFinder.find_spec(submodule, list(spec.submodule_search_locations or ()))
    return spec.origin if spec else None


def _digest(file: str | None) -> str:
    """Give a short digest of a file's content, or no text if there is no such file."""
    if not file or not Path(file).is_file():
        return ""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
