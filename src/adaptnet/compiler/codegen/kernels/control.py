"""Kernels that call other kernels, update counters and synchronize threads.

A program is an array of 64-bit words. Each call in it is the kernel's address, the argument count
and the arguments. A zero terminates the program.
"""

import ctypes
import functools
import sys
from dataclasses import dataclass
from enum import IntEnum

from adaptnet.compiler.codegen.llvm_ir import INT64, FunctionBuilder, clamp_max
from adaptnet.compiler.codegen.target import CpuTarget

# Tens of microseconds. On a loaded machine, a thread that yields loses its core for milliseconds.
_SPINS_BEFORE_YIELD = 100_000


class Counter(IntEnum):
    """A program's progress. Each thread has a private copy of the counters."""

    EPOCH = 0  # the next to be shuffled
    STEP = 1  # in the whole run
    STEP_IN_CALL = 2
    SLOT = 3  # the row that receives the results of this call's next evaluation
    ROW = 4  # in the epoch's order, or in the split that is being scored
    BATCH_OFFSET = 5  # of the current chunk in its batch
    BARRIER_ARRIVALS = 6  # by all threads, at the barriers that this thread has reached


@dataclass(frozen=True)
class RepeatKernel:
    """Runs a program repeatedly. Arguments: a positive count, and a non-empty program."""

    def emit_ir(self, builder: FunctionBuilder, target: CpuTarget) -> None:
        count, program = builder.read_integer(), builder.read_pointer(INT64)
        zero = builder.create_constant(0)
        with builder.emit_loop(count), builder.emit_loop(None, [zero]) as calls:
            (offset,) = calls.carried_values
            call = program + offset
            kernel, args = builder.cast_to_pointer(call.load(), INT64), call + 2
            next_offset = offset + (call + 1).load() + 2
            builder.emit_instruction(f"call void {kernel.name}(ptr {args.name}, ptr %counters)")
            calls.carried_values = [next_offset]
            calls.continue_condition = (program + next_offset).load().compare_not_equal(0)


@dataclass(frozen=True)
class CounterUpdateKernel:
    """counter = factor · counter + increment. Arguments: each counter's factor and increment."""

    counters: tuple[Counter, ...]

    def emit_ir(self, builder: FunctionBuilder, target: CpuTarget) -> None:
        for counter in self.counters:
            pointer = builder.counters + counter
            pointer.store(pointer.load() * builder.read_integer() + builder.read_integer())


@dataclass(frozen=True)
class CopyToSlotKernel:
    """Arguments: the source, its vector count, a matrix of slots, and its last row's index."""

    element_type: str

    def emit_ir(self, builder: FunctionBuilder, target: CpuTarget) -> None:
        source, vector_count = builder.read_pointer(self.element_type), builder.read_integer()
        slots, max_slot = builder.read_matrix(self.element_type), builder.read_integer()
        slot = slots.get_row(clamp_max((builder.counters + Counter.SLOT).load(), max_slot))
        lanes = target.get_lane_count(self.element_type)
        with builder.emit_loop(vector_count) as vectors:
            offset = vectors.index * lanes
            (slot + offset).store((source + offset).load(lanes))


@dataclass(frozen=True)
class BarrierKernel:
    """Arguments: the shared arrival count, the thread count, and `get_thread_yield_address()`."""

    def emit_ir(self, builder: FunctionBuilder, target: CpuTarget) -> None:
        arrivals, thread_count = builder.read_pointer(INT64), builder.read_integer()
        yield_thread = builder.read_pointer(INT64)
        counter = builder.counters + Counter.BARRIER_ARRIVALS
        counter.store(expected := counter.load() + thread_count)
        builder.emit_value(f"atomicrmw add ptr {arrivals.name}, i64 1 acq_rel", INT64)
        with builder.emit_loop(None) as spins:
            # The awaited thread may need this core.
            with builder.emit_if(spins.index > _SPINS_BEFORE_YIELD):
                builder.emit_instruction(f"call void {yield_thread.name}()")
            load = f"load atomic i64, ptr {arrivals.name} acquire, align 8"
            spins.continue_condition = builder.emit_value(load, INT64) < expected


@functools.cache
def get_thread_yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
