"""The verdict: a model's held-out scores, compared with a constant and a linear baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from adaptnet.config import Config
from adaptnet.data import Dataset
from adaptnet.data.diagnostics.leakage import DuplicateRowDetector
from adaptnet.data_warnings import emit_data_warnings
from adaptnet.errors import format_override
from adaptnet.inference.class_calibration import ClassCalibration
from adaptnet.inference.column_importance import compute_column_importance
from adaptnet.inference.decision import DecisionRule
from adaptnet.inference.held_out import HeldOutPredictions, concatenate_weights
from adaptnet.inference.linear_baseline import LinearBaseline
from adaptnet.inference.model import Model
from adaptnet.inference.scores import (
    SampleWeight,
    compute_class_scores,
    compute_confusion_matrix,
    compute_pooled_scores,
    compute_row_losses,
    get_metric_title,
)
from adaptnet.models.tasks import create_task
from adaptnet.storage.held_out_results import write_verdict_and_calibration
from adaptnet.storage.job import Job

Verdict = dict[str, Any]  # as in `verdict.json`

_CRITICAL_Z = 1.645  # one-sided, at a significance level of 5%
_MIN_GROUPS_FOR_Z_TEST = 5


@dataclass(frozen=True)
class NewEntityPredictions:
    """Predictions for the rows of entities that the predicting models were trained without."""

    column: str
    folds: Sequence[HeldOutPredictions]  # empty if no such model could be trained


def evaluate_and_calibrate(
    job: Job,
    model: Model,
    dataset: Dataset,
    val_folds: Sequence[HeldOutPredictions],
    split_dataset: Dataset,
    new_entities: NewEntityPredictions | None = None,
) -> Verdict:
    """Write a verdict, and the model's calibration. Return the verdict.

    Args:
        job: The job whose run directory receives the files.
        model: The model that `job` trained.
        dataset: Its data. The verdict uses any test rows, else `val_folds`, else training rows.
        val_folds: The uncalibrated validation predictions of each fold.
        split_dataset: The data to check for leakage. For a refit, that of one of its folds.
        new_entities: Scored beside the model, if its held-out rows are of known entities.
    """
    model.calibrate(dataset, val_folds)
    if len(dataset.test):
        split, folds = "test", [model.predict_held_out(dataset, dataset.test)]
    elif val_folds:
        split, folds = "val", [_calibrate_fold(model, fold) for fold in val_folds]
    else:
        split, folds = "train", [model.predict_held_out(dataset, dataset.train)]
    verdict = _compute_verdict(folds, split, job.config, model.create_decision_rule())
    if model.create_probability_map():
        verdict["calibrated_on"] = "val" if val_folds else "train"
    if dataset.is_tabular and len(model.encoder.inputs) > 1:
        verdict["importance"] = compute_column_importance(model, dataset.train)
    verdict["notes"] = collect_leakage_warnings(split_dataset)
    if new_entities:
        _add_new_entity_scores(verdict, new_entities, model)
    if leak := split_dataset.target_leak_warning:
        verdict["target_leak"] = leak
    emit_data_warnings(filter(None, [leak, *verdict["notes"]]))
    write_verdict(job, model, verdict)
    return verdict


def write_verdict(job: Job, model: Model, verdict: Verdict) -> None:
    """Write `verdict` and the calibration of `model` to the job's directory."""
    calibration, is_regression = model.calibration, model.task.is_regression
    arrays = vars(calibration) if calibration else None
    write_verdict_and_calibration(job.run_directory, model.epoch, verdict, arrays, is_regression)


def _add_new_entity_scores(
    verdict: Verdict, predictions: NewEntityPredictions, model: Model
) -> None:
    name, finding = predictions.column, "The error for new ones could not be estimated"
    if folds := predictions.folds:
        scored = _compute_verdict(folds, "test", model.config, model.create_decision_rule())
        entity_count = int(_get_group_indices(folds).max()) + 1
        verdict["new_entities"] = {"column": name, "entities": entity_count, **scored}
        metric = verdict["judged_by"]
        known, new = (result["scores"]["model"][metric] for result in (verdict, scored))
        if known is not None and new is not None:
            finding = (
                f"For new ones, {get_metric_title(metric)} is {new:.4g} instead of {known:.4g}"
            )
    verdict["notes"].append(
        f"the {'test' if verdict['split'] == 'test' else 'validation'} scores and any intervals "
        f"are for known values of {name!r}. {finding}. To train for new values, add "
        f"data.split=group {format_override('data.split_column', name)}"
    )


def _calibrate_fold(model: Model, fold: HeldOutPredictions) -> HeldOutPredictions:
    if not isinstance(calibration := model.calibration, ClassCalibration):
        return fold
    return replace(fold, predicted=calibration.calibrate_probabilities(model.task, fold.predicted))


def _compute_verdict(
    folds: Sequence[HeldOutPredictions], split: str, config: Config, rule: DecisionRule
) -> Verdict:
    """Compare `folds` with baselines that are fitted on each fold's training rows."""
    dataset = folds[0].dataset
    task = create_task(dataset.encoder)
    y, weight = np.concatenate([fold.y for fold in folds]), concatenate_weights(folds)
    predictions = {
        "model": np.concatenate([fold.predicted for fold in folds]),
        "constant": np.concatenate([_predict_constant(fold) for fold in folds]),
    }
    linear_row_count = None
    if dataset.is_tabular and not (config.is_closed_form and config.model.basis == "identity"):
        baselines = [LinearBaseline(fold.dataset) for fold in folds]
        pairs = zip(baselines, folds, strict=True)
        predictions["linear"] = np.concatenate([linear.predict(fold.x) for linear, fold in pairs])
        if baselines[0].row_count < len(dataset.train):
            linear_row_count = baselines[0].row_count

    scores, losses = {}, {}
    with np.errstate(all="ignore"):
        for name, decoded in predictions.items():
            predictor_rule = rule if name == "model" else replace(rule, offsets=None)
            scores[name] = compute_pooled_scores(predictor_rule, y, decoded, weight)
            losses[name] = compute_row_losses(task, y, decoded)
        model_loss = losses.pop("model")
        groups = _get_group_indices(folds)
        beats = {name: _run_z_test(losses[name] - model_loss, weight, groups) for name in losses}
    metric = task.error_metric
    if config.trainer.class_weight is not None:
        # Class weights shift the probabilities on purpose, which the log loss would penalize.
        aucs = {name: scores[name]["auc"] for name in scores}
        metric, model_auc, beats = "auc", aucs.pop("model"), {}
        for name, auc in aucs.items():
            if model_auc is not None and auc is not None:
                beats[name] = "yes" if model_auc > auc else "no"
    class_scores = {}
    if task.has_classes:
        predicted, classes = rule.predict_indices(predictions["model"])[:, 0], task.encoder.classes
        matrix = compute_confusion_matrix(y[:, 0], predicted, len(classes), weight)
        class_scores["per_class"] = compute_class_scores(matrix, classes)
    return {
        "split": split,
        "rows": len(y),
        "scores": scores,
        "judged_by": metric,
        "beats": {} if split == "train" else beats,
        "linear_rows": linear_row_count,
        **class_scores,
    }


def _predict_constant(fold: HeldOutPredictions) -> np.ndarray:
    constant = create_task(fold.dataset.encoder).get_baseline_prediction()
    return np.broadcast_to(constant, fold.predicted.shape)


def _get_group_indices(folds: Sequence[HeldOutPredictions]) -> np.ndarray:
    """Number the independent groups of rows from 0. Without groups, each row is its own."""
    labels = [fold.groups for fold in folds if fold.groups is not None]
    if len(labels) < len(folds):
        return np.arange(sum(len(fold.y) for fold in folds))
    return np.unique(np.concatenate(labels), return_inverse=True)[1]


def _run_z_test(gains: np.ndarray, weight: SampleWeight, groups: np.ndarray) -> str:
    """Z-test the rows' loss `gains`: "yes", "no", or "unclear" if positive but not significant.

    The standard error is clustered by `groups`, since the rows of a patient are not independent.
    """
    fractions = np.full(len(gains), 1 / len(gains)) if weight is None else weight / weight.sum()
    mean = fractions @ gains
    if not mean > 0:
        return "no"
    residuals = np.bincount(groups, fractions * (gains - mean))
    fractions = np.bincount(groups, fractions)
    if len(fractions) < _MIN_GROUPS_FOR_Z_TEST:
        return "unclear"
    standard_error = np.sqrt(residuals @ residuals / (1 - fractions @ fractions))
    return "yes" if mean > _CRITICAL_Z * standard_error else "unclear"


def collect_leakage_warnings(dataset: Dataset) -> list[str]:
    """Return each reason why the held-out scores of `dataset` may be optimistic, with its fix."""
    warnings = list(filter(None, (dataset.time_order_warning, dataset.pretraining_leak_warning)))
    if not dataset.is_tabular or not (len(dataset.val) or len(dataset.test)):
        return warnings
    detector, overlaps = DuplicateRowDetector(dataset.train.x, dataset.train.y), []
    for name, split in (("validation", dataset.val), ("test", dataset.test)):
        if len(split) and (fraction := detector.compute_duplicate_fraction(split.x, split.y)):
            overlaps.append(f"{fraction:.0%} of the {name} rows")
    if overlaps:
        warnings.append(
            f"{' and '.join(overlaps)} are duplicates of training rows, so their scores may be "
            "optimistic. To remove the copies, add data.drop_duplicates=true"
        )
    return warnings
