"""The selection and refit of the model that `load` returns for a sweep."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from training_helpers import TINY, read_curves, read_metrics, read_results

import adaptnet

SWEEP = ["train", "-m", "hydra.sweep.dir=sweep", *TINY]
TIME_FOLDS = [
    "data=table",
    "data.path=days.csv",
    "data.target=y",
    "data.split=time",
    "data.folds=3",
]


def rewrite_scores(job, split, **scores):
    metrics = read_metrics(job)
    metrics[split] |= scores
    (job / "metrics.json").write_text(json.dumps(metrics))


def parse_rerun_command(printed):
    return shlex.split(printed.partition("Rerun the best: adaptnet ")[2].splitlines()[0])


@pytest.fixture
def days(tmp_path):
    """Write a series whose level jumps in the latest fold's validation rows."""
    frame = pd.DataFrame({"day": np.arange(120) + 0.5})
    frame["y"] = np.where(frame.day > 90, 10.5, 0.5) + np.sin(frame.day)
    frame.to_csv(tmp_path / "days.csv", index=False)
    return frame


def test_best_setting_is_selected_by_mean_over_seeds(cli, tmp_path):
    cli(*SWEEP, "optimizer.lr=0.1,0.2", "seed=0,1")
    for job, rmse in enumerate([0.1, 0.9, 0.4, 0.3]):
        rewrite_scores(tmp_path / f"sweep/{job}", "val", rmse=rmse)
    printed = cli("resume", "sweep").out
    assert parse_rerun_command(printed)[-2:] == ["optimizer.lr=0.2", "seed=1"]
    assert "Best job:    sweep/3" in printed
    assert adaptnet.load("sweep").folder.name == "3"


@pytest.mark.parametrize("score", [None, float("inf"), float("nan"), 1e308])
def test_extreme_test_score_affects_neither_ranking_nor_report(cli, tmp_path, score):
    cli(*SWEEP, "optimizer.lr=0.01,0.1", "seed=0,1")
    best = adaptnet.load("sweep").folder
    for job in range(4):
        rewrite_scores(tmp_path / f"sweep/{job}", "test", loss=score, rmse=score, mae=score)
    assert "4 finished" in cli("resume", "sweep").out
    assert adaptnet.load("sweep").folder == best
    cli("inspect", "sweep")
    (tmp_path / "sweep/sweep.json").unlink()
    assert "test" in cli("resume", "sweep/0").out


def test_fully_diverged_setting_is_ranked_last(cli):
    printed = cli(*SWEEP, "optimizer=sgd", "optimizer.lr=1e9,0.01", "seed=0,1").out
    (line,) = [line for line in printed.splitlines() if "0/2, 2 diverged" in line]
    assert line.split()[:2] == ["2", "1000000000.0"]
    assert adaptnet.load("sweep").sweep.ranking()[1].mean == np.inf


def test_time_folds_serve_refit_on_all_rows(cli, tmp_path, days):
    jobs = [*TIME_FOLDS, "data.test_fraction=0", "trainer.epochs=150", "trainer.keep=last"]
    printed = cli("train", "-m", *jobs, "seed=0,1", "hydra.sweep.dir=sweep").out
    assert "Best job:    sweep/refit" in printed
    rows, model = read_results(tmp_path / "sweep"), adaptnet.load("sweep")
    assert len(rows) == 6
    assert len(model.load_dataset().train) == 120
    assert model.predict(days[-5:]) == pytest.approx([10.5] * 5, abs=2)
    folds_error = np.mean([float(row["val.rmse"]) for row in rows])
    assert model.metrics["val"]["rmse"] == pytest.approx(folds_error)

    cli(*parse_rerun_command(printed), "hydra.run.dir=again")
    assert adaptnet.load("again").predict(days).tolist() == model.predict(days).tolist()


def test_refit_excludes_test_rows_and_is_updated_by_resume(cli, tmp_path, days):
    options = ["trainer.epochs=3", "trainer.keep=last", "trainer.refit=without_test"]
    cli("train", *TIME_FOLDS, *options, "hydra.run.dir=run")
    data = adaptnet.load("run").load_dataset()
    assert data.train.row_indices.tolist() == list(range(102))
    assert len(data.test) == 18

    (tmp_path / "run/refit/metrics.json").unlink()
    assert adaptnet.load("run").folder.name == "fold2"
    cli("resume", "run")
    assert adaptnet.load("run").folder.name == "refit"
    cli("resume", "run", "trainer.epochs=5")
    assert [step for step, _ in read_curves(tmp_path / "run/refit")["loss/train"]] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_unrelated_run_in_refit_directory_is_preserved(cli, tmp_path):
    cli(*SWEEP, "seed=0,1")
    cli("train", *TINY, "hydra.run.dir=sweep/refit")
    cli("resume", "sweep", "trainer.epochs=5")
    assert adaptnet.load("sweep").metrics["epochs"] == 5
    assert adaptnet.load("sweep/refit").metrics["epochs"] == 4


def test_in_memory_rows_are_refitted(tmp_path, days):
    settings = {"data.split": "time", "data.folds": 3, "trainer.epochs": 2}
    model = adaptnet.train(days, target="y", overrides=settings, folder=tmp_path / "run")
    assert model.folder.name == "refit"


def test_extending_swept_epochs_updates_labels(cli, tmp_path):
    cli(*SWEEP, "trainer.epochs=2,3")
    cli("resume", "sweep", "trainer.epochs=5")
    assert [row["trainer.epochs"] for row in read_results(tmp_path / "sweep")] == ["5", "5"]
    assert [log.parent.name for log in tmp_path.glob("sweep/0/*/events.*")] == ["epochs=5"]
    assert [step for step, _ in read_curves(tmp_path / "sweep/0")["loss/train"]] == [1, 2, 3, 4, 5]


def test_extending_one_job_adds_results_column(cli, tmp_path):
    cli(*SWEEP, "seed=0,1")
    cli("resume", "sweep/1", "trainer.epochs=6")
    assert [row["trainer.epochs"] for row in read_results(tmp_path / "sweep")] == ["4", "6"]
