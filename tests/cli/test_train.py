import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from training_helpers import TINY, read_curves, read_events, read_metrics

import adaptnet
from adaptnet.cli import main
from adaptnet.config import Config, parse_section


def test_default_run_fits_the_curve_and_writes_its_outputs(cli, tmp_path):
    stdout = cli("train", "hydra.run.dir=run").out
    run, metrics = tmp_path / "run", read_metrics(tmp_path / "run")
    assert metrics["status"] == "finished"
    assert metrics["test"]["rmse"] < 0.12  # The noise alone is 0.1.
    assert "tensorboard --logdir run" in stdout
    assert OmegaConf.load(run / ".hydra/config.yaml").model.name == "shallow"

    curves = read_curves(run)
    for tag in ("loss/train", "loss/val", "rmse/val", "lr", "grad_norm"):
        assert [step for step, _ in curves[tag]] == list(range(1, metrics["epochs"] + 1))
    assert curves["rmse/test"][0][1] == pytest.approx(metrics["test"]["rmse"])
    tags = {value.tag for event in read_events(run) for value in event.summary.value}
    assert {"config", "weights/layer1", "biases/layer2"} <= tags

    model = adaptnet.load(run)
    assert [type(m) for m in model.to_torch()] == [torch.nn.Linear, torch.nn.ReLU, torch.nn.Linear]
    test, encoder = model.load_dataset().test, model.encoder
    targets = test.y[:, 0] * encoder.target_scale + encoder.target_center
    errors = model.predict(test.x * encoder.scale + encoder.center) - targets
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(metrics["test"]["rmse"], rel=1e-4)


def test_config_file_defaults_match_the_dataclasses(cli):
    settings = OmegaConf.to_container(OmegaConf.create(cli("train", "--cfg", "job").out))
    del settings["dry_run"]
    assert parse_section(Config, settings) == Config()


def test_training_is_independent_of_the_test_split(cli, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2))
    for name, shift in (("a", 0), ("b", 50)):
        np.savez(name, x=x, y=x[:, 0] ** 2, x_test=x[:9] + shift, y_test=x[:9, 1] - shift)
        cli("train", "data=arrays", f"data.path={name}.npz", *TINY[1:], f"hydra.run.dir={name}")
    a, b = read_metrics(tmp_path / "a"), read_metrics(tmp_path / "b")
    assert a.pop("test") != b.pop("test")
    assert a == b


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.widht=3"], "Did you mean 'model.width'"),
        (["+model.widht=3"], "Did you mean 'model.width'"),
        (["lr=0.1"], "Did you mean optimizer.lr"),
        (["+epochs=3"], "Did you mean trainer.epochs"),
        (["model=mpl"], "mlp"),
        (["model.activation=rleu"], "Did you mean 'relu'"),
        (["optimizer.lr=fast"], "optimizer.lr must be a finite number"),
        (["model.dropout=1"], "model.dropout must be at least 0 and below 1"),
        (["model.depth=3"], "Use model=mlp"),
        (["model.basis=fourier"], "model=linear"),
        (["optimizer=lstsq"], "Add model=linear"),
        (["optimizer=lstsq", "model=linear", "data=moons"], "needs a regression task"),
        (["data=moons", "trainer.loss=huber"], "trainer.loss"),
        (["trainer.device=cuda:99"], "trainer.device=cuda:99"),
        (["model=mlp", "model.width=1000000"], "of memory"),
        (["data.path=cars.csv"], "data=table"),
        (["data=table", "data.path=gone.csv", "data.target=y"], "gone.csv"),
        (["data.path=données (1).csv"], "\"data.path='données (1).csv'\""),
        (["seed=1,2"], "-m"),
        (["seed=${nowhere}"], "nowhere"),
        (["-m", "optimizer.lr=0.1,-1"], "Job 1 (optimizer.lr=-1): optimizer.lr must be"),
        (["-m", "model.activation=relu,nope"], "Job 1 (activation=nope)"),
        (["-m", "seed=range(1000000000)"], "100,000 jobs"),
    ],
)
def test_invalid_setting_prints_one_line_and_writes_nothing(cli, tmp_path, arguments, message):
    error = cli("train", *arguments, "hydra.run.dir=out", "hydra.sweep.dir=out", status=1).err
    assert message in error
    assert error.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_divergence_is_reported(cli, tmp_path):
    arguments = ["optimizer=sgd", "optimizer.lr=1e6", "hydra.run.dir=run"]
    assert "Lower optimizer.lr" in cli("train", *TINY, *arguments, status=1).err
    assert read_metrics(tmp_path / "run")["status"] == "diverged"


def test_resuming_a_custom_loader_requires_trust(cli, tmp_path):
    (tmp_path / "conf/data").mkdir(parents=True)
    (tmp_path / "conf/data/mine.yaml").write_text(
        "name: custom\nloader: my_rows.load\narguments: {n: 50}\n"
    )
    (tmp_path / "my_rows.py").write_text(
        "import numpy as np\ndef load(n):\n    return np.sin(np.arange(n)), np.cos(np.arange(n))\n"
    )
    cli("train", "--config-dir", "conf", "data=mine", *TINY[1:], "hydra.run.dir=run")
    assert "--trust" in cli("resume", "run", "trainer.epochs=6", status=1).err
    cli("resume", "run", "trainer.epochs=6", "--trust")
    assert read_metrics(tmp_path / "run")["epochs"] == 6


def test_help_does_not_import_torch():
    script = (
        "import sys; from adaptnet.cli.main import COMMANDS, run_command\n"
        "assert not any(run_command([command, '--help']) for command in COMMANDS)\n"
        "assert 'torch' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "model: linear, mlp, shallow" in process.stdout


def test_unencodable_output_is_escaped(tmp_path):
    command = [sys.executable, "-m", "adaptnet", "train", *TINY, "hydra.run.dir='größe'"]
    variables = {**os.environ, "PYTHONIOENCODING": "ascii"}
    process = subprocess.run(command, capture_output=True, cwd=tmp_path, env=variables)
    assert process.returncode == 0, process.stderr
    assert rb"gr\xf6\xdfe" in process.stdout


@pytest.mark.parametrize("command", [["train"], ["tune"], ["train", "--dry-run"]])
def test_traceback_variable_prints_the_traceback(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADAPTNET_TRACEBACK", "1")
    assert main.run_command([*command, "model.activation=rleu"]) == 1
    assert "Traceback" in capsys.readouterr().err


def test_sgd_divergence_suggests_a_stable_initialization(cli):
    command = ["train", "optimizer=sgd", "optimizer.lr=0.06", "optimizer.momentum=0"]
    assert "model.init=torch" in cli(*command, "trainer.epochs=20", status=1).err
    cli(*command, "trainer.epochs=20", "model.init=torch")
