"""Places a program's allocations in shared memory, and those that do not fit in global memory."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from adaptnet.compiler.gpu.loops import LoopNest
from adaptnet.compiler.gpu.matmul import Contraction
from adaptnet.compiler.gpu.operands import VECTOR_BYTES, get_array
from adaptnet.compiler.gpu.program import Assignment, Branch, Interval, RangeLoop, Statement
from adaptnet.compiler.runtime.workspace import get_allocation

_LOOP_ITERATIONS = 8  # assumed of every loop


@dataclass(eq=False)
class Allocation:
    array: np.ndarray
    is_scratch: bool  # Any other keeps its values between launches.
    first_interval: int
    last_interval: int
    access_count: int = 0  # of elements, estimated for one launch
    is_read: bool = False
    is_written: bool = False
    is_matmul_operand: bool = False

    @property
    def byte_count(self) -> int:
        return VECTOR_BYTES * math.ceil(self.array.nbytes / VECTOR_BYTES)

    @property
    def is_essential(self) -> bool:
        """Whether a step would be much slower with it in global memory."""
        return self.is_scratch or self.is_matmul_operand

    @property
    def is_reused(self) -> bool:
        """Whether a launch saves more than it takes to copy it to shared memory."""
        return self.is_essential or (self.is_read and self.access_count >= self.array.nbytes)

    def overlaps_in_time(self, other: "Allocation") -> bool:
        return (
            self.first_interval <= other.last_interval
            and other.first_interval <= self.last_interval
        )


Offsets = dict[Allocation, int]


class AllocationUsage:
    """Finds each allocation's accesses, and the intervals in which it holds a value."""

    def __init__(self, statements: Sequence[Statement], scratch_ids: Collection[int]) -> None:
        self.allocations: dict[int, Allocation] = {}  # by the `id` of the array
        self.interval_count = self.max_element_count = 0
        self._scratch_ids = scratch_ids
        loops = self._visit_statements(statements, repeat_count=1)
        for allocation in self.allocations.values():
            first, last = allocation.first_interval, allocation.last_interval
            for start, end in loops:  # A value that enters or leaves a loop lives throughout it.
                if first < start <= last or first <= end < last:
                    first, last = min(first, start), max(last, end)
            if not allocation.is_scratch:
                first, last = 0, self.interval_count
            allocation.first_interval, allocation.last_interval = first, last

    def _add_access(self, array: np.ndarray, element_count: int) -> Allocation:
        key, now = id(array := get_allocation(array)), self.interval_count
        if key not in self.allocations:
            self.allocations[key] = Allocation(array, key in self._scratch_ids, now, now)
        allocation = self.allocations[key]
        allocation.last_interval = now
        allocation.access_count += element_count
        return allocation

    def _visit_statements(
        self, statements: Sequence[Statement], repeat_count: int
    ) -> list[tuple[int, int]]:
        """Return the first and the last interval of each loop, with inner loops first."""
        loops = []
        for statement in statements:
            start, expressions = self.interval_count, []
            match statement:
                case Interval():
                    self._visit_interval(statement, repeat_count)
                case Assignment():
                    expressions = [statement.value]
                case Branch():
                    expressions = [statement.condition]
                    loops += self._visit_statements(statement.body, repeat_count)
                case RangeLoop():
                    expressions = [statement.stop, statement.step]
                    loops += self._visit_statements(statement.body, repeat_count * _LOOP_ITERATIONS)
                    loops.append((start, self.interval_count - 1))
            for array in (get_array(x) for expression in expressions for x in expression.inputs):
                if array is not None:
                    self._add_access(array, repeat_count).is_read = True
        return loops

    def _visit_interval(self, interval: Interval, repeat_count: int) -> None:
        for operation in interval.operations:
            count, is_matmul = operation.element_count, isinstance(operation, Contraction)
            for arrays, is_write in ((operation.reads, False), (operation.writes, True)):
                for array in arrays:
                    is_series = isinstance(operation, LoopNest) and operation.is_series(array)
                    allocation = self._add_access(array, repeat_count * (1 if is_series else count))
                    allocation.is_read |= not is_write
                    allocation.is_written |= is_write
                    allocation.is_matmul_operand |= is_matmul
            if any(self.allocations[id(get_allocation(x))].is_scratch for x in operation.writes):
                self.max_element_count = max(self.max_element_count, count)
        self.interval_count += 1

    def select_for_shared_memory(self, capacity: int) -> Offsets:
        """Place the essential allocations, and then those with the most accesses for each byte."""
        selected, used_bytes = [], np.zeros(self.interval_count + 1, np.int64)
        for allocation in sorted(
            self.allocations.values(),
            key=lambda x: (not x.is_essential, -x.access_count / x.byte_count),
        ):
            lifetime = used_bytes[allocation.first_interval : allocation.last_interval + 1]
            if allocation.is_reused and lifetime.max() + allocation.byte_count <= capacity:
                lifetime += allocation.byte_count
                selected.append(allocation)
        offsets = pack_allocations((x for x in selected if x.is_essential), capacity)
        return pack_allocations((x for x in selected if not x.is_essential), capacity, offsets)


def pack_allocations(
    allocations: Iterable[Allocation], capacity: float = math.inf, placed: Offsets | None = None
) -> Offsets:
    """Give each the lowest offset that is free while it lives. Those that do not fit get none."""
    offsets = dict(placed or {})
    for allocation in sorted(allocations, key=lambda x: (x.is_scratch, -x.byte_count)):
        live = (
            (start, x.byte_count) for x, start in offsets.items() if x.overlaps_in_time(allocation)
        )
        offset = 0
        for start, byte_count in sorted(live):
            if offset + allocation.byte_count <= start:
                break
            offset = max(offset, start + byte_count)
        if offset + allocation.byte_count <= capacity:
            offsets[allocation] = offset
    return offsets


def count_bytes(offsets: Offsets) -> int:
    return max((offset + x.byte_count for x, offset in offsets.items()), default=0)
