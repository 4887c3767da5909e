"""Lowerings of the operators that work element by element.

Each names one of ``kernels.pointwise.FORMULAS``, which shows what the constants ``p`` and ``q`` mean for it.
"""

import math
from functools import partial

import torch as th

from sb3_ext.fused.instructions import Emitter, require
from sb3_ext.fused.lowering.registry import LOWERINGS, Operand, lowers
from sb3_ext.fused.tracing import View

# ATen's codes for a loss's `reduction`.
_REDUCTION_NONE = 0
_REDUCTION_MEAN = 1

# These operators have a formula of the same name, which takes the same operands.
_NAMED_AS_THEIR_FORMULA = (
    *("abs", "sqrt", "sign", "exp", "log", "xlogy", "maximum", "minimum"),
    *("tanh", "sigmoid", "silu", "tanh_backward", "sigmoid_backward", "silu_backward"),
)


def _apply_formula(formula: str, emitter: Emitter, out: View, *operands: Operand) -> None:
    emitter.apply(formula, out, *operands)


LOWERINGS.update({name: partial(_apply_formula, name) for name in _NAMED_AS_THEIR_FORMULA})
LOWERINGS["sgn"] = LOWERINGS["sign"]


# ---- Arithmetic


@lowers("add")
def _add(emitter: Emitter, out: View, a: Operand, b: Operand, alpha: float = 1) -> None:
    if isinstance(b, View):
        emitter.apply("add", out, a, b, p=alpha)
    else:
        emitter.apply("affine", out, a, p=1, q=alpha * b)


@lowers("sub")
def _sub(emitter: Emitter, out: View, a: Operand, b: Operand, alpha: float = 1) -> None:
    _add(emitter, out, a, b, -alpha)


@lowers("rsub")
def _rsub(emitter: Emitter, out: View, a: Operand, b: Operand, alpha: float = 1) -> None:
    _add(emitter, out, b, a, -alpha)


@lowers("mul", "bitwise_and")
def _mul(emitter: Emitter, out: View, a: Operand, b: Operand) -> None:
    if isinstance(b, View):
        emitter.apply("mul", out, a, b)
    else:
        emitter.apply("affine", out, a, p=b, q=-0.0)  # Adding +0.0 would lose the sign of a zero.


@lowers("neg")
def _neg(emitter: Emitter, out: View, a: View) -> None:
    _mul(emitter, out, a, -1)


@lowers("div")
def _div(emitter: Emitter, out: View, a: Operand, b: Operand, rounding_mode: str | None = None) -> None:
    require(rounding_mode is None)
    if isinstance(a, View) and not isinstance(b, View):
        # Multiplying by the reciprocal would round differently from torch: 41 * (1 / 41) is below 1.
        emitter.apply("div_by_number", out, a, p=b)
    else:
        emitter.apply("div", out, a, b)


@lowers("reciprocal")
def _reciprocal(emitter: Emitter, out: View, a: View) -> None:
    _div(emitter, out, 1, a)


@lowers("pow")
def _pow(emitter: Emitter, out: View, a: Operand, exponent: Operand) -> None:
    require(isinstance(a, View) and not isinstance(exponent, View) and exponent in (1, 2))
    factor = a if exponent == 2 else 1
    _mul(emitter, out, a, factor)


@lowers("addcmul")
def _addcmul(emitter: Emitter, out: View, a: View, b: View, c: View, value: float = 1) -> None:
    emitter.apply("addcmul", out, a, b, c, p=value)


@lowers("lerp")
def _lerp(emitter: Emitter, out: View, a: View, b: View, weight: float) -> None:
    require(not isinstance(weight, View))
    emitter.apply("weighted_sum", out, a, b, p=1 - weight, q=weight)


@lowers("clamp", "clamp_min")
def _clamp(emitter: Emitter, out: View, a: View, low: float | None = None, high: float | None = None) -> None:
    low = -math.inf if low is None else low
    high = math.inf if high is None else high
    require(not isinstance(low, View) and not isinstance(high, View) and low <= high)
    emitter.apply("clamp", out, a, p=low, q=high)


# ---- Comparisons and masks. They are computed on floats, with 1 for true and 0 for false.


@lowers("lt")
def _less(emitter: Emitter, out: View, a: Operand, b: Operand) -> None:
    emitter.apply("less", out, a, b, p=1, q=0)


@lowers("gt")
def _greater(emitter: Emitter, out: View, a: Operand, b: Operand) -> None:
    emitter.apply("less", out, b, a, p=1, q=0)


@lowers("le")
def _less_or_equal(emitter: Emitter, out: View, a: Operand, b: Operand) -> None:
    emitter.apply("at_most", out, a, b, p=1, q=0)


@lowers("ge")
def _greater_or_equal(emitter: Emitter, out: View, a: Operand, b: Operand) -> None:
    emitter.apply("at_most", out, b, a, p=1, q=0)


@lowers("eq")
def _equal(emitter: Emitter, out: View, a: Operand, b: Operand) -> None:
    emitter.apply("equal", out, a, b, p=1, q=0)


@lowers("ne")
def _not_equal(emitter: Emitter, out: View, a: Operand, b: Operand) -> None:
    emitter.apply("equal", out, a, b, p=0, q=1)


@lowers("bitwise_not")
def _not(emitter: Emitter, out: View, a: View) -> None:
    _equal(emitter, out, a, 0)


@lowers("bitwise_or")
def _or(emitter: Emitter, out: View, a: View, b: Operand) -> None:
    emitter.apply("maximum", out, a, b)


@lowers("logical_and")
def _logical_and(emitter: Emitter, out: View, a: View, b: View) -> None:
    require(a.dtype == b.dtype == th.bool)
    emitter.apply("mul", out, a, b)


@lowers("where")
def _where(emitter: Emitter, out: View, condition: View, a: Operand, b: Operand) -> None:
    emitter.apply("where", out, a, b, condition)


@lowers("masked_fill")
def _masked_fill(emitter: Emitter, out: View, a: View, mask: View, value: Operand) -> None:
    emitter.apply("where", out, value, a, mask)


# ---- Activations


@lowers("relu")
def _relu(emitter: Emitter, out: View, a: View) -> None:
    emitter.apply("clamp", out, a, p=0, q=math.inf)
    emitter.relu_results.add(out.storage)


@lowers("threshold_backward")
def _relu_backward(emitter: Emitter, out: View, grads: View, a: View, threshold: float) -> None:
    emitter.apply("threshold_backward", out, grads, a, p=threshold)
    emitter.relu_results.add(out.storage)


@lowers("hardtanh")
def _hardtanh(emitter: Emitter, out: View, a: View, low: float = -1, high: float = 1) -> None:
    _clamp(emitter, out, a, low, high)


@lowers("leaky_relu")
def _leaky_relu(emitter: Emitter, out: View, a: View, slope: float = 0.01) -> None:
    emitter.apply("leaky_relu", out, a, a, p=slope)


@lowers("leaky_relu_backward")
def _leaky_relu_backward(emitter: Emitter, out: View, grads: View, a: View, slope: float, is_result: bool) -> None:
    emitter.apply("leaky_relu", out, grads, a, p=slope)


@lowers("elu")
def _elu(emitter: Emitter, out: View, a: View, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> None:
    require(input_scale == 1)
    emitter.apply("elu", out, a, p=alpha * scale, q=scale)


@lowers("elu_backward")
def _elu_backward(
    emitter: Emitter, out: View, grads: View, alpha: float, scale: float, input_scale: float, is_result: bool, a: View
) -> None:
    require(input_scale == 1 and not is_result)  # After an in-place ELU, `a` is its output and not its input.
    emitter.apply("elu_backward", out, grads, a, p=alpha * scale, q=scale)


@lowers("gelu")
def _gelu(emitter: Emitter, out: View, a: View, approximate: str = "none") -> None:
    require(approximate == "none")
    emitter.apply("gelu", out, a)


@lowers("gelu_backward")
def _gelu_backward(emitter: Emitter, out: View, grads: View, a: View, approximate: str = "none") -> None:
    require(approximate == "none")
    emitter.apply("gelu_backward", out, grads, a)


# ---- Losses, without a reduction


@lowers("mse_loss")
def _mse(emitter: Emitter, out: View, values: View, targets: View, reduction: int = _REDUCTION_MEAN) -> None:
    require(reduction == _REDUCTION_NONE)
    emitter.apply("mse", out, values, targets)


@lowers("mse_loss_backward")
def _mse_backward(emitter: Emitter, out: View, grads: View, values: View, targets: View, reduction: int) -> None:
    require(reduction == _REDUCTION_NONE)
    emitter.apply("mse_backward", out, values, targets, grads, p=2)


@lowers("huber_loss")
def _huber(
    emitter: Emitter, out: View, values: View, targets: View, reduction: int = _REDUCTION_MEAN, delta: float = 1
) -> None:
    require(reduction == _REDUCTION_NONE)
    emitter.apply("huber", out, values, targets, p=delta)


@lowers("huber_loss_backward")
def _huber_backward(
    emitter: Emitter, out: View, grads: View, values: View, targets: View, reduction: int, delta: float
) -> None:
    require(reduction == _REDUCTION_NONE)
    emitter.apply("huber_backward", out, values, targets, grads, p=delta)
