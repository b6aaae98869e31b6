"""Built-in elementwise functions as expressions: for the optimizer's loop, and for Triton."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.expression import ExpressionGraph, hoist_invariants
from adaptnet.compiler.tracing.elementwise import (
    build_value_and_derivative,
    lower_function,
)
from adaptnet.config import ModelConfig
from adaptnet.models.activations import resolve_activation
from adaptnet.models.losses import Loss
from adaptnet.optim.optimizers import UpdateRule


def lower_activation(config: ModelConfig) -> ExpressionGraph:
    """Return the graph from z to (value, derivative)."""
    module = resolve_activation(config).create_module()
    return lower_function(build_value_and_derivative(module), input_count=1)


def lower_loss(spec: TrainingSpec) -> ExpressionGraph | None:
    """Return the graph from (z, target) to (value, derivative). None under a softmax head."""
    return None if spec.task.head == "softmax" else _lower_loss(spec.loss)


@functools.cache
def _lower_loss(loss: Loss) -> ExpressionGraph:
    return lower_function(build_value_and_derivative(loss), input_count=2)


def lower_update(rule: UpdateRule) -> ExpressionGraph:
    return _lower_update(rule.update, 4 + len(rule.moment_names) + len(rule.hyperparameters))


_lower_update = functools.cache(lower_function)


def hoist_update(rule: UpdateRule) -> tuple[ExpressionGraph, ExpressionGraph]:
    """Return graphs of (lr, step, *hyperparameters), and of (weight, grad, *moments, *hoisted)."""
    _, _, lr, step, *rest = (graph := lower_update(rule)).inputs
    return hoist_invariants(graph, [lr, step, *rest[len(rule.moment_names) :]])


@functools.cache
def lower_builtin(function: Callable[..., Any]) -> ExpressionGraph:
    """Lower one of adaptnet's elementwise functions, which returns a tensor or a tuple."""

    def compute(*inputs: Tensor) -> tuple[Tensor, ...]:
        results = function(*inputs)
        return (results,) if isinstance(results, Tensor) else results

    return lower_function(compute, input_count=len(inspect.signature(function).parameters))
