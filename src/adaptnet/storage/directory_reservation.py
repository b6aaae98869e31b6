"""Reserves the output directory of a new command, which must not overwrite any file."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from adaptnet.errors import UserError
from adaptnet.storage import files
from adaptnet.storage.files import METRICS_FILE, MULTIRUN_FILE, RUN_FILE, SWEEP_FILE
from adaptnet.storage.resume_hints import format_resume_command
from adaptnet.storage.sweep_manifest import Sweep, is_sweep_directory

LAUNCH_ID_VARIABLE = "ADAPTNET_LAUNCH"  # configs/config.yaml names the default directory after it
_LAUNCH_FILE = ".launch"
_RUN_OUTPUT_PATHS = (
    *(".hydra", METRICS_FILE, files.RESULTS_FILE),
    *(files.BEST_CHECKPOINT_FILE, files.LAST_CHECKPOINT_FILE, f"search/{SWEEP_FILE}"),
)
_REFIT_OUTPUT_PATHS = (".hydra", METRICS_FILE, "checkpoints", SWEEP_FILE)


@contextmanager
def reserve_output_directory(sweep: Sweep) -> Iterator[None]:
    """Write the sweep's manifest, and roll that back if the body raises.

    The body validates the jobs. Writing first keeps them resumable if the process is killed.
    """
    directory, launch_id = sweep.sweep_directory, get_launch_id()
    launch_file = directory / _LAUNCH_FILE
    is_restart = launch_id and launch_file.exists() and launch_file.read_text() == launch_id
    if is_restart and _contains_jobs(directory):
        stored_sweep = Sweep.from_directory(directory)
        sweep.jobs, sweep.halving = stored_sweep.jobs, stored_sweep.halving
        yield
        return
    for output_directory in {directory, *(job.run_directory for job in sweep.jobs)}:
        if output_directory.exists():
            require_unused_directory(output_directory)
    if any(job.config.should_refit for job in sweep.jobs):
        _require_paths_absent(directory / files.REFIT_DIRECTORY, _REFIT_OUTPUT_PATHS)
    written_files = [RUN_FILE, SWEEP_FILE, _LAUNCH_FILE]
    try:
        if launch_id:
            launch_file.write_text(launch_id)
        if sweep.hydra_yaml:
            written_files.append(MULTIRUN_FILE)
            files.write_atomically(directory / MULTIRUN_FILE, sweep.hydra_yaml)
        sweep.save_manifest()
        yield
    except Exception:
        for name in written_files:
            (directory / name).unlink(missing_ok=True)
        shutil.rmtree(directory / ".hydra", ignore_errors=True)
        raise


def get_launch_id() -> str | None:
    """Return the ID that all ranks and restarts of a torchrun command share, or None."""
    return os.environ.get(LAUNCH_ID_VARIABLE) if "TORCHELASTIC_RUN_ID" in os.environ else None


def require_unused_directory(output_directory: Path) -> None:
    if _contains_jobs(output_directory):
        configs = []
        with suppress(UserError, KeyError):  # An unreadable run must not be overwritten either.
            configs = [job.config for job in Sweep.from_directory(output_directory).jobs]
        raise UserError(
            f"{output_directory} already holds a run. Choose another directory, or continue that "
            f"run with: {format_resume_command(output_directory, *configs)}"
        )
    _require_paths_absent(output_directory, _RUN_OUTPUT_PATHS)


def _require_paths_absent(directory: Path, relative_paths: Sequence[str]) -> None:
    for name in relative_paths:
        if (directory / name).exists():
            raise UserError(f"{directory / name} would be overwritten. Choose another directory.")


def _contains_jobs(directory: Path) -> bool:
    return is_sweep_directory(directory) or (directory / RUN_FILE).exists()
