"""Epochs and jobs are selected by what training minimizes, or by `trainer.monitor`."""

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn

import adaptnet
from adaptnet.storage.sweep_manifest import Sweep
from adaptnet.sweeps.job_results import JobResult, compute_sweeper_objective

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 2))
NOISE = rng.normal(size=400)
LR_SWEEP = {"optimizer.lr": [1e-6, 1e-2]}


def pinball_loss(output, target):
    return torch.maximum(0.9 * (target - output), 0.1 * (output - target))


def r2(prediction, target):
    return r2_score(target, prediction)


def fit_doubled_input(network, x, y):
    return (network(x) - 2 * x[:, :1]).square().mean()


def fit_derivative(network, x, y):
    output = network(x.requires_grad_())
    (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return (gradient - 1).square().mean()


@pytest.fixture
def train(tmp_path):
    def train_model(settings, y=NOISE, **arguments):
        settings = {"trainer.epochs": 20, "model.width": 8, **settings}
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        return adaptnet.train(
            X, y, overrides=settings, folder=directory, verbose=False, **arguments
        )

    return train_model


@pytest.mark.parametrize("halving", [None, 2])
def test_sweep_ranks_by_custom_loss(train, halving):
    model = train({"trainer.loss": pinball_loss}, sweep=LR_SWEEP, halving=halving)
    assert (model.config.optimizer.lr, model.sweep.metric) == (1e-2, "val.loss")
    assert np.mean(model.predict(X) >= NOISE) == pytest.approx(0.9, abs=0.06)
    job = Sweep.from_directory(model.sweep.folder).jobs[1]
    assert (
        compute_sweeper_objective(job.run_directory, [JobResult.read(job)])
        == model.metrics["val"]["loss"]
    )


def test_jobs_with_different_losses_are_ranked_by_rmse(train):
    model = train({}, sweep={"trainer.loss": [pinball_loss, nn.MSELoss]})
    assert model.sweep.metric == "val.rmse" and model.config.trainer.loss.endswith("MSELoss")
    assert train({"trainer.loss": "l1"}, sweep=LR_SWEEP).sweep.metric == "val.rmse"


@pytest.mark.parametrize("function", [fit_doubled_input, fit_derivative])
def test_best_epoch_minimizes_validation_objective(train, function):
    model = train({"trainer.objective": function, "model.activation": "tanh"}, sweep=LR_SWEEP)
    history = model.history()
    assert model.metrics["best_epoch"] == history["loss/val"].argmin() + 1 > 10
    assert history["mse/val"].argmin() < 5
    dataset = adaptnet.data.prepare_dataset(
        adaptnet.data.create_memory_source(X, NOISE, model.config.data),
        model.config.data,
        "float32",
    )
    expected = function(model.to_torch(), torch.tensor(dataset.val.x), None).item()
    assert model.metrics["val"]["loss"] == pytest.approx(expected, rel=1e-4)


def test_monitor_mode_is_inferred_for_custom_metric(train):
    model = train({"trainer.metrics": [r2], "trainer.monitor": "r2"}, X[:, 0], sweep=LR_SWEEP)
    assert model.metrics["monitor"] == {"metric": "r2", "mode": "max"}
    assert model.config.optimizer.lr == 1e-2
    assert model.metrics["val"]["r2"] == pytest.approx(model.history()["r2/val"].max())
    job = Sweep.from_directory(model.sweep.folder).jobs[1]
    values = [
        compute_sweeper_objective(job.run_directory, [JobResult.read(job)], is_max)
        for is_max in (False, True)
    ]
    assert values == [-model.metrics["val"]["r2"], model.metrics["val"]["r2"]]


def test_early_stopping_uses_monitor(train):
    settings = {"trainer.monitor": "mae", "trainer.monitor_mode": "max", "trainer.patience": 2}
    metrics = train(settings, X[:, 0]).metrics
    assert (metrics["best_epoch"], metrics["epochs"], metrics["stopped_by"]) == (1, 3, "patience")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer.monitor": "rsme"}, "Did you mean 'rmse'"),
        ({"trainer.monitor_mode": "max"}, "only with a trainer.monitor"),
        ({"trainer.monitor": "mae", "data.val_fraction": 0}, "with validation rows"),
        ({"trainer.monitor": "mae", "trainer.keep": "accuracy"}, "conflicts"),
    ],
)
def test_invalid_monitor_is_rejected(train, settings, message):
    with pytest.raises(adaptnet.UserError, match=message):
        train(settings)


def test_tune_selects_recipes_by_monitor(tmp_path):
    recipes = [{"optimizer.lr": 0}, {"optimizer.lr": 0.03}]
    settings = {"tune.recipes": recipes, "tune.folds": 3, "trainer.epochs": 5, "model.width": 8}
    errors = [
        adaptnet.tune(
            X,
            X[:, 0],
            overrides=settings | {"trainer.monitor": "mae", "trainer.monitor_mode": mode},
            folder=tmp_path / mode,
            verbose=False,
        ).metrics["val"]["mae"]
        for mode in ("min", "max")
    ]
    assert errors[0] < errors[1] / 2


class SigmoidOutput(nn.Sequential):
    def __init__(self, n_in, n_out, width):
        super().__init__(nn.Linear(n_in, n_out), nn.Sigmoid())


def test_scaling_none_disables_target_scaling(train):
    y = 1 / (1 + np.exp(-X[:, 0]))
    settings = {"model": SigmoidOutput, "data.scaling": "none", "optimizer.lr": 0.05}
    assert train(settings, y).metrics["test"]["rmse"] < 0.01
    assert train(settings | {"data.target_scaling": "standard"}, y).metrics["test"]["rmse"] > 0.1


@pytest.mark.parametrize("loss", ["mse", "poisson"])
def test_large_unscaled_targets_do_not_count_as_divergence(train, loss):
    model = train({"data.scaling": "none", "trainer.loss": loss}, 1e5 + 1e4 * X[:, 0])
    assert model.metrics["status"] == "finished" and model.encoder.target_scale.tolist() == [1]
    assert model.verdict["scores"]["constant"]["rmse"] == pytest.approx(1e4, rel=0.3)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_tied_logits_predict_first_class(cli, backend):
    settings = [
        "data=blobs",
        "model=mlp",
        "model.init_scale=0",
        "optimizer.lr=0",
        "trainer.epochs=1",
    ]
    cli("train", *settings, f"trainer.backend={backend}", "hydra.run.dir=run")
    model = adaptnet.load("run")
    expected = np.mean(model.load_dataset().test.y == 0)
    assert model.metrics["test"]["accuracy"] == pytest.approx(expected)
    assert model.verdict["scores"]["model"]["accuracy"] == pytest.approx(expected)
