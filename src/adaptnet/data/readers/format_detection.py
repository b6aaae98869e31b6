"""Selects the table reader from a file's magic bytes, regardless of its extension."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from adaptnet.config import DataConfig
from adaptnet.data.readers.csv_reader import CsvReader
from adaptnet.data.readers.dataframes import open_parquet
from adaptnet.data.readers.table import Chunk, Table
from adaptnet.data.readers.workbooks import open_workbook
from adaptnet.errors import UserError
from adaptnet.memory import format_bytes


def open_table(path: Path, config: DataConfig, expected_names: Sequence[str]) -> Table:
    """Open a CSV, workbook or Parquet file.

    Args:
        path: The file.
        config: Reader options, such as `sheet`, `separator` and `header_line`.
        expected_names: Column names used to detect the sheet, the separator and the header.
    """
    expected_names = expected_names[:32]  # Bounds the detection time of wide tables.
    if not path.is_file():
        raise UserError(f"{path} is not a file. Specify a CSV, TSV, xlsx or Parquet file.")
    with _translate_read_errors(path):
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            table = open_parquet(path)
        elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            table = open_workbook(path, config, expected_names)
        else:
            table = CsvReader(path, config, expected_names).table
    table.should_skip_subtotals = config.reader_version >= 3
    iter_unguarded_chunks = table.iter_chunks

    def iter_chunks() -> Iterator[Chunk]:
        with _translate_read_errors(path):
            yield from iter_unguarded_chunks()

    table.iter_chunks = iter_chunks
    return table


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise UserError(
            f"Memory ran out while reading {path} ({format_bytes(path.stat().st_size)} on disk). "
            "Use fewer rows or columns."
        ) from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
