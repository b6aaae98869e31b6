"""Finds the cells of new rows that the training data does not cover, and reports their lines."""

from collections import defaultdict
from enum import IntEnum

import numpy as np

from adaptnet.data import Encoder, Input
from adaptnet.data.encoder_fitting import is_pixel_data
from adaptnet.errors import format_list

# A value is far if it exceeds the training range by a margin, in widths of that range. New rows
# overshoot a long tail by more, so the margin grows with the fraction of the range that lies on
# that side of the column's typical value.
_SIDE_FRACTIONS, _MARGINS = (0.125, 0.25, 0.5, 1.0), (0.25, 0.5, 0.5, 2.0)
_ROUNDING_TOLERANCE = 1e-6  # relative to a constant column's value
_MAX_LISTED_COLUMNS, _MAX_LISTED_LINES = 5, 10
# A file has too many pooled cells if they exceed this multiple of the expected count, and by this
# many standard deviations.
_POOLED_EXCESS_RATIO, _POOLED_EXCESS_Z = 1.5, 4


class Novelty(IntEnum):
    NONE = 0
    FAR = 1
    UNSEEN = 2
    MISSING = 3
    RARE_OR_UNSEEN = 4  # The encoder pools rare levels, and has not stored which.


_SUMMARIES = {
    Novelty.FAR: "are far outside the training range, so their predictions are unreliable",
    Novelty.UNSEEN: "have a category that training never saw",
    Novelty.MISSING: "lack a value that training always had, which is imputed",
    Novelty.RARE_OR_UNSEEN: "have a category that training rarely or never saw",
}
_CELL_NOTES = {
    Novelty.FAR: "is far outside the training range",
    Novelty.UNSEEN: "is an unseen category",
    Novelty.MISSING: "is missing",
    Novelty.RARE_OR_UNSEEN: "is a rare or unseen category",
}


class NoveltyDetector:
    """Takes (N, inputs) `values` from `Encoder.read_values`."""

    def __init__(self, encoder: Encoder) -> None:
        self.inputs = inputs = encoder.inputs
        self._is_raw = bool(encoder.input_format)
        # NaN for a category, which makes every comparison false.
        low, high = np.array([(item.low, item.high) for item in inputs], float).T
        typical = np.array([item.fill[0] if item.fill else np.nan for item in inputs])
        if is_pixel_data(inputs):  # A rarely lit pixel can take any value that the others do.
            low, high = np.full_like(low, low.min()), np.full_like(high, high.max())
        width = (high - low).clip(np.where(high > low, 0, _ROUNDING_TOLERANCE * abs(high) + 1e-30))
        fractions = np.stack([typical - low, high - typical]) / width
        self._margins = width * np.interp(fractions, _SIDE_FRACTIONS, _MARGINS)
        self._low, self._high = low, high
        self._limits = low - self._margins[0], high + self._margins[1]
        self._unseen_codes = np.array(
            [len(c.levels) if c.kind == "category" else np.nan for c in encoder.source_columns]
        )
        is_unknown = [item.other and not item.pooled_levels for item in inputs]
        self._unseen_kinds = np.where(is_unknown, Novelty.RARE_OR_UNSEEN, Novelty.UNSEEN)
        self._lacks_missing_indicator = np.array([not item.flagged for item in inputs])

    def classify_cells(self, values: np.ndarray) -> np.ndarray:
        """Return each cell's `Novelty`. A raw value reaches the module as it is, and has none."""
        if self._is_raw:
            return np.zeros(values.shape, np.int8)
        kinds = ((values < self._limits[0]) | (values > self._limits[1])).view(np.int8)
        if (is_unseen := values == self._unseen_codes).any():
            np.copyto(kinds, self._unseen_kinds, "unsafe", where=is_unseen)
        if not (is_finite := np.isfinite(values)).all():
            missing_kinds = Novelty.MISSING * self._lacks_missing_indicator
            np.copyto(kinds, missing_kinds, "unsafe", where=~is_finite)
        return kinds

    def compute_distances(self, values: np.ndarray) -> np.ndarray:
        """Return each row's largest distance from the training range. Above 1, it is far."""
        with np.errstate(over="ignore"):
            below, above = self._low - values, values - self._high
            distances = np.maximum(below / self._margins[0], above / self._margins[1])
        return np.fmax.reduce(np.where(np.isfinite(values), distances, 0), axis=1, initial=0)

    def format_row_notes(self, values: np.ndarray) -> np.ndarray:
        """Return a text for each row that names its novel cells. It is empty for most rows."""
        kinds, notes = self.classify_cells(values), np.full(len(values), "", object)
        for row in np.flatnonzero(kinds.any(axis=1)):
            notes[row] = "; ".join(
                f"{self.inputs[column].name} {_CELL_NOTES[kinds[row, column]]}"
                for column in np.flatnonzero(kinds[row])
            )
        return notes


class NoveltyReport:
    """Counts the novel cells of consecutive blocks of rows, and keeps the first of each column."""

    def __init__(self, detector: NoveltyDetector, location_unit: str = "row") -> None:
        self._detector, self._location_unit = detector, location_unit
        self.row_count = 0
        self._row_counts = np.zeros(len(Novelty), int)
        self._cell_counts = np.zeros((len(Novelty), len(detector.inputs)), int)
        self._examples: dict[tuple[int, int], list[tuple[int, float]]] = defaultdict(list)

    def add_rows(self, values: np.ndarray, line_numbers: np.ndarray) -> None:
        self.row_count += len(values)
        if not (kinds := self._detector.classify_cells(values)).any():
            return
        for kind in _SUMMARIES:
            mask = kinds == kind
            counts = mask.sum(axis=0)
            for column in np.flatnonzero(counts * (self._cell_counts[kind] < _MAX_LISTED_LINES)):
                rows = np.flatnonzero(mask[:, column])[:_MAX_LISTED_LINES]
                examples = zip(line_numbers[rows], values[rows, column], strict=True)
                self._examples[kind, int(column)] += examples
            self._row_counts[kind] += np.count_nonzero(mask.any(axis=1))
            self._cell_counts[kind] += counts

    def format_warnings(self) -> list[str]:
        warnings = []
        for kind, summary in _SUMMARIES.items():
            if not self._row_counts[kind]:
                continue
            counts = self._cell_counts[kind]
            columns = [int(i) for i in np.argsort(-counts, kind="stable") if counts[i]]
            if kind == Novelty.RARE_OR_UNSEEN and not any(map(self._has_pooled_excess, columns)):
                continue
            parts = [self._format_column(kind, column) for column in columns[:_MAX_LISTED_COLUMNS]]
            if len(columns) > _MAX_LISTED_COLUMNS or counts.max() > _MAX_LISTED_LINES:
                totals = [f"{self._detector.inputs[i].name}: {counts[i]:,}" for i in columns]
                summary += f" ({format_list(totals, _MAX_LISTED_COLUMNS)}). The first are"
            rows = f"{self._row_counts[kind]:,} of {self.row_count:,} rows"
            warnings.append(f"{rows} {summary}: {'; '.join(parts)}")
        return warnings

    def _has_pooled_excess(self, column: int) -> bool:
        expected = self._detector.inputs[column].fill[-1] * self.row_count
        limit = _POOLED_EXCESS_RATIO * expected + _POOLED_EXCESS_Z * max(expected, 0) ** 0.5
        return bool(self._cell_counts[Novelty.RARE_OR_UNSEEN, column] > limit)

    def _format_column(self, kind: Novelty, column: int) -> str:
        item, examples = self._detector.inputs[column], self._examples[kind, column]
        cells = []
        for line_number, value in examples[:_MAX_LISTED_LINES]:
            suffix = f" ({_format_value(item, value)})" if kind == Novelty.FAR else ""
            cells.append(f"{self._location_unit} {line_number}{suffix}")
        text = f"{item.name} in {', '.join(cells)}"
        if kind == Novelty.FAR and item.low is not None and item.high is not None:
            low, high = _format_value(item, item.low), _format_value(item, item.high)
            text += f", where training had {low} to {high}"
        return text


def _format_value(item: Input, value: float) -> str:
    if item.kind == "date" and abs(value) < 2**62:
        return np.datetime_as_string(np.datetime64(int(value), "s"), unit="auto")
    return f"{value:.8g}"
