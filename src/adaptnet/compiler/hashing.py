"""Counter-based random streams, so that no backend or checkpoint holds a generator.

These functions use only operators on wrapping 32-bit integers. So they run on NumPy's uint32
arrays, and the native backend compiles the same code.
"""

from typing import Any

Integers = Any

_WEYL_INCREMENT = 0x9E3779B9  # 2³² over the golden ratio, which spreads consecutive numbers
_SHUFFLE_ROUNDS = 4
_MIN_SHUFFLE_BITS = 6  # Fewer bits do not mix well enough.


def mix_bits(key: Integers) -> Integers:
    """Apply MurmurHash3's finalizer. Each input bit flips about half of the output bits."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        key = (key ^ (key >> shift)) * factor
    return key ^ (key >> 16)


def combine_hash(key: Integers, value: Integers) -> Integers:
    return mix_bits(key + (value + 1) * _WEYL_INCREMENT)


def compute_unit_key(step: Integers, layer: Integers, unit: Integers) -> Integers:
    return combine_hash(combine_hash(mix_bits(step), layer), unit)


def compute_position_key(seed_key: Integers, position: Integers) -> Integers:
    return combine_hash(seed_key, position) | 1


def get_shuffle_bit_count(row_count: int) -> int:
    return max((row_count - 1).bit_length(), _MIN_SHUFFLE_BITS)


def compute_shuffle_keys(epoch: Integers) -> list[Integers]:
    keys = [combine_hash(epoch, 0)]
    while len(keys) < _SHUFFLE_ROUNDS:
        keys.append(combine_hash(keys[-1], 0))
    return keys


def permute_index(
    index: Integers, keys: list[Integers], mask: Integers, shift: Integers
) -> Integers:
    """Permute the integers from 0 to `mask`, which is 2ᵇ − 1. `shift` is b / 2.

    Discarding the results past the last row gives a permutation of the rows.
    """
    for key in keys:
        index = (index * (key | 1) + (key >> 16)) & mask
        index = index ^ (index >> shift)
    return index
