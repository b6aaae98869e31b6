"""Creates a GPU's primary context in the background. It does not import PyTorch.

That takes about a second, without the GIL. PyTorch later attaches to the same context.
"""

import ctypes
import functools
import os
import re
import sys
from contextlib import suppress

from adaptnet.parallel import start_in_thread

_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@functools.cache
def start_cuda_context(device_name: str) -> None:
    """Start the GPU, if the `trainer.device` in `device_name` names one.

    The driver reads CUDA_VISIBLE_DEVICES once, so the job's environment must be in effect.
    """
    if match := re.fullmatch(r"cuda(?::(\d+))?", device_name):
        start_in_thread(lambda: _retain_primary_context(match[1]))


def _retain_primary_context(requested_index: str | None) -> None:
    """Ignore any failure, which `devices.resolve_device` and `get_free_bytes` then report."""
    with suppress(OSError):
        driver = ctypes.CDLL(_DRIVER_LIBRARY)
        count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
        if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)) or not count.value:
            return
        index = int(requested_index or int(os.environ.get("LOCAL_RANK", 0)) % count.value)
        if not driver.cuDeviceGet(ctypes.pointer(device), index):
            driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device)
