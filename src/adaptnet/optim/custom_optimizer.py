"""The optimizer that `optimizer._target_` names: on real parameters, or on a pack's buffers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet import custom_code
from adaptnet.config import OptimizerConfig
from adaptnet.errors import UserError
from adaptnet.models.factory import validate_call_arguments
from adaptnet.models.network import Network
from adaptnet.models.state.tracker import StateTracker
from adaptnet.optim.lr_schedulers import set_momentum

# These update each element independently, so they can step a member's weights as one vector.
_ELEMENTWISE_OPTIMIZER_NAMES = (
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    *("RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop"),
)
# Without this, loading casts an optimizer's state to the parameters' dtype. torch 2.11 lacks it.
_preserve_state_dtype = getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)


def is_elementwise(config: OptimizerConfig) -> bool:
    target = custom_code.locate(config._target_ or "", "optimizer._target_")
    return any(target is getattr(torch.optim, name) for name in _ELEMENTWISE_OPTIMIZER_NAMES)


def _create_instance(config: OptimizerConfig, parameters: list[Any], name: str) -> Any:
    target = custom_code.locate(config._target_ or "", "optimizer._target_")
    arguments = custom_code.instantiate_arguments(config.arguments, "optimizer")
    validate_call_arguments(target, name, parameters, **arguments)
    with custom_code.wrap_custom_code_errors(name):
        optimizer = target(parameters, **arguments)
    if not all(hasattr(optimizer, member) for member in ("step", "param_groups", "state_dict")):
        actual_type = type(optimizer).__name__
        raise UserError(f"{name} must return a torch.optim.Optimizer, got {actual_type}.")
    if _is_scheduled(config) and not all(map(_has_learning_rate, optimizer.param_groups)):
        raise UserError(f"{name} has no lr. Remove optimizer.schedule and optimizer.warmup.")
    return optimizer


def _is_scheduled(config: OptimizerConfig) -> bool:
    return config.schedule != "constant" or config.warmup > 0


def _has_learning_rate(group: Mapping[str, Any]) -> bool:
    return isinstance(group.get("lr"), int | float | Tensor)


class CustomOptimizer:
    def __init__(
        self,
        config: OptimizerConfig,
        parameters: list[Tensor],
        param_groups: list[dict[str, Any]] | None = None,
    ) -> None:
        self._name, self._parameters = f"optimizer._target_={config._target_}", parameters
        self.instance = _create_instance(config, param_groups or parameters, self._name)
        self.is_elementwise = is_elementwise(config)
        takes_closure = "closure" in inspect.signature(self.instance.step).parameters
        self._takes_closure = takes_closure and not self.is_elementwise
        self._peak_rates = [group.get("lr") for group in self.instance.param_groups]
        self._is_scheduled, self._has_scheduler = _is_scheduled(config), False
        self._scheduled_rates: list[float] | None = None  # of the last step, under a scheduler

    @property
    def overrides_zero_grad(self) -> bool:
        default = torch.optim.Optimizer.zero_grad
        return getattr(type(self.instance), "zero_grad", default) is not default

    @property
    def lr(self) -> float:
        group = self.instance.param_groups[0]
        return float(group["lr"]) if _has_learning_rate(group) else 0.0

    def set_group_values(self, values: Sequence[float]) -> None:
        """Set the next step's rate for each group, followed by any momentum for each."""
        groups = self.instance.param_groups
        if self._scheduled_rates not in (None, [group["lr"] for group in groups]):
            raise UserError(
                f"{self._name} changes its own lr, which optimizer.scheduler would overwrite. "
                "Remove optimizer.scheduler."
            )
        self._peak_rates, self._is_scheduled = list(values[: len(groups)]), True
        self._has_scheduler = True
        for group, momentum in zip(groups, values[len(groups) :], strict=False):
            set_momentum(group, momentum)

    def set_mode(self, mode: str) -> None:
        """Set `mode` to "train" or "eval". A schedule-free optimizer has weights for each."""
        if hasattr(self.instance, "train") and hasattr(self.instance, "eval"):
            with custom_code.wrap_custom_code_errors(self._name):
                getattr(self.instance, mode)()

    def zero_grad(self) -> None:
        if self.overrides_zero_grad:
            with custom_code.wrap_custom_code_errors(self._name):
                self.instance.zero_grad()
            return
        for parameter in self._parameters:
            parameter.grad = None

    def step(self, lr_factor: float, loss: Tensor, recompute_loss: Callable[[], Tensor]) -> None:
        """Step on the current gradients of `loss`. `recompute_loss` recomputes both."""
        if self._is_scheduled:
            for group, peak in zip(self.instance.param_groups, self._peak_rates, strict=True):
                group["lr"] = peak * lr_factor
        if self._has_scheduler:
            self._scheduled_rates = [group["lr"] for group in self.instance.param_groups]
        if not self._takes_closure:
            with custom_code.wrap_custom_code_errors(self._name):
                self.instance.step()
            return

        cached_weights: list[Tensor] | None = [p.detach().clone() for p in self._parameters]

        def closure() -> Tensor:
            nonlocal cached_weights
            is_cached = cached_weights and all(map(torch.equal, cached_weights, self._parameters))
            cached_weights = None
            return loss if is_cached else recompute_loss()

        with custom_code.wrap_custom_code_errors(self._name):
            self.instance.step(closure)

    def load_state(self, state: dict[str, Any]) -> None:
        instance = self.instance
        # A setting that could not be saved, such as a function, keeps its initial value.
        initial_groups = instance.state_dict()["param_groups"]
        pairs = zip(initial_groups, state["param_groups"], strict=True)
        merged = [initial | saved for initial, saved in pairs]
        groups = instance.param_groups
        with custom_code.wrap_custom_code_errors(self._name), _preserve_state_dtype():
            instance.load_state_dict({**state, "param_groups": merged})
        if "param_groups" in vars(instance):  # An inner optimizer may share the original groups.
            for group, loaded in zip(groups, instance.param_groups, strict=True):
                group.update(loaded)
            instance.param_groups = groups

    def export_state(self) -> dict[str, Any]:
        """Return the state dict as tensors and plain data, valid until the next step."""
        state = self.instance.state_dict()
        groups = [{k: v for k, v in g.items() if not callable(v)} for g in state["param_groups"]]
        return self._to_serializable({**state, "param_groups": groups})

    def _to_serializable(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            return value.detach()
        if isinstance(value, Mapping):
            return dict(map(self._to_serializable, value.items()))
        if type(value) in (list, tuple):
            return type(value)(map(self._to_serializable, value))
        raise UserError(
            f"{self._name} has a {type(value).__name__} in its state dict, which a checkpoint "
            "cannot hold. Store only tensors, numbers, strings, lists and dicts there."
        )


class PackedOptimizer(CustomOptimizer):
    """Updates one member or, if it is elementwise, several that have the same config."""

    def __init__(
        self,
        config: OptimizerConfig,
        network: Network,
        weights: Tensor,
        grads: Tensor,
        saved_states: Sequence[Any],
    ) -> None:
        """Bind (M, trainable size) `weights` and `grads`. `export_states` gave `saved_states`."""
        self._member_count, self._weight_views, self._grads = len(weights), [weights], [grads]
        if not is_elementwise(config):
            self._weight_views = list(network.get_named_views(weights[0]).values())
            self._grads = list(network.get_named_views(grads[0]).values())
        super().__init__(config, [nn.Parameter(view) for view in self._weight_views])
        if state := saved_states[0]:
            self.load_state(_stack_member_states(saved_states) if self.is_elementwise else state)

    def step(self, lr_factor: float, loss: Tensor, recompute_loss: Callable[[], Tensor]) -> None:
        def recompute_in_pack() -> Tensor:
            self._reattach_weights()
            value = recompute_loss()
            self._attach_grads()
            return value

        self._attach_grads()
        super().step(lr_factor, loss, recompute_in_pack)
        self._reattach_weights()

    def create_tracker(self) -> StateTracker:
        """Track the optimizer's attributes, in which its parameters count as references."""
        parameters = nn.ParameterList(self._parameters)
        return StateTracker({}, {"model": parameters, "optimizer": self.instance})

    def _attach_grads(self) -> None:
        for parameter, grad in zip(self._parameters, self._grads, strict=True):
            parameter.grad = grad

    def _reattach_weights(self) -> None:
        """Copy back into the pack's buffer any parameter whose `data` the optimizer replaced."""
        for parameter, view in zip(self._parameters, self._weight_views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def export_states(self) -> list[dict[str, Any]]:
        """Return each member's part of the state dict."""
        state = self.export_state()
        if not self.is_elementwise:
            return [state]
        return [_extract_member_state(state, row) for row in range(self._member_count)]


def unpack_state(
    config: OptimizerConfig, state: dict[str, Any], network: Network, *names_by_group: list[str]
) -> dict[str, Any]:
    """Convert a member's `PackedOptimizer` state to that of an optimizer on these parameters."""
    parameter_names = [name for group in names_by_group for name in group]
    names = list(network.get_named_views(torch.empty(network.trainable_size, device="meta")))
    if is_elementwise(config):
        flat = state["state"].get(0, {})
        views = {key: network.get_named_views(value) for key, value in flat.items() if value.ndim}
        entries = {
            name: {key: (views[key][name] if key in views else flat[key]).clone() for key in flat}
            for name in names
        }
    elif names == parameter_names:
        return state
    elif len(state["param_groups"]) > 1:
        raise UserError(
            "This run must now train eagerly, and its optimizer's parameter groups cannot be "
            "converted. Delete its checkpoints directory, and resume it to train from the start."
        )
    else:  # A pack's optimizer lacks the frozen parameters, so the indices differ.
        entries = {names[index]: entry for index, entry in state["state"].items()}
    by_index = {parameter_names.index(name): entry for name, entry in entries.items()}
    groups = [
        {**state["param_groups"][0], "params": list(map(parameter_names.index, group))}
        for group in names_by_group
    ]
    return {**state, "state": by_index, "param_groups": groups}


def _extract_member_state(state: dict[str, Any], index: int) -> dict[str, Any]:
    """Return member `index`'s part of an elementwise optimizer's state. Scalars are shared."""
    entries = state["state"].get(0, {}).items()  # SGD without momentum has no state.
    extracted = {key: (value[index] if value.ndim else value).clone() for key, value in entries}
    return {**state, "state": {0: extracted}}


def _stack_member_states(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    entries = [state["state"][0] for state in states]
    stacked = {
        key: torch.stack([entry[key] for entry in entries]) if value.ndim else value.clone()
        for key, value in entries[0].items()
    }
    return {**states[0], "state": {0: stacked}}
