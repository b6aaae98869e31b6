"""`optimizer.scheduler` and `optimizer.groups` through the command line and the Python API."""

import functools
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from training_helpers import TINY, assert_same_run, read_metrics

import adaptnet

PAGE = (Path(__file__).parents[2] / "docs/schedulers.md").read_text(encoding="utf-8")
X = np.random.default_rng(0).normal(size=(80, 3))
Y = X[:, 0] * X[:, 1]
TARGET = "optimizer.scheduler._target_=torch.optim.lr_scheduler."


def read_snippet(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1].replace("\\\n", "")


def test_documented_examples(cli, tmp_path):
    cli(*shlex.split(read_snippet("sh"))[1:], "hydra.sweep.dir=sweep")
    variables = {"__name__": "notebook"}
    exec(read_snippet("python"), variables)

    final_rates = [adaptnet.load(tmp_path / f"sweep/{i}").history()["lr"][-1] for i in range(4)]
    assert final_rates == pytest.approx([0.01 * 0.3**3, 0.01 * 0.7**3] * 2)
    assert variables["rates"][-1] == pytest.approx(0.01 / (1 + 499 / 100))


def test_extended_run_equals_uninterrupted_run(cli, tmp_path):
    arguments = [*TINY, f"{TARGET}ReduceLROnPlateau", "optimizer.scheduler.patience=1"]
    arguments += ["optimizer.scheduler.threshold=0.5"]
    cli("train", *arguments, "trainer.epochs=9", "hydra.run.dir=whole")
    cli("train", *arguments, "hydra.run.dir=resumed")

    cli("resume", "resumed", "trainer.epochs=9")  # PyTorch's schedulers need no --trust.

    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert read_metrics(tmp_path / "resumed")["lr_reductions"] >= 2


@pytest.mark.parametrize(
    "scheduler",
    [
        functools.partial(lr_scheduler.ExponentialLR, gamma=0.5),
        lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    ],
)
def test_python_objects_as_scheduler(scheduler, tmp_path):
    settings = {"optimizer.lr": 0.1, "optimizer.scheduler": scheduler, "trainer.epochs": 3}
    model = adaptnet.train(X, Y, optimizer=torch.optim.SGD, overrides=settings, folder=tmp_path)

    assert model.metrics["backend"] == "native"
    assert model.history()["lr"] == pytest.approx([0.1, 0.05, 0.025])


@pytest.mark.parametrize(
    "scheduler",
    [
        lr_scheduler.ReduceLROnPlateau,
        functools.partial(lr_scheduler.OneCycleLR, max_lr=0.01, epochs=6, steps_per_epoch=7),
    ],
)
def test_refit_anneals_over_its_own_length(scheduler, tmp_path):
    settings = {"optimizer.scheduler": scheduler, "trainer.epochs": 6, "trainer.batch_size": 8}
    settings |= {"trainer.refit": True, "trainer.keep": "last"}
    adaptnet.train(X, Y, overrides=settings, folder=tmp_path)

    assert read_metrics(tmp_path / "refit")["steps"] == 60
    assert adaptnet.load(tmp_path / "refit").history()["lr"][-1] < 1e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", f"{TARGET}LinearLR"], "cannot take optimizer.scheduler"),
        (["train", "model=linear", "optimizer=lstsq", f"{TARGET}LinearLR"], "no effect"),
        (["train", "data.val_fraction=0", f"{TARGET}ReduceLROnPlateau"], "validation rows"),
        (["train", "-m", "optimizer.lr=0.1,0.2", f"{TARGET}OneCycleLR"], "their own max_lr"),
    ],
)
def test_conflicting_settings_are_refused(cli, arguments, message):
    assert message in cli(*arguments, status=1).err
