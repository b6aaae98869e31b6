"""Operators that are written in terms of others, and traced like any PyTorch code.

PyTorch's own decompositions serve for the rest. These replace those that are missing, that import
SymPy, or that would compile to slower code.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


def _scatter_into_zeros(view_name: str) -> Callable[..., Tensor]:
    def compute_gradient(grad: Tensor, shape: Sequence[int], *view_arguments: int) -> Tensor:
        result = grad.new_zeros(shape)
        getattr(torch.ops.aten, view_name)(result, *view_arguments).copy_(grad)
        return result

    return compute_gradient


def _scatter_into_copy(view_name: str) -> Callable[..., Tensor]:
    def scatter(x: Tensor, source: Tensor, *view_arguments: int) -> Tensor:
        result = x.clone()
        getattr(torch.ops.aten, view_name)(result, *view_arguments).copy_(source)
        return result

    return scatter


def _pad_with_constant(x: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
    for index, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim = x.ndim - 1 - index
        x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        shapes = ((*x.shape[:dim], max(size, 0), *x.shape[dim + 1 :]) for size in (before, after))
        first, last = (x.new_full(shape, value) for shape in shapes)
        x = torch.cat([first, x, last], dim)
    return x


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    sizes = [*[1] * (len(counts) - x.ndim), *x.shape]
    pairs = list(zip(counts, sizes, strict=True))
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    return spaced.expand([n for pair in pairs for n in pair]).reshape([*map(math.prod, pairs)])


def _mask_triangle(name: str) -> Callable[..., Tensor]:
    def mask(x: Tensor, diagonal: int = 0) -> Tensor:
        return x.where(
            getattr(torch, name)(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal), 0
        )

    return mask


def _multiply_trilinear(*arguments: Any) -> Tensor:
    factors, expansions, summed_dims = list(arguments[:3]), arguments[3:6], arguments[6]
    for index, dims in enumerate(expansions):
        for dim in sorted(dims):
            factors[index] = factors[index].unsqueeze(dim)
    return (factors[0] * factors[1] * factors[2]).sum(summed_dims)


def _fill_indexed(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    is_filled = torch.zeros(x.shape[dim], dtype=torch.bool).index_put((index,), torch.tensor(True))
    return x.movedim(dim, -1).masked_fill(is_filled, value).movedim(-1, dim)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "mean") or not x.is_floating_point():
        return NotImplemented
    total = (x if include_self else x.scatter(dim, index, 0)).scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source))
    return total / counts.clamp(min=1)


def _search_sorted(boundaries: Tensor, x: Tensor, right: bool = False, **options: Any) -> Any:
    if boundaries.ndim != 1 or options.get("sorter") is not None:
        return NotImplemented
    is_right, column = right or options.get("side") == "right", x.unsqueeze(-1)
    is_below = column < boundaries if is_right else column <= boundaries
    return (~is_below).sum(-1, dtype=torch.int32 if options.get("out_int32") else torch.int64)


def _embed_diagonal(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    size = x.shape[-1] + abs(offset)
    result = x.new_zeros(*x.shape[:-1], size, size)
    result.diagonal(offset, -2, -1).copy_(x)
    return result.movedim((-2, -1), (dim1, dim2))


def _unfold_backward(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    dim %= len(shape)
    index = torch.arange(shape[dim]).unfold(0, size, step).flatten()
    windows = grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return grad.new_zeros(shape).index_add(dim, index, windows)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


def _compute_attention_logits(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    logits = query @ key.mT * scale
    if is_causal:
        logits = logits.where(torch.ones(logits.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    return logits if mask is None else logits + mask


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    **kw: Any,
) -> tuple[Tensor, Tensor]:
    if dropout_p:
        raise NotImplementedError
    scale = kw.get("scale") or query.shape[-1] ** -0.5
    logits = _compute_attention_logits(query, key, is_causal, kw.get("attn_mask"), scale)
    return torch.ops.aten._safe_softmax(logits, -1) @ value, logits.logsumexp(-1)


def _attend_backward(grad: Tensor, *arguments: Any, **kw: Any) -> tuple[Tensor, ...]:
    query, key, value, output, _, _, is_causal = arguments
    scale = kw.get("scale") or query.shape[-1] ** -0.5
    logits = _compute_attention_logits(query, key, is_causal, kw.get("attn_mask"), scale)
    weights = torch.ops.aten._safe_softmax(logits, -1)
    logit_grad = weights * (grad @ value.mT - (grad * output).sum(-1, keepdim=True)) * scale
    return logit_grad @ key, logit_grad.mT @ query, weights.mT @ grad


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    row_count, channel_count, _, group_count, eps = options
    grouped = x.reshape(row_count, group_count, -1)
    y, mean, inverse_std = torch.native_layer_norm(grouped, grouped.shape[2:], None, None, eps)
    y = y.reshape(row_count, channel_count, -1)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return y.reshape(x.shape), mean[..., 0], inverse_std[..., 0]


def _group_norm_backward(grad: Tensor, x: Tensor, *arguments: Any) -> Any:
    mean, inverse_std, weight, row_count, channel_count, _, group_count, _ = arguments
    grouped, statistics = (
        x.reshape(row_count, group_count, -1),
        (mean[..., None], inverse_std[..., None]),
    )
    grad = grad.reshape(row_count, channel_count, -1)
    scaled = (grad if weight is None else grad * weight[:, None]).reshape(grouped.shape)
    input_grad, *_ = torch.ops.aten.native_layer_norm_backward(
        scaled, grouped, grouped.shape[2:], *statistics, None, None, [True, False, False]
    )
    normalized = ((grouped - statistics[0]) * statistics[1]).reshape(grad.shape)
    return input_grad.reshape(x.shape), (grad * normalized).sum((0, 2)), grad.sum((0, 2))


def _compute_distances(x: Tensor, y: Tensor, order: float, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


def _distances_backward(grad: Tensor, x: Tensor, y: Tensor, order: float, norm: Tensor) -> Any:
    if not 1 <= order < math.inf:
        return NotImplemented
    difference = x.unsqueeze(-2) - y.unsqueeze(-3)
    factor = (grad / norm ** (order - 1)).where(norm != 0, 0).unsqueeze(-1)
    return (difference.sign() * difference.abs() ** (order - 1) * factor).sum(-2)


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **{f"{x}_backward": _scatter_into_zeros(x) for x in ("slice", "select", "diagonal")},
    **{f"{x}_scatter": _scatter_into_copy(x) for x in ("slice", "select", "diagonal")},
    **{name: _mask_triangle(name) for name in ("tril", "triu")},
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "constant_pad_nd": _pad_with_constant,
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "trace": lambda x: x.diagonal().sum(),
    "index_fill": _fill_indexed,
    "scatter_reduce": _scatter_reduce,
    "searchsorted": _search_sorted,
    "bucketize": lambda x, boundaries, **options: _search_sorted(boundaries, x, **options),
    "diag_embed": _embed_diagonal,
    "unfold_backward": _unfold_backward,
    "glu": _glu,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
    "_trilinear": _multiply_trilinear,
    "_scaled_dot_product_flash_attention_for_cpu": _attend,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attend_backward,
    "_cdist_forward": _compute_distances,
    "_cdist_backward": _distances_backward,
}


def get_decomposition(operator: Any, name: str) -> Callable[..., Any]:
    """Return a function with the operator's arguments, or raise `KeyError`."""
    # The wrappers of PyTorch's only handle `out` and half precision, and they import dynamo.
    return _DECOMPOSITIONS.get(name) or inspect.unwrap(decomposition_table[operator])


@functools.cache
def is_composite(operator: Any) -> bool:
    """Return whether PyTorch implements `operator` on a CPU only by calling other operators."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel(_COMPOSITE_KEY) and not has_kernel(torch._C.DispatchKey.CPU)


def expand_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(_COMPOSITE_KEY, *args, **kwargs)
