"""Overrides, interpolations, callbacks and job options behave as in any Hydra app."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from training_helpers import read_metrics, read_results

import adaptnet

SWEEP = ["train", "-m", "trainer.epochs=1", "data.rows=50", "hydra.sweep.dir=out"]
LOADER = """
import os
import numpy as np

def load():
    x = np.arange(float(os.environ["ROW_COUNT"]))[:, None]
    return x, x[:, 0] / 3
"""


def list_values(key):
    return [row[key] for row in read_results(Path("out"))]


def test_none_can_be_swept_from_python(tmp_path):
    sweep = {"model.norm": [None, "layer"], "optimizer.clip_norm": [None, 0.5]}
    model = adaptnet.train(
        overrides=["trainer.epochs=1"], sweep=sweep, folder=tmp_path, verbose=False
    )
    configs = [adaptnet.load(tmp_path / job).config for job in "0123"]
    assert [config.model.norm for config in configs] == [None, None, "layer", "layer"]
    assert [row["optimizer.clip_norm"] for row in read_results(tmp_path)] == ["null", "0.5"] * 2
    assert model.sweep.ensemble({"optimizer.clip_norm": None}).members
    assert adaptnet.inspect(tmp_path, x="optimizer.clip_norm").exists()


def test_glob_selects_group_configs(cli):
    cli(*SWEEP, "optimizer=glob(ad*)")
    assert list_values("optimizer") == ["adam", "adamw"]
    cli("resume", "out", "optimizer=glob(s*)")
    assert list_values("optimizer") == ["adam", "adamw", "sgd"]
    assert "matches no config" in cli("train", "-m", "optimizer=glob(x*)", status=1).err


class DirectoryRecorder(Callback):
    def on_job_start(self, config, **kwargs):
        Path(HydraConfig.get().runtime.output_dir, "started").write_text(str(config.seed))

    def on_job_end(self, config, job_return, **kwargs):
        Path(job_return.hydra_cfg.hydra.runtime.output_dir, "ended").touch()


def test_jobs_and_callbacks_see_their_output_directory(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "recorders", sys.modules[__name__])
    callback = "+hydra.callbacks.record._target_=recorders.DirectoryRecorder"
    cli(*SWEEP, "seed=4,5", "+where=${hydra:runtime.output_dir}", callback)
    job = tmp_path / "out/1"
    assert json.loads((job / "run.json").read_text())["settings"]["where"] == str(job)
    assert (job / "started").read_text() == "5" and (job / "ended").exists()


class EventRecorder(Callback):
    def __getattribute__(self, name):
        def record_event(**kwargs):
            with Path("events").open("a") as file:
                print(name, file=file)

        return record_event if name.startswith("on_") else super().__getattribute__(name)


@pytest.mark.parametrize(
    ("arguments", "expected_events"),
    [
        ("", "run_start job_start job_end run_end"),
        ("-m", "multirun_start job_start job_end multirun_end"),
        ("hydra.mode=MULTIRUN", "multirun_start job_start job_end multirun_end"),
        ("-m hydra/sweeper=basic", "multirun_start job_start job_end multirun_end"),
        ("-m hydra/launcher=basic", "multirun_start job_start job_end multirun_end"),
    ],
)
def test_callbacks_are_called_in_order(cli, monkeypatch, arguments, expected_events):
    monkeypatch.setitem(sys.modules, "recorders", sys.modules[__name__])
    callback = "+hydra.callbacks.record._target_=recorders.EventRecorder"
    cli("train", "trainer.epochs=1", "data.rows=50", callback, *arguments.split())
    assert Path("events").read_text().replace("on_", "").split() == expected_events.split()


def test_missing_config_directory_is_reported(cli):
    assert "absent' not found" in cli("train", "--config-dir", "absent", status=1).err


def test_list_item_can_be_swept(cli):
    cli(*SWEEP, "model=mlp", "model.width=[3,4]", "model.width.0=5,6")
    assert [adaptnet.load(f"out/{job}").config.model.hidden_widths for job in "01"] == [
        (5, 4),
        (6, 4),
    ]


def test_chdir_preserves_relative_paths_and_imports(cli, tmp_path):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{i / 7},{i / 3}\n" for i in range(40)))
    Path("local_callback.py").write_text("def touch(*_):\n    open('touched', 'w').close()")
    job = ["data=table", "data.path=rows.csv", "data.target=y", "trainer.epochs=1"]
    job += ["hydra.job.chdir=true", "trainer.callbacks=local_callback.touch"]
    cli("train", *job, "hydra.run.dir=run")
    assert read_metrics(tmp_path / "run")["status"] == "finished"
    assert (tmp_path / "run/touched").exists()
    assert "hydra/launcher=basic" in cli("train", "-m", *job, "seed=0,1", status=1).err


@pytest.mark.parametrize("option", ["samples=4", "zip=[seed]"])
def test_sweeper_options_are_rejected_without_multirun(cli, option):
    assert "would have no effect" in cli("train", f"hydra.sweeper.{option}", status=1).err


def test_packed_launcher_rejects_another_app(tmp_path):
    (tmp_path / "hydra/launcher").mkdir(parents=True)
    target = "_target_: hydra_plugins.adaptnet_launcher.PackedLauncher"
    (tmp_path / "hydra/launcher/packed.yaml").write_text(target)
    code = "import hydra\n@hydra.main('.', version_base='1.3')\ndef main(config): pass\nmain()"
    (tmp_path / "app.py").write_text(code)
    command = [sys.executable, "-P", "app.py", "-m", "hydra/launcher=packed", "+x=1,2"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "adaptnet.train(sweep=" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("arguments", "expected_steps"),
    [
        (["+hydra.job.env_set.ROW_COUNT=${oc.env:SECRET}"], ["34", "34"]),
        (["+hydra.job.env_set.ROW_COUNT=1${hydra.job.num}", "hydra/launcher=basic"], ["20", "22"]),
    ],
)
def test_resume_restores_environment_variables(cli, monkeypatch, arguments, expected_steps):
    monkeypatch.setenv("SECRET", "17.000")
    Path("counted_rows.py").write_text(LOADER)
    data = ["data=custom", "data.loader=counted_rows.load", "data.val_fraction=0"]
    data += ["data.test_fraction=0", "trainer.batch_size=1", "trainer.epochs=1"]
    cli("train", "-m", *data, "seed=0,1", "hydra.sweep.dir=out", *arguments)
    cli("resume", "out", "trainer.epochs=2", "--trust")
    assert list_values("steps") == expected_steps
    assert "17.000" not in Path("out/sweep.json").read_text()


def test_multirun_yaml_is_written_before_training(cli):
    Path("watcher.py").write_text(
        "import os\ndef check(*_): assert os.path.exists('out/multirun.yaml')"
    )
    cli(*SWEEP, "seed=0,1", "trainer.callbacks=watcher.check")
    assert list_values("status") == ["finished"] * 2
