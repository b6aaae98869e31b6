"""Validates, plans and trains jobs. Single runs, sweeps, resumes and tune rounds all run here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adaptnet.backends.placement import count_parallel_packs
from adaptnet.backends.process_group import SINGLE_PROCESS, ProcessGroup
from adaptnet.storage.directory_reservation import reserve_output_directory
from adaptnet.storage.environment_variables import get_shared_variables, override_environment
from adaptnet.storage.job import Job
from adaptnet.storage.resume_hints import format_resume_command
from adaptnet.storage.run_relocation import move_run_into_sweep
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps import distributed, halving, resume
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.executor import PackExecutor
from adaptnet.sweeps.job_results import JobResult, JobResultCollector, build_results_table
from adaptnet.sweeps.mean_runs import update_mean_runs
from adaptnet.sweeps.planner import (
    PlannedPack,
    ValidatedJobs,
    assign_packs_to_workers,
    plan_packs,
    validate_jobs,
)
from adaptnet.sweeps.reporter import Reporter
from adaptnet.sweeps.resume import ResumeRequest
from adaptnet.sweeps.signals import handle_shutdown_signals


@dataclass(frozen=True)
class NewSweepRequest:
    """A request to train every job, in a directory that must contain no other run."""


@dataclass(frozen=True)
class AddJobsRequest:
    """A request to train the jobs that a search has appended to a running sweep."""

    jobs: Sequence[Job]
    previous_results: Sequence[JobResult] = ()  # spares reading these from disk
    is_tune: bool = False  # Its recipes train on different folds, so it gets no mean runs.


SweepRequest = NewSweepRequest | AddJobsRequest | ResumeRequest


@dataclass(frozen=True)
class DryRunPlan:
    sweep: Sweep
    validated_jobs: ValidatedJobs
    packs: list[PlannedPack]
    worker_count: int


def run_sweep(
    sweep: Sweep, request: SweepRequest, datasets: DatasetCache, reporter: Reporter
) -> list[JobResult]:
    """Train the requested jobs, write `results.csv`, and return a result for every job in `sweep`.

    Under torchrun, every rank calls this. A sweep's packs are sharded across the ranks, and a
    single run trains data-parallel.

    Args:
        sweep: All jobs, including any that have already completed.
        request: Selects the jobs to train.
        datasets: Loads each job's data.
        reporter: Receives progress, messages and failures.
    """
    return _SweepRunner(sweep, request, datasets, reporter).run()


class _SweepRunner:
    def __init__(
        self, sweep: Sweep, request: SweepRequest, datasets: DatasetCache, reporter: Reporter
    ) -> None:
        self.sweep, self.request, self.datasets, self.reporter = sweep, request, datasets, reporter
        self.collector = JobResultCollector(reporter)
        configs = [job.config for job in sweep.jobs]
        self.resume_command = format_resume_command(sweep.sweep_directory, *configs)
        self.selected_jobs, self.uses_halving = sweep.jobs, sweep.halving is not None
        if isinstance(request, ResumeRequest) and request.directory != sweep.sweep_directory:
            # A job that is resumed individually trains to completion, even if it was pruned.
            self.selected_jobs, self.uses_halving = request.select_jobs(sweep), False

    def run(self) -> list[JobResult]:
        sweep = self.sweep
        with (
            override_environment(get_shared_variables(self.selected_jobs)),
            distributed.lock_directory_on_leader(sweep.sweep_directory),
        ):
            with handle_shutdown_signals(self.resume_command):
                validated_jobs, packs = distributed.call_on_leader(self._plan_sweep)
                if self.uses_halving:
                    while packs := self._start_next_rung(validated_jobs):
                        self._train_packs(packs)
                else:
                    self._train_packs(packs)
            job_results = self._collect_results()
            if not sweep.is_single_run:
                is_tune = isinstance(self.request, AddJobsRequest) and self.request.is_tune
                distributed.call_on_leader(write_sweep_results, sweep, job_results, not is_tune)
        return job_results

    def _plan_sweep(self) -> tuple[ValidatedJobs, list[PlannedPack]]:
        validated_jobs = self._validate_request()
        groups = validated_jobs.groups
        if self.uses_halving:  # Pruned jobs are validated in case they continue, which few do.
            unpruned = (job for job in self.sweep.jobs if job.read_metrics()["status"] != "pruned")
            groups = halving.filter_groups_by_jobs(groups, unpruned)
        packs = plan_packs(groups, _compute_worker_count(validated_jobs))
        if packs and not isinstance(self.request, AddJobsRequest):
            self.reporter.on_training_start(self.sweep, validated_jobs, packs)
        for job, cause in validated_jobs.unreadable_jobs:
            self.collector.record_failure([job], cause)
        return validated_jobs, packs

    def _validate_request(self) -> ValidatedJobs:
        """Validate and record the requested jobs. An error leaves the directory unchanged."""
        sweep, request, datasets = self.sweep, self.request, self.datasets
        if isinstance(request, NewSweepRequest):
            with reserve_output_directory(sweep):
                return validate_and_record_jobs(sweep, sweep.jobs, datasets)
        if isinstance(request, AddJobsRequest):
            return validate_and_record_jobs(sweep, request.jobs, datasets)
        with move_run_into_sweep(sweep):
            pending_jobs = resume.apply_resume_changes(sweep, request)
            validated_jobs = validate_jobs(pending_jobs, datasets)
            datasets.pretrained_checkpoints.save_copies(pending_jobs, sweep.sweep_directory)
            resume.mark_jobs_pending(sweep, pending_jobs, request.changes)
        return validated_jobs

    def _start_next_rung(self, validated_jobs: ValidatedJobs) -> list[PlannedPack]:
        packs = distributed.call_on_leader(self._plan_rung, validated_jobs)
        self.collector.remove_paused_jobs()
        return packs

    def _plan_rung(self, validated_jobs: ValidatedJobs) -> list[PlannedPack]:
        """Prune by the collected scores. Return no packs once the finalists have finished."""
        if not self.sweep.halving or not validated_jobs.groups:
            return []
        metrics = self.collector.metrics_by_directory
        rung = halving.advance_rung(self.sweep, self.sweep.halving, metrics)
        if rung.jobs:
            self.reporter.on_rung_start(rung.setting_count, rung.budget_fraction)
        groups = halving.build_rung_groups(rung, validated_jobs.groups, self.datasets)
        return plan_packs(groups, _compute_worker_count(validated_jobs))

    def _train_packs(self, packs: list[PlannedPack]) -> None:
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        collector = self.collector
        if self.sweep.is_single_run:
            group = ProcessGroup(rank, world_size)
        else:
            group, packs = SINGLE_PROCESS, assign_packs_to_workers(packs, world_size)[rank]
        with handle_shutdown_signals(self.resume_command) as stop:
            executor = PackExecutor(packs, self.datasets, collector, self.reporter, stop, group)
            executor.run(len(self.sweep.jobs))
        for rank_metrics in distributed.all_gather(collector.metrics_by_directory):
            collector.metrics_by_directory |= rank_metrics

    def _collect_results(self) -> list[JobResult]:
        if isinstance(self.request, AddJobsRequest):
            metrics = self.collector.metrics_by_directory
            for result in self.request.previous_results:
                metrics.setdefault(result.job.run_directory, result.metrics)
        return self.collector.get_job_results(self.sweep.jobs)


def run_jobs_locally(
    jobs: Sequence[Job], sweep_directory: Path, datasets: DatasetCache, reporter: Reporter
) -> list[JobResult]:
    """Train `jobs` on this rank only. The caller locks `sweep_directory` and owns its manifest."""
    packs = plan_packs(validate_jobs(jobs, datasets).groups, worker_count=1)
    collector = JobResultCollector(reporter)
    resume_command = format_resume_command(sweep_directory, *(job.config for job in jobs))
    with handle_shutdown_signals(resume_command) as stop:
        PackExecutor(packs, datasets, collector, reporter, stop).run(len(jobs))
    return collector.get_job_results(jobs)


def plan_dry_run(sweep: Sweep) -> DryRunPlan:
    """Validate the jobs and plan their packs, without writing or training."""
    with override_environment(sweep.jobs[0].env_variables):
        validated_jobs = validate_jobs(sweep.jobs, DatasetCache())
    worker_count = _compute_worker_count(validated_jobs)
    packs = plan_packs(validated_jobs.groups, worker_count)
    return DryRunPlan(sweep, validated_jobs, packs, worker_count)


def validate_and_record_jobs(
    sweep: Sweep, jobs: Sequence[Job], datasets: DatasetCache
) -> ValidatedJobs:
    validated_jobs = validate_jobs([job for job in jobs if not job.is_complete()], datasets)
    datasets.pretrained_checkpoints.save_copies(jobs, sweep.sweep_directory)
    if not sweep.is_single_run:
        sweep.save_manifest()  # Validation has set each job's data fingerprint.
    return validated_jobs


def write_sweep_results(
    sweep: Sweep, job_results: Sequence[JobResult], has_mean_runs: bool = True
) -> None:
    results = build_results_table(sweep.sweep_directory, job_results)
    results.write_csv()
    if has_mean_runs:
        update_mean_runs(results)


def _compute_worker_count(validated_jobs: ValidatedJobs) -> int:
    """Return the number of packs that train concurrently."""
    device_types = (group.device_type for group in validated_jobs.groups)
    return distributed.get_world_size() * count_parallel_packs(device_types)
