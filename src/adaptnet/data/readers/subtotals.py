"""Finds the rows that aggregate a block of other rows, such as "North Total".

A label only makes a row a candidate. Its numbers must also be the block's sums or means.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from adaptnet.data.parsing.numbers import parse_numbers, try_parse_plain_numbers
from adaptnet.data.parsing.strings import is_in, match_regex
from adaptnet.data.readers.table import Chunk, Table

_MEAN_WORDS = "average|mean|mittelwert|moyenne"
_SUM_WORDS = r"(sub|grand|sous)?[- ]?tota+l[es]?|(zwischen|gesamt)?(sum|summe|ergebnis)|gesamt"
_LABEL_PATTERN = r"(?i)^\W*({0})\b|\b({0})\W*$"
_WORD_STEM_PATTERN = f"(?i)tota|sum|ergebnis|gesamt|{_MEAN_WORDS}"
# Relative, since a report rounds its cells. An ordinary value is often near a mean.
_SUM_TOLERANCE, _MEAN_TOLERANCE = 5e-3, 1e-3
_MIN_MATCHING_CELL_FRACTION = 1 / 3  # in a row labeled as a sum, which may include ratios
_MIN_MATCHING_ROW_FRACTION, _MIN_EVIDENCE_FRACTION = 2 / 3, 1 / 2  # of the candidates
_MAX_GROUP_COLUMN_COUNT = 3  # An empty cell in one of the leading columns may mark a subtotal.
_MAX_FAILED_CHUNK_COUNT = 2  # Bounds the time for a table in which "Total" is an ordinary label.


def drop_subtotal_rows(chunks: Iterable[Chunk], table: Table) -> Iterator[Chunk]:
    """Yield `chunks` without their subtotal rows, and count those in `table.warnings`."""
    line_numbers: list[int] = []
    failure_count, may_be_unlabeled = 0, True
    for index, chunk in enumerate(chunks):
        if line_numbers or failure_count < _MAX_FAILED_CHUNK_COUNT:
            finder = _SubtotalFinder(chunk, table, index > 0, bool(line_numbers))
            rows = finder.find_labeled_rows()
            failure_count += bool(finder.label_masks) and not len(rows)
            if may_be_unlabeled and not len(rows):
                rows = finder.find_unlabeled_rows()
                may_be_unlabeled = bool(line_numbers or len(rows))
            if len(rows):
                line_numbers += chunk.line_numbers[rows].tolist()
                noun = "rows" if len(line_numbers) > 1 else "row"
                location = table.format_location(np.array(line_numbers))
                message = f"skipped {len(line_numbers):,} {noun} of totals ({location})"
                table.warnings["subtotals"] = message
                chunk = chunk.filter_rows(~np.isin(np.arange(len(chunk)), rows))
        yield chunk


class _SubtotalFinder:
    """Tests the candidate rows of one chunk.

    Args:
        chunk: The rows.
        table: Supplies `known_labels`, which are never candidates.
        is_continuation: Whether the first block may have started in an earlier chunk.
        is_confirmed: Whether an earlier chunk had subtotals.
    """

    def __init__(
        self, chunk: Chunk, table: Table, is_continuation: bool, is_confirmed: bool
    ) -> None:
        self.chunk, self.is_continuation, self.is_confirmed = chunk, is_continuation, is_confirmed
        self.label_masks: list[np.ndarray] = []
        self.is_mean = np.zeros(len(chunk), bool)
        for column in filter(_may_contain_label, chunk.columns):
            mask = match_regex(column, _LABEL_PATTERN.format(f"{_SUM_WORDS}|{_MEAN_WORDS}"))
            mask = mask & ~is_in(column, list(table.known_labels))
            if mask.any():
                self.label_masks.append(mask)
                self.is_mean |= match_regex(column, _LABEL_PATTERN.format(_MEAN_WORDS))

    @functools.cached_property
    def _numbers(self) -> list[np.ndarray]:
        return [_parse_with_each_mark(column) for column in self.chunk.columns]

    def find_labeled_rows(self) -> np.ndarray:
        masks = self.label_masks
        # Nested subtotals have labels in several columns, but so may a product named "Total".
        return self._test_masks([np.any(masks, axis=0), *masks] if len(masks) > 1 else masks, True)

    def find_unlabeled_rows(self) -> np.ndarray:
        columns = self.chunk.columns[:_MAX_GROUP_COLUMN_COUNT]
        sparse = [c for c in columns if 2 <= c.null_count <= len(self.chunk) / 3]
        sparse.sort(key=lambda column: -column.null_count)
        return self._test_masks([np.asarray(column.is_null()) for column in sparse], False)

    def _test_masks(self, masks: list[np.ndarray], is_labeled: bool) -> np.ndarray:
        """Return the matching rows of the first mask in which most rows match."""
        for mask in masks:
            rows = np.flatnonzero(mask)
            is_match, is_evidence = self._match_rows(rows, is_labeled)
            min_evidence_count = max(_MIN_EVIDENCE_FRACTION * len(rows), 1 if is_labeled else 2)
            has_evidence = self.is_confirmed or is_evidence.sum() >= min_evidence_count
            if has_evidence and is_match.mean() >= _MIN_MATCHING_ROW_FRACTION:
                return rows[is_match]
        return np.zeros(0, int)

    def _match_rows(self, rows: np.ndarray, is_labeled: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each row aggregates a block, and whether that is unlikely by chance."""
        row_count = len(self.chunk)
        starts = _find_block_starts(rows)
        ends = row_count - _find_block_starts(row_count - 1 - rows[::-1])[::-1]
        is_cut = (starts == 0) & self.is_continuation
        number_counts = sum(np.isfinite(values[0, rows]) for values in self._numbers)
        is_sum = ~self.is_mean[rows] & is_labeled
        min_counts = np.maximum(number_counts * np.where(is_sum, _MIN_MATCHING_CELL_FRACTION, 1), 1)
        is_match, is_evidence = is_cut & (self.is_confirmed and is_labeled), np.zeros_like(is_cut)
        # A total is below its block, above it, or for the whole table.
        for start, end in ((starts, rows), (rows, ends), (0, row_count)):
            counts = np.zeros((2, len(rows)))
            for readings in self._numbers:
                results = [self._match_cells(v, rows, start, end, is_cut) for v in readings]
                counts += np.array(results).any(axis=0)
            match_counts, evidence_counts = counts
            is_aggregate = match_counts >= min_counts
            is_match = is_match | is_aggregate
            is_evidence |= is_aggregate & (2 * evidence_counts > match_counts)
        # A label alone, as when its formulas have no stored results.
        cell_counts = sum(np.asarray(column.take(rows).is_valid()) for column in self.chunk.columns)
        is_bare = (cell_counts == 1) & (is_labeled and len(self.chunk.columns) > 1)
        return is_match | is_bare, is_evidence | is_bare

    def _match_cells(
        self,
        values: np.ndarray,
        rows: np.ndarray,
        starts: np.ndarray | int,
        ends: np.ndarray | int,
        is_cut: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compare `values[rows]` with the other values in `starts:ends`, as in `_match_rows`."""
        terms, actual = values.copy(), values[rows]
        terms[rows] = np.nan

        def sum_blocks(addends: np.ndarray) -> np.ndarray:
            totals = np.append(0, np.nancumsum(addends))
            return totals[ends] - totals[starts]

        with np.errstate(all="ignore"):
            sums, squares = sum_blocks(terms), sum_blocks(terms**2)
            counts = sum_blocks(np.isfinite(terms))
            expected = np.where(self.is_mean[rows], sums / counts, sums)
            tolerance = np.where(self.is_mean[rows], _MEAN_TOLERANCE, _SUM_TOLERANCE)
            is_match = np.isclose(actual, expected, rtol=tolerance, atol=0)
            # The sum of one term, or the mean of nearly equal terms, is an ordinary value.
            is_varied = squares / counts > expected**2 * (1 + (10 * _MEAN_TOLERANCE) ** 2)
            has_many_terms = ~np.isclose(squares, sums**2, atol=0) & (sums != 0)
            is_evidence = np.where(self.is_mean[rows], is_varied, has_many_terms)
            # The total of a cut block exceeds the sum of the block's remainder.
            is_match |= is_cut & (actual / sums > 1) & (sums**2 > 100 * squares)
        return is_match, is_match & is_evidence


def _may_contain_label(column: pa.Array) -> bool:
    """Search the column's whole buffer, which is much faster than a regex for each cell."""
    data = column.buffers()[2] if pa.types.is_string(column.type) else None
    if not data or np.frombuffer(data, np.uint8).max() < ord("A"):
        return False
    return bool(match_regex(pa.array([data.to_pybytes()]), _WORD_STEM_PATTERN)[0])


def _parse_with_each_mark(column: pa.Array) -> np.ndarray:
    """Return the column's numbers, with a row for each possible decimal mark. Text is NaN."""
    if pa.types.is_timestamp(column.type):
        return np.full((1, len(column)), np.nan)
    if (values := try_parse_plain_numbers(column, None)) is not None:
        return values[None]
    cells = column.fill_null("").dictionary_encode()
    numbers, codes = parse_numbers(cells.dictionary), np.asarray(cells.indices)
    return np.array([numbers.select_values(mark)[codes] for mark in ("point", "comma")])


def _find_block_starts(rows: np.ndarray) -> np.ndarray:
    """Return the start of the block above each of the sorted `rows`.

    A total directly below another is one level higher, and spans the blocks of the lower levels.
    """
    starts, starts_by_level, level, previous = [], [0], 0, -2
    for row in rows.tolist():
        level = level + 1 if row == previous + 1 else 0
        if level == len(starts_by_level):
            starts_by_level.append(0)
        starts.append(starts_by_level[level])
        starts_by_level[level], previous = row + 1, row
    return np.array(starts)
