"""Explains each prediction as a baseline plus a contribution of each source column.

The contributions are computed for a score that is linear in a linear model: the network's output,
or the log-odds of a class. One factor for each row converts them to the prediction's unit.

Shapes: N rows, C source columns, K outputs, and T explained predictions for each row.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from adaptnet.data import Encoder
from adaptnet.data.source import iterate_blocks
from adaptnet.inference.attribution import (
    MAX_COALITION_COUNT,
    compute_shapley_values,
    integrate_gradients,
)
from adaptnet.inference.forward import ForwardPass, NotDifferentiableError
from adaptnet.models.tasks import Task

# A node takes one forward pass, and one backward pass for each explained prediction.
# A small model gets fewer, since it is nearly linear, and the arithmetic between passes dominates.
_WEIGHTS_PER_FEATURE, _PASS_COUNTS = (2, 8, 64), (4, 10, 18)
_MIN_NODE_COUNT = 2
_MIN_SCORE_CHANGE = 1e-7  # Below this, a derivative is more accurate than a difference quotient.
_FLOAT32_TOLERANCE = 1e-4  # of a score


def build_reference_row(encoder: Encoder, is_standardized: bool) -> np.ndarray:
    """Encode a row of training means and level frequencies, in which no value is missing."""
    if encoder.input_format:
        return np.array([item.fill[0] for item in encoder.inputs])
    reference = encoder.encode(np.full((1, len(encoder.inputs)), np.nan))[0]
    for item in encoder.inputs:
        if item.flagged:
            reference[item.span.stop - 1] = 0
            if is_standardized and item.kind != "category":  # Its `fill` is the median.
                reference[item.start] = 0
        reference[item.start + 1 : item.start + 1 + 2 * len(item.cycles)] = 0
    return reference


@dataclass(frozen=True, eq=False)
class Explainer:
    task: Task
    forward: ForwardPass
    calibrate_outputs: Callable[[Tensor], Tensor]
    reference: np.ndarray  # (D,), encoded
    has_custom_code: bool
    wrap_errors: Callable[[], AbstractContextManager[None]]

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([item.start for item in self.task.encoder.inputs])

    @cached_property
    def _reference_outputs(self) -> np.ndarray:
        return self._compute_outputs(self.reference[None])

    def _compute_outputs(self, x: np.ndarray) -> np.ndarray:
        self.forward(x, outputs := np.empty((len(x), self.task.output_count)))
        return outputs

    def explain_rows(self, values: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return (N, T, 1 + C): each prediction's baseline, and then its contributions.

        Args:
            values: The result of `Encoder.read_values`.
            classes: (N,) the class whose probability is explained. Other tasks ignore it.
        """
        encoder = self.task.encoder
        score_count = len(encoder.targets)
        result = np.empty((len(values), score_count, 1 + len(encoder.inputs)))
        with self.wrap_errors(), np.errstate(over="ignore", invalid="ignore"):
            for block in iterate_blocks(len(values), 8 * score_count * encoder.feature_count):
                x = np.ascontiguousarray(encoder.encode(values[block]))
                self._explain_block(x, torch.from_numpy(classes[block]), result[block])
        return result

    def _explain_block(self, x: np.ndarray, classes: Tensor, out: np.ndarray) -> None:
        pair = np.broadcast_arrays(self._reference_outputs, self._compute_outputs(x))
        outputs = torch.from_numpy(np.stack(pair, axis=1).reshape(2 * len(x), -1))
        paired_classes = classes.repeat_interleave(2)
        scores = self._compute_scores(outputs, paired_classes).numpy().reshape(len(x), 2, -1)
        decoded = self.task.decode(self.calibrate_outputs(outputs))
        if self.task.has_classes:
            decoded = decoded.gather(1, paired_classes[:, None])
        baseline, predicted = decoded.numpy().reshape(scores.shape).swapaxes(0, 1)
        change = scores[:, 1] - scores[:, 0]
        factor = self._compute_derivative(baseline)
        np.divide(predicted - baseline, change, factor, where=np.abs(change) > _MIN_SCORE_CHANGE)
        out[:, :, 0] = baseline
        out[:, :, 1:] = self._attribute_scores(x, classes, scores) * factor[:, :, None] + 0.0

    def _compute_scores(self, outputs: Tensor, classes: Tensor) -> Tensor:
        """Convert (N, K) `outputs` to (N, T) scores."""
        logits = self.calibrate_outputs(outputs)
        if not self.task.has_classes:
            return logits
        if self.task.head == "sigmoid":
            return logits * (2 * classes[:, None] - 1)
        others = logits.scatter(1, classes[:, None], -torch.inf)
        return logits.gather(1, classes[:, None]) - others.logsumexp(1, keepdim=True)

    def _compute_derivative(self, predicted: np.ndarray) -> np.ndarray:
        """Return the derivative of each prediction with respect to its score."""
        if not self.task.is_regression:
            return predicted * (1 - predicted)
        if self.task.head == "log":
            return predicted.copy()
        return np.tile(self.task.encoder.target_scale, (len(predicted), 1))

    def _attribute_scores(self, x: np.ndarray, classes: Tensor, ends: np.ndarray) -> np.ndarray:
        """Integrate gradients where Shapley values would take more passes."""
        column_count, passes_per_node = len(self._starts), 1 + ends.shape[2]
        weights_per_feature = self.forward.weight_count / x.shape[1]
        pass_count = int(np.interp(weights_per_feature, _WEIGHTS_PER_FEATURE, _PASS_COUNTS))
        node_count = max(_MIN_NODE_COUNT, pass_count // passes_per_node)
        if 2 * (column_count - 1) > max(MAX_COALITION_COUNT, node_count * passes_per_node):
            with suppress(NotDifferentiableError):
                return self._integrate_gradients(x, classes, ends, node_count)
        parts = []
        for rows in iterate_blocks(len(x), column_count * x.shape[1]):
            compute_scores = partial(self._score_points, classes=classes[rows])
            arguments = x[rows], self.reference, self._starts, ends[rows]
            parts.append(compute_shapley_values(compute_scores, *arguments))
        return np.concatenate(parts)

    def _score_points(self, points: np.ndarray, classes: Tensor) -> np.ndarray:
        """Return the (N, M, T) scores of (N, M, D) `points`."""
        outputs = torch.from_numpy(self._compute_outputs(points.reshape(-1, points.shape[2])))
        scores = self._compute_scores(outputs, classes.repeat_interleave(points.shape[1]))
        return scores.numpy().reshape(*points.shape[:2], scores.shape[1])

    def _integrate_gradients(
        self, x: np.ndarray, classes: Tensor, ends: np.ndarray, node_count: int
    ) -> np.ndarray:
        has_gradient = np.zeros(x.shape, bool)

        def compute_gradients(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            point_classes = classes.repeat_interleave(points.shape[1])
            scores, gradients = self.forward.compute_gradients(
                points.reshape(-1, x.shape[1]),
                lambda outputs, rows: self._compute_scores(outputs, point_classes[rows]),
            )
            shape = (*points.shape[:2], ends.shape[2])
            gradients = gradients.reshape(*shape, -1)
            if self.has_custom_code:
                has_gradient[:] |= gradients.any(axis=(1, 2))
            return scores.reshape(shape), gradients

        arguments = x, self.reference, self._starts, ends, node_count
        dtype = self.forward.select_gradient_dtype(x)
        contributions = integrate_gradients(compute_gradients, *arguments, dtype)
        if self.has_custom_code and not has_gradient.all():
            # A feature can act without a gradient, through a comparison or as an index.
            scores = self._score_points(np.where(has_gradient, x, self.reference)[:, None], classes)
            if not np.allclose(scores, ends[:, 1:], _FLOAT32_TOLERANCE, _FLOAT32_TOLERANCE):
                raise NotDifferentiableError
        return contributions
