"""Determines the constructor arguments of a custom model or optimizer `_target_`.

Hydra merges the user's config over adaptnet's defaults, but only the user's keys are arguments.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from adaptnet.config import RESERVED_KEYS_BY_SECTION
from adaptnet.hydra_app.user_settings import DEFAULTS, parse_override_values
from adaptnet.storage.job import parse_override_key

# These sections contain every built-in key, even if the user's group config omits it.
_FULL_SECTIONS = ("model", "optimizer", "trainer")
# Any key under these is a keyword argument, so it needs no +.
_ARGUMENT_PREFIXES = ("data.arguments.", "trainer.objective_arguments.")
_NESTED_OPTION_PATTERN = re.compile(r"\+*optimizer\.(scheduler|groups\.\d+)(\.\w+)*\.[a-zA-Z_]\w*")


def is_nested_option(key: str) -> bool:
    """Return whether `key` is within the scheduler or a parameter group, which have no defaults."""
    return bool(_NESTED_OPTION_PATTERN.fullmatch(key))


def can_be_target_argument(key: str) -> bool:
    """Return whether `key` has the form `model.hidden` or `+optimizer.alpha`."""
    section, _, name = key.lstrip("+").partition(".")
    return section in RESERVED_KEYS_BY_SECTION and name.isidentifier()


def drop_built_in_keys(
    settings: Any, overrides: Sequence[str], user_file_values: Mapping[str, Any]
) -> None:
    """Delete defaults from each section with a `_target_`, in an unresolved dict or DictConfig."""
    for section, reserved_names in RESERVED_KEYS_BY_SECTION.items():
        values = settings.get(section)
        if not isinstance(values, Mapping) or not values.get("_target_"):
            continue
        override_values = parse_override_values(overrides)
        for name in list(values):
            key = f"{section}.{name}"
            # An unset `init_from` is dropped, or it would look like an argument.
            is_reserved = name in reserved_names and key != "model.init_from"
            if is_reserved or key in override_values or key not in DEFAULTS:
                continue
            if key not in user_file_values:
                del settings[section][name]
            elif not isinstance(user_file_values[key], dict):
                # A built-in config, such as an experiment, may have overwritten the user's value.
                settings[section][name] = user_file_values[key]


def add_force_add_prefixes(
    overrides: Sequence[str], custom_sections: Collection[str] = ()
) -> list[str]:
    """Prefix target arguments with ++, so that they apply whether or not a built-in key matches.

    `custom_sections` receive a `_target_` from somewhere other than `overrides`.
    """
    keys = [parse_override_key(text) for text in overrides]
    prefixed = []
    for key, text in zip(keys, overrides, strict=True):
        section = key.partition(".")[0]
        is_custom = section in custom_sections or f"{section}._target_" in keys
        adds_existing_key = text.startswith("+") and key in DEFAULTS and section in _FULL_SECTIONS
        needs_prefix = adds_existing_key or (is_custom and can_be_target_argument(key))
        is_argument = f"{key}.".startswith(_ARGUMENT_PREFIXES) or is_nested_option(key)
        needs_prefix |= is_argument and not text.startswith("~")
        prefixed.append("++" + text.lstrip("+") if needs_prefix else text)
    return prefixed
