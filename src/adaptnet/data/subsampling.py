"""Subsamples the training rows (`data.train_rows`) and corrupts labels (`data.label_noise`).

Both are nested: a larger value includes the rows of a smaller one, and a row has the same label
in every subset. A sweep over either option therefore varies only the amount.
"""

import numpy as np

from adaptnet.config import DataConfig
from adaptnet.data.source import DataSource
from adaptnet.data.splits import shuffle_stratified
from adaptnet.errors import UserError

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_NOISE_STREAM = 2  # an RNG stream, independent of those in `splits`


def select_training_rows(
    source: DataSource, rows: np.ndarray, classes: np.ndarray, config: DataConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return the subset of `rows` to train on, and its (rows, K) targets."""
    y = source.main.y[rows]
    if not config.train_rows and not config.label_noise:
        return rows, y
    labels = np.searchsorted(classes, y[:, 0]) if len(classes) else None
    if labels is not None and config.label_noise:
        y = classes[_add_label_noise(labels, len(classes), config), None]
    count = config.train_rows or len(rows)
    if count > len(rows):
        raise UserError(
            f"data.train_rows={count} is more than the {len(rows):,} training rows that the split "
            "leaves. Lower it, or hold out fewer rows."
        )
    if count == len(rows):
        return rows, y
    if config.split == "time":
        times = rows if source.split_values is None else source.split_values[rows]
        subset = np.sort(np.argsort(times, kind="stable")[-count:])
    else:
        subset = np.sort(shuffle_stratified(len(rows), labels, config)[:count])
    return rows[subset], y[subset]


def _add_label_noise(labels: np.ndarray, class_count: int, config: DataConfig) -> np.ndarray:
    """Change a fraction `data.label_noise` of the class indices to another class at random."""
    rng = np.random.default_rng([config.split_seed, _NOISE_STREAM])
    shifts = rng.integers(1, class_count, len(labels))
    # A low-discrepancy sequence, so that every subset gets about the same fraction of noise.
    priority = (rng.random() + _GOLDEN_RATIO * np.arange(len(labels))) % 1
    order = shuffle_stratified(len(labels), labels, config)[np.argsort(priority)]
    corrupted = order[: round(config.label_noise * len(labels))]
    noisy = labels.copy()
    noisy[corrupted] = (labels[corrupted] + shifts[corrupted]) % class_count
    return noisy
