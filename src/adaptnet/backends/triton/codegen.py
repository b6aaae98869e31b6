"""Emits an expression graph as a Triton function."""

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from adaptnet.compiler.expression import ExpressionGraph, Operand

_PRIMITIVE_TEMPLATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "exp", "log", "erf", "sin", "cos")},
    **{name: f"libdevice.{name}({{0}})" for name in ("expm1", "log1p", "tanh")},
}
# Triton's interpreter has no libdevice. These lose precision near zero, so they use float64.
_INTERPRETER_TEMPLATES = {
    "expm1": "(tl.exp({0}.to(tl.float64)) - 1).to(dtype)",
    "log1p": "tl.log({0}.to(tl.float64) + 1).to(dtype)",
    "tanh": "(1 - 2 / (tl.exp(2 * {0}.to(tl.float64)) + 1)).to(dtype)",
}


def is_interpreter_enabled() -> bool:
    """Return whether TRITON_INTERPRET makes kernels run as Python, on the CPU."""
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def to_triton_function(graph: ExpressionGraph) -> Any:
    """Build a function between tuples of tensors. The inputs broadcast to the first one."""
    templates = _PRIMITIVE_TEMPLATES | (_INTERPRETER_TEMPLATES if is_interpreter_enabled() else {})
    lines = [f"{name} = inputs[{index}]" for index, name in enumerate(graph.inputs)]
    lines.append(f"dtype: tl.constexpr = {graph.inputs[0]}.dtype")
    for operation in graph.operations:
        operands = map(_format_operand, operation.operands)
        lines.append(f"{operation.result} = {templates[operation.primitive].format(*operands)}")
    lines.append(f"return ({', '.join(map(_format_operand, graph.outputs))},)")
    body = "".join(f"    {line}\n" for line in lines)

    # Triton's kernel cache identifies these functions by name.
    name = f"graph_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, filename = f"def {name}(inputs):\n{body}", f"<{name}>"
    # Triton compiles from a function's source text, which it looks up here.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])


def _format_operand(operand: Operand) -> str:
    # A bare literal would be rounded to float32.
    return operand if isinstance(operand, str) else f"tl.full((), float('{operand!r}'), dtype)"
