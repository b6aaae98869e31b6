"""Concatenation, gathers and scatters. An index is checked, and then clamped by the kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from adaptnet.compiler.graph import BOOL, IndexedAxis, LoweringError
from adaptnet.compiler.tracing import axes as axis_math
from adaptnet.compiler.tracing.lowerings.registry import register, require_none
from adaptnet.compiler.tracing.values import (
    Operand,
    Value,
    align_values,
    create_blank,
    create_constant,
    map_elements,
    promote_types,
    update_region,
    where,
)

# Maps a table without its indexed dimensions to a view that broadcasts with the indices.
Arrangement = Callable[[Value], Value]


@register("cat")
def concatenate(parts: Sequence[Value | None], dim: int = 0) -> Value:
    """Empty tensors are None."""
    values = promote_types(*(part for part in parts if part is not None))
    if len(values) == 1:
        return values[0]
    dim, sizes = dim % values[0].ndim, [value.shape[dim] for value in values]
    others = align_values([value.remove_dims(dim) for value in values])[0].dims
    joined = axis_math.create_broadcast_dimension(sum(sizes))
    blank = create_blank(values[0].with_dims((*others[:dim], joined, *others[dim:])))
    result = None
    for index, value in enumerate(values):
        region = blank.narrow(dim, sum(sizes[:index]), sizes[index])
        result = update_region(result, blank, region, value)
    assert result is not None
    return result


def _split_indexed_axes(
    table: Value, indices: dict[int, Value]
) -> tuple[Value, tuple[IndexedAxis, ...], list[Value]]:
    """Return `table` without its indexed dimensions, and their axes and indices."""
    axes, used = [], []
    for dim, index in indices.items():
        if index.node.op not in ("array", "constant"):  # PyTorch has checked these while tracing.
            require_none((index < 0) | (index >= table.shape[dim]))
        if table.dims[dim] and (target := table.dims[dim][0].target):
            axes.append(IndexedAxis(*target, table.shape[dim]))
            used.append(index)
    return table.remove_dims(*indices), tuple(axes), used


def _merge_indexed_axes(table: Value, indices: dict[int, Value]) -> Value:
    for dim in indices:
        table = table.merge_axes(dim)
    return table


def _read_indexed(table: Value, indices: dict[int, Value], arrange: Arrangement) -> Value:
    rows, axes, used = _split_indexed_axes(_merge_indexed_axes(table, indices), indices)
    rows = align_values([arrange(rows), *indices.values()])[0]
    return map_elements("gather", table.dtype, rows, *used, attribute=axes) if axes else rows


def _write_indexed(
    base: Value, indices: dict[int, Value], arrange: Arrangement, values: Value, accumulate: bool
) -> Value:
    base = _merge_indexed_axes(base, indices)
    blank = create_blank(base)
    rows, axes, used = _split_indexed_axes(blank, indices)
    region = align_values([arrange(rows), *indices.values()])[0]
    return update_region(base, blank, region, values, used, axes, accumulate)


def _narrow_to(shape: Sequence[int], x: Value) -> Value:
    for dim, size in enumerate(shape):
        x = x.narrow(dim, 0, min(size, x.shape[dim]))
    return x


def _arrange_along(dim: int, index: Value, rows: Value) -> Value:
    return _narrow_to(index.shape, rows.unsqueeze(dim))


@register("gather")
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    dim %= x.ndim
    return _read_indexed(x, {dim: index}, partial(_arrange_along, dim, index))


@register("scatter")
def _scatter(x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None) -> Value:
    if reduce not in (None, "add"):
        raise LoweringError(f"it scatters with reduce={reduce}")
    dim, source = dim % x.ndim, _narrow_to(index.shape, promote_types(x, source)[1].match_rank(x))
    if index.shape == (*x.shape[:dim], 1, *x.shape[dim + 1 :]):  # This form is vectorized.
        _split_indexed_axes(x, {dim: index})
        return where(index.equals(x.create_positions(dim)), x + source if reduce else source, x)
    return _write_indexed(
        x, {dim: index}, partial(_arrange_along, dim, index), source, bool(reduce)
    )


register("scatter_add")(partial(_scatter, reduce="add"))


def _resolve_indices(
    x: Value, indices: Sequence[Value | None], can_be_negative: bool = True
) -> tuple[dict[int, Value], Arrangement]:
    """Interpret NumPy-style advanced `indices`."""
    by_dim = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype == BOOL for index in by_dim.values()):
        raise LoweringError("it selects with a boolean mask, so that shapes depend on values")
    is_adjacent = max(by_dim) - min(by_dim) < len(by_dim)
    position, rank = min(by_dim) if is_adjacent else 0, max(i.ndim for i in by_dim.values())
    for dim, index in by_dim.items():
        index = where(index < 0, index + int(x.shape[dim]), index) if can_be_negative else index
        by_dim[dim] = index.unsqueeze(-1, x.ndim - len(by_dim) - position)
    return by_dim, lambda rows: rows.unsqueeze(position, rank)


@register("index", "_unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    return _read_indexed(x, *_resolve_indices(x, indices))


@register("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False, *_: Any
) -> Value:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == BOOL and not values.space:
        values = values.with_dims(())
        return where(
            mask.unsqueeze(-1, x.ndim - mask.ndim), x + values if accumulate else values, x
        )
    return _write_indexed(x, *_resolve_indices(x, indices), values, accumulate)


def _resolve_selection(x: Value, dim: int, index: Value) -> tuple[dict[int, Value], Arrangement]:
    indices = [*[None] * (dim % x.ndim), index if index.ndim else index.unsqueeze(0)]
    return _resolve_indices(x, indices, can_be_negative=False)


@register("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    return _read_indexed(x, *_resolve_selection(x, dim, index))


@register("index_add")
def _index_add(x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    return _write_indexed(x, *_resolve_selection(x, dim, index), source * alpha, accumulate=True)


@register("index_copy")
def _index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _write_indexed(x, *_resolve_selection(x, dim, index), source, accumulate=False)


@register("embedding")
def _embed(weight: Value, index: Value, *_: Any) -> Value:
    return _index_select(weight, 0, index)


@register("embedding_dense_backward")
def _embedding_backward(
    grad: Value, index: Value, row_count: int, padding_index: int, scale_by_frequency: bool
) -> Value:
    if scale_by_frequency:
        raise LoweringError("it has an embedding with scale_grad_by_freq=True")
    if padding_index >= 0:
        grad = where(index.equals(padding_index).unsqueeze(-1), 0, grad)
    zeros = create_constant(grad.builder, 0, grad.dtype).expand((row_count, grad.shape[-1]))
    return _index_add(zeros, 0, index, grad)
