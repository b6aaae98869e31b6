"""Scores decoded predictions, for `evaluate` and the verdict. Each row counts by its weight.

`models.metrics` defines the metrics that training also reports. This module reduces their terms,
and adds R², AUC, precision, recall and F1.
`y` is (N, K): target values, class indices, or 0/1 labels.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adaptnet.inference.decision import DecisionRule
from adaptnet.models import metrics
from adaptnet.models.tasks import Task

Scores = dict[str, float | None]  # None where a metric is undefined for the rows
SampleWeight = np.ndarray | None
_METRIC_TITLES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "auc": "AUC", "f1": "F1"}


def get_metric_title(metric_name: str) -> str:
    return _METRIC_TITLES.get(metric_name, metric_name.replace("_", " "))


def compute_target_scores(
    rule: DecisionRule, y: np.ndarray, decoded: np.ndarray, weight: SampleWeight
) -> list[Scores]:
    """Return the scores of each of the K targets."""
    targets = [(y[:, k], rule.task.select_target(decoded, k)) for k in range(y.shape[1])]
    if rule.task.is_regression:
        return [_score_regression(actual, values, weight) for actual, values in targets]
    pairs = zip(targets, rule.predict_indices(decoded).T, strict=True)
    return [
        _score_classification(actual, probabilities, predicted, rule.positive_index, weight)
        for (actual, probabilities), predicted in pairs
    ]


def compute_pooled_scores(
    rule: DecisionRule, y: np.ndarray, decoded: np.ndarray, weight: SampleWeight
) -> Scores:
    """Pool the targets' scores as `metrics.json` does, and average their R² or AUC."""
    task, target_scores, pooled = rule.task, compute_target_scores(rule, y, decoded, weight), {}
    for name in (*task.metric_names, "r2" if task.is_regression else "auc"):
        defined = [scores[name] for scores in target_scores if scores[name] is not None]
        values = np.array(defined or [np.nan])
        mean = np.sqrt(np.mean(values**2)) if name == "rmse" else values.mean()
        pooled[name] = float(mean) if math.isfinite(mean) else None
    return pooled


def compute_row_losses(task: Task, y: np.ndarray, decoded: np.ndarray) -> np.ndarray:
    """Return the (N,) terms of `task.error_metric`, averaged over the targets."""
    if task.is_regression:
        terms = metrics.compute_regression_terms(torch.from_numpy(decoded - y))
        return terms["rmse"].numpy().mean(axis=1)
    probabilities = (task.select_target(decoded, k) for k in range(y.shape[1]))
    losses = torch.stack(list(map(_compute_cross_entropy, y.T, probabilities)))
    return losses.clamp(max=metrics.MAX_LOG_LOSS).mean(0).numpy()


def compute_confusion_matrix(
    actual: np.ndarray, predicted: np.ndarray, class_count: int, weight: SampleWeight = None
) -> np.ndarray:
    """Return row counts, or sums of weights, indexed by (actual, predicted) class."""
    cells = np.bincount(actual * class_count + predicted, weight, minlength=class_count**2)
    return cells.reshape(class_count, -1)


def compute_class_scores(matrix: np.ndarray, labels: Sequence[object]) -> dict[str, Scores]:
    """Return each label's scores, given the confusion `matrix`. As in scikit-learn, 0 / 0 is 0."""
    hits, support, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
    totals = {"precision": predicted, "recall": support, "f1": (predicted + support) / 2}
    scores = {name: hits / np.where(total > 0, total, 1) for name, total in totals.items()}
    return {
        str(label): {name: v[index].item() for name, v in (scores | {"support": support}).items()}
        for index, label in enumerate(labels)
    }


def build_class_score_rows(title: str, class_scores: dict[str, Scores]) -> list[list[str]]:
    """Format the result of `compute_class_scores` as a table with a header."""
    rows = [[title, "precision", "recall", "F1", "rows"]]
    for label, scores in class_scores.items():
        cells = (f"{scores[name]:.4f}" for name in ("precision", "recall", "f1"))
        rows.append([label, *cells, f"{round(scores['support'] or 0, 2):.10g}"])
    return rows


def _reduce_terms(terms: dict[str, Tensor], weight: SampleWeight) -> dict[str, float]:
    means = {name: np.average(term.numpy().ravel(), weights=weight) for name, term in terms.items()}
    return {name: float(value) for name, value in metrics.finalize_metrics(means).items()}


def _score_errors(error: np.ndarray, weight: SampleWeight) -> dict[str, float]:
    """Scale `error` to at most 1 first, since new rows may hold numbers whose squares overflow."""
    scale = float(np.abs(error).max()) or 1.0
    terms = metrics.compute_regression_terms(torch.from_numpy(error / scale))
    return {name: scale * value for name, value in _reduce_terms(terms, weight).items()}


def _score_regression(y: np.ndarray, predicted: np.ndarray, weight: SampleWeight) -> Scores:
    scores = _score_errors(predicted - y, weight)
    if not np.ptp(y) > 0:
        return {**scores, "r2": None}
    ratio = scores["rmse"] / _score_errors(y - np.average(y, weights=weight), weight)["rmse"]
    return {**scores, "r2": 1 - ratio * ratio}


def _score_classification(
    y: np.ndarray,
    probabilities: np.ndarray,
    predicted: np.ndarray,
    positive_index: int | None,
    weight: SampleWeight,
) -> Scores:
    """Report the AUC and F1 of the positive class, or without one their macro averages."""
    matrix = compute_confusion_matrix(y, predicted, probabilities.shape[1], weight)
    support = matrix.sum(axis=1)
    totals = support + matrix.sum(axis=0)
    classes = range(len(matrix)) if positive_index is None else [positive_index]
    auc_classes = [c for c in classes if support[c]] if np.count_nonzero(support) > 1 else []
    aucs = [_compute_auc(y == c, probabilities[:, c], weight) for c in auc_classes]
    f1s = [2 * matrix[c, c] / totals[c] for c in classes if totals[c]]
    terms = metrics.compute_classification_terms(
        torch.from_numpy(predicted == y), _compute_cross_entropy(y, probabilities)
    )
    return {
        **_reduce_terms(terms, weight),
        "auc": float(np.mean(aucs)) if aucs else None,
        "f1": float(np.mean(f1s)) if f1s else None,
    }


def _compute_cross_entropy(y: np.ndarray, probabilities: np.ndarray) -> Tensor:
    return -torch.from_numpy(probabilities[np.arange(len(y)), y]).log()


def _compute_auc(is_positive: np.ndarray, score: np.ndarray, weight: SampleWeight) -> float:
    """Return the probability that a positive row outscores a negative one. A tie counts half."""
    negatives, positives = score[~is_positive], score[is_positive]
    order = None if weight is None else np.argsort(negatives)
    negatives = np.sort(negatives) if order is None else negatives[order]
    left, right = (negatives.searchsorted(positives, side) for side in ("left", "right"))
    if weight is None:
        return float((left + right).sum() / (2 * len(negatives) * len(positives)))
    cumulative = np.append(0, np.cumsum(weight[~is_positive][order]))
    fractions_below = (cumulative[left] + cumulative[right]) / (2 * cumulative[-1])
    return float(np.average(fractions_below, weights=weight[is_positive]))
