"""The table of lowerings, and the effects that a lowering may have besides its results."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from adaptnet.compiler.graph import INT
from adaptnet.compiler.tracing.values import Value

LOWERINGS: dict[str, Callable[..., Any]] = {}


@dataclass
class Effects:
    assignments: list[tuple[Value, Value]] = field(default_factory=list)  # (argument, new value)
    violations: list[Value] = field(default_factory=list)  # each 1 if a run-time check fails


current_effects: ContextVar[Effects] = ContextVar("current_effects")


def register[Function: Callable[..., Any]](*names: str) -> Callable[[Function], Function]:
    def add_lowering(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return add_lowering


def assign_argument(argument: Value, value: Value) -> None:
    current_effects.get().assignments.append((argument, value))


def require_none(is_invalid: Value) -> None:
    """Check at run time that no element of `is_invalid` is true, as PyTorch would then raise."""
    violation = is_invalid.cast_to(INT).reduce("max")
    current_effects.get().violations.append(violation.with_dims(()))
