"""A sum of products, of which each warp computes tiles."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adaptnet.compiler.codegen import llvm_ir as ir
from adaptnet.compiler.codegen.kernels.elementwise import KernelBody
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES, INT32, Pointer, Value
from adaptnet.compiler.gpu.builder import WARP_SIZE, FragmentLoader
from adaptnet.compiler.gpu.operands import Scope, get_steps, unravel_index
from adaptnet.compiler.graph import Symbol
from adaptnet.compiler.runtime.program import INNER_AXIS, ROW_AXIS, Accumulate

_FRAGMENT_SIZE = 8  # along each axis
_TILE_SHAPES = [(16, 8), (16, 16), (32, 8), (16, 32), (32, 16), (32, 32)]
_MAX_ACCUMULATOR_BYTES = 128  # in a thread
_MAX_UNROLLED_SUMS = 8  # A larger tile hides its own latencies, and would spill.
_SCHEDULER_COUNT = 4  # A multiprocessor issues instructions for this many warps at a time.
_LONE_WARP_SLOWDOWN = 2.5  # with no other warp to hide its latencies


class _Position(NamedTuple):
    """The index `base + offset` along an axis of `size`. `base` never exceeds `max_base`."""

    base: Value
    offset: int
    max_base: int
    size: int

    def test_bounds(self) -> Value | None:
        """Return whether it is in range, or None if it always is."""
        return self.base + self.offset < self.size if self.may_overflow else None

    def clamp(self) -> "_Position":
        if not self.may_overflow:
            return self
        return _Position(ir.clamp_max(self.base + self.offset, self.size - 1), 0, 0, self.size)

    @property
    def may_overflow(self) -> bool:
        return self.max_base + self.offset >= self.size


def _locate(pointer: Pointer, positions: Sequence[_Position], steps: Sequence[int]) -> Pointer:
    """The constant is added last, so that it becomes a part of the load."""
    for position, step in zip(positions, steps, strict=True):
        pointer += position.base * step if step else 0
    return pointer + sum(x.offset * step for x, step in zip(positions, steps, strict=True))


def _conjoin(conditions: Sequence[Value | None]) -> Value | None:
    present = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, present) if present else None


@dataclass(eq=False)
class Contraction:
    """The fields are as in `Program.emit_contraction`. There is at least one `ROW_AXIS`."""

    arrays: list[np.ndarray]
    kinds: list[int]
    sizes: list[int]  # A `Symbol` is a chunk's capacity, of which the first rows are valid.
    accumulate: Accumulate
    epilogue: KernelBody | None

    def __post_init__(self) -> None:
        sizes, self._steps = self.sizes, [*map(get_steps, self.arrays)]
        order = sorted(range(len(self.kinds)), key=lambda i: (type(sizes[i]) is Symbol, sizes[i]))
        *self._outer_inner_axes, self._inner_axis = (
            i for i in order if self.kinds[i] == INNER_AXIS
        )
        self._row_axis = [i for i in order if self.kinds[i] == ROW_AXIS][-1]
        self._outer_axes = [i for i in order if self.kinds[i] != INNER_AXIS and i != self._row_axis]

    @property
    def reads(self) -> list[np.ndarray]:
        return [*self.arrays[:2], *self.arrays[3:]]

    @property
    def writes(self) -> list[np.ndarray]:
        return self.arrays[2:3]

    @property
    def element_count(self) -> int:
        """The elementwise operations that take about as long."""
        return math.prod(self.sizes) // 32 + 1

    def _count_tiles(self, tile: tuple[int, int]) -> list[int]:
        sizes = self.sizes[self._row_axis], self.sizes[-1]
        counts = (math.ceil(size / length) for size, length in zip(sizes, tile, strict=True))
        return [*(self.sizes[axis] for axis in self._outer_axes), *counts]

    def _select_tile(self, warp_count: int) -> tuple[int, int]:
        def estimate_cycles(tile: tuple[int, int]) -> float:
            task_count, product_count = math.prod(self._count_tiles(tile)), math.prod(tile) / 128
            cycles = max(sum(tile) + 7 * product_count + 4, 20 * product_count)
            rounds = math.ceil(task_count / warp_count) * _LONE_WARP_SLOWDOWN
            return cycles * max(rounds, math.ceil(task_count / _SCHEDULER_COUNT))

        max_size = WARP_SIZE * _MAX_ACCUMULATOR_BYTES // self.arrays[2].itemsize
        return min((x for x in _TILE_SHAPES if math.prod(x) <= max_size), key=estimate_cycles)

    def emit(self, scope: Scope) -> None:
        tile = self._select_tile(scope.builder.thread_count // WARP_SIZE)
        counts = self._count_tiles(tile)
        with scope.emit_tasks(WARP_SIZE * math.prod(counts)) as task:
            *outer, row, column = unravel_index(task // WARP_SIZE, counts)
            pointers = self._offset_pointers(
                [*map(scope.locate, self.arrays)], self._outer_axes, outer
            )
            rows, columns = (
                _TileAxis(index * length, length, self.sizes[axis])
                for index, length, axis in ((row, tile[0], self._row_axis), (column, tile[1], -1))
            )
            lane = task % WARP_SIZE
            sums = self._emit_sums(scope, pointers, rows, columns, lane)
            self._emit_stores(
                scope,
                pointers,
                rows.list_positions(lane >> 2, 8),
                columns.list_positions(lane & 3, 4),
                sums,
            )

    def _offset_pointers(
        self, pointers: list[Pointer], axes: list[int], coordinates: list[Value]
    ) -> list[Pointer]:
        for axis, index in zip(axes, coordinates, strict=True):
            pairs = zip(pointers, self._steps, strict=True)
            pointers = [x + index * steps[axis] if steps[axis] else x for x, steps in pairs]
        return pointers

    def _emit_sums(
        self,
        scope: Scope,
        pointers: list[Pointer],
        rows: "_TileAxis",
        columns: "_TileAxis",
        lane: Value,
    ) -> list[Value]:
        builder, depth = scope.builder, self.sizes[self._inner_axis]
        zero = builder.create_constant(0, ELEMENT_TYPES[self.arrays[2].dtype])
        outer_counts = [self.sizes[axis] for axis in self._outer_inner_axes]
        # Each range of the inner axis has its start, its end, and the end of its valid elements.
        ranges: list[tuple[int, Value | int, Value | int | None]]
        if type(depth) is Symbol:
            stop = ir.clamp_max(scope.count_chunk_rows(), depth)
            ranges = [(0, stop, stop)]
        else:
            stop_of_whole = depth - depth % _FRAGMENT_SIZE
            ranges = [(0, stop_of_whole, None)] * bool(stop_of_whole)
            ranges += [(stop_of_whole, depth, depth)] * (stop_of_whole < depth)
        sums = [zero] * (rows.length * columns.length // WARP_SIZE)
        may_unroll = len(sums) <= _MAX_UNROLLED_SUMS
        with builder.emit_range(0, math.prod(outer_counts), carried=sums) as outer:
            coordinates = unravel_index(outer.index, outer_counts)
            left, right, *_ = self._offset_pointers(pointers, self._outer_inner_axes, coordinates)
            for start, end, limit in ranges:
                with builder.emit_range(
                    start, end, _FRAGMENT_SIZE, outer.carried_values, may_unroll
                ) as loop:
                    loaders = (
                        self._create_loader(left, 0, rows, loop.index, limit),
                        self._create_loader(right, 1, columns, loop.index, limit),
                    )
                    loop.carried_values = builder.multiply_fragments(
                        *loaders, lane, loop.carried_values
                    )
                outer.carried_values = loop.carried_values
        return outer.carried_values

    def _create_loader(
        self,
        pointer: Pointer,
        factor: int,
        axis: "_TileAxis",
        start: Value,
        limit: Value | int | None,
    ) -> FragmentLoader:
        """Lanes may take a fragment's elements in any order. These orders avoid bank conflicts."""
        steps, depth = self._steps[factor], self.sizes[self._inner_axis]
        strides = steps[-1 if factor else self._row_axis], steps[self._inner_axis]
        is_paired = all(steps[self._inner_axis] != 1 for steps in self._steps[:2])
        is_inside = limit is None or depth % _FRAGMENT_SIZE == 0

        def load_fragments(group: Value, position: Value) -> list[list[Value]]:
            if factor:  # A lane's two results are then 4 columns apart.
                group = (group >> 1) + (group & 1) * 4
            first = start + (position * 2 if is_paired else position)
            inner = [
                _Position(first, offset, 0 if is_inside else depth, depth)
                for offset in (0, 1 if is_paired else 4)
            ]
            fragments = []
            for outer in axis.list_positions(group, _FRAGMENT_SIZE):
                values = [
                    _locate(pointer, (outer.clamp(), k.clamp()), strides).load() for k in inner
                ]
                if limit is not None:
                    pairs = zip(inner, values, strict=True)
                    values = [ir.where(first + k.offset < limit, x, 0) for k, x in pairs]
                fragments.append(values)
            return fragments

        return load_fragments

    def _emit_stores(
        self,
        scope: Scope,
        pointers: list[Pointer],
        rows: list[_Position],
        columns: list[_Position],
        sums: list[Value],
    ) -> None:
        """All loads come first, since the output may be one of the epilogue's inputs."""
        builder, points = scope.builder, list(itertools.product(rows, columns))
        loaded: dict[tuple[int, ...], Value] = {}

        def locate(index: int, point: Sequence[_Position]) -> Pointer:
            steps = self._steps[index]
            return _locate(pointers[index], point, (steps[self._row_axis], steps[-1]))

        def load(index: int, point: Sequence[_Position]) -> Value:
            steps = self._steps[index][self._row_axis], self._steps[index][-1]
            varying = [x if step else None for x, step in zip(point, steps, strict=True)]
            if (key := (index, *(x.offset if x else -1 for x in varying))) not in loaded:
                zero = builder.create_constant(0, pointers[index].element_type)
                is_inside = _conjoin([x.test_bounds() for x in varying if x])
                with builder.emit_guard(is_inside, [zero]) as values:
                    values[0] = locate(index, point).load()
                loaded[key] = values[0]
            return loaded[key]

        results = []
        for point, total in zip(points, sums, strict=True):
            total = scope.accumulate(self.accumulate, total, lambda x, p=point: load(2, p) + x)  # type: ignore[misc]
            if self.epilogue:
                extras = [load(index, point) for index in range(3, len(self.arrays))]
                (total,) = self.epilogue.emit([total, *extras], builder.create_constant(0, INT32))
            results.append(total)
        for point, result in zip(points, results, strict=True):
            with builder.emit_guard(_conjoin([x.test_bounds() for x in point])):
                locate(2, point).store(result)


class _TileAxis(NamedTuple):
    start: Value
    length: int
    size: int  # of the whole axis

    def list_positions(self, lane_offset: Value, spacing: int) -> list[_Position]:
        """Return a lane's indices in the tile. `lane_offset` is below `spacing`."""
        max_base = (self.size - 1) // self.length * self.length + spacing - 1
        base = self.start + lane_offset
        return [_Position(base, i, max_base, self.size) for i in range(0, self.length, spacing)]
