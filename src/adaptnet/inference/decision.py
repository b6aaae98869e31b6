"""Converts a classifier's probabilities to labels, optionally by a threshold."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from adaptnet.data import Encoder
from adaptnet.data.parsing.strings import BOOLEAN_LITERAL_PAIRS
from adaptnet.data.source import find_name_indices
from adaptnet.errors import UserError, format_suggestion
from adaptnet.models.tasks import Task

Threshold = float | Literal["f1"] | None

_MAX_RARE_CLASS_FREQUENCY = 1 / 3


@dataclass(frozen=True, eq=False)
class DecisionRule:
    """Without `thresholds`, the predicted class is that of the network's largest output."""

    task: Task
    positive_index: int | None = None  # None among three or more classes, unless one is given
    thresholds: np.ndarray | None = None  # (targets,), on the positive class's probability
    offsets: np.ndarray | None = None  # (K,) that calibration added to the logits

    def predict_indices(self, decoded: np.ndarray) -> np.ndarray:
        """Return (N, targets) class indices or 0/1 labels."""
        task, thresholds, positive = self.task, self.thresholds, self.positive_index
        if not task.has_classes:
            if thresholds is not None:
                return (decoded >= thresholds).astype(np.int64)
            boundary = 0.5 if self.offsets is None else 1 / (1 + np.exp(-self.offsets))
            return (decoded > boundary).astype(np.int64)
        scores = decoded
        if self.offsets is not None:
            offsets = self.offsets if task.head == "softmax" else np.append(0, self.offsets)
            scores = decoded * np.exp(offsets.min() - offsets)
        if thresholds is not None:
            scores = scores.copy()
            scores[:, positive] = np.where(decoded[:, positive] >= thresholds[0], np.inf, -np.inf)
        return scores.argmax(axis=1, keepdims=True)

    def to_predictions(self, decoded: np.ndarray) -> np.ndarray:
        """Return the result of `predict`: (N,), or (N, K) for several targets."""
        if self.task.is_regression:
            return decoded[:, 0] if self.task.output_count == 1 else decoded
        indices = self.predict_indices(decoded)
        if not self.task.has_classes:
            return indices
        return np.array(self.task.encoder.classes)[indices[:, 0]]

    def describe_thresholds(self) -> str:
        assert self.thresholds is not None
        labels = self.task.probability_labels
        if self.task.has_classes and self.positive_index is not None:
            labels = (labels[self.positive_index],)
        pairs = zip(labels, self.thresholds, strict=True)
        return ", ".join(f"{label} if its probability is at least {t:.6g}" for label, t in pairs)


def find_positive_index(task: Task, positive_class: Any, threshold: Threshold) -> int | None:
    """Validate both options, and return the index of the given or the default positive class."""
    is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
    if threshold not in (None, "f1") and not (is_number and 0 <= float(threshold) <= 1):
        raise UserError(f"threshold must be a probability from 0 to 1, or f1, got {threshold!r}.")
    if task.is_regression:
        if positive_class is not None or threshold is not None:
            name = "A threshold" if positive_class is None else "A positive class"
            raise UserError(f"{name} is for classification, and this model's task is regression.")
        return None
    if not task.has_classes:
        if positive_class is not None:
            raise UserError("A multilabel model takes no positive class: it is 1 for every label.")
        return 1
    if positive_class is not None:
        return _find_class_index(task.encoder, positive_class)
    if task.head == "softmax" and threshold is not None:
        raise UserError(
            f"With {task.output_count} classes, a threshold needs the class that it applies to. "
            "Add --positive-class, or positive_class in Python."
        )
    return get_default_positive_index(task)


def get_default_positive_index(task: Task) -> int | None:
    """Return the second of two classes, unless the first is rare and the labels are names."""
    if task.is_regression or task.head == "softmax":
        return None
    classes, frequencies = task.encoder.classes, task.encoder.class_shares
    if not task.has_classes or not frequencies or not isinstance(classes[0], str):
        return 1
    literals = tuple(str(label).lower() for label in classes)
    if literals in (*BOOLEAN_LITERAL_PAIRS, ("0", "1"), ("negative", "positive")):
        return 1
    return 0 if frequencies[0] < _MAX_RARE_CLASS_FREQUENCY else 1


def _find_class_index(encoder: Encoder, label: Any) -> int:
    names = list(map(str, encoder.classes))
    (index,) = find_name_indices([str(label)], names)
    if index is not None:
        return index
    try:  # 1, 1.0 and True name the same class.
        return encoder.classes.index(float(label))
    except (TypeError, ValueError):
        suggestion = format_suggestion(str(label), names)
        raise UserError(f"The positive class cannot be {label!r}. {suggestion}") from None


def select_f1_thresholds(
    task: Task, positive_index: int | None, f1_thresholds: np.ndarray
) -> np.ndarray:
    """Return the (targets,) thresholds that `threshold="f1"` stands for."""
    indices = [positive_index or 0] if task.has_classes else list(range(task.output_count))
    for index in indices:
        if np.isnan(f1_thresholds[index]):
            raise UserError(
                "The threshold f1 is chosen on validation rows, and this model had none of "
                f"{task.probability_labels[index]!r}. Give a number, or train with a higher "
                "data.val_fraction or with data.folds."
            )
    return f1_thresholds[indices]
