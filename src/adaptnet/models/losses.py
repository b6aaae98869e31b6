"""Losses. To add one, write f(output, target) and list it in `LOSSES` under its head.

Outputs have their features along dimension 1. A loss returns a value for each example, or for
each of its outputs, and training minimizes their mean.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from adaptnet import custom_code
from adaptnet.config import Task, TrainerConfig
from adaptnet.errors import UserError, get_choice
from adaptnet.models.randomness import seed_global_generators

SOFTPLUS_LINEAR_THRESHOLD = 40  # From here on, softplus(z) rounds to z even in float64.
_EXP_LINEAR_THRESHOLD = 20.0  # Past this, the square of a gradient could overflow float32.


def squared_error(output: Tensor, target: Tensor) -> Tensor:
    return (output - target).square()


def absolute_error(output: Tensor, target: Tensor) -> Tensor:
    return (output - target).abs()


def huber(output: Tensor, target: Tensor, delta: float) -> Tensor:
    error, delta = (output - target).abs(), min(delta, torch.finfo(output.dtype).max)
    clipped = torch.where(error < delta, error, delta)
    return clipped * (error - clipped / 2)


def poisson_deviance(output: Tensor, target: Tensor) -> Tensor:
    """Compute the deviance, where `output` is the log of the mean."""
    return 2 * (target * (_safe_log(target) - output - 1) + _safe_exp(output))


def tweedie_deviance(output: Tensor, target: Tensor, power: float) -> Tensor:
    """Compute the deviance, where `output` is the log of the mean and 1 < `power` ≤ 2."""
    log_target, a, b = _safe_log(target), 1 - power, 2 - power
    if power == 2:
        return 2 * (output - log_target + target * _safe_exp(-output) - 1)
    target_term = torch.where(target > 0, torch.exp(b * log_target), 0.0) / (a * b)
    return 2 * (target_term - target * _safe_exp(a * output) / a + _safe_exp(b * output) / b)


def _safe_log(target: Tensor) -> Tensor:
    return torch.where(target > 0, target, 1.0).log()


def _safe_exp(z: Tensor) -> Tensor:
    """Compute exp(z), extended linearly for large `z` so that its gradient stays finite."""
    is_large = z > _EXP_LINEAR_THRESHOLD
    tangent = math.exp(_EXP_LINEAR_THRESHOLD) * (z + (1 - _EXP_LINEAR_THRESHOLD))
    return torch.where(is_large, tangent, torch.where(is_large, 0.0, z).exp())


def sigmoid_cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    """Compute it from the logit, to avoid the logarithm of a rounded probability."""
    return functional.softplus(output, threshold=SOFTPLUS_LINEAR_THRESHOLD) - target * output


def softmax_cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    """Compute it for class indices in `target`."""
    return -output.log_softmax(1).gather(1, target.unsqueeze(1))


def signed_label_squared_error(output: Tensor, target: Tensor) -> Tensor:
    """Map the labels to ±1, so that the sign of `output` still gives the class."""
    return squared_error(output, 2 * target - 1)


def one_hot_squared_error(output: Tensor, target: Tensor) -> Tensor:
    """Compute it for class indices in `target`."""
    classes = torch.arange(output.shape[1], device=output.device)
    is_target = classes.view(-1, *[1] * (output.ndim - 2)) == target.unsqueeze(1)
    return squared_error(output, is_target.to(output.dtype)).mean(1, keepdim=True)


# The first loss of each head is its default.
LOSSES: dict[str, dict[str, Any]] = {
    "linear": {"mse": squared_error, "l1": absolute_error, "huber": huber},
    "log": {"poisson": poisson_deviance, "tweedie": tweedie_deviance},
    "sigmoid": {"cross_entropy": sigmoid_cross_entropy, "mse": signed_label_squared_error},
    "softmax": {"cross_entropy": softmax_cross_entropy, "mse": one_hot_squared_error},
}


@dataclass(frozen=True)
class Loss:
    """A loss function with its hyperparameters."""

    function: Callable[..., Tensor]
    hyperparameters: tuple[float, ...] = ()

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output, target, *self.hyperparameters)


@dataclass(frozen=True, eq=False)
class CustomLoss(Loss):
    """One job's instance of a custom loss. It takes only 2-D (batch, outputs) tensors."""

    name: str = ""
    # Whether the loss is a module whose own reduction is not the mean of its rows' losses.
    has_batch_reduction: bool = False

    @classmethod
    def create(cls, name: str) -> "CustomLoss":
        function = custom_code.locate(name, "trainer.loss")
        with custom_code.wrap_custom_code_errors(f"trainer.loss={name}"):
            if isinstance(function, type):
                with seed_global_generators(0):
                    function = function()
            elif isinstance(function, nn.Module):
                function = copy.deepcopy(function)
        if not isinstance(function, nn.Module) or not hasattr(function, "reduction"):
            return cls(function, name=name)
        # These divide by the sum of the targets' class weights.
        is_weighted_mean = isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss) and (
            function.weight is not None or function.ignore_index >= 0
        )
        reduction = function.reduction
        if reduction in ("sum", "batchmean") or (reduction == "mean" and is_weighted_mean):
            return cls(function, name=name, has_batch_reduction=True)
        function.reduction = "none"  # type: ignore[assignment]
        return cls(function, name=name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomLoss) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        with custom_code.wrap_custom_code_errors(f"trainer.loss={self.name}"):
            if isinstance(self.function, nn.Module):
                self.function.to(output.device)
            losses = self.function(output, target)
        if self.has_batch_reduction:
            return losses.expand(len(output))
        valid_shapes = (output.shape, output.shape[:1], (len(output), 1))
        if not isinstance(losses, Tensor) or losses.shape not in valid_shapes:
            actual = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise UserError(
                f"trainer.loss={self.name} must give a loss for each example: a tensor of shape "
                f"({len(output)},) or {tuple(output.shape)} for outputs of {tuple(output.shape)} "
                f"and targets of {tuple(target.shape)}, got {actual}. Remove any mean, or pass "
                "reduction='none'."
            )
        return losses


def get_default_loss(head: str) -> Loss:
    return Loss(next(iter(LOSSES[head].values())))


def get_loss_name(config: TrainerConfig, head: str) -> str:
    """Return the name of the metric that holds `trainer.loss` beside a `trainer.objective`."""
    name = custom_code.get_short_name(
        next(iter(LOSSES[head])) if config.loss == "auto" else config.loss
    )
    is_reserved = name in ("loss", "rmse", "mae", "accuracy", "log_loss")
    return name if name.isidentifier() and not is_reserved else "custom_loss"


def create_loss(config: TrainerConfig, task: Task, head: str) -> Loss:
    if config.loss == "auto":
        return get_default_loss(head)
    if custom_code.is_import_path(config.loss):
        return CustomLoss.create(config.loss)
    choices = LOSSES["linear"] | LOSSES["log"] if task == "regression" else LOSSES[head]
    function = get_choice(choices, config.loss, f"trainer.loss for {task}")
    hyperparameters = {"huber": (config.huber_delta,), "tweedie": (config.tweedie_power,)}
    return Loss(function, hyperparameters.get(config.loss, ()))
