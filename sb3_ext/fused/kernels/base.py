"""What a kernel is, and how it reads its arguments.

Every kernel has the same C signature, so that compiled code can call any of them by address. Its one parameter,
``args``, points to the arguments of an *instruction*: 64-bit integers that hold addresses, sizes, strides, or the bits
of a float64. A kernel's first lines give these arguments names, and so document their order.

Kernels use raw pointers, which compile faster than arrays and vectorise better. Nothing checks a pointer's bounds, so
whoever writes an instruction must get its sizes right.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
import torch as th
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Signature

from sb3_ext.utils.jit import c_function, intrinsic

Pointer: TypeAlias = Any  # Pointers exist only in compiled code.
# What the definition of a Numba intrinsic returns: its signature, and the function that writes its LLVM code.
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]
# Numba widens float32 to float64 when it meets a Python number, so kernels wrap their constants in this.
f32 = np.float32

FLOAT_BYTES = 4  # The size of a float32.
WORD_BYTES = 8  # The size of an address, and of each argument of an instruction.

# What a kernel returns.
OK = 0
INDEX_OUT_OF_RANGE = 1
NOT_A_DISTRIBUTION = 2


@cache
def cpu_has(feature: str) -> bool:
    """Whether the processor has an extension, such as ``"avx2"``."""
    return bool(hasattr(th.cpu, "get_capabilities") and th.cpu.get_capabilities().get(feature))


class Kernel:
    """A function that executes one kind of instruction. It is compiled on first use, and can serve as a decorator.

    :param function: Takes a pointer to the arguments, and returns ``OK`` or one of the error codes above.
    :param name: Tells apart the kernels that one factory function makes, in Numba's cache on disk.
    """

    def __init__(self, function: Callable[[Pointer], int], name: str | None = None):
        self.name = name or function.__qualname__
        function.__qualname__ = self.name
        self._function = function

    @cached_property
    def _compiled(self) -> CFunc:
        return c_function(self._function, types.int64(types.CPointer(types.int64)))

    @property
    def address(self) -> int:
        """The address of the machine code."""
        return self._compiled.address or 0


def pointer_cast(element_type: types.Type) -> Callable[[int], Pointer]:
    """Make a function with which compiled code turns an address into a pointer to ``element_type``."""

    @intrinsic
    def cast(_: object, address: types.Type) -> Intrinsic:
        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> ir.Value:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element_type)(types.int64), generate

    return cast


floats = pointer_cast(types.float32)
doubles = pointer_cast(types.float64)
longs = pointer_cast(types.int64)
unsigned_bytes = pointer_cast(types.uint8)


@intrinsic
def as_double(_: object, bits: types.Type) -> Intrinsic:
    """Read an argument that holds the bits of a float64."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> ir.Value:
        return builder.bitcast(values[0], ir.DoubleType())

    return types.float64(types.int64), generate


@intrinsic
def keep_alive(_: object, array: types.Type) -> Intrinsic:
    """Count as a use of an array. Numba frees an array after its last use, whatever addresses still point into it."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> None:
        return None

    return types.void(array), generate


@intrinsic
def call_kernel(_: object, kernel_address: types.Type, args_address: types.Type) -> Intrinsic:
    """Call the kernel at one address on the arguments at another, and return its status."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> ir.Value:
        kernel_address, args_address = values
        function_type = ir.FunctionType(ir.IntType(64), [args_address.type])
        function = builder.inttoptr(kernel_address, function_type.as_pointer())
        return builder.call(function, [args_address])

    return types.int64(types.int64, types.int64), generate
