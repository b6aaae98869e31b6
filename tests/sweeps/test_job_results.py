"""Training returns job results that agree with the run directories."""

import threading
from pathlib import Path

import pytest
from training_helpers import TINY

from adaptnet.backends import devices
from adaptnet.hydra_app.python_values import to_overrides
from adaptnet.hydra_app.standalone import compose_sweep
from adaptnet.reporting.terminal.reporter import TerminalReporter
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.sweeps.job_results import build_results_table
from adaptnet.sweeps.ranking import read_results
from adaptnet.sweeps.runner import NewSweepRequest, run_sweep


@pytest.fixture(autouse=True)
def use_two_cores(monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 2)


def train_sweep(directory, settings, swept):
    sweep = compose_sweep(to_overrides(settings, TINY, swept), directory)
    return run_sweep(sweep, NewSweepRequest(), DatasetCache(), TerminalReporter(verbose=False))


def test_results_from_threads_match_stored_metrics(tmp_path):
    swept = {"model.width": [3, 4], "optimizer.lr": [0.01, 1e9]}
    results = train_sweep(tmp_path, {"optimizer": "sgd"}, swept)
    assert [result.status for result in results] == ["finished", "diverged"] * 2
    assert all(result.metrics == result.job.read_metrics() for result in results)
    assert build_results_table(tmp_path, results) == read_results(tmp_path)


def test_new_sweep_does_not_read_job_files_back(cli, monkeypatch):
    suffixes, read_bytes = [], Path.read_bytes

    def record_read(path):
        suffixes.append(path.suffix)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", record_read)
    assert "4 finished" in cli("train", "-m", *TINY, "model.width=3,4", "seed=0,1").out
    assert ".pt" in suffixes  # The verdict loads the best checkpoint.
    assert suffixes.count(".json") <= 2  # The stored verdict and the mean runs' digests.


def test_traceback_is_printed_once_and_stored_for_every_job(tmp_path, monkeypatch, capfd):
    def raise_error(*arguments):
        raise RuntimeError("callback failed")

    monkeypatch.setattr(devices, "get_core_count", lambda: 1)
    swept = {"model.width": [3, 4], "seed": [0, 1]}
    results = train_sweep(tmp_path, {"trainer.callbacks": [raise_error]}, swept)
    assert capfd.readouterr().err.count("RuntimeError: callback failed") == 1
    assert ["in raise_error" in result.metrics["error"] for result in results] == [True] * 4


@pytest.mark.parametrize(("key", "uses_calling_thread"), [("callbacks", True), ("metrics", False)])
def test_only_packs_with_callbacks_run_on_calling_thread(tmp_path, key, uses_calling_thread):
    thread_ids = set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        return 0.0

    results = train_sweep(tmp_path, {f"trainer.{key}": [record_thread]}, {"model.width": [3, 4]})
    assert [result.status for result in results] == ["finished"] * 2
    assert (thread_ids == {threading.get_ident()}) == uses_calling_thread
