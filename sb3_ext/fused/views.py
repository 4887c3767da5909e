"""Arithmetic on the layouts of traced tensors. Nothing here touches a tensor's contents."""

import math
from collections.abc import Sequence

import torch as th

from sb3_ext.fused.tracing import Storage, View


def numel(view: View) -> int:
    """Count a view's elements."""
    return math.prod(view.shape)


def dense_strides(shape: Sequence[int], axis_order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Compute strides that leave no holes. ``axis_order`` runs from the outermost axis in; the default is torch's."""
    if axis_order is None:
        axis_order = range(len(shape))
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(axis_order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def axis_order(view: View) -> list[int]:
    """List the axes from the largest stride to the smallest."""
    return sorted(range(len(view.shape)), key=view.strides.__getitem__, reverse=True)


def has_strides(view: View, strides: Sequence[int]) -> bool:
    """Whether a view has these strides. The stride of an axis of size 1 does not matter."""
    if view.strides == strides:
        return True
    return all(own == wanted or size == 1 for own, wanted, size in zip(view.strides, strides, view.shape, strict=True))


def is_contiguous(view: View) -> bool:
    """Whether a view is contiguous, in torch's sense."""
    return has_strides(view, dense_strides(view.shape))


def new_view(shape: tuple[int, ...], dtype: th.dtype = th.float32, strides: tuple[int, ...] | None = None) -> View:
    """Make a view of a new intermediate storage, which the ``Program`` allocates later. It is contiguous by default."""
    if strides is None:
        strides = dense_strides(shape)
    return View(Storage(math.prod(shape) * dtype.itemsize), 0, shape, strides, dtype)


def as_view(value: View | float, dtype: th.dtype) -> View:
    """Turn a number into a view of a constant of this dtype. A view is returned as it is."""
    if isinstance(value, View):
        return value
    storage = Storage(dtype.itemsize, th.tensor(value, dtype=dtype), is_intermediate=False)
    return View(storage, 0, (), (), dtype)


def permuted(view: View, order: Sequence[int]) -> View:
    """Reorder the axes, as ``Tensor.permute`` does."""
    shape = tuple([view.shape[axis] for axis in order])
    strides = tuple([view.strides[axis] for axis in order])
    return view._replace(shape=shape, strides=strides)


def sliced(view: View, axis: int, start: int, length: int, step: int = 1) -> View:
    """Take ``length`` positions along an axis, from ``start`` on and ``step`` apart."""
    shape = list(view.shape)
    shape[axis] = length
    strides = list(view.strides)
    strides[axis] *= step
    offset = view.offset + start * view.strides[axis]
    return view._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))


def unsqueezed(view: View, axis: int) -> View:
    """Insert an axis of size 1. ``axis`` must not be negative."""
    shape = (*view.shape[:axis], 1, *view.shape[axis:])
    strides = (*view.strides[:axis], 1, *view.strides[axis:])
    return view._replace(shape=shape, strides=strides)


def expanded(view: View, shape: tuple[int, ...]) -> View:
    """Broadcast to a shape, as ``Tensor.expand`` does: the repeated axes get a stride of 0."""
    if view.shape == shape:
        return view
    own_strides = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    new_strides = [0] * (len(shape) - len(own_strides))
    return view._replace(shape=shape, strides=(*new_strides, *own_strides))
