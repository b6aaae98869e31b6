"""CPU time of `predict(explain=True)`, as a multiple of that of `predict`."""

import argparse
import copy
import tempfile
import time
import warnings

import numpy as np

import adaptnet
from adaptnet.inference.model import Model
from benchmarks.markdown import print_header, print_row

TRAINING_ROW_COUNT, WARM_UP_ROW_COUNT = 3000, 40_000
FITS = {
    "linear": (adaptnet.train, {"model": "linear", "trainer.epochs": 5}),
    "default": (adaptnet.train, {"trainer.epochs": 20}),
    "mlp": (adaptnet.train, {"model": "mlp", "trainer.epochs": 20}),
    "ensemble": (adaptnet.tune, {"tune.effort": 0.1}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--columns", nargs="+", type=int, default=[5, 30, 300])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 100, 5000])


def create_rows(row_count: int, column_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The target has a linear term, a product, a step and a wave."""
    x = np.random.default_rng(seed).normal(size=(row_count, column_count))
    return x, x[:, 0] + x[:, 1] * x[:, 2] + 2 * (x[:, 3] > 0.5) + np.sin(2 * x[:, 4])


def measure_prediction(model: Model, x: np.ndarray, explain: bool, is_compiled: bool) -> float:
    """Time a new copy of `model`. With `is_compiled`, it first predicts enough rows to compile."""
    model = copy.deepcopy(model)
    model.predict(x[:1], explain=explain)
    for _ in range(WARM_UP_ROW_COUNT // len(x) if is_compiled else 0):
        model.predict(x)
    call_count, start_time = max(1, 10 // len(x)), time.process_time()
    for _ in range(call_count):
        model.predict(x, explain=explain)
    return (time.process_time() - start_time) / call_count


def run_benchmark(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", adaptnet.DataWarning)
    cases = [*((count, False) for count in options.rows), (options.rows[-1], True)]
    titles = (f"N = {count:,}{', warm' * is_compiled}" for count, is_compiled in cases)
    print_header("model", "columns", *titles)
    for name in options.models:
        fit, overrides = FITS[name]
        for column_count in options.columns:
            with tempfile.TemporaryDirectory() as output:
                x, y = create_rows(TRAINING_ROW_COUNT, column_count, seed=0)
                model = fit(x, y, overrides=overrides, folder=output, verbose=False)
            ratios = []
            for row_count, is_compiled in cases:
                x, _ = create_rows(row_count, column_count, seed=1)
                seconds = [
                    measure_prediction(model, x, flag, is_compiled) for flag in (True, False)
                ]
                ratios.append(f"{seconds[0] / seconds[1]:.0f}x")
            print_row(name, str(column_count), *ratios)
