"""Groups the stored nodes into kernels, and orders those."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from adaptnet.compiler.graph import SOURCES, Graph, Node, Shape, View, get_shape_key
from adaptnet.compiler.passes.chunking import Phase
from adaptnet.compiler.passes.inlining import get_own_cost, iterate_loads
from adaptnet.compiler.passes.layout import Layout

_MAX_EPILOGUE_COST = 5  # It is compiled once for each register of each tile shape.
_MAX_KERNEL_COST, _MAX_KERNEL_OPERANDS = 200, 16


@dataclass(eq=False)
class Group:
    """Nodes that one kernel computes. All its views are from `space`, whose lane axis is last."""

    space: Shape
    is_vectorized: bool
    phase: Phase
    destinations: dict[Node, View]
    operands: dict[Node, tuple[View, ...]]
    loads: dict[View, None]  # an ordered set
    cost: int
    matmul: Node | None = None  # If it is not the group's node, that node is its epilogue.
    predecessors: list[Node] = field(default_factory=list)
    # Sets of nodes, as bits: the group's own, those whose loops must end before it starts, and all
    # that must run earlier.
    members: int = 0
    barriers: int = 0
    ancestors: int = 0

    @property
    def key(self) -> Hashable:
        """Equal for groups that can share their loops."""
        return self.matmul or (get_shape_key(self.space), self.is_vectorized, self.phase)


class _Fuser:
    def __init__(
        self,
        graph: Graph,
        layout: Layout,
        phases: Mapping[Node, Phase],
        inlined: Mapping[Node, int],
    ) -> None:
        self._layout, self._phases, self._inlined = layout, phases, inlined
        self._inputs, self._bits = graph.inputs, {x: 1 << i for i, x in enumerate(graph.nodes)}
        self.owners: dict[Node, Group] = {}
        self._groups: dict[Group, None] = {}
        self._last_loaders: dict[tuple[Hashable, View], Node] = {}
        self._loads: dict[Node, list[tuple[Node, View]]] = {}  # (reader, view), by the node read

    def create_group(self, node: Node) -> Group:
        lane_axis = self._layout.loop_axes[node]
        order = tuple(sorted(range(len(node.space)), key=lambda axis: axis == lane_axis))
        operands = tuple(view.permute(order) for view in node.inputs)
        # An inlined scalar is computed outside the loops, if there are any.
        looped = [view.node for view in operands if view.node.shape or not node.space]
        return Group(
            space=tuple(node.space[axis] for axis in order),
            is_vectorized=lane_axis is not None,
            phase=self._phases[node],
            destinations={node: node.destination.permute(order)},
            operands={node: operands},
            loads=dict.fromkeys(iterate_loads(operands, self._inlined)),
            cost=get_own_cost(node) + sum(self._inlined.get(operand, 0) for operand in looped),
            matmul=node if node.op == "matmul" else None,
        )

    def fuse_epilogues(self, groups: dict[Node, Group], external: Collection[Node]) -> None:
        """Move each matmul that only a cheap elementwise node reads into that node's group."""
        load_counts = dict.fromkeys(external, 1)
        for group in groups.values():
            for view in group.loads:
                load_counts[view.node] = load_counts.get(view.node, 0) + 1
        for node, group in list(groups.items()):
            if not node.is_elementwise or group.cost > _MAX_EPILOGUE_COST or self._is_state(node):
                continue
            for view in group.loads:
                producer = view.node
                is_sole_reader = producer.op == "matmul" and load_counts[producer] == 1
                if is_sole_reader and self._can_be_epilogue(node, group, view):
                    groups[node] = self._attach_epilogue(groups.pop(producer), node, group, view)
                    break

    def _can_be_epilogue(self, node: Node, group: Group, product: View) -> bool:
        contiguous_axis, lane_axis = self._layout.find_contiguous_axis, len(group.space) - 1
        return (
            is_permutation(product, group.space)
            and not self._has_inlined_gather(node)
            and (node.dtype, group.phase) == (product.node.dtype, self._phases[product.node])
            and all(not x.axes[-1] or contiguous_axis(x) == lane_axis for x in group.loads)
        )

    def _has_inlined_gather(self, node: Node) -> bool:
        """The cost of an epilogue omits its scalars, which may contain a gather."""
        operands = {view.node for view in node.inputs if view.node in self._inlined}
        return any(x.op == "gather" or self._has_inlined_gather(x) for x in operands)

    def _attach_epilogue(self, matmul: Group, node: Node, epilogue: Group, product: View) -> Group:
        ((producer, result),) = matmul.destinations.items()
        order = [axis and product.find_axis(axis[0]) for axis in result.axes]
        written = epilogue.destinations[node]
        axes = tuple(None if axis is None else written.axes[axis] for axis in order)
        destination = View(node, axes, written.offsets)
        matmul.destinations = {node: destination}
        matmul.operands[node] = operands = tuple(map(destination.compose, node.inputs))
        loads = iterate_loads(operands, self._inlined)
        matmul.loads |= dict.fromkeys(view for view in loads if view.node is not producer)
        return matmul

    def _is_state(self, node: Node) -> bool:
        return node.op == "output" and node.attribute in self._inputs

    def add_group(self, node: Node, group: Group) -> None:
        """Add the group of one `node`, and merge it with those whose results or loads it shares."""
        group.members, candidates, key = self._bits[node], [], group.key
        for view in group.loads:
            self._loads.setdefault(view.node, []).append((node, view))
            if owner := self.owners.get(view.node):
                is_same_element = view.node.is_elementwise and owner.destinations[view.node] == view
                self._add_dependency(group, view.node, is_same_element)
                if is_same_element:
                    candidates.append(view.node)
        if node.base:
            self._add_dependency(group, node.base, is_same_element=False)
        if self._is_state(node):  # It overwrites an input.
            for reader, view in self._loads.get(self._inputs[node.attribute], ()):
                is_same_element = view[1:] == group.destinations[node][1:]
                self._add_dependency(group, reader, is_same_element)
        for view in group.loads:
            if None not in view.axes and view.node.op not in ("constant", "count"):
                candidates.append(self._last_loaders.get((key, view), node))
                self._last_loaders[key, view] = node
        self.owners[node], self._groups[group] = group, None
        for candidate in candidates:
            if self._can_merge(group, other := self.owners[candidate]):
                group = self._merge(other, group)

    def _add_dependency(self, group: Group, node: Node, is_same_element: bool) -> None:
        owner = self.owners[node]
        group.predecessors.append(node)
        group.ancestors |= owner.ancestors | owner.members
        if not is_same_element:
            group.barriers |= self._bits[node]

    def _can_merge(self, first: Group, second: Group) -> bool:
        if (
            first is second
            or first.key != second.key
            or first.cost + second.cost > _MAX_KERNEL_COST
        ):
            return False
        if sum(bool(view.node.shape) for view in first.loads | second.loads) > _MAX_KERNEL_OPERANDS:
            return False
        for group, other in ((first, second), (second, first)):
            between = (self.owners[node] for node in group.predecessors)
            if group.barriers & other.members or any(
                x.ancestors & other.members for x in between if x is not group and x is not other
            ):
                return False
        return True

    def _merge(self, group: Group, other: Group) -> Group:
        group.destinations |= other.destinations
        group.operands |= other.operands
        loads = group.loads | other.loads
        group.loads = {view: None for view in loads if view.node not in group.destinations}
        group.cost += other.cost
        group.predecessors += other.predecessors
        group.members |= other.members
        group.barriers |= other.barriers
        group.ancestors |= other.ancestors
        self.owners |= dict.fromkeys(other.destinations, group)
        del self._groups[other]
        for descendant in self._groups:
            if descendant.ancestors & group.members:
                descendant.ancestors |= group.ancestors | group.members
        return group

    def iterate_in_order(self) -> Iterator[Group]:
        """Yield the groups in the order of the trace, as far as their dependencies allow."""
        visited: set[Group] = set()
        stack = [(group, False) for group in reversed(self.owners.values())]
        while stack:
            group, is_ready = stack.pop()
            if is_ready:
                yield group
            elif group not in visited:
                visited.add(group)
                earlier = sorted(group.predecessors, key=self._bits.__getitem__, reverse=True)
                stack += [(group, True), *((self.owners[node], False) for node in earlier)]


def is_permutation(view: View, space: Shape) -> bool:
    """Return whether `view` reads each element of its node once, along whole axes."""
    targets = [view.find_axis(axis) for axis in range(len(view.node.shape))]
    sizes = tuple(space[axis] for axis in targets if axis is not None)
    return len(space) == len(targets) and sizes == view.node.shape


def fuse_nodes(
    graph: Graph,
    nodes: list[Node],
    layout: Layout,
    phases: Mapping[Node, Phase],
    inlined: Mapping[Node, int],
    external: Collection[Node],
) -> list[Group]:
    """Return the kernels that compute the stored ones of `nodes`, in the order to run them."""
    fuser = _Fuser(graph, layout, phases, inlined)
    stored = (node for node in nodes if node.op not in SOURCES and node not in inlined)
    groups = {node: fuser.create_group(node) for node in stored}
    fuser.fuse_epilogues(groups, external)
    for node, group in groups.items():
        fuser.add_group(node, group)
    return sorted(fuser.iterate_in_order(), key=lambda group: group.phase.value)
