"""Calibrates a classifier on held-out rows: its probabilities, and the thresholds that maximize F1.

Only cross-entropy trains outputs to be logits. Under another loss, a `ProbabilityMap` converts
them. Its form is selected by Akaike's information criterion (AIC), from the identity,
temperature scaling and a linear spline, the last two with or without offsets.

Shapes: N rows, K outputs, S segments, and P decoded columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from adaptnet.config import TrainerConfig
from adaptnet.data.source import sample_indices
from adaptnet.inference.held_out import HeldOutPredictions, concatenate_weights
from adaptnet.inference.linear import compute_log_normalizer, minimize_lbfgs
from adaptnet.models.probability_map import ProbabilityMap, compute_segments
from adaptnet.models.tasks import Task

_MAX_FITTED_OUTPUTS, _MIN_FITTED_ROWS = 20_000, 1000
_KNOT_QUANTILES = (0.1, 0.5, 0.9)
# In parameters. A map needs clear evidence, and offsets more so: with them, the predicted class is
# not always the most probable one.
_MAP_COST, _OFFSET_COST = 2, 4
_MIN_SLOPE = 1e-6  # for outputs that say nothing about the class
_TOLERANCE = 1e-7
_TINY = np.finfo(np.float64).tiny

MapParameters = tuple[np.ndarray, np.ndarray, np.ndarray]  # knots, slopes and offsets


@dataclass(frozen=True, eq=False)
class ClassCalibration:
    knots: np.ndarray  # (S + 1,). This and the next two are empty for the identity.
    slopes: np.ndarray  # (S,)
    offsets: np.ndarray  # (K,)
    f1_thresholds: np.ndarray  # (P,); NaN for a class with no validation row

    def create_map(self, task: Task) -> ProbabilityMap | None:
        if not self.slopes.size:
            return None
        return ProbabilityMap(self.knots, self.slopes, self.offsets, task.head == "softmax")

    def calibrate_probabilities(self, task: Task, probabilities: np.ndarray) -> np.ndarray:
        """Convert the (N, P) result of `Task.decode`."""
        if (probability_map := self.create_map(task)) is None:
            return probabilities
        logits = probability_map(torch.from_numpy(_recover_outputs(task, probabilities)))
        return task.decode(logits).numpy()


def has_cross_entropy_loss(trainer: TrainerConfig) -> bool:
    return trainer.loss in ("auto", "cross_entropy") and not trainer.objective


def calibrate_classes(
    task: Task,
    folds: Sequence[HeldOutPredictions],
    trainer: TrainerConfig,
    should_fit_map: bool,
    is_held_out: bool = True,
) -> ClassCalibration:
    """Fit the calibration to the uncalibrated predictions in `folds`.

    Args:
        task: The model's task.
        folds: Validation predictions or, without `is_held_out`, those for training rows.
        trainer: Its `class_weight` shifts the probabilities, as it does under cross-entropy.
        should_fit_map: Whether the probabilities need a `ProbabilityMap`.
        is_held_out: Whether the rows can select thresholds.
    """
    y = np.concatenate([fold.y for fold in folds])
    probabilities = np.concatenate([fold.predicted for fold in folds])
    weight = concatenate_weights(folds)
    is_finite = np.isfinite(probabilities).all(axis=1)
    weight = (np.ones(len(y)) if weight is None else weight)[is_finite]
    y, probabilities = y[is_finite], probabilities[is_finite]
    is_positive = y == (np.arange(probabilities.shape[1]) if task.has_classes else 1)
    empty = np.empty(0)
    calibration = ClassCalibration(empty, empty, empty, np.full(probabilities.shape[1], np.nan))
    if should_fit_map and len(y):
        rows = sample_indices(
            len(y), max(_MIN_FITTED_ROWS, _MAX_FITTED_OUTPUTS // task.output_count)
        )
        outputs = _recover_outputs(task, probabilities[rows])
        labels = is_positive[rows, -task.output_count :]
        row_weight = weight[rows] * _get_class_weights(task, trainer, y[rows, 0])
        knots, slopes, offsets = _select_map(outputs, labels, row_weight, task.head == "softmax")
        calibration = replace(calibration, knots=knots, slopes=slopes, offsets=offsets)
        probabilities = calibration.calibrate_probabilities(task, probabilities)
    if not is_held_out or not len(y):
        return calibration
    thresholds = find_f1_thresholds(probabilities, is_positive, weight)
    return replace(calibration, f1_thresholds=thresholds)


def _recover_outputs(task: Task, probabilities: np.ndarray) -> np.ndarray:
    """Invert `Task.decode`, up to the constant that a softmax ignores."""
    logs = np.log(probabilities.clip(_TINY))
    if task.head == "softmax":
        return logs
    if task.has_classes:
        return logs[:, 1:] - logs[:, :1]
    return logs - np.log((1 - probabilities).clip(np.finfo(np.float64).eps))


def _get_class_weights(task: Task, trainer: TrainerConfig, classes: np.ndarray) -> np.ndarray:
    if trainer.class_weight is None:
        return np.ones(len(classes))
    if trainer.class_weight != "balanced":
        return np.array(trainer.class_weight)[classes]
    frequencies = task.get_baseline_prediction()
    return 1 / np.where(frequencies > 0, frequencies, 1)[classes]


def _select_map(
    outputs: np.ndarray, labels: np.ndarray, weight: np.ndarray, is_softmax: bool
) -> MapParameters:
    """Return the candidate with the lowest AIC, for (N, K) `outputs` and boolean `labels`."""
    fitter = _MapFitter(outputs, labels, weight / weight.mean(), is_softmax)
    empty = np.empty(0)
    best, best_cost = (empty, empty, empty), fitter.compute_loss(fitter.outputs)[0]
    offset_count = outputs.shape[1] - is_softmax
    for knots in _list_candidate_knots(outputs, is_softmax):
        for has_offsets in (False, True):
            slopes, offsets, loss = fitter.fit_parameters(knots, has_offsets)
            parameter_count = _MAP_COST + len(slopes) + _OFFSET_COST * offset_count * has_offsets
            if (cost := loss + parameter_count) < best_cost:
                best, best_cost = (knots, slopes, offsets), cost
    return best


def _list_candidate_knots(outputs: np.ndarray, is_softmax: bool) -> list[np.ndarray]:
    """Return the knots of a line and of a spline, which has one at the class boundary."""
    boundary = 0.0
    if is_softmax:  # Only the two largest outputs of a row matter much.
        outputs = np.sort(outputs - outputs.mean(axis=1, keepdims=True))[:, -2:]
        boundary = float(np.median(outputs))
    candidates: tuple[list[float], ...] = [], [boundary, *np.quantile(outputs, _KNOT_QUANTILES)]
    return [np.unique([-np.inf, *knots, np.inf]) for knots in candidates]


class _MapFitter:
    """Minimizes the summed log loss. Arrays are (K, N), as `compute_log_normalizer` requires."""

    def __init__(
        self, outputs: np.ndarray, labels: np.ndarray, weight: np.ndarray, is_softmax: bool
    ) -> None:
        self.outputs, self._weight, self._is_softmax = outputs.T.copy(), weight, is_softmax
        # Platt's smoothed targets keep the slopes finite if the outputs separate the classes.
        if is_softmax:
            smoothing = 1 / (len(labels) + 2)
            targets = np.where(labels, 1 - smoothing, smoothing / (labels.shape[1] - 1))
        else:
            positives, negatives = weight @ labels, weight @ ~labels
            targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        self._weighted_targets = np.ascontiguousarray(targets.T) * weight

    def compute_loss(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient."""
        normalizer = compute_log_normalizer(logits, self._is_softmax)
        loss = (normalizer @ self._weight).sum() - np.vdot(logits, self._weighted_targets)
        return float(loss), np.exp(logits - normalizer) * self._weight - self._weighted_targets

    def fit_parameters(
        self, knots: np.ndarray, has_offsets: bool
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the slopes, the offsets and their loss."""
        outputs = torch.from_numpy(self.outputs).T
        parts = compute_segments(outputs, torch.from_numpy(knots), self._is_softmax)
        segments = torch.stack([part.T for part in parts]).numpy()  # (S, K, N)
        # Centering decorrelates the slopes from the offsets, and from a softmax's constant.
        means = segments.mean(axis=2) * has_offsets
        segments = segments - means[:, :, None]
        if self._is_softmax:
            segments -= segments.mean(axis=1, keepdims=True)
        features, count = segments.reshape(len(segments), -1), len(segments)

        def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            logits = (parameters[:count] @ features).reshape(self.outputs.shape)
            loss, error = self.compute_loss(logits + parameters[count:, None])
            return loss, np.append(features @ error.ravel(), error.sum(axis=1) * has_offsets)

        output_count, row_count = self.outputs.shape
        curvature = np.append((features**2).sum(axis=1) + 1e-12, np.full(output_count, row_count))
        curvature /= output_count if self._is_softmax else 4
        parameters = minimize_lbfgs(compute_objective, curvature, _TOLERANCE)
        parameters[:count] = slopes = parameters[:count].clip(_MIN_SLOPE)
        return slopes, parameters[count:] - slopes @ means, compute_objective(parameters)[0]


def find_f1_thresholds(
    probabilities: np.ndarray, is_positive: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return the threshold with the highest F1 for each column of (N, P) `probabilities`.

    It lies halfway between the last accepted and the first rejected probability.
    """
    order = np.argsort(-probabilities, axis=0)
    descending = np.take_along_axis(probabilities, order, axis=0)
    hits = np.cumsum(np.take_along_axis(is_positive, order, axis=0) * weight[order], axis=0)
    f1 = 2 * hits / (np.cumsum(weight[order], axis=0) + hits[-1])
    following = np.vstack([descending[1:], -descending[-1:]])  # The last threshold is 0.
    f1[:-1][descending[:-1] == following[:-1]] = -1  # A threshold cannot separate a tie.
    best = f1.argmax(axis=0), np.arange(f1.shape[1])
    return np.where(hits[-1] > 0, (descending[best] + following[best]) / 2, np.nan)
