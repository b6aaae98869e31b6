"""Predicting, evaluating, exporting and inspecting raw tensors and free outputs."""

import json
from itertools import batched

import numpy as np
import pandas as pd
import pytest
import torch
from benchmarks.peers import research_workloads as code
from torch import nn
from torch.nn import functional

import adaptnet
from adaptnet import DataWarning, UserError

pytestmark = pytest.mark.filterwarnings("error::adaptnet.DataWarning")
EAGER = {"trainer.backend": "torch", "trainer.epochs": 2}
SAMPLED = EAGER | {"data": "sampler", "data.rows": 40, "data.epoch_steps": 2}
TOKENS = torch.randint(7, (60, 2, 3), generator=torch.Generator().manual_seed(0))


def train(directory, settings, *data, **options):
    options = {"verbose": False} | options
    return adaptnet.train(*data, overrides=settings, folder=directory / "run", **options)


class TokenModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def forward(self, tokens):
        assert tokens.dtype == torch.int64
        hidden = self.embedding(tokens)
        return self.head(hidden), hidden.sum((1, 2)), self.head.weight.square().mean()


def compute_token_loss(network, x, y, weight=0.5):
    logits, _, penalty = network(x)
    noisy = logits + torch.randn_like(logits)
    entropy = functional.cross_entropy(noisy.flatten(0, 2), y.flatten())
    return {"loss": entropy + weight * penalty, "entropy": entropy}


TOKEN_SETTINGS = {"data.raw": True, "model": TokenModel, "trainer.objective": compute_token_loss}


@pytest.fixture(scope="module")
def token_model(tmp_path_factory):
    settings = TOKEN_SETTINGS | {"trainer.epochs": 2}
    held_out = {"data.val_fraction": 0.5, "data.test_fraction": 0}
    loader = {"data": "custom", "data.loader": f"{__name__}.load_tokens"}
    return train(tmp_path_factory.mktemp("tokens"), settings | held_out | loader)


def load_tokens():
    return TOKENS, (TOKENS + 1) % 7


def test_predict_returns_module_outputs(token_model):
    expected = [x.detach().numpy() for x in token_model.to_torch()(TOKENS)]
    for rows in (TOKENS, TOKENS.double().numpy(), torch.utils.data.TensorDataset(TOKENS)):
        actual = token_model.predict(rows)
        assert isinstance(actual, tuple)
        np.testing.assert_equal(list(actual), expected)
    assert "model of compute_token_loss" in repr(token_model)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (TOKENS.mT, {}, r"shape \(rows, 2, 3\), got \(60, 3, 2\)"),
        (TOKENS + 0.5, {}, r"int64 values, as in training, got \d\.5 in row 1"),
        (TOKENS * np.nan, {}, "got nan"),
        (TOKENS + 7, {}, "index out of range"),
        (TOKENS, {"interval": 0.9}, "An interval needs outputs that estimate targets"),
        (TOKENS, {"explain": True}, "An explanation needs"),
        (TOKENS, {"threshold": 0.5}, "A threshold or a positive class needs"),
    ],
)
def test_predict_refuses_invalid_rows_and_options(token_model, rows, options, message):
    with pytest.raises(UserError, match=message):
        token_model.predict(rows, **options)


def test_cli_writes_flat_columns_from_npz_and_csv(token_model, cli):
    np.savez("rows.npz", x=TOKENS)
    frame = pd.DataFrame(TOKENS.flatten(1).numpy(), columns=[f"x{i}" for i in range(1, 7)])
    frame.iloc[:, ::-1].to_csv("rows.csv", index=False)
    logits, hidden, _ = token_model.predict(TOKENS)
    for name in ("rows.npz", "rows.csv"):
        cli("predict", token_model.folder, name, "-o", "out.csv", "--trust")
        actual = pd.read_csv("out.csv")
        assert list(actual.columns[[0, 41, 42]]) == ["output1_1", "output1_42", "output2_1"]
        np.testing.assert_allclose(actual, np.hstack([logits.reshape(60, -1), hidden]), atol=1e-6)
    (frame + 0.5).to_csv("rows.csv", index=False)
    assert "in line 2" in cli("predict", token_model.folder, "rows.csv", "--trust", status=1).err


def test_evaluate_repeats_noisy_validation_of_compiled_job(token_model, cli):
    assert token_model.metrics["backend"] == "native"
    x, y = (part[token_model.load_dataset().val.row_indices] for part in load_tokens())
    np.savez("val.npz", x=x, y=y)
    report = json.loads(cli("evaluate", token_model.folder, "val.npz", "--json", "--trust").out)
    assert report == token_model.evaluate(x, y)
    assert report["objective"] == pytest.approx(token_model.metrics["val"], rel=1e-5)
    assert "entropy" in cli("evaluate", token_model.folder, "val.npz", "--trust").out


def test_export_takes_raw_tensors(token_model, cli, run_onnx):
    expected = token_model.predict(TOKENS)
    printed = cli("export", token_model.folder, "-o", "model.pt2", "--trust").out
    assert "input x: int64, shape (rows, 2, 3)" in printed
    cli("export", token_model.folder, "-o", "model.onnx", "--trust")
    for actual in (
        torch.export.load("model.pt2").module()(TOKENS),
        token_model.to_torch(include_scaling=True).requires_grad_(False)(TOKENS),
        *batched(run_onnx("model.onnx", TOKENS.numpy()), len(expected)),
    ):
        for actual_part, expected_part in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_part, expected_part, atol=1e-5)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.step_count = nn.Linear(2, 1), 0

    def forward(self, x, time):
        self.step_count += self.training
        return self.layer(torch.cat([x, time], 1)) / (1 + self.step_count)


def compute_denoising_loss(network, x, y):
    time, noise = torch.rand_like(x), torch.randn_like(x)
    return (network(x + time * noise, time) - noise).square().mean()


def test_stateful_module_with_two_arguments_evaluates_but_does_not_predict(tmp_path, cli):
    settings = {"model": Denoiser, "trainer.objective": compute_denoising_loss}
    model = train(tmp_path, SAMPLED | settings | {"data.sampler": code.sample_points})
    assert "step_count" in model.metrics["eager_reason"]
    x = model.load_dataset().val.x
    assert model.evaluate(x)["objective"] == pytest.approx(model.metrics["val"], rel=1e-6)
    with pytest.raises(UserError, match=r"Denoiser.forward takes \(x, time\)"):
        model.predict(x)
    with pytest.raises(UserError, match="y must be None"):
        model.evaluate(x, x)
    assert "takes (x, time)" in cli("export", model.folder, "--trust", status=1).err


def test_inspect_draws_terms_and_output_without_targets(tmp_path, cli):
    settings = {"data.sampler": code.sample_points, "trainer.objective": code.compute_poisson_loss}
    model = train(tmp_path, SAMPLED | settings | {"model": "shallow", "model.activation": "tanh"})
    page = adaptnet.inspect(model.folder, trust=True).read_text()
    assert "validation boundary" in page and "(output)" not in page and "RMSE" not in page
    names = {path.stem for path in (model.folder / "figures").iterdir()}
    assert {"fit", "loss"} <= names and not {"predictions", "importance"} & names
    np.savez("rows.npz", x=np.ones((3, 1)))
    assert "add --trust" in cli("evaluate", model.folder, "rows.npz", status=1).err
    assert len(cli("predict", model.folder, "rows.npz").out.split()) == 4


def sample_matrices(batch_size):
    x = torch.randn(batch_size, 2, 3)
    return x, 2 * x + 1


def create_row_layer():
    return nn.Linear(3, 3)


def test_raw_predictions_keep_shape_and_are_not_imputed_or_flagged(tmp_path):
    model = train(tmp_path, SAMPLED | {"data.sampler": sample_matrices, "model": create_row_layer})
    x = torch.full((2, 2, 3), 1e4)
    x[0, 0, 0] = torch.nan
    np.testing.assert_allclose(model.predict(x), model.to_torch()(x).detach(), rtol=1e-6)
    x, y = sample_matrices(20)
    expected = (model.predict(x) - y.numpy())[:, 1, 2]
    actual = model.evaluate(x, y)["targets"]["y6"]["model"]["mae"]
    assert actual == pytest.approx(np.abs(expected).mean())


class GaussianModel(nn.Module):
    def __init__(self, n_in):
        super().__init__()
        self.layer = nn.Linear(n_in, 2)

    def forward(self, x):
        mean, log_scale = self.layer(x).chunk(2, 1)
        return {"mean": mean, "scale": log_scale.exp()}


def compute_likelihood_loss(network, x, y):
    outputs = network(x)
    return functional.gaussian_nll_loss(outputs["mean"], y, outputs["scale"] ** 2)


def compute_absolute_loss(network, x, y):
    return (network(x) - y).abs().mean()


TABLE = pd.DataFrame(np.random.default_rng(0).normal(50, 9, (80, 2)), columns=["size", "price"])
GAUSSIAN = {"model": GaussianModel, "trainer.objective": compute_likelihood_loss}


@pytest.mark.parametrize("settings", [GAUSSIAN, {"trainer.objective": compute_absolute_loss}])
def test_objective_gets_table_rows_scaled_as_in_training(tmp_path, settings):
    TABLE.to_csv(path := tmp_path / "table.csv", index=False)
    model = train(tmp_path, EAGER | settings, path, target="price")
    rows = TABLE.iloc[model.load_dataset().val.row_indices]
    report = model.evaluate(rows)
    assert report["objective"]["loss"] == pytest.approx(model.metrics["val"]["loss"], rel=1e-5)
    assert ("targets" in report) == (settings is not GAUSSIAN)
    if settings is GAUSSIAN:
        with pytest.warns(DataWarning, match="trained on scaled data"):
            assert list(model.predict(rows, keep="size")) == ["size", "mean", "scale"]


TOY = {"model": code.ToyModel, "trainer.objective": code.compute_importance_loss}
SPARSE = SAMPLED | TOY | {"data.sampler": code.sample_features}


def test_sweep_ranks_only_jobs_with_equal_loss_definitions(tmp_path, capsys):
    sweep = {"data.arguments.sparsity": [0.5, 0.9], "optimizer.lr": [1e-4, 0.03]}
    model = train(tmp_path, SPARSE, sweep=sweep, halving=2, verbose=True)
    assert [row["status"] for row in model.sweep.rows] == ["pruned", "finished"] * 2
    printed = capsys.readouterr().out
    assert "each value of data.arguments.sparsity" in printed and "trainer.monitor" in printed
    assert "Best job" not in printed and "Rerun the best" not in printed
    with pytest.raises(UserError, match="Averaging an ensemble's `members`"):
        type(model.sweep.ensemble())([model, model]).predict(np.ones((1, 20)))


@pytest.mark.parametrize("monitor", ["auto", "entropy"])
def test_swept_objective_argument_needs_monitor(tmp_path, capsys, monitor):
    settings = EAGER | TOKEN_SETTINGS | {"trainer.monitor": monitor}
    sweep = {"trainer.objective_arguments.weight": [0.1, 1.0]}
    train(tmp_path, settings, *load_tokens(), sweep=sweep, verbose=True)
    printed = capsys.readouterr().out
    assert ("No setting is the best" in printed) == (monitor == "auto")
    assert ("Best job" in printed) == (monitor == "entropy")


def test_tune_refit_and_basis_are_refused_where_undefined(tmp_path):
    sampled = SPARSE | {"data.arguments.sparsity": 0.5}
    with pytest.raises(UserError, match=r"trainer\.refit would have no effect"):
        train(tmp_path, sampled | {"trainer.refit": True})
    with pytest.raises(UserError, match=r"transform x before trainer\.objective"):
        train(tmp_path, sampled | {"model": "linear", "model.basis": "polynomial"})
    with pytest.raises(UserError, match=r"cannot take data=sampler or data\.raw"):
        adaptnet.tune(overrides=sampled, folder=tmp_path / "sampled")
    with pytest.raises(UserError, match="tune averages predictions of targets"):
        adaptnet.tune(TABLE, target="price", overrides=GAUSSIAN, folder=tmp_path / "table")
    assert not list(tmp_path.rglob("*.pt"))
