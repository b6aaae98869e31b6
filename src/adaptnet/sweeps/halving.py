"""Successive halving: all settings train briefly, and at each rung only the best continue.

The manifest stores each job's scores at each rung. Pruning decisions are recomputed from these,
starting at the first rung, so they survive a crash and account for added or retried jobs.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.config import conditions
from adaptnet.errors import UserError
from adaptnet.storage.files import METRICS_FILE, write_json
from adaptnet.storage.job import Job
from adaptnet.storage.sweep_manifest import HalvingState, Sweep
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.job_results import JobResult, Metrics, build_results_table
from adaptnet.sweeps.planner import PlannedPack
from adaptnet.sweeps.ranking import REPLICATE_KEYS, group_by

# A rung's budget fraction is factor ** -exponent: for factor 3, 11%, 33%, 58% and 76%. An earlier
# first rung mostly rewards fast initial progress, and the last two keep the total cost below 25%.
_RUNG_EXPONENTS = (2, 1, 0.5, 0.25)
# Early stopping typically ends a job after this multiple of its patience. A low patience does not
# imply a short run, so the estimate has a lower bound.
_EXPECTED_PATIENCE_MULTIPLE, _MIN_EPOCH_FRACTION = 2.5, 0.25

ReplicateJobs = list[Job]  # the seeds and folds of one setting


@dataclass(frozen=True)
class Rung:
    budget_fraction: float | None  # of each job's expected length; None trains to completion
    setting_count: int
    jobs: list[Job]  # those that have not reached this rung yet
    pruned_jobs: list[Job]  # at all previous rungs


def require_competing_settings(sweep: Sweep) -> None:
    if not sweep.halving:
        return
    settings = group_by(sweep.jobs, _get_setting_values).values()
    if len(set(map(_get_dataset_key, settings))) == len(settings):
        raise UserError(
            "hydra.sweeper.halving would have no effect: it compares settings on one data set, "
            "with their seeds and folds together, and there is only one. Sweep another key, or "
            "remove it. Across data.arguments or trainer.objective_arguments, it needs a "
            "trainer.monitor that means the same in every job."
        )


def has_pending_jobs(sweep: Sweep) -> bool:
    return sweep.halving is not None and bool(_compute_next_rung(sweep, sweep.halving, {}).jobs)


def advance_rung(
    sweep: Sweep, state: HalvingState, metrics_by_directory: Mapping[Path, Metrics]
) -> Rung:
    """Save the new scores, mark the jobs that they prune, and return the next rung."""
    rung = _compute_next_rung(sweep, state, metrics_by_directory)
    sweep.save_manifest()
    for job in rung.pruned_jobs:
        name = sweep.get_job_name(job)
        history = [scores[name] for scores in state.rungs if name in scores]
        if history and job.read_metrics()["status"] == "unfinished":
            metrics = history[-1] | {"status": "pruned"}
            write_json(job.run_directory / METRICS_FILE, metrics, indent=1)
    for job in rung.jobs:  # A job that was pruned before the sweep grew may now continue.
        (job.run_directory / METRICS_FILE).unlink(missing_ok=True)
    return rung


def _compute_next_rung(
    sweep: Sweep, state: HalvingState, metrics_by_directory: Mapping[Path, Metrics]
) -> Rung:
    """Replay all rungs, adding to `state` the scores of jobs that have just paused or completed."""
    entries = metrics_by_directory.items()
    failed = {directory for directory, metrics in entries if metrics["status"] == "failed"}
    paused = {directory: metrics for directory, metrics in entries if metrics["status"] == "paused"}
    survivors = list(group_by(sweep.jobs, _get_setting_values).values())
    unprunable = _find_unprunable_directories(survivors, sweep, state)

    def list_pruned_jobs() -> list[Job]:
        retained = unprunable | {job.run_directory for job in chain(*survivors)}
        return [job for job in sweep.jobs if job.run_directory not in retained]

    state.rungs += [{} for _ in _RUNG_EXPONENTS[len(state.rungs) :]]
    for exponent, scores in zip(_RUNG_EXPONENTS, state.rungs, strict=True):
        pending = []
        for job in chain(*survivors):
            if (name := sweep.get_job_name(job)) in scores or job.run_directory in failed:
                continue
            if job.run_directory in paused:
                scores[name] = paused.pop(job.run_directory)
            elif job.is_complete():  # It stopped early, or diverged.
                scores[name] = job.read_metrics()
            else:
                pending.append(job)
        if pending:
            return Rung(state.factor**-exponent, len(survivors), pending, list_pruned_jobs())
        survivors = [
            setting
            for bracket in group_by(survivors, _get_dataset_key).values()
            for setting in _select_top_settings(bracket, sweep, scores, state.factor)
        ]

    finalists = {sweep.get_job_name(jobs[0]) for jobs in survivors}
    state.finalists = sorted(finalists.union(state.finalists))
    pruned_jobs = list_pruned_jobs()
    skipped = failed | {job.run_directory for job in pruned_jobs}
    jobs = [job for job in sweep.jobs if job.run_directory not in skipped and not job.is_complete()]
    return Rung(None, len(state.finalists), jobs, pruned_jobs)


def _find_unprunable_directories(
    settings: Sequence[ReplicateJobs], sweep: Sweep, state: HalvingState
) -> set[Path]:
    """Find the jobs that train to completion regardless of jobs added to the sweep later.

    Otherwise a new seed of the best setting could be pruned, and leave it ranked below a worse one.
    """
    directories = {sweep.sweep_directory / name for name in state.finished}
    for jobs in settings:
        if sweep.get_job_name(jobs[0]) in state.finalists:
            directories |= {job.run_directory for job in jobs}
    return directories


def _select_top_settings(
    settings: Sequence[ReplicateJobs], sweep: Sweep, scores: Mapping[str, Metrics], factor: int
) -> list[ReplicateJobs]:
    """Return the best 1 / `factor` of `settings`, ranked as if the sweep had ended at this rung."""
    job_results = []
    for job in chain(*settings):
        metrics = scores.get(sweep.get_job_name(job), {"status": "failed"})
        status = "finished" if metrics["status"] == "paused" else metrics["status"]
        job_results.append(JobResult(job, metrics | {"status": status}))
    top_values = {
        tuple(group.values.values())
        for ranking in build_results_table(
            sweep.sweep_directory, job_results
        ).list_comparable_rankings()
        for group in ranking[: math.ceil(len(ranking) / factor)]
    }
    return [jobs for jobs in settings if _get_setting_values(jobs[0]) in top_values]


def _get_setting_values(job: Job) -> tuple[Hashable, ...]:
    return tuple(value for key, value in job.swept_values.items() if key not in REPLICATE_KEYS)


def _get_dataset_key(setting: ReplicateJobs) -> Hashable:
    """Identify a setting's data set. Scores are comparable only within one data set."""
    data, trainer = setting[0].config.data, setting[0].config.trainer
    key = data.name, data.path, data.val_path, data.target, data.loader, data.noise
    if trainer.monitor in ("auto", "loss") and (data.is_sampled or trainer.objective):
        return *key, data.sampler, repr(data.arguments), repr(trainer.objective_arguments)
    return key


def build_rung_groups(
    rung: Rung, groups: Sequence[PlannedPack], datasets: DatasetCache
) -> list[PlannedPack]:
    """Restrict the whole sweep's `groups` to `rung.jobs`, each set to pause at the rung.

    The groups keep the device and backend chosen for the whole sweep, as they would without
    halving, since another backend would round differently.
    """
    groups = filter_groups_by_jobs(groups, rung.jobs)
    if (fraction := rung.budget_fraction) is not None:
        for group in groups:
            group.jobs = [_schedule_pause(job, fraction, datasets) for job in group.jobs]
    return groups


def filter_groups_by_jobs(groups: Sequence[PlannedPack], jobs: Iterable[Job]) -> list[PlannedPack]:
    """Return copies of `groups` that contain only `jobs`, omitting empty groups."""
    directories, filtered_groups = {job.run_directory for job in jobs}, []
    for group in groups:
        if indices := [i for i, job in enumerate(group.jobs) if job.run_directory in directories]:
            filtered_groups.append(group.select_jobs(indices))
    return filtered_groups


def _schedule_pause(job: Job, budget_fraction: float, datasets: DatasetCache) -> Job:
    """Return `job`, set to pause at the epoch nearest `budget_fraction` of its expected length."""
    spec = TrainingSpec(job.config, datasets[job])
    epoch_count: float = spec.total_epochs
    if spec.patience and spec.has_validation and conditions.EARLY_STOPPING.is_met(job.config):
        expected_stop = _EXPECTED_PATIENCE_MULTIPLE * spec.patience
        epoch_count = min(epoch_count, max(expected_stop, _MIN_EPOCH_FRACTION * epoch_count))
    # A job pauses after the epoch that contains `pause_fraction`, so subtracting 0.5 rounds.
    pause_epoch = max(budget_fraction * epoch_count - 0.5, 0.5)
    return replace(job, pause_fraction=pause_epoch / spec.total_epochs)
