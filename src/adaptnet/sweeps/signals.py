"""Graceful shutdown on SIGINT and SIGTERM: finish the epoch, save, and print how to resume."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

_SIGINT_DEBOUNCE_SECONDS = 0.3  # Wrappers such as `timeout` deliver one Ctrl-C twice.


class TrainingInterrupted(KeyboardInterrupt):
    def __init__(self, resume_command: str, signal_number: int) -> None:
        super().__init__(f"Stopped. To continue: {resume_command}")
        self.exit_status = 128 + signal_number


@dataclass
class StopRequest:
    """A flag that is true once training should stop."""

    signal_number: int = 0
    is_immediate: bool = False  # stop without saving a checkpoint

    def __bool__(self) -> bool:
        return bool(self.signal_number or self.is_immediate)


_outermost: ContextVar[tuple[str, StopRequest] | None] = ContextVar("outermost", default=None)


@contextmanager
def handle_shutdown_signals(resume_command: str) -> Iterator[StopRequest]:
    """Yield a flag that the signals set, and raise `TrainingInterrupted` on exit if it is set.

    Nested calls share the flag and the `resume_command` of the outermost call.
    """
    outer = _outermost.get()
    resume_command, stop_request = outer or (resume_command, StopRequest())
    with nullcontext() if outer else _install_signal_handlers(resume_command, stop_request):
        yield stop_request
    if stop_request:
        raise TrainingInterrupted(resume_command, stop_request.signal_number)


@contextmanager
def _install_signal_handlers(resume_command: str, stop_request: StopRequest) -> Iterator[None]:
    first_signal_time = math.inf

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal first_signal_time
        is_repeated = time.monotonic() > first_signal_time + _SIGINT_DEBOUNCE_SECONDS
        if signal_number == signal.SIGINT and is_repeated:
            raise TrainingInterrupted(resume_command, signal_number)
        first_signal_time = min(first_signal_time, time.monotonic())
        stop_request.signal_number = signal_number
        if os.isatty(2):
            os.write(2, b"\nSaving at the end of this epoch. Ctrl-C again quits now.\n")

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    token = _outermost.set((resume_command, stop_request))
    try:
        yield
    finally:
        _outermost.reset(token)
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
