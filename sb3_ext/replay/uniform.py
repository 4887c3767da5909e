"""A quicker ``RandomState.randint``, which draws the very same numbers.

SB3 samples its buffer with ``randint``, so a seeded run must too. But the overhead of that call is a tenth of a small
network's update. The kernel here follows NumPy's algorithm, and gets its random bits from the same generator, through
the C function that NumPy exposes for this purpose. NumPy has promised never to change ``RandomState``'s stream.
"""

from ctypes import c_void_p, cast
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sb3_ext.utils.jit import intrinsic, kernel
from sb3_ext.utils.type_aliases import Random


@intrinsic
def _next_uint32(_typing_context: Any, function_address: Any, state_address: Any) -> Any:
    """From compiled code, call a bit generator's C function ``uint32_t next_uint32(void *state)`` by its address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function, state = arguments
        function_type = ir.FunctionType(ir.IntType(32), [state.type])
        pointer = builder.inttoptr(function, function_type.as_pointer())
        return builder.call(pointer, [state])

    return types.uint32(types.intp, types.intp), generate


@kernel
def _fill_below(function_address: int, state_address: int, limit: int, bit_mask: int, results: np.ndarray) -> None:
    """Fill ``results`` by rejection sampling: keep the low bits of a draw, and draw again unless below ``limit``."""
    for i in range(len(results)):
        results[i] = limit
        while results[i] >= limit:
            results[i] = _next_uint32(function_address, state_address) & bit_mask


@lru_cache(maxsize=8)
def _addresses(bit_generator: np.random.BitGenerator) -> tuple[Any, int]:
    """Return the addresses of a generator's ``next_uint32`` and of its state.

    The cache holds the generator as its key, so the addresses stay valid for as long as they are cached.
    """
    interface = bit_generator.ctypes
    return cast(interface.next_uint32, c_void_p).value, interface.state_address


def integers(rng: Random, limit: int, count: int) -> np.ndarray:
    """Draw ``count`` integers in [0, ``limit``), exactly as ``rng.randint(0, limit, count)`` would."""
    if type(rng) is not np.random.RandomState or not 1 < limit < 2**32:  # NumPy draws these in other ways.
        return rng.randint(0, limit, count)
    function_address, state_address = _addresses(rng._bit_generator)
    bit_mask = (1 << (limit - 1).bit_length()) - 1
    results = np.empty(count, np.int64)
    _fill_below(function_address, state_address, limit, bit_mask, results)
    return results
