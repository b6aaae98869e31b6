"""Runs a pack's members as modules whose parameters are views of the pack's weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from adaptnet.backends import batch_loss
from adaptnet.backends.batch_loss import BatchLoss, HashedDropout, NamedTensors
from adaptnet.backends.batched.stepper import EvaluationRows, Predictor
from adaptnet.backends.dropout import compute_thresholds_and_scales
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.models.weight_layout import get_named_tensors


class StackedModules:
    """One module, which `vmap` runs on every member's tensors.

    `trainable_weights` holds the leading columns of the (M, P) `weights`, which optimizers update.
    """

    def __init__(
        self, specs: Sequence[TrainingSpec], weights: Tensor, trainable_weights: Tensor
    ) -> None:
        # Members of a built-in network may differ in dropout. At a rate of 0 it has no such layers.
        spec = max(specs, key=lambda spec: len(spec.dropout_widths))
        network, rates = spec.network, [spec.config.model.dropout for spec in specs]
        is_uniform = len(set(rates)) == 1
        self._dropout_settings = () if is_uniform else compute_thresholds_and_scales(rates, weights)
        self._is_tied = network.has_tied_tensors
        module = network.create_template_module(spec.config.seed).to(weights.device)
        self._batch_loss = BatchLoss(module, spec.criterion)
        self._trainable = network.get_named_views(trainable_weights)
        tensors = network.get_typed_tensors(weights).items()
        self._non_trainable = {name: x for name, x in tensors if name not in self._trainable}

    def get_non_trainable_tensors(self) -> NamedTensors:
        """Return the current buffers and frozen parameters."""
        return self._non_trainable

    def compute_losses(
        self, members: slice, inputs: Sequence[Tensor], unit_keys: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the losses of `members`, and the parameters to differentiate them by.

        `inputs` are x, y, the position keys for dropout and, optionally, the row weights.
        """
        parameters = {name: x[members].requires_grad_() for name, x in self._trainable.items()}
        tensors = parameters | {name: x[members] for name, x in self._non_trainable.items()}
        settings = [setting[members] for setting in self._dropout_settings]

        def compute_loss(tensors: NamedTensors, *arguments: Tensor) -> Tensor:
            x, y, position_keys, *weights = arguments[len(settings) :]
            row_weights = weights[0] if weights else None
            with _create_dropout_context(position_keys, unit_keys, arguments[: len(settings)]):
                return self._batch_loss.call_with_tensors(tensors, x, y, row_weights, self._is_tied)

        losses = map_over_members(compute_loss, tensors, *settings, *inputs)
        return losses, list(parameters.values())


class SingleModule:
    """`StackedModules` for one member. A direct call is faster, and needs no support for `vmap`."""

    def __init__(
        self, specs: Sequence[TrainingSpec], weights: Tensor, trainable_weights: Tensor
    ) -> None:
        (spec,) = specs
        self._module = spec.network.create_module(weights[0], spec.config.seed).to(weights.device)
        self._batch_loss = BatchLoss(self._module, spec.criterion)
        tensors, self._trainable = get_named_tensors(self._module), {}
        for name, view in spec.network.get_named_views(trainable_weights[0]).items():
            tensors[name].data = view
            self._trainable[name] = tensors[name]

    def get_non_trainable_tensors(self) -> NamedTensors:
        tensors = get_named_tensors(self._module).items()
        return {name: tensor for name, tensor in tensors if name not in self._trainable}

    def compute_losses(
        self, members: slice, inputs: Sequence[Tensor], unit_keys: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        x, y, position_keys, *weights = (tensor[0].detach() for tensor in inputs)
        with _create_dropout_context(position_keys, unit_keys):
            loss = self._batch_loss(x, y, weights[0] if weights else None)
        return loss[None], list(self._trainable.values())


def _create_dropout_context(
    position_keys: Tensor, unit_keys: Sequence[Tensor], threshold_and_scale: Sequence[Tensor] = ()
) -> AbstractContextManager[Any]:
    if not unit_keys:
        return nullcontext()
    return HashedDropout(position_keys, lambda call, _: unit_keys[call], threshold_and_scale)


def map_over_members(
    function: Callable[..., Tensor], tensors: NamedTensors, *arguments: Tensor
) -> Tensor:
    """Map `function` over dimension 0 of `tensors` and `arguments`. One member needs no `vmap`."""
    if len(arguments[0]) > 1:
        return torch.vmap(function)(tensors, *arguments)
    member_tensors = {name: tensor.squeeze(0) for name, tensor in tensors.items()}
    return function(member_tensors, *(argument[0].detach() for argument in arguments))[None]


def create_module_predictor(
    spec: TrainingSpec, weights: Tensor, active_mask: Tensor, rows: EvaluationRows
) -> Predictor:
    """Implement `PackStepper.create_predictor`, with a forward pass for each chunk of `rows`."""
    network, output_count = spec.network, spec.task.output_count
    module = network.create_template_module(spec.config.seed).to(weights.device).eval()
    table, chunk_size, is_shared = rows.table, rows.chunk_size, len(rows.table.spans) == 1
    chunk = table.x.new_zeros(1 if is_shared else len(weights), chunk_size, table.x.shape[1])
    shape = (len(weights), output_count, rows.max_row_count)
    outputs = weights.new_zeros(shape, dtype=spec.score_dtype)

    def compute_output(tensors: NamedTensors, x: Tensor) -> Tensor:
        def forward(x: Tensor) -> Any:
            is_tied = network.has_tied_tensors
            return batch_loss.call_module_with_tensors(module, tensors, (x,), is_tied)

        return spec.criterion.compute_outputs(forward, x)

    def predict(first_row: int, row_count: int) -> Tensor:
        for start in range(0, row_count, chunk_size):
            if is_shared:  # A partial last chunk includes stale rows, whose outputs are discarded.
                block = table.x[first_row + start : first_row + start + chunk_size]
                chunk[0, : len(block)] = block
            else:
                indices = rows.compute_indices(first_row + start, chunk_size)
                torch.index_select(table.x, 0, indices.flatten(), out=chunk.flatten(0, 1))
            x = chunk[:, :, : table.width - 1].expand(len(weights), -1, -1).clone()
            with batch_loss.autocast(spec.config.trainer.dtype, x.device):
                output = map_over_members(compute_output, network.get_typed_tensors(weights), x)
            outputs[:, :, start : start + chunk_size] = output.detach().mT
        return outputs[:, :, :row_count]

    return predict
