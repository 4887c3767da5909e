"""Kernels for 2-D pooling, on float32 tensors ``(n_images, channels, height, width)`` with any strides.

They share the order of their arguments: the addresses of three tensors, the four strides of the images, the four of
the pooled maps, and then the sizes that ``_window`` reads. A gradient has the strides of the tensor that it belongs to.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, return-value"

from functools import cache

import numpy as np

from sb3_ext.fused.kernels.base import OK, Kernel, Pointer, f32, floats, longs
from sb3_ext.utils.jit import kernel

# Where the sizes of each side start among the arguments.
_HEIGHT = 13
_WIDTH = 18


@kernel
def _window(args: Pointer, side: int, position: int) -> tuple[int, int]:
    """Return the first and the end index of a position's window along one side, without the padding."""
    length = args[side]
    window_size = args[side + 2]
    stride = args[side + 3]
    padding = args[side + 4]
    first = position * stride - padding
    return max(first, 0), min(first + window_size, length)


@cache
def pooling_kernel(operation: str) -> Kernel:
    """Make the kernel for ``"max"``, ``"max_backward"``, ``"mean"`` or ``"mean_backward"``.

    A backward kernel reads the pooled maps' gradient, and adds to the images' gradient. As in torch, a maximum's index
    is ``y * width + x``, a NaN wins, and padding counts as zeros in a mean.
    """
    finds_maxima = operation == "max"
    follows_maxima = operation == "max_backward"
    averages = operation == "mean"

    def pool(args: Pointer) -> int:
        images = floats(args[0])
        pooled = floats(args[1])
        indices = longs(args[2])  # Laid out as `pooled`. A mean has none.
        image_stride, channel_stride, y_stride, x_stride = args[3], args[4], args[5], args[6]
        out_image_stride, out_channel_stride, out_y_stride, out_x_stride = args[7], args[8], args[9], args[10]
        n_images = args[11]
        n_channels = args[12]
        width = args[_WIDTH]
        out_height = args[_HEIGHT + 1]
        out_width = args[_WIDTH + 1]
        share = f32(1 / (args[_HEIGHT + 2] * args[_WIDTH + 2]))

        for image in range(n_images):
            for out_y in range(out_height):
                top, bottom = _window(args, _HEIGHT, out_y)
                for out_x in range(out_width):
                    left, right = _window(args, _WIDTH, out_x)
                    for channel in range(n_channels):
                        plane = image * image_stride + channel * channel_stride
                        at = image * out_image_stride + channel * out_channel_stride
                        at += out_y * out_y_stride + out_x * out_x_stride
                        if follows_maxima:
                            y, x = divmod(np.uint32(indices[at]), np.uint32(width))
                            images[plane + y * y_stride + x * x_stride] += pooled[at]
                            continue

                        result = f32(-np.inf) if finds_maxima else f32(0)
                        best_index = top * width + left
                        for y in range(top, bottom):
                            for x in range(left, right):
                                cell = plane + y * y_stride + x * x_stride
                                if finds_maxima:
                                    # Without branches, which the processor could not predict.
                                    wins = (images[cell] > result) | (images[cell] != images[cell])
                                    result = images[cell] if wins else result
                                    best_index = y * width + x if wins else best_index
                                elif averages:
                                    result += share * images[cell]
                                else:
                                    images[cell] += share * pooled[at]
                        if finds_maxima or averages:
                            pooled[at] = result
                        if finds_maxima:
                            indices[at] = best_index
        return OK

    return Kernel(pool, f"pool_{operation}")
