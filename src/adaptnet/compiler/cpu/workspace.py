"""The buffers that programs operate on, and the threads that run them."""

import ctypes
import math
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import DTypeLike

from adaptnet.compiler.codegen import target
from adaptnet.compiler.codegen.kernels.control import Counter, RepeatKernel
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES
from adaptnet.compiler.runtime.jit import get_compiler
from adaptnet.compiler.runtime.workspace import Workspace, get_address

CACHE_LINE_BYTES = 64
_PAGE_BYTES = 4096
# Buffers start at different page offsets, so that they do not compete for the same cache sets.
_CACHE_COLOR_STRIDE = 11 * CACHE_LINE_BYTES
# Rows with a stride that is a multiple of this map to an eighth of the cache's sets.
_ALIASING_STRIDE_BYTES = 8 * CACHE_LINE_BYTES
_BARRIER_RELEASE_COUNT = 2**62

_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def allocate_at_page_offset(byte_count: int, offset: int) -> np.ndarray:
    """Allocate zeroed bytes that start at `offset` in a page."""
    block = np.zeros(byte_count + _PAGE_BYTES, np.uint8)
    start = (offset - get_address(block)) % _PAGE_BYTES
    return np.frombuffer(block.data[start : start + byte_count], np.uint8)  # Its views end with it.


class CpuWorkspace(Workspace):
    def __init__(self, dtype: DTypeLike, thread_count: int = 1) -> None:
        self.compiler, self.thread_count = get_compiler(target.detect_host_target()), thread_count
        self.element_type = ELEMENT_TYPES[np.dtype(dtype)]
        super().__init__(dtype, self.compiler.target.get_lane_count(self.element_type))
        self._buffer_count = 0
        self._scratch_buffers: dict[Hashable, np.ndarray] = {}
        # Shards of this many columns share no cache line.
        self.shard_alignment = max(self.lane_count, CACHE_LINE_BYTES // self.dtype.itemsize)
        self.barrier_arrivals = self.allocate_zeros(CACHE_LINE_BYTES, dtype=np.int64)
        self._counters = self.allocate_zeros(thread_count, CACHE_LINE_BYTES, dtype=np.int64)
        self._counter_addresses = [get_address(row) for row in self._counters]
        self._repeat_kernel = _KernelFunction(self.compiler.get_kernel_address(RepeatKernel()))
        self._thread_pool: ThreadPoolExecutor | None = None

    def allocate_zeros(self, *shape: int, dtype: DTypeLike | None = None) -> np.ndarray:
        dtype = np.dtype(dtype or self.dtype)
        self._buffer_count += 1
        page_offset = self._buffer_count * _CACHE_COLOR_STRIDE
        memory = allocate_at_page_offset(math.prod(shape) * dtype.itemsize, page_offset)
        return memory.view(dtype).reshape(shape)

    def get_row_stride(self, column_count: int, dtype: np.dtype) -> int:
        """A row is an odd number of cache lines, so that a column maps to all cache sets."""
        line_size = CACHE_LINE_BYTES // dtype.itemsize
        return line_size * (math.ceil(self.pad_to_vectors(column_count) / line_size) | 1)

    def get_weight_row_stride(self, column_count: int, element_count: int) -> int:
        size, item_bytes = self.pad_to_vectors(column_count), self.dtype.itemsize
        is_aliased = element_count > size and size * item_bytes % _ALIASING_STRIDE_BYTES == 0
        return size + is_aliased * CACHE_LINE_BYTES // item_bytes

    def get_scratch_bytes(self, key: Hashable, byte_count: int) -> np.ndarray:
        if len(self._scratch_buffers.get(key, ())) < byte_count:
            self._scratch_buffers[key] = self.allocate_zeros(byte_count, dtype=np.uint8)
        return self._scratch_buffers[key]

    def set_counter(self, counter: Counter, value: int) -> None:
        self._counters[:, counter] = value

    def run_programs(self, addresses: Sequence[int]) -> None:
        """Run the program at each of `addresses` on its thread, with the GIL released."""
        if self.thread_count == 1:
            self._run_program(0, addresses[0])
            return
        pool = self._thread_pool = self._thread_pool or ThreadPoolExecutor(
            self.thread_count - 1, "adaptnet", torch.set_flush_denormal, initargs=(True,)
        )
        try:
            workers = range(1, self.thread_count)
            futures = [pool.submit(self._run_program, i, addresses[i]) for i in workers]
            self._run_program(0, addresses[0])
            for future in futures:
                future.result()
        except BaseException:  # After Ctrl-C, no thread may wait for one that never started.
            self.barrier_arrivals[0] = _BARRIER_RELEASE_COUNT
            self.close()
            raise

    def _run_program(self, thread: int, address: int) -> None:
        self._repeat_kernel((ctypes.c_int64 * 2)(1, address), self._counter_addresses[thread])

    def close(self) -> None:
        if self._thread_pool:
            self._thread_pool.shutdown()
            self._thread_pool = None
