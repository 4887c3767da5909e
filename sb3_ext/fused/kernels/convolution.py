"""A kernel for convolutions of stride 1 on small grids, such as game boards.

Boards are mostly zeros. So the kernel visits each input element, skips it if it is 0, and otherwise adds its share to
all the outputs that it reaches. It works on 16 output channels at once, which make one *line* (see ``matmul``).
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, return-value"

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature

from sb3_ext.fused.kernels.base import FLOAT_BYTES, OK, Intrinsic, Kernel, Pointer, as_double, f32, floats
from sb3_ext.fused.kernels.matmul import LINE_BYTES, LINE_WIDTH, load_vector, store_vector
from sb3_ext.utils.jit import intrinsic


@intrinsic
def _add_scaled_line(_: object, target: types.Type, source: types.Type, factor: types.Type) -> Intrinsic:
    """Add ``factor`` times the line at the address ``source`` to the line at the address ``target``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> None:
        target, source, factor = values
        single = builder.insert_element(ir.VectorType(ir.FloatType(), 1)(None), factor, ir.IntType(32)(0))
        factors = builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), LINE_WIDTH)(None))
        term = builder.fmul(load_vector(builder, source, LINE_WIDTH), factors, flags=["contract"])
        total = builder.fadd(load_vector(builder, target, LINE_WIDTH), term, flags=["contract"])
        store_vector(builder, total, target)

    return types.void(types.int64, types.int64, types.float32), generate


@Kernel
def convolve(args: Pointer) -> int:
    """Run a 2-D convolution forward or backward, on contiguous tensors in torch's layouts.

    Forward, it writes ``outputs = max(convolution + bias, floor)``. Backward, ``outputs`` holds the outputs' gradient,
    and the kernel writes the gradients into ``weights`` and ``bias``. It gives no gradient for the images.
    """
    images = floats(args[0])
    weights = floats(args[1])
    outputs_address = args[2]
    bias_address = args[3]  # 0 without a bias.
    floor = f32(as_double(args[4]))
    n_images = args[5]
    in_channels = args[6]
    height = args[7]
    width = args[8]
    out_channels = args[9]
    filter_height = args[10]
    filter_width = args[11]
    padding_height = args[12]
    padding_width = args[13]
    backward = args[14] != 0

    # The grid has a line for each position that an input reaches. The outputs lie `top` and `left` inside its edge.
    grid_height = height + filter_height - 1
    grid_width = width + filter_width - 1
    top = filter_height - 1 - padding_height
    left = filter_width - 1 - padding_width
    out_height = grid_height - 2 * top
    out_width = grid_width - 2 * left
    grid_size = grid_height * grid_width * LINE_WIDTH
    n_taps = in_channels * filter_height * filter_width  # The weights of one output channel.

    # The grid and a line for each tap share one array. One spare line lets them start on a line's boundary.
    scratch = np.zeros(grid_size + (n_taps + 1) * LINE_WIDTH, f32)
    aligned_start = -np.int64(scratch.ctypes.data) % LINE_BYTES // FLOAT_BYTES
    grid = scratch[aligned_start:]
    taps = scratch[aligned_start + grid_size :]
    biases = np.zeros(LINE_WIDTH, f32)
    grid_address = np.int64(grid.ctypes.data)
    taps_address = np.int64(taps.ctypes.data)

    for first_channel in range(0, out_channels, LINE_WIDTH):
        n_lanes = min(LINE_WIDTH, out_channels - first_channel)
        for k in range(len(scratch)):
            scratch[k] = 0
        # Forward, load these channels' weights and biases. Backward, their gradients are summed from 0.
        for lane in range(n_lanes):
            biases[lane] = floats(bias_address)[first_channel + lane] if bias_address and not backward else 0
            if not backward:
                for k in range(n_taps):
                    taps[k * LINE_WIDTH + lane] = weights[(first_channel + lane) * n_taps + k]

        for image in range(n_images):
            first_output = (image * out_channels + first_channel) * out_height * out_width

            # Fill the grid: with the outputs' gradient, or with zeros.
            if backward:
                for lane in range(n_lanes):
                    total = f32(0)
                    for y in range(out_height):
                        row_start = first_output + (lane * out_height + y) * out_width
                        row = floats(outputs_address + FLOAT_BYTES * row_start)
                        cells = floats(grid_address + LINE_BYTES * ((y + top) * grid_width + left) + FLOAT_BYTES * lane)
                        for x in range(out_width):
                            cells[x * LINE_WIDTH] = row[x]
                            total += row[x]
                    biases[lane] += total
            else:
                for k in range(grid_size):
                    grid[k] = 0

            # Each input that is not 0 links each of its channel's taps with one cell of the grid.
            at = image * in_channels * height * width
            for channel in range(in_channels):
                for y in range(height):
                    for x in range(width):
                        value = images[at]
                        at += 1
                        if value == 0:
                            continue
                        tap = taps_address + LINE_BYTES * channel * filter_height * filter_width
                        for i in range(filter_height):
                            cell_index = (y + filter_height - 1 - i) * grid_width + x + filter_width - 1
                            cell = grid_address + LINE_BYTES * cell_index
                            for _ in range(filter_width):
                                target = tap if backward else cell
                                source = cell if backward else tap
                                _add_scaled_line(target, source, value)
                                tap += LINE_BYTES
                                cell -= LINE_BYTES

            # Copy the grid to the outputs.
            if not backward:
                for lane in range(n_lanes):
                    bias = biases[lane]
                    for y in range(out_height):
                        row_start = first_output + (lane * out_height + y) * out_width
                        row = floats(outputs_address + FLOAT_BYTES * row_start)
                        cells = floats(grid_address + LINE_BYTES * ((y + top) * grid_width + left) + FLOAT_BYTES * lane)
                        for x in range(out_width):
                            value = cells[x * LINE_WIDTH] + bias
                            row[x] = floor if value < floor else value

        # Store the gradients, which are now summed over all the images.
        if backward:
            for lane in range(n_lanes):
                if bias_address:
                    floats(bias_address)[first_channel + lane] = biases[lane]
                for k in range(n_taps):
                    weights[(first_channel + lane) * n_taps + k] = taps[k * LINE_WIDTH + lane]
    return OK
