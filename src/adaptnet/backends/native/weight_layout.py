"""A network's tensors in one vector, each padded and oriented for the kernels.

The padding holds arbitrary values, which never reach a result. `TrainingState` has the flat layout.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from adaptnet.compiler.runtime.workspace import Workspace
from adaptnet.models.network import Network

BLOCK_SIZE = 256  # The parameters and the buffers are each padded to a multiple of this.


class NativeLayout:
    def __init__(
        self, workspace: Workspace, network: Network, lane_dims: Mapping[str, int | None]
    ) -> None:
        self._workspace, self._slots, self.size = workspace, network.slots, 0
        self.spans: dict[str, slice] = {}
        self._strides: dict[str, list[int]] = {}
        self._add_tensors(lane_dims, is_trainable=True)
        self.trained_size = self.size
        self._add_tensors(lane_dims, is_trainable=False)

    def _add_tensors(self, lane_dims: Mapping[str, int | None], is_trainable: bool) -> None:
        for name, slot in self._slots.items():
            if slot.is_trainable == is_trainable:
                self._add_tensor(name, slot.shape, lane_dims[name])
        self.size = BLOCK_SIZE * math.ceil(self.size / BLOCK_SIZE)

    def _add_tensor(self, name: str, shape: tuple[int, ...], lane_dim: int | None) -> None:
        strides, column_count = [1] * len(shape), 1 if lane_dim is None else shape[lane_dim]
        size = self._workspace.get_weight_row_stride(column_count, math.prod(shape))
        for dim in reversed(range(len(shape))):
            if dim != lane_dim:
                strides[dim], size = size, size * shape[dim]
        self.spans[name], self._strides[name] = slice(self.size, self.size + size), strides
        self.size += size

    def allocate_vector(self, has_buffers: bool = True) -> np.ndarray:
        size = self.size if has_buffers else self.trained_size
        return self._workspace.allocate_zeros(size + self._workspace.lane_count)[:size]

    def get_views(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Return a view of each tensor in `vector`, which may omit the buffers."""
        return {
            name: _create_view(vector, self._slots[name].shape, span.start, self._strides[name])
            for name, span in self.spans.items()
            if span.stop <= len(vector)
        }

    def merge_spans(self, names: Collection[str]) -> list[slice]:
        """Return the fewest slices that cover the tensors `names`, and no other."""
        merged: list[slice] = []
        for span in (span for name, span in self.spans.items() if name in names):
            start = merged.pop().start if merged and merged[-1].stop == span.start else span.start
            merged.append(slice(start, span.stop))
        return [span for span in merged if span.start < span.stop]

    def _pair_views(self, native: np.ndarray, flat: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        for name, view in self.get_views(native).items():
            slot = self._slots[name]
            yield view, _create_view(flat, slot.shape, slot.offset, slot.strides)

    def copy_from_flat(self, native: np.ndarray, flat: np.ndarray) -> None:
        """Both vectors may omit the buffers."""
        for native_view, flat_view in self._pair_views(native, flat):
            native_view[...] = flat_view

    def copy_to_flat(self, native: np.ndarray, flat: np.ndarray) -> None:
        for native_view, flat_view in self._pair_views(native, flat):
            flat_view[...] = native_view


def _create_view(
    vector: np.ndarray, shape: tuple[int, ...], offset: int, strides: Collection[int]
) -> np.ndarray:
    size = vector.itemsize
    return np.ndarray(shape, vector.dtype, vector, offset * size, [x * size for x in strides])
