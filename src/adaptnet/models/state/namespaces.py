"""Finds the variables that custom code can reach: attributes, globals, closures and defaults."""

import argparse
import dis
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn

from adaptnet.models.state.codec import MAPPING_TYPES, SEQUENCE_TYPES, Codec, has_only_scalars

UNBOUND = object()
HOOKS = "<hooks>"  # the variable that lists a module's hooks. Writing it can only remove some.

_FRAMEWORK_PACKAGES = ("adaptnet", "torch", "numpy")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__")
_FUNCTION_TYPES = (FunctionType, staticmethod, classmethod, property, MemberDescriptorType)


@dataclass(frozen=True)
class Namespace:
    read: Callable[[], Mapping[str, Any]]
    write: Callable[[str, Any], None]  # `UNBOUND` deletes the variable
    is_global: bool  # whether it outlives a job's own module, loss and optimizer


class NamespaceFinder:
    """Walks from root objects through custom code, and registers each object with `codec`.

    It does not enter other libraries' objects, apart from PyTorch's.
    """

    def __init__(self, codec: Codec, roots: Iterable[Any], network: nn.Module | None) -> None:
        """Create a finder that has visited nothing.

        Args:
            roots: Objects whose packages count as custom code, even if they are installed.
            network: A module whose parameters and buffers are skipped: the weight vector has them.
        """
        self.namespaces: dict[str, Namespace] = {}
        self._codec = codec
        self._packages = {str(getattr(root, "__module__", "")).partition(".")[0] for root in roots}
        self._visited: dict[int, Any] = {}
        self._global_names: dict[int, tuple[str, set[str]]] = {}
        self._network_modules = set(map(id, network.modules())) if network is not None else set()
        if network is not None:
            for name, tensor in (*network.named_parameters(), *network.named_buffers()):
                path = codec.register(tensor, f"model.{name}")
                write = functools.partial(_write_item, vars(tensor))
                self.namespaces[path] = Namespace(vars(tensor).copy, write, is_global=False)

    def visit(self, value: Any, path: str, is_global: bool) -> None:
        if has_only_scalars([value]) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, MAPPING_TYPES + SEQUENCE_TYPES) and not isinstance(value, nn.Module):
            self._visit_container(value, path, is_global)
            self.visit(type(value), path, True)  # such as a named tuple's
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value, path, is_global)
        elif isinstance(value, MethodType | functools.partial):
            path = self._codec.register(value, path)
            for name in ("__self__", "__func__", "func", "args", "keywords"):
                self.visit(getattr(value, name, None), f"{path}.{name}", is_global)
        elif isinstance(value, staticmethod | classmethod | property):
            for name in ("__func__", "fget", "fset"):
                self.visit(getattr(value, name, None), path, is_global)
        elif self._has_tracked_attributes(value):
            self._visit_instance(value, self._codec.register(value, path), is_global)

    def _visit_container(self, container: Any, path: str, is_global: bool) -> None:
        items = container.values() if isinstance(container, dict) else container
        for index, item in () if has_only_scalars(items) else enumerate(list(items)):
            self.visit(item, f"{path}[{index}]", is_global)

    def _is_custom(self, module_name: Any, filename: str | None = None) -> bool:
        package = str(module_name).partition(".")[0]
        if package in _FRAMEWORK_PACKAGES or package in sys.builtin_module_names:
            return False
        filename = filename or getattr(sys.modules.get(module_name), "__file__", None)
        if filename is None or not _is_installed(filename):
            return True
        return package in self._packages and package not in sys.stdlib_module_names

    def _has_tracked_attributes(self, value: Any) -> bool:
        if isinstance(value, nn.Module | SimpleNamespace | argparse.Namespace):
            return True
        if isinstance(value, Tensor | ModuleType | torch.Generator):
            return False
        module_name = str(type(value).__module__)
        is_torch = module_name.startswith(("torch.optim", "torch.nn", "torch.distributions"))
        return is_torch or module_name == "torch.quasirandom" or self._is_custom(module_name)

    def _add_namespace(self, path: str, namespace: Namespace) -> None:
        self.namespaces[path] = namespace
        for name, value in list(namespace.read().items()):
            self.visit(value, f"{path}.{name}", namespace.is_global)

    def _visit_class(self, class_object: type) -> None:
        if not self._is_custom(class_object.__module__):
            return
        qualified_name = f"{class_object.__module__}.{class_object.__qualname__}"
        path = self._codec.register(class_object, qualified_name)

        def read() -> dict[str, Any]:
            return {
                name: value
                for name, value in vars(class_object).items()
                if not name.startswith(("__", "_abc_")) and not isinstance(value, _FUNCTION_TYPES)
            }

        write = functools.partial(_write_attribute, class_object)
        self._add_namespace(path, Namespace(read, write, is_global=True))
        for name, value in list(vars(class_object).items()):
            if isinstance(value, _FUNCTION_TYPES) and not name.startswith("__annotate"):
                self.visit(value, f"{path}.{name}", True)
        for base in class_object.__bases__:
            self.visit(base, path, True)

    def _visit_instance(self, instance: Any, path: str, is_global: bool) -> None:
        self.visit(type(instance), path, True)
        if not isinstance(instance, nn.Module):
            # The job's own optimizer saves these in its state dict.
            ignored = ("state", "param_groups") if path == "optimizer" else ()
            read = functools.partial(_read_attributes, instance, ignored)
        else:
            include_tensors = id(instance) not in self._network_modules
            read = functools.partial(_read_module, instance, include_tensors)
            for name, child in instance.named_children():
                self.visit(child, f"{path}.{name}", is_global)
        write = functools.partial(_write_attribute, instance)
        self._add_namespace(path, Namespace(read, write, is_global))

    def _visit_function(self, function: FunctionType, path: str, is_global: bool) -> None:
        code = function.__code__
        if not self._is_custom(function.__globals__.get("__name__"), code.co_filename):
            self.visit(getattr(function, "__wrapped__", None), path, is_global)
            return
        if "<" not in function.__qualname__:
            path, is_global = f"{function.__module__}.{function.__qualname__}", True
        path = self._codec.register(function, path)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def read() -> dict[str, Any]:
            variables = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
            for name, cell in cells.items():
                with suppress(ValueError):  # The cell is empty.
                    variables[name] = cell.cell_contents
            return variables | vars(function)

        def write(name: str, value: Any) -> None:
            if name in cells:
                _write_attribute(cells[name], "cell_contents", value)
            else:
                _write_attribute(function, name, value)

        self._add_namespace(path, Namespace(read, write, is_global))
        global_names, other_names = _list_names(code)
        self._visit_globals(function.__globals__, global_names)
        # `settings.rate` names a global of another module, which may be imported in the function.
        candidates = [function.__globals__.get(name) for name in sorted(global_names)]
        for module in (*candidates, *map(sys.modules.get, sorted(other_names))):
            if isinstance(module, ModuleType) and self._is_custom(module.__name__):
                self._visit_globals(vars(module), other_names & vars(module).keys())

    def _visit_globals(self, variables: dict[str, Any], names: Iterable[str]) -> None:
        if id(variables) not in self._global_names:
            tracked: set[str] = set()
            path = self._codec.register(variables, str(variables.get("__name__")))
            self._global_names[id(variables)] = path, tracked
            self.namespaces[path] = Namespace(
                lambda: {name: variables[name] for name in tracked if name in variables},
                functools.partial(_write_item, variables),
                is_global=True,
            )
        path, tracked = self._global_names[id(variables)]
        for name in sorted(names):
            tracked.add(name)
            self.visit(variables.get(name), f"{path}.{name}", True)


@functools.cache
def _is_installed(filename: str) -> bool:
    path = Path(filename)
    is_package = "site-packages" in path.parts or "dist-packages" in path.parts
    is_frozen = filename.startswith("<frozen ")
    return is_package or is_frozen or path.is_relative_to(sysconfig.get_path("stdlib"))


@functools.lru_cache(maxsize=4096)
def _list_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that `code` and its inner functions use, and all their other names."""
    instructions = dis.get_instructions(code)
    global_names = {item.argval for item in instructions if item.opname.endswith("_GLOBAL")}
    other_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_others = _list_names(constant)
            global_names |= inner_globals
            other_names |= inner_others
    return frozenset(global_names), frozenset(other_names)


def _read_attributes(instance: Any, ignored_names: tuple[str, ...]) -> dict[str, Any]:
    attributes = dict(getattr(instance, "__dict__", {}))
    for base in type(instance).__mro__:
        for name in vars(base) if "__slots__" in vars(base) else ():
            if isinstance(vars(base)[name], MemberDescriptorType) and hasattr(instance, name):
                attributes[name] = getattr(instance, name)
    return {name: value for name, value in attributes.items() if name not in ignored_names}


def _read_module(module: nn.Module, include_tensors: bool) -> dict[str, Any]:
    attributes = vars(module)
    variables = {name: value for name, value in attributes.items() if name not in _MODULE_INTERNALS}
    variables["_modules"] = module._modules
    variables[HOOKS] = [hook for name in _MODULE_HOOKS for hook in attributes[name].values()]
    if include_tensors:
        variables |= {"_parameters": module._parameters, "_buffers": module._buffers}
    return variables


def _write_item(variables: dict[str, Any], name: str, value: Any) -> None:
    if value is UNBOUND:
        variables.pop(name, None)
    else:
        variables[name] = value


def _write_attribute(target: Any, name: str, value: Any) -> None:
    """Bypass any `__setattr__`, such as that of a module or of a frozen dataclass."""
    base: Any = type if isinstance(target, type) else object
    if name == HOOKS:
        for hooks in (vars(target)[attribute] for attribute in _MODULE_HOOKS):
            for key in [key for key, hook in hooks.items() if hook not in value]:
                del hooks[key]
    elif value is UNBOUND:
        with suppress(AttributeError):
            base.__delattr__(target, name)
    else:
        base.__setattr__(target, name, value)
