"""Lowerings of PyTorch's operators to graph nodes, keyed by their names in the dispatcher.

A lowering takes the operator's arguments, with a `Value` for each tensor. The tracer casts its
results, and adds or removes dimensions of size 1. To add an operator, write it with `@register`.
"""

from adaptnet.compiler.tracing.lowerings import (
    elementwise,
    indexing,
    layers,
    random,
    reductions,
    sorting,
    trigonometry,
)
from adaptnet.compiler.tracing.lowerings.registry import LOWERINGS

__all__ = [
    "LOWERINGS",
    "elementwise",
    "indexing",
    "layers",
    "random",
    "reductions",
    "sorting",
    "trigonometry",
]
