"""Time and peak memory of each command, on a typical table and on two that are ten times larger."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.markdown import format_time_and_memory, print_header, print_row
from benchmarks.timing import (
    Measurement,
    add_timing_arguments,
    prepare_sources,
    repeat_alternately,
    run_python,
    select_fastest,
)

DATA = "data=table data.path=rows.csv data.target=y"
# In order: later commands read the directories that earlier ones write.
COMMANDS = {
    "`train`, 5 epochs of `mlp`": f"train model=mlp {DATA} trainer.epochs=5 hydra.run.dir=run",
    "`resume`, 1 more epoch": "resume run trainer.epochs=6",
    "`predict`": "predict run rows.csv -o predictions.csv",
    "`evaluate`": "evaluate run rows.csv",
    "`inspect`": "inspect run",
    "`tune tune.seconds=20`": f"tune {DATA} tune.seconds=20 hydra.run.dir=tune",
    "`predict` with that ensemble": "predict tune rows.csv -o predictions.csv",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser)
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=lambda text: tuple(map(int, text.split("x"))),
        default=[(10_000, 20), (100_000, 20), (10_000, 200)],
        metavar="ROWSxCOLUMNS",
    )


def create_table(row_count: int, column_count: int) -> pd.DataFrame:
    x = np.random.default_rng(0).normal(size=(row_count, column_count)).round(4)
    return pd.DataFrame(x).add_prefix("column ").assign(y=np.sin(x[:, 0]) + x[:, 1] * x[:, 2])


def measure_commands(table: pd.DataFrame, source: Path) -> dict[str, Measurement]:
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(Path(directory, "rows.csv"), index=False)
        return {
            name: run_python(
                ["-m", "adaptnet", *line.split()], directory, source, sample_peaks=True
            )
            for name, line in COMMANDS.items()
        }


def run_benchmark(options: argparse.Namespace) -> None:
    cells: dict[str, list[str]] = {name: [] for name in COMMANDS}
    for size in options.sizes:
        measure = partial(measure_commands, create_table(*size))
        functions = [partial(measure, source) for source in prepare_sources(options)]
        runs_by_source = repeat_alternately(functions, options.repeats)
        for name in COMMANDS:
            fastest = [select_fastest([run[name] for run in runs]) for runs in runs_by_source]
            cells[name].append(format_time_and_memory(fastest))
    print_header("rows × columns", *(f"{rows:,} × {columns}" for rows, columns in options.sizes))
    for name, row in cells.items():
        print_row(name, *row)
