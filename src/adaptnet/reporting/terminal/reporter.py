"""The `Reporter` that prints messages and progress to the terminal."""

__lazy_modules__ = ["tqdm"]

import os
import sys
import time
from collections.abc import Sequence

from tqdm import tqdm

from adaptnet.reporting.formatting import format_count
from adaptnet.reporting.terminal import summary
from adaptnet.storage.job import Job
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps import distributed
from adaptnet.sweeps.finalization import SweepResult
from adaptnet.sweeps.planner import PlannedPack, ValidatedJobs
from adaptnet.sweeps.reporter import Progress
from adaptnet.sweeps.runner import DryRunPlan

_BAR_REFRESH_SECONDS = 0.1
_INITIAL_LOG_DELAY_SECONDS = 2.0
_MAX_LOG_INTERVAL_SECONDS = 60.0


class TerminalReporter:
    """Prints on rank 0 if `verbose`. Failures go to standard error regardless, from any rank."""

    def __init__(self, verbose: bool = True, should_print_failures: bool = True) -> None:
        self._is_verbose = verbose and distributed.get_rank() == 0
        self._should_print_failures = should_print_failures
        self._printed_tracebacks: set[str] = set()
        self._printed_messages: set[str] = set()
        self._display: _ProgressBar | _ProgressLogger | None = None

    def print_if_verbose(self, text: str) -> None:
        if self._is_verbose:
            _print_message(text)

    def on_training_start(
        self, sweep: Sweep, validated_jobs: ValidatedJobs, packs: Sequence[PlannedPack]
    ) -> None:
        self.print_if_verbose(summary.format_start_summary(sweep, validated_jobs, packs))

    def report_message(self, message: str) -> None:
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            self.print_if_verbose(message)

    def show_progress(self, progress: Progress) -> None:
        if self._is_verbose:
            display_type = _ProgressBar if sys.stderr.isatty() else _ProgressLogger
            self._display = self._display or display_type(progress)
            self._display.update_display()

    def clear_progress(self) -> None:
        if self._display:
            self._display.close()
            self._display = None

    def on_jobs_failed(self, jobs: Sequence[Job], cause: str) -> None:
        if not self._should_print_failures or cause in self._printed_tracebacks:
            return
        if "\n" in cause:
            self._printed_tracebacks.add(cause)
        others = f" and {len(jobs) - 1:,} more of its pack" if len(jobs) > 1 else ""
        print(f"{jobs[0].display_name}{others} failed: {cause}", file=sys.stderr, flush=True)

    def on_rung_start(self, setting_count: int, budget_fraction: float | None) -> None:
        budget = "the end" if budget_fraction is None else f"{budget_fraction:.0%} of the way"
        self.print_if_verbose(f"Halving: {format_count(setting_count, 'setting')} to {budget}")

    def on_refit_start(self, recipe_count: int | None = None) -> None:
        name = "the best setting" if recipe_count is None else format_count(recipe_count, "recipe")
        self.print_if_verbose(f"Refitting {name} on all rows")

    def on_search_start(self, data_description: str) -> None:
        self.print_if_verbose(data_description)

    def on_round_start(
        self, round_number: int, round_count: int, recipe_count: int, fold_count: int
    ) -> None:
        recipes, folds = format_count(recipe_count, "recipe"), format_count(fold_count, "fold")
        self.print_if_verbose(f"Round {round_number} of {round_count}: {recipes} on {folds}")

    def print_final_summary(self, sweep_result: SweepResult) -> None:
        if self._is_verbose:
            _print_message(summary.format_final_summary(sweep_result))

    def print_dry_run_plan(self, plan: DryRunPlan) -> None:
        self.print_if_verbose(summary.format_dry_run_plan(plan))


class _ProgressBar:
    def __init__(self, progress: Progress) -> None:
        tqdm.monitor_interval = 0  # so that no thread outlives the command
        bar_format = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(total=1.0, bar_format=bar_format, leave=False, dynamic_ncols=True)
        self._progress, self._next_update_time = progress, progress.start_time

    def update_display(self) -> None:
        if time.monotonic() >= self._next_update_time:
            self._bar.n = self._progress.completed_fraction
            self._bar.set_postfix_str(_format_status(self._progress))
            self._next_update_time = time.monotonic() + _BAR_REFRESH_SECONDS

    def close(self) -> None:
        self._bar.close()


class _ProgressLogger:
    """Prints a line each time the elapsed time doubles, and at least once a minute."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._next_update_time = progress.start_time + _INITIAL_LOG_DELAY_SECONDS

    def update_display(self) -> None:
        now, progress = time.monotonic(), self._progress
        if now >= self._next_update_time:
            elapsed, status = now - progress.start_time, _format_status(progress)
            _print_message(f"{progress.completed_fraction:4.0%} after {elapsed:.0f} s: {status}")
            self._next_update_time = now + min(elapsed, _MAX_LOG_INTERVAL_SECONDS)

    def close(self) -> None:
        pass


def _format_status(progress: Progress) -> str:
    if latest := progress.latest_epoch:
        losses = ", ".join(f"{tag} {value:.4g}" for tag, value in latest.losses.items())
        return f"epoch {latest.epoch}/{latest.epoch_count}, {losses}"
    return f"{progress.completed_job_count:,}/{progress.job_count:,} jobs done"


def _print_message(text: str) -> None:
    """Print to standard output, which may have a limited encoding or be a closed pipe."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader closed the pipe. Training continues without output.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
