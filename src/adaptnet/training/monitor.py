"""`trainer.monitor`: the validation metric by which epochs and jobs are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.spec.custom_metrics import CustomMetrics
from adaptnet.config import TrainerConfig
from adaptnet.errors import UserError, format_suggestion
from adaptnet.models.metrics import MAXIMIZED_METRICS

Mode = Literal["min", "max"]

_PROBE_ROW_COUNT = 512
_CONFIDENT_LOGIT = 4.0


@dataclass(frozen=True)
class Monitor:
    metric: str
    mode: Mode

    def to_cost(self, score: float | None) -> float:
        """Convert `score` so that lower is better. An undefined score is the worst."""
        if score is None or not math.isfinite(score):
            return math.inf
        return score if self.mode == "min" else -score


def resolve_monitor(
    config: TrainerConfig,
    metric_names: Sequence[str],
    custom_metrics: CustomMetrics,
    dataset: EncodedDataset,
) -> Monitor:
    """Return the metric that selects a job's best epoch."""
    if config.monitor == "auto":
        return Monitor("accuracy", "max") if config.keep == "accuracy" else Monitor("loss", "min")
    name = custom_metrics.names_by_path.get(config.monitor, config.monitor)
    if name not in metric_names:
        suggestion = format_suggestion(name, metric_names)
        raise UserError(
            f"trainer.monitor={name} is not a metric of this job. {suggestion} A custom metric "
            "must also be listed in trainer.metrics."
        )
    if config.monitor_mode != "auto":
        return Monitor(name, config.monitor_mode)
    if name not in custom_metrics.names:
        is_maximized = name in MAXIMIZED_METRICS or not {"acc", "accuracy"}.isdisjoint(
            name.lower().split("_")
        )
        return Monitor(name, "max" if is_maximized else "min")
    key = ("monitor_mode", config.metrics, name)
    mode = dataset.get_cached(key, lambda: _infer_mode(name, custom_metrics, dataset))
    return Monitor(name, mode)


def _infer_mode(name: str, custom_metrics: CustomMetrics, dataset: EncodedDataset) -> Mode:
    """Compare the metric of correct predictions with that of the same predictions, shuffled."""
    examples = dataset.splits["train"]
    rows = torch.from_numpy(np.random.default_rng(0).permutation(len(examples))[:_PROBE_ROW_COUNT])
    targets, weights = examples.y[rows], None if examples.weight is None else examples.weight[rows]
    outputs = _compute_correct_outputs(targets, dataset)
    index = custom_metrics.names.index(name)
    correct, shuffled = (
        custom_metrics.compute_scores(dataset.task, z, targets, weights)[index]
        for z in (outputs, outputs.roll(1, 0))
    )
    if math.isnan(correct - shuffled) or math.isclose(correct, shuffled, abs_tol=1e-9):
        raise UserError(
            f"Cannot infer whether trainer.monitor={name} should be minimized or maximized. Set "
            "trainer.monitor_mode=min or trainer.monitor_mode=max."
        )
    return "min" if correct < shuffled else "max"


def _compute_correct_outputs(targets: Tensor, dataset: EncodedDataset) -> Tensor:
    task = dataset.task
    if task.head == "softmax":
        return _CONFIDENT_LOGIT * functional.one_hot(targets[:, 0], task.output_count).double()
    if task.head == "sigmoid":
        return _CONFIDENT_LOGIT * (2 * targets - 1)
    return targets.clamp(min=1e-6).log() if task.head == "log" else targets
