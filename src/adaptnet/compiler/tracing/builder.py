"""Creates a graph's nodes, with common subexpressions shared and constants folded."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from adaptnet.compiler.graph import (
    REDUCTIONS,
    LoweringError,
    Node,
    Shape,
    View,
    get_shape_key,
)

# It bounds the time to trace and to schedule a graph.
MAX_NODE_COUNT = 20_000

_FOLDED_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "logical_not")},
    "div": operator.truediv,
    "cast": operator.pos,
}
# By operation and operand index: the constant for which the result is the other operand.
_IDENTITY_ELEMENTS = {
    **{("add", i): 0 for i in (0, 1)},
    **{("mul", i): 1 for i in (0, 1)},
    **{("logical_or", i): 0 for i in (0, 1)},
    **{("logical_and", i): 1 for i in (0, 1)},
    ("sub", 1): 0,
    ("div", 1): 1,
}


class GraphBuilder:
    def __init__(self, dtype: str) -> None:
        """`dtype` is that of the matmul kernels."""
        self.dtype = dtype
        self.nodes: list[Node] = []
        self._nodes_by_key: dict[Hashable, Node] = {}

    def add_node(self, node: Node) -> Node:
        """Append `node`, or return an earlier one that computes the same values."""
        attribute = node.attribute
        if node.op == "array":
            attribute = attribute.tobytes()
        elif node.op == "constant":
            attribute = repr(attribute)  # This distinguishes 0.0 from -0.0.
        elif node.op == "count":
            attribute = get_shape_key(attribute)
        shapes = get_shape_key(node.shape), get_shape_key(node.space)
        key = (node.op, node.dtype, shapes, node.inputs, attribute)
        # A later update may modify an update's memory in place.
        existing = node if node.op == "update" else self._nodes_by_key.setdefault(key, node)
        if existing is node:
            if len(self.nodes) >= MAX_NODE_COUNT:
                raise LoweringError(f"it has over {MAX_NODE_COUNT:,} operations")
            node.depth = max([operand.depth for operand in node.iterate_operands()], default=0)
            node.depth += node.op == "matmul" or node.op in REDUCTIONS
            self.nodes.append(node)
        return existing

    def add_constant(self, number: Any, dtype: str) -> Node:
        with np.errstate(over="ignore"):
            return self.add_node(
                Node("constant", dtype, (), attribute=np.dtype(dtype).type(number))
            )

    def add_elementwise(
        self, op: str, dtype: str, space: Shape, inputs: list[View], attribute: Any = None
    ) -> View:
        """Return the result's view from `space`. It is an operand, if the operation simplifies."""
        constants = [view.node.attribute if view.node.op == "constant" else None for view in inputs]
        if op in _FOLDED_OPERATIONS and not any(constant is None for constant in constants):
            numbers = [int(c) if isinstance(c, np.bool) else c for c in constants]
            with np.errstate(all="ignore"):
                result = self.add_constant(_FOLDED_OPERATIONS[op](*numbers), dtype)
            return View(result, (None,) * len(space), ())
        for index, constant in enumerate(constants):
            if constant is not None and _IDENTITY_ELEMENTS.get((op, index)) == constant.item():
                return inputs[1 - index]
        if op == "where" and constants[0] is not None:
            return inputs[1 if constants[0] else 2]
        if op == "mul" and (product := self._reassociate_product(dtype, space, inputs)):
            return product

        # The node omits the axes along which every operand is broadcast.
        lead = max(inputs, key=lambda view: -view.axes.count(None))
        if None in lead.axes:
            order = tuple(i for i in range(len(space)) if any(view.axes[i] for view in inputs))
        else:
            order = get_storage_order(lead)
        shape, operands = tuple([space[i] for i in order]), [x.permute(order) for x in inputs]
        node = self.add_node(Node(op, dtype, shape, shape, tuple(operands), attribute))
        axes = tuple((order.index(i), 1) if i in order else None for i in range(len(space)))
        return View(node, axes, (0,) * len(order))

    def _reassociate_product(self, dtype: str, space: Shape, inputs: list[View]) -> View | None:
        """Rewrite (g · a) · b as g · (a · b), if a and b are available before g.

        In a backward pass, the forward pass then stores one factor instead of several.
        """
        early, product = sorted(inputs, key=lambda view: view.node.depth)
        if product.node.op != "mul" or early.node.depth == product.node.depth:
            return None
        factors = map(product.compose, product.node.inputs)
        other, late = sorted(factors, key=lambda view: view.node.depth)
        # Factors that are broadcast along different axes would have a larger product.
        is_covered = None not in early.axes or None not in other.axes
        if other.node.depth == late.node.depth or None in late.axes or not is_covered:
            return None
        factor = self.add_elementwise("mul", dtype, space, [other, early])
        return self.add_elementwise("mul", dtype, space, [late, factor])


def get_storage_order(view: View) -> tuple[int, ...]:
    """Order the reader's axes as the node's, so that equal iteration spaces compare as equal."""
    keys = [(axis[0], -axis[1]) if axis else (-1, 0) for axis in view.axes]
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))
