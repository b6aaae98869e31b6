"""An elementwise function over a nest of loops, whose results a thread block stores or reduces.

A task owns some elements of each output, and runs the loops that are reduced into them. So no two
threads write one address, and the order of every sum is fixed.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adaptnet.compiler.codegen import llvm_ir as ir
from adaptnet.compiler.codegen.kernels.elementwise import (
    REDUCTIONS,
    KernelBody,
    create_identity,
    reduce_lanes,
)
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES, INT32, Value
from adaptnet.compiler.gpu.builder import WARP_SIZE, LaneGroup
from adaptnet.compiler.gpu.operands import (
    ArrayAccess,
    BlockInput,
    LoopIndex,
    Scope,
    get_array,
    get_steps,
    unravel_index,
)
from adaptnet.compiler.graph import Symbol
from adaptnet.compiler.runtime.program import Operand, PerStepInput, check_precondition

_VECTOR_LANES = 4
_CONFLICT_FREE_LANES = 8  # Shared memory serves this many adjacent vectors at a time.


@dataclass(eq=False)
class LoopNest:
    body: KernelBody
    inputs: Sequence[BlockInput]
    outputs: Sequence[Operand]
    sizes: Sequence[int]  # A `Symbol` is a chunk's capacity, of which the first rows are valid.
    is_vectorized: bool
    selected: Sequence[int]  # the indices of the outputs that this nest writes
    reduced_axes: tuple[int, ...] = ()
    is_scatter: bool = False  # whether each term is written to memory, in order

    @property
    def reads(self) -> list[np.ndarray]:
        return [array for array in map(get_array, self.inputs) if array is not None]

    @property
    def writes(self) -> list[np.ndarray]:
        return [self.outputs[index].array for index in self.selected]

    @property
    def element_count(self) -> int:
        return math.prod(self.sizes)

    def is_series(self, array: np.ndarray) -> bool:
        """Return whether only one element of `array` is read, as a `PerStepInput`."""
        return any(isinstance(x, PerStepInput) and x.series is array for x in self.inputs)

    def emit(self, scope: Scope) -> None:
        builder, last_axis = scope.builder, len(self.sizes) - 1
        is_large = bool(self.reduced_axes) or self.element_count >= 2 * builder.thread_count
        is_vectorized = self.is_vectorized and is_large and not self.is_scatter
        lanes = _VECTOR_LANES if is_vectorized and self.sizes[-1] % _VECTOR_LANES == 0 else 1
        counts = [size // lanes if i == last_axis else size for i, size in enumerate(self.sizes)]
        kept_axes = [axis for axis in range(len(counts)) if axis not in self.reduced_axes]
        item_count = math.prod(counts[axis] for axis in kept_axes)
        term_count = math.prod(counts) // item_count
        group = self._select_lane_group(item_count, term_count, builder.thread_count)
        items_per_warp = WARP_SIZE // group.size
        task_count = item_count
        if group.size > 1:
            task_count = WARP_SIZE * math.ceil(item_count / items_per_warp)

        def get_coordinates(index: Value, axes: Sequence[int]) -> dict[int, Value]:
            pairs = zip(axes, unravel_index(index, [counts[axis] for axis in axes]), strict=True)
            return {axis: x * lanes if axis == last_axis else x for axis, x in pairs}

        reductions = [x for x in map(self.outputs.__getitem__, self.selected) if self._is_sum(x)]
        identities = [
            create_identity(builder, x.reduction or "", ELEMENT_TYPES[x.array.dtype], lanes)
            for x in reductions
        ]
        with scope.emit_tasks(task_count) as task:
            member = task // group.stride % group.size
            item = task // (group.stride * group.size) * group.stride + task % group.stride
            is_item_valid = item < item_count if task_count > item_count * group.size else None
            kept = get_coordinates(item, kept_axes)
            combines = [*map(_get_combine, reductions)]
            with builder.emit_guard(is_item_valid, identities) as totals:
                with builder.emit_range(0, term_count, group.size, identities) as loop:
                    term = loop.index + member
                    is_valid = term < term_count if term_count % group.size else None
                    with builder.emit_guard(is_valid, loop.carried_values) as sums:
                        coordinates = kept | get_coordinates(term, self.reduced_axes)
                        terms = self._emit_point(scope, coordinates, lanes)
                        sums[:] = map(operator.call, combines, list(sums), terms)
                    loop.carried_values = sums
                totals[:] = loop.carried_values
            if not reductions:
                return
            if last_axis in self.reduced_axes and lanes > 1:
                totals, lanes = [*map(reduce_lanes, combines, totals)], 1
            parts = [total.extract_lane(lane) for total in totals for lane in range(lanes)]
            combines = [combine for combine in combines for _ in range(lanes)]
            with (
                builder.reduce_lane_group(parts, combines, group, task, task_count) as parts,
                builder.emit_guard(is_item_valid),
            ):
                point = [kept.get(axis) for axis in range(len(counts))]
                for index, output in enumerate(reductions):
                    total = ir.concatenate_vectors(parts[index * lanes : (index + 1) * lanes])
                    _store_output(
                        scope, output, ArrayAccess(scope, output.array, point, lanes), total
                    )

    def _is_sum(self, output: Operand) -> bool:
        """Return whether the output's terms are combined in registers."""
        return bool(output.reduction and self.reduced_axes and not self.is_scatter)

    def _select_lane_group(self, item_count: int, term_count: int, thread_count: int) -> LaneGroup:
        """Adjacent lanes read adjacent elements, whether these are reduced together or not."""
        if self.is_scatter or not self.reduced_axes:
            return LaneGroup(1, 1)
        size = thread_count // item_count
        if len(self.sizes) - 1 in self.reduced_axes:
            size = min(max(size, _CONFLICT_FREE_LANES), term_count, WARP_SIZE)
            return LaneGroup(_round_down_to_power(size), 1)
        max_size = WARP_SIZE // min(item_count, _CONFLICT_FREE_LANES)
        size = _round_down_to_power(min(size, term_count // 2, max_size))
        return LaneGroup(size, WARP_SIZE // size)

    def _emit_point(self, scope: Scope, coordinates: dict[int, Value], lanes: int) -> list[Value]:
        """Emit the body. Return the terms of the sums, and store the other results."""
        builder, point = scope.builder, [coordinates[axis] for axis in range(len(self.sizes))]
        values = [self._load_input(scope, operand, point, lanes) for operand in self.inputs]
        results = iter(self.body.emit(values, builder.create_constant(0, INT32, lanes)))
        is_valid, terms = None, []
        for axis in self.reduced_axes:
            if type(self.sizes[axis]) is Symbol:
                is_valid = _get_indices(point, axis, lanes) < scope.count_chunk_rows()
        for index, output in enumerate(self.outputs):
            element_type = ELEMENT_TYPES[output.array.dtype]
            value = next(results).cast_to(element_type)
            indices = [next(results) for _ in range(output.array.ndim - len(point))]
            if index not in self.selected:
                continue
            if self._is_sum(output):
                identity = create_identity(builder, output.reduction or "", element_type, lanes)
                terms.append(value if is_valid is None else ir.where(is_valid, value, identity))
                continue
            with builder.emit_guard(is_valid if self.is_scatter else None):
                access = ArrayAccess(scope, output.array, point, lanes)
                _store_output(scope, output, access, value, indices)
        return terms

    @staticmethod
    def _load_input(scope: Scope, operand: BlockInput, point: list[Value], lanes: int) -> Any:
        if isinstance(operand, LoopIndex):
            return _get_indices(point, operand.axis, lanes)
        array = operand.array if isinstance(operand, Operand) else operand
        if not isinstance(array, np.ndarray) or not array.ndim:
            return scope.load_scalar(operand).broadcast(lanes)
        access = ArrayAccess(scope, array, point, lanes)
        return access.load if array.ndim > len(point) else access.load()


def split_loop_nest(
    body: KernelBody,
    inputs: Sequence[BlockInput],
    outputs: Sequence[Operand],
    sizes: Sequence[int],
    is_vectorized: bool,
) -> list[LoopNest]:
    """Return a nest for each way in which the outputs are reduced.

    An output that is not reduced may overwrite an input, so those are in the last nest.
    """
    arrays = [x.array if isinstance(x, Operand) else x for x in (*inputs, *outputs)]
    for array in (x for x in arrays if isinstance(x, np.ndarray) and x.ndim):
        is_covered = all(n == 1 or n >= size for n, size in zip(array.shape, sizes, strict=False))
        check_precondition(is_covered and array.ndim >= len(sizes), "operands that cover the loops")
    groups: dict[tuple[bool, tuple[int, ...]], list[int]] = {}
    for index, output in enumerate(outputs):
        steps = get_steps(output.array)
        axes = tuple(axis for axis, size in enumerate(sizes) if size > 1 and not steps[axis])
        is_scatter = len(steps) > len(sizes) or bool(axes and not output.reduction)
        groups.setdefault((is_scatter, axes), []).append(index)
    if unreduced := groups.pop((False, ()), None):
        key = next((key for key in groups if not key[0]), (False, ()))
        groups[key] = groups.pop(key, []) + unreduced
    create = functools.partial(
        LoopNest, body, inputs, outputs, sizes, is_vectorized and bool(sizes)
    )
    return [create(selected, axes, is_scatter) for (is_scatter, axes), selected in groups.items()]


def _round_down_to_power(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def _get_indices(point: list[Value], axis: int, lanes: int) -> Value:
    if lanes > 1 and axis == len(point) - 1:
        return point[axis].builder.create_lane_indices(lanes) + point[axis]
    return point[axis].broadcast(lanes)


def _get_combine(output: Operand) -> Any:
    return REDUCTIONS[output.reduction or ""][0]


def _store_output(
    scope: Scope, output: Operand, access: ArrayAccess, value: Value, indices: Sequence[Value] = ()
) -> None:
    if output.reduction:
        combine = _get_combine(output)
        value = scope.accumulate(
            output.accumulate, value, lambda x: combine(access.load(*indices), x)
        )
    access.store(value, *indices)
