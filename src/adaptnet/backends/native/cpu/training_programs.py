"""Builds the programs for a member's steps, epochs and evaluations."""

from dataclasses import dataclass

import numpy as np

from adaptnet.backends.native.batch_loader import SplitTables
from adaptnet.backends.native.cpu.scorer import IndexedRows, NativeScorer
from adaptnet.backends.native.gradient import Gradient
from adaptnet.backends.native.results import SQUARED_NORM_INDEX, get_result_slices
from adaptnet.backends.native.scoring import emit_move
from adaptnet.backends.native.update import Update
from adaptnet.backends.process_group import ProcessGroup
from adaptnet.backends.resource_estimates import MAX_TRAINING_CHUNK_SIZE
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.cpu.operations import RowIndices, emit_copy_to_slot, emit_shuffle
from adaptnet.compiler.cpu.program import CpuProgram
from adaptnet.compiler.runtime.program import copy_value


@dataclass(frozen=True)
class CallSpec:
    """One call into machine code: `repeat_count` times, some steps and an optional evaluation."""

    first_step: int  # its index in the epoch
    step_count: int  # The steps lie within one epoch, unless `first_step` is 0.
    should_evaluate: bool
    repeat_count: int = 1


class TrainingPrograms:
    def __init__(
        self, scorer: NativeScorer, update: Update, process_group: ProcessGroup, slot_count: int
    ) -> None:
        self._scorer, self._update, self._process_group = scorer, update, process_group
        self._workspace, spec = scorer.workspace, scorer.spec
        self._row_count, self._batch_size = spec.rows_per_epoch, spec.batch_size
        self._steps_per_epoch, zeros = spec.steps_per_epoch, scorer.workspace.allocate_zeros

        # Each evaluation of a call stores its weights and its results in one slot of these.
        self.weight_snapshots = zeros(slot_count, scorer.layout.size)
        self._training_results, self._validation_results = get_result_slices(spec)
        result_count = scorer.workspace.pad_to_vectors(self._validation_results.stop)
        self.results = zeros(slot_count, result_count, dtype=np.float64)
        self._latest_results = zeros(result_count, dtype=np.float64)
        self.gradient = Gradient(
            spec, scorer, update.weights, update.grads, MAX_TRAINING_CHUNK_SIZE
        )
        self._loss_scales = {
            size: np.array(1 / size, self._workspace.dtype) for size in spec.batch_sizes
        }

        self.row_order = zeros(self._row_count, dtype=np.int32)  # from `create_row_order`
        self._shuffled_rows = zeros(self._row_count + self._workspace.lane_count, dtype=np.int32)
        self.update_program = CpuProgram(self._workspace)
        update.emit_step(self.update_program)
        self.update_program.increment_counters({Counter.STEP: 1, Counter.STEP_IN_CALL: 1})
        self.bind_dataset()

    def bind_dataset(self) -> None:
        """Rebuild the programs that read the dataset of the scorer's `spec`."""
        tables = SplitTables(self._scorer.spec, "train")
        self.row_order[:] = self._shuffled_rows[:] = 0
        self._row_indices = RowIndices(self._shuffled_rows, tables.row_count)
        self._call_programs: dict[CallSpec, CpuProgram] = {}

        self.epoch_start_program = start = CpuProgram(self._workspace)
        order = RowIndices(self.row_order, tables.row_count)
        if self._scorer.spec.should_shuffle:
            emit_shuffle(start, order, self._row_indices)
        else:
            outputs = [self._shuffled_rows[: self._row_count]]
            start.emit_elementwise(copy_value, [order.indices], outputs, is_vectorized=False)
        emit_move(start, self.gradient.term_sums, self._latest_results[self._training_results])
        start.increment_counters({Counter.ROW: 0, Counter.EPOCH: 1}, reset=Counter.ROW)

        source, sizes = IndexedRows(self._workspace, tables, self._row_indices), self._loss_scales
        self.gradient_programs = {n: self._build_gradient_program(source, n) for n in sizes}
        self._step_programs = {size: CpuProgram(self._workspace) for size in sizes}
        for size, step in self._step_programs.items():
            step.extend(self.gradient_programs[size])
            step.extend(self.update_program)
        self.evaluation_program = self._build_evaluation_program()

    def _build_gradient_program(self, source: IndexedRows, batch_size: int) -> CpuProgram:
        """Build the gradient of this rank's shard of the batch that starts at `Counter.ROW`."""
        program = CpuProgram(self._workspace)
        shard = self._process_group.get_batch_shard(batch_size)
        if shard.start or self.gradient.reads_batch_offset:
            offsets = {Counter.ROW: shard.start, Counter.BATCH_OFFSET: shard.start}
            program.increment_counters(offsets, reset=Counter.BATCH_OFFSET)
        if row_count := shard.stop - shard.start:
            self.gradient.emit(program, source, row_count, self._loss_scales[batch_size])
        if shard.stop < batch_size:
            program.increment_counters({Counter.ROW: batch_size - shard.stop})
        return program

    def get_call_program(self, call: CallSpec) -> CpuProgram:
        if call not in self._call_programs:
            program, body = CpuProgram(self._workspace), CpuProgram(self._workspace)
            epoch_count, remainder = divmod(call.step_count, self._steps_per_epoch)
            if epoch_count:
                body.emit_loop(epoch_count, self._build_steps_program(0, self._steps_per_epoch))
            if remainder:
                body.extend(self._build_steps_program(call.first_step, remainder))
            if call.should_evaluate:
                body.extend(self.evaluation_program)
            self._update.start_call(program, call.repeat_count * call.step_count)
            program.emit_loop(call.repeat_count, body)
            self._call_programs[call] = program
        return self._call_programs[call]

    def _build_steps_program(self, first_step: int, step_count: int) -> CpuProgram:
        program, stop = CpuProgram(self._workspace), first_step + step_count
        full_batch_count, remainder = divmod(self._row_count, self._batch_size)
        if first_step == 0:
            program.extend(self.epoch_start_program)
        full_step = self._step_programs[self._batch_size]
        program.emit_loop(min(stop, full_batch_count) - first_step, full_step)
        if stop > full_batch_count:
            program.extend(self._step_programs[remainder])
        return program

    def _build_evaluation_program(self) -> CpuProgram:
        program, results, spec = (
            CpuProgram(self._workspace),
            self._latest_results,
            self._scorer.spec,
        )
        emit_move(program, self.gradient.term_sums, results[self._training_results])
        self._update.measure_squared_norm(program, results[SQUARED_NORM_INDEX, ...])
        if spec.has_validation:
            sums = results[self._validation_results]
            program.extend(self._scorer.build_scoring_program("val", sums))
        emit_copy_to_slot(program, results, self.results)
        emit_copy_to_slot(program, self._scorer.weights, self.weight_snapshots)
        program.increment_counters({Counter.SLOT: 1})
        return program
