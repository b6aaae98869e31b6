"""Reads a job's data, and checks its fingerprint and the trust in custom code."""

from collections.abc import Iterable

from adaptnet.data import DataSource, read_source
from adaptnet.errors import UserError
from adaptnet.models.sampler import draw_source
from adaptnet.storage.job import Job
from adaptnet.storage.migrations.legacy_source import read_legacy_source

IN_MEMORY_DATA_NAME = "memory"  # the `data.name` of arrays or a DataFrame passed from Python


def require_trust(code_names: Iterable[str], trust: bool) -> None:
    """Raise unless `trust` permits importing `code_names`, which a saved run refers to."""
    names = list(dict.fromkeys(code_names))
    if names and not trust:
        raise UserError(
            f"This would import and run code that the saved run names: {', '.join(names)}. If you "
            "trust that code, and the directory that holds its arguments, add --trust (in Python, "
            "trust=True)."
        )


def read_job_source(job: Job) -> DataSource:
    if job.config.data.name == IN_MEMORY_DATA_NAME:
        raise UserError("This run's data was passed from Python, and is not stored with it.")
    data = job.config.data
    source = draw_source(data) if data.is_sampled else read_legacy_source(job) or read_source(data)
    if job.data_fingerprint is None:
        _validate_split_fractions(job, source)
    else:
        validate_data_fingerprint(job, source.fingerprint)
    return source


def _validate_split_fractions(job: Job, source: DataSource) -> None:
    """Reject an explicit split fraction if `source` provides that split. Defaults are ignored."""
    for split, noun in (("val", "validation"), ("test", "test")):
        key = f"{split}_fraction"
        is_explicit = f"data.{key}" in job.explicit_keys and getattr(job.config.data, key) > 0
        if is_explicit and getattr(source, split) is not None:
            raise UserError(
                f"{source.origin} gives its own {noun} rows, which conflict with data.{key}. "
                "Remove that setting."
            )


def validate_data_fingerprint(job: Job, actual_fingerprint: str) -> None:
    if job.data_fingerprint not in (None, actual_fingerprint):
        data = job.config.data
        raise UserError(
            f"The data ({data.path or data.name}) has changed since the run began, or an earlier "
            "version read it differently. Restore the original data, or start a new run."
        )
