"""The one way this package compiles a function with Numba."""

import logging
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable)

# Reordered sums let loops vectorise. NaN and infinity keep their meaning, so divergence stays visible.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

# Numba checks only a kernel's own file for changes, and other files' kernels have those of these built in.
_SHARED_SOURCES = ("fused/tiles.py", "kernels/loss_kernels.py", "policies/scale.py")
_SHARED_DIGEST = zlib.crc32(b"".join(Path(__file__).parent.joinpath(name).read_bytes() for name in _SHARED_SOURCES))
_QUIET_SECONDS = 2


class _OptionalCache(FunctionCache):
    """The cache only saves time, so a damaged file or a full disk must not stop training."""

    seconds_compiling = 0.0

    def _index_key(self, *signature: Any) -> Any:
        return super()._index_key(*signature), _SHARED_DIGEST

    def load_overload(self, *signature: Any) -> Any:
        self._asked_at = time.monotonic()
        try:
            return super().load_overload(*signature)
        except Exception:
            with suppress(OSError):
                self.flush()  # An empty index, so that the next save repairs it.

    def save_overload(self, *compiled: Any) -> None:
        before = _OptionalCache.seconds_compiling
        _OptionalCache.seconds_compiling += time.monotonic() - self._asked_at
        if before < _QUIET_SECONDS <= _OptionalCache.seconds_compiling:
            logging.getLogger("sb3_ext").warning(
                "Compiling sb3_ext's kernels: up to half a minute, on the first run only."
            )
        with suppress(Exception):
            super().save_overload(*compiled)


# Makes a function that compiled code can call from one that gives its signature and writes its LLVM code.
intrinsic: Callable[[Callable], Any] = numba.extending.intrinsic


def kernel(function: Function) -> Function:
    """Compile ``function`` on first use, and cache the machine code on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # A read-only install, and no writable user cache either.
        compiled._cache = _OptionalCache(function)  # What `cache=True` sets.
    return cast(Function, compiled)
