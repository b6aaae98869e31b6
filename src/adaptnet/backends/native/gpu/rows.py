"""Gathers rows from tables in the GPU's memory, whose addresses each job has in its arena."""

import numpy as np

from adaptnet.backends.native.batch_loader import RowSource, SplitTables
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.kernels.elementwise import KernelBody
from adaptnet.compiler.codegen.llvm_ir import ELEMENT_TYPES, INT32, INT64, Value, clamp_max
from adaptnet.compiler.gpu.operands import ROW_COUNT, BlockInput, LoopIndex, Variable
from adaptnet.compiler.gpu.program import GpuProgram, GpuWorkspace

# The address of a launch's (steps, batch size) positions in each job's row order.
POSITIONS = Variable("positions")


class DeviceRows(RowSource[GpuProgram]):
    """The rows from `Counter.ROW` on: of the split, or of `POSITIONS` if they are shuffled."""

    def __init__(self, workspace: GpuWorkspace, tables: SplitTables, is_shuffled: bool) -> None:
        super().__init__(workspace, tables)
        self._is_shuffled = is_shuffled
        self.x_address, self.labels_address, self.order_address = (
            workspace.allocate_zeros(dtype=np.int64) for _ in range(3)
        )

    def emit_gather(
        self, program: GpuProgram, row_count: int, x: np.ndarray, labels: np.ndarray | None
    ) -> None:
        rows = program.workspace.get_scratch_matrix("rows", 1, row_count, np.int32)
        inputs: list[BlockInput] = [Counter.ROW, Counter.BATCH_OFFSET, ROW_COUNT, LoopIndex(0)]
        inputs += [POSITIONS, self.order_address] * self._is_shuffled
        program.emit_elementwise(_select_row, inputs, [rows[0]], is_vectorized=False)
        for address, out in ((self.x_address, x), (self.labels_address, labels)):
            if out is not None and out.size:
                body = KernelBody(_load_element, (ELEMENT_TYPES[out.dtype], len(out)))
                inputs = [address, rows.T, LoopIndex(1)]
                program.emit_elementwise(body, inputs, [out.T[:row_count]], is_vectorized=False)


def _select_row(first: Value, offset: Value, count: Value, index: Value, *tables: Value) -> Value:
    """Past the end of a batch, its last row is repeated."""
    row = first + clamp_max(offset + index, count - 1)
    for address in tables:
        row = (row.builder.cast_to_pointer(address, INT32) + row).load()
    return row


def _load_element(element_type: str, width: int, table: Value, row: Value, column: Value) -> Value:
    return (
        table.builder.cast_to_pointer(table, element_type) + row.cast_to(INT64) * width + column
    ).load()
