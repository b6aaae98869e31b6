import threading

import numpy as np
import pytest

from adaptnet.config import DataConfig
from adaptnet.data import create_memory_source, prepare_dataset, source
from adaptnet.parallel import map_in_threads


@pytest.fixture(autouse=True)
def use_three_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")


def test_results_keep_their_order_and_the_errstate():
    def divide_by_zero(value):
        return np.float64(value) / 0, threading.current_thread()

    with np.errstate(all="ignore"):
        quotients, threads = zip(*map_in_threads(divide_by_zero, range(-50, 50)), strict=True)
    np.testing.assert_array_equal(quotients, [-np.inf] * 50 + [np.nan] + [np.inf] * 49)
    assert threading.current_thread() not in threads


def test_the_first_error_is_raised():
    with pytest.raises(ValueError, match="first"):
        map_in_threads(int, [*["1"] * 40, "first", *["second"] * 40])


@pytest.mark.parametrize("order", ["C", "F"])
def test_many_blocks_are_encoded_like_numpy(monkeypatch, order):
    monkeypatch.setattr(source, "_BLOCK_CELL_COUNT", 512)
    rng = np.random.default_rng(0)
    x = np.asarray(rng.normal(3, 2, (300, 70)), np.float32, order=order)
    config = DataConfig(scaling="standard")
    raw = create_memory_source(x, rng.normal(size=300), config)
    train = prepare_dataset(raw, config, "float64").train
    rows = x[train.row_indices].astype(np.float64)
    np.testing.assert_allclose(train.x, (rows - rows.mean(0)) / rows.std(0), atol=1e-12)
