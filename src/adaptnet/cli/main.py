"""Dispatches to a subcommand, and converts its exceptions to a message and an exit status."""

import atexit
import gc
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from io import TextIOWrapper
from typing import cast

from adaptnet.errors import UserError, format_error, format_suggestion
from adaptnet.version import VERSION

COMMANDS = {
    "train": "train one network, or a sweep with -m",
    "tune": "search for the most accurate ensemble for a table",
    "resume": "continue or extend a run, a sweep or a tune",
    "predict": "predict for the rows of a file",
    "evaluate": "score a model on a file that has the target",
    "inspect": "draw what a run learned, into report.html",
    "export": "write a model as ONNX or as plain PyTorch",
}


def run_command(argv: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    name, *arguments = argv or ["--help"]
    if name in ("-h", "--help", "--version"):
        listing = "\n".join(f"  {command:<10}{summary}" for command, summary in COMMANDS.items())
        usage = f"usage: adaptnet COMMAND ...\n\n{listing}\n\nEach command has its own --help."
        print(f"adaptnet {VERSION}" if name == "--version" else usage)
        return 0
    try:
        if name not in COMMANDS:
            raise UserError(f"Unknown command {name!r}. {format_suggestion(name, COMMANDS)}")
        importlib.import_module(f"adaptnet.cli.{name}").main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The consumer, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # what a shell reports for SIGPIPE
    except (UserError, OSError, MemoryError) as error:
        if os.environ.get("ADAPTNET_TRACEBACK"):
            traceback.print_exc()
        print(f"error: {format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", file=sys.stderr)
        return getattr(interrupt, "exit_status", 128 + signal.SIGINT)
    except SystemExit as request:
        if isinstance(request.code, str):
            print(request.code, file=sys.stderr)
        return request.code if isinstance(request.code, int) else int(bool(request.code))
    return 0


def main() -> None:
    # Importing torch allocates a million long-lived objects. Scanning them for reference cycles,
    # and deallocating them at exit, would take 0.3 seconds.
    gc.set_threshold(200_000, 20, 100)
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    status = run_command(sys.argv[1:])
    # A library, such as joblib, may have workers to shut down. adaptnet's threads need no cleanup.
    if sum(not thread.name.startswith("adaptnet") for thread in threading.enumerate()) > 1:
        sys.exit(status)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
