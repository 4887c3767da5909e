"""The one way this package compiles a function with Numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable)

# Reordered sums let loops vectorise. NaN and infinity keep their meaning, so divergence stays visible.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


class _OptionalCache(FunctionCache):
    """The cache only saves time, so a damaged file or a full disk must not stop training."""

    def load_overload(self, *signature: Any) -> Any:
        try:
            return super().load_overload(*signature)
        except Exception:
            with suppress(OSError):
                self.flush()  # An empty index, so that the next save repairs it.

    def save_overload(self, *compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(*compiled)


def kernel(function: Function) -> Function:
    """Compile ``function`` on first use, and cache the machine code on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # A read-only install, and no writable user cache either.
        compiled._cache = _OptionalCache(function)  # What `cache=True` sets.
    return cast(Function, compiled)
