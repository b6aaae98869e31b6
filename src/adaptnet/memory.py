"""Measures the available memory, and rejects operations that need more."""

import sys
from pathlib import Path

import psutil

from adaptnet.errors import UserError


def get_available_memory() -> int:
    """Return the bytes that free RAM, the ulimits and the cgroup limits leave this process."""
    limits = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - used)
        limits += [limit - usage.rss for limit in _read_cgroup_limits()]
    return max(0, min(limits))


def _read_cgroup_limits(
    cgroup_file: Path = Path("/proc/self/cgroup"), cgroup_root: Path = Path("/sys/fs/cgroup")
) -> list[int]:
    """Read the memory limits of containers and SLURM, which free RAM does not reflect."""
    files = []
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, path = line.split(":", 2)
        cgroup = Path(path.lstrip("/"))
        groups = (cgroup, *cgroup.parents)  # An ancestor's limit applies too.
        if not controllers:  # version 2
            files += [cgroup_root / group / "memory.max" for group in groups]
        elif "memory" in controllers.split(","):  # version 1
            files += [cgroup_root / "memory" / group / "memory.limit_in_bytes" for group in groups]
    texts = [file.read_text().strip() for file in files if file.exists()]
    return [int(text) for text in texts if text.isdigit()]


def require_memory(
    required_bytes: int, operation: str, hint: str, available_bytes: int | None = None
) -> None:
    """Raise if `required_bytes` exceeds `available_bytes`, by default the free host memory."""
    available_bytes = get_available_memory() if available_bytes is None else available_bytes
    if required_bytes > available_bytes:
        raise UserError(
            f"{operation} needs about {format_bytes(required_bytes)} of memory, and "
            f"{format_bytes(available_bytes)} is free. {hint}"
        )


def format_bytes(byte_count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if byte_count >= size:
            return f"{byte_count / size:,.1f} {unit}"
    return f"{byte_count / 1e3:.0f} kB"
