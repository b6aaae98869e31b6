"""Reads a map-style `torch.utils.data.Dataset`. Whoever has created one has imported torch."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from adaptnet.custom_code import wrap_custom_code_errors
from adaptnet.errors import UserError
from adaptnet.memory import require_memory

_REREAD_ITEM_COUNT = 8


def is_torch_dataset(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].utils.data.Dataset)


def expand_torch_datasets(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each dataset under x, x_val or x_test with arrays of its inputs and any targets."""
    arrays = dict(objects)
    for name, value in objects.items():
        if name.startswith("x") and is_torch_dataset(value):
            arrays[name], *targets = _read_dataset(value)
            if targets and objects.get(target_name := f"y{name[1:]}") is not None:
                raise UserError(
                    f"The Dataset in {name} has targets, so {target_name} must be None."
                )
            arrays |= {f"y{name[1:]}": y for y in targets}
    return arrays


def _read_dataset(dataset: Any) -> list[np.ndarray]:
    name = f"The Dataset {type(dataset).__name__}"
    if isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset) or not hasattr(
        dataset, "__len__"
    ):
        raise UserError(
            f"{name} must have __len__ and __getitem__. For a stream, use data=sampler."
        )
    if not len(dataset):
        raise UserError(f"{name} is empty.")

    def read_item(index: int) -> list[np.ndarray]:
        with wrap_custom_code_errors(f"{name}, item {index}"):
            item = dataset[index]
            return [
                *map(np.array, map(_detach, item if isinstance(item, tuple | list) else [item]))
            ]

    first = read_item(0)
    if len(first) > 2 or any(part.dtype.kind not in "biuf" for part in first):
        raise UserError(f"{name} must have items x or (x, y), which are tensors or numbers.")
    require_memory(len(dataset) * sum(x.nbytes for x in first), f"Reading {name}", "Use a Subset.")
    items = [first, *map(read_item, range(1, len(dataset)))]
    for index, item in enumerate(items):
        if (actual := [x.shape for x in item]) != (expected := [x.shape for x in first]):
            raise UserError(
                f"{name} has shapes {actual} in item {index}, and {expected} in item 0. Pad them."
            )
        if index < _REREAD_ITEM_COUNT and [x.tobytes() for x in read_item(index)] != [
            x.tobytes() for x in item
        ]:
            raise UserError(
                f"{name} gives another item {index} each time, but a Dataset is read once. Move "
                "the random transform into the module or the objective, or use data=sampler."
            )
    return [np.stack(column) for column in zip(*items, strict=True)]


def _detach(value: Any) -> Any:
    return value.numpy(force=True) if hasattr(value, "detach") else value
