"""Deletes the large checkpoints that a finished tune no longer needs."""

from collections.abc import Sequence
from pathlib import Path

from adaptnet.storage.files import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from adaptnet.storage.job import Job

_CLEANUP_THRESHOLD_BYTES = 5 * 2**20  # of all `last.pt` files together
_LARGE_CHECKPOINT_BYTES = 2**20


def delete_unused_checkpoints(jobs: Sequence[Job], ensemble_jobs: Sequence[Job]) -> None:
    """Keep the `best.pt` of all `ensemble_jobs`, and the `last.pt` of the first for its history.

    An interruption is harmless, since a job without its checkpoint retrains to the same result.
    """
    directories = [job.run_directory for job in jobs]
    used = [job.run_directory for job in ensemble_jobs]
    last_paths = [path / LAST_CHECKPOINT_FILE for path in directories if path != used[0]]
    if sum(map(_get_file_size, last_paths)) > _CLEANUP_THRESHOLD_BYTES:
        for path in last_paths:
            path.unlink(missing_ok=True)
    for path in (path / BEST_CHECKPOINT_FILE for path in directories if path not in used):
        if _get_file_size(path) > _LARGE_CHECKPOINT_BYTES:
            path.unlink()


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
