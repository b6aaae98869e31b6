"""A traced tensor, with NumPy-style operations that add nodes to its graph."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adaptnet.compiler.expression import COMPARISONS
from adaptnet.compiler.graph import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT,
    IndexedAxis,
    LoweringError,
    Node,
    Region,
    Shape,
    View,
    find_batch_axis,
    get_shape_key,
)
from adaptnet.compiler.tracing import axes as axis_math
from adaptnet.compiler.tracing.axes import Axis, Dimension
from adaptnet.compiler.tracing.builder import GraphBuilder, get_storage_order
from adaptnet.compiler.tracing.dtypes import get_default_float_dtype

_CATEGORIES = {BOOL: 0, INT: 1, FLOAT32: 2, FLOAT64: 2}
MAX_INTEGER = 2**31 - 1


def _create_operator(op: str, is_reflected: bool = False) -> Callable[..., "Value"]:
    return lambda a, b: apply_binary(op, b, a) if is_reflected else apply_binary(op, a, b)


@dataclass(eq=False, slots=True)
class Value:
    builder: GraphBuilder
    node: Node
    dims: tuple[Dimension, ...]
    offsets: tuple[int, ...]  # along each axis of `node`

    __add__ = __radd__ = _create_operator("add")
    __mul__ = __rmul__ = _create_operator("mul")
    __sub__, __rsub__ = _create_operator("sub"), _create_operator("sub", is_reflected=True)
    __truediv__, __rtruediv__ = _create_operator("div"), _create_operator("div", is_reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_create_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__ = _create_operator("logical_and"), _create_operator("logical_or")
    equals, differs_from = _create_operator("eq"), _create_operator("ne")

    def __neg__(self) -> "Value":
        return map_elements("neg", self.dtype, self)

    def __abs__(self) -> "Value":
        return (
            map_elements("abs", self.dtype, self) if self.is_float else where(self < 0, -self, self)
        )

    def __invert__(self) -> "Value":
        return map_elements("logical_not", BOOL, self.cast_to(BOOL))

    def __bool__(self) -> bool:
        raise LoweringError("it branches on a tensor's value")

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def is_float(self) -> bool:
        return self.node.dtype in (FLOAT32, FLOAT64)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> Shape:
        return tuple(map(axis_math.get_dimension_size, self.dims))

    @property
    def space(self) -> Shape:
        return tuple([axis.size for dim in self.dims for axis in dim])

    @property
    def view(self) -> View:
        """The view of `node` from `space`."""
        return View(self.node, tuple([a.target for dim in self.dims for a in dim]), self.offsets)

    def with_dims(self, dims: Iterable[Dimension]) -> "Value":
        return Value(self.builder, self.node, tuple(dims), self.offsets)

    def with_view(self, view: View, space: Shape | None = None) -> "Value":
        """Return the value that has this one's dimensions, and the elements of `view`."""
        axes = iter(map(Axis, space or self.space, view.axes))
        dims = tuple([tuple([next(axes) for _ in dim]) for dim in self.dims])
        return Value(self.builder, view.node, dims, view.offsets)

    def cast_to(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else map_elements("cast", dtype, self)

    def apply(self, function: str) -> "Value":
        """Apply a primitive function of one float. An integer is promoted first."""
        x = self if self.is_float else self.cast_to(get_default_float_dtype())
        return map_elements(function, x.dtype, x)

    def unsqueeze(self, dim: int, count: int = 1) -> "Value":
        dim %= self.ndim + 1
        return self.with_dims((*self.dims[:dim], *[()] * count, *self.dims[dim:]))

    def remove_dims(self, *dims: int) -> "Value":
        """Select the first element along each of `dims`."""
        removed = {dim % self.ndim for dim in dims}
        return self.with_dims(dim for index, dim in enumerate(self.dims) if index not in removed)

    def match_rank(self, other: "Value") -> "Value":
        """Add leading dimensions of size 1, up to the rank of `other`."""
        return self.unsqueeze(0, other.ndim - self.ndim)

    def expand(self, shape: Sequence[int]) -> "Value":
        pairs = zip([*[()] * (len(shape) - self.ndim), *self.dims], shape, strict=True)
        return self.with_dims(dim or axis_math.create_broadcast_dimension(n) for dim, n in pairs)

    def narrow(self, dim: int, start: int, size: int) -> "Value":
        if size == self.shape[dim]:
            return self
        x = self.merge_axes(dim)
        dims, offsets, target = list(x.dims), list(x.offsets), x.dims[dim][0].target
        dims[dim] = (Axis(size, target),) if size > 1 else ()
        if target:
            offsets[target[0]] += start * target[1]
        return Value(x.builder, x.node, tuple(dims), tuple(offsets))

    def merge_axes(self, dim: int) -> "Value":
        """Make `dim` at most one axis, by a copy if its axes are unevenly spaced."""
        dims = list(self.dims)
        dims[dim] = axis_math.coalesce_axes(dims[dim])
        if len(dims[dim]) < 2:
            return self.with_dims(dims)
        dims[dim] = (Axis(self.shape[dim], None),)
        blank = create_blank(self.with_dims(dims))
        return update_region(None, blank, blank, self)

    def list_dims(self, dims: int | Sequence[int] | None) -> list[int]:
        """Normalize a reduction's `dims`. None or an empty sequence means all of them."""
        dims = [dims] if isinstance(dims, int) else dims or range(self.ndim)
        return [dim % self.ndim for dim in dims] if self.ndim else []

    def reduce(self, op: str, dims: int | Sequence[int] | None = None) -> "Value":
        """Apply one of `REDUCTIONS`. The reduced dimensions remain, with size 1."""
        return _add_reduction(op, [self], self.list_dims(dims))

    def sum(self, dims: int | Sequence[int] | None = None) -> "Value":
        return (self.cast_to(INT) if self.dtype == BOOL else self).reduce("sum", dims)

    def count(self, dims: int | Sequence[int] | None = None) -> "Value":
        """Return the number of elements along `dims`, which follows a resized symbol."""
        sizes = tuple(axis.size for dim in self.list_dims(dims) for axis in self.dims[dim])
        return create_count(self.builder, sizes, self.dtype)

    def mean(self, dims: int | Sequence[int] | None = None) -> "Value":
        return self.sum(dims) * (1 / self.count(dims))

    def create_positions(self, dim: int) -> "Value":
        """Return 0, 1, ... along the dimension `dim`, broadcastable with this value."""
        shape = [size if i == dim % self.ndim else 1 for i, size in enumerate(self.shape)]
        return create_array(self.builder, np.arange(math.prod(shape), dtype=INT).reshape(shape))


Operand = Value | float


def create_source(builder: GraphBuilder, node: Node, shape: Shape) -> Value:
    """Add `node`, whose shape is `shape` without its ones."""
    indices = iter(range(len(shape)))
    dims = tuple((Axis(size, (next(indices), 1)),) if size != 1 else () for size in shape)
    return Value(builder, builder.add_node(node), dims, (0,) * len(node.shape))


def create_constant(builder: GraphBuilder, number: Any, dtype: str) -> Value:
    if dtype == INT and abs(number) > MAX_INTEGER + (number < 0):
        raise LoweringError("it has an integer that needs more than 32 bits")
    return Value(builder, builder.add_constant(number, dtype), (), ())


def create_count(builder: GraphBuilder, sizes: Shape, dtype: str) -> Value:
    if all(type(size) is int for size in sizes):
        return create_constant(builder, math.prod(sizes), dtype)
    return create_source(builder, Node("count", dtype, (), attribute=sizes), ())


def create_array(builder: GraphBuilder, array: np.ndarray) -> Value:
    """Add a constant tensor. It is broadcast along each axis on which it does not vary."""
    shape = array.shape
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        array = first if (array == first).all() else array
    if array.size == 1:
        return create_constant(builder, array.item(), array.dtype.name).expand(shape)
    data = array.squeeze().copy()
    node = Node("array", data.dtype.name, data.shape, attribute=data)
    return create_source(builder, node, array.shape).expand(shape)


def create_blank(like: Value) -> Value:
    """Return a placeholder with the dimensions of `like`, of which `update_region` takes views."""
    return like.with_view(View.create_identity(Node("update", like.dtype, like.space)))


def align_values(values: Sequence[Value]) -> list[Value]:
    """Broadcast `values`, and split their axes until all have one space. The first is a view."""
    ndim = max(value.ndim for value in values)
    values = [x if x.ndim == ndim else x.unsqueeze(0, ndim - x.ndim) for x in values]
    columns = []
    for dim in range(ndim):
        column = [value.dims[dim] for value in values]
        if max(map(len, column)) > 1:
            strides: set[int] = set()
            for index, value in enumerate(values):
                combined = strides | axis_math.get_strides(value.dims[dim])
                if any(high % low for high in combined for low in combined if low < high):
                    values[index] = value.merge_axes(dim)
                    return align_values(values)
                strides = combined
            column = [axis_math.split_axes(dimension, strides) for dimension in column]
        present = [dimension for dimension in column if dimension]
        sizes = [axis_math.prefer_symbol([x.size for x in same]) for same in zip(*present)]  # noqa: B905
        targets = ([axis.target for axis in x] or [None] * len(sizes) for x in column)
        columns.append([tuple(map(Axis, sizes, x)) for x in targets])
    return [x.with_dims([column[i] for column in columns]) for i, x in enumerate(values)]


def map_elements(op: str, dtype: str, *operands: Value, attribute: Any = None) -> Value:
    first, *_ = aligned = align_values(operands) if len(operands) > 1 else operands
    views = [value.view for value in aligned]
    return first.with_view(first.builder.add_elementwise(op, dtype, first.space, views, attribute))


def promote_types(*operands: Operand, min_dtype: str = BOOL) -> list[Value]:
    """Convert `operands` to one dtype, by PyTorch's rules."""

    def get_priority(operand: Operand) -> tuple[int, int, str]:
        if isinstance(operand, Value):
            return _CATEGORIES[operand.dtype], 1 + (operand.ndim > 0), operand.dtype
        if isinstance(operand, int):
            dtype = BOOL if isinstance(operand, bool) else INT
        else:
            dtype = get_default_float_dtype()
        return _CATEGORIES[dtype], 0, dtype

    *_, dtype = max([*map(get_priority, operands), (_CATEGORIES[min_dtype], 0, min_dtype)])
    builder = next(x.builder for x in operands if isinstance(x, Value))
    return [
        x.cast_to(dtype) if isinstance(x, Value) else create_constant(builder, x, dtype)
        for x in operands
    ]


def apply_binary(op: str, left: Operand, right: Operand) -> Value:
    is_logical = op.startswith("logical")
    min_dtype = BOOL if is_logical else get_default_float_dtype() if op == "div" else INT
    operands = promote_types(left, right, min_dtype=min_dtype)
    if is_logical:
        operands = [operand.cast_to(BOOL) for operand in operands]
    return map_elements(op, BOOL if op in COMPARISONS else operands[0].dtype, *operands)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    _, *branches = promote_types(condition, if_true, if_false)
    return map_elements("where", branches[0].dtype, condition, *branches)


def contract(left: Value, right: Value, dim: int) -> Value:
    """Return the sum of the broadcast product along `dim`, which remains with size 1."""
    left, right = align_values([left, right])
    dim, pairs = dim % left.ndim, list(zip(left.view.axes, right.view.axes, strict=True))
    start = sum(map(len, left.dims[:dim]))
    reduced = range(start, start + len(left.dims[dim]))
    kept = [None if index in reduced else pair for index, pair in enumerate(pairs)]
    # The matmul kernel's vectors run along an axis that only one factor has: the batch, if any.
    exclusive = {bool(pair[0]) for pair in kept if pair and bool(pair[0]) != bool(pair[1])}
    batch_axis = find_batch_axis(left.space)
    if batch_axis is not None and (batch_pair := kept[batch_axis]) and any(batch_pair):
        is_tileable = not all(batch_pair)
    else:
        is_tileable = len(exclusive) == 2
    is_dense = bool(reduced) and all(all(pairs[index]) for index in reduced)
    if is_tileable and is_dense and left.dtype == left.builder.dtype:
        return _add_reduction("matmul", [left, right], [dim])
    return (left * right).sum(dim)


def _add_reduction(op: str, operands: list[Value], dims: list[int]) -> Value:
    first, views = operands[0], [operand.view for operand in operands]
    is_reduced = [index in dims for index, dim in enumerate(first.dims) for _ in dim]
    result = first.with_dims(() if index in dims else dim for index, dim in enumerate(first.dims))
    if not any(is_reduced):
        return result
    order = get_storage_order(views[0]) if len(views) == 1 else tuple(range(len(is_reduced)))
    order = tuple(i for i in order if is_reduced[i] or any(view.axes[i] for view in views))
    space, kept = first.space, [i for i in order if not is_reduced[i]]
    node = Node(op, first.dtype, tuple(space[i] for i in kept), tuple(space[i] for i in order))
    node.inputs = tuple(view.permute(order) for view in views)
    node.attribute = tuple(position for position, i in enumerate(order) if is_reduced[i])
    axes = [(kept.index(i), 1) if i in kept else None for i, x in enumerate(is_reduced) if not x]
    return result.with_view(View(first.builder.add_node(node), tuple(axes), (0,) * len(kept)))


def update_region(
    base: Value | None,
    blank: Value,
    region: Value,
    values: Value,
    indices: Sequence[Value] = (),
    indexed_axes: tuple[IndexedAxis, ...] = (),
    accumulate: bool = False,
) -> Value:
    """Return `base` with `values` in `region`.

    Args:
        base: The earlier elements. None if later updates write all the others.
        blank: The `create_blank` of `base`.
        region: A view of `blank`.
        values: These broadcast with `region` and `indices`.
        indices: The position along each of `indexed_axes`, which `region` omits.
        accumulate: Whether the values are added to the indexed elements.
    """
    builder, dtype = blank.builder, blank.dtype
    region, *operands = align_values([region, values.cast_to(dtype), *indices])
    sizes = list(blank.space)
    for size, target in zip(region.space, region.view.axes, strict=True):
        if target and size == sizes[target[0]]:
            sizes[target[0]] = size  # It may be a symbol.
    shape, previous = tuple(sizes), None
    identity = View.create_identity(blank.node)
    if base is not None:
        previous = base.node
        is_same_shape = get_shape_key(previous.shape) == get_shape_key(shape)
        if previous.op != "update" or not is_same_shape or base.view[1:] != identity[1:]:
            copy = Node("update", dtype, shape, shape, (base.view,), Region(*identity[1:]))
            previous = builder.add_node(copy)
    attribute = Region(region.view.axes, region.offsets, indexed_axes, accumulate)
    views = tuple(operand.view for operand in operands)
    node = builder.add_node(Node("update", dtype, shape, region.space, views, attribute, previous))
    return blank.with_view(View.create_identity(node), shape)
