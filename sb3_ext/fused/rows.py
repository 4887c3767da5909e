"""Writing rows for the kernels: bringing operands into the layouts and types that those take."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch as th

from sb3_ext.fused.kernels import pointwise
from sb3_ext.fused.kernels.rows import Kernel
from sb3_ext.fused.tracing import Memory, View

# Above this many entries, torch's threads repay its cost per call.
_PARALLEL_SIZE = 2**16


class NoKernel(Exception):
    """The call is left to torch."""


class Row(NamedTuple):
    """For a ``Kernel``, whose entries are numbers and ``View``s; or for a function, which gets them as tensors."""

    kernel: Any
    entries: list[Any]
    reads: list[Memory]
    writes: list[Memory]


def require(condition: object) -> None:
    if not condition:
        raise NoKernel


def size_of(view: View) -> int:
    return math.prod(view.shape)


def _packed(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _has_strides(view: View, strides: Sequence[int]) -> bool:
    return view.strides == strides or all(
        a == b or n == 1 for a, b, n in zip(view.strides, strides, view.shape, strict=True)
    )


def is_contiguous(view: View) -> bool:
    return _has_strides(view, _packed(view.shape, range(len(view.shape))))


def _order(view: View) -> list[int]:
    """The axes, as they lie in memory."""
    return sorted(range(len(view.shape)), key=view.strides.__getitem__, reverse=True)


def permuted(view: View, order: Sequence[int]) -> View:
    shape, strides = (tuple([values[axis] for axis in order]) for values in (view.shape, view.strides))
    return View(view.memory, view.offset, shape, strides, view.dtype)


def sliced(view: View, axis: int, start: int, length: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[axis], strides[axis] = length, step * strides[axis]
    return View(view.memory, view.offset + start * view.strides[axis], tuple(shape), tuple(strides), view.dtype)


def with_axis(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 1, *strides[axis:]))


def expanded(view: View, shape: tuple[int, ...]) -> View:
    if view.shape == shape:
        return view
    own = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    return View(view.memory, view.offset, shape, (*[0] * (len(shape) - len(own)), *own), view.dtype)


class Rows:
    """The rows of a program, as they are written."""

    def __init__(self, changed: set[Memory]):
        self.rows: list[Row] = []
        self.changed = changed  # In place, by any call.
        self.rectified: set[Memory] = set()  # What a ReLU has made, forward or backward.
        self.copies: dict[tuple[View, tuple[int, ...], th.dtype], View] = {}

    def add(self, kernel: Kernel, n_written: int, *entries: View | int | float) -> None:
        """The first views among the entries are the ones that it writes."""
        memories = [entry.memory for entry in entries if type(entry) is View]
        self.rows.append(Row(kernel, list(entries), memories[n_written:], memories[:n_written]))

    @staticmethod
    def new(shape: tuple[int, ...], dtype: th.dtype = th.float32, strides: tuple[int, ...] | None = None) -> View:
        strides = _packed(shape, range(len(shape))) if strides is None else strides
        return View(Memory(math.prod(shape) * dtype.itemsize), 0, shape, strides, dtype)

    def operand(self, value: View | float, dtype: th.dtype) -> View:
        if isinstance(value, View):
            return value
        return View(Memory(dtype.itemsize, th.tensor(value, dtype=dtype), is_made=False), 0, (), (), dtype)

    def copy(self, target: View, source: View | float) -> None:
        source = expanded(self.operand(source, target.dtype), target.shape)
        require(target.dtype in pointwise.TYPES and source.dtype in pointwise.TYPES and is_small(target))
        axes: list[list[int]] = []  # A size, and the two strides.
        for axis in _order(target):
            size, to, of = target.shape[axis], target.strides[axis], source.strides[axis]
            if axes and axes[-1][1:] == [size * to, size * of]:
                axes[-1] = [axes[-1][0] * size, to, of]
            elif size != 1:
                axes.append([size, to, of])
        require(len(axes) <= 3)
        if len(axes) > 1 and axes[-1][0] < min(8, axes[-2][0]):  # A short inner loop is slower than a strided one.
            axes[-2:] = axes[-1], axes[-2]
        sizes, to_strides, of_strides = zip(*[[1, 1, 1]] * (3 - len(axes)), *axes, strict=True)
        self.add(pointwise.copy(target.dtype, source.dtype), 1, target, *to_strides, source, *of_strides, *sizes)

    def laid_out(self, view: View, strides: tuple[int, ...], dtype: th.dtype) -> View:
        if view.dtype == dtype and _has_strides(view, strides):
            return view
        if (result := self.copies.get((view, strides, dtype))) is None:
            self.copy(result := self.new(view.shape, dtype, strides), view)
            if view.memory not in self.changed:
                self.copies[view, strides, dtype] = result
        return result

    def contiguous(self, view: View) -> View:
        require(view.dtype == th.float32)
        return self.laid_out(view, _packed(view.shape, range(len(view.shape))), th.float32)

    def apply(self, formula: str, out: View, *operands: View | float, p: float = 0.0, q: float = 0.0) -> None:
        """``out = formula(*operands, p, q)``, with broadcasting."""
        dtypes = {operand.dtype for operand in operands if isinstance(operand, View)}
        is_wide = out.dtype == th.float64 or (out.dtype == th.bool and th.float64 in dtypes)
        dtype = th.float64 if is_wide else th.float32
        is_float = out.dtype == dtype or (out.dtype == th.bool and dtypes <= {th.bool, th.float32, th.float64})
        require(is_float and is_small(out) and (formula in pointwise.ANY_FLOAT or not is_wide))

        strides = _packed(out.shape, _order(out))
        views = [self.laid_out(expanded(self.operand(each, dtype), out.shape), strides, dtype) for each in operands]
        in_place = views[0] == out
        is_direct = out.dtype == dtype and _has_strides(out, strides)
        is_direct = is_direct and all(view.memory is not out.memory for view in views[in_place:])
        result = out if is_direct else self.new(out.shape, dtype, strides)
        kernel = pointwise.applying(formula, dtype, in_place and is_direct)
        self.add(kernel, 1, result, *views, *views[:1] * (3 - len(views)), size_of(out), float(p), float(q))
        if not is_direct:
            self.copy(out, result)


def is_small(view: View) -> bool:
    return th.get_num_threads() == 1 or size_of(view) <= _PARALLEL_SIZE
