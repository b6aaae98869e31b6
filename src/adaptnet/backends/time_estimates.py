"""The cost model: training times, good to a factor of about two, for placement and planning."""

from collections.abc import Sequence
from dataclasses import dataclass

from adaptnet.backends.resource_estimates import ResourceEstimate

_CORE_FLOPS = 1e11
_KERNEL_DISPATCH_SECONDS = 2e-7  # in one step
_AUTOGRAD_STEP_SECONDS = {"cpu": 0.5e-3, "cuda": 1e-3}  # in Python, unless a CUDA graph replays it
_EPOCH_SECONDS = {"cpu": 100e-6, "cuda": 400e-6}  # on the host, for a pack
_EVALUATION_SECONDS = 4e-6  # to record and log one member's
_JOB_SECONDS = 2e-3  # to write its run directory
_GPU_PACK_SECONDS = 0.03  # to build it, and capture its graphs


@dataclass(frozen=True)
class TimeEstimate:
    """The training time of one pack."""

    critical_path_seconds: float  # on an idle device, since steps are sequential
    busy_seconds: float  # for which it occupies one core, or the whole GPU
    host_seconds: float = 0.0  # beside a GPU

    @property
    def standalone_seconds(self) -> float:
        return max(self.critical_path_seconds, self.busy_seconds)


def get_longest(estimates: Sequence[ResourceEstimate]) -> ResourceEstimate:
    return max(estimates, key=lambda estimate: estimate.step_count)


def estimate_cpu_time(
    estimates: Sequence[ResourceEstimate], thread_count: int, uses_autograd: bool
) -> TimeEstimate:
    longest = get_longest(estimates)
    python_seconds = _estimate_python_seconds(longest, "cpu", uses_autograd) * uses_autograd
    compute_seconds = longest.step_count * longest.step_flops / (_CORE_FLOPS * thread_count)
    busy_seconds = estimate_compute_seconds(estimates) + estimate_overhead_seconds(estimates)
    return TimeEstimate(python_seconds + compute_seconds, python_seconds + busy_seconds)


def estimate_gpu_host_seconds(estimates: Sequence[ResourceEstimate]) -> float:
    longest = get_longest(estimates)
    python_seconds = _estimate_python_seconds(longest, "cuda", not longest.is_graph_capturable)
    return _GPU_PACK_SECONDS + python_seconds + estimate_overhead_seconds(estimates)


def _estimate_python_seconds(
    estimate: ResourceEstimate, device_type: str, uses_autograd: bool
) -> float:
    step_seconds = estimate.step_count * _AUTOGRAD_STEP_SECONDS[device_type] * uses_autograd
    return step_seconds + estimate.epoch_count * _EPOCH_SECONDS[device_type]


def estimate_concurrent_seconds(times: Sequence[TimeEstimate], core_count: int = 1) -> float:
    """Estimate the time for packs that share `core_count` cores, or one GPU."""
    critical_path_seconds = max(time.critical_path_seconds for time in times)
    busy_seconds = sum(time.busy_seconds for time in times) / core_count
    return max(critical_path_seconds, busy_seconds) + sum(time.host_seconds for time in times)


def estimate_compute_seconds(estimates: Sequence[ResourceEstimate]) -> float:
    """Estimate the arithmetic's time on one core."""
    return sum(
        estimate.step_count * (estimate.step_flops / _CORE_FLOPS + _KERNEL_DISPATCH_SECONDS)
        for estimate in estimates
    )


def estimate_overhead_seconds(estimates: Sequence[ResourceEstimate]) -> float:
    """Estimate Python's time for the jobs' files."""
    evaluation_count = sum(estimate.evaluation_count for estimate in estimates)
    return _JOB_SECONDS * len(estimates) + _EVALUATION_SECONDS * evaluation_count
