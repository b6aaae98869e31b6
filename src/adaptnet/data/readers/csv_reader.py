"""Reads delimited text files in blocks.

Arrow parses each block of regular lines. A block with an irregularity, such as a short row or a
quoted line break, falls back to the csv module, which tracks line numbers.
"""

import contextlib
import csv
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from adaptnet.config import DataConfig
from adaptnet.data.readers import csv_dialect
from adaptnet.data.readers.layout_detection import HEADER_SEARCH_ROW_COUNT, filter_data_rows
from adaptnet.data.readers.table import Chunk, Table
from adaptnet.errors import UserError

_BLOCK_CHARACTER_COUNT = 2**22
_MAX_REPORTED_SHORT_ROWS = 10
_BYTE_ORDER_MARK = "\ufeff"


class CsvReader:
    def __init__(self, path: Path, config: DataConfig, expected_names: Sequence[str]) -> None:
        self.path, self.config = path, config
        self.encoding = csv_dialect.detect_encoding(path, config)
        with self._open_text_file() as file:
            lines = itertools.islice(file, (config.header_line or 0) + HEADER_SEARCH_ROW_COUNT)
            head = [line.removeprefix(_BYTE_ORDER_MARK) for line in lines]
        if not "".join(head).strip():
            raise UserError(f"{path} is empty.")
        self.separator = csv_dialect.detect_separator(head, config, expected_names)
        header, self.header_line_count, body = csv_dialect.split_header_and_body(
            head, self.separator, config, expected_names
        )
        if csv_dialect.has_unnamed_index_column(header, body):
            header = ["", *header]
        self.column_count = len(header)
        # Arrow would split a quoted "a, b" if a space preceded the opening quote.
        self.spaced_quote_pattern = re.compile(f'{re.escape(self.separator)} +"')
        body_bytes = "".join(head[self.header_line_count :] or head).encode(self.encoding)
        row_count = path.stat().st_size * max(1, len(body)) // max(1, len(body_bytes))
        self.table = Table(path.name, header, self.iter_chunks, row_count, self.separator)
        if self.encoding not in ("utf-8", "utf-8-sig"):
            self.table.warnings["encoding"] = f"read with data.encoding={self.encoding}"

    @contextlib.contextmanager
    def _open_text_file(self) -> Iterator[IO[str]]:
        try:
            with io.TextIOWrapper(csv_dialect.open_binary_file(self.path), self.encoding) as file:
                yield file
        except UnicodeError as error:
            raise UserError(
                f"{self.path} is not {self.encoding} text ({error}). Save it as UTF-8, or set "
                "data.encoding to its encoding."
            ) from None

    def iter_chunks(self) -> Iterator[Chunk]:
        return filter_data_rows(self._parse_blocks(), self.table)

    def _parse_blocks(self) -> Iterator[Chunk]:
        self.short_row_lines: dict[int, list[int]] = defaultdict(list)  # by cell count
        self.last_nonempty_column = 0  # 1-based
        line = self.header_line_count + 1
        with self._open_text_file() as file:
            for _ in range(self.header_line_count):
                file.readline()
            while block := file.read(max(_BLOCK_CHARACTER_COUNT, 2**12 * self.column_count)):
                block = (block + file.readline()).removeprefix(_BYTE_ORDER_MARK)
                parsed = self._parse_with_arrow(block, line)
                chunk, line = parsed or self._parse_with_csv(block, file, line)
                self._validate_short_rows(chunk)
                yield chunk

    def _parse_with_arrow(self, block: str, first_line: int) -> tuple[Chunk, int] | None:
        """Return the rows and the next line number, or None if `block` is irregular."""
        if self.separator == " " or ('"' in block and self.spaced_quote_pattern.search(block)):
            return None
        data = (block if block.endswith("\n") else f"{block}\n").encode()
        names = list(map(str, range(self.column_count)))
        # Arrow cannot distinguish a blank line from a row of empty cells, which must be kept.
        skip_blank = self.table.should_keep_all_rows and self.column_count > 1
        try:
            rows = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=skip_blank),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if skip_blank or '"' in block:  # Otherwise each line is exactly one row.
            line_count = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
            if len(rows) != line_count or "\n" in (rows[-1][-1].as_py() or ""):
                return None
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in rows.columns]
        return Chunk(columns, first_line + np.arange(len(rows))), first_line + len(rows)

    def _parse_with_csv(self, block: str, file: IO[str], first_line: int) -> tuple[Chunk, int]:
        lines = list(io.StringIO(block))
        stream = itertools.chain(lines, file)  # A quoted cell may extend beyond the block.
        reader = csv_dialect.create_csv_reader(stream, self.separator, strict=True)
        rows, line_numbers = [], []
        while reader.line_num < len(lines):
            line = first_line + reader.line_num
            try:
                row = next(reader)
            except csv.Error as error:
                reason = f": a quote is misplaced or never closed ({error})."
                self._record_error("quote", [line], f'{reason} In a quoted cell, write " as "".')
                continue
            if any(cell.strip() for cell in row[self.column_count :]):
                reason = (
                    f" has {len(row)} cells, but the header (line {self.header_line_count}) has "
                    f"{self.column_count}. Quote cells that contain {self.separator!r}, "
                    "or set data.separator or data.header_line."
                )
                self._record_error("long", [line], reason)
            elif self.column_count == 1 or len(row) > 1 or "".join(row).strip():
                rows.append(row if len(row) == self.column_count else self._resize_row(row, line))
                line_numbers.append(line)
        cells = zip(*rows, strict=True) if rows else [()] * self.column_count
        columns = [pa.array([cell or None for cell in column], pa.string()) for column in cells]
        return Chunk(columns, np.array(line_numbers, int)), first_line + reader.line_num

    def _record_error(self, key: str, line_numbers: list[int], reason: str) -> None:
        location = self.table.format_location(line_numbers[0])
        self.table.parse_errors.add_error(key, location + reason, line_numbers)

    def _resize_row(self, row: list[str], line_number: int) -> list[str]:
        row = [cell.strip() for cell in row[: self.column_count]]
        if any(row[1:]) and len(self.short_row_lines[len(row)]) < _MAX_REPORTED_SHORT_ROWS:
            self.short_row_lines[len(row)].append(line_number)
        return row + [""] * (self.column_count - len(row))

    def _validate_short_rows(self, chunk: Chunk) -> None:
        """Report short rows, unless the columns that they lack are empty in every row."""
        nonempty = (n for n, c in enumerate(chunk.columns, start=1) if c.null_count < len(chunk))
        self.last_nonempty_column = max(self.last_nonempty_column, max(nonempty, default=0))
        for cell_count, line_numbers in self.short_row_lines.items():
            if cell_count < self.last_nonempty_column and not self.config.pad_rows:
                reason = (
                    f" has {cell_count} cells, but the header has {self.column_count}. Add the "
                    f"missing {self.separator!r}, or set data.pad_rows=true if short rows lack "
                    "only their last cells."
                )
                self._record_error("short", line_numbers, reason)
