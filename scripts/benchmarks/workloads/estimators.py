"""Fit time of AdaptNetRegressor, compared with scikit-learn's MLPRegressor.

Both train the same network with Adam, on the same rows and batch size for the same epochs, with
no validation split and no early stopping. Each time is the fastest of three fits.
"""

import argparse
import math
import timeit
import warnings

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.datasets import make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import scale

from adaptnet.sklearn import AdaptNetRegressor
from benchmarks.markdown import print_header, print_row

# Row count, input count, hidden widths, batch size and epoch count.
CASES = [
    (500, 8, (16,), 32, 200),
    (1000, 8, (100,), 200, 200),
    (8000, 8, (64, 64), 128, 30),
    (20_000, 40, (100, 100), 200, 10),
    (10_000, 784, (256, 256), 256, 3),
    (10_000, 784, (256, 256), 256, 15),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-rows", type=int, default=math.inf, help="skip larger cases")


def measure_fit(estimator: BaseEstimator, x: np.ndarray, y: np.ndarray) -> float:
    return min(timeit.repeat(lambda: estimator.fit(x, y), "gc.enable()", number=1, repeat=3))


def run_benchmark(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    peer_columns = "MLPRegressor", "on float32 inputs"
    print_header("rows", "network", "batch", "epochs", "adaptnet", *peer_columns, "R²")
    for row_count, input_count, widths, batch_size, epochs in CASES:
        if row_count > options.max_rows:
            continue
        x, y = map(scale, make_friedman1(row_count, input_count, noise=0.5, random_state=0))
        estimator = AdaptNetRegressor(widths, optimizer="adam", lr=1e-3, schedule="constant")
        estimator.set_params(weight_decay=0, batch_size=batch_size, epochs=epochs, val_fraction=0)
        peer = MLPRegressor(hidden_layer_sizes=widths, alpha=0, random_state=0)
        peer.set_params(batch_size=batch_size, max_iter=epochs, n_iter_no_change=epochs)

        seconds = measure_fit(estimator, x, y)
        cells = [f"{seconds:.3f} s"]
        for dtype in ("float64", "float32"):
            peer_seconds = measure_fit(peer, x.astype(dtype), y.astype(dtype))
            cells.append(f"{peer_seconds:.3f} s ({seconds / peer_seconds:.2f}×)")
        assert estimator.n_iter_ == peer.n_iter_ == epochs
        network = "-".join(map(str, (input_count, *widths, 1)))
        scores = f"{estimator.score(x, y):.3f}, {peer.score(x, y):.3f}"
        print_row(f"{row_count:,}", network, batch_size, epochs, *cells, scores)
