"""Plans a sweep: validates every job, groups the compatible ones, and splits groups into packs."""

import functools
import heapq
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch

from adaptnet.backends import devices
from adaptnet.backends.cuda_startup import start_cuda_context
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.placement import Placement, PlacementGroup, assign_placements
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.data import get_source_cache_key
from adaptnet.data_warnings import emit_data_warnings
from adaptnet.errors import UserError, format_error
from adaptnet.storage.job import Job
from adaptnet.sweeps import distributed
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.ranking import group_by

MAX_MEMORY_FRACTION = 0.7
_MAX_MEMBERS_PER_PACK = {"cpu": 512, "cuda": 4096}
# On a CPU, 4 times a core's share of the cache: amortizing autograd's overhead is worth the misses.
_MAX_STEP_BYTES = 32 * 2**20
# A sequential pack only saves building its programs again. Many small ones keep all cores busy.
_MIN_SEQUENTIAL_PACK_SECONDS, _SEQUENTIAL_PACKS_PER_WORKER = 0.08, 16
_MAX_SEQUENTIAL_PACK_BYTES = 2**25  # Its members' states are all held until the last has finished.
_ROUNDING_TOLERANCE = 1.01  # A group that just fills a pack is not split again.
_SPLIT_PENALTY_EXPONENT = 0.2  # The time estimates are rough, so a split must clearly pay.


@dataclass
class PlannedPack:
    jobs: list[Job]
    estimates: list[ResourceEstimate]
    placement: Placement
    network_label: str  # such as 8-64-64-1 relu

    @property
    def device_type(self) -> str:
        return self.placement.device_type

    @property
    def device(self) -> torch.device:
        """Under torchrun, that of the calling rank."""
        return devices.resolve_device(self.jobs[0].config, self.device_type)

    @property
    def total_bytes(self) -> int:
        return self.placement.backend.estimate_pack_bytes(self.estimates, self.device_type)

    @functools.cached_property
    def estimated_seconds(self) -> float:
        time = self.placement.backend.estimate_time(self.estimates, self.device_type)
        return time.standalone_seconds + time.host_seconds

    def select_jobs(self, indices: Sequence[int]) -> "PlannedPack":
        estimates = [self.estimates[index] for index in indices]
        return replace(self, jobs=[self.jobs[index] for index in indices], estimates=estimates)

    def split_evenly(self, pack_count: int) -> list["PlannedPack"]:
        pack_count = min(pack_count, len(self.jobs))
        edges = [len(self.jobs) * i // pack_count for i in range(pack_count + 1)]
        return [self.select_jobs(range(start, stop)) for start, stop in pairwise(edges)]


def plan_packs(groups: Sequence[PlannedPack], worker_count: int) -> list[PlannedPack]:
    """Split `groups` until they fit, and further where `worker_count` workers then end sooner."""
    sequential = [group for group in groups if group.placement.backend.trains_sequentially]
    batched = [group for group in groups if not group.placement.backend.trains_sequentially]
    packs = _split_sequential_groups(sequential, worker_count)
    packs += _split_batched_groups(batched, worker_count)
    return sorted(packs, key=lambda pack: -pack.estimated_seconds)


def _sum_seconds(packs: Iterable[PlannedPack]) -> float:
    return sum(pack.estimated_seconds for pack in packs)


def _split_sequential_groups(groups: Sequence[PlannedPack], worker_count: int) -> list[PlannedPack]:
    worker_seconds = _sum_seconds(groups) / worker_count
    pack_seconds = max(worker_seconds / _SEQUENTIAL_PACKS_PER_WORKER, _MIN_SEQUENTIAL_PACK_SECONDS)
    packs = []
    for group in groups:
        pack_count = round(group.estimated_seconds / min(pack_seconds, worker_seconds))
        if pack_count > 1:  # Every worker gets equally many.
            pack_count += -pack_count % worker_count
        state_bytes = sum(estimate.state_bytes for estimate in group.estimates)
        min_pack_count = math.ceil(state_bytes / _MAX_SEQUENTIAL_PACK_BYTES)
        packs += group.split_evenly(max(pack_count, min_pack_count))
    return packs


def _split_batched_groups(groups: Sequence[PlannedPack], worker_count: int) -> list[PlannedPack]:
    if not groups:
        return []
    min_counts = [_compute_min_pack_count(group, worker_count) for group in groups]
    min_per_worker = math.ceil(sum(min_counts) / worker_count)
    candidates = []
    for packs_per_worker in sorted({1 / worker_count, 1, 2, min_per_worker, min_per_worker + 1}):
        pack_seconds = _sum_seconds(groups) / (worker_count * packs_per_worker)
        packs = []
        for group, min_count in zip(groups, min_counts, strict=True):
            pack_count = math.ceil(group.estimated_seconds / (pack_seconds * _ROUNDING_TOLERANCE))
            packs += group.split_evenly(max(min_count, pack_count))
        candidates.append(packs)
    return min(candidates, key=lambda packs: _estimate_makespan(packs, worker_count))


def _estimate_makespan(packs: list[PlannedPack], worker_count: int) -> float:
    seconds = max(map(_sum_seconds, assign_packs_to_workers(packs, worker_count)))
    return seconds * len(packs) ** _SPLIT_PENALTY_EXPONENT


def _compute_min_pack_count(group: PlannedPack, worker_count: int) -> int:
    estimates, device_type = group.estimates, group.device_type
    available_bytes = MAX_MEMORY_FRACTION * devices.get_free_bytes(group.device)
    max_size = float(min(_MAX_MEMBERS_PER_PACK[device_type], group.placement.backend.max_pack_size))
    if device_type == "cpu":
        available_bytes /= worker_count
        max_size = min(max_size, _MAX_STEP_BYTES / max(e.step_bytes for e in estimates))
    member_bytes = max(estimate.batched_bytes[device_type] for estimate in estimates)
    if len({estimate.data_key for estimate in estimates}) > 1:  # At worst, no two share their data.
        member_bytes += max(estimate.data_bytes for estimate in estimates)
    elif device_type == "cuda":
        available_bytes -= estimates[0].data_bytes
    max_size = min(max_size, available_bytes / member_bytes)
    return math.ceil(len(group.jobs) / max(1, int(max_size)))


def assign_packs_to_workers(
    packs: Iterable[PlannedPack], worker_count: int
) -> list[list[PlannedPack]]:
    """Give each pack, longest first, to the worker with the least load."""
    assignments: list[list[PlannedPack]] = [[] for _ in range(worker_count)]
    loads = [(0.0, worker) for worker in range(worker_count)]
    for pack in sorted(packs, key=lambda pack: -pack.estimated_seconds):
        load, worker = loads[0]
        assignments[worker].append(pack)
        heapq.heapreplace(loads, (load + pack.estimated_seconds, worker))
    return assignments


@dataclass
class ValidatedJobs:
    groups: list[PlannedPack] = field(default_factory=list)  # each of jobs with one `pack_key`
    unreadable_jobs: list[tuple[Job, str]] = field(default_factory=list)  # with the cause
    data_descriptions: list[str] = field(default_factory=list)  # one for each data source
    messages: list[str] = field(default_factory=list)  # on the device, the backend and init_from


def validate_jobs(jobs: Sequence[Job], datasets: DatasetCache) -> ValidatedJobs:
    """Raise for a job that can never train. A job whose data cannot be read fails alone."""
    for device_jobs in group_by(jobs, lambda job: job.config.trainer.device).values():
        devices.validate_device(device_jobs[0].config)  # before any slow read
        start_cuda_context(device_jobs[0].config.trainer.device)
    for job in jobs:
        with _prefix_errors_with_job(job):
            if checkpoint := datasets.pretrained_checkpoints.load_for_job(job):
                checkpoint.network.validate_config(job.config.model)

    result = ValidatedJobs()
    groups: dict[Hashable, tuple[PlacementGroup, list[Job]]] = {}
    transfer_warnings: dict[str, None] = {}  # an ordered set
    for dataset, dataset_jobs in _load_datasets(jobs, datasets, result):
        if dataset.pretrained:
            transfer_warnings |= dict.fromkeys(dataset.pretrained.list_warnings(dataset.encoder))
        for job in dataset_jobs:
            spec = _validate_job(job, datasets)
            if (key := spec.pack_key) not in groups:
                is_data_parallel = distributed.get_world_size() > 1 and not job.swept_values
                groups[key] = PlacementGroup(spec, is_data_parallel), []
            group, group_jobs = groups[key]
            group.estimates.append(ResourceEstimate.from_spec(spec))
            group_jobs.append(job)
    datasets.release_source()

    # Whoever starts torchrun on a machine with GPUs means to use them.
    always_use_gpu = distributed.get_world_size() > 1
    result.messages = assign_placements([group for group, _ in groups.values()], always_use_gpu)
    result.messages += [f"Note: {warning}" for warning in transfer_warnings]
    emit_data_warnings(transfer_warnings)
    get_free_bytes = functools.cache(devices.get_free_bytes)
    for group, group_jobs in groups.values():
        free_bytes = get_free_bytes(group.device)
        for job, estimate in zip(group_jobs, group.estimates, strict=True):
            with _prefix_errors_with_job(job):
                group.placement.require_memory(estimate, free_bytes)
        pack = PlannedPack(group_jobs, group.estimates, group.placement, group.network_label)
        result.groups.append(pack)
    return result


def _load_datasets(
    jobs: Sequence[Job], datasets: DatasetCache, result: ValidatedJobs
) -> Iterator[tuple[EncodedDataset, list[Job]]]:
    """Yield each data set with its jobs, and add descriptions and read errors to `result`."""
    for source_jobs in group_by(jobs, lambda job: get_source_cache_key(job.config.data)).values():
        descriptions = []
        for dataset_jobs in group_by(source_jobs, DatasetCache.get_cache_key).values():
            try:
                dataset = datasets[dataset_jobs[0]]
            except (UserError, OSError) as error:
                result.unreadable_jobs += [(job, format_error(error)) for job in dataset_jobs]
                # Data that a job has already trained on must be there, and be the same.
                if dataset_jobs[0].data_fingerprint or len(result.unreadable_jobs) == len(jobs):
                    raise
                continue
            descriptions.append(dataset.source_dataset.description)
            yield dataset, dataset_jobs
        result.data_descriptions += descriptions[:1]


def _validate_job(job: Job, datasets: DatasetCache) -> TrainingSpec:
    dataset = datasets[job]
    job.data_fingerprint = dataset.source_dataset.fingerprint
    with _prefix_errors_with_job(job):
        spec = datasets.get_member(job).spec
        if dataset.pretrained:  # It raises for tensors that do not fit.
            dataset.pretrained.select_tensors(spec.network, job.config.model, dataset.encoder)
    return spec


@contextmanager
def _prefix_errors_with_job(job: Job) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        prefix = f"{job.display_name}: " if job.swept_values else ""
        raise UserError(f"{prefix}{error}") from None
