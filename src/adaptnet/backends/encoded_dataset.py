"""A dataset as tensors, with its task and the fixed transform of its inputs."""

import copy
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptnet import memory
from adaptnet.config import Config, ModelConfig, TrainerConfig, conditions
from adaptnet.data import Dataset, Split, target_transforms
from adaptnet.data.encoder_transfer import has_same_inputs
from adaptnet.data.source import iterate_blocks
from adaptnet.errors import UserError
from adaptnet.models.input_transform import InputTransform, compute_knots, create_input_transform
from adaptnet.models.tasks import create_task
from adaptnet.models.transfer import PretrainedNetwork


@dataclass(frozen=True)
class EncodedSplit:
    encoded_inputs: Tensor  # (N, D + 1), the last column all ones
    y: Tensor  # (N, K), or (N, 1) class indices under a softmax head
    weight: Tensor | None = None  # (N, 1), scaled to average 1. Every split has it, or none.
    transform: InputTransform | None = None

    def __len__(self) -> int:
        return len(self.encoded_inputs)

    def get_inputs(self, rows: slice | Tensor) -> Tensor:
        """Return the first layer's inputs for `rows`."""
        encoded = self.encoded_inputs[rows, :-1]
        return self.transform(encoded) if self.transform else encoded.clone()

    @cached_property
    def x(self) -> Tensor:
        """(N, inputs + 1) transformed inputs and ones. The native backend does not need it."""
        if not self.transform:
            return self.encoded_inputs
        shape = len(self), self.transform.feature_count + 1
        size = math.prod(shape) * self.encoded_inputs.itemsize
        memory.require_memory(size, "Expanding the inputs", "Lower model.degree or model.bins.")
        x = self.encoded_inputs.new_ones(shape)
        for block in iterate_blocks(*shape):
            x[block, :-1] = self.get_inputs(block)
        return x


class EncodedDataset:
    def __init__(
        self,
        source_dataset: Dataset,
        model: ModelConfig,
        pretrained: PretrainedNetwork | None = None,
    ) -> None:
        self.source_dataset, self.encoder = source_dataset, source_dataset.encoder
        self.task = create_task(self.encoder)
        # The results of probing custom code on this data, which jobs with the same code share.
        self.probe_cache: dict[Hashable, Any] = {}
        train, val, test = source_dataset.train, source_dataset.val, source_dataset.test
        self.knots = compute_knots(train.x, model.bins, train.weight)
        self.dtype, self.pretrained = self.knots.dtype, pretrained
        if pretrained and has_same_inputs(pretrained.encoder, self.encoder):
            self.knots = pretrained.knots.to(self.dtype)
        self.transform = create_input_transform(model, self.encoder.continuous, self.knots)
        self.input_count = (self.transform or self.encoder).feature_count
        splits = {"train": train, "val": val, "test": test}
        column_bytes = sum(map(len, splits.values())) * self.dtype.itemsize
        self.expanded_bytes = column_bytes * (self.input_count + 1)
        self._encoded_bytes = column_bytes * (self.encoder.feature_count + 1)
        self.splits = {name: self._create_split(rows) for name, rows in splits.items() if len(rows)}
        self._variants: dict[Hashable, EncodedDataset] = {}

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `probe_cache[key]`, computing it on first use."""
        if key not in self.probe_cache:
            self.probe_cache[key] = compute()
        return self.probe_cache[key]

    def get_job_variant(self, config: Config) -> "EncodedDataset":
        """Return the dataset with the target link and bounds of `config`, cached by those."""
        trainer = config.trainer
        log_link = trainer.has_log_link and (trainer.loss, trainer.tweedie_power)
        key = (log_link, config.model.is_linear, conditions.SIGN_CONSTRAINT.is_met(config))
        if key not in self._variants:
            dataset = target_transforms.apply_link_and_bounds(self.source_dataset, config)
            if dataset is self.source_dataset:
                return self
            self._variants[key] = self._copy_with_targets(dataset)
        return self._variants[key]

    def get_output_variant(self, **changes: Any) -> "EncodedDataset":
        """Return the dataset whose encoder has these `changes`, which describe the outputs."""
        if (key := tuple(changes.items())) not in self._variants:
            source = self.source_dataset
            source = replace(source, encoder=replace(source.encoder, **changes))
            self._variants[key] = self._copy_with_targets(source)
        return self._variants[key]

    def _copy_with_targets(self, source_dataset: Dataset) -> "EncodedDataset":
        other = copy.copy(self)
        for cached in ("encoder_json", "target_mean_square"):
            vars(other).pop(cached, None)
        other.source_dataset, other.encoder = source_dataset, source_dataset.encoder
        other.task, other._variants = create_task(source_dataset.encoder), {}
        has_other_outputs = other.task.output_count != self.task.output_count
        if has_other_outputs or source_dataset.train is not self.source_dataset.train:
            other.probe_cache = {}
            other.splits = {
                name: other._create_split(getattr(source_dataset, name)) for name in self.splits
            }
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "probe_cache": {}}

    def _create_split(self, split: Split) -> EncodedSplit:
        x = torch.from_numpy(split.design_matrix)
        y = torch.from_numpy(split.y).reshape(len(split), -1)
        weight = None
        if split.weight is not None:
            weight = torch.from_numpy(split.weight / split.weight.mean())[:, None].to(x.dtype)
        y = y if self.task.head == "softmax" else y.to(x.dtype)
        return EncodedSplit(x, y, weight, self.transform)

    @property
    def nbytes(self) -> int:
        """The memory in use, including inputs that have been expanded."""
        splits = (variant.splits["train"] for variant in (self, *self._variants.values()))
        expanded = {id(rows) for rows in splits if self.transform and "x" in vars(rows)}
        return self._encoded_bytes + len(expanded) * self.expanded_bytes

    @property
    def has_row_weights(self) -> bool:
        return any(examples.weight is not None for examples in self.splits.values())

    @cached_property
    def target_mean_square(self) -> float:
        """The mean square of the encoded training targets: at least 1, and 1 if standardized."""
        if not self.task.is_regression or not self.encoder.target_mean:
            return 1.0
        return max(1.0, self.splits["train"].y.double().square().mean().item())

    @cached_property
    def encoder_json(self) -> str:
        """The serialized encoder, cached because a sweep writes many checkpoints."""
        return self.encoder.to_json()

    def compute_class_weights(self, config: TrainerConfig) -> Tensor | None:
        """Return a weight for each class, scaled to average 1 over the training rows."""
        if config.class_weight is None:
            return None
        classes = self.encoder.classes
        if not classes:
            raise UserError(
                f"trainer.class_weight is for classification, and the task is {self.encoder.task}. "
                "Remove it, or set data.task=classification."
            )
        train = self.source_dataset.train
        counts = np.bincount(train.y, train.weight, len(classes))
        if config.class_weight == "balanced":
            weights = 1 / np.where(counts > 0, counts, counts[counts > 0].min())
        else:
            weights = np.array(config.class_weight)
        if len(weights) != len(classes):
            raise UserError(
                f"trainer.class_weight needs a weight for each of the classes {list(classes)}, "
                f"got {len(weights)}."
            )
        return torch.from_numpy(weights / np.average(weights, weights=counts))
