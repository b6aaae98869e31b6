"""Rows as read from a source: typed, but neither split nor scaled."""

import functools
import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from adaptnet.config import Task
from adaptnet.errors import UserError, format_list, format_suggestion

ColumnType = Literal["number", "date", "boolean", "category"]
Label = str | int | float | bool

MAX_EXACT_FLOAT_INTEGER = 2**53  # float64 rounds larger integers.
_BLOCK_CELL_COUNT = 2**18  # The float64 temporaries of such a block fit in the CPU cache.
_MIN_ROWS_PER_COLUMN = 4  # Above this ratio, gathering column by column is faster.


@dataclass(frozen=True)
class Column:
    """How the cells of one column are parsed to floats. A missing cell is always NaN.

    A date is seconds since 1970, a boolean 0 or 1, and a category its index in `levels`.
    """

    name: str
    kind: ColumnType = "number"
    levels: tuple[Label, ...] = ()
    decimal: str | None = None
    date_format: str | None = None
    unit: str = ""
    missing: tuple[str, ...] = ()  # additional missing-value markers
    lenient: bool = False  # whether every unparsable cell counts as missing
    exact: bool = False  # whether labels are case-sensitive
    legacy: bool = False  # whether the model was trained under an earlier reader's parsing rules
    digits_only: bool = False  # whether labels match regardless of separators and leading zeros
    folds_width: bool = False  # whether a full-width spelling of a label is a case variant
    first_year: int | None = None  # of the 100 years that two-digit years denote; None is 1969
    marker_dates: tuple[str, ...] = ()  # ISO dates that count as missing, in any format
    local_time: bool = False  # whether UTC offsets are ignored, which keeps the time as written
    day_numbers: bool = False  # whether a number is a date in Excel's days since 1899-12-30


# The one target of data that has none. It is 0 in every row, and custom code never sees it.
NO_TARGET = Column("(output)")


@dataclass(frozen=True)
class TensorFormat:
    """One row of a raw tensor, which is stored as a flat row of floats."""

    shape: tuple[int, ...]
    dtype: str | None  # as PyTorch names it; None for floats, which take the job's dtype
    requires_grad: bool = False

    def format_shape(self, first_dimension: str) -> str:
        return str((first_dimension, *self.shape)).replace("'", "")


@dataclass(frozen=True, eq=False)
class RawRows:
    x: np.ndarray  # (rows, columns), of any real dtype
    y: np.ndarray  # (rows, targets), float64
    weight: np.ndarray | None = None  # (rows,), float64

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | np.ndarray) -> "RawRows":
        weight = None if self.weight is None else self.weight[rows]
        return RawRows(self.x[rows], self.y[rows], weight)

    @staticmethod
    def concatenate(parts: Sequence["RawRows"]) -> "RawRows":
        x = np.concatenate([part.x for part in parts])
        y = np.concatenate([part.y for part in parts])
        weights = [part.weight for part in parts if part.weight is not None]
        return RawRows(x, y, np.concatenate(weights) if weights else None)


@dataclass(frozen=True, eq=False)
class DataSource:
    origin: str
    columns: tuple[Column, ...]
    targets: tuple[Column, ...]
    main: RawRows
    test: RawRows | None = None  # a predefined split, as is `val`
    val: RawRows | None = None
    # For each row of `main`: data.split_column or, under data.split=auto, the caller's group.
    split_values: np.ndarray | None = None
    split_column_type: ColumnType = "number"
    task: Task | None = None  # set for a synthetic dataset or a categorical target
    is_table: bool = False
    is_image: bool = False
    excluded_columns: tuple[tuple[str, str], ...] = ()  # (column, reason)
    warning_messages: tuple[str, ...] = ()
    generator_key: str = ""  # identifies synthetic rows, whose last bits depend on the CPU
    line_numbers: np.ndarray | None = None  # of each row of `main`, in a file or a DataFrame
    line_label: str = "row"
    weight_column: Column | None = None  # the column that data.weight names
    # Columns that are not inputs but may identify entities, with their values for `main`.
    unused_columns: tuple[tuple[Column, np.ndarray], ...] = ()

    # Under data.raw, and for a sampler.
    input_format: TensorFormat | None = None
    target_format: TensorFormat | None = None

    @property
    def is_tabular(self) -> bool:
        """Whether the rows are neither synthetic, images nor raw. They may come from arrays."""
        return not (self.generator_key or self.is_image or self.input_format)

    def select_rows(self, rows: np.ndarray) -> "DataSource":
        """Return a copy that has only these `rows` of `main`."""
        return replace(
            self,
            main=self.main[rows],
            split_values=None if self.split_values is None else self.split_values[rows],
            line_numbers=None if self.line_numbers is None else self.line_numbers[rows],
            unused_columns=tuple((column, values[rows]) for column, values in self.unused_columns),
        )

    def format_row_locations(self, rows: np.ndarray) -> str:
        lines = rows + 1 if self.line_numbers is None else self.line_numbers[rows]
        return f"{self.line_label} {format_list(lines.tolist())}"

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the column names and values, independent of the file they came from."""
        if self.generator_key:
            return hashlib.sha256(self.generator_key.encode()).hexdigest()[:16]
        schema = [(c.name, c.kind, c.levels) for c in self.columns + self.targets]
        formats = repr((self.input_format, self.target_format)) if self.input_format else ""
        digest = hashlib.sha256((repr(schema) + formats).encode())
        parts = [part for part in (self.main, self.test, self.val) if part is not None]
        arrays = [array for part in parts for array in (part.x, part.y)]
        if self.split_values is not None:
            arrays.append(self.split_values[:, None])
        arrays += [part.weight[:, None] for part in parts if part.weight is not None]
        arrays += [values[:, None] for _, values in self.unused_columns]
        for array in arrays:
            for block in iterate_blocks(*array.shape):
                digest.update(np.ascontiguousarray(array[block]).data)
        return digest.hexdigest()[:16]


def iterate_blocks(length: int, cells_per_item: int, min_size: int = 1) -> Iterator[slice]:
    """Partition `length` items into cache-sized slices, or slices of `min_size` if larger."""
    step = max(1, min_size, _BLOCK_CELL_COUNT // max(1, cells_per_item))
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def sample_indices(length: int, max_count: int) -> np.ndarray:
    """Sample at most `max_count` sorted indices below `length`, with a fixed seed."""
    if length <= max_count:
        return np.arange(length)
    return np.sort(np.random.default_rng(0).choice(length, max_count, replace=False, shuffle=False))


def gather_submatrix(
    x: np.ndarray, rows: np.ndarray, columns: Sequence[int] | np.ndarray
) -> np.ndarray:
    """Copy the given `rows` and `columns` of `x`, following its memory order."""
    if x.strides[0] < x.strides[1] and len(rows) > _MIN_ROWS_PER_COLUMN * len(columns):
        out = np.empty((len(rows), len(columns)), x.dtype, order="F")
        for index, column in enumerate(columns):
            x[:, column].take(rows, out=out[:, index], mode="clip")
        return out
    indices = np.asarray(columns)
    first, last = indices.min(), indices.max()
    out = x[rows, first : last + 1]
    return out if (np.diff(indices) == 1).all() else out[:, indices - first]


def gather_columns(x: np.ndarray, rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """Return `gather_submatrix` transposed: a C-contiguous (columns, rows) copy."""
    if x.strides[0] < x.strides[1]:
        return np.ascontiguousarray(gather_submatrix(x, rows, columns).T)
    out = np.empty((len(columns), len(rows)), x.dtype)
    for block in iterate_blocks(len(rows), 4 * len(columns)):  # Each is transposed in the L2 cache.
        out[:, block] = gather_submatrix(x, rows[block], columns).T
    return out


def normalize_name(name: object) -> str:
    """Case-fold `name`, and remove its whitespace and underscores."""
    return "".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split())


def find_name_indices(requested_names: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Look up each requested name in `names`: its exact match, or else a unique normalized one."""
    exact = {name: index for index, name in enumerate(names)}
    requested = set(requested_names)
    if requested <= exact.keys():
        return [exact[name] for name in requested_names]
    normalized: dict[str, int | None] = {}
    for index, name in enumerate(names):
        if name not in requested:
            key = normalize_name(name)
            normalized[key] = None if key in normalized else index
    return [exact.get(name, normalized.get(normalize_name(name))) for name in requested_names]


def require_name_indices(
    requested_names: Sequence[str], names: Sequence[str], key: str, noun: str = "column"
) -> list[int]:
    """Call `find_name_indices`, and raise for a missing name that the config `key` lists."""
    indices = find_name_indices(requested_names, names)
    if None in indices:
        name = requested_names[indices.index(None)]
        raise UserError(f"{key}: there is no {noun} {name!r}. {format_suggestion(name, names)}")
    return [index for index in indices if index is not None]


def resolve_local_path(path: str | Path | None, key: str) -> Path:
    """Return the existing file or directory at `path`, which is the value of the config `key`."""
    if not path:
        raise UserError(f"Name the file to read with {key}=FILE.")
    if "://" in str(path):
        raise UserError(f"{key} must be a local file, got {path}. Download it first.")
    try:
        path = Path(path) if Path(path).exists() else Path(path).expanduser()
        if path.exists():
            return path
        siblings = [file.name for file in path.parent.glob("*") if file.suffix == path.suffix]
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"{key}: cannot open {path}: {error}") from None
    hint = format_suggestion(path.name, siblings) if siblings else ""
    raise UserError(f"{key}: there is no file {path}. {hint}".strip())
