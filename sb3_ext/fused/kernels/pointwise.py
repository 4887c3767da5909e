"""Copies between layouts and types, and formulas that are applied entry by entry."""

# Numba's numbers convert freely, as those of mypy do not.
# mypy: disable-error-code="arg-type, assignment, dict-item, operator, return-value"

import math
from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch as th
from numba import types

from sb3_ext.fused.kernels.rows import Kernel, Pointer, f32, number, pointer_of
from sb3_ext.utils.jit import kernel

TYPES = {
    th.float32: types.float32,
    th.float64: types.float64,
    th.int64: types.int64,
    th.int32: types.int32,
    th.int8: types.int8,
    th.uint8: types.uint8,
    th.bool: types.uint8,
}
Formula = Callable[[float, float, float, float, float], float]
_LOG2_E, _ZERO, _HALF, _ONE, _TWO = map(f32, (math.log2(math.e), 0, 0.5, 1, 2))


@kernel
def _is_true(value: float) -> int:
    return np.uint8(value != 0)


@cache
def copy(target: th.dtype, source: th.dtype) -> Kernel:
    """The row: the target and its three strides, the same of the source, and three sizes."""
    target_at, source_at = pointer_of(TYPES[target]), pointer_of(TYPES[source])
    cast = _is_true if target == th.bool else TYPES[target]

    def run(row: Pointer) -> int:
        to, of, to_step, of_step, count = target_at(row[0]), source_at(row[4]), row[3], row[7], row[10]
        for i in range(row[8]):
            for j in range(row[9]):
                at, start = i * row[1] + j * row[2], i * row[5] + j * row[6]
                if to_step == 1 and of_step == 1:
                    for k in range(count):
                        to[at + k] = cast(of[start + k])
                elif to_step == 1 and of_step == 0:
                    value = cast(of[start])
                    for k in range(count):
                        to[at + k] = value
                else:
                    for k in range(count):
                        to[at + k * to_step] = cast(of[start + k * of_step])
        return 0

    return Kernel(run, f"copy_{source}_to_{target}".replace("torch.", ""))


@cache
def applying(name: str, dtype: th.dtype, in_place: bool) -> Kernel:
    """The row: the results, the operands ``a``, ``b`` and ``c``, their common size, and the numbers ``p`` and ``q``."""
    formula, kind = numba.njit(inline="always")(FORMULAS[name]), TYPES[dtype]
    at = pointer_of(kind)

    def run(row: Pointer) -> int:
        out, b, c, p, q = at(row[0]), at(row[2]), at(row[3]), kind(number(row[5])), kind(number(row[6]))
        a = out if in_place else at(row[1])  # A loop over two equal pointers would not run vectorised.
        for i in range(row[4]):
            out[i] = formula(a[i], b[i], c[i], p, q)
        return 0

    return Kernel(run, f"{name}_{kind}{'_in_place' * in_place}")


# The C library's functions do not vectorise. These do, and are exact to about a millionth.


@kernel
def exp(x: float) -> float:
    is_zero = x < f32(-104)  # Below the least denormal number.
    power = _LOG2_E * (_ZERO if is_zero else f32(88.7) if x > f32(88.7) else x)
    whole = np.int32(np.floor(power + _HALF))
    r = (power - f32(whole)) * f32(math.log(2))
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = _ONE + r * (_ONE + r * (_HALF + r * (f32(1 / 6) + r * series)))
    half = np.int32(whole >> 1)  # In two factors, since 2^128 is no float32.
    result = series * np.int32((half + 127) << 23).view(f32)
    rest = np.int32((whole - half + 127) << 23).view(f32)
    # Through its bits, or the compiler could multiply the two factors first, and overflow.
    result = np.int32(f32(result).view(np.int32) & 0x7FFFFFFF).view(f32) * rest
    return _ZERO if is_zero else f32(np.inf) if x > f32(88.7) else result if x == x else x


@kernel
def log(x: float) -> float:
    is_tiny = x < f32(1e-30)
    bits = f32(x * f32(2.0**64) if is_tiny else x).view(np.int32)
    whole = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # Leaves a factor between the roots of 1/2 and 2.
    factor = np.int32(bits - (whole << 23)).view(f32)
    s = (factor - _ONE) / (factor + _ONE)
    series = _ONE + s * s * (f32(1 / 3) + s * s * (f32(1 / 5) + s * s * (f32(1 / 7) + s * s * f32(1 / 9))))
    result = (f32(whole) - (f32(64) if is_tiny else _ZERO)) * f32(math.log(2)) + _TWO * s * series
    return f32(-np.inf) if x == _ZERO else f32(np.nan) if x < _ZERO else result if x < f32(np.inf) else x


@kernel
def _tanh(x: float) -> float:
    s = x * x
    series = x * (_ONE + s * (f32(-1 / 3) + s * (f32(2 / 15) + s * (f32(-17 / 315) + s * f32(62 / 2835)))))
    return series if s < f32(0.09) else _ONE - _TWO / (exp(_TWO * x) + _ONE)


@kernel
def _sigmoid(x: float) -> float:
    return _ONE / (_ONE + exp(-x))


@kernel
def _normal_cdf(x: float) -> float:
    """Abramowitz and Stegun, 7.1.26."""
    t = _ONE / (_ONE + f32(0.3275911 / math.sqrt(2)) * abs(x))
    series = f32(1.421413741) + t * (f32(-1.453152027) + t * f32(1.061405429))
    tail = _HALF * t * (f32(0.254829592) + t * (f32(-0.284496736) + t * series)) * exp(-_HALF * x * x)
    return tail if x < _ZERO else _ONE - tail


# Those up to `sqrt` also serve float64. Comparisons are written so that a NaN passes through, as in torch.
FORMULAS: dict[str, Formula] = {
    "affine": lambda a, b, c, p, q: a * p + q,
    "add": lambda a, b, c, p, q: a + p * b,
    "mul": lambda a, b, c, p, q: a * b,
    "div": lambda a, b, c, p, q: a / b,
    "div_by_number": lambda a, b, c, p, q: a / p,
    "addcmul": lambda a, b, c, p, q: a + p * b * c,
    "mix": lambda a, b, c, p, q: p * a + q * b,
    "clamp": lambda a, b, c, p, q: p if a < p else q if a > q else a,
    "maximum": lambda a, b, c, p, q: a if a > b or a != a else b,
    "minimum": lambda a, b, c, p, q: a if a < b or a != a else b,
    "where": lambda a, b, c, p, q: a if c else b,
    "less": lambda a, b, c, p, q: p if a < b else q,
    "at_most": lambda a, b, c, p, q: p if a <= b else q,
    "equal": lambda a, b, c, p, q: p if a == b else q,
    "abs": lambda a, b, c, p, q: abs(a),
    "sqrt": lambda a, b, c, p, q: np.sqrt(a),
    "sign": lambda a, b, c, p, q: f32(a > _ZERO) - f32(a < _ZERO),
    "difference_times": lambda a, b, c, p, q: p * (a - b) * c,
    "squared_error": lambda a, b, c, p, q: (a - b) * (a - b),
    "huber": lambda a, b, c, p, q: _HALF * (a - b) * (a - b) if abs(a - b) < p else p * (abs(a - b) - _HALF * p),
    "huber_back": lambda a, b, c, p, q: c * (-p if a - b < -p else p if a - b > p else a - b),
    "exp": lambda a, b, c, p, q: exp(a),
    "log": lambda a, b, c, p, q: log(a),
    "xlogy": lambda a, b, c, p, q: _ZERO if a == _ZERO and b == b else a * log(b),
    "tanh": lambda a, b, c, p, q: _tanh(a),
    "sigmoid": lambda a, b, c, p, q: _sigmoid(a),
    "silu": lambda a, b, c, p, q: a * _sigmoid(a),
    "gelu": lambda a, b, c, p, q: a * _normal_cdf(a),
    "elu": lambda a, b, c, p, q: q * a if a > _ZERO else p * (exp(a) - _ONE),
    "leaky": lambda a, b, c, p, q: a if b > _ZERO else p * a,
    # With the gradient as `a`.
    "threshold_back": lambda a, b, c, p, q: _ZERO if b <= p else a,
    "tanh_back": lambda a, b, c, p, q: a * (_ONE - b * b),
    "sigmoid_back": lambda a, b, c, p, q: a * (_ONE - b) * b,
    "silu_back": lambda a, b, c, p, q: a * _sigmoid(b) * (_ONE + b * (_ONE - _sigmoid(b))),
    "gelu_back": lambda a, b, c, p, q: a * (_normal_cdf(b) + b * exp(-_HALF * b * b) * f32((2 * math.pi) ** -0.5)),
    "elu_back": lambda a, b, c, p, q: q * a if b > _ZERO else p * a * exp(b),
}
ANY_FLOAT = set(list(FORMULAS)[: list(FORMULAS).index("sqrt") + 1])
