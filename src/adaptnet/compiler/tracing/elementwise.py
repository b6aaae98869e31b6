"""Lowers one of adaptnet's elementwise functions to an expression, for an update or Triton."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from adaptnet.compiler import expression
from adaptnet.compiler.expression import PRIMITIVES, ExpressionGraph, Operand, Operation
from adaptnet.compiler.graph import BOOL, LoweringError, Node
from adaptnet.compiler.tracing.tracer import trace_function

ElementwiseFunction = Callable[..., Sequence[Tensor]]


def lower_function(function: ElementwiseFunction, input_count: int) -> ExpressionGraph:
    """Trace `function`, which maps `input_count` tensors of one shape to several of that shape."""
    inputs = {f"input{i}": torch.full((2,), 0.5, dtype=torch.float64) for i in range(input_count)}

    def compute_outputs() -> dict[str, Tensor]:
        return {f"output{i}": x for i, x in enumerate(function(*inputs.values()))}

    graph = trace_function(compute_outputs, inputs, torch.float64)
    operands: dict[Node, Operand] = {}
    operations: list[Operation] = []
    for node in graph.nodes:
        primitive, arguments = node.op, [operands[view.node] for view in node.inputs]
        if primitive == "cast" and node.inputs[0].node.dtype == BOOL:
            primitive, arguments = "where", [*arguments, 1.0, 0.0]
        if primitive in ("input", "constant"):
            operands[node] = node.attribute if primitive == "input" else float(node.attribute)
        elif primitive in ("output", "cast"):
            operands[node] = arguments[0]
        elif primitive in PRIMITIVES:
            operands[node] = result = f"value{len(operations)}"
            operations.append(Operation(result, primitive, tuple(arguments)))
        else:
            raise LoweringError(f"it has a {primitive}, which is not an elementwise primitive")
    outputs = [operands[node] for node in graph.outputs.values()]
    return expression.eliminate_dead_code(list(inputs), operations, outputs)


def build_value_and_derivative(function: Callable[..., Tensor]) -> ElementwiseFunction:
    """Build the function from (z, ...) to (f, ∂f/∂z)."""

    def compute(z: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            value = function(z := z.detach().requires_grad_(), *others)
            return value.detach(), torch.autograd.grad(value.sum(), z)[0]

    return compute
