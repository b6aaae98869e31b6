"""Appends gathers, shuffles and copies to a program."""

import functools

import numpy as np

from adaptnet.compiler import hashing
from adaptnet.compiler.codegen.kernels.control import CopyToSlotKernel
from adaptnet.compiler.codegen.kernels.gather import GatherTransposeKernel, ShuffleRowsKernel
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES
from adaptnet.compiler.cpu.call_list import CallList
from adaptnet.compiler.cpu.elementwise import MIN_ELEMENTS_PER_THREAD
from adaptnet.compiler.runtime.program import check_precondition


class RowIndices:
    """Row indices that are validated to lie below `upper_bound`."""

    def __init__(self, indices: np.ndarray, upper_bound: int) -> None:
        check_precondition(indices.dtype == np.int32 and indices.ndim == 1, "int32 row indices")
        is_in_range = indices.min() >= 0 and indices.max() < upper_bound
        check_precondition(is_in_range, f"row indices below {upper_bound}")
        self.indices, self.upper_bound = np.ascontiguousarray(indices), upper_bound


def emit_gather(program: CallList, table: np.ndarray, rows: RowIndices, out: np.ndarray) -> None:
    """Append out[:, i] = table[rows[Counter.ROW + i]]."""
    workspace, (width, column_count) = program.workspace, out.shape
    max_first_row = len(rows.indices) - column_count
    check_precondition(rows.upper_bound <= len(table), "row indices within the table")
    check_precondition(width == table.shape[1], "an output row for each of the table's columns")
    check_precondition(table.dtype == out.dtype == workspace.dtype, "operands of one dtype")
    check_precondition(max_first_row >= 0, "a row index for each output column")
    kernel = GatherTransposeKernel.from_width(workspace.element_type, width)
    max_threads = out.size // MIN_ELEMENTS_PER_THREAD
    for thread, shard in program.shard(column_count, max_threads, workspace.shard_alignment):
        sizes = program.count_vectors(shard.stop - shard.start), width
        matrices = *program.bind_matrix(table), *program.bind_matrix(out[:, shard])
        indices = program.bind_pointer(rows.indices[shard.start :])
        program.emit_call(thread, kernel, *sizes, *matrices, indices, max_first_row)


def emit_transpose(program: CallList, source: np.ndarray, out: np.ndarray) -> None:
    """Append out = sourceᵀ. The padding of `out` repeats the last row."""
    check_precondition(out.shape[1] == program.workspace.pad_to_vectors(len(source)), "equal sizes")
    emit_gather(program, source, get_row_range(len(source), out.shape[1]), out)


@functools.lru_cache(maxsize=256)
def get_row_range(row_count: int, padded_count: int) -> RowIndices:
    return RowIndices(np.minimum(np.arange(padded_count, dtype=np.int32), row_count - 1), row_count)


def emit_shuffle(program: CallList, order: RowIndices, out: RowIndices) -> None:
    """Append a call that fills `out` with `order`, permuted for the epoch `Counter.EPOCH`."""
    row_count = len(order.indices)
    check_precondition(row_count < len(out.indices), "a spare element after the shuffled rows")
    check_precondition(order.upper_bound <= out.upper_bound, "rows within the output's bound")
    for thread, _ in program.shard(1, max_threads=1):
        sizes = row_count, hashing.get_shuffle_bit_count(row_count)
        pointers = program.bind_pointer(order.indices), program.bind_pointer(out.indices)
        program.emit_call(thread, ShuffleRowsKernel(), *sizes, *pointers)


def emit_copy_to_slot(program: CallList, source: np.ndarray, slots: np.ndarray) -> None:
    """Append slots[Counter.SLOT] = source."""
    is_compatible = source.shape == slots.shape[1:] and source.dtype == slots.dtype
    check_precondition(is_compatible, "slots of the source's shape and dtype")
    kernel = CopyToSlotKernel(ELEMENT_TYPES[source.dtype])
    lanes = program.workspace.compiler.target.get_lane_count(kernel.element_type)
    check_precondition(len(source) % lanes == 0, "a source of whole vectors")
    for thread, shard in program.shard(len(source), len(source) // MIN_ELEMENTS_PER_THREAD, lanes):
        start, _ = program.bind_matrix(source[None, shard])
        vector_count, matrix = len(source[shard]) // lanes, program.bind_matrix(slots[:, shard])
        program.emit_call(thread, kernel, start, vector_count, *matrix, len(slots) - 1)
