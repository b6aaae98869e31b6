"""Test error and time of `adaptnet tune`, compared with RealMLP-TD and CatBoost at their defaults.

The error is RMSE or log loss. The time is that of a whole command, from starting Python to having
a fitted model.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.markdown import print_header, print_row
from benchmarks.public_tables import METRICS_BY_TASK, Table, add_tables_argument
from benchmarks.timing import REPOSITORY_ROOT, add_timing_arguments, measure_sources, run_python

PEER_SCRIPT = Path(__file__).parents[1] / "peers/table_models.py"
CATBOOST_PYTHON = str(REPOSITORY_ROOT / ".venv-catboost/bin/python")
METHODS = {"tune": "tune", "realmlp": "RealMLP-TD", "catboost": "CatBoost"}


@dataclass(frozen=True)
class Result:
    test_error: float
    seconds: float
    metric: str
    validation_error: float | None = None  # tune's own estimate of its test error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser)
    add_tables_argument(parser)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--realmlp-python", default=sys.executable, help="must have pytabkit")
    parser.add_argument("--catboost-python", default=CATBOOST_PYTHON, help="make .venv-catboost")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="for tune")


def run_tune(table: Table, overrides: list[str], source: Path) -> Result:
    data = [
        f"data.path='{table.directory}/train.csv'",
        f"data.test_path='{table.directory}/test.csv'",
        f"data.target='{table.target}'",
        f"data.task={table.task or 'auto'}",
    ]
    arguments = ["-m", "adaptnet", "tune", "data=table", *data, *overrides, "hydra.run.dir=tune"]
    with tempfile.TemporaryDirectory() as directory:
        seconds = run_python(arguments, directory, source).seconds
        metrics = json.loads(Path(directory, "tune/metrics.json").read_text())
    metric = "rmse" if "rmse" in metrics["test"] else "log_loss"
    return Result(metrics["test"][metric], seconds, metric, metrics["val"][metric])


def run_peer(name: str, table: Table, metric: str, interpreter: str) -> Result:
    arguments = [PEER_SCRIPT, name, table.directory, table.target, metric]
    with tempfile.TemporaryDirectory() as directory:
        measurement = run_python(arguments, directory, interpreter=interpreter)
    test_error, scoring_seconds = map(float, measurement.stdout.splitlines()[-1].split())
    return Result(test_error, measurement.seconds - scoring_seconds, metric)


def run_methods(table: Table, options: argparse.Namespace) -> dict[str, Result]:
    """Return the results by column label: tune, any baseline's tune, then the peers."""
    results = {}
    if "tune" in options.only:
        tunes = measure_sources(partial(run_tune, table, options.set), options)
        results = dict(zip(("tune", "baseline"), tunes, strict=False))
    metric = results["tune"].metric if results else METRICS_BY_TASK[table.task]
    interpreters = {"realmlp": options.realmlp_python, "catboost": options.catboost_python}
    for name, interpreter in interpreters.items():
        if name in options.only:
            results[METHODS[name]] = run_peer(name, table, metric, interpreter)
    return results


def format_summary(label: str, rows: list[dict[str, Result]]) -> str:
    error_ratios = [row["tune"].test_error / row[label].test_error for row in rows]
    time_ratios = [row["tune"].seconds / row[label].seconds for row in rows]
    return (
        f"tune / {label}: {statistics.geometric_mean(error_ratios):.3f}× the error, "
        f"{statistics.geometric_mean(time_ratios):.3f}× the time; a higher error on "
        f"{sum(ratio > 1 for ratio in error_ratios)} of {len(rows)} tables."
    )


def run_benchmark(options: argparse.Namespace) -> None:
    if "tune" not in options.only and not all(table.task for table in options.tables):
        sys.exit("Without tune in --only, each table needs a TASK: regression or classification.")
    rows = []
    for table in options.tables:
        results = run_methods(table, options)
        if not rows:
            print_header("table", "metric", "tune's validation error", *results)
        rows.append(results)
        first = next(iter(results.values()))
        validation_error = f"{first.validation_error:.5g}" if first.validation_error else ""
        cells = [f"{result.test_error:.5g} ({result.seconds:.1f} s)" for result in results.values()]
        print_row(table.directory.name, first.metric, validation_error, *cells)
    if "tune" in options.only:
        print("", *(format_summary(label, rows) for label in list(rows[0])[1:]), sep="\n")
