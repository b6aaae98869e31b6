"""Scores a model and a constant baseline on rows with known targets."""

from dataclasses import replace
from typing import Any

import numpy as np

from adaptnet.data import Encoder
from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import RawRows
from adaptnet.errors import UserError
from adaptnet.inference.decision import DecisionRule
from adaptnet.inference.scores import (
    build_class_score_rows,
    compute_class_scores,
    compute_confusion_matrix,
    compute_target_scores,
    get_metric_title,
)
from adaptnet.models.tasks import Task

_MAX_DISPLAYED_CLASSES = 30


def select_scored_rows(task: Task, rows: RawRows, origin: str, warnings: list[str]) -> RawRows:
    """Return the `rows` that have a known target, with class indices. Append to `warnings`."""
    encoder, y, weight = task.encoder, rows.y, rows.weight
    is_valid = np.isfinite(y).all(axis=1)
    if not is_valid.all():
        warnings.append(f"left out {(~is_valid).sum():,} of {len(y):,} rows with no target")
    if not task.is_regression:
        y = _to_class_indices(encoder, y)
        if count := (is_valid & (y < 0).any(axis=1)).sum():
            warnings.append(f"left out {count:,} rows of a class that the model was not trained on")
        is_valid &= (y >= 0).all(axis=1)
    if weight is not None and (count := (is_valid & (weight == 0)).sum()):
        warnings.append(f"left out {count:,} rows with a weight of 0")
        is_valid &= weight > 0
    if not is_valid.any():
        raise UserError(
            f"{origin} has no row to evaluate: {warnings[-1] if warnings else 'it is empty'}."
        )
    return RawRows(rows.x[is_valid], y[is_valid], select_weights(weight, is_valid))


def evaluate_predictions(
    rule: DecisionRule, rows: RawRows, origin: str, warnings: list[str]
) -> dict[str, Any]:
    """Return the report that `adaptnet evaluate --json` prints, without the objective.

    Args:
        rule: Defines the predicted and the positive class.
        rows: Decoded predictions as `x`, with their parsed targets and weights.
        origin: The rows' name in messages.
        warnings: Those of reading and predicting the rows.
    """
    task, encoder, warnings = rule.task, rule.task.encoder, list(warnings)
    rows = select_scored_rows(task, rows, origin, warnings)
    decoded, y, weight = rows.x, rows.y, rows.weight

    baseline = np.broadcast_to(task.get_baseline_prediction(), decoded.shape)
    model_scores = compute_target_scores(rule, y, decoded, weight)
    baseline_scores = compute_target_scores(replace(rule, offsets=None), y, baseline, weight)
    targets: dict[str, dict[str, Any]] = {}
    for k, name in enumerate(encoder.target_names):
        targets[name] = {"model": model_scores[k], "baseline": baseline_scores[k]}
    classes, positive = encoder.classes or (0, 1), rule.positive_index
    for k, predicted in enumerate(() if task.is_regression else rule.predict_indices(decoded).T):
        matrix = compute_confusion_matrix(y[:, k], predicted, len(classes), weight)
        targets[encoder.target_names[k]] |= {
            "classes": list(classes),
            "confusion": matrix.tolist(),
            "per_class": compute_class_scores(matrix, classes),
            "positive_class": None if positive is None else classes[positive],
            "threshold": None if rule.thresholds is None else float(rule.thresholds[k]),
        }
    weighted = {"weight": encoder.weight.name} if encoder.weight and weight is not None else {}
    return {"task": encoder.task, "rows": len(y), **weighted, "targets": targets, "notes": warnings}


def _to_class_indices(encoder: Encoder, y: np.ndarray) -> np.ndarray:
    """Return indices into `encoder.classes` (or 0/1 labels), with -1 for an unknown class."""
    values: list[Any] = list(encoder.classes or (0, 1))
    if encoder.classes and (levels := encoder.targets[0].levels):
        values = [levels.index(label) for label in values]
    indices = np.searchsorted(values, y).clip(max=len(values) - 1)
    return np.where(np.take(values, indices) == y, indices, -1)


def format_report(report: dict[str, Any]) -> str:
    """Format the result of `evaluate_predictions` as text tables."""
    weighted = f", weighted by {report['weight']}" if "weight" in report else ""
    lines = [f"{report['rows']:,} rows{weighted}."]
    if "targets" in report:
        constant = "mean" if report["task"] == "regression" else "class frequencies"
        lines[0] += f" The baseline always answers the training {constant}."
    if terms := report.get("objective"):
        table = [[name, _format_score(value)] for name, value in terms.items()]
        lines += ["", *_format_table([["objective", "model"], *table])]
    for name, target in report.get("targets", {}).items():
        table = [[name, "model", "baseline"]]
        for metric in target["model"]:
            scores = target["model"][metric], target["baseline"][metric]
            cells = map(_format_score, scores)
            table.append([_format_metric_title(metric, target.get("positive_class")), *cells])
        lines += ["", *_format_table(table)]
        if (threshold := target.get("threshold")) is not None:
            label = target["positive_class"]
            lines += [
                "",
                f"The prediction is {label} if its probability is at least {threshold:.6g}.",
            ]
        if "per_class" in target:
            lines += ["", *_format_table(build_class_score_rows("class", target["per_class"]))]
        classes = [str(label) for label in target.get("classes", ())]
        if len(classes) > _MAX_DISPLAYED_CLASSES:
            lines += ["", f"For the confusion matrix of {len(classes)} classes, add --json."]
        elif classes:
            table = [["", *classes]]
            for label, counts in zip(classes, target["confusion"], strict=True):
                table.append([label, *(f"{count:.10g}" for count in counts)])
            lines += ["", "Confusion matrix (rows: true, columns: predicted)"]
            lines += _format_table(table)
    return "\n".join(lines)


def _format_score(score: float | None) -> str:
    return "undefined" if score is None else f"{score:.6g}"


def _format_metric_title(metric: str, positive_class: object) -> str:
    title = get_metric_title(metric)
    if metric not in ("auc", "f1"):
        return title
    return f"macro {title}" if positive_class is None else f"{title} of {positive_class}"


def _format_table(table: list[list[str]]) -> list[str]:
    first, *rest = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]) for row in table]
