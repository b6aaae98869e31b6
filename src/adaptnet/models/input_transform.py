"""Fixed transforms of the encoded inputs, applied before the first layer."""

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet.config import ModelConfig
from adaptnet.data import sample_weights
from adaptnet.models.basis import BASES, Basis


def soft_clip(x: Tensor, softness: Tensor) -> Tensor:
    soft = x * softness
    return x / torch.sqrt(1 + soft * soft)


def compute_bin_ramp(x: Tensor, center: Tensor, width: Tensor) -> Tensor:
    return ((x - center) / width).clamp(-0.5, 0.5)


class TabularTransform(nn.Module):
    """Outputs the soft-clipped continuous inputs, the other inputs, and a ramp for each bin."""

    # These names are state-dict keys.
    order: Tensor
    softness: Tensor
    ramp_input: Tensor
    ramp_middle: Tensor
    ramp_width: Tensor

    def __init__(
        self, clip: float | None, has_bins: bool, continuous_mask: np.ndarray, knots: Tensor
    ) -> None:
        super().__init__()
        order = np.argsort(~continuous_mask, kind="stable")
        softness = continuous_mask[order] / (clip or np.inf)
        self.register_buffer("order", torch.from_numpy(order))
        self.register_buffer("softness", torch.from_numpy(softness).to(knots.dtype))
        # Where many rows share a value, quantiles coincide, and there is no bin between them.
        low, high = knots[:-1].T, knots[1:].T  # (D, bins)
        is_used = (high - low > 1e-6) & torch.from_numpy(continuous_mask & has_bins)[:, None]
        self.register_buffer("ramp_input", is_used.nonzero()[:, 0].clone())
        self.register_buffer("ramp_middle", ((low + high) / 2)[is_used])
        self.register_buffer("ramp_width", (high - low)[is_used])
        self.feature_count = len(order) + len(self.ramp_input)

    def forward(self, x: Tensor) -> Tensor:
        features = soft_clip(x.index_select(1, self.order), self.softness)
        if not self.ramp_input.shape[0]:
            return features
        binned = x.index_select(1, self.ramp_input)
        ramps = compute_bin_ramp(binned, self.ramp_middle, self.ramp_width)
        return torch.cat([features, ramps], dim=1)


InputTransform = Basis | TabularTransform


def get_transform_key(config: ModelConfig) -> tuple[object, ...] | None:
    """Return a key that is equal for configs with the same transform, or None if there is none."""
    if config.basis != "identity":
        return config.basis, config.degree
    return (config.clip, config.bins) if config.clip or config.bins or config.cosines else None


def compute_knots(x: np.ndarray, bin_count: int, sample_weight: np.ndarray | None = None) -> Tensor:
    """Return (`bin_count` + 1, D) quantiles of `x`, or its (2, D) range if there are no bins."""
    if bin_count <= 1:
        return torch.from_numpy(np.stack([x.min(0), x.max(0)]))
    counts = None if sample_weight is None else sample_weights.to_frequency_weights(sample_weight)
    knots = [_compute_column_knots(column, bin_count, counts) for column in x.T]
    return torch.from_numpy(np.stack(knots, 1))


def _compute_column_knots(
    values: np.ndarray, bin_count: int, row_counts: np.ndarray | None
) -> np.ndarray:
    counts: np.ndarray
    if row_counts is None:
        distinct, counts = np.unique(values, return_counts=True)
    else:
        distinct, inverse = np.unique(values, return_inverse=True)
        counts = np.bincount(inverse, row_counts)
    cumulative = np.cumsum(counts)
    ranks = np.linspace(0, cumulative[-1] - 1, bin_count + 1).round()
    indices = np.searchsorted(cumulative[:-1], ranks, "right")
    if len(np.unique(indices)) < len(indices):
        # One value, often 0, spans several quantiles. Cap its count, to spend the bins on the rest.
        max_count = np.ceil(np.sort(counts)[:-1].sum() / bin_count) or 1
        cumulative = np.cumsum(np.minimum(counts, max_count))
        indices = np.searchsorted(cumulative[:-1], np.linspace(0, cumulative[-1], bin_count + 1))
    return distinct[indices]


def create_input_transform(
    config: ModelConfig, continuous_mask: np.ndarray, knots: Tensor
) -> InputTransform | None:
    if get_transform_key(config) is None or not continuous_mask.any():
        return None
    if config.basis != "identity":
        return BASES[config.basis](config.degree, continuous_mask, knots)
    return TabularTransform(config.clip, config.bins > 0, continuous_mask, knots)
