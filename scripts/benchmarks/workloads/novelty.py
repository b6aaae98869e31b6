"""Test rows that `predict` notes as far outside the training range, or for an unseen category."""

import argparse
import tempfile
import warnings

import numpy as np
import pandas as pd

import adaptnet
from benchmarks.markdown import print_header, print_row
from benchmarks.public_tables import add_tables_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tables_argument(parser)


def run_benchmark(options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", adaptnet.DataWarning)
    print_header("table", "test rows", "outside the range", "far", "unseen category")
    for table in options.tables:
        overrides = {"trainer.epochs": 1} | ({"data.task": table.task} if table.task else {})
        with tempfile.TemporaryDirectory() as output:
            settings = {"overrides": overrides, "folder": output, "verbose": False}
            model = adaptnet.train(table.directory / "train.csv", target=table.target, **settings)
        test = pd.read_csv(table.directory / "test.csv")
        distances = model.novelty.compute_distances(model.encoder.read_values(test))
        notes = model.predict(test, notes=True)["note"]
        masks = distances > 0, notes.str.contains("far outside"), notes.str.contains("unseen")
        print_row(table.directory.name, f"{len(test):,}", *(f"{np.sum(mask):,}" for mask in masks))
