"""The inputs of a thread block's operations, and the loads and stores of their arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from adaptnet.compiler.codegen import llvm_ir as ir
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES, Pointer, Value
from adaptnet.compiler.gpu.builder import WARP_SIZE, BlockBuilder
from adaptnet.compiler.runtime.program import Accumulate, Input, Operand, PerStepInput
from adaptnet.compiler.runtime.workspace import get_address, get_allocation

VECTOR_BYTES = 16  # of the widest load. Every allocation is aligned to this.
_MAX_UNROLLED_TASKS = 4  # of a thread. With more, the assembler spills registers to reorder them.


@dataclass(frozen=True)
class Variable:
    """An integer that is equal in all threads: a kernel's argument, or set by its control flow."""

    name: str


@dataclass(frozen=True)
class LoopIndex:
    axis: int


ROW_COUNT = Variable("row count")  # of the current batch, in all of its chunks

BlockInput = Input | Variable | LoopIndex


def get_array(operand: BlockInput) -> np.ndarray | None:
    if isinstance(operand, Operand | PerStepInput):
        return operand[0]
    return operand if isinstance(operand, np.ndarray) else None


def get_byte_offset(array: np.ndarray) -> int:
    return get_address(array) - get_address(get_allocation(array))


def get_steps(array: np.ndarray) -> list[int]:
    """Return the strides in elements, with 0 for a dimension of size 1."""
    pairs = zip(array.shape, array.strides, strict=True)
    return [stride // array.itemsize if size > 1 else 0 for size, stride in pairs]


def unravel_index(index: Value, counts: Sequence[int]) -> list[Value]:
    """Return the coordinates in a grid, whose last axis varies fastest."""
    coordinates: list[Value] = []
    for count in reversed(counts[1:]):
        coordinates.insert(0, index % count)
        index = index // count
    return [index, *coordinates] if counts else []


class Scope:
    """What an operation needs to emit its code."""

    thread: Value

    def __init__(self, builder: BlockBuilder, locate: Callable[[np.ndarray], Pointer]) -> None:
        self.builder, self.locate = builder, locate
        self.variables: dict[Counter | Variable, Value] = {
            Counter.BATCH_OFFSET: builder.to_index(0)
        }
        self._first_thread = 0

    @contextmanager
    def emit_interval(self) -> Iterator[None]:
        with self.builder.emit_interval() as self.thread:
            self._first_thread = 0
            yield

    @contextmanager
    def emit_tasks(self, task_count: int) -> Iterator[Value]:
        """Divide tasks among the threads. They start at the warp after the previous operation's."""
        builder, thread_count = self.builder, self.builder.thread_count
        first_task = (self.thread - self._first_thread) & (thread_count - 1)
        self._first_thread += WARP_SIZE * math.ceil(task_count / WARP_SIZE)
        may_unroll = task_count <= _MAX_UNROLLED_TASKS * thread_count
        with builder.emit_range(0, task_count, thread_count, may_unroll=may_unroll) as loop:
            task = first_task + loop.index
            with builder.emit_guard(task < task_count if task_count % thread_count else None):
                yield task

    def count_chunk_rows(self) -> Value:
        """Return the rows from the current chunk on. A chunk's other columns hold any values."""
        return self.variables[ROW_COUNT] - self.variables[Counter.BATCH_OFFSET]

    def load_scalar(self, operand: BlockInput) -> Value:
        if isinstance(operand, Counter | Variable):
            return self.variables[operand]
        if isinstance(operand, np.generic):
            return self.builder.create_constant(operand.item(), ELEMENT_TYPES[operand.dtype])
        if isinstance(operand, PerStepInput):
            step = ir.clamp_max(self.variables[Counter.STEP_IN_CALL], len(operand.series) - 1)
            return (self.locate(operand.series) + step).load()
        assert isinstance(operand, np.ndarray)
        return self.locate(operand).load()

    def accumulate(
        self, flag: Accumulate, value: Value, combine_with_old: Callable[[Value], Value]
    ) -> Value:
        """Return `combine_with_old(value)` where `flag` is set, and otherwise `value`."""
        if isinstance(flag, Counter):
            return ir.where(self.variables[flag] > 0, combine_with_old(value), value)
        return combine_with_old(value) if flag else value


class ArrayAccess:
    """The elements of an array at one point of a loop nest, `lanes` of them along the last loop."""

    def __init__(
        self, scope: Scope, array: np.ndarray, coordinates: Sequence[Value | None], lanes: int
    ) -> None:
        self._array, self._lanes, steps = array, lanes, get_steps(array)
        rank, self._pointer = len(coordinates), scope.locate(array)
        for coordinate, step in zip(coordinates, steps, strict=False):
            if coordinate is not None and step:
                self._pointer += coordinate * step
        self._lane_step = steps[rank - 1] if rank else 0
        self._indexed_axes = list(zip(array.shape[rank:], steps[rank:], strict=True))
        offsets = get_byte_offset(array), *(step * array.itemsize for step in steps[: rank - 1])
        is_aligned = all(offset % VECTOR_BYTES == 0 for offset in offsets)
        self._is_vector = lanes > 1 and self._lane_step == 1 and is_aligned

    def _locate_lane(self, lane: int, indices: Sequence[Value]) -> Pointer:
        pointer = self._pointer
        for index, (size, step) in zip(indices, self._indexed_axes, strict=True):
            pointer += ir.clamp_max(ir.clamp_min(index.extract_lane(lane), 0), size - 1) * step
        return pointer + lane * self._lane_step

    def load(self, *indices: Value) -> Value:
        if not indices and self._is_vector:
            return replace(self._pointer, alignment=VECTOR_BYTES).load(self._lanes)
        if not indices and not self._lane_step:
            return self._pointer.load().broadcast(self._lanes)
        return ir.concatenate_vectors(
            [self._locate_lane(lane, indices).load() for lane in range(self._lanes)]
        )

    def store(self, value: Value, *indices: Value) -> None:
        if not indices and self._is_vector:
            replace(self._pointer, alignment=VECTOR_BYTES).store(value)
            return
        for lane in range(self._lanes):
            self._locate_lane(lane, indices).store(value.extract_lane(lane))
