"""Each setting's TensorBoard run, against the logs and the results of its jobs."""

from pathlib import Path

import numpy as np
import pytest
from training_helpers import TINY, read_curves, read_metrics

import adaptnet

SWEEP = ["train", "-m", *TINY, "hydra.sweep.dir=sweep"]


def list_mean_runs():
    return sorted(path.name for path in Path("sweep/mean").glob("*/"))


def assert_aggregates(name, job_names):
    actual, jobs = read_curves(Path("sweep/mean", name)), [Path("sweep", x) for x in job_names]
    curves = [dict(read_curves(job)["loss/val"]) for job in jobs]
    positions = list(max(curves, key=len))
    values = np.array([[curve[min(x, max(curve))] for x in positions] for curve in curves])
    expected = {"loss/val": values.mean(0)}
    expected |= {f"spread/loss/val/{f.__name__}": f(values, 0) for f in (np.mean, np.min, np.max)}
    for tag, curve in expected.items():
        np.testing.assert_allclose(actual[tag], np.c_[positions, curve], rtol=1e-6)
    return actual


def test_mean_runs_follow_a_sweep_that_is_extended(cli):
    cli(*SWEEP, "seed=0,1", "optimizer.lr=0.3", "trainer.patience=1")
    assert_aggregates("", "01")
    cli("resume", "sweep", "optimizer.lr=0.3,0.01", "trainer.epochs=12")
    assert list_mean_runs() == ["lr=0.01", "lr=0.3"]
    assert not list(Path("sweep/mean").glob("events.*"))
    cli("resume", "sweep", "seed=2")
    assert len({read_metrics(Path("sweep", name))["epochs"] for name in "014"}) > 1
    curves = assert_aggregates("lr=0.3", "014")
    assert_aggregates("lr=0.01", "235")
    scores = [read_metrics(Path("sweep", name))["val"]["rmse"] for name in "014"]
    assert min(curves) == "(mean)/val_rmse"
    assert curves["(mean)/val_rmse"][0][1] == pytest.approx(np.mean(scores))
    scores = [read_metrics(Path("sweep", name))["test"]["mae"] for name in "014"]
    assert curves["mae/test"][0][1] == pytest.approx(np.mean(scores))

    event_files = set(Path("sweep").rglob("events.*"))
    cli("resume", "sweep")
    assert set(Path("sweep").rglob("events.*")) == event_files


def test_setting_with_a_pruned_or_diverged_job_has_no_mean_score(cli):
    rates = "optimizer.lr=0.003,0.00001,1e30"
    cli(*SWEEP, "optimizer=sgd", rates, "seed=0,1", "trainer.epochs=9", "hydra.sweeper.halving=3")
    statuses = adaptnet.load("sweep").sweep.results()["status"].tolist()
    assert statuses[::2] == ["finished", "pruned", "diverged"]
    assert "(mean)/val_rmse" in assert_aggregates("lr=0.003", "01")
    assert "(mean)/val_rmse" not in assert_aggregates("lr=1e-05", "23")
    assert read_curves(Path("sweep/mean/lr=1e+30")) == {
        "jobs/finished": [(0, 0)],
        "jobs/total": [(0, 2)],
    }


def test_failed_job_joins_the_mean_once_it_is_retried(cli):
    Path("sweep/2").mkdir(parents=True)
    (obstruction := Path("sweep/2/checkpoints")).touch()
    cli(*SWEEP, "seed=0,1,2", status=1)
    assert "(mean)/val_rmse" not in assert_aggregates("", "01")
    obstruction.unlink()
    cli("resume", "sweep")
    assert "(mean)/val_rmse" in assert_aggregates("", "012")


def test_monitored_metric_is_the_first_tag_of_a_job_and_of_its_folds_mean(cli):
    cli(
        "train",
        *TINY,
        "data=moons",
        "data.folds=2",
        "trainer.monitor=accuracy",
        "hydra.run.dir=sweep",
    )
    curves = read_curves(Path("sweep/fold0"))
    assert min(curves) == "(monitor)/val_accuracy"
    expected = read_metrics(Path("sweep/fold0"))["val"]["accuracy"]
    assert curves[min(curves)][0][1] == pytest.approx(expected)
    assert min(assert_aggregates("", ["fold0", "fold1"])) == "(mean)/val_accuracy"
