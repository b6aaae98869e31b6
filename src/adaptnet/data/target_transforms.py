"""Target scaling, the bounds of regression predictions, and the log link."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from adaptnet.config import Config, DataConfig, Task, conditions
from adaptnet.data.dataset import Dataset, Split
from adaptnet.data.encoder import Bounds
from adaptnet.data.sample_weights import compute_weighted_mean_and_std
from adaptnet.errors import UserError

# A target that stays further from 0 gets no sign bound, since it may be trending towards 0.
_MAX_ZERO_DISTANCE_IN_STDS = 2.0
# The bound's distance from 0 is the smaller of these fractions of min(|y|) and of std(y).
_BOUND_FRACTION_OF_MINIMUM, _BOUND_FRACTION_OF_STD = 0.5, 0.01
# Under a log link, these keep a prediction finite and above 0.
_MIN_RATIO_TO_MEAN, _MAX_RATIO_TO_MEAN = math.exp(-40), math.exp(20)
# Under a log link, as a multiple of the largest training target. An outlying input would
# otherwise be exponentiated.
_MAX_EXTRAPOLATION_FACTOR = 10.0


def fit_targets(
    task: Task,
    y: np.ndarray,
    weight: np.ndarray | None,
    classes: np.ndarray,
    config: DataConfig,
    is_tabular: bool,
) -> dict[str, Any]:
    """Compute the target fields of an `Encoder` from the training targets `y` (rows, K)."""
    fitted: dict[str, Any] = {}
    center, scale = np.zeros(y.shape[1]), np.ones(y.shape[1])
    if task == "multilabel":
        fitted["class_shares"] = tuple(np.average(y, axis=0, weights=weight).tolist())
    elif task == "classification":
        totals = np.bincount(np.searchsorted(classes, y[:, 0]), weight, minlength=len(classes))
        fitted["class_shares"] = tuple((totals / totals.sum()).tolist())
    else:
        mean, std = compute_weighted_mean_and_std(y, weight, axis=0)
        std = np.where((np.ptp(y, axis=0) > 0) & (std > 0), std, 1.0)
        if is_tabular and config.keep_sign:
            bounds = tuple(map(_compute_sign_bounds, y.T, std))
            fitted["target_bounds"] = () if set(bounds) == {(None, None)} else bounds
        if config.should_scale_targets:
            center, scale = mean, std
        else:
            fitted["target_mean"] = tuple(mean.tolist())
    return fitted | {"target_center": center, "target_scale": scale}


def _compute_sign_bounds(y: np.ndarray, std: float) -> Bounds:
    """Bound the predictions of one target, if it has a single sign and comes near 0."""

    def compute_margin(distance: float) -> float | None:
        if not y.any() or not 0 <= distance <= _MAX_ZERO_DISTANCE_IN_STDS * std:
            return None
        return abs(float(min(_BOUND_FRACTION_OF_MINIMUM * distance, _BOUND_FRACTION_OF_STD * std)))

    above_zero, below_zero = compute_margin(y.min()), compute_margin(-y.max())
    return above_zero, None if below_zero is None else 0.0 - below_zero


def apply_link_and_bounds(dataset: Dataset, config: Config) -> Dataset:
    """Return `dataset` with the link and the bounds of one job. The inputs are not copied."""
    if config.trainer.has_log_link:
        return dataset if dataset.encoder.link == "log" else _apply_log_link(dataset, config)
    if not conditions.SIGN_CONSTRAINT.is_met(config) and dataset.encoder.target_bounds:
        return replace(dataset, encoder=replace(dataset.encoder, target_bounds=()))
    return dataset


def _apply_log_link(dataset: Dataset, config: Config) -> Dataset:
    """Divide each scaled target by its training mean, so that an output of 0 predicts the mean."""
    _validate_log_link_targets(dataset, config)
    encoder = dataset.encoder
    mean = unit = encoder.target_center
    if not config.data.should_scale_targets:
        mean, unit = np.array(encoder.target_mean), encoder.target_scale
    lows, highs = _MIN_RATIO_TO_MEAN * mean, _MAX_RATIO_TO_MEAN * mean
    if not config.model.is_linear:
        largest = _get_raw_targets(dataset.train).max(axis=0)
        highs = np.minimum(highs, _MAX_EXTRAPOLATION_FACTOR * largest)
    bounds = tuple(zip(lows.tolist(), highs.tolist(), strict=True))
    center = np.zeros_like(mean)
    encoder = replace(
        encoder, link="log", target_center=center, target_scale=unit, target_bounds=bounds
    )
    train, val, test = (
        replace(split, y=np.ascontiguousarray(_get_raw_targets(split) / unit, split.y.dtype))
        for split in (dataset.train, dataset.val, dataset.test)
    )
    return replace(dataset, encoder=encoder, train=train, val=val, test=test)


def _get_raw_targets(split: Split) -> np.ndarray:
    assert split.raw_targets is not None
    return split.raw_targets


def _validate_log_link_targets(dataset: Dataset, config: Config) -> None:
    encoder, trainer = dataset.encoder, config.trainer
    setting = f"trainer.loss={trainer.loss}"
    if encoder.task != "regression":
        raise UserError(
            f"{setting} is for counts and amounts, and the task is {encoder.task}. If the target "
            "is one, add data.task=regression. Otherwise remove the loss."
        )
    splits = (dataset.train, dataset.val, dataset.test)
    targets = np.concatenate([_get_raw_targets(split) for split in splits])
    rows = np.concatenate([split.row_indices for split in splits])

    def format_rows(is_invalid: np.ndarray) -> str:
        first = rows[is_invalid].min() + 1
        return f"in {is_invalid.sum():,} of {len(rows):,} rows, first in data row {first:,}"

    means = encoder.target_mean or encoder.target_center
    for name, y, mean in zip(encoder.target_names, targets.T, means, strict=True):
        if (y < 0).any():
            raise UserError(
                f"{setting} needs targets of 0 or more, but {name!r} is negative "
                f"{format_rows(y < 0)}. Correct or remove those rows, or use trainer.loss=mse."
            )
        if trainer.loss == "tweedie" and trainer.tweedie_power == 2 and (y == 0).any():
            raise UserError(
                f"trainer.tweedie_power=2 needs targets above 0, but {name!r} is 0 "
                f"{format_rows(y == 0)}. Use a power below 2, such as 1.5."
            )
        if mean == 0:
            raise UserError(
                f"{setting} needs a target above 0 in some training row, but {name!r} is 0 in all "
                "of them. Check data.target, or use trainer.loss=mse."
            )
