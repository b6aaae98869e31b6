"""The matmul kernels."""

from dataclasses import dataclass

from adaptnet.compiler.codegen.kernels.elementwise import Access, KernelBody, OperandSpec
from adaptnet.compiler.codegen.llvm_ir import FunctionBuilder, Value, multiply_add
from adaptnet.compiler.codegen.target import CpuTarget

MAX_TILE_ROWS = 8  # Each needs a register for its address.


def compute_max_tile_rows(vector_count: int, register_count: int) -> int:
    """Reserve registers for a row of the right matrix and an element of the left one."""
    return min(MAX_TILE_ROWS, max(1, (register_count - 1) // vector_count - 1))


@dataclass(frozen=True)
class TiledMatmulKernel:
    """out = epilogue(addend + left @ right, *epilogue_inputs), one register tile at a time.

    Each element is summed in the order of the inner dimension. So the result does not depend on the
    partition into tiles, blocks and threads.

    Arguments: the tile counts along rows and columns, the inner dimension's size, `left` with both
    of its strides, `right`, `out`, any `addend`, and the `epilogue_inputs`.
    """

    element_type: str
    rows_per_tile: int
    vectors_per_tile: int
    has_addend: bool = False
    epilogue: KernelBody | None = None
    epilogue_inputs: tuple[OperandSpec, ...] = ()  # each a matrix, accessed by vector or by row

    def emit_ir(self, builder: FunctionBuilder, target: CpuTarget) -> None:
        element_type, lanes = self.element_type, target.get_lane_count(self.element_type)
        row_tile_count, column_tile_count, depth = (builder.read_integer() for _ in range(3))
        left, left_stride = builder.read_matrix(element_type), builder.read_integer()
        right, out = builder.read_matrix(element_type), builder.read_matrix(element_type)
        addend = builder.read_matrix(element_type) if self.has_addend else None
        extras = [builder.read_matrix(spec.element_type) for spec in self.epilogue_inputs]
        rows, offsets = range(self.rows_per_tile), range(0, self.vectors_per_tile * lanes, lanes)
        positions = [(i, offset) for i in rows for offset in offsets]

        # A panel of `right` stays in the L1 cache while the inner loop runs over `left`.
        with (
            builder.emit_loop(column_tile_count) as column_tiles,
            builder.emit_loop(row_tile_count) as row_tiles,
        ):
            row, column = row_tiles.index * len(rows), column_tiles.index * offsets.stop
            sums = [builder.create_constant(0, element_type, lanes)] * len(positions)
            if addend:
                addend_rows = [addend.get_row(row + i) + column for i in rows]
                sums = [(addend_rows[i] + offset).load(lanes) for i, offset in positions]
            left_rows, panel = [left.get_row(row + i) for i in rows], right.start + column

            with builder.emit_loop(depth, sums) as inner:
                right_row = panel + inner.index * right.row_stride
                left_offset = inner.index * left_stride
                vectors = [(right_row + offset).load(lanes) for offset in offsets]
                totals, inner.carried_values = iter(inner.carried_values), []
                for left_row in left_rows:
                    factor = (left_row + left_offset).load().broadcast(lanes)
                    inner.carried_values += [multiply_add(factor, v, next(totals)) for v in vectors]

            totals = iter(inner.carried_values)
            for i in rows:
                out_row = out.get_row(row + i) + column
                sources = [
                    start + column
                    if spec.access is Access.VECTOR
                    else start.load().broadcast(lanes)
                    for spec, extra in zip(self.epilogue_inputs, extras, strict=True)
                    for start in [extra.get_row(row + i)]
                ]
                for offset, total in zip(offsets, totals, strict=False):
                    loaded = [
                        x if isinstance(x, Value) else (x + offset).load(lanes) for x in sources
                    ]
                    result = (
                        self.epilogue.emit([total, *loaded], total)[0] if self.epilogue else total
                    )
                    (out_row + offset).store(result)
