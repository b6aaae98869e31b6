"""The status and metrics with which each job ended."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adaptnet.errors import UserError
from adaptnet.storage.files import METRICS_FILE, write_json
from adaptnet.storage.job import Job
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.ranking import Results, build_results
from adaptnet.sweeps.reporter import Reporter

Metrics = dict[str, Any]  # as in `metrics.json`


@dataclass(frozen=True)
class JobResult:
    job: Job
    metrics: Metrics

    @classmethod
    def read(cls, job: Job) -> "JobResult":
        """Read the result of a job that another command or process has trained."""
        return cls(job, job.read_metrics())

    @property
    def status(self) -> str:
        return self.metrics["status"]

    @property
    def is_completed(self) -> bool:
        """Whether the job has a final result. A failed or unfinished job has none."""
        return self.status in ("finished", "diverged", "pruned")


class JobResultCollector:
    """Collects the metrics of jobs as they end. Rank 0 merges those of the other ranks."""

    def __init__(self, reporter: Reporter | None) -> None:
        self._reporter = reporter
        self.metrics_by_directory: dict[Path, Metrics] = {}

    def record_failure(self, jobs: Sequence[Job], cause: str) -> None:
        """Report the failure immediately, and store it in each run directory that is writable."""
        if jobs and self._reporter:
            self._reporter.on_jobs_failed(jobs, cause)
        for job in jobs:
            metrics = {"status": "failed", "error": cause}
            self.metrics_by_directory[job.run_directory] = metrics
            with suppress(OSError):
                job.run_directory.mkdir(parents=True, exist_ok=True)
                write_json(job.run_directory / METRICS_FILE, metrics, indent=1)

    def remove_paused_jobs(self) -> None:
        for directory, metrics in list(self.metrics_by_directory.items()):
            if metrics["status"] == "paused":
                del self.metrics_by_directory[directory]

    def get_unfinished_jobs(self, jobs: Sequence[Job]) -> list[Job]:
        return [job for job in jobs if job.run_directory not in self.metrics_by_directory]

    def get_job_results(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Return the results, reading those of jobs that ended before this command from disk."""
        return [
            JobResult(job, self.metrics_by_directory.get(job.run_directory) or job.read_metrics())
            for job in jobs
        ]


def build_results_table(sweep_directory: Path, job_results: Sequence[JobResult]) -> Results:
    """Return what `read_results(sweep_directory)` would, without reading any file."""
    sweep = Sweep(sweep_directory, [result.job for result in job_results])
    entries = [
        {"folder": sweep.get_job_name(job), "varied": job.swept_values, "settings": job.settings}
        for job in sweep.jobs
    ]
    return build_results(sweep_directory, entries, [result.metrics for result in job_results])


def compute_sweeper_objective(
    job_directory: Path, fold_results: Sequence[JobResult], is_maximized: bool = False
) -> float:
    """Return a job's value for a Hydra sweeper: the mean ranking metric over its folds.

    It is signed so that the sweeper's direction finds the best job, and a diverged job is worst.
    """
    for fold in fold_results:
        if not fold.is_completed:
            cause = fold.metrics.get("error", "it did not finish")
            raise UserError(f"Job {fold.job.run_directory.name} failed: {cause}")
    results = build_results_table(job_directory, fold_results)
    if results.finished_rows and not results.monitor and results.metric.endswith(".loss"):
        raise UserError(
            "The trials minimise different losses, and have no RMSE or log loss. Set "
            "trainer.monitor to a term of the objective that means the same in every trial."
        )
    cost = statistics.fmean(results.compute_costs(results.rows, results.metric))
    return -cost if is_maximized else cost
