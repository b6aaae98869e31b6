"""The cost of compiling native kernels: whole commands with a cold and a warm kernel cache."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.markdown import format_seconds, print_header, print_row
from benchmarks.timing import (
    Measurement,
    add_timing_arguments,
    measure_sources,
    prepare_sources,
    run_python,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser, default_repeat_count=3)
    parser.add_argument("--width-count", type=int, default=60, help="widths in the sweep")


def measure_training(overrides: list[str], cache: str | None, source: Path) -> Measurement:
    """Time `adaptnet train` with the kernel cache directory `cache`, or with an empty one."""
    with tempfile.TemporaryDirectory() as directory:
        environment = {"ADAPTNET_CACHE": cache or f"{directory}/cache"}
        arguments = ["-m", "adaptnet", "train", *overrides]
        return run_python(arguments, directory, source, environment=environment)


def run_benchmark(options: argparse.Namespace) -> None:
    widths = ",".join(str(5 + 3 * index) for index in range(options.width_count))
    sweep = ["-m", f"model.width={widths}"]
    cases = {
        "the default run": [],
        f"a sweep of {options.width_count} widths": sweep,
        "the same, for 5 epochs each": [*sweep, "trainer.epochs=5"],
    }
    print_header("whole command", "cold cache", "warm cache")
    with tempfile.TemporaryDirectory() as warm_cache:
        for name, overrides in cases.items():
            for source in prepare_sources(options):
                measure_training(overrides, warm_cache, source)  # Fills the cache.
            cold = measure_sources(partial(measure_training, overrides, None), options)
            warm = measure_sources(partial(measure_training, overrides, warm_cache), options)
            print_row(name, format_seconds(cold), format_seconds(warm))
