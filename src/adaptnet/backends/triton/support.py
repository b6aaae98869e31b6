"""Checks whether the triton backend can run on a device."""

import functools

import torch
import triton

from adaptnet.backends.triton.codegen import is_interpreter_enabled
from adaptnet.backends.triton.requirements import TritonRequirements
from adaptnet.errors import format_error

_MIN_TRITON_VERSION = "3.6"
_MIN_COMPUTE_CAPABILITY = (8, 0)  # the first with TF32 and bfloat16 tensor cores


def get_unsupported_reason(requirements: TritonRequirements, device: torch.device) -> str | None:
    if torch.torch_version.TorchVersion(triton.__version__) < _MIN_TRITON_VERSION:
        return f"it requires Triton {_MIN_TRITON_VERSION} or newer, got {triton.__version__}"
    if is_interpreter_enabled():
        if requirements.dtype == "bfloat16":
            return "Triton's interpreter cannot multiply bfloat16 matrices"
    elif reason := _get_device_unsupported_reason(device):
        return reason
    return None


@functools.cache
def _get_device_unsupported_reason(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it requires a GPU, or TRITON_INTERPRET=1 for a slow check on the CPU"
    if torch.version.hip or torch.cuda.get_device_capability(device) < _MIN_COMPUTE_CAPABILITY:
        return "it requires an NVIDIA GPU of compute capability 8.0 or more"
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's own C extension
    except Exception as error:  # No C compiler, no Python headers, a read-only cache...
        return f"Triton did not start ({format_error(error)})"
    return None
