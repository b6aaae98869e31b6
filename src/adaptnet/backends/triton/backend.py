"""The Triton backend: which jobs it supports, and what they cost. Triton is imported on use."""

import importlib.util
from collections.abc import Sequence

import torch

from adaptnet.backends.batched.backend import BatchedBackend
from adaptnet.backends.batched.stepper import PackStepper
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.time_estimates import TimeEstimate, estimate_gpu_host_seconds, get_longest
from adaptnet.backends.triton.requirements import TritonRequirements

# Fitted to an H100's steps, in seconds and in seconds for each operation: the time of one member
# alone, and its fraction of the whole card.
_LATENCY_COSTS, _THROUGHPUT_COSTS = (11e-6, 9.2e-12), (18e-9, 6.7e-14)


class TritonBackend(BatchedBackend):
    name = "triton"
    is_thread_safe = False  # Triton's interpreter is not.
    compile_seconds = 5.0

    def get_stepper_class(self) -> type[PackStepper]:
        from adaptnet.backends.triton.stepper import TritonStepper

        return TritonStepper

    def estimate_time(
        self, estimates: Sequence[ResourceEstimate], device_type: str, core_count: int = 1
    ) -> TimeEstimate:
        longest = get_longest(estimates)
        step_seconds, member_seconds = (
            overhead + rate * longest.step_flops
            for overhead, rate in (_LATENCY_COSTS, _THROUGHPUT_COSTS)
        )
        busy_seconds = member_seconds * sum(estimate.step_count for estimate in estimates)
        host_seconds = estimate_gpu_host_seconds(estimates)
        return TimeEstimate(longest.step_count * step_seconds, busy_seconds, host_seconds)

    def select_thread_counts(
        self, estimate: ResourceEstimate, core_count: int, max_torch_thread_count: int
    ) -> tuple[int, int]:
        return 1, 1


def get_unsupported_reason(requirements: TritonRequirements, device: torch.device) -> str | None:
    if requirements.unsupported_reason:
        return requirements.unsupported_reason
    if importlib.util.find_spec("triton") is None:
        return "the triton package, which comes with PyTorch's CUDA builds for Linux, is missing"
    from adaptnet.backends.triton import support

    return support.get_unsupported_reason(requirements, device)
