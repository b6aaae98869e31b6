"""Polynomial approximations, fitted when a kernel first needs them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_MAX_HORNER_TERMS = 9


@functools.cache
def fit_polynomial(
    function: Callable[..., float], low: float, high: float, degree: int, *arguments: float
) -> list[float]:
    """Interpolate function(x, *arguments) at Chebyshev nodes. The highest power comes first."""
    angles = (math.pi * (i + 0.5) / (degree + 1) for i in range(degree + 1))
    nodes = [(low + high) / 2 + (high - low) / 2 * math.cos(angle) for angle in angles]
    terms = [function(node, *arguments) for node in nodes]
    for order in range(1, degree + 1):  # Newton's divided differences
        for i in range(degree, order - 1, -1):
            terms[i] = (terms[i] - terms[i - 1]) / (nodes[i] - nodes[i - order])
    coefficients = np.zeros(0)
    for term, node in zip(reversed(terms), reversed(nodes), strict=True):
        coefficients = np.append(coefficients, term) - node * np.append(0, coefficients)
    return coefficients.tolist()


def evaluate_polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluate at a traced or an emitted value. The highest power comes first."""
    if len(coefficients) > _MAX_HORNER_TERMS:  # The even and the odd terms are independent chains.
        low_first, square = coefficients[::-1], x * x
        even, odd = (evaluate_polynomial(square, low_first[i::2][::-1]) for i in (0, 1))
        return odd * x + even
    return functools.reduce(lambda total, term: x * total + term, coefficients)
