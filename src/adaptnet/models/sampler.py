"""Calls `data.sampler`, and draws the fixed rows that a sampled job is scored on."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptnet import custom_code
from adaptnet.config import DataConfig
from adaptnet.data import DataSource
from adaptnet.data.readers.arrays import create_array_source
from adaptnet.errors import UserError
from adaptnet.models.randomness import derive_seed, seed_global_generators

_KEY = "data.sampler"


class Sampler:
    def __init__(self, config: DataConfig) -> None:
        if not config.sampler:
            raise UserError("data=sampler needs data.sampler, such as data.sampler=my_data.sample.")
        self._path = config.sampler
        self._arguments = custom_code.instantiate_arguments(config.arguments, "data.arguments")
        self._function = custom_code.bind_function(_KEY, self._path, "batch_size", self._arguments)

    def format_definition(self) -> str:
        return custom_code.format_definition(_KEY, self._path)

    def draw_batch(self, row_count: int) -> tuple[Tensor, Tensor | None]:
        """Return x, and y or None. Each is a tensor with `row_count` rows."""
        with custom_code.wrap_custom_code_errors(f"{_KEY}={self._path}"), torch.enable_grad():
            result = self._function(row_count, **self._arguments)
        parts = list(result) if isinstance(result, tuple | list) else [result]
        parts = [torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in parts]
        tensors = parts[:1] if len(parts) == 2 and parts[1] is None else parts
        if len(tensors) not in (1, 2) or not all(_has_rows(x, row_count) for x in tensors):
            actual = ", ".join(
                str(tuple(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in parts
            )
            raise UserError(
                f"{self.format_definition()} must return x or (x, y): tensors whose first "
                f"dimension is batch_size, here {row_count}. It returned {actual or 'nothing'}."
            )
        return tensors[0], tensors[1] if len(tensors) == 2 else None


def _has_rows(value: Any, row_count: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (row_count,) and value.numel() > 0


def draw_source(config: DataConfig) -> DataSource:
    """Draw `data.rows` rows for each split. The training steps use none of them."""
    sampler, arrays = Sampler(config), dict[str, Any]()
    fractions = {"": 1, "_val": config.val_fraction, "_test": config.test_fraction}
    for index, suffix in enumerate(fractions):
        if fractions[suffix]:
            with seed_global_generators(derive_seed(config.seed, index)):
                x, y = sampler.draw_batch(config.rows)
            arrays[f"x{suffix}"] = x.numpy(force=True)
            arrays[f"y{suffix}"] = None if y is None else y.numpy(force=True)
    source = create_array_source(arrays, config, str(config.sampler).partition("#")[0])
    assert source.input_format
    # The last bits of the rows depend on the CPU, so the fingerprint has only their format.
    identity = config.arguments, config.rows, config.seed, source.input_format, source.target_format
    return replace(
        source,
        input_format=replace(source.input_format, requires_grad=x.requires_grad),
        generator_key=json.dumps(identity, sort_keys=True, default=repr),
    )
