"""Starting from another run's weights."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from training_helpers import assert_same_run

import adaptnet
from adaptnet import DataWarning, UserError

SMALL = {"model": "mlp", "model.width": 6, "model.depth": 2, "trainer.epochs": 3}
ZERO_LR = {"optimizer.lr": 0}


def create_houses(row_count, seed, shift=0.0):
    rng = np.random.default_rng(seed)
    area, age = rng.normal(80 + shift, 20, row_count), rng.uniform(0, 50, row_count)
    town = rng.choice(["Avon", "Bath", "Crewe"], row_count)
    price = 3 * area - age + 40 * (town == "Bath") + 200
    garden = rng.choice(["no", "yes"], row_count)
    return pd.DataFrame({"area": area, "town": town, "age": age, "garden": garden, "price": price})


def train_model(directory, rows, settings, target="price"):
    return adaptnet.train(rows, target=target, overrides=settings, folder=directory, verbose=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.bins": 4, "model.norm": "layer", "model.residual": True},
        {"trainer.loss": "poisson", "trainer.backend": "torch"},
    ],
)
def test_initial_predictions_match_pretrained_model(tmp_path, settings):
    source = train_model(tmp_path / "a", create_houses(90, 0), SMALL | settings)
    # Other rows and another order, with a new column, a new spelling and without some levels.
    rows = create_houses(120, 1, shift=25).query("town != 'Avon'").iloc[:, ::-1]
    rows = rows.assign(floor=np.arange(len(rows)) % 7, town=rows.town.str.upper(), garden="yes")
    changes = {"model.init_from": tmp_path / "a", "model.dropout": 0.1}
    model = train_model(tmp_path / "b", rows, SMALL | settings | ZERO_LR | changes)

    np.testing.assert_allclose(model.predict(rows), source.predict(rows), rtol=1e-6)

    assert abs(model.task.get_baseline_prediction()[0] - rows.price.mean()) < 15
    assert model.verdict["scores"]["model"]["rmse"] == pytest.approx(
        model.metrics["test"]["rmse"], rel=1e-4
    )


def test_new_outputs_reinitialize_head_and_keep_frozen_layers(tmp_path):
    settings = SMALL | {"model.norm": "batch", "optimizer.ema": 0.5}
    source = train_model(tmp_path / "a", create_houses(90, 0), settings)
    rows = create_houses(90, 1).assign(band=lambda rows: pd.qcut(rows.pop("price"), 3, list("lmh")))
    settings |= {"model.init_from": tmp_path / "a", "model.freeze": 1}
    with pytest.warns(DataWarning, match="last layer is reinitialized"):
        model = train_model(tmp_path / "b", rows, settings, target="band")

    before, after = source.to_torch(), model.to_torch()
    torch.testing.assert_close(after[:2].state_dict(), before[:2].state_dict(), rtol=0, atol=0)
    assert not torch.equal(after[3].weight, before[3].weight)
    assert after[-1].out_features == 3


class Net(nn.Sequential):
    def __init__(self, n_in, n_out, hidden=5):
        super().__init__(nn.Linear(n_in, hidden), nn.Tanh(), nn.Linear(hidden, n_out))


def test_custom_module_is_matched_by_tensor_names(tmp_path):
    rows, settings = create_houses(60, 0), {"model": Net, "trainer.epochs": 2}
    source = train_model(tmp_path / "a", rows, settings)
    settings |= ZERO_LR | {"model.init_from": tmp_path / "a", "seed": 1}
    model = train_model(tmp_path / "b", create_houses(60, 1), settings)
    np.testing.assert_allclose(model.predict(rows), source.predict(rows), rtol=1e-6)

    other = train_model(tmp_path / "c", rows.rename(columns={"price": "rent"}), settings, "rent")
    assert torch.equal(other.to_torch()[0].weight, source.to_torch()[0].weight)
    assert not torch.equal(other.to_torch()[2].weight, source.to_torch()[2].weight)
    with pytest.raises(UserError, match=r"0\.weight is of shape \(5, 6\)"):
        train_model(tmp_path / "d", rows, settings | {"model.hidden": 7})


BASE = ["data.rows=100", "model.width=5", "trainer.keep=last"]


def test_sweep_resumes_after_pretrained_run_is_deleted(cli, tmp_path, monkeypatch):
    cli("train", "-m", *BASE, "trainer.epochs=2", "seed=0,1", "hydra.sweep.dir=source")
    command = [*BASE, "model.init_from=source", "data.seed=1"]
    cli("train", "-m", *command, "trainer.epochs=4", "seed=0,1,2", "hydra.sweep.dir=whole")
    cli("train", "-m", *command, "trainer.epochs=2", "seed=0,1", "hydra.sweep.dir=part")
    stored = json.loads((tmp_path / "part/0/run.json").read_text())
    assert stored["init_from"]["folder"] == str(tmp_path / "source")

    shutil.rmtree("source")
    monkeypatch.chdir("part")
    cli("resume", ".", "seed=2")
    cli("resume", ".", "trainer.epochs=4")
    for job in "02":
        assert_same_run(tmp_path / "part" / job, tmp_path / "whole" / job)
    model = adaptnet.load("2")
    assert model.load_dataset().encoder.to_json() == model.encoder.to_json()


def test_mismatches_raise_and_split_leakage_warns(cli, tmp_path):
    short = [*BASE, "trainer.epochs=1"]
    cli("train", *short, "model.activation=tanh", "hydra.run.dir=a")
    command = ["train", *short, "model.activation=tanh", "model.init_from=a"]
    for arguments, message in [
        (["model.width=8", "model.activation=relu"], "set model.width=5 model.activation=tanh"),
        (["model.init_from=nowhere"], "is not a run's folder"),
        (["data=moons"], "this data lacks or leaves out: x"),
        (["model.init=he"], "model.init would have no effect"),
        (["data.scaling=robust"], "data.scaling would have no effect"),
    ]:
        assert message in cli(*command, *arguments, "hydra.run.dir=b", status=1).err
        assert not list(tmp_path.glob("b/*"))
    assert "cannot take model.init_from" in cli("tune", "model.init_from=a", status=1).err

    assert "may be optimistic" not in cli(*command, "hydra.run.dir=same").out
    assert "may be optimistic" in cli(*command, "data.split_seed=1", "hydra.run.dir=other").out
    # Its split is that of its source, but not that of the run before.
    assert "may be optimistic" in cli(*command, "data.split_seed=1", "model.init_from=other").out


def test_changed_data_file_warns(tmp_path):
    file, rows = tmp_path / "houses.csv", create_houses(80, 0)
    rows[:60].to_csv(file, index=False)
    train_model(tmp_path / "a", file, SMALL)
    rows.to_csv(file, index=False)
    with pytest.warns(DataWarning, match="houses.csv with other rows"):
        train_model(tmp_path / "b", file, SMALL | {"model.init_from": tmp_path / "a"})


def test_tune_is_rejected_as_pretrained_run(cli, request):
    tune = request.config.rootpath / "tests/stored/format2/tune"
    assert "is a tune" in cli("train", f"model.init_from={tune}", status=1).err
