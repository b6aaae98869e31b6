"""The stable entry point for pickles, which refer only to `restore` and versioned data."""

import pkgutil
from typing import Any

_CLASSES = {
    "model": "adaptnet.inference.model:Model",
    "results": "adaptnet.sweeps.ranking:Results",
    "ensemble": "adaptnet.inference.seed_ensemble:SeedEnsemble",
}


def restore(class_key: str, *arguments: Any) -> Any:
    """Rebuild an object from the `arguments` that its `__reduce__` returned."""
    return pkgutil.resolve_name(_CLASSES[class_key]).from_pickle(*arguments)
