"""Exports a module's Python state for checkpoints, and restores it into a new module."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn

from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.network import Network
from adaptnet.models.state.codec import CPU, Codec, Encoded, find_opaque, has_only_scalars
from adaptnet.models.state.tracker import (
    Snapshot,
    StateTracker,
    StoredVariables,
    create_storage_error,
)
from adaptnet.models.weight_layout import get_named_tensors


class PythonState(TypedDict):
    """All that a module needs besides its weight vector. It is plain data."""

    variables: StoredVariables
    tensors: dict[str, Tensor]  # the parameters and buffers that the vector cannot hold exactly
    frozen: list[str]  # the parameters that require no gradient
    extra_states: dict[str, Encoded]  # from `get_extra_state`, by the name of the submodule


def export_state(
    module: nn.Module, network: ModuleNetwork, variables: StoredVariables, dtype: torch.dtype
) -> PythonState:
    """Return the state of `module` that a weight vector of `dtype` does not hold."""
    tensors = {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in get_named_tensors(module).items()
        if not network.can_store_tensor(name, tensor, dtype)
        or name not in network.slot_names_by_key
    }
    extra_states = {}
    for name, submodule in list_modules_with_extra_state(module):
        extra_states[name] = Codec(max_array_bytes=math.inf).encode(submodule.get_extra_state())
        if opaque := find_opaque(extra_states[name]):
            method = f"{type(submodule).__name__}.get_extra_state()"
            raise create_storage_error(method, opaque.describe())
    frozen = [name for name, tensor in module.named_parameters() if not tensor.requires_grad]
    return PythonState(
        variables=variables, tensors=tensors, frozen=frozen, extra_states=extra_states
    )


def list_modules_with_extra_state(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, submodule in module.named_modules():
        if type(submodule).get_extra_state is not nn.Module.get_extra_state:
            yield name, submodule


def load_state(
    module: nn.Module,
    state: PythonState,
    tracker: StateTracker,
    device: torch.device,
    include_globals: bool = True,
) -> None:
    """Restore `state` into a new `module`, which `tracker` tracks."""
    for name, tensor in state["tensors"].items():
        owner_name, _, tensor_name = name.rpartition(".")
        owner = module.get_submodule(owner_name)
        if isinstance(current := getattr(owner, tensor_name, None), Tensor):
            current.data = tensor.to(device, copy=True)
        else:
            owner.register_buffer(tensor_name, tensor.to(device, copy=True))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in state["frozen"])
    load_extra_states(module, state["extra_states"], device)
    tracker.load(state["variables"], include_globals)


def load_extra_states(
    module: nn.Module, extra_states: Mapping[str, Encoded], device: torch.device
) -> None:
    for name, submodule in list_modules_with_extra_state(module):
        if name in extra_states:
            submodule.set_extra_state(Codec(device).decode(extra_states[name]))


def restore_module(
    network: Network, weights: Tensor, seed: int, state: PythonState | None
) -> nn.Module:
    """Create a module on the CPU, in evaluation mode. The globals in `state` are not assigned."""
    module = network.create_module(weights, seed)
    if state is not None:
        tracker = StateTracker(cast(ModuleNetwork, network).custom_code, {"model": module})
        load_state(module, state, tracker, CPU, include_globals=False)
    return module.eval()


def complete_state_dict(
    state_dict: dict[str, Any], network: ModuleNetwork, state: PythonState
) -> dict[str, Any]:
    """Add the entries that the module's own `state_dict()` has beyond the weight vector."""
    tensors = state["tensors"].items()
    entries: dict[str, Any] = {
        name: tensor for name, tensor in tensors if name in state_dict or name not in network.slots
    }
    for name, encoded in state["extra_states"].items():
        if _is_plain_data(value := Codec().decode(encoded)):
            entries[f"{name}._extra_state".lstrip(".")] = value
    return state_dict | entries


def _is_plain_data(value: Any) -> bool:
    """Return whether `torch.load(weights_only=True)` accepts `value`."""
    if type(value) is dict:
        return has_only_scalars(value) and all(map(_is_plain_data, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, Tensor) or has_only_scalars([value])


def bind_globals(
    module: nn.Module, custom_code: Mapping[str, Any], variables: StoredVariables
) -> None:
    """Make each call of `module` see the stored values of the globals that training changed."""
    tracker = StateTracker(custom_code, {"model": module})
    if not tracker.select_globals(variables):
        return
    snapshots: list[Snapshot] = []

    def assign_stored(*_: Any) -> None:
        snapshots.append(tracker.capture())
        tracker.assign_globals(variables)

    def restore_previous(*_: Any) -> None:
        tracker.roll_back(snapshots.pop(), only_globals=True)

    module.register_forward_pre_hook(assign_stored, prepend=True)
    module.register_forward_hook(restore_previous, always_call=True)
