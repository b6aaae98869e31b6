"""Worker processes, which take packs of very short jobs."""

import threading

import pytest
from training_helpers import TINY, assert_same_run, read_results

from adaptnet.backends import devices
from adaptnet.sweeps import executor, workers

SWEEP = ["train", "-m", *TINY, "model.width=3,4,5", "seed=0,1"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_worker_results_match_threads_and_survive_its_death(cli, tmp_path, monkeypatch, is_killed):
    cli(*SWEEP, "hydra.sweep.dir=alone")
    receive, run_cpu_pack = workers.WorkerProcess.receive, executor.PackExecutor._run_cpu_pack
    sent, messages = threading.Event(), []

    def receive_and_record(worker, should_cancel):
        if messages and is_killed:  # It has reported ready, and been sent a pack.
            worker._process.kill()
        try:
            messages.append(receive(worker, should_cancel))
        finally:
            if is_killed or len(messages) > 1:
                sent.set()
        return messages[-1]

    monkeypatch.setattr(devices, "get_core_count", lambda: 2)
    monkeypatch.setattr(workers, "_WORKER_STARTUP_SECONDS", 1e-6)
    monkeypatch.setattr(workers.WorkerProcess, "receive", receive_and_record)
    monkeypatch.setattr(
        executor.PackExecutor, "_run_cpu_pack", lambda *args: sent.wait(60) and run_cpu_pack(*args)
    )
    cli(*SWEEP, "hydra.sweep.dir=shared")
    assert any(messages) != is_killed
    assert read_results(tmp_path / "shared") == read_results(tmp_path / "alone")
    for job in map(str, range(6)):
        assert_same_run(tmp_path / "shared" / job, tmp_path / "alone" / job)
