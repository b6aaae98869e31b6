"""Scores several members' weights on one split, in evaluation mode."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from adaptnet.backends.batch_loss import BatchLoss, autocast
from adaptnet.backends.batched.modules import map_over_members
from adaptnet.backends.batched.stepper import EvaluationRows, PackStepper
from adaptnet.backends.device_tables import get_device_table
from adaptnet.backends.resource_estimates import CHUNK_ROWS, MAX_BUFFERED_OUTPUTS
from adaptnet.backends.scoring import BuiltInMetrics
from adaptnet.backends.spec.training_spec import TrainingSpec, group_consecutive
from adaptnet.data.source import iterate_blocks

_CHUNK_ALIGNMENT = 16  # A chunk's rows fill whole SIMD vectors.
_MAX_OBJECTIVE_ACTIVATIONS = 2**22  # over the members whose objective is computed in one call


class Scorer:
    """Scores members that share a network and a loss. Each call reads the (M, P) `weights`."""

    def __init__(
        self,
        specs: Sequence[TrainingSpec],
        weights: Tensor,
        split: str,
        backend: type[PackStepper],
        active_mask: Tensor | None = None,
    ) -> None:
        first, device = specs[0], weights.device
        table = get_device_table(specs, split, device)
        self._row_count = row_count = max(length for _, length in table.spans.values())
        chunk_count = math.ceil(row_count / CHUNK_ROWS.get(device.type, CHUNK_ROWS["cuda"]))
        chunk_size = _CHUNK_ALIGNMENT * math.ceil(row_count / (_CHUNK_ALIGNMENT * chunk_count))
        max_chunks = 1 + MAX_BUFFERED_OUTPUTS // (chunk_size * first.task.output_count)
        max_row_count = chunk_size * min(chunk_count, max_chunks)
        spans = torch.tensor([table.spans[spec.dataset] for spec in specs]).to(device)
        self._rows = EvaluationRows(table, spans, chunk_size, max_row_count)
        if active_mask is None:
            active_mask = torch.ones(len(specs), dtype=torch.int8, device=device)
        self._specs, self._weights = specs, weights
        self._split, self._active_mask = split, active_mask
        self._predict = backend.create_predictor(first, weights, active_mask, self._rows)
        self._metrics = BuiltInMetrics(specs, device)
        self._objective: BatchLoss | None = None
        if first.criterion.objective is not None:
            module = first.network.create_template_module(first.config.seed).to(device).eval()
            self._objective = BatchLoss(module, first.criterion)

    def __call__(self) -> Tensor:
        """Return the (M, scores) float64 values of the members' `metric_names`."""
        sums, outputs, block_size = [], [], self._rows.max_row_count
        for first_row in range(0, self._row_count, block_size):
            z = self._predict(first_row, min(block_size, self._row_count - first_row))
            sums.append(self._compute_sums(z, first_row))
            if self._specs[0].custom_metrics:
                outputs.append(z.to("cpu", copy=True))
        scores = self._metrics.compute_means(sum(sums[1:], sums[0]), self._rows.spans[:, 1:])
        if self._objective:
            scores = torch.cat([self._compute_objectives(self._objective), scores], dim=1)
        if outputs:
            custom_scores = self._compute_custom_scores(torch.cat(outputs, dim=2))
            scores = torch.cat([scores, custom_scores.to(scores)], dim=1)
        return scores

    def _compute_sums(self, z: Tensor, first_row: int) -> Tensor:
        rows, table, row_count = self._rows, self._rows.table, z.shape[2]
        if len(table.spans) == 1:
            block = slice(first_row, first_row + row_count)
            weights = None if table.weight is None else table.weight[block].T
            return self._metrics.compute_sums(z, table.y[block].T, weights)
        indices = rows.compute_indices(first_row, row_count)
        # The rows past the end of a member's span have weight 0.
        offsets = torch.arange(first_row, first_row + row_count, device=z.device)
        weights = offsets < rows.spans[:, 1:]
        if table.weight is not None:
            weights = weights * table.weight[indices, 0]
        return self._metrics.compute_sums(z, table.y[indices].mT, weights)

    def _compute_custom_scores(self, outputs: Tensor) -> Tensor:
        metric_count = len(self._specs[0].custom_metrics.names)
        scores = torch.zeros(len(outputs), metric_count, dtype=torch.float64)
        for index in self._active_mask.nonzero()[:, 0].tolist():
            spec = self._specs[index]
            split = spec.dataset.splits[self._split]
            z = outputs[index, :, : len(split)].T
            values = spec.custom_metrics.compute_scores(spec.task, z, split.y, split.weight)
            scores[index] = scores.new_tensor(values)
        return scores

    def _compute_objectives(self, objective: BatchLoss) -> Tensor:
        """Return `trainer.objective` as (M, 1) means over blocks of rows, weighted by size."""
        table, first, network = self._rows.table, self._specs[0], self._specs[0].network
        width, is_tied = max(network.widths), network.has_tied_tensors
        compute = partial(objective.call_with_tensors, row_weights=None, tie_weights=is_tied)

        def evaluate(weights: Tensor, x: Tensor, y: Tensor) -> Tensor:
            y = y[:, 0] if first.task.head == "softmax" else y
            x, y = (torch.stack([rows] * len(weights)) for rows in (x, y))
            with autocast(first.config.trainer.dtype, x.device):
                return map_over_members(compute, network.get_typed_tensors(weights), x, y).detach()

        totals = self._weights.new_zeros(len(self._specs), dtype=torch.float64)
        for members in group_consecutive(self._specs, lambda spec: spec.dataset):
            start, row_count = table.spans[self._specs[members.start].dataset]
            for block in iterate_blocks(row_count, width):
                x = table.x[start : start + row_count][block, : table.width - 1]
                y = table.y[start : start + row_count][block]
                group_size = max(1, _MAX_OBJECTIVE_ACTIVATIONS // (len(x) * width))
                values = [evaluate(w, x, y) for w in self._weights[members].split(group_size)]
                totals[members] += torch.cat(values).double() * (len(x) / row_count)
        return totals[:, None]


def group_members_for_scoring(specs: Sequence[TrainingSpec], device: torch.device) -> list[slice]:
    """Return the slices of `specs` that each take one `Scorer`.

    On a CPU these are consecutive members with the same dataset. Padding a member's rows to
    another's length would change the rounding of its sums, which must not depend on the pack.
    """
    if device.type != "cpu":
        return [slice(0, len(specs))]
    return group_consecutive(specs, lambda spec: spec.dataset)
