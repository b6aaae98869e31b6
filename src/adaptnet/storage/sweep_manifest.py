"""A sweep and its manifest, `sweep.json`, which lists all jobs before any of them starts."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from adaptnet.errors import UserError
from adaptnet.storage import files
from adaptnet.storage.files import Record
from adaptnet.storage.job import Job, parse_job_records

TRAIN_COMMAND = ("adaptnet", "train")
MAX_JOB_COUNT = 100_000
MAX_JOB_DEPTH = 3  # directory levels below a sweep: subdirectory/job/fold


@dataclass(frozen=True)
class SweepSpace:
    """The parameters of job generation that are needed to extend a sweep."""

    zipped: list[str] = field(default_factory=list)  # keys whose values vary together
    sampled: list[str] = field(default_factory=list)  # the overrides that the sample was drawn from
    samples: int | None = None
    seed: int = 0  # of the sample


@dataclass
class HalvingState:
    """The progress of successive halving. Jobs are identified by `Sweep.get_job_name`."""

    factor: int
    rungs: list[dict[str, Record]] = field(default_factory=list)  # each job's metrics at each rung
    # The first job of each setting that has passed the last rung.
    finalists: list[str] = field(default_factory=list)
    finished: list[str] = field(default_factory=list)  # before the sweep was extended


@dataclass
class Sweep:
    """A list of jobs. A single run is a sweep of one job in `sweep_directory` itself."""

    sweep_directory: Path
    jobs: list[Job]
    command: list[str] = field(default_factory=lambda: list(TRAIN_COMMAND))
    space: SweepSpace = field(default_factory=SweepSpace)
    halving: HalvingState | None = None
    hydra_yaml: str | None = None  # the content of a new sweep's multirun.yaml

    @property
    def is_single_run(self) -> bool:
        return len(self.jobs) == 1 and self.jobs[0].run_directory == self.sweep_directory

    def save_manifest(self) -> None:
        if self.is_single_run:
            self.jobs[0].save_config()
            return
        manifest = {
            "format": files.FORMAT_VERSION,
            "command": self.command,
            "space": asdict(self.space),
            "halving": self.halving and asdict(self.halving),
            "jobs": [{"folder": self.get_job_name(job), **job.to_record()} for job in self.jobs],
        }
        files.write_json(self.sweep_directory / files.SWEEP_FILE, manifest)

    def get_job_name(self, job: Job) -> str:
        """Return the job's directory relative to the sweep's."""
        root, parts = self.sweep_directory, job.run_directory.parts
        prefix, relative_parts = parts[: len(root.parts)], parts[len(root.parts) :]
        if prefix != root.parts or ".." in relative_parts:
            raise UserError(f"A job's directory must be inside {root}, got {job.run_directory}.")
        return "/".join(relative_parts) or "."

    def get_job_by_name(self, name: str) -> Job:
        return next(job for job in self.jobs if job.run_directory == self.sweep_directory / name)

    @classmethod
    def from_directory(cls, sweep_directory: Path, subdirectory: Path | None = None) -> "Sweep":
        """Load a sweep or a single run.

        Args:
            sweep_directory: A directory that contains `sweep.json` or `run.json`.
            subdirectory: If given, load only the sweep's jobs below this path.
        """
        if not is_sweep_directory(sweep_directory):
            if not (sweep_directory / files.RUN_FILE).exists():
                hint = "Pass the directory that train printed."
                raise UserError(f"{sweep_directory} holds no run or sweep. {hint}")
            job = Job.from_directory(sweep_directory)
            return cls(sweep_directory, [job], job.command or list(TRAIN_COMMAND))
        manifest = read_manifest(sweep_directory)
        records = [(sweep_directory / record["folder"], record) for record in manifest["jobs"]]
        if subdirectory is not None:
            records = [(path, item) for path, item in records if path.is_relative_to(subdirectory)]
        jobs = parse_job_records(records, manifest["format"])
        space = SweepSpace(**manifest.get("space", {}))
        halving = HalvingState(**manifest["halving"]) if manifest.get("halving") else None
        return cls(sweep_directory, jobs, manifest["command"], space, halving)


def read_manifest(sweep_directory: Path) -> Record:
    path = sweep_directory / files.SWEEP_FILE
    manifest = files.validate_format_version(files.read_json(path), path)
    for record in manifest["jobs"]:  # The file may be untrusted.
        if Path(record["folder"]).anchor or ".." in Path(record["folder"]).parts:
            raise UserError(f"{path} names a job outside its own folder: {record['folder']}")
    return manifest


def is_sweep_directory(directory: str | os.PathLike[str]) -> bool:
    return (Path(directory) / files.SWEEP_FILE).exists()


def expand_folds(job: Job) -> list[Job]:
    """Expand a cross-validation job into one job per fold, each in a subdirectory."""
    data = job.config.data
    if data.folds is None or data.fold is not None:
        return [job]
    return [
        replace(
            job.replace_values({"data.fold": fold}),
            run_directory=job.run_directory / f"fold{fold}",
            swept_values={**job.swept_values, "data.fold": fold},
        )
        for fold in range(data.folds)
    ]


def compute_swept_values(
    override_values: Sequence[Record], swept_keys: Iterable[str] = ()
) -> list[Record]:
    """Return each job's `override_values` whose key is in `swept_keys` or varies between jobs.

    A key's values are all numbers or None, or all strings, as tables and TensorBoard require.
    """
    swept_keys = set(swept_keys)
    swept_values: list[Record] = [{} for _ in override_values]
    for key in dict.fromkeys(key for values in override_values for key in values):
        column = [values.get(key) for values in override_values]
        if key in swept_keys or any(value != column[0] for value in column):
            types = {type(value) for value in column} - {type(None)}
            is_numeric = types and types <= {int, float}
            for job_values, value in zip(swept_values, column, strict=True):
                job_values[key] = value if is_numeric else format_swept_value(value)
    return swept_values


def format_swept_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
