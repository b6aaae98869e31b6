"""Emits an expression graph as LLVM IR."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from adaptnet.compiler import hashing
from adaptnet.compiler.codegen import llvm_ir as ir
from adaptnet.compiler.codegen.kernels import vector_math
from adaptnet.compiler.codegen.kernels.elementwise import KernelBody
from adaptnet.compiler.codegen.llvm_ir import Value
from adaptnet.compiler.expression import ELEMENTARY_FUNCTIONS, ExpressionGraph, Operand

_OPERATOR_NAMES = ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge")
PRIMITIVE_EMITTERS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in _OPERATOR_NAMES},
    **{name: getattr(vector_math, name) for name in ELEMENTARY_FUNCTIONS},
    **{name: partial(ir.call_intrinsic, name) for name in ("floor", "trunc")},
    "round": partial(ir.call_intrinsic, "rint"),
    "div": operator.truediv,
    "eq": Value.compare_equal,
    "ne": Value.compare_not_equal,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "where": ir.where,
    "mix_bits": hashing.mix_bits,
    "shift_right": operator.rshift,
    "gather": operator.call,  # Its table is a function of the indices.
}
_ELEMENT_TYPES = {"bool": ir.BOOL, "int32": ir.INT32, "float32": ir.FLOAT32, "float64": ir.FLOAT64}


def emit_expression(graph: ExpressionGraph, *inputs: Any, like: Value | None = None) -> list[Value]:
    """Emit `graph`. Constants have the lanes of `like`, by default the first input."""
    values: dict[Operand, Any] = dict(zip(graph.inputs, inputs, strict=True))
    template: Value = like or inputs[0]

    def get_value(operand: Operand) -> Any:
        return values[operand] if isinstance(operand, str) else inputs[0].create_constant(operand)

    for operation in graph.operations:
        operands, element_type = operation.operands, _ELEMENT_TYPES.get(operation.dtype or "", "")
        if operation.primitive == "constant":
            number, lanes = float(operands[0]), template.lane_count
            result = template.builder.create_constant(number, element_type, lanes)
        elif operation.primitive == "cast":
            result = get_value(operands[0]).cast_to(element_type)
        else:
            result = PRIMITIVE_EMITTERS[operation.primitive](*map(get_value, operands))
        values[operation.result] = result
    return [get_value(output) for output in graph.outputs]


@dataclass(frozen=True)
class _ExpressionBody(KernelBody):
    def emit(self, inputs: Sequence[Any], like: Value) -> Sequence[Value]:
        return self.function(*self.static_arguments, *inputs, like=like)  # type: ignore[return-value]


def create_kernel_body(function: Callable[..., Any] | KernelBody) -> KernelBody:
    """Wrap a graph, or a function of `Value`s. A `KernelBody` is returned unchanged."""
    if isinstance(function, ExpressionGraph):
        return _ExpressionBody(emit_expression, (function,))
    return function if isinstance(function, KernelBody) else KernelBody(function)
