"""Sorting and order statistics. Equal elements keep their order, and NaN is the largest."""

import math
from typing import Any

from adaptnet.compiler.tracing.lowerings.elementwise import is_nan
from adaptnet.compiler.tracing.lowerings.indexing import concatenate, gather
from adaptnet.compiler.tracing.lowerings.reductions import create_pairs, find_first
from adaptnet.compiler.tracing.lowerings.registry import register
from adaptnet.compiler.tracing.values import MAX_INTEGER, Value, where


def _create_keys(x: Value, is_negated: bool) -> Value:
    keys = where(is_nan(x), math.inf, x) if x.is_float else x + 0
    return -keys if is_negated else keys


@register("topk")
def _select_top(
    x: Value, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Value, Value]:
    """Each round finds the first maximum among the elements that rank below the previous one."""
    keys, positions = _create_keys(x, not largest), x.create_positions(dim)
    lowest = -math.inf if x.is_float else -MAX_INTEGER
    maximum = keys.reduce("max", dim)
    indices = [find_first(keys.equals(maximum), dim)]
    while len(indices) < count:
        is_left = (keys < maximum) | (keys.equals(maximum) & (positions > indices[-1]))
        maximum = where(is_left, keys, lowest).reduce("max", dim)
        indices.append(find_first(is_left & keys.equals(maximum), dim))
    index = concatenate(indices, dim)
    return gather(x, dim, index), index


def _compute_ranks(x: Value, dim: int, descending: bool = False) -> Value:
    """Return each element's index in the sorted order. `dim` is non-negative."""
    key, other_key = create_pairs(_create_keys(x, descending), dim)
    position, other_position = create_pairs(x.create_positions(dim), dim)
    is_earlier = (other_key < key) | (other_key.equals(key) & (other_position < position))
    return is_earlier.sum(dim + 1).remove_dims(dim + 1)


@register("sort")
def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    dim %= x.ndim
    ranks = _compute_ranks(x, dim, descending).unsqueeze(dim)
    is_match = ranks.equals(x.create_positions(dim).unsqueeze(dim + 1))
    index = find_first(is_match, dim + 1).remove_dims(dim + 1)
    return gather(x, dim, index), index


@register("kthvalue")
def _select_by_rank(x: Value, rank: int, dim: int = -1, keepdim: bool = False) -> Any:
    index = find_first(_compute_ranks(x, dim % x.ndim).equals(rank - 1), dim)
    return gather(x, dim, index), index


@register("median")
def _select_median(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """Select the lower median, or the first NaN."""
    if dim is None:
        return _select_median(x.with_dims([sum(x.dims, ())]), 0)[0]
    _, index = _select_by_rank(x, (x.shape[dim] + 1) // 2, dim)
    index = where(is_nan(x).sum(dim) > 0, find_first(is_nan(x), dim), index)
    return gather(x, dim, index), index
