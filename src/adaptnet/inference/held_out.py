"""A model's predictions for held-out rows: the input of the verdict and of interval calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from adaptnet.data import Dataset, Split
from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import sample_indices
from adaptnet.models.tasks import Task, create_task

# Limits of the sample. A larger one would cost time and change little.
_MAX_ROWS, _MAX_CELLS, _MIN_ROWS = 10_000, 300_000, 1000
_RARE_CLASS_FRACTION = 0.1  # of the rows that a class would have if all were equally frequent


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    """Predictions for a sample of one split of `dataset`. Each fold has its own."""

    dataset: Dataset
    x: np.ndarray  # (N, D), encoded
    y: np.ndarray  # from `decode_targets`
    predicted: np.ndarray  # from `Model.decode`
    weight: np.ndarray | None
    groups: np.ndarray | None = None  # from `Split.groups`

    @classmethod
    def from_split(
        cls,
        dataset: Dataset,
        split: Split,
        predict: Callable[[np.ndarray], np.ndarray],
        fold_count: int = 1,
    ) -> Self:
        """Call `predict` on sampled indices of `split`. `fold_count` divides the sample size."""
        task = create_task(dataset.encoder)
        max_rows = _MAX_CELLS // (dataset.encoder.feature_count + task.output_count)
        row_count = min(_MAX_ROWS, max(_MIN_ROWS, max_rows)) // fold_count
        rows = sample_indices(len(split), row_count)
        weight = select_weights(split.weight, rows)
        if task.has_classes and len(rows) < len(split):
            rows, weight = _add_rare_class_rows(split, rows)
        with np.errstate(over="ignore", invalid="ignore"):
            predicted = predict(rows)
        y = decode_targets(task, split.y[rows])
        groups = None if split.groups is None else split.groups[rows]
        return cls(dataset, split.x[rows], y, predicted, weight, groups)


def _add_rare_class_rows(split: Split, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Resample each class that has too few of `rows`. Return the new rows and their weights."""
    totals = np.bincount(split.y)
    counts = np.bincount(split.y[rows], minlength=len(totals))
    quota = int(_RARE_CLASS_FRACTION * len(rows) / len(totals))
    is_rare = counts < np.minimum(totals, quota)
    if not is_rare.any():
        return rows, select_weights(split.weight, rows)
    parts, factors = [rows[~is_rare[split.y[rows]]]], np.ones(len(totals))
    for label in np.flatnonzero(is_rare):
        parts.append(np.flatnonzero(split.y == label)[sample_indices(int(totals[label]), quota)])
        factors[label] = totals[label] / len(parts[-1]) * len(rows) / len(split)
    rows = np.sort(np.concatenate(parts))
    return rows, factors[split.y[rows]] * (1 if split.weight is None else split.weight[rows])


def decode_targets(task: Task, y: np.ndarray) -> np.ndarray:
    """Return a split's targets as (N, K) unscaled float64 values, class indices or 0/1 labels."""
    y = y.reshape(len(y), -1)
    if not task.is_regression:
        return y.astype(np.int64)
    return task.decode_targets(torch.from_numpy(y.astype(np.float64))).numpy()


def concatenate_weights(folds: Sequence[HeldOutPredictions]) -> np.ndarray | None:
    if all(fold.weight is None for fold in folds):
        return None
    return np.concatenate([np.ones(len(f.y)) if f.weight is None else f.weight for f in folds])


def select_split_rows(split: Split, rows: np.ndarray) -> Split:
    return Split(**{name: array[rows] for name, array in vars(split).items() if array is not None})
