"""Kernels that work element by element: copies between layouts and types, and formulas such as activations.

The C library's ``exp``, ``log``, ``tanh`` and ``erf`` do not vectorise, so this module has approximations that do.
They are exact to about a millionth.
"""

# Numba converts freely between number types, and mypy does not.
# mypy: disable-error-code="arg-type, assignment, dict-item, operator, return-value"

import math
from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch as th
from numba import types

from sb3_ext.fused.kernels.base import OK, Kernel, Pointer, as_double, f32, pointer_cast
from sb3_ext.utils.jit import elementwise_kernel

# The dtypes that kernels can copy.
NUMBA_TYPES = {
    th.float32: types.float32,
    th.float64: types.float64,
    th.int64: types.int64,
    th.int32: types.int32,
    th.int8: types.int8,
    th.uint8: types.uint8,
    th.bool: types.uint8,
}
# One element of a result, from one element of each of the tensors `a`, `b` and `c`, and the constants `p` and `q`.
Formula = Callable[[float, float, float, float, float], float]

_ZERO = f32(0)
_HALF = f32(0.5)
_ONE = f32(1)
_TWO = f32(2)
_LOG2_E = f32(math.log2(math.e))

# The layout of a float32.
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
ALL_BUT_SIGN_BIT = 0x7FFFFFFF
_SQRT_HALF_BITS = 0x3F3504F3

_EXP_UNDERFLOW = f32(-104)  # Below this, exp(x) is less than the least denormal float32.
_EXP_OVERFLOW = f32(88.7)  # Just above this, exp(x) exceeds the largest float32.


@elementwise_kernel
def _is_true(value: float) -> int:
    return np.uint8(value != 0)


@cache
def copy_kernel(target_dtype: th.dtype, source_dtype: th.dtype) -> Kernel:
    """Make the kernel that copies a tensor with three axes, and converts its dtype. Strides count elements."""
    target_pointer = pointer_cast(NUMBA_TYPES[target_dtype])
    source_pointer = pointer_cast(NUMBA_TYPES[source_dtype])
    convert = _is_true if target_dtype == th.bool else NUMBA_TYPES[target_dtype]

    def copy(args: Pointer) -> int:
        target = target_pointer(args[0])
        target_outer_stride = args[1]
        target_middle_stride = args[2]
        target_inner_stride = args[3]
        source = source_pointer(args[4])
        source_outer_stride = args[5]
        source_middle_stride = args[6]
        source_inner_stride = args[7]
        n_outer = args[8]
        n_middle = args[9]
        n_inner = args[10]

        for i in range(n_outer):
            for j in range(n_middle):
                target_start = i * target_outer_stride + j * target_middle_stride
                source_start = i * source_outer_stride + j * source_middle_stride
                # The first two cases, a contiguous copy and a fill, are set apart so that they vectorise.
                if target_inner_stride == 1 and source_inner_stride == 1:
                    for k in range(n_inner):
                        target[target_start + k] = convert(source[source_start + k])
                elif target_inner_stride == 1 and source_inner_stride == 0:
                    value = convert(source[source_start])
                    for k in range(n_inner):
                        target[target_start + k] = value
                else:
                    for k in range(n_inner):
                        value = convert(source[source_start + k * source_inner_stride])
                        target[target_start + k * target_inner_stride] = value
        return OK

    return Kernel(copy, f"copy_{source_dtype}_to_{target_dtype}".replace("torch.", ""))


@cache
def formula_kernel(name: str, dtype: th.dtype, in_place: bool) -> Kernel:
    """Make the kernel that applies ``FORMULAS[name]`` to contiguous tensors of one size.

    :param in_place: Whether the result overwrites ``a``. That needs a kernel of its own, because a loop over two
        pointers that turn out to be equal would not run vectorised.
    """
    formula = numba.njit(inline="always")(FORMULAS[name])
    float_type = NUMBA_TYPES[dtype]
    pointer = pointer_cast(float_type)

    def apply(args: Pointer) -> int:
        out = pointer(args[0])
        a = out if in_place else pointer(args[1])
        b = pointer(args[2])
        c = pointer(args[3])
        size = args[4]
        p = float_type(as_double(args[5]))
        q = float_type(as_double(args[6]))

        for i in range(size):
            out[i] = formula(a[i], b[i], c[i], p, q)
        return OK

    suffix = "_in_place" if in_place else ""
    return Kernel(apply, f"{name}_{float_type}{suffix}")


@elementwise_kernel
def exp(x: float) -> float:
    """Approximate ``e^x`` in float32, as ``2^n * e^r`` with a whole ``n`` and a Taylor series for the small ``r``."""
    underflows = x < _EXP_UNDERFLOW
    if underflows:
        bounded = _ZERO
    elif x > _EXP_OVERFLOW:
        bounded = _EXP_OVERFLOW
    else:
        bounded = x
    power = _LOG2_E * bounded
    n = np.int32(np.floor(power + _HALF))
    r = (power - f32(n)) * f32(math.log(2))
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = _ONE + r * (_ONE + r * (_HALF + r * (f32(1 / 6) + r * series)))

    # Multiply by 2^n in two factors, since 2^128 is no float32.
    half_n = np.int32(n >> 1)
    result = series * np.int32((half_n + _EXPONENT_BIAS) << _MANTISSA_BITS).view(f32)
    second_factor = np.int32((n - half_n + _EXPONENT_BIAS) << _MANTISSA_BITS).view(f32)
    # The detour through the bits stops the compiler from multiplying the two factors first, which could overflow.
    result = np.int32(f32(result).view(np.int32) & ALL_BUT_SIGN_BIT).view(f32) * second_factor

    if underflows:
        result = _ZERO
    elif x > _EXP_OVERFLOW:
        result = f32(np.inf)
    elif x != x:  # NaN
        result = x
    return result


@elementwise_kernel
def log(x: float) -> float:
    """Approximate ``ln(x)`` in float32, by writing ``x = 2^n * factor`` with a factor between sqrt(1/2) and sqrt(2)."""
    is_tiny = x < f32(1e-30)  # A denormal number has no usable exponent, so it is scaled up by 2^64 first.
    bits = f32(x * f32(2.0**64) if is_tiny else x).view(np.int32)
    n = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS)
    factor = np.int32(bits - (n << _MANTISSA_BITS)).view(f32)

    # ln(factor) = 2 * artanh(s), by its Taylor series.
    s = (factor - _ONE) / (factor + _ONE)
    series = _ONE + s * s * (f32(1 / 3) + s * s * (f32(1 / 5) + s * s * (f32(1 / 7) + s * s * f32(1 / 9))))
    exponent = f32(n) - (f32(64) if is_tiny else _ZERO)
    result = exponent * f32(math.log(2)) + _TWO * s * series

    if x == _ZERO:
        result = f32(-np.inf)
    elif x < _ZERO:
        result = f32(np.nan)
    elif not x < f32(np.inf):  # Infinity or NaN
        result = x
    return result


@elementwise_kernel
def _tanh(x: float) -> float:
    """Approximate ``tanh(x)``. Below 0.3 the formula with ``exp`` loses digits, so a Taylor series takes over."""
    s = x * x
    series = x * (_ONE + s * (f32(-1 / 3) + s * (f32(2 / 15) + s * (f32(-17 / 315) + s * f32(62 / 2835)))))
    return series if s < f32(0.09) else _ONE - _TWO / (exp(_TWO * x) + _ONE)


@elementwise_kernel
def _sigmoid(x: float) -> float:
    return _ONE / (_ONE + exp(-x))


@elementwise_kernel
def _normal_cdf(x: float) -> float:
    """Approximate the standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf."""
    t = _ONE / (_ONE + f32(0.3275911 / math.sqrt(2)) * abs(x))
    series = f32(1.421413741) + t * (f32(-1.453152027) + t * f32(1.061405429))
    tail = _HALF * t * (f32(0.254829592) + t * (f32(-0.284496736) + t * series)) * exp(-_HALF * x * x)
    return tail if x < _ZERO else _ONE - tail


def _clamp(a: float, b: float, c: float, low: float, high: float) -> float:
    if a < low:
        return low
    return high if a > high else a


def _huber_backward(value: float, target: float, grad: float, delta: float, q: float) -> float:
    if value - target < -delta:
        slope = -delta
    elif value - target > delta:
        slope = delta
    else:
        slope = value - target
    return grad * slope


# Comparisons are written so that a NaN passes through, as in torch. `a != a` is the test for NaN.
FORMULAS_FOR_ANY_FLOAT: dict[str, Formula] = {
    "affine": lambda a, b, c, p, q: a * p + q,
    "add": lambda a, b, c, p, q: a + p * b,
    "mul": lambda a, b, c, p, q: a * b,
    "div": lambda a, b, c, p, q: a / b,
    "div_by_number": lambda a, b, c, p, q: a / p,
    "addcmul": lambda a, b, c, p, q: a + p * b * c,
    "weighted_sum": lambda a, b, c, p, q: p * a + q * b,
    "clamp": _clamp,
    "maximum": lambda a, b, c, p, q: a if a > b or a != a else b,
    "minimum": lambda a, b, c, p, q: a if a < b or a != a else b,
    "where": lambda a, b, c, p, q: a if c else b,
    "less": lambda a, b, c, p, q: p if a < b else q,
    "at_most": lambda a, b, c, p, q: p if a <= b else q,
    "equal": lambda a, b, c, p, q: p if a == b else q,
    "abs": lambda a, b, c, p, q: abs(a),
    "sqrt": lambda a, b, c, p, q: np.sqrt(a),
}
_FORMULAS_FOR_FLOAT32: dict[str, Formula] = {
    "sign": lambda a, b, c, p, q: f32(a > _ZERO) - f32(a < _ZERO),
    "exp": lambda a, b, c, p, q: exp(a),
    "log": lambda a, b, c, p, q: log(a),
    "xlogy": lambda a, b, c, p, q: _ZERO if a == _ZERO and b == b else a * log(b),
    # Losses: `a` is the value, `b` the target, and `c` the gradient of the loss.
    "mse": lambda a, b, c, p, q: (a - b) * (a - b),
    "mse_backward": lambda a, b, c, p, q: p * (a - b) * c,
    "huber": lambda a, b, c, p, q: _HALF * (a - b) * (a - b) if abs(a - b) < p else p * (abs(a - b) - _HALF * p),
    "huber_backward": _huber_backward,
    # Activations.
    "tanh": lambda a, b, c, p, q: _tanh(a),
    "sigmoid": lambda a, b, c, p, q: _sigmoid(a),
    "silu": lambda a, b, c, p, q: a * _sigmoid(a),
    "gelu": lambda a, b, c, p, q: a * _normal_cdf(a),
    "elu": lambda a, b, c, p, q: q * a if a > _ZERO else p * (exp(a) - _ONE),
    "leaky_relu": lambda a, b, c, p, q: a if b > _ZERO else p * a,  # It also serves the backward pass.
    # Their backward passes: `a` is the gradient. `b` is the output for tanh and sigmoid, and otherwise the input.
    "threshold_backward": lambda a, b, c, p, q: _ZERO if b <= p else a,
    "tanh_backward": lambda a, b, c, p, q: a * (_ONE - b * b),
    "sigmoid_backward": lambda a, b, c, p, q: a * (_ONE - b) * b,
    "silu_backward": lambda a, b, c, p, q: a * _sigmoid(b) * (_ONE + b * (_ONE - _sigmoid(b))),
    "gelu_backward": lambda a, b, c, p, q: a * (_normal_cdf(b) + b * exp(-_HALF * b * b) * f32((2 * math.pi) ** -0.5)),
    "elu_backward": lambda a, b, c, p, q: q * a if b > _ZERO else p * a * exp(b),
}
FORMULAS = FORMULAS_FOR_ANY_FLOAT | _FORMULAS_FOR_FLOAT32
