"""Converts Hydra's exceptions to `UserError`s that suggest a working fix."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from adaptnet.config import Config, DataConfig
from adaptnet.config.conditions import CUSTOM_LOADER, RANDOM_SYNTHETIC_DATA, OptionCondition
from adaptnet.config.keys import OPTIONS_BY_KEY
from adaptnet.errors import UserError, format_suggestion
from adaptnet.hydra_app.target_arguments import can_be_target_argument
from adaptnet.hydra_app.user_settings import BUILT_IN_CONFIG_DIRECTORY, DEFAULTS

_HYDRA_APPEND_HINT = "To append to your config use +"
HALVING_REQUIRES_GRID_SWEEPER = "It requires adaptnet train -m with hydra/sweeper=grid. Remove it."


def list_known_keys() -> list[str]:
    sections = dict.fromkeys(key.partition(".")[0] for key in DEFAULTS)
    return list(sections | DEFAULTS)


@contextmanager
def convert_hydra_errors(overrides: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(format_hydra_error(error, overrides)) from error


def format_hydra_error(error: Exception, overrides: Sequence[str] = ()) -> str:
    """Return one line, without Hydra's usually wrong advice to add an unknown key with +."""
    text = str(error).strip() or str(error.__cause__)
    if text.startswith("Could not override '") and _HYDRA_APPEND_HINT in text:
        override = text.partition(_HYDRA_APPEND_HINT)[2].splitlines()[0]
        return _format_missing_key_error(override, overrides)
    lines = text.partition("Config search path:")[0].partition("    full_key:")[0].split("\n")
    return " ".join(line.strip() for line in lines if line.strip())


def _format_missing_key_error(override: str, overrides: Sequence[str]) -> str:
    key, known_keys = override.partition("=")[0], list_known_keys()
    if key.startswith("tune."):
        tune_keys = "tune.seconds, tune.effort, tune.folds and tune.linear"
        return f"Unknown key {key}. adaptnet tune has {tune_keys}."
    if key == "hydra.sweeper.halving":
        return f"{key} would have no effect. {HALVING_REQUIRES_GRID_SWEEPER}"
    option = OPTIONS_BY_KEY.get(key)
    if key.startswith("data.") and option and option.applies_if:
        return _format_missing_data_key_error(key, option.applies_if, override, overrides)
    if key in known_keys or key.startswith("hydra.job.env_set."):
        return _format_add_key_hint(key, override)
    if can_be_target_argument(key) and _selects_user_config(key.partition(".")[0], overrides):
        return f"If it is an argument of your own code: {_format_add_key_hint(key, override)}"
    name = key.rpartition(".")[2]
    if matches := [known for known in known_keys if known.rpartition(".")[2] == name]:
        return f"Unknown key {key}. Did you mean {' or '.join(matches)}?"
    return f"Unknown key {key}. {format_suggestion(key, known_keys)}"


def _is_built_in_config(group: str, name: str) -> bool:
    return (BUILT_IN_CONFIG_DIRECTORY / group / f"{name}.yaml").exists()


def _selects_user_config(section: str, overrides: Sequence[str]) -> bool:
    for text in overrides:
        group, _, names = text.partition("=")
        is_relevant = group in (section, "experiment")
        if is_relevant and not all(_is_built_in_config(group, name) for name in names.split(",")):
            return True
    return False


def _format_missing_data_key_error(
    key: str, condition: OptionCondition, override: str, overrides: Sequence[str]
) -> str:
    """Explain a `data` key that the selected data set's config does not list."""
    values = dict(text.partition("=")[::2] for text in overrides)
    message = f"{key} would have no effect: it is read only {condition.description}."
    if "data" in values:
        for name in values["data"].split(","):
            is_custom = not _is_built_in_config("data", name)
            if is_custom or condition.is_met(Config(data=DataConfig(name=name))):
                return _format_add_key_hint(key, override)
    elif condition is not RANDOM_SYNTHETIC_DATA and "experiment" not in values:
        return f"{message} Add {'data=custom' if condition is CUSTOM_LOADER else 'data=table'}."
    return f"{message} Remove it."


def _format_add_key_hint(key: str, override: str) -> str:
    return f"{key} is not in the config. To add it, type: {shlex.quote(f'++{override}')}"
