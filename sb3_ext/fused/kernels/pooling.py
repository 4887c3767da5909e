"""Kernels for 2-D pooling, on float32 tensors ``(n_images, channels, height, width)`` with any strides.

Each is made for one shape of window, so that its loops over the window unroll. A gradient has the strides of the tensor
that it belongs to.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, return-value"

from functools import cache

import numpy as np

from sb3_ext.fused.kernels.base import OK, Kernel, Pointer, f32, floats, longs


@cache
def pooling_kernel(operation: str, window_height: int, window_width: int) -> Kernel:
    """Make the kernel for ``"max"``, ``"max_backward"``, ``"mean"`` or ``"mean_backward"``.

    A backward kernel reads the pooled maps' gradient, and adds to the images' gradient. As in torch, a maximum's index
    is ``y * width + x``, a NaN wins, and padding counts as zeros in a mean.
    """
    finds_maxima = operation == "max"
    follows_maxima = operation == "max_backward"
    averages = operation == "mean"
    n_cells = window_height * window_width

    def pool(args: Pointer) -> int:
        images = floats(args[0])
        pooled = floats(args[1])
        indices = longs(args[2])  # Laid out as `pooled`. A mean has none.
        image_stride = args[3]
        channel_stride = args[4]
        y_stride = args[5]
        x_stride = args[6]
        out_image_stride = args[7]
        out_channel_stride = args[8]
        out_y_stride = args[9]
        out_x_stride = args[10]
        n_images = args[11]
        n_channels = args[12]
        height = args[13]
        width = args[14]
        out_height = args[15]
        out_width = args[16]
        y_step = args[17]  # From one window to the next.
        x_step = args[18]
        y_padding = args[19]
        x_padding = args[20]

        # All planes have the same windows, so these are worked out once. A cell in the padding stands for the nearest
        # real one, which cannot change a maximum, and has no share in a mean.
        n_windows = out_height * out_width
        out_offsets = np.empty(n_windows, np.int64)
        offsets = np.empty((n_windows, n_cells), np.int64)
        cell_indices = np.empty((n_windows, n_cells), np.int64)
        shares = np.empty((n_windows, n_cells), f32)
        offsets_by_index = np.empty(height * width, np.int64)
        for window in range(n_windows):
            out_y, out_x = divmod(window, out_width)
            out_offsets[window] = out_y * out_y_stride + out_x * out_x_stride
            for cell in range(n_cells):
                y = out_y * y_step - y_padding + cell // window_width
                x = out_x * x_step - x_padding + cell % window_width
                real_y = min(max(y, 0), height - 1)
                real_x = min(max(x, 0), width - 1)
                offsets[window, cell] = real_y * y_stride + real_x * x_stride
                cell_indices[window, cell] = real_y * width + real_x
                shares[window, cell] = 1 / n_cells if y == real_y and x == real_x else 0
                offsets_by_index[cell_indices[window, cell]] = offsets[window, cell]

        for image in range(n_images):
            for channel in range(n_channels):
                plane = image * image_stride + channel * channel_stride
                out_plane = image * out_image_stride + channel * out_channel_stride
                for window in range(n_windows):
                    at = out_plane + out_offsets[window]
                    if finds_maxima:
                        best = images[plane + offsets[window, 0]]
                        best_cell = 0
                        sum_of_sizes = abs(best)  # This is NaN only if a cell is.
                        for cell in range(1, n_cells):
                            # Without branches, which the processor could not predict.
                            value = images[plane + offsets[window, cell]]
                            best_cell = max(best_cell, cell * (value > best))
                            best = value if value > best else best
                            sum_of_sizes += abs(value)
                        pooled[at] = best if sum_of_sizes == sum_of_sizes else sum_of_sizes
                        indices[at] = cell_indices[window, np.uint64(best_cell)]
                    elif follows_maxima:
                        images[plane + offsets_by_index[np.uint64(indices[at])]] += pooled[at]
                    elif averages:
                        total = f32(0)
                        for cell in range(n_cells):
                            total += shares[window, cell] * images[plane + offsets[window, cell]]
                        pooled[at] = total
                    else:
                        for cell in range(n_cells):
                            images[plane + offsets[window, cell]] += shares[window, cell] * pooled[at]
        return OK

    return Kernel(pool, f"pool_{operation}_{window_height}x{window_width}")
