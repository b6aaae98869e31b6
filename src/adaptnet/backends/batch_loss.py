"""A module's loss on one batch, as a function of its tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adaptnet.backends import dropout
from adaptnet.backends.criterion import LOSS, Criterion

NamedTensors = dict[str, Tensor]


class BatchLoss(nn.Module):
    """Its x and y are rows of an `EncodedSplit`, or a sampler's."""

    def __init__(self, network: nn.Module, criterion: Criterion) -> None:
        super().__init__()
        self.network, self.criterion = network, criterion
        self.objective = criterion.create_objective()  # no module, so it adds no parameters here

    def call_with_tensors(
        self,
        tensors: NamedTensors,
        x: Tensor,
        y: Tensor,
        row_weights: Tensor | None,
        tie_weights: bool,
    ) -> Tensor:
        """Compute the loss with `tensors` in place of the network's parameters and buffers."""
        prefixed = {f"network.{name}": tensor for name, tensor in tensors.items()}
        return call_module_with_tensors(self, prefixed, (x, y, row_weights), tie_weights)

    def forward(self, x: Tensor, y: Tensor, row_weights: Tensor | None) -> Tensor:
        return self.compute_terms(x, y, row_weights)[LOSS]

    def compute_terms(self, x: Tensor, y: Tensor, row_weights: Tensor | None) -> NamedTensors:
        """Return the loss, followed by an objective's other terms."""
        if self.objective:
            return self.objective.compute_terms(self.network, x, y)
        return {LOSS: self._compute_row_losses(x, y, row_weights).mean()}

    def compute_sums(self, x: Tensor, y: Tensor, row_weights: Tensor | None) -> list[Tensor]:
        """Return each of `compute_terms`, times the number of rows."""
        if self.objective:
            return [term * len(x) for term in self.compute_terms(x, y, None).values()]
        return [self._compute_row_losses(x, y, row_weights).sum()]

    def _compute_row_losses(self, x: Tensor, y: Tensor, row_weights: Tensor | None) -> Tensor:
        criterion = self.criterion
        losses = criterion.loss(
            criterion.compute_outputs(self.network, x), criterion.flatten_targets(y)
        )
        losses = losses.reshape(len(x), -1).mean(1)
        return losses if row_weights is None else losses * row_weights


class HashedDropout(TorchFunctionMode):
    """Gives `F.dropout` and `F.rrelu` hashed random numbers. PyTorch's would depend on the pack."""

    def __init__(
        self,
        position_keys: Tensor,
        get_unit_keys: Callable[[int, int], Tensor],  # takes the call's index and its width
        threshold_and_scale: Sequence[Tensor] = (),  # overrides the module's dropout rate
    ) -> None:
        super().__init__()
        self._position_keys, self._get_unit_keys = position_keys, get_unit_keys
        self._threshold_and_scale = threshold_and_scale
        self.widths: list[int] = []  # of the calls so far

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_dropout = function is nn.functional.dropout and kwargs["training"] and kwargs["p"]
        is_rrelu = function is nn.functional.rrelu and kwargs["training"]
        if not (is_dropout or is_rrelu) or args[0].shape[:1] != self._position_keys.shape:
            return function(*args, **kwargs)
        x, width = args[0], args[0].shape[1:].numel()
        keys = self._position_keys, self._get_unit_keys(len(self.widths), width)
        self.widths.append(width)
        if is_rrelu:
            result = dropout.apply_random_slopes(x, *keys, kwargs["lower"], kwargs["upper"])
        elif self._threshold_and_scale:
            result = dropout.apply_mask(x, *keys, *self._threshold_and_scale)
        else:
            result = dropout.apply_dropout(x, kwargs["p"], *keys)
        return x.copy_(result) if kwargs["inplace"] else result


def call_module_with_tensors(
    module: nn.Module, tensors: NamedTensors, arguments: tuple[Any, ...], tie_weights: bool
) -> Any:
    """Run `module` on `tensors`. A buffer that it reassigns is updated in place instead."""
    bound = dict(tensors)
    result = torch.func.functional_call(module, bound, arguments, tie_weights=tie_weights)
    for name, tensor in tensors.items():
        if bound[name] is not tensor:
            tensor.copy_(bound[name].detach())
    return result


def create_probe_dropout(row_count: int, first_row: int = 0) -> HashedDropout:
    """Create a dropout stream that belongs to no job, for rows from `first_row` of a batch."""

    def get_unit_keys(call_index: int, width: int) -> Tensor:
        return torch.from_numpy(dropout.compute_unit_keys(call_index, 1, [width])[0])

    position_keys = dropout.compute_position_keys([0], first_row + row_count)[0, first_row:]
    return HashedDropout(torch.from_numpy(position_keys), get_unit_keys)


def autocast(dtype: str, device: torch.device) -> AbstractContextManager[Any]:
    """Return the context in which the layers run under `trainer.dtype`."""
    if dtype != "bfloat16":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
