"""The inverse trigonometric functions, all in terms of `atan2`."""

import math

from adaptnet.compiler.graph import FLOAT32, FLOAT64
from adaptnet.compiler.polynomials import evaluate_polynomial, fit_polynomial
from adaptnet.compiler.tracing.dtypes import get_default_float_dtype
from adaptnet.compiler.tracing.lowerings.elementwise import has_sign_bit, sqrt
from adaptnet.compiler.tracing.lowerings.registry import LOWERINGS, register
from adaptnet.compiler.tracing.values import Operand, Value, promote_types, where

_DEGREES = {FLOAT32: 5, FLOAT64: 11}
_MAX_SQUARE = math.tan(math.pi / 8) ** 2


def _compute_atan_ratio(square: float) -> float:
    """Return 2 · atan(t) / t, given t²."""
    return 2 * math.atan(math.sqrt(square)) / math.sqrt(square)


@register("atan2")
def _compute_angle(y: Operand, x: Operand) -> Value:
    """Reflect the angle into [0, π/4], and evaluate a polynomial in the tangent of its half."""
    y, x = promote_types(y, x, min_dtype=get_default_float_dtype())
    is_steep = abs(y) > abs(x)
    ratio = abs(where(is_steep, x, y) / where(is_steep, y, x))
    ratio = where(abs(y).equals(abs(x)), abs(x) > 0, ratio)  # for 0 / 0 and ∞ / ∞
    t = ratio / (1 + sqrt(1 + ratio * ratio))
    coefficients = fit_polynomial(_compute_atan_ratio, 0, _MAX_SQUARE, _DEGREES[t.dtype])
    angle = t * evaluate_polynomial(t * t, coefficients)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(has_sign_bit(x), math.pi - angle, angle)
    return where(has_sign_bit(y), -angle, angle)


LOWERINGS.update(
    atan=lambda x: _compute_angle(x, 1),
    asin=lambda x: _compute_angle(x, sqrt((1 - x) * (1 + x))),
    acos=lambda x: _compute_angle(sqrt((1 - x) * (1 + x)), x),
)
