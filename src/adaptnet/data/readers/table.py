"""The output of every table reader: a header, and chunks of rows as Arrow arrays."""

import datetime
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from adaptnet.data.parsing.parse_errors import ParseErrorCollector
from adaptnet.data.parsing.strings import normalize_text
from adaptnet.data.source import MAX_EXACT_FLOAT_INTEGER
from adaptnet.errors import format_list


@dataclass(frozen=True)
class Chunk:
    columns: list[pa.Array]  # each of strings, numbers or timestamps
    line_numbers: np.ndarray  # each row's 1-based line or row number in the file
    # Returns a column as the file stores it, for formats whose reader converts cells.
    raw_column_getter: Callable[[int], pa.Array] | None = None

    def __len__(self) -> int:
        return len(self.line_numbers)

    def get_raw_column(self, index: int) -> pa.Array:
        return self.raw_column_getter(index) if self.raw_column_getter else self.columns[index]

    def filter_rows(self, mask: np.ndarray) -> "Chunk":
        return Chunk([column.filter(mask) for column in self.columns], self.line_numbers[mask])


@dataclass
class Table:
    origin: str  # its name in messages
    header: list[str]  # as in the file: names may be empty or repeated, unlike `column_names`
    iter_chunks: Callable[[], Iterator[Chunk]]  # each call starts a new pass
    estimated_row_count: int
    separator: str | None = None  # None unless it is a text file
    categorical_indices: tuple[int, ...] = ()  # columns with a categorical dtype
    text_indices: tuple[int, ...] = ()  # columns with a string dtype
    should_keep_all_rows: bool = False  # whether to keep empty rows, units and totals
    should_skip_subtotals: bool = False
    known_labels: frozenset[str] = frozenset()  # category levels, which never start a footer row
    # Takes the indices of the columns in use, and records errors for cells that have no value.
    report_unreadable_columns: Callable[[Sequence[int]], None] = lambda _: None
    parse_errors: ParseErrorCollector = field(default_factory=ParseErrorCollector)
    warnings: dict[str, str] = field(default_factory=dict)  # keyed, so a second pass adds none

    def __post_init__(self) -> None:
        self.header = [normalize_text(name) for name in self.header]
        self.column_names: list[str] = []
        counts: Counter[str] = Counter()
        for number, name in enumerate(self.header, start=1):
            counts[name] += 1
            unique_name = f"{name} ({counts[name]})" if counts[name] > 1 else name
            self.column_names.append(unique_name if name else f"column{number}")

    @property
    def location_unit(self) -> str:
        return "line" if self.separator else "row"

    def format_location(self, line_numbers: int | np.ndarray) -> str:
        return f"{self.origin}, {self.location_unit} {format_list(np.ravel(line_numbers).tolist())}"


def format_cell(cell: Any) -> str:
    """Convert a typed cell to text: None to "", and an integral float without a fraction."""
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() else str(cell)
    return "" if cell is None else str(cell)


def cells_to_arrow_array(cells: Sequence[Any]) -> pa.Array:
    """Convert Python values to numbers or timestamps if all have that type, else to strings."""
    types = set(map(type, cells))
    if any(issubclass(cell_type, str) for cell_type in types):
        cells = [None if isinstance(cell, str) and not cell.strip() else cell for cell in cells]
        types = set(map(type, cells))
    types.discard(type(None))
    is_lossy = types == {int} and any(abs(cell or 0) > MAX_EXACT_FLOAT_INTEGER for cell in cells)
    if types <= {int, float} and not is_lossy:
        return pa.array(np.array(cells, np.float64), from_pandas=True)
    if types <= {datetime.date}:
        return pa.array(cells).cast(pa.timestamp("us"))
    texts = [None if cell is None else _format_cell_unambiguously(cell) for cell in cells]
    return pa.array(texts, pa.string())


def _format_cell_unambiguously(cell: Any) -> str:
    """Format the float 1.234 as 1.2340, so that it cannot be parsed as 1234."""
    text = format_cell(cell)
    return f"{text}0" if isinstance(cell, float) and text[-4:-3] == "." else text
