"""Applies `hydra.job.env_set` to jobs that Hydra does not launch itself."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from adaptnet.errors import UserError
from adaptnet.storage.job import Job


def has_shared_variables(jobs: Sequence[Job]) -> bool:
    return all(job.env_variables == jobs[0].env_variables for job in jobs)


def get_shared_variables(jobs: Sequence[Job]) -> Mapping[str, str]:
    if not has_shared_variables(jobs):
        raise UserError(
            "hydra.job.env_set differs between jobs, but packed jobs share one process. To train "
            "them one at a time from the command line, add hydra/launcher=basic."
        )
    return jobs[0].env_variables


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
