"""Adapts a recipe's batch size, epoch count, bins and width to the size of the table."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from adaptnet.config import Config
from adaptnet.data import Dataset

# A job's length at effort 1: fewer epochs on a large table, and more on a small one.
_DEFAULT_EPOCHS, _MIN_EPOCHS, _MAX_EPOCHS = 24, 4, 200
_MAX_EXAMPLES, _MIN_STEPS = 350_000, 700

# With more continuous inputs than this, the total number of bins stays constant.
_MAX_INPUTS_AT_FULL_BINS, _MIN_BINS = 12, 3
_MAX_EXPANDED_INPUTS = 200  # With more, a single input rarely matters enough to expand it.
_MAX_FIRST_LAYER_WEIGHTS, _MIN_WIDTH = 2**18, 16

_MIN_SKEWNESS = 1.0
# Every fold must train on positive targets, and a time or group split may select any block of rows.
_MIN_POSITIVE_TARGETS, _MIN_BLOCK_POSITIVE_FRACTION = 20, 0.95


@dataclass(frozen=True)
class TableProfile:
    row_count: int
    input_count: int = 1  # encoded
    continuous_input_count: int = 1
    byte_count: int = 0  # of one encoded copy
    is_skewed: bool = False  # whether its targets are counts or amounts with a long tail

    @classmethod
    def from_dataset(cls, dataset: Dataset, config: Config) -> Self:
        encoder, splits = dataset.encoder, (dataset.train, dataset.test)
        byte_count = sum(split.design_matrix.nbytes + split.y.nbytes for split in splits)
        continuous_count, is_skewed = int(encoder.continuous.sum()), _is_skewed(dataset, config)
        return cls(len(splits[0]), encoder.feature_count, continuous_count, byte_count, is_skewed)

    def adapt_recipe(self, recipe: dict[str, Any], config: Config) -> dict[str, Any]:
        """Give a wide table fewer bins or none, and a narrower network."""
        values = dict(recipe)
        if bins := values.get("model.bins"):
            bins_per_input = _MAX_INPUTS_AT_FULL_BINS * bins // max(1, self.continuous_input_count)
            values["model.bins"] = min(bins, max(_MIN_BINS, bins_per_input))
        if self.continuous_input_count > _MAX_EXPANDED_INPUTS:
            values |= {key: 0 for key in ("model.bins", "model.cosines") if key in values}
        width = values.get("model.width", config.model.width)
        max_width = max(1, _MAX_FIRST_LAYER_WEIGHTS // self.input_count // _MIN_WIDTH) * _MIN_WIDTH
        if isinstance(width, int) and width > max_width:
            values["model.width"] = max_width
        return values


def _is_skewed(dataset: Dataset, config: Config) -> bool:
    train, test = dataset.train.raw_targets, dataset.test.raw_targets
    if train is None or test is None or (train < 0).any() or (test < 0).any():
        return False
    min_count = _MIN_POSITIVE_TARGETS
    if config.data.is_split_by_column:
        min_count = max(min_count, math.ceil(_MIN_BLOCK_POSITIVE_FRACTION * len(train)))
    standardized = dataset.train.y.astype(np.float64)
    skewness = np.average(standardized**3, axis=0, weights=dataset.train.weight)
    has_positives = (np.count_nonzero(train, axis=0) >= min_count).all()
    return bool(has_positives and (skewness > _MIN_SKEWNESS).any())


def select_batch_size(row_count: int) -> int:
    if row_count < 1000:
        return 64
    return 128 if row_count < 6000 else 256


def select_epoch_count(row_count: int, batch_size: int) -> float:
    large_table_epochs = min(_DEFAULT_EPOCHS, _MAX_EXAMPLES / row_count)
    small_table_epochs = min(_MIN_STEPS / math.ceil(row_count / batch_size), _MAX_EPOCHS)
    return max(large_table_epochs, small_table_epochs, _MIN_EPOCHS)
