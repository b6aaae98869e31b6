"""Validation of row weights, and statistics that treat them as frequency weights."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from adaptnet.errors import UserError, format_list

_MAX_WEIGHT = 1e100  # Weighted sums of squares must not overflow.


def validate_weights(
    weight: np.ndarray, y: np.ndarray, name: str, format_row_locations: Callable[[np.ndarray], str]
) -> None:
    """Raise for missing, negative or excessive weights, in the rows that have a target in `y`."""
    has_target = np.isfinite(y).all(axis=1)
    masks = {
        "is missing or is not a number": np.isnan(weight),
        "is negative": weight < 0,
        f"is above {_MAX_WEIGHT:g}": weight > _MAX_WEIGHT,
    }
    errors = []
    for error, mask in masks.items():
        if len(rows := np.flatnonzero(mask & has_target)):
            errors.append(f"{error} ({format_row_locations(rows)})")
    if errors:
        raise UserError(
            f"The weight {name!r} {' and '.join(errors)}. Give each row a weight of 0 or more; "
            "0 excludes the row."
        )


def require_positive_weight(weight: np.ndarray, name: str, origin: str) -> None:
    if len(weight) and not (weight > 0).any():
        raise UserError(
            f"The weight {name!r} is zero in every row of {origin}. Some weights must be above 0."
        )


def parse_weight_array(values: Any, y: np.ndarray, name: str) -> np.ndarray:
    """Convert an array or a list to validated (rows,) float64 weights for the targets `y`."""
    try:
        weight = np.ma.filled(np.ma.array(values, dtype=np.float64, copy=True), np.nan)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must hold numbers ({error}).") from None
    if weight.shape not in ((len(y),), (len(y), 1)):
        raise UserError(
            f"{name} must hold one weight for each of {len(y):,} rows, got shape {weight.shape}."
        )
    weight = weight.ravel()
    validate_weights(weight, y, name, lambda rows: f"row {format_list((rows + 1).tolist())}")
    require_positive_weight(weight, name, "the data")
    return weight


def compute_weighted_mean_and_std(
    values: np.ndarray, weight: np.ndarray | None, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    if weight is None:
        return values.mean(axis=axis), values.std(axis=axis)
    weight = weight / weight.sum()
    mean = np.average(values, axis, weight, keepdims=True)
    return mean.squeeze(axis), np.sqrt(np.average((values - mean) ** 2, axis, weight))


def to_frequency_weights(weight: np.ndarray) -> np.ndarray:
    """Scale the weights up, if necessary, so that the smallest is 1."""
    return weight / np.clip(weight.min(), weight.max() / _MAX_WEIGHT, 1)


def compute_weighted_quantiles(
    values: np.ndarray, weight: np.ndarray | None, probabilities: Sequence[float]
) -> np.ndarray:
    """Compute np.quantile of `values` (columns, rows), as if each row occurred `weight` times."""
    if weight is None:
        return np.quantile(values, probabilities, axis=1)
    counts = to_frequency_weights(weight)
    rank, fraction = np.divmod(np.multiply(probabilities, counts.sum() - 1), 1)
    quantiles = np.empty((len(probabilities), len(values)))
    for index, column in enumerate(values):
        order = np.argsort(column)
        ends = np.cumsum(counts[order])[:-1]
        lower, upper = column[order[np.searchsorted(ends, [rank, rank + 1], side="right")]]
        quantiles[:, index] = lower + fraction * (upper - lower)
    return quantiles


def compute_weighted_median(values: np.ndarray, weight: np.ndarray | None) -> float:
    if weight is None:
        return float(np.median(values))
    return compute_weighted_quantiles(values[None], weight, [0.5]).item()


def select_weights(weight: np.ndarray | None, rows: np.ndarray | slice) -> np.ndarray | None:
    return None if weight is None else weight[rows]
