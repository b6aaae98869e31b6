"""Finds the columns whose recurring values identify entities, such as patients or countries."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from adaptnet.data.grouping.id_patterns import (
    NameKind,
    classify_name,
    has_id_format,
    is_generated_name,
)
from adaptnet.data.source import Column, DataSource, gather_submatrix, sample_indices

MIN_ENTITY_COUNT = 20  # Fewer values are the levels of a predictor.
_MIN_SUBJECT_COUNT = 15
_MIN_RECURRING_FRACTION = 0.7  # of the rows, unless the column is named like an id
_MIN_SERIAL_DENSITY = 0.9  # of the integers in a column's range
# A value such as 0 or "guest" is no entity if it has this fraction and this multiple of the median.
_PLACEHOLDER_FRACTION, _PLACEHOLDER_SIZE_RATIO = 0.1, 20

_MAX_EXAMINED_COLUMNS = 48  # Of a wider table, the first and last are examined.
_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_ROOT, _MAX_PAIR_COUNT = 4000, 30, 1000
_MIN_PAIR_COUNT, _MIN_Z_SCORE = 20, 4
# Intraclass correlations.
_MIN_CORRELATION, _HIGH_CORRELATION, _CONSTANT_CORRELATION = 0.25, 0.9, 0.9999
_MIN_INFORMATION = 3  # the sum of -log(1 - correlation) over inputs that identify an entity
_MAX_ORDINAL_RATIO = 0.25  # of the correlations between adjacent values and within a value


@dataclass(frozen=True, eq=False)
class EntityColumn:
    name: str
    name_kind: NameKind
    input_index: int | None  # in `source.columns`; None if the config excludes the column
    groups: np.ndarray  # for each row, the index of the first row of its entity
    is_identifier: bool  # False if it may equally be a predictor whose values recur in new rows

    @property
    def entity_count(self) -> int:
        return count_groups(self.groups)


def count_groups(groups: np.ndarray) -> int:
    return int(np.count_nonzero(groups == np.arange(len(groups))))


def group_by_value(values: np.ndarray) -> np.ndarray:
    """Return the index of the first row with each row's value. A NaN equals no other."""
    order = np.argsort(values)
    ascending = values[order]
    starts = np.flatnonzero(np.append(True, ascending[1:] != ascending[:-1]))
    groups = np.empty(len(values), np.intp)
    groups[order] = np.repeat(
        np.minimum.reduceat(order, starts), np.diff(starts, append=len(order))
    )
    return groups


def find_entity_columns(
    source: DataSource, rows: np.ndarray, has_classes: bool, quantities: Container[int | None]
) -> list[EntityColumn]:
    """Return the entity columns among `rows`, the most certain first.

    Args:
        source: The table or arrays.
        rows: Indices into `source.main`.
        has_classes: Whether the targets are classes.
        quantities: The indices of the inputs that the config declares as numbers.
    """
    sample_count = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_ROOT * math.isqrt(len(rows)))
    sample, ranked = rows[sample_indices(len(rows), sample_count)], []
    for index, column, values in _iterate_candidates(source):
        kind, sample_values = classify_name(column.name), values[sample]
        if index in quantities or not _may_be_entity_column(column, kind, sample_values):
            continue
        similarity = _measure_similarity(source, sample, sample_values, index, has_classes)
        if not _has_entity_evidence(column, kind, similarity):
            continue
        if (groups := _group_recurring_values(values[rows], kind)) is None:
            continue
        is_labeled = column.kind == "category"
        if is_labeled:
            has_id_shape = has_id_format(column)
        else:  # A named column of sparse integers is more often an attribute, such as a weight.
            has_id_shape = is_generated_name(column.name) or _is_serial_number(values[rows])
        is_identifier = _is_identifier(kind, has_id_shape, similarity)
        entity = EntityColumn(column.name, kind, index, groups, is_identifier)
        ranked.append(((kind, is_labeled, similarity.target), entity))
    return [entity for _, entity in sorted(ranked, key=lambda pair: pair[0], reverse=True)]


def _select_examined_indices(source: DataSource) -> list[int]:
    indices, count = list(range(len(source.columns))), _MAX_EXAMINED_COLUMNS // 2
    return indices if len(indices) <= 2 * count else indices[:count] + indices[-count:]


def _iterate_candidates(source: DataSource) -> Iterator[tuple[int | None, Column, np.ndarray]]:
    examined = set(_select_examined_indices(source))
    for index, column in enumerate(source.columns):
        if index in examined or column.levels or classify_name(column.name) > NameKind.OTHER:
            yield index, column, source.main.x[:, index]
    for column, values in source.unused_columns:
        yield None, column, values


def _may_be_entity_column(column: Column, kind: NameKind, values: np.ndarray) -> bool:
    """Reject, from a sample of `values`, times, quantities, and columns with few values."""
    if kind == NameKind.TIME or column.kind not in ("number", "category") or column.unit:
        return False
    if column.kind == "category":
        return len(column.levels) >= _MIN_SUBJECT_COUNT
    values = values[np.isfinite(values)].astype(np.float64)
    if (values != np.floor(values)).any():
        return False
    return len(np.unique(values)) >= _MIN_SUBJECT_COUNT


@dataclass(frozen=True)
class _Similarity:
    """How much the rows that share a column's value resemble each other."""

    target: float = 0  # the intraclass correlation of the target
    is_identified: bool = False  # whether the other inputs reveal the value
    is_ordinal: bool = False  # whether rows with adjacent values resemble each other too


def _measure_similarity(
    source: DataSource, rows: np.ndarray, values: np.ndarray, index: int | None, has_classes: bool
) -> _Similarity:
    """Compare pairs of `rows` with equal `values`, which are those of the input `index`."""
    present = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(values)))
    order = present[np.argsort(values[present], kind="stable")]
    rows, is_equal = rows[order], values[order][1:] == values[order][:-1]
    starts = np.flatnonzero(is_equal)
    if len(starts) < _MIN_PAIR_COUNT or is_equal.all():
        return _Similarity()

    def select_pairs(starts: np.ndarray) -> np.ndarray:
        starts = starts[sample_indices(len(starts), _MAX_PAIR_COUNT)]
        return rows[np.append(starts, starts + 1)]

    within, adjacent = select_pairs(starts), select_pairs(np.flatnonzero(~is_equal))
    others = [other for other in _select_examined_indices(source) if other != index]
    y = source.main.y[:, :_MAX_EXAMINED_COLUMNS]
    target = _correlate_pairs(y[within], np.full(y.shape[1], has_classes)).max()
    if target < _MIN_Z_SCORE * math.sqrt(2 / len(within)):
        return _Similarity()
    if target < _MIN_CORRELATION or not others:
        return _Similarity(target)
    is_nominal = np.array([source.columns[other].kind == "category" for other in others])
    inputs = _correlate_pairs(gather_submatrix(source.main.x, within, others), is_nominal)
    is_related = inputs > _MIN_CORRELATION
    if -np.log1p(-inputs[is_related].clip(max=_HIGH_CORRELATION)).sum() < _MIN_INFORMATION:
        return _Similarity(target)
    neighbors = _correlate_pairs(gather_submatrix(source.main.x, adjacent, others), is_nominal)
    is_ordinal = neighbors[is_related].sum() > _MAX_ORDINAL_RATIO * inputs[is_related].sum()
    return _Similarity(target, is_identified=True, is_ordinal=is_ordinal)


def _correlate_pairs(values: np.ndarray, is_nominal: np.ndarray) -> np.ndarray:
    """Correlate the first half of each column with the second: by rank, or as Cohen's kappa."""
    correlations, pair_count = np.zeros(values.shape[1]), len(values) // 2
    for index, column in enumerate(values.T):
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        if len(counts) == 1:
            continue
        if is_nominal[index]:
            distance = np.mean(codes[:pair_count] != codes[pair_count:])
            expected_distance = 1 - counts @ counts / len(codes) ** 2
        else:
            ranks = (np.cumsum(counts) - counts / 2)[codes]
            distance = np.mean((ranks[:pair_count] - ranks[pair_count:]) ** 2)
            expected_distance = 2 * ranks.var()
        correlations[index] = 1 - distance / expected_distance
    return correlations


def _has_entity_evidence(column: Column, kind: NameKind, similarity: _Similarity) -> bool:
    """Check whether the name is an id's, or else whether the values would leak the target."""
    if kind >= NameKind.ID:
        return True
    if similarity.target < _MIN_CORRELATION:
        return False
    if column.kind == "number":
        return similarity.is_identified and (kind == NameKind.CATALOG or not similarity.is_ordinal)
    return similarity.is_identified or kind == NameKind.CATALOG or has_id_format(column)


def _is_identifier(kind: NameKind, has_id_shape: bool, similarity: _Similarity) -> bool:
    if kind != NameKind.OTHER:
        return kind >= NameKind.ID
    return has_id_shape and (similarity.is_identified or similarity.target > _CONSTANT_CORRELATION)


def _is_serial_number(values: np.ndarray) -> bool:
    distinct = np.unique(values[np.isfinite(values)]).astype(np.float64)
    return bool(len(distinct) > _MIN_SERIAL_DENSITY * np.ptp(distinct))


def _group_recurring_values(values: np.ndarray, kind: NameKind) -> np.ndarray | None:
    """Return `group_by_value` with placeholders ungrouped, or None if too few values recur."""
    groups = group_by_value(values)
    sizes = np.bincount(groups)
    recurring = sizes[sizes > 1]
    if len(recurring) < (_MIN_SUBJECT_COUNT if kind == NameKind.SUBJECT else MIN_ENTITY_COUNT):
        return None
    if kind < NameKind.ID and recurring.sum() < _MIN_RECURRING_FRACTION * len(groups):
        return None
    max_size = _PLACEHOLDER_SIZE_RATIO * np.median(recurring)
    is_placeholder = sizes > max(max_size, _PLACEHOLDER_FRACTION * len(groups))
    if np.count_nonzero(is_placeholder) > (0 if kind == NameKind.OTHER else 1):
        return None
    return np.where(is_placeholder[groups], np.arange(len(groups)), groups)
