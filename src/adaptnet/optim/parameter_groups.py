"""`optimizer.groups`: assigns parameters to groups, each with its own optimizer config."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any, NamedTuple

from adaptnet.config import OptimizerConfig, parse_section
from adaptnet.config.schema import get_options
from adaptnet.custom_code import instantiate_arguments
from adaptnet.errors import UserError, format_suggestion

_BUILT_IN_NAMES = ("lr", "weight_decay", "momentum", "nesterov", "beta1", "beta2", "eps")
_MAX_LISTED_NAME_COUNT = 12


class ParameterGroup(NamedTuple):
    key: str  # for error messages
    patterns: tuple[str, ...]  # empty for the group of the unmatched parameters
    names: tuple[str, ...]  # of its trainable parameters
    options: dict[str, Any]  # those that differ from the optimizer's
    config: OptimizerConfig  # with `options` applied


def resolve_groups(config: OptimizerConfig, names: Sequence[str]) -> list[ParameterGroup]:
    """Return the group of any unmatched `names`, and then each of `config.groups`.

    A parameter is in the first group that matches it.
    """
    groups, unmatched = [], list(names)
    base_config = replace(config, groups=(), scheduler=None)
    for index, entry in enumerate(config.groups):
        key = f"optimizer.groups.{index}"
        options = {name: value for name, value in entry.items() if name != "match"}
        patterns = _parse_patterns(entry, key, names)
        if not (matched := tuple(name for name in unmatched if _is_match(name, patterns))):
            raise UserError(
                f"{key} is empty, since earlier groups have every parameter that matches "
                f"{', '.join(patterns)}. Move it before them."
            )
        unmatched = [name for name in unmatched if not _is_match(name, patterns)]
        group_config = _apply_options(base_config, options, key)
        groups.append(ParameterGroup(key, patterns, matched, options, group_config))
    default_group = ParameterGroup("optimizer", (), tuple(unmatched), {}, base_config)
    return [default_group, *groups] if unmatched else groups


def find_group_index(groups: Sequence[ParameterGroup], name: str) -> int:
    """Return the group of any parameter, even a frozen one, which a callback may unfreeze."""
    return next((i for i, group in enumerate(groups) if _is_match(name, group.patterns)), 0)


def build_param_groups(
    groups: Sequence[ParameterGroup], parameters: Mapping[str, Any]
) -> list[dict[str, Any]] | None:
    """Return the first argument of an optimizer, or None if `optimizer.groups` is empty."""
    if not any(group.patterns for group in groups):
        return None
    param_groups = [
        {"params": [], **instantiate_arguments(group.options, group.key)} for group in groups
    ]
    for name, parameter in parameters.items():
        param_groups[find_group_index(groups, name)]["params"].append(parameter)
    return param_groups


def _is_match(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _parse_patterns(entry: Mapping[str, Any], key: str, names: Sequence[str]) -> tuple[str, ...]:
    value = entry.get("match")
    patterns = tuple(value) if isinstance(value, list) else (value,)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise UserError(
            f"{key}.match must be a pattern such as '*.bias', or a list of them, got {value!r}."
        )
    for pattern in patterns:
        if not any(_is_match(name, [pattern]) for name in names):
            listed = ", ".join(names[:_MAX_LISTED_NAME_COUNT])
            suffix = ", ..." if len(names) > _MAX_LISTED_NAME_COUNT else "."
            raise UserError(
                f"{key}.match={pattern} matches no trainable parameter. The model has "
                f"{listed}{suffix}"
            )
    return patterns


def _apply_options(config: OptimizerConfig, options: dict[str, Any], key: str) -> OptimizerConfig:
    if config._target_:
        return replace(config, arguments=config.arguments | options)
    for name in (name for name in options if name not in _BUILT_IN_NAMES):
        raise UserError(f"Unknown key {key}.{name}. {format_suggestion(name, _BUILT_IN_NAMES)}")
    parsed = parse_section(OptimizerConfig, options, f"{key}.")
    config = replace(config, **{name: getattr(parsed, name) for name in options})
    job = SimpleNamespace(optimizer=config, is_closed_form=False)
    for name, value in options.items():
        declared = get_options(config)[name]
        condition = declared.applies_if
        if condition and not condition.is_met(job) and value is not declared.neutral:
            raise UserError(
                f"{key}.{name} would have no effect: it is read only {condition.description}."
            )
    return config
