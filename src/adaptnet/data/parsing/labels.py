"""Level inference and parsing for category and boolean columns."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptnet.data.parsing.strings import (
    BOOLEAN_LITERAL_PAIRS,
    MISSING_LABEL_MARKERS,
    DictionaryEncodedColumn,
    is_in,
    normalize_text,
)
from adaptnet.data.source import Column, Label

# A case variant that exceeds both limits is intentional.
_MAX_TYPO_COUNT, _MAX_TYPO_FRACTION = 2, 0.02
_MIN_TYPO_FREQUENCY_RATIO = 4  # count of the most frequent variant / count of a typo
_MAX_BOOLEAN_VARIANT_COUNT = 8  # such as yes, Yes and YES


def find_category_levels(
    texts: pa.Array, counts: np.ndarray, is_case_sensitive: bool, folds_width: bool
) -> tuple[tuple[str, ...], bool]:
    """Return the sorted levels, and whether case is significant. If not, typos are dropped."""
    labels = texts.unique()
    keys = _fold_labels(labels, folds_width)
    if not is_case_sensitive and len(keys.unique()) < len(keys):
        totals = np.bincount(np.asarray(pc.index_in(texts, labels)), counts).astype(int).tolist()
        variants: dict[str, Counter[str]] = defaultdict(Counter)
        for key, label, total in zip(keys.to_pylist(), labels.to_pylist(), totals, strict=True):
            variants[key][label] = total
        typos = []
        for (_, top_count), *others in map(Counter.most_common, variants.values()):
            limit = max(_MAX_TYPO_COUNT, _MAX_TYPO_FRACTION * top_count)
            limit = min(limit, top_count / _MIN_TYPO_FREQUENCY_RATIO)
            for label, total in others:
                if total <= limit and label in (label.lower(), label.upper(), label.title()):
                    typos.append(label)
                elif total > _MAX_TYPO_COUNT:
                    is_case_sensitive = True
        labels = labels if is_case_sensitive else labels.filter(~is_in(labels, typos))
    ordered = pa.table({"key": _fold_labels(labels, folds_width), "label": labels})
    ordered = ordered.sort_by([("key", "ascending"), ("label", "ascending")])
    return tuple(ordered["label"].to_pylist()), is_case_sensitive


def parse_labels(
    cells: DictionaryEncodedColumn, column: Column, warnings: dict[str, str]
) -> np.ndarray:
    """Return each value's index in `column.levels`: len(levels) if unknown, NaN if missing."""
    levels = pa.array([str(level) for level in column.levels], pa.string())
    indices = pc.index_in(cells.raw_values, levels)
    missing = cells.match_markers(("", *column.missing))
    if np.asarray(indices.is_null())[~missing].any():
        levels = pa.array([normalize_text(level) for level in levels.to_pylist()], pa.string())
        if cells.has_numeric_dtype:  # The integer 501 matches the level 00501.
            levels = pc.replace_substring_regex(levels, r"^0+(\d+)$", r"\1")
        for normalize in (pc.utf8_trim_whitespace, _strip_zero_fraction):
            indices = pc.coalesce(indices, pc.index_in(normalize(cells.values), normalize(levels)))
        if column.digits_only:
            digits, level_digits = extract_code_digits(cells.values), extract_code_digits(levels)
            indices = pc.coalesce(indices, pc.index_in(digits, level_digits))
            missing |= cells.find_missing_values(column.missing)
        missing |= np.asarray(indices.is_null()) & cells.match_markers(MISSING_LABEL_MARKERS)
        if not column.exact:
            cell_keys = _fold_labels(cells.values, column.folds_width)
            folded_indices = pc.index_in(cell_keys, _fold_labels(levels, column.folds_width))
            typos = np.asarray(pc.and_(indices.is_null(), folded_indices.is_valid())) & ~missing
            if typos.any():
                warnings[f"case of {column.name}"] = (
                    f"cells of {column.name!r} such as {cells.find_first_occurrence(typos)[1]!r} "
                    "are read as the label that differs from them only in letter case or width"
                )
            indices = pc.coalesce(indices, folded_indices)
    return np.where(missing, np.nan, np.asarray(indices.fill_null(len(levels))))


def extract_code_digits(texts: pa.Array) -> pa.Array:
    """Remove a zero fraction, thousands separators and leading zeros."""
    texts = pc.replace_substring_regex(texts, r"[.,]00?$", "")
    texts = pc.replace_substring_regex(texts, r"[,.' ’](\d{2,3})", r"\1")
    return pc.replace_substring_regex(texts, r"^0+(\d+)$", r"\1")


def _strip_zero_fraction(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")


def _fold_labels(texts: pa.Array, folds_width: bool) -> pa.Array:
    """Return the keys under which variants of a label are equal.

    They are in lower case, except short codes such as Aa and AA, where case is significant.
    With `folds_width`, full-width characters become ASCII.
    """
    if folds_width:
        is_full_width = pc.match_substring_regex(texts, "[\uff01-\uff5e]")
        narrowed = pc.utf8_normalize(texts.filter(is_full_width), "NFKC")
        texts = pc.replace_with_mask(texts, is_full_width, narrowed)
    texts = _strip_zero_fraction(texts)
    return pc.if_else(pc.greater(pc.utf8_length(texts), 2), pc.utf8_lower(texts), texts)


def find_boolean_levels(
    cells: DictionaryEncodedColumn, missing_markers: tuple[str, ...]
) -> tuple[Label, ...]:
    """Return the most frequent literals for false and true, or () if the column is not boolean."""
    present = ~cells.match_markers(MISSING_LABEL_MARKERS + missing_markers)
    if present.sum() > _MAX_BOOLEAN_VARIANT_COUNT:
        return ()
    by_frequency = np.flatnonzero(present)[np.argsort(cells.counts[present], kind="stable")]
    literals = {text.lower(): text for text in cells.values.take(by_frequency).to_pylist()}
    for false, true in BOOLEAN_LITERAL_PAIRS:
        if literals.keys() == {false, true}:
            levels = literals[false], literals[true]
            return (False, True) if levels == ("False", "True") else levels
    return ()


def parse_booleans(cells: DictionaryEncodedColumn) -> np.ndarray:
    literals = zip(*BOOLEAN_LITERAL_PAIRS, ("0", "1"), ("0.0", "1.0"), strict=True)
    is_false, is_true = (is_in(cells.lowercase_values, group) for group in literals)
    return np.select([is_false, is_true], [0.0, 1.0], np.nan)
