"""A weighted ensemble of networks as one module, and the adapters between their scalings."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet.models.extrapolation import LinearExtrapolation
from adaptnet.models.tasks import Task, clamp_values

_MIN_RATIO_TO_MEAN = 1e-6  # replaces a member's non-positive value, which has no logarithm


class Rescale(nn.Module):
    """Converts columns from one standardization to another. Each is a (center, scale) pair."""

    factor: Tensor
    shift: Tensor

    def __init__(self, source: Iterable[np.ndarray], target: Iterable[np.ndarray]) -> None:
        super().__init__()
        (source_center, source_scale), (target_center, target_scale) = source, target
        shift = (source_center - target_center) / target_scale
        self.register_buffer("factor", torch.from_numpy(source_scale / target_scale))
        self.register_buffer("shift", torch.from_numpy(shift))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor + self.shift


class LinkConversion(nn.Module):
    """Converts the outputs of one regression task to the scaling and link function of another."""

    bounds: Tensor

    def __init__(self, source: Task, target: Task) -> None:
        super().__init__()
        self.is_source_log, self.is_target_log = source.head == "log", target.head == "log"
        self.rescale = Rescale(source.scaling[:2].numpy(), target.scaling[:2].numpy())
        self.register_buffer("bounds", torch.tensor(source.output_bounds))

    def forward(self, outputs: Tensor) -> Tensor:
        if self.is_source_log:
            outputs = clamp_values(outputs, self.bounds[0], self.bounds[1]).exp()
        elif self.is_target_log:
            return self.rescale(outputs).clamp(min=_MIN_RATIO_TO_MEAN).log()
        values = self.rescale(outputs)
        return values.log() if self.is_target_log else values


class Ensemble(nn.Module):
    """Averages its members' values or probabilities, and encodes them as one network's outputs."""

    weights: Tensor

    def __init__(
        self,
        members: Sequence[nn.Module],
        weights: Sequence[float],
        task: Task,
        temperature: float,
        extrapolation: LinearExtrapolation | None = None,
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.continuation = extrapolation  # The name is a state-dict key.
        self.aggregate_outputs, self.temperature = task.aggregate_outputs, temperature
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        if self.continuation is None:
            outputs = torch.stack([member(x) for member in self.members])
        else:
            clamped, trend = self.continuation(x)
            outputs = torch.stack([member(clamped) for member in self.members]) + trend
        return self.aggregate_outputs(outputs, self.weights) / self.temperature
