"""Declares options as dataclass fields, and parses and validates config sections."""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from adaptnet.config.conditions import OptionCondition
from adaptnet.errors import UserError, format_suggestion

_BOUND_OPERATORS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a finite number",
    bool: "true or false",
    str: "text",
    type(None): "null",
}
_INVALID = object()
_MAX_CACHE_SIZE = 256
_MAX_MAGNITUDE = 1e300  # Excludes NaN, infinity and integers that overflow a float.


@dataclasses.dataclass(frozen=True)
class Option:
    """The metadata of a config field."""

    # Which jobs read the option, if not all do. Setting it is an error if no job does.
    applies_if: OptionCondition | None = None
    neutral: Any = None  # a value that is accepted even then, as null is
    # Which jobs a sweep over it affects. A single value is accepted for any job.
    sweepable_if: OptionCondition | None = None
    per_member: bool = False  # whether the members of a pack may differ in it
    normalize: Callable[[Any], Any] | None = None  # converts an alternative form of the value
    bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)


def option(default: Any, applies_if: OptionCondition | None = None, **metadata: Any) -> Any:
    """Declare a field of a config section.

    Args:
        default: The default value, or `dict` for an unhashed mapping that defaults to empty.
        applies_if: See `Option`.
        metadata: Other fields of `Option`, and the bounds `at_least`, `above`, `at_most`, `below`.
            `is_hashed=False` excludes a value that holds mappings from the section's hash.
    """
    bounds = {name: metadata.pop(name) for name in _BOUND_OPERATORS if name in metadata}
    is_hashed = metadata.pop("is_hashed", None)
    metadata = {"option": Option(applies_if, bounds=bounds, **metadata)}
    if default is dict:
        return dataclasses.field(default_factory=dict, hash=False, metadata=metadata)
    return dataclasses.field(default=default, hash=is_hashed, metadata=metadata)


# An option in which the members of a pack may differ.
member_option = functools.partial(option, per_member=True)


def get_options(section: Any) -> dict[str, Option]:
    return {f.name: f.metadata.get("option", Option()) for f in dataclasses.fields(section)}


def get_shared_pack_settings(section: Any) -> tuple[Hashable, ...]:
    """Return the values in `section` that the members of a pack must share."""
    values = (getattr(section, name) for name in _get_shared_option_names(cast(Any, type(section))))
    return tuple(repr(sorted(v.items(), key=repr)) if isinstance(v, dict) else v for v in values)


@functools.cache
def _get_shared_option_names(section: Any) -> tuple[str, ...]:
    return tuple(name for name, declared in get_options(section).items() if not declared.per_member)


def parse_section[Section](section: type[Section], values: Any, prefix: str = "") -> Section:
    """Validate `values`, and build a config section from them.

    Args:
        section: A config dataclass, such as `ModelConfig`.
        values: A mapping from its field names to primitive values.
        prefix: The section's key prefix in error messages, such as "model.".
    """
    if not isinstance(values, Mapping):
        raise UserError(f"{prefix.rstrip('.')} must be a mapping, got {values!r}.")
    specs = _get_field_specs(cast(Any, section))
    parsed = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in specs:
            suggestion = format_suggestion(key, (prefix + other for other in specs))
            raise UserError(f"Unknown key {key}. {suggestion}")
        hint, declared = specs[name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            parsed[name] = _parse_section_cached(hint, value, f"{key}.")
            continue
        parsed[name] = _convert_value(
            hint, declared.normalize(value) if declared.normalize else value
        )
        if parsed[name] is _INVALID:
            raise UserError(f"{key} must be {_describe_type(hint)}, got {value!r}.")
        _validate_bounds(key, parsed[name], declared.bounds)
    return section(**parsed)


_section_cache: dict[tuple[type, str], Any] = {}


def _parse_section_cached[Section](section: type[Section], values: Any, prefix: str) -> Section:
    """Call `parse_section` once for a section that many jobs of a sweep have in common."""
    if not isinstance(values, dict) or values.get("arguments"):  # repr may not identify them.
        return parse_section(section, values, prefix)
    key = (section, repr(values))
    if (parsed := _section_cache.get(key)) is None:
        if len(_section_cache) >= _MAX_CACHE_SIZE:
            _section_cache.clear()
        parsed = _section_cache[key] = parse_section(section, values, prefix)
    return parsed


def to_primitives(value: Any) -> Any:
    """Convert a config section to dictionaries, lists and scalars: the inverse of parsing."""
    if dataclasses.is_dataclass(value):
        items = ((name, getattr(value, name)) for name in _get_field_specs(cast(Any, type(value))))
        return {name: x if type(x) in _TYPE_DESCRIPTIONS else to_primitives(x) for name, x in items}
    if isinstance(value, tuple):
        return [to_primitives(item) for item in value]
    return value


@functools.cache
def _get_field_specs(section: Any) -> dict[str, tuple[Any, Option]]:
    hints = get_type_hints(section)
    return {name: (hints[name], declared) for name, declared in get_options(section).items()}


def _convert_value(type_hint: Any, value: Any) -> Any:
    origin = get_origin(type_hint)
    if origin in (Union, types.UnionType):
        attempts = (_convert_value(member, value) for member in get_args(type_hint))
        return next((result for result in attempts if result is not _INVALID), _INVALID)
    if origin is Literal:
        return value if value in get_args(type_hint) else _INVALID
    if origin is tuple:
        if value is None:
            return _INVALID
        items = value if isinstance(value, list | tuple) else [value]
        converted = tuple(_convert_value(get_args(type_hint)[0], item) for item in items)
        return _INVALID if _INVALID in converted else converted
    if origin is dict:
        return dict(value) if isinstance(value, Mapping) else _INVALID
    if type_hint is str and isinstance(value, int | float):
        # The override grammar reads a column named 2015 or true as a number or a boolean.
        return str(value).lower()
    if type_hint in (int, float):
        if isinstance(value, bool) or not isinstance(value, int | float):
            return _INVALID
        is_valid = abs(value) < _MAX_MAGNITUDE and (type_hint is float or value % 1 == 0)
        return type_hint(value) if is_valid else _INVALID
    return value if isinstance(value, type_hint) else _INVALID


def _describe_type(type_hint: Any) -> str:
    origin = get_origin(type_hint)
    if origin in (Union, types.UnionType):
        return " or ".join(_describe_type(member) for member in get_args(type_hint))
    if origin is Literal:
        options = get_args(type_hint)
        return options[0] if len(options) == 1 else f"one of {', '.join(options)}"
    if origin is tuple:
        return f"a list (each {_describe_type(get_args(type_hint)[0])})"
    return _TYPE_DESCRIPTIONS.get(type_hint, "a mapping")


def _validate_bounds(key: str, value: Any, bounds: Mapping[str, float]) -> None:
    for number in value if isinstance(value, tuple) else (value,):
        if isinstance(number, int | float) and not all(
            _BOUND_OPERATORS[name](number, limit) for name, limit in bounds.items()
        ):
            rule = " and ".join(f"{n.replace('_', ' ')} {limit:,}" for n, limit in bounds.items())
            raise UserError(f"{key} must be {rule}, got {number}.")
