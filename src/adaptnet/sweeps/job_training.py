"""Drives the training loop: into run directories, or in memory alone."""

import math
import time
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import batched

from torch import Tensor

from adaptnet.backends import devices
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.equivalence.traits import EquivalenceError
from adaptnet.backends.placement import PlacementGroup, assign_placements, validate_eager_fallback
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.config import Config
from adaptnet.data import Dataset
from adaptnet.errors import UserError, format_error
from adaptnet.inference.model import Model
from adaptnet.models.transfer import PretrainedNetwork
from adaptnet.storage import checkpoints
from adaptnet.storage.job import Job
from adaptnet.storage.run_recorder import RunRecorder, Stages, restore_member_state
from adaptnet.storage.torch_archive import expand_vector_stacks
from adaptnet.sweeps.job_results import JobResultCollector
from adaptnet.sweeps.signals import StopRequest
from adaptnet.training.loop import train_members
from adaptnet.training.member import Member

_FLUSH_INTERVAL_SECONDS = 2.0
_MAX_CHECKPOINT_TIME_FRACTION, _MAX_FLUSH_TIME_FRACTION = 0.02, 0.05
_MAX_BATCH_SIZE, _MAX_BATCH_WEIGHT_COUNT = 32, 2**20  # of the jobs whose files are built together
_FINISHED = object()


def create_divergence_error(epoch: int, config: Config) -> UserError:
    fix, model = "Lower optimizer.lr, or set optimizer.clip_norm=1.", config.model
    has_large_init = model.hidden_widths and model.init == "auto" and not model.init_from
    if config.optimizer.name == "sgd" and has_large_init:
        fix += " SGD also tolerates higher rates with model.init=torch."
    return UserError(f"Training diverged in epoch {epoch}. {fix}")


def train_in_memory(
    config: Config, dataset: Dataset, pretrained: PretrainedNetwork | None = None
) -> Model:
    """Train one job, and write nothing."""
    devices.validate_device(config)
    member = Member(config, EncodedDataset(dataset, config.model, pretrained))
    group, estimate = PlacementGroup(member.spec), ResourceEstimate.from_spec(member.spec)
    group.estimates.append(estimate)
    assign_placements([group])
    placement, context = group.placement, ExecutionContext(group.device)
    placement.require_memory(estimate, devices.get_free_bytes(group.device))
    member.select_backend(placement.backend.name)
    with placement.allocate_threads(context, estimate, devices.get_core_count()) as context:
        try:
            deque(train_members([member], context), maxlen=0)
        except EquivalenceError as error:
            validate_eager_fallback(config, str(error))
            member = Member(config, member.spec.dataset)
            member.select_backend(placement.backend.name, eager_reason=str(error))
            deque(train_members([member], context), maxlen=0)
    if member.status == "diverged":
        raise create_divergence_error(member.state.epoch, config)
    best = checkpoints.build_best_checkpoint(member)
    last = expand_vector_stacks(checkpoints.build_last_checkpoint(member, best))
    return Model(best, member.build_summary(), last_checkpoint=last, trust=True)


def train_jobs(
    jobs: Mapping[Member, Job],
    context: ExecutionContext,
    results: JobResultCollector,
    stop_request: StopRequest,
) -> Iterator[None]:
    """Train a pack into its run directories, and yield whenever other packs may take a turn.

    Args:
        jobs: The job of each member. One with a checkpoint resumes from it.
        context: The device, the ranks and the threads to train on.
        results: Receives each job's metrics or failure.
        stop_request: Once it is set, members are saved at the end of an epoch, and left unfinished.
    """
    process_group, device_name = context.process_group, devices.describe_device(context.device)
    recorders: dict[Member, RunRecorder] = {}

    def run_in_lockstep(tasks: Mapping[Member, Stages]) -> None:
        """Alternate among `tasks`. An error in one run directory ends that job alone."""
        queue = deque(tasks.items())
        while queue:
            member, stages = task = queue.popleft()
            try:
                if next(stages, _FINISHED) is not _FINISHED:
                    queue.append(task)
            except (OSError, UserError) as error:
                record_failure(member, error)

    def record_failure(member: Member, error: Exception) -> None:
        if process_group.world_size > 1:
            raise error
        member.status = "failed"
        results.record_failure([jobs[member]], format_error(error))

    untrained_weights: dict[Hashable, Tensor] = {}
    for member, job in jobs.items():
        if job.pause_fraction is not None:
            member.pause_epoch = math.ceil(job.pause_fraction * member.spec.total_epochs)
        try:
            log_size = restore_member_state(job, member)
            member.initialize_state(untrained_weights)
            if process_group.rank == 0:
                recorders[member] = RunRecorder(job, member, device_name, log_size)
        except (OSError, UserError) as error:
            record_failure(member, error)
        yield  # Other packs need not wait for a thousand members.
    untrained_weights.clear()
    # A sweep's directories are opened while the device is busy, or else when they are first needed.
    run_in_lockstep(
        {m: r.open_directory() for m, r in recorders.items() if len(jobs) == 1 or m.watched_epochs}
    )
    unopened_recorders = deque(recorders.values())
    if not (members := [member for member in jobs if member.status != "failed"]):
        return

    interval = min(member.spec.config.trainer.checkpoint_seconds for member in members)
    epoch_start = time.time()
    flush_time, save_time = epoch_start + _FLUSH_INTERVAL_SECONDS, epoch_start + interval
    for updated_members in train_members(members, context):
        if not updated_members or stop_request.is_immediate:
            if (
                unopened_recorders
                and (recorder := unopened_recorders.popleft()).member.status == "running"
            ):
                with suppress(OSError, UserError):  # It recurs when the job's outputs are written.
                    deque(recorder.open_directory(), maxlen=0)
            yield
            continue
        now, should_stop = time.time(), process_group.all_reduce_any(bool(stop_request))
        should_save, should_flush = should_stop or now >= save_time, now >= flush_time
        due_members = []
        for member in updated_members if process_group.rank == 0 else ():
            recorders[member].logger.record_completed_epochs(epoch_start, now)
            if member.status != "running" or should_save or should_flush:
                due_members.append(member)
        batch_size = _MAX_BATCH_WEIGHT_COUNT // max(members[0].spec.network.vector_size, 1)
        for batch in batched(due_members, min(max(batch_size, 1), _MAX_BATCH_SIZE)):
            run_in_lockstep({m: _write_outputs(recorders[m], results, should_save) for m in batch})
            yield
        if should_stop:
            return
        if should_flush:
            min_interval = 0 if should_save else (time.time() - now) / _MAX_FLUSH_TIME_FRACTION
            flush_time = time.time() + max(_FLUSH_INTERVAL_SECONDS, min_interval)
        if should_save and interval:
            min_interval = (time.time() - now) / _MAX_CHECKPOINT_TIME_FRACTION
            save_time = time.time() + max(interval, min_interval)
        yield
        epoch_start = time.time()


def _write_outputs(recorder: RunRecorder, results: JobResultCollector, should_save: bool) -> Stages:
    is_running = recorder.member.status == "running"
    yield from (
        recorder.write_log() if is_running and not should_save else recorder.write_checkpoints()
    )
    if not is_running:  # The directory of a paused job stays that of an unfinished one.
        results.metrics_by_directory[recorder.job.run_directory] = recorder.metrics
