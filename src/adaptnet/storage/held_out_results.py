"""Stores a run's verdict, calibration and out-of-fold predictions.

Each file records the epoch of the weights that it describes. The readers return None if it is
missing, corrupt or from another epoch. A verdict or calibration is then recomputed.
"""

import io
from pathlib import Path

import numpy as np

from adaptnet.data.readers.arrays import CORRUPT_FILE_ERRORS
from adaptnet.errors import UserError
from adaptnet.storage import files
from adaptnet.storage.files import (
    CALIBRATION_FILE,
    CLASS_CALIBRATION_FILE,
    HELD_OUT_FILE,
    VERDICT_FILE,
    Record,
)


def write_verdict_and_calibration(
    run_directory: Path,
    epoch: int,
    verdict: Record,
    calibration: Record | None,
    is_regression: bool,
) -> None:
    """Write the verdict last, so that its presence marks both as complete."""
    if calibration is not None:
        _write_arrays(_get_calibration_path(run_directory, is_regression), epoch, calibration)
    files.write_json(run_directory / VERDICT_FILE, {"epoch": epoch, **verdict}, indent=1)


def write_held_out_predictions(
    run_directory: Path, epoch: int, row_indices: np.ndarray, outputs: np.ndarray
) -> None:
    """Write a tune's (N, K) out-of-fold `outputs` for `row_indices` of its training split."""
    _write_arrays(run_directory / HELD_OUT_FILE, epoch, {"rows": row_indices, "outputs": outputs})


def _write_arrays(path: Path, epoch: int, arrays: Record) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, epoch=epoch, **arrays)
    files.write_atomically(path, buffer.getvalue())


def read_verdict(run_directory: Path, epoch: int) -> Record | None:
    try:
        return _drop_if_stale(files.read_json(run_directory / VERDICT_FILE), epoch)
    except (FileNotFoundError, UserError):
        return None


def read_calibration(run_directory: Path, epoch: int, is_regression: bool) -> Record | None:
    return _read_arrays(_get_calibration_path(run_directory, is_regression), epoch)


def _get_calibration_path(run_directory: Path, is_regression: bool) -> Path:
    return run_directory / (CALIBRATION_FILE if is_regression else CLASS_CALIBRATION_FILE)


def read_held_out_predictions(run_directory: Path, epoch: int) -> Record | None:
    return _read_arrays(run_directory / HELD_OUT_FILE, epoch)


def _read_arrays(path: Path, epoch: int) -> Record | None:
    try:
        arrays = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        return _drop_if_stale(dict(arrays), epoch)
    except (*CORRUPT_FILE_ERRORS, RuntimeError):  # Corrupt zip flags raise a RuntimeError.
        return None


def _drop_if_stale(record: Record, expected_epoch: int) -> Record | None:
    return record if record.pop("epoch", None) == expected_epoch else None


def delete_verdict_and_calibration(run_directory: Path) -> None:
    for name in (VERDICT_FILE, CALIBRATION_FILE, CLASS_CALIBRATION_FILE):
        (run_directory / name).unlink(missing_ok=True)
