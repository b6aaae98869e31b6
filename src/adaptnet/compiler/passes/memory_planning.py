"""Assigns each intermediate result a buffer, which is reused once its last reader has run."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from adaptnet.compiler.graph import Node, find_batch_axis, get_shape_key
from adaptnet.compiler.passes.chunking import Phase
from adaptnet.compiler.passes.fusion import Group
from adaptnet.compiler.passes.layout import Layout


def get_first_update(node: Node) -> Node:
    """Return the node that first writes the memory of `node`."""
    while node.base:
        node = node.base
    return node


def assign_buffers(
    groups: Sequence[Group], layout: Layout, external: Collection[Node], is_chunked: bool
) -> dict[Node, int]:
    """Return a buffer index for each node that a later group reads, except the `external` ones.

    The most recently freed buffer is reused first, since it is likeliest to be in the cache.
    """
    last_uses: dict[Node, int] = {}
    for index, group in enumerate(groups):
        updates = [node for node in group.destinations if node.op == "update"]
        for node in (*(view.node for view in group.loads), *updates):
            # Every chunk reads the prologue's results again.
            is_shared = is_chunked and group.phase is Phase.ROWS
            is_shared &= find_batch_axis(node.shape) is None
            node = get_first_update(node)
            last_uses[node] = max(last_uses.get(node, 0), len(groups) if is_shared else index)

    def get_key(node: Node) -> Hashable:
        sizes, lane_axis = get_shape_key(node.shape), layout.memory_axes[node]
        return node.dtype, *(
            sizes[i] for i in sorted(range(len(sizes)), key=lambda i: i == lane_axis)
        )

    buffers: dict[Node, int] = {}
    free_buffers: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        loaded = dict.fromkeys(get_first_update(view.node) for view in group.loads)
        expiring = [x for x in loaded if last_uses[x] == index and x in buffers]
        for node, destination in group.destinations.items():
            if node in external or node not in last_uses:
                continue
            for candidate in expiring if _can_overwrite_operand(group, node) else ():
                views = [x for x in group.loads if get_first_update(x.node) is candidate]
                if get_key(candidate) == get_key(node) and all(
                    view[1:] == destination[1:]
                    and layout.memory_axes[candidate] == layout.memory_axes[node]
                    for view in views
                ):
                    expiring.remove(candidate)
                    buffers[node] = buffers[candidate]
                    break
            else:
                free = free_buffers[get_key(node)]
                buffers[node] = free.pop() if free else len(buffers)
        for node in expiring:
            free_buffers[get_key(node)].append(buffers[node])
    return buffers


def _can_overwrite_operand(group: Group, node: Node) -> bool:
    if group.matmul:  # Along a second inner axis, partial sums are written before the epilogue.
        return node is not group.matmul and len(group.matmul.attribute) == 1
    return node.is_elementwise
