"""Reads tables with typed columns: Parquet files and DataFrames."""

__lazy_modules__ = ["pyarrow.parquet"]

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from adaptnet.data.readers.subtotals import drop_subtotal_rows
from adaptnet.data.readers.table import Chunk, Table, cells_to_arrow_array, format_cell
from adaptnet.errors import UserError


def open_parquet(path: Path) -> Table:
    with path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        schema, row_count = parquet.schema_arrow, parquet.metadata.num_rows

    def iter_chunks() -> Iterator[Chunk]:
        first_row = 1
        with path.open("rb") as file:
            reader = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**16)
            for batch in reader.iter_batches(max(2**10, 2**19 // len(schema)), use_threads=False):
                columns = list(map(_normalize_arrow_type, batch.columns))
                yield Chunk(columns, first_row + np.arange(len(batch)), batch.column)
                first_row += len(batch)

    return Table(path.name, schema.names, iter_chunks, row_count, **_index_by_dtype(schema.types))


def open_dataframe(
    frame: Any, origin: str, expected_names: Sequence[str] = (), should_skip_subtotals: bool = False
) -> Table:
    """Wrap a pandas DataFrame, or any frame that implements the Arrow interface.

    An index level becomes a column if it has one of `expected_names`, and no column has.
    """
    if hasattr(frame, "iloc") and any(frame.index.names):
        absent = set(expected_names) - set(map(format_cell, frame.columns))
        frame = frame.reset_index([name for name in frame.index.names if name in absent])
    if not len(frame.columns):
        raise UserError(f"{origin} has no columns.")
    if hasattr(frame, "iloc"):
        header = [format_cell(name) for name in frame.columns]
        columns, types = zip(*(_series_to_arrow(item) for _, item in frame.items()), strict=True)
    else:
        arrow = pa.table(frame)
        header, columns, types = arrow.column_names, arrow.columns, arrow.schema.types
    chunk = Chunk(list(map(_normalize_arrow_type, columns)), 1 + np.arange(len(frame)))
    chunks = [chunk] if len(chunk) else []

    def iter_chunks() -> Iterator[Chunk]:
        return drop_subtotal_rows(chunks, table) if should_skip_subtotals else iter(chunks)

    table = Table(origin, header, iter_chunks, len(chunk), **_index_by_dtype(types))
    return table


def get_unused_index_warning(frame: Any, table: Table) -> str | None:
    """Name an index of dates or of recurring values, which a saved file would have as a column."""
    for level in range(frame.index.nlevels if hasattr(frame, "iloc") else 0):
        index = frame.index.get_level_values(level)
        is_informative = hasattr(index, "year") or (index.name is not None and not index.is_unique)
        if is_informative and format_cell(index.name) not in table.header:
            name = f"index {index.name!r}" if index.name is not None else type(index).__name__
            return f"the DataFrame's {name} is not an input. To use it, call reset_index() first"
    return None


def _index_by_dtype(dtypes: Sequence[pa.DataType]) -> dict[str, Any]:
    string_types = (pa.string(), pa.large_string(), pa.string_view())
    return {
        "categorical_indices": tuple(i for i, t in enumerate(dtypes) if pa.types.is_dictionary(t)),
        "text_indices": tuple(i for i, dtype in enumerate(dtypes) if dtype in string_types),
    }


def _series_to_arrow(series: Any) -> tuple[pa.Array, pa.DataType]:
    """Return the cells and their declared type, which is null for mixed Python objects."""
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        objects = series.astype(object).where(series.notna(), None)
        return cells_to_arrow_array(objects.tolist()), pa.null()
    if series.dtype == object and getattr(cells.type, "tz", None):  # Arrow keeps only one zone.
        return pa.array(series.map(str, na_action="ignore"), from_pandas=True), pa.null()
    return cells, cells.type


def _normalize_arrow_type(column: Any) -> pa.Array:
    """Convert `column` to strings, numbers or microsecond timestamps."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    dtype = column.type
    if pa.types.is_dictionary(dtype):
        return _normalize_arrow_type(column.dictionary_decode())
    if pa.types.is_boolean(dtype):
        return pc.if_else(column, "True", "False")
    if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return column.cast(pa.timestamp("us", getattr(dtype, "tz", None)), safe=False)
    if pa.types.is_duration(dtype):
        return pa.array(column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    if pa.types.is_integer(dtype):
        return column
    if pa.types.is_floating(dtype) or (pa.types.is_decimal(dtype) and dtype.scale):
        return column.cast(pa.float64(), safe=False)
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        return cells_to_arrow_array(column.to_pylist())
