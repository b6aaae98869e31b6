"""Selects the elementwise nodes that their readers compute, so that they are never stored."""

from collections.abc import Collection, Iterator

from adaptnet.compiler.expression import ELEMENTARY_FUNCTIONS
from adaptnet.compiler.graph import FLOAT32, FLOAT64, Graph, Node, View

EXPENSIVE_OPERATIONS = {*ELEMENTARY_FUNCTIONS, "div", "gather", "mix_bits"}
_EXPENSIVE_COST = 8  # in simple operations
_MAX_RECOMPUTED_COST, _MAX_INLINED_COST = 4, 100


def select_inlined_nodes(graph: Graph) -> dict[Node, int]:
    """Return the nodes to inline, each with its cost for an element.

    A node is recomputed by all its readers if that takes few operations and no more loads than
    reading it would. Any other is inlined only into a sole reader that can run equally early. So a
    derivative that needs only the forward pass's values is computed there, and stored.
    """
    readers, inputs = graph.collect_readers(), graph.inputs
    costs: dict[Node, int] = {}
    streams: dict[Node, set[Node]] = {}  # the stored nodes that an inlined one reads at full size
    for node in graph.nodes:
        if not node.is_elementwise or node.op == "output":
            continue
        spanning = [view.node for view in node.inputs if None not in view.axes]
        cost = get_own_cost(node) + sum(costs.get(operand, 0) for operand in set(spanning))
        loaded = set().union(*(streams.get(operand, {operand}) for operand in spanning))
        if not all(_can_inline(node, reader, inputs) for reader in readers[node]):
            continue
        if node.shape:
            is_cheap = cost <= _MAX_RECOMPUTED_COST and len(loaded) <= 1
        else:  # A scalar is computed outside the loops.
            is_cheap = cost < 2 * _EXPENSIVE_COST
        (reader, *others) = set(readers[node])
        if others and _is_compared_exactly(node, readers[node]):
            continue
        is_chain = not others and (reader.depth == node.depth or not reader.is_elementwise)
        if is_cheap or (is_chain and cost <= _MAX_INLINED_COST):
            costs[node], streams[node] = cost, loaded
    return costs


def get_own_cost(node: Node) -> int:
    return _EXPENSIVE_COST if node.op in EXPENSIVE_OPERATIONS else 1


def _is_compared_exactly(node: Node, readers: Collection[Node]) -> bool:
    """Return whether a float is tested for equality with another, such as its maximum.

    Two kernels that compute it may round differently, if only one fuses a multiply-add.
    """
    return node.dtype in (FLOAT32, FLOAT64) and any(
        reader.op == "eq" and all(view.node.op != "constant" for view in reader.inputs)
        for reader in readers
    )


def _can_inline(node: Node, reader: Node, inputs: Collection[str]) -> bool:
    if reader.op == "matmul" or (reader.op == "output" and reader.attribute in inputs):
        return False
    if reader.op == "gather" and reader.inputs[0].node is node:
        return False
    return not node.shape or all(None not in v.axes for v in reader.inputs if v.node is node)


def iterate_loads(views: Collection[View], inlined: Collection[Node]) -> Iterator[View]:
    """Yield the views of stored nodes and sources that computing `views` reads."""
    stack, seen = list(views), set(views)
    while stack:
        view = stack.pop()
        if view.node not in inlined:
            yield view
            continue
        for operand in map(view.compose, view.node.inputs):
            if operand not in seen:
                seen.add(operand)
                stack.append(operand)
