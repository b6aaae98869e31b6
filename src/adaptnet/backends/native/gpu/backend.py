"""The native backend on a GPU: which jobs it supports, and what they cost."""

__lazy_modules__ = ["adaptnet.backends.native.job_tracing"]

import importlib.util
from collections.abc import Callable, Sequence

import torch

from adaptnet.backends.native.job_tracing import trace_job
from adaptnet.backends.protocol import Backend, Session
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.time_estimates import TimeEstimate, estimate_gpu_host_seconds, get_longest

_MIN_COMPUTE_CAPABILITY = (8, 0)  # the first with TF32 tensor cores
_MAX_WEIGHT_COUNT = 2**22
_MAX_KERNEL_COUNT = 1000  # in a step; more would take minutes to compile
_ARENA_BYTES = 2**20 + 2**17  # the slots and the tables of steps
# These are not measured: a step's barriers, and half of the float32 peak of an H100.
_STEP_SECONDS, _MULTIPROCESSOR_FLOPS, _MULTIPROCESSOR_COUNT = 5e-6, 2e11, 132
_MAX_RESIDENT_WEIGHT_BYTES = 80 * 1024  # With their gradients, these leave room for activations.


class NativeGpuBackend(Backend):
    name = "native"
    compile_seconds = 3.0

    def get_session_factory(self, is_closed_form: bool) -> Callable[..., Session]:
        from adaptnet.backends.native.gpu.session import GpuSession

        return GpuSession

    def estimate_pack_bytes(self, estimates: Sequence[ResourceEstimate], device_type: str) -> int:
        data_bytes = {estimate.data_key: estimate.data_bytes for estimate in estimates}
        # A member has a second arena while it is scored.
        member_bytes = (2 * (x.workspace_bytes + _ARENA_BYTES) + x.state_bytes for x in estimates)
        return sum(member_bytes) + sum(data_bytes.values())

    def estimate_time(
        self, estimates: Sequence[ResourceEstimate], device_type: str, core_count: int = 1
    ) -> TimeEstimate:
        longest = get_longest(estimates)
        compute_seconds = longest.step_flops / _MULTIPROCESSOR_FLOPS
        step_count = sum(estimate.step_count for estimate in estimates)
        return TimeEstimate(
            longest.step_count * (_STEP_SECONDS + compute_seconds),
            step_count * compute_seconds / _MULTIPROCESSOR_COUNT,
            estimate_gpu_host_seconds(estimates),
        )

    def is_suited(self, estimate: ResourceEstimate, job_count: int) -> bool:
        """A wide network, or a sweep that cannot fill the card, stays on batched matmuls."""
        is_resident = estimate.weight_bytes <= _MAX_RESIDENT_WEIGHT_BYTES
        return is_resident and 2 * job_count >= _MULTIPROCESSOR_COUNT

    def select_thread_counts(
        self, estimate: ResourceEstimate, core_count: int, max_torch_thread_count: int
    ) -> tuple[int, int]:
        return 1, 1


def get_job_unsupported_reason(spec: TrainingSpec) -> str | None:
    """Return why a GPU cannot run a job that compiles for a CPU, or None."""
    if (size := spec.network.vector_size) > _MAX_WEIGHT_COUNT:
        return f"on a GPU it supports up to {_MAX_WEIGHT_COUNT:,} weights, got {size:,}"
    count = len(trace_job(spec).get_gradient_schedule(spec.batch_size).steps)
    if count > _MAX_KERNEL_COUNT:
        return (
            f"on a GPU a step may have up to {_MAX_KERNEL_COUNT:,} fused operations, got {count:,}"
        )
    return None


def get_device_unsupported_reason(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    if torch.version.hip or torch.cuda.get_device_capability(device) < _MIN_COMPUTE_CAPABILITY:
        return "it requires an NVIDIA GPU of compute capability 8.0 or more"
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return "the cuda-bindings package is missing"
    return None
