"""Differentiable modules that give a network inputs and outputs in the data's own units."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from adaptnet.data import Encoder, Input
from adaptnet.data.encoder import CYCLE_SECONDS
from adaptnet.errors import UserError
from adaptnet.models.tasks import Task


class ScaledNetwork(nn.Module):
    """Maps (N, D) unscaled features to (N, K) values in the target's units, or to probabilities."""

    center: Tensor
    scale: Tensor
    target_scaling: Tensor
    network_prototype: Tensor  # has the network's dtype, also after `to`

    def __init__(
        self,
        network: nn.Module,
        task: Task,
        probability_map: nn.Module | None,
        dtype: torch.dtype,
        network_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.task, self.network = task, network.to(network_dtype)
        self.probability_map = probability_map or nn.Identity()
        for name in ("center", "scale"):
            self.register_buffer(name, torch.tensor(getattr(task.encoder, name), dtype=dtype))
        self.register_buffer("target_scaling", task.scaling.to(dtype, copy=True))
        self.register_buffer("network_prototype", torch.zeros((), dtype=network_dtype), False)

    def forward(self, x: Tensor) -> Tensor:
        # Offsets are subtracted before the cast and added after it, to preserve precision.
        encoded = (x.to(self.center.dtype) - self.center) / self.scale
        outputs = self.network(encoded.to(self.network_prototype.dtype)).to(self.center.dtype)
        return self.task.decode(self.probability_map(outputs), self.target_scaling)


class TensorNetwork(ScaledNetwork):
    """A `ScaledNetwork` for raw tensors, or for outputs that only an objective can score."""

    takes_flat_rows = False  # as a built-in network does

    def forward(self, x: Tensor) -> Any:
        encoder, dtype = self.task.encoder, self.center.dtype
        if not encoder.input_format:
            x = (x.to(dtype) - self.center) / self.scale
        elif self.takes_flat_rows:
            x = x.reshape(x.shape[0], encoder.feature_count)
        if self.takes_flat_rows or not encoder.has_integer_inputs:
            x = x.to(self.network_prototype.dtype)
        outputs = self.network(x)
        if not encoder.has_predictions:
            return tree_map_only(
                Tensor, lambda z: z.to(dtype) if z.is_floating_point() else z, outputs
            )
        outputs = outputs.reshape(x.shape[0], encoder.output_count).to(dtype)
        decoded = self.task.decode(self.probability_map(outputs), self.target_scaling)
        if self.task.is_regression and encoder.target_format:
            return decoded.reshape(x.shape[0], *encoder.target_format.shape)
        return decoded


class _MeanOutput(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self]).mean(0)


def create_data_units_model(networks: Sequence[ScaledNetwork]) -> nn.Module:
    """Return the module of `to_torch(include_scaling=True)`, which averages `networks`."""
    first, encoder = networks[0], networks[0].task.encoder
    if encoder.has_predictions:
        return (_MeanOutput if encoder.input_format else DataUnitsModel)(networks).eval()
    if networks[1:]:
        raise UserError(
            "Outputs that only trainer.objective can score have no average. Call to_torch on each "
            "of `members`."
        )
    return first if encoder.input_format else nn.Sequential(ColumnExpansion(encoder), first).eval()


class _CategoryFeatures(nn.Module):
    table: Tensor  # the features of each level, of an unseen one, and of a missing value

    def __init__(self, column: Input) -> None:
        super().__init__()
        codes = np.append(np.arange(len(column.levels) + len(column.pooled_levels) + 1), np.nan)
        column.expand_values(codes, table := np.empty((len(codes), len(column.feature_names))))
        self.register_buffer("table", torch.from_numpy(table))

    def forward(self, codes: Tensor) -> Tensor:
        unseen = len(self.table) - 2
        indices = torch.where((codes < 0) | (codes > unseen), unseen, codes)
        return self.table[torch.where(codes.isfinite(), indices, unseen + 1).long()]


class _NumberFeatures(nn.Module):
    def __init__(self, column: Input) -> None:
        super().__init__()
        self.fill, self.is_flagged = column.fill[0], column.flagged
        self.periods = [CYCLE_SECONDS[cycle] for cycle in column.cycles]

    def forward(self, values: Tensor) -> Tensor:
        features = [filled := torch.where(values.isfinite(), values, self.fill)]
        for period in self.periods:
            angle = 2 * math.pi * (filled / period).remainder(1)
            features += angle.sin(), angle.cos()
        if self.is_flagged:
            features.append((~values.isfinite()).to(values.dtype))
        return torch.stack(features, -1)


class ColumnExpansion(nn.Module):
    """`Encoder.encode_unscaled` in PyTorch: from (N, columns) values to (N, D) features."""

    fills: Tensor
    feature_indices: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.expansions = nn.ModuleDict()  # by column index, of all but the plain numbers
        indices, fills, offset = list[int](), [], len(encoder.inputs)
        for index, column in enumerate(encoder.inputs):
            is_category, width = column.kind == "category", len(column.feature_names)
            fills.append(0.0 if is_category else column.fill[0])
            if is_category or width > 1:
                expansion = _CategoryFeatures if is_category else _NumberFeatures
                self.expansions[str(index)] = expansion(column)
                indices += range(offset, offset := offset + width)
            else:
                indices.append(index)
        self.register_buffer("fills", torch.tensor(fills, dtype=torch.float64))
        self.register_buffer("feature_indices", torch.tensor(indices))

    def forward(self, values: Tensor) -> Tensor:
        values = values.to(self.fills.dtype)
        filled = torch.where(values.isfinite(), values, self.fills)
        if not self.expansions:
            return filled
        expanded = [expand(values[:, int(index)]) for index, expand in self.expansions.items()]
        return torch.cat([filled, *expanded], 1)[:, self.feature_indices]


class DataUnitsModel(nn.Module):
    """Maps (..., columns) values to the mean of its members' (..., K) predictions, in x's dtype."""

    def __init__(self, networks: Sequence[ScaledNetwork]) -> None:
        super().__init__()
        encoders = [network.task.encoder for network in networks]
        schemas = {tuple((c.name, c.kind, c.levels) for c in e.source_columns) for e in encoders}
        if len(schemas) > 1:
            raise UserError(
                "These jobs have different input columns or categories, so no one tensor is the "
                "input of all. Call to_torch on each of `members`."
            )
        self.column_names = tuple(column.name for column in encoders[0].inputs)
        self.members = nn.ModuleList(
            nn.Sequential(ColumnExpansion(network.task.encoder), network) for network in networks
        )

    def forward(self, x: Tensor) -> Tensor:
        column_count = len(self.column_names)
        if not isinstance(x, Tensor) or x.shape[-1:] != (column_count,):
            actual = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise UserError(
                f"The input must be a tensor of shape (rows, {column_count}), got {actual}. "
                "torch.tensor(model.encoder.read_values(rows)) converts a table."
            )
        rows = x.reshape(-1, column_count)
        mean = torch.stack([member(rows) for member in self.members]).mean(0)
        mean = mean.reshape(*x.shape[:-1], mean.shape[-1])
        return mean.to(x.dtype) if x.is_floating_point() else mean
