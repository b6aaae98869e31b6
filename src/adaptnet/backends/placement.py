"""Chooses each job's device, backend and threads: as requested, or whichever ends soonest."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from adaptnet import memory
from adaptnet.backends import devices
from adaptnet.backends.batched.backend import BatchedBackend
from adaptnet.backends.eager.backend import EagerBackend
from adaptnet.backends.native import backend as native
from adaptnet.backends.native.gpu import backend as native_gpu
from adaptnet.backends.native.gpu.emulation import get_emulation_mode
from adaptnet.backends.protocol import Backend, ExecutionContext
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.time_estimates import TimeEstimate, estimate_concurrent_seconds
from adaptnet.backends.triton import backend as triton
from adaptnet.backends.triton.requirements import TritonRequirements
from adaptnet.config import Config
from adaptnet.errors import UserError

NATIVE, NATIVE_GPU = native.NativeBackend(), native_gpu.NativeGpuBackend()
TRITON, BATCHED, EAGER = triton.TritonBackend(), BatchedBackend(), EagerBackend()
_BACKENDS_BY_NAME = {backend.name: backend for backend in (NATIVE, TRITON, BATCHED)}

_CUDA_START_SECONDS = 1.5
# `auto` takes a compiled kernel only on cards on which it has passed the GPU check, and been timed.
_MEASURED_CAPABILITIES: dict[Backend, list[tuple[int, int]]] = {NATIVE_GPU: [], TRITON: [(9, 0)]}


def get_backend(spec: TrainingSpec, device_type: str = "cpu") -> Backend:
    if spec.eager_reason:
        return EAGER
    if spec.backend == NATIVE.name and _uses_gpu_target(spec.config, device_type):
        return NATIVE_GPU
    return _BACKENDS_BY_NAME[spec.backend]


def _uses_gpu_target(config: Config, device_type: str) -> bool:
    is_gpu = device_type == "cuda" or get_emulation_mode()
    return bool(is_gpu) and not config.is_closed_form


@dataclass(frozen=True)
class Placement:
    backend: Backend
    device_type: str = "cpu"

    @property
    def label(self) -> str:
        suffix = {TRITON: " with triton", NATIVE_GPU: " with GPU kernels"}.get(self.backend, "")
        return self.device_type + suffix

    def require_memory(self, estimate: ResourceEstimate, available_bytes: int) -> None:
        fix = "Lower model.width, model.depth or trainer.batch_size."
        if self.device_type == "cuda":
            fix += " Or train on the CPU, with trainer.device=cpu."
        required_bytes = self.backend.estimate_pack_bytes([estimate], self.device_type)
        memory.require_memory(required_bytes, "Training this model", fix, available_bytes)

    @contextmanager
    def allocate_threads(
        self,
        context: ExecutionContext,
        estimate: ResourceEstimate,
        core_count: int,
        sweep_size: int = 1,
    ) -> Iterator[ExecutionContext]:
        """Configure the calling thread for training, and yield `context` with its thread count.

        Args:
            context: The device and the ranks.
            estimate: That of any job in the pack.
            core_count: The cores that the pack has to itself.
            sweep_size: The number of jobs in the whole sweep. PyTorch's threads depend on this and
                not on `core_count`, since they change rounding, and a resumed job must not.
        """
        is_cpu = self.device_type == "cpu"
        max_torch_count = max(1, devices.get_core_count() // sweep_size) if is_cpu else 1
        count, torch_count = self.backend.select_thread_counts(
            estimate, core_count, max_torch_count
        )
        with devices.configure_compute_thread(torch_count):
            yield replace(context, thread_count=count)


def count_parallel_packs(device_types: Iterable[str]) -> int:
    """Count the packs that one process trains at a time."""
    is_cpu = all(device_type == "cpu" for device_type in device_types)
    return devices.get_core_count() if is_cpu else 1


class PlacementGroup:
    """Jobs with one `pack_key`, which share a placement. It holds none of their data."""

    def __init__(self, spec: TrainingSpec, is_data_parallel: bool = False) -> None:
        self.config, self.is_data_parallel = spec.config, is_data_parallel
        self.network_label, self.eager_reason = spec.network.label, spec.eager_reason
        self.requires_unsharded_batches = spec.requires_unsharded_batches
        config, reason = spec.config, native.get_unsupported_reason(spec)
        self.native_unsupported_reason = self.native_gpu_unsupported_reason = reason
        if not (reason or config.is_closed_form):
            self.native_gpu_unsupported_reason = native_gpu.get_job_unsupported_reason(spec)
        if reason and config.trainer.backend == NATIVE.name:
            raise UserError(_format_unsupported_error(NATIVE, reason, "auto"))
        self.requirements = TritonRequirements.from_spec(spec)
        self.estimates: list[ResourceEstimate] = []  # one for each job
        self.torch_backend: Backend = EAGER if spec.eager_reason else BATCHED
        self.placement = Placement(self.torch_backend if reason else NATIVE)

    @property
    def device(self) -> torch.device:
        return devices.resolve_device(self.config, self.placement.device_type)

    def estimate_gpu_time(self, backend: Backend | None = None) -> TimeEstimate:
        return (backend or self.torch_backend).estimate_time(self.estimates, "cuda")

    def get_unsupported_reason(self, backend: Backend, device: torch.device | None) -> str | None:
        """Return why a GPU kernel of `backend` cannot serve: on `device`, or else on any."""
        if self.is_data_parallel:
            return "it does not share one run between ranks"
        is_native = backend is NATIVE_GPU
        reason = (
            self.native_gpu_unsupported_reason
            if is_native
            else self.requirements.unsupported_reason
        )
        if reason or device is None:
            return reason
        if is_native:
            return native_gpu.get_device_unsupported_reason(device)
        return triton.get_unsupported_reason(self.requirements, device)


def _format_unsupported_error(backend: Backend, reason: str, alternative: str) -> str:
    return (
        f"trainer.backend={backend.name} cannot train this: {reason}. "
        f"Use trainer.backend={alternative}."
    )


def format_eager_message(network_label: str, reason: str) -> str:
    return f"{network_label} trains eagerly, one job at a time: {reason}."


def validate_eager_fallback(config: Config, reason: str) -> None:
    """Raise if `config` forbids training eagerly, which a check during training has asked for."""
    if config.trainer.backend == NATIVE.name:
        raise UserError(_format_unsupported_error(NATIVE, reason, "auto"))


def assign_placements(groups: Sequence[PlacementGroup], always_use_gpu: bool = False) -> list[str]:
    """Set each group's `placement`, and return messages that explain the choices.

    Args:
        groups: All of a sweep's, since they share the time to start a GPU.
        always_use_gpu: Whether `trainer.device=auto` takes a GPU even where it is slower.
    """
    messages = _select_devices(groups, always_use_gpu)
    if any(group.is_data_parallel and group.requires_unsharded_batches for group in groups):
        messages.insert(
            0, "Each rank trains on whole batches, since sharing them would change the result."
        )
    gpu_groups = [group for group in groups if group.placement.device_type == "cuda"]
    preferred, _ = _select_gpu_backends(gpu_groups, should_query_device=True)
    backend_messages = {_select_backend(group, preferred.get(group)) for group in groups}
    return messages + sorted(filter(None, backend_messages))


def _select_devices(groups: Sequence[PlacementGroup], always_use_gpu: bool) -> list[str]:
    undecided = []
    for group in groups:
        trainer = group.config.trainer
        if group.config.is_closed_form:
            continue
        if trainer.is_gpu_requested:
            group.placement = Placement(group.torch_backend, "cuda")
        elif trainer.device == "auto" and trainer.backend != NATIVE.name:
            undecided.append(group)
    if not undecided or not devices.has_gpu():
        return []

    # Most CPUs have no bfloat16 arithmetic, and take far longer than the estimates say.
    trainers = [group.config.trainer for group in undecided]
    needs_gpu = any(t.backend == TRITON.name or t.dtype == "bfloat16" for t in trainers)
    if not (always_use_gpu or needs_gpu or _is_gpu_faster(undecided)):
        return [
            "This should finish sooner on the CPU than on the GPU, which takes time to start. "
            "Set trainer.device=cuda to use the GPU."
        ]
    try:
        free_bytes = devices.get_free_bytes(devices.resolve_device(undecided[0].config, "cuda"))
    except UserError as error:
        return [f"Training on the CPU. {error}"]
    messages = []
    for group in undecided:
        if all(BATCHED.estimate_pack_bytes([e], "cuda") <= free_bytes for e in group.estimates):
            group.placement = Placement(group.torch_backend, "cuda")
        else:
            messages = ["Jobs that do not fit the GPU's free memory train on the CPU."]
    return messages


def _is_gpu_faster(groups: Sequence[PlacementGroup]) -> bool:
    core_count = devices.get_core_count()
    cpu_times = [g.placement.backend.estimate_time(g.estimates, "cpu", core_count) for g in groups]
    _, gpu_seconds = _select_gpu_backends(groups, should_query_device=False)
    return _CUDA_START_SECONDS + gpu_seconds < estimate_concurrent_seconds(cpu_times, core_count)


def _select_gpu_backends(
    groups: Sequence[PlacementGroup], should_query_device: bool
) -> tuple[dict[PlacementGroup, Backend], float]:
    """Return the groups that `auto` moves from batched matmuls to a kernel, and the total time."""
    if not groups:
        return {}, 0.0
    job_count = sum(len(group.estimates) for group in groups)
    batched_times = {group: group.estimate_gpu_time() for group in groups}

    def estimate_seconds(backends: dict[PlacementGroup, Backend]) -> float:
        times = batched_times | {x: x.estimate_gpu_time(backend) for x, backend in backends.items()}
        compile_seconds = sum(backend.compile_seconds for backend in backends.values())
        return compile_seconds + estimate_concurrent_seconds(list(times.values()))

    def is_faster(group: PlacementGroup, backend: Backend) -> bool:
        trainer, seconds = group.config.trainer, group.estimate_gpu_time(backend).standalone_seconds
        return (
            (trainer.backend, trainer.dtype) == ("auto", "float32")
            and seconds + backend.compile_seconds < batched_times[group].standalone_seconds
            and backend.is_suited(group.estimates[0], job_count)
            and not group.get_unsupported_reason(backend, None)
        )

    def is_measured(group: PlacementGroup, backend: Backend) -> bool:
        capabilities = _MEASURED_CAPABILITIES[backend]
        if not (capabilities and should_query_device):  # A query would start CUDA.
            return bool(capabilities)
        is_listed = torch.cuda.get_device_capability(group.device) in capabilities
        return is_listed and not group.get_unsupported_reason(backend, group.device)

    options: list[dict[PlacementGroup, Backend]] = [{}]
    for backend in _MEASURED_CAPABILITIES:
        options.append(
            {x: backend for x in groups if is_faster(x, backend) and is_measured(x, backend)}
        )
    return min(((x, estimate_seconds(x)) for x in options), key=lambda pair: pair[1])


def _select_backend(group: PlacementGroup, preferred: Backend | None) -> str | None:
    """Move `group` to a GPU kernel where that applies. Return why a faster backend is not used."""
    requested_name, device_type = group.config.trainer.backend, group.placement.device_type
    is_native = requested_name == NATIVE.name or group.placement.backend is NATIVE
    requested: Backend | None = TRITON if requested_name == TRITON.name else None
    if is_native and _uses_gpu_target(group.config, device_type):
        requested = NATIVE_GPU
    if requested and (reason := group.get_unsupported_reason(requested, group.device)):
        raise UserError(_format_unsupported_error(requested, reason, BATCHED.name))
    if backend := requested or preferred:
        group.placement = Placement(backend, device_type)
    message = None
    is_fallback = device_type == "cpu" and requested_name == "auto"
    reason = group.native_unsupported_reason if is_fallback else None
    if group.eager_reason and group.placement.backend is EAGER:
        message = format_eager_message(group.network_label, group.eager_reason)
        if reason and reason != group.eager_reason:
            message += f" The native backend cannot serve: {reason}."
    elif reason and group.placement.backend is BATCHED:
        return f"Using the torch backend where native cannot serve: {reason}."
    return message
