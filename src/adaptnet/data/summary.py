"""Formats the dataset summary that is printed before training."""

from collections.abc import Sequence

import numpy as np

from adaptnet.data.encoder import Encoder, Input
from adaptnet.data.source import DataSource
from adaptnet.errors import format_list

_MAX_LISTED_INPUTS, _MAX_LISTED_EXCLUDED_COLUMNS, _MAX_NAME_LENGTH = 40, 20, 36


def format_dataset_summary(
    source: DataSource,
    encoder: Encoder,
    split_sizes: Sequence[int],
    task_reason: str,
    excluded_columns: Sequence[tuple[str, str]],
    messages: Sequence[str],
) -> str:
    """Format one line for arrays and synthetic data, or a list of columns for a table."""
    task = f"{encoder.task} of {_format_names(encoder.target_names)}"
    if not encoder.has_targets:
        task = "no targets"
    elif encoder.classes:
        task += f" into {len(encoder.classes)} classes: {_format_names(encoder.classes)}"
    elif encoder.task == "regression":
        ranges = [
            _format_range(y[np.isfinite(y)].min(), y[np.isfinite(y)].max(), target.unit)
            for target, y in zip(source.targets, source.main.y.T, strict=True)
        ]
        task += f", from {format_list(ranges)}"
    task += f" ({task_reason})" if task_reason else ""
    header = "{}: {:,} training, {:,} validation and {:,} test rows"
    header = header.format(source.origin, *split_sizes)
    if source.main.weight is not None:
        name = source.weight_column.name if source.weight_column else "sample_weight"
        header += f", weighted by {_shorten_name(name)}"
    if not source.is_table:
        inputs = f"{len(encoder.inputs):,} inputs" if len(encoder.inputs) > 1 else "1 input"
        return "; ".join([header, inputs, task, *messages])

    # In a wide table, complete numeric columns are the first to be omitted.
    ranked = sorted(encoder.inputs, key=lambda item: item.kind == "number" and not item.flagged)
    listed = sorted(ranked[:_MAX_LISTED_INPUTS], key=lambda item: item.start)
    table = [["column", "read as", ""]]
    table += [[_shorten_name(item.name), item.kind, _format_details(item)] for item in listed]
    # A row counter leaks the target if the rows are sorted.
    if listed[0].name == source.columns[0].name and (np.diff(source.main.x[:, 0]) == 1).all():
        table[1][2] += "; counts the rows, so it may be only an id"
    width = max(len(name) for name, _, _ in table)
    lines = [f"  {name:<{width}}  {kind:<8}  {details}".rstrip() for name, kind, details in table]
    if omitted_count := len(encoder.inputs) - len(listed):
        lines.append(f"  and {omitted_count:,} more columns")
    lines += format_excluded_columns(excluded_columns)
    lines += [f"Note: {message}" for message in messages]
    return "\n".join([header, *lines, f"Task: {task}"])


def format_excluded_columns(excluded_columns: Sequence[tuple[str, str]]) -> list[str]:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in excluded_columns:
        names_by_reason.setdefault(reason, []).append(name)
    return [
        f"Left out ({reason}): {_format_names(names, _MAX_LISTED_EXCLUDED_COLUMNS)}"
        for reason, names in names_by_reason.items()
    ]


def _format_details(item: Input) -> str:
    details = []
    if item.kind == "category" and item.levels:
        details = [f"{len(item.levels)} levels: {_shorten_name(_format_names(item.levels))}"]
    elif item.kind == "date":
        first, last = np.array([item.low, item.high]).astype("M8[s]").astype("M8[D]")
        details = [f"{first} to {last}", *(f"time of {cycle}" for cycle in item.cycles)]
    elif item.kind == "number":
        details = [_format_range(item.low, item.high, item.unit)]
    if item.other:
        details.append(f"rarer levels {'target-encoded' if item.effect_names else 'pooled'}")
    if item.flagged:
        details.append("missing cells filled and flagged")
    return "; ".join(details)


def _format_range(low: float | None, high: float | None, unit: str) -> str:
    text = f"{low:.7g} to {high:.7g}"
    return f"{text} ({unit})" if unit and unit != "%" else text  # 12% is parsed as 0.12


def _format_names(names: Sequence[object], max_count: int = 5) -> str:
    return format_list([_shorten_name(name) for name in names[: max_count + 1]], max_count)


def _shorten_name(name: object) -> str:
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return text if len(text) <= _MAX_NAME_LENGTH else text[: _MAX_NAME_LENGTH - len("...")] + "..."
