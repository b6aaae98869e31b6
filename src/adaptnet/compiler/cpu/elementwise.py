"""Appends an elementwise kernel to a program, with its operands checked and its loops sharded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaptnet.compiler.codegen.expressions import create_kernel_body
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.kernels.elementwise import (
    Access,
    ElementwiseKernel,
    OperandSpec,
)
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES, INT32
from adaptnet.compiler.cpu.call_list import CallList
from adaptnet.compiler.expression import ExpressionGraph
from adaptnet.compiler.runtime.program import (
    Body,
    Input,
    Operand,
    Output,
    PerStepInput,
    check_precondition,
)

MIN_ELEMENTS_PER_THREAD = 4096  # Fewer do not repay the transfer to another core's cache.
_INTERLEAVED_VECTORS = 4  # hide the latency of a polynomial or a sum, whose terms are sequential
_MAX_ELEMENT_OFFSET = 2**31 - 1  # The kernel computes the offsets of indexed elements in 32 bits.


@dataclass(slots=True)
class _BoundOperand:
    spec: OperandSpec
    arguments: list[int]  # those after the address and the outer strides, if it has these
    address: int = 0
    strides: list[int] | None = None  # of the loops, in elements
    item_bytes: int = 0


def emit_elementwise(
    program: CallList,
    body: Body,
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    shape: Sequence[int] | None = None,
    is_vectorized: bool = True,
) -> None:
    """Implement `Program.emit_elementwise`."""
    workspace = program.workspace
    operands = [Operand(x) if isinstance(x, np.ndarray) else x for x in outputs]
    sizes = list(operands[0].array.shape if shape is None else shape)
    lanes = workspace.lane_count if is_vectorized and sizes else 1
    reads = [_bind_input(program, x, sizes, lanes) for x in inputs]
    writes = [_bind_array(program, x, sizes, lanes, is_output=True) for x in operands]
    bound = [*reads, *writes]
    strides = [operand.strides for operand in bound if operand.strides is not None]
    if lanes == 1:  # All loops are outer ones.
        _insert_unit_loop(sizes, strides, len(sizes))
    _coalesce_loops(sizes, strides, range(len(sizes) - 1))
    if len(sizes) == 1 and lanes > 1:
        _insert_unit_loop(sizes, strides, 0)
    can_interleave = lanes > 1 and math.ceil(sizes[-1] / lanes) % _INTERLEAVED_VECTORS == 0
    can_interleave &= all(operand.spec.access is not Access.STRIDED for operand in bound)
    column_axis = _find_column_axis(sizes, writes) if can_interleave else None
    if column_axis is not None:
        for values in (sizes, *strides):
            values.insert(len(values) - 2, values.pop(column_axis))
    has_polynomial = isinstance(body, ExpressionGraph) and body.has_elementary_function
    if can_interleave and (has_polynomial or column_axis is not None):
        lanes *= _INTERLEAVED_VECTORS
    input_specs, output_specs = (tuple([x.spec for x in group]) for group in (reads, writes))
    kernel = ElementwiseKernel(
        create_kernel_body(body),
        lanes,
        len(sizes) - 1,
        input_specs,
        output_specs,
        column_axis is not None,
    )

    # One thread computes each reduction, so that its order does not depend on the thread count.
    axes = [
        axis
        for axis, size in enumerate(sizes)
        if size > 1 and all(out.strides and out.strides[axis] for out in writes)
    ]
    axis, max_threads = (axes[0], math.prod(sizes) // MIN_ELEMENTS_PER_THREAD) if axes else (0, 1)
    alignment = max(workspace.shard_alignment, lanes) if axis == len(sizes) - 1 else 1
    for thread, shard in program.shard(sizes[axis], max_threads, alignment):
        arguments = [*sizes[:axis], shard.stop - shard.start, *sizes[axis + 1 :]]
        for operand in bound:
            if operand.strides is not None:
                offset = shard.start * operand.strides[axis] * operand.item_bytes
                arguments += (operand.address + offset, *operand.strides[:-1])
            arguments += operand.arguments
        program.emit_call(thread, kernel, *arguments)


def _find_column_axis(sizes: list[int], writes: list[_BoundOperand]) -> int | None:
    """Return an outer loop that every reduction is over, if there are only such reductions."""
    reductions = [write.strides or [] for write in writes if write.spec.reduction]
    # A maximum needs several registers for each vector, and would spill.
    is_unsuited = (
        x.spec.access is Access.ROW or x.spec.index_count or x.spec.reduction == "max"
        for x in writes
    )
    if not reductions or any(is_unsuited):
        return None
    axes = (
        i for i, size in enumerate(sizes[:-1]) if size > 1 and not any(x[i] for x in reductions)
    )
    return max(axes, key=sizes.__getitem__, default=None)


def _insert_unit_loop(sizes: list[int], strides: Sequence[list[int]], axis: int) -> None:
    """Insert a loop of one iteration at `axis`, in place."""
    sizes.insert(axis, 1)
    for steps in strides:
        steps.insert(axis, 0)


def _coalesce_loops(sizes: list[int], strides: Sequence[list[int]], axes: range) -> None:
    """Merge adjacent loops of `axes` that step evenly through every operand, in place."""
    for axis in reversed(axes[1:]):
        if all(steps[axis - 1] == steps[axis] * sizes[axis] for steps in strides):
            sizes[axis] *= sizes[axis - 1]
            for values in (sizes, *strides):
                del values[axis - 1]


def _bind_input(program: CallList, source: Input, sizes: list[int], lanes: int) -> _BoundOperand:
    if isinstance(source, Counter):
        return _BoundOperand(OperandSpec(Access.COUNTER, INT32), [int(source)])
    if isinstance(source, np.generic):
        bits = source.view(f"i{source.itemsize}").item()
        return _BoundOperand(OperandSpec(Access.CONSTANT, ELEMENT_TYPES[source.dtype]), [bits])
    if isinstance(source, PerStepInput):
        spec = OperandSpec(Access.PER_STEP, ELEMENT_TYPES[source.series.dtype])
        address, _ = program.bind_matrix(source.series[None])
        return _BoundOperand(spec, [address, len(source.series) - 1])
    if isinstance(source, np.ndarray):
        if not source.ndim:
            spec = OperandSpec(Access.SCALAR, ELEMENT_TYPES[source.dtype])
            return _BoundOperand(spec, [program.bind_pointer(source)])
        source = Operand(source)
    return _bind_array(program, source, sizes, lanes, is_output=False)


def _bind_array(
    program: CallList, operand: Operand, sizes: list[int], lanes: int, is_output: bool
) -> _BoundOperand:
    array, rank = operand.array, len(sizes)
    shape, item_bytes = array.shape, array.itemsize
    steps = [
        step // item_bytes if n > 1 else 0 for n, step in zip(shape, array.strides, strict=True)
    ]
    is_covered = len(shape) >= rank
    for size, required_size in zip(shape, sizes, strict=False):
        is_covered &= size == 1 or size >= required_size
    check_precondition(is_covered, "an operand that covers its loops")

    access, arguments, is_indexed = Access.VECTOR, [], len(shape) > rank
    if lanes > 1:
        lane_step = steps[rank - 1]
        is_padded = lane_step == 1 and shape[rank - 1] >= program.workspace.pad_to_vectors(
            sizes[-1]
        )
        if not lane_step and not is_indexed:
            access = Access.ROW
        elif not is_padded or operand.has_lane_indices:
            access, arguments = Access.STRIDED, [lane_step]
    if is_output:
        is_valid = access is Access.VECTOR or (access is Access.ROW and operand.reduction)
        check_precondition(is_valid and array.flags.writeable, "an output of whole vectors")
    if is_indexed or access is Access.STRIDED:
        extent = sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
        check_precondition(extent <= _MAX_ELEMENT_OFFSET, "at most 2³¹ indexed elements")
        for size, step in zip(shape[rank:], steps[rank:], strict=True):
            arguments += (step, size - 1)
    if operand.reduction:
        arguments.append(int(operand.accumulate))
    spec = OperandSpec(access, ELEMENT_TYPES[array.dtype], len(shape) - rank, operand.reduction)
    return _BoundOperand(spec, arguments, program.bind_pointer(array), steps[:rank], item_bytes)
