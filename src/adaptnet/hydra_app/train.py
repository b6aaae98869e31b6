"""`adaptnet train`: composes the jobs of a run or a sweep, and trains them."""

from omegaconf import DictConfig, OmegaConf

from adaptnet.hydra_app import grid, plugins
from adaptnet.hydra_app.app import HydraApp
from adaptnet.hydra_app.compose import JobComposer
from adaptnet.hydra_app.task import enter_current_job, enter_multirun, run_single_task
from adaptnet.hydra_app.user_settings import build_base_command
from adaptnet.reporting.terminal.reporter import TerminalReporter
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.finalization import SweepResult, finalize_sweep
from adaptnet.sweeps.reporter import Reporter
from adaptnet.sweeps.runner import DryRunPlan, NewSweepRequest, plan_dry_run, run_sweep
from adaptnet.sweeps.unused_keys import reject_unused_keys


def train_multirun(app: HydraApp) -> SweepResult | DryRunPlan:
    """Run `adaptnet train -m`. With the default sweeper and launcher, no plugin is involved."""
    config = app.config
    with enter_multirun(app):
        composer = JobComposer(app.context.config_loader, config)
        if not grid.uses_grid_sweeper(config):
            return plugins.train_with_sweeper(app, composer)

        jobs = composer.compose_jobs(grid.build_job_overrides(config))
        reject_unused_keys(jobs)
        plugins.validate_launcher(config, jobs)
        sweep = composer.create_sweep(jobs)
        sweep.command = build_base_command(config.hydra)
        sweep.hydra_yaml = OmegaConf.to_yaml(config)

        if jobs[0].settings.get("dry_run"):
            return plan_dry_run(sweep)
        if not plugins.uses_packed_launcher(config):
            return plugins.train_with_launcher(app, sweep, jobs)
        with plugins.notify_job_callbacks(app, composer, jobs):
            return train_sweep(sweep, DatasetCache(), TerminalReporter())


def train_single_run(app: HydraApp) -> SweepResult | DryRunPlan:
    return run_single_task(app, _train_current_job)


def _train_current_job(config: DictConfig) -> SweepResult | DryRunPlan:
    with enter_current_job(config) as sweep:
        reject_unused_keys(sweep.jobs)
        if config.get("dry_run"):
            return plan_dry_run(sweep)
        return train_sweep(sweep, DatasetCache(), TerminalReporter())


def train_sweep(sweep: Sweep, datasets: DatasetCache, reporter: Reporter) -> SweepResult:
    """Train and finalize a new run or sweep, for the command line and for `adaptnet.train`."""
    job_results = run_sweep(sweep, NewSweepRequest(), datasets, reporter)
    return finalize_sweep(sweep, job_results, datasets, reporter)
