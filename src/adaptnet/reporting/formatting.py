"""Text formatting shared by figures, the HTML report and terminal output."""

import math
from collections.abc import Mapping
from numbers import Real

from adaptnet.config import ModelConfig
from adaptnet.custom_code import get_short_name

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


def is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_label(name: object, max_length: int = 40) -> str:
    """Return `name` on one line, with its middle elided if it exceeds `max_length`."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    half = (max_length - 1) // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[-half:]}"


def format_truncation_note(shown: int, total: int, noun: str) -> str:
    """Return a sentence to append to a caption, or "" if all `total` items are shown."""
    return f" These are the first {shown} of {format_count(total, noun)}." if shown < total else ""


def format_value(value: object) -> str:
    if value is None:
        return "null"
    return format_number(value) if isinstance(value, float) else str(value)


def format_setting_name(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={format_value(value)}" for key, value in values.items()) or "all jobs"


def format_model_name(model: ModelConfig) -> str:
    if model._target_:
        arguments = ", ".join(f"{key}={value}" for key, value in model.arguments.items())
        return f"{get_short_name(model._target_)}({arguments})"
    if model.hidden_widths:
        return f"{'-'.join(map(str, model.hidden_widths))} {get_short_name(model.activation)} units"
    return "linear" if model.basis == "identity" else f"{model.basis} basis, degree {model.degree}"
