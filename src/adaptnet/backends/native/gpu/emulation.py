"""Reads `ADAPTNET_EMULATE_GPU`."""

import os

from adaptnet.errors import UserError


def get_emulation_mode() -> str | None:
    """Return "1" or "reversed", the order of the threads, if the GPU target runs on the CPU."""
    mode = os.environ.get("ADAPTNET_EMULATE_GPU") or "0"
    if mode not in ("0", "1", "reversed"):
        raise UserError(f"ADAPTNET_EMULATE_GPU must be 0, 1 or reversed, got {mode!r}.")
    return None if mode == "0" else mode
