"""Training subsets, label noise and modular addition."""

from itertools import pairwise

import numpy as np
import pytest

import adaptnet
from adaptnet.config import DataConfig
from adaptnet.data import create_memory_source, prepare_dataset, read_source
from adaptnet.errors import UserError


def create_dataset(name="blobs", **settings):
    config = DataConfig(name, **settings)
    return prepare_dataset(read_source(config), config, "float64")


def get_labels_by_row(split):
    return dict(zip(split.row_indices.tolist(), split.y.tolist(), strict=True))


@pytest.mark.parametrize("settings", [{}, {"name": "curve"}, {"split": "time"}, {"folds": 3}])
def test_subsets_are_nested_and_keep_the_held_out_splits(settings):
    datasets = [create_dataset(train_rows=count, **settings) for count in (5, 40, 300, None)]
    assert [len(data.train) for data in datasets[:3]] == [5, 40, 300]
    for small, large in pairwise(datasets):
        assert set(small.train.row_indices) < set(large.train.row_indices)
        np.testing.assert_array_equal(small.val.row_indices, large.val.row_indices)
        np.testing.assert_array_equal(small.test.row_indices, large.test.row_indices)
        np.testing.assert_allclose(small.train.x.mean(axis=0), 0, atol=1e-12)


def test_time_split_subset_is_the_latest_rows():
    assert create_dataset(split="time", train_rows=3).train.row_indices.tolist() == [697, 698, 699]


def test_subset_is_stratified():
    x, y = np.arange(1000.0), np.repeat([0, 1, 2], [800, 190, 10])
    for count, expected in ((3, [1, 1, 1]), (100, [80, 19, 1])):
        config = DataConfig("memory", task="classification", train_rows=count)
        train = prepare_dataset(create_memory_source(x, y, config), config, "float32").train
        assert np.bincount(train.y).min() >= 1
        np.testing.assert_allclose(np.bincount(train.y), expected, atol=1)


def test_label_noise_is_exact_nested_and_limited_to_training_rows():
    clean, low_noise, high_noise = (
        create_dataset(label_noise=fraction) for fraction in (0, 0.1, 0.4)
    )
    is_corrupted = low_noise.train.y != clean.train.y
    assert (is_corrupted.sum(), (high_noise.train.y != clean.train.y).sum()) == (70, 280)
    np.testing.assert_array_equal(high_noise.train.y[is_corrupted], low_noise.train.y[is_corrupted])
    assert len(set(zip(clean.train.y, high_noise.train.y, strict=True))) == 9
    np.testing.assert_array_equal(high_noise.val.y, clean.val.y)
    np.testing.assert_array_equal(high_noise.test.y, clean.test.y)
    assert (create_dataset(label_noise=0.1, split_seed=1).train.y != low_noise.train.y).any()

    subset = get_labels_by_row(create_dataset(label_noise=0.4, train_rows=50).train).items()
    assert subset <= get_labels_by_row(high_noise.train).items()
    assert len(subset - get_labels_by_row(clean.train).items()) == pytest.approx(20, abs=2)


def test_inapplicable_options_are_rejected(cli):
    with pytest.raises(UserError, match="more than the 700 training rows"):
        create_dataset(train_rows=701)
    with pytest.raises(UserError, match=r"data\.label_noise.*task is regression"):
        create_dataset("curve", label_noise=0.1)
    assert "data.train_rows" in cli("tune", "data.train_rows=100", status=1).err
    assert "data.rows" in cli("train", "data=modular_addition", "data.rows=9", status=1).err


def test_modular_addition_has_every_pair_once(tmp_path):
    settings = {"data.modulus": 7, "data.val_fraction": 0.3, "trainer.epochs": 1}
    model = adaptnet.train(data="modular_addition", overrides=settings, folder=tmp_path)
    data = model.load_dataset()
    assert (len(data.train), len(data.val), len(data.test)) == (34, 15, 0)
    x, y = np.vstack([data.train.x, data.val.x]), np.append(data.train.y, data.val.y)
    a, b = x[:, :7].argmax(axis=1), x[:, 7:].argmax(axis=1)
    np.testing.assert_array_equal(x, np.hstack([np.eye(7)[a], np.eye(7)[b]]))
    np.testing.assert_array_equal(y, (a + b) % 7)
    assert len(set(zip(a, b, strict=True))) == 49 and model.encoder.classes == tuple(range(7))
