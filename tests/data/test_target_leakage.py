import numpy as np
import pandas as pd
import pytest
from entity_samples import create_patients_frame
from table_samples import prepare_frame_dataset

from adaptnet.config import DataConfig
from adaptnet.data import create_memory_source, prepare_dataset

ROW_COUNT = 600
RNG = np.random.default_rng(0)
NOISE, OTHER, AMOUNT = RNG.normal(size=(3, ROW_COUNT))
IS_CHURNED, IS_FRAUD = RNG.random(ROW_COUNT) < 0.5, np.arange(ROW_COUNT) % 40 == 0
CLASSES = RNG.integers(0, 5, ROW_COUNT)


def get_warning(column, y, **settings):
    frame = pd.DataFrame({"other": OTHER, "leak": column, "y": y})
    return prepare_frame_dataset(frame, "y", split="auto", **settings).target_leak_warning


@pytest.mark.parametrize(
    ("column", "y"),
    [
        (np.where(IS_CHURNED, RNG.choice(["price", "moved"], ROW_COUNT), None), IS_CHURNED),
        (np.where(IS_CHURNED, AMOUNT, np.nan), IS_CHURNED),
        (np.where(IS_FRAUD, np.exp(AMOUNT), 0), IS_FRAUD),
        (pd.Series(pd.date_range("2020", periods=ROW_COUNT)).where(IS_CHURNED), IS_CHURNED),
        (IS_CHURNED ^ (np.arange(ROW_COUNT) == 7), IS_CHURNED),
        ((CLASSES * 3) % 5, np.array(list("abcde"))[CLASSES]),
        ((1.19 * np.exp(AMOUNT + 5)).round(2), np.exp(AMOUNT + 5)),
    ],
)
def test_determining_column_is_named(column, y):
    warning = get_warning(column, y)
    assert warning.startswith("'leak' alone determines 'y'")
    assert warning.endswith("data.ignore=leak")


@pytest.mark.parametrize(
    ("column", "y"),
    [
        (AMOUNT, AMOUNT + 0.1 * NOISE),
        (AMOUNT, AMOUNT + 0.1 * NOISE > 0),
        (IS_CHURNED ^ (NOISE > 1.8), IS_CHURNED),
        (NOISE > 3, IS_FRAUD),  # The majority class alone is 97.5% accurate.
        (pd.date_range("2020", periods=ROW_COUNT), np.arange(ROW_COUNT) ** 1.5),
    ],
)
def test_strong_predictor_is_not_named(column, y):
    assert get_warning(column, y) is None


def test_attribute_of_an_entity_is_not_named():
    frame = create_patients_frame(50, 150, id_format=None).eval("height = patient_id ** 0.5")
    assert prepare_frame_dataset(frame, "y", split="auto").target_leak_warning is None


def test_determining_column_is_found_in_a_wide_array():
    x, config = np.random.default_rng(1).normal(size=(ROW_COUNT, 500)), DataConfig(name="memory")
    dataset = prepare_dataset(create_memory_source(x, x[:, 321] > 0, config), config, "float32")
    assert dataset.target_leak_warning.startswith("'x322' alone")
