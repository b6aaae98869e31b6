"""The rules that revise a column's reading from its name and the distribution of its values.

A rule returns the revised reading, or None if it does not apply. It records its decision in the
`Column`, so that new rows are parsed in the same way.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptnet.config import DataConfig
from adaptnet.data.parsing import dates, type_inference
from adaptnet.data.parsing.dates import ParsedDates
from adaptnet.data.parsing.labels import extract_code_digits
from adaptnet.data.parsing.strings import DictionaryEncodedColumn, match_regex
from adaptnet.data.source import MAX_EXACT_FLOAT_INTEGER, Column, ColumnType
from adaptnet.errors import format_list

# Matched against the lowercase words of a column's name.
_CODE_NAME_PATTERN = re.compile(
    r"\b(zip|zcta|postal|(zip|post|postal|pin)?code|plz|postleitzahl|postnummer|cep|fips)"
    r"( (cd|no|nr|number))?( \d+)?$"
)
_DATE_NAME_PATTERN = re.compile(
    r"^(date|fecha)\b|^(born|birthday)$"
    r"|(date(?<!update)(?<!candidate)|date ?time|datum|time ?stamp|\bdob|\bdt|ed (at|on))"
    r"( (id|key|serial|\d+))?$"
)
_WEAK_DATE_NAME_PATTERN = re.compile(
    r"^(day|week|month|period|when|start|end|due|deadline|expiry|sold|\w+ed|valid (from|to))$"
)
_QUANTITY_NAME_PATTERN = re.compile(
    r"\b(by|per|in|since|until|mean|median|avg|average|total|sum|count|diff|days)\b"
    r"|\bto (date)\b|\bof (zip|code)\b"
)
_BIRTH_NAME_PATTERN = re.compile(r"birth|\bborn\b|\bdob\b|\bbday\b|geburt|naissance|nacimiento")
_DEADLINE_NAME_PATTERN = re.compile(r"expir|matur|retire|\b(due|end|until|valid)\b")

_GROUPED_CODE_PATTERN = r"^\d{1,3}([,.' ’]\d{2,3}){5,}$"
_MIN_CODE, _MAX_CODE = 100, 10**9
_MAX_RARE_CODE_FRACTION = 0.4  # of the rows, in codes that occur once or twice
_MIN_BIRTH_DAY_NUMBER = 10_000  # 1927, for the median
_RECENT_DAY_NUMBERS = (32_874, 51_136)  # 1990 to 2040, for all values under a weak name

# These are fixed, so that the reading of a file does not depend on the current date.
_MAX_BIRTH_YEAR, _MAX_TYPICAL_YEAR = 2035, 2040
_FIRST_ORDINARY_YEAR, _LAST_ORDINARY_YEAR = 1901, 2098

# The limits of common date types. They are markers in new rows even if no training row has them.
_LIMIT_DATES = (
    *("0001-01-01", "1753-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "2079-06-06"),
    *("2262-04-11", "2999-12-31", "4712-12-31", "9999-01-01", "9999-09-09", "9999-12-31"),
)
_YEAR_BOUNDARY_SUFFIXES = ("-01-01", "-12-30", "-12-31")
_ROUND_DATES = ("1904-01-01", "1970-01-01", "2099-01-01", "2099-12-31", "2100-01-01")
_MIN_MARKER_GAP_DAYS, _MIN_MARKER_GAP_RATIO = 5 * 365, 10  # the ratio is to the median spacing
_MIN_MARKER_COUNT = 3  # for a date that is not listed


@dataclass(frozen=True)
class ColumnReading:
    """A column's schema and values. With `cells`, the arrays are indexed like `cells.values`."""

    column: Column
    values: np.ndarray
    cells: DictionaryEncodedColumn | None = None
    dates: ParsedDates | None = None  # of a date column
    note: str = ""  # for the data summary, from the last rule

    @property
    def counts(self) -> np.ndarray:
        """The number of rows that have each of `values`, or 0 for a missing value."""
        return np.isfinite(self.values) * (1 if self.cells is None else self.cells.counts)

    @property
    def name_words(self) -> str:
        """The name as lowercase words: `orderDate_2` is "order date 2"."""
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.column.name)
        return " ".join(re.findall(r"[^\W\d_]+|\d+", name.lower()))

    def get_row_values(self) -> np.ndarray:
        return self.values if self.cells is None else self.values[self.cells.codes]

    def replace_date_options(self, note: str = "", **options: Any) -> "ColumnReading":
        assert self.dates is not None
        column = replace(self.column, **options)
        return replace(self, column=column, values=self.dates.select_seconds(column), note=note)


def read_grouped_codes(reading: ColumnReading, config: DataConfig) -> ColumnReading | None:
    """Read 1,234,567,890,123,456,001 as a label, as it would be without the separators."""
    cells = reading.cells
    if cells is None or not (reading.values > MAX_EXACT_FLOAT_INTEGER).any():
        return None
    is_grouped = match_regex(cells.values, _GROUPED_CODE_PATTERN)
    digits = pc.if_else(is_grouped, extract_code_digits(cells.values), cells.values)
    if not type_inference.is_identifier_column(digits, reading.counts):
        return None
    return _convert_to_labels(reading, digits)


def read_named_codes(reading: ColumnReading, config: DataConfig) -> ColumnReading | None:
    """Read recurring integers as labels if the column is named like `zip` or `area_code`."""
    if not _has_name(reading, _CODE_NAME_PATTERN):
        return None
    present = np.isfinite(reading.values)
    codes, indices = np.unique(reading.values[present], return_inverse=True)
    if not len(codes) or (codes % 1).any() or codes[-1] >= _MAX_CODE:
        return None
    counts = np.bincount(indices, reading.counts[present])
    # As labels, codes that do not recur would be dropped. As numbers, they still give the region.
    is_mostly_rare = counts[counts <= 2].sum() > _MAX_RARE_CODE_FRACTION * counts.sum()
    if is_mostly_rare or np.median(codes) < _MIN_CODE:
        return None
    digits = pa.array(reading.values, from_pandas=True).cast(pa.int64()).cast(pa.string())
    note = f"is read as labels. For numbers, add {_format_numbers_override(reading, config)}"
    return replace(_convert_to_labels(reading, digits), note=note)


def match_codes_by_digits(reading: ColumnReading, config: DataConfig) -> ColumnReading | None:
    """Let 501 in a new row match the level 00501, since spreadsheets drop leading zeros."""
    levels = reading.column.levels
    if reading.column.exact or not levels or not all(str(level).isdigit() for level in levels):
        return None
    return replace(reading, column=replace(reading.column, digits_only=True))


def note_unfilled_labels(reading: ColumnReading, config: DataConfig) -> ColumnReading | None:
    """Name labels that occur once above empty cells, as in a CSV export of merged cells."""
    cells, counts = reading.cells, reading.counts
    if cells is None or counts.max() != 1 or not 1 < counts.sum() <= len(cells.codes) / 3:
        return None
    if not counts[cells.codes[0]]:
        return None
    note = "has each label once, above empty cells. If it applies to those rows too, fill it down"
    return replace(reading, note=note)


def read_day_numbers(reading: ColumnReading, config: DataConfig) -> ColumnReading | None:
    """Read 44197 as 2021-01-01, as Excel does, if the column is named like `order_date`."""
    if _has_name(reading, _DATE_NAME_PATTERN):
        low, high = 1, dates.MAX_PLAUSIBLE_DAY_NUMBER
    elif _has_name(reading, _WEAK_DATE_NAME_PATTERN):
        low, high = _RECENT_DAY_NUMBERS
    else:
        return None
    days = reading.values[np.isfinite(reading.values)]
    days = days[(days != 0) & (days != dates.LAST_DAY_NUMBER)]  # markers
    if not len(days) or days.min() < low or days.max() > high:
        return None
    # Smaller numbers may count days since 1960 or 1970, as in SAS, Stata and R.
    is_birth = _BIRTH_NAME_PATTERN.search(reading.name_words)
    if np.median(days) < (_MIN_BIRTH_DAY_NUMBER if is_birth else dates.EPOCH_DAY_NUMBER):
        return None
    parsed = ParsedDates.from_seconds(dates.day_numbers_to_seconds(reading.values))
    override = _format_numbers_override(reading, config)
    note = f"is read as Excel's day numbers. For numbers, add {override}"
    return replace(reading, dates=parsed).replace_date_options(note, kind="date", day_numbers=True)


def choose_century(reading: ColumnReading, config: DataConfig) -> ColumnReading | None:
    """Choose the 100 years of the two-digit years so that the dates form one unbroken range."""
    assert reading.dates is not None
    present = np.isfinite(reading.values)
    years, is_short = dates.get_years(reading.values[present]), reading.dates.has_short_year
    is_ordinary = (years >= _FIRST_ORDINARY_YEAR) & (years <= _LAST_ORDINARY_YEAR)
    years, is_short = years[is_ordinary], is_short[present][is_ordinary]
    if not len(years):
        return reading.replace_date_options(first_year=dates.DEFAULT_FIRST_YEAR)
    first, last = years.min(), years.max()
    if is_short.any():
        suffixes = np.unique(years % 100)
        gaps = (suffixes - np.roll(suffixes, 1) - 1) % 100  # the unused years before each
        # Among equal gaps, take the one nearest to the present.
        index = np.lexsort((abs(suffixes - _MAX_BIRTH_YEAR % 100), -gaps))[0]
        span = 99 - gaps[index]
        if not is_short.all():
            max_first = np.median(years[~is_short])
        elif _BIRTH_NAME_PATTERN.search(reading.name_words):
            max_first = _MAX_BIRTH_YEAR - span
        elif _DEADLINE_NAME_PATTERN.search(reading.name_words):
            max_first = _MAX_TYPICAL_YEAR
        else:
            max_first = _MAX_TYPICAL_YEAR - span // 2
        first = max_first - (max_first - suffixes[index]) % 100
        last = first + span
    note = ""
    if (first, last) != (years.min(), years.max()):
        note = f"has two-digit years, which are read as {first:.0f} to {last:.0f}"
    return reading.replace_date_options(note, first_year=int(first + last + 1) // 2 - 50)


def find_marker_dates(reading: ColumnReading, config: DataConfig) -> ColumnReading | None:
    """Count a date such as 9999-12-31 as missing if it is far from all the ordinary dates."""
    declared = dates.parse_dates(pa.array(reading.column.missing, pa.string()), None).seconds
    markers = [str(day) for day in dates.get_days(declared[declared % dates.SECONDS_PER_DAY == 0])]
    present = np.isfinite(reading.values)
    row_days = dates.get_days(reading.values[present])
    days = np.setdiff1d(row_days, np.array(markers, "M8[D]"))

    def count_rows(day: np.datetime64) -> int:
        return int(reading.counts[present][row_days == day].sum())

    def may_be_marker(day: np.datetime64) -> bool:
        if (text := str(day)) in _LIMIT_DATES + _ROUND_DATES:
            return True
        return text.endswith(_YEAR_BOUNDARY_SUFFIXES) and count_rows(day) >= _MIN_MARKER_COUNT

    if len(days) < 2:
        return reading.replace_date_options(marker_dates=tuple(markers))
    spacing = np.sort(np.diff(days).astype(int))[(len(days) - 2) // 2] if len(days) > 2 else 0
    min_gap = max(_MIN_MARKER_GAP_DAYS, _MIN_MARKER_GAP_RATIO * spacing)
    # Remove the clusters of possible markers from both ends.
    clusters = np.split(days, np.flatnonzero(np.diff(days).astype(int) > min_gap) + 1)
    found: list[np.datetime64] = []
    for end in (-1, 0):
        while len(clusters) > 1 and len(clusters[end]) <= 3:
            cluster = clusters[end]
            is_listed = all(str(day) in _LIMIT_DATES + _ROUND_DATES for day in cluster)
            if not all(map(may_be_marker, cluster)) or not (is_listed or len(days) > 12):
                break
            found.extend(clusters.pop(end))
    limits = np.array(_LIMIT_DATES, "M8[D]")
    gap = np.timedelta64(min_gap, "D")
    limits = limits[(limits < clusters[0][0] - gap) | (limits > clusters[-1][-1] + gap)]
    note = ""
    if found:
        texts, row_count = format_list(sorted(map(str, found))), sum(map(count_rows, found))
        note = f"has {texts} in {row_count:,} cells, which count as missing"
    markers = sorted({*markers, *map(str, found), *map(str, limits)})
    return reading.replace_date_options(note, marker_dates=tuple(markers))


def keep_local_time(reading: ColumnReading, config: DataConfig) -> ColumnReading | None:
    """Keep the time as written if the UTC offsets differ, since UTC would lose the local hour."""
    assert reading.dates is not None
    offsets = reading.dates.utc_offsets
    offsets = offsets[np.isfinite(offsets) & np.isfinite(reading.values)]
    if not len(offsets) or offsets.min() == offsets.max():
        return None
    return reading.replace_date_options(local_time=True)


@dataclass(frozen=True)
class ColumnRule:
    kind: ColumnType  # of the columns that it applies to
    revise: Callable[[ColumnReading, DataConfig], ColumnReading | None]
    skips_declared: bool = False  # whether data.numbers turns it off
    skips_targets: bool = False


# Applied in order, each to the result of the previous ones.
COLUMN_RULES = (
    ColumnRule("number", read_grouped_codes, skips_declared=True),
    ColumnRule("number", read_named_codes, skips_declared=True, skips_targets=True),
    ColumnRule("number", read_day_numbers, skips_declared=True, skips_targets=True),
    ColumnRule("category", match_codes_by_digits),
    ColumnRule("category", note_unfilled_labels),
    ColumnRule("date", choose_century),
    ColumnRule("date", find_marker_dates),
    ColumnRule("date", keep_local_time),
)


def apply_column_rules(
    reading: ColumnReading, config: DataConfig, is_declared: bool, is_target: bool
) -> tuple[ColumnReading, list[str]]:
    """Return the revised reading, and the notes for the data summary."""
    notes = []
    for rule in COLUMN_RULES:
        is_skipped = (rule.skips_declared and is_declared) or (rule.skips_targets and is_target)
        if rule.kind != reading.column.kind or is_skipped:
            continue
        reading = rule.revise(reading, config) or reading
        if reading.note:
            notes.append(f"{reading.column.name!r} {reading.note}")
            reading = replace(reading, note="")
    return reading, notes


def _has_name(reading: ColumnReading, pattern: re.Pattern[str]) -> bool:
    """Check for a unitless column whose name matches, unlike `sales_to_date` or `mean_by_zip`."""
    words = reading.name_words
    is_match = pattern.search(words) and not _QUANTITY_NAME_PATTERN.search(words)
    return bool(is_match) and not reading.column.unit


def _format_numbers_override(reading: ColumnReading, config: DataConfig) -> str:
    return config.format_append_override("numbers", reading.column.name)


def _convert_to_labels(reading: ColumnReading, texts: pa.Array) -> ColumnReading:
    """Make a category of `texts`, which are indexed like `reading.values`."""
    levels = texts.filter(np.isfinite(reading.values)).unique().sort()
    column = reading.column
    column = Column(column.name, "category", tuple(levels.to_pylist()), missing=column.missing)
    codes = pc.index_in(texts, levels).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return replace(reading, column=column, values=codes)
