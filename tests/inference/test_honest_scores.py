"""The scores shown for patients, copies and countries agree with those on new rows."""

import numpy as np
import pandas as pd
import pytest
from entity_samples import create_countries_frame, create_oversampled_frame, create_patients_frame
from sklearn.metrics import root_mean_squared_error

import adaptnet
from adaptnet.inference.verdict import _run_z_test

TABLE = ["data=table", "data.path=rows.csv", "data.target=y"]
SMALL_TUNE = {"tune.effort": 0.1, "tune.folds": 3}


def test_patients_with_random_labels_score_at_chance(cli):
    create_patients_frame().to_csv("rows.csv", index=False)
    printed = cli("train", *TABLE, "trainer.epochs=60", "hydra.run.dir=run").out
    assert "same 'patient_id'" in printed and " beats " not in printed
    assert adaptnet.load("run").metrics["test"]["accuracy"] < 0.7
    cli("train", *TABLE, "trainer.epochs=60", "data.split=random", "hydra.run.dir=random")
    assert adaptnet.load("random").metrics["test"]["accuracy"] > 0.95


def test_oversampled_arrays_score_at_chance_in_every_fold(tmp_path):
    frame, settings = create_oversampled_frame(), {"data.folds": 3, "data.test_fraction": 0}
    x, y = frame.drop(columns="y").to_numpy(), frame["y"].to_numpy()
    model = adaptnet.train(x, y, overrides=settings | {"trainer.epochs": 60}, folder=tmp_path)
    assert model.verdict["scores"]["model"]["auc"] == pytest.approx(0.5, abs=0.12)


def test_tune_validates_on_new_patients(tmp_path):
    model = adaptnet.tune(
        create_patients_frame(), target="y", overrides=SMALL_TUNE, folder=tmp_path
    )
    assert model.metrics["val"]["accuracy"] < 0.7
    assert "patient_id" not in [item.name for item in model.encoder.inputs]


@pytest.mark.parametrize(
    ("fit", "overrides"), [(adaptnet.train, {"trainer.epochs": 60}), (adaptnet.tune, SMALL_TUNE)]
)
def test_countries_are_scored_as_known_and_as_new(tmp_path, capfd, fit, overrides):
    frame = create_countries_frame(360, 12)
    is_known, is_early = frame.index < 12 * 90, frame["Year"] != 2005
    with pytest.warns(adaptnet.DataWarning) as warnings:
        model = fit(frame[is_known & is_early], target="y", overrides=overrides, folder=tmp_path)
    assert any("known values of 'Country'" in str(warning.message) for warning in warnings)
    assert "new 'Country' values" in capfd.readouterr().out
    pairs = (model.verdict, is_known & ~is_early), (model.verdict["new_entities"], ~is_known)
    for verdict, rows in pairs:
        actual = root_mean_squared_error(frame["y"][rows], model.predict(frame[rows]))
        assert verdict["scores"]["model"]["rmse"] == pytest.approx(actual, rel=0.3)


def test_determining_column_replaces_the_praise(cli):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 300)
    columns = {"tenure": rng.normal(size=300), "reason": np.where(y, "price", ""), "y": y}
    pd.DataFrame(columns).to_csv("rows.csv", index=False)
    printed = cli("train", *TABLE, "trainer.epochs=20", "hydra.run.dir=run").out
    assert "data.ignore=reason" in printed and " beats " not in printed
    printed = cli("train", *TABLE, "trainer.epochs=2", "data.ignore=reason", "hydra.run.dir=b").out
    assert "alone determines" not in printed


def test_repeating_a_row_within_its_group_adds_no_significance():
    gains = np.random.default_rng(0).normal(size=20)
    repeated = (gains - gains.mean() + 0.2).repeat(10)
    assert _run_z_test(repeated, None, np.arange(200)) == "yes"
    assert _run_z_test(repeated, None, np.arange(200) // 10) == "unclear"
