"""Flattens a module: assigns each of its parameters and buffers a slot in one weight vector."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# Each group of tensors starts at a multiple of this many elements. SIMD loads are then aligned,
# and no member's weights fall into a loop's scalar remainder, where rounding differs.
_ALIGNMENT = 32
_MIN_LAZY_ELEMENT_COUNT = 2**20


class TensorSlot(NamedTuple):
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype | None  # in the module; None for the dtype of the vector
    is_trainable: bool


class WeightLayout(NamedTuple):
    slots: dict[str, TensorSlot]  # A tied tensor has one slot, under its first name.
    slot_names_by_key: dict[str, str]  # for each tensor in the module's state dict
    # Where each group's trainable parameters start, and where the last group's end.
    trainable_offsets: list[int]
    buffer_offsets: list[int]  # likewise, for the frozen parameters and the buffers


def allocate_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return float32 or float64 zeros. Large ones take no memory or time until they are written."""
    if math.prod(shape) < _MIN_LAZY_ELEMENT_COUNT:
        return torch.zeros(shape, dtype=dtype)
    size, alignment = math.prod(shape), _ALIGNMENT * dtype.itemsize
    values = np.zeros(size + _ALIGNMENT, f"f{dtype.itemsize}")
    start = -values.ctypes.data % alignment // dtype.itemsize
    return torch.from_numpy(values[start : start + size].reshape(shape))


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def flatten_module(module: nn.Module, groups: Sequence[Sequence[str]] = ()) -> WeightLayout:
    """Lay out the trainable parameters of `module`, followed by all its other tensors.

    Args:
        module: Only the shapes and dtypes of its tensors are read, so it may be on `meta`.
        groups: Names of leaf modules. The tensors of a group are adjacent, and each group is
            aligned. By default the whole module is one group.
    """
    tensors, names_by_owner = get_named_tensors(module), defaultdict(list)
    for name in tensors:
        names_by_owner[name.rpartition(".")[0]].append(name)
    names_by_group = [[n for owner in group for n in names_by_owner[owner]] for group in groups]
    slots: dict[str, TensorSlot] = {}

    def allocate_slots(offset: int, is_trainable: bool) -> list[int]:
        group_offsets = [offset]
        for names in names_by_group or [list(tensors)]:
            for name in names:
                tensor = tensors[name]
                if (tensor.requires_grad and isinstance(tensor, nn.Parameter)) == is_trainable:
                    shape = tensor.shape
                    strides = torch.empty(shape, device="meta").stride()
                    slots[name] = TensorSlot(offset, shape, strides, tensor.dtype, is_trainable)
                    offset += shape.numel()
            offset = _ALIGNMENT * math.ceil(offset / _ALIGNMENT)
            group_offsets.append(offset)
        return group_offsets

    trainable_offsets = allocate_slots(0, is_trainable=True)
    buffer_offsets = allocate_slots(trainable_offsets[-1], is_trainable=False)
    names_by_id = {id(tensor): name for name, tensor in tensors.items()}
    entries = module.state_dict(keep_vars=True).items()
    names_by_key = {key: names_by_id[id(x)] for key, x in entries if id(x) in names_by_id}
    return WeightLayout(slots, names_by_key, trainable_offsets, buffer_offsets)
