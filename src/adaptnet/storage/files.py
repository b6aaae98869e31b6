"""File names of a run directory, atomic writes and the format version check."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from adaptnet.errors import UserError

Record = dict[str, Any]  # the content of a JSON file or a checkpoint
Chunk = bytes | memoryview  # part of a file's content

FORMAT_VERSION = 3

RUN_FILE = "run.json"
METRICS_FILE = "metrics.json"
CHECKPOINT_DIRECTORY = "checkpoints"
BEST_CHECKPOINT_FILE = f"{CHECKPOINT_DIRECTORY}/best.pt"
LAST_CHECKPOINT_FILE = f"{CHECKPOINT_DIRECTORY}/last.pt"
CALIBRATION_FILE = "intervals.npz"
CLASS_CALIBRATION_FILE = "classes.npz"
VERDICT_FILE = "verdict.json"
HELD_OUT_FILE = "held_out.npz"
CLOCK_FILE = "clock.json"
SWEEP_FILE = "sweep.json"
MULTIRUN_FILE = "multirun.yaml"
RESULTS_FILE = "results.csv"
REFIT_DIRECTORY = "refit"

_BUFFER_BYTES = 2**17


# These functions take strings too: in a sweep of small jobs, pathlib costs as much as the writes.
def create_directory(path: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(path)  # noqa: PTH102


def write_atomically(path: Path | str, content: bytes | str | list[Chunk]) -> None:
    directory, name = os.path.split(target := str(path))
    temporary = f"{directory or os.curdir}{os.sep}.{name}.partial"
    if not isinstance(content, list):
        content = [content.encode() if isinstance(content, str) else content]
    try:
        with open(temporary, "wb", _BUFFER_BYTES) as file:  # noqa: PTH123
            file.writelines(content)
            if os.access(target, os.F_OK):  # A power failure must not leave it empty.
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, target)  # noqa: PTH105
    except OSError as error:
        Path(temporary).unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, target) from None


def write_json(path: Path | str, content: Record, indent: int | None = None) -> None:
    write_atomically(path, format_json(content, indent))


def format_json(content: Record, indent: int | None = None) -> str:
    return json.dumps(content, indent=indent, ensure_ascii=False) + "\n"


def read_json(path: Path) -> Record:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a backup.") from None


def validate_format_version(record: Record, path: Path | str) -> Record:
    version = record.get("format")
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by adaptnet.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this adaptnet reads up to format {FORMAT_VERSION}. "
            "Upgrade adaptnet."
        )
    return record
