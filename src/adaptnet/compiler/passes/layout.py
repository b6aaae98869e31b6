"""Chooses each node's lane axis: the one that is contiguous in memory, and that vectors run along.

Activations have the batch there. Then no width needs padding, a reduction over features needs no
shuffle, and a matmul reads weights in any layout.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from adaptnet.compiler.graph import SOURCES, Graph, Node, Shape, View, find_batch_axis

_TYPICAL_LANE_COUNT = 8
_TRANSPOSE_COST = 8  # of an element, in the multiply-adds of a matmul that take as long


@dataclass
class Layout:
    memory_axes: dict[Node, int | None] = field(default_factory=dict)  # in the node's shape
    loop_axes: dict[Node, int | None] = field(default_factory=dict)  # in its iteration space

    def find_contiguous_axis(self, view: View) -> int | None:
        """Return the reader's axis along which `view` is contiguous."""
        return view.find_axis(self.memory_axes[view.node])


def select_cheapest_axis(shape: Sequence[int], candidates: Sequence[int] = ()) -> int | None:
    """Return the lane axis that suits a weight's gradient, a matmul that transposes one factor."""

    def estimate_cost(axis: int) -> float:
        padded_size = _TYPICAL_LANE_COUNT * math.ceil(shape[axis] / _TYPICAL_LANE_COUNT)
        return padded_size * (math.prod(shape) / shape[axis] + _TRANSPOSE_COST)

    return min(candidates or range(len(shape)), key=estimate_cost, default=None)


def select_lane_dim(shape: Shape) -> int | None:
    """Return the dimension of a tensor to make contiguous: the batch, or else the cheapest."""
    if (dim := find_batch_axis(shape)) is not None:
        return dim
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    return select_cheapest_axis(shape, dims) if dims else None


def assign_layout(graph: Graph, fixed_axes: Mapping[str, int | None]) -> Layout:
    """`fixed_axes` has the lane axis of each input and output."""
    layout, preferred = Layout(), _propagate_preferences(graph, fixed_axes)
    for node in graph.nodes:
        if node.op in SOURCES:
            if node.op == "input":  # With None, as for a batch of one row, no axis is contiguous.
                layout.memory_axes[node] = fixed_axes[node.attribute]
            else:
                layout.memory_axes[node] = preferred.get(node, select_cheapest_axis(node.shape))
            continue
        destination = node.destination
        if node.op == "output":
            axis = fixed_axes[node.attribute]
        elif node.base:
            axis = layout.memory_axes[node.base]
        elif (axis := find_batch_axis(node.shape)) is None:
            axis = _select_memory_axis(node, layout, preferred.get(node))
        layout.memory_axes[node], loop_axis = axis, destination.find_axis(axis)
        if node.op not in ("update", "matmul") and not node.is_elementwise:
            natural_axis = _find_natural_axis(node, layout)
            if natural_axis in node.attribute or loop_axis is None:
                loop_axis = len(node.space) - 1 if natural_axis is None else natural_axis
        elif node.op == "update" and loop_axis is not None:
            # The lanes of a scatter must share their indices, since two might otherwise collide.
            loop_axis = None if any(x.axes[loop_axis] for x in node.inputs[1:]) else loop_axis
        layout.loop_axes[node] = loop_axis
    return layout


def _propagate_preferences(graph: Graph, fixed_axes: Mapping[str, int | None]) -> dict[Node, int]:
    """Return the lane axis that each node's last reader would like."""
    preferred: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        axis = fixed_axes[node.attribute] if node.op == "output" else preferred.get(node)
        if node.base and axis is not None:
            preferred.setdefault(node.base, axis)
        loop_axis = find_batch_axis(node.space) if node.op != "matmul" else None
        if loop_axis is None and node.inputs:
            loop_axis = node.destination.find_axis(axis)
        for view in node.inputs if loop_axis is not None else ():
            if (target := view.axes[loop_axis or 0]) and target[1] == 1:
                preferred.setdefault(view.node, target[0])
    return preferred


def _find_natural_axis(node: Node, layout: Layout) -> int | None:
    """Return the axis of `node.space` along which its largest operand is contiguous."""
    if (axis := find_batch_axis(node.space)) is not None:
        return axis
    min_broadcast_count = min(view.axes.count(None) for view in node.inputs)
    largest = (view for view in node.inputs if view.axes.count(None) == min_broadcast_count)
    return next((x for x in map(layout.find_contiguous_axis, largest) if x is not None), None)


def _select_memory_axis(node: Node, layout: Layout, preferred: int | None) -> int | None:
    targets = node.destination.axes
    if node.op == "matmul":  # Only one factor may vary along the lanes.
        left, right = node.inputs
        loop_axes = [i for i, x in enumerate(targets) if x and not (left.axes[i] and right.axes[i])]
        candidates = [target[0] for i in loop_axes if (target := targets[i])]
        if preferred in candidates:
            return preferred
        for axis in map(layout.find_contiguous_axis, node.inputs):
            if axis in loop_axes:
                return candidates[loop_axes.index(axis)]
        return select_cheapest_axis(node.shape, candidates)
    natural_axis = _find_natural_axis(node, layout)
    target = None if natural_axis is None else targets[natural_axis]
    is_spanned = any(None not in view.axes for view in node.inputs)
    if target and target[1] == 1 and (is_spanned or preferred is None):
        return target[0]
    return select_cheapest_axis(node.shape) if preferred is None else preferred
