"""An ensemble's linear member, and the slopes with which the ensemble extrapolates.

Shapes: N rows, D encoded inputs, K outputs.
"""

import json
import math
from dataclasses import replace

import numpy as np
import torch

from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.config import ModelConfig, TrainerConfig, to_primitives
from adaptnet.data import Dataset
from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import sample_indices
from adaptnet.inference.linear import compute_max_rows, fit_ridge
from adaptnet.inference.linear_baseline import LinearBaseline
from adaptnet.inference.saved_network import Checkpoint
from adaptnet.models.extrapolation import LinearExtrapolation
from adaptnet.models.input_transform import compute_knots
from adaptnet.storage.job import Job

# With this many rows for each input, more would lower the error by under half a percent.
_ROWS_PER_INPUT, _BASE_ROW_BUDGET = 100, 5000
_MAX_MULTIPLICATIONS, _MAX_LOGITS = 1e10, 100_000  # in one fit
_HINGE_QUANTILES = np.array([0.1, 0.25])  # from each end of a continuous input's range
_MAX_HINGE_NUMERIC_INPUTS, _MAX_HINGE_TOTAL_INPUTS = 20, 200
_MIN_HINGE_IMPROVEMENT = 0.03  # of the squared error, more than noise usually gives
_LOG_OFFSET = 0.1  # relative to the mean, so that the log of a zero target is finite


def create_linear_job(tune_job: Job) -> Job:
    """Return a job whose settings describe the linear member."""
    trainer = TrainerConfig(dtype=tune_job.config.trainer.dtype, class_weight=None)
    settings = {key: value for key, value in tune_job.settings.items() if key != "tune"}
    settings["model"] = to_primitives(ModelConfig(name="linear", depth=0))
    settings["trainer"] = to_primitives(trainer)
    settings["optimizer"] = {}
    job = tune_job.replace_settings(settings, overridden_keys=())
    return replace(job, overrides=[], explicit_keys=[])


class LinearMember:
    """Ridge or logistic regression on the training rows of a fold, or on all rows of a tune."""

    def __init__(self, dataset: EncodedDataset, tune_job: Job) -> None:
        self._dataset, self._tune_job, encoder = dataset, tune_job, dataset.encoder
        self._max_rows = _compute_row_budget(encoder.feature_count, encoder.output_count)
        weighted = _apply_class_weights(dataset, tune_job.config.trainer)
        fitted = LinearBaseline(weighted, self._max_rows).linear_model
        self._coefficients = fitted.coefficients / encoder.target_scale
        self._intercept = (fitted.intercept - encoder.target_center) / encoder.target_scale

    def build_checkpoint(self) -> Checkpoint:
        """Build the `best.pt` of a linear model."""
        arrays = {"0.weight": np.ascontiguousarray(self._coefficients.T), "0.bias": self._intercept}
        dataset, dtype = self._dataset, self._dataset.dtype
        return {
            "config": json.dumps(to_primitives(create_linear_job(self._tune_job).config)),
            "encoder": dataset.encoder_json,
            "knots": compute_knots(dataset.source_dataset.train.x, bin_count=0),
            "epoch": 1,
            "state_dict": {key: torch.from_numpy(array).to(dtype) for key, array in arrays.items()},
        }

    def fit_extrapolation(self) -> LinearExtrapolation:
        """Fit the slopes outside the training range, under the link of the tune's loss."""
        dataset = self._dataset.get_job_variant(self._tune_job.config)
        is_continuous = dataset.encoder.continuous
        unbounded = torch.tensor([[-math.inf], [math.inf]])
        ends = dataset.knots[[0, -1]].double().where(torch.from_numpy(is_continuous), unbounded)
        slopes = np.stack([self._coefficients] * 2)
        if dataset.task.is_regression:
            train = dataset.source_dataset.train
            rows = sample_indices(len(train), min(self._max_rows, _BASE_ROW_BUDGET))
            x, y = train.x[rows].astype(np.float64), train.y[rows].astype(np.float64)
            y = np.log(y + _LOG_OFFSET) if dataset.task.head == "log" else y
            slopes = _fit_boundary_slopes(x, y, select_weights(train.weight, rows), is_continuous)
        return LinearExtrapolation(ends, torch.from_numpy(slopes)).to(dataset.dtype)


def _apply_class_weights(encoded: EncodedDataset, trainer: TrainerConfig) -> Dataset:
    dataset, class_weights = encoded.source_dataset, encoded.compute_class_weights(trainer)
    if class_weights is None:
        return dataset
    weight = class_weights.numpy()[dataset.train.y]
    if dataset.train.weight is not None:
        weight = weight * dataset.train.weight
    return replace(dataset, train=replace(dataset.train, weight=weight))


def _compute_row_budget(input_count: int, output_count: int) -> int:
    max_rows = max(_BASE_ROW_BUDGET, min(_ROWS_PER_INPUT * input_count, _MAX_LOGITS / output_count))
    return int(min(max_rows, compute_max_rows(_MAX_MULTIPLICATIONS, input_count)))


def _fit_boundary_slopes(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray | None, is_continuous: np.ndarray
) -> np.ndarray:
    """Return the (2, D, K) slopes at the lower and upper end of each input's range.

    Hinge features let them differ from the overall slope, as for a trend that has accelerated.
    """
    scale = np.where(is_continuous & (x.std(axis=0) > 0), x.std(axis=0), 1)
    x, numeric = x / scale, x[:, is_continuous] / scale[is_continuous]
    linear, linear_loo = fit_ridge(x, y, weight)
    slopes, input_count = np.stack([linear.coefficients] * 2), x.shape[1]
    if numeric.shape[1] <= _MAX_HINGE_NUMERIC_INPUTS and input_count <= _MAX_HINGE_TOTAL_INPUTS:
        lows, highs = (np.quantile(numeric, q, 0) for q in (_HINGE_QUANTILES, 1 - _HINGE_QUANTILES))
        hinges = [np.minimum(numeric - low, 0) for low in lows]
        hinges += [np.maximum(numeric - high, 0) for high in highs]
        hinged, hinged_loo = fit_ridge(np.hstack([x, *hinges]), y, weight)
        errors = [np.average((y - loo) ** 2, 0, weight).sum() for loo in (linear_loo, hinged_loo)]
        if errors[1] < (1 - _MIN_HINGE_IMPROVEMENT) * errors[0]:
            slopes[:], changes = np.split(hinged.coefficients, [input_count])
            slopes[:, is_continuous] += changes.reshape(2, len(lows), -1, y.shape[1]).sum(axis=1)
    return slopes / scale[:, None]
