"""Instructions, and the ``Emitter`` that collects them while a trace is lowered.

An *instruction* is a kernel with its arguments. Kernels take only certain layouts and dtypes, so the emitter also adds
the copies that bring an operand into the right form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th

from sb3_ext.fused.kernels import pointwise
from sb3_ext.fused.kernels.base import Kernel
from sb3_ext.fused.tracing import Storage, View
from sb3_ext.fused.views import as_view, axis_order, dense_strides, expanded, has_strides, new_view, numel

# Above this many elements, torch's threads repay its cost per call.
_MAX_SINGLE_THREADED_SIZE = 2**16
# A contiguous inner loop that is shorter than this is slower than a longer, strided one.
_SHORT_LOOP = 8
_COPY_AXES = 3  # The copy kernel has this many loops.
_FORMULA_OPERANDS = 3  # A formula's kernel takes this many tensors.


class NoKernel(Exception):
    """No kernel fits a call, so a run leaves that one call to torch."""


def require(condition: object) -> None:
    """Raise ``NoKernel`` unless the condition is true."""
    if not condition:
        raise NoKernel


class Instruction(NamedTuple):
    """One unit of a program's work.

    :param function: A kernel, or a Python function for work that is left to torch.
    :param arguments: A kernel gets each ``View`` among these as an address, and a Python function gets it as a tensor.
    :param reads: The storages that it reads. With ``writes``, these decide when a storage's bytes can be reused.
    :param writes: The storages that it writes.
    """

    function: Kernel | Callable[..., object]
    arguments: list[Any]
    reads: list[Storage]
    writes: list[Storage]


class _CopyAxis(NamedTuple):
    """One loop of the copy kernel."""

    size: int
    target_stride: int
    source_stride: int


class Emitter:
    """Collects the instructions of one program.

    :param mutated: The storages that any call of the trace writes in place.
    """

    def __init__(self, mutated: set[Storage]):
        self.instructions: list[Instruction] = []
        # The results of a ReLU or of its backward pass, in which whole columns may be zeros.
        self.relu_results: set[Storage] = set()
        self._mutated = mutated
        # The copies that `converted` has made, by source, strides and dtype, so that none is made twice.
        self._copies: dict[tuple[View, tuple[int, ...], th.dtype], View] = {}

    def emit(self, kernel: Kernel, outputs: list[View], *others: View | int | float) -> None:
        """Add an instruction whose arguments are the ``outputs``, which it writes, and then the ``others``."""
        reads = [argument.storage for argument in others if type(argument) is View]
        writes = [view.storage for view in outputs]
        self.instructions.append(Instruction(kernel, [*outputs, *others], reads, writes))

    def try_lowering(self, lower: Callable[[], None]) -> bool:
        """Call a function that emits instructions. If it finds that no kernel fits, undo its work and return False."""
        n_instructions = len(self.instructions)
        n_copies = len(self._copies)
        try:
            lower()
        except (NoKernel, TypeError):  # The TypeError comes from an overload of the operator with other arguments.
            del self.instructions[n_instructions:]
            while len(self._copies) > n_copies:
                self._copies.popitem()
            return False
        return True

    def copy(self, target: View, source: View | float) -> None:
        """Emit ``target[...] = source``, with broadcasting and conversion of the dtype."""
        source = expanded(as_view(source, target.dtype), target.shape)
        require(target.dtype in pointwise.NUMBA_TYPES and source.dtype in pointwise.NUMBA_TYPES)
        require(_suits_one_thread(target))
        sizes, target_strides, source_strides = zip(*_copy_axes(target, source), strict=True)
        kernel = pointwise.copy_kernel(target.dtype, source.dtype)
        self.emit(kernel, [target], *target_strides, source, *source_strides, *sizes)

    def converted(self, view: View, strides: tuple[int, ...], dtype: th.dtype) -> View:
        """Return a view's contents with these strides and this dtype. A copy is emitted only if one is needed."""
        if view.dtype == dtype and has_strides(view, strides):
            return view
        key = (view, strides, dtype)
        if key in self._copies:
            return self._copies[key]
        result = new_view(view.shape, dtype, strides)
        self.copy(result, view)
        if view.storage not in self._mutated:  # Otherwise the copy may be out of date by its next use.
            self._copies[key] = result
        return result

    def contiguous(self, view: View) -> View:
        """Return a float32 view's contents in contiguous form."""
        require(view.dtype == th.float32)
        return self.converted(view, dense_strides(view.shape), th.float32)

    def apply(self, formula: str, out: View, *operands: View | float, p: float = 0.0, q: float = 0.0) -> None:
        """Emit ``out = pointwise.FORMULAS[formula](*operands, p, q)``, with broadcasting."""
        dtype = _working_dtype(out, operands)
        require(_suits_one_thread(out))
        require(dtype == th.float32 or formula in pointwise.FORMULAS_FOR_ANY_FLOAT)

        # The kernel has a single loop, so all operands are brought into the layout of `out`.
        strides = dense_strides(out.shape, axis_order(out))
        views = [self.converted(expanded(as_view(operand, dtype), out.shape), strides, dtype) for operand in operands]

        # It can write straight into `out` unless that needs converting, or overlaps an operand other than the first.
        overwrites_first = views[0] == out
        others = views[1:] if overwrites_first else views
        overlaps = any(view.storage is out.storage for view in others)
        is_direct = out.dtype == dtype and has_strides(out, strides) and not overlaps
        result = out if is_direct else new_view(out.shape, dtype, strides)

        while len(views) < _FORMULA_OPERANDS:  # The formula ignores these.
            views.append(views[0])
        kernel = pointwise.formula_kernel(formula, dtype, overwrites_first and is_direct)
        self.emit(kernel, [result], *views, numel(out), float(p), float(q))
        if not is_direct:
            self.copy(out, result)


def _suits_one_thread(view: View) -> bool:
    """Whether a kernel, which has one thread, should write this view in place of torch."""
    return th.get_num_threads() == 1 or numel(view) <= _MAX_SINGLE_THREADED_SIZE


def _working_dtype(out: View, operands: tuple[View | float, ...]) -> th.dtype:
    """Choose the float type in which a formula is computed. Integers are left to torch, since floats could round."""
    if out.dtype != th.bool:
        require(out.dtype in (th.float32, th.float64))
        return out.dtype
    dtypes = {operand.dtype for operand in operands if isinstance(operand, View)}
    require(dtypes <= {th.bool, th.float32, th.float64})
    return th.float64 if th.float64 in dtypes else th.float32


def _copy_axes(target: View, source: View) -> list[_CopyAxis]:
    """Plan the copy kernel's three loops, outermost first. Axes that follow on in both views are merged."""
    axes: list[_CopyAxis] = []
    for index in axis_order(target):
        axis = _CopyAxis(target.shape[index], target.strides[index], source.strides[index])
        if axes and _follows_on(axes[-1], axis):
            axes[-1] = axis._replace(size=axes[-1].size * axis.size)
        elif axis.size != 1:
            axes.append(axis)
    require(len(axes) <= _COPY_AXES)

    if len(axes) > 1:
        middle, inner = axes[-2:]
        if inner.size < min(_SHORT_LOOP, middle.size):
            axes[-2:] = [inner, middle]
    while len(axes) < _COPY_AXES:
        axes.insert(0, _CopyAxis(1, 1, 1))
    return axes


def _follows_on(outer: _CopyAxis, inner: _CopyAxis) -> bool:
    """Whether a step along ``outer`` goes exactly as far as the whole of ``inner``, in the target and the source."""
    in_target = outer.target_stride == inner.size * inner.target_stride
    in_source = outer.source_stride == inner.size * inner.source_stride
    return in_target and in_source
