"""Appends matmuls to a program, sharded across threads, blocked for caches and tiled."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from adaptnet.compiler.codegen.expressions import create_kernel_body
from adaptnet.compiler.codegen.kernels import matmul
from adaptnet.compiler.codegen.kernels.elementwise import Access, KernelBody, OperandSpec
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES
from adaptnet.compiler.cpu.call_list import CallList
from adaptnet.compiler.cpu.elementwise import emit_elementwise
from adaptnet.compiler.cpu.operations import emit_transpose
from adaptnet.compiler.runtime.program import Body, check_precondition, copy_value

_ALL = slice(None)
_MIN_FLOPS_PER_THREAD = 2e5
# The depth is the size of the inner dimension. At about `_BLOCK_DEPTH`, a tile's panels of both
# matrices stay in the L1 cache, and `_MAX_BLOCK_ROWS` rows of the left one stay in L2. A slightly
# greater depth does not justify a second pass.
_BLOCK_DEPTH, _MAX_UNBLOCKED_DEPTH, _MAX_BLOCK_ROWS = 104, 136, 192
_PANEL_VECTORS = 8
# Wider tiles overflow the L1 cache. But with few rows, only wide tiles saturate the core.
_MAX_TILE_VECTORS, _MAX_SKINNY_TILE_VECTORS, _MAX_SKINNY_ROWS = 4, 8, 2
_FMA_LATENCY_CYCLES = 4  # Each cycle issues two fused multiply-adds and two loads.


@dataclass(frozen=True)
class TileGrid:
    """A rectangle of equal tiles. Columns are counted in vectors."""

    row_offset: int
    rows_per_tile: int
    row_tile_count: int
    vector_offset: int
    vectors_per_tile: int
    column_tile_count: int

    @property
    def estimated_cycles(self) -> float:
        """For each unit of depth. The last term breaks ties in favor of fewer, larger tiles."""
        products = self.rows_per_tile * self.vectors_per_tile
        loads = self.rows_per_tile + self.vectors_per_tile
        per_tile = max(products / 2, loads / 2, _FMA_LATENCY_CYCLES) + (loads + 4) / 50
        return self.row_tile_count * self.column_tile_count * per_tile


def _partition_evenly(total: int, max_size: int) -> Iterator[tuple[int, int, int]]:
    """Split `total` into the fewest near-equal parts. Yield (offset, size, count) for each size."""
    part_count = math.ceil(total / max_size)
    size, larger_count = divmod(total, part_count)
    if larger_count:
        yield 0, size + 1, larger_count
    yield larger_count * (size + 1), size, part_count - larger_count


@functools.lru_cache(maxsize=4096)
def select_tile_grids(row_count: int, vector_count: int, register_count: int) -> list[TileGrid]:
    """Return the tiling of an output that has the fewest estimated cycles."""

    def create_grids(max_vectors: int) -> Iterator[TileGrid]:
        for offset, vectors, count in _partition_evenly(vector_count, max_vectors):
            max_rows = matmul.compute_max_tile_rows(vectors, register_count)
            for rows in _partition_evenly(row_count, max_rows):
                yield TileGrid(*rows, offset, vectors, count)

    limit = _MAX_SKINNY_TILE_VECTORS if row_count <= _MAX_SKINNY_ROWS else _MAX_TILE_VECTORS
    candidates = [list(create_grids(max_vectors)) for max_vectors in range(1, limit + 1)]
    return min(candidates, key=lambda grids: sum(grid.estimated_cycles for grid in grids))


def _split_into_blocks(size: int, max_size: int, alignment: int = 1) -> list[slice]:
    step = alignment * math.ceil(size / math.ceil(size / max_size) / alignment)
    return [slice(*pair) for pair in pairwise([*range(0, size, step), size])]


def emit_matmul(
    program: CallList,
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    accumulate: bool = False,
    epilogue: Body | None = None,
    epilogue_inputs: Sequence[np.ndarray] = (),
) -> None:
    """Append out = epilogue(left @ right, *epilogue_inputs) to `program`.

    Args:
        program: The program to extend.
        left: It may have any strides.
        right: If its rows are contiguous, they are padded like those of `out`. Otherwise each panel
            of it is copied, and then used while it is in the cache.
        out: Its rows are contiguous, and padded to whole vectors.
        accumulate: Whether the product is added to `out`, before the epilogue.
        epilogue: A body, as in `emit_elementwise`.
        epilogue_inputs: These broadcast with `out`, and may alias it.
    """
    workspace, (row_count, column_count), depth = program.workspace, out.shape, len(right)
    check_precondition(
        left.shape == (row_count, depth) and depth, f"a left factor of {depth} columns"
    )
    check_precondition(workspace.pad_to_vectors(right.shape[1]) == column_count, "equal columns")
    check_precondition(left.dtype == right.dtype == out.dtype == workspace.dtype, "one dtype")
    for x in epilogue_inputs:
        check_precondition(
            len(x) in (1, row_count) and x.shape[1] in (1, column_count), "a broadcast"
        )
    target = _Target(out, accumulate, epilogue and create_kernel_body(epilogue), epilogue_inputs)
    if right.shape[1] == column_count and right.strides[1] == right.itemsize:
        by_rows = row_count >= 2 * matmul.MAX_TILE_ROWS * program.thread_count
        emit_shard, column_alignment = _emit_blocks, 2 * workspace.lane_count
    else:
        by_rows = column_count < 2 * workspace.lane_count * program.thread_count
        emit_shard, column_alignment = _emit_panels, workspace.lane_count
    size, alignment = (row_count, 4) if by_rows else (column_count, column_alignment)
    max_threads = int(2 * out.size * depth / _MIN_FLOPS_PER_THREAD)
    for thread, shard in program.shard(size, max_threads, alignment):
        rows, columns = (shard, _ALL) if by_rows else (_ALL, shard)
        emit_shard(program, thread, left[rows], right[:, columns], target.select(rows, columns))


class _Target(NamedTuple):
    """The output of a matmul, and what is done to it."""

    out: np.ndarray
    accumulate: bool
    epilogue: KernelBody | None = None
    epilogue_inputs: Sequence[np.ndarray] = ()

    def select(self, rows: slice, columns: slice) -> "_Target":
        inputs = [
            x[rows if len(x) > 1 else _ALL, columns if x.shape[1] > 1 else _ALL]
            for x in self.epilogue_inputs
        ]
        return _Target(self.out[rows, columns], self.accumulate, self.epilogue, inputs)


def _emit_panels(
    program: CallList, thread: int, left: np.ndarray, right: np.ndarray, target: _Target
) -> None:
    workspace, lanes = program.workspace, program.workspace.lane_count
    for panel in _split_into_blocks(target.out.shape[1], _PANEL_VECTORS * lanes, lanes):
        source = right[:, panel]
        packed = workspace.get_scratch_matrix(("panel", thread), *source.shape)
        with program.restrict_to_thread(thread):
            if source.strides[0] == source.itemsize:
                emit_transpose(program, source.T, packed)
            else:
                emit_elementwise(program, copy_value, [source], [packed], source.shape)
        _emit_blocks(program, thread, left, packed, target.select(_ALL, panel))


def _emit_blocks(
    program: CallList, thread: int, left: np.ndarray, right: np.ndarray, target: _Target
) -> None:
    depth = len(right)
    block_depth = _BLOCK_DEPTH if depth > _MAX_UNBLOCKED_DEPTH else depth
    *inner_blocks, last = _split_into_blocks(depth, block_depth)
    may_alias = any(x.shape == target.out.shape for x in target.epilogue_inputs)
    for rows in _split_into_blocks(len(left), _MAX_BLOCK_ROWS, alignment=12):
        block = target.select(rows, _ALL)
        partial_sums, addend = block.out, block.out if target.accumulate else None
        if may_alias and inner_blocks:
            partial_sums = program.workspace.get_scratch_matrix(("sums", thread), *block.out.shape)
        for inner in inner_blocks:
            partial = _Target(partial_sums, accumulate=False)
            _emit_tiles(program, thread, left[rows, inner], right[inner], addend, partial)
            addend = partial_sums
        _emit_tiles(program, thread, left[rows, last], right[last], addend, block)


def _emit_tiles(
    program: CallList,
    thread: int,
    left: np.ndarray,
    right: np.ndarray,
    addend: np.ndarray | None,
    target: _Target,
) -> None:
    workspace, out = program.workspace, target.out
    specs = tuple(
        OperandSpec(Access.VECTOR if x.shape[1] > 1 else Access.ROW, ELEMENT_TYPES[x.dtype])
        for x in target.epilogue_inputs
    )
    matrices = [out, *([] if addend is None else [addend]), *target.epilogue_inputs]
    bound = [(*program.bind_matrix(x), x) for x in matrices]
    left_address, (right_address, right_stride) = (
        program.bind_pointer(left),
        program.bind_matrix(right),
    )
    options, vector_count = (
        (addend is not None, target.epilogue, specs),
        program.count_vectors(out.shape[1]),
    )
    for grid in select_tile_grids(len(out), vector_count, workspace.compiler.target.register_count):
        tile = grid.rows_per_tile, grid.vectors_per_tile
        row, column = grid.row_offset, grid.vector_offset * workspace.lane_count
        arguments = [grid.row_tile_count, grid.column_tile_count, len(right)]
        arguments += (
            left_address + row * left.strides[0],
            *(x // left.itemsize for x in left.strides),
        )
        arguments += (right_address + column * right.itemsize, right_stride)
        for address, stride, matrix in bound:
            stride *= len(matrix) > 1
            arguments += (
                address + (row * stride + column * (matrix.shape[1] > 1)) * matrix.itemsize,
                stride,
            )
        kernel = matmul.TiledMatmulKernel(workspace.element_type, tile[0], tile[1], *options)
        program.emit_call(thread, kernel, *arguments)
