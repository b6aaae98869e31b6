"""Rejects config keys that the user set explicitly and that no job reads."""

import shlex
from collections.abc import Sequence

from adaptnet.config.conditions import OptionCondition
from adaptnet.config.keys import (
    OPTIONS_BY_KEY,
    get_option_value,
    is_custom_argument,
    is_option_ignored,
)
from adaptnet.errors import UserError
from adaptnet.storage.job import Job, parse_override_key


def reject_unused_keys(jobs: Sequence[Job]) -> None:
    messages = []
    for key in dict.fromkeys(key for job in jobs for key in job.explicit_keys):
        if condition := _find_unmet_condition(key, jobs):
            messages.append(f"{key} would have no effect: it is read only {condition.description}.")
            messages.append(_format_removal_hint(key, jobs))
    if messages:
        raise UserError(" ".join(messages))


def _find_unmet_condition(key: str, jobs: Sequence[Job]) -> OptionCondition | None:
    if key not in OPTIONS_BY_KEY or any(is_custom_argument(job.config, key) for job in jobs):
        return None
    condition = OPTIONS_BY_KEY[key].applies_if
    if condition and not any(condition.is_met(job.config) for job in jobs):
        configs = (job.config for job in jobs if key in job.explicit_keys)
        return condition if any(is_option_ignored(config, key) for config in configs) else None
    condition = OPTIONS_BY_KEY[key].sweepable_if
    if condition and not any(condition.is_met(job.config) for job in jobs):
        is_swept = len({get_option_value(job.config, key) for job in jobs}) > 1
        return condition if is_swept else None
    return None


def _format_removal_hint(key: str, jobs: Sequence[Job]) -> str:
    override_keys = {parse_override_key(override) for job in jobs for override in job.overrides}
    if any(f"{other}.".startswith(f"{key}.") for other in override_keys):
        return "Remove it."
    return f"Remove it from your config, or add {shlex.quote(f'~{key}')}."


def build_standalone_overrides(job: Job) -> list[str]:
    """Return overrides that rerun `job` as a single run, without keys that only other jobs read."""
    ignored_keys = [key for key in job.explicit_keys if is_option_ignored(job.config, key)]
    overrides = [text for text in job.overrides if parse_override_key(text) not in ignored_keys]
    if job.run_directory.name.isdecimal():
        overrides = [text.replace("${hydra:job.num}", job.run_directory.name) for text in overrides]
    override_keys = set(map(parse_override_key, job.overrides))
    return overrides + [f"~{key}" for key in ignored_keys if key not in override_keys]
