"""What runs a kernel, and the arenas that it runs on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from adaptnet.compiler.gpu.kernel import DeviceLimits, GpuKernel

# Queues a launch on PyTorch's current stream. It takes the addresses of the blocks' arenas, as a
# tensor on the device, and the kernel's other arguments. It returns a function that gives the
# launch's duration in seconds, once it has finished.
Launcher = Callable[[Tensor, Sequence[int]], Callable[[], float]]


class Device(Protocol):
    target: str  # as `metrics.json` records it
    torch_device: torch.device
    limits: DeviceLimits

    def load_kernel(self, kernel: GpuKernel) -> Future[Launcher]:
        """Start to compile `kernel`."""


class Arenas:
    """The memory of several jobs, each initialized with the values of the program's arrays."""

    def __init__(self, kernel: GpuKernel, job_count: int, device: torch.device) -> None:
        self._kernel = kernel
        self._bytes = torch.zeros(job_count, kernel.arena_bytes, dtype=torch.uint8, device=device)
        self.addresses = self._bytes.data_ptr() + kernel.arena_bytes * np.arange(job_count)
        for allocation in kernel.persistent_allocations:
            if (array := allocation.array.reshape(-1).view(np.int32)).any():
                self.assign(array, array)

    def get_view(self, array: np.ndarray) -> Tensor:
        """Return every job's copy of `array`, as a (jobs, *shape) tensor."""
        offset = self._kernel.get_arena_offset(array)
        assert offset is not None
        elements = self._bytes.view(getattr(torch, array.dtype.name))
        strides = (stride // array.itemsize for stride in array.strides)
        shape = len(elements), *array.shape
        return elements.as_strided(shape, (elements.stride(0), *strides), offset // array.itemsize)

    def assign(self, array: np.ndarray, values: np.ndarray) -> None:
        """Set the copies of `array`, if the kernel uses it. `values` broadcasts along the jobs."""
        if self._kernel.get_arena_offset(array) is not None:
            view = self.get_view(array)
            view.copy_(upload_array(values.astype(array.dtype), view.device))


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
