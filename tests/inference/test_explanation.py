"""`predict --explain`, and the most important columns of the verdict."""

import io
import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit
from sklearn.linear_model import LinearRegression
from table_samples import create_cars_frame, train_on_frame
from torch import nn

import adaptnet

QUICK = {"trainer.epochs": 8, "optimizer.lr": 0.02, "model.width": 16}
STORED = Path(__file__).parents[1] / "stored"
pytestmark = pytest.mark.filterwarnings("ignore::adaptnet.DataWarning")


def create_rows(column_count, row_count=600, seed=0):
    x = np.random.default_rng(seed).normal(size=(row_count, column_count))
    return pd.DataFrame(x).add_prefix("x").eval("y = 3 * x2 + x0 * x1 + x1")


def get_contributions(table, prefix=""):
    return table.filter(regex=f"^{prefix}contribution_").to_numpy()


def assert_adds_up(table, column, prefix="", tolerance=1e-9):
    total = table[f"{prefix}baseline"] + get_contributions(table, prefix).sum(axis=1)
    np.testing.assert_allclose(total, table[column], rtol=tolerance, atol=tolerance)


class Thresholded(nn.Linear):
    """Its third input acts only through a comparison."""

    def __init__(self, n_in, n_out):
        super().__init__(2, n_out)

    def forward(self, x):
        return super().forward(x[:, :2]) + 2 * (x[:, 2:3] > 0)


@pytest.mark.parametrize("column_count", [3, 12, 40])
@pytest.mark.parametrize("scaling", ["standard", "robust", "none"])
def test_linear_contributions_are_exact(column_count, scaling):
    rows = create_rows(column_count) * 3 + 5
    rows["kind"] = np.array([*"abc"])[(rows["y"] // 1 % 3).astype(int)]
    data = {"val_fraction": 0, "test_fraction": 0, "scaling": scaling}
    model = train_on_frame(
        rows, "y", data=data, model={"name": "linear", "depth": 0}, optimizer={"name": "lstsq"}
    )
    x = pd.get_dummies(rows.drop(columns="y"), dtype=float)
    terms = ((x - x.mean()) * LinearRegression().fit(x, rows["y"]).coef_).to_numpy()
    table = model.predict(rows, explain=True)
    expected = np.column_stack([terms[:, :-3], terms[:, -3:].sum(axis=1)])
    np.testing.assert_allclose(get_contributions(table), expected, atol=1e-8)
    np.testing.assert_allclose(table["baseline"], rows["y"].mean())


@pytest.mark.parametrize("column_count", [3, 40])
def test_logistic_contributions_are_proportional_to_its_terms(column_count):
    rows = create_rows(column_count).eval("y = y > 0")
    model = train_on_frame(rows, "y", model={"name": "linear", "depth": 0})
    table = model.predict(rows, explain=True, positive_class=False)
    terms = model.encoder.transform(rows) * -model.to_torch()[0].weight.detach().numpy()
    probability, baseline = table["p_False"], table["baseline"]
    factors = ((probability - baseline) / (logit(probability) - logit(baseline))).to_numpy()
    np.testing.assert_allclose(get_contributions(table), terms * factors[:, None], atol=1e-9)


def test_few_columns_get_exact_shapley_values():
    rows = create_rows(4)
    model, x = train_on_frame(rows, "y"), rows.to_numpy()[:20, :4]
    expected = np.zeros_like(x)
    for mask in map(np.array, itertools.product([False, True], repeat=4)):
        for column in np.flatnonzero(~mask):
            masks = mask, mask | (np.arange(4) == column)
            before, after = (model.predict(np.where(m, x, model.encoder.center)) for m in masks)
            expected[:, column] += (after - before) / (4 * math.comb(3, mask.sum()))
    np.testing.assert_allclose(
        get_contributions(model.predict(x, explain=True)), expected, atol=1e-9
    )


def test_many_columns_approximate_integrated_gradients():
    rows = create_rows(30)
    model = train_on_frame(rows, "y", model={"width": 64, "activation": "tanh"})
    x = torch.from_numpy(model.encoder.transform(rows[:20]))
    points = ((torch.arange(500.0)[:, None, None] + 0.5) / 500 * x).requires_grad_()
    model.to_torch().double()(points).sum().backward()
    expected = (points.grad.mean(0) * x).numpy() * model.encoder.target_scale
    with torch.inference_mode():
        actual = get_contributions(model.predict(rows[:20], explain=True))
    assert np.abs(actual - expected).sum() < 0.02 * np.abs(expected).sum()
    alone = get_contributions(model.predict(rows[7:8], explain=True))
    np.testing.assert_allclose(alone, actual[7:8], atol=1e-5)


@pytest.mark.parametrize("column_count", [3, 30])
@pytest.mark.parametrize("kind", ["poisson", "bounded", "classes", "targets", "tune", "seeds"])
def test_contributions_add_up_to_the_prediction(tmp_path, kind, column_count):
    rows, overrides, fit, arguments = create_rows(column_count), dict(QUICK), adaptnet.train, {}
    if kind in ("poisson", "bounded"):
        rows["y"], overrides["trainer.loss"] = rows["y"].clip(0), kind.replace("bounded", "mse")
    elif kind == "classes":
        rows["y"], overrides["trainer.loss"] = pd.qcut(rows["y"], 3, [*"abc"]), "mse"
    elif kind == "tune":
        overrides |= {"tune.effort": 0.1, "tune.folds": 3, "tune.recipes": [{"model": {"bins": 8}}]}
        fit = adaptnet.tune
    elif kind == "seeds":
        arguments["sweep"] = {"seed": [0, 1]}
    rows = rows.eval("z = x0 - x2") if kind == "targets" else rows
    target = ["y", "z"] if kind == "targets" else "y"
    model = fit(
        rows, target=target, overrides=overrides, folder=tmp_path, verbose=False, **arguments
    )
    model = model.sweep.ensemble() if kind == "seeds" else model
    new = create_rows(column_count, 50, seed=1)
    new.loc[0, "x0"], new.loc[1, "x1"] = np.nan, 1e4
    table = model.predict(new, explain=True)
    table["largest"] = table.filter(regex="^p_").max(axis=1)
    prefix = "y_" if kind == "targets" else ""
    assert_adds_up(table, "largest" if kind == "classes" else "y", prefix)
    assert np.abs(get_contributions(table[2:], prefix)).mean(axis=0).argmax() == 2
    assert next(iter((model.members[0] if kind == "seeds" else model).verdict["importance"])) in (
        ("x2", "x0") if kind == "targets" else ("x2",)
    )


def test_column_without_a_gradient_is_found(tmp_path):
    rows, settings = create_rows(30), {"folder": tmp_path, "verbose": False}
    model = adaptnet.train(
        rows, target="y", model=Thresholded, overrides={"trainer.epochs": 2}, **settings
    )
    table = model.predict(rows[:40], explain=True)
    assert_adds_up(table, "y", tolerance=1e-5)
    step = 2 * model.encoder.target_scale * (model.encoder.transform(rows[:40])[:, 2] > 0)
    np.testing.assert_allclose(table["contribution_x2"], step, atol=1e-5)
    np.testing.assert_allclose(get_contributions(table)[:, 3:], 0, atol=1e-5)
    assert next(iter(model.verdict["importance"])) == "x2"


def test_command_explains_by_source_column(cli):
    rows = create_cars_frame(400).assign(Balance=lambda f: f["Balance"].where(f.index % 9 > 0))
    rows.to_csv("rows.csv", index=False)
    table = ["data=table", "data.path=rows.csv", "data.target=Price", "hydra.run.dir=run"]
    out = cli("train", *table, "trainer.epochs=40").out
    assert "Most important columns (mean change of a prediction when shuffled): KM (" in out
    importance = adaptnet.load("run").verdict["importance"]
    assert importance["KM"] == pytest.approx(0.1 * 200_000 / 3, rel=0.2)  # a uniform column
    outcome = cli("predict", "run", "rows.csv", "--explain", "--keep", "Make")
    assert "training mean" in outcome.err
    table = pd.read_csv(io.StringIO(outcome.out))
    contributions = [f"contribution_{name}" for name in rows.columns[:-1]]
    assert list(table) == ["Make", "Price", "baseline", *contributions]
    assert_adds_up(table, "Price")
    pd.testing.assert_frame_equal(
        table, adaptnet.load("run").predict(rows, keep="Make", explain=True)
    )
    rows[:0].to_csv("empty.csv", index=False)
    assert len(cli("predict", "run", "empty.csv", "--explain", "--notes").out.splitlines()) == 1


@pytest.mark.parametrize(
    "directory", ["format1/run", "format1/tune", "format2/run", "format2/tune"]
)
def test_stored_runs_are_explained(directory):
    model = adaptnet.load(STORED / directory)
    table = model.predict(np.full((1, len(model.encoder.inputs)), 0.3), explain=True)
    assert_adds_up(table, table.columns[0])
