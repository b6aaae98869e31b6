"""Compares a module's steps under `vmap` with the same steps of the real module."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from adaptnet.backends.batch_loss import (
    BatchLoss,
    NamedTensors,
    call_module_with_tensors,
    create_probe_dropout,
)
from adaptnet.models.module_network import ModuleNetwork

# The (x, y) of each training step, and a last pair to evaluate.
type ProbeBatches = list[tuple[Tensor, Tensor]]

# Relative. In float32, rounding alone can move a few units across a kink such as ReLU's.
_TOLERANCES = {torch.float32: 3e-3, torch.float64: 1e-9}


@dataclass(frozen=True)
class StepResult:
    outputs: list[Tensor]  # a step's loss, or an evaluation's outputs and any objective
    gradients: NamedTensors
    buffers: NamedTensors


def compare_batched(
    network: ModuleNetwork,
    batch_loss: BatchLoss,
    weights: Tensor,
    batches: ProbeBatches,
    expected: list[StepResult],
) -> str | None:
    """Return None if `vmap` gives the `expected` result for each of `batches`, or else why not."""
    try:
        with warnings.catch_warnings(action="ignore"):
            actual = _run_batched(network, batch_loss, weights, batches)
    except Exception as error:  # The module ran eagerly, so vmap is the cause.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0]
        return f"vmap cannot run it ({cause})"
    for batched, eager in zip(actual, expected, strict=True):
        gradients = [eager.gradients.get(name, 0 * g) for name, g in batched.gradients.items()]
        if gradients and not are_close(list(batched.gradients.values()), gradients, weights.dtype):
            return "vmap gives it other gradients"
        values = [*batched.outputs, *(batched.buffers[name] for name in eager.buffers)]
        for value, reference in zip(values, [*eager.outputs, *eager.buffers.values()], strict=True):
            if not are_close([value], [reference], weights.dtype):
                return "its result depends on more than its parameters and buffers"
    return None


def _run_batched(
    network: ModuleNetwork, batch_loss: BatchLoss, weights: Tensor, batches: ProbeBatches
) -> list[StepResult]:
    """Run two copies of `weights` as a pack does, and return the results of the second."""
    module, tensors = batch_loss.network, network.get_typed_tensors(torch.stack([weights] * 2))
    trainable = [name for name in tensors if network.slots[name].is_trainable]
    parameters = [tensors[name].requires_grad_() for name in trainable]

    def compute_loss(tensors: NamedTensors, x: Tensor, y: Tensor) -> Tensor:
        with create_probe_dropout(len(x)) if module.training else nullcontext():
            return batch_loss.call_with_tensors(tensors, x, y, None, network.has_tied_tensors)

    def compute_outputs(tensors: NamedTensors, x: Tensor) -> Tensor:
        def run_forward(x: Tensor) -> Tensor:
            return call_module_with_tensors(module, tensors, (x,), network.has_tied_tensors)

        return batch_loss.criterion.compute_outputs(run_forward, x)

    def create_result(outputs: list[Tensor], gradients: Sequence[Tensor]) -> StepResult:
        return StepResult(
            [output[1].detach() for output in outputs],
            {name: gradient[1] for name, gradient in zip(trainable, gradients, strict=False)},
            {name: tensors[name][1].detach().clone() for name in tensors.keys() - trainable},
        )

    *steps, (x, y) = ([torch.stack([part] * 2) for part in batch] for batch in batches)
    results = []
    for batch in steps:
        losses = torch.vmap(compute_loss)(tensors, *batch)
        gradients = torch.autograd.grad(losses.sum(), parameters, materialize_grads=True)
        results.append(create_result([losses], gradients))
    module.eval()
    outputs = [torch.vmap(compute_outputs)(tensors, x.clone())]
    if batch_loss.objective:
        outputs.append(torch.vmap(compute_loss)(tensors, x, y))
    return [*results, create_result(outputs, [])]


def are_close(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Compare each pair by its norm. A tensor far smaller than the others counts as noise."""
    norms = []
    for tensor, reference in zip(actual, expected, strict=True):
        if tensor.shape != reference.shape:
            return False
        pair = torch.stack([tensor.double(), reference.double()]).nan_to_num(1e100, 1e100, -1e100)
        norms.append(((pair[0] - pair[1]).norm().item(), pair[1].norm().item()))
    floor = max(norm for _, norm in norms) / 100
    return all(error <= _TOLERANCES[dtype] * (norm + floor) for error, norm in norms)
