"""One job in training: its state, history, status and final metrics."""

import functools
import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.config import Config
from adaptnet.models.mlp import MLP
from adaptnet.training.early_stopping import EarlyStopping, Status
from adaptnet.training.monitor import Monitor, resolve_monitor


class Member:
    """Constructing one validates `config` against `dataset`, and allocates nothing large."""

    def __init__(self, config: Config, dataset: EncodedDataset, backend: str = "torch") -> None:
        self.spec = spec = TrainingSpec(config, dataset, backend)
        self.monitor = resolve_monitor(
            config.trainer, spec.metric_names, spec.custom_metrics, spec.dataset
        )
        self._early_stopping = EarlyStopping(spec, self.monitor)
        if spec.group_schedule and spec.group_schedule.is_plateau:
            spec.group_schedule.create_plateau(self.monitor.mode)  # It validates the mode.
        self.status: Status = "running"
        self.target = ""  # what its compiled code runs on
        self.pause_epoch: int | None = None  # The schedule still spans `total_epochs`.
        self.watched_epochs: set[int] = set()  # after which the caller reads the weights
        self.metrics: dict[str, dict[str, float | None]] = {}  # by split, then by name

    def select_backend(self, backend: str, eager_reason: str | None = None) -> None:
        """Call before the first use of `state`. An `eager_reason` overrides `backend`."""
        self.spec = self.spec.for_backend(backend, eager_reason)

    @functools.cached_property
    def state(self) -> TrainingState:
        """The initial state, unless one from a checkpoint was assigned."""
        return self.spec.create_initial_state()

    def initialize_state(self, untrained_weights: dict[Hashable, Tensor]) -> None:
        """Create `state`, copying the weights of a member that differs only in how it trains.

        Args:
            untrained_weights: Those of other members, none of which has started. It is updated.
        """
        spec = self.spec
        if isinstance(spec.network, MLP) and "state" not in vars(self):
            key = spec.config.model, spec.config.seed, spec.dataset
            if (weights := untrained_weights.get(key)) is not None:
                self.state = spec.create_initial_state(weights.clone())
            untrained_weights[key] = self.state.weights

    @property
    def has_started(self) -> bool:
        return "state" in vars(self) and self.state.step_count > 0  # It creates no state.

    def count_evaluations_until_sync(self, can_rewind: bool = False) -> int:
        """Count the evaluations up to the first that may stop the job, or needs its weights.

        Args:
            can_rewind: Whether the session may train on after the job has stopped.
        """
        spec, state, trainer = self.spec, self.state, self.spec.config.trainer
        if trainer.callbacks or trainer.track or trainer.metrics or not trainer.checkpoint_seconds:
            return 1
        epochs = [e for e in spec.snapshot_epochs | self.watched_epochs if e > state.epoch]
        if epochs or state.snapshots or not can_rewind:
            stop_epoch = spec.get_early_stopping_epoch(state.best_epoch)
            epochs += filter(None, (spec.total_epochs, self.pause_epoch, stop_epoch))
        if not epochs:
            return sys.maxsize
        next_epoch = spec.get_next_evaluation_epoch(state.step_count)
        count_evaluations = spec.evaluation_schedule.count_evaluations
        return 1 + max(0, count_evaluations(min(epochs)) - count_evaluations(next_epoch))

    def advance_to_epoch(self, epoch: int) -> None:
        state, spec = self.state, self.spec
        state.epoch = epoch
        is_complete = epoch >= spec.total_epochs
        state.step_count = spec.total_steps if is_complete else epoch * spec.steps_per_epoch

    def record_evaluations(self, rows: list[list[float]]) -> int | None:
        """Append `rows` to the history until the job stops. Return the index of a new best."""
        state = self.state
        self.status, best_index = self._early_stopping.judge_evaluations(
            state, rows, self.pause_epoch
        )
        self.advance_to_epoch(state.history_epochs[-1])
        if state.step_count % self.spec.steps_per_epoch:
            state.partial_epoch_steps.append(state.step_count)
        if state.plateau:
            self.step_plateau()
        if state.snapshots:  # The weights are those of the last row.
            self._take_snapshot()
        return best_index

    def step_plateau(self) -> None:
        """Step any `ReduceLROnPlateau` on the evaluations that it has not seen."""
        spec, schedule = self.spec, self.spec.group_schedule
        if schedule and schedule.is_plateau:
            state, column = self.state, spec.history_columns.index(f"{self.monitor.metric}/val")
            plateau = state.plateau = state.plateau or schedule.create_plateau(self.monitor.mode)
            indices = range(plateau.evaluation_count, len(state.history))
            plateau.step(state.history[index][column] for index in indices)

    def update_stopping_status(self) -> None:
        if self.has_started and self.state.history:
            self.status = self._early_stopping.get_stopping_status(self.state, self.pause_epoch)

    def stop_early(self) -> None:
        """Stop at the epoch that has just been recorded."""
        self.state.callback_stop_epoch_limit = self.spec.total_epochs
        self.update_stopping_status()
        if self.state.snapshots:
            self._take_snapshot()

    def _take_snapshot(self) -> None:
        state = self.state
        if state.epoch in self.spec.snapshot_epochs or self.status == "finished":
            state.snapshots[state.epoch] = state.evaluation_weights.to("cpu", copy=True)
            if state.python_state is not None:
                state.snapshot_python_states[state.epoch] = state.python_state

    def record_final_metrics(self, scores: Mapping[str, Sequence[float]]) -> None:
        """Record the best weights' `metric_names`, by split."""
        names = self.spec.metric_names
        for split, row in scores.items():
            values = [score if math.isfinite(score) else None for score in row]
            self.metrics[split] = dict(zip(names, values, strict=True))
            # The last step may have diverged. The test split decides nothing.
            if split != "test" and None in values[: self.spec.essential_metric_count]:
                self.status = "diverged"
        if self.status == "diverged":
            self.metrics = {}

    @property
    def ranking_monitor(self) -> Monitor | None:
        """What a sweep ranks the job by. None stands for RMSE or log loss."""
        trainer = self.spec.config.trainer
        if trainer.monitor != "auto":
            return self.monitor
        return Monitor("loss", "min") if trainer.has_custom_criterion else None

    def build_summary(self) -> dict[str, Any]:
        """Return the content of `metrics.json`."""
        spec, state = self.spec, self.state
        summary: dict[str, Any] = {
            "status": self.status,
            "epochs": state.epoch,
            "steps": state.step_count,
            "best_epoch": state.best_epoch,
        }
        if self.status == "finished" and state.step_count < spec.total_steps:
            is_callback = state.callback_stop_epoch_limit == spec.total_epochs
            summary["stopped_by"] = "callback" if is_callback else "patience"
        summary |= {"parameters": spec.network.parameter_count, "backend": spec.backend}
        if state.plateau:
            summary["lr_reductions"] = state.plateau.reduction_count
        if self.target:
            summary["target"] = self.target
        if spec.eager_reason:
            summary["eager_reason"] = spec.eager_reason
        if monitor := self.ranking_monitor:
            summary["monitor"] = asdict(monitor)
        return summary | self.metrics
