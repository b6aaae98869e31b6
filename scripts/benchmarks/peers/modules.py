"""The network, loss and optimizer of a workload, in ordinary PyTorch."""

from collections.abc import Callable

import custom_modules
import torch
from torch import Tensor, nn
from workload import WEIGHT_DECAY, Workload

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


def create_network(workload: Workload, shape: list[int]) -> nn.Module:
    if module := workload.module:
        constructor = getattr(custom_modules, module.constructor)
        return constructor(workload.input_count, workload.output_count, **module.arguments)
    layers: list[nn.Module] = []
    *hidden, last = workload.get_layer_sizes(shape)
    for size in hidden:
        layers += [nn.Linear(*size), ACTIVATIONS[workload.activation]()]
        layers += [nn.Dropout(workload.dropout)] if workload.dropout else []
    return nn.Sequential(*layers, nn.Linear(*last))


def compute_loss(output: Tensor, y: Tensor, reduction: str = "mean") -> Tensor:
    loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    return loss(output.float(), y, reduction=reduction)


def get_objective(workload: Workload) -> Callable[[nn.Module, Tensor, Tensor], Tensor]:
    """Return the function `f(network, x, y)` that training minimizes."""
    if workload.module and workload.module.objective:
        return getattr(custom_modules, workload.module.objective)
    return lambda network, x, y: compute_loss(network(x), y)


def create_optimizer(workload: Workload, groups: list[dict]) -> torch.optim.Optimizer:
    if workload.optimizer == "AdamW":
        return torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
    return getattr(torch.optim, workload.optimizer)(groups)


def create_autocast(workload: Workload) -> torch.autocast:
    return torch.autocast(workload.device, torch.bfloat16, enabled=workload.dtype == "bfloat16")
