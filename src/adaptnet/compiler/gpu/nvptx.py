"""`BlockBuilder` for an NVIDIA GPU of compute capability 8.0 or more."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from adaptnet.compiler.codegen.llvm_ir import (
    FLOAT32,
    INT32,
    INT64,
    PLACEHOLDER_NAME,
    Pointer,
    Value,
)
from adaptnet.compiler.gpu.builder import (
    BlockBuilder,
    Combine,
    FragmentLoader,
    LaneGroup,
    split_float,
)

_MMA = (
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
_MMA_RESULT = "{float, float, float, float}"


class NvptxBuilder(BlockBuilder):
    pointer_type = "ptr addrspace(1)"

    def __init__(self, thread_count: int) -> None:
        super().__init__(thread_count)
        self.shared_memory = Pointer(self, "@shared", INT32, "ptr addrspace(3)")
        self.block_index = self._emit_assembly("mov.u32 $0, %ctaid.x;", "=r", INT32)

    def read_integer(self) -> Value:
        self._argument_count += 1
        return Value(self, f"%argument{self._argument_count - 1}", INT64)

    def to_source(self) -> str:
        parameters = ", ".join(f"i64 %argument{i}" for i in range(self._argument_count))
        return "\n".join(
            [
                "@shared = external addrspace(3) global [0 x i32], align 16",
                *self._declarations,
                f"define ptx_kernel void @{PLACEHOLDER_NAME}({parameters}) #0 {{",
                *self._lines,
                "ret void",
                "}",
                # Like the CPU target, it flushes subnormal numbers to zero.
                'attributes #0 = {convergent nounwind "denormal-fp-math-f32"="preserve-sign"}',
            ]
        )

    def _emit_assembly(
        self, text: str, constraints: str, result_type: str, *inputs: Value
    ) -> Value:
        call = f'call {result_type} asm sideeffect "{text}", "{constraints}"'
        return self.emit_value(f"{call}({', '.join(map(str, inputs))}) convergent", result_type)

    @contextmanager
    def emit_interval(self) -> Iterator[Value]:
        # The index is read anew, or LLVM would hoist every address out of the step loop, and spill.
        yield self._emit_assembly("mov.u32 $0, %tid.x;", "=r", INT32) & (self.thread_count - 1)
        self.emit_instruction('call void asm sideeffect "bar.sync 0;", "~{memory}"() convergent')

    def _exchange_lanes(self, value: Value, distance: int) -> Value:
        """Return the scalar `value` of the lane whose index is this one's xor `distance`."""
        if value.element_type in (INT32, FLOAT32):
            text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"
            word = self._emit_assembly(text, "=r,r", INT32, value.bitcast_to(INT32))
            return word.bitcast_to(value.element_type)
        bits = value.bitcast_to(INT64)
        low, high = (
            self._exchange_lanes(half.cast_to(INT32), distance).cast_to(INT64)
            for half in (bits, bits >> 32)
        )
        return (low | (high << 32)).bitcast_to(value.element_type)

    @contextmanager
    def reduce_lane_group(
        self,
        values: Sequence[Value],
        combines: Sequence[Combine],
        group: LaneGroup,
        task: Value,
        task_count: int,
    ) -> Iterator[list[Value]]:
        totals = list(values)
        for level in range(group.size.bit_length() - 1):
            pairs = zip(combines, totals, strict=True)
            totals = [f(x, self._exchange_lanes(x, group.stride << level)) for f, x in pairs]
        with self.emit_if((task & ((group.size - 1) * group.stride)).compare_equal(0)):
            yield totals

    def multiply_fragments(
        self,
        load_left: FragmentLoader,
        load_right: FragmentLoader,
        lane: Value,
        sums: Sequence[Value],
    ) -> list[Value]:
        """In float32, three TF32 products on the tensor cores give float32's accuracy."""
        if sums[0].element_type != FLOAT32:
            return super().multiply_fragments(load_left, load_right, lane, sums)
        rows, columns = (
            [[split_float(value) for value in pair] for pair in load(lane >> 2, lane & 3)]
            for load in (load_left, load_right)
        )
        totals = list(sums)
        for row in range(0, len(rows), 2):
            left = [rows[row + i][k] for k in (0, 1) for i in (0, 1)]
            for column, right in enumerate(columns):
                # A tensor core truncates its sums, so the long sum is kept outside of it.
                products = [self.create_constant(0, FLOAT32)] * 4
                for i, j in ((1, 0), (0, 1), (0, 0)):  # the high (0) and the low (1) parts
                    factors = [x[i] for x in left] + [x[j] for x in right]
                    products = self._emit_mma(factors, products)
                for i, product in enumerate(products):
                    totals[((row + i // 2) * len(columns) + column) * 2 + i % 2] += product
        return totals

    def _emit_mma(self, factors: list[Value], addends: list[Value]) -> list[Value]:
        words = [factor.bitcast_to(INT32) for factor in factors]
        constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
        result = self._emit_assembly(_MMA, constraints, _MMA_RESULT, *words, *addends)
        return [self.emit_value(f"extractvalue {result}, {i}", FLOAT32) for i in range(4)]
