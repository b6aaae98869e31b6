"""The `refit/` directory, which holds a run, or a sweep's best job, retrained on all rows."""

import shutil
from pathlib import Path

from adaptnet.storage import held_out_results
from adaptnet.storage.files import BEST_CHECKPOINT_FILE, METRICS_FILE, REFIT_DIRECTORY, RUN_FILE
from adaptnet.storage.job import Job, delete_event_files, read_metrics
from adaptnet.storage.sweep_manifest import Sweep

REFIT_SOURCE_KEY = "refit_of"  # the setting that marks a refit
OWN_RUN_NAME = "."  # its value for the refit of a single run or a tune
# A tune's `refit/` is the sweep of its retrained members.
REFIT_ENSEMBLE_DIRECTORY = f"{REFIT_DIRECTORY}/ensemble"


def read_refit_source_name(sweep_directory: Path) -> str | None:
    """Return the name of the refitted job. None if `refit/` is absent or holds an unrelated run."""
    return _read_source_name(sweep_directory / REFIT_DIRECTORY)


def _read_source_name(run_directory: Path) -> str | None:
    if not (run_directory / RUN_FILE).exists():
        return None
    return Job.from_directory(run_directory).settings.get(REFIT_SOURCE_KEY)


def find_finished_refit(directory: Path, source_name: str = OWN_RUN_NAME) -> Path | None:
    """Return the run directory of the refit of `source_name`, a job of the run or sweep."""
    for refit in (directory / REFIT_DIRECTORY, directory / REFIT_ENSEMBLE_DIRECTORY):
        if _read_source_name(refit) == source_name and read_metrics(refit)["status"] == "finished":
            return refit
    return None


def find_refitted_run(directory: Path) -> Path | None:
    """Return the single run or tune of which `directory` is the refit."""
    if REFIT_DIRECTORY in directory.parts[-2:] and _read_source_name(directory) == OWN_RUN_NAME:
        return next((path for path in directory.parents[:2] if (path / RUN_FILE).exists()), None)
    return None


def delete_refit_outputs(sweep: Sweep) -> None:
    """Invalidate the refit, since another job may become the best."""
    if read_refit_source_name(sweep.sweep_directory) is None:
        return
    directory = sweep.sweep_directory / REFIT_DIRECTORY
    (directory / METRICS_FILE).unlink(missing_ok=True)
    held_out_results.delete_verdict_and_calibration(directory)
    shutil.rmtree((directory / BEST_CHECKPOINT_FILE).parent, ignore_errors=True)
    delete_event_files(directory)
