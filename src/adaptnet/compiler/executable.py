"""A schedule as a function of tensors, for a caller that builds no program of its own."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from adaptnet.compiler.cpu.program import CpuProgram
from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.graph import BATCH, LoweringError, find_batch_axis, resolve_shape
from adaptnet.compiler.passes.chunking import Phase
from adaptnet.compiler.runtime.emitter import ScheduleEmitter, get_storage_dtype, select_chunk_size
from adaptnet.compiler.schedule import Schedule
from adaptnet.compiler.tracing.tracer import VIOLATION, VIOLATION_REASON


class Executable:
    def __init__(
        self,
        workspace: CpuWorkspace,
        schedule: Schedule,
        sizes: Mapping[str, int],
        max_chunk_size: int,
    ) -> None:
        """`sizes` has those of the symbols. Under `can_resize_batch`, a call's rows may differ."""
        self._workspace, self._ports, self._sizes = workspace, schedule.ports, sizes
        self._programs: dict[tuple[Phase, int, bool], CpuProgram] = {}
        self._chunk_size = select_chunk_size(schedule, sizes.get(BATCH, 1), max_chunk_size)
        self._arrays = {
            name: workspace.allocate_tensor(
                resolve_shape(port.shape, {**sizes, BATCH: self._chunk_size}),
                port.lane_dim,
                get_storage_dtype(port.dtype),
            )
            for name, port in self._ports.items()
        }
        self._emitter = ScheduleEmitter(workspace, schedule, self._arrays, sizes, self._chunk_size)

    def _run_phase(self, phase: Phase, row_count: int = 1, accumulate: bool = False) -> None:
        if (program := self._programs.get(key := (phase, row_count, accumulate))) is None:
            program = self._programs[key] = CpuProgram(self._workspace)
            self._emitter.emit_phase(program, *key)
        program.run()

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the outputs. An input that is omitted keeps its last value, initially zero."""
        ports, arrays = self._ports, self._arrays
        sources = {name: x.detach().numpy() for name, x in inputs.items() if name in ports}
        # By name, the slices that precede the batch dimension.
        prefixes = {
            name: (slice(None),) * dim
            for name, port in ports.items()
            if (dim := find_batch_axis(port.shape)) is not None
        }
        counts = (sources[name].shape[len(prefixes[name])] for name in sources.keys() & prefixes)
        row_count = next(counts, self._sizes.get(BATCH, 1))
        outputs = {
            name: np.empty(
                resolve_shape(port.shape, {**self._sizes, BATCH: row_count}), arrays[name].dtype
            )
            for name, port in ports.items()
            if port.is_output
        }
        for name in sources.keys() - prefixes:
            arrays[name][...] = sources[name]
        self._run_phase(Phase.PROLOGUE)
        for start in range(0, row_count, self._chunk_size):
            size = min(self._chunk_size, row_count - start)
            chunk, rows = slice(size), slice(start, start + size)
            for name in sources.keys() & prefixes:
                arrays[name][*prefixes[name], chunk] = sources[name][*prefixes[name], rows]
            self._run_phase(Phase.ROWS, size, accumulate=start > 0)
            for name in outputs.keys() & prefixes:
                outputs[name][*prefixes[name], rows] = arrays[name][*prefixes[name], chunk]
        self._run_phase(Phase.EPILOGUE)
        for name in outputs.keys() - prefixes:
            outputs[name][...] = arrays[name]
        if outputs.pop(VIOLATION, 0):
            raise LoweringError(VIOLATION_REASON)
        return {name: torch.from_numpy(array) for name, array in outputs.items()}
