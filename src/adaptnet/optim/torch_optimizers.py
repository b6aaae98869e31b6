"""Elementwise updates equal to `torch.optim`'s, for the native backend to compile.

Nothing here constructs a `torch.optim.Optimizer`, since that imports dynamo. Each equation omits
`maximize` and `weight_decay`, which `_build_update` applies. As in `optimizers`, a rate is 1 − β.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from adaptnet.config import OptimizerConfig
from adaptnet.optim.optimizers import OPTIMIZERS, UpdateResult, UpdateRule, step_adam

UpdateFunction = Callable[..., UpdateResult]

_NAMES_BY_TARGET = {
    f"{module}.{name}": name
    for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam")
    for module in ("torch.optim", f"torch.optim.{name.lower()}")
}
_FLAG_NAMES = ("nesterov", "amsgrad", "centered", "maximize", "decoupled_weight_decay")
_MAX_FLOAT = torch.finfo(torch.float32).max
_RANGES = {
    **dict.fromkeys(("lr", "lr_decay", "weight_decay"), (0.0, _MAX_FLOAT)),
    **dict.fromkeys(("momentum", "momentum_decay", "initial_accumulator_value"), (0.0, _MAX_FLOAT)),
    **dict.fromkeys(("alpha", "dampening"), (0.0, 1.0)),
    "eps": (1e-30, _MAX_FLOAT),  # With eps=0, rounding decides whether an update is 0 / 0.
}
_MIN_MU_PRODUCT = 1e-30  # A smaller product is flushed to 0, since subnormal arithmetic is slow.


@dataclass(frozen=True)
class TorchOptimizer(UpdateRule):
    """Its `moment_names` are the keys in torch's state."""

    name: str  # of the class in `torch.optim`
    initial_moments: tuple[float, ...]

    def create_moments(self, size: int, dtype: torch.dtype) -> Tensor:
        """Return the (moments, `size`) initial state."""
        return torch.tensor(self.initial_moments, dtype=dtype)[:, None].repeat(1, size)

    def export_state(self, moments: Tensor, step_count: int) -> dict[str, Any]:
        """Copy `moments` into a member's state dict, in the format of `PackedOptimizer`."""
        entry = {}
        if step_count or self.name == "Adagrad":  # The others create their state in step 1.
            if self.name != "SGD":
                entry["step"] = torch.tensor(step_count, dtype=torch.float32)
            for name, moment in zip(self.moment_names, moments, strict=True):
                # `mu_product` keeps the job's dtype, not torch's float32, for an exact resume.
                # Its copies for unused parameters are never updated, and so are larger.
                entry[name] = (moment.min() if name == "mu_product" else moment).clone()
        return {"state": {0: entry}, "param_groups": [{"params": [0]}]}

    def load_moments(self, state: dict[str, Any], size: int, dtype: torch.dtype) -> Tensor:
        """Return the moments of a `state` that `export_state` or `PackedOptimizer` saved."""
        moments = self.create_moments(size, dtype)
        if entry := state["state"].get(0):
            for name, moment in zip(self.moment_names, moments, strict=True):
                moment.copy_(entry[name])
        return moments


def resolve_update_rule(config: OptimizerConfig, has_momentum: bool = False) -> UpdateRule:
    """Return the rule of a built-in optimizer, or of a supported one from `torch.optim`."""
    if config._target_:
        rule = resolve_torch_optimizer(config, has_momentum)
        assert not isinstance(rule, str)
        return rule
    built_in = OPTIMIZERS[config.name]
    hyperparameters = built_in.get_hyperparameters(config)
    return UpdateRule(built_in.update, built_in.moment_names, hyperparameters, config.lr, 1)


@functools.cache
def _get_defaults(name: str) -> dict[str, Any]:
    _, *parameters = inspect.signature(getattr(torch.optim, name)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}


def get_torch_options(config: OptimizerConfig) -> dict[str, Any]:
    """Return the arguments of a supported optimizer from `torch.optim`, with their defaults."""
    return _get_defaults(_NAMES_BY_TARGET[config._target_ or ""]) | config.arguments


def resolve_torch_optimizer(
    config: OptimizerConfig, has_momentum: bool = False
) -> TorchOptimizer | str:
    """Return the optimizer that `config._target_` names, or a clause that says why it has none.

    With `has_momentum`, SGD and RMSprop have a momentum buffer even if their `momentum` is 0.
    """
    if not (name := _NAMES_BY_TARGET.get(config._target_ or "")):
        return f"it does not compile the optimizer {config._target_}"
    defaults, options = _get_defaults(name), get_torch_options(config)
    for key, value in config.arguments.items():
        if key not in defaults or not _is_supported_argument(name, key, options):
            return f"it does not compile {name}'s argument {key}={value!r}"

    rule, moments, hyperparameters, flags = _select_rule(name, options, has_momentum)
    is_decoupled = name == "AdamW" or options.get("decoupled_weight_decay", False)
    return TorchOptimizer(
        name=name,
        update=_build_update(rule, is_decoupled, options["maximize"], **flags),
        moment_names=tuple(moments),
        initial_moments=tuple(map(float, moments.values())),
        hyperparameters=tuple(map(float, (*hyperparameters, options["weight_decay"]))),
        lr=float(options["lr"]),
        momentum_index=2 if name == "RMSprop" else 0,
    )


def _is_supported_argument(name: str, key: str, options: Mapping[str, Any]) -> bool:
    value = options[key]
    if key in _RANGES:
        return type(value) in (int, float) and _RANGES[key][0] <= value <= _RANGES[key][1]
    if key == "betas":
        types = (float,) if name in ("Adam", "AdamW") else (int, float)
        is_pair = type(value) in (list, tuple) and len(value) == 2
        return is_pair and all(type(beta) in types and 0 <= beta < 1 for beta in value)
    if key == "nesterov" and value is True:
        return options["momentum"] != 0 and options["dampening"] == 0
    if key in ("foreach", "fused"):  # These select one of torch's equivalent implementations.
        is_conflicting = options["foreach"] is True and options.get("fused") is True
        return (value is None or type(value) is bool) and not is_conflicting
    if key in ("capturable", "differentiable"):
        return value is False
    return key in _FLAG_NAMES and type(value) is bool


def _select_rule(
    name: str, options: Mapping[str, Any], has_momentum: bool
) -> tuple[UpdateFunction, dict[str, float], tuple[float, ...], dict[str, bool]]:
    """Return the rule, its initial moments by name, its hyperparameters and its keyword flags."""
    momentum = options.get("momentum", 0)
    velocity = {"momentum_buffer": 0.0} if momentum or has_momentum else {}
    if name == "SGD":
        if not velocity:
            return _step_sgd, {}, (), {}
        flags = {"nesterov": options["nesterov"], "is_dampened": options["dampening"] != 0}
        return _step_momentum_sgd, velocity, (momentum, 1 - options["dampening"]), flags
    eps = options["eps"]
    if name == "RMSprop":
        moments = {"square_avg": 0.0} | ({"grad_avg": 0.0} if options["centered"] else {})
        flags = {"centered": options["centered"], "has_momentum": bool(velocity)}
        return _step_rmsprop, moments | velocity, (1 - options["alpha"], eps, momentum), flags
    if name == "Adagrad":
        moments = {"sum": options["initial_accumulator_value"]}
        return _step_adagrad, moments, (options["lr_decay"], eps), {}
    scalars = (*(1 - beta for beta in options["betas"]), eps)
    if name == "Adamax":
        return _step_adamax, {"exp_avg": 0.0, "exp_inf": 0.0}, scalars, {}
    moments = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    if name == "NAdam":
        return _step_nadam, moments | {"mu_product": 1.0}, (*scalars, options["momentum_decay"]), {}
    if options.get("amsgrad"):
        return _step_amsgrad, moments | {"max_exp_avg_sq": 0.0}, scalars, {}
    return _step_radam if name == "RAdam" else step_adam, moments, scalars, {}


@functools.cache
def _build_update(
    rule: UpdateFunction, is_decoupled: bool, maximize: bool, **flags: bool
) -> UpdateFunction:
    def update(
        weight: Tensor, grad: Tensor, lr: Tensor, step: Tensor, *rest: Tensor
    ) -> UpdateResult:
        """Apply w ← w − lr · λ · w if `is_decoupled`, else g ← g + λ · w, and then `rule`."""
        *arguments, weight_decay = rest
        grad = -grad if maximize else grad
        if is_decoupled:
            weight = weight - lr * weight_decay * weight
        else:
            grad = grad + weight_decay * weight
        return rule(weight, grad, lr, step, *arguments, **flags)

    return update


def _compute_bias_correction(rate: Tensor, step: Tensor) -> Tensor:
    """Return 1 − βᵗ, without cancellation when βᵗ is near 1."""
    return -torch.expm1(step * torch.log1p(-rate))


def _update_average(average: Tensor, value: Tensor, rate: Tensor) -> Tensor:
    return average + rate * (value - average)


def _step_sgd(weight: Tensor, grad: Tensor, lr: Tensor, step: Tensor) -> UpdateResult:
    """Apply w ← w − lr · g."""
    return (weight - lr * grad,)


def _step_momentum_sgd(*inputs: Tensor, nesterov: bool, is_dampened: bool) -> UpdateResult:
    """Apply b ← μ · b + (1 − dampening) · g, and w ← w − lr · b. Nesterov uses g + μ · b for b."""
    weight, grad, lr, step, velocity, momentum, grad_scale = inputs
    increment = torch.where(step > 1, grad_scale * grad, grad) if is_dampened else grad
    velocity = momentum * velocity + increment
    return weight - lr * (grad + momentum * velocity if nesterov else velocity), velocity


def _step_rmsprop(*inputs: Tensor, centered: bool, has_momentum: bool) -> UpdateResult:
    """Apply b ← μ · b + g / (√v + eps), and w ← w − lr · b. If `centered`, v − m² replaces v."""
    weight, grad, lr, _, *moments, rate, eps, momentum = inputs
    variance = moments[0] = _update_average(moments[0], grad * grad, rate)
    if centered:
        mean = moments[1] = _update_average(moments[1], grad, rate)
        variance = variance - mean * mean
    direction = grad / (variance.sqrt() + eps)
    if has_momentum:
        direction = moments[-1] = momentum * moments[-1] + direction
    return weight - lr * direction, *moments


def _step_adagrad(*inputs: Tensor) -> UpdateResult:
    """Apply s ← s + g², and w ← w − lr / (1 + (t − 1) · lr_decay) · g / (√s + eps)."""
    weight, grad, lr, step, square_sum, lr_decay, eps = inputs
    square_sum = square_sum + grad * grad
    return weight - lr / (1 + (step - 1) * lr_decay) * grad / (square_sum.sqrt() + eps), square_sum


def _step_adamax(*inputs: Tensor) -> UpdateResult:
    """Apply u ← max(β₂ · u, |g| + eps), and w ← w − lr · m̂ / u."""
    weight, grad, lr, step, mean, norm, mean_rate, norm_rate, eps = inputs
    mean = _update_average(mean, grad, mean_rate)
    norm = torch.maximum((1 - norm_rate) * norm, grad.abs() + eps)
    return weight - lr / _compute_bias_correction(mean_rate, step) * mean / norm, mean, norm


def _step_amsgrad(*inputs: Tensor) -> UpdateResult:
    """Apply u ← max(u, v), and w ← w − lr · m̂ / (√(u / (1 − β₂ᵗ)) + eps)."""
    weight, grad, lr, step, mean, square, max_square, mean_rate, square_rate, eps = inputs
    mean = _update_average(mean, grad, mean_rate)
    square = _update_average(square, grad * grad, square_rate)
    max_square = torch.maximum(max_square, square)
    denominator = max_square.sqrt() * _compute_bias_correction(square_rate, step).rsqrt() + eps
    step_size = lr / _compute_bias_correction(mean_rate, step)
    return weight - step_size * mean / denominator, mean, square, max_square


def _step_nadam(*inputs: Tensor) -> UpdateResult:
    """Apply w ← w − lr · ((1 − μₜ) · g / (1 − Pₜ) + μₜ₊₁ · m / (1 − Pₜ₊₁)) / (√v̂ + eps).

    Here μₜ = β₁ · (1 − 0.96^(t · momentum_decay) / 2). Each weight has a copy of Pₜ = μ₁ ⋯ μₜ.
    """
    weight, grad, lr, step, mean, square, product, mean_rate, square_rate, eps, decay = inputs
    mean = _update_average(mean, grad, mean_rate)
    square = _update_average(square, grad * grad, square_rate)
    mu, next_mu = (
        (1 - mean_rate) * (1 - 0.5 * torch.exp(math.log(0.96) * decay * t))
        for t in (step, step + 1)
    )
    product = torch.where(product < _MIN_MU_PRODUCT, 0.0, product) * mu
    correction, next_correction = 1 - product, 1 - product * next_mu
    # The two terms have a common denominator, so that each weight takes one division.
    numerator = lr * (1 - mu) * grad * next_correction + lr * next_mu * mean * correction
    denominator = square.sqrt() * _compute_bias_correction(square_rate, step).rsqrt() + eps
    return weight - numerator / (denominator * correction * next_correction), mean, square, product


def _step_radam(*inputs: Tensor) -> UpdateResult:
    """Apply w ← w − lr · m̂ · r · √(1 − β₂ᵗ) / (√v + eps) if ρₜ > 5, else w ← w − lr · m̂.

    Here ρ = 2 / (1 − β₂) − 1, ρₜ = ρ − 2t · β₂ᵗ / (1 − β₂ᵗ), and r² = f(ρₜ) / f(ρ), where
    f(x) = (x − 4)(x − 2) / x.
    """
    weight, grad, lr, step, mean, square, mean_rate, square_rate, eps = inputs
    mean = _update_average(mean, grad, mean_rate)
    square = _update_average(square, grad * grad, square_rate)
    correction, max_rho = _compute_bias_correction(square_rate, step), 2 / square_rate - 1
    rho = max_rho - 2 * step * (1 - correction) / correction
    actual, limit = ((x - 4) * (x - 2) / x for x in (rho, max_rho))
    step_size = lr / _compute_bias_correction(mean_rate, step)
    rectified = step_size * (actual / limit * correction).sqrt() * mean / (square.sqrt() + eps)
    # A comparison is not hoisted, so it runs in the job's dtype. The subtraction runs in float64.
    return weight - torch.where(rho - 5 > 0, rectified, step_size * mean), mean, square
