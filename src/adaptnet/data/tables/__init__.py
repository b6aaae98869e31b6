"""Converts tables to typed numeric rows. Imported lazily, because it loads Arrow."""

from adaptnet.data.readers.format_detection import open_table
from adaptnet.data.tables.column_roles import validate_marker_columns
from adaptnet.data.tables.schema_reader import (
    SchemaReader,
    read_columns_with_schema,
    read_row_chunks,
)
from adaptnet.data.tables.source_builder import read_dataframe_source, read_table_source

__all__ = [
    "SchemaReader",
    "open_table",
    "read_columns_with_schema",
    "read_dataframe_source",
    "read_row_chunks",
    "read_table_source",
    "validate_marker_columns",
]
