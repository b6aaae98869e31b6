"""`hashing.mix_bits` as a PyTorch operator, which the tracer lowers to one primitive."""

import numpy as np
import torch
from torch import Tensor

from adaptnet.compiler import hashing

_library = torch.library.Library("adaptnet", "FRAGMENT")
_library.define("mix_bits(Tensor keys, int bit_count) -> Tensor")


@torch.library.impl(_library, "mix_bits", "CPU")
def _mix_bits_in_numpy(keys: Tensor, bit_count: int) -> Tensor:
    bits = hashing.mix_bits(keys.numpy().reshape(-1).view(np.uint32)) >> (32 - bit_count)
    return torch.tensor(bits.view(np.int32).reshape(keys.shape))


def mix_bits(keys: Tensor, bit_count: int = 32) -> Tensor:
    """Return the highest `bit_count` bits of the hash of each of the int32 `keys`."""
    return torch.ops.adaptnet.mix_bits(keys, bit_count)
