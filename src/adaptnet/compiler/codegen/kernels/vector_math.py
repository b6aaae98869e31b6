"""exp, log, tanh, erf, sin and cos on vectors, each accurate to a few units in the last place.

LLVM would call the C library once for each lane. These reduce the argument to a short interval, and
evaluate a polynomial on it. Subnormal results may be flushed to zero.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from adaptnet.compiler.codegen import llvm_ir as ir
from adaptnet.compiler.codegen.llvm_ir import Value, clamp_max, clamp_min, multiply_add, where
from adaptnet.compiler.polynomials import evaluate_polynomial, fit_polynomial

_PI = Fraction("3.14159265358979323846264338327950288419716939937510")
_LN_2 = Fraction("0.69314718055994530941723212145817656807550013436026")


@dataclass(frozen=True)
class _FloatFormat:
    scalar_type: type[np.floating]
    integer_type: str  # of the same size
    mantissa_bits: int
    exponent_bias: int
    erf_saturation: float  # From this argument on, erf rounds to 1.
    degrees: dict[str, int]  # of each function's polynomial

    @property
    def rounding_constant(self) -> float:
        """Adding this rounds a number to an integer, which the sum holds in its lowest bits."""
        return 1.5 * 2**self.mantissa_bits


_FLOAT32_DEGREES = {"exp": 4, "log": 3, "erf": 10, "sin": 4}
_FLOAT64_DEGREES = {"exp": 10, "log": 7, "erf": 30, "sin": 8}
_FORMATS = {
    ir.FLOAT32: _FloatFormat(np.float32, ir.INT32, 23, 127, 4.0, _FLOAT32_DEGREES),
    ir.FLOAT64: _FloatFormat(np.float64, ir.INT64, 52, 1023, 6.0, _FLOAT64_DEGREES),
}


def _reduce_argument(x: Value, multiple: Value, constant: Fraction, part_count: int) -> Value:
    """Return x − multiple · constant. Most digits cancel, so `constant` is split into parts."""
    for _ in range(part_count):
        part = float(_FORMATS[x.element_type].scalar_type(float(constant)))
        x, constant = multiply_add(multiple, -part, x), constant - Fraction(part)
    return x


def _compute_exp_remainder(r: float) -> float:
    """Return (eʳ − 1 − r) / r²."""
    return math.fsum(r**power / math.factorial(power + 2) for power in range(20))


def _decompose_exp(x: Value) -> tuple[Value, Value, Value]:
    """Return (2ⁿ, r, p), where eˣ = 2ⁿ · (1 + r · p). n must be within the exponent's range."""
    fmt = _FORMATS[x.element_type]
    offset, radius = fmt.rounding_constant + fmt.exponent_bias, math.log(2) / 2
    rounded = multiply_add(x, 1 / math.log(2), offset)
    power = (rounded.bitcast_to(fmt.integer_type) << fmt.mantissa_bits).bitcast_to(x.element_type)
    r = _reduce_argument(x, rounded - offset, _LN_2, part_count=2)
    coefficients = fit_polynomial(_compute_exp_remainder, -radius, radius, fmt.degrees["exp"])
    return power, r, evaluate_polynomial(r, [*coefficients, 1])


def exp(x: Value) -> Value:
    # At these limits, the exponent's bits encode zero and infinity.
    bias = _FORMATS[x.element_type].exponent_bias
    x = clamp_max(clamp_min(x, -bias * math.log(2)), (bias + 1) * math.log(2))
    power, r, p = _decompose_exp(x)
    return power * multiply_add(r, p, 1)


def _compute_unclamped_expm1(x: Value) -> Value:
    power, r, p = _decompose_exp(x)
    return multiply_add(power, r * p, power - 1)


def expm1(x: Value) -> Value:
    limit = _FORMATS[x.element_type].exponent_bias * math.log(2)
    return where(x > limit, math.inf, _compute_unclamped_expm1(clamp_min(x, -limit)))


def tanh(x: Value) -> Value:
    numerator = _compute_unclamped_expm1(clamp_max(clamp_min(x + x, -40), 40))
    return numerator / (numerator + 2)


def _compute_atanh_ratio(square: float) -> float:
    """Return 2 · atanh(s) / s, given s²."""
    return 2 * math.fsum(square**power / (2 * power + 1) for power in range(20))


def log(x: Value) -> Value:
    """Write x = 2ⁿ · m with √½ ≤ m < √2, and use log m = 2 · atanh((m − 1) / (m + 1))."""
    fmt = _FORMATS[x.element_type]
    one, low = (x.create_constant(c).bitcast_to(fmt.integer_type) for c in (1, math.sqrt(0.5)))
    bits = x.bitcast_to(fmt.integer_type)
    exponent = (bits + (one - low)) >> fmt.mantissa_bits
    m = (bits + one - (exponent << fmt.mantissa_bits)).bitcast_to(x.element_type)
    s = (m - 1) / (m + 1)
    coefficients = fit_polynomial(_compute_atanh_ratio, 0, 0.0295, fmt.degrees["log"])
    ratio = evaluate_polynomial(s * s, coefficients)
    n = (exponent.cast_to(ir.INT32) - fmt.exponent_bias).cast_to(x.element_type)
    result = multiply_add(n, math.log(2), s * ratio)
    special = where(x.compare_equal(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + where(abs(correction) < 1, correction, 0)


def _compute_erfc_decay(t: float, max_x: float) -> float:
    """Return −log(erfc x) / x, where x goes from 0 to `max_x` as `t` goes from −1 to 1."""
    x = (t + 1) * max_x / 2
    return -(math.log(math.erfc(x)) if x > 0.5 else math.log1p(-math.erf(x))) / x


def erf(x: Value) -> Value:
    fmt = _FORMATS[x.element_type]
    limit = fmt.erf_saturation
    magnitude = clamp_max(abs(x), limit)
    coefficients = fit_polynomial(_compute_erfc_decay, -1, 1, fmt.degrees["erf"], limit)
    decay = evaluate_polynomial(multiply_add(magnitude, 2 / limit, -1), coefficients)
    return ir.call_intrinsic("copysign", _compute_unclamped_expm1(-magnitude * decay), x)


def _compute_sine_ratio(square: float) -> float:
    """Return sin(r) / r, given r²."""
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def _compute_shifted_sine(x: Value, phase: float) -> Value:
    """Return sin(x + phase · π), which is ±sin r for the remainder r modulo π."""
    fmt = _FORMATS[x.element_type]
    rounded = multiply_add(x, 1 / math.pi, phase) + fmt.rounding_constant
    r = _reduce_argument(x, rounded - fmt.rounding_constant - phase, _PI, part_count=3)
    r = clamp_max(clamp_min(r, -2), 2)  # This bounds the result if x is too large to reduce.
    sign = rounded.bitcast_to(fmt.integer_type) << (31 if x.element_type == ir.FLOAT32 else 63)
    r = (r.bitcast_to(fmt.integer_type) ^ sign).bitcast_to(x.element_type)
    coefficients = fit_polynomial(_compute_sine_ratio, 0, 2.5, fmt.degrees["sin"])
    return r * evaluate_polynomial(r * r, coefficients)


def sin(x: Value) -> Value:
    return _compute_shifted_sine(x, 0.0)


def cos(x: Value) -> Value:
    return _compute_shifted_sine(x, 0.5)


def sqrt(x: Value) -> Value:
    return ir.call_intrinsic("sqrt", x)
