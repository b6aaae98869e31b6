"""The steps after a sweep's last job: the refit, and the verdict of the served model.

Under a time split the scored networks lack the latest rows, so the best job is refitted on all rows
and the refit is served. Only that job gets a verdict, so that its cost is the same for any sweep.
"""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from adaptnet.backends import devices
from adaptnet.config import Config
from adaptnet.config.scheduler import remove_run_length
from adaptnet.data import Encoder
from adaptnet.errors import UserError
from adaptnet.inference.model import Model
from adaptnet.inference.saved_network import load_best_checkpoint
from adaptnet.inference.verdict import Verdict, evaluate_and_calibrate, write_verdict
from adaptnet.storage.environment_variables import has_shared_variables, override_environment
from adaptnet.storage.files import REFIT_DIRECTORY, RUN_FILE
from adaptnet.storage.held_out_results import read_verdict
from adaptnet.storage.job import Job
from adaptnet.storage.job_source import require_trust
from adaptnet.storage.lock import lock_directory
from adaptnet.storage.refit_directory import (
    REFIT_SOURCE_KEY,
    delete_refit_outputs,
    read_refit_source_name,
)
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps import distributed
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.job_results import JobResult, build_results_table
from adaptnet.sweeps.job_training import create_divergence_error
from adaptnet.sweeps.new_entities import predict_new_entities
from adaptnet.sweeps.reporter import Reporter
from adaptnet.sweeps.resume import ResumeRequest
from adaptnet.sweeps.runner import run_jobs_locally, run_sweep

_MAX_VERDICT_FOLD_COUNT = 50


@dataclass(frozen=True)
class SweepResult:
    sweep: Sweep
    job_results: Sequence[JobResult]
    refit_result: JobResult | None = None
    verdict: Verdict | None = None  # of the served model

    @property
    def is_successful(self) -> bool:
        if self.refit_result and not self.refit_result.is_completed:
            return False
        has_finished_job = any(result.status == "finished" for result in self.job_results)
        return has_finished_job and all(result.is_completed for result in self.job_results)

    def raise_if_diverged(self) -> None:
        """Raise for a single run only. In a sweep, divergence is an ordinary result."""
        if self.sweep.is_single_run and (result := self.job_results[0]).status == "diverged":
            raise create_divergence_error(result.metrics["epochs"], self.sweep.jobs[0].config)


def resume_sweep(
    sweep: Sweep, resume_request: ResumeRequest, datasets: DatasetCache, reporter: Reporter
) -> SweepResult:
    """Train the unfinished jobs of a run or a sweep, and finalize it."""
    requests = [resume_request]
    if not has_shared_variables(sweep.jobs):  # Each job may read other data, so it resumes alone.
        jobs = resume_request.select_jobs(sweep)
        requests = [replace(resume_request, directory=job.run_directory) for job in jobs]
    for request in requests:
        job_results = run_sweep(sweep, request, datasets, reporter)
        datasets = DatasetCache() if len(requests) > 1 else datasets
    return finalize_sweep(sweep, job_results, datasets, reporter, resume_request.trust)


def finalize_sweep(
    sweep: Sweep,
    job_results: Sequence[JobResult],
    datasets: DatasetCache,
    reporter: Reporter,
    trust: bool = True,
) -> SweepResult:
    """Train any refit and write the verdict, on rank 0. `trust` allows custom code to run."""
    finished = [result for result in job_results if result.status == "finished"]
    if distributed.get_rank() > 0 or not finished:
        return SweepResult(sweep, job_results)
    best = finished[0].job
    if not sweep.is_single_run:
        row = build_results_table(sweep.sweep_directory, job_results).get_best_row()
        best = sweep.get_job_by_name(row["folder"])
    values = _get_values_without_fold(best)
    folds = [result for result in finished if _get_values_without_fold(result.job) == values]

    refit = None
    if _needs_refit(best.config):
        epoch_count = statistics.median_high(fold.metrics["best_epoch"] for fold in folds)
        job = _anneal_learning_rate(best, has_plateau="lr_reductions" in folds[0].metrics)
        job = build_full_data_job(job, epoch_count, best.config.refits_on_test_rows)
        job = job.replace_values({REFIT_SOURCE_KEY: sweep.get_job_name(best)})
        job.run_directory = sweep.sweep_directory / REFIT_DIRECTORY
        refit = _run_refit(sweep, job, datasets, reporter, trust)
    served = refit.job if refit and refit.status == "finished" else best
    verdict = None
    with suppress(UserError, OSError):  # A resume with nothing to train may lack the data.
        folds = folds[-_MAX_VERDICT_FOLD_COUNT:]
        verdict = evaluate_best_job(served, best, folds, datasets, reporter, trust)
    return SweepResult(sweep, job_results, refit, verdict)


def _needs_refit(config: Config) -> bool:
    """Check whether a refit is requested, and would have more rows than the job."""
    has_val_rows = config.data.folds or (config.data.val_fraction and not config.data.val_path)
    return config.refits_on_test_rows or (config.should_refit and bool(has_val_rows))


def _anneal_learning_rate(job: Job, has_plateau: bool) -> Job:
    """Replace the default constant rate, since a refit has no rows to select a good epoch by."""
    optimizer, is_explicit = job.config.optimizer, "optimizer.schedule" in job.explicit_keys
    if has_plateau:  # ReduceLROnPlateau has no validation score to step on.
        return job.replace_values({"optimizer.scheduler": None, "optimizer.schedule": "cosine"})
    if optimizer.scheduler:
        return job.replace_values({"optimizer.scheduler": remove_run_length(optimizer.scheduler)})
    if optimizer.schedule != "constant" or optimizer.ema or is_explicit:
        return job
    return job.replace_values({"optimizer.schedule": "cosine"})


def build_full_data_job(scored_job: Job, epoch_count: int, includes_test_rows: bool) -> Job:
    """Return a copy of `scored_job` that also trains on its validation rows."""
    values: dict[str, Any] = {"data.folds": None, "data.fold": None, "data.val_fraction": 0.0}
    values |= {"trainer.epochs": epoch_count, "trainer.steps": None, "trainer.refit": False}
    if includes_test_rows:
        curves = [name for name in scored_job.config.trainer.track if name != "test"]
        values |= {"data.test_fraction": 0.0, "trainer.track": curves}
    job = scored_job.replace_values(values)
    return replace(job, swept_values=_get_values_without_fold(scored_job))


def _get_values_without_fold(job: Job) -> dict[str, Any]:
    return {key: value for key, value in job.swept_values.items() if key != "data.fold"}


def _run_refit(
    sweep: Sweep, job: Job, datasets: DatasetCache, reporter: Reporter, trust: bool
) -> JobResult:
    directory, source_name = sweep.sweep_directory, job.settings[REFIT_SOURCE_KEY]
    if read_refit_source_name(directory) == source_name and job.is_complete():
        return JobResult.read(job)
    require_trust(job.config.custom_code_paths, trust)
    reporter.on_refit_start()
    with lock_directory(directory), override_environment(job.env_variables):
        stored_name = read_refit_source_name(directory)
        if stored_name is None and (job.run_directory / RUN_FILE).exists():
            raise UserError(f"{job.run_directory} holds another run. Move it, then resume.")
        if stored_name != source_name:
            delete_refit_outputs(sweep)
        return run_jobs_locally([job], directory, datasets, reporter)[0]


def evaluate_best_job(
    served: Job,
    best: Job,
    folds: Sequence[JobResult],
    datasets: DatasetCache,
    reporter: Reporter,
    trust: bool,
) -> Verdict | None:
    """Read or compute the verdict of `served`, which is `best` or its refit.

    All `folds` count, since the fold with the best score has the easiest rows. A refit that has
    trained on all rows takes the verdict of `best`.
    """
    checkpoint = load_best_checkpoint(served.run_directory)
    stored = read_verdict(served.run_directory, checkpoint.get("epoch", 0))
    if stored or (served.config.custom_code_paths and not trust):
        return stored
    if (
        served.config.trainer.objective
        and not Encoder.from_json(checkpoint["encoder"]).has_predictions
    ):
        return None

    def build_model(job: Job) -> Model:
        encoder = datasets[job].get_job_variant(job.config).encoder
        content = checkpoint if job is served else load_best_checkpoint(job.run_directory)
        return Model(content, trust=trust, config=job.config, encoder=encoder)

    with override_environment(served.env_variables):
        new_entities = predict_new_entities([(best, 1.0)], datasets, reporter)
        with devices.configure_compute_thread(1):
            model, val_folds = build_model(served), []
            for job in (fold.job for fold in folds):
                if len((dataset := datasets[job].source_dataset).val):
                    is_served = job.run_directory == served.run_directory
                    fold_model = model if is_served else build_model(job)
                    val_folds.append(fold_model.predict_held_out(dataset, dataset.val, len(folds)))
            dataset, best_dataset = datasets[served].source_dataset, datasets[best].source_dataset
            evidence = val_folds, best_dataset, new_entities
            if served is best or len(dataset.test):
                return evaluate_and_calibrate(served, model, dataset, *evidence)
            verdict = evaluate_and_calibrate(best, build_model(best), best_dataset, *evidence)
            model.calibrate(dataset, val_folds)
            write_verdict(served, model, verdict)
            return verdict
