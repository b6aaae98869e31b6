"""Detects leakage into the held-out splits: duplicate rows, and random splits of a time series."""

import re

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data.column_screening import find_uninformative_columns
from adaptnet.data.source import Column, DataSource, iterate_blocks, sample_indices
from adaptnet.errors import format_override

_SAMPLE_ROW_COUNT = 2000
_MIN_DUPLICATE_COUNT, _MIN_DUPLICATE_FRACTION = 3, 0.1
_MIN_TARGET_AGREEMENT = 0.95  # among rows with equal inputs
_MAX_CHANCE_MATCHES = 0.01  # expected per held-out row, assuming independent columns

_TIME_NAME_PATTERN = re.compile(
    r"(?i)(^|[\W_])(year|yr|quarter|month|week|day|date|time(stamp)?|period)$"
)
_MIN_ROW_COUNT, _MIN_DISTINCT_TIMESTAMPS = 30, 4
_MIN_MONOTONIC_FRACTION = 0.8  # of the date steps; in a panel, the dates restart with each series
_MIN_AUTOCORRELATION, _SMOOTH_AUTOCORRELATION, _MIN_Z_SCORE = 0.2, 0.9, 4
_MAX_EXAMINED_COLUMNS = 20


def _hash_rows(*matrices: np.ndarray) -> np.ndarray:
    """Return (rows,) uint64 hashes, equal for rows that are equal in each of `matrices`."""
    rng, hashes = np.random.default_rng(0), np.zeros(len(matrices[0]), np.uint64)
    for matrix in matrices:
        factors = rng.integers(2**64, size=matrix.shape[1] * matrix.itemsize // 4, dtype=np.uint64)
        for block in iterate_blocks(*matrix.shape):
            hashes[block] += np.ascontiguousarray(matrix[block]).view(np.uint32) @ factors
    return hashes


def drop_duplicate_rows(
    source: DataSource, rows: np.ndarray, config: DataConfig, messages: list[str]
) -> np.ndarray:
    """Drop `rows` that equal an earlier or predefined held-out row, ignoring id columns."""
    excluded = find_uninformative_columns(source, rows, config)
    columns = [index for index in range(len(source.columns)) if index not in excluded]
    held_out = [raw for raw in (source.test, source.val) if raw is not None]
    hashes = [
        _hash_rows(raw.x[block, columns].astype(np.float64), raw.y[block])
        for raw in (*held_out, source.main)
        for block in iterate_blocks(*raw.x.shape)
    ]
    offset = sum(map(len, held_out))
    candidates = np.append(np.arange(offset), offset + rows)
    first_indices = np.sort(np.unique(np.concatenate(hashes)[candidates], return_index=True)[1])
    distinct = rows[first_indices[first_indices >= offset] - offset]
    if count := len(rows) - len(distinct):
        messages.append(f"left out {count:,} of {len(rows):,} rows that repeat another")
    return distinct


class DuplicateRowDetector:
    """A hash index of encoded training rows, in which held-out rows are looked up."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self._x = x
        self._input_hashes, self._row_hashes = map(np.sort, _hash_inputs_and_rows(x, y))

    def compute_duplicate_fraction(self, x: np.ndarray, y: np.ndarray) -> float:
        """Estimate the fraction of these rows that are training rows, or return 0 if harmless.

        Rows with low-cardinality inputs coincide by chance, and new rows will too.
        """
        rows = sample_indices(len(x), _SAMPLE_ROW_COUNT)
        input_hashes, row_hashes = _hash_inputs_and_rows(x[rows], y[rows])
        count = _count_matches(row_hashes, self._row_hashes)
        if count < max(_MIN_DUPLICATE_COUNT, _MIN_DUPLICATE_FRACTION * len(rows)):
            return 0.0
        if count < _MIN_TARGET_AGREEMENT * _count_matches(input_hashes, self._input_hashes):
            return 0.0
        indices = sample_indices(len(self._x), _SAMPLE_ROW_COUNT)
        shuffled = self._x[np.random.default_rng(0).permutation(indices)]
        match_probability = float((shuffled[1:] == shuffled[:-1]).mean(axis=0).prod())
        return 0.0 if len(self._x) * match_probability > _MAX_CHANCE_MATCHES else count / len(rows)


def _hash_inputs_and_rows(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    input_hashes = _hash_rows(x)
    return input_hashes, _hash_rows(input_hashes[:, None], y.reshape(len(y), -1))


def _count_matches(values: np.ndarray, sorted_values: np.ndarray) -> int:
    nearest = sorted_values.searchsorted(values).clip(max=len(sorted_values) - 1)
    return int(np.count_nonzero(sorted_values[nearest] == values))


def get_time_order_warning(source: DataSource, is_regression: bool) -> str | None:
    """Return a warning if a table's rows are in time order and its target is autocorrelated."""
    x, y = source.main.x, source.main.y[:, 0]
    if not source.is_table or len(y) < _MIN_ROW_COUNT:
        return None
    rows = sample_indices(len(y) - 1, _SAMPLE_ROW_COUNT)
    current, following = y[rows], y[rows + 1]
    if not is_regression:
        labels, counts = np.unique(current, return_counts=True)
        mode = labels[counts.argmax()]
        current, following = current == mode, following == mode
    autocorrelation = _compute_correlation(current, following)
    if autocorrelation < max(_MIN_AUTOCORRELATION, _MIN_Z_SCORE / len(rows) ** 0.5):
        return None

    is_smooth = is_regression and autocorrelation > _SMOOTH_AUTOCORRELATION
    time_columns = [c for i, c in enumerate(source.columns) if _is_sorted_time_column(c, x[:, i])]
    overrides = "data.split=time"
    if time_columns:
        name = max(time_columns, key=lambda column: column.kind == "date").name
        finding = f"are in the order of {name!r}"
        overrides += f" {format_override('data.split_column', name)}"
    elif is_smooth and _is_time_series(x[rows], x[rows + 1]):
        finding = "seem to be in time order"
    else:
        return None
    return (
        f"the rows {finding}, and each target resembles the one before. A random split measures "
        "interpolation, so the error on later rows may be much higher. To score on the latest "
        f"rows, add {overrides}"
    )


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Pearson correlation of the complete pairs, or 0 if it is undefined."""
    is_complete = np.isfinite(first) & np.isfinite(second)
    if is_complete.sum() < 2:
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.corrcoef(first[is_complete], second[is_complete])[0, 1]))


def _is_sorted_time_column(column: Column, values: np.ndarray) -> bool:
    """Check whether `column` holds times, in ascending or descending order."""
    is_numeric_time = column.kind == "number" and _TIME_NAME_PATTERN.search(column.name)
    if column.kind != "date" and not is_numeric_time:
        return False
    steps = np.diff(values[np.isfinite(values)])
    up, down = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    # A month or a weekday that wraps around is not usable as data.split_column.
    may_restart = column.kind == "date" or column.name.lower().endswith("year")
    min_fraction = _MIN_MONOTONIC_FRACTION if may_restart else 1
    return bool(max(up, down) >= max(_MIN_DISTINCT_TIMESTAMPS - 1, min_fraction * (up + down)))


def _is_time_series(current_rows: np.ndarray, next_rows: np.ndarray) -> bool:
    """Check whether at least two inputs, and half of them, change slightly from row to row.

    A table that is merely sorted has one such column, and a grid's columns mostly stay constant.
    """
    pairs = list(zip(current_rows.T, next_rows.T, strict=True))[:_MAX_EXAMINED_COLUMNS]
    smooth_count = sum(
        (a != b).mean() > 0.5 and _compute_correlation(a, b) > _SMOOTH_AUTOCORRELATION
        for a, b in pairs
    )
    return bool(smooth_count >= max(2, len(pairs) / 2))
