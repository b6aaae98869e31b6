"""Converts Python values, including functions and classes, to Hydra overrides."""

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from adaptnet.config import RESERVED_KEYS_BY_SECTION
from adaptnet.config.missing_markers import flatten_markers
from adaptnet.custom_code import get_import_path
from adaptnet.errors import UserError
from adaptnet.hydra_app.overrides import to_override, to_sweep_override
from adaptnet.hydra_app.target_arguments import add_force_add_prefixes

# These keys take an import path. Under any other key, an object is an argument of custom code.
_IMPORT_PATH_KEYS = (
    *("model._target_", "model.activation", "optimizer._target_", "data.loader"),
    *("trainer.loss", "trainer.objective", "trainer.metrics", "trainer.callbacks"),
    *("trainer.monitor", "trainer.post_step", "data.sampler"),
)


@dataclass(frozen=True)
class Overrides:
    arguments: list[str]
    # In `arguments`, a swept model or optimizer object is a label, which expands to these.
    overrides_by_label: dict[tuple[str, str], list[str]]  # by section and label


def to_overrides(
    settings: Mapping[str, Any], overrides: Sequence[str], sweep: Mapping[str, Iterable[Any]]
) -> Overrides:
    """Merge `settings`, command-line `overrides` and `sweep`, in increasing order of precedence."""
    has_custom_model = _is_opaque_object(settings.get("model")) or "model._target_" in settings
    has_sampler = settings.get("data") == "sampler" or "data.sampler" in {*settings, *sweep}
    serialize = functools.partial(
        _serialize_value, has_custom_model=has_custom_model, has_sampler=has_sampler
    )
    targets, texts = [], []
    for key, value in settings.items():
        if key in RESERVED_KEYS_BY_SECTION and _is_opaque_object(value):
            targets += _build_target_overrides(key, value)
        else:
            texts.append(to_override(key, serialize(key, value)))
    texts += overrides

    by_label = {}
    for key, values in sweep.items():
        choices = []
        for value in values:
            if key in RESERVED_KEYS_BY_SECTION and _is_opaque_object(value):
                choices.append(_format_label(value))
                by_label[key, choices[-1]] = _build_target_overrides(key, value)
            else:
                choices.append(serialize(key, value))
        texts.append(to_sweep_override(key, choices))
    custom_sections = {section for section, _ in by_label}
    return Overrides(add_force_add_prefixes(targets + texts, custom_sections), by_label)


def to_resume_overrides(
    changes: Mapping[str, Any], sweep: Mapping[str, Iterable[Any]]
) -> list[str]:
    """Convert `resume`'s arguments. No changeable key takes a list, so a list grows the sweep."""
    swept = {key: value for key, value in changes.items() if _is_value_collection(value)}
    scalars = {key: value for key, value in changes.items() if key not in swept}
    for key, values in sweep.items():
        if not _is_value_collection(values):
            raise UserError(f"sweep requires a list of values for {key}, got {values!r}.")
    overrides = to_overrides(scalars, (), {**swept, **sweep})
    for section, _ in overrides.overrides_by_label:
        raise UserError(f"A sweep cannot grow by an object as its {section}. Start a new sweep.")
    return overrides.arguments


def _is_value_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _is_opaque_object(value: Any) -> bool:
    """Return whether `value` has no literal in Hydra's override grammar."""
    literal_types = str | int | float | list | tuple | range | Mapping | os.PathLike
    return not (value is None or isinstance(value, literal_types) or hasattr(value, "tolist"))


def _serialize_value(
    key: str, value: Any, has_custom_model: bool, has_sampler: bool = False
) -> Any:
    """Replace each object in `value` with its import path, or with a config that imports it."""
    if key == "data.missing" and isinstance(value, Mapping):
        return flatten_markers(value)  # Hydra's grammar cannot quote the keys of a mapping.
    if isinstance(value, list | tuple | range):
        return [_serialize_value(key, item, has_custom_model, has_sampler) for item in value]
    if isinstance(value, Mapping):
        return {
            name: _serialize_value(f"{key}.{name}", item, has_custom_model, has_sampler)
            for name, item in value.items()
        }
    key = key.lstrip("+")
    # An objective or a sampler receives the object itself, even an array.
    is_keyword = key.startswith("trainer.objective_arguments.") or (
        has_sampler and key.startswith("data.arguments.")
    )
    if not (_is_opaque_object(value) or (is_keyword and getattr(value, "ndim", 0) > 0)):
        return value
    if re.fullmatch(r"optimizer\.scheduler(\.schedulers(\.\d+)?)*", key):
        target, arguments = _unpack_partial(value)
        return _serialize_value(key, {"_target_": target, **arguments}, has_custom_model)
    is_argument = has_custom_model and key == "model.activation"
    if key.endswith("._target_") or (key in _IMPORT_PATH_KEYS and not is_argument):
        return get_import_path(value)
    if key.partition(".")[0] in RESERVED_KEYS_BY_SECTION or is_keyword:
        return {
            "_target_": "adaptnet.own_code.locate",
            "name": get_import_path(value),
            "key": key,
        }
    return value


def _unpack_partial(factory: Any) -> tuple[Any, dict[str, Any]]:
    """Split a partial into its function and keywords, so that another process can rebuild it."""
    if isinstance(factory, functools.partial) and not factory.args:
        return factory.func, factory.keywords
    return factory, {}


def _build_target_overrides(section: str, factory: Any) -> list[str]:
    target, arguments = _unpack_partial(factory)
    values = _serialize_value(section, {"_target_": target, **arguments}, has_custom_model=True)
    return [to_override(f"++{section}.{name}", value) for name, value in values.items()]


def _format_label(factory: Any) -> str:
    target, arguments = _unpack_partial(factory)
    labels = [
        f"{name}={get_import_path(value) if _is_opaque_object(value) else value}"
        for name, value in arguments.items()
    ]
    return f"{get_import_path(target)}({','.join(labels)})" if labels else get_import_path(target)
