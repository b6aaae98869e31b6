"""Trains through other sweepers and launchers, such as Optuna and submitit, and calls callbacks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from adaptnet.config.keys import LOSS_KEYS
from adaptnet.errors import UserError
from adaptnet.hydra_app import grid, task
from adaptnet.hydra_app.app import HydraApp
from adaptnet.hydra_app.compose import JobComposer, list_task_keys, override_hydra_config
from adaptnet.hydra_app.error_messages import HALVING_REQUIRES_GRID_SWEEPER
from adaptnet.hydra_app.overrides import parse_key_value
from adaptnet.hydra_app.user_settings import build_base_command
from adaptnet.reporting.terminal.reporter import TerminalReporter
from adaptnet.storage.directory_reservation import reserve_output_directory
from adaptnet.storage.environment_variables import has_shared_variables, override_environment
from adaptnet.storage.files import RUN_FILE
from adaptnet.storage.job import Job
from adaptnet.storage.lock import lock_directory
from adaptnet.storage.sweep_manifest import (
    Sweep,
    compute_swept_values,
    expand_folds,
    is_sweep_directory,
)
from adaptnet.sweeps import distributed, runner
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.finalization import SweepResult, finalize_sweep
from adaptnet.sweeps.job_results import JobResult, compute_sweeper_objective
from adaptnet.sweeps.ranking import describe_loss
from adaptnet.sweeps.runner import AddJobsRequest, DryRunPlan, NewSweepRequest
from adaptnet.sweeps.unused_keys import reject_unused_keys


def uses_packed_launcher(config: DictConfig) -> bool:
    return str(config.hydra.launcher._target_).endswith(".PackedLauncher")


def validate_launcher(config: DictConfig, jobs: Sequence[Job]) -> None:
    """Reject options that the configured launcher cannot apply to `jobs`."""
    if not uses_packed_launcher(config):
        hint = "Only hydra/launcher=packed can pause jobs. Remove one of them."
        grid.reject_sweeper_options(config, hint)
    # Only custom code can observe the working directory.
    elif config.hydra.job.chdir and any(job.config.custom_code_paths for job in jobs):
        raise UserError(
            "hydra.job.chdir=true cannot apply to packed jobs, which share one process. Remove "
            "it, or add hydra/launcher=basic."
        )


def train_with_launcher(app: HydraApp, sweep: Sweep, jobs: Sequence[Job]) -> SweepResult:
    """Write the manifest, and let a launcher plugin run each of `jobs` with its folds."""
    launcher = Plugins.instance().instantiate_launcher(app.context, train_launched_job, app.config)
    with lock_directory(sweep.sweep_directory):
        with reserve_output_directory(sweep):
            # Jobs with different variables may read different data, so they validate at launch.
            if has_shared_variables(sweep.jobs):
                with override_environment(sweep.jobs[0].env_variables):
                    runner.validate_and_record_jobs(sweep, sweep.jobs, DatasetCache())
        # Failed jobs are reported in the final summary, so their exceptions are not raised.
        launcher.launch([job.overrides for job in jobs], initial_job_idx=0)
    return _finalize_from_disk(sweep)


def train_launched_job(config: DictConfig) -> float:
    """Train one job as a launcher plugin's task function, and return the sweeper's objective."""
    hydra, datasets, reporter = HydraConfig.get(), DatasetCache(), TerminalReporter(verbose=False)
    job_directory = Path(hydra.runtime.output_dir)
    sweep_directory = Path(hydra.runtime.cwd, hydra.sweep.dir)
    with task.allow_launch_directory_imports():
        if is_sweep_directory(sweep_directory):
            # A job that SLURM has requeued also takes this branch, and resumes from its checkpoint.
            folds = Sweep.from_directory(sweep_directory, subdirectory=job_directory).jobs
            results = runner.run_jobs_locally(folds, sweep_directory, datasets, reporter)
        else:
            sweep = task.build_current_sweep(config)
            results = runner.run_sweep(sweep, NewSweepRequest(), datasets, reporter)
    return compute_sweeper_objective(job_directory, results, grid.is_maximized(hydra))


def train_with_sweeper(app: HydraApp, composer: JobComposer) -> SweepResult | DryRunPlan:
    """Let a sweeper plugin choose the jobs, and train them with the configured launcher."""
    grid.reject_sweeper_options(app.config, HALVING_REQUIRES_GRID_SWEEPER)
    _validate_search_space(composer)
    if not uses_packed_launcher(app.config):
        if app.config.get("dry_run"):
            raise UserError("A dry run requires hydra/sweeper=grid or hydra/launcher=packed.")
        task.run_sweeper_plugin(app, train_launched_job)
        return _finalize_from_disk(_build_sweep_from_directories(composer))
    context = _PackedLaunchContext(app, composer)
    try:
        task.run_sweeper_plugin(HydraApp(app.config, context), train_launched_job)
    except _DryRunStop:
        return runner.plan_dry_run(context.sweep)
    return finalize_sweep(context.sweep, context.job_results, context.datasets, TerminalReporter())


def _validate_search_space(composer: JobComposer) -> None:
    """Validate a sample of jobs, since a sweeper plugin generates only one batch at a time."""
    config = composer.master_config
    jobs = composer.compose_jobs(grid.sample_probe_overrides(config))
    reject_unused_keys(jobs)
    ranks_by_loss = any(
        trainer.monitor == "loss" or (trainer.monitor == "auto" and trainer.has_custom_criterion)
        for trainer in (job.config.trainer for job in jobs)
    )
    # If the loss itself is swept, packed jobs are ranked by a metric instead.
    uses_metric = uses_packed_launcher(config) and set(composer.swept_keys) & set(LOSS_KEYS)
    has_mixed_losses = len({describe_loss(job.settings) for job in jobs}) > 1
    is_search = "direction" in config.hydra.sweeper
    if is_search and ranks_by_loss and has_mixed_losses and not uses_metric:
        raise UserError(
            "The trials minimise different losses, so the sweeper cannot compare their values. "
            "Set trainer.monitor=rmse, trainer.monitor=log_loss, or a term of the objective that "
            "means the same in every trial."
        )


class _DryRunStop(Exception):
    """Stops a sweeper plugin once its first batch has been composed."""


class _PackedLaunchContext(HydraContext):
    """The context that a sweeper plugin passes to `PackedLauncher`, which calls `launch_batch`."""

    def __init__(self, app: HydraApp, composer: JobComposer) -> None:
        super().__init__(app.context.config_loader, app.context.callbacks)
        self._app, self._composer = app, composer
        self.sweep = Sweep(composer.output_directory, [], build_base_command(app.config.hydra))
        self.datasets = DatasetCache()
        self.job_results: list[JobResult] = []

    def launch_batch(self, batch: Sequence[Sequence[str]], first_job_index: int) -> list[JobReturn]:
        """Append the batch's jobs to the sweep, and train them in packs."""
        jobs = self._composer.compose_jobs(batch, first_job_index)
        validate_launcher(self._app.config, jobs)
        folds, is_first = [fold for job in jobs for fold in expand_folds(job)], not self.sweep.jobs
        self.sweep.jobs += folds
        if jobs[0].settings.get("dry_run"):
            raise _DryRunStop
        request = NewSweepRequest() if is_first else AddJobsRequest(folds, self.job_results)
        with notify_job_callbacks(self._app, self._composer, jobs, first_job_index):
            reporter = TerminalReporter(verbose=is_first)
            self.job_results = runner.run_sweep(self.sweep, request, self.datasets, reporter)
        results = {result.job.run_directory: result for result in self.job_results}
        return [_build_job_return(self._app.config, job, results) for job in jobs]


@contextmanager
def notify_job_callbacks(
    app: HydraApp, composer: JobComposer, jobs: Sequence[Job], first_job_index: int = 0
) -> Iterator[None]:
    """Call `on_job_start` for all `jobs` before the body trains them, and `on_job_end` after."""
    # Callbacks receive fully composed configs, which are too slow to build unconditionally.
    if distributed.get_rank() > 0 or not app.config.hydra.callbacks:
        jobs = []
    indexed_jobs = enumerate(jobs, first_job_index)
    configs = [composer.compose_with_hydra(job.overrides, index) for index, job in indexed_jobs]
    for config in configs:
        Path(config.hydra.runtime.output_dir).mkdir(parents=True, exist_ok=True)
        with override_hydra_config(config):
            app.context.callbacks.on_job_start(config, task_function=train_launched_job)
    yield
    for job, config in zip(jobs, configs, strict=True):
        results = {fold.run_directory: JobResult.read(fold) for fold in expand_folds(job)}
        job_return = _build_job_return(app.config, job, results)
        with override_hydra_config(config):
            job_return.hydra_cfg = OmegaConf.masked_copy(config, "hydra")
            job_return.cfg = OmegaConf.masked_copy(config, list_task_keys(config))
            app.context.callbacks.on_job_end(config, job_return)


def _build_job_return(
    config: DictConfig, job: Job, results_by_directory: Mapping[Path, JobResult]
) -> JobReturn:
    directory, is_maximized = job.run_directory, grid.is_maximized(config.hydra)
    fold_results = [results_by_directory[fold.run_directory] for fold in expand_folds(job)]
    job_return = JobReturn(job.overrides, working_dir=str(directory), task_name="train")
    try:
        job_return.return_value = compute_sweeper_objective(directory, fold_results, is_maximized)
        job_return.status = JobStatus.COMPLETED
    except UserError as error:
        job_return.return_value, job_return.status = error, JobStatus.FAILED
    return job_return


def _build_sweep_from_directories(composer: JobComposer) -> Sweep:
    """Write the manifest of a sweep whose sweeper and launcher were both other plugins."""
    directory = composer.output_directory
    run_files = sorted(directory.glob(f"*/**/{RUN_FILE}"), key=lambda path: (len(str(path)), path))
    jobs = [Job.from_directory(path.parent) for path in run_files]
    values = [{k.lstrip("+"): v for k, v in map(parse_key_value, job.overrides)} for job in jobs]
    for job, swept_values in zip(jobs, compute_swept_values(values), strict=True):
        job.swept_values = swept_values | job.swept_values
        # Finalization reads the best job's data again, and resolved variables are not stored.
        job.env_variables = composer.resolve_job_variables(job.overrides, job_index=0)
    sweep = Sweep(directory, jobs, build_base_command(composer.master_config.hydra))
    distributed.call_on_leader(sweep.save_manifest)
    return sweep


def _finalize_from_disk(sweep: Sweep) -> SweepResult:
    """Collect the results of jobs that a launcher plugin's processes have trained."""
    job_results = [JobResult.read(job) for job in sweep.jobs]
    distributed.call_on_leader(runner.write_sweep_results, sweep, job_results)
    return finalize_sweep(sweep, job_results, DatasetCache(), TerminalReporter())
