"""Sampled data, free objectives and raw tensors, against plain PyTorch loops."""

import numpy as np
import pytest
import torch
from benchmarks.peers import research_workloads as code
from benchmarks.research_cases import CASES
from scipy import stats
from torch import nn
from training_helpers import assert_same_run, read_curves, read_results

import adaptnet
from adaptnet.backends import dropout
from adaptnet.backends.batches import create_epoch_permutation, create_row_order
from adaptnet.backends.random_stream import Purpose, RandomStream
from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.executable import Executable
from adaptnet.compiler.schedule import build_schedule
from adaptnet.compiler.tracing.tracer import trace_function

STEP_COUNT, SEED = 30, 3


@pytest.fixture
def train(tmp_path):
    def train_job(settings, *data, sweep=None, name=None):
        directory = tmp_path / (name or f"run{len(list(tmp_path.iterdir()))}")
        return adaptnet.train(
            *data, overrides=settings, sweep=sweep, folder=directory, verbose=False
        )

    return train_job


def get_short_settings(name):
    lengths = {"trainer.steps": STEP_COUNT, "trainer.keep": "last", "trainer.snapshots": 1}
    return (
        CASES[name].settings
        | lengths
        | {"trainer.batch_size": CASES[name].batch_size, "seed": SEED}
    )


def iterate_batches(case, model):
    """Yield the batches that the job has trained on."""
    if model.config.data.is_sampled:
        for step in range(STEP_COUNT):
            with RandomStream.for_step(SEED, step, case.batch_size, Purpose.SAMPLER):
                batch = case.draw_batch(case.batch_size)
            yield batch
        return
    (x, y), rows = code.load_sums(), model.load_dataset().train.row_indices
    order = rows[create_row_order(SEED, len(rows), len(rows))]
    epochs = (order[create_epoch_permutation(epoch, len(rows))] for epoch in range(STEP_COUNT))
    batches = [
        batch for epoch in epochs for batch in torch.from_numpy(epoch).split(case.batch_size)
    ]
    yield from ((x[batch], y[batch]) for batch in batches[:STEP_COUNT])


@pytest.mark.parametrize("name", CASES)
def test_workload_is_compiled_and_equals_plain_loop(name, train):
    model = train(get_short_settings(name))
    assert model.metrics["backend"] == "native"
    _, expected = model.load_snapshots()[0]
    CASES[name].run_plain_steps(expected.train(), iterate_batches(CASES[name], model))
    torch.testing.assert_close(
        model.to_torch().state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4
    )


class VariationalAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 4), nn.Linear(2, 6)

    def forward(self, x):
        mean, log_scale = self.encoder(nn.functional.dropout(x, 0.2, self.training)).chunk(2, 1)
        return self.decoder(torch.distributions.Normal(mean, log_scale.exp()).rsample()), mean


def sample_images(batch_size):
    return torch.randint(1, 5, (batch_size, 2, 3)) * torch.randn(
        batch_size, 1, 1, dtype=torch.float64
    )


def compute_noisy_loss(network, x, y, weight, power=2):
    assert y is None and x.shape[1:] == (2, 3)
    output, mean = network(x.flatten(1))
    error = (output - x.flatten(1) + 0.1 * torch.randn(6, dtype=x.dtype)).square().mean()
    return {"error": error, "loss": error + weight * sum(mean.abs().mean() for _ in range(power))}


def clip_weights(network):
    network.decoder.weight.data = network.decoder.weight.data.clamp(-0.4, 0.4)


NOISY = {
    **{"data": "sampler", "data.sampler": sample_images, "data.rows": 300, "data.epoch_steps": 4},
    **{"model": VariationalAutoencoder, "trainer.objective": compute_noisy_loss},
    **{"trainer.objective_arguments.power": 2, "trainer.post_step": clip_weights},
    **{"trainer.dtype": "float64", "trainer.batch_size": 330, "trainer.epochs": 4},
    **{"trainer.monitor": "error", "optimizer.ema": 0.5, "trainer.track": ["train"]},
}


def test_noisy_job_is_the_same_on_every_backend_in_a_sweep_and_resumed(
    train, tmp_path, monkeypatch
):
    single = NOISY | {"trainer.objective_arguments.weight": 0.5, "seed": 1}
    alone = train(single, name="alone")
    assert alone.metrics["backend"] == "native"
    assert alone.to_torch().decoder.weight.abs().max() <= 0.4
    assert {"error/train", "error/val", "loss/train"} <= read_curves(alone.folder).keys()

    sweep = {"trainer.objective_arguments.weight": [0.1, 0.5], "seed": [0, 1]}
    train(NOISY | {"trainer.epochs": 2}, sweep=sweep, name="sweep")
    adaptnet.resume(tmp_path / "sweep", {"trainer.epochs": 4}, trust=True, verbose=False)
    assert len({row["val.error"] for row in read_results(tmp_path / "sweep")}) == 4
    swept = adaptnet.load(tmp_path / "sweep" / "3", trust=True)
    np.testing.assert_equal(swept.history(), alone.history())

    eager = train(single | {"trainer.backend": "torch"})
    monkeypatch.setenv("ADAPTNET_EMULATE_GPU", "1")
    emulated = train(single)
    assert (emulated.metrics["target"], "eager_reason" in eager.metrics) == ("nvptx-emulated", True)
    for other in (eager, emulated):
        torch.testing.assert_close(other.history(), alone.history(), rtol=1e-6, atol=1e-9)
        assert other.metrics["test"] == pytest.approx(alone.metrics["test"], rel=1e-9)


def draw_compiled(draw, seed, step):
    """Return 20,000 rows that machine code draws."""

    def create_inputs(seed, step):
        keys = torch.tensor(dropout.compute_position_keys([seed], 20_000)[0])
        return {
            "seed": torch.tensor(dropout.compute_seed_key(seed)),
            "step": torch.tensor(step, dtype=torch.int32),
            "keys": keys,
        }

    def compute():
        with RandomStream(*inputs.values(), Purpose.SAMPLER):
            return {"first": draw(20_000).double(), "second": draw(20_000).double()}

    inputs = create_inputs(99, 99)
    schedule = build_schedule(trace_function(compute, inputs, torch.float32, ["keys"]), {})
    executable = Executable(CpuWorkspace(np.float32), schedule, {"batch": 20_000}, 512)
    return torch.cat([*executable(create_inputs(seed, step)).values()], 1).numpy()


@pytest.mark.parametrize(
    ("draw", "distribution", "arguments"),
    [
        (lambda n: torch.rand(n, 4), "uniform", ()),
        (lambda n: torch.randn(n, 4), "norm", ()),
        (lambda n: (-2 * torch.empty(n, 4).exponential_(2)).exp(), "uniform", ()),  # 1 - its CDF
        (lambda n: torch.randint(-3, 10, (n, 4)), "randint", (-3, 10)),
    ],
)
def test_compiled_draws_have_right_moments_and_are_independent(draw, distribution, arguments):
    expected = getattr(stats, distribution)(*arguments)
    columns = np.hstack([draw_compiled(draw, seed, step) for seed in (0, 1) for step in (0, 1, 2)])
    values = columns.ravel()
    assert expected.support()[0] <= values.min() and values.max() <= expected.support()[1]
    for order in (1, 2, 3, 4):
        standard_error = np.sqrt(
            (expected.moment(2 * order) - expected.moment(order) ** 2) / len(values)
        )
        assert abs((values**order).mean() - expected.moment(order)) < 4 * standard_error
    # Between elements, calls, steps, seeds and adjacent rows, and between their squares.
    columns = np.hstack([columns[1:], columns[:-1]]) - expected.mean()
    for features in (columns, columns**2):
        correlations = np.corrcoef(features.T) - np.eye(features.shape[1])
        assert np.abs(correlations).max() < 4.7 / np.sqrt(len(features))


def sample_with_numpy(batch_size):
    x = np.random.normal(size=(batch_size, 2))
    return x, x.sum(1)


def test_sampler_that_cannot_compile_trains_eagerly_and_resumes(train):
    settings = {"data": "sampler", "data.sampler": sample_with_numpy, "data.epoch_steps": 5}
    whole, resumed = (train(settings | {"trainer.epochs": count}) for count in (4, 2))
    assert "NumPy random numbers" in whole.metrics["eager_reason"]
    adaptnet.resume(resumed.folder, {"trainer.epochs": 4}, trust=True, verbose=False)
    assert_same_run(resumed.folder, whole.folder)


def sample_from_teacher(batch_size, teacher, mixing):
    x = torch.randn(batch_size, 2) @ mixing
    return x, teacher(x)


def compute_sobolev_loss(network, x, y, direction):
    output, derivative = torch.func.jvp(network, (x,), (direction.expand_as(x).clone(),))
    return (output - y).square().mean() + derivative.square().mean()


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # PyTorch's forward mode calls it.
def test_modules_and_tensors_are_passed_as_arguments_and_forward_mode_compiles(train):
    settings = {"data": "sampler", "data.sampler": sample_from_teacher, "trainer.steps": 10}
    settings["data.arguments"] = {"teacher": nn.Linear(3, 1), "mixing": torch.ones(2, 3)}
    settings["trainer.objective"] = compute_sobolev_loss
    settings["trainer.objective_arguments.direction"] = torch.tensor([1.0, 0, -1])
    native, eager = (train(settings | {"trainer.backend": name}) for name in ("native", "torch"))
    assert native.metrics["val"] == pytest.approx(eager.metrics["val"], rel=1e-4)


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 2)

    def forward(self, tokens):
        assert tokens.dtype == torch.int64 and tokens.shape[1:] == (2, 3)
        return self.head(self.embedding(tokens).mean((1, 2)))


def test_dataset_of_tokens_reaches_module_and_predicts(train):
    x = torch.randint(7, (200, 2, 3), generator=torch.Generator().manual_seed(0))
    y = (x == 3).flatten(1).any(1).long()
    settings = {"data.raw": True, "model": TokenClassifier, "trainer.epochs": 3}
    model = train(settings, torch.utils.data.TensorDataset(x, y))
    assert model.metrics["backend"] == "native"
    logits = model.to_torch()(x).detach()
    np.testing.assert_allclose(model.predict_proba(x), logits.softmax(1), atol=1e-6)
    rows = model.metrics["val"], train(settings | {"trainer.backend": "torch"}, x, y).metrics["val"]
    assert rows[0] == pytest.approx(rows[1], rel=1e-4)


def test_rows_without_targets_need_an_objective(train):
    x = np.random.default_rng(0).normal(5, 2, (80, 20))
    with pytest.raises(adaptnet.UserError, match=r"no array named y.*trainer.objective"):
        train({}, x)
    settings = {"model": code.ToyModel, "trainer.objective": code.compute_importance_loss}
    assert train(settings | {"trainer.epochs": 2}, x).metrics["val"].keys() == {"loss"}


def sample_fixed_count(batch_size):
    return torch.rand(8, 1)


def return_vector(network, x, y):
    return {"loss": network(x).mean(), "errors": network(x)}


def return_other_key(network, x, y):
    return {"total": network(x).mean()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.sampler": sample_fixed_count}, r"line \d+\) must return x or .* \(8, 1\)"),
        ({"data.arguments.size": 3}, r"line \d+\) cannot be called as f\(batch_size, size="),
        (
            {"trainer.objective": return_vector},
            r"line \d+\) .* one number as 'errors', got \(64, 1\)",
        ),
        ({"trainer.objective": return_other_key}, r"line \d+\) .* the key 'loss'"),
        (
            {"trainer.objective_arguments.l2": 1},
            r"line \d+\) cannot be called as f\(network, x, y, l2=",
        ),
        ({"trainer.post_step": return_vector}, r"line \d+\) cannot be called as f\(network\)"),
        ({"trainer.monitor": "equations"}, "Did you mean"),
        ({"data.folds": 3}, "data.folds would have no effect"),
        ({"data.scaling": "robust"}, "data.scaling would have no effect"),
    ],
)
def test_wrong_code_or_setting_is_refused_before_training(train, tmp_path, changes, message):
    with pytest.raises(adaptnet.UserError, match=message):
        train(CASES["pinn"].settings | changes)
    assert not list(tmp_path.rglob("*.pt"))
