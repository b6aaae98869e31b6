"""A saved run and its dataset, with task-independent accessors for the figures."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from adaptnet.data import Dataset, Split
from adaptnet.errors import UserError
from adaptnet.inference.model import Model
from adaptnet.models.ensemble import Ensemble
from adaptnet.models.tasks import Task
from adaptnet.reporting.formatting import SPLIT_NAMES
from adaptnet.reporting.input_slice import InputSlice
from adaptnet.reporting.layer_analysis import get_linear_layers, has_normalization_layers
from adaptnet.reporting.regions.partition import extract_affine_layers
from adaptnet.reporting.regions.result import Regions, compute_region_limit, find_regions


@dataclass(frozen=True)
class ReportContext:
    """A series is one decoded output: a target value, or the probability of a class or label."""

    model: Model
    data: Dataset | None  # None if the run's data cannot be reloaded

    @cached_property
    def torch_module(self) -> nn.Module:
        """The network or the ensemble, in its saved dtype."""
        return self.model.to_torch()

    @cached_property
    def network(self) -> nn.Sequential:
        """The first network, for layer analysis. In float64 unless it contains custom code."""
        network = self.copy_first_network()
        return network if self.model.custom_code else network.double()

    def copy_first_network(self) -> Any:
        """Return a new copy of the network, or of an ensemble's first member."""
        module = self.model.to_torch()
        return module.members[0] if isinstance(module, Ensemble) else module

    def compute_regions(self, input_slice: InputSlice, limit: int | None = None) -> Regions | None:
        """Return the linear regions, or None if the model is not piecewise linear on the slice."""
        if self.network_count > 1 or not input_slice.is_affine:
            return None
        try:
            layers = extract_affine_layers(self.network)
        except UserError:
            return None
        default_limit = compute_region_limit(layers)
        limit = min(default_limit, limit or default_limit)
        box, origin = input_slice.box, input_slice.origin
        return find_regions(layers, box, origin, input_slice.directions, limit)

    @property
    def layer_sizes(self) -> list[int]:
        """The layer widths from input to output. Empty for a custom module."""
        layers = [] if self.model.is_custom_module else get_linear_layers(self.network)
        return [layers[0].in_features, *(layer.out_features for layer in layers)] if layers else []

    @property
    def has_hidden_layers(self) -> bool:
        return len(self.layer_sizes) > 2

    @property
    def starts_with_linear(self) -> bool:
        return not self.model.is_custom_module and isinstance(self.network[0], nn.Linear)

    @property
    def is_single_linear_layer(self) -> bool:
        return self.starts_with_linear and not self.has_hidden_layers

    @property
    def has_affine_first_layer(self) -> bool:
        """Whether the first hidden pre-activations are affine in the encoded inputs."""
        is_mlp = self.starts_with_linear and self.has_hidden_layers
        return is_mlp and not has_normalization_layers(self.network)

    @property
    def network_count(self) -> int:
        return len(self.torch_module.members) if isinstance(self.torch_module, Ensemble) else 1

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def class_names(self) -> list[str]:
        return [str(name) for name in self.model.encoder.classes]

    @property
    def series_names(self) -> list[str]:
        names = self._output_names
        return names if self.task.is_regression else [f"P({name})" for name in names]

    @property
    def first_output_scaling(self) -> tuple[str, float, float]:
        """The first raw output's name, and the scale and center that convert it to data units."""
        encoder, name = self.model.encoder, self._output_names[0]
        if not encoder.has_predictions:
            return name, 1.0, 0.0
        if encoder.link == "log":
            return f"log of {name}", 1.0, float(np.log(encoder.target_scale[0]))
        if self.task.is_regression:
            return name, float(encoder.target_scale[0]), float(encoder.target_center[0])
        return f"logit of {name}", 1.0, 0.0

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Convert raw outputs to (rows, series)."""
        return np.asarray(self.model.decode(outputs))[:, self._first_class_index :]

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Predict (rows, series) from encoded inputs."""
        return self.decode_outputs(self.model.compute_outputs(x))

    def decode_targets(self, y: np.ndarray) -> np.ndarray:
        """Convert a split's targets to (rows, series), with classes one-hot encoded."""
        if self.task.has_classes:
            classes = np.arange(self._first_class_index, len(self.class_names))
            return (y.reshape(-1, 1) == classes).astype(float)
        return self.task.decode_targets(torch.from_numpy(y.astype(float))).numpy()

    def get_nonempty_splits(self, *keys: str) -> list[tuple[str, Split]]:
        """Return the display name and split for each of `keys` (default: all) that has rows."""
        nonempty = (key for key in keys or SPLIT_NAMES if len(getattr(self.data, key, ())))
        return [(SPLIT_NAMES[key], getattr(self.data, key)) for key in nonempty]

    @property
    def _output_names(self) -> list[str]:
        if not self.model.encoder.has_predictions:
            return self.model.module_outputs.require_columns()
        targets = list(self.model.encoder.target_names)
        classes = self.class_names[self._first_class_index :]
        return [f"{targets[0]} = {name}" for name in classes] if self.task.has_classes else targets

    @property
    def _first_class_index(self) -> int:
        """1 for two classes: the first probability is the complement of the second."""
        return 1 if len(self.class_names) == 2 else 0


def sample_rows(split: Split, max_row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `x` and `y` of a deterministic sample of at most `max_row_count` rows."""
    if len(split) <= max_row_count:
        return split.x, split.y
    rows = np.sort(np.random.default_rng(0).choice(len(split), max_row_count, replace=False))
    return split.x[rows], split.y[rows]
