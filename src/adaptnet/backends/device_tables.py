"""The rows that a pack's members read, on the device that trains them."""

import math
import weakref
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.spec.training_spec import TrainingSpec

_TENSOR_CORE_BYTES = 16  # cuBLAS requires rows aligned to this for its fastest kernels.


class DeviceTable:
    """One split of several datasets, concatenated. `spans` has each one's (start, length)."""

    def __init__(
        self,
        datasets: Sequence[EncodedDataset],
        split: str,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        parts = [dataset.splits[split] for dataset in datasets]
        lengths = [len(part) for part in parts]
        starts = accumulate(lengths[:-1], initial=0)
        self.spans = dict(zip(datasets, zip(starts, lengths, strict=True), strict=True))
        self.width = parts[0].x.shape[1]  # D + 1. The columns of `x` past it are padding.
        self.y = _concatenate_tensors([part.y for part in parts]).to(device).contiguous()
        self.weight: Tensor | None = None  # (N, 1)
        if weights := [part.weight for part in parts if part.weight is not None]:
            self.weight = _concatenate_tensors(weights).to(device)
        if device.type == "cpu":
            self.x = _concatenate_tensors([part.x for part in parts]).to(dtype).contiguous()
            return
        multiple = _TENSOR_CORE_BYTES // dtype.itemsize
        row_stride = multiple * math.ceil(self.width / multiple)
        self.x = torch.zeros(len(self.y), row_stride, device=device, dtype=dtype)
        for (start, length), part in zip(self.spans.values(), parts, strict=True):
            self.x[start : start + length, : self.width] = part.x.to(device, dtype)


# Packs that train at the same time share a table, which is freed with the last of them.
_table_cache: weakref.WeakValueDictionary[object, DeviceTable] = weakref.WeakValueDictionary()


def get_device_table(
    specs: Sequence[TrainingSpec], split: str, device: torch.device
) -> DeviceTable:
    datasets = tuple(dict.fromkeys(spec.dataset for spec in specs))
    key = (datasets, split, device, specs[0].layer_dtype)
    table = _table_cache.get(key)
    if table is None:
        table = _table_cache[key] = DeviceTable(*key)
    return table


def _concatenate_tensors(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
