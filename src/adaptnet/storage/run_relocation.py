"""Moves a single run into the first job directory of the sweep that it grows into.

The files are copied, `sweep.json` is written, and only then are the originals deleted. So the
directory holds a complete run or a complete sweep at any time, and the next resume cleans up.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adaptnet.errors import UserError
from adaptnet.storage import files
from adaptnet.storage.job import HYDRA_CONFIG_FILE
from adaptnet.storage.lock import remove_directory_if_empty
from adaptnet.storage.sweep_manifest import Sweep, is_sweep_directory
from adaptnet.storage.tensorboard_events import list_event_files

FIRST_JOB_NAME = "0"
_MARKER_FILE = ".moving"  # exists as long as the run may be in both directories
_RUN_FILES = (
    *(files.RUN_FILE, files.METRICS_FILE, HYDRA_CONFIG_FILE, ".hydra/overrides.yaml"),
    *(files.BEST_CHECKPOINT_FILE, files.LAST_CHECKPOINT_FILE, files.HELD_OUT_FILE),
    *(files.VERDICT_FILE, files.CALIBRATION_FILE, files.CLASS_CALIBRATION_FILE),
)


@contextmanager
def move_run_into_sweep(sweep: Sweep) -> Iterator[None]:
    """Move the run that `sweep` has grown from, if there is one. Undo that if the body raises.

    The caller holds the directory's lock. The body finds the run in its new directory.
    """
    root = sweep.sweep_directory
    _delete_redundant_copy(root)
    if sweep.is_single_run or is_sweep_directory(root):
        yield
        return
    for name in (FIRST_JOB_NAME, files.RESULTS_FILE):
        if os.path.lexists(root / name):
            raise UserError(f"{root / name} would be overwritten by the sweep. Move it away.")
    (root / _MARKER_FILE).touch()
    try:
        for path in _list_run_files(root):
            _copy_to_disk(path, root / FIRST_JOB_NAME / path.relative_to(root))
        yield
        sweep.save_manifest()
    finally:
        _delete_redundant_copy(root)


def _list_run_files(directory: Path) -> list[Path]:
    paths = [directory / name for name in _RUN_FILES if (directory / name).exists()]
    return paths + list_event_files(directory) + list_event_files(directory, "figures")


def _copy_to_disk(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, destination.open("wb") as writer:
        shutil.copyfileobj(reader, writer)
        writer.flush()
        os.fsync(writer.fileno())


def _delete_redundant_copy(root: Path) -> None:
    """Complete a move if the sweep's manifest exists, and otherwise undo it."""
    if not (root / _MARKER_FILE).exists():
        return
    directory = root if is_sweep_directory(root) else root / FIRST_JOB_NAME
    for path in _list_run_files(directory):
        path.unlink()
    for name in (".hydra", files.CHECKPOINT_DIRECTORY, ""):
        remove_directory_if_empty(directory / name)
    (root / _MARKER_FILE).unlink()
