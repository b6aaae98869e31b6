"""Reductions, softmax and matrix products."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from adaptnet.compiler.graph import BOOL, INT, LoweringError
from adaptnet.compiler.tracing.dtypes import get_graph_dtype
from adaptnet.compiler.tracing.lowerings.elementwise import exp, is_nan, log, power, sqrt
from adaptnet.compiler.tracing.lowerings.registry import LOWERINGS, register
from adaptnet.compiler.tracing.values import Value, contract, where

Dims = int | Sequence[int] | None

# Sorts and cumulative reductions take time and memory that are quadratic in a dimension's size.
_MAX_PAIRWISE_SIZE = 4096


def _convert(x: Value, dtype: torch.dtype | None) -> Value:
    if dtype is None:
        return x.cast_to(INT) if x.dtype == BOOL else x
    return x.cast_to(get_graph_dtype(dtype))


def _reduce(
    op: str, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x = _convert(x, dtype)
    return x.mean(dims) if op == "mean" else x.reduce(op, dims)


def _reduce_extreme(sign: int, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    """Return the maximum if `sign` is 1, and the minimum if it is -1."""
    x = _convert(x, None)
    return x.reduce("max", dims) if sign > 0 else -(-x).reduce("max", dims)


def find_first(is_match: Value, dim: int) -> Value:
    size = is_match.shape[dim]
    return -where(is_match, -is_match.create_positions(dim), 1 - size).reduce("max", dim)


def _find_extreme(sign: int, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """Return the index of the first maximum or minimum."""
    if dim is None or not x.ndim:
        x, dim = x.with_dims([sum(x.dims, ())]), 0
    return find_first(x.equals(_reduce_extreme(sign, x, dim)) | is_nan(x), dim)


def _lower_extreme(sign: int, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    extreme = _reduce_extreme(sign, x, dim)
    return extreme if dim is None else (extreme, _find_extreme(sign, x, dim))


def create_pairs(x: Value, dim: int) -> tuple[Value, Value]:
    """Return `x` with its non-negative `dim` at `dim`, and at `dim + 1`, of one more dimension."""
    if x.shape[dim] > _MAX_PAIRWISE_SIZE:
        raise LoweringError(f"it sorts or accumulates over {_MAX_PAIRWISE_SIZE:,} elements")
    return x.unsqueeze(dim + 1), x.unsqueeze(dim)


def _reduce_cumulatively(op: str, identity: float, x: Value, dim: int, dtype: Any = None) -> Value:
    dim %= x.ndim
    position, term_position = create_pairs(x.create_positions(dim), dim)
    terms = where(term_position <= position, _convert(x, dtype).unsqueeze(dim), identity)
    return _compute_logsumexp(terms, dim + 1) if op == "logsumexp" else terms.reduce(op, dim + 1)


@register("var_mean")
def _compute_variance_and_mean(
    x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    centered = x - x.mean(dims)
    divisor = x.count(dims) - (1 if correction is None else correction)
    return (centered * centered).sum(dims) / where(divisor < 0, 0, divisor), x.mean(dims)


@register("std_mean")
def _compute_std_and_mean(*args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance, mean = _compute_variance_and_mean(*args, **kwargs)
    return sqrt(variance), mean


@register("linalg_vector_norm", "norm")
def compute_norm(
    x: Value, order: float | None = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    x, order = _convert(x, dtype), 2 if order is None else order
    if abs(order) == math.inf:
        return _reduce_extreme(1 if order > 0 else -1, abs(x), dims)
    if order == 0:
        return x.differs_from(0).sum(dims)
    return power(power(x if order == 2 else abs(x), order).sum(dims), 1 / order)


@register("logsumexp")
def _compute_logsumexp(x: Value, dims: Dims, keepdim: bool = False) -> Value:
    shift = x.reduce("max", dims)
    shift = where(abs(shift) < math.inf, shift, 0)
    return log(exp(x - shift).sum(dims)) + shift


@register("_softmax")
def _compute_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    exponentials = exp(x - x.reduce("max", dim))
    return exponentials * (1 / exponentials.sum(dim))


@register("_safe_softmax")
def _compute_safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    x = _convert(x, dtype)
    return where(x.reduce("max", dim).equals(-math.inf), 0, _compute_softmax(x, dim))


@register("_log_softmax")
def _compute_log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    shifted = x - x.reduce("max", dim)
    return shifted - log(exp(shifted).sum(dim))


@register("_log_softmax_backward_data")
def _log_softmax_backward(grad: Value, output: Value, dim: int, dtype: Any) -> Value:
    node = output.node
    if node.op != "sub" or node.inputs[1].node.op != "log":
        return grad - exp(output) * grad.sum(dim)
    # exp(a - log b) = exp(a) / b, both of which the forward pass has computed.
    shifted, logarithm = (output.view.compose(view) for view in node.inputs)
    total = output.with_view(logarithm.compose(logarithm.node.inputs[0]))
    return grad - exp(output.with_view(shifted)) * (grad.sum(dim) / total)


@register("mm", "bmm")
def _multiply_matrices(left: Value, right: Value) -> Value:
    return contract(left.unsqueeze(-1), right.unsqueeze(-3), -2).remove_dims(-2)


@register("mv", "dot")
def _multiply_by_vector(left: Value, right: Value) -> Value:
    return contract(left, right, -1).remove_dims(-1)


@register("addmm", "baddbmm", "addmv")
def _add_product(x: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = (_multiply_matrices if right.ndim > 1 else _multiply_by_vector)(left, right) * alpha
    return product + x * beta if beta else product


LOWERINGS.update({name: partial(_reduce, name) for name in ("sum", "mean", "prod")})
LOWERINGS.update(
    cumsum=partial(_reduce_cumulatively, "sum", 0),
    cumprod=partial(_reduce_cumulatively, "prod", 1),
    logcumsumexp=partial(_reduce_cumulatively, "logsumexp", -math.inf),
    aminmax=lambda x, dim=None, keepdim=False: [_reduce_extreme(sign, x, dim) for sign in (-1, 1)],
    amax=partial(_reduce_extreme, 1),
    amin=partial(_reduce_extreme, -1),
    argmax=partial(_find_extreme, 1),
    argmin=partial(_find_extreme, -1),
    max=partial(_lower_extreme, 1),
    min=partial(_lower_extreme, -1),
    any=lambda x, *args, **kwargs: _reduce_extreme(1, x.cast_to(BOOL), *args, **kwargs),
    all=lambda x, *args, **kwargs: _reduce_extreme(-1, x.cast_to(BOOL), *args, **kwargs),
    _is_all_true=partial(_reduce_extreme, -1),
    _is_any_true=partial(_reduce_extreme, 1),
    var=lambda *args, **kwargs: _compute_variance_and_mean(*args, **kwargs)[0],
    std=lambda *args, **kwargs: _compute_std_and_mean(*args, **kwargs)[0],
    _softmax_backward_data=lambda grad, y, dim, dtype: y * (grad - (grad * y).sum(dim)),
)
