"""Runs a large network's forward passes for the verdict on the GPU that has just trained it."""

import torch
from torch import Tensor, nn

from adaptnet.backends import devices
from adaptnet.config import Config

_MIN_WEIGHT_COUNT = 2**19  # Below this, a core takes about 0.1 s for the verdict's rows.
_BYTES_PER_WEIGHT = 32  # copies in float64 and in the training dtype, with a margin
_ACTIVATION_BYTES = 2**29


class OffloadedModule(nn.Module):
    """Runs `module` on `device`. Its inputs, outputs and their gradients are on the CPU."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self._device = module.to(device), device

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.to(self._device)).cpu()


def find_started_gpu(config: Config) -> torch.device | None:
    """Return the GPU that `config` may train on, if this process has already started CUDA."""
    if config.trainer.device == "cpu" or not torch.cuda.is_initialized():
        return None
    return devices.resolve_device(config, "cuda")


def offload_module(module: nn.Module, config: Config) -> OffloadedModule | None:
    """Move a built-in `module` to the GPU, or return None if it should stay on the CPU."""
    weight_count = sum(parameter.numel() for parameter in module.parameters())
    if weight_count < _MIN_WEIGHT_COUNT or (device := find_started_gpu(config)) is None:
        return None
    if devices.get_free_bytes(device) < _BYTES_PER_WEIGHT * weight_count + _ACTIVATION_BYTES:
        return None
    return OffloadedModule(module, device)
