"""CPU time of the verdict and the interval calibration, compared with the rest of a fit."""

import argparse
import math
import tempfile
import time
from unittest import mock

import numpy as np
import pandas as pd

import adaptnet
from adaptnet.sweeps import finalization
from benchmarks.markdown import print_header, print_row

# Row count, column count and class count; 0 classes is a regression.
CASES = [
    (500, 10, 0),
    (500, 10, 2),
    (10_000, 20, 0),
    (10_000, 20, 2),
    (10_000, 20, 20),
    (2000, 2000, 0),
    (300_000, 20, 0),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-rows", type=int, default=math.inf, help="skip larger cases")


def create_table(row_count: int, column_count: int, class_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count))
    y = x[:, 0] + x[:, 1] * x[:, 2] + 0.3 * rng.normal(size=row_count)
    if class_count:
        y = pd.qcut(y, class_count, labels=[f"c{index}" for index in range(class_count)])
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def measure_training(table: pd.DataFrame) -> tuple[float, float]:
    """Return the CPU seconds of the verdict, and of the rest of a default `adaptnet.train`."""
    evaluate_best_job, durations = finalization.evaluate_best_job, []

    def evaluate_with_timer(*arguments, **keywords):
        start_time = time.process_time()
        verdict = evaluate_best_job(*arguments, **keywords)
        durations.append(time.process_time() - start_time)
        return verdict

    start_time = time.process_time()
    with (
        mock.patch.object(finalization, "evaluate_best_job", evaluate_with_timer),
        tempfile.TemporaryDirectory() as output_directory,
    ):
        adaptnet.train(table, target="y", folder=output_directory, verbose=False)
    return durations[0], time.process_time() - start_time - durations[0]


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("rows, columns", "task", "fit", "verdict and calibration")
    for row_count, column_count, class_count in CASES:
        if row_count > options.max_rows:
            continue
        table = create_table(row_count, column_count, class_count)
        runs = [measure_training(table) for _ in range(3 if table.size < 10**6 else 1)]
        verdict_seconds, fit_seconds = np.min(runs, axis=0)
        task = f"{class_count} classes" if class_count else "regression"
        cost = f"{1000 * verdict_seconds:.0f} ms ({verdict_seconds / fit_seconds:.1%})"
        print_row(f"{row_count:,}, {column_count:,}", task, f"{fit_seconds:.2f} s", cost)
