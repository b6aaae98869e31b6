"""Allocates the arrays that programs operate on, with a target's padding."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import DTypeLike


def get_address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def get_allocation(array: np.ndarray) -> np.ndarray:
    """Return the array that `array` is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Workspace(ABC):
    def __init__(self, dtype: DTypeLike, lane_count: int) -> None:
        self.dtype, self.lane_count = np.dtype(dtype), lane_count
        self._indices = np.zeros(0, np.int32)

    @abstractmethod
    def allocate_zeros(self, *shape: int, dtype: DTypeLike | None = None) -> np.ndarray: ...

    @abstractmethod
    def get_scratch_bytes(self, key: Hashable, byte_count: int) -> np.ndarray:
        """Return uninitialized memory, which may be shared with any other of the same `key`."""

    @abstractmethod
    def get_row_stride(self, column_count: int, dtype: np.dtype) -> int:
        """Return the elements between the rows of an activation."""

    @abstractmethod
    def get_weight_row_stride(self, column_count: int, element_count: int) -> int:
        """Return the elements between the rows of a weight, whose padding the optimizer steps."""

    def pad_to_vectors(self, size: int) -> int:
        """Round `size` up to a multiple of `lane_count`."""
        return self.lane_count * math.ceil(size / self.lane_count)

    def compute_strides(
        self, shape: Sequence[int], lane_axis: int | None, dtype: np.dtype
    ) -> tuple[list[int], int]:
        """Return the byte strides and the byte count of a tensor that is contiguous on `lane_axis`.

        A spare vector follows the last row, for a read that starts within a vector.
        """
        strides, size = [dtype.itemsize] * len(shape), dtype.itemsize
        if lane_axis is not None:
            size *= self.get_row_stride(shape[lane_axis], dtype)
        for axis in reversed(range(len(shape))):
            if axis != lane_axis:
                strides[axis], size = size, size * shape[axis]
        return strides, size + self.lane_count * dtype.itemsize

    def allocate_tensor(
        self, shape: Sequence[int], lane_axis: int | None, dtype: DTypeLike | None = None
    ) -> np.ndarray:
        """Allocate zeros with the padding that kernels need, and return a view without it."""
        dtype = np.dtype(dtype or self.dtype)
        strides, byte_count = self.compute_strides(shape, lane_axis, dtype)
        return np.ndarray(shape, dtype, self.allocate_zeros(byte_count, dtype=np.uint8), 0, strides)

    def allocate_matrix(self, row_count: int, column_count: int) -> np.ndarray:
        """Allocate zeros, and return a view whose rows are whole vectors."""
        return self.allocate_tensor((row_count, self.pad_to_vectors(column_count)), lane_axis=1)

    def get_scratch_matrix(
        self, key: Hashable, row_count: int, column_count: int, dtype: DTypeLike | None = None
    ) -> np.ndarray:
        shape, dtype = (row_count, self.pad_to_vectors(column_count)), np.dtype(dtype or self.dtype)
        strides, byte_count = self.compute_strides(shape, 1, dtype)
        return np.ndarray(shape, dtype, self.get_scratch_bytes(key, byte_count), 0, strides)

    def get_index_range(self, count: int) -> np.ndarray:
        """Return `arange(count)` in int32, as a view of a shared buffer."""
        if len(self._indices) < count:
            self._indices = np.arange(count, dtype=np.int32)
        return self._indices[:count]
