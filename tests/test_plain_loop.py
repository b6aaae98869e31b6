"""Custom code matches a plain PyTorch loop in a single run, in a sweep, resumed and reloaded."""

import itertools
import pickle
import random
import sys

import custom_cases as cases
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from training_helpers import assert_same_run, read_metrics

import adaptnet
from adaptnet.training import verifier

STEP_COUNT, SEED = 12, 5
X = np.random.default_rng(0).normal(size=(40, 3))
Y = 2 * X[:, 0] + np.sin(3 * X[:, 1]) + 0.5
SETTINGS = {
    "data.val_fraction": 0,
    "data.test_fraction": 0,
    "data.scaling": "none",
    "trainer.batch_size": None,
    "trainer.dtype": "float64",
    "trainer.epochs": STEP_COUNT,
    "optimizer.lr": 0.05,
    "seed": SEED,
}
EAGER_MODULES = [
    *(cases.MaxNorm, cases.ClampedInPlace, cases.ParameterHook, cases.AccumulationHook),
    *(cases.Annealed, cases.ExtraState, cases.Shared),
    *(cases.EpochCounter, cases.PythonDepth, cases.NumPyDepth, cases.PrivateGenerators),
    *(cases.TorchNoise, cases.RunningStatistics, cases.DataDependentInit, cases.GrowingBuffer),
    *(cases.NonPersistentBuffer, cases.GradualUnfreezing, cases.SwitchedActivation),
    *(cases.ClosureHook, cases.SeededAttribute, cases.BatchStatistics),
    *(cases.ParameterAttribute, cases.SelfRemovingHook, cases.ReplacedObject),
]
# Each case's settings, and how it must train. A pair is by default, and with trainer.backend=torch.
COMPILED, COMPILED_ONLY = ("native", "batched"), ("native", "eager")
CASES = {
    **{module.__name__: ({"model": module}, "eager") for module in EAGER_MODULES},
    **{
        module.__name__: ({"model": module}, COMPILED_ONLY)
        for module in (cases.ActivationHook, cases.BackwardHook, cases.UnusedLayer)
    },
    "stateless": ({"model": cases.Plain}, COMPILED),
    "cached activation": (
        {"model": cases.CachedActivation, "trainer.objective": cases.penalize_hidden},
        COMPILED,
    ),
    "pruned": ({"model": cases.Pruned}, COMPILED),
    "row order": (
        {"model": cases.Plain, "trainer.objective": cases.penalize_differences},
        COMPILED,
    ),
    "clipped gradient": ({"model.activation": cases.activate_with_clipped_gradient}, COMPILED_ONLY),
    "global counter": ({"model.activation": cases.count_in_global}, "eager"),
    "by width": ({"model.activation": cases.activate_by_width}, "native"),
    "by batch size": ({"model.activation": cases.activate_by_batch_size}, "eager"),
    "function attribute": ({"trainer.loss": cases.count_in_attribute}, "eager"),
    "batch mean": ({"trainer.loss": cases.weigh_by_batch_mean}, COMPILED),
    "tensor power": ({"trainer.loss": cases.weigh_by_tensor_power}, "native"),
    "stateful loss": ({"trainer.loss": cases.RunningLoss}, "eager"),
    "summing loss": (
        {"trainer.loss": nn.MSELoss(reduction="sum"), "optimizer": "sgd", "optimizer.lr": 1e-3},
        COMPILED,
    ),
    "zero_grad": ({"model": cases.Plain, "optimizer": cases.Accumulating}, "eager"),
    "late noise": ({"model": cases.Plain, "optimizer": cases.LateNoise}, "eager"),
    "inner optimizer": ({"model": cases.Plain, "optimizer": cases.Lookahead}, "eager"),
    "stateless optimizer": ({"model": cases.Plain, "optimizer": cases.SignDescent}, "batched"),
}


@pytest.fixture
def train(tmp_path):
    run_indices = itertools.count()

    def train_model(changes, **arguments):
        cases.reset_globals()
        settings = SETTINGS | changes
        if "optimizer" not in changes:
            settings["optimizer.weight_decay"] = 0.1
        directory = tmp_path / str(next(run_indices))
        return adaptnet.train(
            X, Y, overrides=settings, folder=directory, verbose=False, **arguments
        )

    return train_model


def run_plain_loop(settings, module=None, dtype=torch.float64):
    cases.reset_globals()
    torch.manual_seed(SEED), np.random.seed(SEED), random.seed(SEED)
    module = module or settings["model"](3, 1).to(dtype)
    optimizer = torch.optim.AdamW(module.parameters(), 0.05, weight_decay=0.1)
    if settings.get("optimizer") == "sgd":
        optimizer = torch.optim.SGD(module.parameters(), settings["optimizer.lr"], momentum=0.9)
    elif "optimizer" in settings:
        optimizer = settings["optimizer"](module.parameters(), lr=0.05)
    loss = settings.get("trainer.loss", functional.mse_loss)
    loss = loss() if isinstance(loss, type) else loss
    objective = settings.get("trainer.objective", lambda net, x, y: loss(net(x), y).mean())
    x, y = torch.tensor(X, dtype=dtype), torch.tensor(Y, dtype=dtype)[:, None]
    for _ in range(STEP_COUNT):
        module.train()
        optimizer.zero_grad()
        objective(module, x, y).backward()
        optimizer.step()
    return module.eval()(x).detach().numpy()[:, 0]


def create_initial_network(train, settings):
    """Return the built-in network that a job starts from, with the same activation."""
    shared = {key: settings[key] for key in ("trainer.dtype",) if key in settings}
    network = train(shared | {"optimizer.lr": 0, "trainer.epochs": 1}).to_torch()
    network[1].forward = settings.get("model.activation", torch.relu)
    return network


def get_execution_mode(model):
    metrics = model.metrics
    return "eager" if "eager_reason" in metrics else metrics["backend"].replace("torch", "batched")


@pytest.mark.parametrize("name", CASES)
def test_custom_code_matches_plain_loop(train, name):
    settings, mode = CASES[name]
    initial = None if "model" in settings else create_initial_network(train, settings)
    expected = run_plain_loop(settings, initial)

    if isinstance(mode, tuple):
        mode, torch_mode = mode
        model = train(settings | {"trainer.backend": "torch"})
        assert get_execution_mode(model) == torch_mode
        np.testing.assert_allclose(model.predict(X), expected, rtol=0, atol=1e-9)
    single = train(settings)
    assert get_execution_mode(single) == mode
    swept = train(settings, sweep={"seed": [0, SEED]}).sweep.folder / "1"
    resumed = train(settings | {"trainer.epochs": 7}).folder
    cases.reset_globals()
    adaptnet.resume(resumed, {"trainer.epochs": STEP_COUNT}, x=X, y=Y, trust=True, verbose=False)

    models = [adaptnet.load(directory, trust=True) for directory in (swept, resumed)]
    for model in (single, *models, pickle.loads(pickle.dumps(single))):
        cases.reset_globals()  # as in a new process
        np.testing.assert_allclose(model.predict(X), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("loss", [cases.add_machine_epsilon, cases.compute_in_double])
def test_dtype_dependent_loss_matches_plain_loop_in_float32(train, loss):
    settings = {"trainer.loss": loss, "trainer.dtype": "float32"}
    expected = run_plain_loop(settings, create_initial_network(train, settings), torch.float32)
    np.testing.assert_allclose(train(settings).predict(X), expected, atol=1e-2)


def test_probes_restore_globals_and_generators(train):
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    model = train({"model.activation": cases.count_in_global})
    model.predict(X)
    assert cases.CALL_COUNT == STEP_COUNT
    train({"model": cases.NumPyDepth})
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert after == before


@pytest.mark.parametrize("module", [cases.PythonDepth, cases.RunningStatistics])
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "muon", "optimizer.ema": 0.5},
        {"trainer.eval_every": 2, "optimizer.clip_norm": 1},
    ],
)
def test_eager_minibatches_resume_bit_for_bit(train, module, options):
    settings = {"model": module, "trainer.batch_size": 7, "data.val_fraction": 0.25, **options}
    settings |= {"trainer.track": ["train"], "trainer.patience": None}
    uninterrupted, resumed = (
        train(settings | {"trainer.epochs": count}).folder for count in (6, 2)
    )
    adaptnet.resume(resumed, {"trainer.epochs": 6}, x=X, y=Y, trust=True, verbose=False)
    assert_same_run(resumed, uninterrupted)


def test_loaded_model_has_python_state_of_best_epoch(train):
    settings = {"model": cases.ExtraState, "data.val_fraction": 0.3, "trainer.snapshots": 3}
    model = train(settings | {"trainer.monitor": "rmse", "trainer.monitor_mode": "max"})
    assert model.to_torch().step_count == model.metrics["best_epoch"] < STEP_COUNT
    assert model.metrics["val"]["rmse"] == pytest.approx(model.history()["rmse/val"].max())
    assert model.verdict["scores"]["model"]["rmse"] == pytest.approx(model.metrics["val"]["rmse"])
    assert all(module.step_count == epoch for epoch, module in model.load_snapshots())

    module = cases.ExtraState(3, 1).double()
    module.load_state_dict(torch.load(model.folder / "checkpoints/best.pt")["state_dict"])
    assert module.step_count == model.metrics["best_epoch"]
    continued = train({"model": cases.ExtraState, "model.init_from": str(model.folder)})
    assert continued.to_torch().step_count == module.step_count + STEP_COUNT


def test_module_instance_is_copied_with_its_hooks(train):
    torch.manual_seed(SEED)
    module = cases.ParameterHook(3, 1)
    before = module.first.weight.clone()
    expected = run_plain_loop({"model": cases.ParameterHook})
    np.testing.assert_allclose(train({"model": module}).predict(X), expected, atol=1e-9)
    assert torch.equal(module.first.weight, before) and module.first.weight.grad is None


def test_callback_that_changes_global_runs_once_per_epoch(train):
    epochs = []

    def activate(z):
        return (z * (1 + cases.SCHEDULE["step"])).tanh()

    def advance_schedule(config, epoch, scores, network):
        cases.SCHEDULE["step"] = epoch
        epochs.append(epoch)

    model = train({"model.activation": activate, "trainer.callbacks": [advance_schedule]})
    assert get_execution_mode(model) == "eager" and epochs == list(range(1, STEP_COUNT + 1))


def activate_on_schedule(z):
    return (z * (1 + cases.SCHEDULE["step"])).tanh()


def advance_schedule(prediction, target):
    cases.SCHEDULE["step"] += 1
    return 0.0


def test_compiled_job_restarts_eagerly_if_global_changes(train):
    settings = {"model.activation": activate_on_schedule, "data.val_fraction": 0.25}
    assert get_execution_mode(train(settings)) == "native"
    settings["trainer.metrics"] = [advance_schedule]
    model = train(settings)
    assert "SCHEDULE has changed" in model.metrics["eager_reason"]
    assert model.history()["epoch"].tolist() == list(range(1, STEP_COUNT + 1))
    with pytest.raises(adaptnet.UserError, match=r"trainer\.backend=native cannot"):
        train(settings | {"trainer.backend": "native"})


class LateClamp(cases.Plain):
    """The clamp is hidden from the probe, and has no effect on the initial weights."""

    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.original = [self.last.weight]

    def activate(self, z):
        return z.tanh() * (1 + (self.original[0].detach().abs().max() - 0.6).relu())


def test_batched_job_restarts_eagerly_if_verification_fails(train, monkeypatch):
    monkeypatch.setattr(verifier, "_MIN_BATCHED_STEPS", 10)
    model = train({"model": LateClamp}, sweep={"seed": [0, SEED]})
    expected = run_plain_loop({"model": LateClamp})
    actual = adaptnet.load(model.sweep.folder / "1", trust=True).predict(X)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


class IteratorState(cases.Plain):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.steps = itertools.count()

    def activate(self, z):
        return z * min(next(self.steps), 1)


class DistributionState(cases.Plain):
    previous = None

    def activate(self, z):
        shift = 0 if self.previous is None else self.previous.mean
        self.previous = torch.distributions.Normal(z.detach().mean(0), 1.0)
        return z - shift


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (IteratorState, r"model\.steps.*an iterator"),
        (DistributionState, r"model\.previous.*type Normal"),
    ],
)
def test_unserializable_state_is_rejected_before_training(train, tmp_path, module, message):
    with pytest.raises(adaptnet.UserError, match=message):
        train({"model": module})
    assert not list(tmp_path.rglob("*.pt"))


EDITED_CODE = """
import torch
GAIN = 1
class Net(torch.nn.Linear):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
    def forward(self, x):
        return super().forward(x.tanh() * GAIN)
def activate(z):
    return z.sin() * GAIN
def loss(output, target):
    return (output - target).abs() * GAIN
def objective(network, x, y):
    return (network(x) - y).abs().mean() * GAIN
def metric(prediction, target):
    return (prediction - target).max() * GAIN
class Optimizer(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01 * GAIN)
"""


@pytest.mark.parametrize(
    ("override", "affects_predictions"),
    [
        ("+model._target_=edited.Net", True),
        ("model.activation=edited.activate", True),
        ("trainer.loss=edited.loss", False),
        ("trainer.objective=edited.objective", False),
        ("trainer.metrics=edited.metric", False),
        ("+optimizer._target_=edited.Optimizer", False),
    ],
)
def test_fingerprint_mismatch_names_edited_code(
    cli, tmp_path, monkeypatch, override, affects_predictions
):
    def write_code(text):
        (tmp_path / "edited.py").write_text(text)
        sys.modules.pop("edited", None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "rows.csv").write_text("x\n0.5\n")
    write_code(EDITED_CODE)
    cli("train", override, "trainer.epochs=2", "hydra.run.dir=run")
    write_code(EDITED_CODE.replace("GAIN", "FACTOR") + "# A comment")
    cli("resume", "run", "--trust")
    model = adaptnet.load("run", trust=True)
    expected = adaptnet.load("run", trust=True).predict([[0.5]])

    write_code(EDITED_CODE.replace("GAIN = 1", "GAIN = 1.1"))
    message = f"{override.partition('=')[2]} no longer computes"
    for arguments in ([], ["trainer.epochs=4"]):
        assert message in cli("resume", "run", "--trust", *arguments, status=1).err
    assert read_metrics(tmp_path / "run")["epochs"] == 2
    result = cli("predict", "run", "rows.csv", "--trust", status=int(affects_predictions))
    assert (message in result.err) == affects_predictions
    if "model._target_" in override:
        with pytest.raises(adaptnet.UserError, match=message):
            model.predict([[0.5]])
    else:  # A loaded model keeps the activation function that it has verified.
        assert model.predict([[0.5]]) == expected
    sys.modules.pop("edited", None)
