"""The progress of a sweep, and the protocol through which it is reported."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from adaptnet.storage.job import Job
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.planner import PlannedPack, ValidatedJobs
from adaptnet.training.member import Member


@dataclass(frozen=True)
class EpochProgress:
    epoch: int
    epoch_count: int
    losses: dict[str, float]  # by history column


class Progress:
    def __init__(self, pack_seconds: Sequence[float], job_count: int) -> None:
        self.job_count, self.start_time = job_count, time.monotonic()
        self.latest_epoch: EpochProgress | None = None  # only for a job that trains alone
        self._pack_weights = np.array(pack_seconds) / sum(pack_seconds)
        self._completed_fractions = np.zeros(len(pack_seconds))
        self._completed_job_counts = np.zeros(len(pack_seconds))

    @property
    def completed_fraction(self) -> float:
        return min(1.0, float(self._completed_fractions @ self._pack_weights))

    @property
    def completed_job_count(self) -> int:
        return int(self._completed_job_counts.sum())

    def mark_pack_completed(self, pack_index: int, job_count: int) -> None:
        self._completed_fractions[pack_index], self._completed_job_counts[pack_index] = 1, job_count

    def update_pack(self, pack_index: int, members: Sequence[Member]) -> None:
        stopped_count = sum(member.status != "running" for member in members)
        started = [m for m in members if m.status == "running" and m.has_started]
        partial_count = sum(member.state.epoch / member.spec.total_epochs for member in started)
        self._completed_fractions[pack_index] = (stopped_count + partial_count) / len(members)
        self._completed_job_counts[pack_index] = stopped_count
        if self.job_count == 1 and started and started[0].state.history:
            spec, state = started[0].spec, started[0].state
            scores = zip(spec.history_columns, state.history[-1], strict=True)
            losses = {column: value for column, value in scores if column.startswith("loss/")}
            self.latest_epoch = EpochProgress(state.epoch, spec.total_epochs, losses)


class Reporter(Protocol):
    def on_training_start(
        self, sweep: Sweep, validated_jobs: ValidatedJobs, packs: Sequence[PlannedPack]
    ) -> None:
        """Report the plan. Not called for jobs that are appended to a running sweep."""

    def show_progress(self, progress: Progress) -> None:
        """Update the display. Called about ten times a second, on the caller's thread."""

    def clear_progress(self) -> None: ...

    def report_message(self, message: str) -> None:
        """Report a note. May be called from any training thread."""

    def on_jobs_failed(self, jobs: Sequence[Job], cause: str) -> None:
        """Report a failure as it occurs. May be called from any training thread."""

    def on_rung_start(self, setting_count: int, budget_fraction: float | None) -> None:
        """Report a rung of successive halving. `budget_fraction` is None for the last one."""

    def on_refit_start(self, recipe_count: int | None = None) -> None:
        """Report the refit of a tune's recipes, or with None of a sweep's best setting."""

    def on_search_start(self, data_description: str) -> None: ...

    def on_round_start(
        self, round_number: int, round_count: int, recipe_count: int, fold_count: int
    ) -> None: ...
