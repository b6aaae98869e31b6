"""`adaptnet inspect`: writes figures and a report for a run or a sweep."""

__lazy_modules__ = ["adaptnet.reporting.report"]

import argparse
from pathlib import Path

from adaptnet.cli.arguments import add_model_arguments
from adaptnet.reporting.report import inspect


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="adaptnet inspect",
        description="Show what a network learned. Writes report.html, which opens offline, and "
        "each figure as PNG and SVG under figures/.",
    )
    add_model_arguments(parser, "module, activation or data loader")
    parser.add_argument("-o", "--output", type=Path, help="write to this directory instead of DIR")
    plot = parser.add_argument_group("a sweep's plot", "Each has a default that suits the sweep.")
    plot.add_argument(
        "--metric",
        type=lambda text: text.split(","),
        help="a column of results.csv, such as test.log_loss, or several with commas",
    )
    plot.add_argument("--x", metavar="KEY", help="a swept key, or epoch or step for curves")
    plot.add_argument("--by", metavar="KEY", help="a swept key: a line for each value")
    plot.add_argument("--panels", metavar="KEY", help="a swept key: a panel for each value")
    options = vars(parser.parse_args(argv))

    report_path = inspect(options.pop("directory"), **options)
    print(f"Report: {report_path}")
