"""Tasks: how a network's outputs are decoded, scored and averaged in an ensemble.

Shapes: M members, N examples, K outputs. `outputs` are (N, K), as a module returns them. `z` is
(M, K, N), as a pack returns them.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adaptnet.data import Encoder
from adaptnet.data.source import Label
from adaptnet.models import metrics
from adaptnet.models.losses import sigmoid_cross_entropy

Head = Literal["linear", "log", "sigmoid", "softmax"]
TargetScaling = Tensor  # (4, K): the targets' center and scale, and their min and max prediction


class Task(ABC):
    head: ClassVar[Head]  # how a loss interprets the outputs
    metric_names: ClassVar[tuple[str, ...]] = ("accuracy", "log_loss")
    error_metric: ClassVar[str] = "log_loss"  # used to compare models; lower is better
    is_regression: ClassVar[bool] = False  # Every other task decodes to probabilities.
    has_classes: ClassVar[bool] = False  # whether each row belongs to exactly one class

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.output_count = encoder.output_count
        center, scale = encoder.target_center, encoder.target_scale
        self.prediction_bounds = bounds = _get_target_bounds(encoder)  # (2, K), in original units
        self.output_bounds = (bounds - center) / scale
        self.scaling: TargetScaling = torch.from_numpy(np.vstack([center, scale, bounds]))

    @property
    def probability_labels(self) -> tuple[Label, ...]:
        """The label of each decoded column. Empty for regression."""
        return ()

    @abstractmethod
    def decode(self, outputs: Tensor, scaling: TargetScaling | None = None) -> Tensor:
        """Return values in the original units, or a probability for each of `probability_labels`.

        `scaling` replaces `self.scaling`, for a caller that keeps a copy on its device.
        """

    def decode_targets(self, y: Tensor, scaling: TargetScaling | None = None) -> Tensor:
        """Convert targets to their original units. Class indices and 0/1 labels are unchanged."""
        return y

    @abstractmethod
    def select_target(self, decoded: np.ndarray, target_index: int) -> np.ndarray:
        """Return the predictions for one target: (N,) values, or (N, classes) probabilities."""

    def get_baseline_prediction(self) -> np.ndarray:
        """Return the decoded row of a constant model: the training mean or class frequencies."""
        return np.array(self.encoder.class_shares)

    @abstractmethod
    def compute_metric_terms(
        self, z: Tensor, y: Tensor, target_scale: Tensor, cross_entropy: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return each metric's (M, K or 1, N) terms, without synchronizing with a GPU.

        Args:
            y: ([M,] K, N) targets, or ([M,] 1, N) class indices under a softmax head.
            target_scale: (M, K, 1).
            cross_entropy: The unweighted terms, if the caller has already computed them.
        """

    def clamp_outputs(self, z: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Apply the prediction bounds before scoring, as `decode` does."""
        return z

    def compute_metrics(self, z: Tensor, y: Tensor, target_scale: Tensor) -> dict[str, Tensor]:
        """Return each metric as (M,) float64. The arguments are as in `compute_metric_terms`."""
        low, high = torch.from_numpy(self.output_bounds).to(z.device)[:, :, None]
        terms = self.compute_metric_terms(self.clamp_outputs(z, low, high), y, target_scale)
        means = {name: term.double().mean((1, 2)) for name, term in terms.items()}
        return metrics.finalize_metrics(means)

    def compute_error(self, outputs: Tensor, y: Tensor, target_scale: Tensor) -> Tensor:
        """Return the (M,) `error_metric` of (M, N, K) outputs and (N, K or 1) targets."""
        return self.compute_metrics(outputs.mT, y.T, target_scale)[self.error_metric]

    @staticmethod
    @abstractmethod
    def aggregate_outputs(outputs: Tensor, weights: Tensor) -> Tensor:
        """Reduce (M, N, K) outputs to (N, K), by the weighted mean value or probability."""


class Regression(Task):
    """An output for each target, which is standardized."""

    head: ClassVar[Head] = "linear"
    metric_names = ("rmse", "mae")
    error_metric = "rmse"
    is_regression = True

    def decode(self, outputs: Tensor, scaling: TargetScaling | None = None) -> Tensor:
        scaling = self.scaling.to(outputs) if scaling is None else scaling
        values = self.decode_targets(outputs, scaling)
        if not self.encoder.target_bounds:
            return values
        return self.clamp_outputs(values, scaling[2], scaling[3])

    def decode_targets(self, y: Tensor, scaling: TargetScaling | None = None) -> Tensor:
        scaling = self.scaling.to(y) if scaling is None else scaling
        return y * scaling[1] + scaling[0]

    def clamp_outputs(self, z: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return clamp_values(z, low, high)

    def select_target(self, decoded: np.ndarray, target_index: int) -> np.ndarray:
        return decoded[:, target_index]

    def get_baseline_prediction(self) -> np.ndarray:
        return np.array(self.encoder.target_mean or self.encoder.target_center)

    def compute_metric_terms(
        self, z: Tensor, y: Tensor, target_scale: Tensor, cross_entropy: Tensor | None = None
    ) -> dict[str, Tensor]:
        return metrics.compute_regression_terms((z - y.double()) * target_scale)

    @staticmethod
    def aggregate_outputs(outputs: Tensor, weights: Tensor) -> Tensor:
        return (outputs * weights[:, None, None]).sum(0)


class LogLinkRegression(Regression):
    """Each output is the log of a target's mean, as a multiple of its mean in training."""

    head = "log"

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.output_bounds = np.log(self.output_bounds)

    def decode(self, outputs: Tensor, scaling: TargetScaling | None = None) -> Tensor:
        return super().decode(outputs.exp(), scaling)

    def get_baseline_prediction(self) -> np.ndarray:
        return np.array(self.encoder.target_mean or self.encoder.target_scale)

    def compute_metric_terms(
        self, z: Tensor, y: Tensor, target_scale: Tensor, cross_entropy: Tensor | None = None
    ) -> dict[str, Tensor]:
        return super().compute_metric_terms(z.double().exp(), y, target_scale)

    @staticmethod
    def aggregate_outputs(outputs: Tensor, weights: Tensor) -> Tensor:
        return _log_mean_exp(outputs, weights)


class _SigmoidTask(Task):
    """Each output is the logit of a binary label."""

    head = "sigmoid"

    def compute_metric_terms(
        self, z: Tensor, y: Tensor, target_scale: Tensor, cross_entropy: Tensor | None = None
    ) -> dict[str, Tensor]:
        y = y.double()
        if cross_entropy is None:
            cross_entropy = sigmoid_cross_entropy(z, y)
        return metrics.compute_classification_terms((z > 0) == y, cross_entropy)

    @staticmethod
    def aggregate_outputs(outputs: Tensor, weights: Tensor) -> Tensor:
        log_positive, log_negative = -functional.softplus(-outputs), -functional.softplus(outputs)
        return _log_mean_exp(log_positive, weights) - _log_mean_exp(log_negative, weights)


class Multilabel(_SigmoidTask):
    """An output for each label, any number of which may be positive."""

    @property
    def probability_labels(self) -> tuple[Label, ...]:
        return self.encoder.target_names

    def decode(self, outputs: Tensor, scaling: TargetScaling | None = None) -> Tensor:
        return outputs.sigmoid()

    def select_target(self, decoded: np.ndarray, target_index: int) -> np.ndarray:
        return np.stack([1 - decoded[:, target_index], decoded[:, target_index]], axis=1)


class _Classification(Task):
    has_classes = True

    @property
    def probability_labels(self) -> tuple[Label, ...]:
        return self.encoder.classes

    def select_target(self, decoded: np.ndarray, target_index: int) -> np.ndarray:
        return decoded


class Binary(_Classification, _SigmoidTask):
    """One output, for the second of two classes. It decodes to the probabilities of both."""

    def decode(self, outputs: Tensor, scaling: TargetScaling | None = None) -> Tensor:
        return torch.cat([torch.zeros_like(outputs), outputs], dim=-1).softmax(-1)


class Multiclass(_Classification):
    """A logit for each of three or more classes."""

    head = "softmax"

    def decode(self, outputs: Tensor, scaling: TargetScaling | None = None) -> Tensor:
        return outputs.softmax(-1)

    def compute_metric_terms(
        self, z: Tensor, y: Tensor, target_scale: Tensor, cross_entropy: Tensor | None = None
    ) -> dict[str, Tensor]:
        y = y.expand(len(z), -1, -1)
        if cross_entropy is None:
            cross_entropy = _softmax_cross_entropy(z, y, dim=1)
        return metrics.compute_classification_terms(metrics.is_predicted_class(z, y), cross_entropy)

    def compute_error(self, outputs: Tensor, y: Tensor, target_scale: Tensor) -> Tensor:
        """Skip a transposed copy and the accuracy, which are costly with many classes."""
        y = y.expand(len(outputs), -1, -1)
        terms = _softmax_cross_entropy(outputs, y, dim=2).double()
        return terms.clamp(max=metrics.MAX_LOG_LOSS).mean((1, 2))

    @staticmethod
    def aggregate_outputs(outputs: Tensor, weights: Tensor) -> Tensor:
        return _log_mean_exp(outputs.log_softmax(-1), weights)


# Tasks with the same head are scored and aggregated identically.
TASKS_BY_HEAD: dict[str, type[Task]] = {
    task.head: task for task in (Regression, LogLinkRegression, _SigmoidTask, Multiclass)
}


def create_task(encoder: Encoder) -> Task:
    if encoder.task == "regression":
        return LogLinkRegression(encoder) if encoder.link == "log" else Regression(encoder)
    if encoder.task == "multilabel":
        return Multilabel(encoder)
    return Binary(encoder) if encoder.output_count == 1 else Multiclass(encoder)


def clamp_values(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clamp with operations that every backend and exporter supports. NaN propagates."""
    return torch.where(values < low, low, torch.where(values > high, high, values))


def _get_target_bounds(encoder: Encoder) -> np.ndarray:
    pairs = encoder.target_bounds or [(None, None)] * len(encoder.target_scale)
    bounds = np.array(pairs, np.float64).T  # with NaN for None
    return np.where(np.isnan(bounds), [[-np.inf], [np.inf]], bounds)


def _softmax_cross_entropy(logits: Tensor, y: Tensor, dim: int) -> Tensor:
    return -logits.log_softmax(dim).gather(dim, y)


def _log_mean_exp(log_probabilities: Tensor, weights: Tensor) -> Tensor:
    """Return the log of the members' weighted mean probability, without underflow."""
    return torch.logsumexp(log_probabilities + weights.log()[:, None, None], dim=0)
