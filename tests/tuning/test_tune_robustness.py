import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, r2_score
from sklearn.metrics import root_mean_squared_error as rmse
from training_helpers import read_metrics

import adaptnet
from adaptnet.config import Config, DataConfig
from adaptnet.data import create_memory_source, prepare_dataset
from adaptnet.reporting.context import ReportContext
from adaptnet.reporting.figures.prediction_quality import plot_prediction_quality
from adaptnet.reporting.formatting import format_number
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.tuning import bracket, checkpoint_cleanup
from adaptnet.tuning.sizing import TableProfile

# The first of the shipped recipes, three times.
QUICK = ["tune.folds=3", "tune.effort=0.03", "model.width=16", "trainer.epochs=40"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tune_model(x, y, *overrides, **arguments):
    return adaptnet.tune(x, y, overrides=[*QUICK, *overrides], verbose=False, **arguments)


def test_trend_extrapolates_at_boundary_slope_except_for_outliers():
    x = np.linspace(0, 10, 301)[:, None] ** 1.001
    model = tune_model(x, np.where(x < 7.5, x, 3 * x - 15)[:, 0] + 100)
    below, low, high, above, outlier = model.predict([[-5], [0], [10], [20], [10_000]])
    assert low - below == pytest.approx(5, abs=0.5)
    assert above - high == pytest.approx(30, abs=1)
    assert outlier == pytest.approx(high, abs=0.5)
    assert high == pytest.approx(115, abs=3)


@pytest.mark.parametrize("is_regression", [True, False])
def test_tune_matches_linear_model_on_linear_data(is_regression):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1150, 12))
    y = x @ rng.normal(size=12) + rng.normal(0, 0.7, len(x))
    y = y if is_regression else np.where(y > 0, "a", "b")
    model = tune_model(x[:150], y[:150])
    if is_regression:
        linear = RidgeCV().fit(x[:150], y[:150]).predict(x[150:])
        ratio = rmse(y[150:], model.predict(x[150:])) / rmse(y[150:], linear)
    else:
        linear = LogisticRegression().fit(x[:150], y[:150]).predict_proba(x[150:])
        ratio = log_loss(y[150:], model.predict_proba(x[150:])) / log_loss(y[150:], linear)
    assert ratio < 1.05


def test_single_target_outlier_is_dropped():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    y = 50 + 5 * x[:, 0] + rng.normal(size=400)
    y[7] *= 1000
    with pytest.warns(adaptnet.DataWarning, match="left out row 8, where the target"):
        model = tune_model(x[:200], y[:200])
    assert r2_score(y[200:], model.predict(x[200:])) > 0.93
    assert model.metrics["val"]["rmse"] < 1.5


def test_heavy_tails_explained_targets_and_test_rows_are_kept():
    def count_rows(x, y, test_fraction=0.0):
        config = DataConfig("memory", "regression", 0.0, test_fraction, drop_wild_targets=True)
        dataset = prepare_dataset(create_memory_source(x, y, config), config, "float32")
        return len(dataset.train), len(dataset.test)

    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, (500, 1))
    tails = [rng.lognormal(0, 2, 500) for _ in range(10)] + [
        rng.pareto(1.5, 500) for _ in range(10)
    ]
    assert {count_rows(x, y) for y in tails} == {(500, 0)}
    y = x[:, 0] * np.where(np.arange(500), 1, 1000)
    assert count_rows(x, y) == (499, 0)
    assert count_rows(y[:, None], y) == (500, 0)
    assert count_rows(x, y, test_fraction=0.9) == (50, 450)


def test_sample_weights_affect_selection_and_scores(cli):
    """Half of the rows follow y = x. The others follow y = -x, with a negligible weight."""
    rng = np.random.default_rng(0)
    x, is_weighted = rng.normal(size=(300, 1)), np.arange(300) % 2 == 0
    y, weight = np.where(is_weighted, 1, -1) * x[:, 0], np.where(is_weighted, 1, 1e-4)
    frozen = "tune.recipes=[{optimizer.lr:0}]"
    model = tune_model(x, y, frozen, "tune.linear=true", sample_weight=weight, folder="tune")
    assert model.metrics["members"] == {"linear": 1}
    assert "2 parameters" in cli("resume", "tune/linear").out
    expected = rmse(y, model.predict(x), sample_weight=weight)
    assert model.metrics["train"]["rmse"] == pytest.approx(expected, rel=1e-3)
    assert model.metrics["val"]["rmse"] == pytest.approx(expected, rel=0.3)


def test_skewed_target_gets_log_link_and_unbiased_mean(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2))
    y = rng.gamma(10, np.exp(0.8 * x.sum(axis=1)))
    model = tune_model(x, y, "tune.effort=0.06", folder=tmp_path / "tune")
    losses = {
        job.config.trainer.loss for job in Sweep.from_directory(tmp_path / "tune/search").jobs
    }
    assert losses == {"auto", "poisson"}
    assert model.predict(x).mean() == pytest.approx(y.mean(), rel=0.05)


def test_sequential_folds_match_grouped_and_checkpoints_are_deleted(cli, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=120)})
    frame.assign(y=np.sin(3 * frame.x) + rng.normal(0, 0.3, 120)).to_csv("rows.csv", index=False)
    command = ["tune", "data=table", "data.path=rows.csv", "data.target=y", *QUICK, "tune.folds=4"]
    cli(*command, "hydra.run.dir=grouped")

    cached_counts, get_dataset = [], DatasetCache.__getitem__

    def count_cached_datasets(cache, job):
        cached_counts.append(len({key[0] for key in cache._datasets}))
        return get_dataset(cache, job)

    monkeypatch.setattr(DatasetCache, "__getitem__", count_cached_datasets)
    monkeypatch.setattr(bracket, "_MAX_FOLD_GROUP_BYTES", 0)
    monkeypatch.setattr(checkpoint_cleanup, "_CLEANUP_THRESHOLD_BYTES", 0)
    cli(*command, "hydra.run.dir=sequential")
    assert max(cached_counts) == 2  # all rows, and one fold
    assert len(list((tmp_path / "sequential").rglob("last.pt"))) == 1
    (tmp_path / "sequential/metrics.json").unlink()
    cli("resume", "sequential")
    reported = read_metrics(tmp_path / "sequential")
    assert reported == read_metrics(tmp_path / "grouped")

    model = adaptnet.load("sequential")
    plot, _ = plot_prediction_quality(ReportContext(model, model.load_dataset()))
    assert plot.figure.axes[0].get_title() == f"RMSE {format_number(reported['val']['rmse'])}"
    assert "held-out" in plot.caption


def test_wide_table_gets_no_bins_and_narrow_network():
    recipe, config = {"model.bins": 16, "model.width": 128}, Config()
    assert TableProfile(42, 12, 12).adapt_recipe(recipe, config) == recipe
    assert TableProfile(42, 6830, 6830).adapt_recipe(recipe, config) == {
        "model.bins": 0,
        "model.width": 32,
    }
