"""Runs a GPU kernel's code on a CPU, one thread after another from each barrier to the next.

Without a barrier that it needs, a kernel's results depend on the order of the threads. Memory that
a launch does not initialize is filled with NaN.
"""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from adaptnet.compiler.codegen import target
from adaptnet.compiler.codegen.llvm_ir import FLOAT32, INT32, INT64, Pointer, Value
from adaptnet.compiler.cpu.workspace import allocate_at_page_offset
from adaptnet.compiler.gpu.builder import (
    TF32_MASK,
    BlockBuilder,
    Combine,
    FragmentLoader,
    LaneGroup,
    split_float,
)
from adaptnet.compiler.gpu.device import Launcher
from adaptnet.compiler.gpu.kernel import DeviceLimits, GpuKernel
from adaptnet.compiler.runtime.jit import get_compiler
from adaptnet.compiler.runtime.program import check_precondition
from adaptnet.compiler.runtime.workspace import get_address

H100_LIMITS = DeviceLimits(227 * 1024, 228 * 1024)

_POISON, _GUARD_BYTES = 0xFF, 4096
_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class EmulationBuilder(BlockBuilder):
    def __init__(self, thread_count: int) -> None:
        super().__init__(thread_count)
        self.block_index, self.shared_memory = self.read_integer(), self.read_pointer(INT32)
        self._order_mask = self.read_integer().cast_to(INT32)  # 0, or the last thread's index
        self._exchange = self.read_pointer(INT64)  # stands in for the shuffles between lanes
        self.exchange_size = 0

    @contextmanager
    def emit_interval(self) -> Iterator[Value]:
        with self.emit_range(0, self.thread_count) as threads:
            yield threads.index ^ self._order_mask

    @contextmanager
    def reduce_lane_group(
        self,
        values: Sequence[Value],
        combines: Sequence[Combine],
        group: LaneGroup,
        task: Value,
        task_count: int,
    ) -> Iterator[list[Value]]:
        """Each lane stores its values, and the one that runs last combines them."""
        start, group_mask = self._exchange + self.exchange_size, (group.size - 1) * group.stride
        self.exchange_size += task_count * len(values)

        def list_slots(index: Value) -> list[Pointer]:
            slots = (start + index * len(values) + i for i in range(len(values)))
            return [
                replace(x, element_type=y.element_type) for x, y in zip(slots, values, strict=True)
            ]

        for slot, value in zip(list_slots(task), values, strict=True):
            slot.store(value)
        with self.emit_if(((task ^ self._order_mask) & group_mask).compare_equal(group_mask)):
            first = task & ~group_mask
            totals = [slot.load() for slot in list_slots(first)]
            with self.emit_range(1, group.size, carried=totals) as loop:
                slots = list_slots(first + loop.index * group.stride)
                triples = zip(combines, loop.carried_values, slots, strict=True)
                loop.carried_values = [f(total, slot.load()) for f, total, slot in triples]
            yield loop.carried_values

    def multiply_fragments(
        self,
        load_left: FragmentLoader,
        load_right: FragmentLoader,
        lane: Value,
        sums: Sequence[Value],
    ) -> list[Value]:
        def round_fragments(load: FragmentLoader) -> FragmentLoader:
            return lambda *lane: [[*map(_round_as_tensor_core, pair)] for pair in load(*lane)]

        loaders = round_fragments(load_left), round_fragments(load_right)
        return super().multiply_fragments(*loaders, lane, sums)


def _round_as_tensor_core(value: Value) -> Value:
    """Keep the bits of a float32 that its two TF32 parts hold."""
    if value.element_type != FLOAT32:
        return value
    high, low = split_float(value)
    return high + (low.bitcast_to(INT32) & TF32_MASK).bitcast_to(FLOAT32)


class EmulatedDevice:
    target, torch_device = "nvptx-emulated", torch.device("cpu")

    def __init__(self, is_reversed: bool = False, limits: DeviceLimits = H100_LIMITS) -> None:
        self._is_reversed, self.limits = is_reversed, limits

    def load_kernel(self, kernel: GpuKernel) -> Future[Launcher]:
        source = kernel.generate_source(builder := EmulationBuilder(kernel.thread_count))
        function = _KernelFunction(get_compiler(target.detect_host_target()).load_source(source))
        order_mask = self._is_reversed * (kernel.thread_count - 1)
        exchange_size = builder.exchange_size

        def launch(arenas: Tensor, arguments: Sequence[int]) -> Callable[[], float]:
            start_time = time.perf_counter()
            memory = allocate_at_page_offset(kernel.shared_bytes + 2 * _GUARD_BYTES, 0)
            exchange = np.empty(exchange_size, np.int64)
            for index, arena in enumerate(arenas.tolist()):
                memory.fill(_POISON)
                scratch_bytes = kernel.arena_bytes - kernel.persistent_bytes
                ctypes.memset(arena + kernel.persistent_bytes, _POISON, scratch_bytes)
                words = [
                    index,
                    get_address(memory) + _GUARD_BYTES,
                    order_mask,
                    get_address(exchange),
                ]
                function(
                    (ctypes.c_int64 * (5 + len(arguments)))(*words, arenas.data_ptr(), *arguments),
                    None,
                )
                guards = np.concatenate([memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:]])
                check_precondition((guards == _POISON).all(), "stores within shared memory")
            seconds = time.perf_counter() - start_time
            return lambda: seconds

        future: Future[Launcher] = Future()
        future.set_result(launch)
        return future
