"""The verdict's most important columns: the mean change of a prediction when one is shuffled.

It needs no targets, so a few hundred rows suffice even for a rare class, and training rows are as
valid as held-out ones.
"""

import numpy as np

from adaptnet.data import Split
from adaptnet.inference.attribution import sum_by_column
from adaptnet.inference.forward import NotDifferentiableError
from adaptnet.inference.model import Model

# The predicted rows, over all columns, grow with the table as the cost of training does.
_BASE_PREDICTION_COUNT, _PREDICTIONS_PER_TRAINING_ROW = 1500, 0.05
_MIN_ROW_COUNT, _MAX_ROW_COUNT = 64, 1000
_MAX_SHUFFLED_COLUMNS, _SCREENED_COLUMN_COUNT = 24, 12


def compute_column_importance(model: Model, split: Split) -> dict[str, float]:
    """Return the mean absolute change by column name, in descending order.

    It is in the target's unit, in standard deviations of the predictions for several targets, or
    the probability that moves to another class. Of many columns, only the leading ones are listed.
    """
    inputs, task = model.encoder.inputs, model.task
    is_wide = len(inputs) > _MAX_SHUFFLED_COLUMNS
    budget = max(_BASE_PREDICTION_COUNT, _PREDICTIONS_PER_TRAINING_ROW * len(split))
    row_count = budget / (1 + (_SCREENED_COLUMN_COUNT if is_wide else len(inputs)))
    row_count = int(min(max(row_count, _MIN_ROW_COUNT), _MAX_ROW_COUNT, len(split)))
    rows = np.random.default_rng(0).choice(len(split), row_count, replace=False)
    x = split.x[rows].astype(np.float64)
    shuffled = np.roll(x, 1, axis=0)
    if is_wide:
        inputs = tuple(inputs[index] for index in _screen_columns(model, x, shuffled))

    changes = []
    with np.errstate(all="ignore"):
        predicted = model.decode(model.compute_outputs(x))
        for item in inputs:
            changed = x.copy()
            changed[:, item.span] = shuffled[:, item.span]
            changes.append(np.abs(model.decode(model.compute_outputs(changed)) - predicted).mean(0))
        means = np.array(changes)
        if task.is_regression and task.output_count > 1:
            means /= predicted.std(axis=0)
        means = np.nan_to_num(means, nan=0, posinf=0)
    totals = means.sum(axis=1) / 2 if task.has_classes else means.mean(axis=1)
    return {inputs[i].name: float(totals[i]) for i in np.argsort(-totals, kind="stable")}


def _screen_columns(model: Model, x: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
    """Return the indices of the columns with the largest first-order change of the outputs."""
    starts = np.array([item.start for item in model.encoder.inputs])
    # A random projection of the outputs needs one backward pass, whatever their number.
    projection = np.random.default_rng(0).choice([-1.0, 1.0], (len(x), model.task.output_count))
    try:
        with model.wrap_custom_code_errors():
            _, gradients = model.forward_pass.compute_gradients(
                x.astype(model.forward_pass.select_gradient_dtype(x)),
                lambda z, rows: (z * z.new_tensor(projection[rows])).sum(1, keepdim=True),
            )
    except NotDifferentiableError:
        return np.arange(len(starts))
    changes = np.abs(sum_by_column(gradients[:, 0] * (shuffled - x), starts)).mean(axis=0)
    leading = np.argsort(-changes, kind="stable")[:_SCREENED_COLUMN_COUNT]
    # In custom code, a column can act without a gradient, through a comparison or as an index.
    is_unmeasured = ~sum_by_column(gradients[:, 0] != 0, starts).any(axis=0)
    return np.union1d(leading, np.flatnonzero(is_unmeasured & bool(model.custom_code)))
