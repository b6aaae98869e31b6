"""`Program` for a CPU."""

from collections.abc import Callable
from typing import Self

from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.cpu import contraction, elementwise
from adaptnet.compiler.cpu.call_list import CallList
from adaptnet.compiler.runtime.program import Accumulate


class CpuProgram(CallList):
    emit_elementwise = elementwise.emit_elementwise
    emit_contraction = contraction.emit_contraction

    def create_empty(self) -> Self:
        return type(self)(self.workspace)

    def emit_chunks(
        self, row_count: int, chunk_size: int, emit_chunk: Callable[[Self, int, Accumulate], None]
    ) -> None:
        """Each chunk also advances `Counter.ROW`."""

        def build_chunk(size: int, accumulate: bool) -> CallList:
            emit_chunk(chunk := self.create_empty(), size, accumulate)
            chunk.increment_counters({Counter.ROW: size, Counter.BATCH_OFFSET: size})
            return chunk

        full_chunk_count, remainder = divmod(row_count, chunk_size)
        self.extend(build_chunk(min(row_count, chunk_size), accumulate=False))
        if full_chunk_count > 1:
            self.emit_loop(full_chunk_count - 1, build_chunk(chunk_size, accumulate=True))
        if remainder and full_chunk_count:
            self.extend(build_chunk(remainder, accumulate=True))
