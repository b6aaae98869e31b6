"""Finds rows that repeat another row more often than independently drawn rows would."""

from collections.abc import Sequence

import numpy as np

from adaptnet.data.source import RawRows, gather_submatrix, iterate_blocks, sample_indices

_MIN_REPEATED_ROW_COUNT, _MIN_DISTINCT_ROW_COUNT = 3, 20
_MIN_EXCESS_OVER_CHANCE = 8  # Dependence between columns makes the chance estimate too low.
_MAX_GROUP_FRACTION = 0.1  # A more frequent row, such as all zeros, is a mode of the distribution.
_MAX_SCREENED_COLUMNS, _MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 32, 30_000, 2**21
_MAX_DISCRETE_LEVELS = 100
_MAX_EXAMINED_CLASSES, _MIN_OVERSAMPLED_FRACTION = 8, 0.5  # of a class's distinct rows that repeat
_MAX_MATCH_ODDS = 2  # limits the influence of one rare value in a nearly constant column
_MAX_CONFLICT_RATIO = 0.1  # of equal inputs with other targets, if the inputs determine the targets


def find_duplicate_groups(
    raw: RawRows, rows: np.ndarray, columns: Sequence[int], has_classes: bool = False
) -> np.ndarray | None:
    """Return, for each of `rows`, the index in `rows` of the first with equal inputs and targets.

    Return None if no row repeats, or if chance explains the repetitions.
    """
    # In a wide table, a few columns already distinguish most rows.
    screened = columns[max(0, len(columns) - _MAX_SCREENED_COLUMNS) // 2 :][:_MAX_SCREENED_COLUMNS]
    hashes, candidates = _hash_rows(raw, rows, screened), np.arange(len(rows))
    if _count_matching_pairs(hashes) < _MIN_REPEATED_ROW_COUNT:
        return None
    if len(screened) < len(columns):
        _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        candidates = np.flatnonzero(counts[inverse] > 1)
        hashes = _hash_rows(raw, rows[candidates], columns)
    order = np.argsort(hashes)
    starts = np.flatnonzero(np.append(True, np.diff(hashes[order]) != 0))
    order, sizes = candidates[order], np.diff(starts, append=len(order))
    groups = np.arange(len(rows))
    groups[order] = np.repeat(np.minimum.reduceat(order, starts), sizes)

    indices, sizes = np.arange(len(rows)), np.bincount(groups, minlength=len(rows))
    is_repeated = (sizes > 1) & (sizes <= _MAX_GROUP_FRACTION * len(rows))

    def exceeds_chance(is_included: np.ndarray) -> bool:
        distinct_rows, count = rows[is_included], int(np.count_nonzero(is_repeated[is_included]))
        if count < _MIN_REPEATED_ROW_COUNT or len(distinct_rows) < _MIN_DISTINCT_ROW_COUNT:
            return False
        chance_count = _estimate_chance_repetitions(raw, distinct_rows, columns, count)
        return count >= _MIN_EXCESS_OVER_CHANCE * chance_count

    if not exceeds_chance(sizes > 0):
        if not has_classes:
            return None
        # The chance matches of a large class may outnumber the copies of an oversampled one.
        labels, is_copied = raw.y[rows, 0], np.zeros(len(rows), bool)
        for label in _find_most_repeated_classes(labels[sizes > 0], is_repeated[sizes > 0]):
            if exceeds_chance((sizes > 0) & (labels == label)):
                is_copied |= labels == label
        is_repeated &= is_copied
    return np.where(is_repeated[groups], groups, indices) if is_repeated.any() else None


def _find_most_repeated_classes(labels: np.ndarray, is_repeated: np.ndarray) -> np.ndarray:
    classes, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    fractions = np.bincount(indices, is_repeated) / counts
    order = np.argsort(-fractions, kind="stable")[:_MAX_EXAMINED_CLASSES]
    return classes[order[fractions[order] > max(is_repeated.mean(), _MIN_OVERSAMPLED_FRACTION)]]


def _hash_rows(raw: RawRows, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """Return (rows,) uint64 hashes of the targets and the input `columns`, whatever their dtype."""
    hashes = np.empty(len(rows), np.uint64)
    for block in iterate_blocks(len(rows), 4 * len(columns)):
        hashes[block] = _hash_cells(raw.y[rows[block]], seed=1).sum(axis=1)
        hashes[block] += _hash_cells(gather_submatrix(raw.x, rows[block], columns)).sum(axis=1)
    return hashes


def _hash_cells(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """Hash each cell with its column index. A row's hash is the sum, so a term can be removed."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # Adding 0 converts -0 to 0.
    bits ^= bits >> np.uint64(32)  # A small integer has only high bits.
    bits *= np.random.PCG64(seed).random_raw(values.shape[1]) | np.uint64(1)
    return bits


def _count_matching_pairs(hashes: np.ndarray) -> float:
    sizes = _count_occurrences(hashes)
    return float(sizes @ (sizes - 1)) / 2


def _count_occurrences(hashes: np.ndarray) -> np.ndarray:
    return np.unique(hashes, return_counts=True)[1]


def _estimate_chance_repetitions(
    raw: RawRows, distinct_rows: np.ndarray, columns: Sequence[int], repeated_count: int
) -> float:
    """Estimate how many of `distinct_rows` would repeat in a sample without copies.

    Where rows coincide by chance, others coincide in all columns but one. Their number, times the
    odds of a match in that column, estimates the exact matches, also for correlated columns.
    """
    max_row_count = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // len(columns) + 2)
    sample = distinct_rows[sample_indices(len(distinct_rows), max_row_count)]
    inverse_rate = len(distinct_rows) / len(sample)
    x, y = gather_submatrix(raw.x, sample, columns), raw.y[sample]
    input_cells, target_cells = _hash_cells(x), _hash_cells(y, seed=1)
    hashes = input_cells.sum(axis=1)
    examined = sample_indices(len(columns), _MAX_SCREENED_COLUMNS)
    terms = [(x[:, index], input_cells[:, index]) for index in examined]
    # If equal inputs imply equal targets, then the targets are no evidence.
    if inverse_rate**2 * _count_matching_pairs(hashes) >= _MAX_CONFLICT_RATIO * repeated_count:
        terms.append((y[:, 0], target_cells.sum(axis=1)))
        hashes += terms[-1][1]
    return max(_estimate_matches(hashes - term, values, inverse_rate) for values, term in terms)


def _estimate_matches(other_hashes: np.ndarray, values: np.ndarray, inverse_rate: float) -> float:
    """Estimate the exact matches from the sampled rows that match in all columns but `values`."""
    sizes = _count_occurrences(other_hashes)
    if len(sizes) == len(values):
        return 0.0
    _, ranks, counts = np.unique(values, return_inverse=True, return_counts=True)
    probability = float(counts @ (counts - 1)) / (len(values) * (len(values) - 1))
    adjacent_count = 0
    if len(counts) <= _MAX_DISCRETE_LEVELS:
        probability = max(probability, 1 / len(counts))
        # If the other columns confine this one, adjacent values are twice as likely as equal ones.
        keys = np.sort(other_hashes + ranks.astype(np.uint64))
        adjacent_count = int(np.count_nonzero(np.diff(keys) == 1))
    odds = probability / max(1 - probability, probability / _MAX_MATCH_ODDS)
    match_count = np.minimum(odds * sizes * (sizes - 1) / 2, sizes).sum()
    return float(inverse_rate**2 * max(match_count, adjacent_count / 2))
