"""The forms of `data.missing`, which is stored as a list: `NAME=MARKER` applies to one column."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from adaptnet.errors import UserError, format_override

_COLUMN_MARKER_PATTERN = re.compile(r"([^=]*[^<>!=])=(.+)")  # but not <=5
# Hydra's grammar cannot quote a key, and would convert these.
_PLAIN_NAME_PATTERN = re.compile(r"(?ai)(?!(true|false|null|nan|inf)$)[a-z_]\w*")


def flatten_markers(value: Any) -> Any:
    """Convert null, or a mapping from column to markers, to a list. Pass on other values."""
    if not isinstance(value, Mapping):
        return [] if value is None else value
    items = []
    for name, markers in value.items():
        for marker in markers if isinstance(markers, list | tuple) else [markers]:
            if marker is None or isinstance(marker, Mapping | list):
                raise UserError(
                    f"data.missing must map {name!r} to a marker or a list of them, got {marker!r}."
                )
            items.append(f"{name}={marker}")
    return items


def group_markers_by_column(items: Sequence[str]) -> dict[str | None, list[str]]:
    """Invert `flatten_markers`. The markers for all columns have the key None."""
    groups: dict[str | None, list[str]] = {}
    for item in items:
        match = _COLUMN_MARKER_PATTERN.fullmatch(item)
        name, marker = match.groups() if match else (None, item)
        groups.setdefault(name, []).append(marker)
    return groups


def format_markers_override(items: Sequence[str]) -> str:
    """Format the override of `data.missing`, as a mapping if Hydra's grammar can express that."""
    groups = group_markers_by_column(items)
    are_names_plain = all(_PLAIN_NAME_PATTERN.fullmatch(name or "") for name in groups)
    if not are_names_plain or not all(re.search(r"^\w+=-?\d+$", item) for item in items):
        return format_override("data.missing", *items)
    entries = [
        f"{name}:{markers[0]}" if len(markers) == 1 else f"{name}:[{','.join(markers)}]"
        for name, markers in groups.items()
    ]
    return f"'data.missing={{{','.join(entries)}}}'"
