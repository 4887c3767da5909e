"""A matrix product that compiled code can call.

The BLAS that Numba can reach, SciPy's, would bring a second thread pool, which torch does not govern. On one thread it
is level with this for large products, and slower for small ones.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils

from sb3_ext._jit import intrinsic, kernel

# The sums of a tile of 6 x 16 stay in registers, with AVX2 as with NEON.
_WIDTH = 16
# With no more rows or columns than this, laying out a panel costs more than it saves.
_THIN = 4
_INT = ir.IntType(32)

# A float32 matrix: its address, its rows and columns, and the bytes from one row and from one column to the next.
Operand = tuple[int, int, int, int, int]


def _offset(builder: Any, address: Any, count: int, size: Any) -> Any:
    return builder.add(address, builder.mul(size.type(count), size))


def _vector_at(builder: Any, address: Any, size: int) -> Any:
    return builder.inttoptr(address, ir.VectorType(ir.FloatType(), size).as_pointer())


def _load(builder: Any, address: Any, size: int) -> Any:
    return builder.load(_vector_at(builder, address, size), align=4)


def _tile(height: int) -> Any:
    """``out[:height, :16] = left[:height] @ panel``, in vector types: left to itself, LLVM spills the sums."""

    @intrinsic
    def tile(_: Any, addresses_and_sizes: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            left, row_stride, stride, panel, depth, out, out_stride = cgutils.unpack_tuple(builder, values[0])
            zeros = ir.VectorType(ir.FloatType(), _WIDTH)(None)
            sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(height)]
            with cgutils.for_range(builder, depth) as loop:
                right = _load(builder, _offset(builder, panel, 4 * _WIDTH, loop.index), _WIDTH)
                column = builder.add(left, builder.mul(loop.index, stride))
                for row, total in enumerate(sums):
                    one = _load(builder, _offset(builder, column, row, row_stride), 1)
                    spread = builder.shuffle_vector(one, one, ir.VectorType(_INT, _WIDTH)(None))
                    term = builder.fmul(spread, right, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            for row, total in enumerate(sums):
                address = _offset(builder, out, row, out_stride)
                builder.store(builder.load(total), _vector_at(builder, address, _WIDTH), align=4)

        return types.void(types.UniTuple(types.intp, 7)), generate

    return tile


_tile_6, _tile_4, _tile_1 = _tile(6), _tile(4), _tile(1)


@intrinsic
def _copy_row(_: Any, source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(_load(builder, values[0], _WIDTH), _vector_at(builder, values[1], _WIDTH), align=4)

    return types.void(types.intp, types.intp), generate


@intrinsic
def _copy_columns(_: Any, source: Any, stride: Any, target: Any) -> Any:
    """Four rows of a panel, from columns that are ``stride`` apart."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, stride, target = values
        for first in range(0, _WIDTH, 4):
            parts = [_load(builder, _offset(builder, source, first + j, stride), 4) for j in range(4)]
            for _ in range(2):  # Interleaving twice transposes 4 x 4.
                masks = [ir.VectorType(_INT, 4)([at, at + 4, at + 1, at + 5]) for at in (0, 2)]
                parts = [builder.shuffle_vector(parts[j], parts[j + 2], mask) for j in (0, 1) for mask in masks]
            for k, part in enumerate(parts):
                address = builder.add(target, target.type(4 * (k * _WIDTH + first)))
                builder.store(part, _vector_at(builder, address, 4), align=4)

    return types.void(types.intp, types.intp, types.intp), generate


@intrinsic
def pointer_to(_: Any, address: Any) -> Any:
    return types.voidptr(address), lambda _, builder, __, values: builder.inttoptr(values[0], cgutils.voidptr_t)


def operand(array: np.ndarray) -> Operand:
    """A vector is one row. Whoever keeps this must keep the array too."""
    array = np.atleast_2d(array)
    return array.ctypes.data, *array.shape, *array.strides  # type: ignore[return-value]


@kernel
def _floats(address: int, count: int) -> np.ndarray:
    return carray(pointer_to(address), count, np.float32)


@kernel
def _dot_products(left: Operand, right: Operand, out: Operand) -> None:
    for i in range(left[1]):
        row, results = _floats(left[0] + i * left[3], left[2]), _floats(out[0] + i * out[3], out[2])
        for j in range(len(results)):
            column, total = _floats(right[0] + j * right[4], len(row)), np.float32(0)
            for k in range(len(row)):
                total += row[k] * column[k]
            results[j] = total


@kernel
def multiply(left: Operand, right: Operand, out: Operand) -> None:
    """``out = left @ right``. The rows of ``out`` are contiguous, as are the rows or the columns of ``right``."""
    height, depth, width = left[1], left[2], right[2]
    if min(height, width) <= _THIN and left[4] == right[3] == 4:
        return _dot_products(left, right, out)
    scratch = np.zeros((depth + height, _WIDTH), np.float32)
    panel, edge = np.intp(scratch.ctypes.data), np.intp(scratch.ctypes.data) + depth * 4 * _WIDTH
    for first in range(0, width, _WIDTH):
        count = min(_WIDTH, width - first)
        start = right[0] + first * right[4]
        if count == _WIDTH and right[4] == 4:
            for k in range(depth):
                _copy_row(start + k * right[3], panel + k * 4 * _WIDTH)
        else:
            k = 0
            while count == _WIDTH and k + 4 <= depth:
                _copy_columns(start + 4 * k, right[4], panel + k * 4 * _WIDTH)
                k += 4
            for rest in range(k, depth):
                for j in range(count):
                    scratch[rest, j] = _floats(start + rest * right[3] + j * right[4], 1)[0]
        target, stride = (out[0] + 4 * first, out[3]) if count == _WIDTH else (edge, 4 * _WIDTH)
        i = 0
        while i < height:
            where = left[0] + i * left[3], left[3], left[4], panel, depth, target + i * stride, stride
            if height - i >= 6 and height - i != 8:
                _tile_6(where)
                i += 6
            elif height - i >= 4:
                _tile_4(where)
                i += 4
            else:
                _tile_1(where)
                i += 1
        for j in range(count % _WIDTH):
            for i in range(height):
                _floats(out[0] + i * out[3] + 4 * (first + j), 1)[0] = scratch[depth + i, j]
