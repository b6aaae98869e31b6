"""Detects what a step does besides computing a loss and its gradient."""

import sys
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from adaptnet.models.module_network import ModuleNetwork
from adaptnet.models.module_state import list_modules_with_extra_state
from adaptnet.models.randomness import capture_generators
from adaptnet.models.state.codec import CPU, Encoded
from adaptnet.models.state.tracker import Variable, format_variable

_LIBRARY_DIRECTORIES = Path(torch.__file__).parent, Path(__file__).parents[2]
_READS_VALUES_REASON = "it reads a tensor's values into Python or NumPy"
# Neither a trace nor `vmap` sees these.
_UNTRACED_CALLS = {
    "data.__set__": "it assigns to a tensor's .data",
    "set_": "it replaces a tensor's storage",
    "grad.__get__": "it reads a tensor's .grad",
    "grad.__set__": "it assigns to a tensor's .grad",
    **dict.fromkeys(("numpy", "tolist", "__array__"), _READS_VALUES_REASON),
}
# A trace sees these, and `vmap` does not.
_UNBATCHED_CALLS = {
    "register_hook": "it registers a gradient hook",
    "retain_grad": "it retains a gradient",
}


class CallRecorder(TorchFunctionMode):
    """Records the first PyTorch calls that tracing and `vmap` cannot follow."""

    def __init__(self, traced_calls: Collection[str] = ()) -> None:
        """`traced_calls` are exceptions from the calls that rule out tracing."""
        super().__init__()
        self._reasons = {k: v for k, v in _UNTRACED_CALLS.items() if k not in traced_calls}
        self.untraced_reason: str | None = None
        self.unbatched_reason: str | None = None
        self._outer_frame = sys._getframe(1)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{getattr(function.__self__, '__name__', '')}.{name}"
        self.unbatched_reason = self.unbatched_reason or _UNBATCHED_CALLS.get(name)
        generator_state = torch.get_rng_state()
        result, reason = function(*args, **(kwargs or {})), self._reasons.get(name)
        if not torch.equal(generator_state, torch.get_rng_state()):
            reason = f"it draws PyTorch random numbers in {name}"
        if reason and not self.untraced_reason:
            self.untraced_reason = reason + self._format_calling_line()
        return result

    def _format_calling_line(self) -> str:
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame is self._outer_frame:
                break
            path = Path(frame.f_code.co_filename)
            if not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES)):
                return f" at {path.name}, line {line}"
        return ""


class PoisonValue:
    """Replaces a variable's value, so that any use of the variable raises."""

    def __bool__(self) -> bool:
        raise TypeError("The variable was read.")

    def __eq__(self, other: object) -> bool:
        raise TypeError("The variable was read.")


def list_untraced_features(module: nn.Module) -> Iterator[str]:
    """Yield a reason for each hook or state that only the real module has."""
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            yield f"its parameter {name} has a gradient hook"
    for _, submodule in list_modules_with_extra_state(module):
        yield f"{type(submodule).__name__} has extra state"


def get_random_draw_reason(
    generators_before: dict[str, Encoded], subject: str, device: torch.device = CPU
) -> str | None:
    """Return a reason that starts with `subject`, if a global generator has advanced."""
    for name, state in capture_generators(device).items():
        if state != generators_before[name]:
            return f"{subject} draws {name} random numbers"
    return None


def get_construction_reason(
    network: ModuleNetwork, seed: int, dtype: torch.dtype, scratch_variables: Collection[Variable]
) -> str | None:
    """Return a reason if an attribute varies by seed, since a pack's members share one module."""
    for variable in network.list_varying_attributes(seed, dtype):
        if variable not in scratch_variables:
            name = format_variable(variable)
            return f"its attribute {name} differs between jobs, and is not a buffer"
    return None
