"""Normalization layers and losses."""

from collections.abc import Sequence
from typing import Any

from adaptnet.compiler.tracing.lowerings.elementwise import (
    is_nan,
    log_sigmoid,
    maximum,
    minimum,
    sqrt,
)
from adaptnet.compiler.tracing.lowerings.indexing import gather
from adaptnet.compiler.tracing.lowerings.reductions import compute_norm
from adaptnet.compiler.tracing.lowerings.registry import (
    LOWERINGS,
    assign_argument,
    register,
    require_none,
)
from adaptnet.compiler.tracing.values import Value, create_constant, where

_NO_REDUCTION, _MEAN_REDUCTION = 0, 1  # PyTorch's codes; 2 is the sum.
_MIN_LOG, _MIN_VARIANCE = -100, 1e-12  # its bounds in the binary cross-entropy


def _apply_affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _compute_moments(x: Value, dims: list[int]) -> tuple[Value, Value]:
    centered = x - x.mean(dims)
    return x.mean(dims), (centered * centered).mean(dims)


def _project_gradient(grad: Value, normalized: Value, dims: list[int]) -> Value:
    """Subtract the components that shift or rescale the inputs, which normalization undoes."""
    return grad - grad.mean(dims) - normalized * (grad * normalized).mean(dims)


@register("native_layer_norm")
def _layer_norm(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    mean, variance = _compute_moments(x, list(range(-len(shape), 0)))
    inverse_std = 1 / sqrt(variance + eps)
    return _apply_affine((x - mean) * inverse_std, weight, bias), mean, inverse_std


@register("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Value, x: Value, shape: Sequence[int], mean: Value, inverse_std: Value, *rest: Any
) -> tuple[Value, ...]:
    normalized, leading = (x - mean) * inverse_std, list(range(x.ndim - len(shape)))
    scaled = _apply_affine(grad, rest[0], None)
    input_grad = _project_gradient(scaled, normalized, list(range(-len(shape), 0))) * inverse_std
    return input_grad, *(g.sum(leading) if leading else g for g in (grad * normalized, grad))


def _align_channels(x: Value, *vectors: Value | None) -> list[Any]:
    return [v if v is None else v.unsqueeze(-1, x.ndim - 2) for v in vectors]


@register("native_batch_norm")
def _batch_norm(x: Value, *arguments: Any) -> tuple[Value, ...]:
    *vectors, is_training, momentum, eps = arguments
    weight, bias, mean, variance = _align_channels(x, *vectors)
    if is_training:
        dims, old_statistics = [0, *range(2, x.ndim)], (mean, variance)
        mean, variance = _compute_moments(x, dims)
        statistics = mean, variance * (x.count(dims) / (x.count(dims) - 1))
        for argument, old, new in zip(vectors[2:], old_statistics, statistics, strict=True):
            if argument is not None:
                assign_argument(argument, old + momentum * (new - old))
    inverse_std = 1 / sqrt(variance + eps)
    return _apply_affine((x - mean) * inverse_std, weight, bias), mean, inverse_std


@register("native_batch_norm_backward")
def _batch_norm_backward(grad: Value, x: Value, *arguments: Any) -> tuple[Value, ...]:
    *vectors, is_training, eps, _ = arguments
    weight, running_mean, running_variance, mean, inverse_std = _align_channels(x, *vectors)
    if not is_training:
        mean, inverse_std = running_mean, 1 / sqrt(running_variance + eps)
    dims, normalized = [0, *range(2, x.ndim)], (x - mean) * inverse_std
    projected = _project_gradient(grad, normalized, dims) if is_training else grad
    input_grad = projected * _apply_affine(inverse_std, weight, None)
    return input_grad, (grad * normalized).sum(dims), grad.sum(dims)


@register("_weight_norm_interface")
def _weight_norm(direction: Value, gain: Value, dim: int = 0) -> tuple[Value, Value]:
    others = [index for index in range(direction.ndim) if index != dim]
    norm = compute_norm(direction, 2, others) if others else abs(direction)
    return direction * (gain / norm), norm


@register("_weight_norm_interface_backward")
def _weight_norm_backward(
    grad: Value, direction: Value, gain: Value, norm: Value, dim: int
) -> tuple[Value, Value]:
    others = [index for index in range(direction.ndim) if index != dim]
    gain_grad = ((grad * direction).sum(others) if others else grad * direction) / norm
    return (grad - direction * (gain_grad / norm)) * (gain / norm), gain_grad


def _reduce_losses(losses: Value, reduction: int) -> Value:
    if reduction == _NO_REDUCTION:
        return losses
    return losses.mean() if reduction == _MEAN_REDUCTION else losses.sum()


def _scale_loss_gradient(grad: Value, derivative: Value, reduction: int) -> Value:
    return derivative * (grad / derivative.count() if reduction == _MEAN_REDUCTION else grad)


@register("mse_loss")
def _mse_loss(x: Value, target: Value, reduction: int = _MEAN_REDUCTION) -> Value:
    return _reduce_losses((x - target) * (x - target), reduction)


@register("mse_loss_backward")
def _mse_loss_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    return _scale_loss_gradient(grad * 2, x - target, reduction)


@register("huber_loss")
def _huber_loss(
    x: Value, target: Value, reduction: int = _MEAN_REDUCTION, delta: float = 1
) -> Value:
    clipped = minimum(error := abs(x - target), delta)
    return _reduce_losses(clipped * (error - 0.5 * clipped), reduction)


@register("binary_cross_entropy")
def _binary_cross_entropy(
    x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN_REDUCTION
) -> Value:
    require_none((x < 0) | (x > 1) | is_nan(x))
    positive, negative = (maximum(log, _MIN_LOG) for log in (x.apply("log"), (-x).apply("log1p")))
    losses = (target - 1) * negative - target * positive
    return _reduce_losses(_apply_affine(losses, weight, None), reduction)


@register("binary_cross_entropy_backward")
def _binary_cross_entropy_backward(
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN_REDUCTION,
) -> Value:
    derivative = (x - target) / maximum(x * (1 - x), _MIN_VARIANCE)
    return _scale_loss_gradient(grad, _apply_affine(derivative, weight, None), reduction)


@register("binary_cross_entropy_with_logits")
def _logit_cross_entropy(
    x: Value,
    target: Value,
    weight: Value | None = None,
    positive_weight: Value | None = None,
    reduction: int = _MEAN_REDUCTION,
) -> Value:
    factor = 1 if positive_weight is None else 1 + (positive_weight - 1) * target
    losses = (1 - target) * x - log_sigmoid(x) * factor
    return _reduce_losses(_apply_affine(losses, weight, None), reduction)


def _get_class_weights(
    x: Value, target: Value, weight: Value | None, ignore_index: int
) -> tuple[Value, Value]:
    """Return the (..., 1) targets with ignored ones replaced, and the weight of each."""
    is_ignored = target.equals(ignore_index).unsqueeze(-1)
    index = where(is_ignored, 0, target.unsqueeze(-1))
    if weight is None:
        return index, where(is_ignored, 0, create_constant(x.builder, 1, x.dtype).match_rank(x))
    return index, where(is_ignored, 0, LOWERINGS["index_select"](weight, 0, index))


@register("nll_loss_forward")
def _nll_loss(
    x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int
) -> tuple[Value, Value]:
    index, weights = _get_class_weights(x, target, weight, ignore_index)
    losses = where(weights.equals(0), 0, -gather(x, -1, index) * weights)
    if reduction == _NO_REDUCTION:
        return losses, weights.sum() * 0
    total = losses.sum()
    return total / weights.sum() if reduction == _MEAN_REDUCTION else total, weights.sum()


@register("nll_loss_backward")
def _nll_loss_backward(grad: Value, x: Value, target: Value, *arguments: Any) -> Value:
    weight, reduction, ignore_index, total_weight = arguments
    index, weights = _get_class_weights(x, target, weight, ignore_index)
    grad = grad / total_weight if reduction == _MEAN_REDUCTION else grad
    return where(index.equals(x.create_positions(-1)), -grad.unsqueeze(-1) * weights, 0)
