"""Writes an output file atomically, and never over the input or the files of a run."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from adaptnet.errors import UserError
from adaptnet.inference.model import Model
from adaptnet.storage import files

_PROTECTED_FILES = (
    *(files.RUN_FILE, files.METRICS_FILE, files.VERDICT_FILE, files.CALIBRATION_FILE),
    *(files.BEST_CHECKPOINT_FILE, files.LAST_CHECKPOINT_FILE, files.SWEEP_FILE, files.RESULTS_FILE),
    files.CLASS_CALIBRATION_FILE,
)


@contextmanager
def open_output_file(
    path: Path, model: Model, input_paths: Sequence[Path] = ()
) -> Iterator[BinaryIO]:
    target = path.expanduser()
    if target.is_file():
        _validate_overwrite(target, model, input_paths)
    is_stream = target.exists() and not target.is_file()  # such as a pipe
    target = target if is_stream else target.resolve()
    partial = target if is_stream else target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
        if not is_stream:
            partial.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        if not is_stream and partial.exists():
            partial.unlink()


def _validate_overwrite(path: Path, model: Model, input_paths: Sequence[Path]) -> None:
    data_paths = filter(None, model.config.data.paths.values())
    protected = [(file, "the input") for file in input_paths]
    protected += [(Path(file), "the model's data") for file in data_paths]
    for directory in path.resolve().parents[:2]:
        if (directory / files.RUN_FILE).exists() or (directory / files.SWEEP_FILE).exists():
            protected += [(directory / name, "part of a run") for name in _PROTECTED_FILES]
    for file, role in protected:
        if os.access(file, os.F_OK) and path.samefile(file):
            raise UserError(f"{path} is {role}, and would be overwritten. Give -o another name.")
