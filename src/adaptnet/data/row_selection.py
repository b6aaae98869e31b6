"""Filters the rows of a source, and selects those of each split."""

from dataclasses import dataclass, replace

import numpy as np

from adaptnet.config import DataConfig, Task
from adaptnet.data.diagnostics.leakage import drop_duplicate_rows
from adaptnet.data.diagnostics.outliers import find_extreme_target_rows
from adaptnet.data.encoder_fitting import validate_magnitude
from adaptnet.data.grouping.row_groups import RowGroups, find_row_groups
from adaptnet.data.source import DataSource, RawRows
from adaptnet.data.splits import TEST, TRAIN, UNUSED, VAL, assign_splits
from adaptnet.data.subsampling import select_training_rows
from adaptnet.data.task_inference import encode_classes, resolve_task
from adaptnet.errors import UserError

# A larger fraction of held-out rows with an unknown class suggests inconsistent label spelling.
_MAX_UNKNOWN_CLASS_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class RowSelection:
    """Indices into `source.main`. `val` and `test` index `source.val` and `source.test` if set."""

    usable: np.ndarray
    row_groups: RowGroups  # of `usable`
    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    non_test: np.ndarray  # the same in every fold
    outliers: np.ndarray  # dropped under data.drop_wild_targets
    is_split: bool  # whether the split kept any usable row of `source.main` out of training
    train_targets: np.ndarray  # (rows, K), after data.label_noise
    task: Task
    task_reason: str
    classes: np.ndarray  # sorted target values; empty unless the task is classification
    groups: np.ndarray | None  # the label of each row of `source.main`, if the split is by groups


def select_rows(source: DataSource, config: DataConfig, messages: list[str]) -> RowSelection:
    """Resolve the task and split the usable rows. Append warnings to `messages`."""
    rows = _find_usable_rows(source.main, "rows", messages)
    if config.drop_duplicates and len(rows):
        rows = drop_duplicate_rows(source, rows, config, messages)
    if len(rows) < 2:
        raise UserError(
            f"Training needs at least 2 rows with a target, but {source.origin} has {len(rows)}."
        )
    y = source.main.y[rows]
    for target, values in zip(source.targets, y.T, strict=True):
        validate_magnitude(target.name, values)
    task, task_reason = resolve_task(source, rows, config)
    classes, labels = y[:0, 0], None
    if task == "classification":
        classes, labels = encode_classes(source, y[:, 0], config)
    elif config.label_noise:
        raise UserError(
            f"data.label_noise requires classification, but the task is {task}. Remove it, or set "
            "data.task=classification. The built-in regression datasets take data.noise."
        )

    row_groups = find_row_groups(source, rows, task == "classification", config)
    messages += row_groups.format_entity_messages()
    split_ids = _assign_source_splits(source, rows, labels, row_groups, config)
    non_test = rows[split_ids != TEST]
    outliers = rows[:0]
    if config.drop_wild_targets and task == "regression":
        outliers = find_extreme_target_rows(source, non_test, messages)
        split_ids[np.isin(rows, outliers)] = UNUSED
    train, val, test = (rows[split_ids == split_id] for split_id in (TRAIN, VAL, TEST))
    if source.test is not None:
        test = _select_held_out_rows(source.test, "test rows", classes, messages)
    if source.val is not None:
        val = _select_held_out_rows(source.val, "validation rows", classes, messages)
    is_split = len(train) < len(rows)
    train, train_targets = select_training_rows(source, train, classes, config)
    splits = train, val, test, non_test, outliers, is_split
    groups = source.split_values if config.split == "group" else None
    if row_groups.groups is not None:
        groups = np.zeros(len(source.main), np.intp)
        groups[rows] = row_groups.groups
    targets = train_targets, task, task_reason, classes
    return RowSelection(rows, row_groups, *splits, *targets, groups)


def _assign_source_splits(
    source: DataSource,
    rows: np.ndarray,
    labels: np.ndarray | None,
    row_groups: RowGroups,
    config: DataConfig,
) -> np.ndarray:
    """Call `assign_splits`, without holding out rows for a split that `source` predefines."""
    if source.val is not None:
        if config.folds is not None or config.val_fraction not in (0, DataConfig.val_fraction):
            origin = "data.val_path" if config.val_path else source.origin
            conflict = f"data.val_fraction={config.val_fraction}"
            if config.folds is not None:
                conflict = "folds (data.folds, or those of tune)"
            raise UserError(
                f"{origin} provides its own validation rows, which conflict with {conflict}. "
                "Train without that, or add the validation rows to the training rows."
            )
        config = replace(config, val_fraction=0.0)
    if source.test is not None:
        config = replace(config, test_fraction=0.0)
    if config.split == "time" and source.split_column_type == "category":
        override = config.format_append_override("dates", str(config.split_column))
        raise UserError(
            f"data.split=time needs dates or numbers, but {config.split_column!r} holds text. "
            f"If those are dates, add {override} and give any unusual pattern in data.date_format."
        )
    split_values = row_groups.groups
    if config.is_split_by_column and source.split_values is not None:
        split_values = source.split_values[rows]
    return assign_splits(len(rows), labels, split_values, config)


def _find_usable_rows(raw: RawRows, noun: str, messages: list[str]) -> np.ndarray:
    """Return the indices of the rows that have every target and a weight above 0."""
    rows = np.flatnonzero(np.isfinite(raw.y).all(axis=1))
    if count := len(raw) - len(rows):
        messages.append(f"left out {count:,} of {len(raw):,} {noun} with no target")
    if raw.weight is not None and (zero_count := np.count_nonzero(raw.weight[rows] == 0)):
        messages.append(f"left out {zero_count:,} of {len(raw):,} {noun} with a weight of 0")
        return rows[raw.weight[rows] > 0]
    return rows


def _select_held_out_rows(
    raw: RawRows, noun: str, classes: np.ndarray, messages: list[str]
) -> np.ndarray:
    """Return the usable rows of a predefined split, except those of an unknown class."""
    rows = _find_usable_rows(raw, noun, messages)
    if not len(classes):
        return rows
    is_known = np.isin(raw.y[rows, 0], classes)
    if count := np.count_nonzero(~is_known):
        message = f"{count:,} of {len(rows):,} {noun} have a class that no other row has"
        if count > _MAX_UNKNOWN_CLASS_FRACTION * len(rows):
            raise UserError(f"{message}. Spell the labels identically in both files.")
        messages.append(f"{message}, and are left out")
    return rows[is_known]
