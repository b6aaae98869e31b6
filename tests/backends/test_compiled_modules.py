"""Whole runs of custom modules on the native backend, against the other backends."""

from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import user_modules
from torch import nn
from training_helpers import assert_same_run, read_metrics

import adaptnet
from adaptnet.backends import devices
from adaptnet.backends.native import job_tracing
from adaptnet.training import verifier


class EmptyParameter(nn.Linear):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.empty = nn.Parameter(torch.empty(0, 3))

    def forward(self, x):
        return super().forward(x) + self.empty.sum()


X = np.random.default_rng(0).normal(size=(1100, 6))
Y = np.stack([np.sin(X[:, 0]) + X[:, 1] * X[:, 2], X[:, 3] ** 2], axis=1)
SETTINGS = {"trainer.dtype": "float64", "trainer.epochs": 2, "trainer.batch_size": 100}
# The last batch is short. A batch of 700 rows is processed in chunks, unless it has BatchNorm.
CASES = {
    "dropout and batch norm": {"model": user_modules.DropoutResNet, "trainer.batch_size": 700},
    "chunks": {"model": user_modules.TabM, "trainer.batch_size": 700, "optimizer.clip_norm": 0.1},
    "top-k": {"model": user_modules.MixtureOfExperts, "optimizer.ema": 0.9},
    "frozen": {"model": user_modules.LoRA, "optimizer.weight_decay": 0.1},
    "rebound buffer": {"model": user_modules.MovingAverageNormalizer},
    "custom function": {"model": user_modules.GradientReversal, "optimizer": "sgd"},
    "empty parameter": {"model": EmptyParameter},
    "a batch and a split of 1 row": {
        "model": user_modules.FiLM,
        "trainer.loss": nn.SmoothL1Loss,
        "data.train_rows": 101,
        "data.test_fraction": 0.001,
    },
    "summed loss of a split": {"trainer.loss": nn.MSELoss(reduction="sum"), "model.width": 400},
    "muon": {"model": user_modules.Highway, "optimizer": "muon"},
    "second derivative": {
        "model": user_modules.NeuralODE,
        "trainer.objective": user_modules.OBJECTIVES["pinn_loss"],
    },
    "batch reduction": {
        "model": user_modules.FiLM,
        "trainer.objective": user_modules.OBJECTIVES["correlation_loss"],
    },
    **{
        name: {"model": user_modules.Highway, "optimizer._target_": f"torch.optim.{name}"}
        for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adamax", "RAdam")
    },
}


def train(directory, settings, x=X, y=Y, **arguments):
    overrides = SETTINGS | settings
    return adaptnet.train(x, y, overrides=overrides, folder=directory, verbose=False, **arguments)


@pytest.mark.parametrize("name", CASES)
def test_native_run_matches_the_torch_backend(name, tmp_path):
    actual, expected = (
        train(tmp_path / backend, CASES[name] | {"trainer.backend": backend})
        for backend in ("native", "torch")
    )
    metrics = read_metrics(tmp_path / "native")
    assert (metrics["backend"], metrics["target"]) == ("native", "cpu")
    for split in ("train", "val", "test"):
        assert metrics[split] == pytest.approx(read_metrics(tmp_path / "torch")[split], rel=1e-8)
    states = (model.to_torch().state_dict() for model in (actual, expected))
    torch.testing.assert_close(*states, rtol=0, atol=1e-8)


@pytest.mark.parametrize("optimizer", ["NAdam", "Adagrad"])
def test_job_has_the_same_bits_alone_swept_and_resumed(optimizer, tmp_path, cli):
    settings = {"model._target_": "user_modules.DropoutResNet", "trainer.dtype": "float32"}
    settings["trainer.epochs"] = 4
    settings |= {"optimizer._target_": f"torch.optim.{optimizer}", "trainer.backend": "native"}
    train(tmp_path / "alone", settings | {"seed": 1})
    train(tmp_path / "sweep", settings, sweep={"seed": [0, 1]})
    assert_same_run(tmp_path / "sweep" / "1", tmp_path / "alone")

    arguments = [f"++{key}={value}" for key, value in settings.items() if "epochs" not in key]
    cli("train", *arguments, "trainer.epochs=4", "hydra.run.dir=whole")
    cli("train", *arguments, "trainer.epochs=2", "hydra.run.dir=resumed")
    cli("resume", "resumed", "trainer.epochs=4", "--trust")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


class LogGamma(nn.Linear):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)

    def forward(self, x):
        return super().forward(x).square().add(1).lgamma()


def test_unsupported_operation_runs_batched_and_is_named(tmp_path, capsys):
    adaptnet.train(X, Y, overrides=SETTINGS | {"model": LogGamma}, folder=tmp_path)
    assert read_metrics(tmp_path)["backend"] == "torch"
    output = " ".join("".join(capsys.readouterr()).split())
    line = LogGamma.forward.__code__.co_firstlineno + 1
    assert f"aten.lgamma.default at test_compiled_modules.py, line {line}" in output


class Embedded(nn.Embedding):
    def __init__(self, n_in, n_out):
        super().__init__(5, n_out)

    def forward(self, x):
        return super().forward(x[:, 0].long())


def test_index_out_of_range_fails_as_in_pytorch(tmp_path):
    x = np.random.default_rng(0).integers(5, size=(20_000, 1)).astype(float)
    x[12_345] = 5  # No batch that is traced or compared has this row.
    settings = {"model": Embedded, "data.scaling": "none", "trainer.batch_size": 8}
    with pytest.raises(adaptnet.UserError, match="index out of range"):
        train(tmp_path, settings, x, x[:, 0] + 0.5)


class Noisy(LogGamma):
    def forward(self, x):
        return nn.Linear.forward(self, x + torch.poisson(x.abs()) * self.training)


class Branching(LogGamma):
    def forward(self, x):
        return nn.Linear.forward(self, x if x.sum() > 0 else -x)


@pytest.mark.parametrize("module", [Noisy, Branching])
def test_eager_fallback_names_the_line(module, tmp_path, capsys):
    adaptnet.train(X, Y, overrides=SETTINGS | {"model": module}, folder=tmp_path)
    output = " ".join("".join(capsys.readouterr()).split())
    line = module.forward.__code__.co_firstlineno + 1
    assert "trains eagerly" in output and f"at test_compiled_modules.py, line {line}" in output


def compute_scaled_loss(output, target):
    return (output - target).square() + (output - target).abs() / 40


def compute_normal_loss(output, target):
    return -torch.distributions.Normal(output, 1.0).log_prob(target)


# By name: the settings, and a sweep whose first job must not affect its second.
SWEEPS = {
    "unsupported optimizer argument": (
        {"optimizer._target_": "torch.optim.RMSprop"},
        {"optimizer.eps": [0.0, 1e-8]},
    ),
    "divisor equal to a marker width": (
        {"trainer.loss": compute_scaled_loss},
        {"model.width": [40, 8]},
    ),
    "failed run-time check": (
        {"trainer.loss": compute_normal_loss, "optimizer": "sgd"},
        {"optimizer.lr": [1e200, 0.01]},
    ),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_job_does_not_depend_on_the_first_job_of_its_sweep(name, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 1)  # Both jobs are in one pack.
    settings, sweep = SWEEPS[name]
    with suppress(adaptnet.UserError):  # The first job may fail.
        train(tmp_path / "sweep", settings, sweep=sweep)
    train(tmp_path / "alone", settings | {key: values[1] for key, values in sweep.items()})
    assert read_metrics(tmp_path / "alone")["backend"] == "native"
    assert_same_run(tmp_path / "sweep" / "1", tmp_path / "alone")


def test_activation_that_requires_its_real_width_compiles(tmp_path):
    settings = {"model.activation": lambda z: z.reshape(-1, 8, 8).softmax(2).flatten(1)}
    assert train(tmp_path, settings | {"model.width": 64}).metrics["backend"] == "native"


@pytest.mark.parametrize("settings", [{}, {"model": user_modules.Highway}])
def test_compiler_exception_selects_the_torch_backend(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(job_tracing, "_built_in_cache", {})
    monkeypatch.setattr(job_tracing, "build_schedule", Mock(side_effect=RecursionError))
    assert train(tmp_path, settings).metrics["backend"] == "torch"


class UnusedParameter(nn.Sequential):
    def __init__(self, n_in, n_out):
        super().__init__(nn.Linear(n_in, n_out))
        self.unused = nn.Parameter(torch.ones(2))


def test_exact_fit_stays_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(verifier, "_MIN_COMPILED_FLOPS", 1)
    settings = {"model": UnusedParameter, "optimizer": "sgd", "optimizer.lr": 0.1}
    settings |= {"trainer.dtype": "float32", "trainer.epochs": 100}
    metrics = train(tmp_path, settings, X, X.sum(1)).metrics
    assert metrics["backend"] == "native" and metrics["val"]["rmse"] < 1e-5


def test_nadam_resumes_exactly_if_the_first_parameter_is_unused(tmp_path, cli):
    arguments = [f"++model._target_={__name__}.UnusedParameter"]
    arguments += ["++optimizer._target_=torch.optim.NAdam"]
    cli("train", *arguments, "trainer.epochs=2", "hydra.run.dir=whole")
    cli("train", *arguments, "trainer.epochs=1", "hydra.run.dir=resumed")
    cli("resume", "resumed", "trainer.epochs=2", "--trust")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
