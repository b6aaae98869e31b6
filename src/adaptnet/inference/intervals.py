"""Normalized split-conformal prediction intervals.

An additive model of ramp features predicts a row's error scale from its inputs and its prediction.
A held-out row's nonconformity score is its absolute error over its leave-one-out error scale. An
interval is the prediction ± the error scale × a quantile of the scores.

Shapes: N rows, K targets, F ramps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from adaptnet.data.source import sample_indices
from adaptnet.errors import UserError
from adaptnet.inference.held_out import HeldOutPredictions, concatenate_weights, decode_targets
from adaptnet.inference.linear import LinearModel, fit_ridge
from adaptnet.models.tasks import create_task

_MAX_CALIBRATION_ROWS = 5000
_MIN_ROWS_FOR_ADAPTIVE_WIDTH = 40  # With fewer rows, the width is constant.
_MAX_PREDICTION_COLUMNS, _MAX_INPUT_COLUMNS = 16, 64  # that the error scale may depend on
_RAMPS_PER_PREDICTION, _RAMPS_PER_INPUT, _MAX_TOTAL_INPUT_RAMPS = 8, 6, 64
_MIN_RELATIVE_RAMP_WIDTH = 1e-5  # of the column's range; a narrower ramp spans only rounding errors
_MIN_ROOT_FRACTION = 0.25  # of the mean root error, so no error scale is below 1/16 of the typical
_ROUNDING_TOLERANCE = 1e-6  # relative to a target, which training held in float32

# Returns (N, K) lower and upper bounds. Its arguments are `Encoder.encode_unscaled` inputs, (N, K)
# predictions, (N, 1) factors of the width, and (2, N, K) distances to add below and above.
BoundsFunction = Callable[
    [np.ndarray, np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]
]


@dataclass(frozen=True, eq=False)
class Calibration:
    columns: np.ndarray  # (F,) the index of each ramp's column in [predictions, inputs]
    knots: np.ndarray  # (2, F) where each ramp leaves 0 and reaches 1, in that column's units
    slopes: np.ndarray  # (F, K) from the ramps to the square root of the error scale
    intercept: np.ndarray  # (K,)
    least_root: np.ndarray  # (K,) the lower bound of that square root
    scores: np.ndarray  # (N, K)
    weight: np.ndarray  # (N,) with a mean of 1
    never_negative: np.ndarray  # (K,) bool

    def create_bounds_function(self, level: float) -> BoundsFunction:
        """Return the function whose bounds contain a new row's target with probability `level`."""
        # The new row counts as one more, whose score could be the highest.
        required_weight = level * (len(self.weight) + 1) - 1e-9
        if required_weight > len(self.weight):
            raise UserError(
                f"A {100 * level:.10g}% interval needs at least "
                f"{math.ceil(level / (1 - level) - 1e-6):,} validation rows, and this model had "
                f"{len(self.weight):,} to calibrate on. Use a lower level, or train with more "
                "rows, a higher data.val_fraction or data.folds."
            )
        order = np.argsort(self.scores, axis=0)
        rank = (np.cumsum(self.weight[order], axis=0)[:-1] < required_weight).sum(axis=0)
        ascending = np.take_along_axis(self.scores, order, axis=0)
        return partial(self._compute_bounds, ascending[rank, np.arange(len(rank))])

    def _compute_bounds(
        self,
        quantile: np.ndarray,
        unscaled: np.ndarray,
        predicted: np.ndarray,
        factors: np.ndarray,
        spread: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        ramps = _compute_ramps(np.hstack([predicted, unscaled])[:, self.columns], self.knots)
        error_scale = np.maximum(ramps @ self.slopes + self.intercept, self.least_root) ** 2
        below, above = quantile * error_scale * factors + spread
        floor = np.where(self.never_negative, np.minimum(predicted, 0), -np.inf)
        return np.maximum(predicted - below, floor), predicted + above


def calibrate_intervals(folds: Sequence[HeldOutPredictions]) -> Calibration:
    """Fit the error scale and compute the scores, from a regression's held-out predictions."""
    fold_values = []
    for fold in folds:
        encoder = fold.dataset.encoder
        fold_values.append(np.hstack([fold.predicted, fold.x * encoder.scale + encoder.center]))
    values, y = np.concatenate(fold_values), np.concatenate([fold.y for fold in folds])
    rows, target_count = sample_indices(len(y), _MAX_CALIBRATION_ROWS), y.shape[1]
    values, errors = values[rows], np.abs(y[rows] - values[rows, :target_count])
    weight = concatenate_weights(folds)
    weight = np.ones(len(rows)) if weight is None else weight[rows] / weight[rows].mean()

    # The square root of an error is far less skewed than the error, and so suits least squares.
    roots = np.sqrt(errors)
    mean_root = np.average(roots, axis=0, weights=weight).clip(np.finfo(np.float32).tiny)
    if len(rows) < _MIN_ROWS_FOR_ADAPTIVE_WIDTH:
        columns, knots = np.empty(0, int), np.empty((2, 0))
        model, loo_roots = LinearModel(np.empty((0, target_count)), mean_root), mean_root
    else:
        columns, knots = _select_ramp_knots(values, target_count)
        model, loo_roots = fit_ridge(_compute_ramps(values[:, columns], knots), roots, weight)
    least_root = _MIN_ROOT_FRACTION * mean_root
    scores = errors / np.maximum(loo_roots, least_root) ** 2
    nonnegative = _find_nonnegative_targets(folds[0], y)
    slopes, intercept = model.coefficients, model.intercept
    return Calibration(columns, knots, slopes, intercept, least_root, scores, weight, nonnegative)


def _select_ramp_knots(values: np.ndarray, target_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Span each quantile bin with a ramp, for the predictions and the most correlated inputs."""
    inputs = np.arange(target_count, values.shape[1])
    if len(inputs) > _MAX_INPUT_COLUMNS:
        centered = values - values.mean(axis=0)
        norms = np.linalg.norm(centered[:, inputs], axis=0).clip(np.finfo(float).tiny)
        correlation = np.abs(centered[:, 0] @ centered[:, inputs]) / norms
        inputs = inputs[np.argsort(-correlation, kind="stable")[:_MAX_INPUT_COLUMNS]]
    groups = [
        (np.arange(min(target_count, _MAX_PREDICTION_COLUMNS)), _RAMPS_PER_PREDICTION),
        (inputs, min(_RAMPS_PER_INPUT, max(2, _MAX_TOTAL_INPUT_RAMPS // len(inputs)))),
    ]
    columns, knots = [], []
    for indices, ramp_count in groups:
        ranks = np.linspace(0, len(values) - 1, ramp_count + 1).round().astype(int)
        edges = np.sort(values[:, indices].T)[:, ranks]  # (columns, ramps + 1)
        is_wide = np.diff(edges) > _MIN_RELATIVE_RAMP_WIDTH * np.ptp(edges, axis=1, keepdims=True)
        columns.append(np.repeat(indices, is_wide.sum(axis=1)))
        knots.append([edges[:, :-1][is_wide], edges[:, 1:][is_wide]])
    return np.concatenate(columns), np.concatenate(knots, axis=1)


def _compute_ramps(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    start, end = knots
    return (values.clip(start, end) - start) / (end - start)


def _find_nonnegative_targets(fold: HeldOutPredictions, held_out_y: np.ndarray) -> np.ndarray:
    train_y, task = fold.dataset.train.y, create_task(fold.dataset.encoder)
    train_range = decode_targets(task, np.stack([train_y.min(axis=0), train_y.max(axis=0)]))
    y = np.vstack([held_out_y, train_range])
    return y.min(axis=0) >= -_ROUNDING_TOLERANCE * np.abs(y).max(axis=0)
