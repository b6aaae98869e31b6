"""Streams a file of new rows as the columns of a trained model's encoder."""

__lazy_modules__ = ["adaptnet.data.readers.dataframes", "adaptnet.data.tables"]

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from adaptnet.config import DataConfig
from adaptnet.data.encoder import Encoder, convert_records_to_frame
from adaptnet.data.readers.arrays import parse_array_targets, read_array_file
from adaptnet.data.readers.dataframes import open_dataframe
from adaptnet.data.readers.raw_rows import flatten_raw_rows, validate_raw_values
from adaptnet.data.readers.torch_datasets import expand_torch_datasets
from adaptnet.data.sample_weights import parse_weight_array
from adaptnet.data.source import RawRows, iterate_blocks, require_name_indices, resolve_local_path
from adaptnet.data.tables import (
    open_table,
    read_columns_with_schema,
    read_row_chunks,
    validate_marker_columns,
)
from adaptnet.errors import UserError

Block = tuple[RawRows, np.ndarray, list[pa.Array]]


class InputReader:
    """Yields blocks of parsed rows, with their line numbers and unparsed passthrough cells.

    Args:
        path: A table, an npz file or an IDX directory.
        encoder: Names the columns, and defines their values.
        data_config: The options for reading a table.
        with_targets: Whether to read the targets and the sample weights too.
        use_test_arrays: Whether to read `x_test` and `y_test` instead of `x` and `y`.
        keep: The names of the passthrough columns.
    """

    def __init__(
        self,
        path: str | Path,
        encoder: Encoder,
        data_config: DataConfig,
        with_targets: bool = False,
        use_test_arrays: bool = False,
        keep: Sequence[str] = (),
    ) -> None:
        self.path, self.encoder = resolve_local_path(path, "The rows"), encoder
        self._targets = encoder.targets if with_targets and encoder.has_targets else ()
        self._weight = encoder.weight if with_targets else None
        self.warnings: dict[str, str] = {}  # complete once the rows have been read
        self.passthrough_names: list[str] = []
        self.location_unit = "row"
        self._chunks: Iterable[Block]
        if self.path.is_dir() or self.path.suffix.lower() == ".npz":
            if keep:
                raise UserError("--keep is for tables. Predictions for arrays keep the row order.")
            rows = self._read_arrays("_test" if use_test_arrays else "")
            self._chunks = [(rows, 1 + np.arange(len(rows)), [])]
            return
        if use_test_arrays:
            raise UserError("--test is for npz files and IDX directories. Omit it for a table.")

        names = [column.name for column in encoder.inputs + encoder.targets]
        data_config = replace(data_config, reader_version=encoder.reader)
        table = open_table(self.path, data_config, names)
        validate_marker_columns(data_config, table.column_names)
        table.should_keep_all_rows = not self._targets  # Predictions must align with the input.
        inputs = encoder.source_columns
        chunks = read_row_chunks(table, inputs, self._targets, self._weight, data_config)
        indices = list(dict.fromkeys(require_name_indices(keep, table.column_names, "--keep")))
        self.passthrough_names = [table.column_names[index] for index in indices]
        self._chunks = (
            (rows, chunk.line_numbers, list(map(chunk.get_raw_column, indices)))
            for rows, chunk in chunks
        )
        self.warnings, self.location_unit = table.warnings, table.location_unit

    def __iter__(self) -> Iterator[Block]:
        cells_per_row = self.encoder.feature_count + self.encoder.output_count
        for rows, line_numbers, passthrough in self._chunks:
            lines = line_numbers if self.location_unit == "line" else None
            validate_raw_values(rows.x, self.encoder.input_format, self.path.name, lines)
            validate_raw_values(rows.y, self.encoder.target_format, "y", lines)
            for block in iterate_blocks(len(rows), cells_per_row):
                yield rows[block], line_numbers[block], [cells[block] for cells in passthrough]

    def _read_arrays(self, suffix: str) -> RawRows:
        x_name, y_name = f"x{suffix}", f"y{suffix}"
        weight_name = f"{self._weight.name}{suffix}" if self._weight else None
        arrays = read_array_file(self.path, [weight_name])
        for name in [x_name, y_name] if self._targets else [x_name]:
            if name not in arrays:
                raise UserError(f"{self.path} has no array named {name}.")
        if not suffix and "x_test" in arrays:
            self.warnings["test"] = "read the training arrays; for the test arrays, add --test"
        x = self.encoder.read_values(arrays[x_name])
        y, weight = np.empty((len(x), 0)), None
        if self._targets:
            y = _parse_array_targets(self.encoder, arrays[y_name], y_name)
        if len(y) != len(x):
            raise UserError(f"{x_name} has {len(x):,} rows, but {y_name} has {len(y):,}.")
        if weight_name and weight_name in arrays:
            weight = parse_weight_array(arrays[weight_name], y, weight_name)
        elif weight_name:
            self.warnings["weight"] = f"there is no array {weight_name}, so all rows count equally"
        return RawRows(x, y, weight)


def read_labeled_rows(encoder: Encoder, rows: Any, y: Any) -> tuple[RawRows, list[str]]:
    """Parse in-memory `rows`, whose targets are `y` or their own columns. Also return warnings."""
    rows, y = (objects := expand_torch_datasets({"x": rows, "y": y}))["x"], objects["y"]
    if not encoder.has_targets:
        if y is not None:
            raise UserError("This model was trained without targets, so y must be None.")
        return RawRows(x := encoder.read_values(rows), np.empty((len(x), 0))), []
    if y is not None:
        x, targets = encoder.read_values(rows), _parse_targets(encoder, y)
        if len(targets) != len(x):
            raise UserError(f"There are {len(x):,} rows, but y has {len(targets):,}.")
        return RawRows(x, targets), []
    if not hasattr(rows := convert_records_to_frame(rows), "columns"):
        raise UserError("Pass the targets as y, or a DataFrame that has the target columns.")
    names = [column.name for column in encoder.inputs + encoder.targets]
    table = open_dataframe(rows, "The DataFrame", names, should_skip_subtotals=encoder.reader >= 3)
    table.parse_errors.can_suggest_overrides = False
    schema = encoder.source_columns, encoder.targets, encoder.weight
    chunks = [chunk for chunk, _ in read_row_chunks(table, *schema, DataConfig())]
    if not chunks:
        raise UserError("The DataFrame has no rows to evaluate.")
    labeled = RawRows.concatenate(chunks)
    validate_raw_values(labeled.x, encoder.input_format, "The input")
    validate_raw_values(labeled.y, encoder.target_format, "y")
    return labeled, list(table.warnings.values())


def _parse_array_targets(encoder: Encoder, y: Any, name: str) -> np.ndarray:
    if encoder.target_format:
        y = flatten_raw_rows(y, encoder.target_format, name)
        validate_raw_values(y, encoder.target_format, name)
        return y.astype(np.float64)
    return parse_array_targets(y, name, encoder.targets)[0]


def _parse_targets(encoder: Encoder, y: Any) -> np.ndarray:
    if encoder.target_format:
        return _parse_array_targets(encoder, y, "y")
    if np.ndim(y) not in (1, 2) or math.prod(np.shape(y)[1:]) != len(encoder.targets):
        raise UserError(
            f"y must have a column for each of {encoder.target_names}, got shape {np.shape(y)}."
        )
    return read_columns_with_schema(np.asarray(y, dtype=object), encoder.targets)
