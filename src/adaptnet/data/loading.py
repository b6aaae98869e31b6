"""Dispatches a data config to its reader."""

import inspect
import json
import pkgutil
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.custom_code import prepend_to_sys_path
from adaptnet.data import synthetic
from adaptnet.data.readers.arrays import (
    create_array_source,
    fill_masked_values,
    rank_split_values,
    read_arrays,
)
from adaptnet.data.readers.torch_datasets import expand_torch_datasets, is_torch_dataset
from adaptnet.data.sample_weights import parse_weight_array
from adaptnet.data.source import DataSource
from adaptnet.errors import UserError, format_suggestion


def read_source(config: DataConfig) -> DataSource:
    """Read or generate the rows that `config` describes."""
    if config.name in synthetic.DATASET_NAMES:
        for key in (*config.paths, "target", "features", "weight"):
            if getattr(config, key):
                raise UserError(
                    f"data.{key} is set, but data={config.name} is a built-in dataset. To read a "
                    "file, add data=table or data=arrays."
                )
        return synthetic.generate_source(config)
    if config.name == "arrays":
        return read_arrays(config)
    if config.name == "custom":
        return _call_loader(config)
    if config.name == "table":
        from adaptnet.data.tables import read_table_source

        return read_table_source(config)
    names = (*synthetic.DATASET_NAMES, "table", "arrays", "custom", "sampler")
    raise UserError(f"Unknown data.name {config.name!r}. {format_suggestion(config.name, names)}")


def get_source_cache_key(config: DataConfig) -> Hashable:
    """Return a key that is equal for configs that differ only in `prepare_dataset`'s options."""
    # Options for splitting, for selecting rows, and for encoding.
    keys = ["val_fraction", "test_fraction", "split", "split_seed", "folds", "fold"]
    keys += ["train_rows", "label_noise", "drop_duplicates", "drop_wild_targets"]
    keys += ["scaling", "target_scaling", "keep_sign", "max_levels", "target_encoding"]
    reader_config = replace(config, **{key: getattr(DataConfig, key) for key in keys})
    reader_config = config if config.is_sampled else reader_config  # It draws each split.
    return (
        reader_config,
        config.reads_unused_columns,
        json.dumps(config.arguments, sort_keys=True, default=repr),
    )


def create_memory_source(
    x: Any,
    y: Any,
    config: DataConfig,
    sample_weight: Any = None,
    *,
    groups: Any = None,
    x_val: Any = None,
    y_val: Any = None,
) -> DataSource:
    """Build a source from in-memory data.

    Args:
        x: An array or a DataFrame.
        y: The targets, or None to take the `config.target` columns of the DataFrame.
        config: The column options.
        sample_weight: One weight per row, as an alternative to `config.weight`.
        groups: A label for each row. data.split=auto keeps the rows of a label in one split.
        x_val, y_val: The validation rows, in the form of `x` and `y`.
    """
    if sample_weight is not None and config.weight:
        raise UserError("sample_weight and data.weight both give row weights. Keep one of them.")
    objects = {"x": x, "y": y, "x_val": x_val, "y_val": y_val}
    source = _create_source_from_objects(objects, config, "data in memory")
    if groups is not None:
        source = replace(source, split_values=_parse_groups(groups, len(source.main)))
    if sample_weight is None:
        return source
    lines, row_count = source.line_numbers, len(source.main)
    if lines is not None and len(x) == np.size(sample_weight) > row_count:
        sample_weight = np.asarray(sample_weight)[lines[:row_count] - 1]  # without rows of totals
    weight = parse_weight_array(sample_weight, source.main.y, "sample_weight")
    return replace(source, main=replace(source.main, weight=weight))


def _parse_groups(groups: Any, row_count: int) -> np.ndarray:
    labels = np.asarray(fill_masked_values(groups))
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise UserError(f"groups must have the shape ({row_count},), got {labels.shape}.")
    ranks = rank_split_values(labels.ravel(), "groups")
    if missing_count := np.count_nonzero(np.isnan(ranks)):
        raise UserError(
            f"groups is missing in {missing_count:,} rows. Fill them in or remove them."
        )
    return ranks


def _create_source_from_objects(
    objects: Mapping[str, Any], config: DataConfig, origin: str
) -> DataSource:
    objects = expand_torch_datasets(objects)
    if hasattr(objects.get("x"), "columns"):
        if config.raw:
            raise UserError("data.raw is for arrays and tensors, but x is a DataFrame. Remove it.")
        from adaptnet.data.tables import read_dataframe_source

        return read_dataframe_source(objects, config, origin)
    for key in ("ignore", "numbers", "categories", "dates", "missing", "decimal", "date_format"):
        if getattr(config, key):
            raise UserError(f"data.{key} is for tables. Remove it, or pass x as a DataFrame.")
    return create_array_source(objects, config, origin)


def _call_loader(config: DataConfig) -> DataSource:
    if not config.loader:
        raise UserError("data=custom needs data.loader, such as data.loader=my_data.load.")
    with prepend_to_sys_path():
        try:
            loader = pkgutil.resolve_name(config.loader)
            inspect.signature(loader).bind(**config.arguments)
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise UserError(
                f"Cannot call data.loader={config.loader} with data.arguments: {error}. "
                f"Name it as module.function, importable from {Path.cwd()}."
            ) from None
        loaded = loader(**config.arguments)
    if hasattr(loaded, "columns") or hasattr(loaded, "shape") or is_torch_dataset(loaded):
        loaded = {"x": loaded}
    elif (
        isinstance(loaded, tuple | list) and len(loaded) == 2 and all(map(is_torch_dataset, loaded))
    ):
        loaded = {"x": loaded[0], "x_test": loaded[1]}
    elif isinstance(loaded, tuple | list) and len(loaded) in (2, 4):
        loaded = dict(zip(("x", "y", "x_test", "y_test"), loaded, strict=False))
    if not isinstance(loaded, Mapping):
        raise UserError(
            f"data.loader={config.loader} must return (x, y), (x, y, x_test, y_test), a dict "
            f"with those keys and x_val, y_val, a DataFrame or a Dataset, got "
            f"{type(loaded).__name__}."
        )
    return _create_source_from_objects(loaded, config, config.loader)
