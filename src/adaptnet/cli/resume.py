"""`adaptnet resume`: continues or extends a run, a sweep or a tune."""

__lazy_modules__ = [
    "adaptnet.cli.summary",
    "adaptnet.hydra_app.resume",
    "adaptnet.sweeps",
    "adaptnet.reporting.terminal.reporter",
]

import argparse
from pathlib import Path

from adaptnet.cli.summary import finish_command
from adaptnet.hydra_app.resume import resume_with_overrides
from adaptnet.reporting.terminal.reporter import TerminalReporter
from adaptnet.sweeps import distributed


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "adaptnet resume",
        description="Continue a run, a sweep or a tune, or add jobs to a run or a sweep.",
    )
    parser.add_argument("directory", metavar="DIR", type=Path)
    parser.add_argument(
        "changes",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="trainer.epochs or trainer.patience to extend it, trainer.device, or data.path "
        "if the data has moved; or values to add jobs for, such as seed=0,1,2",
    )
    parser.add_argument(
        "--trust", action="store_true", help="run the code that the saved config names"
    )
    arguments = parser.parse_intermixed_args(argv)

    distributed.initialize_process_group()
    directory, trust = arguments.directory, arguments.trust
    result = resume_with_overrides(directory, arguments.changes, trust, TerminalReporter())
    finish_command(result, trust)
