"""Target encoding: a feature holds each level's effect on an output, in the training rows.

A training row gets the effects of the other folds, so that its own target is not among its inputs.
Shapes: N training rows, L levels, K outputs.
"""

from dataclasses import replace

import numpy as np

from adaptnet.data.encoder import Encoder, Input
from adaptnet.data.grouping.duplicates import find_duplicate_groups
from adaptnet.data.row_selection import RowSelection
from adaptnet.data.sample_weights import select_weights
from adaptnet.data.source import DataSource
from adaptnet.data.task_inference import get_class_labels

_FOLD_COUNT, _MAX_OUTPUT_COUNT = 10, 16
_MIN_PRIOR_WEIGHT, _MAX_PRIOR_WEIGHT = 0.01, 100.0  # in rows


def add_level_effects(
    encoder: Encoder, source: DataSource, rows: RowSelection, columns: list[int], max_levels: int
) -> Encoder:
    """Insert the effect features of each category that has more than `max_levels` levels."""
    if not any(_has_excess_levels(item, max_levels) for item in encoder.inputs):
        return encoder
    estimator = _EffectEstimator(source, rows, columns)
    inputs: list[Input] = []
    indices: list[int] = []  # of the design matrix columns before which effects are inserted
    for item, column_index in zip(encoder.inputs, columns, strict=True):
        shifted = replace(item, start=item.start + len(indices))
        if _has_excess_levels(item, max_levels):
            shifted, _ = estimator.fit_column(shifted, column_index)
            indices += [item.effect_span.start] * len(shifted.effect_names)
        inputs.append(shifted)
    return replace(
        encoder,
        inputs=tuple(inputs),
        center=np.insert(encoder.center, indices, 0),
        scale=np.insert(encoder.scale, indices, 1),
        continuous=np.insert(encoder.continuous, indices, True),
    )


def write_out_of_fold_effects(
    design: np.ndarray, encoder: Encoder, source: DataSource, rows: RowSelection, columns: list[int]
) -> None:
    """Overwrite the effect features in `design`, the design matrix of the training rows."""
    if not any(item.effect_names for item in encoder.inputs):
        return
    estimator = _EffectEstimator(source, rows, columns)
    for item, column_index in zip(encoder.inputs, columns, strict=True):
        if item.effect_names:
            refitted, features = estimator.fit_column(item, column_index)
            if refitted == item:  # Otherwise model.init_from fitted them on other rows.
                design[:, item.effect_span] = features


def _has_excess_levels(item: Input, max_levels: int) -> bool:
    return len(item.levels) + len(item.pooled_levels) > max_levels


class _EffectEstimator:
    """Fits the level effects of a source's columns. It uses only the training rows' targets."""

    def __init__(self, source: DataSource, rows: RowSelection, columns: list[int]) -> None:
        self._source, self._training_rows = source, rows.train
        self.output_names, y = _select_outputs(source, rows)
        weight = select_weights(source.main.weight, rows.train)
        weight = np.ones(len(y)) if weight is None else weight
        copies = find_duplicate_groups(source.main, rows.train, columns, rows.task != "regression")
        copies = np.arange(len(y)) if copies is None else copies
        # Like a row's weight, its copies are no additional evidence about its level.
        self._weight = weight * (len(np.unique(copies)) / weight.sum())
        groups = _get_split_groups(source, rows)
        labels, units = np.unique(copies if groups is None else groups, return_inverse=True)
        self._folds = np.random.default_rng(0).permutation(len(labels))[units] % _FOLD_COUNT
        self._residuals = y - np.average(y, axis=0, weights=self._weight)
        self._residuals /= _replace_zeros(np.abs(self._residuals).max(axis=0))

    def fit_column(self, item: Input, column_index: int) -> tuple[Input, np.ndarray]:
        """Return `item` with its level effects, and the (N, K) out-of-fold features."""
        source_levels = self._source.columns[column_index].levels
        codes = self._source.main.x[self._training_rows, column_index]
        is_present = np.isfinite(codes)
        # A missing value is an extra level with no weight, so its effect is 0.
        codes = np.where(is_present, codes, len(source_levels)).astype(np.intp)
        weight, shape = self._weight * is_present, (len(source_levels) + 1, _FOLD_COUNT)
        cells = codes * _FOLD_COUNT + self._folds

        def sum_by_level_and_fold(values: np.ndarray) -> np.ndarray:
            return np.bincount(cells, weight * values, shape[0] * shape[1]).reshape(shape)

        fold_counts = sum_by_level_and_fold(np.ones(len(codes)))
        counts, effects, features = fold_counts.sum(axis=1), [], []
        other_counts = counts[codes] - fold_counts.ravel()[cells]
        for residual in self._residuals.T:
            fold_sums = sum_by_level_and_fold(residual)
            sums = fold_sums.sum(axis=1)
            prior_weight = _estimate_prior_weight(counts, sums, weight @ residual**2)
            effect = sums / (counts + prior_weight)
            feature = (sums[codes] - fold_sums.ravel()[cells]) / (other_counts + prior_weight)
            # A tune's members share one encoder, so the scale must not depend on the shrinkage.
            scale = _replace_zeros(np.sqrt(counts @ effect**2 / self._weight.sum()))
            effects.append(effect / scale)
            features.append(feature / scale)

        code_by_level = {level: code for code, level in enumerate(source_levels)}
        order = [code_by_level.get(level, -1) for level in item.levels + item.pooled_levels]
        stored = tuple(np.stack(effects, axis=1)[order].round(5).ravel().tolist())
        return replace(item, effect_names=self.output_names, effects=stored), np.stack(features, 1)


def _get_split_groups(source: DataSource, rows: RowSelection) -> np.ndarray | None:
    """Return a label for each training row, equal for rows that must share a split."""
    if (groups := rows.row_groups.groups) is not None:
        return groups[np.searchsorted(rows.usable, rows.train)]
    return None if source.split_values is None else source.split_values[rows.train]


def _select_outputs(source: DataSource, rows: RowSelection) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the names and the (N, K) values of the targets, or of the class indicators."""
    y = rows.train_targets
    if rows.task != "classification":
        names = tuple(target.name for target in source.targets[:_MAX_OUTPUT_COUNT])
        return names, y[:, :_MAX_OUTPUT_COUNT]
    # As for the one-hot levels, every fold must select the same classes.
    classes = np.searchsorted(rows.classes, source.main.y[rows.non_test, 0])
    counts = np.bincount(classes, minlength=len(rows.classes))
    kept = np.sort(np.argsort(-counts, kind="stable")[:_MAX_OUTPUT_COUNT])
    kept = kept[1:] if len(rows.classes) == 2 else kept
    labels = get_class_labels(source.targets[0], rows.classes)
    names = tuple(f"{source.targets[0].name}={labels[index]}" for index in kept)
    return names, (y == rows.classes[kept]).astype(np.float64)


def _estimate_prior_weight(counts: np.ndarray, sums: np.ndarray, total_square: float) -> float:
    """Return the variance within the levels over that between them, by one-way ANOVA.

    A mean that is shrunk by this many rows at 0 is the best linear unbiased predictor.
    """
    counts, sums, row_count = counts[counts > 0], sums[counts > 0], counts.sum()
    if not 1 < len(counts) < row_count - 1:
        return _MAX_PRIOR_WEIGHT
    between_square = (sums**2 / counts).sum()
    within = (total_square - between_square) / (row_count - len(counts))
    excess = between_square - sums.sum() ** 2 / row_count - (len(counts) - 1) * within
    if excess <= 0:
        return _MAX_PRIOR_WEIGHT
    between = excess / (row_count - (counts**2).sum() / row_count)
    return float(np.clip(within / between, _MIN_PRIOR_WEIGHT, _MAX_PRIOR_WEIGHT))


def _replace_zeros(scale: np.ndarray) -> np.ndarray:
    return np.where(scale > 0, scale, 1.0)
