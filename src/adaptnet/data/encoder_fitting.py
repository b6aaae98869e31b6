"""Fits the encoding of input columns.

The set of features is chosen from all non-test rows, so that every fold has the same features.
The statistics (fill, center, scale, range) are weighted, and come from the training rows only.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data import sample_weights
from adaptnet.data.column_screening import HIGH_CARDINALITY_THRESHOLD
from adaptnet.data.encoder import CYCLE_SECONDS, Input
from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import Column, DataSource, gather_columns, iterate_blocks
from adaptnet.errors import UserError
from adaptnet.parallel import map_in_threads

Scaling = tuple[np.ndarray, np.ndarray, np.ndarray]  # center, scale and continuous; see `Encoder`

_PANEL_ROW_BYTES, _MIN_PANEL_COUNT = 256, 16  # A panel is the columns that are copied together.
_MAX_MAGNITUDE = 1e150  # The square of a much larger value overflows float64.
_NORMAL_IQR, _MIN_IQR = 1.349, 0.01  # in standard deviations
_ROUNDING_ERROR_ULPS = 4  # A column with no wider a range counts as constant.
_MIN_DISTINCT_TIMESTAMPS = 20  # for a date to get cyclic features
_MIN_STEPS_PER_CYCLE, _MIN_CYCLE_COUNT = 3, 2
_MIN_PIXEL_COUNT = 48
_SAMPLE_ROW_COUNT = 64
_PIXEL_RANGE_TOLERANCE = 0.05  # as a fraction of the range of all pixels
_MIN_FRACTION_AT_MINIMUM, _MIN_FRACTION_AT_MAXIMUM = 0.9, 0.5  # of the pixel columns


def fit_inputs(
    source: DataSource,
    column_indices: list[int],
    non_test_rows: np.ndarray,
    training_rows: np.ndarray,
    config: DataConfig,
) -> tuple[tuple[Input, ...], Scaling]:
    """Return an `Input` for each of `column_indices`, and the scaling of their features."""
    x, weight = source.main.x, select_weights(source.main.weight, non_test_rows)
    is_training = np.isin(non_test_rows, training_rows, kind="table")
    fitted: dict[int, Input] = {}
    # Indexed by source column. They apply to its first feature.
    centers, scales = np.zeros(x.shape[1]), np.ones(x.shape[1])
    is_continuous = np.zeros(x.shape[1], bool)
    numeric = [index for index in column_indices if source.columns[index].kind != "category"]

    rows = np.concatenate([non_test_rows[is_training], non_test_rows[~is_training]])
    training_count, training_weight = int(is_training.sum()), select_weights(weight, is_training)

    def fit_panel(indices: list[int]) -> None:
        panel = gather_columns(x, rows, indices)
        for block in iterate_blocks(*panel.shape):
            block_indices = indices[block]
            columns = [source.columns[index] for index in block_indices]
            items, scaling = _fit_numeric_columns(
                columns, panel[block], training_count, training_weight, config
            )
            fitted.update(zip(block_indices, items, strict=True))
            centers[block_indices], scales[block_indices], is_continuous[block_indices] = scaling

    # A panel spans whole cache lines of each row, unless that would copy much of `x` at once.
    min_panel_count = max(_MIN_PANEL_COUNT, len(numeric) * x.itemsize // _PANEL_ROW_BYTES)
    panels = iterate_blocks(len(numeric), len(non_test_rows), len(numeric) // min_panel_count)
    map_in_threads(fit_panel, [numeric[panel] for panel in panels])
    for index in set(column_indices) - set(numeric):
        column, codes = source.columns[index], x[:, index][non_test_rows]
        fitted[index] = _fit_category(column, codes, is_training, weight, config.max_levels)

    inputs: list[Input] = []
    for index in column_indices:
        inputs.append(replace(fitted[index], start=inputs[-1].span.stop if inputs else 0))
    width = inputs[-1].span.stop
    center, scale, continuous = np.zeros(width), np.ones(width), np.zeros(width, bool)
    starts = [item.start for item in inputs]
    continuous[starts] = is_continuous[column_indices]
    if config.scaling != "none":
        center[starts], scale[starts] = centers[column_indices], scales[column_indices]
        if continuous.mean() > 0.5 and (source.is_image or is_pixel_data(inputs)):
            # Pixels share one scale, since a rarely nonzero pixel has almost no variance.
            varying = [item.start for item in inputs if item.low != item.high] or starts
            scale[starts] = np.sqrt(np.mean(scale[varying] ** 2))
    return tuple(inputs), (center, scale, continuous)


def _fit_numeric_columns(
    columns: list[Column],
    values: np.ndarray,
    training_count: int,
    weight: np.ndarray | None,
    config: DataConfig,
) -> tuple[list[Input], Scaling]:
    """Fit `values` (columns, non-test rows), whose missing values are overwritten.

    The first `training_count` rows are the training rows, which `weight` applies to.
    """
    is_present = np.isfinite(values)
    has_missing = ~is_present.all(axis=1)
    train = values[:, :training_count].astype(np.float64)
    medians = np.zeros(len(columns))
    for i in np.flatnonzero(has_missing):
        present = is_present[i, :training_count]
        if present.any():
            present_weight = select_weights(weight, present)
            medians[i] = sample_weights.compute_weighted_median(train[i, present], present_weight)
        train[i, ~present] = medians[i]
        values[i, ~is_present[i]] = values[i, is_present[i].argmax()] if present.any() else 0
    minimum, maximum = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    for column, extremes in zip(columns, np.hstack([minimum, maximum]).astype(float), strict=True):
        validate_magnitude(column.name, extremes)
    for sample in (values[:, :_SAMPLE_ROW_COUNT], values):  # The first rows mostly suffice.
        if (is_continuous := ((sample > minimum) & (sample < maximum)).any(axis=1)).all():
            break
    low, high = train.min(axis=1), train.max(axis=1)
    center, scale = sample_weights.compute_weighted_mean_and_std(train, weight, axis=1)
    fill = np.where(has_missing, medians, center)
    if config.scaling == "robust":
        q1, center, q3 = sample_weights.compute_weighted_quantiles(train, weight, [0.25, 0.5, 0.75])
        # If most values are nearly equal, the interquartile range does not measure the spread.
        scale = np.where(q3 - q1 > _MIN_IQR * scale, (q3 - q1) / _NORMAL_IQR, scale)
    # Half the range is the std of a balanced binary column, and encodes a rare value within ±2.
    scale = np.where(is_continuous, scale, (high - low) / 2)
    tolerance = np.maximum(_ROUNDING_ERROR_ULPS * np.spacing(np.abs(center)), 1 / _MAX_MAGNITUDE)
    is_constant = high - low <= tolerance
    center = np.where(is_constant, low, center)
    scale = np.where(is_constant, np.maximum(abs(low), 1), scale)
    inputs = [
        Input(
            **vars(replace(column, levels=())),
            low=float(low[i]),
            high=float(high[i]),
            fill=(float(fill[i]),),
            cycles=_detect_calendar_cycles(values[i]) if column.kind == "date" else (),
            flagged=bool(has_missing[i]),
        )
        for i, column in enumerate(columns)
    ]
    return inputs, (center, scale, is_continuous)


def validate_magnitude(column_name: str, values: np.ndarray) -> None:
    if abs(largest := values[np.abs(values).argmax()]) > _MAX_MAGNITUDE:
        raise UserError(
            f"The column {column_name!r} holds {largest:g}, and the limit is {_MAX_MAGNITUDE:g}. "
            "If that marks a missing value, empty the cell."
        )


def _detect_calendar_cycles(seconds: np.ndarray) -> tuple[str, ...]:
    """Return the cycles that the timestamps sample finely enough and span at least twice."""
    times = np.unique(seconds)
    if len(times) < _MIN_DISTINCT_TIMESTAMPS:
        return ()
    shortest = _MIN_STEPS_PER_CYCLE * np.median(np.diff(times))
    longest = (times[-1] - times[0]) / _MIN_CYCLE_COUNT
    return tuple(name for name, period in CYCLE_SECONDS.items() if shortest <= period <= longest)


def _fit_category(
    column: Column,
    codes: np.ndarray,
    is_training: np.ndarray,
    weight: np.ndarray | None,
    max_levels: int,
) -> Input:
    def count_levels(mask: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        levels = codes[mask].astype(np.intp)
        return np.bincount(levels, select_weights(weight, mask), minlength=len(column.levels))

    is_present = np.isfinite(codes)
    counts = count_levels(is_present, None)
    totals = counts if weight is None else count_levels(is_present, weight)
    kept = np.sort(np.argsort(-totals[: len(column.levels)], kind="stable")[:max_levels])
    # In a high-cardinality column, a level that occurs once could only memorize its row.
    min_count = 2 if np.count_nonzero(counts) > HIGH_CARDINALITY_THRESHOLD else 1
    kept = kept[np.maximum(counts, totals)[kept] >= min_count]
    levels = tuple(column.levels[code] for code in kept)
    pooled_codes = np.setdiff1d(np.flatnonzero(counts), kept)
    pooled = tuple(column.levels[code] for code in pooled_codes if code < len(column.levels))
    has_other = bool(len(pooled_codes))
    attributes = vars(replace(column, levels=levels))
    item = Input(**attributes, other=has_other, flagged=not is_present.all(), pooled_levels=pooled)
    totals = count_levels(is_present & is_training, weight)
    frequencies = totals[kept] / (totals.sum() or 1)
    fill = list(frequencies[len(levels) - len(item.one_hot_levels) :])
    if has_other:
        fill.append(1 - frequencies.sum())
    return replace(item, fill=tuple(map(float, fill)))


def is_pixel_data(inputs: Sequence[Input]) -> bool:
    """Detect many columns with one name stem, a common minimum and mostly a common maximum."""
    if len(inputs) < _MIN_PIXEL_COUNT or any(item.kind != "number" for item in inputs):
        return False
    lows, highs = np.array([(item.low, item.high) for item in inputs]).T
    tolerance = _PIXEL_RANGE_TOLERANCE * (highs.max() - lows.min())
    return bool(
        len({re.sub(r"\d+", "", item.name) for item in inputs}) == 1
        and np.mean(lows <= lows.min() + tolerance) > _MIN_FRACTION_AT_MINIMUM
        and np.mean(highs >= highs.max() - tolerance) > _MIN_FRACTION_AT_MAXIMUM
    )
