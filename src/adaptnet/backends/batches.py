"""Batch sampling on the device, with no random generator in the training step.

A member's seed fixes a base order of the rows. The epoch number fixes a permutation of that order,
which all members share. So every epoch is reshuffled, a member's batches depend on its seed alone,
and a checkpoint needs no generator state.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends import dropout
from adaptnet.backends.bound_kernels import Kernel, bind_index_select
from adaptnet.backends.device_tables import get_device_table
from adaptnet.backends.devices import copy_to_device
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler import hashing
from adaptnet.models.randomness import create_generator


def create_row_order(seed: int, row_count: int, example_count: int) -> np.ndarray:
    """Return the base order of `row_count` rows, repeated to an epoch's `example_count`."""
    order = create_generator("order", seed).permutation(row_count).astype(np.int32)
    return order if example_count == row_count else np.resize(order, example_count)


def create_epoch_permutations(epochs: range, example_count: int) -> np.ndarray:
    """Return the (epochs, examples) positions in the base order."""
    bits = hashing.get_shuffle_bit_count(example_count)
    keys = hashing.compute_shuffle_keys(np.array(epochs, np.uint32)[:, None])
    indices = np.arange(2**bits, dtype=np.uint32)
    indices = hashing.permute_index(indices, keys, 2**bits - 1, bits // 2)
    return indices[indices < example_count].reshape(-1, example_count)


def create_epoch_permutation(epoch: int, example_count: int) -> np.ndarray:
    return create_epoch_permutations(range(epoch, epoch + 1), example_count)[0].astype(np.int64)


@dataclass
class Batch:
    kernels: list[Kernel]  # fill the buffers below
    x: Tensor  # (M, D + 1, B)
    target: Tensor  # (M, K or 1, B)
    weight: Tensor | None  # (M, 1, B)
    position_keys: Tensor  # (M, B), for dropout
    unit_keys: list[Tensor]  # (width,) for each dropout layer


class BatchSampler:
    def __init__(self, specs: Sequence[TrainingSpec], device: torch.device) -> None:
        first = specs[0]
        step_count, batch_size = first.steps_per_epoch, first.batch_size
        self._row_count, self._should_shuffle = first.rows_per_epoch, first.should_shuffle
        self._dropout_widths = max((spec.dropout_widths for spec in specs), key=len)
        self.has_dropout = bool(self._dropout_widths)
        self.table = get_device_table(specs, "train", device)
        spec_by_dataset = {spec.dataset: spec for spec in specs}.values()
        weights = [w for s in spec_by_dataset if (w := s.get_loss_weights("train")) is not None]
        self.row_weights = torch.cat(weights).to(device) if weights else None  # (N, 1)

        self._row_orders = self._create_row_orders(specs).to(device)  # (M, rows)
        zeros = self._row_orders.new_zeros
        self._permutation = zeros(step_count * batch_size)  # 0 past the last row
        self.row_indices = zeros(len(specs), step_count, batch_size)  # of the current epoch
        self.cursor = zeros(1)  # the index of the current step in the epoch
        self.unit_keys = zeros(step_count, sum(self._dropout_widths), dtype=torch.int32)
        self.position_keys = zeros(len(specs), batch_size, dtype=torch.int32)
        if self.has_dropout:
            seeds = [spec.config.seed for spec in specs]
            copy_to_device(dropout.compute_position_keys(seeds, batch_size), self.position_keys)

    def _create_row_orders(self, specs: Sequence[TrainingSpec]) -> Tensor:
        @functools.cache  # The members of a sweep repeat a few seeds.
        def create_table_indices(seed: int, dataset: EncodedDataset) -> np.ndarray:
            start, length = self.table.spans[dataset]
            order = create_row_order(seed, length, self._row_count).astype(np.int64) + start
            return order if self._should_shuffle else np.sort(order)

        orders = [create_table_indices(spec.config.seed, spec.dataset) for spec in specs]
        return torch.from_numpy(np.stack(orders))

    def start_epoch(self, epoch: int) -> None:
        if self._should_shuffle:
            permutation = create_epoch_permutation(epoch, self._row_count)
        else:
            permutation = np.arange(self._row_count)
        copy_to_device(permutation, self._permutation[: self._row_count])
        torch.index_select(self._row_orders, 1, self._permutation, out=self.row_indices.flatten(1))
        if self.has_dropout:
            step_count = len(self.unit_keys)
            keys = dropout.compute_unit_keys(epoch * step_count, step_count, self._dropout_widths)
            copy_to_device(keys, self.unit_keys)
        self.cursor.zero_()

    def bind_batch(self, shard: slice) -> Batch:
        """Allocate a batch whose kernels load the `shard` of the examples at `cursor`."""
        all_rows = torch.zeros_like(self.row_indices[:, :1], memory_format=torch.contiguous_format)
        kernels = [bind_index_select(self.row_indices, 1, self.cursor, out=all_rows)]
        rows = all_rows[:, 0, shard].contiguous()
        if not all_rows[:, 0, shard].is_contiguous():
            kernels.append(functools.partial(rows.copy_, all_rows[:, 0, shard]))

        def bind_gather(table: Tensor) -> Tensor:
            out = table.new_zeros(rows.numel(), table.shape[1])
            kernels.append(bind_index_select(table, 0, rows.view(-1), out=out))
            return out.view(*rows.shape, -1).mT

        unit_keys: list[Tensor] = []
        if self.has_dropout:
            step_keys = torch.zeros_like(self.unit_keys[:1])
            kernels.append(bind_index_select(self.unit_keys, 0, self.cursor, out=step_keys))
            unit_keys += step_keys[0].split(self._dropout_widths)
        weight = None if self.row_weights is None else bind_gather(self.row_weights)
        x, y = bind_gather(self.table.x)[:, : self.table.width], bind_gather(self.table.y)
        return Batch(kernels, x, y, weight, self.position_keys[:, shard], unit_keys)
