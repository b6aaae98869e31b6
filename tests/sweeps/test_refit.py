"""`trainer.refit`: the scores come from held-out rows, and predictions from a refit on all rows."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import adaptnet

TIME_SPLIT = ["data=table", "data.path=days.csv", "data.target=y", "data.split=time"]


@pytest.fixture
def days(tmp_path):
    """The level of the target jumps in the last 15% of the rows, which are the test rows."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(200), "x": rng.normal(size=200)})
    frame["y"] = frame["x"] + 10 * (frame["day"] >= 170) + rng.normal(0, 0.1, 200)
    frame.to_csv(tmp_path / "days.csv", index=False)
    return frame


def test_time_split_scores_the_latest_rows_and_serves_a_refit(cli, tmp_path, days):
    printed = cli("train", *TIME_SPLIT, "model=linear", "optimizer=lstsq", "hydra.run.dir=run").out
    assert "Predictions come from run/refit" in printed
    model, x = adaptnet.load("run"), days[["day", "x"]]
    expected = LinearRegression().fit(x, days["y"]).predict(x)
    np.testing.assert_allclose(model.predict(days), expected, atol=1e-6)
    errors = LinearRegression().fit(x[:140], days["y"][:140]).predict(x[170:]) - days["y"][170:]
    stored = json.loads((tmp_path / "run/verdict.json").read_text())
    for scores in (
        model.metrics["test"],
        model.verdict["scores"]["model"],
        stored["scores"]["model"],
    ):
        assert scores["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert len(model.predict(days, interval=0.9)) == 200


@pytest.mark.parametrize(
    ("overrides", "row_count"),
    [
        ({"trainer.refit": False}, 140),
        ({"trainer.refit": "without_test"}, 170),
        ({"trainer.track": ["test"], "trainer.monitor": "mae"}, 200),
        ({"data.split": "auto"}, 140),
        ({"data.split": "auto", "trainer.refit": True}, 200),
        ({"data.split": "auto", "trainer.refit": True, "data.folds": 3}, 200),
    ],
)
def test_refit_option_selects_the_served_rows(tmp_path, days, overrides, row_count):
    settings = {"data.split": "time", "trainer.epochs": 2, **overrides}
    model = adaptnet.train(
        tmp_path / "days.csv", target="y", overrides=settings, folder=tmp_path / "run"
    )
    assert len(model.load_dataset().train) == row_count
    assert model.verdict["split"] == "test" and model.verdict["rows"] == 30


def test_resume_retrains_the_refit_as_an_uninterrupted_run_would(cli, tmp_path, days):
    run = ["train", *TIME_SPLIT, "trainer.keep=last"]
    cli(*run, "trainer.epochs=6", "hydra.run.dir=whole")
    cli(*run, "trainer.epochs=3", "hydra.run.dir=run")
    cli("resume", adaptnet.load("run").folder, "trainer.epochs=6")
    expected = adaptnet.load("whole").predict(days)
    np.testing.assert_array_equal(adaptnet.load("run").predict(days), expected)
    (tmp_path / "run/refit/metrics.json").unlink()
    assert adaptnet.load("run").folder.name == "run"
    cli("resume", "run")
    np.testing.assert_array_equal(adaptnet.load("run").predict(days), expected)


def test_run_of_an_earlier_version_gets_no_refit(cli, tmp_path, days):
    cli("train", *TIME_SPLIT, "trainer.refit=false", "trainer.epochs=2", "hydra.run.dir=run")
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    del record["settings"]["trainer"]["refit"]
    path.write_text(json.dumps(record))
    cli("resume", "run", "trainer.epochs=3")
    assert not (tmp_path / "run/refit").exists()


def test_tune_scores_its_test_rows_and_then_trains_on_them(cli, days):
    options = ["data.test_fraction=0.15", "tune.effort=0.1", "tune.folds=3"]
    printed = cli("tune", *TIME_SPLIT, *options, "hydra.run.dir=tune").out
    assert "Predictions come from tune/refit/ensemble" in printed
    model = adaptnet.load("tune")
    assert len(model.load_dataset().train) == 200
    assert model.metrics["test"]["rmse"] == pytest.approx(10, abs=1)
    assert model.verdict["scores"]["model"]["rmse"] == pytest.approx(10, abs=1)
    assert model.evaluate(days[170:])["targets"]["y"]["model"]["rmse"] < 7
