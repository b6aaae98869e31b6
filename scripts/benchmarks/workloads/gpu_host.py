"""The host's cost of the GPU cases, with the kernels taken out. It needs no GPU.

`stub_gpu.py` replaces the session with one that returns history rows at once. A job's cost is the
difference between sweeps of 1,024 and 4 jobs, and an epoch's that between 20 epochs and `--epochs`.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np

from benchmarks.markdown import format_comparison, print_header, print_row
from benchmarks.peers.workload import Workload
from benchmarks.timing import (
    Measurement,
    add_timing_arguments,
    prepare_sources,
    repeat_alternately,
    run_python,
)
from benchmarks.training_cases import GPU_CASES
from benchmarks.training_data import save_dataset
from benchmarks.workloads.training import build_train_arguments

STUB_SCRIPT = Path(__file__).parents[1] / "stub_gpu.py"
INTERFACES = {"cli": "command line", "api": "`adaptnet.train`"}
CLOCKS = attrgetter("seconds"), attrgetter("cpu_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser)
    parts = ["job", "epoch", "wide"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--epochs", type=int, help="of the long sweep (default: 2000)")


def measure_stub_run(
    interface: str, workload: Workload, directory: Path, source: Path, rows_per_result: int = 1
) -> Measurement:
    output_directory = Path(tempfile.mkdtemp(dir=directory))
    if interface == "loop":
        arguments = [f"+directory={directory}", "+shape=0", "+lr=0.001", "+seed=0"]
        arguments.append(f"hydra.run.dir={output_directory}")
    else:
        workload = replace(workload, device="cuda", backend="torch")
        arguments = build_train_arguments(workload, output_directory)
    environment = {"STUB_ROWS_PER_RESULT": str(rows_per_result)}
    command = [STUB_SCRIPT, interface, *arguments]
    measurement = run_python(command, directory, source, environment=environment)
    # Only large outputs are deleted now, since ext4 creates files slowly after many deletions.
    if workload.job_count == 1:
        shutil.rmtree(output_directory)
    return measurement


def measure_minimum_times(functions: list, repeat_count: int) -> list[list[float]]:
    """Return the minimum on each of `CLOCKS`, for each of `functions`."""
    all_runs = repeat_alternately(functions, repeat_count)
    return [[min(map(clock, runs)) for clock in CLOCKS] for runs in all_runs]


def print_sweep_costs(options: argparse.Namespace, directory: Path) -> None:
    sweep, sources = GPU_CASES["gpu_sweep"][0], prepare_sources(options)
    small_sweep = replace(sweep, seed_count=1)
    long_sweep = replace(sweep, epoch_count=options.epochs or 2000)
    save_dataset(sweep, directory)
    job_count = sweep.job_count - small_sweep.job_count
    epoch_count = sweep.job_count * (long_sweep.epoch_count - sweep.epoch_count)
    # A label, two sweeps, the rows in a result, the divisor of their difference, and its format.
    cases = []
    if "job" in options.parts:
        cases.append(("a job", sweep, small_sweep, 1, job_count / 1e3, "{:.2f} ms"))
    for row_count in (1, 50) if "epoch" in options.parts else ():
        label = f"a job's epoch, {row_count} in each result"
        cases.append((label, long_sweep, sweep, row_count, epoch_count / 1e6, "{:.2f} µs"))

    print_header("cost of", "interface", "wall time", "CPU time")
    for label, large, small, row_count, divisor, template in cases:
        for interface, interface_name in INTERFACES.items():
            functions = [
                partial(measure_stub_run, interface, workload, directory, source, row_count)
                for workload in (large, small)
                for source in sources
            ]
            times = np.reshape(measure_minimum_times(functions, options.repeats), (2, -1, 2))
            costs = (times[0] - times[1]).T / divisor  # (clocks, sources)
            print_row(label, interface_name, *(format_comparison(row, template) for row in costs))


def print_wide_costs(options: argparse.Namespace, directory: Path) -> None:
    workload, sources = GPU_CASES["gpu_wide"][0], prepare_sources(options)
    workload.save(directory)
    save_dataset(workload, directory)
    runs = {"PyTorch script": ("loop", sources[0])}
    runs |= {name: (interface, sources[0]) for interface, name in INTERFACES.items()}
    if options.baseline:
        runs["baseline, command line"] = "cli", options.baseline
    functions = [
        partial(measure_stub_run, interface, workload, directory, source)
        for interface, source in runs.values()
    ]
    times = measure_minimum_times(functions, options.repeats)
    print_header("wide run", "wall time", "CPU time")
    for label, row in zip(runs, times, strict=True):
        pairs = zip(row, times[0], strict=True)
        print_row(label, *(f"{own:.1f} s ({own / script:.2f}×)" for own, script in pairs))


def run_benchmark(options: argparse.Namespace) -> None:
    if {"job", "epoch"} & set(options.parts):
        with tempfile.TemporaryDirectory() as directory:
            print_sweep_costs(options, Path(directory))
    if "wide" in options.parts:
        with tempfile.TemporaryDirectory() as directory:
            print_wide_costs(options, Path(directory))
