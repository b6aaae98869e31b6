"""A sweep's plot, its DataFrames and its ensemble."""

import numpy as np
import pandas as pd
import pytest

import adaptnet
from adaptnet.config.plot import PlotConfig
from adaptnet.reporting.figures.sweep_plot import plot_sweep

WIDTHS, RATES = [2, 8, 64], [0.01, 0.1, 1e20]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    values = {"model.width": WIDTHS, "optimizer.lr": RATES, "seed": [0, 1]}
    settings = {"data": "moons", "data.rows": 120, "trainer.epochs": 4}
    directory = tmp_path_factory.mktemp("sweep")
    return adaptnet.train(overrides=settings, sweep=values, folder=directory, verbose=False).sweep


def test_lines_show_mean_and_range_over_seeds(sweep):
    config = PlotConfig(("test.log_loss",), x="model.width", by="optimizer.lr")
    (axes,) = plot_sweep(config, sweep).figure.axes
    scores = sweep.results().groupby(["optimizer.lr", "model.width"])["test.log_loss"]
    *lines, diverged_markers = axes.lines
    for rate, line in zip(RATES, lines, strict=True):
        np.testing.assert_allclose(line.get_xydata().T, [WIDTHS, scores.mean()[rate]])
    assert (diverged_markers.get_marker(), list(diverged_markers.get_xdata())) == ("x", WIDTHS)
    band_edges = axes.collections[1].get_paths()[0].vertices[:, 1]
    assert set(band_edges) == {*scores.min()[RATES[0]], *scores.max()[RATES[0]]}
    assert axes.get_xscale() == "log"


def test_unplotted_keys_are_selected_by_validation_score(sweep, monkeypatch):
    for row in (rows := [dict(row) for row in sweep.finished_rows]):
        row["test.log_loss"] = -row["val.log_loss"]  # The test rows favor the worst setting.
    inverted = type(sweep)(sweep.folder, sweep.keys, rows)
    config = PlotConfig(("test.log_loss",), x="seed", by="optimizer.lr", panels=None)
    monkeypatch.setattr("adaptnet.reporting.figures.sweep_plot_config._MAX_DEFAULT_PANELS", 0)
    plot = plot_sweep(config, inverted)
    means = pd.DataFrame(rows).groupby(["optimizer.lr", "model.width"])["val.log_loss"].mean()
    assert plot.figure.axes[0].lines[0].get_ydata().mean() == pytest.approx(-means[RATES[0]].min())
    assert "rank best by val.log_loss" in plot.caption


def test_epoch_curves_use_results_column_names(sweep):
    plot = plot_sweep(PlotConfig(("val.accuracy",), x="epoch", by="model.width"), sweep)
    curves = sweep.curves()
    first = curves[(curves["model.width"] == 2) & (curves["optimizer.lr"] == RATES[0])]
    means = first.groupby("epoch")["accuracy/val"].mean()
    np.testing.assert_allclose(plot.figure.axes[0].lines[0].get_xydata().T, [means.index, means])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--metric test.rmse", "test.accuracy"),
        ("--x width", "Choose from: model.width, optimizer.lr, seed, epoch, step."),
        ("--x seed --by seed", "different keys"),
    ],
)
def test_invalid_plot_option_lists_choices(sweep, cli, options, message):
    assert message in cli("inspect", sweep.folder, *options.split(), status=1).err
    assert not (sweep.folder / "report.html").exists()


def test_figure_config_defines_sweep_plot(cli, tmp_path):
    swept = ["-m", "data.rows=60", "trainer.epochs=1", "model.width=2,3", "hydra.sweep.dir=sweep"]
    assert "figure.metric" in cli("train", *swept, "figure={metrik:test.mae}", status=1).err
    cli("train", *swept, "figure={name:mine,metric:[train.mae,test.mae],mark_lowest:true}")
    svg = (tmp_path / "sweep/figures/mine.svg").read_text()
    assert all(text in svg for text in ("train.mae", "test.mae", "model.width", "lowest"))


def test_dataframes_match_stored_results(sweep):
    pd.testing.assert_frame_equal(
        sweep.results().drop(columns="folder"),
        pd.read_csv(sweep.folder / "results.csv").drop(columns="folder"),
    )
    curves, history = sweep.curves(), adaptnet.load(sweep.folder / "3").history()
    job_curves = curves[curves.job == 3]
    assert set(zip(job_curves["optimizer.lr"], job_curves.seed, strict=True)) == {(0.1, 1)}
    for tag, values in history.items():
        np.testing.assert_array_equal(job_curves[tag], values)


def test_ensemble_averages_seeds_of_one_setting(sweep):
    rows = np.random.default_rng(0).uniform(0, 1, (20, 2))
    ensemble = sweep.ensemble({"model.width": 2, "optimizer.lr": 0.1})
    mean = sum(adaptnet.load(sweep.folder / job).predict_proba(rows) for job in "23") / 2
    np.testing.assert_allclose(ensemble.predict_proba(rows), mean)
    np.testing.assert_array_equal(ensemble.predict(rows), mean.argmax(1))
    assert sweep.get_served_run_directory() in [
        member.folder for member in sweep.ensemble().members
    ]
    with pytest.raises(adaptnet.UserError, match="No finished job"):
        sweep.ensemble({"optimizer.lr": 1e20})
