"""Dropout's random stream: a hash of the seed, the step, the layer and the position.

Each unit has a 32-bit key, hashed from the step, the layer and the unit's index. Each position in
the batch has an odd key, hashed from the seed and the position. Their product modulo 2³² is
uniform, and the unit is dropped for that example if it lies in the lowest `rate` of the range.
This is multiply-shift hashing. It costs every backend one multiplication for each activation.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adaptnet.compiler import hashing
from adaptnet.models.randomness import derive_seed


def compute_unit_keys(first_step: int, step_count: int, widths: Sequence[int]) -> np.ndarray:
    """Return (steps, units) int32 keys, with the layers' units concatenated."""
    steps = np.arange(first_step, first_step + step_count).astype(np.uint32)[:, None]
    keys = []
    for layer, width in enumerate(widths):
        units = np.arange(width, dtype=np.uint32)
        keys.append(hashing.compute_unit_key(steps, np.array([layer], np.uint32), units))
    return np.concatenate(keys, axis=1).view(np.int32)


def compute_seed_key(seed: int) -> np.int32:
    return np.uint32(derive_seed(seed) % 2**32).view(np.int32)


def compute_position_keys(seeds: Sequence[int], batch_size: int) -> np.ndarray:
    """Return (M, B) int32 keys."""
    seed_keys = np.array([[compute_seed_key(seed)] for seed in seeds]).view(np.uint32)
    positions = np.arange(batch_size, dtype=np.uint32)
    return hashing.compute_position_key(seed_keys, positions).view(np.int32)


def compute_threshold(rate: float) -> int:
    """Return the minimum product of keys at which a unit is kept."""
    return int(rate * 2**32) - 2**31


def compute_thresholds_and_scales(rates: Sequence[float], like: Tensor) -> tuple[Tensor, Tensor]:
    """Return two (M,) tensors on the device of `like`. The scale preserves the expected value."""
    thresholds = torch.tensor([compute_threshold(rate) for rate in rates], dtype=torch.int32)
    scales = torch.tensor([1 / (1 - rate) for rate in rates], dtype=like.dtype)
    return thresholds.to(like.device), scales.to(like.device)


def apply_dropout(x: Tensor, rate: float, position_keys: Tensor, unit_keys: Tensor) -> Tensor:
    """Drop out (B, ...) activations, given a key for each example and one for each unit."""
    if rate == 1:
        return torch.zeros_like(x)
    return apply_mask(x, position_keys, unit_keys, compute_threshold(rate), 1 / (1 - rate))


def apply_mask(
    x: Tensor,
    position_keys: Tensor,
    unit_keys: Tensor,
    threshold: Tensor | int,
    scale: Tensor | float,
) -> Tensor:
    mask = (position_keys[:, None] * unit_keys >= threshold).view(x.shape)
    return x * (mask.to(x.dtype) * scale)


def apply_random_slopes(
    x: Tensor, position_keys: Tensor, unit_keys: Tensor, lower: float, upper: float
) -> Tensor:
    """Apply RReLU, whose slope for a negative input is uniform between `lower` and `upper`."""
    centered = (position_keys[:, None] * unit_keys).view(x.shape).to(x.dtype) * 2.0**-32
    return x * torch.where(x > 0, 1, (lower + upper) / 2 + (upper - lower) * centered)
