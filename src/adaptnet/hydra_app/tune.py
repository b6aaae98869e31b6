"""`adaptnet tune`: runs the search on the job that Hydra composes."""

import time

import psutil
from omegaconf import DictConfig

from adaptnet.errors import UserError
from adaptnet.hydra_app import grid, task
from adaptnet.hydra_app.app import HydraApp
from adaptnet.hydra_app.error_messages import HALVING_REQUIRES_GRID_SWEEPER
from adaptnet.reporting.terminal.reporter import TerminalReporter
from adaptnet.sweeps.finalization import SweepResult
from adaptnet.tuning import search


def run_tune_app(app: HydraApp) -> SweepResult | None:
    """Run a tune. With -m, run one for each job, print each summary, and return None."""
    if app.config.get("dry_run"):
        raise UserError("tune has no dry run, since each round depends on the previous one.")
    if not app.is_multirun:
        return task.run_single_task(app, _tune_current_job)
    grid.reject_sweeper_options(app.config, HALVING_REQUIRES_GRID_SWEEPER)
    with task.enter_multirun(app):
        task.run_sweeper_plugin(app, _tune_multirun_job)
    return None


def _tune_current_job(config: DictConfig) -> SweepResult:
    elapsed_seconds = time.time() - psutil.Process().create_time()
    with task.enter_current_job(config) as sweep:
        return search.start_tune(sweep.jobs[0], TerminalReporter(), elapsed_seconds=elapsed_seconds)


def _tune_multirun_job(config: DictConfig) -> None:
    TerminalReporter().print_final_summary(_tune_current_job(config))
