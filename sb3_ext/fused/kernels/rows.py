"""What a kernel is, and how it reads its row. Raw pointers compile faster than arrays, and vectorise better."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Signature

from sb3_ext.utils.jit import c_function, intrinsic

Pointer: TypeAlias = Any  # Only compiled code has them.
# What an intrinsic gives: its signature, and what writes its LLVM code.
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]
f32 = np.float32


class Kernel:
    """A function of a row, compiled when it is first used. It returns 1 for an index out of range, and otherwise 0."""

    def __init__(self, function: Callable[[Pointer], int], name: str | None = None):
        function.__qualname__ = self.name = name or function.__qualname__
        self._function = function

    @cached_property
    def _compiled(self) -> CFunc:
        return c_function(self._function, types.int64(types.CPointer(types.int64)))

    @property
    def address(self) -> int:
        return self._compiled.address or 0


def pointer_of(kind: types.Type) -> Callable[[int], Pointer]:
    @intrinsic
    def pointer(_: object, address: types.Type) -> Intrinsic:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
        ) -> ir.Value:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.int64), generate

    return pointer


floats, doubles, longs = pointer_of(types.float32), pointer_of(types.float64), pointer_of(types.int64)


@intrinsic
def number(_: object, bits: types.Type) -> Intrinsic:
    return types.float64(types.int64), lambda _, builder, __, values: builder.bitcast(values[0], ir.DoubleType())


@intrinsic
def call_kernel(_: object, function: types.Type, row: types.Type) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(ir.IntType(64), [values[1].type])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), [values[1]])

    return types.int64(types.int64, types.int64), generate
