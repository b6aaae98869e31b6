"""An import hook for the removed modules that pickles of formats 1 and 2 refer to.

`adaptnet/__init__.py` imports this module, so it must not import anything slow.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REMOVED_PACKAGES = (
    "adaptnet.analysis.",
    "adaptnet.inference.trained.",
    "adaptnet.model.",
    "adaptnet.results.",
    "adaptnet.runs.",
    "adaptnet.sweep.",
)


class _RemovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        moved_classes = importlib.import_module("adaptnet.storage.migrations.moved_classes")
        return moved_classes.resolve_released_name(self.__name__, name)


class _RemovedModuleImporter:
    def find_spec(self: Any, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_removed = f"{name}.".startswith(_REMOVED_PACKAGES)
        return ModuleSpec(name, self, is_package=True) if is_removed else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _RemovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def register_removed_modules() -> None:
    sys.meta_path.append(_RemovedModuleImporter())
