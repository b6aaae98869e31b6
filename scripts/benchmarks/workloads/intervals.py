"""Test coverage of 90% prediction intervals, overall and by tercile of the interval width."""

import argparse
import tempfile
import warnings

import numpy as np
import pandas as pd

import adaptnet
from benchmarks.markdown import print_header, print_row
from benchmarks.public_tables import add_tables_argument

COMMANDS = {"train": (adaptnet.train, {}), "tune": (adaptnet.tune, {"tune.effort": 0.25})}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tables_argument(parser)


def run_benchmark(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", adaptnet.DataWarning)
    print_header("table", "test rows", "command", "coverage", "by tercile of width")
    for table in options.tables:
        target = table.target
        train, test = (pd.read_csv(table.directory / f"{split}.csv") for split in ("train", "test"))
        for name, (fit, settings) in COMMANDS.items():
            with tempfile.TemporaryDirectory() as output:
                overrides = {**settings, "data.task": "regression"}
                model = fit(train, target=target, overrides=overrides, folder=output, verbose=False)
                predictions = model.predict(test.drop(columns=target), interval=0.9)
            low, high = (predictions[f"{target}_{bound}"].to_numpy() for bound in ("low", "high"))
            is_covered = test[target].between(low, high).to_numpy()
            terciles = np.array_split(is_covered[np.argsort(high - low)], 3)
            by_width = ", ".join(f"{tercile.mean():.0%}" for tercile in terciles)
            coverage = f"{is_covered.mean():.1%}"
            print_row(table.directory.name, f"{len(test):,}", f"`{name}`", coverage, by_width)
