"""Object code in the user's cache directory. Any I/O error or corrupt file is a cache miss."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    default = platformdirs.user_cache_path("adaptnet", appauthor=False)
    return Path(os.environ.get("ADAPTNET_CACHE") or default) / "kernels"


def _compute_digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read_object_code(key: str) -> bytes | None:
    try:
        with (get_cache_directory() / key).open("rb") as file:
            # Other users may have write access to the directory, and their code must not run.
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            digest, code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return code if digest == _compute_digest(key, code) else None


def write_object_code(key: str, code: bytes) -> None:
    with suppress(OSError):
        directory = get_cache_directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_compute_digest(key, code) + code)
            Path(name).replace(directory / key)
        finally:
            Path(name).unlink(missing_ok=True)
