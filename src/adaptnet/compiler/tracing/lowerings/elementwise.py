"""Arithmetic, comparisons and activation functions.

Each backward function is the gradient times one factor, which the forward pass can then store.
"""

import math
import operator
from functools import partial
from typing import Any

import numpy as np
import torch

from adaptnet.compiler.expression import COMPARISONS, ELEMENTARY_FUNCTIONS
from adaptnet.compiler.graph import BOOL, FLOAT32, FLOAT64, INT, LoweringError
from adaptnet.compiler.polynomials import evaluate_polynomial, fit_polynomial
from adaptnet.compiler.tracing.lowerings.registry import LOWERINGS, register, require_none
from adaptnet.compiler.tracing.values import (
    MAX_INTEGER,
    Operand,
    Value,
    apply_binary,
    create_constant,
    promote_types,
    where,
)

_MAX_UNROLLED_EXPONENT = 16
_FLOAT32_SIXTH = float(np.float32(1 / 6))  # PyTorch's, even in float64
_TAIL_SHIFT, _TAIL_DEGREES = 4, {FLOAT32: 8, FLOAT64: 18}  # for errors of 1e-7 and 1e-14
_GELU_CUBIC, _GELU_SCALE = 0.044715, math.sqrt(2 / math.pi)


def exp(x: Value) -> Value:
    return x.apply("exp")


def log(x: Value) -> Value:
    return x.apply("log")


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


@register("isnan")
def is_nan(x: Value) -> Value:
    return x.differs_from(x)


@register("signbit")
def has_sign_bit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


@register("sigmoid")
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@register("sign", "sgn")
def sign(x: Value) -> Value:
    return (x > 0).cast_to(x.dtype) - (x < 0).cast_to(x.dtype)


@register("maximum", "clamp_min")
def maximum(x: Value, other: Operand) -> Value:
    return where((x < other) | is_nan(other) if isinstance(other, Value) else x < other, other, x)


@register("minimum", "clamp_max")
def minimum(x: Value, other: Operand) -> Value:
    return where((x > other) | is_nan(other) if isinstance(other, Value) else x > other, other, x)


@register("clamp")
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


register("hardtanh")(lambda x, low=-1, high=1: clamp(x, low, high))


def _scale(x: Operand, alpha: float) -> Operand:
    return x if alpha == 1 else x * alpha


def _round_with(function: str, x: Value, decimals: int = 0) -> Value:
    if decimals:
        return _round_with(function, x * 10.0**decimals) / 10.0**decimals
    return x.apply(function) if x.is_float else x


@register("div")
def _divide(x: Value, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "trunc":
        is_float = promote_types(x, other)[0].is_float
        return (x / other if is_float else _divide_exactly(x, other)).apply("trunc")
    return _divide_exactly(x - _compute_remainder("floor", x, other), other).apply("round")


def _divide_exactly(x: Value, other: Operand) -> Value:
    """Divide in float64, which rounds no quotient of two 32-bit numbers to an integer."""
    x, divisor = promote_types(x, other)
    if not x.is_float:
        require_none(divisor.equals(0))
    return x.cast_to(FLOAT64) / divisor.cast_to(FLOAT64)


def _compute_remainder(rounding: str, x: Operand, other: Operand) -> Value:
    x, divisor = promote_types(x, other)
    multiple = _divide_exactly(x, divisor).apply(rounding) * divisor.cast_to(FLOAT64)
    remainder = x.cast_to(FLOAT64) - multiple
    if x.dtype == FLOAT64:  # A quotient that is rounded up to an integer gives the wrong sign.
        direction = sign(divisor if rounding == "floor" else x)
        is_wrapped = remainder * direction < 0
        remainder = where(is_wrapped, remainder + abs(divisor) * direction, remainder)
    return remainder.cast_to(x.dtype)


@register("pow")
def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value) and exponent.node.op == "constant" and not exponent.ndim:
        exponent = exponent.node.attribute.item()
    if isinstance(exponent, Value) or not isinstance(base, Value):
        base, exponent = promote_types(base, exponent)
        if not base.is_float:
            raise LoweringError("it raises an integer to a tensor's power")
        magnitude, half = exp(exponent * log(abs(base))), exponent * 0.5
        signed = where(half.apply("floor").equals(half), magnitude, -magnitude)
        signed = where(exponent.apply("floor").equals(exponent), signed, math.nan)
        return where(exponent.equals(0) | base.equals(1), 1, where(base < 0, signed, magnitude))
    if abs(exponent) == 0.5:
        return sqrt(base) if exponent > 0 else 1 / sqrt(base)
    if exponent % 1:
        return exp(exponent * log(base))
    if abs(exponent) > _MAX_UNROLLED_EXPONENT and base.is_float:
        magnitude = exp(exponent * log(abs(base)))
        return magnitude * sign(base) if exponent % 2 else magnitude
    base, _ = promote_types(base, exponent)
    result = create_constant(base.builder, 1, base.dtype).expand(base.shape)
    for _ in range(abs(int(exponent))):
        result = result * base
    return result if exponent >= 0 else 1 / result


@register("_to_copy")
def _convert(x: Value, dtype: torch.dtype | None = None, **options: Any) -> Value:
    if dtype == torch.int64 and x.is_float:
        require_none(abs(x) >= MAX_INTEGER)
    return x


def _apply_bitwise(op: str, x: Value, *other: Operand) -> Value:
    if any(operand.dtype != BOOL for operand in promote_types(x, *other)):
        raise LoweringError("it has a bitwise operation on integers")
    return LOWERINGS[op](x, *other)


@register("gelu")
def _gelu(x: Value, approximate: str = "none") -> Value:
    return x * _compute_gelu_gate(x, approximate)


def _compute_gelu_gate(x: Value, approximate: str) -> Value:
    if approximate == "tanh":  # ½ + ½ · tanh(u) = σ(2u)
        return sigmoid(x * (2 * _GELU_SCALE + 2 * _GELU_SCALE * _GELU_CUBIC * (x * x)))
    # Φ(−|x|) = exp(−x² / 2) · t · p(t), whose exponential the derivative shares.
    t = _TAIL_SHIFT / (_TAIL_SHIFT + abs(x))
    coefficients = fit_polynomial(_compute_tail_ratio, -0.5, 0.5, _TAIL_DEGREES[x.dtype])
    tail = exp(x * x * -0.5) * (t * evaluate_polynomial(t - 0.5, coefficients))
    return where(x > 0, 1 - tail, tail)


def _compute_tail_ratio(centered_t: float) -> float:
    t = torch.tensor(centered_t + 0.5, dtype=torch.float64)
    return (torch.special.erfcx((_TAIL_SHIFT / t - _TAIL_SHIFT) * math.sqrt(0.5)) / (2 * t)).item()


@register("gelu_backward")
def _gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    gate = _compute_gelu_gate(x, approximate)
    if approximate == "tanh":
        density = gate * (1 - gate) * (2 * _GELU_SCALE + 6 * _GELU_SCALE * _GELU_CUBIC * (x * x))
    else:
        density = exp(x * x * -0.5) * (_GELU_SCALE / 2)
    return grad * (gate + x * density)


@register("silu_backward")
def _silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * (gate + x * gate * (1 - gate))


@register("elu")
def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, scale * x, alpha * scale * (x * input_scale).apply("expm1"))


@register("elu_backward")
def _elu_backward(
    grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    negative = x + alpha * scale if is_result else alpha * scale * exp(x * input_scale)
    return grad * where(x > 0, scale, negative * input_scale)


@register("softplus")
def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, exp(x * beta).apply("log1p") * (1 / beta))


@register("softplus_backward")
def _softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    exponential = exp(x * beta)
    return grad * where(x * beta > threshold, 1, exponential / (exponential + 1))


def log_sigmoid(x: Value) -> Value:
    return minimum(x, 0) - exp(-abs(x)).apply("log1p")


def _shrink_backward(grad: Value, x: Value, threshold: float) -> Value:
    return where(abs(x) <= threshold, 0, grad)


@register("xlogy")
def _multiply_by_log(x: Operand, y: Operand) -> Value:
    x, y = promote_types(x, y)
    return where(x.equals(0) & ~is_nan(y), 0, x * log(y))


@register("nan_to_num")
def _replace_non_finite(
    x: Value, nan: float | None = None, high: float | None = None, low: float | None = None
) -> Value:
    if not x.is_float:
        return x
    limit = float(np.finfo(x.dtype).max)
    result = where(x.equals(math.inf), limit if high is None else high, x)
    result = where(x.equals(-math.inf), -limit if low is None else low, result)
    return where(is_nan(x), nan or 0, result)


@register("hypot")
def _compute_hypotenuse(x: Value, y: Value) -> Value:
    """The squares of the arguments themselves could overflow."""
    high, low = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = where(high.equals(low), 1, low / high)
    return high * sqrt(1 + ratio * ratio)


def _is_finite(x: Value) -> Value:
    return abs(x) < math.inf


LOWERINGS.update(
    {name: partial(Value.apply, function=name) for name in ELEMENTARY_FUNCTIONS}
    | {name: partial(apply_binary, name) for name in (*COMPARISONS, "logical_and", "logical_or")}
    | {name: partial(_round_with, name) for name in ("floor", "trunc", "round")}
    | {f"bitwise_{x}": partial(_apply_bitwise, f"logical_{x}") for x in ("and", "or", "xor", "not")}
    | dict.fromkeys(("clone", "lift_fresh_copy"), lambda x, **options: x)
)
LOWERINGS.update(
    add=lambda x, other, alpha=1: x + _scale(other, alpha),
    sub=lambda x, other, alpha=1: x - _scale(other, alpha),
    rsub=lambda x, other, alpha=1: other - _scale(x, alpha),
    mul=operator.mul,
    neg=operator.neg,
    abs=abs,
    addcmul=lambda x, left, right, value=1: x + _scale(left * right, value),
    addcdiv=lambda x, left, right, value=1: x + _scale(left / right, value),
    lerp=lambda start, end, weight: start + weight * (end - start),
    reciprocal=lambda x: 1 / x,
    rsqrt=lambda x: 1 / sqrt(x),
    ceil=lambda x: -_round_with("floor", -x),
    floor_divide=partial(_divide, rounding_mode="floor"),
    remainder=partial(_compute_remainder, "floor"),
    fmod=partial(_compute_remainder, "trunc"),
    logical_not=operator.invert,
    logical_xor=lambda x, other: x.cast_to(BOOL).cast_to(INT).differs_from(other.cast_to(BOOL)),
    where=where,
    masked_fill=lambda x, mask, value: where(mask, value, x),
    copy=lambda x, source, non_blocking=False: source,
    fill=lambda x, value: promote_types(x, value)[1],
    zero=lambda x: create_constant(x.builder, 0, x.dtype),
    isfinite=_is_finite,
    isinf=lambda x: abs(x).equals(math.inf),
    exp2=lambda x: exp(x * math.log(2)),
    log2=lambda x: log(x) / math.log(2),
    log10=lambda x: log(x) / math.log(10),
    sinh=lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    cosh=lambda x: (exp(x) + exp(-x)) * 0.5,
    asinh=lambda x: sign(x) * (abs(x) + x * x / (1 + sqrt(1 + x * x))).apply("log1p"),
    atanh=lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5,
    tan=lambda x: x.apply("sin") / x.apply("cos"),
    acosh=lambda x: (x - 1 + sqrt(x - 1) * sqrt(x + 1)).apply("log1p"),
    deg2rad=lambda x: x * (math.pi / 180),
    rad2deg=lambda x: x * (180 / math.pi),
    fmax=lambda x, other: where((x < other) | is_nan(x), other, x),
    fmin=lambda x, other: where((x > other) | is_nan(x), other, x),
    erfc=lambda x: 2 * _compute_gelu_gate(x * -math.sqrt(2), "none"),
    copysign=lambda x, other: where(has_sign_bit(promote_types(x, other)[1]), -abs(x), abs(x)),
    relu=lambda x: maximum(x, 0),
    threshold=lambda x, threshold, value: where(x <= threshold, value, x),
    threshold_backward=lambda grad, x, threshold: where(x <= threshold, 0, grad),
    leaky_relu=lambda x, slope=0.01: where(x > 0, x, x * slope),
    leaky_relu_backward=lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope),
    celu=lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    silu=lambda x: x * sigmoid(x),
    sigmoid_backward=lambda grad, y: grad * (y * (1 - y)),
    tanh_backward=lambda grad, y: grad * (1 - y * y),
    log_sigmoid_forward=lambda x: (log_sigmoid(x), exp(-abs(x))),
    log_sigmoid_backward=lambda grad, x, buffer: grad * sigmoid(-x),
    hardtanh_backward=lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    hardsigmoid=lambda x: clamp(x + 3, 0, 6) / 6,
    hardsigmoid_backward=lambda grad, x: where(abs(x) < 3, grad * _FLOAT32_SIXTH, 0),
    softshrink=lambda x, threshold=0.5: x - clamp(x, -threshold, threshold),
    _assert_async=lambda x, *message: require_none(~x),
    hardshrink_backward=_shrink_backward,
    softshrink_backward=_shrink_backward,
    _prelu_kernel=lambda x, weight: where(x > 0, x, x * weight),
    _prelu_kernel_backward=lambda grad, x, weight: (
        where(x > 0, grad, grad * weight),
        where(x > 0, 0, grad * x),
    ),
)
