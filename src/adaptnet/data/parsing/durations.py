"""Parsing of durations and times of day, such as 10h 15m, 1:02:03 or 22:20."""

import numpy as np
import pyarrow as pa

from adaptnet.data.parsing.strings import extract_regex_groups, match_regex

# Values of `Column.unit`. A two-field cell such as 22:20 is counted in the unit of its last field.
UNIT_H_MM_AS_MINUTES = "h:mm as minutes"
UNIT_TIME_AS_SECONDS = "time as seconds"
UNIT_M_SS_AS_SECONDS = "m:ss as seconds"
DURATION_UNITS = (UNIT_H_MM_AS_MINUTES, UNIT_TIME_AS_SECONDS, UNIT_M_SS_AS_SECONDS)
_AMOUNT = r"\d+(?:\.\d+)?"
_UNIT_SUFFIX_PATTERN = (
    rf"(?i)^(?:(?P<d>{_AMOUNT}) ?d(?:ays?)?,? ?)?(?:(?P<h>{_AMOUNT}) ?h(?:rs?|ours?)?,? ?)?"
    rf"(?:(?P<m>{_AMOUNT}) ?m(?:ins?|inutes?)?,? ?)?(?:(?P<s>{_AMOUNT}) ?s(?:ecs?|econds?)?)?$"
)
_CLOCK_TIME_PATTERN = (
    r"(?i)^(?:(?P<d>\d+) days?,? )?(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>[0-5]\d(?:\.\d+)?)"
    r"(?: ?[ap]m)?$"
)
_TWO_FIELD_PATTERN = r"^\d+:[^:]*$"
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def infer_duration_unit(texts: pa.Array) -> str:
    if not match_regex(texts, _TWO_FIELD_PATTERN).any():
        return UNIT_TIME_AS_SECONDS
    if match_regex(texts, rf"{_TWO_FIELD_PATTERN}|^\D*$").all():
        return UNIT_H_MM_AS_MINUTES
    # Mixed with 1:02:03, two fields are m:ss only if a first field is too large to be an hour.
    has_minutes = match_regex(texts, r"^(2[4-9]|[3-5]\d):[^:]*$").any()
    return UNIT_M_SS_AS_SECONDS if has_minutes else UNIT_TIME_AS_SECONDS


def parse_durations(texts: pa.Array, unit: str) -> np.ndarray:
    """Return durations in `unit`, or NaN where a cell is invalid or ambiguous in that unit."""
    values = np.full(len(texts), np.nan)
    for pattern in (_UNIT_SUFFIX_PATTERN, _CLOCK_TIME_PATTERN):
        mask = match_regex(texts, pattern) & match_regex(texts, r"\d")
        values[mask] = 0
        for field, digits in extract_regex_groups(texts.filter(mask), pattern).items():
            amounts = [float(text or 0) for text in digits.to_pylist()]
            values[mask] += _SECONDS_PER_UNIT[field] * np.array(amounts)
    has_two_fields = match_regex(texts, _TWO_FIELD_PATTERN)
    half_day = np.where(has_two_fields, 12 * 60, 12 * 3600)
    values = np.where(match_regex(texts, r"(?i)\d ?[ap]m$"), values % half_day, values)
    values += np.where(match_regex(texts, r"(?i)\d ?pm$"), half_day, 0)
    if unit == UNIT_H_MM_AS_MINUTES:  # A spreadsheet saves 22:20 as 22:20:00.
        has_zero_seconds = match_regex(texts, r":\d\d:00\b")
        return np.select([has_two_fields, has_zero_seconds], [values, values / 60], np.nan)
    return values if unit == UNIT_M_SS_AS_SECONDS else np.where(has_two_fields, np.nan, values)
