"""Date parsing: ISO 8601 and common regional formats, to seconds since the Unix epoch."""

__lazy_modules__ = ["pandas"]

import contextlib
import datetime
import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from adaptnet.data.parsing.numbers import parse_numbers
from adaptnet.data.parsing.strings import extract_regex_groups, match_regex
from adaptnet.data.source import Column
from adaptnet.errors import UserError

DATE_LIKE_PATTERN = (
    r"^\d{1,4}[-/.]\d|^(\d{1,4}[- .]+)?[A-Za-z]{3,9}[- .,]+\d|^\d{4}[- ,]+[A-Za-z]{3}"
)
YEAR_PATTERN = r"^(1[5-9]|20)\d\d$"
# Such as 0000-00-00, 99/99/9999, and Excel's day 0.
PLACEHOLDER_PATTERN = (
    r"^(0+[-/.]0+[-/.]0+|9+[-/.]99[-/.]9+|1/0/1900|00[./]01[./]1900|00:00:00)( |$)"
)
SECONDS_PER_DAY = 86400
DEFAULT_FIRST_YEAR = 1969  # of the 100 years in which strptime puts a two-digit year
# Excel's day numbers of 1970-01-01, 2100-12-31 and 9999-12-31.
EPOCH_DAY_NUMBER, MAX_PLAUSIBLE_DAY_NUMBER, LAST_DAY_NUMBER = 25569, 73415, 2958465
_UTC_OFFSET_PATTERN = r"(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?$"
_TIMEZONE_PATTERN = r":\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$"
_ISO_DATE_PATTERN = r"^\d{4}-\d\d(-\d\d|$)"
_UNAMBIGUOUS_FORMATS = [
    *("%d.%m.%Y", "%d.%m.%y"),  # Dotted dates are never month-first.
    *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%Y/%m", "%m/%Y", "%d %b %Y", "%d %B %Y", "%d. %B %Y"),
    *("%d-%b-%Y", "%d-%b-%y", "%d %b %y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    *("%b-%y", "%b-%Y", "%b %Y", "%B %Y", "%Y-%b-%d", "%B, %Y", "%b, %Y"),
    *(f"%Y{sep}{month}" for sep in (", ", " ", "-") for month in ("%B", "%b", "%B %d", "%b %d")),
]
_FORMATS_BY_ORDER = {
    "day_first": ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y"],
    "month_first": ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y"],
}
_TIME_FORMATS = (" %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_MAX_FORMAT_COUNT = 12  # per column, which may mix dates with and without a time, for example


@dataclass(frozen=True)
class ParsedDates:
    """Cells as dates, before the options of their `Column` are applied."""

    seconds: np.ndarray  # since the Unix epoch, in UTC; NaN where a cell is not a date
    utc_offsets: np.ndarray  # in seconds; NaN where a cell has no time zone
    has_short_year: np.ndarray  # whether the year has two digits

    @classmethod
    def from_seconds(cls, seconds: np.ndarray) -> "ParsedDates":
        return cls(seconds, np.full(len(seconds), np.nan), np.zeros(len(seconds), bool))

    @classmethod
    def from_timestamps(cls, timestamps: pa.Array | pa.ChunkedArray) -> "ParsedDates":
        parsed = cls.from_seconds(_timestamps_to_seconds(timestamps))
        if timestamps.type.tz is None:
            return parsed
        local_seconds = _timestamps_to_seconds(pc.local_timestamp(timestamps))
        return replace(parsed, utc_offsets=np.rint(local_seconds - parsed.seconds))

    def select_seconds(self, column: Column) -> np.ndarray:
        """Apply the column's `first_year`, `marker_dates` and `local_time`."""
        seconds = self.seconds.copy()
        if column.first_year is not None:
            is_short = self.has_short_year & np.isfinite(seconds)
            seconds[is_short] = _shift_centuries(seconds[is_short], column.first_year)
        if column.marker_dates:
            markers = np.array(column.marker_dates, "M8[D]").astype(float)
            seconds[np.isin(np.floor(seconds / SECONDS_PER_DAY), markers)] = np.nan
        return seconds + np.nan_to_num(self.utc_offsets) if column.local_time else seconds


def get_days(seconds: np.ndarray) -> np.ndarray:
    return np.floor(seconds / SECONDS_PER_DAY).astype("M8[D]")


def get_years(seconds: np.ndarray) -> np.ndarray:
    return get_days(seconds).astype("M8[Y]").astype(int) + 1970


def _shift_centuries(seconds: np.ndarray, first_year: int) -> np.ndarray:
    """Move each date by whole centuries into the 100 years from `first_year`."""
    months = get_days(seconds).astype("M8[M]")
    shifted = months - (1200 * ((get_years(seconds) - first_year) // 100)).astype("m8[M]")
    return seconds + (shifted.astype("M8[s]") - months.astype("M8[s]")).astype(float)


def _timestamps_to_seconds(timestamps: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return timestamps.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(False) / 1e6


def day_numbers_to_seconds(days: np.ndarray) -> np.ndarray:
    return np.rint((days - EPOCH_DAY_NUMBER) * SECONDS_PER_DAY)


def add_day_numbers(parsed: ParsedDates, texts: pa.Array, column: Column) -> ParsedDates:
    """Parse Excel's day numbers in `texts`: all if `column.day_numbers`, else those since 1970."""
    seconds = parsed.seconds.copy()
    indices = np.flatnonzero(np.isnan(seconds) | column.day_numbers)
    numbers = parse_numbers(texts.take(indices))
    days = numbers.select_values(column.decimal)
    low, high = EPOCH_DAY_NUMBER, MAX_PLAUSIBLE_DAY_NUMBER
    if column.day_numbers:
        low, high = 0, LAST_DAY_NUMBER
    is_day = ((days >= low) & (days < high + 1)) | (days == LAST_DAY_NUMBER)
    is_day &= np.asarray(pc.equal(numbers.units, ""))
    seconds[indices[is_day]] = day_numbers_to_seconds(days[is_day])
    return replace(parsed, seconds=seconds)


def parse_dates(texts: pa.Array, date_format: str | None) -> ParsedDates:
    """Parse dates, with or without a time.

    Args:
        texts: Normalized strings.
        date_format: "day_first", "month_first" or a strptime format. Unambiguous formats are
            always accepted, and with None only those are: 01/02/2024 then gives NaN.
    """
    parsed = ParsedDates.from_seconds(np.full(len(texts), np.nan))
    seconds, has_short_year = parsed.seconds, parsed.has_short_year
    if date_format is not None and date_format not in _FORMATS_BY_ORDER:
        seconds[:] = _parse_with_format(texts, date_format)
        has_short_year[:] = np.isfinite(seconds) & ("%y" in date_format)
    is_iso, has_zone = match_regex(texts, _ISO_DATE_PATTERN), match_regex(texts, _TIMEZONE_PATTERN)
    # Separate calls, because pandas 2 gives a naive time the UTC offset of the preceding cell.
    for group in (is_iso & has_zone, is_iso & ~has_zone, match_regex(texts, YEAR_PATTERN)):
        if (mask := group & np.isnan(seconds)).any():
            seconds[mask] = _parse_with_format(texts.filter(mask), "ISO8601")
    candidates = [*_FORMATS_BY_ORDER.get(date_format or "", ()), *_UNAMBIGUOUS_FORMATS]
    pending = np.flatnonzero(match_regex(texts, DATE_LIKE_PATTERN) & np.isnan(seconds))
    for _ in range(_MAX_FORMAT_COUNT):
        if not len(pending):
            break
        if detected_format := _find_date_format(texts[pending[0]].as_py(), candidates):
            seconds[pending] = _parse_with_format(texts.take(pending), detected_format)
            has_short_year[pending] = np.isfinite(seconds[pending]) & ("%y" in detected_format)
        pending = pending[1:][np.isnan(seconds[pending[1:]])]
    if has_zone.any():
        parsed.utc_offsets[has_zone] = _parse_utc_offsets(texts.filter(has_zone))
    return parsed


def _parse_utc_offsets(texts: pa.Array) -> np.ndarray:
    """Return the offset in seconds of `texts` that end in Z or an offset such as +09:00."""
    suffixes = pc.utf8_slice_codeunits(texts, -len("+09:00")).dictionary_encode()
    groups = extract_regex_groups(suffixes.dictionary, _UTC_OFFSET_PATTERN)
    hours, minutes = (
        np.array([int(text or 0) for text in groups[name].to_pylist()])
        for name in ("hours", "minutes")
    )
    signs = np.where(np.asarray(pc.equal(groups["sign"], "-")), -1, 1)
    return (signs * (3600 * hours + 60 * minutes))[np.asarray(suffixes.indices)]


def parse_dates_inferring_order(texts: pa.Array) -> tuple[ParsedDates, str | None, np.ndarray]:
    """Return the dates, the day/month order that parses more cells, and the ambiguity mask."""
    none_ambiguous = np.zeros(len(texts), bool)
    if not match_regex(texts, r"^\d\d?[-/]\d\d?[-/]\d").any():
        return parse_dates(texts, None), None, none_ambiguous
    day_first, month_first = parse_dates(texts, "day_first"), parse_dates(texts, "month_first")
    day_valid, month_valid = np.isfinite(day_first.seconds), np.isfinite(month_first.seconds)
    if day_valid.sum() > month_valid.sum():
        return day_first, "day_first", none_ambiguous
    if day_valid.sum() < month_valid.sum():
        return month_first, "month_first", none_ambiguous
    return day_first, None, (day_valid | month_valid) & (day_first.seconds != month_first.seconds)


def _find_date_format(text: str, date_formats: list[str]) -> str | None:
    time_formats = _TIME_FORMATS if re.search(r"\d:\d", text) else ("",)
    for candidate in (date + time for date in date_formats for time in time_formats):
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(text, candidate)
            return candidate
    return None


def _parse_with_format(texts: pa.Array, date_format: str) -> np.ndarray:
    try:
        if "%" not in date_format and date_format != "ISO8601":
            raise ValueError("it has no % field")
        parsed = pd.to_datetime(
            texts.to_pandas(), format=date_format, errors="coerce", utc=True, cache=False
        )
    except (ValueError, re.error) as error:
        raise UserError(
            "data.date_format must be day_first, month_first or a pattern such as %d.%m.%Y, "
            f"got {date_format!r}: {error}"
        ) from None
    return _timestamps_to_seconds(pa.array(parsed).cast(pa.timestamp("us"), safe=False))
