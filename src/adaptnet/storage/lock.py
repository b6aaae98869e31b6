"""An interprocess lock on an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from adaptnet.errors import UserError

LOCK_FILE = ".lock"
_LOCK_TIMEOUT_SECONDS = 0.5  # enough for a killed process to exit


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. The operating system releases the lock if the process dies.

    On a file system without `flock`, the file itself is the lock, and it outlives a killed process.
    """
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE, timeout=_LOCK_TIMEOUT_SECONDS)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Another adaptnet command is working in {directory}. Wait for it, or stop it. "
            f"If none is running, the lock is stale: delete {directory / LOCK_FILE}"
        ) from None
    try:
        yield
    finally:
        lock.release()  # Windows cannot delete a file that is open.
        if list(directory.glob("*")) == [directory / LOCK_FILE]:  # The command wrote nothing.
            with suppress(OSError):  # Do not mask the command's own error.
                (directory / LOCK_FILE).unlink()
        if is_new:
            remove_directory_if_empty(directory)


def remove_directory_if_empty(directory: Path) -> None:
    with suppress(OSError):
        if not directory.samefile(Path.cwd()):
            directory.rmdir()
