"""Scales a finalist's training length by where its validation score peaked in earlier rounds."""

import statistics
from collections.abc import Sequence

import numpy as np

from adaptnet.inference.model import load_run
from adaptnet.sweeps.job_results import JobResult
from adaptnet.training.monitor import Monitor

# Fractions of the training. After a late peak, the recipe was probably still improving.
_LATE_PEAK_FRACTION, _EARLY_PEAK_FRACTION = 0.75, 0.3
_EXTENSION_FACTOR, _REDUCTION_FACTOR = 2.6, 0.5
_KEEP_LAST_EXTENSION_FACTOR = 1.7  # Lower, since no earlier epoch is kept if the network overfits.


def compute_length_factor(results: Sequence[JobResult], keep_last: bool) -> float:
    """Return the factor on a recipe's epochs, given its `results` on earlier folds."""
    if keep_last:
        return _compute_keep_last_factor(results)
    peak = statistics.fmean(r.metrics["best_epoch"] / r.metrics["epochs"] for r in results)
    if peak > _LATE_PEAK_FRACTION:
        return _EXTENSION_FACTOR
    return 1.0 if peak > _EARLY_PEAK_FRACTION else _REDUCTION_FACTOR


def _compute_keep_last_factor(results: Sequence[JobResult]) -> float:
    """End training at the peak of the mean validation curve, since the last epoch is kept."""
    keep = results[0].job.config.trainer.keep
    if keep == "last":
        return _KEEP_LAST_EXTENSION_FACTOR
    monitor = Monitor(**results[0].metrics.get("monitor", {"metric": "loss", "mode": "min"}))
    monitor = Monitor("accuracy", "max") if keep == "accuracy" else monitor
    histories = [load_run(result.job.run_directory).history() for result in results]
    lrs, curves = max((history["lr"] for history in histories), key=len), []
    for history in histories:
        costs = [monitor.to_cost(score) for score in history[f"{monitor.metric}/val"]]
        curves.append(np.pad(costs, (0, len(lrs) - len(costs)), mode="edge"))
    peak = int(np.mean(curves, axis=0).argmin()) + 1
    if peak > _LATE_PEAK_FRACTION * len(lrs):
        return _KEEP_LAST_EXTENSION_FACTOR
    # A shorter run compresses its schedule, so match the cumulative learning rate at the peak.
    return float(lrs[:peak].sum() / lrs.sum()) if lrs[:peak].any() else 1.0
