"""Convolutions of stride 1 on small grids. Each entry that is not 0 is spread over the outputs, 16 channels at once."""

# Numba's numbers convert freely, as those of mypy do not.
# mypy: disable-error-code="arg-type, assignment, return-value"

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature

from sb3_ext.fused.kernels.matmul import LINE, WIDTH, load, vector_at
from sb3_ext.fused.kernels.rows import Intrinsic, Kernel, Pointer, f32, floats, number
from sb3_ext.utils.jit import intrinsic


@intrinsic
def _add_line(_: object, target: types.Type, source: types.Type, factor: types.Type) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
        target, source, factor = values
        one = builder.insert_element(ir.VectorType(ir.FloatType(), 1)(None), factor, ir.IntType(32)(0))
        factors = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), WIDTH)(None))
        term = builder.fmul(load(builder, source, WIDTH), factors, flags=["contract"])
        total = builder.fadd(load(builder, target, WIDTH), term, flags=["contract"])
        builder.store(total, vector_at(builder, target, WIDTH), align=4)

    return types.void(types.int64, types.int64, types.float32), generate


@Kernel
def convolve(row: Pointer) -> int:
    """Forward, it gives the outputs. Backward, their gradient gives those of the weights and the bias.

    The row: the images, weights, outputs and bias, a floor, the sizes of the first two, the padding, and the direction.
    """
    images, weights, bias, floor, backward = floats(row[0]), floats(row[1]), row[3], f32(number(row[4])), row[14] != 0
    n_images, channels, height, width, units, rows, columns = row[5], row[6], row[7], row[8], row[9], row[10], row[11]
    top, left, size = rows - 1 - row[12], columns - 1 - row[13], channels * rows * columns
    # The grid has room for all that an entry reaches, and the outputs lie `top` and `left` inside it.
    pitch, out_height, out_width = width + columns - 1, height + rows - 1 - 2 * top, width + columns - 1 - 2 * left
    n_grid = (height + rows - 1) * pitch * WIDTH
    room = np.zeros(n_grid + (size + 1) * WIDTH, f32)
    start = -np.int64(room.ctypes.data) % LINE // 4
    grid, taps, sums = room[start:], room[start + n_grid :], np.zeros(WIDTH, f32)
    grid_at, taps_at = np.int64(grid.ctypes.data), np.int64(taps.ctypes.data)
    for first in range(0, units, WIDTH):
        count = min(WIDTH, units - first)
        for k in range(len(room)):
            room[k] = 0
        for unit in range(count):
            sums[unit] = floats(bias)[first + unit] if bias and not backward else 0
            for k in range(0 if backward else size):
                taps[k * WIDTH + unit] = weights[(first + unit) * size + k]
        for image in range(n_images):
            own = (image * units + first) * out_height * out_width
            for k in range(0 if backward else n_grid):
                grid[k] = 0
            for unit in range(count if backward else 0):
                total = f32(0)
                for y in range(out_height):
                    line = floats(row[2] + 4 * (own + (unit * out_height + y) * out_width))
                    cells = floats(grid_at + LINE * ((y + top) * pitch + left) + 4 * unit)
                    for x in range(out_width):
                        cells[x * WIDTH] = line[x]
                        total += line[x]
                sums[unit] += total
            at = image * channels * height * width
            for channel in range(channels):
                for y in range(height):
                    for x in range(width):
                        value, at = images[at], at + 1
                        if value == 0:
                            continue
                        tap = taps_at + LINE * channel * rows * columns
                        for i in range(rows):
                            cell = grid_at + LINE * ((y + rows - 1 - i) * pitch + x + columns - 1)
                            for _ in range(columns):
                                _add_line(tap if backward else cell, cell if backward else tap, value)
                                tap, cell = tap + LINE, cell - LINE
            for unit in range(0 if backward else count):
                offset = sums[unit]
                for y in range(out_height):
                    line = floats(row[2] + 4 * (own + (unit * out_height + y) * out_width))
                    cells = floats(grid_at + LINE * ((y + top) * pitch + left) + 4 * unit)
                    for x in range(out_width):
                        value = cells[x * WIDTH] + offset
                        line[x] = floor if value < floor else value
        for unit in range(count if backward else 0):
            if bias:
                floats(bias)[first + unit] = sums[unit]
            for k in range(size):
                weights[(first + unit) * size + k] = taps[k * WIDTH + unit]
    return 0
