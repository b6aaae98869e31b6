"""The Python interface."""

__lazy_modules__ = [
    "adaptnet.hydra_app.python_values",
    "adaptnet.hydra_app.resume",
    "adaptnet.hydra_app.standalone",
    "adaptnet.hydra_app.train",
    "adaptnet.reporting.regions",
    "adaptnet.reporting.report",
]

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from adaptnet.data import create_memory_source
from adaptnet.data_warnings import DataWarning, enable_data_warnings
from adaptnet.errors import UserError
from adaptnet.hydra_app.python_values import to_overrides, to_resume_overrides
from adaptnet.hydra_app.resume import resume_with_overrides
from adaptnet.hydra_app.standalone import compose_sweep
from adaptnet.hydra_app.train import train_sweep
from adaptnet.inference.model import Model
from adaptnet.reporting.regions import regions
from adaptnet.reporting.report import inspect
from adaptnet.reporting.terminal.reporter import TerminalReporter
from adaptnet.storage.job_source import IN_MEMORY_DATA_NAME
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.dataset_cache import DatasetCache, SourceFactory
from adaptnet.sweeps.finalization import SweepResult
from adaptnet.sweeps.ranking import load
from adaptnet.sweeps.unused_keys import reject_unused_keys
from adaptnet.tuning import search

__all__ = ["DataWarning", "UserError", "inspect", "load", "regions", "resume", "train", "tune"]

DirectoryPath = str | os.PathLike[str]


@enable_data_warnings()
def train(
    x: Any = None,
    y: Any = None,
    *,
    target: str | Sequence[str] | None = None,
    sample_weight: Any = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    sweep: Mapping[str, Sequence[Any]] | None = None,
    halving: int | None = None,
    folder: DirectoryPath | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Model:
    """Train a run or a sweep, and return its model, as `load` would.

    Where the command line takes an import path, this function takes the object itself:
    `model=Net`, `optimizer=torch.optim.RMSprop`, `overrides={"trainer.loss": f}`.

    Args:
        x: An array, a DataFrame or a table's path. If None, the settings select the data.
        y: The targets, one for each row of `x`.
        target: The target columns of `x`, as an alternative to `y`.
        sample_weight: A weight for each row of an array or a DataFrame.
        overrides: Values by dotted key, as in `{"model.width": 32}`, or command-line overrides,
            as in `["model.width=32"]`.
        sweep: The values of each swept key. Every combination is trained.
        halving: Enables successive halving, keeping 1 / `halving` of the settings at each rung.
        folder: The output directory. By default, a new one under `outputs/` or `multirun/`.
        verbose: Whether to print progress and a summary.
        **settings: Group choices and top-level keys, such as `model="mlp"` or `seed=1`.
    """
    if halving is not None:
        settings["hydra.sweeper.halving"] = halving
    source_factory = _create_source_factory(x, y, sample_weight)
    settings = _add_data_settings(settings, x, target, sample_weight)
    composed = _compose_sweep("config", settings, overrides, sweep or {}, folder)
    reject_unused_keys(composed.jobs)
    # A single run's failure is raised, so it is not also printed.
    reporter = TerminalReporter(verbose, should_print_failures=not composed.is_single_run)
    result = train_sweep(composed, DatasetCache(source_factory), reporter)
    return _summarize_and_load_model(result, reporter, trust=True)


@enable_data_warnings()
def tune(
    x: Any = None,
    y: Any = None,
    *,
    target: str | Sequence[str] | None = None,
    sample_weight: Any = None,
    seconds: float | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    folder: DirectoryPath | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Model:
    """Search for the most accurate ensemble, and return it.

    Args:
        x, y, target, sample_weight: The data, as in `train`.
        seconds: The approximate time budget. If None, `tune.effort` sets the search's size.
        overrides, **settings: Config values, as in `train`. They apply to every recipe.
        folder: The output directory. By default, a new one under `outputs/`.
        verbose: Whether to print progress and a summary.
    """
    settings = _add_data_settings({"tune.seconds": seconds, **settings}, x, target, sample_weight)
    source_factory = _create_source_factory(x, y, sample_weight)
    return tune_source(source_factory, settings, overrides, folder, verbose)


def tune_source(
    source_factory: SourceFactory | None,
    settings: dict[str, Any],
    overrides: Sequence[str] | Mapping[str, Any],
    output_directory: DirectoryPath | None,
    verbose: bool,
) -> Model:
    """Run `tune` on the rows of `source_factory`, or else on the data that `settings` select."""
    composed = _compose_sweep("tune", settings, overrides, {}, output_directory)
    if not composed.is_single_run:
        raise UserError("tune takes one value for each key, since it runs its own search.")
    reporter = TerminalReporter(verbose)
    result = search.start_tune(composed.jobs[0], reporter, source_factory)
    return _summarize_and_load_model(result, reporter, trust=True)


@enable_data_warnings()
def resume(
    folder: DirectoryPath,
    changes: Mapping[str, Any] | None = None,
    *,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    x: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    trust: bool = False,
    verbose: bool = True,
) -> Model:
    """Continue a run, a sweep or a tune, and return its model.

    Args:
        folder: The directory of a run, a sweep, a sweep's job or a tune.
        changes: New values by key, such as `{"trainer.epochs": 200}`. A list acts as in `sweep`.
        sweep: The values to grow a run or a sweep to, such as `{"seed": range(5)}`.
        x, y, sample_weight: The in-memory data that `train` received, which is not stored.
        trust: Allows importing and running the custom code that the saved config names.
        verbose: Whether to print progress and a summary.
    """
    overrides, reporter = to_resume_overrides(changes or {}, sweep or {}), TerminalReporter(verbose)
    source_factory = _create_source_factory(x, y, sample_weight)
    result = resume_with_overrides(Path(folder), overrides, trust, reporter, source_factory)
    return _summarize_and_load_model(result, reporter, trust)


def _is_in_memory(x: Any) -> bool:
    return x is not None and not isinstance(x, str | os.PathLike)


def _add_data_settings(
    settings: dict[str, Any], x: Any, target: str | Sequence[str] | None, sample_weight: Any
) -> dict[str, Any]:
    if _is_in_memory(x):
        settings = {"data": "table", "data.name": IN_MEMORY_DATA_NAME, **settings}
    elif sample_weight is not None:
        raise UserError("sample_weight requires x in memory. For a file, set data.weight=NAME.")
    elif x is not None:
        settings = {"data": "table", "data.path": os.fspath(x), **settings}
    return settings if target is None else {**settings, "data.target": target}


def _create_source_factory(x: Any, y: Any, sample_weight: Any) -> SourceFactory | None:
    if not _is_in_memory(x):
        return None
    return partial(create_memory_source, x, y, sample_weight=sample_weight)


def _compose_sweep(
    config_name: str,
    settings: dict[str, Any],
    overrides: Sequence[str] | Mapping[str, Any],
    sweep: Mapping[str, Sequence[Any]],
    output_directory: DirectoryPath | None,
) -> Sweep:
    if isinstance(overrides, Mapping):
        settings, overrides = {**settings, **overrides}, ()
    elif isinstance(overrides, str):
        overrides = [overrides]
    directory = None if output_directory is None else Path(output_directory)
    return compose_sweep(to_overrides(settings, overrides, sweep), directory, config_name)


def _summarize_and_load_model(
    result: SweepResult, reporter: TerminalReporter, trust: bool
) -> Model:
    result.raise_if_diverged()
    reporter.print_final_summary(result)
    if result.sweep.is_single_run and not result.is_successful:
        cause = result.job_results[0].metrics.get("error", "see above.")
        raise UserError(f"The run failed: {cause}")
    return load(result.sweep.sweep_directory, trust=trust)
