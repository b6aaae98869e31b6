"""Binds a schedule to sizes and memory, and appends its kernel calls to programs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from adaptnet.compiler.graph import BATCH, BOOL, INT, IndexedAxis, Node, View, resolve_shape
from adaptnet.compiler.passes.chunking import Phase
from adaptnet.compiler.passes.memory_planning import get_first_update
from adaptnet.compiler.runtime.program import (
    BATCH_AXIS,
    INNER_AXIS,
    ROW_AXIS,
    Accumulate,
    Input,
    Operand,
    Program,
    check_precondition,
)
from adaptnet.compiler.runtime.workspace import Workspace, get_address, get_allocation
from adaptnet.compiler.schedule import Load, Schedule, Step

_CHUNK_ALIGNMENT = 32  # in rows; a multiple of every vector width


class _Location(NamedTuple):
    """A node's memory. Offsets and strides are in bytes."""

    allocation: np.ndarray  # NumPy checks that each operand lies within it.
    dtype: np.dtype
    offset: int
    strides: Sequence[int]

    @classmethod
    def from_array(cls, array: np.ndarray, dims: Sequence[int]) -> "_Location":
        allocation = get_allocation(array)
        offset = get_address(array) - get_address(allocation)
        return cls(allocation, array.dtype, offset, [array.strides[dim] for dim in dims])


def get_storage_dtype(dtype: str) -> np.dtype:
    return np.dtype(INT if dtype == BOOL else dtype)


def select_chunk_size(schedule: Schedule, row_count: int, max_size: int) -> int:
    """Return the rows to process at a time, so that the chunks are about equal."""
    if not schedule.is_chunkable or row_count <= max_size:
        return row_count
    size = row_count / math.ceil(row_count / max_size)
    return min(_CHUNK_ALIGNMENT * math.ceil(size / _CHUNK_ALIGNMENT), max_size)


class ScheduleEmitter:
    def __init__(
        self,
        workspace: Workspace,
        schedule: Schedule,
        arrays: Mapping[str, np.ndarray],
        sizes: Mapping[str, int],
        chunk_size: int | None = None,
    ) -> None:
        """Bind the schedule's inputs and outputs, and reserve its intermediate results.

        Those share their memory with every other emitter of the `workspace`.

        Args:
            arrays: By name, with the layouts of `Workspace.allocate_tensor`. Along the batch, an
                array holds one chunk.
            sizes: Of the symbols. The batch's is that of all chunks together.
            chunk_size: From `select_chunk_size`. By default the whole batch.
        """
        self._workspace, self._schedule, self._arrays = workspace, schedule, arrays
        self._sizes, self._chunk_size = sizes, chunk_size or sizes.get(BATCH, 1)
        self._phase_programs: dict[tuple[Phase, int, Accumulate], Program] = {}
        self._locations: dict[Node, _Location] = {}
        self._buffers: dict[int, np.ndarray] = {}
        self._buffer_counts: dict[int, int] = {}  # by size in bytes

    def emit[P: Program](
        self,
        program: P,
        row_count: int = 1,
        load_rows: Callable[[P, int], None] | None = None,
    ) -> None:
        """Append the whole schedule.

        Args:
            row_count: Of all chunks. It may differ from the batch's size in `sizes`, under
                `Schedule.can_resize_batch`.
            load_rows: Appends the calls that fill the arrays with the next chunk, of the given
                size. Without it, there must be one chunk.
        """

        def emit_chunk(chunk: P, size: int, accumulate: Accumulate) -> None:
            if load_rows and self._schedule.has_batch:
                load_rows(chunk, size)
            self.emit_phase(chunk, Phase.ROWS, size, accumulate)

        if load_rows and not self._schedule.has_batch:  # The prologue reads its one row.
            load_rows(program, row_count)
        self.emit_phase(program, Phase.PROLOGUE)
        if load_rows:
            program.emit_chunks(row_count, self._chunk_size, emit_chunk)
        else:
            emit_chunk(program, row_count, False)
        self.emit_phase(program, Phase.EPILOGUE)

    def emit_phase(
        self, program: Program, phase: Phase, row_count: int = 1, accumulate: Accumulate = False
    ) -> None:
        """Append one phase's calls. With `accumulate`, the chunk is not the batch's first."""
        if (key := (phase, row_count, accumulate)) not in self._phase_programs:
            calls, sizes = program.create_empty(), {**self._sizes, BATCH: row_count}
            for step in self._schedule.steps:
                if step.phase is phase:
                    emit_step = self._emit_matmul if step.factors else self._emit_loops
                    emit_step(calls, step, resolve_shape(step.space, sizes), accumulate)
            self._phase_programs[key] = calls
        program.extend(self._phase_programs[key])

    def _locate(self, node: Node) -> _Location:
        if (location := self._locations.get(node)) is None:
            location = self._locations[node] = self._create_location(get_first_update(node))
        return location

    def _create_location(self, node: Node) -> _Location:
        workspace, schedule = self._workspace, self._schedule
        shape = resolve_shape(node.shape, {**self._sizes, BATCH: self._chunk_size})
        dtype, lane_axis = get_storage_dtype(node.dtype), schedule.layout.memory_axes[node]
        if node in schedule.bindings:
            name, dims = schedule.bindings[node]
            array = self._arrays[name]
            is_large_enough = all(array.shape[dim] >= n for dim, n in zip(dims, shape, strict=True))
            check_precondition(is_large_enough and array.dtype == dtype, f"{name} of {shape}")
            return _Location.from_array(array, dims)
        if node.op == "array":
            array = workspace.allocate_tensor(shape, lane_axis, dtype)
            array[...] = node.attribute
            return _Location.from_array(array, range(len(shape)))
        strides, byte_count = workspace.compute_strides(shape, lane_axis, dtype)
        if (index := schedule.buffers[node]) not in self._buffers:
            count = self._buffer_counts[byte_count] = self._buffer_counts.get(byte_count, 0) + 1
            self._buffers[index] = workspace.get_scratch_bytes((byte_count, count), byte_count)
        return _Location(self._buffers[index], dtype, 0, strides)

    def _create_array(
        self,
        view: View,
        sizes: Sequence[int],
        is_vectorized: bool,
        indexed_axes: Sequence[IndexedAxis] = (),
    ) -> np.ndarray:
        """Return the elements of `view`, with contiguous lanes padded to whole vectors."""
        allocation, dtype, offset, node_strides = self._locate(view.node)
        shape = [size if axis else 1 for size, axis in zip(sizes, view.axes, strict=True)]
        strides = [node_strides[axis[0]] * axis[1] if axis else 0 for axis in view.axes]
        if is_vectorized and strides[-1] == dtype.itemsize:
            shape[-1] = self._workspace.pad_to_vectors(shape[-1])
        for axis, step, size in indexed_axes:
            shape.append(size)
            strides.append(node_strides[axis] * step)
        offset += math.sumprod(view.offsets, node_strides)  # type: ignore[assignment]
        return np.ndarray(shape, dtype, allocation, offset, strides)

    def _create_input(self, load: Load, sizes: Sequence[int], is_vectorized: bool) -> Input:
        node = load.view.node
        if node.op == "constant":
            return get_storage_dtype(node.dtype).type(node.attribute)
        if node.op == "count":
            return np.dtype(node.dtype).type(math.prod(resolve_shape(node.attribute, self._sizes)))
        array = self._create_array(load.view, sizes, is_vectorized, load.indexed_axes)
        if load.indexed_axes:
            return Operand(array, has_lane_indices=load.has_lane_indices)
        return array if any(load.view.axes) else array.reshape(())

    def _emit_loops(
        self, program: Program, step: Step, sizes: list[int], accumulate: Accumulate
    ) -> None:
        # A store to a part of a row must not spill into the rest of it.
        is_vectorized = step.is_vectorized and (
            sizes[-1] % self._workspace.lane_count == 0
            or all(
                step.space[-1] == store.view.node.shape[axis[0]]
                for store in step.stores
                if (axis := store.view.axes[-1])
            )
        )
        outputs = [
            Operand(
                self._create_array(store.view, sizes, is_vectorized, store.indexed_axes),
                store.reduction,
                store.view.node.op == "update" or (store.spans_chunks and accumulate),
            )
            for store in step.stores
        ]
        inputs = [self._create_input(load, sizes, is_vectorized) for load in step.loads]
        assert step.body
        program.emit_elementwise(step.body, inputs, outputs, sizes, is_vectorized)

    def _emit_matmul(
        self, program: Program, step: Step, sizes: list[int], accumulate: Accumulate
    ) -> None:
        (store,) = step.stores
        left, right = sorted(step.factors, key=lambda view: view.axes[-1] is not None)
        arrays = [self._create_array(view, sizes, True) for view in (left, right, store.view)]
        for load in step.loads:
            array = np.asarray(self._create_input(load, sizes, True))
            arrays.append(array if array.ndim else array.reshape([1] * len(sizes)))
        kinds = [
            INNER_AXIS if not target else BATCH_AXIS if right_axis else ROW_AXIS
            for target, right_axis in zip(store.view.axes[:-1], right.axes, strict=False)
        ]
        program.emit_contraction(arrays, kinds, sizes, store.spans_chunks and accumulate, step.body)
