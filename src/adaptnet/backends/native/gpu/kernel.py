"""The kernel that trains and scores a member. A launch's table of steps says what each one does.

So it depends on the network and the batch size, but not on the number of rows or of epochs.
"""

import math
import operator
from collections.abc import Iterable
from enum import IntFlag

import numpy as np

from adaptnet.backends.native import results
from adaptnet.backends.native.batch_loader import SplitTables
from adaptnet.backends.native.gpu.rows import POSITIONS, DeviceRows
from adaptnet.backends.native.gradient import Gradient
from adaptnet.backends.native.job_tracing import TracedBuiltIn, trace_job
from adaptnet.backends.native.scoring import Scoring, emit_move
from adaptnet.backends.native.update import Update
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.llvm_ir import FLOAT64, INT32, Value, clamp_max
from adaptnet.compiler.gpu.kernel import DeviceLimits, GpuKernel
from adaptnet.compiler.gpu.operands import ROW_COUNT, Variable
from adaptnet.compiler.gpu.program import Expression, GpuProgram, GpuWorkspace
from adaptnet.compiler.graph import BATCH, Symbol
from adaptnet.compiler.runtime.program import Operand, PerStepInput, copy_value
from adaptnet.compiler.schedule import Schedule

MAX_STEPS_PER_LAUNCH = 2048
_MAX_SLOT_COUNT, SLOT_BYTES = 256, 2**19  # of a job, in one launch
_CHUNK_SIZES, _MIN_SCORING_CHUNK_SIZE = (256, 128, 64, 32), 64
_ROW_ALIGNMENT = 8  # of a matmul's fragments
_ANY_ROW_COUNT = Symbol(2**30, BATCH)
_FIRST_STEP, _STEP_COUNT = Variable("first step"), Variable("step count")


class StepFlag(IntFlag):
    STARTS_EPOCH = 1
    EVALUATES = 2  # after the update
    STORES_SLOT = 4


def get_scoring_variants(spec: TrainingSpec) -> dict[int, Schedule]:
    """Return a schedule for each size of block that the splits are scored in."""
    job = trace_job(spec)
    blocks = (block for split in spec.dataset.splits for block in job.list_scoring_blocks(split))
    variants = {row_count: schedule for schedule, row_count in blocks}
    first, *others = set(variants.values())
    return {_ANY_ROW_COUNT: first} if first.can_resize_batch and not others else variants


class TrainingKernel:
    """Its arguments are the first step, the step count, and `POSITIONS`."""

    def __init__(self, spec: TrainingSpec, limits: DeviceLimits, chunk_size: int) -> None:
        workspace = self._workspace = GpuWorkspace(spec.dataset.knots.numpy().dtype)
        zeros, tables = workspace.allocate_zeros, SplitTables(spec, "train")
        self.scoring = Scoring(spec, workspace, max(chunk_size, _MIN_SCORING_CHUNK_SIZE))
        self.update = update = Update(spec, self.scoring, MAX_STEPS_PER_LAUNCH)
        self.gradient = Gradient(spec, self.scoring, update.weights, update.grads, chunk_size)
        self.training_rows = DeviceRows(workspace, tables, is_shuffled=True)
        self.scored_rows = DeviceRows(workspace, tables, is_shuffled=False)
        self.scored_row_count, self.scored_block_size = (zeros(dtype=np.int32) for _ in range(2))
        # For each step: its row count, which is 0 if it only evaluates, its flags and its slot.
        self.step_table = zeros(3, MAX_STEPS_PER_LAUNCH, dtype=np.int32)

        # A slot has an epoch's state and results, and then whether a run-time check has failed.
        # Launches alternate between two sets, so that one runs while the host reads the other.
        self.state_vectors = update.list_state_vectors()
        state_bytes = sum(vector.nbytes for vector in self.state_vectors)
        self.slot_count = max(1, min(SLOT_BYTES // state_bytes, _MAX_SLOT_COUNT))
        self.state_slots = [zeros(2 * self.slot_count, len(x)) for x in self.state_vectors]
        self._results = zeros(results.get_result_slices(spec)[1].stop + 1, dtype=np.float64)
        self.result_slots = zeros(2 * self.slot_count, len(self._results), dtype=np.float64)

        program = GpuProgram(workspace)
        update.start_call(program, MAX_STEPS_PER_LAUNCH)
        program.emit_loop(Counter.STEP_IN_CALL, _STEP_COUNT, self._build_step(spec))
        self.code = GpuKernel(program, [_FIRST_STEP, _STEP_COUNT, POSITIONS], limits)

    @classmethod
    def build(cls, spec: TrainingSpec, limits: DeviceLimits) -> "TrainingKernel":
        """Use the largest chunks of a batch that fit shared memory, with the weights."""
        sizes = [size for size in _CHUNK_SIZES if size < 2 * max(spec.batch_size, _CHUNK_SIZES[-1])]
        kernels = {}
        for size in sizes:
            kernels[size] = kernel = cls(spec, limits, size)
            if kernel.code.fits_shared_memory:
                return kernel
        return kernels.get(_MIN_SCORING_CHUNK_SIZE, kernel)

    def _build_step(self, spec: TrainingSpec) -> GpuProgram:
        step, epoch_start, training = (GpuProgram(self._workspace) for _ in range(3))
        row_counts, flags, slots = map(PerStepInput, self.step_table)

        def test_flag(flag: StepFlag) -> Expression:
            return Expression(lambda bits: (bits & flag.value) > 0, flags)

        first_row = Expression(operator.mul, Counter.STEP_IN_CALL, np.int32(spec.batch_size))
        step.emit_assignment(
            Counter.STEP, Expression(_add_indices, _FIRST_STEP, Counter.STEP_IN_CALL)
        )
        step.emit_assignment(Counter.ROW, first_row)
        step.emit_assignment(ROW_COUNT, Expression.from_input(row_counts))
        step.emit_assignment(Counter.SLOT, Expression.from_input(slots))
        epoch_start.emit_elementwise(copy_value, [np.float64(0)], [self.gradient.term_sums])
        step.emit_if(test_flag(StepFlag.STARTS_EPOCH), epoch_start)
        self._emit_gradient(training, spec)
        self.update.emit_step(training)
        step.emit_if(Expression(lambda row_count: row_count > 0, ROW_COUNT), training)
        step.emit_if(test_flag(StepFlag.EVALUATES), self._build_evaluation(spec))
        step.emit_if(test_flag(StepFlag.STORES_SLOT), self._build_slot_store())
        return step

    def _emit_gradient(self, program: GpuProgram, spec: TrainingSpec) -> None:
        job, sizes = self.scoring.job, list(spec.batch_sizes)
        if isinstance(job, TracedBuiltIn) and job.get_gradient_schedule(1).can_resize_batch:
            sizes = [Symbol(_ROW_ALIGNMENT * math.ceil(spec.batch_size / _ROW_ALIGNMENT), BATCH)]
        loss_scale = self._workspace.allocate_zeros()
        for size, variant in _iterate_variants(program, sizes):
            variant.emit_elementwise(_compute_reciprocal, [ROW_COUNT], [loss_scale])
            self.gradient.emit(variant, self.training_rows, size, loss_scale)

    def _build_evaluation(self, spec: TrainingSpec) -> GpuProgram:
        program, block, totals = (
            GpuProgram(self._workspace),
            GpuProgram(self._workspace),
            self._results,
        )
        row_count, block_size = self.scored_row_count, self.scored_block_size
        block.emit_assignment(
            ROW_COUNT, Expression(_count_block_rows, row_count, Counter.ROW, block_size)
        )
        schedules = get_scoring_variants(spec)
        for size, variant in _iterate_variants(block, schedules):
            self.scoring.emit_block(variant, self.scored_rows, schedules[size], size)
        program.emit_loop(Counter.ROW, row_count, block, block_size)
        training, validation = results.get_result_slices(spec)
        emit_move(program, self.scoring.sums, totals[validation])
        program.emit_elementwise(copy_value, [self.gradient.term_sums], [totals[training]])
        self.update.measure_squared_norm(program, totals[results.SQUARED_NORM_INDEX, ...])
        return program

    def _build_slot_store(self) -> GpuProgram:
        program = GpuProgram(self._workspace)
        program.emit_elementwise(copy_value, [self.scoring.violation], [self._results[-1, ...]])
        sources, destinations = (
            [*self.state_vectors, self._results],
            [*self.state_slots, self.result_slots],
        )
        for source, slots in zip(sources, destinations, strict=True):
            program.emit_elementwise(
                _pair_values, [source, Counter.SLOT], [Operand(slots.T)], source.shape
            )
        return program


def _iterate_variants(
    program: GpuProgram, sizes: Iterable[int]
) -> Iterable[tuple[int, GpuProgram]]:
    """Yield each row count with a program to fill, which runs if `ROW_COUNT` equals it."""
    for size in (sizes := list(sizes)):
        yield size, (variant := program if len(sizes) == 1 else program.create_empty())
        if variant is not program:
            program.emit_if(Expression(Value.compare_equal, ROW_COUNT, np.int32(size)), variant)


def _add_indices(first: Value, second: Value) -> Value:
    return first.cast_to(INT32) + second


def _compute_reciprocal(count: Value) -> Value:
    return 1 / count.cast_to(FLOAT64)


def _count_block_rows(row_count: Value, first_row: Value, block_size: Value) -> Value:
    return clamp_max(row_count - first_row, block_size)


def _pair_values(value: Value, index: Value) -> list[Value]:
    return [value, index]
