"""`Program` and `Workspace` for a thread block. A program records what becomes one kernel.

Its arrays stand for the memory of one job, and hold that memory's initial values.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from adaptnet.compiler.codegen.expressions import create_kernel_body
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.llvm_ir import Value
from adaptnet.compiler.gpu.loops import LoopNest, split_loop_nest
from adaptnet.compiler.gpu.matmul import Contraction
from adaptnet.compiler.gpu.operands import ROW_COUNT, BlockInput, Variable
from adaptnet.compiler.graph import BATCH, Symbol
from adaptnet.compiler.runtime.program import (
    ROW_AXIS,
    Accumulate,
    Body,
    Operand,
    Output,
    copy_value,
)
from adaptnet.compiler.runtime.workspace import Workspace

Operation = LoopNest | Contraction


class GpuWorkspace(Workspace):
    def __init__(self, dtype: DTypeLike) -> None:
        super().__init__(dtype, lane_count=1)
        self.scratch_allocations: dict[int, np.ndarray] = {}  # by `id`

    def allocate_zeros(self, *shape: int, dtype: DTypeLike | None = None) -> np.ndarray:
        return np.zeros(shape, dtype or self.dtype)

    def get_scratch_bytes(self, key: Hashable, byte_count: int) -> np.ndarray:
        """The kernel's memory plan decides what it shares memory with."""
        allocation = np.empty(byte_count, np.uint8)
        self.scratch_allocations[id(allocation)] = allocation
        return allocation

    def get_row_stride(self, column_count: int, dtype: np.dtype) -> int:
        """With an odd number of vectors, a matmul's fragments lie in different banks."""
        return 4 * (math.ceil(column_count / 4) | 1)

    def get_weight_row_stride(self, column_count: int, element_count: int) -> int:
        if element_count > column_count:
            return self.get_row_stride(column_count, self.dtype)
        return 4 * math.ceil(column_count / 4)


class Expression:
    """A function of scalars that no operation writes, which all threads evaluate."""

    def __init__(self, function: Callable[..., Value], *inputs: BlockInput) -> None:
        self.function, self.inputs = function, inputs

    @classmethod
    def from_input(cls, operand: BlockInput) -> Self:
        return cls(copy_value, operand)


@dataclass
class Assignment:
    variable: Counter | Variable
    value: Expression


@dataclass
class Branch:
    condition: Expression
    body: list["Statement"]


@dataclass
class RangeLoop:
    variable: Counter | Variable
    stop: Expression
    step: Expression
    body: list["Statement"]


@dataclass
class Interval:
    """Operations that are independent of each other, followed by a barrier."""

    operations: list[Operation]


Statement = Operation | Interval | Assignment | Branch | RangeLoop


class GpuProgram:
    def __init__(self, workspace: GpuWorkspace) -> None:
        self.workspace = workspace
        self.statements: list[Statement] = []

    def create_empty(self) -> Self:
        return type(self)(self.workspace)

    def extend(self, other: Self) -> None:
        self.statements += other.statements

    def emit_elementwise(
        self,
        body: Body,
        inputs: Sequence[BlockInput],
        outputs: Sequence[Output],
        shape: Sequence[int] | None = None,
        is_vectorized: bool = True,
    ) -> None:
        operands = [Operand(x) if isinstance(x, np.ndarray) else x for x in outputs]
        sizes = operands[0].array.shape if shape is None else shape
        kernel_body = create_kernel_body(body)
        self.statements += split_loop_nest(kernel_body, inputs, operands, sizes, is_vectorized)

    def emit_contraction(
        self,
        arrays: list[np.ndarray],
        kinds: list[int],
        sizes: Sequence[int],
        accumulate: Accumulate,
        epilogue: Body | None,
    ) -> None:
        arrays, kinds = [array[None] for array in arrays], [ROW_AXIS, *kinds]  # in case it has none
        body = None if epilogue is None else create_kernel_body(epilogue)
        self.statements.append(Contraction(arrays, kinds, [1, *sizes], accumulate, body))

    def emit_chunks(
        self, row_count: int, chunk_size: int, emit_chunk: Callable[[Self, int, Accumulate], None]
    ) -> None:
        """One body serves every chunk of `ROW_COUNT` rows. A `Symbol` is their upper bound."""
        if row_count <= chunk_size:
            emit_chunk(self, row_count, False)
            return
        emit_chunk(chunk := self.create_empty(), Symbol(chunk_size, BATCH), Counter.BATCH_OFFSET)
        self.emit_loop(Counter.BATCH_OFFSET, ROW_COUNT, chunk, np.int32(chunk_size))

    def emit_loop(
        self,
        variable: Counter | Variable,
        stop: BlockInput,
        body: Self,
        step: BlockInput | None = None,
    ) -> None:
        """Run `body` with each value of `range(0, stop, step)` in `variable`."""
        bounds = map(Expression.from_input, (stop, np.int32(1) if step is None else step))
        self.statements.append(RangeLoop(variable, next(bounds), next(bounds), body.statements))

    def emit_if(self, condition: Expression, body: Self) -> None:
        self.statements.append(Branch(condition, body.statements))

    def emit_assignment(self, variable: Counter | Variable, value: Expression) -> None:
        """Set `variable` until the enclosing body ends."""
        self.statements.append(Assignment(variable, value))
