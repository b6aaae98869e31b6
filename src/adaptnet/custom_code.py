"""Imports and calls the custom functions and classes that a config names by dotted path."""

import functools
import inspect
import operator
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from adaptnet.errors import UserError

# Objects passed through the Python API that have no import path, by their generated names.
_registered_objects: dict[str, Any] = {}


class CustomCodeError(UserError):
    """Custom code raised an exception. The message includes its traceback."""


def is_import_path(name: str) -> bool:
    """Distinguish custom code from built-in activations and losses, whose names have no dot."""
    return "." in name


def get_short_name(path: str) -> str:
    """Return the unqualified name of a function or a class, for display."""
    return path.partition("#")[0].rpartition(".")[2]


def get_import_path(target: Any) -> str:
    """Return the name that a config stores for `target`, and that `locate` resolves.

    A lambda, an instance or a local class has no import path. It is registered under a name that
    is valid in this process only.
    """
    named = target if hasattr(target, "__qualname__") else type(target)
    module = sys.modules.get(named.__module__)
    # torch.sin's qualified name leads through a class that torch does not export.
    if getattr(module, named.__name__, None) is target:
        return f"{named.__module__}.{named.__name__}"
    name = f"{named.__module__}.{named.__qualname__}"
    with suppress(AttributeError):
        if operator.attrgetter(named.__qualname__)(module) is target:
            return name
    existing = (key for key, value in _registered_objects.items() if value is target)
    name = next(existing, f"{name}#{len(_registered_objects)}")
    _registered_objects[name] = target
    return name


def locate(name: str, key: str) -> Any:
    """Import `name`, the value of the config `key`, from the working directory or `sys.path`."""
    if name in _registered_objects:
        return _registered_objects[name]
    if "#" in name:
        raise UserError(
            f"{key} was the Python object {name.partition('#')[0]}, which has no name to be "
            "imported by, so it existed only in the training process. To keep a run's code, "
            "define it at the top level of a module or a notebook."
        )
    with prepend_to_sys_path(), wrap_custom_code_errors(f"the import of {key}={name}"):
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            if _extract_user_frames(error):  # The module exists, and raised during its import.
                raise
            raise UserError(
                f"Cannot find {key}={name}: {error}. Name it as module.name, importable from "
                f"{Path.cwd()} or the environment."
            ) from None


def format_definition(key: str, path: str) -> str:
    """Name the custom code that the config `key` refers to, with the line that defines it."""
    code = locate(path, key)
    function = inspect.unwrap(getattr(code, "func", code))
    source = getattr(
        function if inspect.isfunction(function) else type(function).__call__, "__code__", None
    )
    line = f" ({Path(source.co_filename).name}, line {source.co_firstlineno})" if source else ""
    return f"{key}={path.partition('#')[0]}{line}"


def bind_function(key: str, path: str, parameters: str, keywords: Mapping[str, Any]) -> Any:
    """Locate a function, which must take the comma-separated `parameters` and `keywords`."""
    function = locate(path, key)
    try:
        inspect.signature(function).bind(*parameters.split(", "), **keywords)
    except TypeError as error:
        call = ", ".join([parameters, *(f"{name}=..." for name in keywords)])
        raise UserError(
            f"{format_definition(key, path)} cannot be called as f({call}): {error}. Change its "
            "parameters, or its arguments in the config."
        ) from None
    return function


def find_nested_targets(arguments: Any) -> list[str]:
    """List every `_target_` that `instantiate_arguments` would call."""
    if isinstance(arguments, list):
        return [target for item in arguments for target in find_nested_targets(item)]
    if not isinstance(arguments, Mapping):
        return []
    targets = [str(arguments["_target_"])] if "_target_" in arguments else []
    return targets + find_nested_targets(list(arguments.values()))


def instantiate_arguments(arguments: Any, key: str) -> Any:
    """Call each nested mapping that has a `_target_`, as Hydra's `instantiate` does."""
    if isinstance(arguments, list):
        return [instantiate_arguments(item, key) for item in arguments]
    if not isinstance(arguments, Mapping):
        return arguments
    values = {name: instantiate_arguments(v, f"{key}.{name}") for name, v in arguments.items()}
    if "_target_" not in values:
        return values
    target = locate(values.pop("_target_"), f"{key}._target_")
    is_partial, positional = values.pop("_partial_", False), values.pop("_args_", ())
    call = functools.partial(target, *positional, **values)
    with wrap_custom_code_errors(key):
        return call if is_partial else call()


@contextmanager
def wrap_custom_code_errors(operation: str) -> Iterator[None]:
    """Re-raise an exception as a `CustomCodeError` whose traceback starts in the custom code."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # PyTorch's, which makes a pack split
            raise
        lines = [f"In {operation}:\nTraceback (most recent call last):\n"]
        lines += traceback.format_list(_extract_user_frames(error))
        lines += traceback.format_exception_only(error)
        raise CustomCodeError("".join(lines).rstrip()) from error


def _extract_user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Return the traceback from the first frame outside adaptnet, torch and the import system."""
    stdlib = Path(pkgutil.__file__).parent
    internal = [Path(__file__).parent, Path(pkgutil.__file__)]
    internal += [stdlib / "importlib", stdlib / "contextlib.py"]
    if torch := sys.modules.get("torch"):
        internal.append(Path(torch.__path__[0]))
    frames = list(traceback.extract_tb(error.__traceback__))
    for index, frame in enumerate(frames):
        is_frozen = frame.filename.startswith("<frozen ")
        if not is_frozen and not any(map(Path(frame.filename).is_relative_to, internal)):
            return frames[index:]
    return []


@contextmanager
def prepend_to_sys_path(directory: str | None = None) -> Iterator[None]:
    directory = directory or str(Path.cwd())
    sys.path.insert(0, directory)
    try:
        yield
    finally:
        sys.path.remove(directory)
