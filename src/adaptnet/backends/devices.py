"""Queries the devices and the cores, and configures PyTorch's threads."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from adaptnet import memory
from adaptnet.config import Config
from adaptnet.errors import UserError

_thread_count_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, and the child would wait for them for ever.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def has_gpu() -> bool:
    """Ask the driver's management library where there is one, which does not start CUDA."""
    return torch.cuda.device_count() > 0


def validate_device(config: Config) -> None:
    """Raise if `trainer.device` names a GPU that this machine does not have."""
    if config.trainer.is_gpu_requested:
        resolve_device(config, "cuda")


def resolve_device(config: Config, device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    name = config.trainer.device
    if not torch.cuda.is_available():
        reason = "no GPU is visible" if torch.version.cuda else "this build of PyTorch has no CUDA"
        raise UserError(f"trainer.device={name}, but {reason}. Use trainer.device=cpu.")
    # Under torchrun each rank takes its own GPU, unless the config names one.
    gpu_count = torch.cuda.device_count()
    index = int(name.partition(":")[2] or int(os.environ.get("LOCAL_RANK", 0)) % gpu_count)
    if index >= gpu_count:
        raise UserError(f"trainer.device={name}, but the last GPU here is cuda:{gpu_count - 1}.")
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def get_free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return memory.get_available_memory()
    try:
        free = torch.cuda.mem_get_info(device)[0]
    except RuntimeError as error:  # The first call starts CUDA, for which there may be no room.
        raise UserError(
            f"{device} cannot be used ({str(error).splitlines()[0]}). See whether another program "
            "holds it, with nvidia-smi, or use trainer.device=cpu."
        ) from error
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def copy_to_device(values: np.ndarray, out: Tensor) -> None:
    """Copy to the device without waiting for the work that is queued there."""
    source = torch.from_numpy(values)
    if out.is_cuda:
        source = source.to(out.dtype).pin_memory()
    out.copy_(source, non_blocking=True)


def get_core_count() -> int:
    """Return PyTorch's thread count, which honors OMP_NUM_THREADS, within the CPU affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with _thread_count_lock:
        return min(torch.get_num_threads(), allowed or 1)


def _set_local_thread_count(thread_count: int) -> None:
    """Set the calling thread's count alone. PyTorch would also apply it to every new thread."""
    with _thread_count_lock, ThreadPoolExecutor(1) as other_thread:
        if torch.get_num_threads() != thread_count:
            default_count = other_thread.submit(torch.get_num_threads).result()
            torch.set_num_threads(thread_count)
            other_thread.submit(torch.set_num_threads, default_count).result()


@contextmanager
def configure_compute_thread(torch_thread_count: int) -> Iterator[None]:
    """Configure the calling thread for training, and restore it afterwards."""
    with _thread_count_lock:
        previous_count = torch.get_num_threads()
    was_flushing = torch.tensor(1e-40, dtype=torch.float32).mul(1).item() == 0
    _set_local_thread_count(torch_thread_count)
    # A dead unit's moments decay into denormal numbers, which are many times slower to work on.
    torch.set_flush_denormal(True)
    try:
        with np.errstate(all="ignore"):  # A member that diverges is caught by its loss.
            yield
    finally:
        torch.set_flush_denormal(was_flushing)
        _set_local_thread_count(previous_count)
