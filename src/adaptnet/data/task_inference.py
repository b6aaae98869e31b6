"""Infers the task (regression, classification or multilabel) and the classes from the targets."""

import re

import numpy as np

from adaptnet.config import DataConfig, Task
from adaptnet.data.source import Column, DataSource, Label
from adaptnet.errors import UserError, format_override

_CLASS_NAME_PATTERN = re.compile(
    r"(?i)(^|[^a-z])(class|label|category|species|type|digit|cluster|code|id)$"
)
_QUANTITY_NAME_PATTERN = re.compile(
    r"(?i)(^|[^a-z])(count|cnt|num|visit|rating|star|score|quality|price|age|duration|minute|hour"
    r"|day|week|year)s?($|[^a-z])"
)
_LOW_CARDINALITY_THRESHOLD, _MAX_CLASS_COUNT = 10, 1000
_MAX_RAW_CLASS_COUNT = 10**6
_MAX_UNCHECKED_CLASS_COUNT = 50  # More classes require an average of two rows per class.
_MIN_ORDINAL_VALUE_COUNT = 5  # Fewer classes are often ordered by chance, as in iris.
_WEAK_TREND, _MODERATE_TREND, _STRONG_TREND = 0.25, 0.5, 0.7  # see `_compute_trend_fraction`
_SAMPLE_ROW_COUNT, _SAMPLE_COLUMN_COUNT = 5000, 256
_MIN_ROWS_PER_CLASS = 4  # on average
_MAX_IMBALANCE_RATIO = 3  # largest to smallest class size, for classes to count as balanced
_MIN_TREND_Z_SCORE, _MIN_DIFFERENCE_Z_SCORE = 4, 6


def resolve_task(source: DataSource, rows: np.ndarray, config: DataConfig) -> tuple[Task, str]:
    """Return the validated task and the reason for it. `rows` must have no missing target."""
    y = source.main.y[rows]
    if config.task != "auto":
        task, reason = config.task, "set by data.task"
    elif source.task is not None:
        task, reason = source.task, ""
    else:
        task, reason = _infer_task(source, rows, y)
    if task == "classification" and len(source.targets) > 1:
        raise UserError(
            f"Classification takes one target, but there are {len(source.targets)}. "
            "Name one in data.target. For columns of 0 and 1, the task is multilabel."
        )
    for target, values in zip(source.targets, y.T, strict=True):
        if target.kind == "date":
            raise UserError(f"The target {target.name!r} holds dates. Predict a number of days.")
        if task == "regression" and target.kind == "category":
            raise UserError(
                f"The target {target.name!r} holds labels such as {target.levels[0]!r}, so it "
                "cannot be a regression target. To classify it alone, add "
                f"{format_override('data.target', target.name)} data.task=classification"
            )
        if task == "multilabel" and not _is_binary_target(target, values):
            raise UserError(f"data.task=multilabel needs 0 or 1 in the target {target.name!r}.")
    return task, reason


def encode_classes(
    source: DataSource, values: np.ndarray, config: DataConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct target `values`, and each row's class index."""
    if source.input_format:  # Raw labels are the class indices themselves.
        return _list_class_indices(source), values.astype(np.intp)
    classes, labels = np.unique(values, return_inverse=True)
    target = source.targets[0]
    if len(classes) < 2:
        raise UserError(
            f"The target {target.name!r} has only one class, "
            f"{get_class_labels(target, classes)[0]!r}. Classification needs two or more."
        )
    if len(classes) > max(_MAX_UNCHECKED_CLASS_COUNT, len(values) / 2):
        hint = "Check data.target and data.task."
        if source.is_table and target.levels and str(target.levels[0])[0].isdigit():
            override = config.format_append_override("numbers", target.name)
            hint = f"If they are amounts, add {override}"
        raise UserError(
            f"The target {target.name!r} has {len(classes):,} different values in "
            f"{len(values):,} rows, too many to be classes. {hint}"
        )
    return classes, labels


def _list_class_indices(source: DataSource) -> np.ndarray:
    parts = (source.main, source.val, source.test)
    labels = np.concatenate([part.y[:, 0] for part in parts if part is not None])
    if (labels % 1).any() or not 0 <= labels.min() <= labels.max() < _MAX_RAW_CLASS_COUNT:
        raise UserError(
            f"Raw class labels must be integers from 0 to {_MAX_RAW_CLASS_COUNT - 1:,}, got "
            f"{labels.min():g} to {labels.max():g}. For amounts, set data.task=regression."
        )
    return np.arange(max(labels.max() + 1, 2))


def get_class_labels(target: Column, values: np.ndarray) -> tuple[Label, ...]:
    """Return the original label of each of a target's distinct `values`."""
    if target.levels:
        return tuple(target.levels[int(code)] for code in values)
    return tuple(map(int if (values % 1 == 0).all() else float, values))


def _is_binary_target(target: Column, values: np.ndarray) -> bool:
    return target.kind != "category" and bool(((values == 0) | (values == 1)).all())


def _infer_task(source: DataSource, rows: np.ndarray, y: np.ndarray) -> tuple[Task, str]:
    target = source.targets[0]
    if len(source.targets) > 1:
        if all(map(_is_binary_target, source.targets, y.T)):
            return "multilabel", "every target is 0 or 1"
        return "regression", f"the {len(source.targets)} targets are numbers"
    if target.kind != "number":
        return "classification", "the target holds labels"
    if (y != np.rint(y)).any():
        return "regression", "the target holds fractional numbers"
    values, counts = np.unique(y, return_counts=True)
    if len(values) == 1:
        raise UserError(
            f"The target {target.name!r} is {values[0]:g} in every row, so there is "
            "nothing to learn. Check data.target."
        )
    task = _infer_integer_target_task(source, rows, values, counts)
    if task is None:
        raise UserError(
            f"The target {target.name!r} takes {len(values)} integer values from "
            f"{values[0]:.0f} to {values[-1]:.0f}. Add data.task=regression if they are counts, "
            "ratings or other amounts, or data.task=classification if they are class labels."
        )
    return task, f"the target takes {len(values):,} integer values"


def _infer_integer_target_task(
    source: DataSource, rows: np.ndarray, values: np.ndarray, counts: np.ndarray
) -> Task | None:
    """Return None if the task is ambiguous. `values` are sorted, and occur `counts` times."""
    target, cardinality = source.targets[0], len(values)
    name = re.sub(r"([a-z])([A-Z])", r"\1 \2", target.name)
    has_repeats = cardinality <= _MAX_CLASS_COUNT and len(rows) >= _MIN_ROWS_PER_CLASS * cardinality
    suggests_classes = cardinality == 2 or _CLASS_NAME_PATTERN.search(name)
    if values.tolist() == [0, 1] or (has_repeats and suggests_classes):
        return "classification"
    # Class indices are consecutive from 0 or 1, and usually balanced.
    is_consecutive = values[0] in (0, 1) and values[-1] - values[0] + 1 == cardinality
    is_balanced = is_consecutive and counts.min() >= counts.max() / _MAX_IMBALANCE_RATIO
    has_few_values = cardinality <= _LOW_CARDINALITY_THRESHOLD
    may_be_ordinal = cardinality >= _MIN_ORDINAL_VALUE_COUNT
    is_quantity = target.unit or _QUANTITY_NAME_PATTERN.search(name)
    if is_quantity or not has_repeats or not (has_few_values or is_consecutive):
        return "regression"
    if is_balanced and (source.is_image or (values[0] == 0 and not may_be_ordinal)):
        return "classification"
    trend = _compute_trend_fraction(source, rows)
    if trend is None:
        if is_balanced and values[0] == 0:
            return "classification"
        return None if has_few_values else "regression"
    if trend < _MODERATE_TREND and is_balanced:
        return "classification"
    if has_few_values:
        is_ordinal = trend > _STRONG_TREND and may_be_ordinal
        return "regression" if is_ordinal and not is_balanced else None
    return None if trend < _WEAK_TREND else "regression"


def _compute_trend_fraction(source: DataSource, rows: np.ndarray) -> float | None:
    """Return the fraction of the inputs' between-class variance that is linear in target rank.

    It is near 1 for a quantity, low for classes, and None if no input depends on the target.
    """
    rows = rows[:: 1 + len(rows) // _SAMPLE_ROW_COUNT]
    _, rank, counts = np.unique(source.main.y[rows, 0], return_inverse=True, return_counts=True)
    standardized_rank = (rank - rank.mean()) / (rank.std() or 1)
    degrees_of_freedom = len(counts) - 1
    threshold = degrees_of_freedom + _MIN_DIFFERENCE_Z_SCORE * (2 * degrees_of_freedom) ** 0.5
    numeric = [index for index, column in enumerate(source.columns) if column.kind != "category"]
    trend = total = 0.0
    for index in numeric[:: 1 + len(numeric) // _SAMPLE_COLUMN_COUNT]:
        # Ranks are robust to outliers and missing values.
        x = np.searchsorted(np.sort(source.main.x[rows, index]), source.main.x[rows, index])
        x = (x - x.mean()) / (x.std() or 1)
        # Under independence, these sums of squares are χ²(1) and χ²(degrees_of_freedom).
        linear = (x @ standardized_rank) ** 2 / len(x)
        between = (np.bincount(rank, x) ** 2 / counts).sum()
        if linear > _MIN_TREND_Z_SCORE**2 or between > threshold:
            trend, total = trend + linear, total + max(linear, between - degrees_of_freedom)
    return trend / total if total else None
