"""The matrix product that computes a convolution and its gradients, without first copying the patches out.

A convolution is a product whose left matrix has a row for each patch of the images, and a column for each *tap*: one
weight of a filter. The element at a row and a column lies at the patch's offset plus the tap's. So two tables of
offsets describe that matrix, whatever the strides and the layout are (Dukhan 2019). ``lowering/convolutions.py`` makes
the tables, and ``matmul.py`` explains panels, lines and tiles.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, return-value"

import numpy as np

from sb3_ext.fused.kernels.base import (
    FLOAT_BYTES,
    OK,
    WORD_BYTES,
    Kernel,
    Pointer,
    as_double,
    floats,
    keep_alive,
    longs,
)
from sb3_ext.fused.kernels.matmul import (
    HEADER_LINES,
    LINE_BYTES,
    LINE_WIDTH,
    add_line,
    compute_tiles,
    copy_line,
    panels_in_tile,
    write_header,
)
from sb3_ext.utils.jit import kernel

# The rows that meet every panel before the next rows are read. Their patches stay in the cache for that long.
_BLOCK_ROWS = 96


@kernel
def _pack_panel(panel: int, source: int, rows: Pointer, n_rows: int, n_columns: int, column_stride: int) -> None:
    """Copy up to 16 columns of the right matrix into a panel. Each row starts at ``source`` plus its offset."""
    for k in range(n_rows):
        line = panel + k * LINE_BYTES
        if n_columns == LINE_WIDTH and column_stride == FLOAT_BYTES:
            copy_line(source + rows[k], line)
            continue
        for j in range(n_columns):
            floats(line)[j] = floats(source + rows[k] + j * column_stride)[0]


@kernel
def _write_block(
    lines: tuple[int, int], target: int, rows: Pointer, n_rows: int, n_columns: int, column_stride: int, adds: bool
) -> None:
    """Write a line for each row into the result, or add it. Each row starts at ``target`` plus its offset.

    :param lines: The address of the first line, and the bytes from one to the next.
    """
    first_line, line_stride = lines
    if adds and n_columns == LINE_WIDTH and column_stride == FLOAT_BYTES:
        for i in range(n_rows):
            add_line(first_line + i * line_stride, target + rows[i])
        return
    for j in range(n_columns):
        column = target + j * column_stride
        for i in range(n_rows):
            value = floats(first_line + i * line_stride)[j]
            if adds:
                value += floats(column + rows[i])[0]
            floats(column + rows[i])[0] = value


@Kernel
def indirect_product(args: Pointer) -> int:
    """Compute ``out = max(left @ right + bias, floor)``, for matrices that tables of byte offsets describe."""
    out = args[0]
    out_rows = args[1]  # The address of a table, as are the other three that name rows or columns.
    out_column_stride = args[2]
    left = args[3]
    left_rows = args[4]
    left_columns = args[5]
    right = args[6]
    right_rows = args[7]
    right_column_stride = args[8]
    height = args[9]
    depth = args[10]
    width = args[11]
    chunk_size = args[12]  # The depth is summed in chunks of this size. A bias or a floor needs a single chunk.
    bias = args[13]  # 0 without a bias.
    floor = as_double(args[14])

    # One allocation holds the panels, the results of a block, and two tables of addresses.
    n_panels = (width + LINE_WIDTH - 1) // LINE_WIDTH
    panel_bytes = (HEADER_LINES + chunk_size) * LINE_BYTES
    block_row_bytes = panels_in_tile(width) * LINE_BYTES
    table_bytes = (_BLOCK_ROWS + chunk_size) * WORD_BYTES
    n_bytes = LINE_BYTES + n_panels * panel_bytes + _BLOCK_ROWS * block_row_bytes + table_bytes
    scratch = np.zeros(n_bytes, np.uint8)
    first_header = (np.int64(scratch.ctypes.data) + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES
    first_panel = first_header + HEADER_LINES * LINE_BYTES
    block = first_header + n_panels * panel_bytes
    result_addresses = block + _BLOCK_ROWS * block_row_bytes
    column_addresses = result_addresses + _BLOCK_ROWS * WORD_BYTES

    for index in range(n_panels):
        n_columns = min(LINE_WIDTH, width - index * LINE_WIDTH)
        write_header(first_panel + index * panel_bytes, bias + index * LINE_BYTES if bias else 0, n_columns, floor)

    for first_line in range(0, depth, chunk_size):
        n_lines = min(chunk_size, depth - first_line)
        for k in range(n_lines):
            longs(column_addresses)[k] = left + longs(left_columns)[first_line + k]
        for index in range(n_panels):
            n_columns = min(LINE_WIDTH, width - index * LINE_WIDTH)
            source = right + index * LINE_WIDTH * right_column_stride
            rows = longs(right_rows + first_line * WORD_BYTES)
            _pack_panel(first_panel + index * panel_bytes, source, rows, n_lines, n_columns, right_column_stride)

        for first_row in range(0, height, _BLOCK_ROWS):
            n_rows = min(_BLOCK_ROWS, height - first_row)
            left_block = left_rows + first_row * WORD_BYTES
            rows = longs(out_rows + first_row * WORD_BYTES)
            index = 0
            while index < n_panels:
                n_columns = min(LINE_WIDTH, width - index * LINE_WIDTH)
                n_tile_panels = panels_in_tile(width - index * LINE_WIDTH)
                target = out + index * LINE_WIDTH * out_column_stride
                adds = first_line > 0
                # Tiles overwrite whole lines. Where that does not suit the result, they write into the block.
                is_direct = n_columns == LINE_WIDTH and out_column_stride == FLOAT_BYTES and not adds
                for i in range(n_rows):
                    longs(result_addresses)[i] = target + rows[i] if is_direct else block + i * block_row_bytes
                panels = (first_panel + index * panel_bytes, panel_bytes, n_tile_panels, n_lines)
                compute_tiles(left_block, result_addresses, column_addresses, panels, n_rows)
                if not is_direct:
                    for part in range(n_tile_panels):
                        lines = (block + part * LINE_BYTES, block_row_bytes)
                        part_target = target + part * LINE_WIDTH * out_column_stride
                        _write_block(lines, part_target, rows, n_rows, n_columns, out_column_stride, adds)
                index += n_tile_panels

    keep_alive(scratch)
    return OK
