"""A float32 matrix product that compiled code can call.

The BLAS that Numba can reach, SciPy's, would bring a second thread pool, which torch does not govern. On one thread it
is level with this product for large matrices, and slower for small ones.

The method is that of BLAS libraries. 16 columns of the right matrix at a time are packed into a contiguous *panel*,
which has one *line* of 16 floats for each row of that matrix. Then *tiles* of up to 6 rows by 16 columns of the result
are summed in registers. With AVX-512, a *wide* tile spans two panels. After a ReLU, many rows or columns of the left
matrix may be all zeros, and these are skipped.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, dict-item, return-value"

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from sb3_ext.fused.kernels.base import (
    FLOAT_BYTES,
    OK,
    WORD_BYTES,
    Intrinsic,
    Kernel,
    Pointer,
    as_double,
    cpu_has,
    f32,
    floats,
    keep_alive,
    longs,
)
from sb3_ext.utils.jit import intrinsic, kernel

# The floats in a line. The sums of a tile of 6 x 16 stay in registers, with AVX2 as with NEON.
LINE_WIDTH = 16
LINE_BYTES = FLOAT_BYTES * LINE_WIDTH
# Before a panel's lines come one for the bias and one for the floor.
HEADER_LINES = 2
# With AVX-512 a line fills one register, and the six sums of one panel are too few to keep the multipliers busy.
_PANELS_IN_WIDE_TILE = 2 if cpu_has("avx512_f") else 1
# If the result has no more rows or columns than this, packing a panel costs more than it saves.
_MAX_THIN_SIZE = 4

# What to skip in the left matrix. Looking for zeros takes time, so the caller says where they are likely.
SKIP_NOTHING = 0
SKIP_ZERO_COLUMNS = 1  # Needs contiguous rows.
SKIP_ZERO_ROWS = 2  # Needs contiguous columns, and a product with neither bias nor floor.

# A float32 matrix: its address, the bytes from one row to the next, and the bytes from one column to the next.
Matrix = tuple[int, int, int]
# The panels of a tile: the first one's address, the bytes from one to the next, their number, and the lines in each.
Panels = tuple[int, int, int, int]

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


def _offset(builder: ir.IRBuilder, address: ir.Value, constant: int, variable: ir.Value) -> ir.Value:
    """Emit ``address + constant * variable``."""
    return builder.add(address, builder.mul(variable.type(constant), variable))


def _load_vector(builder: ir.IRBuilder, address: ir.Value, size: int) -> ir.Value:
    """Emit a load of ``size`` floats."""
    pointer = builder.inttoptr(address, ir.VectorType(ir.FloatType(), size).as_pointer())
    return builder.load(pointer, align=FLOAT_BYTES)


def _store_vector(builder: ir.IRBuilder, vector: ir.Value, address: ir.Value) -> None:
    """Emit a store of a vector of floats."""
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=FLOAT_BYTES)


def _load_line(builder: ir.IRBuilder, panel: ir.Value, index: ir.Value) -> ir.Value:
    """Emit a load of one line of a panel."""
    return _load_vector(builder, _offset(builder, panel, LINE_BYTES, index), LINE_WIDTH)


def _load_broadcast(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Emit a load of one float, repeated to fill a line."""
    single = _load_vector(builder, address, 1)
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, LINE_WIDTH)(None))


def _load_word(builder: ir.IRBuilder, array_address: ir.Value, index: ir.Value) -> ir.Value:
    """Emit a load of one element of an int64 array."""
    address = _offset(builder, array_address, WORD_BYTES, index)
    return builder.load(builder.inttoptr(address, _INT64.as_pointer()))


def _make_tile_function(height: int, n_panels: int) -> Callable[[tuple[int, ...]], None]:
    """Make the function that computes ``height`` rows of the result, by 16 columns for each panel.

    It is written in LLVM's vector types, because with plain loops LLVM does not keep the sums in registers. It takes a
    tuple of four addresses and two sizes:

    - ``left_rows``: an array with the address of each of the tile's rows in the left matrix.
    - ``out_rows``: the same for the result.
    - ``left_offsets``: for each line of a panel, the offset in bytes of the matching element in a left row.
    - ``first_panel``: the first panel's first line. The two lines before a panel hold its bias and its floor.
    - ``panel_bytes``: the distance from one panel to the next.
    - ``n_lines``: the lines in each panel.
    """

    @intrinsic
    def tile(_: object, arguments: types.Type) -> Intrinsic:
        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> None:
            unpacked = cgutils.unpack_tuple(builder, values[0])
            left_rows, out_rows, left_offsets, first_panel, panel_bytes, n_lines = unpacked
            panels = [_offset(builder, first_panel, index, panel_bytes) for index in range(n_panels)]
            biases = [_load_line(builder, panel, _INT64(-2)) for panel in panels]
            sums = [[cgutils.alloca_once_value(builder, bias) for bias in biases] for _ in range(height)]
            row_addresses = [_load_word(builder, left_rows, _INT64(row)) for row in range(height)]

            with cgutils.for_range(builder, n_lines) as loop:
                lines = [_load_line(builder, panel, loop.index) for panel in panels]
                offset = _load_word(builder, left_offsets, loop.index)
                for row_address, row_sums in zip(row_addresses, sums, strict=True):
                    factor = _load_broadcast(builder, builder.add(row_address, offset))
                    for line, line_sum in zip(lines, row_sums, strict=True):
                        term = builder.fmul(factor, line, flags=["contract"])
                        builder.store(builder.fadd(builder.load(line_sum), term, flags=["contract"]), line_sum)

            floor = _load_line(builder, first_panel, _INT64(-1))
            for row, row_sums in enumerate(sums):
                out_row = _load_word(builder, out_rows, _INT64(row))
                for index, line_sum in enumerate(row_sums):
                    total = builder.load(line_sum)
                    floored = builder.select(builder.fcmp_ordered("<", total, floor), floor, total)
                    _store_vector(builder, floored, builder.add(out_row, _INT64(index * LINE_BYTES)))

        return types.void(types.UniTuple(types.int64, 6)), generate

    return tile


_narrow_tile_of_6_rows = _make_tile_function(6, n_panels=1)
_narrow_tile_of_4_rows = _make_tile_function(4, n_panels=1)
_narrow_tile_of_1_row = _make_tile_function(1, n_panels=1)
_wide_tile_of_6_rows = _make_tile_function(6, _PANELS_IN_WIDE_TILE)
_wide_tile_of_4_rows = _make_tile_function(4, _PANELS_IN_WIDE_TILE)
_wide_tile_of_1_row = _make_tile_function(1, _PANELS_IN_WIDE_TILE)


@kernel
def panels_in_tile(n_remaining_columns: int) -> int:
    """Return how many panels the next tiles span. A wide tile takes only full panels."""
    return _PANELS_IN_WIDE_TILE if n_remaining_columns >= _PANELS_IN_WIDE_TILE * LINE_WIDTH else 1


@kernel
def compute_tiles(left_rows: int, out_rows: int, left_offsets: int, panels: Panels, n_rows: int) -> None:
    """Compute ``n_rows`` of the result's columns for these panels. ``_make_tile_function`` describes the arguments."""
    first_panel, panel_bytes, n_panels, n_lines = panels
    is_wide = n_panels > 1
    i = 0
    while i < n_rows:
        offset = WORD_BYTES * i
        tile = (left_rows + offset, out_rows + offset, left_offsets, first_panel, panel_bytes, n_lines)
        n_remaining = n_rows - i
        if n_remaining >= 6 and n_remaining != 8:  # 8 rows are taken as 4 + 4, not as 6 + 1 + 1.
            if is_wide:
                _wide_tile_of_6_rows(tile)
            else:
                _narrow_tile_of_6_rows(tile)
            i += 6
        elif n_remaining >= 4:
            if is_wide:
                _wide_tile_of_4_rows(tile)
            else:
                _narrow_tile_of_4_rows(tile)
            i += 4
        else:
            if is_wide:
                _wide_tile_of_1_row(tile)
            else:
                _narrow_tile_of_1_row(tile)
            i += 1


@intrinsic
def copy_line(_: object, source: types.Type, target: types.Type) -> Intrinsic:
    """Copy one line from the address ``source`` to the address ``target``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> None:
        source, target = values
        _store_vector(builder, _load_vector(builder, source, LINE_WIDTH), target)

    return types.void(types.int64, types.int64), generate


@intrinsic
def add_line(_: object, source: types.Type, target: types.Type) -> Intrinsic:
    """Add the line at the address ``source`` to the line at the address ``target``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> None:
        source, target = values
        total = builder.fadd(_load_vector(builder, source, LINE_WIDTH), _load_vector(builder, target, LINE_WIDTH))
        _store_vector(builder, total, target)

    return types.void(types.int64, types.int64), generate


@intrinsic
def _transpose_four_lines(_: object, source: types.Type, stride: types.Type, target: types.Type) -> Intrinsic:
    """Fill four lines of a panel from 16 contiguous columns, which start ``stride`` bytes apart."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> None:
        source, stride, target = values
        interleavings = [ir.VectorType(_INT32, 4)(order) for order in ([0, 4, 1, 5], [2, 6, 3, 7])]
        for first in range(0, LINE_WIDTH, 4):
            block = [_load_vector(builder, _offset(builder, source, first + j, stride), 4) for j in range(4)]
            for _ in range(2):  # Interleaving twice transposes a block of 4 x 4.
                block = [builder.shuffle_vector(block[j], block[j + 2], mask) for j in (0, 1) for mask in interleavings]
            for line, vector in enumerate(block):
                offset = FLOAT_BYTES * (line * LINE_WIDTH + first)
                _store_vector(builder, vector, builder.add(target, target.type(offset)))

    return types.void(types.int64, types.int64, types.int64), generate


@kernel
def _find_nonzero(indices: np.ndarray, address: int, n_vectors: int, stride: int) -> int:
    """Find the indices at which any of some contiguous vectors is not 0, and return how many there are.

    :param indices: Has the length of one vector. The indices are written to its start.
    :param stride: The bytes from one vector to the next.
    """
    magnitudes = np.zeros(len(indices), f32)
    for i in range(n_vectors):
        vector = floats(address + i * stride)
        for k in range(len(magnitudes)):
            magnitudes[k] += abs(vector[k])
    count = 0
    for k in range(len(magnitudes)):
        indices[count] = k
        count += magnitudes[k] != 0
    return count


@kernel
def write_header(panel: int, bias: int, n_columns: int, floor: float) -> None:
    """Write the two lines before a panel. ``bias`` is the address of the bias of its columns, or 0."""
    header = floats(panel - HEADER_LINES * LINE_BYTES)
    for j in range(LINE_WIDTH):
        header[j] = floats(bias)[j] if bias and j < n_columns else 0
        header[LINE_WIDTH + j] = floor


@kernel
def _pack_panel(panel: int, source: Matrix, depth: int, n_columns: int, kept_rows: Pointer, n_kept: int) -> None:
    """Copy the kept rows of up to 16 columns into a panel, which already has its header."""
    address, row_stride, column_stride = source
    is_full = n_columns == LINE_WIDTH
    if is_full and column_stride == FLOAT_BYTES:
        for k in range(n_kept):
            copy_line(address + kept_rows[k] * row_stride, panel + k * LINE_BYTES)
        return

    n_transposed = depth // 4 * 4 if is_full else 0
    for k in range(0, n_transposed, 4):
        _transpose_four_lines(address + FLOAT_BYTES * k, column_stride, panel + k * LINE_BYTES)
    bias_line = panel - HEADER_LINES * LINE_BYTES
    for k in range(n_transposed, depth):
        line = panel + k * LINE_BYTES
        copy_line(bias_line, line)  # For its zeros past the last column.
        for j in range(n_columns):
            floats(line)[j] = floats(address + k * row_stride + j * column_stride)[0]
    if n_kept < depth:
        for k in range(n_kept):
            copy_line(panel + kept_rows[k] * LINE_BYTES, panel + k * LINE_BYTES)


@kernel
def multiply(
    left: Matrix, right: Matrix, out: Matrix, sizes: tuple[int, int, int], bias: int, floor: float, skip: int
) -> None:
    """Compute ``out = max(left @ right + bias, floor)``.

    The rows of ``out`` must be contiguous, and so must either the rows or the columns of ``right``.

    :param sizes: ``(height, depth, width)``, for ``(height, depth) @ (depth, width)``.
    :param bias: The address of ``width`` floats, or 0 for no bias.
    :param floor: 0 for a ReLU, and otherwise minus infinity.
    :param skip: One of the ``SKIP_`` constants.
    """
    left_address, left_row_stride, left_column_stride = left
    right_address, right_row_stride, right_column_stride = right
    out_address, out_row_stride, _ = out
    height, depth, width = sizes

    # A thin result, such as that for one observation, is computed as plain dot products.
    if min(height, width) <= _MAX_THIN_SIZE and left_column_stride == right_row_stride == FLOAT_BYTES:
        for i in range(height):
            row = floats(left_address + i * left_row_stride)
            results = floats(out_address + i * out_row_stride)
            for j in range(width):
                column = floats(right_address + j * right_column_stride)
                total = floats(bias)[j] if bias else f32(0)
                for k in range(depth):
                    total += row[k] * column[k]
                results[j] = f32(floor) if total < floor else total
        return

    # Five arrays in one allocation. The tile functions read the first three.
    arrays = np.empty((5, max(height, depth)), np.int64)
    left_rows = arrays[0]
    out_rows = arrays[1]
    left_offsets = arrays[2]
    kept_columns = arrays[3]
    kept_rows = arrays[4]
    left_rows_address = np.int64(arrays.ctypes.data)
    out_rows_address = left_rows_address + WORD_BYTES * len(left_rows)
    left_offsets_address = out_rows_address + WORD_BYTES * len(out_rows)

    # A spare line for alignment, the panels of one tile, and then a line for each row of the result.
    panel_bytes = (HEADER_LINES + depth) * LINE_BYTES
    scratch = np.empty(LINE_BYTES + _PANELS_IN_WIDE_TILE * panel_bytes + height * LINE_BYTES, np.uint8)
    first_header = (np.int64(scratch.ctypes.data) + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES
    first_panel = first_header + HEADER_LINES * LINE_BYTES
    # Tiles write whole lines, so the results of a last, narrower panel go here first.
    edge_results = first_header + _PANELS_IN_WIDE_TILE * panel_bytes

    # Choose the rows and columns of the left matrix that take part.
    n_rows = height
    n_lines = depth
    for k in range(len(kept_columns)):
        kept_columns[k] = k
        kept_rows[k] = k
    if skip == SKIP_ZERO_COLUMNS:
        n_lines = _find_nonzero(kept_columns[:depth], left_address, height, left_row_stride)
    elif skip == SKIP_ZERO_ROWS:
        n_rows = _find_nonzero(kept_rows[:height], left_address, depth, left_column_stride)
        if n_rows < height:
            for i in range(height):
                for j in range(width):
                    floats(out_address + i * out_row_stride)[j] = 0
    for k in range(n_lines):
        left_offsets[k] = kept_columns[k] * left_column_stride
    for i in range(n_rows):
        left_rows[i] = left_address + kept_rows[i] * left_row_stride

    first_column = 0
    while first_column < width:
        n_panels = panels_in_tile(width - first_column)
        n_columns = min(LINE_WIDTH, width - first_column)
        is_full = n_columns == LINE_WIDTH
        for index in range(n_panels):
            column = first_column + index * LINE_WIDTH
            panel = first_panel + index * panel_bytes
            columns = (right_address + column * right_column_stride, right_row_stride, right_column_stride)
            write_header(panel, bias + FLOAT_BYTES * column if bias else 0, n_columns, floor)
            _pack_panel(panel, columns, depth, n_columns, longs(kept_columns.ctypes.data), n_lines)

        for i in range(n_rows):
            if is_full:
                out_rows[i] = out_address + kept_rows[i] * out_row_stride + FLOAT_BYTES * first_column
            else:
                out_rows[i] = edge_results + i * LINE_BYTES
        panels = (first_panel, panel_bytes, n_panels, n_lines)
        compute_tiles(left_rows_address, out_rows_address, left_offsets_address, panels, n_rows)

        if not is_full:
            for j in range(n_columns):
                for i in range(n_rows):
                    results = floats(out_address + kept_rows[i] * out_row_stride)
                    results[first_column + j] = floats(edge_results)[i * LINE_WIDTH + j]
        first_column += n_panels * LINE_WIDTH
    keep_alive(scratch)
    keep_alive(arrays)


@Kernel
def product(args: Pointer) -> int:
    """Call ``multiply`` as an instruction."""
    out = (args[0], args[1], args[2])
    left = (args[3], args[4], args[5])
    right = (args[6], args[7], args[8])
    sizes = (args[9], args[10], args[11])
    bias = args[12]
    floor = as_double(args[13])
    skip = args[14]
    multiply(left, right, out, sizes, bias, floor, skip)
    return OK
