"""Intercepts the Python functions that the dispatcher sees too late, or not at all."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_EXPORTING_METHODS = {"tolist", "numpy", "__array__", "__dlpack__"}


def _encode_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor | None:
    """PyTorch's would read the smallest and the largest index into Python, to validate them."""
    if num_classes < 1:
        return None
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


def _embed_bags(
    index: Tensor, weight: Tensor, mode: str, per_sample_weights: Tensor | None, **options: Any
) -> Tensor | None:
    """Reduce bags of equal length. PyTorch's would flatten them, and so lose the batch axis."""
    if index.ndim != 2 or not index.numel() or (mode != "sum" and per_sample_weights is not None):
        return None
    options.pop("norm_type")
    if any(value is not None and value is not False for value in options.values()):
        return None
    rows = functional.embedding(index, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    return rows.max(1).values if mode == "max" else getattr(rows, mode)(1)


def _apply_mean_slope(
    x: Tensor, lower: float, upper: float, training: bool, inplace: bool
) -> Tensor | None:
    """In evaluation, RReLU draws no random numbers, although its operator is tagged as random."""
    return None if training else functional.leaky_relu(x, (lower + upper) / 2, inplace)


# Each returns None for the arguments that it does not support.
_REPLACEMENTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.one_hot: _encode_one_hot,
    functional.rrelu: _apply_mean_slope,
    functional.embedding_bag: _embed_bags,
}


class FunctionMode(TorchFunctionMode):
    def __init__(self, on_export: Callable[[Tensor], None]) -> None:
        """`on_export` is called with each tensor whose elements Python or NumPy reads directly."""
        super().__init__()
        self._on_export = on_export

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", None), kwargs or {}
        if name in _EXPORTING_METHODS:
            self._on_export(args[0])
        replacement = _REPLACEMENTS.get(function)
        result = replacement(*args, **kwargs) if replacement else None
        return function(*args, **kwargs) if result is None else result
