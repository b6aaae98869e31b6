"""The time to trace, verify and compile each benchmark module, with a cold and a warm cache."""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.markdown import print_header, print_row
from benchmarks.timing import CURRENT_SOURCE, run_python
from benchmarks.training_cases import MODULE_SWEEPS
from benchmarks.training_data import save_dataset
from benchmarks.workloads.training import PEER_DIRECTORY, build_train_arguments

# It runs the command line's arguments, and prints the seconds in the two functions that compile.
TIMED_COMMAND = """
import sys, time
from adaptnet.backends.native import backend
from adaptnet.backends.native.cpu import trainer
from adaptnet.cli.main import run_command

durations = []
def add_timer(owner, name):
    function = getattr(owner, name)
    def run_timed(*arguments):
        start_time = time.perf_counter()
        result = function(*arguments)
        durations.append(time.perf_counter() - start_time)
        return result
    setattr(owner, name, run_timed)

add_timer(backend, "get_unsupported_reason")
add_timer(trainer.NativeTrainer, "__init__")
assert run_command(sys.argv[1:]) == 0
print(sum(durations))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This workload has no options."""


def run_benchmark(options: argparse.Namespace) -> None:
    print_header("module", "cold cache", "warm cache")
    for name, sweep in MODULE_SWEEPS.items():
        workload = replace(sweep, learning_rates=[1e-3], seed_count=1, epoch_count=1)
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, cells = Path(temporary_directory), []
            save_dataset(workload, directory)
            shutil.copy(PEER_DIRECTORY / "custom_modules.py", directory)
            for run_name in ("cold", "warm"):
                arguments = build_train_arguments(workload, directory / run_name)
                environment = {"ADAPTNET_CACHE": str(directory / "cache")}
                command = ["-c", TIMED_COMMAND, *arguments, "trainer.backend=native"]
                output = run_python(command, directory, CURRENT_SOURCE, environment=environment)
                cells.append(f"{float(output.stdout.split()[-1]):.2f} s")
            print_row(name, *cells)
