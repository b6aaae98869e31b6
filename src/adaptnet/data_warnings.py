"""Warnings about the data. The CLI prints them, and the Python API emits `DataWarning`s."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

# A warning is attributed to the first frame whose file name has neither prefix.
_INTERNAL_FILE_PREFIXES = (
    __file__.removesuffix(Path(__file__).name),  # the package directory
    contextlib.__file__.removesuffix(".py"),
)
# None while warnings are disabled.
_EMITTED_MESSAGES: ContextVar[set[str] | None] = ContextVar("emitted_messages", default=None)


class DataWarning(UserWarning):
    """Some data was excluded or imputed, or differs from the training rows."""


@contextlib.contextmanager
def enable_data_warnings(is_enabled: bool = True) -> Iterator[None]:
    """Emit each distinct message once in this context, however many jobs read the same data."""
    token = _EMITTED_MESSAGES.set(set() if is_enabled else None)
    try:
        yield
    finally:
        _EMITTED_MESSAGES.reset(token)


suppress_data_warnings = functools.partial(enable_data_warnings, is_enabled=False)


def emit_data_warnings(messages: Iterable[str]) -> None:
    """Emit `messages` inside `enable_data_warnings`. Do nothing elsewhere."""
    emitted = _EMITTED_MESSAGES.get()
    for message in messages:
        if emitted is not None and message not in emitted:
            emitted.add(message)
            warnings.warn(message, DataWarning, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)
