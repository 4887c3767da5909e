"""The draws of ``RandomState.randint``, whose call alone takes a tenth of a small network's update."""

from ctypes import c_void_p, cast
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sb3_ext.utils.jit import intrinsic, kernel
from sb3_ext.utils.type_aliases import Random


@intrinsic
def _call(_: Any, function: Any, state: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [values[1].type])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), [values[1]])

    return types.uint32(types.intp, types.intp), generate


@kernel
def _fill(next_uint32: int, state: int, limit: int, mask: int, results: np.ndarray) -> None:
    for i in range(len(results)):
        results[i] = limit
        while results[i] >= limit:
            results[i] = _call(next_uint32, state) & mask


@lru_cache(maxsize=8)
def _addresses(bit_generator: np.random.BitGenerator) -> tuple[Any, int]:
    """The cache's key owns the memory that the addresses point to, so it lives as long as they are kept."""
    interface = bit_generator.ctypes
    return cast(interface.next_uint32, c_void_p).value, interface.state_address


def integers(rng: Random, limit: int, count: int) -> np.ndarray:
    """``rng.randint(0, limit, count)``, a stream that NumPy has promised never to change."""
    if type(rng) is not np.random.RandomState or not 1 < limit < 2**32:
        return rng.randint(0, limit, count)
    results = np.empty(count, np.int64)
    _fill(*_addresses(rng._bit_generator), limit, (1 << (limit - 1).bit_length()) - 1, results)
    return results
