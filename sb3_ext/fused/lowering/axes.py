"""Lowerings of the operators that work along an axis (reductions, softmax, indexing), and of random draws."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch as th

from sb3_ext.fused.instructions import Emitter, Instruction, require
from sb3_ext.fused.kernels import axes
from sb3_ext.fused.lowering.registry import LOWERINGS, Operand, lowers
from sb3_ext.fused.tracing import View
from sb3_ext.fused.views import as_view, dense_strides, is_contiguous, new_view, numel, permuted

# One axis, several, or with None or an empty list all of them.
Axes: TypeAlias = Sequence[int] | int | None

# The signs that `axes.extreme_over_axis` takes.
_MAXIMUM = 1
_MINIMUM = -1
_LARGE_FINITE = 3e38  # Just below the largest float32.


def _sizes_around(shape: tuple[int, ...], chosen: Axes) -> tuple[int, int, int]:
    """Merge a shape into three sizes: before, along and after the chosen axes, which must be neighbours."""
    if not shape:
        return 1, 1, 1
    if isinstance(chosen, int):
        chosen = [chosen]
    elif not chosen:
        chosen = range(len(shape))
    positions = [axis % len(shape) for axis in chosen]
    first = min(positions)
    end = max(positions) + 1
    require(end - first == len(positions))
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


# ---- Reductions


def _sum(averages: bool, emitter: Emitter, out: View, a: View, reduced: Axes = None, *_: object, **__: object) -> None:
    """Lower ``sum``, or with ``averages`` ``mean``."""
    n_outer, length, n_inner = _sizes_around(a.shape, reduced)
    require(is_contiguous(out) and out.dtype == th.float32)
    divisor = length if averages else 1
    emitter.emit(axes.sum_over_axis, [out], emitter.contiguous(a), n_outer, length, n_inner, divisor)


LOWERINGS["sum"] = partial(_sum, False)
LOWERINGS["mean"] = partial(_sum, True)


def _variance(
    takes_root: bool,
    emitter: Emitter,
    out: View,
    a: View,
    reduced: Axes = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> None:
    """Lower ``var``, or with ``takes_root`` ``std``. ``correction`` is subtracted from the count, and is 1 if None."""
    shape = _sizes_around(a.shape, reduced)
    n_outer, length, n_inner = shape
    degrees_of_freedom = length - (1 if correction is None else correction)
    require(is_contiguous(out) and out.dtype == a.dtype == th.float32 and degrees_of_freedom > 0)
    values = emitter.contiguous(a)._replace(shape=shape, strides=dense_strides(shape))
    means = new_view((n_outer, 1, n_inner))
    deviations = new_view(shape)
    squares = new_view(shape)

    _sum(True, emitter, means, values, reduced=1)
    emitter.apply("add", deviations, values, means, p=-1)
    emitter.apply("mul", squares, deviations, deviations)
    _sum(False, emitter, out, squares, reduced=1)
    emitter.apply("div_by_number", out, out, p=degrees_of_freedom)
    if takes_root:
        emitter.apply("sqrt", out, out)


LOWERINGS["var"] = partial(_variance, False)
LOWERINGS["std"] = partial(_variance, True)


def _extreme(
    sign: int, emitter: Emitter, out: View | tuple[View, ...], a: View, reduced: Axes = None, keepdim: bool = False
) -> None:
    """Lower a maximum or a minimum. ``out`` is the values, their indices, or both."""
    require(not isinstance(reduced, View))  # That overload compares two tensors.
    results = (out,) if isinstance(out, View) else out
    require(all(is_contiguous(result) for result in results))
    # The kernel always writes both.
    by_dtype = {result.dtype: result for result in results}
    values = by_dtype.get(th.float32) or new_view(results[0].shape, th.float32)
    indices = by_dtype.get(th.int64) or new_view(results[0].shape, th.int64)
    sizes = _sizes_around(a.shape, reduced)
    emitter.emit(axes.extreme_over_axis, [values, indices], emitter.contiguous(a), *sizes, sign)


LOWERINGS.update(dict.fromkeys(["max", "amax", "argmax"], partial(_extreme, _MAXIMUM)))
LOWERINGS.update(dict.fromkeys(["min", "amin", "argmin"], partial(_extreme, _MINIMUM)))


@lowers("logsumexp")
def _logsumexp(emitter: Emitter, out: View, a: View, reduced: Sequence[int], keepdim: bool = False) -> None:
    """Emit ``maxima + log(sum(exp(a - maxima)))``."""
    require(is_contiguous(out))
    shape = _sizes_around(a.shape, reduced)
    n_outer, _, n_inner = shape
    values = emitter.contiguous(a)._replace(shape=shape, strides=dense_strides(shape))
    maxima = new_view((n_outer, 1, n_inner))
    terms = new_view(shape)
    totals = new_view(maxima.shape)

    _extreme(_MAXIMUM, emitter, maxima, values, reduced=1)
    emitter.apply("clamp", maxima, maxima, p=-_LARGE_FINITE, q=_LARGE_FINITE)  # Infinity less itself would be NaN.
    emitter.apply("add", terms, values, maxima, p=-1)
    emitter.apply("exp", terms, terms)
    _sum(False, emitter, totals, terms, reduced=1)
    emitter.apply("log", totals, totals)
    emitter.apply("add", out._replace(shape=maxima.shape, strides=maxima.strides), totals, maxima, p=1)


# ---- Softmax


def _with_axis_last(emitter: Emitter, axis: int, out: View, *operands: View) -> list[View]:
    """Return ``out`` and the operands, contiguous and with this axis last. Only the operands may be copied for that."""
    require(out.shape and out.dtype == th.float32)
    axis %= len(out.shape)
    order = [other for other in range(len(out.shape)) if other != axis] + [axis]
    out = permuted(out, order)
    require(is_contiguous(out))
    return [out, *(emitter.contiguous(permuted(operand, order)) for operand in operands)]


def _softmax(is_log: bool, emitter: Emitter, out: View, logits: View, axis: int, half_to_float: bool) -> None:
    out, logits = _with_axis_last(emitter, axis, out, logits)
    scratch = new_view(out.shape)
    outputs = [scratch, out] if is_log else [out, scratch]  # The probabilities, and their logarithms.
    width = logits.shape[-1]
    emitter.emit(axes.softmax, outputs, logits, numel(logits) // width, width, int(is_log))


def _softmax_backward(
    is_log: bool, emitter: Emitter, out: View, grads: View, outputs: View, axis: int, input_dtype: th.dtype
) -> None:
    out, grads, outputs = _with_axis_last(emitter, axis, out, grads, outputs)
    width = outputs.shape[-1]
    emitter.emit(axes.softmax_backward, [out], grads, outputs, numel(outputs) // width, width, int(is_log))


LOWERINGS["_softmax"] = partial(_softmax, False)
LOWERINGS["_log_softmax"] = partial(_softmax, True)
LOWERINGS["_softmax_backward_data"] = partial(_softmax_backward, False)
LOWERINGS["_log_softmax_backward_data"] = partial(_softmax_backward, True)


# ---- Indexing


def _emit_indexing(operation: str, emitter: Emitter, indexed: View, values: View, axis: int, index: View) -> None:
    """Emit ``axes.indexing_kernel(operation)``. ``indexed`` and ``values`` must be contiguous."""
    n_axes = len(index.shape)
    require(n_axes > 0 and index.dtype == th.int64 and index.shape == values.shape and len(indexed.shape) == n_axes)
    axis %= n_axes
    require(all(indexed.shape[other] == values.shape[other] for other in range(n_axes) if other != axis))
    n_outer, n_indices, n_inner = _sizes_around(index.shape, axis)

    # The kernel takes one stride for all the axes on each side. If a side has several, they must be contiguous.
    if axis > 1 or axis < n_axes - 2:
        index = emitter.converted(index, dense_strides(index.shape), th.int64)
    outer_stride = index.strides[axis - 1] if n_outer > 1 else 0
    inner_stride = index.strides[-1] if n_inner > 1 else 0

    strides = (outer_stride, index.strides[axis], inner_stride)
    arguments = [indexed, values, index, *strides, n_outer, n_indices, n_inner, indexed.shape[axis]]
    reads = [indexed.storage, values.storage, index.storage]
    written = values if operation == "gather" else indexed
    emitter.instructions.append(Instruction(axes.indexing_kernel(operation), arguments, reads, [written.storage]))


@lowers("gather")
def _gather(emitter: Emitter, out: View, a: View, axis: int, index: View, sparse_grad: bool = False) -> None:
    require(is_contiguous(out))
    _emit_indexing("gather", emitter, emitter.contiguous(a), out, axis, index)


def _scatter(operation: str, emitter: Emitter, out: View, a: View, axis: int, index: View, source: Operand) -> None:
    require(out.dtype == th.float32 and is_contiguous(out))
    if not isinstance(source, View):
        source = as_view(source, th.float32)._replace(shape=index.shape, strides=(0,) * len(index.shape))
    if out != a:
        emitter.copy(out, a)
    _emit_indexing(operation, emitter, out, emitter.contiguous(source), axis, index)


LOWERINGS["scatter"] = partial(_scatter, "scatter")
LOWERINGS["scatter_add"] = partial(_scatter, "scatter_add")


# ---- Random draws. They stay with torch's generator, so that a seed gives the same numbers on both backends.


@lowers("normal")
def _normal(emitter: Emitter, out: View, target: View, mean: float = 0.0, std: float = 1.0) -> None:
    """Lower the in-place ``normal_``. The tensor's method is a far shorter way to the generator than the operator."""
    require(target == out and not isinstance(mean, View))
    emitter.instructions.append(Instruction(th.Tensor.normal_, [out, mean, std], reads=[], writes=[out.storage]))


@lowers("multinomial")
def _multinomial(emitter: Emitter, out: View, probabilities: View, n_samples: int, replacement: bool = False) -> None:
    """Lower the draw of one sample for each row. Torch spends far longer on checking the probabilities than on that."""
    require(n_samples == 1 and len(probabilities.shape) == 2)
    require(probabilities.dtype == th.float32 and is_contiguous(probabilities))
    noise = new_view(probabilities.shape)
    emitter.instructions.append(Instruction(th.Tensor.exponential_, [noise], reads=[], writes=[noise.storage]))
    emitter.emit(axes.sample_categories, [out], probabilities, noise, *probabilities.shape)
