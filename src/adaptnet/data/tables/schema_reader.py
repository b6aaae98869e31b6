"""Parses new rows with the column types and formats that were inferred from the training table."""

__lazy_modules__ = ["pandas"]

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from adaptnet.config import DataConfig
from adaptnet.data.parsing import dates
from adaptnet.data.parsing.durations import DURATION_UNITS, UNIT_H_MM_AS_MINUTES, parse_durations
from adaptnet.data.parsing.labels import parse_booleans, parse_labels
from adaptnet.data.parsing.numbers import (
    apply_magnitude_suffixes,
    detect_number_formats,
    get_unique_mark,
    parse_numbers,
    replace_missing_with_nan,
    try_parse_plain_numbers,
)
from adaptnet.data.parsing.strings import is_in, match_regex
from adaptnet.data.readers.arrays import fill_masked_values, validate_input_count
from adaptnet.data.readers.dataframes import open_dataframe
from adaptnet.data.readers.table import Chunk, Table
from adaptnet.data.sample_weights import validate_weights
from adaptnet.data.source import Column, RawRows, find_name_indices
from adaptnet.data.tables.column_roles import get_missing_markers
from adaptnet.data.tables.text_column import (
    AMBIGUOUS_DATE_MESSAGE,
    AMBIGUOUS_NUMBER_MESSAGE,
    TextColumn,
)
from adaptnet.data_warnings import emit_data_warnings
from adaptnet.errors import UserError, format_list

_MAX_SUGGESTED_MARKER_COUNT = 20


class SchemaReader:
    """Yields each chunk of `table` with its (rows, columns) float64 values, as `Column` defines.

    The formats in `columns` apply, unless `config` or the table's content requires others.
    """

    def __init__(self, table: Table, columns: Sequence[Column], config: DataConfig) -> None:
        self.table, self.config, self.columns = table, config, list(columns)
        indices = find_name_indices([column.name for column in columns], table.column_names)
        if absent := [repr(c.name) for c, i in zip(columns, indices, strict=True) if i is None]:
            noun = "columns" if len(absent) > 1 else "column"
            raise UserError(
                f"{table.origin} lacks the {noun} {format_list(absent, 15)}. "
                f"It has {format_list(list(map(repr, table.column_names)), 15)}."
            )
        table.known_labels = frozenset(str(level) for column in columns for level in column.levels)
        self.table_indices = [index for index in indices if index is not None]
        table.report_unreadable_columns(self.table_indices)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Chunk]]:
        for number, chunk in enumerate(self.table.iter_chunks()):
            # Changing the day/month order after the first chunk would parse one file in two ways.
            self.can_infer_date_order = number == 0 and not self.config.date_format
            arrays = [chunk.columns[index] for index in self.table_indices]
            if number == 0:
                self._resolve_column_formats(arrays)
            values = np.empty((len(chunk), len(self.columns)), order="F")
            for index, array in enumerate(arrays):
                values[:, index] = self._parse_column(index, array, chunk.line_numbers)
            if not self.table.parse_errors:  # After an error, continue only to collect the others.
                yield values, chunk
        self.table.parse_errors.raise_if_errors(self.config)

    def read_all(self) -> np.ndarray:
        return np.concatenate([np.empty((0, len(self.columns))), *(values for values, _ in self)])

    def _resolve_column_formats(self, arrays: list[pa.Array]) -> None:
        pairs = list(zip(self.columns, detect_number_formats(arrays)[0], strict=True))
        numeric_pairs = [(column, marks) for column, marks in pairs if column.kind == "number"]
        table_mark = get_unique_mark(*(marks for _, marks in numeric_pairs))
        is_confirmed = any(column.decimal in marks for column, marks in numeric_pairs)
        for index, (column, marks) in enumerate(pairs):
            stored_mark = column.decimal
            default = (stored_mark or table_mark) if is_confirmed else (table_mark or stored_mark)
            self.columns[index] = replace(
                column,
                decimal=self.config.decimal or get_unique_mark(marks) or default,
                date_format=self.config.date_format or column.date_format,
                missing=column.missing + get_missing_markers(self.config, column.name),
            )

    def _parse_column(self, index: int, array: pa.Array, line_numbers: np.ndarray) -> np.ndarray:
        column, is_float = self.columns[index], pa.types.is_floating(array.type)
        if column.kind == "date" and pa.types.is_timestamp(array.type):
            return dates.ParsedDates.from_timestamps(array).select_seconds(column)
        # A duration dtype arrives as float seconds. Other plain numbers could be minutes too.
        is_seconds = is_float and column.unit != UNIT_H_MM_AS_MINUTES
        may_be_plain = column.kind == "number" and (column.unit not in DURATION_UNITS or is_seconds)
        if may_be_plain and (plain := try_parse_plain_numbers(array, column.decimal)) is not None:
            return replace_missing_with_nan(plain, column.missing)
        if column.legacy and (is_float or pa.types.is_integer(array.type)):
            array = array.cast(pa.float64(), safe=False).cast(pa.string())
        cells = TextColumn(array, column.name, self.table, line_numbers)
        if column.kind == "category":
            return parse_labels(cells, column, self.table.warnings)[cells.codes]
        present = ~cells.find_missing_values(column.missing)
        if column.kind == "boolean":
            values = parse_booleans(cells)
        elif column.kind == "date":
            if column.first_year is not None:
                present &= ~match_regex(cells.values, dates.PLACEHOLDER_PATTERN)
            parsed = self._parse_dates(index, cells, present)
            values = parsed.select_seconds(column)
            present &= np.isfinite(values) | np.isnan(parsed.seconds)  # A marker date is valid.
        elif column.unit in DURATION_UNITS:
            values = parse_durations(cells.values, column.unit)
        else:
            values = self._parse_numbers(column, cells)
        if (invalid := present & np.isnan(values)).any():
            self._report_invalid_cells(column, cells, invalid)
        if column.kind == "number":
            values = replace_missing_with_nan(values, column.missing)
        return np.where(present, values, np.nan)[cells.codes]

    def _report_invalid_cells(self, column: Column, cells: TextColumn, mask: np.ndarray) -> None:
        if column.lenient or column.kind == "boolean":
            text, location = cells.find_example(mask)
            warning = f"cells of {column.name!r} such as {text!r} count as missing ({location})"
            self.table.warnings.setdefault(column.name, warning)
            return
        type_name = f"{column.kind} in {column.unit}" if column.unit else column.kind
        cells.record_errors(mask, f"is not a {type_name}, as it was in training.")
        markers = self.table.parse_errors.suggested_values["missing"]
        markers += cells.values.filter(mask)[: _MAX_SUGGESTED_MARKER_COUNT - len(markers)].tolist()

    def _parse_numbers(self, column: Column, cells: TextColumn) -> np.ndarray:
        numbers, separator = parse_numbers(cells.values), self.table.separator
        if not column.legacy:
            numbers = apply_magnitude_suffixes(numbers, not column.unit.isalpha())
        if column.decimal is None and (ambiguous := numbers.ambiguous_mask).any():
            has_comma = ambiguous & (abs(numbers.point_values) > abs(numbers.comma_values))
            if separator == ";" or (has_comma.any() and separator != ","):
                cells.record_errors(ambiguous, AMBIGUOUS_NUMBER_MESSAGE)
        # Another file may format a unitless column as a currency or a percentage.
        units = ["", column.unit] if column.unit else ["", "%", "$", "€", "£", "¥"]
        has_valid_unit = is_in(numbers.units, units)
        values = np.where(has_valid_unit, numbers.select_values(column.decimal), np.nan)
        is_boolean = is_in(cells.lowercase_values, ["true", "false"])
        return np.where(is_boolean, parse_booleans(cells), values)

    def _parse_dates(self, index: int, cells: TextColumn, present: np.ndarray) -> dates.ParsedDates:
        column = self.columns[index]
        parsed = dates.parse_dates(cells.values, column.date_format)
        invalid_count = (present & np.isnan(parsed.seconds)).sum()
        if invalid_count and self.can_infer_date_order:
            reparsed, order, ambiguous = dates.parse_dates_inferring_order(cells.values)
            if (present & np.isnan(reparsed.seconds)).sum() < invalid_count:
                cells.record_errors(ambiguous, AMBIGUOUS_DATE_MESSAGE)
                parsed, self.columns[index] = reparsed, replace(column, date_format=order)
        if column.day_numbers or (invalid_count and column.first_year is not None):
            return dates.add_day_numbers(parsed, cells.values, column)
        return parsed


def read_row_chunks(
    table: Table,
    inputs: Sequence[Column],
    targets: Sequence[Column],
    weight_column: Column | None,
    config: DataConfig,
) -> Iterator[tuple[RawRows, Chunk]]:
    """Validate the header immediately, and return an iterator that parses the chunks.

    Args:
        table: The rows to parse.
        inputs: The schema of `RawRows.x`.
        targets: The schema of `RawRows.y`.
        weight_column: The schema of `RawRows.weight`. If `table` lacks it, rows are unweighted.
        config: Format overrides, such as `decimal` and `missing`.
    """
    if weight_column and find_name_indices([weight_column.name], table.column_names) == [None]:
        warning = f"there is no column {weight_column.name!r}, so all rows count equally"
        table.warnings["weight"], weight_column = warning, None
    columns = [*inputs, *targets, *([weight_column] if weight_column else [])]

    def split_by_role(values: np.ndarray, chunk: Chunk) -> tuple[RawRows, Chunk]:
        x, y, rest = np.split(values, [len(inputs), len(inputs) + len(targets)], axis=1)
        if weight_column is None:
            return RawRows(x, y), chunk
        weight, lines = rest[:, 0], chunk.line_numbers
        validate_weights(weight, y, weight_column.name, lambda i: table.format_location(lines[i]))
        return RawRows(x, y, weight), chunk

    return itertools.starmap(split_by_role, SchemaReader(table, columns, config))


def read_columns_with_schema(rows: Any, columns: Sequence[Column]) -> np.ndarray:
    """Parse `columns` from a DataFrame by name, or from a nested list or array by position."""
    if not hasattr(rows, "columns"):
        rows = pd.DataFrame(np.asarray(fill_masked_values(rows), dtype=object))
        validate_input_count(rows.shape[1], len(columns))
        rows.columns = [column.name for column in columns]
    table = open_dataframe(rows, "The DataFrame", [column.name for column in columns])
    table.parse_errors.can_suggest_overrides = False
    values = SchemaReader(table, columns, DataConfig()).read_all()
    emit_data_warnings(table.warnings.values())
    return values
