"""Run benchmark workloads and print their results as Markdown tables.

    python scripts/benchmarks/run.py NAME... [OPTIONS]

An option applies to every named workload that defines it. `NAME --help` lists a workload's options.
Workloads that time subprocesses accept `--repeats N` and `--baseline SOURCE_DIRECTORY`.
"""

import argparse
import importlib
import itertools
import sys
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
WORKLOAD_NAMES = sorted(path.stem for path in BENCHMARK_DIRECTORY.glob("workloads/[a-z]*.py"))


def main() -> None:
    sys.path[0] = str(BENCHMARK_DIRECTORY.parent)  # Makes the `benchmarks` package importable.
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument(
        "names", nargs="+", choices=WORKLOAD_NAMES, metavar="NAME", help="%(choices)s"
    )
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    option_arguments = sys.argv[1 + len(names) :]
    parser.parse_args(names or option_arguments[:1])  # Prints the help, or rejects an unknown name.

    # Parse every workload's options first, so that a typo fails before any measurement.
    runs, all_options = [], argparse.ArgumentParser(conflict_handler="resolve", allow_abbrev=False)
    for name in names:
        workload = importlib.import_module(f"benchmarks.workloads.{name}")
        parser = argparse.ArgumentParser(
            f"run.py {name}", None, workload.__doc__, formatter_class=formatter, allow_abbrev=False
        )
        workload.add_arguments(parser)
        workload.add_arguments(all_options)
        runs.append((name, workload, parser.parse_known_args(option_arguments)[0]))
    all_options.parse_args(option_arguments)  # Rejects an option that no workload defines.

    for name, workload, options in runs:
        print(f"\n## {name}", flush=True)
        workload.run_benchmark(options)


if __name__ == "__main__":
    main()
