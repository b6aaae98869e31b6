"""Reproduces the rows of a run that started with the legacy table reader, so that it can resume.

That reader merged some labels, excluded other columns and inferred other tasks. The run's stored
encoder records those decisions, and serves as the schema for reading the data again.
"""

import contextlib
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data import DataSource, Encoder, get_source_cache_key, prepare_dataset, read_source
from adaptnet.data.source import Column, RawRows, resolve_local_path
from adaptnet.errors import UserError
from adaptnet.storage.checkpoints import load_checkpoint
from adaptnet.storage.files import BEST_CHECKPOINT_FILE, RUN_FILE
from adaptnet.storage.job import Job
from adaptnet.storage.sweep_manifest import MAX_JOB_DEPTH, is_sweep_directory, read_manifest


@dataclass(frozen=True, eq=False)
class _LegacySource(DataSource):
    fingerprint: str = ""  # the run's stored value, instead of a hash of the rows


def read_legacy_source(job: Job) -> DataSource | None:
    """Return None if the run used the current reader, or its data cannot be verified."""
    saved = _find_saved_encoder(job)
    if saved is None or not saved[1].inputs[0].legacy:
        return None
    config, encoder = replace(saved[0], **job.config.data.paths), saved[1]
    try:
        current = replace(read_source(config), val=None)
    except UserError:
        if config.name != "table":
            raise
        current = None
    if current is not None and current.fingerprint == job.data_fingerprint:
        source = _select_encoder_inputs(current, encoder)
    elif config.name == "table" and not (current and _has_same_schema(current, encoder)):
        source = _read_with_encoder_schema(encoder, config, current)
        # The legacy fingerprint cannot be recomputed, so compare the training statistics instead.
        if not _has_same_statistics(prepare_dataset(source, config, "float32").encoder, encoder):
            return None
    else:
        return None
    legacy = _LegacySource(**{field.name: getattr(source, field.name) for field in fields(source)})
    return replace(legacy, task=encoder.task, is_table=False, fingerprint=str(job.data_fingerprint))


def _find_saved_encoder(job: Job) -> tuple[DataConfig, Encoder] | None:
    """Search `job`, then the jobs of its tune or sweep that read the same data."""
    if job.data_fingerprint is None:
        return None
    directories = [job.run_directory, *job.run_directory.glob("search/*")]
    for parent in job.run_directory.parents[:MAX_JOB_DEPTH]:
        if is_sweep_directory(parent):
            directories += [parent / entry["folder"] for entry in read_manifest(parent)["jobs"]]
            break
    for directory in directories:
        if (directory / BEST_CHECKPOINT_FILE).exists() and (directory / RUN_FILE).exists():
            with contextlib.suppress(UserError):  # Resuming reports a corrupt file itself.
                other = Job.from_directory(directory)
                if _get_data_key(other) == _get_data_key(job):
                    checkpoint = load_checkpoint(directory / BEST_CHECKPOINT_FILE)
                    return other.config.data, Encoder.from_json(checkpoint["encoder"])
    return None


def _get_data_key(job: Job) -> object:
    config = replace(job.config.data, path=None, test_path=None)
    return job.data_fingerprint, get_source_cache_key(config)


def _select_encoder_inputs(source: DataSource, encoder: Encoder) -> DataSource:
    names = {item.name for item in encoder.inputs}
    indices = [index for index, column in enumerate(source.columns) if column.name in names]
    columns = tuple(replace(source.columns[index], legacy=True, exact=False) for index in indices)
    if len(indices) == len(source.columns):
        return replace(source, columns=columns)
    main = RawRows(source.main.x[:, indices], source.main.y)
    test = None if source.test is None else RawRows(source.test.x[:, indices], source.test.y)
    return replace(source, columns=columns, main=main, test=test)


def _has_same_schema(source: DataSource, encoder: Encoder) -> bool:
    """Check whether both readers agree on every column, which makes fingerprints comparable."""
    actual = [(c.name, c.kind, c.levels, c.unit) for c in source.columns + source.targets]
    return actual == [(c.name, c.kind, c.levels, c.unit) for c in encoder.inputs + encoder.targets]


def _read_with_encoder_schema(
    encoder: Encoder, config: DataConfig, current: DataSource | None
) -> DataSource:
    from adaptnet.data.tables import SchemaReader, open_table

    names = [field.name for field in fields(Column)]
    inputs = tuple(Column(*(getattr(item, name) for name in names)) for item in encoder.inputs)
    columns = inputs + encoder.targets

    def read_rows(path: str | None, key: str) -> RawRows:
        table = open_table(resolve_local_path(path, key), config, [c.name for c in columns])
        values = SchemaReader(table, columns, config).read_all()
        return RawRows(values[:, : len(inputs)], values[:, len(inputs) :])

    main = read_rows(config.path, "data.path")
    test = read_rows(config.test_path, "data.test_path") if config.test_path else None
    split_values = current.split_values if current and len(current.main) == len(main) else None
    origin = resolve_local_path(config.path, "data.path").name
    return DataSource(
        origin, inputs, encoder.targets, main, test, split_values=split_values, task=encoder.task
    )


def _has_same_statistics(actual: Encoder, expected: Encoder) -> bool:
    def get_statistics(encoder: Encoder) -> np.ndarray:
        fills: list[Any] = [item.fill for item in encoder.inputs]
        targets: list[Any] = [encoder.target_center, encoder.target_scale, encoder.class_shares]
        return np.concatenate([encoder.center, encoder.scale, *fills, *targets])

    if actual.feature_names != expected.feature_names or actual.classes != expected.classes:
        return False
    return np.allclose(get_statistics(actual), get_statistics(expected), rtol=1e-12, atol=1e-12)
