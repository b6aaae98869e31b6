"""Greedy ensemble selection and temperature scaling, on held-out predictions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from adaptnet.models.tasks import TASKS_BY_HEAD, Task

Criterion = Callable[[Tensor, Tensor, Tensor | None], float]  # of outputs, `y` and `weight`

_GREEDY_ITERATIONS = 16
# Fine steps around 1, and coarse ones for overconfident networks.
_TEMPERATURE_GRID = [*(2 ** (step / 16) for step in range(-12, 13)), 2.0, 2.8, 4.0, 5.6, 8.0]
_TEMPERATURE_PENALTY = 5.0  # times log(temperature)², added to the summed loss
# Regularized networks shrink a regression's outputs by a few percent, which a temperature undoes.
_REGRESSION_TEMPERATURE_GRID = [2 ** (step / 128) for step in range(-16, 9)]
_REGRESSION_TEMPERATURE_STD = 0.05  # of the normal prior on its logarithm
_PARTITION_COUNT = 16  # of the rows, to estimate the standard error of a gain
_MAX_SELECTION_VALUES = 200_000  # rows × outputs; more would cost time and change nothing


@dataclass(frozen=True)
class EnsembleSelector:
    """The outputs of several recipes for the same held-out rows."""

    outputs: Tensor  # (recipes, N, K)
    y: Tensor  # (N, K), or (N, 1) class indices
    head: str
    criterion: Criterion
    weight: Tensor | None = None  # (N, 1)
    linear_index: int | None = None  # of the linear member among the recipes
    monitor: Criterion | None = None  # replaces `criterion` for selecting recipes
    can_scale_regression: bool = False  # whether a regression gets a temperature too

    @staticmethod
    def concatenate(selectors: Sequence["EnsembleSelector"]) -> "EnsembleSelector":
        outputs = torch.cat([fold.outputs for fold in selectors], dim=1)
        y = torch.cat([fold.y for fold in selectors])
        stride = 1 + outputs[0].numel() // _MAX_SELECTION_VALUES
        weights = [fold.weight for fold in selectors if fold.weight is not None]
        weight = torch.cat(weights)[::stride] if weights else None
        return replace(selectors[0], outputs=outputs[:, ::stride], y=y[::stride], weight=weight)

    @property
    def task(self) -> type[Task]:
        return TASKS_BY_HEAD[self.head]

    def compute_loss(self, outputs: Tensor) -> float:
        return self.criterion(outputs, self.y, self.weight)

    def compute_cost(self, outputs: Tensor) -> float:
        return (self.monitor or self.criterion)(outputs, self.y, self.weight)

    def _count_greedy_selections(self) -> Tensor:
        """Select recipes greedily with replacement, and return how often each was selected."""
        counts = torch.zeros(len(self.outputs), dtype=torch.float64)
        aggregate = self.task.aggregate_outputs
        ensemble = self.outputs[0]  # It has a weight of 0 in the first iteration.
        for size in range(_GREEDY_ITERATIONS):
            weights = counts.new_tensor([size, 1]) / (size + 1)
            candidates = [aggregate(torch.stack([ensemble, z]), weights) for z in self.outputs]
            costs = [self.compute_cost(outputs) for outputs in candidates]
            best = costs.index(min(costs))
            counts[best] += 1
            ensemble = candidates[best]
        return counts

    def rank_recipes(self) -> list[int]:
        """Sort the recipes' indices by descending ensemble weight, then by individual cost."""
        counts = self._count_greedy_selections().tolist()
        costs = [self.compute_cost(outputs) for outputs in self.outputs]
        return sorted(range(len(counts)), key=lambda index: (-counts[index], costs[index]))

    def fit_weights_and_temperature(self) -> tuple[Tensor, float]:
        """Return each recipe's weight, and the temperature that calibrates the outputs."""
        weights, linear = self._count_greedy_selections() / _GREEDY_ITERATIONS, self.linear_index
        if linear is not None and not self._is_significantly_better(weights, self.outputs[linear]):
            weights /= 2  # The networks' gain may be noise, so shrink toward the linear member.
            weights[linear] += 1 / 2
        return weights, self._fit_temperature(self.task.aggregate_outputs(self.outputs, weights))

    def _fit_temperature(self, outputs: Tensor) -> float:
        grid, penalty = _TEMPERATURE_GRID, _TEMPERATURE_PENALTY
        if self.task.is_regression:
            if self.head != "linear" or not self.can_scale_regression:
                return 1.0
            grid = _REGRESSION_TEMPERATURE_GRID
            penalty = abs(self.compute_loss(outputs)) / _REGRESSION_TEMPERATURE_STD**2

        def compute_penalized_loss(temperature: float) -> float:
            loss = self.compute_loss(outputs / temperature)
            return loss + penalty * math.log(temperature) ** 2 / len(self.y)

        return min(grid, key=compute_penalized_loss)

    def _is_significantly_better(self, weights: Tensor, baseline: Tensor) -> bool:
        """Return whether the gain over the `baseline` outputs exceeds its standard error."""
        ensemble = self.task.aggregate_outputs(self.outputs, weights)
        partition_count, gains = min(_PARTITION_COUNT, len(self.y)), []
        for offset in range(partition_count):
            rows = slice(offset, None, partition_count)
            y, weight = self.y[rows], None if self.weight is None else self.weight[rows]
            baseline_loss, loss = (self.criterion(z[rows], y, weight) for z in (baseline, ensemble))
            gains.append((baseline_loss - loss) * float(1 if weight is None else weight.sum()))
        return not np.mean(gains) <= np.std(gains) / math.sqrt(max(1, partition_count - 1))


def compute_out_of_fold_outputs(
    folds: Sequence[EnsembleSelector], scored_indices: Sequence[int]
) -> list[Tensor]:
    """Return the outputs of each scored fold, from an ensemble that is fitted without it."""
    outputs = []
    for index in scored_indices:
        others = EnsembleSelector.concatenate([*folds[:index], *folds[index + 1 :]])
        weights, temperature = others.fit_weights_and_temperature()
        outputs.append(others.task.aggregate_outputs(folds[index].outputs, weights) / temperature)
    return outputs
