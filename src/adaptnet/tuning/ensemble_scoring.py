"""Scores an ensemble's outputs with the loss, the metrics and the monitor of training."""

import math

import torch
from torch import Tensor

from adaptnet.backends.scoring import BuiltInMetrics
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.inference.model import Model
from adaptnet.inference.scores import Scores
from adaptnet.training.monitor import resolve_monitor
from adaptnet.tuning.folds import select_targets

_MAX_SCORED_TRAINING_ROWS = 2000


class EnsembleScorer:
    """Takes (N, K) `outputs`, (N, K or 1) targets `y` and (N, 1) sample weights."""

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec, self._metrics = spec, BuiltInMetrics([spec], torch.device("cpu"))
        trainer, names = spec.config.trainer, spec.metric_names
        self._monitor = resolve_monitor(trainer, names, spec.custom_metrics, spec.dataset)

    def _compute_built_in(self, outputs: Tensor, y: Tensor, weight: Tensor | None) -> list[float]:
        row_weights, total = (None, len(y)) if weight is None else (weight.T, weight.sum())
        sums = self._metrics.compute_sums(outputs.T[None], y.T, row_weights)
        return self._metrics.compute_means(sums, total)[0].tolist()

    def compute_loss(self, outputs: Tensor, y: Tensor, weight: Tensor | None) -> float:
        """Return `trainer.loss`, with sample and class weights."""
        return self._compute_built_in(outputs, y, weight)[0]

    def compute_scores(self, outputs: Tensor, y: Tensor, weight: Tensor | None) -> Scores:
        """Return the built-in and custom metrics, as `metrics.json` holds them."""
        spec, values = self._spec, self._compute_built_in(outputs, y, weight)
        weight = None if weight is None else weight / weight.mean()
        values += spec.custom_metrics.compute_scores(spec.task, outputs, y, weight)
        pairs = zip((*spec.built_in_metric_names, *spec.custom_metrics.names), values, strict=True)
        return {name: value if math.isfinite(value) else None for name, value in pairs}

    def compute_cost(self, outputs: Tensor, y: Tensor, weight: Tensor | None) -> float:
        """Return `trainer.monitor`, by default the loss, signed so that lower is better."""
        if self._spec.config.trainer.monitor in ("auto", "loss"):
            return self.compute_loss(outputs, y, weight)
        scores = self.compute_scores(outputs, y, weight)
        scores[self._spec.loss_name] = scores["loss"]
        return self._monitor.to_cost(scores[self._monitor.metric])

    def score_split(self, model: Model, split_name: str) -> Scores:
        split = self._spec.dataset.splits[split_name]
        stride = 1 + len(split) // _MAX_SCORED_TRAINING_ROWS if split_name == "train" else 1
        outputs = model.compute_outputs(split.encoded_inputs[::stride, :-1].numpy())
        y, weight = select_targets(split, slice(None, None, stride))
        return self.compute_scores(torch.from_numpy(outputs), y, weight)
