"""Permutation importance: the increase in error when one input column is shuffled."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from adaptnet.data import Split
from adaptnet.reporting.context import ReportContext, sample_rows
from adaptnet.reporting.layer_analysis import count_parameters

# Rows times columns times parameters. Wide tables and large networks are evaluated on fewer rows.
_COMPUTE_BUDGET = 4e10
_ROW_OVERHEAD_COST = 20_000  # the cost of a row besides its matrix products, in parameters
_MIN_ROWS, _MAX_ROWS, _MAX_PERMUTATIONS = 100, 4000, 10

TensorFunction = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class PermutationImportance:
    column_names: list[str]
    error_increases: np.ndarray  # (columns, permutations)
    metric_name: str
    row_count: int


@torch.no_grad()
def compute_permutation_importance(context: ReportContext, split: Split) -> PermutationImportance:
    """Shuffle each column in turn. Its encoded features move together, so rows stay valid."""
    columns = context.model.encoder.inputs
    first_layer, forward_rest = _split_first_layer(context)
    row_cost = count_parameters(context.torch_module) + _ROW_OVERHEAD_COST
    row_cost -= count_parameters(first_layer) if first_layer else 0
    row_budget = int(np.clip(_COMPUTE_BUDGET / (len(columns) * row_cost), _MIN_ROWS, _MAX_ROWS))
    rows, targets = sample_rows(split, row_budget)
    x = torch.tensor(rows, dtype=context.model.dtype)
    permutation_count = min(_MAX_PERMUTATIONS, row_budget // len(x))
    generator = torch.Generator().manual_seed(0)
    permutations = torch.stack(
        [torch.randperm(len(x), generator=generator) for _ in range(permutation_count)]
    )
    metric_name, compute_error = _build_error_function(context, torch.tensor(targets))
    hidden = first_layer(x) if first_layer else x
    errors = []
    for column in columns:
        delta = x[:, column.span][permutations] - x[:, column.span]
        if first_layer:  # Recompute only the shuffled column's term of the first layer.
            shuffled = (delta @ first_layer.weight[:, column.span].T).add_(hidden)
        else:
            shuffled = x.repeat(permutation_count, 1, 1)
            shuffled[..., column.span] += delta
        outputs = forward_rest(shuffled.flatten(0, 1)).unflatten(0, permutations.shape)
        errors.append(compute_error(outputs))
    increases = torch.stack(errors) - compute_error(forward_rest(hidden)[None])
    names = [column.name for column in columns]
    return PermutationImportance(names, increases.numpy(), metric_name, len(x))


def _split_first_layer(context: ReportContext) -> tuple[nn.Linear | None, TensorFunction]:
    """Return the linear layer that takes the inputs, if known, and the rest of the network."""
    network = context.torch_module
    if context.model.is_custom_module:
        return None, lambda x: torch.from_numpy(context.model.compute_outputs(x.numpy()))
    if isinstance(network, nn.Sequential) and isinstance(network[0], nn.Linear):
        return network[0], network[1:]
    return None, network


def _build_error_function(context: ReportContext, y: torch.Tensor) -> tuple[str, TensorFunction]:
    """Return a metric's name and its function, (permutations, rows, outputs) -> (permutations,)."""
    task, scale = context.task, context.model.encoder.target_scale[0]
    if not task.is_regression:
        name = "log loss"
    elif task.output_count == 1:
        name = f"RMSE of {context.series_names[0]}"
    else:
        name, scale = "standardised RMSE", 1.0  # Targets in different units cannot be summed.
    targets, scales = y.reshape(len(y), -1), torch.tensor([[[scale]]], dtype=torch.float64)
    return name, lambda outputs: task.compute_error(outputs, targets, scales)
