"""The one way this package compiles a function with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable)

# Reordered sums let loops vectorise. NaN and infinity keep their meaning, so divergence stays visible.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile ``function`` on first use, and cache the machine code on disk."""
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # A read-only install, and no writable user cache either.
        return cast(Function, numba.njit(**_OPTIONS)(function))
