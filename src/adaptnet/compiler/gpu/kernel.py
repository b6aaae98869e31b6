"""Turns a program into a kernel: its barriers, its memory, its threads and its code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES, INT32, INT64, Pointer, Value
from adaptnet.compiler.gpu import barriers, memory
from adaptnet.compiler.gpu.builder import WARP_SIZE, BlockBuilder
from adaptnet.compiler.gpu.operands import Scope, Variable, get_byte_offset
from adaptnet.compiler.gpu.program import (
    Assignment,
    Branch,
    Expression,
    GpuProgram,
    Interval,
    RangeLoop,
    Statement,
)
from adaptnet.compiler.graph import LoweringError
from adaptnet.compiler.runtime.program import copy_value
from adaptnet.compiler.runtime.workspace import get_allocation

MAX_REGISTER_COUNT = 128  # of a thread
_MAX_THREAD_COUNT = 512  # on a multiprocessor, which has 65,536 registers
_ELEMENTS_PER_THREAD = 8  # of the largest operation
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
_ARENA_ALIGNMENT, _MAX_ARENA_BYTES = 256, 2**31  # Offsets are 32-bit integers.
_WORD_BYTES = 4


@dataclass(frozen=True)
class DeviceLimits:
    shared_bytes_per_block: int
    shared_bytes_per_multiprocessor: int


class GpuKernel:
    """Each block runs the program on its own arena: one job's part of global memory.

    The kernel takes the address of a list of arenas, and then a 64-bit integer for each of
    `arguments`. A launch copies the arrays that shared memory holds in from the arena, and back.
    """

    def __init__(
        self, program: GpuProgram, arguments: Sequence[Variable], limits: DeviceLimits
    ) -> None:
        self.arguments, self._program = arguments, program
        self._statements = barriers.insert_barriers(program.statements)
        usage = memory.AllocationUsage(self._statements, program.workspace.scratch_allocations)
        self._allocations = usage.allocations
        essential = [x for x in usage.allocations.values() if x.is_essential]

        # A second block on a multiprocessor computes while the first waits at a barrier.
        required_bytes = memory.count_bytes(memory.pack_allocations(essential))
        available_bytes = limits.shared_bytes_per_multiprocessor
        block_count = max(1, available_bytes // (required_bytes + 2 * _RESERVED_SHARED_BYTES))
        useful_count = 1 << (usage.max_element_count // _ELEMENTS_PER_THREAD).bit_length() >> 1
        self.thread_count = max(
            WARP_SIZE, min(useful_count, _MAX_THREAD_COUNT // min(block_count, 2))
        )
        self.blocks_per_multiprocessor = min(block_count, _MAX_THREAD_COUNT // self.thread_count)
        capacity = available_bytes // self.blocks_per_multiprocessor - _RESERVED_SHARED_BYTES
        self._shared = usage.select_for_shared_memory(min(capacity, limits.shared_bytes_per_block))
        self.shared_bytes = memory.count_bytes(self._shared)
        self.fits_shared_memory = all(x in self._shared for x in essential)

        self.persistent_allocations = [x for x in usage.allocations.values() if not x.is_scratch]
        self._arena = memory.pack_allocations(self.persistent_allocations)
        self.persistent_bytes = memory.count_bytes(self._arena)
        spilled = (x for x in essential if x.is_scratch and x not in self._shared)
        self._arena = memory.pack_allocations(spilled, placed=self._arena)
        arena_bytes = memory.count_bytes(self._arena)
        self.arena_bytes = _ARENA_ALIGNMENT * math.ceil(arena_bytes / _ARENA_ALIGNMENT)
        if self.arena_bytes > _MAX_ARENA_BYTES:
            raise LoweringError("a job needs over 2 GB of the GPU's memory")
        self._add_copies()

    def _add_copies(self) -> None:
        loads, stores = self._program.create_empty(), self._program.create_empty()
        for allocation in self.persistent_allocations:
            if allocation in self._shared:
                words = allocation.array.reshape(-1).view(np.int32)
                home = replace(allocation, array=np.empty_like(words))
                self._allocations[id(home.array)], self._arena[home] = home, self._arena[allocation]
                loads.emit_elementwise(copy_value, [home.array], [words])
                if allocation.is_written:
                    stores.emit_elementwise(copy_value, [words], [home.array])
        first, last = (barriers.insert_barriers(x.statements) for x in (loads, stores))
        self._statements = [*first, *self._statements, *last]

    def get_arena_offset(self, array: np.ndarray) -> int | None:
        """Return the position of `array` in an arena, or None if the kernel does not use it."""
        allocation = self._allocations.get(id(get_allocation(array)))
        return self._arena[allocation] + get_byte_offset(array) if allocation else None

    def generate_source(self, builder: BlockBuilder) -> str:
        arenas = builder.read_pointer(INT64)
        arena = builder.cast_to_pointer((arenas + builder.block_index).load(), INT32)

        def locate_array(array: np.ndarray) -> Pointer:
            allocation = self._allocations[id(get_allocation(array))]
            is_shared = allocation in self._shared
            offset = (self._shared if is_shared else self._arena)[allocation] + get_byte_offset(
                array
            )
            pointer = (builder.shared_memory if is_shared else arena) + offset // _WORD_BYTES
            return replace(pointer, element_type=ELEMENT_TYPES[array.dtype])

        scope = Scope(builder, locate_array)
        scope.variables |= {argument: builder.read_integer() for argument in self.arguments}
        _emit_statements(scope, self._statements)
        return builder.to_source()


def _emit_statements(scope: Scope, statements: Sequence[Statement]) -> None:
    def evaluate(expression: Expression) -> Value:
        return expression.function(*map(scope.load_scalar, expression.inputs))

    def emit_body(body: Sequence[Statement], variables: dict[Counter | Variable, Value]) -> None:
        outer_variables, scope.variables = scope.variables, scope.variables | variables
        _emit_statements(scope, body)
        scope.variables = outer_variables

    for statement in statements:
        match statement:
            case Interval(operations):
                with scope.emit_interval():
                    for operation in operations:
                        operation.emit(scope)
            case Assignment(variable, value):
                scope.variables[variable] = evaluate(value).cast_to(INT32)
            case Branch(condition, body):
                with scope.builder.emit_if(evaluate(condition)):
                    emit_body(body, {})
            case RangeLoop(variable, stop, step, body):
                bounds = [evaluate(bound).cast_to(INT32) for bound in (stop, step)]
                with scope.builder.emit_range(0, bounds[0], bounds[1]) as loop:
                    emit_body(body, {variable: loop.index})
