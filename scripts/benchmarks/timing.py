"""Timing of subprocesses, and repeated measurement against a baseline checkout."""

import argparse
import compileall
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
CURRENT_SOURCE = REPOSITORY_ROOT / "src"
SAMPLING_INTERVAL_SECONDS = 0.15


@dataclass
class Measurement:
    """One subprocess's output and resource usage. Peaks include its child processes."""

    seconds: float = 0
    cpu_seconds: float = 0
    peak_megabytes: float = 0  # proportional set size, which counts shared pages once
    peak_thread_count: int = 0
    peak_file_count: int = 0
    stdout: str = ""


def run_python(
    arguments: Sequence[object],
    working_directory: Path | str,
    source_directory: Path | None = None,
    *,
    environment: Mapping[str, str] | None = None,
    interpreter: str = sys.executable,
    sample_peaks: bool = False,
) -> Measurement:
    """Time a Python subprocess, and exit with its stderr if it fails.

    Args:
        arguments: The interpreter's arguments.
        working_directory: Where the subprocess runs.
        source_directory: The `src/` to import adaptnet from, prepended to `PYTHONPATH`.
        environment: Additional environment variables.
        interpreter: The Python executable.
        sample_peaks: Whether to poll memory, threads and open files. Linux only.
    """
    variables = {**os.environ, **(environment or {})}
    if source_directory:
        search_path = filter(None, [str(source_directory), variables.get("PYTHONPATH")])
        variables["PYTHONPATH"] = os.pathsep.join(search_path)
    command = [interpreter, *map(str, arguments)]
    measurement = Measurement()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time, start_cpu_seconds = time.perf_counter(), _get_child_cpu_seconds()
        process = subprocess.Popen(
            command, cwd=working_directory, env=variables, stdout=stdout, stderr=stderr
        )
        while sample_peaks and process.returncode is None:
            _update_peaks(measurement, process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLING_INTERVAL_SECONDS)
        if process.wait():
            stderr.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{stderr.read()}")
        measurement.seconds = time.perf_counter() - start_time
        measurement.cpu_seconds = _get_child_cpu_seconds() - start_cpu_seconds
        stdout.seek(0)
        measurement.stdout = stdout.read()
    return measurement


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _update_peaks(measurement: Measurement, process_id: int) -> None:
    with suppress(psutil.Error):  # A process may exit during the sample.
        parent = psutil.Process(process_id)
        processes = [parent, *parent.children(recursive=True)]
        megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
        thread_count = sum(process.num_threads() for process in processes)
        file_count = sum(process.num_fds() for process in processes)
        measurement.peak_megabytes = max(measurement.peak_megabytes, megabytes)
        measurement.peak_thread_count = max(measurement.peak_thread_count, thread_count)
        measurement.peak_file_count = max(measurement.peak_file_count, file_count)


def add_timing_arguments(parser: argparse.ArgumentParser, default_repeat_count: int = 1) -> None:
    parser.add_argument(
        "--repeats",
        type=int,
        default=default_repeat_count,
        metavar="N",
        help=f"report the fastest of N runs (default: {default_repeat_count})",
    )
    parser.add_argument(
        "--baseline",
        type=_parse_source_directory,
        metavar="SOURCE_DIRECTORY",
        help="also time another checkout (or its src/), and print current / baseline",
    )


def _parse_source_directory(text: str) -> Path:
    for directory in (Path(text, "src"), Path(text)):
        if (directory / "adaptnet/__init__.py").is_file():
            return directory.resolve()
    raise argparse.ArgumentTypeError(f"expected a checkout with src/adaptnet, got {text!r}")


def prepare_sources(options: argparse.Namespace) -> list[Path]:
    """Return the current `src/` and any baseline's, byte-compiled so that both start equally."""
    sources = [CURRENT_SOURCE, options.baseline] if options.baseline else [CURRENT_SOURCE]
    for source in sources:
        compileall.compile_dir(source, quiet=2)
    return sources


def repeat_alternately[T](functions: Sequence[Callable[[], T]], repeat_count: int) -> list[list[T]]:
    """Return each function's results. They alternate, so that load changes affect all alike."""
    results: list[list[T]] = [[] for _ in functions]
    for _ in range(repeat_count):
        for function, function_results in zip(functions, results, strict=True):
            function_results.append(function())
    return results


def select_fastest[T](results: Sequence[T]) -> T:
    return min(results, key=attrgetter("seconds"))


def measure_sources[T](measure: Callable[[Path], T], options: argparse.Namespace) -> list[T]:
    """Return the fastest `measure(source_directory)` of the current source and of any baseline."""
    functions = [partial(measure, source) for source in prepare_sources(options)]
    return [select_fastest(results) for results in repeat_alternately(functions, options.repeats)]
