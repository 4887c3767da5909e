"""The code that a run used, so that its score is not reported once that code has changed."""

import hashlib
import importlib
import sys
from collections.abc import Collection
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from sb3_ext.utils.user_code import Origin, origin_of

_BY_VERSION = ("sb3_ext", "stable_baselines3", "sb3_contrib", "rl_zoo3", "gymnasium")
_NEVER = ("torch", "numpy")
_SCRIPT = ("__main__", "__mp_main__")
# As first seen in this process, which goes on running that code if the file is edited.
_DIGESTS: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()


def in_use(packages: Collection[str]) -> dict[str, str]:
    """A fingerprint by module: for those imported so far that are in ``packages`` or are not installed."""
    used = {name: fingerprint(name) for name in _BY_VERSION}
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], vars(module).get("__file__") if type(module) is ModuleType else None
        if not file or package in (*_BY_VERSION, *_NEVER):
            continue
        if package in packages or (package not in _SCRIPT and origin_of(name) is Origin.PROJECT):
            # A module that was made on the fly cannot be looked for later.
            if module not in _DIGESTS and (package in _SCRIPT or _file_of(name) == file):
                _DIGESTS[module] = _digest(file)
            if module in _DIGESTS:
                used[name] = _DIGESTS[module]
    return used


def fingerprint(name: str) -> str:
    """Of the module as it is now. It is found by name, so a project can move, and is not imported."""
    return importlib.import_module(name).__version__ if name in _BY_VERSION else _digest(_file_of(name))


def _file_of(name: str) -> str | None:
    if name in _SCRIPT:
        return getattr(sys.modules["__main__"], "__file__", None)
    package, *parts = name.split(".")
    try:
        spec = find_spec(package)
    except ValueError:
        return None
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec.origin if spec else None


def _digest(file: str | None) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16] if file and Path(file).is_file() else ""
