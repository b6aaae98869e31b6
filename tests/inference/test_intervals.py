import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from table_samples import create_cars_frame, train_on_frame

import adaptnet
from adaptnet.errors import UserError
from adaptnet.sklearn import AdaptNetRegressor

QUICK = ["trainer.epochs=4", "model.width=16", "trainer.batch_size=256", "optimizer.lr=0.03"]
TABLE = ["data=table", "data.path=rows.csv", "data.target=y"]


def make_heteroscedastic_rows(row_count, seed=0):
    """The noise of y grows with b, which does not affect its mean. That of z is constant."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-1, 1, (2, row_count))
    y, z = 2 * a + (1.1 + b) * rng.normal(size=row_count), 100 * a + 30 * rng.normal(size=row_count)
    return pd.DataFrame({"a": a, "b": b, "y": y, "z": z})


def is_covered(predictions, rows, target="y"):
    return rows[target].between(predictions[f"{target}_low"], predictions[f"{target}_high"])


@pytest.mark.parametrize(
    "command",
    [
        ["train", "data.val_fraction=0.5"],
        ["train", "data.folds=3"],
        ["tune", "tune.folds=4", "tune.effort=0.1", "tune.recipes=[{}]"],
    ],
    ids=["run", "folds", "tune"],
)
def test_intervals_cover_and_adapt_to_noise(cli, command):
    make_heteroscedastic_rows(3000).to_csv("rows.csv", index=False)
    out = cli(*command, *TABLE[:2], "data.target=[y,z]", *QUICK, "hydra.run.dir=run").out
    assert "constant baseline" in out and "linear model" in out
    new = make_heteroscedastic_rows(3000, seed=1)
    new[["a", "b"]].to_csv("rows.csv", index=False)
    predictions = pd.read_csv(io.StringIO(cli("predict", "run", "rows.csv", "--interval", 0.9).out))
    assert list(predictions) == ["y", "y_low", "y_high", "z", "z_low", "z_high"]
    pd.testing.assert_frame_equal(predictions, adaptnet.load("run").predict(new, interval=0.9))

    terciles = pd.qcut(new["b"], 3, labels=False)
    for target, expected_ratio in (("y", 4), ("z", 1)):
        assert is_covered(predictions, new, target).mean() == pytest.approx(0.9, abs=0.025)
        assert (
            is_covered(predictions, new, target).groupby(terciles).mean().between(0.84, 0.96).all()
        )
        widths = predictions[f"{target}_high"] - predictions[f"{target}_low"]
        widths = widths.groupby(terciles).mean()
        assert widths[2] / widths[0] == pytest.approx(expected_ratio, rel=0.3)


def test_coverage_follows_sample_weights():
    rng = np.random.default_rng(0)
    x, is_low_noise = rng.normal(size=(2000, 1)), rng.random(2000) < 0.5
    y = rng.normal(size=2000) * np.where(is_low_noise, 1, 10)
    estimator = AdaptNetRegressor(depth=0, epochs=1, lr=1e-9, val_fraction=0.5)
    model = estimator.fit(x * 0, y, sample_weight=np.where(is_low_noise, 1, 1e-6)).model_
    predictions = model.predict(x * 0, interval=0.8)
    assert is_covered(predictions, pd.DataFrame({"y": y}))[is_low_noise].mean() == pytest.approx(
        0.8, abs=0.04
    )


def test_nonnegative_target_has_nonnegative_lower_bound():
    rows = make_heteroscedastic_rows(400).assign(y=lambda rows: rows["y"].clip(0))
    model = AdaptNetRegressor(epochs=20).fit(rows[["a", "b"]], rows["y"]).model_
    predictions = model.predict(rows, interval=0.9)
    assert (predictions["y_low"] >= predictions["y"].clip(upper=0)).all()
    assert (predictions["y_low"] == 0).any()


def test_invalid_interval_requests_are_rejected(cli):
    with pytest.raises(UserError, match="for regression"):
        train_on_frame(create_cars_frame(), "Make").predict(create_cars_frame(), interval=0.9)
    with pytest.raises(UserError, match="had none"):
        train_on_frame(create_cars_frame(), data={"val_fraction": 0}).predict(
            create_cars_frame(), interval=0.9
        )
    make_heteroscedastic_rows(60).to_csv("rows.csv", index=False)
    cli("train", *TABLE, *QUICK, "hydra.run.dir=run")
    predict = ["predict", "run", "rows.csv", "--interval"]
    cli(*predict, 0.9)
    assert "at least 19 validation rows, and this model had 9" in cli(*predict, 0.95, status=1).err
    assert "such as 0.9" in cli(*predict, 90, status=1).err


def test_missing_calibration_is_recomputed_from_data(cli):
    make_heteroscedastic_rows(400).to_csv("rows.csv", index=False)
    shutil.copy("rows.csv", "new.csv")
    cli("train", *TABLE, *QUICK, "hydra.run.dir=run")
    predict = ["predict", "run", "new.csv", "--interval", 0.9]
    expected = pd.read_csv(io.StringIO(cli(*predict).out))
    Path("run/intervals.npz").unlink()
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(cli(*predict).out)), expected)
    Path("rows.csv").unlink()
    assert "data cannot be read" in cli(*predict, status=1).err


def test_fold_ensemble_predicts_intervals(tmp_path):
    rows, new = (
        make_heteroscedastic_rows(1500).drop(columns="z"),
        make_heteroscedastic_rows(2000, seed=1),
    )
    overrides = [*QUICK, "data.folds=3"]
    model = adaptnet.train(rows, target="y", overrides=overrides, folder=tmp_path, verbose=False)
    ensemble = model.sweep.ensemble()
    predictions = ensemble.predict(new, interval=0.9)
    np.testing.assert_allclose(predictions["y"], ensemble.predict(new))
    assert is_covered(predictions, new).mean() == pytest.approx(0.9, abs=0.03)
