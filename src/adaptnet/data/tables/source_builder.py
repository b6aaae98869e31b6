"""Builds a `DataSource` from a training table and any validation and test tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from adaptnet.config import DataConfig
from adaptnet.data.parsing.dates import ParsedDates
from adaptnet.data.parsing.numbers import replace_missing_with_nan
from adaptnet.data.parsing.type_inference import is_free_text_column
from adaptnet.data.readers.arrays import (
    HELD_OUT_SPLITS,
    get_held_out_paths,
    get_task_from_dtype,
    parse_array_targets,
    validate_array_pairs,
)
from adaptnet.data.readers.dataframes import get_unused_index_warning, open_dataframe
from adaptnet.data.readers.format_detection import open_table
from adaptnet.data.readers.table import Table, format_cell
from adaptnet.data.sample_weights import require_positive_weight, validate_weights
from adaptnet.data.source import Column, ColumnType, DataSource, RawRows, resolve_local_path
from adaptnet.data.tables.column_roles import (
    ColumnRoles,
    assign_column_roles,
    get_missing_markers,
    validate_marker_columns,
)
from adaptnet.data.tables.column_rules import ColumnReading, apply_column_rules
from adaptnet.data.tables.scanning import ScannedTable, scan_table
from adaptnet.data.tables.schema_reader import read_row_chunks
from adaptnet.data.tables.text_column import TextColumn
from adaptnet.data.tables.unused_columns import UnusedColumnRecorder
from adaptnet.errors import UserError
from adaptnet.memory import require_memory

_MIN_ROW_COUNT_FOR_TOTALS = 8  # With fewer, the last row may be the sum of the others by chance.


def read_table_source(config: DataConfig) -> DataSource:
    """Read `config.path`, and parse any validation and test files with its schema."""
    expected_names = (*(config.target or ()), *(config.features or ()))
    table = open_table(resolve_local_path(config.path, "data.path"), config, expected_names)
    validate_marker_columns(config, table.column_names)
    source = _build_source(table, assign_column_roles(table, config), config)
    _validate_main_weights(source)
    names = [column.name for column in source.columns + source.targets]
    for split, path in get_held_out_paths(config).items():
        source = _add_held_out_split(source, split, open_table(path, config, names), None, config)
    return source


def read_dataframe_source(
    objects: Mapping[str, Any], config: DataConfig, origin: str
) -> DataSource:
    """Build a source from DataFrames.

    Args:
        objects: The DataFrame "x", and optionally "y", "x_val", "y_val", "x_test" and "y_test".
        config: Column roles and formats. Without "y", `config.target` selects columns of "x".
        origin: The data's name in messages.
    """
    y = objects.get("y")
    names = [*(config.target or ()), *(config.features or ()), *config.dates]
    names += filter(None, [config.split_column, config.weight])
    # Rows that have to align with a separate y are all kept.
    should_skip_subtotals = y is None and config.reader_version >= 3
    table = open_dataframe(objects["x"], origin, names, should_skip_subtotals)
    if warning := get_unused_index_warning(objects["x"], table):
        table.warnings["index"] = warning
    source = _build_source(table, assign_column_roles(table, config, has_targets=y is None), config)
    if y is not None:
        values, targets = _parse_targets(y, "y", len(source.main), None, config)
        inputs = [column.name for column in source.columns]
        if leaked := [t.name for t in targets if t.name in inputs and hasattr(y, "iloc")]:
            raise UserError(f"The target {leaked[0]!r} is also a column of x. Drop it from x.")
        main = replace(source.main, y=values)
        source = replace(source, main=main, targets=targets, task=get_task_from_dtype(y))
    validate_marker_columns(config, [*table.column_names, *(t.name for t in source.targets)])
    _validate_main_weights(source)
    validate_array_pairs(objects, origin, require_targets=y is not None)
    for split in HELD_OUT_SPLITS:
        if (frame := objects.get(f"x_{split}")) is not None:
            if not hasattr(frame, "columns"):
                raise UserError(f"x_{split} must be a DataFrame, as x is.")
            y = objects.get(f"y_{split}")
            table = open_dataframe(frame, f"x_{split}", names, should_skip_subtotals and y is None)
            source = _add_held_out_split(source, split, table, y, config)
    return source


def _validate_main_weights(source: DataSource) -> None:
    def format_location(rows: np.ndarray) -> str:
        return f"{source.origin}, {source.format_row_locations(rows)}"

    weight, column = source.main.weight, source.weight_column
    if weight is not None and column is not None:
        validate_weights(weight, source.main.y, column.name, format_location)
        require_positive_weight(weight, column.name, source.origin)


def _parse_targets(
    y: Any, name: str, row_count: int, schema: tuple[Column, ...] | None, config: DataConfig
) -> tuple[np.ndarray, tuple[Column, ...]]:
    """Parse the argument `name` ("y", "y_val" or "y_test"), inferring a `schema` of None."""
    values, targets = parse_array_targets(y, name, schema)
    if len(values) != row_count:
        raise UserError(f"x{name[1:]} has {row_count:,} rows, but {name} has {len(values):,}.")
    names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    if None not in names and schema is None:
        pairs = zip(targets, names, strict=True)
        targets = tuple(replace(target, name=format_cell(label)) for target, label in pairs)
    if not targets[0].levels:
        markers = [get_missing_markers(config, target.name) for target in targets]
        values = np.column_stack(list(map(replace_missing_with_nan, values.T, markers)))
    return values, targets


def _add_held_out_split(
    source: DataSource, split: str, table: Table, y: Any, config: DataConfig
) -> DataSource:
    """Add `table` as the "val" or "test" `split`. If `y` is None, it contains the targets."""
    inputs, targets, weight = source.columns, source.targets, source.weight_column
    byte_count = 16 * table.estimated_row_count * len(inputs)
    require_memory(byte_count, f"Reading {table.origin}", "Use fewer rows or columns.")
    table_targets = targets if y is None else ()
    blocks = [rows for rows, _ in read_row_chunks(table, inputs, table_targets, weight, config)]
    if not blocks and split == "val":
        raise UserError(f"{table.origin} has no rows to validate on.")
    empty = RawRows(np.empty((0, len(inputs))), np.empty((0, len(table_targets))))
    rows = RawRows.concatenate([empty, *blocks])
    if weight and rows.weight is not None:
        require_positive_weight(rows.weight, weight.name, table.origin)
    if y is not None:
        y, targets = _parse_targets(y, f"y_{split}", len(rows), targets, config)
        rows = replace(rows, y=y)
    warnings = tuple(f"in {table.origin}, {warning}" for warning in table.warnings.values())
    changes: dict[str, Any] = {split: rows, "warning_messages": source.warning_messages + warnings}
    return replace(source, targets=targets, **changes)


def _build_source(table: Table, roles: ColumnRoles, config: DataConfig) -> DataSource:
    unused = UnusedColumnRecorder(table, roles, config)
    scan = scan_table(table, roles, config)
    x = scan.matrix  # The retained inputs are compacted to the left, in place.
    y = np.empty((len(x), len(roles.targets)))
    columns: list[Column] = []
    targets: list[Column] = []
    excluded, input_indices = [], set(roles.inputs)
    split_values = weight = weight_column = None
    split_type: ColumnType = "number"
    for matrix_index, index in enumerate(roles.required):
        parsed = _parse_column(scan, roles, x[:, matrix_index], index)
        if isinstance(parsed, str):
            if table.header[index] or parsed != "empty":
                excluded.append((table.column_names[index], parsed))
            continue
        column, values = parsed.column, parsed.get_row_values()
        if index in roles.split:
            split_values, split_type = values.copy(), column.kind
            if column.local_time:  # Rows in different time zones are ordered by UTC.
                split_values = parsed.replace_date_options(local_time=False).get_row_values()
            if column.levels and all(str(level).isdigit() for level in column.levels):
                split_values, split_type = _compute_numeric_ranks(column, values), "number"
        if index in roles.weight:
            weight, weight_column = values.copy(), column
        elif index in roles.targets:
            y[:, len(targets)] = values
            targets.append(column)
        elif index in input_indices:
            x[:, len(columns)] = values
            columns.append(column)
    table.parse_errors.raise_if_errors(config)
    rows = RawRows(x[:, : len(columns)], y, weight)
    if _has_totals_row(rows, columns, targets):
        location = table.format_location(scan.line_numbers[-1])
        table.warnings["sums"] = f"skipped a row of totals ({location})"
        rows = rows[:-1]
        split_values = None if split_values is None else split_values[:-1]
    is_categorical = len(targets) == 1 and roles.targets[0] in table.categorical_indices
    return DataSource(
        table.origin,
        tuple(columns),
        tuple(targets),
        rows,
        split_values=split_values,
        split_column_type=split_type,
        task="classification" if is_categorical else None,
        is_table=True,
        line_numbers=scan.line_numbers,
        line_label=table.location_unit,
        weight_column=weight_column,
        unused_columns=unused.build_columns(len(rows)),
        excluded_columns=tuple(excluded),
        warning_messages=tuple(table.warnings.values()),
    )


def _compute_numeric_ranks(column: Column, codes: np.ndarray) -> np.ndarray:
    """Rank each row's label in numeric order, for labels such as 09, 10 and 100."""
    ranks = np.argsort(np.argsort([float(level) for level in column.levels], kind="stable"))
    return np.append(ranks, np.nan)[np.nan_to_num(codes, nan=-1).astype(np.intp)]


def _parse_column(
    scan: ScannedTable, roles: ColumnRoles, scanned_values: np.ndarray, index: int
) -> ColumnReading | str:
    """Return the reading of the table's column `index`, or the reason to exclude it."""
    table, config = scan.parser.table, scan.parser.config
    name, declared_type = table.column_names[index], roles.declared_types.get(index)
    is_optional = index not in (*roles.targets, *roles.split, *roles.weight)
    is_unnamed = is_optional and index in roles.unnamed
    # Removed from `scan`, so that each column's text is freed once it is parsed.
    arrays = scan.unparsed_cells.pop(index, None)
    markers = get_missing_markers(config, name)
    if arrays is None:
        mark = scan.decimal_marks[index]
        column = Column(name, decimal=mark, missing=markers, lenient=bool(declared_type))
        reading = ColumnReading(column, replace_missing_with_nan(scanned_values, markers))
    elif pa.types.is_timestamp(arrays[0].type) and declared_type != "category":
        dates = ParsedDates.from_timestamps(pa.chunked_array(arrays))
        reading = ColumnReading(Column(name, "date", missing=markers), dates.seconds, dates=dates)
    else:
        cells = TextColumn(pa.chunked_array(arrays), name, table, scan.line_numbers)
        if is_optional and not (declared_type or config.features) and is_free_text_column(cells):
            return "an id or free text"
        reading = scan.parser.parse_column(cells, index, declared_type, index in roles.targets)
    if config.reader_version >= 3:
        reading, notes = apply_column_rules(
            reading, config, is_declared=bool(declared_type), is_target=index in roles.targets
        )
        table.warnings |= {note: note for note in notes}
    column = reading.column
    values = reading.get_row_values() if is_unnamed else reading.values
    present = values[~np.isnan(values)] if is_unnamed or np.isnan(values[0]) else values
    if is_optional and not len(present):
        return "empty"
    if is_unnamed and column.kind != "date":
        if len(present) < len(values) / 2:
            return "no name and few values"
        is_leading = roles.unnamed.issuperset(range(index))
        if (is_leading or table.header[index]) and (present % 1 == 0).all():
            return "a saved index"
    return reading


def _has_totals_row(rows: RawRows, columns: list[Column], targets: list[Column]) -> bool:
    """Check whether the last row contains only the sums of the preceding rows."""
    if len(rows) < _MIN_ROW_COUNT_FOR_TOTALS or not targets:
        return False
    has_evidence = False  # A column of zeros, or with one nonzero value, matches trivially.
    for column, values in zip(targets + columns, [*rows.y.T, *rows.x.T], strict=True):
        if np.isnan(values[-1]):
            continue
        terms = values[:-1][~np.isnan(values[:-1])]
        with np.errstate(over="ignore", invalid="ignore"):
            is_sum = np.isclose(terms.sum(), values[-1], rtol=1e-4, atol=0)
        if column.kind != "number" or not is_sum:
            return False
        if abs(values[-1]) / 2 > abs(terms).max(initial=0) > 0:
            has_evidence = True
    return has_evidence
