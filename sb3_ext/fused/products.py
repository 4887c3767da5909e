"""What multiplies two matrices, or convolves.

The choice follows from the shapes and the processor, never from a stopwatch: libraries round differently, so a
choice that could change between runs would stop a seed from repeating.
"""

import math
from functools import cache

import torch as th

from sb3_ext.fused.kernels import convolution, matmul
from sb3_ext.fused.rows import Row, Rows, is_contiguous, require, size_of, sliced, with_axis
from sb3_ext.fused.tracing import View

# Torch has threads and wider vectors, and a cost per call that only large products repay.
_LARGE, _HUGE = 128**3, 512**3
# From this many multiplications on, it pays to look for units that no sample of the batch activated.
_WORTH_A_LOOK = 2**20
_DEEPEST = 256  # A weight's gradient is summed over parts of a larger batch, which stay in the cache.
_SMALL_CONVOLUTION = 2**18  # Multiplications for one image.


@cache
def _has(feature: str) -> bool:
    return bool(hasattr(th.cpu, "get_capabilities") and th.cpu.get_capabilities().get(feature))


def _prefers_torch(work: int) -> bool:
    """Our own product has one thread, is shaped for AVX2, and does not cut matrices down to a cache's size."""
    # On AMD processors, the only ones with SSE4a, the MKL behind `torch.mm` leaves AVX-512 unused.
    has_wider_vectors = _has("avx512_f") and not _has("sse4a")
    return work > _HUGE or th.get_num_threads() > 1 or has_wider_vectors or not _has("avx2")


def _strides(view: View) -> list[int]:
    """In bytes. An axis with one entry counts as contiguous."""
    return [4 * stride if size > 1 else 4 for size, stride in zip(view.shape, view.strides, strict=True)]


def mm(rows: Rows, out: View, left: View, right: View, bias: View | None = None, rectifies: bool = False) -> None:
    require(out.dtype == th.float32 and is_contiguous(out) and out.memory not in (left.memory, right.memory))
    sizes = *left.shape, right.shape[1]
    if (work := math.prod(sizes)) > _LARGE and _prefers_torch(work):
        operands = [left, right, *([] if bias is None else [bias])]
        rows.rows.append(
            Row(multiply_in_torch, [out, rectifies, *operands], [each.memory for each in operands], [out.memory])
        )
        return

    if (depth := sizes[1]) >= 4 * _DEEPEST and _strides(left)[1] != 4 and bias is None and size_of(out) <= 2**16:
        for start in range(0, depth, _DEEPEST):
            part, length = rows.new(out.shape) if start else out, min(_DEEPEST, depth - start)
            mm(rows, part, sliced(left, 1, start, length), sliced(right, 0, start, length))
            if start:
                rows.apply("add", out, out, part, p=1)
        return

    right, idle = right if 4 in _strides(right) else rows.contiguous(right), matmul.DENSE
    if left.memory in rows.rectified and work >= _WORTH_A_LOOK:
        if _strides(left)[1] == 4:
            idle = matmul.IDLE_COLUMNS
        elif _strides(left)[0] == 4 and bias is None:
            idle = matmul.IDLE_ROWS
    matrices: list[View | int] = [out, *_strides(out), left, *_strides(left), right, *_strides(right)]
    floor = 0.0 if rectifies else -math.inf
    rows.add(matmul.product, 1, *matrices, *sizes, 0 if bias is None else rows.contiguous(bias), floor, idle)


def multiply_in_torch(
    out: th.Tensor, rectifies: bool, left: th.Tensor, right: th.Tensor, bias: th.Tensor | None = None
) -> None:
    if th.get_num_threads() == 2 and len(left) % 2 == 0:
        # A half for each thread spares the two the waiting that they do inside one product.
        th.bmm(left.unflatten(0, (2, -1)), right.expand(2, -1, -1), out=out.unflatten(0, (2, -1)))
    else:
        th.mm(left, right, out=out)
    if bias is not None:
        out += bias
    if rectifies:
        out.relu_()


def addmm(
    rows: Rows, out: View, bias: View, left: View, right: View, rectifies: bool = False, **factors: float
) -> None:
    require(bias.shape == out.shape[1:] and all(factor == 1 for factor in factors.values()))
    mm(rows, out, left, right, bias, rectifies)
    if rectifies:
        rows.rectified.add(out.memory)


def mv(rows: Rows, out: View, left: View, vector: View) -> None:
    mm(rows, with_axis(out, 1), left, with_axis(vector, 1))


def _convolve(rows: Rows, views: list[View | None], floor: float, backward: bool, options: tuple) -> None:
    """``views`` are the images, the weights, the outputs and the bias. The ``options`` are ATen's."""
    (images, weights, outputs, _), (stride, padding, dilation, is_transposed, _, groups) = views, options
    assert images and weights and outputs
    require(len(images.shape) == 4 and {*stride, *dilation, groups} == {1} and not is_transposed and len(padding) == 2)
    require(all(margin < size for margin, size in zip(padding, weights.shape[2:], strict=True)))
    work = size_of(weights) * math.prod(outputs.shape[2:])
    require(work <= _SMALL_CONVOLUTION and (th.get_num_threads() == 1 or work * images.shape[0] <= 4 * _LARGE))
    written = [view for view in (views[1::2] if backward else [outputs]) if view]
    require(all(view.dtype == th.float32 and is_contiguous(view) for view in written))
    views = [view and rows.contiguous(view) for view in views]
    entries = [*(view or 0 for view in views), floor, *images.shape, weights.shape[0], *weights.shape[2:], *padding]
    reads = [view.memory for view in views if view and view not in written]
    rows.rows.append(Row(convolution.convolve, [*entries, int(backward)], reads, [view.memory for view in written]))


def convolve(
    rows: Rows, out: View, images: View, weights: View, bias: View | None, *options: object, rectifies: bool = False
) -> None:
    _convolve(rows, [images, weights, out, bias], 0.0 if rectifies else -math.inf, False, options)


def convolve_back(
    rows: Rows, out: tuple[View | None, ...], grads: View, images: View, weights: View, *more: object
) -> None:
    """For a first layer, whose images need no gradient."""
    require(out[0] is None and out[1])
    _convolve(rows, [images, out[1], grads, out[2]], 0.0, True, more[1:-1])
