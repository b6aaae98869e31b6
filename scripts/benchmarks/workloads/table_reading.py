"""Time and peak memory of reading a CSV file, compared with pandas.read_csv.

Each read runs in a fresh process. Times exclude imports, and memory is the process's peak.
It calls internal functions of `adaptnet.data`, so a baseline must have the same ones.
"""

import argparse
import itertools
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.markdown import format_time_and_memory, print_header, print_row
from benchmarks.timing import (
    Measurement,
    add_timing_arguments,
    prepare_sources,
    repeat_alternately,
    run_python,
    select_fastest,
)

READER_SCRIPT = """
import json, re, sys, time
import pandas
from adaptnet.config import DataConfig
from adaptnet.data import prepare_dataset, read_source
path, expression = sys.argv[1:]
if "read_source" in expression:
    import adaptnet.data.tables
config = DataConfig(name="table", path=path, target=("y",))
start_time = time.perf_counter()
eval(expression)
seconds = time.perf_counter() - start_time
peak_kilobytes = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps({"seconds": seconds, "peak_megabytes": int(peak_kilobytes) / 1000}))
"""
READERS = {
    "pandas": "pandas.read_csv(path)",
    "read": "read_source(config)",
    "read and encode": "prepare_dataset(read_source(config), config, 'float32')",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser, default_repeat_count=5)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--columns", type=int, default=20)


def write_table(path: Path, column_types: str, row_count: int, column_count: int) -> None:
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.normal(0, 100, row_count).round(4) for i in range(column_count - 1)}
    if column_types == "mixed":
        days = np.datetime64("2020-01-01") + np.arange(1500)
        columns["x0"] = rng.choice(["red", "green", "blue", "black"], row_count)
        columns["x1"] = rng.choice(["north", "south", "east", "west"], row_count)
        columns["x2"] = rng.choice(days.astype(str), row_count)
        columns["x3"] = rng.random(row_count) < 0.5
        columns["x4"] = rng.integers(0, 10**6, row_count)
        columns["x5"] = np.where(rng.random(row_count) < 0.05, np.nan, columns["x5"])
    table = pa.table(pd.DataFrame(columns | {"y": rng.normal(size=row_count).round(4)}))
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))


def measure_reader(expression: str, path: Path, source: Path) -> Measurement:
    output = run_python(["-c", READER_SCRIPT, path, expression], path.parent, source).stdout
    return Measurement(**json.loads(output))


def measure_readers(path: Path, options: argparse.Namespace) -> list[list[Measurement]]:
    """Return the fastest run of each reader and source, alternating all of them."""
    sources = prepare_sources(options)
    functions = [
        partial(measure_reader, expression, path, source)
        for expression in READERS.values()
        for source in sources
    ]
    fastest = map(select_fastest, repeat_alternately(functions, options.repeats))
    return list(itertools.batched(fastest, len(sources)))


def format_result(measurements: list[Measurement], pandas_result: Measurement) -> str:
    time_ratio = measurements[0].seconds / pandas_result.seconds
    memory_ratio = measurements[0].peak_megabytes / pandas_result.peak_megabytes
    return f"{format_time_and_memory(measurements)} ({time_ratio:.2f}×, {memory_ratio:.2f}×)"


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("columns", "rows", *READERS)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for column_types in ("numbers", "mixed"):
            for row_count in options.rows:
                write_table(path, column_types, row_count, options.columns)
                results = measure_readers(path, options)
                cells = [format_result(result, results[0][0]) for result in results]
                print_row(column_types, f"{row_count:,}", *cells)
