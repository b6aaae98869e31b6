"""Selects the jobs that `resume` trains, and applies its config changes to them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from adaptnet.config.keys import get_option_value
from adaptnet.errors import UserError
from adaptnet.inference.model import load_run
from adaptnet.storage import checkpoints, held_out_results
from adaptnet.storage.environment_variables import override_environment
from adaptnet.storage.files import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, METRICS_FILE
from adaptnet.storage.job import Job, delete_event_files, find_event_files, parse_override_key
from adaptnet.storage.job_source import require_trust
from adaptnet.storage.refit_directory import delete_refit_outputs
from adaptnet.storage.relabel import relabel_job
from adaptnet.storage.sweep_manifest import (
    MAX_JOB_DEPTH,
    Sweep,
    compute_swept_values,
    is_sweep_directory,
)
from adaptnet.storage.tensorboard_rewriting import (
    LogAxis,
    has_step_axis,
    list_current_files,
    write_converted_log,
)
from adaptnet.sweeps import halving
from adaptnet.sweeps.unused_keys import reject_unused_keys

_TRAINING_LENGTH_KEYS = ("trainer.epochs", "trainer.steps", "trainer.patience")
_RELOCATION_KEYS = (
    *("trainer.device", "trainer.backend", "trainer.cuda_graph", "trainer.checkpoint_seconds"),
    *("data.path", "data.val_path", "data.test_path"),
)
RESUME_OVERRIDABLE_KEYS = _RELOCATION_KEYS + _TRAINING_LENGTH_KEYS


@dataclass(frozen=True)
class ResumeRequest:
    """A request to train the incomplete jobs in `directory`: a run, a sweep, or a sweep's job."""

    directory: Path
    changes: dict[str, Any]  # new values by config key
    overrides: list[str]  # `changes` in Hydra's override grammar
    trust: bool

    def select_jobs(self, sweep: Sweep) -> list[Job]:
        return [job for job in sweep.jobs if job.run_directory.is_relative_to(self.directory)]


def read_enclosing_sweep(directory: Path) -> Sweep:
    """Read the sweep that has a job in `directory`, or else the run or sweep stored there."""
    for parent in directory.parents[:MAX_JOB_DEPTH]:
        if is_sweep_directory(parent):
            sweep = Sweep.from_directory(parent)
            if any(job.run_directory.is_relative_to(directory) for job in sweep.jobs):
                return sweep
    return Sweep.from_directory(directory)


def apply_resume_changes(sweep: Sweep, request: ResumeRequest) -> list[Job]:
    """Update `sweep.jobs` in memory only, and return the jobs to train."""
    validate_resume_changes(request.changes, can_extend=True)
    if request.changes:
        sweep.jobs[:] = [_apply_changes_to_job(job, request) for job in sweep.jobs]
    selected_jobs = request.select_jobs(sweep)
    reject_unused_keys([replace(job, explicit_keys=list(request.changes)) for job in selected_jobs])

    is_extending = any(key in request.changes for key in _TRAINING_LENGTH_KEYS)
    pending_jobs = [job for job in selected_jobs if _should_resume_job(job, is_extending)]
    are_all_pruned = all(job.read_metrics()["status"] == "pruned" for job in pending_jobs)
    is_whole_sweep = request.directory == sweep.sweep_directory
    if are_all_pruned and is_whole_sweep and not halving.has_pending_jobs(sweep):
        pending_jobs = []
    code_paths = (path for job in pending_jobs for path in job.config.custom_code_paths)
    require_trust(code_paths, request.trust)
    for job in pending_jobs:
        _validate_extended_length(job)
    if request.trust:
        verify_custom_code(selected_jobs)
    return pending_jobs


def validate_resume_changes(changes: dict[str, Any], can_extend: bool) -> None:
    allowed_keys = RESUME_OVERRIDABLE_KEYS if can_extend else _RELOCATION_KEYS
    hint = " To grow a sweep, list the key's old value and new ones, with commas."
    for key in changes:
        if key not in allowed_keys:
            message = f"{key} cannot change when resuming. These can: {', '.join(allowed_keys)}."
            raise UserError(message + hint if can_extend else message)


def _apply_changes_to_job(job: Job, request: ResumeRequest) -> Job:
    """Update a selected job's config, and its overrides so that they still reproduce it."""
    if not job.run_directory.is_relative_to(request.directory):
        return job
    unchanged = [text for text in job.overrides if parse_override_key(text) not in request.changes]
    return replace(job.replace_values(request.changes), overrides=unchanged + request.overrides)


def _should_resume_job(job: Job, is_extending: bool) -> bool:
    return not job.is_complete() or (is_extending and job.read_metrics()["status"] == "finished")


def _validate_extended_length(job: Job) -> None:
    """Raise if a finished job cannot continue. This must precede the deletion of its metrics."""
    metrics, unit = job.read_metrics(), "steps" if job.config.trainer.steps else "epochs"
    length = getattr(job.config.trainer, unit)
    if metrics["status"] == "finished" and (job.run_directory / LAST_CHECKPOINT_FILE).exists():
        checkpoints.load_checkpoint(job.run_directory / LAST_CHECKPOINT_FILE)
        if isinstance(length, int) and length < metrics[unit]:
            raise UserError(
                f"trainer.{unit}={length} is a total, and {job.run_directory} has already trained "
                f"for {metrics[unit]}. Set a larger value."
            )


def verify_custom_code(jobs: Sequence[Job]) -> None:
    """Raise if custom code has changed since training. Checks one saved job per code reference."""
    verified_keys = set()
    for job in jobs:
        key = (job.config.custom_code_paths, repr(job.config.model.arguments))
        needs_check = job.config.custom_code_paths and key not in verified_keys
        if needs_check and (job.run_directory / BEST_CHECKPOINT_FILE).exists():
            with override_environment(job.env_variables):
                load_run(job.run_directory, trust=True).verify_training_code()
            verified_keys.add(key)


def mark_jobs_pending(sweep: Sweep, pending_jobs: list[Job], changes: dict[str, Any]) -> None:
    """Delete the final outputs of the validated `pending_jobs`, and save the manifest."""
    if pending_jobs:
        delete_refit_outputs(sweep)
        if not sweep.is_single_run:
            _update_swept_values(sweep, changes)
        for job in pending_jobs:
            status = job.read_metrics()["status"]
            if sweep.halving and status == "finished":
                sweep.halving.finished = sorted({*sweep.halving.finished, sweep.get_job_name(job)})
            if status != "pruned":  # A pruned job keeps its status until a rung schedules it.
                (job.run_directory / METRICS_FILE).unlink(missing_ok=True)
            if "trainer.steps" in changes:  # These are keyed by epoch, which may not change.
                held_out_results.delete_verdict_and_calibration(job.run_directory)
        sweep.save_manifest()
    # Even with no pending jobs: a previous process may have died right after saving the manifest.
    if not sweep.is_single_run:
        for job in sweep.jobs:
            relabel_job(job)
            if job.config.trainer.steps and job.read_metrics()["status"] != "unfinished":
                _convert_log_to_steps(job)


def _convert_log_to_steps(job: Job) -> None:
    """Give a log that counts epochs, as earlier versions wrote it, the axis of newer jobs."""
    event_files = find_event_files(job.run_directory)
    if all(map(has_step_axis, list_current_files(event_files))):
        return
    with suppress(UserError):  # It has no checkpoint, and so no curve to compare.
        history = load_run(job.run_directory).history()
        if history and len(steps := history["step"]):
            axis = LogAxis(True, math.ceil(steps[0] / history["epoch"][0]), int(steps[-1]))
            delete_event_files(job.run_directory, keep=write_converted_log(event_files, axis))


def _update_swept_values(sweep: Sweep, changes: dict[str, Any]) -> None:
    """Record new values of swept keys, and of length keys that now differ between jobs."""
    swept_keys = [key for key in changes if key in sweep.jobs[0].swept_values]
    keys = [key for key in changes if key in _TRAINING_LENGTH_KEYS or key in swept_keys]
    values = [{key: get_option_value(job.config, key) for key in keys} for job in sweep.jobs]
    for job, swept_values in zip(sweep.jobs, compute_swept_values(values, swept_keys), strict=True):
        job.swept_values = job.swept_values | swept_values
