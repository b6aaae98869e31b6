"""Streams the predictions for a file of rows to CSV, TSV or Parquet, or to their scores."""

__lazy_modules__ = ["pyarrow.parquet"]

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import chain, starmap
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import WriteOptions, write_csv
from pyarrow.parquet import ParquetWriter

from adaptnet.data.csv_escaping import escape_formula
from adaptnet.data.source import RawRows
from adaptnet.errors import UserError
from adaptnet.inference.decision import DecisionRule
from adaptnet.inference.input_reader import InputReader
from adaptnet.inference.model import Model
from adaptnet.inference.novelty import NoveltyReport
from adaptnet.inference.prediction_columns import PredictionColumns


def predict_blocks(
    model: Model, reader: InputReader, novelty: NoveltyReport
) -> Iterator[tuple[np.ndarray, RawRows, list[pa.Array]]]:
    """Yield each block's decoded predictions, its rows and its passthrough cells."""
    for block, line_numbers, passthrough in reader:
        with np.errstate(over="ignore", invalid="ignore"):
            decoded = model.predict_values(block.x)
        is_finite = np.isfinite(decoded).all(axis=1)
        if model.encoder.input_format:
            model.validate_raw_probabilities(decoded, novelty.row_count)
        elif model.encoder.has_predictions and not is_finite.all():
            raise UserError(
                f"Data row {novelty.row_count + is_finite.argmin() + 1:,} of {reader.path.name} "
                "has a value so large that its prediction overflows. Correct or empty that cell."
            )
        novelty.add_rows(block.x, line_numbers)
        yield decoded, block, passthrough


def evaluate_file(model: Model, reader: InputReader, rule: DecisionRule) -> dict[str, Any]:
    """Score the rows of `reader`, which was opened with `with_targets=True`."""
    novelty, blocks, predictions = NoveltyReport(model.novelty, reader.location_unit), [], []
    if model.encoder.has_predictions:
        for decoded, block, _ in predict_blocks(model, reader, novelty):
            # Only an objective needs the inputs to stay in memory.
            blocks.append(deepcopy(block if model.has_objective else replace(block, x=decoded)))
            predictions.append(decoded)
    else:
        blocks = [deepcopy(block) for block, _, _ in reader]
    if not blocks:
        raise UserError(f"{reader.path} has no rows to evaluate.")
    warnings = [*reader.warnings.values(), *novelty.format_warnings()]
    rows, decoded_rows = (
        RawRows.concatenate(blocks),
        np.vstack(predictions) if predictions else None,
    )
    return model.build_report(rule, rows, decoded_rows, str(reader.path), warnings)


def write_predictions(
    model: Model, reader: InputReader, file: BinaryIO, suffix: str, columns: PredictionColumns
) -> NoveltyReport:
    """Write to `file` as Parquet or TSV if `suffix` is `.parquet` or `.tsv`, and else as CSV."""
    novelty, names = (
        NoveltyReport(model.novelty, reader.location_unit),
        columns.build_header(reader.passthrough_names),
    )

    def build_batch(decoded: np.ndarray, block: RawRows, cells: list[pa.Array]) -> pa.RecordBatch:
        outputs = map(_to_arrow_array, columns.compute_columns([block.x], decoded))
        return pa.record_batch([*cells, *outputs], names=names)

    batches = starmap(build_batch, predict_blocks(model, reader, novelty))
    first = next(batches, None)  # so that most errors are raised before anything is written
    if first is None:
        empty = np.empty((0, len(model.encoder.inputs)))
        decoded = model.decode(np.empty((0, model.output_count)))
        passthrough = [pa.array([], pa.string())] * len(reader.passthrough_names)
        first = build_batch(decoded, RawRows(empty, empty), passthrough)
    if suffix == ".parquet":
        with ParquetWriter(file, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
    else:
        header = pa.record_batch([[name] for name in names], names=names)
        for batch in chain([header, first], batches):
            _write_csv_batch(batch, file, "\t" if suffix == ".tsv" else ",")
    return novelty


def _to_arrow_array(column: np.ndarray) -> pa.Array:
    """Convert an omitted bound (NaN) and an empty note to empty cells."""
    if column.dtype == object:
        return pa.array(column, pa.string(), mask=column == "")
    return pa.array(column, from_pandas=True)


def _write_csv_batch(batch: pa.RecordBatch, file: BinaryIO, separator: str) -> None:
    columns = [_escape_formulas(cells) for cells in batch.columns]
    # Arrow quotes all strings or none. A spreadsheet may also split at a semicolon.
    strings = (cells for cells in columns if pa.types.is_string(cells.type))
    needs_quotes = any(_has_regex_match(cells, r'[,;\t\r\n"]|^$') for cells in strings)
    style = "needed" if needs_quotes else "none"
    options = WriteOptions(include_header=False, delimiter=separator, quoting_style=style)
    write_csv(pa.record_batch(columns, names=batch.schema.names), file, options)


def _escape_formulas(cells: pa.Array) -> pa.Array:
    """Convert non-numeric cells to strings that a spreadsheet does not evaluate as formulas."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells
    if not pa.types.is_string(cells.type):
        strings = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        cells = pa.array(strings, pa.string())
    if not _has_regex_match(cells, r"^[^\pL\pN]"):
        return cells
    return pa.array([cell and escape_formula(cell) for cell in cells.to_pylist()], pa.string())


def _has_regex_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
