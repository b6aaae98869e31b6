"""Estimates the error on new entities, such as countries, for a model that validated on known ones.

The served model has trained on every entity. Its config is therefore trained again in memory,
without some entities, and predicts their rows as it would predict unseen values.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adaptnet.backends import devices
from adaptnet.data import DataSource, Encoder
from adaptnet.data.grouping.entities import EntityColumn
from adaptnet.data.row_selection import select_rows
from adaptnet.data_warnings import suppress_data_warnings
from adaptnet.errors import UserError
from adaptnet.inference.held_out import HeldOutPredictions
from adaptnet.inference.linear_baseline import LinearBaseline
from adaptnet.inference.verdict import NewEntityPredictions
from adaptnet.storage.job import Job
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.job_training import train_in_memory
from adaptnet.sweeps.reporter import Reporter

_FOLD_COUNT = 5
# Folds are trained until they have held out this many entities, or have covered this many rows.
_SUFFICIENT_ENTITY_COUNT, _MAX_TOTAL_ROW_COUNT = 80, 50_000


def predict_new_entities(
    members: Sequence[tuple[Job, float]],
    datasets: DatasetCache,
    reporter: Reporter,
    max_fold_count: int = _FOLD_COUNT,
) -> NewEntityPredictions | None:
    """Return None unless the data has a `recurring_column`.

    Args:
        members: The jobs of the served model, each with its weight in an ensemble. Any
            remaining weight is that of a linear model.
        datasets: Supplies their rows.
        reporter: Announces the training.
        max_fold_count: A limit on the number of times that each job is trained again.
    """
    job = members[0][0]
    dataset = datasets[job].source_dataset
    if dataset.recurring_column is None or not (len(dataset.val) or len(dataset.test)):
        return None
    source = datasets.read_source(job)
    rows = select_rows(source, job.config.data, [])
    entity = rows.row_groups.recurring_entity
    assert entity is not None
    fold_indices = _assign_entity_folds(entity, job.config.data.split_seed)
    fold_count = min(
        max_fold_count,
        math.ceil(_FOLD_COUNT * _SUFFICIENT_ENTITY_COUNT / entity.entity_count),
        math.ceil(_MAX_TOTAL_ROW_COUNT / len(rows.usable)),
    )
    reporter.report_message(
        f"Training again without some values of {entity.name!r}, to score new ones"
    )
    members = [(_build_fold_job(job, entity), weight) for job, weight in members]
    folds = []
    for is_held_out in (fold_indices == index for index in range(fold_count)):
        known, held_out = rows.usable[~is_held_out], rows.usable[is_held_out]
        fold_source = replace(source.select_rows(known), test=source.main[held_out], task=rows.task)
        groups = entity.groups[is_held_out]
        try:
            folds.append(_predict_test_rows(members, fold_source, groups, dataset.encoder))
        except UserError:  # For example, only the held-out entities have some class.
            continue
    return NewEntityPredictions(entity.name, folds)


def _build_fold_job(job: Job, entity: EntityColumn) -> Job:
    """Return `job` for fewer entities, without callbacks, which would report it as the job."""
    values: dict[str, Any] = {"trainer.callbacks": []}
    max_levels = job.config.data.max_levels
    if entity.entity_count > max_levels and not job.config.model.init_from:
        # An unseen level is encoded like the pooled ones, so the same fraction must be pooled.
        values["data.max_levels"] = max(2, max_levels * (_FOLD_COUNT - 1) // _FOLD_COUNT)
    return replace(job.replace_values(values), data_fingerprint=None)


def _assign_entity_folds(entity: EntityColumn, seed: int) -> np.ndarray:
    """Return each row's fold. Every fold has equally many entities."""
    entity_indices = np.unique(entity.groups, return_inverse=True)[1]
    ranks = np.random.default_rng(seed).permutation(entity.entity_count)
    return ranks[entity_indices] % _FOLD_COUNT


@suppress_data_warnings()
def _predict_test_rows(
    members: Sequence[tuple[Job, float]], source: DataSource, groups: np.ndarray, served: Encoder
) -> HeldOutPredictions:
    """Train `members` on `source`, and average their predictions. `groups` label `source.test`."""
    datasets, predictions = DatasetCache(lambda _: source), []
    for job, _ in members:
        encoded = datasets[job]
        dataset = encoded.source_dataset
        if dataset.encoder.classes != served.classes or not len(dataset.test):
            raise UserError("The known entities lack a class.")
        model = train_in_memory(job.config, dataset, encoded.pretrained)
        test = replace(dataset.test, groups=groups[dataset.test.row_indices - len(source.main)])
        with devices.configure_compute_thread(1):
            model.calibrate(dataset)
            predictions.append(model.predict_held_out(dataset, test))
    first, weights = predictions[0], [weight for _, weight in members]
    mean = np.tensordot(weights, [fold.predicted for fold in predictions], axes=1)
    if not math.isclose(sum(weights), 1):
        mean += (1 - sum(weights)) * LinearBaseline(first.dataset).predict(first.x)
    return replace(first, predicted=mean)
