"""Each key is either applied or rejected, and an error's suggested fix works in a shell."""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from training_helpers import read_results

import adaptnet

OUTPUT = ["hydra.run.dir=out", "hydra.sweep.dir=out"]
ONE_EPOCH = ["trainer.epochs=1", *OUTPUT]
TABLE = "data=table data.path=rows.csv data.target=y"
TUNE = "tune data.rows=40 tune.folds=3 tune.effort=0.01"


@pytest.fixture(autouse=True)
def data_files(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(40, 4)), columns=["x", "é, b", "cost ($)", "y"])
    for name in ("rows.csv", "données.csv"):
        frame.to_csv(tmp_path / name, index=False)
    np.savez(tmp_path / "rows", x=frame.x, y=frame.y)


def write_experiment(text):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    return ["--config-dir", "conf", "experiment=mine"]


def split_with_shell(text):
    listing = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {text}"], text=True)
    return listing.split("\0")[:-1]


@pytest.mark.parametrize(
    ("command", "unused_override"),
    [
        ("train -m", "optimizer.momentum=0,0.9"),
        ("train -m hydra/launcher=basic", "optimizer.momentum=0,0.9"),
        ("train -m hydra/sweeper=basic seed=0,1", "optimizer.momentum=0.9"),
        ("train --dry-run", "optimizer.nesterov=true"),
        ("train optimizer=sgd", "optimizer.beta1=0.9"),
        ("train", "optimizer.step_epochs=5"),
        ("train model=linear optimizer=lstsq", "optimizer.lr=0.1"),
        ("train -m model=linear optimizer=lstsq", "trainer.batch_size=8,16"),
        ("train model=linear", "model.width=64"),
        ("train model=linear", "model.dropout=0.1"),
        ("train model=linear", "model.degree=2"),
        ("train model=linear model.basis=rbf", "model.clip=3"),
        ("train model=mlp model.width=[4,4]", "model.depth=3"),
        ("train", "model.frequency=3"),
        ("train", "trainer.huber_delta=2"),
        ("train data.val_fraction=0", "trainer.patience=5"),
        ("train data.folds=2", "data.val_fraction=0.3"),
        ("train", "data.split_column=x"),
        (f"train -m {TABLE}", "+data.rows=100,300"),
        (f"train {TABLE}", "data.rows=100"),
        (f"train {TABLE}", "data.sheet=first"),
        (f"train {TABLE} data.test_path=rows.csv", "data.test_fraction=0.3"),
        ("train data=arrays data.path=rows.npz", "data.ignore=[x]"),
        ("train data=arrays data.path=rows.npz", "+data.categories=[x]"),
        (TUNE, "optimizer.step_epochs=9"),
    ],
)
def test_unused_key_is_rejected(cli, command, unused_override):
    error = cli(*command.split(), unused_override, *ONE_EPOCH, status=1).err
    assert f"{unused_override.lstrip('+').partition('=')[0]} would have no effect" in error
    assert error.endswith("Remove it.\n")
    assert not Path("out").exists()
    cli(*command.split(), *ONE_EPOCH)


@pytest.mark.parametrize(
    "command",
    [
        "train -m optimizer=sgd,adam optimizer.momentum=0.9",
        "train data.val_fraction=0 trainer.patience=null",
        "train model=linear model.depth=0 model.dropout=0 optimizer=lstsq",
        "train model=linear model.width=3 seed=${model.width}",
        "train experiment=three_joints model=linear optimizer=lstsq figure=null",
        f"{TUNE} optimizer=sgd model=linear trainer.patience=3",
    ],
)
def test_shared_redundant_and_built_in_keys_are_accepted(cli, command):
    cli(*command.split(), *ONE_EPOCH)


def test_python_and_resume_reject_unused_keys(cli):
    with pytest.raises(adaptnet.UserError, match="momentum would have no effect"):
        adaptnet.train(sweep={"optimizer.momentum": [0, 0.9]}, folder="out")
    cli("train", "data.val_fraction=0", *ONE_EPOCH)
    assert "no effect" in cli("resume", "out", "trainer.patience=3", status=1).err


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=0,1"]])
def test_unused_key_in_a_user_config_is_rejected_unless_default(cli, sweep):
    experiment = write_experiment("optimizer: {momentum: 0.9, step_epochs: 30}")
    error = cli("train", *experiment, *sweep, *ONE_EPOCH, status=1).err
    assert error.count("no effect") == 1
    cli(
        "train",
        *experiment,
        *sweep,
        *split_with_shell(error.partition("or add ")[2].rstrip(".\n")),
        *ONE_EPOCH,
    )


@pytest.mark.parametrize("is_in_file", [False, True])
def test_rerun_command_omits_keys_of_other_jobs(cli, is_in_file):
    momentum = ["optimizer.momentum=0.5"]
    if is_in_file:
        momentum = write_experiment("optimizer: {momentum: 0.5}")
    jobs = [
        "optimizer=sgd,adam",
        "optimizer.lr=0,0.01",
        "hydra.sweeper.zip=[optimizer,optimizer.lr]",
    ]
    stdout = cli("train", "-m", *momentum, *jobs, "seed=${hydra:job.num}", *ONE_EPOCH).out
    command = split_with_shell(stdout.partition("Rerun the best: adaptnet ")[2].splitlines()[0])
    cli(*command, "hydra.run.dir=again")
    assert adaptnet.load("again").config.optimizer.name == "adam"
    assert adaptnet.load("again").metrics == adaptnet.load("out").metrics


def test_user_config_applies_to_every_tune_recipe(cli):
    experiment = write_experiment("model: {width: 5, bins: 2}\ntune: {folds: 3}")
    cli("tune", *experiment, "data.rows=40", "tune.effort=0.1", *ONE_EPOCH)
    rows = read_results(Path("out/search"))
    models = [adaptnet.load(f"out/search/{row['folder']}").config for row in rows]
    assert {(c.model.width, c.model.bins, c.data.folds) for c in models} == {(5, 2, 3)}


@pytest.mark.parametrize(
    ("command", "invalid_override", "fix_prefix"),
    [
        ("train model=linear optimizer=lstsq", "model.input_scale=true", "Set "),
        ("train model=linear optimizer=lstsq", "model.cosines=2", "Set "),
        ("train model=linear model.basis=rbf", "model.bins=4", " or "),
        (TUNE, "data.val_fraction=0.2", "Set "),
        ("train data.path=rows.csv data.target=y", "data.ignore=[x]", "Add "),
        (f"train -m {TABLE} data=table,table", "data.path=${oc.env:PWD}/données.csv", "type: "),
        (f"train {TABLE}", "data.target=cost ($)", "type: "),
        (f"train {TABLE}", "data.ignore=['é, b',cost ($)]", "type: "),
        (f"train -m {TABLE}", "data.path=rows.csv,données.csv", "over it: "),
        ("train -m seed=0,1", "hydra.sweep.subdir=same", "as in "),
        ("train -m", "optimizer.lr=interval(0.001,0.01)", "such as "),
    ],
)
def test_suggested_fix_works(cli, monkeypatch, tmp_path, command, invalid_override, fix_prefix):
    monkeypatch.setenv("PWD", str(tmp_path))
    error = cli(*command.split(), invalid_override, *ONE_EPOCH, status=1).err
    fix = split_with_shell(
        error.rpartition(fix_prefix)[2].rstrip("\n").removesuffix(".").removesuffix(")")
    )
    is_replacement = fix_prefix in ("type: ", "over it: ")
    cli(*command.split(), *([] if is_replacement else [invalid_override]), *fix, *ONE_EPOCH)


@pytest.fixture
def loader_overrides(tmp_path):
    (tmp_path / "by_variable.py").write_text(
        "import os, numpy as np\n"
        "def load(slopes={1: 1}):\n"
        "    x = np.linspace(0, 1, int(os.environ.get('ROW_COUNT', 20)))\n"
        "    return x, slopes[1] * x\n"
    )
    no_splits = ["data.val_fraction=0", "data.test_fraction=0", "trainer.batch_size=1"]
    return ["data=custom", "data.loader=by_variable.load", *no_splits, *ONE_EPOCH]


@pytest.mark.parametrize("launcher", ["packed", "basic"])
def test_sweep_sets_environment_variables(cli, loader_overrides, launcher):
    variables = ["+hydra.job.env_set.ROW_COUNT=7", "+note=${oc.env:ROW_COUNT}"]
    stdout = cli(
        "train", "-m", *loader_overrides, *variables, "seed=0,1", f"hydra/launcher={launcher}"
    ).out
    assert [row["steps"] for row in read_results(Path("out"))] == ["7", "7"]
    assert "ROW_COUNT" not in os.environ
    assert variables[0] in shlex.split(stdout)


def test_per_job_variables_require_another_launcher(cli, loader_overrides):
    command = [
        "train",
        "-m",
        *loader_overrides,
        "+hydra.job.env_set.ROW_COUNT=1${hydra.job.num}",
        "seed=5,6",
    ]
    fix = cli(*command, status=1).err.rpartition("add ")[2].rstrip(".\n")
    cli(*command, fix)
    assert [row["steps"] for row in read_results(Path("out"))] == ["10", "11"]


def test_integer_dictionary_keys_survive_sweep_and_resume(cli, loader_overrides):
    cli("train", "-m", *loader_overrides, "+data.arguments.slopes={1:3}", "seed=0,1")
    cli("resume", "out", "trainer.epochs=2", "--trust")
    assert adaptnet.load("out").load_dataset(trust=True).encoder.target_center == pytest.approx(1.5)
