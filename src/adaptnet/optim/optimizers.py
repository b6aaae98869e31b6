"""The built-in optimizers, in plain PyTorch. To add one, write it and list it in `OPTIMIZERS`.

An update is elementwise. It maps (weight, grad, lr, step, *moments, *hyperparameters), where `step`
counts from 1, to the new (weight, *moments). The native and Triton backends compile these
functions. The batched and eager backends substitute PyTorch's fused kernels for SGD and Adam.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from adaptnet.config import OptimizerConfig

UpdateResult = tuple[Tensor, ...]

CLIP_EPSILON = 1e-6  # added to the gradient's norm, as by `clip_grad_norm_`

# Muon takes five steps of  X ← aX + (bA + cA²)X  with A = XXᵀ, from a matrix of norm 1.
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS, MIN_MUON_NORM = (3.4445, -4.7750, 2.0315), 5, 1e-7


@dataclass(frozen=True)
class Optimizer:
    update: Callable[..., UpdateResult]
    moment_names: tuple[str, ...]  # its state for each weight, initialized to zero
    get_hyperparameters: Callable[[OptimizerConfig], tuple[float, ...]]


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer with one job's settings."""

    update: Callable[..., UpdateResult]  # identical for jobs that can run the same code
    moment_names: tuple[str, ...]
    hyperparameters: tuple[float, ...]
    lr: float
    momentum_index: int  # in `hyperparameters`, of the momentum or of 1 − β₁


def compute_clip_factor(norm: Tensor, max_norm: Tensor | float) -> Tensor:
    """Return the factor that clips a gradient's `norm` to `max_norm`."""
    return (max_norm / (norm + CLIP_EPSILON)).clamp(max=1)


def sgd(weight: Tensor, grad: Tensor, lr: Tensor, step: Tensor, *rest: Tensor) -> UpdateResult:
    """Apply v ← momentum · v + g, and w ← w − lr · v. Nesterov uses g + momentum · v for v."""
    velocity, weight_decay, momentum, nesterov = rest
    grad = grad + weight_decay * weight
    velocity = momentum * velocity + grad
    direction = torch.where(nesterov > 0, grad + momentum * velocity, velocity)
    return weight - lr * direction, velocity


def _get_sgd_hyperparameters(config: OptimizerConfig) -> tuple[float, ...]:
    return config.weight_decay, config.momentum, float(config.nesterov)


def adam(weight: Tensor, grad: Tensor, lr: Tensor, step: Tensor, *rest: Tensor) -> UpdateResult:
    """Apply Adam with L2 regularization: g ← g + weight_decay · w."""
    mean, square, weight_decay, *hyperparameters = rest
    grad = grad + weight_decay * weight
    return step_adam(weight, grad, lr, step, mean, square, *hyperparameters)


def adamw(weight: Tensor, grad: Tensor, lr: Tensor, step: Tensor, *rest: Tensor) -> UpdateResult:
    """Apply Adam with decoupled weight decay: w ← w − lr · weight_decay · w."""
    mean, square, weight_decay, *hyperparameters = rest
    weight = weight - lr * weight_decay * weight
    return step_adam(weight, grad, lr, step, mean, square, *hyperparameters)


def step_adam(
    weight: Tensor, grad: Tensor, lr: Tensor, step: Tensor, *rest: Tensor
) -> UpdateResult:
    """Apply w ← w − lr · m̂ / (√v̂ + eps), from bias-corrected means of g and g²."""
    mean, square, mean_rate, square_rate, eps = rest  # Each rate is 1 − β.
    mean = mean + mean_rate * (grad - mean)
    square = square + square_rate * (grad * grad - square)
    # The bias corrections 1 − βᵗ, in a form that avoids cancellation when βᵗ is near 1.
    mean_correction = -torch.expm1(step * torch.log1p(-mean_rate))
    square_correction = -torch.expm1(step * torch.log1p(-square_rate))
    denominator = square.sqrt() * (1 / square_correction.sqrt()) + eps
    return weight - lr / mean_correction * mean / denominator, mean, square


def _get_adam_hyperparameters(config: OptimizerConfig) -> tuple[float, ...]:
    # 1 − β is computed in float64: in float32, 1 − 0.999 has only five correct digits.
    return config.weight_decay, 1 - config.beta1, 1 - config.beta2, config.eps


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring each singular value of the (M, rows, columns) `matrices` close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=MIN_MUON_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def compute_muon_gain(row_count: int, column_count: int) -> float:
    """Return the scale that gives an orthogonal step AdamW's RMS, so that one rate serves both."""
    return 0.2 * max(row_count, column_count) ** 0.5


def muon(weight: Tensor, grad: Tensor, lr: Tensor, mean: Tensor, *rest: Tensor) -> UpdateResult:
    """Return the new (weight, mean) of (M, rows, columns) matrices. This is not elementwise."""
    return apply_muon(weight, grad, lr, mean, *rest, compute_muon_gain(*weight.shape[1:]))


def apply_muon(weight: Tensor, grad: Tensor, lr: Tensor, mean: Tensor, *rest: Any) -> UpdateResult:
    momentum, nesterov, weight_decay, gain = rest
    mean = mean + (1 - momentum) * (grad - mean)
    direction = torch.where(nesterov > 0, grad + momentum * (mean - grad), mean)
    return weight - lr * (gain * orthogonalize_matrices(direction) + weight_decay * weight), mean


def update_ema(average: Tensor, weight: Tensor, step: Tensor, rate: Tensor) -> UpdateResult:
    """Update the moving average at `rate`, which is 1 − decay. The first step initializes it."""
    return (torch.where(step > 1, average + rate * (weight - average), weight),)


OPTIMIZERS = {
    "sgd": Optimizer(sgd, ("velocity",), _get_sgd_hyperparameters),
    "adam": Optimizer(adam, ("mean", "square"), _get_adam_hyperparameters),
    "adamw": Optimizer(adamw, ("mean", "square"), _get_adam_hyperparameters),
    # AdamW updates everything but the hidden layers' matrices, which `muon` updates.
    "muon": Optimizer(adamw, ("mean", "square"), _get_adam_hyperparameters),
}
