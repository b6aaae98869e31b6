"""The extra history columns of `trainer.track`. They never affect training or selection."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.config import Config
from adaptnet.errors import UserError
from adaptnet.models.network import Network

# Maps a weight vector and split names to the metrics on each split.
ScoreFunction = Callable[[Tensor, Sequence[str]], dict[str, list[float]]]


class MetricTracker:
    def __init__(
        self,
        config: Config,
        dataset: EncodedDataset,
        network: Network,
        metric_names: Sequence[str],
        term_names: Sequence[str] = (),
    ) -> None:
        track, self._network = config.trainer.track, network
        self.splits = [split for split in ("train", "test") if split in track]
        if "test" in track and "test" not in dataset.splits:
            raise UserError(
                "trainer.track names test, but there are no test rows. Set data.test_fraction or "
                "data.test_path."
            )
        # An objective's terms are always recorded for the training steps, as the loss is.
        self._indices = {
            split: [
                i
                for i, name in enumerate(metric_names)
                if split != "train" or (i and name not in term_names)
            ]
            for split in self.splits
        }
        self.columns = [
            f"{metric_names[i]}/{x}" for x, indices in self._indices.items() for i in indices
        ]
        self.has_norms = "weight_norm" in track
        if self.has_norms:
            matrices = network.get_weight_matrices(torch.empty(network.vector_size, device="meta"))
            names = [f"weight_norm/layer{index + 1}" for index in range(len(matrices))]
            self.columns += ["weight_norm", *names]

    @staticmethod
    def get_first_metric_index(split: str) -> int:
        """Return the index of the first metric to record. `loss/train` is always recorded."""
        return 1 if split == "train" else 0

    def compute_weight_norms(self, weights: Tensor) -> Tensor:
        """Return the (M, columns) norms of (M, size) `weights`: overall, then of each matrix."""
        trainable = weights[:, : self._network.trainable_size]
        parts = [trainable, *self._network.get_weight_matrices(trainable)]
        return torch.stack([part.flatten(1).double().norm(dim=1) for part in parts], dim=1)

    def compute_row(self, weights: Tensor, score_function: ScoreFunction) -> list[float]:
        """Return the values of `columns` for one weight vector."""
        scores = score_function(weights, self.splits) if self.splits else {}
        row = []
        for split in self.splits:
            row += [scores[split][index] for index in self._indices[split]]
        if self.has_norms:
            row += self.compute_weight_norms(weights[None])[0].tolist()
        return row
