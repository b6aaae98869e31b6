"""Rewrites a traced graph, before it is scheduled. These passes modify its nodes."""

from adaptnet.compiler.graph import Graph, Node, Region, Symbol, View


def eliminate_dead_nodes(graph: Graph) -> Graph:
    live = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.iterate_operands())
    return Graph([node for node in graph.nodes if node in live], graph.outputs, graph.shapes)


def narrow_matmuls(graph: Graph) -> Graph:
    """Compute only the range of a matmul that is read, as for the gradient of a concatenation."""
    readers = graph.collect_readers()
    for node in graph.nodes:
        if node.op != "matmul" or any(reader.op == "gather" for reader in readers[node]):
            continue
        for loop_axis, target in enumerate(node.destination.axes):
            if target and type(node.space[loop_axis]) is not Symbol:
                _narrow_axis(node, loop_axis, target[0], set(readers[node]))
    return graph


def _narrow_axis(node: Node, loop_axis: int, axis: int, readers: set[Node]) -> None:
    reads = [(x.space, view) for x in readers for view in x.inputs if view.node is node]
    start, stop = min(view.offsets[axis] for _, view in reads), 0
    for space, view in reads:
        pairs = zip(space, view.axes, strict=True)
        extent = sum((size - 1) * x[1] for size, x in pairs if x and x[0] == axis)
        stop = max(stop, view.offsets[axis] + extent + 1)
    if not 1 < stop - start < node.shape[axis]:
        return
    node.shape = (*node.shape[:axis], stop - start, *node.shape[axis + 1 :])
    node.space = (*node.space[:loop_axis], stop - start, *node.space[loop_axis + 1 :])
    node.inputs = tuple(
        _shift_view(view, target[0], start * target[1])
        if (target := view.axes[loop_axis])
        else view
        for view in node.inputs
    )
    for reader in readers:
        reader.inputs = tuple(
            _shift_view(x, axis, -start) if x.node is node else x for x in reader.inputs
        )


def _shift_view(view: View, axis: int, distance: int) -> View:
    return view._replace(
        offsets=tuple(x + distance * (i == axis) for i, x in enumerate(view.offsets))
    )


def copy_shared_bases(graph: Graph) -> Graph:
    """Give an update a copy of its base if that has other readers, since it writes in place."""
    readers, nodes = graph.collect_readers(), []
    for node in graph.nodes:
        if (base := node.base) and len(readers[base]) > 1:
            view = View.create_identity(base)
            node.base = Node(
                "update", base.dtype, base.shape, base.shape, (view,), Region(*view[1:])
            )
            nodes.append(node.base)
        nodes.append(node)
    return Graph(nodes, graph.outputs, graph.shapes)


def simplify_graph(graph: Graph) -> Graph:
    return copy_shared_bases(narrow_matmuls(eliminate_dead_nodes(graph)))
