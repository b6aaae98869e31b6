"""A custom module and optimizer through the command line, and the files that their runs write."""

import os
import subprocess
import sys
from pathlib import Path

import own_parts
import pytest
import torch
from training_helpers import assert_same_run, read_curves, read_metrics, wait_until

import adaptnet

JOB = [
    *["+model._target_=own_parts.Residual", "+model.dropout=0.2"],
    *["+optimizer._target_=torch.optim.RMSprop", "+optimizer.momentum=0.5"],
    *["data.rows=100", "trainer.batch_size=16", "trainer.dtype=float64", "trainer.patience=null"],
]


@pytest.fixture(autouse=True)
def subprocess_import_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(own_parts.__file__).parent), prepend=os.pathsep)


def test_killed_sweep_resumes_to_the_same_result(cli, tmp_path):
    sweep = ["train", "-m", *JOB, "optimizer.lr=0.003,0.01", "seed=0,1", "trainer.epochs=30"]
    sweep += ["optimizer.schedule=cosine", "trainer.checkpoint_seconds=0"]
    command = [sys.executable, "-m", "adaptnet", *sweep, "hydra.sweep.dir=killed"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: list(tmp_path.glob("killed/*/checkpoints/last.pt")))
        process.kill()
    assert not (tmp_path / "killed/results.csv").exists()
    assert "--trust" in cli("resume", "killed", status=1).err
    cli("resume", "killed", "--trust")
    cli(*sweep, "hydra.sweep.dir=whole")
    for job in "0123":
        assert_same_run(tmp_path / "killed" / job, tmp_path / "whole" / job, tolerance=1e-8)
        assert len(read_curves(tmp_path / "killed" / job)["loss/val"]) == 30


def test_extended_run_is_bit_identical_to_an_uninterrupted_run(cli, tmp_path):
    cli("train", *JOB, "trainer.epochs=5", "hydra.run.dir=whole")
    cli("train", *JOB, "trainer.epochs=2", "hydra.run.dir=parts")
    cli("resume", "parts", "trainer.epochs=5", "--trust")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_best_checkpoint_contains_a_standard_state_dict(cli, tmp_path):
    cli("train", *JOB, "trainer.epochs=2", "data.folds=2", "hydra.run.dir=own")
    cli("train", "model.bins=3", "model.input_scale=true", "trainer.epochs=2", "hydra.run.dir=ours")
    for directory, module in [
        ("own/fold1", own_parts.Residual(1, 1).double()),
        ("ours", adaptnet.load("ours").to_torch()),
    ]:
        module.load_state_dict(torch.load(f"{directory}/checkpoints/best.pt")["state_dict"])
        test = adaptnet.load(directory, trust=True).load_dataset().test
        errors = module.eval()(torch.tensor(test.x)) - torch.tensor(test.y)
        assert errors.square().mean().item() == pytest.approx(
            read_metrics(tmp_path / directory)["test"]["loss"], rel=1e-5
        )


def test_callback_stop_persists_until_the_run_is_extended(cli, tmp_path):
    stopping = "trainer.callbacks=[own_parts.stop_at_three]"
    cli("train", stopping, "trainer.epochs=9", "hydra.run.dir=run")
    (tmp_path / "run/metrics.json").unlink()  # as after a kill just before it was written
    cli("resume", "run", "--trust")
    assert read_metrics(tmp_path / "run")["epochs"] == 3
    cli("resume", "run", "trainer.epochs=20", "--trust")
    assert read_metrics(tmp_path / "run")["epochs"] == 4


def test_eager_fallback_is_reported_once(cli):
    sweep = ["-m", "+model._target_=own_parts.Branching", "seed=0,1,2", "trainer.epochs=1"]
    stdout = cli("train", *sweep).out
    assert stdout.count("one job at a time") == 1
    assert "3 jobs as 3 packs" in stdout


@pytest.mark.parametrize(
    "job",
    [JOB, ["trainer.loss=own_parts.squared", *JOB[2:]]],
    ids=["replicated batches", "sharded batches"],
)
def test_two_ranks_match_one_process(cli, tmp_path, monkeypatch, job):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    job = ["train", *job, "trainer.epochs=3", "trainer.metrics=[own_parts.worst_error]"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "--module", "--", "adaptnet"]
    subprocess.run([*torchrun, *job, "hydra.run.dir=ranks"], check=True, timeout=90)
    cli(*job, "hydra.run.dir=alone")
    assert_same_run(tmp_path / "ranks", tmp_path / "alone", tolerance=1e-8)
