"""ATen's operators as rows for our kernels. Each function takes the rows, the results, and the operator's arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch as th

from sb3_ext.fused import products
from sb3_ext.fused.kernels import axes
from sb3_ext.fused.rows import Row, Rows, expanded, is_contiguous, permuted, require, size_of, sliced, with_axis
from sb3_ext.fused.tracing import View

Operand: TypeAlias = View | float
Results: TypeAlias = tuple[View, ...]
Function = TypeVar("Function", bound=Callable[..., None])
LOWERINGS: dict[str, Callable[..., None]] = {"mm": products.mm, "addmm": products.addmm, "mv": products.mv}
LOWERINGS |= {"convolution": products.convolve, "convolution_backward": products.convolve_back}


def _lowers(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


# ---- Copies. The keywords say what the result looks like, which is known.


def _fill(value: float, rows: Rows, out: View, *_: object, **__: object) -> None:
    rows.copy(out, value)


@_lowers("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
def _empty(rows: Rows, out: View, *_: object, **__: object) -> None:
    pass


@_lowers("clone", "_to_copy")
def _clone(rows: Rows, out: View, source: View, **_: object) -> None:
    rows.copy(out, source)


@_lowers("copy", "fill")
def _copy(rows: Rows, out: View, _: View, source: Operand, non_blocking: bool = False) -> None:
    require(not isinstance(source, View) or source.memory is not out.memory)
    rows.copy(out, source)


@_lowers("cat")
def _cat(rows: Rows, out: View, parts: Sequence[View], axis: int = 0) -> None:
    start = 0
    for part in filter(size_of, parts):
        rows.copy(sliced(out, axis, start, part.shape[axis]), part)
        start += part.shape[axis]


@_lowers("stack")
def _stack(rows: Rows, out: View, parts: Sequence[View], axis: int = 0) -> None:
    _cat(rows, out, [with_axis(part, axis % len(out.shape)) for part in parts], axis)


@_lowers("slice_backward")
def _slice_backward(rows: Rows, out: View, grads: View, _: object, axis: int, start: int, end: int, step: int) -> None:
    rows.copy(out, 0)
    rows.copy(sliced(out, axis, slice(start, end).indices(out.shape[axis])[0], grads.shape[axis], step), grads)


@_lowers("select_backward")
def _select_backward(rows: Rows, out: View, grads: View, _: object, axis: int, index: int) -> None:
    _slice_backward(rows, out, with_axis(grads, axis % len(out.shape)), _, axis, index, out.shape[axis], 1)


LOWERINGS |= dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), partial(_fill, 0))
LOWERINGS |= dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_fill, 1))

# ---- Entry by entry


def _formula(name: str, rows: Rows, out: View, *operands: Operand) -> None:
    rows.apply(name, out, *operands)


_SAME_NAME = ("abs", "sqrt", "sign", "exp", "log", "xlogy", "tanh", "sigmoid", "silu", "maximum", "minimum")
LOWERINGS |= {name: partial(_formula, name) for name in _SAME_NAME}
LOWERINGS |= {f"{name}_backward": partial(_formula, f"{name}_back") for name in ("tanh", "sigmoid", "silu")}


@_lowers("add")
def _add(rows: Rows, out: View, a: Operand, b: Operand, alpha: float = 1) -> None:
    if isinstance(b, View):
        return rows.apply("add", out, a, b, p=alpha)
    rows.apply("affine", out, a, p=1, q=alpha * b)


@_lowers("mul", "bitwise_and")
def _mul(rows: Rows, out: View, a: Operand, b: Operand) -> None:
    if isinstance(b, View):
        return rows.apply("mul", out, a, b)
    rows.apply("affine", out, a, p=b, q=-0.0)  # Adding +0.0 would lose the sign of a zero.


@_lowers("logical_and")
def _and(rows: Rows, out: View, a: View, b: View) -> None:
    require(a.dtype == b.dtype == th.bool)
    rows.apply("mul", out, a, b)


@_lowers("div")
def _div(rows: Rows, out: View, a: Operand, b: Operand, rounding_mode: str | None = None) -> None:
    require(rounding_mode is None)
    if isinstance(a, View) and not isinstance(b, View):
        # Multiplying by the reciprocal would round otherwise: 41 * (1 / 41) is below 1.
        return rows.apply("div_by_number", out, a, p=b)
    rows.apply("div", out, a, b)


@_lowers("pow")
def _pow(rows: Rows, out: View, a: Operand, power: Operand) -> None:
    require(isinstance(a, View) and not isinstance(power, View) and power in (1, 2))
    _mul(rows, out, a, a if power == 2 else 1)


@_lowers("clamp", "clamp_min")
def _clamp(rows: Rows, out: View, a: View, low: float | None = None, high: float | None = None) -> None:
    p, q = -math.inf if low is None else low, math.inf if high is None else high
    require(not isinstance(p, View) and not isinstance(q, View) and p <= q)
    rows.apply("clamp", out, a, p=p, q=q)


@_lowers("relu")
def _relu(rows: Rows, out: View, a: View) -> None:
    rows.apply("clamp", out, a, p=0, q=math.inf)
    rows.rectified.add(out.memory)


@_lowers("threshold_backward")
def _threshold_backward(rows: Rows, out: View, grads: View, a: View, threshold: float) -> None:
    rows.apply("threshold_back", out, grads, a, p=threshold)
    rows.rectified.add(out.memory)


@_lowers("elu")
def _elu(rows: Rows, out: View, a: View, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> None:
    require(input_scale == 1)
    rows.apply("elu", out, a, p=alpha * scale, q=scale)


@_lowers("elu_backward")
def _elu_backward(
    rows: Rows, out: View, grads: View, alpha: float, scale: float, input_scale: float, is_result: bool, a: View
) -> None:
    require(input_scale == 1 and not is_result)
    rows.apply("elu_back", out, grads, a, p=alpha * scale, q=scale)


def _gelu(name: str, rows: Rows, out: View, *operands: View, approximate: str = "none") -> None:
    require(approximate == "none")
    rows.apply(name, out, *operands)


@_lowers("lerp")
def _lerp(rows: Rows, out: View, a: View, b: View, weight: Operand) -> None:
    require(not isinstance(weight, View))
    rows.apply("mix", out, a, b, p=1 - weight, q=weight)  # type: ignore[operator, arg-type]


def _loss(name: str, n_tensors: int, rows: Rows, out: View, *args: Any) -> None:
    """Torch's losses without a reduction. A backward one has the gradient first."""
    tensors, (reduction, *delta) = args[:n_tensors], args[n_tensors:] or (1,)
    require(reduction == 0)
    rows.apply(name, out, *tensors[-2:], *tensors[:-2], p=delta[0] if delta else 1 if "huber" in name else 2)


LOWERINGS |= {
    "sub": lambda rows, out, a, b, alpha=1: _add(rows, out, a, b, -alpha),
    "rsub": lambda rows, out, a, b, alpha=1: _add(rows, out, b, a, -alpha),
    "neg": lambda rows, out, a: _mul(rows, out, a, -1),
    "reciprocal": lambda rows, out, a: _div(rows, out, 1, a),
    "sgn": LOWERINGS["sign"],
    "addcmul": lambda rows, out, a, b, c, value=1: rows.apply("addcmul", out, a, b, c, p=value),
    "hardtanh": lambda rows, out, a, low=-1, high=1: _clamp(rows, out, a, low, high),
    "where": lambda rows, out, condition, a, b: rows.apply("where", out, a, b, condition),
    "masked_fill": lambda rows, out, a, mask, value: rows.apply("where", out, value, a, mask),
    "lt": lambda rows, out, a, b: rows.apply("less", out, a, b, p=1),
    "gt": lambda rows, out, a, b: rows.apply("less", out, b, a, p=1),
    "le": lambda rows, out, a, b: rows.apply("at_most", out, a, b, p=1),
    "ge": lambda rows, out, a, b: rows.apply("at_most", out, b, a, p=1),
    "eq": lambda rows, out, a, b: rows.apply("equal", out, a, b, p=1),
    "ne": lambda rows, out, a, b: rows.apply("equal", out, a, b, q=1),
    "bitwise_not": lambda rows, out, a: rows.apply("equal", out, a, 0, p=1),
    "bitwise_or": lambda rows, out, a, b: rows.apply("maximum", out, a, b),
    "leaky_relu": lambda rows, out, a, slope=0.01: rows.apply("leaky", out, a, a, p=slope),
    "leaky_relu_backward": lambda rows, out, grads, a, slope, _: rows.apply("leaky", out, grads, a, p=slope),
    "gelu": partial(_gelu, "gelu"),
    "gelu_backward": partial(_gelu, "gelu_back"),
    "mse_loss": partial(_loss, "squared_error", 2),
    "mse_loss_backward": partial(_loss, "difference_times", 3),
    "huber_loss": partial(_loss, "huber", 2),
    "huber_loss_backward": partial(_loss, "huber_back", 3),
}

# ---- Along an axis


def _around(shape: tuple[int, ...], reduced: Sequence[int] | int | None) -> tuple[int, int, int]:
    """The sizes before, along and after some neighbouring axes. None stands for all."""
    listed = [reduced] if isinstance(reduced, int) else reduced or range(len(shape))
    chosen = sorted(axis % len(shape) for axis in listed) if shape else []
    first, end = (chosen[0], chosen[-1] + 1) if chosen else (0, 0)
    require(end - first == len(chosen))
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def _sum(
    averages: bool, rows: Rows, out: View, a: View, reduced: Sequence[int] | int | None = None, *_: object, **__: object
) -> None:
    sizes = _around(a.shape, reduced)
    require(is_contiguous(out) and out.dtype == th.float32)
    rows.add(axes.add_up, 1, out, rows.contiguous(a), *sizes, sizes[1] if averages else 1)


def _extreme(
    sign: int, rows: Rows, out: View | Results, a: View, reduced: Sequence[int] | int | None = None, keeps: bool = False
) -> None:
    require(not isinstance(reduced, View))
    results = (out,) if isinstance(out, View) else out
    require(all(map(is_contiguous, results)))
    given = {result.dtype: result for result in results}
    both = [given.get(dtype) or rows.new(results[0].shape, dtype) for dtype in (th.float32, th.int64)]
    rows.add(axes.extreme, 2, *both, rows.contiguous(a), *_around(a.shape, reduced), sign)


@_lowers("logsumexp")
def _logsumexp(rows: Rows, out: View, a: View, reduced: Sequence[int], keeps: bool = False) -> None:
    before, length, after = _around(a.shape, reduced)
    values = rows.contiguous(a)._replace(shape=(before, length, after), strides=(length * after, after, 1))
    top, shares, total = rows.new((before, 1, after)), rows.new(values.shape), rows.new((before, 1, after))
    require(is_contiguous(out))
    _extreme(1, rows, top, values, 1)
    rows.apply("clamp", top, top, p=-3e38, q=3e38)
    rows.apply("add", shares, values, top, p=-1)
    rows.apply("exp", shares, shares)
    _sum(False, rows, total, shares, 1)
    rows.apply("log", total, total)
    rows.apply("add", out._replace(shape=top.shape, strides=top.strides), total, top, p=1)


def _with_last(rows: Rows, axis: int, out: View, *operands: View) -> list[View]:
    """All with this axis last and contiguous. ``out`` is so already, or the call is left to torch."""
    order = sorted(range(len(out.shape)), key=lambda other: other == axis % len(out.shape))
    require(out.shape and out.dtype == th.float32 and is_contiguous(moved := permuted(out, order)))
    return [moved, *(rows.contiguous(permuted(operand, order)) for operand in operands)]


def _softmax(takes_log: bool, rows: Rows, out: View, a: View, axis: int, half_to_float: bool) -> None:
    out, a = _with_last(rows, axis, out, a)
    results = (rows.new(out.shape), out) if takes_log else (out, rows.new(out.shape))
    rows.add(axes.softmax, 2, *results, a, size_of(a) // a.shape[-1], a.shape[-1], int(takes_log))


def _softmax_backward(takes_log: bool, rows: Rows, out: View, grads: View, a: View, axis: int, _: th.dtype) -> None:
    out, grads, a = _with_last(rows, axis, out, grads, a)
    rows.add(axes.softmax_back, 1, out, grads, a, size_of(a) // a.shape[-1], a.shape[-1], int(takes_log))


@_lowers("native_layer_norm")
def _layer_norm(rows: Rows, out: Results, a: View, shape: Sequence[int], gain: View, bias: View, eps: float) -> None:
    require(gain and bias and is_contiguous(out[0]))
    width = math.prod(shape)
    rows.add(axes.layer_norm, 3, *out, *map(rows.contiguous, (a, gain, bias)), size_of(a) // width, width, float(eps))


@_lowers("native_layer_norm_backward")
def _layer_norm_backward(
    rows: Rows,
    out: Results,
    grads: View,
    a: View,
    shape: Sequence[int],
    mean: View,
    inverse: View,
    gain: View,
    bias: View,
    _: object,
) -> None:
    require(gain and bias)
    results = [given or rows.new(like.shape) for given, like in zip(out, (a, gain, gain), strict=True)]
    require(all(map(is_contiguous, results)))
    operands, width = map(rows.contiguous, (grads, mean, inverse, a, gain)), math.prod(shape)
    rows.add(axes.layer_norm_back, 3, *results, *operands, size_of(a) // width, width)


def _per_column(rows: Rows, value: View | None, default: float, width: int) -> View:
    return rows.contiguous(value or expanded(rows.operand(default, th.float32), (width,)))


def _inverse_deviation(rows: Rows, variance: View, eps: float) -> View:
    rows.apply("affine", result := rows.new(variance.shape), variance, p=1, q=eps)
    rows.apply("sqrt", result, result)
    rows.apply("div", inverse := rows.new(variance.shape), 1, result)
    return inverse


@_lowers("native_batch_norm")
def _batch_norm(
    rows: Rows,
    out: Results,
    a: View,
    gain: View | None,
    bias: View | None,
    running_mean: View,
    running_variance: View,
    trains: bool,
    momentum: float,
    eps: float,
    rectifies: bool = False,
) -> None:
    require(len(a.shape) == 2 and size_of(a) and is_contiguous(out[0]) and running_mean and running_variance)
    require(all(each.dtype == th.float32 and is_contiguous(each) for each in (running_mean, running_variance)))
    a, width = rows.contiguous(a), a.shape[1]
    mean, inverse = out[1:] if trains else (running_mean, _inverse_deviation(rows, running_variance, eps))
    if trains:
        statistics = mean, inverse, running_mean, running_variance
        rows.add(axes.batch_statistics, 4, *statistics, a, *a.shape, float(momentum), float(eps))
    rows.apply("mul", factors := rows.new((width,)), inverse, _per_column(rows, gain, 1.0, width))
    operands = a, mean, factors, _per_column(rows, bias, 0.0, width)
    rows.add(axes.batch_norm, 1, out[0], *operands, *a.shape, 0.0 if rectifies else -math.inf)


@_lowers("native_batch_norm_backward")
def _batch_norm_backward(
    rows: Rows,
    out: Results,
    grads: View,
    a: View,
    gain: View | None,
    running_mean: View,
    running_variance: View,
    mean: View,
    inverse: View,
    trains: bool,
    eps: float,
    _: object,
) -> None:
    require(len(a.shape) == 2 and size_of(a))
    results = [given or rows.new(shape) for given, shape in zip(out, (a.shape, a.shape[1:], a.shape[1:]), strict=True)]
    require(all(map(is_contiguous, results)))
    statistics = (mean, inverse) if trains else (running_mean, _inverse_deviation(rows, running_variance, eps))
    operands = *map(rows.contiguous, (grads, a, *statistics)), _per_column(rows, gain, 1.0, a.shape[1])
    rows.add(axes.batch_norm_back, 3, *results, *operands, *a.shape, int(trains))


def _index(kind: str, rows: Rows, whole: View, part: View, axis: int, index: View) -> None:
    """``whole`` and ``part`` are contiguous."""
    require(
        index.shape and index.dtype == th.int64 and index.shape == part.shape and len(whole.shape) == len(part.shape)
    )
    axis %= len(index.shape)
    sizes, (before, length, after) = _around(index.shape, axis), _around(whole.shape, axis)
    require(whole.shape[:axis] + whole.shape[axis + 1 :] == part.shape[:axis] + part.shape[axis + 1 :])
    if axis > 1 or axis < len(index.shape) - 2:
        index = rows.laid_out(index, rows.new(index.shape).strides, th.int64)
    strides = index.strides[axis - 1] * (before > 1), index.strides[axis], index.strides[-1] * (after > 1)
    rows.add(axes.indexing(kind), 0, whole, part, index, *strides, *sizes, length)
    rows.rows[-1].writes.append((part if kind == "gather" else whole).memory)


@_lowers("gather")
def _gather(rows: Rows, out: View, a: View, axis: int, index: View, sparse_grad: bool = False) -> None:
    require(is_contiguous(out))
    _index("gather", rows, rows.contiguous(a), out, axis, index)


def _scatter(kind: str, rows: Rows, out: View, a: View, axis: int, index: View, source: Operand, **more: str) -> None:
    require(out.dtype == th.float32 and is_contiguous(out) and not more)
    if not isinstance(source, View):
        source = rows.operand(source, th.float32)._replace(shape=index.shape, strides=(0,) * len(index.shape))
    if out != a:
        rows.copy(out, a)
    _index(kind, rows, out, rows.contiguous(source), axis, index)


@_lowers("normal")
def _normal(rows: Rows, out: View, own: View, mean: float = 0.0, std: float = 1.0) -> None:
    """In place. The tensor's method is a far shorter way to torch's generator than the operator."""
    require(own == out and not isinstance(mean, View))
    rows.rows.append(Row(th.Tensor.normal_, [out, mean, std], [], [out.memory]))


@_lowers("multinomial")
def _multinomial(rows: Rows, out: View, chances: View, n_samples: int, replacement: bool = False) -> None:
    """Torch draws one sample by a race of exponential times, and spends far longer on checking the chances."""
    require(n_samples == 1 and len(chances.shape) == 2 and chances.dtype == th.float32 and is_contiguous(chances))
    if not chances.memory.is_made:  # The race takes a NumPy view, which is not safe of a tensor that others hold.
        own = rows.new(chances.shape)
        rows.copy(own, chances)
        chances = own
    times = rows.new(chances.shape)
    rows.rows.append(Row(_race, [chances, times, out], [chances.memory], [times.memory, out.memory]))


def _race(chances: th.Tensor, times: th.Tensor, winners: th.Tensor) -> None:
    if not axes.pick_winners(chances.numpy(), times.exponential_().numpy(), winners.numpy()):
        winners.copy_(th.multinomial(chances, 1))  # For torch's error.


LOWERINGS |= dict.fromkeys(("max", "amax", "argmax"), partial(_extreme, 1))
LOWERINGS |= dict.fromkeys(("min", "amin", "argmin"), partial(_extreme, -1))
LOWERINGS |= {
    "sum": partial(_sum, False),
    "mean": partial(_sum, True),
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
    "_softmax_backward_data": partial(_softmax_backward, False),
    "_log_softmax_backward_data": partial(_softmax_backward, True),
    "scatter": partial(_scatter, "scatter"),
    "scatter_add": partial(_scatter, "scatter_add"),
}
