"""Emits the code that loads a batch and computes its gradient."""

import numpy as np

from adaptnet.backends import dropout
from adaptnet.backends.native import job_functions as names
from adaptnet.backends.native.batch_loader import BatchLoader, RowSource, Settings, SplitTables
from adaptnet.backends.native.scoring import Scoring
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler import hashing
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.llvm_ir import Value
from adaptnet.compiler.graph import BATCH
from adaptnet.compiler.runtime.emitter import ScheduleEmitter, select_chunk_size
from adaptnet.compiler.runtime.program import Input, Program, copy_value
from adaptnet.compiler.tracing.tracer import VIOLATION
from adaptnet.config import Config


class Gradient:
    def __init__(
        self,
        spec: TrainingSpec,
        scoring: Scoring,
        weights: np.ndarray,
        grads: np.ndarray,
        max_chunk_size: int,
    ) -> None:
        self._workspace, self._job, layout = scoring.workspace, scoring.job, scoring.layout
        self._max_chunk_size = max_chunk_size
        zeros, pad = self._workspace.allocate_zeros, self._workspace.pad_to_vectors
        self.term_sums = zeros(1 + len(spec.traits.term_names), dtype=np.float64)  # the loss first
        self._seed_key, self._step = zeros(dtype=np.int32), zeros(dtype=np.int32)
        self._has_draws = names.has_position_keys(spec)
        self._unit_keys = [zeros(pad(n + 1), dtype=np.int32) for n in self._job.dropout_widths]
        self._arrays = {
            **{names.WEIGHT + name: view for name, view in layout.get_views(weights).items()},
            **{names.GRADIENT + name: view for name, view in layout.get_views(grads).items()},
            **{f"{names.UNIT_KEYS}{index}": keys for index, keys in enumerate(self._unit_keys)},
            **{f"{names.TERM_SUM}{i}": self.term_sums[i, ...] for i in range(len(self.term_sums))},
            **scoring.arguments,
            names.SEED_KEY: self._seed_key,
            names.STEP: self._step,
            names.DROPOUT_THRESHOLD: zeros(dtype=np.int32),
            names.DROPOUT_SCALE: zeros(),
            VIOLATION: scoring.violation,
        }
        # By the row count, and the identity of the loss scale.
        self._emitters: dict[tuple[int, int], tuple[ScheduleEmitter, BatchLoader, np.ndarray]] = {}

    @property
    def reads_batch_offset(self) -> bool:
        return bool(self._unit_keys) or self._has_draws

    def list_settings(self, config: Config) -> Settings:
        if not self.reads_batch_offset:
            return []
        rate = config.model.dropout
        return [
            (self._seed_key, dropout.compute_seed_key(config.seed)),
            (self._arrays[names.DROPOUT_THRESHOLD], dropout.compute_threshold(rate)),
            (self._arrays[names.DROPOUT_SCALE], 1 / (1 - rate)),
        ]

    def _get_emitter(
        self, tables: SplitTables, row_count: int, loss_scale: np.ndarray
    ) -> tuple[ScheduleEmitter, BatchLoader, np.ndarray]:
        if (key := (row_count, id(loss_scale))) not in self._emitters:
            workspace, schedule = self._workspace, self._job.get_gradient_schedule(int(row_count))
            chunk_size = select_chunk_size(schedule, int(row_count), self._max_chunk_size)
            loader = BatchLoader(workspace, schedule, tables, chunk_size)
            keys = workspace.allocate_zeros(workspace.pad_to_vectors(chunk_size), dtype=np.int32)
            arrays = self._arrays | loader.arrays
            arrays |= {names.POSITION_KEYS: keys, names.LOSS_SCALE: loss_scale}
            sizes = self._job.sizes | {BATCH: row_count}
            emitter = ScheduleEmitter(workspace, schedule, arrays, sizes, chunk_size)
            self._emitters[key] = emitter, loader, keys
        return self._emitters[key]

    def emit[P: Program](
        self, program: P, source: RowSource[P], row_count: int, loss_scale: np.ndarray
    ) -> None:
        """Append the gradient of `loss_scale` times the summed loss of the next rows."""
        get_range = self._workspace.get_index_range
        emitter, loader, position_keys = self._get_emitter(source.tables, row_count, loss_scale)
        if self._has_draws:
            program.emit_elementwise(copy_value, [Counter.STEP], [self._step])
        for index, keys in enumerate(self._unit_keys):
            inputs: list[Input] = [Counter.STEP, np.int32(index), get_range(len(keys))]
            program.emit_elementwise(hashing.compute_unit_key, inputs, [keys])

        def load_rows(chunk: P, chunk_size: int) -> None:
            loader.emit_load(source, chunk, chunk_size)
            if self.reads_batch_offset:
                columns = get_range(len(position_keys))
                inputs: list[Input] = [self._seed_key, Counter.BATCH_OFFSET, columns]
                chunk.emit_elementwise(_compute_position_key, inputs, [position_keys])

        emitter.emit(program, row_count, load_rows)


def _compute_position_key(seed_key: Value, batch_offset: Value, column: Value) -> Value:
    return hashing.compute_position_key(seed_key, batch_offset + column)
