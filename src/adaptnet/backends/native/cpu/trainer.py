"""Trains one member at a time, with many steps and often many epochs in one native call."""

import math

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends.batches import create_row_order
from adaptnet.backends.native.batch_loader import apply_settings
from adaptnet.backends.native.cpu.scorer import NativeScorer
from adaptnet.backends.native.cpu.training_programs import (
    CallSpec,
    TrainingPrograms,
)
from adaptnet.backends.native.results import (
    LOSS_INDEX,
    build_history,
    count_epoch_examples,
    insert_extra_columns,
)
from adaptnet.backends.native.update import Update, load_moments
from adaptnet.backends.process_group import ProcessGroup
from adaptnet.backends.resource_estimates import (
    WEIGHT_HISTORY_BYTES,
    estimate_step_flops,
)
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.cpu.operations import RowIndices
from adaptnet.compiler.cpu.program import CpuProgram
from adaptnet.optim.schedules import Schedule
from adaptnet.optim.torch_optimizers import TorchOptimizer

# A call returns within about a tenth of a second, so that Ctrl-C and the curves stay prompt.
_FLOPS_PER_CALL, _MAX_STEPS_PER_CALL = 8e9, 16_384


class NativeTrainer:
    def __init__(self, spec: TrainingSpec, process_group: ProcessGroup, thread_count: int) -> None:
        self.spec, self._process_group = spec, process_group
        self.scorer = scorer = NativeScorer(spec, thread_count)
        self._workspace, self._layout = scorer.workspace, scorer.layout
        step_count = int(thread_count * _FLOPS_PER_CALL / estimate_step_flops(spec))
        self._steps_per_call = min(max(step_count, 1), _MAX_STEPS_PER_CALL)
        self._update = Update(spec, scorer, self._steps_per_call)
        self._period = spec.steps_per_epoch * spec.config.trainer.eval_every  # in steps
        max_slot_count = WEIGHT_HISTORY_BYTES // scorer.weights.nbytes
        if spec.evaluation_schedule.is_logarithmic:  # No period repeats.
            max_slot_count = 1
        slot_count = max(1, min(self._steps_per_call // self._period, max_slot_count))
        self._programs = TrainingPrograms(scorer, self._update, process_group, slot_count)

    def load_member(self, spec: TrainingSpec, state: TrainingState) -> None:
        """Prepare to train a member from the step that `state` has reached."""
        has_new_dataset = spec.dataset is not self.spec.dataset
        self.spec, self._state, config = spec, state, spec.config
        self.scorer.set_spec(spec)
        if has_new_dataset:
            self._programs.bind_dataset()
        row_count = len(spec.dataset.splits["train"])
        row_order = create_row_order(config.seed, row_count, spec.rows_per_epoch)
        row_order = row_order if spec.should_shuffle else np.sort(row_order)
        self._programs.row_order[:] = RowIndices(row_order, row_count).indices  # bounds-checked
        self._rule, self._moments = spec.update_rules[0], load_moments(spec, state)
        for array, tensor in self._get_state_vector_pairs():
            self._layout.copy_from_flat(array, tensor.numpy())
        apply_settings(self._update.list_settings(spec))
        apply_settings(self._programs.gradient.list_settings(config))
        self._schedule = Schedule.from_spec(spec)
        self._initial_step = state.step_count
        self._seek_to_step(state.step_count)  # `trainer.steps` may have ended within an epoch.

    def copy_state_from(self, other: "NativeTrainer") -> None:
        """Continue from the step that `other` has reached, even within an epoch."""
        self.load_member(other.spec, other._state)
        self._initial_step = other._initial_step
        self._seek_to_step(other.steps_taken)
        self._programs.gradient.term_sums[...] = other._programs.gradient.term_sums
        pairs = zip(self._get_state_vector_pairs(), other._get_state_vector_pairs(), strict=True)
        for (destination, _), (source, _) in pairs:
            destination[...] = source

    def _seek_to_step(self, step_count: int) -> None:
        self.steps_taken = step_count
        epoch, step_in_epoch = divmod(step_count, self.spec.steps_per_epoch)
        self._workspace.set_counter(Counter.EPOCH, epoch)
        self._workspace.set_counter(Counter.STEP, step_count)
        if step_in_epoch:
            self._programs.epoch_start_program.run()
            self._workspace.set_counter(Counter.ROW, step_in_epoch * self.spec.batch_size)

    def _get_state_vector_pairs(self) -> list[tuple[np.ndarray, Tensor]]:
        """Pair each array in the native layout with the state's tensor."""
        state = self._state
        averages = [] if state.ema_weights is None else [state.ema_weights]
        tensors = state.weights, *self._moments, *averages
        return list(zip(self._update.list_state_vectors(), tensors, strict=True))

    def _plan_next_call(self, max_evaluation_count: int, max_step_count: int) -> CallSpec:
        """Plan a part of one epoch, several whole evaluation periods, or some whole epochs."""
        spec, step, epoch_length = self.spec, self.steps_taken, self.spec.steps_per_epoch
        max_step_count, first_step = min(self._steps_per_call, max_step_count), step % epoch_length
        evaluation_step = spec.get_next_evaluation_epoch(step) * epoch_length
        steps_to_evaluation = min(evaluation_step, spec.total_steps) - step
        if first_step or epoch_length > max_step_count or not max_evaluation_count:
            step_count = min(max_step_count, epoch_length - first_step, steps_to_evaluation)
        elif steps_to_evaluation == self._period <= max_step_count:
            period_count = min(max_step_count, spec.total_steps - step) // self._period
            count = min(period_count, max_evaluation_count, len(self._programs.weight_snapshots))
            return CallSpec(0, self._period, should_evaluate=True, repeat_count=count)
        else:
            step_count = min(max_step_count - max_step_count % epoch_length, steps_to_evaluation)
        return CallSpec(first_step, step_count, should_evaluate=step_count == steps_to_evaluation)

    def run_steps(
        self, max_evaluation_count: int, max_step_count: int = _MAX_STEPS_PER_CALL
    ) -> tuple[list[list[float]], int | None]:
        """Run at most `max_step_count` steps and `max_evaluation_count` evaluations.

        With a `max_evaluation_count` of 0, the call stays within one epoch, and may evaluate it.

        Returns:
            A history row for each evaluation, and the epoch that the call ended with, if any.
            The state then holds the weights and moments of that epoch.
        """
        if plateau := self._state.plateau:
            limit = plateau.count_evaluations_until_change()
            max_evaluation_count = min(max_evaluation_count, limit)
        spec, call = self.spec, self._plan_next_call(max_evaluation_count, max_step_count)
        steps = np.arange(self.steps_taken, self.steps_taken + call.repeat_count * call.step_count)
        if spec.group_schedule:
            inputs = spec.group_schedule.compute_inputs(steps, plateau)
        else:
            inputs = self._rule.lr * self._schedule.compute_factor(steps)[None]
        self._update.set_inputs(steps, inputs)
        self._workspace.set_counter(Counter.STEP_IN_CALL, 0)
        self._workspace.set_counter(Counter.SLOT, 0)
        if self._process_group.world_size == 1:
            self._programs.get_call_program(call).run()
        else:
            self._run_distributed_call(call)
        self.scorer.raise_for_violation()
        self.steps_taken += len(steps)
        if self.steps_taken % spec.steps_per_epoch and not call.should_evaluate:
            return [], None
        for array, tensor in self._get_state_vector_pairs():
            self._layout.copy_to_flat(array, tensor.numpy())
        if isinstance(self._rule, TorchOptimizer):
            self._state.optimizer_state = self._rule.export_state(self._moments, self.steps_taken)
        last_rates = inputs[0, call.step_count - 1 :: call.step_count]
        rows = self._build_history_rows(last_rates) if call.should_evaluate else []
        return rows, math.ceil(self.steps_taken / spec.steps_per_epoch)

    def _run_distributed_call(self, call: CallSpec) -> None:
        programs, gradients = self._programs, torch.from_numpy(self._update.grads)
        start_program = CpuProgram(self._workspace)
        self._update.start_call(start_program, call.step_count)
        start_program.run()
        if call.first_step == 0:
            programs.epoch_start_program.run()
        for step in range(call.first_step, call.first_step + call.step_count):
            gradients.zero_()  # A short batch may have no row for this rank.
            programs.gradient_programs[self.spec.count_examples(range(step, step + 1))].run()
            self._process_group.all_reduce_sum(gradients)
            programs.update_program.run()
        if call.should_evaluate:
            programs.evaluation_program.run()
            results = torch.from_numpy(programs.results[0])
            self._process_group.all_reduce_sum(results[LOSS_INDEX : LOSS_INDEX + 1])
            self._process_group.broadcast_from_rank_zero(results)
        if self.spec.needs_verification:
            self._process_group.all_reduce_sum(torch.from_numpy(self.scorer.violation))

    def _build_history_rows(self, last_rates: np.ndarray) -> list[list[float]]:
        spec, scorer, results = self.spec, self.scorer, self._programs.results[: len(last_rates)]
        example_count = count_epoch_examples(spec, self._initial_step, self.steps_taken)
        validation_row_count = len(spec.dataset.splits.get("val", ()))
        history = build_history(spec, results, last_rates, example_count, validation_row_count)
        rows, weights = history.tolist(), self._state.evaluation_weights
        # With custom or tracked metrics, a call has one evaluation.
        insert_extra_columns(spec, rows[-1], weights, scorer)
        return rows

    def copy_evaluated_weights(self, evaluation_index: int, out: Tensor) -> None:
        """Copy the weights that one of the last call's evaluations scored."""
        weights = self._programs.weight_snapshots[evaluation_index]
        self._layout.copy_to_flat(weights, out.numpy())

    def close(self) -> None:
        self._workspace.close()
