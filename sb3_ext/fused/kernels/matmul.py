"""A matrix product that compiled code can call.

The BLAS that Numba can reach, SciPy's, would bring a second thread pool, which torch does not govern. On one thread it
is level with this for large products, and slower for small ones.
"""

# Numba's numbers convert freely, as those of mypy do not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from sb3_ext.fused.kernels.rows import Intrinsic, Kernel, Pointer, f32, floats, number
from sb3_ext.utils.jit import intrinsic, kernel

# The sums of a tile of 6 x 16 stay in registers, with AVX2 as with NEON.
WIDTH = 16
LINE = 4 * WIDTH
# With no more rows or columns than this, laying out a panel costs more than it saves.
_THIN = 4
_INT, _LONG = ir.IntType(32), ir.IntType(64)
# What of the left matrix may be all zeros, as the units are that a ReLU gave no output or gradient in a whole batch.
DENSE, IDLE_COLUMNS, IDLE_ROWS = range(3)

# A float32 matrix: its address, and the bytes from one row and from one column to the next.
Operand = tuple[int, int, int]


def _offset(builder: ir.IRBuilder, address: ir.Value, count: int, size: ir.Value) -> ir.Value:
    return builder.add(address, builder.mul(size.type(count), size))


def vector_at(builder: ir.IRBuilder, address: ir.Value, size: int) -> ir.Value:
    return builder.inttoptr(address, ir.VectorType(ir.FloatType(), size).as_pointer())


def load(builder: ir.IRBuilder, address: ir.Value, size: int) -> ir.Value:
    return builder.load(vector_at(builder, address, size), align=4)


def _spread(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    one = load(builder, address, 1)
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, WIDTH)(None))


def _tile(height: int) -> Callable[[tuple[int, ...]], None]:
    """16 columns of ``height`` rows of the result, in vector types: left to itself, LLVM spills the sums.

    ``rows`` lists the addresses of those rows in the left matrix, and ``outs`` in the result. ``steps`` lists the
    offset, within such a row, that goes with each line of the panel. Before the panel stand the bias and the floor.
    """

    @intrinsic
    def tile(_: object, addresses_and_depth: types.Type) -> Intrinsic:
        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
            def entry(table: ir.Value, index: ir.Value) -> ir.Value:
                return builder.load(builder.inttoptr(_offset(builder, table, 8, index), _LONG.as_pointer()))

            rows, outs, steps, panel, depth = cgutils.unpack_tuple(builder, values[0])
            bias = load(builder, builder.sub(panel, _LONG(2 * LINE)), WIDTH)
            sums = [cgutils.alloca_once_value(builder, bias) for _ in range(height)]
            starts = [entry(rows, _LONG(row)) for row in range(height)]
            with cgutils.for_range(builder, depth) as loop:
                right, step = (
                    load(builder, _offset(builder, panel, LINE, loop.index), WIDTH),
                    entry(steps, loop.index),
                )
                for start, total in zip(starts, sums, strict=True):
                    term = builder.fmul(_spread(builder, builder.add(start, step)), right, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            floor = load(builder, builder.sub(panel, _LONG(LINE)), WIDTH)
            for row, total in enumerate(map(builder.load, sums)):
                total = builder.select(builder.fcmp_ordered("<", total, floor), floor, total)
                builder.store(total, vector_at(builder, entry(outs, _LONG(row)), WIDTH), align=4)

        return types.void(types.UniTuple(types.int64, 5)), generate

    return tile


_tile_6, _tile_4, _tile_1 = _tile(6), _tile(4), _tile(1)


@intrinsic
def _copy_line(_: object, source: types.Type, target: types.Type) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
        builder.store(load(builder, values[0], WIDTH), vector_at(builder, values[1], WIDTH), align=4)

    return types.void(types.int64, types.int64), generate


@intrinsic
def _copy_columns(_: object, source: types.Type, stride: types.Type, target: types.Type) -> Intrinsic:
    """Four lines of a panel, from columns that are ``stride`` apart."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
        source, stride, target = values
        for first in range(0, WIDTH, 4):
            parts = [load(builder, _offset(builder, source, first + j, stride), 4) for j in range(4)]
            for _ in range(2):  # Interleaving twice transposes 4 x 4.
                masks = [ir.VectorType(_INT, 4)([at, at + 4, at + 1, at + 5]) for at in (0, 2)]
                parts = [builder.shuffle_vector(parts[j], parts[j + 2], mask) for j in (0, 1) for mask in masks]
            for k, part in enumerate(parts):
                address = builder.add(target, target.type(4 * (k * WIDTH + first)))
                builder.store(part, vector_at(builder, address, 4), align=4)

    return types.void(types.int64, types.int64, types.int64), generate


@kernel
def _live(places: np.ndarray, address: int, n_lines: int, stride: int) -> int:
    """List the places at which any of ``n_lines`` contiguous lines is not 0, and count them."""
    sizes, count = np.zeros(len(places), f32), 0
    for i in range(n_lines):
        line = floats(address + i * stride)
        for k in range(len(sizes)):
            sizes[k] += abs(line[k])
    for k in range(len(sizes)):
        places[count] = k
        count += sizes[k] != 0
    return count


@kernel
def multiply(
    left: Operand, right: Operand, out: Operand, sizes: tuple[int, int, int], bias: int, floor: float, idle: int
) -> None:
    """``out = max(left @ right + bias, floor)``. The rows of ``out`` are contiguous, as are those of ``right`` or its
    columns. A ``bias`` at address 0 is none. ``IDLE_ROWS`` is for a product with neither bias nor floor.
    """
    height, depth, width = sizes
    if min(height, width) <= _THIN and left[2] == right[1] == 4:
        for i in range(height):
            row, results = floats(left[0] + i * left[1]), floats(out[0] + i * out[1])
            for j in range(width):
                column, total = floats(right[0] + j * right[2]), floats(bias)[j] if bias else f32(0)
                for k in range(depth):
                    total += row[k] * column[k]
                results[j] = f32(floor) if total < floor else total
        return

    lists, scratch = np.empty((5, max(height, depth)), np.int64), np.empty((3 + depth + height) * WIDTH, f32)
    rows, outs, steps, lines, kept, n_rows, n_lines = lists[0], lists[1], lists[2], lists[3], lists[4], height, depth
    for k in range(len(lines)):
        lines[k] = kept[k] = k
    if idle == IDLE_COLUMNS:
        n_lines = _live(lines[:depth], left[0], height, left[1])
    elif idle == IDLE_ROWS:
        n_rows = _live(kept[:height], left[0], depth, left[2])
        for i in range(height if n_rows < height else 0):
            for j in range(width):
                floats(out[0] + i * out[1])[j] = 0
    for k in range(n_lines):
        steps[k] = lines[k] * left[2]
    for i in range(n_rows):
        rows[i] = left[0] + kept[i] * left[1]

    before = (np.int64(scratch.ctypes.data) + LINE - 1) // LINE * LINE
    panel, edge, listed = before + 2 * LINE, before + (2 + depth) * LINE, np.int64(lists.ctypes.data)
    for first in range(0, width, WIDTH):
        count, start = min(WIDTH, width - first), right[0] + first * right[2]
        for j in range(WIDTH):
            floats(before)[j], floats(before)[WIDTH + j] = floats(bias)[first + j] if bias and j < count else 0, floor
        if count == WIDTH and right[2] == 4:
            for k in range(n_lines):
                _copy_line(start + lines[k] * right[1], panel + k * LINE)
        else:
            whole = depth // 4 * 4 if count == WIDTH else 0
            for k in range(0, whole, 4):
                _copy_columns(start + 4 * k, right[2], panel + k * LINE)
            for k in range(whole, depth):
                _copy_line(before, panel + k * LINE)  # Zeros past the last column.
                for j in range(count):
                    floats(panel + k * LINE)[j] = floats(start + k * right[1] + j * right[2])[0]
            for k in range(n_lines if n_lines < depth else 0):
                _copy_line(panel + lines[k] * LINE, panel + k * LINE)
        for i in range(n_rows):
            outs[i] = out[0] + kept[i] * out[1] + 4 * first if count == WIDTH else edge + i * LINE
        i, size = 0, 8 * len(rows)
        while i < n_rows:
            where = listed + 8 * i, listed + size + 8 * i, listed + 2 * size, panel, n_lines
            if n_rows - i >= 6 and n_rows - i != 8:
                _tile_6(where)
                i += 6
            elif n_rows - i >= 4:
                _tile_4(where)
                i += 4
            else:
                _tile_1(where)
                i += 1
        # Read through the array, since Numba frees that after its last use, whatever still points into it.
        at = (edge - np.int64(scratch.ctypes.data)) // 4
        for j in range(count % WIDTH):
            for i in range(n_rows):
                floats(out[0] + kept[i] * out[1])[first + j] = scratch[at + i * WIDTH + j]


@Kernel
def product(row: Pointer) -> int:
    """The row: the arguments of ``multiply``, with ``out`` first."""
    left, right, out = (row[3], row[4], row[5]), (row[6], row[7], row[8]), (row[0], row[1], row[2])
    multiply(left, right, out, (row[9], row[10], row[11]), row[12], number(row[13]), row[14])
    return 0
