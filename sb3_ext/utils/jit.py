"""The one way in which this package compiles a function with Numba: ``@kernel``.

Compiled code is cached on disk. Numba's own cache is replaced here, for two reasons. It must never stop training when a
file is damaged or the disk is full. And it must notice a change in any module that a kernel imports from, because the
functions and constants that a kernel uses are built into its machine code.
"""

import logging
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numba.extending
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.codegen import CPUCodegen
from numba.core.typing import Signature

Function = TypeVar("Function", bound=Callable)

# The compiler may reorder sums, which lets loops vectorise. NaN and infinity keep their meaning, so that divergence
# stays visible, and a division by zero gives them as it does in NumPy.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

# Once compiling has taken this long in all, the user is told what the wait is for.
_SECONDS_BEFORE_NOTICE = 2
# The folder that holds the package.
_ROOT = Path(__file__).parents[2]
# Matches `from sb3_ext.x import names` and `import sb3_ext.x`. Parsing the files properly would slow the start.
_IMPORT = re.compile(r"^ *(?:from (sb3_ext[\w.]*) import (\([^)]*|.*)|import (sb3_ext[\w.]*))", re.MULTILINE)


class _SourceFile(NamedTuple):
    checksum: int
    imported_files: list[Path]  # Only those of this package.


@cache
def _read_source(path: Path) -> _SourceFile:
    source = path.read_text("utf-8")
    imported_files = []
    for from_module, names, plain_module in _IMPORT.findall(source):
        module_path = _ROOT.joinpath(*(from_module or plain_module).split("."))
        for name in re.findall(r"\w+", names) or ["__init__"]:
            file = _file_that_defines(module_path, name)
            if file is not None:
                imported_files.append(file)
    return _SourceFile(zlib.crc32(source.encode()), imported_files)


def _file_that_defines(module_path: Path, name: str) -> Path | None:
    """Find the file behind ``from module import name``, given the module's path without a suffix."""
    candidates = (
        module_path.with_suffix(".py"),
        module_path / f"{name}.py",
        module_path / name / "__init__.py",
        module_path / "__init__.py",
    )
    return next((file for file in candidates if file.is_file()), None)


@cache
def _checksums(path: Path) -> tuple[int, ...]:
    """Return the checksums of a file and of all the package's files that it imports, directly or not."""
    files = [path]
    for file in files:  # The list grows during the loop.
        for imported in _read_source(file).imported_files:
            if imported not in files:
                files.append(imported)
    return tuple(_read_source(file).checksum for file in files)


class _DiskCache(FunctionCache):
    """Numba's cache for one function, with its errors ignored and its imports' checksums in the key."""

    seconds_compiling = 0.0  # For all functions together.

    def __init__(self, function: Callable):
        super().__init__(function)
        # Taken now, while the files on disk are still the ones that were imported.
        self._checksums = _checksums(Path(function.__code__.co_filename))

    def _index_key(self, signature: object, codegen: CPUCodegen) -> tuple[object, ...]:
        # Numba's own key pickles a closure's cells, which differ from process to process.
        return signature, codegen.magic_tuple(), self._checksums

    def load_overload(self, *signature: object) -> object:
        """Return the cached code, or None. Numba then compiles the function, and calls ``save_overload``."""
        self._compiling_since = time.monotonic()
        try:
            return super().load_overload(*signature)
        except Exception:
            with suppress(OSError):
                self.flush()  # This writes an empty index, so that the next save repairs the cache.
            return None

    def save_overload(self, *compiled: object) -> None:
        """Write newly compiled code to disk, if that is possible."""
        seconds_before = _DiskCache.seconds_compiling
        _DiskCache.seconds_compiling += time.monotonic() - self._compiling_since
        if seconds_before < _SECONDS_BEFORE_NOTICE <= _DiskCache.seconds_compiling:
            logging.getLogger("sb3_ext").warning(
                "Compiling sb3_ext's kernels: up to half a minute, on the first run only."
            )
        try:
            super().save_overload(*compiled)
        except Exception:
            _warn_uncached()


@cache  # So that it warns only once.
def _warn_uncached() -> None:
    logging.getLogger("sb3_ext").warning(
        "sb3_ext cannot write its kernels to disk, so each run compiles them again. Set NUMBA_CACHE_DIR to a folder "
        "that can be written to."
    )


def _cache_on_disk(compiled: Any, function: Callable) -> None:
    try:
        compiled._cache = _DiskCache(function)  # The attribute that Numba's `cache=True` sets.
    except (RuntimeError, OSError):  # There is no source file, or no folder that can be written to.
        _warn_uncached()


# Numba's decorator for a function that is written in LLVM code, with a type that mypy accepts.
intrinsic: Callable[[Callable], Any] = numba.extending.intrinsic


def kernel(function: Function, always_inline: bool = False) -> Function:
    """Compile ``function`` on first use, and cache the machine code on disk."""
    compiled = numba.njit(forceinline=always_inline, **_OPTIONS)(function)
    _cache_on_disk(compiled, function)
    return cast(Function, compiled)


def elementwise_kernel(function: Function) -> Function:
    """Compile a function of one number, whose code is copied into each loop that calls it.

    The compiler would copy only a short function, and a loop that still holds a call does not vectorise.
    """
    return kernel(function, always_inline=True)


def c_function(function: Callable[..., int], signature: Signature) -> CFunc:
    """Compile, at once, a function that compiled code can call by its address.

    The cache tells functions apart by ``__qualname__``, so closures of one function need different names.
    """
    compiled = CFunc(function, (signature.args, signature.return_type), {}, _OPTIONS)
    _cache_on_disk(compiled, function)
    compiled.compile()
    return compiled
