import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, load_iris, load_wine
from table_samples import prepare_frame_dataset

from adaptnet.errors import UserError

rng = np.random.default_rng(0)
X = rng.normal(size=600)
DURATIONS = rng.integers(0, 30, 600)
QUANTITIES = {
    "counts": (X, rng.poisson(np.exp(0.6 * X - 0.8))),
    "counts up to 2": (X, rng.poisson(np.exp(0.6 * X - 0.8)).clip(max=2)),
    "ratings": (X, np.round(3.3 + 0.5 * X + rng.normal(size=600)).clip(1, 5)),
    "even ratings": (X, 1 + pd.qcut(X + rng.normal(size=600), 5, labels=False)),
    "ratings of noise": (X, rng.integers(1, 6, 600)),
    "days from 0": (DURATIONS + X, DURATIONS),
    "days from 1": (DURATIONS + X, DURATIONS + 1),
}


def infer_task(x, y, name="y"):
    try:
        return prepare_frame_dataset(pd.DataFrame(x).assign(**{name: y}), name).encoder.task
    except UserError as error:
        assert "data.task=regression" in str(error) and "data.task=classification" in str(error)
        return "ambiguous"


@pytest.mark.parametrize("case", QUANTITIES)
def test_integer_quantities_are_never_classified(case):
    assert infer_task(*QUANTITIES[case]) in ("regression", "ambiguous")
    assert infer_task(*QUANTITIES[case], name="DoctorVisits") == "regression"


@pytest.mark.parametrize("load", [load_digits, load_iris, load_wine])
def test_class_indices_imply_classification(load):
    assert infer_task(*load(return_X_y=True)) == "classification"


def test_name_dtype_or_two_values_imply_classification():
    x, y = load_digits(return_X_y=True)
    assert infer_task(x, y + 1) == "classification"
    codes = rng.choice([101, 205, 310], 600, p=[0.8, 0.1, 0.1])
    assert infer_task(X, codes) == "ambiguous"
    assert (
        infer_task(X, codes, "fault_type")
        == infer_task(X, pd.Categorical(codes))
        == "classification"
    )
    assert infer_task(X, rng.choice([2, 4], 600)) == "classification"
