"""Merges the entities and the copies of a source into the groups of `data.split=auto`."""

from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data.column_screening import find_uninformative_columns
from adaptnet.data.grouping.duplicates import find_duplicate_groups
from adaptnet.data.grouping.entities import (
    MIN_ENTITY_COUNT,
    EntityColumn,
    count_groups,
    find_entity_columns,
    group_by_value,
)
from adaptnet.data.grouping.id_patterns import NameKind
from adaptnet.data.source import DataSource, find_name_indices

_MAX_MERGED_GROUP_FRACTION = 0.15  # Merging crossed ids, as of users and items, exceeds this.
_MIN_KNOWN_FRACTION = 0.5  # of predefined held-out rows, to show that an id's values recur


@dataclass(frozen=True, eq=False)
class RowGroups:
    groups: np.ndarray | None = None  # for each usable row, the index of the first of its group
    identifiers: tuple[EntityColumn, ...] = ()  # whose entities are within one group
    recurring_entity: EntityColumn | None = None  # whose entities occur in several splits
    copy_count: int = 0  # of the rows that repeat an earlier row

    def select_independent_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the first of the usable `rows` in each group."""
        return rows if self.groups is None else rows[self.groups == np.arange(len(rows))]

    def format_entity_messages(self) -> list[str]:
        return [
            f"rows with the same {entity.name!r} ({entity.entity_count:,} groups) stay within one "
            "split, so the scores are for new groups. To split them at random, set "
            "data.split=random"
            for entity in self.identifiers
        ]

    def format_copy_messages(self) -> list[str]:
        message = f"{self.copy_count:,} rows are copies of another row, and stay in its split"
        return [message] if self.copy_count else []


# Every fold and every encoding of a source has the same groups.
_cache = WeakKeyDictionary[DataSource, dict[Hashable, RowGroups]]()


def find_row_groups(
    source: DataSource, rows: np.ndarray, has_classes: bool, config: DataConfig
) -> RowGroups:
    """Group the usable `rows` of `source.main`. Any `source.split_values` are group labels."""
    if config.split != "auto" or source.generator_key:
        return RowGroups()
    key = len(rows), has_classes, config.features, config.numbers, config.categories, config.dates
    cached = _cache.setdefault(source, {})
    if key not in cached:
        cached[key] = _compute_row_groups(source, rows, has_classes, config)
    return cached[key]


def _compute_row_groups(
    source: DataSource, rows: np.ndarray, has_classes: bool, config: DataConfig
) -> RowGroups:
    names = [column.name for column in source.columns]
    quantities = set(find_name_indices(config.numbers, names)) - {None}
    predictors = set(find_name_indices(config.categories, names)) - {None}
    has_columns = not (source.is_image or source.input_format)
    entities = find_entity_columns(source, rows, has_classes, quantities) if has_columns else []
    groups = None if source.split_values is None else group_by_value(source.split_values[rows])
    identifiers: list[EntityColumn] = []
    recurring = []
    for entity in entities:
        is_predictor = entity.input_index in predictors or _recurs_in_held_out_rows(source, entity)
        if source.split_values is not None and groups is not None:
            merged = groups if _is_nested(entity.groups, groups) else None
        else:
            is_identifier = entity.is_identifier and not is_predictor
            merged = _merge_groups(groups, entity.groups) if is_identifier else None
        if merged is None:
            recurring.append(entity)
        else:
            groups, identifiers = merged, [*identifiers, entity]

    identifier_indices = [entity.input_index for entity in identifiers]
    excluded = find_uninformative_columns(source, rows, config, identifier_indices)
    columns = [index for index in range(len(names)) if index not in excluded]
    copies = find_duplicate_groups(source.main, rows, columns, has_classes) if columns else None
    copy_count = 0
    if copies is not None and (merged := _merge_groups(groups, copies)) is not None:
        groups, copy_count = merged, len(rows) - count_groups(copies)
    if identifiers:  # Another column is then probably an attribute of their entities.
        recurring = [entity for entity in recurring if entity.name_kind > NameKind.OTHER]
    recurring = [e for e in recurring if groups is None or not _is_nested(e.groups, groups)]
    return RowGroups(groups, tuple(identifiers), next(iter(recurring), None), copy_count)


def _is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    return bool((outer[inner] == outer).all())


def _recurs_in_held_out_rows(source: DataSource, entity: EntityColumn) -> bool:
    """Check whether the user's own validation or test rows are mostly of known entities."""
    if (index := entity.input_index) is None:
        return False
    return any(
        np.isin(raw.x[:, index], source.main.x[:, index]).mean() > _MIN_KNOWN_FRACTION
        for raw in (source.val, source.test)
        if raw
    )


def _merge_groups(first: np.ndarray | None, second: np.ndarray) -> np.ndarray | None:
    """Return the connected components of two groupings, or None if they are too few to split."""
    if first is None or _is_nested(first, second):
        return second
    merged = first
    while not (_is_nested(first, merged) and _is_nested(second, merged)):
        parents = np.arange(len(merged))
        for other in (merged[first], merged[second]):
            np.minimum.at(parents, np.maximum(merged, other), np.minimum(merged, other))
        while ((grandparents := parents[parents]) != parents).any():
            parents = grandparents
        merged = parents[merged]
    is_balanced = np.bincount(merged).max() <= _MAX_MERGED_GROUP_FRACTION * len(merged)
    is_splittable = is_balanced and count_groups(merged) >= MIN_ENTITY_COUNT
    return merged if is_splittable or merged is first else None
