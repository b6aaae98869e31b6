"""`tune.seconds`, on a simulated clock that only training advances."""

import shutil
from types import SimpleNamespace

import pytest
from training_helpers import read_metrics, read_results

import adaptnet
from adaptnet.backends import devices
from adaptnet.backends.resource_estimates import estimate_step_flops
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.tuning import budget, rounds, search

FLOPS_PER_SECOND = 1e6
SECONDS = 200
SETTINGS = ["data.rows=100", "model.width=8", "tune.folds=7", "tune.recipes=[{},{},{},{},{},{}]"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Simulate a machine that trains `slowdown` times slower than its benchmark."""
    machine, run_sweep = SimpleNamespace(now=0.0, slowdown=1.0), rounds.run_sweep

    def run_timed_sweep(sweep, request, datasets, reporter):
        for job in request.jobs:
            spec = TrainingSpec(job.config, datasets[job])
            flops = 0 if job.is_complete() else spec.total_steps * estimate_step_flops(spec)
            machine.now += machine.slowdown * flops / FLOPS_PER_SECOND
        return run_sweep(sweep, request, datasets, reporter)

    clock = SimpleNamespace(monotonic=lambda: machine.now)
    monkeypatch.setattr(budget, "time", clock)
    monkeypatch.setattr(search, "time", clock)
    monkeypatch.setattr(
        budget, "measure_flops_per_second", lambda config, dataset: FLOPS_PER_SECOND
    )
    monkeypatch.setattr(devices, "get_core_count", lambda: 1)
    monkeypatch.setattr(rounds, "run_sweep", run_timed_sweep)
    monkeypatch.chdir(tmp_path)
    return machine


@pytest.mark.parametrize("slowdown", [0.6, 2.0])
def test_timings_correct_estimate_and_resume_repeats_decisions(machine, tmp_path, slowdown):
    machine.slowdown = slowdown
    adaptnet.tune(overrides=SETTINGS, seconds=SECONDS, folder="tune", verbose=False)
    assert machine.now == pytest.approx(SECONDS, rel=0.15)

    # Simulate a kill after the second-to-last fold group, before the last was planned.
    shutil.copytree("tune", "stopped")
    sweep = Sweep.from_directory(tmp_path / "stopped/search")
    for job in [job for job in sweep.jobs if job.config.data.fold >= 5]:
        shutil.rmtree(job.run_directory)
        sweep.jobs.remove(job)
    sweep.save_manifest()
    for name in ("metrics.json", "checkpoints/best.pt"):
        (tmp_path / "stopped" / name).unlink()
    machine.slowdown, machine.now = 10.0, machine.now + 1000
    adaptnet.resume("stopped", verbose=False)
    assert read_results(tmp_path / "stopped/search") == read_results(tmp_path / "tune/search")
    assert read_metrics(tmp_path / "stopped") == read_metrics(tmp_path / "tune")
