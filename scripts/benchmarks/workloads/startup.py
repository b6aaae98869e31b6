"""Start-up time of the command line, compared with `import torch`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.markdown import format_seconds, print_header, print_row
from benchmarks.timing import add_timing_arguments, measure_sources, prepare_sources, run_python

COMMANDS = {
    "import torch": ["-c", "import torch"],
    "train": ["-m", "adaptnet", "train", "trainer.epochs=1"],
    "predict": ["-m", "adaptnet", "predict", "run", "row.csv"],
    "train --help": ["-m", "adaptnet", "train", "--help"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser, default_repeat_count=3)


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("command", "time")
    with tempfile.TemporaryDirectory() as root:
        # Each source predicts from its own run, since a baseline may not read a newer format.
        sources = prepare_sources(options)
        directories = {source: Path(tempfile.mkdtemp(dir=root)) for source in sources}
        for source, directory in directories.items():
            run_python([*COMMANDS["train"], "hydra.run.dir=run"], directory, source)
            (directory / "row.csv").write_text("x\n0.5\n")

        def measure_command(arguments: list[str], source: Path):
            return run_python(arguments, directories[source], source)

        for name, arguments in COMMANDS.items():
            measurements = measure_sources(partial(measure_command, arguments), options)
            print_row(f"`{name}`", format_seconds(measurements))
