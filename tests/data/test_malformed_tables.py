"""Fuzzes CSV files. Each must train to finite predictions, or raise a short `UserError`."""

import numpy as np
import pandas as pd
import pytest
from table_samples import create_cars_frame, create_table_config, prepare_frame_dataset

from adaptnet.config import Config, TrainerConfig
from adaptnet.data import prepare_dataset, read_source
from adaptnet.errors import UserError
from adaptnet.sweeps.job_training import train_in_memory

CELLS = ["", "inf", "-inf", "1e308", "-1e200", "1e40", "1e-320", "nan", "?", "abc", "1,234", '"']
CELLS += ["2021-13-45", "01/02/2021", "0001-01-01", "\0", "=1+1", "9" * 400, "1e999", "a\nb", "５"]
SETTINGS = [{}, {}, {"scaling": "robust"}, {"scaling": "none"}, {"folds": 3, "fold": 1}]
SETTINGS += [{"task": "classification"}, {"task": "multilabel"}, {"val_fraction": 0.0}]
SETTINGS += [{"split": split, "split_column": "Sold"} for split in ("time", "group")]


def generate_corrupt_csv(rng):
    frame = create_cars_frame(rng.choice([1, 2, 3, 8, 40, 40, 40]), seed=rng.integers(99)).astype(
        str
    )
    for _ in range(rng.integers(4)):
        rows = rng.random(len(frame)) < rng.choice([0.03, 0.5, 1])
        frame.loc[rows, rng.choice(frame.columns)] = CELLS[rng.integers(len(CELLS))]
    data = frame.to_csv(index=False, sep=rng.choice(list(",;\t"))).encode()
    if rng.random() < 0.2:
        offset = rng.integers(len(data))
        data = data[:offset] + rng.bytes(rng.integers(3)) + data[offset + rng.integers(2000) // 3 :]
    return data


def try_training(path, seed):
    rng = np.random.default_rng(seed)
    path.write_bytes(generate_corrupt_csv(rng))
    target = str(rng.choice(["Price", "Price", "Make", "Diesel"]))
    data = create_table_config(path, target, **SETTINGS[rng.integers(len(SETTINGS))])
    try:
        dataset = prepare_dataset(read_source(data), data, "float32")
        model = train_in_memory(Config(data, trainer=TrainerConfig(epochs=1)), dataset)
    except UserError as error:
        assert len(str(error).splitlines()) <= 14
        return False
    for split in (dataset.train, dataset.val, dataset.test):
        assert np.isfinite(split.design_matrix).all() and np.isfinite(split.y).all()
        assert np.isfinite(model.decode(model.compute_outputs(split.x))).all()
    return True


def test_corrupt_tables_train_or_raise_user_error(tmp_path):
    successes = [try_training(tmp_path / "cars.csv", seed) for seed in range(120)]
    assert 30 < sum(successes) < 110


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (create_cars_frame(1), "at least 2 rows"),
        (create_cars_frame().assign(Price="cheap"), "only one class"),
        (create_cars_frame().assign(Price=5), "5 in every row"),
        (create_cars_frame().assign(Price=np.nan), "at least 2 rows with a target"),
        (create_cars_frame().assign(KM=[1e300, *range(59)]), "'KM' holds 1e.300"),
        (pd.DataFrame({"a": [np.nan] * 9, "Price": range(9)}), "no usable input"),
        (create_cars_frame().rename(columns={"Price": "Prize"}), "Did you mean 'Prize'"),
    ],
)
def test_unusable_table_error_names_the_cause(frame, message):
    with pytest.raises(UserError, match=message):
        prepare_frame_dataset(frame)
