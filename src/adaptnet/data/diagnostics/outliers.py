"""Detects outlying targets, and sentinel values such as -200 that stand for a missing value."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.config.missing_markers import flatten_markers, format_markers_override
from adaptnet.data.encoder import Encoder
from adaptnet.data.source import DataSource
from adaptnet.errors import format_list

_BASE_OUTLIER_LIMIT = 3  # More extreme values than this are a cluster, unless the dataset is large.
_SAMPLE_ROW_COUNT = 1000
# For a warning about a target:
_WARNING_GAP_RATIO, _ROWS_PER_WARNING_OUTLIER, _MIN_ROW_COUNT = 5, 100, 12
# For dropping its row. The ratio protects a capped or discrete target, which has no tail to test.
_DROP_GAP_RATIO, _ROWS_PER_DROPPED_OUTLIER = 3, 2000
_FALSE_POSITIVE_RATE = 0.01  # at rank 1 of a power-law tail; it decays as 1 / rank³
_MIN_TAIL_LENGTH, _DEFAULT_TAIL_LENGTH, _MAX_TAIL_LENGTH, _ROWS_PER_TAIL_RANK = 6, 12, 30, 25

_SENTINEL_PATTERN = re.compile(r"-[1-9]\d*|-?99+[89]?(\.9+)?")
_MIN_DISTINCT_INLIERS = 6  # for a sentinel to be distinguishable from them
_MAX_NEGATIVE_SENTINEL = -9  # If the other values start at 0, then -1 may be a valid value.
# From zero to the mean and to the nearest of the other values, in their standard deviations.
_MIN_ZERO_TO_MEAN, _MIN_ZERO_TO_NEAREST = 3.5, 1.25
_MAX_ZERO_FRACTION = 0.4  # More zeros usually mean "none", as in an amount of an ingredient.


def find_extreme_target_rows(
    source: DataSource, rows: np.ndarray, messages: list[str]
) -> np.ndarray:
    """Return the `rows` whose target is implausible even for a heavy tail, and warn of each."""
    max_count = _BASE_OUTLIER_LIMIT + len(rows) // _ROWS_PER_DROPPED_OUTLIER
    tail_length = min(max(_DEFAULT_TAIL_LENGTH, len(rows) // _ROWS_PER_TAIL_RANK), _MAX_TAIL_LENGTH)
    dropped = []
    for target, y in zip(source.targets, source.main.y[rows].T, strict=True):
        indices, gap = _find_outliers(y - np.median(y), max_count, _DROP_GAP_RATIO, tail_length)
        indices = [i for i in indices if not _has_extreme_input(source, rows, i, gap)]
        if indices:
            values = format_list([f"{value:g}" for value in y[indices]])
            messages.append(
                f"left out {source.format_row_locations(rows[indices])}, where the target "
                f"{target.name!r} is {values}, too far from all other values to be real. If it is "
                "real, add data.drop_wild_targets=false"
            )
        dropped.append(rows[indices])
    return np.unique(np.concatenate(dropped))


def collect_outlier_warnings(
    source: DataSource, encoder: Encoder, config: DataConfig, dropped_rows: np.ndarray
) -> list[str]:
    """Warn of sentinels, and of outlying targets outside the already reported `dropped_rows`."""
    columns_by_sentinel: dict[str, dict[str, float]] = {}  # the fraction of rows, by column name

    def record_sentinels(name: str, values: np.ndarray, *extremes: Any) -> list[float]:
        sentinels = [value for value in extremes if _is_sentinel(value, values)]
        for value in sentinels:
            columns_by_sentinel.setdefault(f"{value:.12g}", {})[name] = np.mean(values == value)
        return sentinels

    def format_missing_hint(names_by_marker: Mapping[str, Collection[str]]) -> str:
        if not source.is_table:
            return "write NaN"
        markers: list[str] = []
        for marker, names in names_by_marker.items():
            is_shared = marker == "0" or _occurs_in_other_columns(source, marker, names)
            markers += flatten_markers(dict.fromkeys(names, marker)) if is_shared else [marker]
        return f"add {format_markers_override([*config.missing, *markers])}"

    messages = []
    for name, y in zip(encoder.target_names, source.main.y.T, strict=True):
        if encoder.task != "regression":
            break
        sentinels = record_sentinels(name, y, np.nanmin(y), np.nanmax(y))
        valid = np.flatnonzero(np.isfinite(y) & ~np.isin(y, sentinels))
        if len(valid) < _MIN_ROW_COUNT:
            continue
        deviations = y[valid] - np.median(y[valid[:: 1 + len(valid) // _SAMPLE_ROW_COUNT]])
        max_count = max(_BASE_OUTLIER_LIMIT, len(valid) // _ROWS_PER_WARNING_OUTLIER)
        indices, _ = _find_outliers(deviations, max_count, _WARNING_GAP_RATIO)
        if len(rows := np.setdiff1d(valid[indices], dropped_rows)):
            texts = [np.format_float_positional(value, trim="-") for value in y[rows[:20]]]
            hint = format_missing_hint({text: [name] for text in texts})
            messages.append(
                f"the target {name!r} is {format_list(texts)} ({source.format_row_locations(rows)})"
                f", far from all other values. If that is a mistake, correct it, {hint} to leave "
                "it out, or add trainer.loss=huber to limit its influence"
            )
    index_by_name = {column.name: index for index, column in enumerate(source.columns)}
    for item in encoder.inputs:
        if item.kind == "number":
            values = source.main.x[:, index_by_name[item.name]]
            record_sentinels(item.name, values, item.low, item.high)
    if columns_by_sentinel:
        parts = [
            f"{text} in {format_list([f'{n!r} ({fraction:.1%})' for n, fraction in names.items()])}"
            for text, names in columns_by_sentinel.items()
        ]
        hint = format_missing_hint(columns_by_sentinel)
        messages.append(f"{' and '.join(parts)} may mark a missing value. If so, {hint}")
    return messages


def _occurs_in_other_columns(source: DataSource, marker: str, names: Collection[str]) -> bool:
    pairs = zip(source.columns + source.targets, [*source.main.x.T, *source.main.y.T], strict=True)
    return any(
        column.kind == "number" and column.name not in names and (values == float(marker)).any()
        for column, values in pairs
    )


def _find_outliers(
    deviations: np.ndarray, max_count: int, min_gap_ratio: float, tail_length: int = 0
) -> tuple[list[int], float]:
    """Return the indices of at most `max_count` values beyond a gap, and the gap's ratio.

    A gap is the ratio of consecutive absolute `deviations` from the median, in descending order.
    With a `tail_length`, it must also be significant against that many following gaps.
    """
    distances = np.abs(deviations)
    # A tail comprises at most half of the nonzero distances.
    available_count = int(np.count_nonzero(distances)) // (2 if tail_length else 1)
    largest = _select_largest(distances, min(max_count + tail_length + 1, available_count))
    with np.errstate(over="ignore"):
        gaps = largest[:-1] / largest[1:]
    for index in np.flatnonzero(gaps[:max_count] > min_gap_ratio)[::-1]:
        if not tail_length or _is_significant_gap(gaps, int(index) + 1, tail_length):
            return np.flatnonzero(distances > largest[index + 1]).tolist(), float(gaps[index])
    return [], 1.0


def _is_significant_gap(gaps: np.ndarray, rank: int, tail_length: int) -> bool:
    """Test the gap at the 1-based `rank` against a power-law tail.

    In such a tail, rank × log(gap) is exponentially distributed with one mean for all ranks
    (Rényi's representation, as in Hill's estimator). For a lighter tail the test is conservative.
    """
    spacings = np.arange(1, len(gaps) + 1) * np.log(gaps)
    tail = spacings[rank : rank + tail_length]
    if len(tail) < _MIN_TAIL_LENGTH:
        return False
    threshold = tail.sum() * ((_FALSE_POSITIVE_RATE / rank**3) ** (-1 / len(tail)) - 1)
    return bool(spacings[rank - 1] > threshold)


def _select_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` largest `values`, in descending order."""
    return -np.sort(np.partition(-values, count - 1)[:count])


def _has_extreme_input(source: DataSource, rows: np.ndarray, index: int, gap_ratio: float) -> bool:
    """Check whether an input of `rows[index]` is extreme too, like a large country's population."""
    for column, values in zip(source.columns, source.main.x.T, strict=True):
        values = values[rows].astype(np.float64)
        present = values[np.isfinite(values)]
        if column.kind == "number" and len(present) > _BASE_OUTLIER_LIMIT:
            median = np.median(present)
            max_inlier = _select_largest(np.abs(present - median), _BASE_OUTLIER_LIMIT + 1)[-1]
            if max_inlier > 0 and abs(values[index] - median) > gap_ratio / 2 * max_inlier:
                return True
    return False


def _is_sentinel(extreme: float, values: np.ndarray) -> bool:
    """Check whether the minimum or maximum looks like a marker, repeats, and is isolated."""
    if extreme == 0:
        return _is_zero_isolated(values[:: 1 + len(values) // _SAMPLE_ROW_COUNT])
    if not _SENTINEL_PATTERN.fullmatch(f"{extreme:.12g}"):
        return False
    for sample in (values[:_SAMPLE_ROW_COUNT], values):  # The first rows rule out most columns.
        others = sample[(sample != extreme) & np.isfinite(sample)]
        if len(others):
            low, high = float(others.min()), float(others.max())
            is_only_negative = extreme < 0 < low or (extreme <= _MAX_NEGATIVE_SENTINEL and low == 0)
            if not is_only_negative and max(low - extreme, extreme - high) <= (high - low) / 2:
                return False
    is_repeated = int(np.count_nonzero(values == extreme)) > 1
    return is_repeated and len(np.unique(others)) >= _MIN_DISTINCT_INLIERS


def _is_zero_isolated(values: np.ndarray) -> bool:
    """Check whether a minority of zeros lies far below the bulk, as in a measured quantity."""
    others = np.abs(values[(values != 0) & np.isfinite(values)], dtype=np.float64)
    if not 1 < np.count_nonzero(values == 0) <= _MAX_ZERO_FRACTION * len(values) or not len(others):
        return False
    std = others.std()
    is_far = others.mean() > _MIN_ZERO_TO_MEAN * std and others.min() > _MIN_ZERO_TO_NEAREST * std
    return bool(is_far) and len(np.unique(others)) >= 2 * _MIN_DISTINCT_INLIERS
