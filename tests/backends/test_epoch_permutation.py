"""The hashed permutation that shuffles each epoch."""

import math

import numpy as np
import pytest

from adaptnet.backends.batches import create_epoch_permutation


@pytest.mark.parametrize("row_count", [1, 2, 7, 64, 65, 1000])
def test_every_row_appears_once(row_count):
    assert sorted(create_epoch_permutation(3, row_count)) == list(range(row_count))


@pytest.mark.parametrize("row_count", [20, 100, 256])
def test_row_pairs_share_a_batch_at_the_chance_rate(row_count):
    epoch_count, batch_size = 2000, row_count // 4
    permutations = [create_epoch_permutation(epoch, row_count) for epoch in range(epoch_count)]
    batches = np.argsort(permutations, axis=1) // batch_size
    pair_counts = sum((batches == i).T.astype(float) @ (batches == i) for i in range(4))
    expected_rate = (batch_size - 1) / (row_count - 1)
    standard_error = math.sqrt(expected_rate * (1 - expected_rate) / epoch_count)
    z_scores = (pair_counts / epoch_count - expected_rate) / standard_error
    assert np.abs(z_scores[np.triu_indices(row_count, 1)]).max() < 6
