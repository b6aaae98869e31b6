"""Writes one member's checkpoints during training, and its metrics at the end."""

import functools
import platform
from collections.abc import Callable, Iterator

import numpy as np
import torch

from adaptnet.models.coefficients import extract_coefficients
from adaptnet.parallel import start_in_thread
from adaptnet.storage import checkpoints, files
from adaptnet.storage.files import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, Record
from adaptnet.storage.held_out_results import delete_verdict_and_calibration
from adaptnet.storage.job import HYDRA_CONFIG_FILE, Job
from adaptnet.storage.tensorboard_logger import TensorBoardLogger
from adaptnet.training.member import Member
from adaptnet.version import VERSION

_MIN_THREADED_WEIGHT_COUNT = 2**20  # to compute the checksums of `last.pt` on another thread

# A task that yields between its stages. Running one stage for many jobs before the next keeps its
# code in the CPU's caches, which the system calls of other stages would evict.
Stages = Iterator[None]


def restore_member_state(job: Job, member: Member) -> int:
    """Load any `last.pt` into `member`, and return the event log's size at that checkpoint."""
    if (
        not job.run_directory.exists()
        or not (path := job.run_directory / LAST_CHECKPOINT_FILE).exists()
    ):
        return 0
    checkpoint = checkpoints.load_checkpoint(path)
    member.state = checkpoints.build_state_from_checkpoint(checkpoint, member)
    has_same_axis = checkpoint.get("counts_steps", False) == member.spec.counts_steps
    return checkpoint["log_size"] if has_same_axis else 0  # The log is then written again.


def delete_batched_checkpoints(job: Job) -> None:
    """Delete the job's checkpoints, unless eager training wrote them."""
    path = job.run_directory / LAST_CHECKPOINT_FILE
    if path.exists() and "python_state" not in checkpoints.load_checkpoint(path):
        for name in (LAST_CHECKPOINT_FILE, BEST_CHECKPOINT_FILE):
            (job.run_directory / name).unlink(missing_ok=True)
        delete_verdict_and_calibration(job.run_directory)


@functools.cache
def _describe_environment(device: str) -> dict[str, str]:
    return {
        "adaptnet": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "device": device,
    }


class RunRecorder:
    def __init__(self, job: Job, member: Member, device: str, log_size: int) -> None:
        """Take the `log_size` from `restore_member_state`. This writes nothing."""
        self.job, self.member, self._device = job, member, device
        self._log_size, self._is_open = log_size, False
        self.logger = TensorBoardLogger(job, member)
        self.metrics: Record = {}  # set once the job has stopped and is saved

    def open_directory(self) -> Stages:
        """Record the job and its device, and open the log, unless that has been done."""
        if self._is_open:
            return
        job = self.job
        contents = job.serialize_config_files(_describe_environment(self._device))
        yield
        if job.run_directory.exists():  # It may hold the metrics of a failed attempt.
            (job.run_directory / files.METRICS_FILE).unlink(missing_ok=True)
        job.write_config_files(contents)
        self.logger.open_log(self._log_size)
        yield
        self.logger.log_config(contents[HYDRA_CONFIG_FILE])
        self._is_open = True

    def write_log(self) -> Stages:
        yield from self.open_directory()
        self.logger.encode_history()
        yield
        self.logger.flush()

    def write_checkpoints(self) -> Stages:
        """Write the log and the checkpoints. If the job has ended, write its metrics too."""
        yield from self.open_directory()
        member, directory = self.member, self.job.run_directory
        has_ended = member.status not in ("running", "paused")
        yield
        # The final metrics follow `log_size`, so that extending the run truncates them.
        log_size = self.logger.encode_history()
        if has_ended:
            self.logger.log_final_metrics()
        yield
        best = checkpoints.build_best_checkpoint(member)
        last = checkpoints.build_last_checkpoint(member, best) | {"log_size": log_size}
        yield
        serialize_last: Callable[[], list[files.Chunk]]
        serialize_last = functools.partial(checkpoints.serialize_to_chunks, last)
        is_large = member.spec.network.vector_size >= _MIN_THREADED_WEIGHT_COUNT
        if is_large and member.state.weights.is_cpu:  # Another thread has another CUDA stream.
            serialize_last = start_in_thread(serialize_last).result
        best_chunks = checkpoints.serialize_to_chunks(best) if member.state.best_epoch else None
        last_chunks = None if is_large else serialize_last()
        yield
        self.logger.flush()
        files.create_directory(f"{directory}/{files.CHECKPOINT_DIRECTORY}")
        if best_chunks:
            files.write_atomically(f"{directory}/{BEST_CHECKPOINT_FILE}", best_chunks)
        files.write_atomically(
            f"{directory}/{LAST_CHECKPOINT_FILE}", last_chunks or serialize_last()
        )
        if member.status != "running":
            yield
            self.metrics = self._build_metrics(best)
        if has_ended:
            yield
            files.write_json(f"{directory}/{files.METRICS_FILE}", self.metrics, indent=1)

    def _build_metrics(self, best_checkpoint: Record) -> Record:
        member, dataset = self.member, self.member.spec.dataset
        metrics, model = member.build_summary(), member.spec.config.model
        if member.status == "finished" and model.is_linear:
            metrics["coefficients"] = extract_coefficients(
                model, best_checkpoint["state_dict"], dataset.encoder, dataset.transform
            )
        return metrics
