"""Reads the excluded columns that may identify entities, since the split still has to use them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptnet.config import DataConfig
from adaptnet.data.grouping.id_patterns import NameKind, classify_name
from adaptnet.data.parsing.strings import MISSING_LABEL_MARKERS, is_in, match_regex
from adaptnet.data.readers.table import Chunk, Table
from adaptnet.data.source import Column, find_name_indices
from adaptnet.data.tables.column_roles import ColumnRoles

_MAX_COLUMN_COUNT = 8


class UnusedColumnRecorder:
    """Retains cells while `table` is scanned. No cell of such a column can cause an error."""

    def __init__(self, table: Table, roles: ColumnRoles, config: DataConfig) -> None:
        self._names, self._iterate_table_chunks = table.column_names, table.iter_chunks
        self._cells: dict[int, list[pa.Array]] = {}
        if config.reads_unused_columns:
            ignored = find_name_indices(config.ignore, self._names)
            unused = sorted(set(range(len(self._names))) - set(roles.required))
            kinds = {index: classify_name(self._names[index]) for index in unused}
            indices = [i for i in unused if kinds[i] > NameKind.OTHER or i in ignored]
            indices.sort(key=kinds.__getitem__, reverse=True)
            self._cells = {index: [] for index in indices[:_MAX_COLUMN_COUNT]}
            table.iter_chunks = self._iterate_and_record

    def _iterate_and_record(self) -> Iterator[Chunk]:
        self._cells = {index: [] for index in self._cells}  # A table may be scanned twice.
        for chunk in self._iterate_table_chunks():
            for index, arrays in self._cells.items():
                arrays.append(chunk.columns[index])
            yield chunk

    def build_columns(self, row_count: int) -> tuple[tuple[Column, np.ndarray], ...]:
        """Return the columns of labels or integers, with the values of the first rows."""
        columns = (_build_column(self._names[i], cells) for i, cells in self._cells.items())
        return tuple((item[0], item[1][:row_count]) for item in columns if item)


def _build_column(name: str, arrays: list[pa.Array]) -> tuple[Column, np.ndarray] | None:
    try:
        texts = pa.chunked_array([array.cast(pa.string()) for array in arrays]).combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # It holds lists or binary data.
        return None
    encoded = pc.utf8_trim_whitespace(texts.fill_null("")).dictionary_encode()
    labels, codes = encoded.dictionary, np.asarray(encoded.indices)
    is_present = ~is_in(pc.utf8_lower(labels), ["", "nan", *map(str.lower, MISSING_LABEL_MARKERS)])
    present = labels.filter(is_present)
    values = np.full(len(labels), np.nan)
    if match_regex(present, r"^-?\d{1,15}(\.0)?$").all():
        values[is_present] = present.cast(pa.float64())
        return Column(name), values[codes]
    if classify_name(name) < NameKind.ID and not match_regex(present, r"\pL").all():
        return None  # It holds fractions or dates.
    values[is_present] = np.arange(len(present))
    return Column(name, "category", tuple(present.to_pylist())), values[codes]
