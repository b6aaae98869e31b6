"""Trains planned packs: on a CPU one to a core, and on a GPU concurrently."""

import gc
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, suppress
from contextvars import copy_context
from dataclasses import replace

import torch

from adaptnet import memory
from adaptnet.backends import devices
from adaptnet.backends.equivalence.traits import EquivalenceError
from adaptnet.backends.placement import format_eager_message, validate_eager_fallback
from adaptnet.backends.process_group import SINGLE_PROCESS, ProcessGroup
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.errors import UserError, format_error
from adaptnet.storage.job import Job
from adaptnet.storage.run_recorder import delete_batched_checkpoints
from adaptnet.sweeps import workers
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.job_results import JobResultCollector
from adaptnet.sweeps.job_training import train_jobs
from adaptnet.sweeps.planner import MAX_MEMORY_FRACTION, PlannedPack
from adaptnet.sweeps.reporter import Progress, Reporter
from adaptnet.sweeps.signals import StopRequest

_PROGRESS_INTERVAL_SECONDS = 0.1
_SHUTDOWN_TIMEOUT_SECONDS = 1.0
_MAX_PACKS_PER_GPU = 32  # PyTorch's stream pool has this many.
_FINISHED = object()


class PackExecutor:
    """An `index` in its methods is a position in `packs`."""

    def __init__(
        self,
        packs: Sequence[PlannedPack],
        datasets: DatasetCache,
        result_collector: JobResultCollector,
        reporter: Reporter,
        stop_request: StopRequest,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._packs, self._datasets = packs, datasets
        self._results, self._reporter = result_collector, reporter
        self._stop_request, self._process_group = stop_request, process_group
        self._calling_thread = threading.current_thread()
        self._running_gpu_packs: dict[int, Iterator[None]] = {}
        self._deferred_indices: deque[int] = deque()  # ran out of memory beside other packs

    def run(self, sweep_size: int) -> None:
        """Train all packs of a sweep of `sweep_size` jobs. One that fails stops no other."""
        if not (packs := self._packs):
            return
        self._sweep_size, job_count = sweep_size, sum(len(pack.jobs) for pack in packs)
        self._progress = Progress([pack.estimated_seconds for pack in packs], job_count)
        gpus = {index: p.device for index, p in enumerate(packs) if p.device_type == "cuda"}
        try:
            self._run_cpu_packs([index for index in range(len(packs)) if index not in gpus])
            for device in dict.fromkeys(gpus.values()):
                self._run_gpu_packs(deque(index for index in gpus if gpus[index] == device))
        finally:
            self._reporter.clear_progress()

    def _allocate_threads(
        self, index: int, core_count: int
    ) -> AbstractContextManager[ExecutionContext]:
        pack = self._packs[index]
        is_sweep = bool(pack.jobs[0].swept_values)
        context = ExecutionContext(pack.device, self._process_group, is_sweep=is_sweep)
        return pack.placement.allocate_threads(
            context, pack.estimates[0], core_count, self._sweep_size
        )

    def _run_cpu_packs(self, indices: list[int]) -> None:
        parallel_indices = [index for index in indices if _is_thread_safe(self._packs[index])]
        worker_count = min(devices.get_core_count(), len(parallel_indices))
        if worker_count > 1:  # Start only as many packs as fit the memory.
            max_bytes = max(self._packs[index].total_bytes for index in parallel_indices)
            worker_count = min(worker_count, memory.get_available_memory() // max_bytes)
        if worker_count > 1:
            self._run_in_parallel(deque(parallel_indices), worker_count)
            indices = sorted(set(indices) - set(parallel_indices))
        self._consume_queue_in_thread(deque(indices), devices.get_core_count())

    def _run_in_parallel(self, queue: deque[int], worker_count: int) -> None:
        packs = [self._packs[index] for index in queue]
        thread_count, process_count = workers.choose_thread_and_process_counts(packs, worker_count)
        consumers = [self._consume_queue_in_thread] * thread_count
        consumers += [self._consume_queue_in_subprocess] * process_count
        core_count = devices.get_core_count() // worker_count
        pool = ThreadPoolExecutor(worker_count, "adaptnet")
        pending = {pool.submit(copy_context().run, f, queue, core_count) for f in consumers}
        try:
            while pending:
                done, pending = wait(pending, _PROGRESS_INTERVAL_SECONDS)
                for future in done:
                    future.result()
                self._reporter.show_progress(self._progress)
        except BaseException:  # A second Ctrl-C. The threads return as soon as they see it.
            self._stop_request.is_immediate = True
            wait(pending, _SHUTDOWN_TIMEOUT_SECONDS)
            raise
        finally:
            pool.shutdown(wait=not pending)

    def _consume_queue_in_thread(self, queue: deque[int], core_count: int) -> None:
        for index in _drain_queue(queue):
            self._run_cpu_pack(index, self._packs[index].jobs, core_count)

    def _consume_queue_in_subprocess(self, queue: deque[int], core_count: int) -> None:
        stop_request = self._stop_request

        def forward_stop_request() -> bool:
            if stop_request:
                worker.send(workers.STOP_MESSAGE)
            return stop_request.is_immediate

        with suppress(OSError, EOFError, UserError), closing(workers.WorkerProcess()) as worker:
            worker.receive(should_cancel=lambda: stop_request or not queue)
            for index in _drain_queue(queue):
                pack = self._packs[index]
                if stop_request:
                    return
                try:
                    worker.send((pack, [self._datasets[job] for job in pack.jobs]))
                    self._results.metrics_by_directory |= worker.receive(forward_stop_request)
                finally:
                    unfinished_jobs = self._results.get_unfinished_jobs(pack.jobs)
                    self._run_cpu_pack(index, unfinished_jobs, core_count)
                    self._progress.mark_pack_completed(index, len(pack.jobs))

    def _run_cpu_pack(self, index: int, jobs: list[Job], core_count: int) -> None:
        with self._allocate_threads(index, core_count) as context:
            deque(self._train_with_retries(index, jobs, context), maxlen=0)

    def _run_gpu_packs(self, queue: deque[int]) -> None:
        """Alternate on one thread among the packs, each of which has its own stream."""
        device, running = self._packs[queue[0]].device, self._running_gpu_packs
        available_bytes = MAX_MEMORY_FRACTION * devices.get_free_bytes(device)
        pack_bytes = {index: self._packs[index].total_bytes for index in queue}

        def can_start(index: int) -> bool:
            total_bytes = sum(pack_bytes[other] for other in (index, *running))
            return len(running) < _MAX_PACKS_PER_GPU and total_bytes <= available_bytes

        with torch.cuda.device(device), self._allocate_threads(queue[0], 1) as context:
            try:
                while queue or running:
                    if queue and (not running or can_start(queue[0])):
                        index = queue.popleft()
                        jobs = self._packs[index].jobs
                        running[index] = self._train_with_retries(index, jobs, context)
                    for index, steps in list(running.items()):
                        if next(steps, _FINISHED) is _FINISHED:
                            del running[index]
            finally:
                running.clear()
            for index in _drain_queue(self._deferred_indices):
                jobs = self._results.get_unfinished_jobs(self._packs[index].jobs)
                deque(self._train_with_retries(index, jobs, context), maxlen=0)

    def _train_with_retries(
        self, index: int, jobs: list[Job], context: ExecutionContext
    ) -> Iterator[None]:
        """Train `jobs`: eagerly after a failed check, and in halves after running out of memory."""
        pending: list[tuple[list[Job], str | None]] = [(jobs, None)]  # with any eager reason
        process_group = self._process_group
        while pending and not (self._stop_request and process_group.world_size == 1):
            jobs, eager_reason = pending.pop()
            if not jobs:
                continue
            try:
                yield from self._train_pack(index, jobs, context, eager_reason)
                continue
            except EquivalenceError as error:
                jobs = self._results.get_unfinished_jobs(jobs)
                if any(job.config is error.config for job in jobs):
                    pending.append(([x for x in jobs if x.config is not error.config], None))
                    jobs = [job for job in jobs if job.config is error.config]
                if self._prepare_eager_retry(self._packs[index], jobs, str(error)):
                    pending += [([job], str(error)) for job in reversed(jobs)]
                continue
            except Exception as error:
                if os.environ.get("ADAPTNET_TRACEBACK"):
                    traceback.print_exc()
                jobs, cause = self._results.get_unfinished_jobs(jobs), format_error(error)
                if process_group.world_size > 1:  # Most often a peer died, and torchrun restarts.
                    raise UserError(f"Rank {process_group.rank} stopped: {cause}") from error
                is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if is_out_of_memory:
                # A partly constructed pack is never closed, and its reference cycles hold buffers.
                gc.collect()
            if is_out_of_memory and self._running_gpu_packs.keys() - {index}:
                self._deferred_indices.append(index)
                return
            if is_out_of_memory and len(jobs) > 1:
                middle = len(jobs) // 2
                pending += [(jobs[middle:], eager_reason), (jobs[:middle], eager_reason)]
            else:
                self._results.record_failure(jobs, cause)

    def _prepare_eager_retry(self, pack: PlannedPack, jobs: list[Job], reason: str) -> bool:
        """Discard the progress of `jobs`. If they may not train eagerly, fail them instead."""
        try:
            validate_eager_fallback(pack.jobs[0].config, reason)
        except UserError as error:
            self._results.record_failure(jobs, str(error))
            return False
        self._reporter.report_message(format_eager_message(pack.network_label, reason))
        for job in jobs if self._process_group.rank == 0 else ():
            delete_batched_checkpoints(job)
        self._process_group.all_reduce_any(False)  # A barrier: no rank may read those checkpoints.
        return True

    def _train_pack(
        self, index: int, jobs: list[Job], context: ExecutionContext, eager_reason: str | None
    ) -> Iterator[None]:
        members = [self._datasets.get_member(job, should_retain=False) for job in jobs]
        for member in members:
            member.select_backend(self._packs[index].placement.backend.name, eager_reason)
        context = replace(context, process_group=self._process_group.bind_device(context.device))
        jobs_by_member, report_time = dict(zip(members, jobs, strict=True)), 0.0
        for _ in train_jobs(jobs_by_member, context, self._results, self._stop_request):
            if self._stop_request.is_immediate:
                return
            if time.monotonic() >= report_time:
                report_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
                self._progress.update_pack(index, members)
                if threading.current_thread() is self._calling_thread:
                    self._reporter.show_progress(self._progress)
            if not members[0].spec.eager_reason:  # An eager job owns the global generators.
                yield
        self._progress.update_pack(index, members)


def _is_thread_safe(pack: PlannedPack) -> bool:
    has_callbacks = any(job.config.trainer.callbacks for job in pack.jobs)  # They may set globals.
    return pack.placement.backend.is_thread_safe and not has_callbacks


def _drain_queue(queue: deque[int]) -> Iterator[int]:
    """Pop from `queue` until it is empty. Other threads may pop from it too."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()
