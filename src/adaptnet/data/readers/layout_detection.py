"""Locates the data in a sheet or text file: skips titles, units, empty rows and footers."""

import re
import statistics
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptnet.data.parsing.strings import MISSING_VALUE_MARKERS
from adaptnet.data.readers.subtotals import drop_subtotal_rows
from adaptnet.data.readers.table import Chunk, Table, format_cell
from adaptnet.data.source import normalize_name

HEADER_SEARCH_ROW_COUNT = 120
_MAX_FOOTER_ROW_COUNT = 20
_NUMBER_PATTERN = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_TOTAL_PATTERN = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|totale|totaal|average|mean):?")
_FOOTNOTE_PATTERN = re.compile(r"(?i)sources?\b.*:|notes?\b.*:|[*#©] ?\w|```")


def is_number(cell: str) -> bool:
    return _NUMBER_PATTERN.fullmatch(cell) is not None


def count_matching_names(row: Sequence[str], expected_names: Sequence[str]) -> int:
    return len(set(map(normalize_name, expected_names)) & set(map(normalize_name, row)))


def find_header_index(rows: Sequence[Sequence[str]], expected_names: Sequence[str]) -> int:
    """Return the index of the first full row, unless a nearby row has more `expected_names`."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    nonzero_widths = [width for width in widths if width] or [0]
    median_width = statistics.median_high(nonzero_widths[len(nonzero_widths) // 2 :])
    # A saved index has no name, so a header may have fewer nonempty cells than the data rows.
    min_width = max(min(2, median_width), min(median_width - 1, 0.7 * median_width))
    first_full = next((index for index, width in enumerate(widths) if width >= min_width), 0)
    names = set(map(normalize_name, expected_names))
    if rows and count_matching_names(rows[first_full], expected_names) == len(names):
        return first_full

    def score_row(index: int) -> tuple[int, bool]:
        row, next_rows = rows[index], rows[index + 1 : index + 20]
        match_count = count_matching_names(row, expected_names)
        if index > first_full and match_count:
            has_numbers = any(is_number(cell) and normalize_name(cell) not in names for cell in row)
            repeats = sum(count_matching_names(other, expected_names) > 0 for other in next_rows)
            if has_numbers or repeats > 1:  # a data row that contains an expected name
                return 0, False
        return match_count, widths[index] >= min_width

    return max(range(min(len(rows), first_full + 12)), key=score_row, default=0)


def filter_data_rows(chunks: Iterable[Chunk], table: Table) -> Iterator[Chunk]:
    """Yield `chunks` without empty rows, a leading row of units, subtotals or footer rows."""
    if table.should_keep_all_rows:
        yield from filter(len, chunks)
        return
    if table.should_skip_subtotals:
        chunks = drop_subtotal_rows(chunks, table)
    previous, empty_count, row_count = None, 0, 0
    for chunk in chunks:
        empty = _find_empty_rows(chunk)
        if empty.any():
            chunk, empty_count = chunk.filter_rows(~empty), empty_count + int(empty.sum())
            noun = "rows" if empty_count > 1 else "row"
            table.warnings["empty"] = f"skipped {empty_count:,} empty {noun}"
        if not row_count and len(chunk) > 2 and _has_units_row(chunk):
            location = table.format_location(chunk.line_numbers[0])
            table.warnings["units"] = f"skipped a row of units ({location})"
            chunk = chunk.filter_rows(np.arange(len(chunk)) > 0)
        if len(chunk):
            if previous is not None:
                yield previous
            previous, row_count = chunk, row_count + len(chunk)
    if previous is not None and row_count > 2:
        previous = _drop_footer_rows(previous, table)
    if previous:
        yield previous


def _find_empty_rows(chunk: Chunk) -> np.ndarray:
    if not all(column.null_count for column in chunk.columns):
        return np.zeros(0, bool)
    return np.logical_and.reduce([np.asarray(column.is_null()) for column in chunk.columns])


def _has_units_row(chunk: Chunk) -> bool:
    """Check whether the first row contains no data, only words above numeric columns."""
    has_unit = False
    for column in chunk.columns:
        first, *rest = (format_cell(cell).strip() for cell in column[:8].to_pylist())
        if first.lower() not in MISSING_VALUE_MARKERS:
            present = [cell for cell in rest if cell.lower() not in MISSING_VALUE_MARKERS]
            is_numeric = len(present) > 1 and all(map(is_number, present))
            has_value = re.search(r"(?<![a-zA-Z^])\d", first)  # but not m2 or m^2
            if has_value or not (is_numeric or first.startswith(("[", "("))):
                return False
            has_unit |= is_numeric
    return has_unit and len(chunk.columns) > 1


def _drop_footer_rows(chunk: Chunk, table: Table) -> Chunk:
    end, min_end = len(chunk), max(0, len(chunk) - _MAX_FOOTER_ROW_COUNT)
    while end > min_end and _is_footer_row(chunk, end - 1, table):
        end -= 1
    if end == len(chunk):
        return chunk
    location = table.format_location(chunk.line_numbers[end])
    table.warnings["footer"] = f"skipped a total or footnote ({location})"
    return chunk.filter_rows(np.arange(len(chunk)) < end)


def _is_footer_row(chunk: Chunk, row_index: int, table: Table) -> bool:
    texts = [format_cell(column[row_index].as_py()).strip() for column in chunk.columns]
    cells = [(column, text) for column, text in zip(chunk.columns, texts, strict=True) if text]
    if not cells or len(chunk.columns) == 1 or not pa.types.is_string(cells[0][0].type):
        return False
    column, label = cells[0]
    if label in table.known_labels:
        return False
    if _TOTAL_PATTERN.fullmatch(label):  # A repeated label is a category, not a total.
        return pc.sum(pc.equal(pc.utf8_trim_whitespace(column), label)).as_py() == 1
    is_comment = is_number(column[0].as_py() or "") and re.search(r"\w{3} +[^\W\d]{2}", label)
    return len(cells) == 1 and bool(_FOOTNOTE_PATTERN.match(label) or is_comment)
