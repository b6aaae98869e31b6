"""The tensor graph that tracing produces, and that every pass reads.

A node computes one value for each point of its iteration `space`. It reads each operand through a
`View`, an affine map from that space to the operand's elements. So transposes, slices, broadcasts
and most reshapes are not nodes, and a node can be inlined into a reader by composing two views.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

BOOL, INT, FLOAT32, FLOAT64 = "bool", "int32", "float32", "float64"
BATCH = "batch"  # the name of the symbol for the rows of a batch

# Each `Node.op` is one of these, or an elementwise primitive.
SOURCES = {"input", "array", "constant", "count"}
REDUCTIONS = {"sum", "max", "prod"}
_NOT_ELEMENTWISE = SOURCES | REDUCTIONS | {"matmul", "update"}

Shape = tuple[int, ...]
AxisMap = tuple[int, int] | None  # (the operand's axis, the step along it); None broadcasts


class LoweringError(Exception):
    """A function cannot be compiled. The message is a clause that says why."""


class Symbol(int):
    """The traced size of an axis that a program may run with another size."""

    name: str

    def __new__(cls, size: int, name: str) -> Self:
        symbol = super().__new__(cls, size)
        symbol.name = name
        return symbol


def get_symbol_name(size: int) -> str | None:
    return size.name if type(size) is Symbol else None


def resolve_shape(shape: Shape, sizes: Mapping[str, int]) -> list[int]:
    """Replace each symbol that `sizes` names with its size there."""
    return [sizes.get(size.name, size) if type(size) is Symbol else size for size in shape]


def get_shape_key(shape: Shape) -> tuple[int | str, ...]:
    """Return a key that is equal for shapes that stay equal when their symbols are resized."""
    return tuple(get_symbol_name(size) or size for size in shape)


def find_batch_axis(shape: Shape) -> int | None:
    return next((i for i, size in enumerate(shape) if get_symbol_name(size) == BATCH), None)


class View(NamedTuple):
    node: "Node"
    axes: tuple[AxisMap, ...]  # for each axis of the reader's space
    offsets: tuple[int, ...]  # for each axis of `node`

    @classmethod
    def create_identity(cls, node: "Node") -> "View":
        rank = len(node.shape)
        return cls(node, tuple((axis, 1) for axis in range(rank)), (0,) * rank)

    def compose(self, inner: "View") -> "View":
        """Return the view of `inner.node`, where `inner` is an operand of this view's node."""
        axes: list[AxisMap] = []
        for outer in self.axes:
            target = outer and inner.axes[outer[0]]
            axes.append((target[0], target[1] * outer[1]) if outer and target else None)
        offsets = list(inner.offsets)
        for offset, target in zip(self.offsets, inner.axes, strict=True):
            if target:
                offsets[target[0]] += offset * target[1]
        return View(inner.node, tuple(axes), tuple(offsets))

    def permute(self, order: tuple[int, ...]) -> "View":
        return View(self.node, tuple([self.axes[axis] for axis in order]), self.offsets)

    def find_axis(self, node_axis: int | None) -> int | None:
        """Return the reader's axis that steps along `node_axis` one element at a time."""
        return next((i for i, axis in enumerate(self.axes) if axis == (node_axis, 1)), None)


class IndexedAxis(NamedTuple):
    """An axis along which a gather or a scatter takes its position from an index operand."""

    axis: int
    step: int
    size: int


class Region(NamedTuple):
    """The elements that an `update` writes. `axes` and `offsets` are as in `View`."""

    axes: tuple[AxisMap, ...]
    offsets: tuple[int, ...]
    indexed_axes: tuple[IndexedAxis, ...] = ()
    accumulate: bool = False


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """An operation. `attribute` and `inputs` depend on `op`:

    | op | inputs | attribute |
    |---|---|---|
    | input | | its name |
    | array, constant | | the NumPy array, or the number |
    | count | | the sizes whose product it is |
    | sum, max, prod | the terms | the reduced axes of `space` |
    | matmul | two factors, whose products are summed | the reduced axes of `space` |
    | gather | the table, and the indices | an `IndexedAxis` for each index |
    | update | the values, and any indices | the `Region` of `base` that they replace |
    | output | the values | its name |
    """

    op: str
    dtype: str
    shape: Shape
    space: Shape = ()
    inputs: tuple[View, ...] = ()
    attribute: Any = None
    base: "Node | None" = None  # the `update` that this one modifies; None if uninitialized
    depth: int = 0  # the most matmuls and reductions on a path from an input

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    @property
    def is_elementwise(self) -> bool:
        return self.op not in _NOT_ELEMENTWISE

    @property
    def destination(self) -> View:
        """The element of this node that each point of `space` is written to, or reduced into."""
        if self.op == "update":
            return View(self, self.attribute.axes, self.attribute.offsets)
        identity = View.create_identity(self)
        if self.is_elementwise:
            return identity
        kept = iter(identity.axes)
        axes = (None if axis in self.attribute else next(kept) for axis in range(len(self.space)))
        return View(self, tuple(axes), identity.offsets)

    def iterate_operands(self) -> Iterator["Node"]:
        yield from (view.node for view in self.inputs)
        if self.base:
            yield self.base


@dataclass(frozen=True)
class Graph:
    """An output that has an input's name is that input's next value, in the same memory."""

    nodes: list[Node]  # in topological order
    outputs: dict[str, Node]
    # Of the inputs and outputs, with the dimensions of size 1 that their nodes omit.
    shapes: dict[str, Shape]

    @property
    def inputs(self) -> dict[str, Node]:
        return {node.attribute: node for node in self.nodes if node.op == "input"}

    def collect_readers(self) -> dict[Node, list[Node]]:
        """Return the nodes that read each node, once for each read."""
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.iterate_operands():
                readers[operand].append(node)
        return readers
