"""Check and time adaptnet on a GPU, most valuable results first, for at most 8 minutes.

Each stage prints its rows as they come, and the last output is one table of all. `--device cpu`
only tests this script; it verifies nothing about a GPU.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from benchmarks.markdown import print_header, print_row
from benchmarks.peers.workload import Workload, get_available_cores
from benchmarks.synthetic_packs import create_specs
from benchmarks.timing import CURRENT_SOURCE, run_python
from benchmarks.training_cases import GPU_CASES, GPU_SWEEP
from benchmarks.training_data import save_dataset
from benchmarks.workloads.backends import measure_step_seconds
from benchmarks.workloads.training import run_adaptnet, run_case
from gpu_checks import CHECKS

TIMEOUT_SECONDS = 465
MAX_WORKER_COUNT = 12  # Checks spend their time compiling. Each worker takes about 1 GB of the GPU.
MAX_AUTO_SLOWDOWN = 1.2
RACE_CHECK_SETTINGS = [
    *("model=mlp", "model.width=[40,19]", "model.norm=layer", "model.dropout=0.1", "data=blobs"),
    *("data.rows=150", "optimizer.clip_norm=1", "trainer.epochs=2", "trainer.backend=native"),
]


class SummaryRow(NamedTuple):
    status: str
    check: str
    backend: str = ""
    measured: str = ""
    limit: str = ""


Rows = Iterator[SummaryRow]


def run_check(device: str, index: int) -> SummaryRow:
    check = CHECKS[index]
    try:
        value = check.run(device)
        status, measured = "ok" if value <= check.limit else "FAIL", f"{value:.2g}"
    except Exception as error:
        traceback.print_exc()
        status, measured = "FAIL", type(error).__name__
    return SummaryRow(status, check.name, check.backend, measured, f"≤ {check.limit:g}")


def run_checks(backend: str, device: str) -> Rows:
    indices = [i for i, x in enumerate(CHECKS) if x.backend == backend]
    if device == "cuda" or backend != "triton":
        worker_count = min(MAX_WORKER_COUNT, len(get_available_cores()))
        with multiprocessing.get_context("spawn").Pool(worker_count) as pool:
            yield from pool.imap_unordered(partial(run_check, device), indices)


def run_race_check(device: str) -> Rows:
    name = "compute-sanitizer's race check"
    if device == "cpu" or not shutil.which("compute-sanitizer"):
        yield SummaryRow("skipped", name, "native", "it needs a GPU and the CUDA toolkit")
        return
    command = ["compute-sanitizer", "--tool", "racecheck", "--kernel-name", "kne=kernel"]
    command += [sys.executable, "-m", "adaptnet", "train", "trainer.device=cuda"]
    with tempfile.TemporaryDirectory() as directory:
        command += [*RACE_CHECK_SETTINGS, f"hydra.run.dir={directory}"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    print(output[-2000:])
    count = int(re.search(r"RACECHECK SUMMARY: (\d+) hazard", output)[1])
    yield SummaryRow("FAIL" if count else "ok", name, "native", str(count), "0 hazards")


def place_workload(workload: Workload, device: str) -> Workload:
    if device == "cuda":
        return replace(workload, device=device)
    if not workload.module:
        workload = replace(workload, input_count=8, shapes=[[16]], batch_size=32, dtype="float32")
    return replace(workload, steps_per_epoch=4, epoch_count=5, seed_count=1)


def judge_speedup(description: str, backend: str, speedup: float, target: float = 0) -> SummaryRow:
    status = "ok" if speedup >= target else "slow"
    return SummaryRow(
        status, description, backend, f"{speedup:.3g}", f"≥ {target:.2g}" * bool(target)
    )


def time_sweep(case: str, shape: str, device: str) -> Rows:
    workload, peers = GPU_CASES[case]
    workload = place_workload(workload, device)
    timings = run_case(case, workload, peers)
    specs = create_specs(shape, workload.job_count, workload.steps_per_epoch, "native")
    torch_device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    step_seconds = measure_step_seconds(specs, torch_device) / workload.job_count
    if jax := timings.get("jax"):
        speedup = jax.total_seconds / timings["adaptnet"].total_seconds
        yield judge_speedup(f"{case}, step vs. JAX", "native", jax.step_seconds / step_seconds, 2)
        yield judge_speedup(f"{case}, command vs. JAX", "native", speedup, 1.5)
        speedup = timings["jax_tf32"].step_seconds / step_seconds
        yield judge_speedup(f"{case}, step vs. JAX in TF32", "native", speedup)


def time_single_run(case: str, device: str) -> Rows:
    workload, peers = GPU_CASES[case]
    timings = run_case(case, place_workload(workload, device), peers)
    adaptnet, loop = timings["adaptnet"], timings["loop"]
    speedup = loop.total_seconds / adaptnet.total_seconds
    yield judge_speedup(f"{case}, command vs. a plain loop", adaptnet.backend, speedup, 1)


def compare_auto(name: str, device: str, time_command: Callable[[str, str], float]) -> Rows:
    choices = [("cpu", "auto"), (device, "torch"), (device, "native"), ("auto", "auto")]
    *seconds, auto_seconds = (time_command(*choice) for choice in choices)
    print(name, dict(zip(choices, [*seconds, auto_seconds], strict=True)))
    speedup = min(seconds) / auto_seconds
    yield judge_speedup(f"{name}, auto vs. the best choice", "auto", speedup, 1 / MAX_AUTO_SLOWDOWN)


def time_auto(device: str) -> Rows:
    workload = place_workload(GPU_SWEEP, device)
    with tempfile.TemporaryDirectory() as name:
        save_dataset(workload, directory := Path(name))

        def time_sweep_command(device: str, backend: str) -> float:
            placed = replace(workload, device=device, backend=backend)
            return run_adaptnet(placed, directory, CURRENT_SOURCE)[0]

        def time_tune_command(device: str, backend: str) -> float:
            settings = ["data=surface", "tune.effort=0.3", f"trainer.device={device}"]
            settings += [f"trainer.backend={backend}", f"hydra.run.dir={device}-{backend}"]
            return run_python(
                ["-m", "adaptnet", "tune", *settings], directory, CURRENT_SOURCE
            ).seconds

        yield from compare_auto("a sweep", device, time_sweep_command)
        yield from compare_auto("tune", device, time_tune_command)


STAGES: dict[str, Callable[[str], Rows]] = {
    "native": partial(run_checks, "native"),
    "sweep": partial(time_sweep, "gpu_sweep", "8-64-64-1/128/relu"),
    "races": run_race_check,
    "residual": partial(time_sweep, "gpu_residual", "residual"),
    "wide": partial(time_single_run, "gpu_wide"),
    "torch": partial(run_checks, "torch"),
    "triton": partial(run_checks, "triton"),
    "auto": time_auto,
    "siren": partial(time_sweep, "gpu_siren", "siren"),
    "small": partial(time_single_run, "gpu_run"),
}


def run_stage(name: str, device: str, log_path: Path) -> None:
    os.setsid()  # so that its own processes end with it
    if device == "cpu" and name == "native":
        os.environ["ADAPTNET_EMULATE_GPU"] = "1"
    for row in STAGES[name](device):
        print_row(*row)
        with log_path.open("a") as log:
            print(json.dumps(row), file=log)


def run_stage_until(deadline: float, name: str, device: str) -> list[SummaryRow]:
    """Run a stage in its own process, which a kernel's fault or a timeout ends alone."""
    if time.monotonic() >= deadline:
        return [SummaryRow("skipped", name, measured="no time was left")]
    with tempfile.NamedTemporaryFile("r") as log:
        arguments = name, device, Path(log.name)
        process = multiprocessing.get_context("spawn").Process(target=run_stage, args=arguments)
        process.start()
        try:
            process.join(deadline - time.monotonic())
        finally:
            if (exit_code := process.exitcode) is None:
                os.killpg(process.pid, signal.SIGKILL)
        rows = [SummaryRow(*json.loads(line)) for line in log]
    if exit_code is None:
        return [*rows, SummaryRow("skipped", f"the rest of {name}", measured="no time was left")]
    return rows + [SummaryRow("FAIL", name, measured=f"exit code {exit_code}")] * bool(exit_code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--stages", nargs="+", default=STAGES, choices=STAGES)
    parser.add_argument("--timeout", type=float, default=TIMEOUT_SECONDS, help="in seconds")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda requires a GPU, but torch.cuda.is_available() is False.")

    deadline = time.monotonic() + options.timeout
    rows = [
        row for name in options.stages for row in run_stage_until(deadline, name, options.device)
    ]
    device_name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"\n{device_name}, torch {torch.__version__}")
    print_header(*SummaryRow._fields)
    for row in rows:
        print_row(*row)
    sys.exit(any(row.status == "FAIL" for row in rows))


if __name__ == "__main__":
    main()
