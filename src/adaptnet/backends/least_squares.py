"""The closed-form solution of a linear regression, as a session of one epoch."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch

from adaptnet.backends.protocol import EpochResult, Session, SplitScores
from adaptnet.backends.spec.metric_tracking import ScoreFunction
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.models.mlp import MLP

# Directions this much weaker than the strongest are rounding error: the columns are collinear.
COLLINEARITY_RCOND = 1e-12


class LeastSquaresSession(Session):
    @abstractmethod
    def _create_score_function(self, spec: TrainingSpec) -> ScoreFunction:
        """Return a function that is valid until the next call."""

    def run_steps(self, max_evaluation_count: int) -> list[EpochResult]:
        index = self.next_index
        spec, state = self.specs[index], self.states[index]
        solution = torch.from_numpy(solve_least_squares(spec))
        cast(MLP, spec.network).split_by_layer(state.weights)[0].copy_(solution.flatten())
        state.best_weights.copy_(state.weights)
        score = self._create_score_function(spec)
        scores = score(state.weights, ["train", "val"] if spec.has_validation else ["train"])
        row = [scores["train"][0], 0.0, 0.0, *scores.get("val", [])]
        row += spec.metric_tracker.compute_row(state.weights, score)
        return [EpochResult(index, 1, [row])]

    def store_best_weights(self, row_indices: Mapping[int, int]) -> None:
        """Keep the solution that `run_steps` stored, to which `optimizer.ema` does not apply."""

    def evaluate_best_weights(self, indices: Sequence[int]) -> list[SplitScores]:
        pairs = ((self.specs[index], self.states[index].best_weights) for index in indices)
        return [
            self._create_score_function(spec)(weights, list(spec.dataset.splits))
            for spec, weights in pairs
        ]


def solve_least_squares(spec: TrainingSpec) -> np.ndarray:
    """Return the (inputs + 1, outputs) weights. For collinear columns, those of minimum norm."""
    split = spec.dataset.splits["train"]
    x, y = split.x.numpy(), split.y.numpy()
    if split.weight is not None:
        weight_roots = split.weight.sqrt().numpy()
        x, y = x * weight_roots, y * weight_roots
    if decay := spec.config.optimizer.weight_decay:
        # Gradient descent with this decay minimizes mean squared error + decay / 2 · ‖w‖².
        x = np.vstack([x, np.sqrt(decay * y.size / 2) * np.eye(x.shape[1])])
        y = np.vstack([y, np.zeros((x.shape[1], y.shape[1]))])
    norms = np.linalg.norm(x, axis=0)
    norms[norms == 0] = 1
    return np.linalg.lstsq(x / norms, y, rcond=COLLINEARITY_RCOND)[0] / norms[:, None]
