"""Test error of the default network with `model.init=auto` / `model.init=torch`."""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence

from sklearn import datasets

from adaptnet.config import Config, DataConfig, parse_section
from adaptnet.data import Dataset, create_memory_source, prepare_dataset, read_source
from adaptnet.errors import UserError
from adaptnet.sweeps.job_training import train_in_memory
from benchmarks.markdown import print_header, print_row

OPTIMIZERS = {
    "AdamW": {"name": "adamw"},
    "SGD": {"name": "sgd", "lr": 0.01, "momentum": 0.9},
    "SGD at 0.06, no momentum": {"name": "sgd", "lr": 0.06},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))


def load_datasets() -> Iterator[tuple[str, Dataset]]:
    for name in ("curve", "wave", "surface", "spirals"):
        config = DataConfig(name=name)
        yield name, prepare_dataset(read_source(config), config, "float32")
    tables = {
        "friedman1": datasets.make_friedman1(1000, noise=1, random_state=0),
        "diabetes": datasets.load_diabetes(return_X_y=True),
        "breast cancer": datasets.load_breast_cancer(return_X_y=True),
    }
    for name, (x, y) in tables.items():
        config = DataConfig(name="memory")
        yield name, prepare_dataset(create_memory_source(x, y, config), config, "float32")


def compute_test_error(dataset: Dataset, init: str, optimizer: dict, seed: int) -> float:
    """Train, and return the test RMSE or log loss, or infinity if the run diverged."""
    config = parse_section(Config, {"model": {"init": init}, "optimizer": optimizer, "seed": seed})
    try:
        scores = train_in_memory(config, dataset).metrics["test"]
    except UserError:
        return math.inf
    return scores.get("rmse") or scores["log_loss"]


def format_errors(errors: Sequence[float]) -> str:
    finite = [error for error in errors if math.isfinite(error)]
    mean = f"{statistics.fmean(finite):.3g}" if finite else "none"
    return mean if len(finite) == len(errors) else f"{mean} ({len(errors) - len(finite)} diverged)"


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("data", *OPTIMIZERS)
    for name, dataset in load_datasets():
        cells = []
        for optimizer in OPTIMIZERS.values():
            errors_by_init = [
                [compute_test_error(dataset, init, optimizer, seed) for seed in options.seeds]
                for init in ("auto", "torch")
            ]
            cells.append(" / ".join(map(format_errors, errors_by_init)))
        print_row(name, *cells)
