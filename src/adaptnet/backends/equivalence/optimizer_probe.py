"""Checks that a custom optimizer steps a pack's buffers as it steps the real parameters."""

import inspect
from collections.abc import Collection

import torch

from adaptnet.backends.equivalence.side_effects import (
    get_random_draw_reason,
    list_untraced_features,
)
from adaptnet.config import Config
from adaptnet.errors import UserError
from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.randomness import capture_generators, seed_global_generators
from adaptnet.models.state.roots import locate_training_code
from adaptnet.models.state.tracker import StateTracker, format_variable
from adaptnet.optim.custom_optimizer import CustomOptimizer, PackedOptimizer, is_elementwise

_STEP_COUNT = 3


def get_optimizer_eager_reason(
    config: Config, network: ModuleNetwork, unused_parameters: Collection[str], dtype: torch.dtype
) -> str | None:
    """Return why the optimizer cannot step a pack, or None. Raise if its arguments are invalid."""
    code = locate_training_code(config)
    with seed_global_generators(0), StateTracker(code).preserve():
        if is_elementwise(config.optimizer) and not unused_parameters:
            CustomOptimizer(config.optimizer, [torch.zeros(1, dtype=dtype, requires_grad=True)])
            return None
        module = network.build_initial_module(0)
        generators = capture_generators()
        optimizer = CustomOptimizer(config.optimizer, list(module.parameters()))
        closure = inspect.signature(optimizer.instance.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            # Batching would gain little, and a line search, as in LBFGS, amplifies rounding errors.
            return "its optimizer evaluates the loss for itself"
        if optimizer.overrides_zero_grad:
            return "its optimizer overrides zero_grad"
        if any(list_untraced_features(module)):
            return "its optimizer registers a gradient hook"

        tracker = StateTracker(code, {"model": module, "optimizer": optimizer.instance})
        try:
            is_equal = _compare_steps(config, network, module, optimizer, unused_parameters, dtype)
        except UserError:  # It may need a real loss. If it has a bug, training raises again.
            return "its optimizer cannot step without the module's own backward pass"
        for variable in tracker.list_changes():
            return f"its optimizer changes the variable {format_variable(variable)}"
        if reason := get_random_draw_reason(generators, "its optimizer"):
            return reason
    if is_equal:
        return None
    if unused_parameters:
        return f"its parameter {min(unused_parameters)} gets no gradient, so its optimizer skips it"
    return "its optimizer depends on more than its parameters' values and gradients"


def _compare_steps(
    config: Config,
    network: ModuleNetwork,
    module: torch.nn.Module,
    optimizer: CustomOptimizer,
    unused_parameters: Collection[str],
    dtype: torch.dtype,
) -> bool:
    """Give `optimizer` and a packed one the same gradients, and compare their weights."""
    weights, expected = (torch.zeros(1, network.trainable_size, dtype=dtype) for _ in range(2))
    network.store_weights(module, weights[0])
    gradients, loss = torch.zeros_like(weights), torch.ones((), dtype=dtype)
    packed = PackedOptimizer(config.optimizer, network, weights, gradients, saved_states=[None])
    views, generator = network.get_named_views(gradients[0]), torch.Generator().manual_seed(0)
    used_names = views.keys() - unused_parameters
    parameters = {name: value for name, value in module.named_parameters() if name in used_names}

    def attach_gradients() -> torch.Tensor:
        for name, parameter in parameters.items():
            parameter.grad = views[name].clone()
        return loss

    for instance in (optimizer, packed):
        instance.set_mode("train")
    for _ in range(_STEP_COUNT):
        for name in parameters:
            views[name].normal_(generator=generator)
        optimizer.step(1.0, attach_gradients(), attach_gradients)
        packed.step(1.0, loss, lambda: loss)
    for instance in (optimizer, packed):
        instance.set_mode("eval")
    optimizer.export_state()  # It raises if the state dict cannot be stored.
    network.store_weights(module, expected[0])
    tolerance = 8 * torch.finfo(dtype).eps
    return torch.allclose(weights, expected, tolerance, tolerance / 100, equal_nan=True)
