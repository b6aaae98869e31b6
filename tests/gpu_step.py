"""Runs a schedule as a GPU kernel, on a card or in emulation."""

import functools

import numpy as np
import torch
from compiled_step import bind_step

from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.gpu.device import Arenas, upload_array
from adaptnet.compiler.gpu.kernel import GpuKernel
from adaptnet.compiler.gpu.operands import ROW_COUNT, LoopIndex
from adaptnet.compiler.gpu.program import Expression, GpuProgram, GpuWorkspace
from adaptnet.compiler.graph import BATCH, resolve_shape
from adaptnet.compiler.runtime.emitter import ScheduleEmitter, get_storage_dtype, select_chunk_size
from adaptnet.compiler.runtime.program import Operand
from adaptnet.compiler.tracing.tracer import VIOLATION


def copy_chunk_row(table, offset, row):
    return table(offset + row)


def build_kernel(schedule, inputs, limits, max_chunk_size):
    """Return the kernel, and its arrays by name. Those of the batch hold one chunk."""
    row_count, workspace = len(inputs["x"]), GpuWorkspace(inputs["x"].detach().numpy().dtype)
    chunk_size = select_chunk_size(schedule, row_count, max_chunk_size)
    arrays, tables = {}, {}
    for name, port in schedule.ports.items():
        shape, dtype = resolve_shape(port.shape, {BATCH: chunk_size}), get_storage_dtype(port.dtype)
        arrays[name] = workspace.allocate_tensor(shape, port.lane_dim, dtype)
        if name in ("x", "y") and row_count > 1:
            tables[name] = np.moveaxis(inputs[name].detach().numpy().astype(dtype), 0, -1)[None]
        elif name in inputs:
            arrays[name][...] = inputs[name].detach().numpy()

    def load_rows(program, _):
        for name, table in tables.items():
            sources = [Operand(table), Counter.BATCH_OFFSET, LoopIndex(0)]
            program.emit_elementwise(copy_chunk_row, sources, [arrays[name]])

    program = GpuProgram(workspace)
    program.emit_assignment(ROW_COUNT, Expression.from_input(np.int32(row_count)))
    emitter = ScheduleEmitter(workspace, schedule, arrays, {BATCH: row_count}, chunk_size)
    emitter.emit(program, row_count, load_rows)
    return GpuKernel(program, [], limits), arrays


def run_gpu_step(device, schedule, module, batch, max_chunk_size=32):
    """Run two blocks, which must give equal bits."""
    inputs = bind_step(module, None, *batch)[1]
    kernel, arrays = build_kernel(schedule, inputs, device.limits, max_chunk_size)
    arenas = Arenas(kernel, 2, device.torch_device)
    device.load_kernel(kernel).result()(upload_array(arenas.addresses, device.torch_device), [])
    names = [name for name, port in schedule.ports.items() if port.is_output]
    first, second = ({x: arenas.get_view(arrays[x])[i].cpu() for x in names} for i in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    assert not first.pop(VIOLATION, 0)
    return inputs | first


def create_gpu_runner(device):
    return functools.partial(run_gpu_step, device)
