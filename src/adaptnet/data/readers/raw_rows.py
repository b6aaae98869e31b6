"""Checks new rows against the shape and the dtype that a model was trained on."""

import math
from typing import Any

import numpy as np

from adaptnet.data.readers.arrays import to_matrix
from adaptnet.data.source import TensorFormat
from adaptnet.errors import UserError


def flatten_raw_rows(rows: Any, row_format: TensorFormat, name: str) -> np.ndarray:
    """Return `rows` as a matrix. A vector is one row, or else rows of one element each."""
    rows = rows.numpy(force=True) if hasattr(rows, "detach") else rows
    values, shape = to_matrix(rows, name), np.shape(rows)
    width = math.prod(row_format.shape)
    if width == values.shape[1] == 1 or shape[1:] == row_format.shape:
        return values
    if len(shape) == 1 and shape == row_format.shape:
        return values.T
    raise UserError(f"{name} must have the shape {row_format.format_shape('rows')}, got {shape}.")


def validate_raw_values(
    values: np.ndarray,
    row_format: TensorFormat | None,
    name: str,
    line_numbers: np.ndarray | None = None,
) -> None:
    """Raise if an integer dtype of `row_format` cannot hold one of the (N, D) `values`."""
    if not (row_format and row_format.dtype):
        return
    with np.errstate(invalid="ignore"):
        is_invalid = values.astype(row_format.dtype) != values
    if is_invalid.any():
        row, column = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        location = f"row {row + 1}" if line_numbers is None else f"line {line_numbers[row]}"
        raise UserError(
            f"{name} must hold {row_format.dtype} values, as in training, got "
            f"{values[row, column]} in {location}, element {column + 1}."
        )
