import json

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, linear_model, metrics
from sklearn.preprocessing import scale
from table_samples import create_cars_frame, prepare_frame_dataset

import adaptnet
from adaptnet.inference.linear import fit_logistic, fit_ridge
from adaptnet.inference.linear_baseline import LinearBaseline
from adaptnet.inference.verdict import collect_leakage_warnings

TABLE = ["data=table", "data.path=rows.csv", "data.target=y"]


def make_noise(rows, columns=3):
    values = np.random.default_rng(0).normal(size=(rows, columns))
    return pd.DataFrame(values, columns=list("abcdefgh")[:columns])


def make_weights(x):
    weight = np.random.default_rng(1).uniform(0.2, 3, len(x))
    return weight / weight.mean()


@pytest.mark.parametrize("shape", [(80, 5), (20, 60)])
def test_ridge_matches_sklearn(shape):
    x, y = datasets.make_regression(*shape, n_targets=2, noise=30, random_state=0)
    weight, penalties = make_weights(x), 10.0 ** np.arange(-3, 4.1, 0.5)
    fitted, leave_one_out = fit_ridge(x, y, weight)
    reference = linear_model.RidgeCV(penalties, alpha_per_target=True).fit(x, y, weight)
    np.testing.assert_allclose(fitted(x + 1), reference.predict(x + 1), rtol=1e-6)
    without_first = linear_model.Ridge(reference.alpha_).fit(x[1:], y[1:], weight[1:])
    np.testing.assert_allclose(leave_one_out[:1], without_first.predict(x[:1]), rtol=1e-5)


@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_wine])
def test_logistic_regression_matches_sklearn(load):
    x, y = load(return_X_y=True)
    x, weight = scale(x), make_weights(x)
    expected = linear_model.LogisticRegression(tol=1e-8, max_iter=999).fit(x, y, weight)
    if y.max() == 1:
        logits = np.hstack([0 * x[:, :1], fit_logistic(x, y[:, None], weight)(x)])
    else:
        logits = fit_logistic(x, np.eye(3)[y], weight, softmax=True)(x)
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(probabilities, expected.predict_proba(x), atol=0.02)


def test_linear_baseline_is_invariant_to_scaling():
    sets = [
        prepare_frame_dataset(create_cars_frame(), scaling=scaling)
        for scaling in ("standard", "none")
    ]
    standardized, unscaled = (LinearBaseline(data).predict(data.test.x) for data in sets)
    np.testing.assert_allclose(standardized, unscaled, rtol=0.01)


def test_majority_class_accuracy_does_not_beat_baseline(cli, tmp_path):
    make_noise(1000).assign(y=np.arange(1000) % 50 == 0).to_csv("rows.csv", index=False)
    out = cli("train", *TABLE, "trainer.epochs=1", "optimizer.lr=1e-3", "hydra.run.dir=run").out
    assert "does not beat the constant baseline" in out and "AUC" in out
    constant = json.loads((tmp_path / "run/verdict.json").read_text())["scores"]["constant"]
    assert constant == pytest.approx({"accuracy": 0.98, "log_loss": 0.098, "auc": 0.5}, abs=1e-3)


def test_sweep_verdict_scores_best_job_on_weighted_test_rows(tmp_path, capfd):
    frame = make_noise(600).eval("y = a * b + c").assign(w=lambda rows: 1 + 5 * (rows["a"] > 0))
    settings = {"trainer.epochs": 15, "data.weight": "w"}
    rates = {"optimizer.lr": [1e-6, 1e-2]}
    model = adaptnet.train(frame, target="y", overrides=settings, sweep=rates, folder=tmp_path)
    assert "beats the constant baseline and the linear model" in capfd.readouterr().out
    assert [file.parent.name for file in tmp_path.glob("*/verdict.json")] == ["1"]

    data = prepare_frame_dataset(frame, "y", weight="w")
    train, test = (frame.iloc[split.row_indices] for split in (data.train, data.test))
    linear = linear_model.LinearRegression().fit(train[[*"abc"]], train["y"], train["w"])
    expected = {
        "model": (model.predict(test), 1e-5),
        "constant": (np.full(len(test), np.average(train["y"], weights=train["w"])), 1e-5),
        "linear": (linear.predict(test[[*"abc"]]), 0.02),
    }
    for name, (predicted, tolerance) in expected.items():
        r2 = metrics.r2_score(test["y"], predicted, sample_weight=test["w"])
        assert model.verdict["scores"][name]["r2"] == pytest.approx(r2, abs=tolerance)


def test_verdict_is_updated_after_resume(cli):
    make_noise(200).eval("y = a + b / 2 + c / 99").to_csv("rows.csv", index=False)
    out = cli("train", *TABLE, "trainer.epochs=1", "hydra.run.dir=run").out
    assert "does not beat the linear model" in out
    before = adaptnet.load("run").verdict["scores"]["model"]["rmse"]
    cli("resume", "run", "trainer.epochs=9")
    model = adaptnet.load("run")
    assert before > model.verdict["scores"]["model"]["rmse"]
    assert model.verdict["scores"]["model"]["rmse"] == pytest.approx(
        model.metrics["test"]["rmse"], rel=1e-4
    )


def test_verdict_makes_no_comparison_on_training_rows(cli):
    out = cli("train", "data.val_fraction=0", "data.test_fraction=0", "trainer.epochs=1").out
    assert "No rows were held out" in out and "beat" not in out


def test_verdict_compares_zero_auc_with_baselines(cli):
    rows = make_noise(200, 1).assign(y=lambda frame: frame["a"] > 0)
    rows.to_csv("rows.csv", index=False)
    rows.assign(y=~rows["y"]).to_csv("inverted.csv", index=False)
    settings = ["data.test_path=inverted.csv", "trainer.class_weight=balanced", "model=linear"]
    cli("train", *TABLE, *settings, "optimizer.lr=0.3", "trainer.epochs=5", "hydra.run.dir=run")
    verdict = adaptnet.load("run").verdict
    assert verdict["scores"]["model"]["auc"] == 0 and verdict["beats"]["constant"] == "no"


def test_duplicate_rows_warn_unless_dropped():
    frame = pd.concat([create_cars_frame(100)] * 2).assign(id=range(200))
    assert not collect_leakage_warnings(prepare_frame_dataset(frame))
    (warning,) = collect_leakage_warnings(prepare_frame_dataset(frame, split="random"))
    assert "are duplicates" in warning and "data.drop_duplicates=true" in warning
    data = prepare_frame_dataset(frame, drop_duplicates=True)
    assert sorted(
        np.concatenate([data.train.row_indices, data.val.row_indices, data.test.row_indices])
    ) == [*range(100)]
    assert not collect_leakage_warnings(data)


def test_coincidental_matches_are_not_duplicates():
    assert not collect_leakage_warnings(
        prepare_frame_dataset(make_noise(500).round().eval("y = a + b / 3"), "y")
    )


def test_only_time_order_triggers_leakage_warning():
    walks = make_noise(300).cumsum().eval("y = a + b")
    dated = make_noise(300).assign(y=walks["y"], Date=pd.date_range("2020", periods=300))
    assert collect_leakage_warnings(prepare_frame_dataset(dated, "y"))[0].endswith(
        "data.split=time data.split_column=Date"
    )
    assert collect_leakage_warnings(prepare_frame_dataset(walks, "y"))[0].endswith(
        "add data.split=time"
    )
    assert not collect_leakage_warnings(
        prepare_frame_dataset(dated, "y", split="time", split_column="Date")
    )
    for column in ("Sold", "Price", "KM"):
        assert not collect_leakage_warnings(
            prepare_frame_dataset(create_cars_frame(300).sort_values(column))
        )
