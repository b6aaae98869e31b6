"""String primitives: normalization, regex matching, special literals and dictionary encoding."""

import contextlib
import functools
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Missing in a column of any type.
MISSING_LABEL_MARKERS = (
    *("", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
)
# Lowercase. "None" or "unknown" can be a category, but never a number or a date.
MISSING_VALUE_MARKERS = (
    *(marker.lower() for marker in MISSING_LABEL_MARKERS),
    *("-", "--", "---", "–", "—", ".", "..", "...", "??", "n.a.", "n.a", "nat", "none", "nil"),
    *("missing", "unknown", "inf", "-inf", "+inf", "infinity", "-infinity", "∞", "-∞"),
)
BOOLEAN_LITERAL_PAIRS = (
    *(("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t")),
    *(("falsch", "wahr"), ("nein", "ja"), ("faux", "vrai"), ("non", "oui")),
)


def normalize_text(text: str) -> str:
    """Apply Unicode NFC, remove NULs and byte order marks, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").strip("\ufeff").split())


def is_in(texts: pa.Array, candidates: Sequence[str]) -> np.ndarray:
    return np.asarray(pc.is_in(texts, pa.array(candidates, pa.string())))


def match_regex(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def extract_regex_groups(texts: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return the text of each named group, or "" where a cell does not match."""
    matches = pc.extract_regex(texts, pattern)
    groups = zip(matches.type, matches.flatten(), strict=True)
    return {field.name: group.fill_null("") for field, group in groups}


class DictionaryEncodedColumn:
    """A column as the strings `values[codes]`, so that each distinct string is parsed once.

    `values` is `raw_values` after `normalize_text`. `counts` and all masks are indexed like it.
    """

    def __init__(self, cells: pa.Array | pa.ChunkedArray) -> None:
        if pa.types.is_timestamp(cells.type):
            texts = cells.cast(pa.timestamp("us")).cast(pa.string())  # in UTC
            cells = pc.replace_substring_regex(texts, r"( 00:00:00)?\.0+$", "")
        self.has_numeric_dtype = pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
            with contextlib.suppress(pa.ArrowInvalid):  # Avoids exponents in large integers.
                cells = cells.cast(pa.int64())
        if not pa.types.is_dictionary(cells.type):
            cells = cells.cast(pa.string()).fill_null("").dictionary_encode()
        if isinstance(cells, pa.ChunkedArray):
            cells = cells.combine_chunks()
        self.codes, self.raw_values = np.asarray(cells.indices), cells.dictionary
        mask = pc.match_substring_regex(self.raw_values, r"[^ -~]|^ | $|  ")
        normalized = [normalize_text(text) for text in self.raw_values.filter(mask).to_pylist()]
        self.values = pc.replace_with_mask(self.raw_values, mask, pa.array(normalized, pa.string()))
        self.counts = np.bincount(self.codes, minlength=len(self.values))

    @functools.cached_property
    def lowercase_values(self) -> pa.Array:
        return pc.utf8_lower(self.values)

    def find_missing_values(self, extra_markers: Collection[str]) -> np.ndarray:
        """Return the mask of values that denote a missing number, date or boolean."""
        markers = [normalize_text(marker).lower() for marker in extra_markers]
        return is_in(self.lowercase_values, [*MISSING_VALUE_MARKERS, *markers])

    def match_markers(self, markers: Collection[str]) -> np.ndarray:
        return is_in(self.values, [normalize_text(marker) for marker in markers])

    def find_first_occurrence(self, mask: np.ndarray) -> tuple[int, str]:
        """Return the index and the text of the first row whose value is in `mask`."""
        row = int(mask[self.codes].argmax())
        return row, self.values[self.codes[row]].as_py()
