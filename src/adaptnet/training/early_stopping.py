"""Decides which epoch is the best, and when a job stops: early, at its limit, or by diverging."""

import math
from typing import Literal

from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.training.monitor import Monitor

Status = Literal["running", "paused", "finished", "diverged", "failed"]

# A final loss of this many times `loss_scale` has diverged, although it is finite.
DIVERGENCE_LOSS_RATIO = 1e6
_TRAINING_COLUMN_COUNT = 3  # the loss, the learning rate and the gradient's norm


class EarlyStopping:
    def __init__(self, spec: TrainingSpec, monitor: Monitor) -> None:
        self._spec = spec
        columns = spec.history_columns
        self._monitored_column = None
        if spec.has_validation and spec.config.trainer.keep != "last":
            self._monitored_column = columns.index(f"{monitor.metric}/val")
        # A term, or a custom or tracked metric, that is not finite does not mean divergence.
        self._checked_column_count = (
            _TRAINING_COLUMN_COUNT + spec.has_validation * spec.essential_metric_count
        )
        self._max_loss = DIVERGENCE_LOSS_RATIO * spec.loss_scale
        self._cost_sign = monitor.to_cost(1.0)

    def judge_evaluations(
        self, state: TrainingState, rows: list[list[float]], pause_epoch: int | None
    ) -> tuple[Status, int | None]:
        """Append `rows` to the history until the job stops, and update the best epoch.

        Return the status, and the index in `rows` of a new best. This loop runs for every epoch of
        every job, so it derives the status only where that can differ from "running".
        """
        spec, column, best_index = self._spec, self._monitored_column, None
        checked_count, final_epoch = self._checked_column_count, spec.total_epochs
        status: Status = "running"
        if state.callback_stop_epoch_limit == final_epoch:
            final_epoch = 0
        elif pause_epoch is not None and pause_epoch < final_epoch:
            final_epoch = pause_epoch
        epoch, epochs = state.step_count // spec.steps_per_epoch, state.history_epochs
        stop_epoch = 0  # a lower bound of the early stopping epoch, which only grows
        for index, row in enumerate(rows):
            epochs.append(epoch := spec.get_evaluation_epoch(epoch + 1))
            is_finite = math.isfinite(sum(row[:checked_count]))
            cost: float = -epoch  # With nothing to monitor, the latest is the best.
            if column is not None:
                cost = self._cost_sign * row[column] if math.isfinite(row[column]) else math.inf
            is_better = cost < state.best_score or column is None or not state.best_epoch
            if is_better and is_finite and not row[0] > self._max_loss:
                state.best_score, state.best_epoch, best_index = cost, epoch, index
                state.best_python_state = state.python_state
            if epoch >= stop_epoch:
                stop_epoch = spec.get_early_stopping_epoch(state.best_epoch)
            if epoch >= final_epoch or epoch >= stop_epoch or not is_finite:
                is_complete = epoch >= spec.total_epochs
                status = self._get_status(state, epoch, row, pause_epoch, is_complete)
                rows = rows[: index + 1]
                break
        state.history.extend(rows)
        return status, best_index

    def get_stopping_status(self, state: TrainingState, pause_epoch: int | None) -> Status:
        """Return the status after the latest evaluation."""
        is_complete = state.step_count >= self._spec.total_steps
        epoch, row = state.history_epochs[-1], state.history[-1]
        return self._get_status(state, epoch, row, pause_epoch, is_complete)

    def _get_status(
        self,
        state: TrainingState,
        epoch: int,
        row: list[float],
        pause_epoch: int | None,
        is_complete: bool,
    ) -> Status:
        if not math.isfinite(sum(row[: self._checked_column_count])):
            return "diverged"
        total_epochs = self._spec.total_epochs
        is_out_of_patience = epoch >= self._spec.get_early_stopping_epoch(state.best_epoch)
        is_stopped_by_callback = state.callback_stop_epoch_limit == total_epochs
        if is_out_of_patience or is_stopped_by_callback or is_complete:
            return "diverged" if row[0] > self._max_loss else "finished"  # loss/train
        return "paused" if pause_epoch is not None and epoch >= pause_epoch else "running"
