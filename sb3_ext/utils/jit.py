"""The one way this package compiles a function with Numba."""

import logging
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.codegen import CPUCodegen
from numba.core.typing import Signature

Function = TypeVar("Function", bound=Callable)

# Reordered sums let loops vectorise. NaN and infinity keep their meaning, so divergence stays visible.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

_QUIET_SECONDS = 2
_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^ *(?:from (sb3_ext[\w.]*) import (\([^)]*|.*)|import (sb3_ext[\w.]*))", re.MULTILINE)


@cache
def _read(path: Path) -> tuple[int, list[Path]]:
    """A file's checksum, and the files of this package that it imports from. Parsing them would slow the start."""
    source, imported = path.read_text("utf-8"), []
    for package, names, module in _IMPORT.findall(source):
        base = _ROOT.joinpath(*(package or module).split("."))
        for name in re.findall(r"\w+", names) or ["__init__"]:
            places = base.with_suffix(".py"), base / f"{name}.py", base / name / "__init__.py", base / "__init__.py"
            imported += [place for place in places if place.is_file()][:1]
    return zlib.crc32(source.encode()), imported


@cache
def _digest(path: Path) -> tuple[int, ...]:
    """Numba checks only a kernel's own file for changes, but builds in the kernels and constants that it imports."""
    files = [path]
    for file in files:
        files += [other for other in dict.fromkeys(_read(file)[1]) if other not in files]
    return tuple(_read(file)[0] for file in files)


class _OptionalCache(FunctionCache):
    """The cache only saves time, so a damaged file or a full disk must not stop training."""

    seconds_compiling = 0.0

    def __init__(self, function: Callable):
        super().__init__(function)
        self._digest = _digest(Path(function.__code__.co_filename))  # Now, while the files are those imported.

    def _index_key(self, signature: object, codegen: CPUCodegen) -> tuple[object, ...]:
        # Numba's own key pickles a closure's cells, which differ from process to process.
        return signature, codegen.magic_tuple(), self._digest

    def load_overload(self, *signature: object) -> object:
        self._asked_at = time.monotonic()
        try:
            return super().load_overload(*signature)
        except Exception:
            with suppress(OSError):
                self.flush()  # An empty index, so that the next save repairs it.
            return None

    def save_overload(self, *compiled: object) -> None:
        before = _OptionalCache.seconds_compiling
        _OptionalCache.seconds_compiling += time.monotonic() - self._asked_at
        if before < _QUIET_SECONDS <= _OptionalCache.seconds_compiling:
            logging.getLogger("sb3_ext").warning(
                "Compiling sb3_ext's kernels: up to half a minute, on the first run only."
            )
        try:
            super().save_overload(*compiled)
        except Exception:
            _say_uncached()


@cache
def _say_uncached() -> None:
    logging.getLogger("sb3_ext").warning(
        "sb3_ext cannot write its kernels to disk, so each run compiles them again. Set NUMBA_CACHE_DIR to a folder "
        "that can be written to."
    )


def _cache_on_disk(compiled: Any, function: Callable) -> None:
    try:
        compiled._cache = _OptionalCache(function)  # What `cache=True` sets.
    except (RuntimeError, OSError):  # No source, or a read-only install and no writable user cache either.
        _say_uncached()


# Makes a function that compiled code can call from one that gives its signature and writes its LLVM code.
intrinsic: Callable[[Callable], Any] = numba.extending.intrinsic


def kernel(function: Function) -> Function:
    """Compile ``function`` on first use, and cache the machine code on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    _cache_on_disk(compiled, function)
    return cast(Function, compiled)


def c_function(function: Callable[..., int], signature: Signature) -> CFunc:
    """Compile a function that compiled code can call by its address. Its name must tell it from its like."""
    compiled = CFunc(function, (signature.args, signature.return_type), {}, _OPTIONS)
    _cache_on_disk(compiled, function)
    compiled.compile()
    return compiled
