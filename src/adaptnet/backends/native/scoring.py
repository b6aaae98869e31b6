"""Emits the code that scores weights on a split."""

from functools import partial

import numpy as np

from adaptnet.backends.native.batch_loader import BatchLoader, RowSource, Settings
from adaptnet.backends.native.job_functions import (
    ARGUMENT,
    METRIC_CONSTANT,
    SCORE,
    WEIGHT,
    count_scores,
)
from adaptnet.backends.native.job_tracing import trace_job
from adaptnet.backends.native.weight_layout import NativeLayout
from adaptnet.backends.scoring import create_metric_constants
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.codegen.llvm_ir import Value
from adaptnet.compiler.graph import BATCH
from adaptnet.compiler.passes.layout import select_lane_dim
from adaptnet.compiler.runtime.emitter import ScheduleEmitter
from adaptnet.compiler.runtime.program import Program
from adaptnet.compiler.runtime.workspace import Workspace
from adaptnet.compiler.schedule import Schedule
from adaptnet.compiler.tracing.tracer import VIOLATION


class Scoring:
    """Owns the evaluated weights. Members may differ in hyperparameters and in data."""

    def __init__(self, spec: TrainingSpec, workspace: Workspace, chunk_size: int) -> None:
        self.workspace, self.job, self._chunk_size = workspace, trace_job(spec), chunk_size
        self.layout = NativeLayout(workspace, spec.network, self.job.lane_dims)
        self.weights = self.layout.allocate_vector()
        self.violation = workspace.allocate_zeros(dtype=np.int32)
        self.sums = workspace.allocate_zeros(count_scores(spec), dtype=np.float64)
        self._arrays = {WEIGHT + name: x for name, x in self.layout.get_views(self.weights).items()}
        self._arrays |= {f"{SCORE}{i}": self.sums[i, ...] for i in range(len(self.sums))}
        self.arguments = {
            ARGUMENT + x: workspace.allocate_zeros(dtype=np.float64)
            for x in self.job.variable_arguments
        }
        self._arrays |= self.arguments | {VIOLATION: self.violation}
        for name, tensor in create_metric_constants([spec]).items():
            shape, dtype = tensor.shape, tensor.numpy().dtype
            self._arrays[METRIC_CONSTANT + name] = workspace.allocate_tensor(
                shape, select_lane_dim(shape), dtype
            )
        self._emitters: dict[tuple[Schedule, int], tuple[ScheduleEmitter, BatchLoader]] = {}

    def list_settings(self, spec: TrainingSpec) -> Settings:
        constants = create_metric_constants([spec]).items()
        settings: Settings = [
            (self._arrays[METRIC_CONSTANT + name], x.numpy()) for name, x in constants
        ]
        values = spec.config.trainer.objective_arguments
        return settings + [
            (x, values[name.removeprefix(ARGUMENT)]) for name, x in self.arguments.items()
        ]

    def emit_block[P: Program](
        self, program: P, source: RowSource[P], schedule: Schedule, row_count: int
    ) -> None:
        """Append the code that adds the score terms of the next `row_count` rows to `sums`."""
        # The splits share the chunks of a schedule that does not depend on their row counts.
        if (key := (schedule, 0 if schedule.can_resize_batch else row_count)) not in self._emitters:
            chunk_size = self._chunk_size if schedule.is_chunkable else row_count
            loader = BatchLoader(self.workspace, schedule, source.tables, chunk_size)
            arrays, sizes = self._arrays | loader.arrays, self.job.sizes | {BATCH: row_count}
            emitter = ScheduleEmitter(self.workspace, schedule, arrays, sizes, chunk_size)
            self._emitters[key] = emitter, loader
        emitter, loader = self._emitters[key]
        emitter.emit(program, row_count, partial(loader.emit_load, source))


def emit_move(program: Program, sums: np.ndarray, totals: np.ndarray) -> None:
    """Append a call that copies the few `sums` to `totals`, and zeroes them."""
    program.emit_elementwise(_reset_accumulator, [sums], [sums, totals], is_vectorized=False)


def _reset_accumulator(value: Value) -> list[Value]:
    return [value.create_constant(0), value]
