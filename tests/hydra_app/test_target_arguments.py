"""A custom model or optimizer receives exactly the keys that the user set as arguments."""

import functools
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml

from adaptnet.cli import train as train_command
from adaptnet.custom_code import instantiate_arguments, locate
from adaptnet.hydra_app.compose import JobComposer
from adaptnet.hydra_app.python_values import to_overrides
from adaptnet.hydra_app.standalone import compose_sweep
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps import runner
from adaptnet.sweeps.planner import ValidatedJobs

CUSTOM_CONFIGS = ["--config-dir", "conf", "model=mine", "optimizer=mine"]


class Net(torch.nn.Linear):
    def __init__(self, n_in, n_out, **options):
        super().__init__(n_in, n_out)


@pytest.fixture
def plan_jobs(cli, monkeypatch):
    """Write custom configs, and return a function that lists a command's jobs by a dry run."""
    for group, text in {
        "model": "_target_: my_code.Net\nhidden: 48\nwidth: 64\n",
        "optimizer": "_target_: torch.optim.RMSprop\nlr: 0.01\nalpha: 0.9\n_partial_: true\n",
    }.items():
        Path("conf", group).mkdir(parents=True)
        Path("conf", group, "mine.yaml").write_text(text)

    def plan_dry_run(*arguments):
        plans = []
        with monkeypatch.context() as patch:
            patch.setattr(runner, "validate_jobs", lambda *_: ValidatedJobs())
            patch.setattr(train_command, "finish_command", lambda plan, trust: plans.append(plan))
            cli("train", *arguments, "--dry-run")
        return plans[0].sweep.jobs

    return plan_dry_run


@pytest.mark.parametrize("mode_arguments", [[], ["-m"], ["-m", "seed=${hydra:job.num}"]])
def test_arguments_may_share_a_built_in_name_or_value(plan_jobs, mode_arguments):
    overrides = ["model.dropout=0.0", "+optimizer.eps=1e-8", "optimizer.schedule=cosine"]
    (job,) = plan_jobs(*CUSTOM_CONFIGS, *overrides, *mode_arguments)
    assert job.config.model.arguments == {"hidden": 48, "width": 64, "dropout": 0.0}
    assert job.config.optimizer.arguments == {"lr": 0.01, "alpha": 0.9, "eps": 1e-8}
    assert job.config.optimizer.schedule == "cosine"
    saved_config = yaml.safe_load(job.save_config())
    assert saved_config["model"].keys() == {"_target_", "hidden", "width", "dropout"}


def test_built_in_configs_neither_add_nor_replace_arguments(plan_jobs):
    (job,) = plan_jobs("experiment=three_joints", *CUSTOM_CONFIGS)
    assert job.config.model.arguments == {"hidden": 48, "width": 64}
    assert job.config.optimizer.arguments == {"lr": 0.01, "alpha": 0.9}


def test_cfg_prints_only_the_arguments(cli, plan_jobs):
    config = yaml.safe_load(
        cli("train", "experiment=three_joints", *CUSTOM_CONFIGS, "--cfg", "job").out
    )
    assert config["model"] == {"_target_": "my_code.Net", "hidden": 48, "width": 64}
    assert config["optimizer"]["lr"] == 0.01
    assert "momentum" not in config["optimizer"]


def test_target_can_be_set_on_the_command_line(plan_jobs):
    (job,) = plan_jobs("+model._target_=my_code.Net", "+model.depth=1", "model.hidden=3")
    assert job.config.model.arguments == {"depth": 1, "hidden": 3}


def test_swept_arguments_reuse_the_base_config(plan_jobs, monkeypatch):
    monkeypatch.setattr(JobComposer, "compose_with_hydra", Mock(side_effect=AssertionError))
    jobs = plan_jobs("-m", *CUSTOM_CONFIGS, "model.hidden=16,48", "+optimizer.centered=true,false")
    values = [
        (j.config.model.arguments["hidden"], j.settings["optimizer"]["centered"]) for j in jobs
    ]
    assert values == [(16, True), (16, False), (48, True), (48, False)]


def test_sweep_mixes_custom_and_built_in_models(plan_jobs):
    custom_job, mlp_job = plan_jobs("-m", "--config-dir", "conf", "model=mine,mlp", "model.width=8")
    assert custom_job.config.model.arguments == {"hidden": 48, "width": 8}
    assert mlp_job.config.model.hidden_widths == (8, 8, 8)


def test_missing_argument_error_suggests_force_add(cli, plan_jobs):
    assert "++model.blocks=2" in cli("train", *CUSTOM_CONFIGS, "model.blocks=2", status=1).err


def test_tune_passes_only_user_keys_to_custom_model(cli, plan_jobs):
    search = ["tune.folds=3", "tune.effort=0.01", "trainer.epochs=1", "hydra.run.dir=tune"]
    cli("tune", *CUSTOM_CONFIGS, f"model._target_={__name__}.Net", *search)
    for job in Sweep.from_directory(Path("tune/search")).jobs:
        assert job.config.model.arguments == {"hidden": 48, "width": 64}
        assert job.config.optimizer.arguments == {"lr": 0.01, "alpha": 0.9}


def test_python_objects_and_partials_become_import_paths(tmp_path):
    def loss(output, target):
        return (output - target).abs()

    settings = {
        "model.hidden": 48,
        "model": functools.partial(Net, hidden=3, activation=torch.nn.Tanh),
        "optimizer": torch.optim.RMSprop,
        "trainer.loss": loss,
        "trainer.metrics": [loss],
    }
    overrides = to_overrides(settings, ["optimizer.alpha=0.9"], {"optimizer.lr": [0.01, 0.1]})
    config = compose_sweep(overrides, tmp_path).jobs[0].config
    assert locate(config.model._target_, "model") is Net
    assert instantiate_arguments(config.model.arguments, "model") == {
        "hidden": 48,
        "activation": torch.nn.Tanh,
    }
    assert config.optimizer.arguments == {"alpha": 0.9, "lr": 0.01}
    assert (
        locate(config.trainer.loss, "loss") is locate(config.trainer.metrics[0], "metric") is loss
    )


def test_python_objects_can_be_swept(tmp_path):
    models = [functools.partial(Net, hidden=3), Net(1, 1), "mlp"]
    jobs = compose_sweep(to_overrides({}, [], {"model": models}), tmp_path).jobs
    assert jobs[0].config.model.arguments == {"hidden": 3}
    assert locate(jobs[1].config.model._target_, "model") is models[1]
    assert jobs[2].config.model.hidden_widths == (192, 192, 192)
    assert jobs[0].label.endswith("Net(hidden=3)")


def test_tune_with_a_custom_optimizer_requires_trust_to_resume(cli, plan_jobs):
    overrides = [
        "data.rows=40",
        "tune.folds=3",
        "tune.seconds=1",
        "trainer.epochs=1",
        "model.width=4",
    ]
    cli("tune", "--config-dir", "conf", "optimizer=mine", *overrides, "hydra.run.dir=out")
    for job in Sweep.from_directory(Path("out/search")).jobs:
        assert job.config.optimizer.arguments == {"lr": 0.01, "alpha": 0.9}
    Path("out/metrics.json").unlink()
    assert "adaptnet resume out --trust" in cli("train", "hydra.run.dir=out", status=1).err
    assert "torch.optim.RMSprop" in cli("resume", "out", status=1).err
    cli("resume", "out", "--trust")
