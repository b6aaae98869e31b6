"""Kills, signals, full disks and corrupt files, through the command line.

ADAPTNET_KILLS=100 pytest tests/cli/test_fault_tolerance.py -k sigkill  runs the long version.
"""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from training_helpers import TINY, assert_same_run, read_metrics, read_results, wait_until

import adaptnet
from adaptnet.storage.lock import lock_directory

# Saving after every epoch puts most kills inside a write.
SAVE_EVERY_EPOCH = ["data.rows=150", "trainer.checkpoint_seconds=0"]
STOCHASTIC_JOB = [
    *SAVE_EVERY_EPOCH,
    "model=mlp",
    "model.width=9",
    "model.dropout=0.1",
    "optimizer.schedule=cosine",
]
COMMANDS = {
    "run": [
        *["train", *STOCHASTIC_JOB, "trainer.epochs=150", "trainer.eval_every=2"],
        *["model.norm=batch", "optimizer.ema=0.9"],
    ],
    "sweep": [
        *["train", "-m", *STOCHASTIC_JOB, "trainer.epochs=40", "trainer.patience=5"],
        *["model.activation=relu,gelu", "optimizer.lr=0.01,0.1,1e30", "seed=0,1"],
        "trainer.checkpoint_seconds=1e-6",  # so that calls take several epochs
    ],
    "tune": [
        "tune",
        *SAVE_EVERY_EPOCH,
        "trainer.epochs=12",
        "model.width=9",
        "tune.folds=4",
        "tune.effort=0.3",
    ],
}
for_each_command = pytest.mark.parametrize("command_name", COMMANDS)


def build_arguments(command_name, directory):
    return [*COMMANDS[command_name], f"hydra.run.dir={directory}", f"hydra.sweep.dir={directory}"]


def start_command(argv, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-m", "adaptnet", *argv], **pipes, **options)


def start_and_wait_for_manifest(command_name, directory):
    process = start_command(build_arguments(command_name, directory))
    wait_until(lambda: list(Path(directory).glob("*.json")) or process.poll() is not None)
    return process


def assert_same_outputs(directory, reference):
    runs = sorted(file.parent.parent.relative_to(reference) for file in reference.rglob("last.pt"))
    assert len(runs) == len(list(directory.rglob("last.pt"))) > 0
    for run in runs:
        assert_same_run(directory / run, reference / run)
    if (reference / "results.csv").exists():
        assert read_results(directory) == read_results(reference)
    x = np.linspace(-1, 1, 9)
    assert (
        adaptnet.load(directory).predict(x).tolist() == adaptnet.load(reference).predict(x).tolist()
    )


@for_each_command
def test_resume_after_sigkill_matches_an_uninterrupted_run(cli, tmp_path, command_name):
    reference = start_and_wait_for_manifest(command_name, "reference")
    started = time.monotonic()
    output = reference.communicate(timeout=120)[0]
    assert reference.returncode == 0, output
    duration, rng, kill_count = time.monotonic() - started, random.Random(command_name), 0
    while kill_count < int(os.environ.get("ADAPTNET_KILLS", 2)):
        shutil.rmtree("killed", ignore_errors=True)
        process = start_and_wait_for_manifest(command_name, "killed")
        time.sleep(rng.uniform(0, duration) if kill_count else 0)  # first, before any checkpoint
        process.kill()
        process.communicate(timeout=60)
        kill_count += process.returncode == -signal.SIGKILL
        cli("resume", "killed")
        assert_same_outputs(tmp_path / "killed", tmp_path / "reference")


@for_each_command
@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "sigterm"]
)
def test_signal_saves_a_checkpoint_and_prints_the_resume_command(
    tmp_path, command_name, signal_number
):
    unlimited_training = [
        "trainer.epochs=100000",
        "trainer.patience=null",
        "trainer.checkpoint_seconds=999",
    ]
    process = start_command(
        [*build_arguments(command_name, tmp_path), *unlimited_training], start_new_session=True
    )
    wait_until(lambda: list(tmp_path.rglob("events.out.*")))
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + signal_number
    assert output.endswith(f"adaptnet resume {tmp_path}\n")
    assert "Traceback" not in output
    assert max(torch.load(file)["epoch"] for file in tmp_path.rglob("last.pt")) > 1


def test_extended_run_matches_an_uninterrupted_run(cli, tmp_path):
    job = ["train", *TINY, "model=mlp", "model.dropout=0.2", "optimizer.schedule=step"]
    cli(*job, "optimizer.step_epochs=3", "hydra.run.dir=whole", "trainer.epochs=9")
    cli(*job, "optimizer.step_epochs=3", "hydra.run.dir=parts")
    assert "already" in cli("resume", "parts", "trainer.epochs=2", status=1).err
    assert "cannot change" in cli("resume", "parts", "optimizer.lr=1", status=1).err
    cli("resume", "parts", "trainer.epochs=9")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@for_each_command
def test_full_disk_is_reported_and_corrupts_no_checkpoint(cli, tmp_path, command_name):
    """Simulate a full disk with a file size limit that logs and checkpoints exceed midway."""
    cli(*build_arguments(command_name, "reference"))
    sizes = [file.stat().st_size for file in (tmp_path / "reference").rglob("*.pt")]
    limit = max(sizes) - 200 if command_name != "sweep" else 0
    process = start_and_wait_for_manifest(command_name, "full")
    if not limit:  # A sweep's manifest is larger than its checkpoints, so wait until it is written.
        wait_until(lambda: list(tmp_path.glob("full/*/run.json")))
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (limit or 500,) * 2)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 1
    assert "File too large" in output
    assert "Traceback" not in output
    assert all("config" in torch.load(file) for file in (tmp_path / "full").rglob("*.pt"))
    cli("resume", "full")
    assert_same_outputs(tmp_path / "full", tmp_path / "reference")


def test_unwritable_directory_is_reported(cli, tmp_path):
    (tmp_path / "file").touch()
    assert "file/run" in cli("train", *TINY, "hydra.run.dir=file/run", status=1).err


def test_corrupt_checkpoint_is_detected(cli, tmp_path):
    cli("train", *TINY, "hydra.run.dir=run")
    best, rng, x = tmp_path / "run/checkpoints/best.pt", random.Random(0), np.linspace(-1, 1, 9)
    original, expected, detected_count = (
        best.read_bytes(),
        adaptnet.load("run").predict(x).tolist(),
        0,
    )
    for attempt in range(300):
        offset = rng.randrange(len(original))
        flipped = (
            original[:offset]
            + bytes([original[offset] ^ 1 << attempt % 8])
            + original[offset + 1 :]
        )
        best.write_bytes(flipped if attempt % 3 else original[:offset])
        try:
            assert adaptnet.load("run").predict(x).tolist() == expected  # it hit padding
        except adaptnet.UserError as error:
            detected_count += "damaged" in str(error)
    assert detected_count > 150

    best.unlink()
    cli("resume", "run")
    assert adaptnet.load("run").predict(x).tolist() == expected
    (tmp_path / "run/checkpoints/last.pt").write_bytes(original[:100])
    assert "damaged" in cli("resume", "run", "trainer.epochs=9", status=1).err
    assert read_metrics(tmp_path / "run")["status"] == "finished"


@for_each_command
def test_used_directory_is_rejected_and_unchanged(cli, tmp_path, command_name):
    cli(*build_arguments(command_name, "taken"), "trainer.epochs=2")

    def read_files():
        files = (file for file in (tmp_path / "taken").rglob("*") if file.is_file())
        return {file: file.read_bytes() for file in files if file.name != ".lock"}

    before = read_files()
    for other in COMMANDS:
        assert (
            "already holds a run" in cli(*build_arguments(other, "taken"), "seed=7", status=1).err
        )
    assert read_files() == before

    (tmp_path / "taken/metrics.json").unlink(missing_ok=True)
    with lock_directory(tmp_path / "taken"):
        assert "Another adaptnet command" in cli("resume", "taken", status=1).err


def test_user_files_are_not_overwritten(cli, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert "overwritten" in cli("train", "-m", "seed=0,1", "hydra.sweep.dir=.", status=1).err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_commands_in_the_same_second_get_distinct_directories(cli, tmp_path):
    for _ in range(4):
        cli("train", *TINY)
    assert len(list(tmp_path.glob("outputs/*/*/metrics.json"))) == 4


@pytest.mark.parametrize(
    "command", [["train"], ["train", "-m", "seed=0,1"], ["tune", "tune.effort=0.1"]]
)
def test_changed_data_is_rejected_and_a_moved_run_predicts(cli, tmp_path, command):
    x = np.linspace(0, 1, 60)
    np.savez("rows", x=x, y=x**2)
    directories = ["hydra.run.dir=here", "hydra.sweep.dir=here"]
    cli(*command, "data=arrays", "data.path=rows.npz", *TINY[1:], *directories)
    expected = adaptnet.load("here").predict(x).tolist()

    shutil.copytree("here", "unfinished")
    for file in (tmp_path / "unfinished").rglob("metrics.json"):
        file.unlink()
    shutil.move("rows.npz", "moved.npz")
    np.savez("rows", x=x, y=x**3)
    assert "has changed" in cli("resume", "unfinished", status=1).err
    cli("resume", "unfinished", "data.path=moved.npz")

    for file in tmp_path.glob("*.npz"):
        file.unlink()
    shutil.move("here", "there")
    assert adaptnet.load("there").predict(x).tolist() == expected


class FileCreatingPayload:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_untrusted_run_cannot_execute_code_or_escape_its_directory(cli, tmp_path):
    cli("train", "-m", *TINY, "seed=0,1", "hydra.sweep.dir=sweep")
    torch.save({"format": 1, "config": FileCreatingPayload()}, "sweep/0/checkpoints/best.pt")
    assert "not loaded" in cli("inspect", "sweep/0", status=1).err
    assert not (tmp_path / "mark").exists()

    manifest = json.loads(Path("sweep/sweep.json").read_text())
    manifest["jobs"][0]["folder"] = "../elsewhere"
    Path("sweep/sweep.json").write_text(json.dumps(manifest))
    assert "outside its own folder" in cli("resume", "sweep", status=1).err
    assert not (tmp_path / "elsewhere").exists()
