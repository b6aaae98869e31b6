"""A linear model's coefficients, in the names and units of the original columns."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from adaptnet.config import ModelConfig
from adaptnet.data import Encoder
from adaptnet.models.basis import PolynomialBasis
from adaptnet.models.input_transform import InputTransform

Coefficients = dict[str, dict[str, float]]  # by output, then by term
INTERCEPT = "intercept"
_MAX_DEGREE = 20  # Above this, rounding errors exceed the monomial coefficients.


def extract_coefficients(
    config: ModelConfig,
    state_dict: Mapping[str, Tensor],
    encoder: Encoder,
    transform: InputTransform | None,
) -> Coefficients | None:
    """Return None unless the model is linear in its inputs or in a polynomial basis."""
    has_learned_features = config.input_scale or config.cosines
    if not config.is_linear or has_learned_features:
        return None
    if transform is not None and not isinstance(transform, PolynomialBasis):
        return None
    if transform and transform.degree > _MAX_DEGREE:
        return None
    index = 1 if transform else 0
    weight, bias = state_dict[f"{index}.weight"].numpy(), state_dict[f"{index}.bias"].numpy()
    return _compute_coefficients(np.vstack([weight.T, bias]).astype(np.float64), encoder, transform)


def _compute_coefficients(
    matrix: np.ndarray, encoder: Encoder, basis: PolynomialBasis | None
) -> Coefficients:
    """Undo the standardization of (features + 1, K) weights, whose last row is the bias."""
    names = [f"{name} (input)" if name == INTERCEPT else name for name in encoder.feature_names]
    linear_inputs = basis.plain.numpy() if basis else np.arange(encoder.feature_count)
    coefficients = {}
    for k, output in enumerate(_get_output_names(encoder)):
        scale, center = 1.0, 0.0
        if encoder.link == "log":
            center = np.log(encoder.target_scale[k])
        elif encoder.task == "regression":
            scale, center = encoder.target_scale[k], encoder.target_center[k]
        weights, bias = matrix[:-1, k] * scale, matrix[-1, k] * scale + center
        slopes = weights[len(weights) - len(linear_inputs) :] / encoder.scale[linear_inputs]
        monomials = {}
        if basis:
            monomials = basis.compute_monomial_coefficients(weights, encoder.center, encoder.scale)
        terms = {INTERCEPT: bias - slopes @ encoder.center[linear_inputs] + monomials.pop((), 0.0)}
        for powers, value in monomials.items():
            terms["*".join(_format_power(names[i], power) for i, power in powers)] = value
        terms.update(zip((names[i] for i in linear_inputs), slopes, strict=True))
        coefficients[output] = {term: float(value) for term, value in terms.items()}
    return coefficients


def _format_power(name: str, power: int) -> str:
    return f"{name}^{power}" if power > 1 else name


def _get_output_names(encoder: Encoder) -> list[str]:
    if not encoder.has_targets:
        return ["output"]
    if encoder.link == "log":
        return [f"log({name})" for name in encoder.target_names]
    if encoder.task == "regression":
        return list(encoder.target_names)
    if encoder.task == "multilabel":
        return [f"logit({name})" for name in encoder.target_names]
    return [f"logit({label})" for label in encoder.classes[-encoder.output_count :]]


def format_equations(coefficients: Coefficients, max_term_count: int = 12) -> list[str]:
    """Return a line such as `Sales = 2.9389 + 0.045765 TV - 0.0010375 Radio` for each output."""
    lines = []
    for output, terms in coefficients.items():
        (_, intercept), *slopes = terms.items()
        parts = [f"{'-+'[value >= 0]} {abs(value):.5g} {term}" for term, value in slopes]
        if len(parts) > max_term_count:
            parts[max_term_count:] = [f"+ ... ({len(parts) - max_term_count} more terms)"]
        lines.append(" ".join([f"{output} = {intercept:.5g}", *parts]))
    return lines
