from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.datasets import make_moons
from sklearn.linear_model import LinearRegression
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss
from training_helpers import read_metrics, read_results

import adaptnet
from adaptnet.data import create_memory_source
from adaptnet.sklearn import AdaptNetClassifier
from adaptnet.storage.job import Job
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.tuning.ensemble_builder import EnsembleBuilder
from adaptnet.tuning.ensemble_selection import EnsembleSelector, compute_out_of_fold_outputs

QUICK = ["tune.folds=4", "tune.effort=0.3", "model.width=16", "trainer.epochs=40"]


def make_table(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(50, 9, rows), "b": rng.uniform(size=rows)})
    frame["kind"] = rng.choice(["p", "q", "r"], rows)
    frame["y"] = 100 + 5 * (frame.a > 52) + 3 * np.sin(7 * frame.b) * (frame.kind == "q")
    frame["band"] = pd.cut(frame.y + rng.normal(size=rows), [0, 101, 104, 999], labels=list("LMH"))
    return frame


@pytest.mark.parametrize("target", ["y", "band"])
def test_every_command_accepts_tune_directory(cli, run_onnx, tmp_path, target):
    train, test = make_table(600, 0), make_table(300, 1)
    test = test[test.a.between(35, 65) & test.b.between(0.05, 0.95)]  # well inside the range
    train.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    data = [
        "data=table",
        "data.path=train.csv",
        "data.test_path=test.csv",
        "data.features=[a,b,kind]",
    ]
    cli("tune", *data, f"data.target={target}", *QUICK, "hydra.run.dir=tune")
    reported, model = read_metrics(tmp_path / "tune"), adaptnet.load("tune")
    assert sum(reported["members"].values()) == pytest.approx(1)
    members = [
        (adaptnet.load(f"tune/{name}"), weight) for name, weight in reported["members"].items()
    ]

    cli("predict", "tune", "test.csv", "-o", "out.csv")
    written = pd.read_csv("out.csv")
    if target == "y":
        mean = sum(weight * member.predict(test) for member, weight in members)[:, None]
        expected = train.y.mean() + (mean - train.y.mean()) / reported["temperature"]
        rmse = metrics.root_mean_squared_error(test.y, expected)
        x, x_test = (pd.get_dummies(part[["a", "b", "kind"]]) for part in (train, test))
        linear = LinearRegression().fit(x, train.y).predict(x_test)
        assert rmse < 0.7 * metrics.root_mean_squared_error(test.y, linear)
        assert reported["test"]["rmse"] == pytest.approx(rmse, rel=1e-4)
        np.testing.assert_allclose(written[["y"]], expected, rtol=1e-5)
    else:
        mean = sum(weight * member.predict_proba(test) for member, weight in members)
        expected = mean ** (1 / reported["temperature"])
        expected /= expected.sum(1, keepdims=True)
        loss = metrics.log_loss(test.band.astype(str), expected)
        assert reported["test"]["log_loss"] == pytest.approx(loss, rel=1e-4)
        np.testing.assert_allclose(written[["p_H", "p_L", "p_M"]], expected, atol=1e-5)

    cli("export", "tune", "-o", "model.onnx")
    unscaled = model.encoder.encode_unscaled(model.encoder.read_values(test)).astype(np.float32)
    for exported in run_onnx(tmp_path / "model.onnx", unscaled):
        np.testing.assert_allclose(exported, expected, rtol=1e-4, atol=1e-4)
    assert "baseline" in cli("evaluate", "tune", "test.csv").out
    cli("inspect", "tune")
    assert f"averages {len(members)} networks" in (tmp_path / "tune/report.html").read_text()


def test_rounds_shrink_and_test_rows_do_not_affect_selection(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    for name, sign in (("a", 1), ("b", -1)):
        np.savez(name, x=x, y=x[:, 0] ** 2, x_test=x[:20], y_test=sign * x[:20, 1])
        cli("tune", "data=arrays", f"data.path={name}.npz", *QUICK, f"hydra.run.dir={name}")
    assert read_metrics(tmp_path / "a")["members"] == read_metrics(tmp_path / "b")["members"]
    folds = [int(row["data.fold"]) for row in read_results(tmp_path / "a/search")]
    assert np.bincount(folds).tolist() == [7, 7, 2, 1]


def test_larger_budget_trains_more_jobs(cli, tmp_path):
    for name, seconds in (("short", 0.01), ("long", 1e9)):
        recipes = "tune.recipes=[{length:1}]"
        model = adaptnet.tune(
            overrides=[*QUICK[2:], "trainer.epochs=1", "tune.folds=3", recipes, "data.rows=30"],
            seconds=seconds,
            folder=name,
        )
        assert model.metrics["status"] == "finished"
    assert len(read_results(tmp_path / "short/search")) == 3
    assert len(read_results(tmp_path / "long/search")) > 30


@pytest.mark.parametrize("seed", [0, 1])
def test_pure_noise_scores_at_chance_level(tmp_path, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(40, 60)), rng.permutation(["a", "b"] * 20)
    quick = ["model.width=16", "trainer.epochs=60", "tune.effort=0.3"]
    model = adaptnet.tune(x, y, overrides=quick, folder=tmp_path, verbose=False)
    assert 0.62 < model.metrics["val"]["log_loss"] < 0.9
    scored = [row for row in read_results(tmp_path / "search") if int(row["data.fold"]) >= 4]
    assert all(row["best_epoch"] == row["epochs"] for row in scored)


def test_time_split_refits_on_all_rows_and_extrapolates_trend(cli, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"month": np.arange(220) + 0.5, "rate": rng.normal(size=220)})
    frame["y"] = 10 * frame.month + rng.normal(0, 15, 220)
    frame[:200].to_csv("past.csv", index=False)
    data = ["data=table", "data.path=past.csv", "data.target=y", "data.split=time"]
    quick = ["model.width=16", "tune.folds=5", "tune.effort=0.2", "tune.linear=false"]
    cli("tune", *data, *quick, "hydra.run.dir=tune")
    reported, predicted = (
        read_metrics(tmp_path / "tune"),
        adaptnet.load("tune").predict(frame[200:]),
    )
    for name in reported["members"]:
        assert len(adaptnet.load(f"tune/{name}").load_dataset().train) == 200
    error = metrics.root_mean_squared_error(frame.y[200:], predicted)
    assert error < 60  # The last value seen would be off by 120.
    assert error < 2 * reported["val"]["rmse"]

    for file in (tmp_path / "tune/metrics.json", tmp_path / "tune/refit/0/metrics.json"):
        file.unlink()
    cli("resume", "tune")
    assert adaptnet.load("tune").predict(frame[200:]).tolist() == predicted.tolist()


@pytest.mark.parametrize(
    ("loss", "median_weight"),
    [("l1", pytest.approx(1, abs=0.13)), ("mse", pytest.approx(0, abs=0.3))],
)
def test_ensemble_minimizes_configured_loss(tmp_path, loss, median_weight):
    """On a skewed target, one recipe learns the median and the other the mean."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1000, 1)), rng.lognormal(0, 1.2, 1000)
    recipes = "tune.recipes=[{trainer.loss:l1},{trainer.loss:mse}]"
    quick = ["model=linear", "trainer.epochs=30", "tune.folds=3", recipes]
    adaptnet.tune(x, y, overrides=quick, folder=tmp_path, verbose=False)
    job = Job.from_directory(tmp_path).replace_values({"trainer.loss": loss})
    jobs = Sweep.from_directory(tmp_path / "search").jobs
    datasets = DatasetCache(partial(create_memory_source, x, y), should_retain_source=True)
    builder = EnsembleBuilder(job, datasets)
    ensemble = builder.fit_ensemble(builder.collect_predictions(jobs), range(3), range(2, 3))
    assert ensemble.weights.get(0, 0) == median_weight


def test_temperature_preserves_class_weights(tmp_path):
    """With uninformative inputs and a 9:1 class ratio, weights of 1 and 3 imply odds of 3:1."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1000, 1)), np.where(np.arange(1000) % 10, "common", "rare")
    quick = ["model=linear", "optimizer.lr=0.05", "trainer.epochs=30", "tune.folds=3"]
    quick += ["tune.recipes=[{}]", "trainer.class_weight=[1,3]"]
    model = adaptnet.tune(x, y, overrides=quick, folder=tmp_path, verbose=False)
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx(0.25, abs=0.03)


def test_estimator_supports_tune():
    x, y = make_moons(300, noise=0.1, random_state=0)
    assert AdaptNetClassifier(tune=1.0).fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.8


def ignore_weights(loss):
    return lambda outputs, y, weight: loss(outputs, y)


@pytest.mark.parametrize(("can_scale", "shrinkage"), [(True, 0.95), (True, 1), (False, 0.95)])
def test_regression_temperature_matches_least_squares_slope(can_scale, shrinkage):
    signal, noise = torch.randn(2, 5000, 1, generator=torch.Generator().manual_seed(0)).double()
    outputs, y = shrinkage * signal, signal + 0.3 * noise
    selector = EnsembleSelector(
        outputs[None],
        y,
        "linear",
        lambda z, y, weight: mse_loss(z, y).item(),
        can_scale_regression=can_scale,
    )
    slope = LinearRegression(fit_intercept=False).fit(outputs, y).coef_.item() if can_scale else 1
    assert selector.fit_weights_and_temperature()[1] == pytest.approx(1 / slope, abs=0.005)


def test_selection_finds_useful_recipes_and_temperature():
    generator = torch.Generator().manual_seed(0)
    logits, noise, unrelated = torch.randn(3, 20_000, 1, generator=generator, dtype=torch.float64)
    y = 2 * logits
    ensemble = EnsembleSelector(
        torch.stack([y + noise, unrelated, y - noise]), y, "linear", ignore_weights(mse_loss)
    )
    assert ensemble.rank_recipes()[2] == 1
    assert ensemble.fit_weights_and_temperature()[0].tolist() == [0.5, 0, 0.5]

    labels = torch.bernoulli(y.sigmoid(), generator=generator)
    log_loss = ignore_weights(binary_cross_entropy_with_logits)
    overconfident = EnsembleSelector(1.5 * y[None], labels, "sigmoid", log_loss)
    assert overconfident.fit_weights_and_temperature()[1] == pytest.approx(1.5, rel=0.06)


def test_out_of_fold_score_has_no_selection_bias():
    """An ensemble of random recipes beats a constant only on the rows that it was fitted on."""
    values = torch.randn(8, 101, 10, 1, generator=torch.Generator().manual_seed(0)).double()
    folds = [
        EnsembleSelector(fold[1:], fold[0], "linear", ignore_weights(mse_loss)) for fold in values
    ]
    pooled = EnsembleSelector.concatenate(folds)
    fitted = (pooled.fit_weights_and_temperature()[0][:, None, None] * pooled.outputs).sum(0)
    outputs, y = torch.cat(compute_out_of_fold_outputs(folds, range(8))), pooled.y
    assert pooled.compute_loss(fitted) < y.square().mean() < (outputs - y).square().mean()
