"""Parses a training table's text columns, and records each one's type and format as a `Column`."""

from dataclasses import dataclass, field, replace

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data.parsing import dates, labels, type_inference
from adaptnet.data.parsing.durations import infer_duration_unit, parse_durations
from adaptnet.data.parsing.numbers import (
    ParsedNumbers,
    apply_magnitude_suffixes,
    get_unique_mark,
    has_magnitude_suffixes,
    parse_numbers,
    replace_missing_with_nan,
)
from adaptnet.data.parsing.strings import MISSING_LABEL_MARKERS, is_in, match_regex
from adaptnet.data.readers.table import Table
from adaptnet.data.source import Column, ColumnType
from adaptnet.data.tables.column_roles import get_missing_markers
from adaptnet.data.tables.column_rules import ColumnReading
from adaptnet.data.tables.text_column import (
    AMBIGUOUS_DATE_MESSAGE,
    AMBIGUOUS_NUMBER_MESSAGE,
    TextColumn,
)

_MIN_CODE_FRACTION = 0.75  # of labels such as EU and APAC, above which NA is a label too
_MAX_TEXT_RATIO_FOR_WARNING = 4  # text cells per number, up to which numbers may be intended
_MAX_INFERRED_MARKER_COUNT = 24  # distinct words that may become missing-value markers


@dataclass
class ColumnParser:
    """Its readings have one value per distinct string, not per row."""

    table: Table
    config: DataConfig
    decimal_mark: str | None  # the table's default
    has_ungrouped_numbers: bool  # whether large numbers occur without a thousands separator
    _invalid_text_by_row: dict[int, str] = field(default_factory=dict)

    def parse_column(
        self, cells: TextColumn, index: int, declared_type: ColumnType | None, is_target: bool
    ) -> ColumnReading:
        """Parse `cells`, which are the table's column `index`."""
        is_string = index in self.table.text_indices
        reading = None if declared_type else self._parse_booleans(cells, is_string)
        if reading is None and is_string and not declared_type:
            reading = self._parse_string_dtype(cells, is_target)
        elif reading is None and declared_type != "category":
            reading = self._parse_numbers_or_dates(cells, declared_type)
        is_exact = is_string or declared_type == "category"
        return reading or self._parse_labels(cells, index, is_exact, is_target)

    def _parse_string_dtype(self, cells: TextColumn, is_target: bool) -> ColumnReading | None:
        is_inferred = self.config.reader_version >= 3
        if is_inferred and type_inference.is_unconverted_text_column(cells, is_target):
            return self._parse_numbers_or_dates(cells, None)
        if content := type_inference.infer_string_content(cells):
            self._warn_parsed_as_labels(cells.name, "is stored as text", content)
        return None

    def _parse_booleans(self, cells: TextColumn, is_string: bool) -> ColumnReading | None:
        markers = get_missing_markers(self.config, cells.name)
        levels = labels.find_boolean_levels(cells, markers)
        if not levels or (is_string and not is_in(cells.raw_values, ["", *map(str, levels)]).all()):
            return None
        column = Column(cells.name, "boolean", levels, missing=markers)
        return ColumnReading(column, labels.parse_booleans(cells), cells)

    def _parse_labels(
        self, cells: TextColumn, index: int, is_exact: bool, is_target: bool
    ) -> ColumnReading:
        markers = get_missing_markers(self.config, cells.name)
        present = ~cells.match_markers(("", *markers))
        if not is_exact:
            present &= ~self._find_missing_labels(cells, present, is_target)
        is_typed = index in self.table.text_indices or index in self.table.categorical_indices
        texts = (cells.raw_values if is_typed else cells.values).filter(present)
        folds_width, counts = self.config.reader_version >= 3, cells.counts[present]
        names, is_exact = labels.find_category_levels(texts, counts, is_exact, folds_width)
        are_integers = is_target and cells.has_numeric_dtype and all(map(str.isdigit, names))
        levels = tuple(map(int, names)) if are_integers else names
        column = Column(
            cells.name, "category", levels, missing=markers, exact=is_exact, folds_width=folds_width
        )
        return ColumnReading(column, labels.parse_labels(cells, column, self.table.warnings), cells)

    def _find_missing_labels(
        self, cells: TextColumn, present: np.ndarray, is_target: bool
    ) -> np.ndarray:
        name, missing = cells.name, cells.match_markers(MISSING_LABEL_MARKERS)
        is_code = match_regex(cells.values, r"^[A-Z]{2,5}$")[present & ~missing]
        if not len(is_code):
            return missing
        is_na = cells.match_markers(["NA"]) & present
        if is_na.any() and is_code.mean() > _MIN_CODE_FRACTION:
            if is_target:
                fix = self.config.format_append_override("missing", "NA")
                self.table.warnings[name] = f"NA is a class of {name!r}. To exclude it, add {fix}"
            return missing & ~is_na
        # An input has a missing-value indicator, but a target would lose a class.
        ambiguous = cells.match_markers(["NA", "null"]) & present
        max_count = type_inference.MINORITY_FRACTION * len(cells.codes)
        if is_target and cells.counts[ambiguous].sum() > max_count:
            keep = self.config.format_append_override("categories", name)
            drop = self.config.format_append_override("missing", cells.find_example(ambiguous)[0])
            fix = f"Add {keep} for a class, or {drop} to exclude those rows."
            cells.record_errors(ambiguous, f"may be a class or a missing value. {fix}")
        return missing

    def _warn_parsed_as_labels(self, name: str, cause: str, config_key: str = "numbers") -> None:
        fix = f"For {config_key}, add {self.config.format_append_override(config_key, name)}"
        self.table.warnings[name] = f"{name!r} {cause}, and is read as labels. {fix}"

    def _parse_numbers_or_dates(
        self, cells: TextColumn, declared_type: ColumnType | None
    ) -> ColumnReading | None:
        present = ~cells.find_missing_values(get_missing_markers(self.config, cells.name))
        counts = np.where(present, cells.counts, 0)
        if declared_type:
            parse = self._parse_dates if declared_type == "date" else self._parse_numbers
            return parse(cells, counts, is_declared=True)
        if type_inference.is_identifier_column(cells.values, counts):
            if np.count_nonzero(present) > type_inference.LOW_CARDINALITY_LIMIT:
                example, _ = cells.find_example(present)
                self._warn_parsed_as_labels(cells.name, f"holds codes such as {example!r}")
            return None
        may_be_dates = type_inference.may_be_date_column(cells.values, counts)
        reading = self._parse_dates(cells, counts, is_declared=False) if may_be_dates else None
        return reading or self._parse_numbers(cells, counts, is_declared=False)

    def _parse_numbers(
        self, cells: TextColumn, counts: np.ndarray, is_declared: bool
    ) -> ColumnReading | None:
        texts, present = cells.values, counts > 0
        numbers = parse_numbers(texts)
        numbers = apply_magnitude_suffixes(numbers, has_magnitude_suffixes(numbers, counts))
        unit, valid = type_inference.infer_unit(numbers, counts)
        if counts[~valid].any() and type_inference.is_duration_column(texts, counts, valid):
            unit = infer_duration_unit(texts.filter(present))
            lengths = parse_durations(texts, unit)
            numbers, valid = ParsedNumbers(lengths, lengths, numbers.units), np.isfinite(lengths)
        elif not is_declared and not type_inference.is_numeric_column(
            texts, counts, numbers, valid
        ):
            has_few_texts = (
                counts[~valid].sum() <= _MAX_TEXT_RATIO_FOR_WARNING * counts[valid].sum()
            )
            if has_few_texts and np.count_nonzero(counts[valid]) > 1:
                text, _ = cells.find_example(present & ~valid)
                self._warn_parsed_as_labels(cells.name, f"mixes numbers with text such as {text!r}")
            return None
        valid &= present
        if not valid.any():
            cells.record_errors(present, "is not a number. Remove the column from data.numbers.")
        markers = self._resolve_missing_markers(cells, present & ~valid, "number", is_declared)
        mark = self._resolve_decimal_mark(cells, numbers, np.where(valid, counts, 0))
        column = Column(cells.name, decimal=mark, unit=unit, missing=markers, lenient=is_declared)
        values = np.where(valid, numbers.select_values(mark), np.nan)
        return ColumnReading(column, replace_missing_with_nan(values, markers), cells)

    def _parse_dates(
        self, cells: TextColumn, counts: np.ndarray, is_declared: bool
    ) -> ColumnReading | None:
        date_format, ambiguous = self.config.date_format, np.zeros(0, bool)
        if date_format:
            parsed = dates.parse_dates(cells.values, date_format)
        else:
            parsed, date_format, ambiguous = dates.parse_dates_inferring_order(cells.values)
        column = Column(cells.name, "date", date_format=date_format, lenient=is_declared)
        valid = np.isfinite(parsed.seconds) & (counts > 0)
        is_placeholder = np.zeros(len(counts), bool)
        may_have_numbers = self.config.reader_version >= 3 and counts[~valid].any()
        if may_have_numbers:
            is_placeholder = match_regex(cells.values, dates.PLACEHOLDER_PATTERN) & ~valid
            counts = np.where(is_placeholder, 0, counts)
        is_mostly_valid = counts[valid].sum() > 2 * counts[~valid].sum()
        has_only_years = match_regex(cells.values, dates.YEAR_PATTERN)[valid].all()
        if not is_declared and (has_only_years or not is_mostly_valid):
            return None
        if may_have_numbers:
            has_five_digits = match_regex(cells.values, r"^\d\d[,.' ]?\d{3}([.,]\d+)?$") & ~valid
            day_numbers = bool(2 * counts[has_five_digits].sum() > counts.sum())
            column = replace(column, day_numbers=day_numbers, decimal=self.decimal_mark)
            parsed = dates.add_day_numbers(parsed, cells.values, column)
        present = counts > 0
        valid = np.isfinite(parsed.seconds) & present
        if not valid.any():
            cells.record_errors(present, "is not a date. Give its pattern in data.date_format.")
        cells.record_errors(ambiguous, AMBIGUOUS_DATE_MESSAGE)
        markers = self._resolve_missing_markers(cells, present & ~valid, "date", is_declared)
        column = replace(column, missing=(*markers, *cells.values.filter(is_placeholder).tolist()))
        parsed = replace(parsed, seconds=np.where(valid, parsed.seconds, np.nan))
        return ColumnReading(column, parsed.seconds, cells, parsed)

    def _resolve_missing_markers(
        self, cells: TextColumn, invalid: np.ndarray, type_name: str, is_declared: bool
    ) -> tuple[str, ...]:
        """Return `data.missing`, extended by the `invalid` values if that is safe."""
        markers = get_missing_markers(self.config, cells.name)
        if not invalid.any():
            return markers
        text, location = cells.find_example(invalid)
        self.table.warnings[cells.name] = (
            f"{cells.counts[invalid].sum():,} cells of {cells.name!r} are not {type_name}s and "
            f"count as missing, such as {text!r} ({location})"
        )
        if is_declared:
            return markers
        # A cell with digits has a value that would be lost, or indicates a shifted row.
        has_too_many = invalid.sum() > _MAX_INFERRED_MARKER_COUNT
        rejected = invalid if has_too_many else invalid & match_regex(cells.values, r"\d")
        if rejected.any():
            cells.record_errors(rejected, f"is not a {type_name} like the others.")
            self.table.parse_errors.suggested_values[f"{type_name}s"].append(cells.name)
            return markers
        self._detect_header_rows(cells, invalid & (cells.counts <= type_inference.MAX_TYPO_COUNT))
        return *markers, *cells.values.filter(invalid).to_pylist()

    def _detect_header_rows(self, cells: TextColumn, rare_invalid: np.ndarray) -> None:
        """Report rows that contain the column's name, or different words in numeric columns."""
        for row in np.flatnonzero(rare_invalid[cells.codes]).tolist():
            text, line = cells.values[cells.codes[row]].as_py(), cells.line_numbers[row]
            if self._invalid_text_by_row.setdefault(row, text) != text or text == cells.name:
                message = (
                    f"{self.table.format_location(line)} has text such as {text!r} where other "
                    "rows have numbers. If it is a second header or a row of units, delete it, "
                    "or set data.header_line if the header is there."
                )
                self.table.parse_errors.add_error("text row", message, [line])

    def _resolve_decimal_mark(
        self, cells: TextColumn, numbers: ParsedNumbers, counts: np.ndarray
    ) -> str | None:
        marks = numbers.infer_decimal_marks(counts)
        mark = self.decimal_mark if self.config.decimal or not marks else get_unique_mark(marks)
        ambiguous = numbers.ambiguous_mask & (counts > 0)
        if mark or not ambiguous.any():
            return mark
        if not marks and match_regex(cells.values, r"\.")[ambiguous].all():
            # A program pads all fractions with zeros or none, so 950 with 12.500 implies thousands.
            has_integers = ((counts > 0) & ~ambiguous & (numbers.point_values != 0)).any()
            is_padded = match_regex(cells.values, r"\.\d\d0")[ambiguous].any()
            if self.table.separator == ";":
                are_fractions = self.has_ungrouped_numbers and not has_integers
            else:
                are_fractions = not (has_integers and is_padded)
            if are_fractions:
                return "point"
        cells.record_errors(ambiguous, AMBIGUOUS_NUMBER_MESSAGE)
        return None
