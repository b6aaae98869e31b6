"""Assigns rows to the training, validation and test splits. `split_seed` is the only seed used."""

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.errors import UserError

# UNUSED rows follow the validation rows of a time-ordered fold, or have an outlying target.
TRAIN, VAL, TEST, UNUSED = range(4)

_STRATIFIED_ORDER_STREAM = 1  # an RNG stream, independent of the split's own
_MAX_MOVED_FRACTION = 0.05  # of any class, for grouped rows to just follow their first row


def assign_splits(
    row_count: int, labels: np.ndarray | None, split_values: np.ndarray | None, config: DataConfig
) -> np.ndarray:
    """Return each row's split id.

    Args:
        row_count: The number of rows.
        labels: Class indices, for stratification.
        split_values: Each row's data.split_column. Under data.split=auto, `RowGroups.groups`.
        config: The split options.
    """
    rng = np.random.default_rng(config.split_seed)
    if config.split == "auto" and split_values is not None:
        return _assign_linked_splits(rng.permutation(row_count), labels, split_values, config)
    if not config.is_split_by_column:
        return _assign_random_splits(rng.permutation(row_count), labels, config)
    if split_values is None:
        if config.split_column is not None:
            raise UserError(f"data.split_column: {config.name} has no column to split by.")
        split_values = np.arange(row_count)
    if missing_count := int(np.isnan(split_values).sum()):
        raise UserError(
            f"data.split_column={config.split_column} is empty in {missing_count:,} rows. "
            "Fill them in or remove them."
        )
    _, groups, sizes = np.unique(split_values, return_inverse=True, return_counts=True)
    if config.split == "group":
        order = rng.permutation(len(sizes))
        groups, sizes = np.argsort(order)[groups], sizes[order]
    return _assign_grouped_splits(sizes, config)[groups]


def _assign_linked_splits(
    order: np.ndarray, labels: np.ndarray | None, groups: np.ndarray, config: DataConfig
) -> np.ndarray:
    """Split at random, but give each row the split of the row that `groups` indexes."""
    is_first = groups == np.arange(len(groups))
    strata = np.zeros(len(groups), np.intp) if labels is None else labels
    class_sizes = np.bincount(strata)
    moved_counts = np.bincount(strata[~is_first], minlength=len(class_sizes))
    # A few copies leave all other rows where data.split=random puts them, and empty no split.
    val_fraction = (
        (1 - config.test_fraction) / config.folds if config.folds else config.val_fraction
    )
    min_split_size = len(groups) * min(val_fraction or 1, config.test_fraction or 1)
    are_few = (moved_counts <= _MAX_MOVED_FRACTION * class_sizes).all()
    if are_few and 2 * moved_counts.sum() < min_split_size:
        return _assign_random_splits(order, labels, config)[groups]

    group_indices = (np.cumsum(is_first) - 1)[groups]
    sizes = np.bincount(group_indices)
    # A group's stratum is its rarest class.
    rarity_ranks = np.argsort(np.argsort(class_sizes, kind="stable"))
    group_strata = np.full(len(sizes), len(class_sizes))
    np.minimum.at(group_strata, group_indices, rarity_ranks[strata])
    group_order = shuffle_stratified(len(sizes), group_strata, config)
    split_ids = np.empty(len(sizes), np.int8)
    split_ids[group_order] = _assign_grouped_splits(sizes[group_order], config)
    return split_ids[group_indices]


def shuffle_stratified(count: int, labels: np.ndarray | None, config: DataConfig) -> np.ndarray:
    """Return a permutation that starts with a row of each class, then keeps their proportions."""
    rng = np.random.default_rng([config.split_seed, _STRATIFIED_ORDER_STREAM])
    order = rng.permutation(count)
    if labels is None:
        return order
    order = order[np.argsort(labels[order], kind="stable")]
    sizes, sorted_labels = np.bincount(labels), labels[order]
    rank = np.arange(count) - (np.cumsum(sizes) - sizes)[sorted_labels]
    jitter = rng.random(count)
    quantile = np.where(rank == 0, jitter - 1, (rank + jitter) / sizes[sorted_labels])
    return order[np.argsort(quantile)]


def _assign_random_splits(
    order: np.ndarray, labels: np.ndarray | None, config: DataConfig
) -> np.ndarray:
    # Once the shuffled `order` is sorted by class, an evenly spaced sample is stratified.
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    row_count = len(order)
    split_ids = np.full(row_count, TRAIN, np.int8)
    split_ids[_sample_evenly(order, round(config.test_fraction * row_count), labels)] = TEST
    order = order[split_ids[order] == TRAIN]
    if config.folds is None:
        split_ids[_sample_evenly(order, round(config.val_fraction * row_count), labels)] = VAL
    else:
        _require_min_count(len(order), config.folds, "rows", config)
        split_ids[order[config.fold or 0 :: config.folds]] = VAL
    return split_ids


def _sample_evenly(order: np.ndarray, count: int, labels: np.ndarray | None) -> np.ndarray:
    """Take `count` evenly spaced rows of `order`, but leave two rows, and one of each class."""
    count = min(count, len(order) - 2)
    if count <= 0:
        return order[:0]
    sample = order[(2 * np.arange(count) + 1) * len(order) // (2 * count)]
    if labels is None:
        return sample
    classes, first, counts = np.unique(labels[sample], return_index=True, return_counts=True)
    return np.delete(sample, first[counts == np.bincount(labels[order])[classes]])


def _assign_grouped_splits(sizes: np.ndarray, config: DataConfig) -> np.ndarray:
    """Return the split id of each whole group or timestamp, holding out from the end."""
    is_temporal, has_test = config.split == "time", config.test_fraction > 0
    # Time folds have one extra block, since the first block can only be trained on.
    first_fold_block = 1 if is_temporal else 0
    if config.folds:
        block_count = first_fold_block + config.folds
    else:
        block_count = 2 if config.val_fraction > 0 else 1
    noun = "distinct times" if is_temporal else "groups"
    _require_min_count(len(sizes), block_count + has_test, noun, config)
    ends, total = np.cumsum(sizes), sizes.sum()

    def find_boundary(row_count: float, lowest: int, highest: int) -> int:
        return int(np.clip(np.abs(ends - row_count).argmin() + 1, lowest, highest))

    split_ids = np.full(len(sizes), TRAIN, np.int8)
    test_start = len(sizes)
    if has_test:
        test_start = find_boundary(total * (1 - config.test_fraction), block_count, len(sizes) - 1)
        split_ids[test_start:] = TEST
    non_test_count = ends[test_start - 1]
    if config.folds is None:
        if config.val_fraction > 0:
            start = find_boundary(non_test_count - total * config.val_fraction, 1, test_start - 1)
            split_ids[start:test_start] = VAL
        return split_ids
    edges = [0]
    for block in range(1, block_count):
        highest = test_start - block_count + block
        edges.append(find_boundary(non_test_count * block / block_count, edges[-1] + 1, highest))
    edges.append(test_start)
    block = first_fold_block + (config.fold or 0)
    split_ids[edges[block] : edges[block + 1]] = VAL
    if is_temporal:
        split_ids[edges[block + 1] : test_start] = UNUSED
    return split_ids


def _require_min_count(count: int, min_count: int, noun: str, config: DataConfig) -> None:
    if count < min_count:
        fix = "Lower data.folds" if config.folds else "Set data.test_fraction=0 data.val_fraction=0"
        if config.split == "auto" and noun == "groups":
            noun, fix = "groups of related rows", f"{fix}, set data.split=random"
        raise UserError(
            f"data.split={config.split} needs {min_count} {noun} or more, but there are {count}. "
            f"{fix} or use more data."
        )
