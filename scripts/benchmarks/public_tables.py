"""The `--tables` option of the workloads that run on real data."""

import argparse
from dataclasses import dataclass
from pathlib import Path

METRICS_BY_TASK = {"regression": "rmse", "classification": "log_loss"}


@dataclass(frozen=True)
class Table:
    directory: Path  # contains train.csv and test.csv
    target: str
    task: str | None = None  # None lets adaptnet infer it


def parse_table(text: str) -> Table:
    location, _, task = text.rpartition(":")
    has_task = task in METRICS_BY_TASK
    directory, target = (location if has_task else text).rsplit(":", 1)
    return Table(Path(directory).resolve(), target, task if has_task else None)


def add_tables_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tables",
        nargs="+",
        required=True,
        type=parse_table,
        metavar="DIRECTORY:TARGET[:TASK]",
        help="each directory contains train.csv and test.csv",
    )
