"""Saved networks that are made of custom code."""

import json
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import adaptnet
from adaptnet import UserError, custom_code
from adaptnet.inference.export import export_model
from adaptnet.sklearn import AdaptNetRegressor
from adaptnet.sweeps.ranking import read_results

CODE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, n_in, n_out, hidden=6):
        super().__init__()
        self.mixing = torch.eye(n_in, dtype=torch.float32).flip(0)  # No cast reaches this.
        self.enter, self.norm = nn.Linear(n_in, hidden), nn.BatchNorm1d(hidden)
        self.members = nn.ModuleList([nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)])
        self.members[1].weight = self.members[0].weight
        self.drop, self.leave = nn.Dropout(0.2), nn.Linear(hidden, n_out)

    def forward(self, x):
        h = self.norm(self.enter(x @ self.mixing))
        for layer in self.members:
            h = h + self.drop(layer(h).tanh())
        return self.leave(h)

class Branching(nn.Linear):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)

    def forward(self, x):
        if x.max() > 1e6:
            raise ValueError("far too large")
        return super().forward(x if x.mean() > 0 else -x)

class Slopes(nn.PReLU):
    def __init__(self):
        super().__init__(5)

def quartic(output, target):
    return (output - target) ** 4

def worst(prediction, target):
    return (prediction - target).abs().max()

def undefined(prediction, target):
    return prediction.sum() * float("nan")
"""
X = np.random.default_rng(0).normal([10, -3], [4, 0.5], (120, 2))
ROWS = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": 50 + X[:, 0] * X[:, 1]})


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Return a function that trains into `run`, beside `mine.py` and `rows.csv`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    ROWS.to_csv("rows.csv", index=False)

    def train(settings, **options):
        settings = {"trainer.epochs": 3, **settings}
        return adaptnet.train(
            "rows.csv", target="y", overrides=settings, folder="run", verbose=False, **options
        )

    yield train
    sys.modules.pop("mine", None)


def locate_custom(name):
    return custom_code.locate(f"mine.{name}", "the test")


def list_figures(directory):
    return {path.stem for path in (directory / "figures").glob("*.png")}


def test_custom_module_matches_pytorch_and_requires_trust(train, cli):
    encoder = train({}, model=locate_custom("Net")).encoder
    plain = locate_custom("Net")(2, 1).eval()
    plain.load_state_dict(torch.load("run/checkpoints/best.pt")["state_dict"])
    encoded = torch.tensor((X - encoder.center) / encoder.scale, dtype=torch.float32)
    expected = plain(encoded).detach().numpy()[:, 0] * encoder.target_scale + encoder.target_center

    del sys.modules["mine"]
    for command in (["predict", "rows.csv"], ["evaluate", "rows.csv"], ["export"], ["inspect"]):
        error = cli(command[0], "run", *command[1:], status=1).err
        assert "mine.Net" in error and "--trust" in error
    with pytest.raises(UserError, match="trust=True"):
        adaptnet.load("run")
    assert "mine" not in sys.modules

    cli("predict", "run", "rows.csv", "-o", "out.csv", "--trust")
    np.testing.assert_allclose(pd.read_csv("out.csv")["y"], expected, rtol=1e-5)
    report = json.loads(cli("evaluate", "run", "rows.csv", "--json", "--trust").out)
    mae = np.abs(expected - ROWS["y"]).mean()
    assert report["targets"]["y"]["model"]["mae"] == pytest.approx(mae, rel=1e-5)


def test_training_only_code_needs_no_trust(train, cli, tmp_path):
    settings = {"trainer.loss": "mine.quartic", "trainer.metrics": ["mine.worst", "mine.undefined"]}
    train(settings, sweep={"seed": [0, 1]})
    del sys.modules["mine"]
    cli("predict", "run", "rows.csv")
    results = pd.read_csv("run/results.csv")
    assert (results["val.worst"] > results["val.rmse"]).all()
    assert results["val.undefined"].isna().all()
    means = read_results("run").compute_mean_val_scores()
    assert means["worst"] == pytest.approx(results["val.worst"].mean())
    assert means["undefined"] is None
    assert "mine" not in sys.modules


def test_sweep_report_imports_no_custom_module(train, tmp_path):
    train({}, model=locate_custom("Net"), sweep={"seed": [0, 1]})
    del sys.modules["mine"]
    adaptnet.inspect("run")
    assert list_figures(tmp_path / "run") == {"sweep_metric", "sweep_curves"}
    assert "mine" not in sys.modules


def test_custom_module_report_omits_only_layer_figures(train, tmp_path):
    train({"trainer.metrics": ["mine.worst"], "trainer.snapshots": 3}, model=locate_custom("Net"))
    page = adaptnet.inspect("run", trust=True).read_text("utf-8")
    assert list_figures(tmp_path / "run") == {"surface", "loss", "predictions", "importance"}
    assert "members.0.weight" in page and "test worst" in page and "averages" not in page
    assert "validation worst" in (tmp_path / "run/figures/loss.svg").read_text("utf-8")


def test_parametric_activation_gets_unit_figures(train, tmp_path):
    train({"data.features": ["a"], "model.width": 5, "model.activation": "mine.Slopes"})
    adaptnet.inspect("run", trust=True)
    assert {"fit", "units", "network", "health"} <= list_figures(tmp_path / "run")


def test_exports_run_without_custom_code(train, run_onnx, tmp_path):
    model = train({}, model=locate_custom("Net"))
    for suffix in ("onnx", "pt2"):
        export_model(model, tmp_path / f"model.{suffix}")
    x = X[:7].astype(np.float32)
    expected = model.predict(x)
    (tmp_path / "mine.py").unlink()
    del sys.modules["mine"]
    outputs = [torch.export.load("model.pt2").module()(torch.from_numpy(x)).detach()]
    outputs += run_onnx(tmp_path / "model.onnx", x)
    for output in outputs:
        np.testing.assert_allclose(np.ravel(output), expected, rtol=1e-5)


def test_data_dependent_branch_fails_export_and_error_shows_custom_frame(train, tmp_path):
    model = train({}, model=locate_custom("Branching"))
    for name in ("model.onnx", "model.pt2"):
        with pytest.raises(UserError, match=r"torch\.where"):
            export_model(model, tmp_path / name)
        assert not list(tmp_path.glob(f"{name}*"))
    with pytest.raises(UserError, match=r'(?s)mine.py", line \d+, in forward.*far too large'):
        model.predict([[1e9, 0]])


def test_tune_reports_custom_metrics_and_requires_trust_for_members(train):
    recipe = {"model.activation": "mine.Slopes", "model.width": 5, "model.depth": 1}
    settings = {"tune.recipes": [recipe], "tune.folds": 3, "trainer.epochs": 2}
    settings |= {"trainer.metrics": ["mine.worst", "mine.undefined"]}
    model = adaptnet.tune("rows.csv", target="y", overrides=settings, folder="run", verbose=False)
    errors = np.abs(model.predict(ROWS) - ROWS["y"])
    assert model.metrics["train"]["worst"] == pytest.approx(errors.max(), rel=1e-4)
    assert model.metrics["val"]["undefined"] is None and not model.config.model.custom_code_paths
    with pytest.raises(UserError, match=r"mine\.Slopes"):
        adaptnet.load("run")


def test_estimator_accepts_callables_and_pickles():
    settings = {"width": 8, "epochs": 3, "dtype": "float64"}
    built_in = AdaptNetRegressor(**settings, loss="l1").fit(X, ROWS["y"])
    fitted = AdaptNetRegressor(**settings, activation=torch.nn.ReLU, loss=absolute_error)
    predicted = fitted.fit(X, ROWS["y"]).predict(X)
    np.testing.assert_allclose(predicted, built_in.predict(X), rtol=1e-8)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), predicted)


def absolute_error(output, target):
    return (output - target).abs()
