"""Write plain PyTorch, and sweep it at the speed of the hardware."""

import importlib
from typing import TYPE_CHECKING, Any

from adaptnet.storage.migrations.removed_modules import register_removed_modules
from adaptnet.version import VERSION

__version__ = VERSION
__all__ = ["DataWarning", "UserError", "inspect", "load", "regions", "resume", "train", "tune"]

register_removed_modules()

if TYPE_CHECKING:
    from adaptnet.api import DataWarning, UserError, inspect, load, regions, resume, train, tune


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that it does not slow the command line's start-up."""
    if name not in __all__:
        raise AttributeError(f"module 'adaptnet' has no attribute {name!r}")
    return getattr(importlib.import_module("adaptnet.api"), name)
