"""Heuristics that infer a text column's type and unit.

Each `counts` argument has the row count of every distinct value, and 0 for missing values.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptnet.data.parsing.dates import DATE_LIKE_PATTERN, parse_dates_inferring_order
from adaptnet.data.parsing.durations import UNIT_M_SS_AS_SECONDS, parse_durations
from adaptnet.data.parsing.numbers import ParsedNumbers, parse_numbers
from adaptnet.data.parsing.strings import DictionaryEncodedColumn, is_in, match_regex

LOW_CARDINALITY_LIMIT = 12
MAX_TYPO_COUNT = 2  # invalid cells that are tolerated at any row count
MINORITY_FRACTION = 0.1
_DOMINANT_FRACTION = 0.9
_NEGLIGIBLE_FRACTION = 0.05
_SAMPLE_SIZE = 200  # distinct values
_MAX_PLACEHOLDER_COUNT = 3  # distinct words among numbers, such as "n.d." and "closed"
# At this cardinality no split changes the decision, and storing the levels is too expensive.
_MIN_FREE_TEXT_CARDINALITY = 10_000
_MAX_FREE_TEXT_NUMERIC_FRACTION = 0.2  # of the values that are numbers or dates


def is_free_text_column(cells: DictionaryEncodedColumn) -> bool:
    if len(cells.values) < max(_MIN_FREE_TEXT_CARDINALITY, _DOMINANT_FRACTION * len(cells.codes)):
        return False
    sample = cells.values[:1000]
    is_numeric = parse_numbers(sample).valid_mask | match_regex(sample, DATE_LIKE_PATTERN)
    return bool(is_numeric.mean() < _MAX_FREE_TEXT_NUMERIC_FRACTION)


def is_identifier_column(texts: pa.Array, counts: np.ndarray) -> bool:
    """Check for digit strings that have leading zeros or are too long to be quantities."""
    is_integer = match_regex(texts, r"^-?\d+(\.0)?$") & (counts > 0)
    if counts[is_integer].sum() <= _DOMINANT_FRACTION * counts.sum():
        return False
    integers = texts.filter(is_integer)
    padded_count = counts[match_regex(texts, r"^0\d+$")].sum()
    if padded_count > MAX_TYPO_COUNT:
        return True
    if padded_count and len(pc.utf8_length(integers).unique()) == 1:
        return True
    # Nanosecond timestamps are as long, but they end in zeros or remain distinct as floats.
    is_long = match_regex(texts, r"^-?\d{16}") & ~match_regex(texts, r"000(\.0)?$")
    if counts[is_long].sum() <= counts.sum() / 2:
        return False
    return len(integers.cast(pa.float64()).unique()) < max(len(integers), counts.sum() / 2)


def may_be_date_column(texts: pa.Array, counts: np.ndarray) -> bool:
    """Check on a sample whether enough cells are non-numeric to justify date parsing."""
    counts = counts[:_SAMPLE_SIZE]
    _, is_number = infer_unit(parse_numbers(texts[:_SAMPLE_SIZE]), counts)
    return bool(counts[~is_number].sum() >= MINORITY_FRACTION * counts.sum())


def is_duration_column(texts: pa.Array, counts: np.ndarray, is_number: np.ndarray) -> bool:
    """Check whether durations cover nearly all cells with digits, and outnumber the numbers."""
    duration_count = counts[np.isfinite(parse_durations(texts, UNIT_M_SS_AS_SECONDS))].sum()
    digit_cell_count = counts[match_regex(texts, r"\d")].sum()
    limit = max(counts[is_number].sum(), _DOMINANT_FRACTION * digit_cell_count, counts.sum() / 2)
    return bool(duration_count > limit)


def is_numeric_column(
    texts: pa.Array, counts: np.ndarray, numbers: ParsedNumbers, valid: np.ndarray
) -> bool:
    """Decide between numbers and labels. `valid` marks the numbers in the column's unit."""
    valid_count, invalid_count = counts[valid].sum(), counts[~valid].sum()
    if not valid_count or not invalid_count:
        return bool(valid_count)
    is_mostly_valid = valid_count > invalid_count
    if np.count_nonzero(counts) <= LOW_CARDINALITY_LIMIT:  # such as 0, 1, 2 and 3+
        is_negligible = invalid_count < _NEGLIGIBLE_FRACTION * valid_count
        return bool(is_mostly_valid and (invalid_count <= MAX_TYPO_COUNT or is_negligible))
    if invalid_count <= max(MAX_TYPO_COUNT, MINORITY_FRACTION * valid_count):
        return True
    others = texts.filter((counts > 0) & ~valid)
    has_digits = match_regex(others, r"\d").any()
    are_placeholders = len(others) <= _MAX_PLACEHOLDER_COUNT and not has_digits
    has_mixed_units = counts[numbers.valid_mask].sum() >= _DOMINANT_FRACTION * counts.sum()
    # "3 kg", "1.5kg" and "$3" are quantities, whereas "5H" may be a label.
    quantity_count = counts[match_regex(texts, r"[\d.,] \D|\d[.,]\d|^\p{Sc}")].sum()
    return bool(
        (are_placeholders and valid_count > LOW_CARDINALITY_LIMIT)
        or (has_mixed_units and 2 * quantity_count > counts.sum())
        or (is_mostly_valid and not match_regex(others, r"\pL").any())
    )


def infer_unit(numbers: ParsedNumbers, counts: np.ndarray) -> tuple[str, np.ndarray]:
    """Return the column's unit, and the mask of values that are numbers in that unit."""
    units = numbers.units.dictionary_encode()
    totals = np.bincount(np.asarray(units.indices), np.where(numbers.valid_mask, counts, 0))
    unit_counts = np.where(np.asarray(pc.not_equal(units.dictionary, "")), totals, 0)
    unit = units.dictionary[unit_counts.argmax()].as_py() if unit_counts.any() else ""
    # A currency symbol is optional, but "5k" among unitless numbers is not 5.
    is_currency = match_regex(pa.array([unit]), r"\p{Sc}$")[0]
    if not is_currency and 2 * unit_counts.max() <= totals.sum():
        unit = ""
    return unit, numbers.valid_mask & is_in(numbers.units, [unit, ""] if is_currency else [unit])


def is_unconverted_text_column(cells: DictionaryEncodedColumn, is_target: bool) -> bool:
    """Check whether a column with a string dtype is to be inferred like a column of a text file.

    pandas converts plain numbers, but not dates, "$1,200" or numbers mixed with "?". A column of
    only plain numbers was therefore made text on purpose, and so was a target with few labels.
    """
    if is_target and len(cells.values) <= LOW_CARDINALITY_LIMIT:
        return False
    return not match_regex(cells.values, r"^([-+]?\d*\.?\d+([eE][-+]?\d+)?)?$").all()


def infer_string_content(cells: DictionaryEncodedColumn) -> str | None:
    """Return "numbers" or "dates" if a column with a string dtype appears to contain them."""
    sample = cells.values[:_SAMPLE_SIZE]
    if len(sample) <= LOW_CARDINALITY_LIMIT or is_identifier_column(cells.values, cells.counts):
        return None
    fractions = {
        "numbers": np.isfinite(parse_numbers(sample).point_values).mean(),
        "dates": np.isfinite(parse_dates_inferring_order(sample)[0].seconds).mean(),
    }
    content = max(fractions, key=fractions.__getitem__)
    return content if fractions[content] > _DOMINANT_FRACTION else None
