"""Time and peak memory of `tune` and `train` as a table grows, or the accuracy of time budgets."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.markdown import format_time_and_memory, print_header, print_row
from benchmarks.timing import Measurement, add_timing_arguments, measure_sources, run_python

DATA = ["data=table", "data.path=rows.csv", "data.target=y"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--columns", type=int, default=20)
    parser.add_argument("--seconds", type=float, nargs="+", help="tune with these time budgets")


def write_table(path: Path, row_count: int, column_count: int) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(column_count, row_count)).round(4)
    y = (np.sin(x[0]) + x[1] * x[2] + rng.normal(0, 0.3, row_count)).round(4)
    columns = {f"column {index}": values for index, values in enumerate(x)}
    pyarrow.csv.write_csv(pa.table(columns | {"y": y}), path)


def measure_command(command: list[str], directory: str, source: Path) -> Measurement:
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = ["-m", "adaptnet", *command, *DATA, f"hydra.run.dir='{output_directory}'"]
        return run_python(arguments, directory, source, sample_peaks=True)


def run_benchmark(options: argparse.Namespace) -> None:
    commands = {"`train`, 1 epoch": ["train", "model=mlp", "trainer.epochs=1"], "`tune`": ["tune"]}
    if options.seconds:
        commands = {f"{limit:g} s": ["tune", f"tune.seconds={limit}"] for limit in options.seconds}

    print_header("rows", *commands)
    for row_count in options.rows:
        with tempfile.TemporaryDirectory() as directory:
            write_table(Path(directory, "rows.csv"), row_count, options.columns)
            results = [
                measure_sources(partial(measure_command, command, directory), options)
                for command in commands.values()
            ]
        print_row(f"{row_count:,}", *map(format_time_and_memory, results))
