import numpy as np
import pytest

from adaptnet.config import DataConfig
from adaptnet.data.splits import TEST, TRAIN, UNUSED, VAL, assign_splits
from adaptnet.errors import UserError

LABELS = np.repeat([0, 1, 2], [800, 160, 40])


def test_random_split_is_stratified_and_determined_by_split_seed():
    split_ids = assign_splits(1000, LABELS, None, DataConfig())
    for split_id in (VAL, TEST):
        assert np.abs(np.bincount(LABELS[split_ids == split_id]) - [120, 24, 6]).max() <= 1
    assert (split_ids == assign_splits(1000, LABELS, None, DataConfig(seed=5))).all()
    assert (split_ids != assign_splits(1000, LABELS, None, DataConfig(split_seed=1))).any()


def test_singleton_class_stays_in_the_training_split():
    labels = np.repeat([0, 1, 2], [5, 1, 5])
    for seed in range(20):
        config = DataConfig(val_fraction=0.3, test_fraction=0.3, split_seed=seed)
        assert assign_splits(11, labels, None, config)[5] == TRAIN


@pytest.mark.parametrize("split", ["random", "group"])
def test_folds_share_the_test_split_and_partition_the_remaining_rows(split):
    groups = np.arange(1000) % 37.0
    configs = [DataConfig(folds=7, fold=k, split=split, split_column="g") for k in range(7)]
    split_ids = np.array([assign_splits(1000, LABELS, groups, config) for config in configs])
    test = split_ids[0] == TEST
    assert ((split_ids == TEST) == test).all()
    assert ((split_ids == VAL).sum(axis=0) == ~test).all()
    if split == "random":
        assert np.ptp((split_ids == VAL).sum(axis=1)) <= 1
    else:
        assert all(len(set(row[groups == g])) == 1 for row in split_ids for g in range(37))


@pytest.mark.parametrize("fold", [None, 0, 1, 2])
def test_time_splits_are_chronological(fold):
    times = np.random.default_rng(0).integers(0, 60, 500).astype(float)
    config = DataConfig(
        split="time", split_column="t", folds=None if fold is None else 3, fold=fold
    )
    split_ids = assign_splits(500, None, times, config)
    assert times[split_ids == TRAIN].max() < times[split_ids == VAL].min()
    assert times[split_ids == VAL].max() < times[(split_ids == TEST) | (split_ids == UNUSED)].min()


def test_too_few_groups_are_rejected():
    with pytest.raises(UserError, match="needs 3 groups"):
        assign_splits(10, None, np.arange(10) % 2.0, DataConfig(split="group", split_column="g"))
