"""Per-unit analysis of a built-in network: output contributions, and dead or saturated units."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from adaptnet.models.layers import Residual

# These have a sharp or smooth hinge at zero. All other activations saturate or are periodic.
_RECTIFIERS = {"relu", "leaky_relu", "elu", "selu", "gelu", "silu", "softplus"}
_SATURATED_DERIVATIVE_RATIO = 0.05  # relative to the unit's largest derivative
_SATURATED_ROW_FRACTION = 0.95
_MAX_BATCH_ELEMENTS = 2**21  # rows times the widest layer
_NORMALIZATION_TYPES = (nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d)


@dataclass(frozen=True)
class OutputDecomposition:
    """One output as `bias + contributions.sum(1)`, over the last hidden layer or the basis."""

    pre_activations: np.ndarray | None  # (rows, units); None for a fixed basis
    activations: np.ndarray  # (rows, units)
    contributions: np.ndarray  # (rows, units)
    bias: float


def _iterate_layers(network: nn.Module) -> Iterator[nn.Module]:
    """Yield a built-in network's layers in order, including those inside residual blocks."""
    for module in network.children():
        yield from module if isinstance(module, Residual) else [module]


def get_linear_layers(network: nn.Module) -> list[nn.Linear]:
    return [module for module in _iterate_layers(network) if isinstance(module, nn.Linear)]


def has_normalization_layers(network: nn.Module) -> bool:
    return any(isinstance(module, _NORMALIZATION_TYPES) for module in _iterate_layers(network))


def _get_activation_modules(network: nn.Module) -> list[nn.Module]:
    """Return the module that follows each hidden linear layer and its normalization layer."""
    layers = list(_iterate_layers(network))
    offset = 2 if has_normalization_layers(network) else 1
    return [layers[layers.index(linear) + offset] for linear in get_linear_layers(network)[:-1]]


def _iterate_pre_activations(
    network: nn.Sequential, values: torch.Tensor, activations: list[nn.Module]
) -> Iterator[tuple[nn.Module, torch.Tensor]]:
    """Yield each module in `activations` with its (rows, units) input."""
    for module in network:
        if isinstance(module, Residual):
            yield from _iterate_pre_activations(module, values.clone(), activations)
        elif module in activations:
            yield module, values.clone()  # The activation may be in-place.
        values = module(values)


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _iterate_batches(network: nn.Module, x: np.ndarray) -> Iterator[torch.Tensor]:
    """Yield `x` in the network's dtype, in batches that bound the activation memory."""
    max_width = max(max(parameter.shape, default=1) for parameter in network.parameters())
    batch_size = max(1, _MAX_BATCH_ELEMENTS // max_width)
    for start in range(0, len(x), batch_size):
        yield torch.tensor(x[start : start + batch_size], dtype=next(network.parameters()).dtype)


@torch.no_grad()
def forward_in_batches(network: nn.Module, x: np.ndarray) -> np.ndarray:
    return torch.cat([network(batch) for batch in _iterate_batches(network, x)]).numpy()


@torch.no_grad()
def decompose_first_output(
    network: nn.Sequential, x: np.ndarray, scale: float = 1.0, center: float = 0.0
) -> OutputDecomposition:
    """Split `first output * scale + center` into one contribution per unit."""
    head, last_activation = get_linear_layers(network)[-1], _get_activation_modules(network)[-1:]
    inputs = torch.tensor(x, dtype=head.weight.dtype)
    captured = _iterate_pre_activations(network, inputs, last_activation)
    pre_activations = next((values.numpy() for _, values in captured), None)
    activations = network[:-1](inputs).numpy()
    contributions = activations * head.weight[0].numpy() * scale
    bias = float(head.bias[0]) * scale + center
    return OutputDecomposition(pre_activations, activations, contributions, bias)


@torch.no_grad()
def count_units_by_state(
    network: nn.Sequential, x: np.ndarray, activation: str
) -> dict[str, list[int]]:
    """Return each hidden layer's count of the units in each state.

    A rectifier is "dead" if it is active on no row, and "always on" if on every row. Any other
    unit is "saturated" if its derivative is near zero on nearly every row. The rest are "working".
    """
    is_rectifier = activation in _RECTIFIERS
    # Per unit, the number of rows on which it is active (a rectifier) or saturated (any other).
    pairs = zip(_get_activation_modules(network), get_linear_layers(network), strict=False)
    row_counts = {module: torch.zeros(linear.out_features) for module, linear in pairs}
    for batch in _iterate_batches(network, x):
        for module, values in _iterate_pre_activations(network, batch, list(row_counts)):
            mask = values > 0 if is_rectifier else _compute_saturation_mask(module, values)
            row_counts[module] += mask.sum(0)
    unit_counts = defaultdict(list)
    for counts in row_counts.values():
        masks = {"saturated": counts >= _SATURATED_ROW_FRACTION * len(x)}
        if is_rectifier:
            masks = {"always on": counts == len(x), "dead": counts == 0}
        is_working = ~torch.stack(list(masks.values())).any(0)
        for state, mask in {"working": is_working, **masks}.items():
            unit_counts[state].append(int(mask.sum()))
    return dict(unit_counts)


def _compute_saturation_mask(activation: nn.Module, pre_activations: torch.Tensor) -> torch.Tensor:
    """Return where the derivative at (rows, units) inputs is small relative to its maximum."""

    @torch.enable_grad()
    def compute_abs_derivative(inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs.detach().requires_grad_()
        outputs = activation(inputs.clone())  # The activation may be in-place.
        return torch.autograd.grad(outputs.sum(), inputs)[0].abs()

    # One column per unit, since a custom activation may have per-unit parameters.
    grid = torch.linspace(-3, 3, 61, dtype=pre_activations.dtype)[:, None]
    maximum = compute_abs_derivative(grid.repeat(1, pre_activations.shape[1])).amax(0)
    return compute_abs_derivative(pre_activations) < _SATURATED_DERIVATIVE_RATIO * maximum
