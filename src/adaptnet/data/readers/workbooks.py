"""Reads Excel and OpenDocument workbooks."""

import functools
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from adaptnet.config import DataConfig
from adaptnet.data.readers.layout_detection import (
    HEADER_SEARCH_ROW_COUNT,
    count_matching_names,
    filter_data_rows,
    find_header_index,
)
from adaptnet.data.readers.sheet_markup import SheetMarkup, read_sheet_markup
from adaptnet.data.readers.table import Chunk, Table, cells_to_arrow_array, format_cell
from adaptnet.data.source import require_name_indices
from adaptnet.errors import UserError, format_list, format_override, import_extra
from adaptnet.memory import require_memory

CellRange = tuple[tuple[int, int], tuple[int, int]]  # the first and last 0-based (row, column)


def open_workbook(path: Path, config: DataConfig, expected_names: Sequence[str]) -> Table:
    """Read `config.sheet`, or else the sheet whose header best matches `expected_names`."""
    calamine = import_extra("python_calamine", "excel")
    try:
        _validate_archive(path)
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        names = book.sheet_names
        if config.sheet is not None:
            (index,) = require_name_indices([config.sheet], names, "data.sheet", "sheet")
            names = [names[index]]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path} as a workbook: {error}") from None
    headers = {n: _read_header(s, config, expected_names) for n, s in sheets.items() if s.height}
    if not headers:
        raise UserError(f"{path} is empty.")
    scores = {
        name: (count_matching_names(header, expected_names), sum(map(bool, header)) > 1)
        for name, (header, _) in headers.items()
    }
    name, *ties = (name for name in headers if scores[name] == max(scores.values()))
    if ties and scores[name][0]:
        raise UserError(
            f"The sheets {', '.join(map(repr, [name, *ties]))} of {path} all have the columns. "
            f"Choose one, as with {format_override('data.sheet', name)}"
        )
    header, header_line = headers[name]
    markup = SheetMarkup(may_have_merged_cells=False)
    if config.reader_version >= 3:
        markup = read_sheet_markup(path, name)
    rows = sheets[name].to_python(skip_empty_area=False)
    if markup.may_have_merged_cells:
        ranges = book.get_sheet_by_name(name, load_merged_cells=True).merged_cell_ranges
        header_line = _fill_merged_cells(rows, ranges, header_line)
        header = list(map(format_cell, rows[header_line - 1])) if any(header) else header
    rows = rows[header_line:]
    columns = [cells_to_arrow_array([row[index] for row in rows]) for index in range(len(header))]

    def get_raw_column(index: int) -> pa.Array:
        return pa.array([format_cell(row[index]) or None for row in rows], pa.string())

    chunk = Chunk(columns, header_line + 1 + np.arange(len(rows)), get_raw_column)
    table: Table = Table(path.name, header, lambda: filter_data_rows([chunk], table), len(rows))
    if len(book.sheet_names) > 1:
        table.warnings["sheet"] = f"read the sheet {name!r}"
    _warn_of_hidden_cells(table, markup, chunk.line_numbers)
    table.report_unreadable_columns = functools.partial(
        _report_formulas, table, markup, header_line
    )
    return table


def _fill_merged_cells(rows: list[list[Any]], ranges: Sequence[CellRange], header_line: int) -> int:
    """Copy the value of each merged range to its other cells, and return the header's last line."""
    if header_line > len(rows):
        return header_line
    bottoms = (bottom for (top, _), (bottom, _) in ranges if top < header_line <= bottom)
    header_line = min(max(bottoms, default=header_line - 1) + 1, len(rows))
    for (top, left), (bottom, right) in sorted(ranges):  # The header's ranges come first.
        if top >= len(rows) or left >= len(rows[top]):
            continue
        indices = [left]
        # A title or a footnote is alone in its row, and a column without a name only adds width.
        if top >= header_line > 0 and sum(cell != "" for cell in rows[top]) > 1:
            names = enumerate(rows[header_line - 1][left : right + 1], start=left)
            indices += [index for index, name in names if name != ""]
        for row in rows[top : bottom + 1]:
            for index in indices:
                row[index] = rows[top][left]
    return header_line


def _warn_of_hidden_cells(table: Table, markup: SheetMarkup, line_numbers: np.ndarray) -> None:
    if len(rows := np.intersect1d(markup.hidden_rows, line_numbers)):
        table.warnings["hidden rows"] = (
            f"hidden rows are read like the others ({len(rows):,} in "
            f"{table.format_location(rows)}). To leave them out, delete them"
        )
    spans = markup.hidden_column_ranges
    if names := [repr(name) for span in spans for name in table.header[span] if name]:
        message = f"hidden columns are read like the others: {format_list(names)}"
        table.warnings["hidden columns"] = message


def _report_formulas(
    table: Table, markup: SheetMarkup, header_line: int, indices: Sequence[int]
) -> None:
    """Record an error for each column in `indices` that has uncached formulas in its data rows."""
    rows_by_column = markup.uncached_rows_by_column
    if not (indices := [index for index in indices if index in rows_by_column]):
        return
    data_rows = [line for chunk in table.iter_chunks() for line in chunk.line_numbers.tolist()]
    for index in indices:
        rows = np.array(rows_by_column[index])
        rows = np.intersect1d(rows, data_rows) if data_rows else rows[rows > header_line]
        if len(rows):
            message = (
                f"{table.format_location(rows[:1])}: the column {table.column_names[index]!r} has "
                "a formula with no stored result. Open the workbook in Excel or LibreOffice, "
                "recalculate it and save it."
            )
            table.parse_errors.add_error(("formula", index), message, rows.tolist())


def _validate_archive(path: Path) -> None:
    """Reject an npz file, and a workbook that would not fit in memory."""
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            size = sum(item.file_size for item in archive.infolist())
        if names and all(name.endswith(".npy") for name in names):
            raise UserError(f"{path} holds NumPy arrays. Read it with data=arrays.")
    require_memory(3 * size, f"Reading {path}", "Save it as CSV or Parquet, or with fewer rows.")


def _read_header(sheet: Any, config: DataConfig, names: Sequence[str]) -> tuple[list[str], int]:
    """Return the header, which should contain `names`, and its 1-based row number."""
    line = config.header_line
    row_count = sheet.start[0] + (line or 0) + HEADER_SEARCH_ROW_COUNT
    head = sheet.to_python(skip_empty_area=False, nrows=row_count)
    rows = [[format_cell(cell) for cell in row] for row in head]
    if line is None:
        line = find_header_index(rows, names) + 1
    return (rows[line - 1] if 0 < line <= len(rows) else [""] * len(rows[0])), line
