"""Decides whether a batch can be processed in chunks of rows, which then stay in the cache."""

from enum import Enum, auto

from adaptnet.compiler.graph import BATCH, Graph, Node, View, find_batch_axis, get_symbol_name


class Phase(Enum):
    PROLOGUE = auto()  # before the first chunk
    ROWS = auto()  # for each chunk; a reduction over the batch accumulates
    EPILOGUE = auto()  # after the last chunk


def can_resize_symbol(graph: Graph, name: str) -> bool:
    """Return whether every access to an axis of the symbol `name` spans it whole and in order."""

    def is_uniform(node: Node, view: View) -> bool:
        expected = [i for i, size in enumerate(view.node.shape) if get_symbol_name(size) == name]
        actual = []
        for size, target in zip(node.space, view.axes, strict=True):
            if target and get_symbol_name(size) == name:
                actual.append(target)
            elif target and target[0] in expected:  # A loop of another size reads that axis.
                return False
        return sorted(actual) == [(axis, 1) for axis in expected]

    return all(
        is_uniform(node, view)
        for node in graph.nodes
        for view in (*node.inputs, *([node.destination] if node.op == "update" else ()))
    )


def is_batch_reduction(node: Node) -> bool:
    return find_batch_axis(node.space) is not None and find_batch_axis(node.shape) is None


def assign_phases(graph: Graph) -> dict[Node, Phase] | None:
    """Return each node's phase, or None if a row's result depends on other rows."""
    if not can_resize_symbol(graph, BATCH):
        return None
    phases: dict[Node, Phase] = {}
    inputs = graph.inputs
    for node in graph.nodes:
        batch_axis_count = [*map(get_symbol_name, node.space)].count(BATCH)
        needs_all_rows = any(
            phases[operand] is Phase.EPILOGUE or is_batch_reduction(operand)
            for operand in node.iterate_operands()
        )
        # The rows must read a buffer's old value.
        is_state = node.op == "output" and node.attribute in inputs
        follows_chunks = needs_all_rows or is_state
        if batch_axis_count == 0:
            phases[node] = Phase.EPILOGUE if follows_chunks else Phase.PROLOGUE
        elif batch_axis_count == 1 and not follows_chunks:
            phases[node] = Phase.ROWS
        else:
            return None
    return phases
