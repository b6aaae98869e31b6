"""Norms, residuals, Muon, averaging, μP, freezing and step budgets, against plain PyTorch."""

import math
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from training_helpers import create_config, create_members, train_to_completion

from adaptnet.backends.batch_loss import create_probe_dropout
from adaptnet.backends.batches import create_epoch_permutation, create_row_order
from adaptnet.config import ModelConfig
from adaptnet.errors import UserError
from adaptnet.models.mlp import MLP

parametrize_backends = pytest.mark.parametrize("backend", ["native", "torch"])
NORMS = {"layer": nn.LayerNorm, "rms": nn.RMSNorm, "batch": nn.BatchNorm1d, None: nn.Identity}
SGD = {"optimizer__name": "sgd", "optimizer__momentum": 0.9, "optimizer__lr": 0.02}


class ReferenceNetwork(nn.Module):
    def __init__(self, member):
        super().__init__()
        config = member.spec.config.model
        widths = [3, *config.hidden_widths, member.spec.task.output_count]
        self.residual, self.layers = config.residual, nn.ModuleList()
        for n_in, n_out in pairwise(widths):
            self.layers += [nn.Linear(n_in, n_out), NORMS[config.norm](n_out, eps=1e-5)]
        del self.layers[-1]
        initial = member.spec.network.state_dict(member.state.weights).values()
        self.double().load_state_dict(dict(zip(self.state_dict(), initial, strict=True)))

    def forward(self, x):
        z = self.layers[0](x)
        for norm, linear in zip(self.layers[1::2], self.layers[2::2], strict=True):
            branch = linear(torch.tanh(norm(z)))
            has_skip = self.residual and branch.shape == z.shape and linear is not self.layers[-1]
            z = z + branch if has_skip else branch
        return z


def create_pair(backend, kind="regression", **changes):
    config = create_config(**{"model__activation": "tanh", "trainer__keep": "last"} | changes)
    (member,) = create_members([config], kind, backend=backend)
    return member, ReferenceNetwork(member)


def iterate_batches(member):
    examples = member.spec.dataset.splits["train"]
    order = create_row_order(member.spec.config.seed, len(examples), member.spec.rows_per_epoch)
    for epoch in range(member.spec.total_epochs):
        permutation = create_epoch_permutation(epoch, member.spec.rows_per_epoch)
        for rows in torch.from_numpy(order[permutation]).split(16):
            yield examples.x[rows, :-1], examples.y[rows]


def train_reference(member, network, *optimizers, after_step=None, loss=functional.mse_loss):
    for x, y in islice(iterate_batches(member), member.spec.total_steps):
        network.zero_grad()
        loss(network(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
        if after_step:
            after_step(network)


def assert_trains_to(member, network, tolerance=1e-9):
    train_to_completion([member])
    best_weights = member.spec.network.state_dict(member.state.best_weights).values()
    for (name, expected), actual in zip(network.state_dict().items(), best_weights, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=name)
    test = member.spec.dataset.splits["test"]
    if member.spec.task.is_regression:
        loss = functional.mse_loss(network.eval()(test.x[:, :-1]), test.y).item()
        assert member.metrics["test"]["loss"] == pytest.approx(loss, abs=10 * tolerance)


@parametrize_backends
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_norms_and_residuals_match_torch_nn(backend, norm, residual):
    shape = {"model__width": [6, 6, 6, 9, 9], "model__norm": norm, "model__residual": residual}
    member, network = create_pair(backend, **shape, **SGD)
    train_reference(member, network, torch.optim.SGD(network.parameters(), 0.02, momentum=0.9))
    assert_trains_to(member, network)


@parametrize_backends
@pytest.mark.parametrize("rounding", ["bfloat16", "none"])
def test_muon_matches_torch_optim(backend, rounding, monkeypatch):
    """PyTorch orthogonalizes in bfloat16. Without that rounding, the two agree to 1e-9."""
    if rounding == "none":
        monkeypatch.setattr("torch.optim._muon.torch.bfloat16", torch.float64)
    muon = {"optimizer__name": "muon", "optimizer__momentum": 0.95, "optimizer__nesterov": True}
    member, network = create_pair(backend, **muon, optimizer__weight_decay=0.1, trainer__epochs=2)
    hidden = [layer.weight for layer in network.layers[:-1:2]]
    others = [p for p in network.parameters() if not any(p is matrix for matrix in hidden)]
    optimizers = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, weight_decay=0.1),
    ]
    train_reference(member, network, *optimizers)
    assert_trains_to(member, network, 1e-9 if rounding == "none" else 3e-3)


@parametrize_backends
def test_ema_weights_are_scored_and_saved(backend):
    member, network = create_pair(backend, optimizer__ema=0.9, model__norm="layer", **SGD)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.SGD(network.parameters(), 0.02, momentum=0.9)
    train_reference(member, network, optimizer, after_step=average.update_parameters)
    assert_trains_to(member, average.module)


@parametrize_backends
@pytest.mark.parametrize(
    ("name", "factors"),
    [("adamw", [1, 1, 1 / 4, 1, 1 / 2, 1]), ("sgd", [4, 4, 1 / 2, 2, 1 / 2, 1])],
)
def test_mup_scales_learning_rate_per_layer(backend, name, factors):
    settings = {"model__init": "mup", "model__width": [256, 128], "trainer__epochs": 1}
    member, network = create_pair(
        backend, **settings, optimizer__name=name, optimizer__weight_decay=0.1
    )
    groups = [
        {"params": [p], "lr": 0.01 * f} for p, f in zip(network.parameters(), factors, strict=True)
    ]
    optimizer_class = torch.optim.SGD if name == "sgd" else torch.optim.AdamW
    train_reference(member, network, optimizer_class(groups, weight_decay=0.1))
    assert_trains_to(member, network)


@pytest.mark.parametrize(
    ("backend", "loss"), [("native", "mse"), ("torch", "mse"), ("torch", "own_parts.squared")]
)
def test_frozen_layers_and_their_statistics_stay_fixed(backend, loss):
    frozen = {"model__freeze": 1, "model__norm": "batch", "optimizer__clip_norm": 0.2}
    member, network = create_pair(
        backend, **frozen, **SGD, optimizer__weight_decay=0.1, trainer__loss=loss
    )
    network.layers[:2].requires_grad_(False).eval()
    optimizer = torch.optim.SGD(network.parameters(), 0.02, momentum=0.9, weight_decay=0.1)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(network.parameters(), 0.2) is None or None
    )
    train_reference(member, network, optimizer)
    assert_trains_to(member, network)


@parametrize_backends
@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_squared_error_for_classification(backend, kind):
    def loss(z, y):
        return functional.mse_loss(
            z, 2 * y - 1 if kind == "binary" else torch.eye(4)[y[:, 0]].double()
        )

    member, network = create_pair(backend, kind, trainer__loss="mse")
    train_reference(member, network, torch.optim.Adam(network.parameters(), 0.01), loss=loss)
    assert_trains_to(member, network)
    test = member.spec.dataset.splits["test"]
    assert member.metrics["test"]["loss"] == pytest.approx(
        loss(network(test.x[:, :-1]), test.y).item()
    )


@parametrize_backends
def test_step_budget_stops_and_resumes_mid_epoch(backend):
    member, network = create_pair(backend, trainer__steps=13, trainer__eval_every=2)
    (shorter,) = train_to_completion(
        [create_pair(backend, trainer__steps=7, trainer__eval_every=2)[0]]
    )
    train_reference(member, network, torch.optim.Adam(network.parameters(), 0.01))
    assert_trains_to(member, network)
    assert (member.build_summary()["steps"], member.state.history_epochs) == (13, [2, 3])

    extended = create_pair(backend, trainer__steps=13, trainer__eval_every=2)[0]
    extended.state = shorter.state
    assert_trains_to(extended, network)


@parametrize_backends
def test_sparse_evaluation_and_tracking_do_not_affect_training(backend):
    tracked = {"trainer__eval_every": 4, "trainer__track": ["train", "test", "weight_norm"]}
    configs = [create_config(**tracked, trainer__epochs=n, trainer__keep="last") for n in (10, 7)]
    sparse, shorter = train_to_completion(create_members(configs, backend=backend))
    (plain,) = train_to_completion(
        create_members([create_config(trainer__epochs=10)], backend=backend)
    )
    assert (sparse.state.history_epochs, shorter.state.history_epochs) == ([4, 8, 10], [4, 7])
    expected = np.array(plain.state.history)[[3, 7, 9]]
    np.testing.assert_allclose(np.array(sparse.state.history)[:, :6], expected, atol=1e-12)

    last = dict(zip(sparse.spec.history_columns, sparse.state.history[-1], strict=True))
    for split in ("train", "test"):
        assert last[f"rmse/{split}"] == pytest.approx(sparse.metrics[split]["rmse"])
    module = sparse.spec.network.create_module(sparse.state.best_weights)
    assert last["weight_norm/layer2"] == pytest.approx(module[2].weight.norm().item())
    parameters = nn.utils.parameters_to_vector(module.parameters())
    assert last["weight_norm"] == pytest.approx(parameters.norm().item())


def test_tracked_test_split_does_not_affect_model_selection():
    config = create_config(trainer__track=["test"], trainer__patience=3, trainer__epochs=80)
    (clean,), (corrupted,) = create_members([config]), create_members([config])
    corrupted.spec.dataset.splits["test"].x[:, :-1] = math.nan
    train_to_completion([clean]), train_to_completion([corrupted])
    assert corrupted.status == "finished"
    assert corrupted.build_summary()["stopped_by"] == "patience"
    assert torch.equal(clean.state.best_weights, corrupted.state.best_weights)


@pytest.mark.parametrize(
    ("init", "variance"),
    [("torch", 1 / 3 / 400), ("he", 2 / 400), ("glorot", 2 / 700), ("siren", 2 / 400 / 30**2)],
)
def test_initial_variances(init, variance):
    config = ModelConfig("mlp", (400, 300), activation="sine", init=init, init_scale=3.0)
    mlp = MLP(config, 5, 2)
    module = mlp.create_module(mlp.create_initial_weights(0, torch.float64))
    assert module[2].weight.var().item() == pytest.approx(9 * variance, rel=0.02)
    assert module[1](torch.tensor(0.01)) == pytest.approx(
        math.sin(0.3 if init == "siren" else 0.01)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__freeze": 3}, "at most 2"),
        ({"model__init": "siren"}, "activation=sine"),
        ({"model__name": "linear", "optimizer__name": "muon"}, "has none"),
        ({"model__norm": "batch", "trainer__batch_size": 1}, "2 or more"),
        ({"data__test_fraction": 0, "trainer__track": ["test"]}, "no test rows"),
    ],
)
def test_invalid_option_raises_user_error(changes, message):
    with pytest.raises(UserError, match=message):
        create_members([create_config(**changes)])


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_partial_batch_stays_finite_through_many_norms(norm):
    changes = {"model__width": 8, "model__depth": 24, "model__norm": norm, "trainer__epochs": 1}
    config = create_config(trainer__dtype="float32", trainer__batch_size=17, **changes)
    (member,) = train_to_completion(create_members([config], backend="native"))
    assert member.spec.rows_per_epoch % member.spec.batch_size and member.status == "finished"


def test_rrelu_compiles_with_uniform_slopes():
    (member,) = train_to_completion(
        create_members([create_config(model__activation="torch.nn.RReLU")])
    )
    assert (member.spec.backend, member.status) == ("native", "finished")
    x = -torch.ones(400, 50, dtype=torch.float64)
    with create_probe_dropout(len(x)):
        slopes = -torch.nn.RReLU(0.1, 0.5)(x)
    quantiles = torch.linspace(0, 1, 5, dtype=torch.float64)
    torch.testing.assert_close(slopes.quantile(quantiles), 0.1 + 0.4 * quantiles, rtol=0, atol=0.01)
