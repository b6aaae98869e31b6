"""Resolves the column names in a `DataConfig` to indices, roles and declared types."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from adaptnet.config import DataConfig
from adaptnet.config.missing_markers import group_markers_by_column
from adaptnet.data.readers.layout_detection import is_number
from adaptnet.data.readers.table import Table
from adaptnet.data.source import ColumnType, normalize_name, require_name_indices
from adaptnet.errors import UserError, format_suggestion

_INDEX_NAME_PATTERN = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__")


@dataclass(frozen=True)
class ColumnRoles:
    """Indices into the table's columns."""

    targets: list[int]
    inputs: list[int]
    split: list[int]  # data.split_column, if set
    weight: list[int]  # data.weight, if set
    declared_types: dict[int, ColumnType]
    unnamed: set[int]  # inputs that may be a saved index or comments beside the table

    @property
    def required(self) -> list[int]:
        return list(dict.fromkeys([*self.inputs, *self.targets, *self.split, *self.weight]))


def assign_column_roles(table: Table, config: DataConfig, has_targets: bool = True) -> ColumnRoles:
    def find_indices(key: str) -> list[int]:
        value = getattr(config, key) or ()
        return _find_column_indices(table, (value,) if isinstance(value, str) else value, key)

    names = table.column_names
    targets = find_indices("target") if has_targets else []
    if has_targets and not targets:
        suggestion = format_suggestion("", names)
        raise UserError(f"Name the column to predict with data.target=NAME. {suggestion}")
    for index in targets:
        if table.header[index] and table.header.count(names[index]) > 1:
            raise UserError(f"{table.origin} has two columns named {names[index]!r}.")
    features = find_indices("features")
    if both := [names[index] for index in features if index in targets]:
        raise UserError(f"{both[0]!r} is in both data.target and data.features. Remove one entry.")
    weight = find_indices("weight")
    for key in ("target", "features", "categories", "dates"):
        if set(weight) & set(targets if key == "target" else find_indices(key)):
            raise UserError(
                f"{config.weight!r} is in both data.weight and data.{key}. Remove one entry."
            )
    excluded = {*targets, *weight, *find_indices("ignore")}
    inputs = [index for index in features or range(len(names)) if index not in excluded]

    categorical = [index for index in table.categorical_indices if index not in targets]
    types: dict[int, ColumnType] = dict.fromkeys(categorical, "category")
    types |= dict.fromkeys([*find_indices("numbers"), *weight], "number")
    types |= dict.fromkeys(find_indices("dates"), "date")
    types |= dict.fromkeys(find_indices("categories"), "category")
    unnamed = set()
    if not features and any(map(normalize_name, table.header)):
        unnamed = {i for i in inputs if _INDEX_NAME_PATTERN.fullmatch(table.header[i])} - set(types)
    return ColumnRoles(targets, inputs, find_indices("split_column"), weight, types, unnamed)


def get_missing_markers(config: DataConfig, column_name: str) -> tuple[str, ...]:
    """Return the markers in `data.missing` that apply to one column."""
    groups = group_markers_by_column(config.missing)
    # Version 2 also took NAME=MARKER literally, as a marker for all columns.
    markers = groups.pop(None, []) if config.reader_version >= 3 else list(config.missing)
    for name, column_markers in groups.items():
        if name is not None and normalize_name(name) == normalize_name(column_name):
            markers += column_markers
    return tuple(markers)


def validate_marker_columns(config: DataConfig, column_names: Sequence[str]) -> None:
    if config.reader_version >= 3:
        names = list(filter(None, group_markers_by_column(config.missing)))
        require_name_indices(names, column_names, "data.missing")


def _find_column_indices(table: Table, names: Sequence[str], key: str) -> list[int]:
    try:
        return list(dict.fromkeys(require_name_indices(names, table.column_names, f"data.{key}")))
    except UserError as error:
        if not all(map(is_number, table.header)):
            raise
        raise UserError(
            f"{error} If {table.origin} has no header, its columns are column1, column2 and so "
            f"on. For the last, add data.header_line=0 data.target=column{len(table.header)}"
        ) from None
