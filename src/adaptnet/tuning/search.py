"""Starts and resumes a tune: validates its settings, reads its data, and resolves its effort."""

import time
from dataclasses import replace

from adaptnet.backends import devices
from adaptnet.backends.spec.output_format import adapt_dataset_to_module
from adaptnet.custom_code import is_import_path
from adaptnet.errors import UserError
from adaptnet.inference.model import load_run
from adaptnet.storage.directory_reservation import reserve_output_directory
from adaptnet.storage.environment_variables import override_environment
from adaptnet.storage.job import Job
from adaptnet.storage.job_source import require_trust
from adaptnet.storage.refit_directory import find_finished_refit
from adaptnet.storage.resume_hints import format_resume_command
from adaptnet.storage.sweep_manifest import Sweep, is_sweep_directory
from adaptnet.sweeps.dataset_cache import DatasetCache, SourceFactory
from adaptnet.sweeps.distributed import call_on_leader, lock_directory_on_leader
from adaptnet.sweeps.finalization import SweepResult
from adaptnet.sweeps.job_results import JobResult
from adaptnet.sweeps.planner import validate_jobs
from adaptnet.sweeps.reporter import Reporter
from adaptnet.sweeps.resume import ResumeRequest, validate_resume_changes, verify_custom_code
from adaptnet.sweeps.signals import handle_shutdown_signals
from adaptnet.sweeps.unused_keys import reject_unused_keys
from adaptnet.tuning.bracket import GPU_EFFORT, Bracket
from adaptnet.tuning.budget import TimeBudget
from adaptnet.tuning.rounds import SEARCH_DIRECTORY, SearchRunner
from adaptnet.tuning.sizing import TableProfile


def start_tune(
    job: Job,
    reporter: Reporter,
    source_factory: SourceFactory | None = None,
    elapsed_seconds: float = 0,
) -> SweepResult:
    """Search for the best ensemble, and save it in `job.run_directory`.

    Args:
        job: The tune's settings, which include the `tune` section.
        reporter: Receives progress events.
        source_factory: Supplies the rows, if they are in memory.
        elapsed_seconds: The part of `tune.seconds` that start-up has already used.
    """
    _validate_settings(job)
    datasets = DatasetCache(source_factory, should_retain_source=True)
    return _run_tune(job, datasets, reporter, time.monotonic() - elapsed_seconds, is_new=True)


def resume_tune(job: Job, request: ResumeRequest, reporter: Reporter) -> SweepResult:
    """Continue the tune `job`, repeating the decisions that it has recorded."""
    validate_resume_changes(request.changes, can_extend=False)
    job = job.replace_values(request.changes)
    if request.trust:
        verify_custom_code([job, *_load_started_jobs(job)])
    if job.is_complete():
        return _read_tune_result(job)
    jobs = [job, *Bracket.from_job(job).create_base_recipe_jobs(), *_load_started_jobs(job)]
    code_paths = [path for job in jobs for path in job.config.custom_code_paths]
    # A recipe with no hidden layer runs no activation, but a crossover of it may.
    code_paths += filter(is_import_path, (job.config.model.activation for job in jobs))
    require_trust(code_paths, request.trust)
    datasets = DatasetCache(should_retain_source=True)
    return _run_tune(job, datasets, reporter, time.monotonic(), is_new=False)


def _run_tune(
    job: Job, datasets: DatasetCache, reporter: Reporter, start_time: float, is_new: bool
) -> SweepResult:
    create_bracket = _reserve_and_create_bracket if is_new else _create_bracket
    with override_environment(job.env_variables):
        configs = [recipe.config for recipe in Bracket.from_job(job).create_base_recipe_jobs()]
        resume_command = format_resume_command(job.run_directory, job.config, *configs)
        with lock_directory_on_leader(job.run_directory), handle_shutdown_signals(resume_command):
            bracket = call_on_leader(create_bracket, job, datasets, start_time)
            started_jobs = call_on_leader(_load_started_jobs, bracket.job)
            SearchRunner(bracket, started_jobs, datasets, reporter, start_time).run()
    return _read_tune_result(bracket.job)


def _read_tune_result(job: Job) -> SweepResult:
    """Read the tune's directory as a single run, whose metrics are those of the ensemble."""
    verdict = load_run(job.run_directory).verdict
    directory = find_finished_refit(job.run_directory)
    refit = JobResult.read(Job.from_directory(directory)) if directory else None
    return SweepResult(Sweep(job.run_directory, [job]), [JobResult.read(job)], refit, verdict)


def _validate_settings(job: Job) -> None:
    if job.config.data.folds is not None or job.config.data.val_fraction:
        raise UserError("tune validates on tune.folds. Set data.folds=null data.val_fraction=0.")
    if job.config.data.train_rows or job.config.data.label_noise:
        raise UserError(
            "tune both trains and validates on every row, so it cannot take data.train_rows or "
            "data.label_noise. Use them with adaptnet train."
        )
    bracket = Bracket.from_job(job)
    recipes_key = bracket.recipes_option_name
    if not getattr(bracket.config, recipes_key):
        raise UserError(f"tune.{recipes_key} needs at least one recipe.")
    if recipes_key != "module_recipes" and "tune.module_recipes" in job.explicit_keys:
        raise UserError(
            "tune.module_recipes would have no effect: it is read only with model._target_ and "
            "without tune.recipes. Remove it."
        )
    if bracket.config.seconds and bracket.config.effort != "auto":
        raise UserError("tune.seconds sets tune.effort, so give only one of the two.")
    members = bracket.create_base_recipe_jobs()
    for member, recipe in zip(members, bracket.base_recipes, strict=True):
        # The keys of a custom recipe count as set by the user.
        recipe_keys = list(recipe) if bracket.has_custom_recipes else []
        member.explicit_keys = [*job.explicit_keys, *recipe_keys]
        member.overrides = [*job.overrides, *member.overrides] if recipe_keys else job.overrides
    reject_unused_keys(members)


def _reserve_and_create_bracket(job: Job, datasets: DatasetCache, start_time: float) -> Bracket:
    sweep = Sweep(job.run_directory, [job])
    with reserve_output_directory(sweep):
        return _create_bracket(sweep.jobs[0], datasets, start_time)


def _create_bracket(job: Job, datasets: DatasetCache, start_time: float) -> Bracket:
    """Read the data and resolve the effort, which is stored so that a resumed tune keeps it."""
    devices.validate_device(job.config)
    dataset = datasets[job].source_dataset
    job.data_fingerprint = dataset.fingerprint
    bracket = replace(Bracket.from_job(job), table=TableProfile.from_dataset(dataset, job.config))
    config = bracket.config
    if len(dataset.train) < 2 * config.folds:
        raise UserError(
            f"tune.folds={config.folds} requires at least {2 * config.folds} rows, got "
            f"{len(dataset.train)}. Use adaptnet train."
        )
    fold_start_time = time.monotonic()
    jobs = bracket.create_base_recipe_jobs()
    datasets[jobs[0]]  # encodes the first fold
    fold_seconds = time.monotonic() - fold_start_time
    validate_jobs(jobs, datasets)
    if not adapt_dataset_to_module(jobs[0].config, datasets[jobs[0]]).encoder.has_predictions:
        raise UserError(
            "tune averages predictions of targets, but only trainer.objective can score this "
            "model's outputs. Compare settings with a sweep: adaptnet train -m optimizer.lr=..."
        )
    if config.effort != "auto":
        effort = config.effort
    elif config.seconds:
        budget = TimeBudget.from_benchmark(bracket, datasets, start_time, fold_seconds)
        effort = budget.select_initial_effort()
    else:
        effort = GPU_EFFORT if job.config.trainer.is_gpu_requested else 1.0
    job = job.replace_values({"tune.effort": effort})
    job.save_config()
    return replace(bracket, job=job, effort=effort)


def _load_started_jobs(tune_job: Job) -> list[Job]:
    """Load the jobs of the started rounds, with the tune's current data location and device."""
    directory, config = tune_job.run_directory / SEARCH_DIRECTORY, tune_job.config
    jobs = Sweep.from_directory(directory).jobs if is_sweep_directory(directory) else []
    names = ("name", "path", "test_path", "loader", "arguments")
    values = {f"data.{name}": getattr(config.data, name) for name in names}
    values |= {"trainer.device": config.trainer.device, "trainer.backend": config.trainer.backend}
    return [job.replace_values(values) for job in jobs]
