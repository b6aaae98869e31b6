"""A dataset after splitting and encoding."""

from dataclasses import dataclass

import numpy as np

from adaptnet.data.encoder import Encoder


@dataclass(frozen=True, eq=False)
class Split:
    design_matrix: np.ndarray  # (rows, D + 1): the last column is all ones, for the bias
    y: np.ndarray  # (rows, K) in the dtype of `design_matrix`, or (rows,) int64 class indices
    row_indices: np.ndarray  # in the source; predefined held-out rows start at len(source.main)
    weight: np.ndarray | None = None  # (rows,) float64, above 0; set for all splits or for none
    # (rows, K) float64 unscaled regression targets. In `y`, values near 0 have lost precision.
    raw_targets: np.ndarray | None = None
    groups: np.ndarray | None = None  # (rows,) labels, equal for rows that are not independent

    @property
    def x(self) -> np.ndarray:
        return self.design_matrix[:, :-1]

    def __len__(self) -> int:
        return len(self.design_matrix)


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    val: Split
    test: Split
    encoder: Encoder
    fingerprint: str
    description: str
    is_tabular: bool = False  # false for synthetic data and images
    time_order_warning: str | None = None  # if time-ordered rows were split at random
    target_leak_warning: str | None = None  # if one input column determines a target
    recurring_column: str | None = None  # whose entities, such as countries, are in every split
    pretraining_leak_warning: str | None = None  # if model.init_from trained on held-out rows
