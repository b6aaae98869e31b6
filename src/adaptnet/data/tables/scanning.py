"""Scans a table: parses plain numeric columns into a matrix, and buffers all other columns."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from adaptnet.config import DataConfig
from adaptnet.data.parsing.numbers import (
    detect_number_formats,
    get_unique_mark,
    is_float_conversion_lossy,
    try_parse_plain_numbers,
)
from adaptnet.data.parsing.strings import match_regex
from adaptnet.data.readers.table import Chunk, Table
from adaptnet.data.tables.column_parser import ColumnParser
from adaptnet.data.tables.column_roles import ColumnRoles
from adaptnet.errors import UserError
from adaptnet.memory import require_memory

_MEMORY_HINT = "Use fewer rows, or fewer data.features."


@dataclass(frozen=True)
class ScannedTable:
    # (rows, len(roles.required)), column-major. Columns in `unparsed_cells` are uninitialized.
    matrix: np.ndarray
    unparsed_cells: dict[int, list[pa.Array]]  # by table column index
    decimal_marks: dict[int, str | None]  # by table column index
    line_numbers: np.ndarray
    parser: ColumnParser


def scan_table(table: Table, roles: ColumnRoles, config: DataConfig) -> ScannedTable:
    required, types = roles.required, roles.declared_types
    table.report_unreadable_columns(required)
    # Pages that are never written use no memory, so overallocation is free.
    matrix = _allocate_matrix(table, table.estimated_row_count * 5 // 4, len(required))
    chunks = _prefetch_chunks(table.iter_chunks())
    first = next(chunks, None)
    if first is None:
        table.parse_errors.raise_if_errors(config)
        raise UserError(f"{table.origin} has no rows below its header.")
    heads = [first.columns[index][:500] for index in required]
    if table.separator == "," and not match_regex(pa.chunked_array(heads, pa.string()), ",").any():
        marks, has_ungrouped_numbers = [{"point"}] * len(required), False
    else:
        marks, has_ungrouped_numbers = detect_number_formats(heads)
    if config.reader_version >= 3 and len(set().union(*marks)) > 1:
        has_ungrouped_numbers = False  # With mixed formats, they say nothing about other columns.
    # If pandas parsed the fractions of a column, the file's decimal mark was a point.
    has_parsed_fractions = config.reader_version >= 3 and any(map(_has_fractions, heads))
    is_point = table.separator == "," or (table.text_indices and has_parsed_fractions)
    default_mark = "point" if is_point else None
    table_mark = config.decimal or get_unique_mark(*marks) or default_mark

    unparsed: dict[int, list[pa.Array]] = {i: [] for i in types if types[i] != "number"}
    unparsed |= {i: [] for i in table.text_indices if i in required and i not in types}
    rescanned, line_numbers, start = [], [], 0
    for chunk in itertools.chain([first], chunks):
        end = start + len(chunk)
        if end > len(matrix):
            grown = _allocate_matrix(table, 2 * end, len(required))
            grown[:start] = matrix[:start]
            matrix = grown
        for matrix_index, index in enumerate(required):
            cells = chunk.columns[index]
            if index not in unparsed:
                numbers = try_parse_plain_numbers(cells, table_mark)
                if numbers is not None and not is_float_conversion_lossy(cells, numbers):
                    matrix[start:end, matrix_index] = numbers
                    continue
                unparsed[index] = []
                if start:  # The text of the previous chunks was discarded.
                    rescanned.append(index)
            unparsed[index].append(_encode_strings(cells))
        line_numbers.append(chunk.line_numbers)
        start = end
    if rescanned:
        unparsed |= {index: [] for index in rescanned}
        for chunk in table.iter_chunks():
            for index in rescanned:
                unparsed[index].append(_encode_strings(chunk.columns[index]))
    column_marks = {
        index: config.decimal or get_unique_mark(mark_set) or table_mark
        for index, mark_set in zip(required, marks, strict=True)
    }
    parser = ColumnParser(table, config, table_mark, has_ungrouped_numbers)
    return ScannedTable(matrix[:end], unparsed, column_marks, np.concatenate(line_numbers), parser)


def _has_fractions(cells: pa.Array) -> bool:
    is_float = pa.types.is_floating(cells.type)
    return is_float and bool(np.modf(np.asarray(cells.drop_null()))[0].any())


def _encode_strings(cells: pa.Array) -> pa.Array:
    return cells.fill_null("").dictionary_encode() if pa.types.is_string(cells.type) else cells


def _allocate_matrix(table: Table, row_count: int, column_count: int) -> np.ndarray:
    require_memory(8 * row_count * (column_count + 2), f"Reading {table.origin}", _MEMORY_HINT)
    return np.empty((row_count, column_count), order="F")


def _prefetch_chunks(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Read the next chunk on a background thread while the caller parses the current one."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, chunks, None)
        while (chunk := pending.result()) is not None:
            pending = pool.submit(next, chunks, None)
            yield chunk
