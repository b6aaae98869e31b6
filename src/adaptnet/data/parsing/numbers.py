"""Parsing of formatted numbers, such as 1,234.5 or 1.234,5 or (1 234) or 12 kg or $537K."""

import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptnet.data.parsing.strings import (
    MISSING_LABEL_MARKERS,
    extract_regex_groups,
    is_in,
    match_regex,
)
from adaptnet.data.source import MAX_EXACT_FLOAT_INTEGER

_NUMBER_PATTERN = (
    r"^(?P<open>\()?(?P<sign>[-+])? ?(?P<currency>(?:[A-Z]{0,2}\p{Sc}|(?:EUR|USD|GBP|CHF) ) ?)?"
    r"(?P<inner>[-(])?(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?)(?P<exponent>[eE][-+]?\d+)?"
    r"(?P<tail>[-)])? ?(?P<unit>[%$A-Za-z[:^ascii:]][%$A-Za-z[:^ascii:]/. ]*?[23]?)?(?P<close>\))?$"
)
_SIGN_GROUPS = ("open", "sign", "inner", "tail", "close")
_DIGIT_PATTERN_BY_DECIMAL_MARK = {
    "point": r"^(\d*|[1-9]\d{0,2}([, ']\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?$",
    "comma": r"^(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d*)?$",
}
_DECIMAL_MARK_CHARACTERS = {"point": ".", "comma": ","}
_TO_ASCII = str.maketrans("−–’", "--'")
_AMBIGUOUS_NUMBER_PATTERN = r"^\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*$"
_MAGNITUDE_PATTERN = (
    r"^(?P<before>[A-Z]{0,2}\p{Sc}|EUR|USD|GBP|CHF)? ?(?P<suffix>[kKmMbBT]|mn|MM|[bB]n) ?"
    r"(?P<after>\p{Sc}|EUR|USD|GBP|CHF)?$"
)
_MAGNITUDE_FACTORS = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_COUNT_SUFFIXES = ("k", "K", "M", "B")  # Without a currency, m and T are physical units.
_MAX_UNIT_LENGTH = 12
_MAX_AMBIGUOUS_FRACTION = 0.95  # of the cells with a mark; the others then determine its meaning


@dataclass(frozen=True)
class ParsedNumbers:
    """Cells parsed with each decimal mark. A value is NaN where the cell is invalid under it."""

    point_values: np.ndarray
    comma_values: np.ndarray
    units: pa.Array  # "" where there is none

    @property
    def valid_mask(self) -> np.ndarray:
        return ~(np.isnan(self.point_values) & np.isnan(self.comma_values))

    @property
    def ambiguous_mask(self) -> np.ndarray:
        both_valid = ~np.isnan(self.point_values) & ~np.isnan(self.comma_values)
        return both_valid & (self.point_values != self.comma_values)

    def infer_decimal_marks(self, counts: np.ndarray) -> set[str]:
        """Return the marks that some cells require, ignoring a rare typo among many like 1,234."""
        min_count = max(1, 0.05 * counts[self.ambiguous_mask].sum())
        requires = {"point": np.isnan(self.comma_values), "comma": np.isnan(self.point_values)}
        valid = self.valid_mask
        return {mark for mark, mask in requires.items() if counts[mask & valid].sum() >= min_count}

    def select_values(self, decimal_mark: str | None) -> np.ndarray:
        """Return one value per cell. `decimal_mark` affects only the ambiguous cells."""
        preferred, fallback = self.point_values, self.comma_values
        if decimal_mark == "comma":
            preferred, fallback = fallback, preferred
        return np.where(np.isnan(preferred), fallback, preferred)


def parse_numbers(texts: pa.Array) -> ParsedNumbers:
    non_ascii = pc.invert(pc.string_is_ascii(texts))
    normalized = [
        unicodedata.normalize("NFKC", text).translate(_TO_ASCII)
        for text in texts.filter(non_ascii).to_pylist()
    ]
    texts = pc.replace_with_mask(texts, non_ascii, pa.array(normalized, pa.string()))
    groups = extract_regex_groups(texts, _NUMBER_PATTERN)
    signs = _concatenate_strings(*(groups[name] for name in _SIGN_GROUPS))
    is_number = ~is_in(groups["digits"], [""]) & match_regex(signs, r"^([-+]|\(\))?$")
    is_number &= np.asarray(pc.utf8_length(groups["unit"])) <= _MAX_UNIT_LENGTH
    sign = np.where(match_regex(signs, r"[-(]"), -1.0, 1.0)
    divisor = np.where(np.asarray(pc.equal(groups["unit"], "%")), 100.0, 1.0)
    values = {}
    for mark, character in _DECIMAL_MARK_CHARACTERS.items():
        digits = pc.replace_substring_regex(groups["digits"], rf"[^\d{character}]", "")
        literals = _concatenate_strings(pc.replace_substring(digits, ",", "."), groups["exponent"])
        valid = is_number & match_regex(groups["digits"], _DIGIT_PATTERN_BY_DECIMAL_MARK[mark])
        magnitudes = pc.if_else(valid, literals, "nan").cast(pa.float64())
        values[mark] = np.asarray(magnitudes) * sign / divisor
    units = pc.utf8_trim_whitespace(_concatenate_strings(groups["currency"], groups["unit"]))
    return ParsedNumbers(values["point"], values["comma"], units)


def _concatenate_strings(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def apply_magnitude_suffixes(numbers: ParsedNumbers, should_scale_counts: bool) -> ParsedNumbers:
    """Convert $537K to $537,000 and, if `should_scale_counts`, 1.2M to 1,200,000."""
    units = numbers.units.dictionary_encode()
    groups = extract_regex_groups(units.dictionary, _MAGNITUDE_PATTERN)
    currencies, suffixes = _concatenate_strings(groups["before"], groups["after"]), groups["suffix"]
    is_scaled = ~is_in(currencies, [""]) | (is_in(suffixes, _COUNT_SUFFIXES) & should_scale_counts)
    factors = [_MAGNITUDE_FACTORS.get(suffix[:1].lower(), 1.0) for suffix in suffixes.to_pylist()]
    factor = np.where(is_scaled, factors, 1.0)[np.asarray(units.indices)]
    base_units = pc.if_else(is_scaled, currencies, units.dictionary).take(units.indices)
    return ParsedNumbers(numbers.point_values * factor, numbers.comma_values * factor, base_units)


def has_magnitude_suffixes(numbers: ParsedNumbers, counts: np.ndarray) -> bool:
    """Check for mixed magnitudes, as in 950, 1.2K and 3M. Alone, K may be kelvin and B bytes."""
    valid = numbers.valid_mask
    billions = numbers.select_values(None)[is_in(numbers.units, ["B"]) & valid]
    if len(billions) and (billions == np.rint(billions)).all():
        return False
    suffixed = is_in(numbers.units, _COUNT_SUFFIXES) & valid
    if len(pc.utf8_upper(numbers.units.filter(suffixed)).unique()) > 1:
        return True
    unitless = is_in(numbers.units, [""]) & valid
    return min(counts[suffixed].sum(), counts[unitless].sum()) > 2  # Fewer may be typos.


def try_parse_plain_numbers(cells: pa.Array, decimal_mark: str | None) -> np.ndarray | None:
    """Parse unformatted numbers (the fast path). Return None if `parse_numbers` is required."""
    if pa.types.is_timestamp(cells.type):
        return None
    if not pa.types.is_string(cells.type):
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    values, mark = _try_cast_to_float(cells), "point"
    if values is None:
        cells = pc.ascii_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(cells, pa.array(MISSING_LABEL_MARKERS)), None, cells)
        values = _try_cast_to_float(cells)
    if values is None and not pc.any(pc.match_substring(cells, ".")).as_py():
        values, mark = _try_cast_to_float(pc.replace_substring(cells, ",", ".")), "comma"
    if values is None or mark == decimal_mark:
        return values
    sample = cells.filter(pc.match_substring(cells, _DECIMAL_MARK_CHARACTERS[mark]))[:256]
    ambiguous_count = match_regex(sample, _AMBIGUOUS_NUMBER_PATTERN).sum()
    return values if ambiguous_count <= _MAX_AMBIGUOUS_FRACTION * len(sample) else None


def _try_cast_to_float(cells: pa.Array) -> np.ndarray | None:
    try:
        cells[:16].cast(pa.float64())  # Fail fast: Arrow builds an error for each invalid cell.
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def is_float_conversion_lossy(cells: pa.Array, values: np.ndarray) -> bool:
    """Check cheaply whether `values` lost the leading zeros or the last digits of `cells`."""
    sample = values[:32]
    if pa.types.is_floating(cells.type) or (np.floor(sample) < sample).any():
        return False
    if (np.abs(sample) > MAX_EXACT_FLOAT_INTEGER).any():
        return True
    if not pa.types.is_string(cells.type):
        return False
    if (cells[0].as_py() or "").startswith(" "):
        cells = pc.ascii_ltrim_whitespace(cells)
    _, offsets, data = cells.buffers()  # Arrow's starts_with would add 50% to the parsing time.
    starts = np.frombuffer(offsets, np.int32)[cells.offset :][: len(cells)]
    first_bytes = np.frombuffer(data, np.uint8).take(starts, mode="clip") if data else 0
    return bool(((first_bytes == ord("0")) & (values >= 1)).any())


def detect_number_formats(columns: Sequence[pa.Array]) -> tuple[list[set[str]], bool]:
    """Sample the first rows of `columns`.

    Return the decimal marks that each column requires, and whether any number of 5 or more digits
    has no thousands separator.
    """
    size = min(max(8, 4000 // max(1, len(columns))), 500)
    empty = pa.array([], pa.string())
    samples = [c[:size].drop_null() if pa.types.is_string(c.type) else empty for c in columns]
    texts = pc.utf8_trim_whitespace(pa.concat_arrays([empty, *samples]))
    numbers = parse_numbers(texts)
    marks = []
    for sample, end in zip(samples, itertools.accumulate(map(len, samples)), strict=True):
        rows = slice(end - len(sample), end)
        parsed = ParsedNumbers(numbers.point_values[rows], numbers.comma_values[rows], sample)
        is_numeric = 2 * parsed.valid_mask.sum() > len(sample)
        marks.append(parsed.infer_decimal_marks(np.ones(len(sample))) if is_numeric else set())
    return marks, bool(match_regex(texts, r"^\d{5,}$").any())


def get_unique_mark(*mark_sets: set[str]) -> str | None:
    """Return the only decimal mark in `mark_sets`, or None if they contain none or both."""
    marks = set().union(*mark_sets)
    return marks.pop() if len(marks) == 1 else None


def replace_missing_with_nan(values: np.ndarray, missing_markers: Sequence[str]) -> np.ndarray:
    """Replace infinities, and numeric `missing_markers` such as -999, with NaN."""
    missing = np.isinf(values)
    if missing_markers:
        sentinels = parse_numbers(pa.array(missing_markers, pa.string())).select_values("point")
        missing |= np.isin(values, sentinels)
    return np.where(missing, np.nan, values) if missing.any() else values
