import numpy as np
import own_parts
import pandas as pd
import pytest
import torch
from sklearn.metrics import root_mean_squared_error
from torch import nn

import adaptnet
from adaptnet.inference import forward
from adaptnet.storage.sweep_manifest import Sweep

QUICK = {"tune.folds": 3, "tune.effort": 0.2, "trainer.epochs": 30}


class GatedNetwork(nn.Module):
    """Its children are not in call order, and its last operation is not a linear layer."""

    def __init__(self, n_in, n_out, hidden):
        super().__init__()
        self.head, self.gate = nn.Linear(hidden, n_out), nn.Linear(n_in, 2 * hidden)

    def forward(self, x):
        return 2 * self.head(nn.functional.glu(self.gate(x)))


def create_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(50, 9, (row_count, 2))
    return x, 1000 + (x[:, 0] - 50) * (x[:, 1] - 50) + rng.normal(0, 5, row_count)


def run_tune(overrides, **arguments):
    overrides = QUICK | overrides
    return adaptnet.tune(
        *create_rows(400), overrides=overrides, folder="tune", verbose=False, **arguments
    )


def predict_with_members(model, x):
    members = model.metrics["members"].items()
    return sum(w * adaptnet.load(f"tune/{name}", trust=True).predict(x) for name, w in members)


def test_tuned_custom_module_predicts_weighted_mean_of_members_compiled(cli, monkeypatch):
    model = run_tune({"model.hidden": 16}, model=GatedNetwork)
    x, y = create_rows(200, seed=1)
    expected = predict_with_members(model, x)
    assert root_mean_squared_error(y, expected) < 0.4 * y.std()
    np.testing.assert_allclose(model.predict(x), expected, rtol=1e-5)
    jobs = Sweep.from_directory(model.folder / "search").jobs
    assert {job.config.model.arguments["hidden"] for job in jobs} == {16}
    assert len({job.config.optimizer.lr for job in jobs}) > 1
    assert "linear" not in model.metrics["members"]

    monkeypatch.setattr(forward, "_MIN_COMPILED_ROW_COUNT", 0)
    monkeypatch.setattr(forward, "_MIN_COMPILED_MULTIPLICATIONS", 0)
    np.testing.assert_allclose(model.predict(x), expected, rtol=1e-5)
    assert model.forward_pass._compiled

    with pytest.raises(adaptnet.UserError, match="--trust"):
        adaptnet.load("tune").predict(x)
    with pytest.raises(adaptnet.UserError, match="--trust"):
        (model.folder / "metrics.json").unlink()
        adaptnet.resume("tune")


def test_recipes_mix_custom_modules_and_built_in_networks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes = [
        {"model._target_": GatedNetwork, "model.hidden": 8},
        {"model._target_": own_parts.Unregistered},
        {"model.width": 8, "model.bins": 4},
    ]
    # This effort adds crossovers of the recipes.
    model = run_tune({"tune.recipes": recipes, "tune.effort": 2, "trainer.epochs": 3})
    configs = [job.config.model for job in Sweep.from_directory(model.folder / "search").jobs]
    assert {(config._target_ or "").rpartition(".")[2]: config.arguments for config in configs} == {
        "GatedNetwork": {"hidden": 8},
        "Unregistered": {},
        "": {},
    }
    x, _ = create_rows(20, seed=1)
    np.testing.assert_allclose(model.predict(x), predict_with_members(model, x), rtol=1e-5)


def test_command_tunes_eager_classifier_within_time_budget(cli):
    x, y = create_rows(120)
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y > 1000}).to_csv("rows.csv", index=False)
    data = ["data=table", "data.path=rows.csv", "data.target=y"]
    search = ["tune.seconds=0.5", "tune.folds=3", "trainer.epochs=2", "hydra.run.dir=tune"]
    cli("tune", *data, "+model._target_=own_parts.Branching", *search)
    model = adaptnet.load("tune", trust=True)
    assert "target" not in model.metrics
    assert model.to_torch()(torch.zeros(4, 2)).shape == (4, 1)
    cli("inspect", "tune", "--trust")


def test_module_recipes_without_custom_module_are_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(adaptnet.UserError, match=r"tune\.module_recipes would have no effect"):
        run_tune({"tune.module_recipes": [{"optimizer.lr": 0.1}]})
