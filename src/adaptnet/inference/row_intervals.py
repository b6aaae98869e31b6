"""Computes each new row's prediction interval, and widens or omits it where the row is novel.

The calibration holds for rows that resemble the validation rows, and for no others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from adaptnet.data import Input
from adaptnet.data.source import sample_indices
from adaptnet.inference.intervals import BoundsFunction
from adaptnet.inference.novelty import Novelty, NoveltyDetector
from adaptnet.models.tasks import Task

_MAX_WIDTH_FACTOR = 4.0  # at the distance from the training range where a row becomes far
_SUBSTITUTE_NUMBER_COUNT = 5
_MAX_UNKNOWN_CELLS = 8  # in a row that gets an interval


@dataclass(frozen=True, eq=False)
class RowIntervals:
    task: Task
    level: float
    compute_calibrated_bounds: BoundsFunction
    novelty: NoveltyDetector
    predict_values: Callable[[np.ndarray], np.ndarray]  # from `Encoder.read_values` to decoded

    def compute_bounds(
        self, values: np.ndarray, decoded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, K) lower and upper bounds, which are NaN for a row without an interval."""
        task, distances = self.task, self.novelty.compute_distances(values)[:, None]
        factors = np.where(
            distances > 1, np.nan, 1 + (_MAX_WIDTH_FACTOR - 1) * distances.clip(0, 1)
        )
        unscaled, spread = (
            task.encoder.encode_unscaled(values),
            self._compute_spread(values, decoded),
        )
        low, high = self.compute_calibrated_bounds(unscaled, decoded, factors, spread)
        lower_bound, upper_bound = task.prediction_bounds
        if task.head == "log":  # The predicted mean is positive, but a target may be 0.
            lower_bound = np.zeros_like(lower_bound)
        # The mean of several folds' models may lie just outside this model's bounds.
        low = np.maximum(low, np.minimum(lower_bound, decoded))
        return low, np.minimum(high, np.maximum(upper_bound, decoded))

    def _compute_spread(self, values: np.ndarray, decoded: np.ndarray) -> np.ndarray:
        """Return (2, N, K): how far known values of the unknown cells lower and raise `decoded`."""
        kinds, spread = self.novelty.classify_cells(values), np.zeros((2, *decoded.shape))
        is_unknown = (kinds == Novelty.UNSEEN) | (kinds == Novelty.MISSING)
        has_too_many = is_unknown.sum(axis=1) > _MAX_UNKNOWN_CELLS
        spread[:, has_too_many], is_unknown[has_too_many] = np.nan, False
        # A new level's effect lies among those of k known ones with probability (k - 1) / (k + 1).
        level_count = math.ceil((1 + self.level) / (1 - self.level) - 1e-9)
        for column in np.flatnonzero(is_unknown.any(axis=0)):
            item, rows = self.novelty.inputs[column], np.flatnonzero(is_unknown[:, column])
            changed = values[rows].astype(np.float64)
            lowest = highest = imputed = self.predict_values(changed)
            for substitute in _select_substitutes(item, level_count):
                changed[:, column] = substitute
                predicted = self.predict_values(changed)
                lowest, highest = np.minimum(lowest, predicted), np.maximum(highest, predicted)
            spread[:, rows] += imputed - lowest, highest - imputed
            if len(item.levels) < level_count:
                spread[:, kinds[:, column] == Novelty.UNSEEN] = np.nan
        return spread


def _select_substitutes(item: Input, level_count: int) -> np.ndarray:
    if item.low is None or item.high is None:
        return sample_indices(len(item.levels), level_count)
    return np.linspace(
        item.low, item.high, 2 if item.kind == "boolean" else _SUBSTITUTE_NUMBER_COUNT
    )
