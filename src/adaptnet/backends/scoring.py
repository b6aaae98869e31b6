"""The built-in scores of every backend: a term for each example, and their finalized means."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.models.losses import CustomLoss, get_default_loss
from adaptnet.models.metrics import finalize_metrics
from adaptnet.models.tasks import Task


def create_metric_constants(specs: Sequence[TrainingSpec]) -> dict[str, Tensor]:
    """Return the members' (M, K, 1) target scales and output bounds, and any class weights."""
    columns = {
        "scales": [spec.dataset.encoder.target_scale for spec in specs],
        "low": [spec.task.output_bounds[0] for spec in specs],
        "high": [spec.task.output_bounds[1] for spec in specs],
    }
    constants = {
        name: torch.from_numpy(np.stack(rows)[..., None]) for name, rows in columns.items()
    }
    if weights := [spec.class_weights for spec in specs if spec.class_weights is not None]:
        constants["class weights"] = torch.stack(weights)[:, None]
    return constants


def finalize_scores(task: Task, means: Any) -> list[Any]:
    """Convert the terms' `means`, a (scores, ...) tensor or array, to the loss and the metrics."""
    loss, *metric_means = means
    metrics = finalize_metrics(dict(zip(task.metric_names, metric_means, strict=True)))
    return [loss, *metrics.values()]


class BuiltInMetrics:
    """Computes the `built_in_metric_names` of M members that have the same task and loss."""

    def __init__(self, specs: Sequence[TrainingSpec], device: torch.device) -> None:
        self._task, self._loss, self._dtype = specs[0].task, specs[0].loss, specs[0].dataset.dtype
        self.constants = {key: x.to(device) for key, x in create_metric_constants(specs).items()}

    def compute_terms(self, z: Tensor, y: Tensor) -> list[Tensor]:
        """Return the (M, K or 1, N) terms of the loss and of each metric, as in `compute_sums`."""
        task, constants = self._task, self.constants
        y = (y if task.head == "softmax" else y.double()).expand(len(z), -1, -1)
        z = task.clamp_outputs(z, constants["low"], constants["high"])
        losses = self._compute_losses(z, y)
        cross_entropy = losses if self._loss == get_default_loss(task.head) else None
        terms = task.compute_metric_terms(z, y, constants["scales"], cross_entropy)
        if "class weights" in constants:
            losses = losses * constants["class weights"].gather(2, y.long())
        return [term.double() for term in (losses, *terms.values())]

    def compute_sums(self, z: Tensor, y: Tensor, row_weights: Tensor | None = None) -> Tensor:
        """Return the (M, scores) weighted sums of the terms.

        Args:
            z: The (M, K, N) outputs.
            y: The ([M,] K or 1, N) targets.
            row_weights: The (M, N) weights. A row of weight 0 adds 0, even if it is not finite.
        """
        stacked = torch.stack(torch.broadcast_tensors(*self.compute_terms(z, y)), 1)
        if row_weights is not None:
            row_weights = row_weights[:, None, None]
            stacked = (stacked * row_weights).where(row_weights > 0, 0)
        return stacked.flatten(2).sum(2) / stacked.shape[2]

    def compute_means(self, sums: Tensor, row_count: int | Tensor) -> Tensor:
        """Convert the result of `compute_sums` to (M, scores) values."""
        return torch.stack(finalize_scores(self._task, (sums / row_count).T), dim=1)

    def _compute_losses(self, z: Tensor, y: Tensor) -> Tensor:
        """Return the (M, K or 1, N) losses."""
        is_softmax = self._task.head == "softmax"
        if not isinstance(self._loss, CustomLoss):
            return self._loss(z, y[:, 0] if is_softmax else y)
        outputs = z.mT.to(self._dtype, copy=True)
        targets = y[:, 0].clone() if is_softmax else y.mT.to(self._dtype, copy=True)
        losses = [self._loss(*pair).detach() for pair in zip(outputs, targets, strict=True)]
        return torch.stack(losses).reshape(len(z), z.shape[2], -1).mean(2)[:, None]
