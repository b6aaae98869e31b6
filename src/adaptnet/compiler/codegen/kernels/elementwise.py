"""The kernel that maps a function over a nest of loops, and stores or reduces its results.

The innermost loop runs along the lanes, in whole vectors. So it reads and writes past the end of a
row, into padding whose content is arbitrary, and which a reduction masks.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple

from adaptnet.compiler.codegen import llvm_ir as ir
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.llvm_ir import INT32, INT64, FunctionBuilder, Pointer, Value
from adaptnet.compiler.codegen.target import CpuTarget


@dataclass(frozen=True)
class KernelBody:
    """A function of vectors. Its leading `static_arguments` are compile-time constants."""

    function: Callable[..., Value | Sequence[Value]]
    static_arguments: tuple[Hashable, ...] = ()

    def emit(self, inputs: Sequence[Any], like: Value) -> Sequence[Value]:
        """`like` has the kernel's lanes, for a body that has no input to take them from."""
        results = self.function(*self.static_arguments, *inputs)
        return [results] if isinstance(results, Value) else results


class Access(IntEnum):
    """How an operand is read or written. The first three take an address and the outer strides."""

    VECTOR = auto()  # contiguous along the lanes
    ROW = auto()  # one element for each row; as an output, the reduction of the row
    STRIDED = auto()  # one load for each lane; a further argument is the lanes' stride
    SCALAR = auto()  # an address
    CONSTANT = auto()  # the bits of the value
    PER_STEP = auto()  # a series and its last index; read at `Counter.STEP_IN_CALL`
    COUNTER = auto()  # the counter's index


class OperandSpec(NamedTuple):
    access: Access
    element_type: str
    # Each index takes two further arguments: its stride, and the maximum that it is clamped to. The
    # body gets such an input as a function of the indices, and returns an output's after its value.
    index_count: int = 0
    # One of `REDUCTIONS`. A further argument is whether the output's old value is included.
    reduction: str | None = None


def _compute_maximum(left: Value, right: Value) -> Value:
    """A NaN in either operand propagates."""
    is_left = (left > right) | left.compare_not_equal(left) if left.is_float else left > right
    return ir.where(is_left, left, right)


REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (operator.add, 0),
    "prod": (operator.mul, 1),
    "max": (_compute_maximum, -math.inf),
}


def create_identity(
    builder: FunctionBuilder, reduction: str, element_type: str, lanes: int
) -> Value:
    _, number = REDUCTIONS[reduction]
    number = max(number, -(2**31)) if element_type == INT32 else number
    return builder.create_constant(number, element_type, lanes)


@dataclass(frozen=True)
class ElementwiseKernel:
    """Arguments: the outer loops' counts, a row's length, the inputs and the outputs."""

    body: KernelBody
    lane_count: int  # With 1, there are only outer loops.
    outer_loop_count: int
    inputs: tuple[OperandSpec, ...]
    outputs: tuple[OperandSpec, ...]
    # Whether the last outer loop runs innermost instead, so that reductions over it use registers.
    is_column_major: bool = False

    def emit_ir(self, builder: FunctionBuilder, target: CpuTarget) -> None:
        counts = [builder.read_integer() for _ in range(self.outer_loop_count)]
        length, lanes = builder.read_integer(), self.lane_count
        inputs, outputs = (
            [_Operand(builder, spec, lanes, len(counts), length) for spec in specs]
            for specs in (self.inputs, self.outputs)
        )
        row_outputs = [output for output in outputs if output.spec.access is Access.ROW]
        vector_count = (length + (lanes - 1)) >> (lanes.bit_length() - 1)
        last_length = (length - (vector_count - 1) * lanes).cast_to(INT32)

        with ExitStack() as outer_loops:
            if self.is_column_major:
                loops = [*counts[:-1], vector_count]
                *indices, vector = (
                    outer_loops.enter_context(builder.emit_loop(n)).index for n in loops
                )
                self._emit_column(inputs, outputs, indices, counts[-1], vector * lanes)
                return
            indices = [outer_loops.enter_context(builder.emit_loop(n)).index for n in counts]
            for operand in (*inputs, *outputs):
                operand.select_row(indices)
            if lanes == 1:
                self._emit_body(inputs, outputs, builder.create_constant(0), deferred=[])
                return
            # Each total lags by one vector, so that only the last one needs a mask.
            identities = [output.create_identity() for output in row_outputs]
            with builder.emit_loop(vector_count, identities * 2) as vectors:
                totals, pending = _split_in_half(vectors.carried_values)
                terms = self._emit_body(inputs, outputs, vectors.index * lanes, row_outputs)
                pairs = zip(row_outputs, totals, pending, strict=True)
                vectors.carried_values = [out.combine(a, b) for out, a, b in pairs] + terms
            is_valid = builder.create_lane_indices(lanes) < last_length
            totals, pending = _split_in_half(vectors.carried_values)
            for output, total, term in zip(row_outputs, totals, pending, strict=True):
                term = ir.where(is_valid, term, output.create_identity())
                output.store(output.row, reduce_lanes(output.combine, output.combine(total, term)))

    def _emit_column(
        self,
        inputs: list["_Operand"],
        outputs: list["_Operand"],
        indices: list[Value],
        row_count: Value,
        offset: Value,
    ) -> None:
        reductions = [output for output in outputs if output.spec.reduction]
        identities = [output.create_identity() for output in reductions]
        with offset.builder.emit_loop(row_count, identities) as rows:
            for operand in (*inputs, *outputs):
                operand.select_row([*indices, rows.index])
            terms = self._emit_body(inputs, outputs, offset, reductions)
            triples = zip(reductions, rows.carried_values, terms, strict=True)
            rows.carried_values = [output.combine(total, term) for output, total, term in triples]
        for output, total in zip(reductions, rows.carried_values, strict=True):
            output.select_row([*indices, offset.create_constant(0)])
            output.store(output.row + offset, total)

    def _emit_body(
        self,
        inputs: list["_Operand"],
        outputs: list["_Operand"],
        offset: Value,
        deferred: list["_Operand"],
    ) -> list[Value]:
        """Emit one vector's work. Return the `deferred` outputs' values, and store the rest."""
        values = [
            functools.partial(x.load, offset) if x.spec.index_count else x.load(offset)
            for x in inputs
        ]
        like = offset.builder.create_constant(0, INT32, self.lane_count)
        results, terms = iter(self.body.emit(values, like)), []
        for output in outputs:
            value = next(results).cast_to(output.spec.element_type)
            indices = [next(results) for _ in range(output.spec.index_count)]
            if output in deferred:
                terms.append(value)
            else:
                output.store(output.locate_vector(offset, indices), value)
        return terms


class _Operand:
    """Reads an operand's arguments, and emits its loads and stores."""

    def __init__(
        self, builder: FunctionBuilder, spec: OperandSpec, lanes: int, rank: int, length: Value
    ) -> None:
        self.spec, self._builder, self._lanes, self._length = spec, builder, lanes, length
        self._value = self._read_invariant()
        if self._value is not None:
            self._value = self._value.broadcast(lanes)
            return
        self._start = builder.read_pointer(spec.element_type)
        self._strides = [builder.read_integer() for _ in range(rank)]
        if spec.access is Access.STRIDED:
            self._lane_stride = builder.read_integer().cast_to(INT32)
        self._index_arguments = [
            [builder.read_integer().cast_to(INT32) for _ in range(2)]
            for _ in range(spec.index_count)
        ]
        if spec.reduction:
            self._includes_old_value = builder.read_integer()
            self.combine, _ = REDUCTIONS[spec.reduction]

    def _read_invariant(self) -> Value | None:
        builder, element_type = self._builder, self.spec.element_type
        match self.spec.access:
            case Access.SCALAR:
                return builder.read_pointer(element_type).load()
            case Access.CONSTANT:
                bits = builder.read_integer().cast_to(
                    INT64 if element_type == ir.FLOAT64 else INT32
                )
                return bits.bitcast_to(element_type)
            case Access.COUNTER:
                return (builder.counters + builder.read_integer()).load().cast_to(INT32)
            case Access.PER_STEP:
                series, step = (
                    builder.read_pointer(element_type),
                    builder.counters + Counter.STEP_IN_CALL,
                )
                return (series + ir.clamp_max(step.load(), builder.read_integer())).load()
        return None

    def select_row(self, indices: Sequence[Value]) -> None:
        if self._value is not None:
            return
        pairs = list(zip(indices, self._strides, strict=True))
        self.row = self._start + sum(index * stride for index, stride in pairs)
        if self.spec.reduction:  # A loop that does not move the output is reduced over.
            reduced = [ir.where(stride.compare_equal(0), index, 0) for index, stride in pairs]
            self._is_first = sum(reduced, self._includes_old_value).compare_equal(0)
        elif self.spec.access is Access.ROW:
            self._value = self.row.load().broadcast(self._lanes)

    def _compute_index_offset(self, indices: Sequence[Value]) -> Value:
        terms = zip(indices, self._index_arguments, strict=True)
        clamped = [ir.clamp_max(ir.clamp_min(i, 0), limit) * step for i, (step, limit) in terms]
        return functools.reduce(operator.add, clamped)

    def locate_vector(self, offset: Value, indices: Sequence[Value]) -> Pointer:
        """Return the address of a contiguous vector, whose lanes have equal `indices`."""
        if not indices:
            return self.row + offset
        scalars = [index.extract_lane(0) for index in indices]
        return self.row + offset + self._compute_index_offset(scalars).cast_to(INT64)

    def load(self, offset: Value, *indices: Value) -> Value:
        if self._value is not None:
            return self._value
        if self.spec.access is Access.VECTOR:
            return self.locate_vector(offset, indices).load(self._lanes)
        positions = self._builder.create_lane_indices(self._lanes) + offset.cast_to(INT32)
        offsets = ir.clamp_max(positions, (self._length - 1).cast_to(INT32)) * self._lane_stride
        offsets = offsets + self._compute_index_offset(indices) if indices else offsets
        lanes = (offsets.extract_lane(lane).cast_to(INT64) for lane in range(self._lanes))
        return ir.concatenate_vectors([(self.row + lane).load() for lane in lanes])

    def create_identity(self) -> Value:
        reduction = self.spec.reduction or ""
        return create_identity(self._builder, reduction, self.spec.element_type, self._lanes)

    def store(self, pointer: Pointer, value: Value) -> None:
        if self.spec.reduction:
            combined = self.combine(pointer.load(value.lane_count), value)
            value = ir.where(self._is_first, value, combined)
        pointer.store(value)


def _split_in_half(values: list[Value]) -> tuple[list[Value], list[Value]]:
    return values[: len(values) // 2], values[len(values) // 2 :]


def reduce_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    while vector.lane_count > 2:
        half = vector.lane_count // 2
        vector = combine(
            *(ir.shuffle_vectors(vector, vector, range(i, i + half)) for i in (0, half))
        )
    return combine(vector.extract_lane(0), vector.extract_lane(1))
