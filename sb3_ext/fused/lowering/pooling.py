"""Lowerings of 2-D max pooling and average pooling, and of their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_ext.fused.instructions import Emitter, Instruction, require
from sb3_ext.fused.kernels import pooling
from sb3_ext.fused.lowering.registry import lowers
from sb3_ext.fused.tracing import View
from sb3_ext.fused.views import has_strides, numel

# The most elements that the kernel pools, if torch has threads.
_MAX_POOLED_WITH_THREADS = 2**17


def _emit_pooling(
    emitter: Emitter,
    operation: str,
    images: View,
    pooled: View,
    indices: View | None,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
) -> None:
    """Emit ``pooling.pooling_kernel(operation)``. Without a ``stride``, the windows lie side by side."""
    require(len(images.shape) == 4 and images.dtype == pooled.dtype == th.float32)
    require(th.get_num_threads() == 1 or numel(images) <= _MAX_POOLED_WITH_THREADS)
    is_backward = operation.endswith("backward")
    if is_backward:
        emitter.copy(images, 0)
        if indices is not None:
            pooled = emitter.converted(pooled, indices.strides, th.float32)
    require(indices is None or has_strides(indices, pooled.strides))

    # A single value stands for both sides.
    window, stride, padding = (np.broadcast_to(values, 2).tolist() for values in (window, stride or window, padding))
    sizes = [*images.shape, *pooled.shape[2:], *stride, *padding]
    arguments = [images, pooled, indices or 0, *images.strides, *pooled.strides, *sizes]

    pooled_storages = [view.storage for view in (pooled, indices) if view is not None]
    reads = [images.storage, *pooled_storages] if is_backward else [images.storage]
    writes = [images.storage] if is_backward else pooled_storages
    emitter.instructions.append(Instruction(pooling.pooling_kernel(operation, *window), arguments, reads, writes))


@lowers("max_pool2d_with_indices")
def _max_pool(
    emitter: Emitter,
    out: tuple[View, View],
    images: View,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,  # The shape of `out` shows it.
) -> None:
    require(all(step == 1 for step in dilation))
    _emit_pooling(emitter, "max", images, *out, window, stride, padding)


@lowers("max_pool2d_with_indices_backward")
def _max_pool_backward(
    emitter: Emitter,
    out: View,
    grads: View,
    images: View,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: View,
) -> None:
    require(all(step == 1 for step in dilation))
    _emit_pooling(emitter, "max_backward", out, grads, indices, window, stride, padding)


def _mean_pool(
    emitter: Emitter,
    operation: str,
    images: View,
    pooled: View,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> None:
    require(not ceil_mode and divisor is None and (counts_padding or not any(padding)))
    _emit_pooling(emitter, operation, images, pooled, None, window, stride, padding)


@lowers("avg_pool2d")
def _avg_pool(emitter: Emitter, out: View, images: View, *options: Any) -> None:
    _mean_pool(emitter, "mean", images, out, *options)


@lowers("avg_pool2d_backward")
def _avg_pool_backward(emitter: Emitter, out: View, grads: View, images: View, *options: Any) -> None:
    _mean_pool(emitter, "mean_backward", out, grads, *options)
