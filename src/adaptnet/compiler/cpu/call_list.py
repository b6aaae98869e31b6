"""A list of kernel calls for each thread, which keeps their operands alive."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from adaptnet.compiler.codegen.kernels import control
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.runtime.jit import Kernel
from adaptnet.compiler.runtime.program import check_precondition
from adaptnet.compiler.runtime.workspace import get_address


class CallList:
    def __init__(self, workspace: CpuWorkspace) -> None:
        self.workspace = workspace
        self._instructions: list[list[int]] = [[] for _ in range(workspace.thread_count)]
        self._finalized: list[np.ndarray] = []  # `_instructions`, once their addresses are in use
        self._references: list[object] = []  # Keeps alive whatever the instructions point to.
        self._pinned_thread: int | None = None

    @property
    def thread_count(self) -> int:
        """The threads that the next operation may be sharded across."""
        return self.workspace.thread_count if self._pinned_thread is None else 1

    def emit_call(self, thread: int, kernel: Kernel, *arguments: int) -> None:
        check_precondition(not self._finalized, "a program that is not finalized")
        address = self.workspace.compiler.get_kernel_address(kernel)
        self._instructions[thread] += (address, len(arguments), *arguments)

    def bind_pointer(self, array: np.ndarray) -> int:
        self._references.append(array)
        return get_address(array)

    def bind_matrix(self, array: np.ndarray) -> tuple[int, int]:
        """Return the address and the row stride of a matrix whose rows are contiguous."""
        check_precondition(array.size and array.ndim == 2, "a non-empty matrix")
        is_contiguous = array.shape[1] == 1 or array.strides[1] == array.itemsize
        check_precondition(is_contiguous, "contiguous rows")
        return self.bind_pointer(array), array.strides[0] // array.itemsize

    def count_vectors(self, column_count: int) -> int:
        vector_count, remainder = divmod(column_count, self.workspace.lane_count)
        check_precondition(vector_count and not remainder, "rows of whole vectors")
        return vector_count

    def shard(self, size: int, max_threads: int, alignment: int = 1) -> Iterator[tuple[int, slice]]:
        """Yield each thread and its aligned slice of `range(size)`. Then emit a barrier."""
        if self._pinned_thread is not None:
            yield self._pinned_thread, slice(0, size)
            return
        unit_count = size // alignment
        shard_count = max(1, min(self.thread_count, max_threads, unit_count))
        starts = [alignment * (unit_count * i // shard_count) for i in range(shard_count)]
        for thread, (start, stop) in enumerate(pairwise([*starts, size])):
            yield thread, slice(start, stop)
        if self.thread_count > 1:
            arrivals = self.bind_pointer(self.workspace.barrier_arrivals)
            arguments = arrivals, self.thread_count, control.get_thread_yield_address()
            self._emit_call_on_all_threads(control.BarrierKernel(), *arguments)

    @contextmanager
    def restrict_to_thread(self, thread: int) -> Iterator[None]:
        """Emit the body's operations on `thread` alone, without barriers."""
        self._pinned_thread = thread
        yield
        self._pinned_thread = None

    def _emit_call_on_all_threads(self, kernel: Kernel, *arguments: int) -> None:
        for thread in range(self.workspace.thread_count):
            self.emit_call(thread, kernel, *arguments)

    def increment_counters(self, amounts: dict[Counter, int], reset: Counter | None = None) -> None:
        """Emit a call that adds `amounts` to the counters, after it sets `reset` to 0."""
        check_precondition(min(amounts.values()) >= 0, "non-negative counter increments")
        arguments = [x for key, amount in amounts.items() for x in (int(key != reset), amount)]
        self._emit_call_on_all_threads(control.CounterUpdateKernel(tuple(amounts)), *arguments)

    def emit_loop(self, count: int, body: "CallList") -> None:
        if count > 0 and body._instructions[0]:
            self._references.append(body)
            for thread, address in enumerate(body._finalize()):
                self.emit_call(thread, control.RepeatKernel(), count, address)

    def extend(self, other: "CallList") -> None:
        check_precondition(not self._finalized, "a program that is not finalized")
        self._references.append(other)
        for instructions, appended in zip(self._instructions, other._instructions, strict=True):
            instructions += appended

    def _finalize(self) -> list[int]:
        """Freeze the instructions, and return their address for each thread."""
        if not self._finalized:
            self._finalized = [np.array([*words, 0], np.int64) for words in self._instructions]
        return [get_address(words) for words in self._finalized]

    def run(self) -> None:
        if self._instructions[0]:
            self.workspace.run_programs(self._finalize())
