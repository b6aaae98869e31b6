"""A fold's held-out predictions, which a tune retains after evicting the fold's encoded rows."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends.encoded_dataset import EncodedDataset, EncodedSplit
from adaptnet.data import Split
from adaptnet.data.source import iterate_blocks, sample_indices
from adaptnet.inference.held_out import HeldOutPredictions, select_split_rows
from adaptnet.inference.saved_network import Checkpoint, SavedNetwork
from adaptnet.models.ensemble import LinkConversion
from adaptnet.models.extrapolation import LinearExtrapolation

# Enough for the verdict's baselines and the intervals, which subsample further.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS, _MIN_SAMPLE_ROWS = 20_000, 2**19, 2000


class FoldPredictions:
    """The targets and each recipe's outputs for the held-out rows, scaled as in `full`.

    Both `fold` and `full` must have the link of the tune's loss.
    """

    def __init__(
        self, fold: EncodedDataset, full: EncodedDataset, extrapolation: LinearExtrapolation | None
    ) -> None:
        dataset, all_rows = fold.source_dataset, full.source_dataset.train.row_indices
        self.row_indices = np.searchsorted(all_rows, dataset.val.row_indices)  # into `all_rows`
        self.y, self.weight = select_targets(full.splits["train"], self.row_indices)
        self.outputs: dict[int, Tensor] = {}  # (N, K), by recipe
        self._extrapolation = extrapolation
        self._to_full_scale = LinkConversion(fold.task, full.task).to(full.dtype)

        max_rows = _MAX_SAMPLE_CELLS // dataset.encoder.feature_count
        max_rows = min(max(max_rows, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        self._val_sample = sample_indices(len(dataset.val), max_rows)
        train = select_split_rows(dataset.train, sample_indices(len(dataset.train), max_rows))
        val = select_split_rows(dataset.val, self._val_sample)
        test = select_split_rows(dataset.test, np.empty(0, int))
        self._sampled_dataset = replace(dataset, train=train, val=val, test=test)

    def add_recipe_outputs(self, recipe: int, checkpoint: Checkpoint, held_out: Split) -> None:
        """Predict the fold's `held_out` rows with the network in `checkpoint`."""
        saved, x, outputs = SavedNetwork(checkpoint), torch.from_numpy(held_out.x), []
        module = saved.build_rescaled_module(self._sampled_dataset.encoder)
        module.to(x.dtype).requires_grad_(False)
        for block in iterate_blocks(len(x), saved.max_layer_width):
            inputs, offset = self._extrapolation(x[block]) if self._extrapolation else (x[block], 0)
            outputs.append(self._to_full_scale(module(inputs) + offset))
        self.outputs[recipe] = torch.cat(outputs)

    def to_held_out_predictions(self, decoded: np.ndarray, fold_count: int) -> HeldOutPredictions:
        """Sample from the `decoded` predictions of all held-out rows."""
        dataset, sample = self._sampled_dataset, decoded[self._val_sample]
        return HeldOutPredictions.from_split(dataset, dataset.val, sample.__getitem__, fold_count)


def select_targets(split: EncodedSplit, rows: np.ndarray | slice) -> tuple[Tensor, Tensor | None]:
    """Return the targets and the weights of `rows` in float64. Class indices stay integers."""
    y = split.y[rows].double() if split.y.is_floating_point() else split.y[rows]
    return y, None if split.weight is None else split.weight[rows].double()
