"""Reads NumPy arrays from memory, npz files and IDX files."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from adaptnet.config import DataConfig, Task
from adaptnet.data.readers.npz import read_npz_array
from adaptnet.data.readers.tensor_formats import attach_tensor_formats
from adaptnet.data.sample_weights import parse_weight_array
from adaptnet.data.source import (
    MAX_EXACT_FLOAT_INTEGER,
    NO_TARGET,
    Column,
    DataSource,
    RawRows,
    require_name_indices,
    resolve_local_path,
)
from adaptnet.errors import UserError
from adaptnet.memory import require_memory

HELD_OUT_SPLITS = ("test", "val")
CORRUPT_FILE_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_FILE_PATTERNS = {
    "x": "*train-images*",
    "y": "*train-labels*",
    "x_test": "*t[1e][0s][kt]-images*",  # t10k or test
    "y_test": "*t[1e][0s][kt]-labels*",
}
_ARRAY_NAMES = ("x", "y", "x_test", "y_test", "x_val", "y_val")
_VALIDATION_NAME_PATTERN = re.compile(r"(?i)[xy]_?val(id(ation)?)?$")


def read_arrays(config: DataConfig) -> DataSource:
    path = resolve_local_path(config.path, "data.path")
    weight_names = [config.weight] if config.weight else []
    held_out_weights = [f"{name}_{split}" for name in weight_names for split in HELD_OUT_SPLITS]
    arrays = read_array_file(path, [config.split_column, *weight_names, *held_out_weights])
    for split, file in get_held_out_paths(config).items():
        held_out = read_array_file(file, weight_names)
        arrays |= {f"{name}_{split}": held_out.get(name) for name in ("x", "y", *weight_names)}
    return create_array_source(arrays, config, path.name)


def get_held_out_paths(config: DataConfig) -> dict[str, Path]:
    """Resolve data.test_path and data.val_path, where set, under the keys "test" and "val"."""
    paths = {split: config.paths[f"{split}_path"] for split in HELD_OUT_SPLITS}
    return {s: resolve_local_path(path, f"data.{s}_path") for s, path in paths.items() if path}


def read_array_file(path: Path, extra_names: Sequence[str | None] = ()) -> dict[str, Any]:
    """Read the standard arrays, and any of `extra_names`, from an npz file or an IDX directory."""
    try:
        if path.is_dir():
            files = {name: sorted(path.glob(glob)) for name, glob in _IDX_FILE_PATTERNS.items()}
            arrays = {name: _read_idx(matches[0]) for name, matches in files.items() if matches}
        else:
            arrays = _read_npz(path, (*_ARRAY_NAMES, *extra_names))
    except UserError:
        raise
    except (*CORRUPT_FILE_ERRORS, MemoryError) as error:
        raise UserError(f"Cannot read {path}: {error}. Save plain arrays with np.savez.") from None
    if "x" not in arrays:
        raise UserError(
            f"{path} holds no inputs. An npz file needs arrays named x and y, and an IDX directory "
            "needs train-images-idx3-ubyte and train-labels-idx1-ubyte."
        )
    return arrays


def _read_npz(path: Path, names: Sequence[str | None]) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is not an npz file. For CSV, xlsx or Parquet, use data=table.")
    with np.load(path, allow_pickle=False) as file:
        keys = [key for key in file.files if key in names or _VALIDATION_NAME_PATTERN.match(key)]
        entries = [e for e in file.zip.infolist() if e.filename.removesuffix(".npy") in keys]
        hint = "Save fewer rows, or a smaller dtype such as float32."
        require_memory(sum(entry.file_size for entry in entries), f"Reading {path}", hint)
        return {key: read_npz_array(path, file, key) for key in keys}


def _read_idx(path: Path) -> np.ndarray:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
            raise UserError(f"{path} is not an IDX file.")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        dtype = np.dtype(_IDX_DTYPES[magic[2]])
        byte_count = int(np.prod(shape, dtype=float)) * dtype.itemsize
        require_memory(byte_count, f"Reading {path}", "Use a smaller file.")
        return np.frombuffer(file.read(byte_count), dtype).reshape(shape)


def fill_masked_values(values: Any) -> Any:
    """Replace the masked elements of a masked array with NaN, or None if it is not numeric."""
    if not isinstance(values, np.ma.MaskedArray) or not values.mask.any():
        return values
    missing: Any = np.nan if values.dtype.kind in "iuf" else None
    return np.where(values.mask, missing, values.data)


def to_matrix(values: Any, name: str) -> np.ndarray:
    """Convert `values` to a real (rows, columns) array, without copying where possible."""
    try:
        array = np.asarray(fill_masked_values(values))
        if array.dtype.kind in "OUS":
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} must hold numbers ({error}). Pass text in a DataFrame.") from None
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise UserError(f"{name} must hold rows of real numbers, got {array.dtype}{array.shape}.")
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def validate_input_count(actual_count: int, expected_count: int) -> None:
    if actual_count != expected_count:
        raise UserError(
            f"The model takes {expected_count} input columns, got {actual_count}. "
            "Pass a DataFrame to match columns by name."
        )


def validate_array_pairs(
    arrays: Mapping[str, Any], origin: str, require_targets: bool = True
) -> None:
    """Raise for targets without inputs and, if `require_targets`, for inputs without targets."""
    for name in arrays:
        if name not in _ARRAY_NAMES and _VALIDATION_NAME_PATTERN.match(str(name)):
            raise UserError(f"{origin} has {name}. Name validation rows x_val and y_val.")
    for x, y in zip(_ARRAY_NAMES[::2], _ARRAY_NAMES[1::2], strict=True):
        if arrays.get(x) is None and (x == "x" or arrays.get(y) is not None):
            raise UserError(f"{origin} has no array named {x}.")
        if require_targets and arrays.get(x) is not None and arrays.get(y) is None:
            raise UserError(f"{origin} has no array named {y}.")


def get_task_from_dtype(y: Any) -> Task | None:
    return "classification" if str(getattr(y, "dtype", "")) == "category" else None


def create_array_source(arrays: Mapping[str, Any], config: DataConfig, origin: str) -> DataSource:
    has_targets = any(arrays.get(name) is not None for name in _ARRAY_NAMES[1::2])
    validate_array_pairs(arrays, origin, has_targets)
    main, targets = _read_rows(arrays, "", None)
    names = generate_column_names("x", main.x.shape[1])
    splits: dict[str, Any] = {"main": main}
    for split in HELD_OUT_SPLITS:
        if arrays.get(f"x_{split}") is not None:
            splits[split], targets = _read_rows(arrays, f"_{split}", targets)
            if (width := splits[split].x.shape[1]) != len(names):
                raise UserError(f"x has {len(names)} columns, but x_{split} has {width}.")
    split_values = None
    if (key := config.split_column) is not None:
        if key in arrays:
            values = np.asarray(fill_masked_values(arrays[key]))
        else:
            values = main.x[:, require_name_indices([key], names, "data.split_column")[0]]
        if values.shape != (len(main),):
            raise UserError(f"data.split_column: {key} must hold one value for each row of x.")
        split_values = rank_split_values(values, f"data.split_column={key}")
    if config.features:
        indices = require_name_indices(config.features, names, "data.features")
        names = [names[index] for index in indices]
        splits = {split: RawRows(rows.x[:, indices], rows.y) for split, rows in splits.items()}
    if config.target:
        if len(config.target) != len(targets):
            raise UserError(
                f"For arrays, data.target gives names to the {len(targets)} columns of y, but it "
                f"lists {len(config.target)}."
            )
        targets = tuple(replace(t, name=n) for t, n in zip(targets, config.target, strict=True))
    columns = tuple(map(Column, names))
    is_image = np.ndim(arrays["x"]) > 2 and main.x.dtype == np.uint8
    source = DataSource(origin, columns, targets, split_values=split_values, **splits)
    task = get_task_from_dtype(arrays["y"]) if has_targets else "regression"
    source = replace(source, task=task, is_image=is_image)
    source = attach_tensor_formats(source, arrays) if config.is_raw else source
    return _attach_weights(source, arrays, config.weight) if config.weight else source


def rank_split_values(values: np.ndarray, name: str) -> np.ndarray:
    """Return each label's index among the sorted labels, or NaN for None, NaN, NaT and ""."""
    is_missing = np.zeros(len(values), bool)
    if values.dtype.kind in "fmM":
        is_missing = np.isnan(values)
    elif values.dtype.kind in "US":
        is_missing = np.strings.str_len(values) == 0
    elif values.dtype.kind == "O":
        import pandas as pd

        is_missing = pd.isna(values)
    ranks = np.full(len(values), np.nan)
    try:
        ranks[~is_missing] = np.unique(values[~is_missing], return_inverse=True)[1]
    except TypeError:
        raise UserError(f"{name} mixes types, such as text and numbers. Use one type.") from None
    return ranks


def _read_rows(
    arrays: Mapping[str, Any], suffix: str, targets: tuple[Column, ...] | None
) -> tuple[RawRows, tuple[Column, ...]]:
    x_name, y_name = f"x{suffix}", f"y{suffix}"
    x = to_matrix(arrays[x_name], x_name)
    if arrays.get(y_name) is None:
        y, targets = np.zeros((len(x), 1)), (NO_TARGET,)
    else:
        y, targets = parse_array_targets(arrays[y_name], y_name, targets)
    if len(x) != len(y):
        raise UserError(f"{x_name} has {len(x):,} rows, but {y_name} has {len(y):,}.")
    if not x.shape[1] or not y.shape[1]:
        raise UserError(f"{x_name} and {y_name} each need at least one column.")
    return RawRows(x, y), targets


def _attach_weights(source: DataSource, arrays: Mapping[str, Any], name: str) -> DataSource:
    """Add the weights in the arrays `name`, `{name}_val` and `{name}_test` to their splits."""
    if arrays.get(name) is None:
        raise UserError(
            f"data.weight: {source.origin} has no array named {name}. Save the weights with x "
            "and y under that name. In Python, pass them as sample_weight."
        )
    splits: dict[str, Any] = {}
    messages = []
    for split in ("main", *HELD_OUT_SPLITS):
        key = name if split == "main" else f"{name}_{split}"
        if (rows := getattr(source, split)) is None:
            continue
        if arrays.get(key) is None:
            messages.append(f"there is no array {key}, so the rows of x_{split} count equally")
        else:
            splits[split] = replace(rows, weight=parse_weight_array(arrays[key], rows.y, key))
    return replace(source, weight_column=Column(name), warning_messages=tuple(messages), **splits)


def parse_array_targets(
    values: Any, name: str, training_targets: tuple[Column, ...] | None = None
) -> tuple[np.ndarray, tuple[Column, ...]]:
    """Return (rows, K) float64 targets and their columns.

    Labels become level indices. New labels are appended to the levels of `training_targets`.
    """
    array = np.asarray(fill_masked_values(values))
    if array.dtype.kind == "O" and not any(isinstance(v, str) for v in array.flat):
        array = np.array([np.nan if v is None else v for v in array.flat]).reshape(array.shape)
    levels = training_targets[0].levels if training_targets else ()
    has_integer_labels = array.dtype.kind in "iu" and (
        bool(levels) if training_targets else _has_float_collisions(array)
    )
    is_one_column = array.ndim > 0 and array.size == len(array)
    if is_one_column and (has_integer_labels or array.dtype.kind in "OUSb"):
        cells = (array.astype(str) if array.dtype.kind == "S" else array).ravel().tolist()
        if not has_integer_labels:
            cells = [str(cell) if _is_numeric_label(cell) else cell for cell in cells]
        labels = {cell for cell in cells if isinstance(cell, str | int)}
        levels += tuple(sorted(labels - set(levels), key=str))
        codes = {level: float(code) for code, level in enumerate(levels)}
        y = np.array([codes.get(cell, np.nan) for cell in cells]).reshape(-1, 1)
        targets: tuple[Column, ...] = (Column("y", "category", levels, exact=True),)
    else:
        y = to_matrix(array, name).astype(np.float64)
        targets = tuple(map(Column, generate_column_names("y", y.shape[1])))
    if not training_targets:
        return y, targets
    if [t.kind for t in targets] != [t.kind for t in training_targets]:
        raise UserError(f"{name} must have the same columns and type as the training targets.")
    pairs = zip(training_targets, targets, strict=True)
    return y, tuple(replace(old, levels=new.levels) for old, new in pairs)


def _has_float_collisions(integers: np.ndarray) -> bool:
    is_too_large = integers.max(initial=0) > MAX_EXACT_FLOAT_INTEGER
    return is_too_large and len(np.unique(integers.astype(float))) < len(np.unique(integers))


def _is_numeric_label(cell: Any) -> bool:
    """Check whether a cell among text labels is a number. NaN is a missing value."""
    return isinstance(cell, int | float) and not isinstance(cell, bool) and not np.isnan(cell)


def generate_column_names(prefix: str, count: int) -> list[str]:
    return [prefix] if count == 1 else [f"{prefix}{i + 1}" for i in range(count)]
