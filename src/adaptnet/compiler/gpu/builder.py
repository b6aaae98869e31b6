"""Builds the code of one thread of a block. A GPU and its emulation differ only in subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from adaptnet.compiler.codegen import llvm_ir as ir
from adaptnet.compiler.codegen.llvm_ir import FLOAT32, INT32, FunctionBuilder, Loop, Pointer, Value

WARP_SIZE = 32
TF32_MASK = -(2**13)  # the sign, the exponent and 10 bits of the mantissa

Combine = Callable[[Value, Value], Value]
# A warp multiplies 16 × 8 by 8 × 8 matrices. As in PTX's `mma.m16n8k8`, its lanes form 8 groups of
# 4. A loader takes a group and a position in it. It returns that lane's two elements along the
# inner axis, for each 8 rows of the left factor or each 8 columns of the right one.
FragmentLoader = Callable[[Value, Value], list[list[Value]]]


class LaneGroup(NamedTuple):
    """The lanes of a warp that share a reduction: `size` of them, `stride` apart."""

    size: int
    stride: int


def split_float(value: Value) -> tuple[Value, Value]:
    """Return a float32 as the sum of its rounding to TF32 and the remainder."""
    high = ((value.bitcast_to(INT32) + 2**12) & TF32_MASK).bitcast_to(FLOAT32)
    return high, value - high


class BlockBuilder(FunctionBuilder, ABC):
    """Between intervals, code must be equal in all threads, and must not store anything."""

    block_index: Value
    shared_memory: Pointer  # to 32-bit words

    def __init__(self, thread_count: int) -> None:
        super().__init__()
        self.thread_count = thread_count  # a power of two
        self._declarations['!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'] = None

    @abstractmethod
    def emit_interval(self) -> AbstractContextManager[Value]:
        """Yield the thread's index, for code that ends with a barrier."""

    @abstractmethod
    def reduce_lane_group(
        self,
        values: Sequence[Value],
        combines: Sequence[Combine],
        group: LaneGroup,
        task: Value,
        task_count: int,
    ) -> AbstractContextManager[list[Value]]:
        """Combine each of `values` over a group. One of its lanes runs the body, with the totals.

        Whole warps must run this, and `task` must be the lane's index modulo `WARP_SIZE`.
        """

    def multiply_fragments(
        self,
        load_left: FragmentLoader,
        load_right: FragmentLoader,
        lane: Value,
        sums: Sequence[Value],
    ) -> list[Value]:
        """Add a warp's product to `sums`, which has two for each row and column of the fragments.

        This version needs no tensor core. Each lane loads the fragments of the lanes that its own
        results depend on.
        """
        group, position = lane >> 2, lane & 3
        with self.emit_range(0, 4, carried=sums) as loop:
            rows = load_left(group, loop.index)
            even, odd = (load_right(position * 2 + i, loop.index) for i in (0, 1))
            columns = [column for pair in zip(even, odd, strict=True) for column in pair]
            factors = ((row, column) for row in rows for column in columns)
            loop.carried_values = [
                ir.multiply_add(row[1], column[1], ir.multiply_add(row[0], column[0], total))
                for (row, column), total in zip(factors, loop.carried_values, strict=True)
            ]
        return loop.carried_values

    def to_index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.create_constant(number, INT32)

    @contextmanager
    def emit_range(
        self,
        start: Value | int,
        stop: Value | int,
        step: Value | int = 1,
        carried: Sequence[Value] = (),
        may_unroll: bool = True,
    ) -> Iterator[Loop]:
        """Emit a loop over 32-bit indices, which may be empty."""
        starts = [self.to_index(start), *carried]
        if type(start) is type(stop) is type(step) is int and 0 < stop - start <= step:
            yield Loop(starts[0], starts[1:])
            return
        preheader, header = self._current_block, f"range{len(self._lines)}"
        self.emit_instruction(f"br label %{header}")
        self._start_block(header)
        first_line = len(self._lines)
        phis = [self.emit_value("", value.element_type, value.lane_count) for value in starts]
        self.emit_instruction(f"br {phis[0] < stop}, label %in_{header}, label %after_{header}")
        self._start_block(f"in_{header}")
        loop = Loop(phis[0], phis[1:])
        yield loop
        ends = [self.emit_value(f"add nsw {phis[0]}, {self.to_index(step).name}", INT32)]
        for line, pair in enumerate(
            zip(starts, ends + loop.carried_values, strict=True), first_line
        ):
            self._lines[line] += self._format_phi(pair[0], preheader, pair[1], self._current_block)
        self.emit_instruction(f"br label %{header}{'' if may_unroll else ', !llvm.loop !0'}")
        self._start_block(f"after_{header}")
        loop.carried_values = phis[1:]

    @contextmanager
    def emit_guard(
        self, condition: Value | None, defaults: Sequence[Value] = ()
    ) -> Iterator[list[Value]]:
        """Run the body unless `condition` is false. It may replace the yielded values."""
        values, before = list(defaults), self._current_block
        if condition is None:
            yield values
            return
        with self.emit_if(condition):
            yield values
            inside = self._current_block
        values[:] = [
            self.emit_value(self._format_phi(x, before, new, inside), x.element_type, x.lane_count)
            for x, new in zip(defaults, values, strict=True)
        ]
