"""Lowerings of convolutions.

A convolution is a matrix product, and so are the gradients of its images and its weights. The code here describes their
matrices by tables of offsets, for ``kernels.convolution.indirect_product``. Tensors are
``(n_images, channels, *sides)``, in any layout.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_ext.fused.instructions import Emitter, require
from sb3_ext.fused.kernels import axes, convolution
from sb3_ext.fused.kernels.base import FLOAT_BYTES
from sb3_ext.fused.lowering.products import NO_BIAS, torch_wins_large_work
from sb3_ext.fused.lowering.registry import lowers
from sb3_ext.fused.tracing import Storage, View
from sb3_ext.fused.views import axis_order, dense_strides, is_contiguous, new_view, numel, permuted, sliced

# A gradient that sums over all patches does so in chunks of this many, whose panels stay in the cache.
_CHUNK_SIZE = 256
# The most multiplications in a convolution that the kernel takes on, where torch wins large work.
_MAX_WORK_IF_TORCH_IS_FASTER = 2**24
# The most patches that the kernel takes on. Each takes 8 bytes in several tables.
_MAX_PATCHES = 2**19


class _Filter(NamedTuple):
    """How a filter moves over the images. Each field has an entry for each side."""

    shape: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


class _Matrix(NamedTuple):
    """A tensor that is read as a matrix: its first ``n_row_axes`` axes count the rows, and the others the columns."""

    view: View
    n_row_axes: int

    def row_offsets(self) -> View:
        """Make the table of the rows' offsets."""
        return _offset_table(self.view.shape[: self.n_row_axes], self.view.strides[: self.n_row_axes])

    def column_offsets(self) -> View:
        """Make the table of the columns' offsets."""
        return _offset_table(self.view.shape[self.n_row_axes :], self.view.strides[self.n_row_axes :])

    def transposed(self) -> "_Matrix":
        """Swap rows and columns."""
        n_axes = len(self.view.shape)
        order = [*range(self.n_row_axes, n_axes), *range(self.n_row_axes)]
        return _Matrix(permuted(self.view, order), n_axes - self.n_row_axes)


def _offset_table(shape: Sequence[int], strides: Sequence[int]) -> View:
    """Make a constant that lists the byte offset of each element of a float32 tensor, in the order of its axes."""
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, FLOAT_BYTES * stride * np.arange(size, dtype=np.int64)).ravel()
    storage = Storage(offsets.nbytes, th.from_numpy(offsets), is_intermediate=False)
    return View(storage, 0, offsets.shape, (1,), th.int64)


def _emit_product(
    emitter: Emitter,
    out: _Matrix,
    left: _Matrix,
    right: _Matrix,
    *,
    bias: View | None = None,
    applies_relu: bool = False,
    is_chunked: bool = False,
) -> None:
    """Emit ``out = left @ right + bias``, and perhaps a ReLU. ``out`` and ``right`` have one axis of columns."""
    require(all(matrix.view.dtype == th.float32 for matrix in (out, left, right)))
    left_rows = left.row_offsets()
    left_columns = left.column_offsets()
    height = numel(left_rows)
    depth = numel(left_columns)
    width = out.view.shape[-1]
    emitter.emit(
        convolution.indirect_product,
        [out.view],
        *(out.row_offsets(), FLOAT_BYTES * out.view.strides[-1]),
        *(left.view, left_rows, left_columns),
        *(right.view, right.row_offsets(), FLOAT_BYTES * right.view.strides[-1]),
        *(height, depth, width),
        min(depth, _CHUNK_SIZE) if is_chunked else depth,
        NO_BIAS if bias is None else emitter.contiguous(bias),
        0.0 if applies_relu else -math.inf,
    )


def _by_position(maps: View) -> _Matrix:
    """Read maps as a matrix with a row for each image and position, and a column for each channel."""
    n_axes = len(maps.shape)
    return _Matrix(permuted(maps, [0, *range(2, n_axes), 1]), n_axes - 1)


def _by_tap(weights: View) -> _Matrix:
    """Read ``(filters, channels, *shape)`` as a matrix with a row for each tap, and a column for each filter."""
    n_axes = len(weights.shape)
    return _Matrix(permuted(weights, [*range(2, n_axes), 1, 0]), n_axes - 1)


def _padded(emitter: Emitter, maps: View, before: Sequence[int], after: Sequence[int]) -> View:
    """Return maps with this many zeros added before and after each side."""
    if not any(before) and not any(after):
        return maps
    sides = [sum(lengths) for lengths in zip(before, maps.shape[2:], after, strict=True)]
    shape = (*maps.shape[:2], *sides)
    padded = new_view(shape, strides=dense_strides(shape, axis_order(maps)))
    interior = padded
    for axis, start in enumerate(before, start=2):
        interior = sliced(interior, axis, start, maps.shape[axis])
    emitter.copy(padded, 0)
    emitter.copy(interior, maps)
    return padded


def _patches(maps: View, positions: Sequence[int], filter_: _Filter) -> _Matrix:
    """Read padded maps as a matrix with a row for each image and position, and a column for each tap."""
    image_stride, channel_stride, *side_strides = maps.strides
    position_strides = np.multiply(side_strides, filter_.stride).tolist()
    tap_strides = np.multiply(side_strides, filter_.dilation).tolist()
    shape = (maps.shape[0], *positions, *filter_.shape, maps.shape[1])
    strides = (image_stride, *position_strides, *tap_strides, channel_stride)
    return _Matrix(maps._replace(shape=shape, strides=strides), 1 + len(positions))


def _checked_filter(weights: View, outputs: View, options: Sequence) -> _Filter:
    """Check that the kernel can take a convolution, and that torch would not be faster.

    :param options: ATen's arguments from ``stride`` to ``groups``.
    """
    stride, padding, dilation, is_transposed, _output_padding, groups = options
    require(not is_transposed and groups == 1)
    shape = weights.shape[2:]
    # A single value stands for all sides.
    stride, padding, dilation = (np.broadcast_to(values, len(shape)).tolist() for values in (stride, padding, dilation))

    n_patches = numel(outputs) // outputs.shape[1]
    require(n_patches <= _MAX_PATCHES)
    if torch_wins_large_work():
        require(n_patches * numel(weights) <= _MAX_WORK_IF_TORCH_IS_FASTER)
    return _Filter(shape, stride, padding, dilation)


@lowers("convolution")
def _convolution(
    emitter: Emitter,
    out: View,
    images: View,
    weights: View,
    bias: View | None,
    *options: object,
    applies_relu: bool = False,
) -> None:
    filter_ = _checked_filter(weights, out, options)
    padded = _padded(emitter, images, filter_.padding, filter_.padding)
    patches = _patches(padded, out.shape[2:], filter_)
    _emit_product(emitter, _by_position(out), patches, _by_tap(weights), bias=bias, applies_relu=applies_relu)


@lowers("convolution_backward")
def _convolution_backward(
    emitter: Emitter, out: tuple[View | None, ...], grads: View, images: View, weights: View, *others: object
) -> None:
    """Lower the gradients of the images, the weights and the bias. Each is None in ``out`` if it is not wanted."""
    image_grads, weight_grads, bias_grads = out
    _bias_shape, *options, _output_mask = others
    filter_ = _checked_filter(weights, grads, options)

    if weight_grads is not None:
        padded = _padded(emitter, images, filter_.padding, filter_.padding)
        patches = _patches(padded, grads.shape[2:], filter_)
        by_tap = _by_tap(weight_grads)
        sums = _Matrix(new_view(by_tap.view.shape), by_tap.n_row_axes)  # The chunks add up faster in contiguous rows.
        _emit_product(emitter, sums, patches.transposed(), _by_position(grads), is_chunked=True)
        emitter.copy(by_tap.view, sums.view)

    if bias_grads is not None:
        _bias_gradient(emitter, bias_grads, grads)

    if image_grads is not None:
        _image_gradient(emitter, image_grads, grads, weights, filter_)


def _bias_gradient(emitter: Emitter, out: View, grads: View) -> None:
    """Emit the bias's gradient, which is the sum of each channel of the outputs' gradient.

    The axes that lie outside the channels in memory are summed first, and then those that lie inside.
    """
    require(is_contiguous(out) and out.dtype == th.float32)
    order = axis_order(grads)
    values = emitter.contiguous(permuted(grads, order))
    channel_axis = order.index(1)
    n_outer = math.prod(values.shape[:channel_axis])
    n_channels = values.shape[channel_axis]
    n_inner = math.prod(values.shape[channel_axis + 1 :])

    partial_sums = new_view((n_channels, n_inner))
    divisor = 1
    emitter.emit(axes.sum_over_axis, [partial_sums], values, 1, n_outer, n_channels * n_inner, divisor)
    emitter.emit(axes.sum_over_axis, [out], partial_sums, n_channels, n_inner, 1, divisor)


def _image_gradient(emitter: Emitter, out: View, grads: View, weights: View, filter_: _Filter) -> None:
    """Emit the images' gradient, which is a convolution of the outputs' gradient with the mirrored filters.

    With a stride of ``s``, only every ``s``-th tap reaches a given pixel. So the pixels are split by their *phase*,
    which is their index modulo ``s`` along each side, and each phase gets a convolution with its own taps.
    """
    require(all(step == 1 for step in filter_.dilation))
    # With a stride longer than the filter, some phases would have no taps.
    require(all(step <= size for step, size in zip(filter_.stride, filter_.shape, strict=True)))

    # Pixel `x` gets its gradient from the outputs `(x + padding - tap) / stride`. Those that do not exist read as 0.
    before = []
    after = []
    sides = zip(out.shape[2:], grads.shape[2:], filter_.shape, filter_.stride, filter_.padding, strict=True)
    for length, n_outputs, size, stride, padding in sides:
        before.append(max((size - 1 - padding) // stride, 0))
        after.append(max((length - 1 + padding) // stride + 1 - n_outputs, 0))
    padded = _padded(emitter, grads, before, after)

    phases_by_side = [range(min(stride, length)) for stride, length in zip(filter_.stride, out.shape[2:], strict=True)]
    for phases in itertools.product(*phases_by_side):
        pixels = out
        taps = permuted(weights, [1, 0, *range(2, len(weights.shape))])  # The channels take the place of the filters.
        sources = padded
        for side, phase in enumerate(phases):
            axis = 2 + side
            stride = filter_.stride[side]
            first_output, first_tap = divmod(phase + filter_.padding[side], stride)
            pixels = sliced(pixels, axis, phase, len(range(phase, out.shape[axis], stride)), stride)
            taps = sliced(taps, axis, first_tap, len(range(first_tap, weights.shape[axis], stride)), stride)
            sources = sliced(sources, axis, before[side] + first_output, pixels.shape[axis])
        n_sides = len(phases)
        mirrored = _Filter(taps.shape[2:], stride=[1] * n_sides, padding=[0] * n_sides, dilation=[-1] * n_sides)
        _emit_product(emitter, _by_position(pixels), _patches(sources, pixels.shape[2:], mirrored), _by_tap(taps))
