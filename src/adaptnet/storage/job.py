"""A job: one run's config and directory, and its record in `run.json`."""

import functools
import json
import os
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from adaptnet.config import Config, DataConfig
from adaptnet.config.data import to_absolute_path
from adaptnet.storage import files
from adaptnet.storage.files import Record
from adaptnet.storage.lock import remove_directory_if_empty
from adaptnet.storage.migrations.jobs import migrate_job_records

HYDRA_CONFIG_FILE = ".hydra/config.yaml"


@dataclass
class Job:
    run_directory: Path
    settings: Record  # as composed, including custom keys
    config: Config  # `settings` after validation, with absolute paths
    overrides: list[str] = field(default_factory=list)
    swept_values: Record = field(default_factory=dict)
    data_fingerprint: str | None = None  # None until the data has been read
    explicit_keys: list[str] = field(default_factory=list)  # the keys that the user set
    # `hydra.job.env_set`. Only the unresolved values are stored, and resuming resolves them again.
    env_variables: dict[str, str] = field(default_factory=dict)
    unresolved_env_variables: dict[str, str] = field(default_factory=dict)
    pause_fraction: float | None = None  # of its epochs, after which to pause; never stored
    init_checkpoint_digest: str | None = None  # of `model.init_from`, once that has been read
    # A single run's `Sweep.command`, if it names config files. Growing the run needs them.
    command: list[str] | None = None

    @classmethod
    def from_settings(cls, run_directory: Path, settings: Record, overrides: list[str]) -> "Job":
        return cls(run_directory, settings, _parse_config(settings), overrides)

    @classmethod
    def from_directory(cls, run_directory: Path) -> "Job":
        path = run_directory / files.RUN_FILE
        record = files.validate_format_version(files.read_json(path), path)
        return parse_job_records([(run_directory, record)], record["format"])[0]

    def replace_values(self, values: Record) -> "Job":
        """Return a copy with new `values` for dotted keys such as `trainer.epochs`."""
        settings = dict(self.settings)
        for key, value in values.items():
            section, _, name = key.partition(".")
            settings[section] = {**settings.get(section, {}), name: value} if name else value
        return self.replace_settings(settings, overridden_keys=values)

    def replace_settings(self, settings: Record, overridden_keys: Container[str]) -> "Job":
        """Return a copy with `settings`. Resolved paths not in `overridden_keys` are preserved."""
        config = _parse_config(settings)
        paths = {
            name: path
            for name, path in self.config.data.paths.items()
            if f"data.{name}" not in overridden_keys
        }
        init_from = digest = None
        if config.model.init_from and "model.init_from" not in overridden_keys:
            init_from, digest = self.config.model.init_from, self.init_checkpoint_digest
        config = _replace_paths(config, paths, init_from)
        return replace(self, settings=settings, config=config, init_checkpoint_digest=digest)

    def to_record(self) -> Record:
        config = self.config
        record = {
            "settings": self.settings,
            "data_paths": config.data.paths,
            "overrides": self.overrides,
            "chosen": self.explicit_keys,
            "varied": self.swept_values,
            "data_fingerprint": self.data_fingerprint,
            "reader_version": config.data.reader_version,
        }
        if self.unresolved_env_variables:
            record["env_set"] = self.unresolved_env_variables
        if self.command:
            record["command"] = self.command
        if init_from := config.model.init_from:
            record["init_from"] = {"folder": init_from, "digest": self.init_checkpoint_digest}
        arguments = [config.data.arguments, config.model.arguments, config.optimizer.arguments]
        # JSON converts numeric keys to strings.
        if any(arguments) and json.loads(json.dumps(arguments)) != arguments:
            record["settings_yaml"] = to_yaml(self.settings)
        return record

    def save_config(self, environment: dict[str, str] | None = None) -> str:
        """Write `run.json` and the `.hydra` directory, and return the settings as YAML."""
        self.write_config_files(contents := self.serialize_config_files(environment))
        return contents[HYDRA_CONFIG_FILE]

    def serialize_config_files(self, environment: dict[str, str] | None) -> dict[str, str]:
        """Return the text of `run.json` and of the files in `.hydra`, by relative path."""
        record = {"format": files.FORMAT_VERSION, **self.to_record(), "environment": environment}
        sections = (_ConfigSection(repr(item), item) for item in self.settings.items())
        overrides_yaml = "".join(map(_list_item_to_yaml, self.overrides)) or to_yaml([])
        return {
            files.RUN_FILE: files.format_json(record),
            HYDRA_CONFIG_FILE: "".join(map(_section_to_yaml, sections)),
            ".hydra/overrides.yaml": overrides_yaml,
        }

    def write_config_files(self, contents: dict[str, str]) -> None:
        directory = self.run_directory
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            if name == HYDRA_CONFIG_FILE:  # After `run.json`, which marks the directory as a run's.
                files.create_directory(f"{directory}/.hydra")
            files.write_atomically(f"{directory}/{name}", text)

    @property
    def label(self) -> str:
        """The swept values, such as `lr=0.01,seed=3`."""
        return format_values_label(self.swept_values)

    @property
    def display_name(self) -> str:
        return f"Job {self.run_directory.name} ({self.label})" if self.swept_values else "The run"

    def read_metrics(self) -> Record:
        return read_metrics(self.run_directory)

    def is_complete(self) -> bool:
        """Check whether resuming skips the job. It reruns one that failed or lacks `best.pt`."""
        status = self.read_metrics()["status"]
        if status == "finished":
            return (self.run_directory / files.BEST_CHECKPOINT_FILE).exists()
        return status == "diverged"


def parse_job_records(records: Sequence[tuple[Path, Record]], format_version: int) -> list[Job]:
    """Invert `Job.to_record` for the (run directory, record) pairs of one run or sweep."""
    for _, record in records:
        if settings_yaml := record.get("settings_yaml"):
            record["settings"] = yaml.safe_load(settings_yaml)
    migrate_job_records(records, format_version)
    return [_parse_job_record(run_directory, record) for run_directory, record in records]


def _parse_job_record(run_directory: Path, record: Record) -> Job:
    config, init_from = _parse_config(record["settings"]), record.get("init_from") or {}
    return Job(
        run_directory,
        record["settings"],
        _replace_paths(config, record["data_paths"], init_from.get("folder")),
        record["overrides"],
        swept_values=record["varied"],
        data_fingerprint=record["data_fingerprint"],
        explicit_keys=record["chosen"],
        unresolved_env_variables=record.get("env_set", {}),
        init_checkpoint_digest=init_from.get("digest"),
        command=record.get("command"),
    )


def _parse_config(settings: Record) -> Config:
    config = Config.from_settings(settings)
    init_from = to_absolute_path(config.model.init_from)
    data = config.data
    if any(data.paths.values()):
        # Equal `arguments` may differ in type, and the environment determines the meaning of "~".
        is_cacheable = not data.arguments and "~" not in str(data.paths)
        data = _resolve_paths_cached(data, os.getcwd()) if is_cacheable else data.resolve_paths()  # noqa: PTH109
        config = replace(config, data=data)
    return _replace_paths(config, {}, init_from)


@functools.lru_cache(maxsize=256)  # The jobs of a sweep share few data sections.
def _resolve_paths_cached(data: DataConfig, working_directory: str) -> DataConfig:
    return data.resolve_paths()


def _replace_paths(config: Config, data_paths: Record, init_from: str | None) -> Config:
    if init_from:
        config = replace(config, model=replace(config.model, init_from=init_from))
    return replace(config, data=replace(config.data, **data_paths)) if data_paths else config


def format_values_label(values: Record) -> str:
    names = [key.rpartition(".")[2] for key in values]
    return ",".join(
        f"{name if names.count(name) == 1 else key}={'null' if value is None else value}"
        for name, (key, value) in zip(names, values.items(), strict=True)
    )


def parse_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def read_metrics(run_directory: Path) -> Record:
    """Read `metrics.json`. A job writes it last, so without it the status is "unfinished"."""
    path = run_directory / files.METRICS_FILE
    return files.read_json(path) if path.exists() else {"status": "unfinished"}


def find_event_files(run_directory: Path) -> list[Path]:
    return sorted(run_directory.rglob("events.out.tfevents.*.adaptnet"))


def delete_event_files(run_directory: Path, keep: Path | None = None) -> None:
    """Delete a job's TensorBoard log, except `keep`. Resuming rewrites it from the checkpoint."""
    for path in find_event_files(run_directory):
        if path != keep:
            path.unlink()
            remove_directory_if_empty(path.parent)


class _YamlDumper(yaml.CSafeDumper):
    """Quotes strings such as 1e3, which OmegaConf parses as a number but PyYAML does not."""


_YamlDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_YamlDumper, sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class _ConfigSection:
    """A top-level (key, value) item of the settings, hashed and compared by `cache_key`."""

    cache_key: str
    item: tuple[str, Any] = field(compare=False)


@functools.lru_cache(maxsize=4096)
def _list_item_to_yaml(text: str) -> str:
    return to_yaml([text])


@functools.lru_cache(maxsize=4096)  # YAML output is slow, and a sweep's jobs share most sections.
def _section_to_yaml(section: _ConfigSection) -> str:
    return to_yaml(dict([section.item]))
