"""Two gloo ranks on loopback against one process."""

import socket
import subprocess
import sys

import psutil
import pytest
from training_helpers import assert_same_run, read_curves, read_metrics, read_results, wait_until

# The last batch has one row, so one rank's shard is empty.
JOB = ["data.rows=139", "model=mlp", "model.width=6", "model.dropout=0.2", "trainer.batch_size=16"]
JOB += ["trainer.dtype=float64", "trainer.patience=null", "optimizer.clip_norm=1"]
SWEEP = ["-m", "seed=range(3)", "model.depth=1,2"]


def start_torchrun(options, arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--monitor-interval=0.1", *options]
    return subprocess.Popen(
        [*command, "--module", "--", "adaptnet", "train", *JOB, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def build_rendezvous_options():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]


def wait_for_output(process):
    try:
        output = process.communicate(timeout=45)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output


def assert_equals_one_process(cli, tmp_path, directory, arguments):
    cli("train", *JOB, *arguments, "hydra.run.dir=alone", "hydra.sweep.dir=alone")
    names = [row["folder"] for row in read_results(directory)] if "-m" in arguments else ["."]
    assert len(names) == (6 if "-m" in arguments else 1)
    for name in names:
        assert_same_run(directory / name, tmp_path / "alone" / name, tolerance=1e-8)
        steps = [step for step, _ in read_curves(directory / name)["loss/val"]]
        assert steps == list(range(1, read_metrics(directory / name)["epochs"] + 1))


@pytest.fixture(autouse=True)
def gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


@pytest.mark.parametrize("mode", [[], SWEEP], ids=["data_parallel", "sweep"])
def test_two_nodes_match_one_process(cli, tmp_path, mode):
    arguments, rendezvous = [*mode, "trainer.epochs=5"], build_rendezvous_options()
    nodes = [
        start_torchrun([*rendezvous, "--nnodes=2", f"--node-rank={n}"], arguments) for n in (0, 1)
    ]
    output = [wait_for_output(node) for node in nodes]
    assert ["Folder:" in text for text in output] == [True, False]
    (directory,) = tmp_path.glob("multirun/*/*" if mode else "outputs/*/*")
    assert_equals_one_process(cli, tmp_path, directory, arguments)


@pytest.mark.parametrize("mode", [[], SWEEP], ids=["data_parallel", "sweep"])
def test_training_resumes_after_a_rank_is_killed(cli, tmp_path, mode):
    arguments = [*mode, f"trainer.epochs={300 if mode else 100}"]
    options = [*build_rendezvous_options(), "--nproc-per-node=2", "--max-restarts=2"]
    process = start_torchrun(options, [*arguments, "trainer.checkpoint_seconds=0"])
    wait_until(lambda: list(tmp_path.glob("*/**/last.pt")))
    psutil.Process(process.pid).children()[-1].kill()
    assert wait_for_output(process).count("Training ") >= 2
    (directory,) = tmp_path.glob("multirun/*/*" if mode else "outputs/*/*")
    assert_equals_one_process(cli, tmp_path, directory, arguments)
