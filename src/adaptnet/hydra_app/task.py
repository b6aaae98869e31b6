"""Runs a task function inside Hydra's job context, and builds the job that it receives."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job
from hydra.types import TaskFunction
from omegaconf import DictConfig, OmegaConf

from adaptnet.custom_code import prepend_to_sys_path
from adaptnet.hydra_app import defaults, grid, internals
from adaptnet.hydra_app.app import HydraApp
from adaptnet.hydra_app.compose import extract_settings
from adaptnet.hydra_app.environment import get_stored_variables
from adaptnet.hydra_app.overrides import get_task_overrides
from adaptnet.hydra_app.user_settings import build_base_command, create_job, read_user_file_values
from adaptnet.storage.directory_reservation import get_launch_id, require_unused_directory
from adaptnet.storage.lock import remove_directory_if_empty
from adaptnet.storage.sweep_manifest import TRAIN_COMMAND, Sweep, expand_folds


def run_single_task[Result](app: HydraApp, task: Callable[[DictConfig], Result]) -> Result:
    """Call `task` with the app's callbacks and `hydra.job` options, and return its result."""
    config, callbacks = app.config, app.context.callbacks
    hint = "It requires adaptnet train -m and swept values."
    grid.reject_sweeper_options(config, hint, ["halving", "samples", "zip"])
    callbacks.on_run_start(config, config_name=config.hydra.job.config_name)
    job_return = run_job(task, config, "hydra.run.dir", None, app.context)
    callbacks.on_run_end(config, config_name=config.hydra.job.config_name, job_return=job_return)
    return internals.get_return_value(job_return)


@contextmanager
def enter_multirun(app: HydraApp) -> Iterator[None]:
    """Require an unused sweep directory, and notify callbacks before and after the body."""
    config, callbacks = app.config, app.context.callbacks
    if not get_launch_id():  # After a restart by torchrun, the directory is already in use.
        require_unused_directory(Path(config.hydra.sweep.dir).absolute())
    callbacks.on_multirun_start(config, config_name=config.hydra.job.config_name)
    yield
    callbacks.on_multirun_end(config, config_name=config.hydra.job.config_name)


def run_sweeper_plugin(app: HydraApp, task: TaskFunction) -> None:
    sweeper = Plugins.instance().instantiate_sweeper(
        hydra_context=app.context, task_function=task, config=app.config
    )
    sweeper.sweep(get_task_overrides(app.config.hydra))


@contextmanager
def enter_current_job(config: DictConfig) -> Iterator[Sweep]:
    """Yield the job that Hydra is running, as a sweep over its folds.

    Hydra has already created the output directory. If the body writes nothing, it is removed.
    """
    try:
        with allow_launch_directory_imports():
            yield build_current_sweep(config)
    finally:
        remove_directory_if_empty(Path(HydraConfig.get().runtime.output_dir))


def allow_launch_directory_imports() -> AbstractContextManager[None]:
    """Keep custom code in the original working directory importable under `hydra.job.chdir`."""
    hydra = HydraConfig.get()
    return prepend_to_sys_path(hydra.runtime.cwd) if hydra.job.chdir else nullcontext()


def build_current_sweep(config: DictConfig) -> Sweep:
    hydra = HydraConfig.get()
    directory, overrides = Path(hydra.runtime.output_dir), get_task_overrides(hydra)
    if GlobalHydra.instance().is_initialized():
        loader = GlobalHydra.instance().config_loader()
    else:  # This is a worker process of a launcher plugin.
        defaults.register()
        loader = internals.recreate_config_loader(hydra)
    file_values = read_user_file_values(loader, hydra, overrides)
    with chdir(hydra.runtime.cwd):  # Relative paths start here, even under hydra.job.chdir.
        settings = extract_settings(config, overrides, file_values)
        job = create_job(directory, settings, overrides, file_values)
    unresolved: Any = OmegaConf.to_container(hydra.job.env_set, resolve=False)
    job.unresolved_env_variables = get_stored_variables(unresolved, hydra.job.env_set)
    command = build_base_command(hydra)
    job.command = None if tuple(command) == TRAIN_COMMAND else command
    return Sweep(directory, expand_folds(job), command)
