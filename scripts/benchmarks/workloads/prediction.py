"""The time of `predict` with a tune's ensemble, in a process that has already loaded it."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.markdown import format_seconds, print_header, print_row
from benchmarks.timing import (
    CURRENT_SOURCE,
    Measurement,
    add_timing_arguments,
    measure_sources,
    run_python,
)
from benchmarks.workloads.commands import DATA, create_table

ROW_COUNT, COLUMN_COUNT = 100_000, 20
# The time includes any compilation.
TIMED_PREDICTION = """
import time, adaptnet, pandas
model, rows = adaptnet.load("tune"), pandas.read_parquet("new_rows.parquet")
start_time = time.perf_counter()
model.predict(rows)
print(time.perf_counter() - start_time)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser, default_repeat_count=3)


def measure_prediction(directory: str, source: Path) -> Measurement:
    return Measurement(float(run_python(["-c", TIMED_PREDICTION], directory, source).stdout))


def run_benchmark(options: argparse.Namespace) -> None:
    table = create_table(ROW_COUNT, COLUMN_COUNT)
    print_header("rows tuned on", f"predicting {ROW_COUNT:,} rows")
    for row_count in (1000, 10_000, ROW_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            table[:row_count].to_csv(Path(directory, "rows.csv"), index=False)
            table.to_parquet(Path(directory, "new_rows.parquet"))
            arguments = f"-m adaptnet tune {DATA} hydra.run.dir=tune".split()
            run_python(arguments, directory, CURRENT_SOURCE)
            seconds = measure_sources(partial(measure_prediction, directory), options)
            print_row(f"{row_count:,}", format_seconds(seconds))
