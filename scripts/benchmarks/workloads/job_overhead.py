"""The overhead of a job, compared with Hydra's basic launcher, and how large sweeps scale."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.markdown import format_comparison, format_time_and_memory, print_header, print_row
from benchmarks.timing import (
    CURRENT_SOURCE,
    REPOSITORY_ROOT,
    Measurement,
    add_timing_arguments,
    measure_sources,
    run_python,
)

EMPTY_HYDRA_APP = """
import sys
import hydra
from adaptnet.hydra_app import defaults
defaults.register()
hydra.main(sys.argv.pop(1), "config", version_base="1.3")(lambda config: None)()
"""
BASIC_HYDRA_COMMAND = [
    *("empty_app.py", REPOSITORY_ROOT / "configs", "hydra/launcher=basic", "hydra/sweeper=basic"),
    *("hydra/job_logging=default", "hydra.output_subdir=.hydra"),
]
TRAIN_COMMAND = ["-m", "adaptnet", "train"]
ONE_STEP_COMMAND = [*TRAIN_COMMAND, "data.rows=40", "model.width=4", "trainer.epochs=1"]
SHORT_JOB_COMMAND = [*TRAIN_COMMAND, "model.width=16", "trainer.epochs=20"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser)
    parser.add_argument("--job-counts", nargs="+", type=int, default=[100, 1000, 10_000])


def measure_sweep(command: list, job_count: int, source: Path) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "empty_app.py").write_text(EMPTY_HYDRA_APP)
        arguments = [*command, f"seed=range({job_count})", "-m"]
        return run_python(arguments, directory, source, sample_peaks=True)


def measure_marginal_job(command: list, job_count: int, source: Path) -> Measurement:
    """Return the cost of one additional job. Subtracting a two-job sweep cancels start-up."""
    small, large = (measure_sweep(command, count, source) for count in (2, job_count + 2))
    return Measurement(
        seconds=(large.seconds - small.seconds) / job_count,
        cpu_seconds=(large.cpu_seconds - small.cpu_seconds) / job_count,
    )


def print_marginal_cost(label: str, measurements: list[Measurement]) -> None:
    wall = [1e3 * measurement.seconds for measurement in measurements]
    cpu = [1e3 * measurement.cpu_seconds for measurement in measurements]
    print_row(label, format_comparison(wall, "{:.2f} ms"), format_comparison(cpu, "{:.2f} ms"))


def run_benchmark(options: argparse.Namespace) -> None:
    max_job_count = max(options.job_counts)
    print_header("cost of a job", "wall time", "CPU time")
    basic = measure_marginal_job(BASIC_HYDRA_COMMAND, min(50, max_job_count), CURRENT_SOURCE)
    print_marginal_cost("Hydra's basic launcher, with an empty task", [basic])
    measure = partial(measure_marginal_job, ONE_STEP_COMMAND, min(1000, max_job_count))
    print_marginal_cost("adaptnet, with all its files", measure_sources(measure, options))

    print_header("jobs", "time and peak memory", "threads", "open files")
    for job_count in options.job_counts:
        sweeps = measure_sources(partial(measure_sweep, SHORT_JOB_COMMAND, job_count), options)
        counts = sweeps[0].peak_thread_count, sweeps[0].peak_file_count
        print_row(f"{job_count:,}", format_time_and_memory(sweeps), *counts)
