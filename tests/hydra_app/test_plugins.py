"""Hydra's launcher and sweeper plugins, through the command line."""

import subprocess
import sys

import pytest
from omegaconf import OmegaConf
from training_helpers import TINY, assert_same_run, read_results

import adaptnet

OPTUNA = [
    "hydra/sweeper=optuna",
    "hydra.sweeper.n_trials=6",
    "hydra.sweeper.n_jobs=3",
    "hydra.sweeper.sampler.seed=0",
    "optimizer=sgd",
    "optimizer.lr=tag(log,interval(1e-4,1e1))",
]


def run_sweep_command(directory, *arguments):
    command = [
        sys.executable,
        "-m",
        "adaptnet",
        "train",
        "-m",
        *TINY,
        f"hydra.sweep.dir={directory}",
    ]
    process = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local"])
def test_launcher_plugins_match_the_packed_launcher(cli, tmp_path, launcher):
    cli("train", "-m", *TINY, "seed=0,1", "hydra.sweep.dir=packed")
    stdout = run_sweep_command(tmp_path / "other", "seed=0,1", f"hydra/launcher={launcher}")
    assert "Rerun the best" in stdout
    assert read_results(tmp_path / "other") == read_results(tmp_path / "packed")
    assert_same_run(tmp_path / "other/1", tmp_path / "packed/1")


@pytest.mark.parametrize("launcher", ["packed", "basic"])
def test_optuna_minimizes_the_validation_metric_despite_divergence(tmp_path, launcher):
    stdout = run_sweep_command(tmp_path, *OPTUNA, f"hydra/launcher={launcher}")
    assert ("Training 3 jobs as" in stdout) == (launcher == "packed")
    rows = read_results(tmp_path)
    assert len(rows) == 6
    assert "diverged" in {row["status"] for row in rows}
    best = min((row for row in rows if row["val.rmse"]), key=lambda row: float(row["val.rmse"]))
    optimization = OmegaConf.load(tmp_path / "optimization_results.yaml")
    assert optimization.best_value == pytest.approx(float(best["val.rmse"]))
    assert optimization.best_params["optimizer.lr"] == pytest.approx(float(best["optimizer.lr"]))


def test_swept_keys_have_no_plus_prefix_with_other_plugins(cli):
    plugins = ["hydra/sweeper=basic", "hydra/launcher=basic"]
    cli("train", "-m", *TINY, *plugins, "+tag=1,2", "hydra.sweep.dir=out")
    assert adaptnet.load("out").sweep.keys == ["tag"]


def test_dry_run_with_a_sweeper_plugin_trains_nothing(cli, tmp_path):
    command = ["train", "-m", *TINY, "seed=0,1", "hydra/sweeper=basic", "--dry-run"]
    assert "seed=1" in cli(*command).out
    assert "hydra/launcher=packed" in cli(*command, "hydra/launcher=basic", status=1).err
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("sweeper", ["basic", "grid"])
def test_tune_multirun_runs_one_tune_per_job(cli, sweeper):
    tune = ["data.rows=40", "tune.folds=3", "tune.effort=0.01", "trainer.epochs=1"]
    cli("tune", "-m", *tune, "seed=3,4", f"hydra/sweeper={sweeper}", "hydra.sweep.dir=out")
    assert [adaptnet.load(f"out/{job}").metrics["status"] for job in "01"] == ["finished"] * 2
