"""The linear baseline that a network on tabular data is compared with."""

import numpy as np
import torch

from adaptnet.data import Dataset
from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import sample_indices
from adaptnet.inference.held_out import decode_targets
from adaptnet.inference.linear import LinearModel, compute_max_rows, fit_logistic, fit_ridge
from adaptnet.models.tasks import create_task

# The budgets grow with the table, as the cost of training does.
_BASE_ROW_BUDGET, _ROW_BUDGET_FRACTION = 5000, 0.02
_BASE_MULTIPLICATIONS, _MULTIPLICATIONS_PER_CELL = 5e7, 20
_MAX_LOGITS, _MIN_ROWS = 50_000, 200


class LinearBaseline:
    """Ridge or logistic regression on up to `max_rows` training rows.

    The default `max_rows` keeps its cost a small fraction of training a network.
    """

    def __init__(self, dataset: Dataset, max_rows: int | None = None) -> None:
        train, encoder = dataset.train, dataset.encoder
        self._task = task = create_task(encoder)
        row_budget = _compute_row_budget(len(train), encoder.feature_count, task.output_count)
        rows = sample_indices(len(train), max_rows or row_budget)
        x, y = train.x[rows].astype(np.float64), decode_targets(task, train.y[rows])
        weight = select_weights(train.weight, rows)
        # Standardize, so that the effect of the penalty does not depend on `data.scaling`.
        scale = x.std(axis=0)
        scale[~encoder.continuous | (scale == 0)] = 1
        x /= scale
        if task.is_regression:
            fitted, _ = fit_ridge(x, y, weight)
        elif task.head == "softmax":
            fitted = fit_logistic(x, y == np.arange(task.output_count), weight, softmax=True)
        else:
            fitted = fit_logistic(x, y, weight)
        self.linear_model = LinearModel(fitted.coefficients / scale[:, None], fitted.intercept)
        self.row_count = len(rows)

    def predict(self, encoded: np.ndarray) -> np.ndarray:
        """Return (N, K) values in the targets' units, or probabilities, as `Model.decode` does."""
        outputs = self.linear_model(encoded)
        if self._task.is_regression:
            return outputs
        return self._task.decode(torch.from_numpy(outputs)).numpy()


def _compute_row_budget(row_count: int, column_count: int, output_count: int) -> int:
    budget = max(_BASE_MULTIPLICATIONS, _MULTIPLICATIONS_PER_CELL * row_count * column_count)
    base_rows = min(_BASE_ROW_BUDGET, _MAX_LOGITS / output_count)
    max_rows = max(base_rows, _ROW_BUDGET_FRACTION * row_count)
    return int(max(_MIN_ROWS, min(max_rows, compute_max_rows(budget, column_count))))
