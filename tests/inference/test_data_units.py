"""`to_torch(include_scaling=True)`, against `predict` and its finite differences."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import adaptnet

STORED = Path(__file__).parents[1] / "stored"
RNG = np.random.default_rng(0)
X = RNG.normal([1e6, 0, -5], [3, 1e-3, 40], (120, 3))
Z = (X - X.mean(0)) / X.std(0)


class Gated(torch.nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.linear = torch.nn.Linear(n_in, 2 * n_out)

    def forward(self, x):
        return torch.nn.functional.glu(self.linear(x))


def train(tmp_path, x, y, settings=None, **options):
    settings = {"trainer.epochs": 3, **(settings or {})}
    return adaptnet.train(
        x, y, overrides=settings, folder=tmp_path / "run", verbose=False, **options
    )


def assert_equals_predict(model, rows, is_regression=True):
    module = pickle.loads(pickle.dumps(model.to_torch(include_scaling=True)))
    actual = module(torch.tensor(model.encoder.read_values(rows))).detach().numpy()
    expected = model.predict(rows) if is_regression else model.predict_proba(rows)
    np.testing.assert_allclose(actual, expected.reshape(actual.shape), rtol=1e-6)
    return module


CASES = {
    "two targets": (1e4 + Z[:, :2] * [1, 100], {"model.activation": "tanh"}),
    "log link": (np.exp(Z[:, 0]).round(), {"trainer.loss": "poisson", "data.task": "regression"}),
    "custom module": (Z[:, 0] * 9, {"model": Gated}),
    "calibrated classes": (np.where(Z[:, 0] > 0, "a", "b"), {"trainer.class_weight": [1, 5]}),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_predict(name, tmp_path):
    model = train(tmp_path, X, *CASES[name])
    is_regression, row = model.task.is_regression, X.mean(0)
    module = assert_equals_predict(model, X, is_regression)
    predict, offsets = model.predict if is_regression else model.predict_proba, np.diag(X.std(0))
    differences = (predict(row + 1e-3 * offsets) - predict(row - 1e-3 * offsets)) / 2e-3
    jacobian = torch.func.jacrev(module)(torch.tensor(row)).detach().numpy() * X.std(0)
    np.testing.assert_allclose(jacobian, differences.reshape(3, -1).T, rtol=1e-2, atol=1e-3)
    assert module(torch.tensor(X).float()).dtype == torch.float32


@pytest.mark.filterwarnings("ignore::adaptnet.DataWarning")
def test_table_with_categories_dates_and_missing_values(tmp_path):
    table = pd.DataFrame(
        {
            "color": RNG.choice(["red", "green", "blue", None], 120),
            "size": np.where(Z[:, 1] > 0.5, np.nan, X[:, 2]),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(0, 900, 120), "D"),
            "mass": X[:, 0],
        }
    )
    model = train(tmp_path, table, Z[:, 0] + Z[:, 2])
    table.loc[0, ["color", "mass"]] = "violet", np.nan
    module = assert_equals_predict(model, table)
    assert module.column_names == tuple(table)
    with pytest.raises(adaptnet.UserError, match="read_values"):
        module(torch.tensor(model.encoder.transform(table)))


def test_ensemble_of_folds(tmp_path):
    ensemble = train(tmp_path, X, Z[:, 0], {"data.folds": 3}).sweep.ensemble()
    assert_equals_predict(ensemble, X)
    with pytest.raises(adaptnet.UserError, match="include_scaling=True"):
        ensemble.to_torch()


def test_tune():
    rows, _ = json.loads((STORED / "format2/predictions.json").read_text())["tune"]
    model = adaptnet.load(STORED / "format2/tune")
    assert_equals_predict(model, rows, model.task.is_regression)
