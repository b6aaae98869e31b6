"""Runs the passes on a graph, and describes the kernel calls that result."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adaptnet.compiler.expression import ExpressionGraph, Operation
from adaptnet.compiler.graph import (
    BATCH,
    BOOL,
    INT,
    REDUCTIONS,
    SOURCES,
    Graph,
    IndexedAxis,
    Node,
    Shape,
    View,
    find_batch_axis,
    get_shape_key,
)
from adaptnet.compiler.passes.chunking import Phase, assign_phases, is_batch_reduction
from adaptnet.compiler.passes.fusion import Group, fuse_nodes, is_permutation
from adaptnet.compiler.passes.inlining import select_inlined_nodes
from adaptnet.compiler.passes.layout import Layout, assign_layout, select_lane_dim
from adaptnet.compiler.passes.memory_planning import assign_buffers, get_first_update

# Any other constant is an argument of its kernel, which then serves every size and setting.
_LITERALS = (0, 1, -1, 0.5, 2, float("inf"), float("-inf"))


class Load(NamedTuple):
    view: View
    indexed_axes: tuple[IndexedAxis, ...] = ()
    has_lane_indices: bool = False  # whether an index varies along the lanes


class Store(NamedTuple):
    view: View
    indexed_axes: tuple[IndexedAxis, ...] = ()
    reduction: str | None = None
    spans_chunks: bool = False  # whether it reduces over the batch


class Port(NamedTuple):
    """An input or an output."""

    shape: Shape
    dtype: str
    lane_dim: int | None
    is_output: bool


@dataclass(frozen=True)
class Step:
    """One kernel. Its `body` maps `loads` to each of `stores`, followed by that store's indices."""

    space: Shape  # with the lane axis last
    is_vectorized: bool
    phase: Phase
    body: (
        ExpressionGraph | None
    )  # For a matmul it is the epilogue, whose first input is the product.
    loads: list[Load]
    stores: list[Store]
    factors: tuple[View, ...] = ()  # of a matmul


@dataclass(frozen=True, eq=False)
class Schedule:
    steps: list[Step]
    is_chunkable: bool
    layout: Layout
    buffers: dict[Node, int]  # of the intermediate results; keyed by `get_first_update`
    # For a node in the caller's memory: its array's name, and the dimension of each of its axes.
    bindings: dict[Node, tuple[str, tuple[int, ...]]]
    ports: dict[str, Port]  # those arrays

    def list_outputs(self, prefix: str) -> list[str]:
        """Return the rest of each output's name that starts with `prefix`."""
        names = (name for name, port in self.ports.items() if port.is_output)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    @functools.cached_property
    def has_batch(self) -> bool:
        """False for a trace of one row, since nodes omit the dimensions of size 1."""
        return any(find_batch_axis(node.shape) is not None for node in self.bindings)

    @functools.cached_property
    def can_resize_batch(self) -> bool:
        """Whether it serves any number of rows: it runs in chunks, and takes no mean over them."""
        nodes = (load.view.node for step in self.steps for load in step.loads)
        reads_count = any(x.op == "count" and BATCH in get_shape_key(x.attribute) for x in nodes)
        return self.is_chunkable and not reads_count


def build_schedule(graph: Graph, lane_dims: Mapping[str, int | None]) -> Schedule:
    """Schedule `graph`. `lane_dims` overrides `select_lane_dim` for the inputs and outputs."""
    lane_dims = {name: select_lane_dim(shape) for name, shape in graph.shapes.items()} | dict(
        lane_dims
    )
    ports = [*graph.inputs.values(), *graph.outputs.values()]
    dims = {x: tuple(i for i, n in enumerate(shape) if n != 1) for x, shape in graph.shapes.items()}
    lane_axes = {
        name: dims[name].index(dim) if (dim := lane_dims.get(name)) in dims[name] else None
        for name in (node.attribute for node in ports)
    }
    layout = assign_layout(graph, lane_axes)
    bindings = {node: (node.attribute, dims[node.attribute]) for node in ports}
    elided = _bind_results_to_outputs(graph, layout, bindings)

    chunk_phases = assign_phases(graph)
    phases = chunk_phases or dict.fromkeys(graph.nodes, Phase.ROWS)
    inlined, nodes = select_inlined_nodes(graph), [x for x in graph.nodes if x not in elided]
    groups = fuse_nodes(graph, nodes, layout, phases, inlined, bindings)
    buffers = assign_buffers(groups, layout, bindings, is_chunked=chunk_phases is not None)
    stored = buffers.keys() | bindings.keys()
    steps = [_build_step(group, inlined, stored) for group in groups]
    arrays = {
        name: Port(graph.shapes[name], node.dtype, lane_dims.get(name), name in graph.outputs)
        for name, node in (graph.inputs | graph.outputs).items()
    }
    return Schedule(steps, chunk_phases is not None, layout, buffers, bindings, arrays)


def _bind_results_to_outputs(
    graph: Graph, layout: Layout, bindings: dict[Node, tuple[str, tuple[int, ...]]]
) -> set[Node]:
    """Let kernels write straight to the outputs' memory. Return the outputs that need no copy."""
    elided, inputs = set(), graph.inputs
    for name, output in graph.outputs.items():
        (view,) = output.inputs
        source = get_first_update(view.node)
        if (
            not (source.is_elementwise or source.op in SOURCES or name in inputs)
            and source not in bindings
            and is_permutation(view, output.shape)
            and layout.find_contiguous_axis(view) == layout.memory_axes[output]
        ):
            dims = bindings[output][1]
            axes = (view.find_axis(axis) or 0 for axis in range(len(source.shape)))
            bindings[source] = name, tuple(dims[axis] for axis in axes)
            elided.add(output)
    return elided


def _build_step(group: Group, inlined: Collection[Node], stored: Collection[Node]) -> Step:
    builder = _BodyBuilder(inlined, group.destinations)
    factors = group.operands[group.matmul] if group.matmul else ()
    stores: list[Store] = []
    results: list[str] = []
    for node, destination in group.destinations.items():
        operands = group.operands[node]
        if node is group.matmul:
            stores.append(Store(destination, spans_chunks=is_batch_reduction(node)))
        elif node.op == "update":
            region = node.attribute
            stores.append(
                Store(destination, region.indexed_axes, "sum" if region.accumulate else None)
            )
            results += map(builder.add_view, operands)
        elif node.op in REDUCTIONS:
            stores.append(Store(destination, (), node.op, is_batch_reduction(node)))
            results.append(builder.add_view(operands[0]))
        elif node in stored:
            stores.append(Store(destination))
            results.append(builder.add_view(destination))
    loads = sorted(builder.loads, key=lambda load: load.view.node is not group.matmul)
    body = builder.build_expression(loads, results) if results else None
    loads = [load for load in loads if load.view.node is not group.matmul]
    return Step(group.space, group.is_vectorized, group.phase, body, loads, stores, factors)


class _BodyBuilder:
    """Names values by position, so that equal computations give equal, cached kernels."""

    def __init__(self, inlined: Collection[Node], members: Collection[Node]) -> None:
        self._inlined, self._members = inlined, members
        self.loads: dict[Load, str] = {}
        self._names: dict[View, str] = {}
        self._operations: list[Operation] = []

    def _add_operation(self, primitive: str, operands: Sequence[str | float], dtype: str) -> str:
        name = f"value{len(self._operations)}"
        self._operations.append(Operation(name, primitive, tuple(operands), dtype))
        return name

    def _add_load(self, load: Load) -> str:
        return self.loads.setdefault(load, f"input{len(self.loads)}")

    def add_view(self, view: View) -> str:
        if view not in self._names:
            self._names[view] = self._compute_view(view)
        return self._names[view]

    def _compute_view(self, view: View) -> str:
        node = view.node
        if node.op == "constant" and node.attribute in _LITERALS:
            return self._add_operation("constant", [repr(float(node.attribute))], node.dtype)
        if node in self._inlined or (node in self._members and node.is_elementwise):
            first, *others = map(view.compose, node.inputs)
            if node.op == "output":
                return self.add_view(first)
            if node.op != "gather":
                return self._add_operation(
                    node.op, [*map(self.add_view, (first, *others))], node.dtype
                )
            table = Load(first, node.attribute, any(any(x.axes[-1:]) for x in others))
            operands = [self._add_load(table), *map(self.add_view, others)]
            name = self._add_operation("gather", operands, INT)
        else:
            name = self._add_load(Load(view))
        return self._add_operation("cast", [name], BOOL) if node.dtype == BOOL else name

    def build_expression(self, loads: Sequence[Load], results: Sequence[str]) -> ExpressionGraph:
        inputs = tuple(self.loads[load] for load in loads)
        return ExpressionGraph(inputs, tuple(self._operations), tuple(results))
