"""Records the dtypes and shapes of raw arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from adaptnet.data.source import NO_TARGET, DataSource, TensorFormat
from adaptnet.errors import UserError

_ARRAY_NAMES = [f"{name}{suffix}" for name in "xy" for suffix in ("", "_val", "_test")]


def attach_tensor_formats(source: DataSource, arrays: Mapping[str, Any]) -> DataSource:
    """Record the shapes and dtypes of `arrays`, from which `source` was read."""
    formats: dict[str, TensorFormat] = {}
    for name, values in arrays.items():
        if name in _ARRAY_NAMES and values is not None:
            array = np.asarray(values)
            if array.dtype.kind not in "biuf":
                raise UserError(f"data.raw needs numbers, but {name} holds {array.dtype} values.")
            actual = TensorFormat(
                array.shape[1:], None if array.dtype.kind == "f" else array.dtype.name
            )
            if (expected := formats.setdefault(name[0], actual)).shape != actual.shape:
                raise UserError(
                    f"{name} has rows of shape {actual.shape}, expected {expected.shape}."
                )
    target_format = None if source.targets == (NO_TARGET,) else formats["y"]
    is_label = target_format and target_format.dtype and target_format.shape in ((), (1,))
    is_label = is_label and source.main.y.min(initial=0) >= 0
    return replace(
        source,
        task="classification" if is_label else "regression",
        is_image=False,
        input_format=formats["x"],
        target_format=target_format,
    )
