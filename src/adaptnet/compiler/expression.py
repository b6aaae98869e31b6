"""The graph of an elementwise function, the passes over it, and its interpreter."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Operand = str | float  # the name of an input or of an earlier result, or a constant

COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
BOOLEAN_PRIMITIVES = {*COMPARISONS, "logical_and", "logical_or", "logical_not"}
ELEMENTARY_FUNCTIONS = {"sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"}
_ARITHMETIC_PRIMITIVES = {"add", "sub", "mul", "div", "neg", "abs", "where"}
PRIMITIVES = _ARITHMETIC_PRIMITIVES | ELEMENTARY_FUNCTIONS | BOOLEAN_PRIMITIVES
_TORCH_FUNCTIONS = {name: getattr(torch, name) for name in PRIMITIVES}


@dataclass(frozen=True)
class Operation:
    result: str
    primitive: str
    operands: tuple[Operand, ...]
    dtype: str | None = None  # in the body of a scheduled kernel, which may mix dtypes


@dataclass(frozen=True)
class ExpressionGraph:
    inputs: tuple[str, ...]
    operations: tuple[Operation, ...]  # in topological order
    outputs: tuple[Operand, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.operations, self.outputs))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Evaluate the graph in PyTorch."""
        create_constant = functools.partial(torch.full_like, inputs[0])
        return self.evaluate(inputs, _TORCH_FUNCTIONS, create_constant)

    def evaluate[T](
        self,
        inputs: Sequence[T],
        primitives: Mapping[str, Callable[..., T]],
        create_constant: Callable[[float], T],
    ) -> list[T]:
        """Interpret the graph on `inputs`, with the given implementation of each primitive."""
        values = dict(zip(self.inputs, inputs, strict=True))

        def get_value(operand: Operand) -> T:
            return values[operand] if isinstance(operand, str) else create_constant(operand)

        for operation in self.operations:
            operands = map(get_value, operation.operands)
            values[operation.result] = primitives[operation.primitive](*operands)
        return [get_value(output) for output in self.outputs]

    @functools.cached_property
    def has_elementary_function(self) -> bool:
        return any(op.primitive in ELEMENTARY_FUNCTIONS - {"sqrt"} for op in self.operations)


def eliminate_dead_code(
    inputs: Sequence[str], operations: Sequence[Operation], outputs: Sequence[Operand]
) -> ExpressionGraph:
    """Build the graph of those `operations` that compute `outputs` from `inputs`."""
    live_operands, live_operations = set(outputs), []
    for operation in reversed(operations):
        if operation.result in live_operands and operation.result not in inputs:
            live_operands.update(operation.operands)
            live_operations.append(operation)
    return ExpressionGraph(tuple(inputs), tuple(reversed(live_operations)), tuple(outputs))


def hoist_invariants(
    graph: ExpressionGraph, invariant_inputs: Sequence[str]
) -> tuple[ExpressionGraph, ExpressionGraph]:
    """Split `graph` into the part that depends only on `invariant_inputs`, and the remainder.

    The remainder takes the other inputs, followed by the first part's outputs.
    """
    invariants = set(invariant_inputs)
    hoisted: dict[str, None] = {}  # an ordered set
    for operation in graph.operations:
        names = [operand for operand in operation.operands if isinstance(operand, str)]
        if invariants.issuperset(names) and operation.primitive not in BOOLEAN_PRIMITIVES:
            invariants.add(operation.result)
        else:
            hoisted |= dict.fromkeys(name for name in names if name in invariants)
    varying_inputs = [name for name in graph.inputs if name not in invariant_inputs]
    prologue = eliminate_dead_code(invariant_inputs, graph.operations, list(hoisted))
    remainder = eliminate_dead_code([*varying_inputs, *hoisted], graph.operations, graph.outputs)
    return prologue, remainder
