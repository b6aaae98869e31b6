"""Finds the table columns that cannot help to predict a new row."""

import re
from collections.abc import Sequence

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data.source import Column, DataSource, find_name_indices

HIGH_CARDINALITY_THRESHOLD = 20  # levels
# Does not match "Price index" or "day": those are quantities, even if they look like row numbers.
_ID_NAME_PATTERN = re.compile(
    r"[a-z](Id|ID)$|(?i:(^|[\W_])(id|uid|uuid|key)$|^id[\W_]|^(#|no\.?|nr\.?|idx|index)$"
    r"|^(row|obs|seq|sequence|serial|record|case|id|s[lr]?(?=[\W_]*n))[\W_]*"
    r"(no|nr|num|number|names?|id|index)?\W*$)"
)
_MAX_RARE_LEVEL_FRACTION = 0.6  # of the rows, in levels that occur once or twice
_MIN_ID_DISTINCT_FRACTION = 0.95


def find_uninformative_columns(
    source: DataSource, rows: np.ndarray, config: DataConfig, identifiers: Sequence[int | None] = ()
) -> dict[int, str]:
    """Map the index of each column to exclude to the reason, based on `rows` only.

    `identifiers` are the indices of the columns that data.split=auto groups the rows by.
    """
    if not source.is_table:
        return {}
    names = [column.name for column in source.columns]
    explicit_names = (*(config.features or ()), *config.numbers, *config.categories, *config.dates)
    explicit_indices = set(find_name_indices(explicit_names, names))
    (split_index,) = find_name_indices([config.split_column or ""], names)
    reasons = {}
    for index, column in enumerate(source.columns):
        values = source.main.x[:, index][rows]
        is_present = np.isfinite(values)
        is_complete = is_present.all()
        values = values if is_complete else values[is_present]
        if not len(values):
            reasons[index] = "empty"
        elif is_complete and values.min() == values.max():
            reasons[index] = "constant"
        elif index in explicit_indices:
            continue
        elif index in identifiers or (config.split == "group" and index == split_index):
            reasons[index] = "names the groups of the split"
        elif column.kind == "category" and _is_mostly_unique(values):
            reasons[index] = "an id or free text"
        elif column.kind == "number" and is_complete and _is_row_id(column, values):
            reasons[index] = "a row id"
    # If no other column remains, a counter such as a step number is the intended input.
    for fallback in ("a row id", "an id or free text"):
        if len(reasons) == len(names):
            reasons = {index: reason for index, reason in reasons.items() if reason != fallback}
    return reasons


def _is_mostly_unique(codes: np.ndarray) -> bool:
    counts = np.bincount(codes.astype(np.intp))
    level_count = np.count_nonzero(counts)
    if level_count == len(codes):
        return bool(level_count > 2)
    is_mostly_rare = counts[counts <= 2].sum() > _MAX_RARE_LEVEL_FRACTION * len(codes)
    return bool(level_count > HIGH_CARDINALITY_THRESHOLD and is_mostly_rare)


def _is_row_id(column: Column, values: np.ndarray) -> bool:
    if not _ID_NAME_PATTERN.search(column.name) or (values % 1 != 0).any():
        return False
    return len(np.unique(values)) > _MIN_ID_DISTINCT_FRACTION * len(values)
