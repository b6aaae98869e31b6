"""Worker processes, for a sweep of jobs so short that writing their files is most of the work.

That work holds the GIL, so threads cannot share it. A worker is a new interpreter, and not a
`multiprocessing` process: a fork is unsafe beside threads, and a spawn reruns the user's script.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from adaptnet import memory
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.time_estimates import estimate_compute_seconds, estimate_overhead_seconds
from adaptnet.sweeps.job_results import JobResultCollector, Metrics
from adaptnet.sweeps.job_training import train_jobs
from adaptnet.sweeps.planner import PlannedPack
from adaptnet.sweeps.signals import StopRequest
from adaptnet.training.member import Member

STOP_MESSAGE = "stop"  # on which a worker saves its jobs, and leaves them unfinished
_WORKER_STARTUP_SECONDS, _WORKER_BYTES = 2.0, 2**29  # both mostly PyTorch's
_MAX_DATA_BYTES = 2**23  # A pack's data is sent with it.
_POLL_INTERVAL_SECONDS = 0.05
_ENTRY_CODE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


def choose_thread_and_process_counts(
    packs: Sequence[PlannedPack], core_count: int
) -> tuple[int, int]:
    """Return how many threads and worker processes keep `core_count` cores busy."""
    if not all(pack.placement.backend.releases_gil for pack in packs):
        return core_count, 0
    estimates = [estimate for pack in packs for estimate in pack.estimates]
    python_seconds = estimate_overhead_seconds(estimates)
    thread_count = min(core_count, round(1 + estimate_compute_seconds(estimates) / python_seconds))
    # Another process might import another version of the user's code.
    has_custom_code = any(job.config.custom_code_paths for pack in packs for job in pack.jobs)
    data_bytes = max(
        sum({e.data_key: e.data_bytes for e in pack.estimates}.values()) for pack in packs
    )
    if has_custom_code or data_bytes > _MAX_DATA_BYTES or os.name != "posix" or not sys.executable:
        return thread_count, 0
    useful_count = int(python_seconds / _WORKER_STARTUP_SECONDS)
    affordable_count = memory.get_available_memory() // (2 * _WORKER_BYTES)
    return thread_count, min(core_count - thread_count, useful_count, affordable_count)


class WorkerProcess:
    """Its methods raise `OSError` or `EOFError` once the process has died."""

    def __init__(self) -> None:
        self._connection, child_connection = Pipe()
        command = [sys.executable, "-c", _ENTRY_CODE, *sys.path]
        with child_connection:  # In a new session, so that only the parent receives Ctrl-C.
            stdin = child_connection.fileno()
            self._process = subprocess.Popen(command, stdin=stdin, start_new_session=True)

    def send(self, message: object) -> None:
        # `Connection.send` would move tensors to shared memory, which this child cannot open.
        self._connection.send_bytes(pickle.dumps(message))

    def receive(self, should_cancel: Callable[[], object]) -> Any:
        """Wait for the ready message, or for a pack's metrics."""
        while not self._connection.poll(_POLL_INTERVAL_SECONDS):
            if should_cancel():
                raise InterruptedError
        return self._connection.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def main() -> None:
    """Train the packs that arrive on standard input, until it closes."""
    gc.freeze()  # the objects from importing PyTorch
    # A scheduler signals every process of a job. The parent then sends `STOP_MESSAGE`.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection, stop_request = Connection(sys.stdin.fileno()), StopRequest()
    pack_queue: SimpleQueue[Any] = SimpleQueue()

    def receive_messages() -> None:
        try:
            while True:
                if (message := connection.recv()) == STOP_MESSAGE:
                    stop_request.signal_number = signal.SIGTERM
                else:
                    pack_queue.put(message)
        finally:  # The parent is gone.
            os._exit(0)

    threading.Thread(target=receive_messages, daemon=True).start()
    metrics: dict[Path, Metrics] = {}
    while True:
        connection.send({key: m for key, m in metrics.items() if m["status"] != "failed"})
        (pack, datasets), results = pack_queue.get(), JobResultCollector(reporter=None)
        metrics, context = results.metrics_by_directory, ExecutionContext(pack.device)
        # The parent retrains any unfinished job, and reports its error then.
        with pack.placement.allocate_threads(context, pack.estimates[0], 1), suppress(Exception):
            pairs, backend = zip(pack.jobs, datasets, strict=True), pack.placement.backend.name
            jobs = {Member(job.config, dataset, backend): job for job, dataset in pairs}
            for _ in train_jobs(jobs, context, results, stop_request):
                pass
