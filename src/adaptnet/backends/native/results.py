"""The sums that an evaluation records, and their conversion to a job's history."""

import numpy as np
from torch import Tensor

from adaptnet.backends.native.job_functions import count_scores
from adaptnet.backends.scoring import finalize_scores
from adaptnet.backends.spec.metric_tracking import ScoreFunction
from adaptnet.backends.spec.training_spec import TrainingSpec

# An evaluation's results are the epoch's last squared gradient norm, the sums over its steps of the
# loss and of each other term, and the validation sums.
SQUARED_NORM_INDEX, LOSS_INDEX = 0, 1


def get_result_slices(spec: TrainingSpec) -> tuple[slice, slice]:
    """Return the positions of the training sums, and of the validation sums, which are last."""
    start = LOSS_INDEX + 1 + len(spec.traits.term_names)
    return slice(LOSS_INDEX, start), slice(start, start + count_scores(spec))


def compute_metrics(
    spec: TrainingSpec, sums: np.ndarray, row_count: int | np.ndarray
) -> list[np.ndarray]:
    """Convert (..., scores) `sums` to the value of each metric but the custom ones."""
    means = list(np.moveaxis(sums, -1, 0) / row_count)
    if count := len(spec.built_in_metric_names):
        built_in = slice(start := bool(spec.criterion.objective), start + count)
        means[built_in] = finalize_scores(spec.task, means[built_in])
    return means


def count_epoch_examples(spec: TrainingSpec, initial_step: int, step_count: int) -> int:
    """Count the examples in the epoch that `step_count` steps end, from `initial_step` on."""
    epoch_start = (step_count - 1) // spec.steps_per_epoch * spec.steps_per_epoch
    return spec.count_examples(range(max(initial_step - epoch_start, 0), step_count - epoch_start))


def build_history(
    spec: TrainingSpec,
    results: np.ndarray,
    rates: np.ndarray,
    example_count: int | np.ndarray,
    validation_row_count: int | np.ndarray,
) -> np.ndarray:
    """Convert (..., results) `results` to history rows, without custom and tracked metrics."""
    training, validation = get_result_slices(spec)
    loss, *terms = np.moveaxis(results[..., training], -1, 0) / example_count
    columns = [loss, rates, np.sqrt(results[..., SQUARED_NORM_INDEX])]
    if spec.has_validation:
        columns += compute_metrics(spec, results[..., validation], validation_row_count)
    return np.stack(columns + terms, axis=-1)


def insert_extra_columns(
    spec: TrainingSpec, row: list[float], weights: Tensor, score: ScoreFunction
) -> None:
    """Complete a row of `build_history` with the custom and the tracked metrics of `weights`."""
    extra = (
        spec.custom_metrics.evaluate_weights(spec, weights, "val") if spec.has_validation else []
    )
    position = len(row) - len(spec.traits.term_names)
    row[position:position] = extra + spec.metric_tracker.compute_row(weights, score)
