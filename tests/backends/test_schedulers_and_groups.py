"""`optimizer.scheduler` and `optimizer.groups`, against a plain loop with PyTorch's own classes."""

import fnmatch
import pkgutil

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from training_helpers import create_config, create_dataset, train_to_completion

from adaptnet.backends.batches import create_epoch_permutation, create_row_order
from adaptnet.backends.placement import PlacementGroup
from adaptnet.errors import UserError
from adaptnet.optim import lr_schedulers
from adaptnet.storage import checkpoints
from adaptnet.training.member import Member


def configure(name, **arguments):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **arguments}


def decay_inversely(step):
    return 1 / (1 + 0.1 * step)


class WeightDecayRamp(lr_scheduler.LRScheduler):
    def get_lr(self):
        self.optimizer.param_groups[0]["weight_decay"] = 0.01 * self.last_epoch
        return self.base_lrs


FUNCTION = f"{__name__}.decay_inversely"


def create_real_scheduler(config, optimizer):
    arguments = {key: x for key, x in config.items() if key not in ("_target_", "interval")}
    for key in arguments.keys() & {"lr_lambda", "scale_fn"}:
        arguments[key] = pkgutil.resolve_name(arguments[key])
    if "schedulers" in arguments:
        arguments["schedulers"] = [
            create_real_scheduler(x, optimizer) for x in config["schedulers"]
        ]
    return pkgutil.resolve_name(config["_target_"])(optimizer=optimizer, **arguments)


SIMPLE_SCHEDULERS = [
    configure("StepLR", step_size=7, gamma=0.8),
    configure("MultiStepLR", milestones=[30, 0, 5, 5, 7.5], gamma=0.5),
    configure("ExponentialLR", gamma=0.97),
    configure("ConstantLR", factor=0.2, total_iters=9),
    configure("ConstantLR", total_iters=0),
    configure("LinearLR", start_factor=0.1, total_iters=20),
    configure("LinearLR", start_factor=1, end_factor=0, total_iters=20),
    configure("LinearLR", total_iters=7.5),
    configure("PolynomialLR", total_iters=33, power=0.5),
    configure("CosineAnnealingLR", T_max=17, eta_min=0.001),
    configure("CosineAnnealingWarmRestarts", T_0=6),
    configure("CosineAnnealingWarmRestarts", T_0=3, T_mult=3, eta_min=0.002),
    configure("LambdaLR", lr_lambda=FUNCTION),
    configure("MultiplicativeLR", lr_lambda=FUNCTION),
    configure("CyclicLR", base_lr=[0.01, 0.02], max_lr=0.1, step_size_up=7, mode="triangular2"),
]
CYCLIC = configure("CyclicLR", base_lr=0.01, max_lr=0.1, step_size_up=4, interval="step")
ONE_CYCLE = configure("OneCycleLR", max_lr=[0.05, 0.02], total_steps=100, interval="step")
SCHEDULERS = [
    *SIMPLE_SCHEDULERS,
    *(
        configure("SequentialLR", schedulers=[x, SIMPLE_SCHEDULERS[0], x], milestones=[11, 40])
        for x in SIMPLE_SCHEDULERS
    ),
    configure("SequentialLR", schedulers=SIMPLE_SCHEDULERS[:2], milestones=[500]),
    configure("ChainedScheduler", schedulers=SIMPLE_SCHEDULERS[:4]),
    configure("ChainedScheduler", schedulers=[SIMPLE_SCHEDULERS[i] for i in (5, 8, 1)]),
    configure("ChainedScheduler", schedulers=[SIMPLE_SCHEDULERS[i] for i in (5, 9)]),
    CYCLIC | {"mode": "exp_range", "gamma": 0.99, "step_size_down": 9},
    CYCLIC | {"scale_fn": FUNCTION, "cycle_momentum": False},
    ONE_CYCLE,
    ONE_CYCLE | {"three_phase": True, "anneal_strategy": "linear", "pct_start": 0.25},
    ONE_CYCLE | {"pct_start": 0.0, "cycle_momentum": False},
]


@pytest.mark.parametrize("config", SCHEDULERS, ids=lambda x: x["_target_"].rpartition(".")[2])
def test_series_equal_the_stepped_scheduler(config):
    options = [{"lr": 0.1, "momentum": 0.5}, {"lr": 0.03, "momentum": 0.5}]
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], **group} for group in options])
    real, expected = create_real_scheduler(config, optimizer), []
    for _ in range(100):
        expected.append([g[key] for key in ("lr", "momentum") for g in optimizer.param_groups])
        optimizer.step()
        real.step()

    scheduler = lr_schedulers.create_scheduler(config, options, 100)
    series = lr_schedulers.create_series(config, scheduler, options, 100, lambda _, f: f())
    actual = np.concatenate([series(steps) for steps in np.split(np.arange(100), [1, 45])], axis=1)

    actual = actual if len(actual) == 4 else np.concatenate([actual, np.full((2, 100), 0.5)])
    np.testing.assert_allclose(actual.T, expected, rtol=1e-12, atol=1e-16)


def create_real_optimizer(config, named_parameters):
    remaining, groups = dict(named_parameters), []
    for entry in map(dict, config.groups):
        names = fnmatch.filter(remaining, entry.pop("match"))
        if "beta1" in entry:
            entry["betas"] = entry.pop("beta1"), config.beta2
        groups.append({"params": [remaining.pop(name) for name in names], **entry})
    groups = [{"params": list(remaining.values())}] * bool(remaining) + groups
    if config._target_:
        return pkgutil.resolve_name(config._target_)(groups, **config.arguments)
    options = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.name == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum, **options)
    return {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[config.name](groups, **options)


def run_plain_loop(spec):
    """Return the final parameters by name, and the last rate of each epoch."""
    config, splits = spec.config, spec.dataset.splits
    module = spec.network.create_module(spec.create_initial_state().weights)
    optimizer = create_real_optimizer(config.optimizer, module.named_parameters())
    settings = config.optimizer.scheduler or configure("ConstantLR", factor=1.0)
    scheduler, rates = create_real_scheduler(settings, optimizer), []
    x, y = splits["train"].x[:, :-1], splits["train"].y
    order = create_row_order(config.seed, len(x), len(x))
    for epoch in range(spec.total_epochs):
        indices = torch.from_numpy(order[create_epoch_permutation(epoch, len(x))]).long()
        for rows in indices.split(spec.batch_size):
            optimizer.zero_grad()
            (module(x[rows]) - y[rows]).square().mean().backward()
            optimizer.step()
            rate = optimizer.param_groups[0]["lr"]
            if settings.get("interval") == "step":
                scheduler.step()
        rates.append(rate)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(
                (module(splits["val"].x[:, :-1]) - splits["val"].y).square().mean().item()
            )
        elif settings.get("interval") != "step":
            scheduler.step()
    return dict(module.named_parameters()), rates


def select_target(name, **arguments):
    return {"name": "own", "_target_": f"torch.optim.{name}", "arguments": arguments}


BIAS = {"match": "*.bias", "weight_decay": 0}
PLATEAU = configure("ReduceLROnPlateau", patience=1, threshold=0.4, factor=0.5, cooldown=1)
STEP = configure("StepLR", step_size=3, gamma=0.7)
# The optimizer's options, and those of a second job in the same pack.
CASES = {
    "epoch interval": ({"scheduler": STEP}, {"scheduler": STEP | {"interval": "step"}, "lr": 0.1}),
    "adamw groups": (
        {"weight_decay": 0.3, "groups": [BIAS, {"match": "0.*", "lr": 0.03, "beta1": 0.5}]},
        {"groups": [BIAS | {"lr": 0.1}, {"match": "0.*", "eps": 0.01}], "scheduler": STEP},
    ),
    "adam one cycle": (
        {"name": "adam", "weight_decay": 0.1, "groups": [BIAS], "scheduler": ONE_CYCLE},
        {"scheduler": ONE_CYCLE | {"base_momentum": [0.5, 0.7]}},
    ),
    "sgd cyclic": ({"name": "sgd", "scheduler": CYCLIC}, {"scheduler": CYCLIC | {"max_lr": 0.05}}),
    "plateau": (
        {"scheduler": PLATEAU, "groups": [BIAS | {"lr": 0.05}]},
        {"scheduler": PLATEAU | {"patience": 2, "threshold": 0.5}},
    ),
    "torch SGD cyclic": (
        select_target("SGD", weight_decay=0.1) | {"scheduler": CYCLIC, "groups": [BIAS]},
        {"groups": [BIAS | {"weight_decay": 0.5}]},
    ),
    "torch RMSprop groups": (
        select_target("RMSprop", lr=0.003) | {"groups": [BIAS | {"momentum": 0.8, "alpha": 0.9}]},
        {"scheduler": STEP},
    ),
    "uncompiled optimizer": (
        select_target("Adadelta", lr=0.5) | {"groups": [BIAS | {"rho": 0.5}], "scheduler": PLATEAU},
        None,
    ),
}


def create_job_config(optimizer, **changes):
    changes = {"trainer__epochs": 12, "model__activation": "tanh", **changes}
    return create_config(optimizer=optimizer, **changes)


def create_pack(configs, mode):
    dataset = create_dataset(configs[0])
    members = [Member(config, dataset) for config in configs]
    for member in members:
        backend = {"gpu": "native", "batched": "torch"}.get(mode, mode)
        member.select_backend(backend, "the test requires it" if mode == "eager" else None)
    return members


def resume_member(member, mode):
    best = checkpoints.build_best_checkpoint(member)
    data = checkpoints.serialize_checkpoint(checkpoints.build_last_checkpoint(member, best))
    (resumed,) = create_pack([member.spec.config], mode)
    checkpoint = checkpoints.deserialize_checkpoint(data, "last.pt")
    resumed.state = checkpoints.build_state_from_checkpoint(checkpoint, resumed)
    return train_to_completion([resumed])[0]


def assert_matches_plain_loop(member):
    parameters, rates = run_plain_loop(member.spec)
    actual = member.spec.network.get_named_views(member.state.weights)
    torch.testing.assert_close(actual, parameters, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(member.state.history.to_array()[:, 1], rates, rtol=1e-12)
    assert len(set(rates)) > 2 or not member.spec.config.optimizer.scheduler


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(
            (name, "eager")
            for name in CASES
            if name not in ("epoch interval", "plateau", "torch RMSprop groups")
        ),
        *((name, mode) for name in CASES for mode in ("native", "batched") if CASES[name][1]),
        *((name, "gpu") for name in ("plateau", "torch SGD cyclic")),
    ],
)
def test_jobs_match_plain_loop_and_resume_exactly(name, mode, monkeypatch):
    first, changes = CASES[name]
    if mode == "gpu":
        monkeypatch.setenv("ADAPTNET_EMULATE_GPU", "1")
    # An eager job has a real module, which a custom activation selects.
    extra = {"model__activation": "torch.tanh"} if mode == "eager" else {}
    optimizers = [first] if mode == "eager" else [first, first | changes]
    configs = [create_job_config(optimizer, **extra) for optimizer in optimizers]
    *members, paused = pack = create_pack([*configs, configs[0]], mode)
    paused.pause_epoch = 5

    train_to_completion(pack)

    assert mode == "eager" or len({member.spec.pack_key for member in members}) == 1
    for member in members:
        assert_matches_plain_loop(member)
    resumed = resume_member(paused, mode)
    tolerance = 1e-13 if mode == "batched" else 0  # A pack of one has other matmul kernels.
    for get_values in (lambda x: x.state.weights, lambda x: list(x.state.history)):
        expected = get_values(members[0])
        torch.testing.assert_close(get_values(resumed), expected, rtol=tolerance, atol=tolerance)


def test_compiled_job_with_groups_resumes_eagerly():
    config = create_job_config(CASES["torch SGD cyclic"][0])
    (paused,) = create_pack([config], "native")
    paused.pause_epoch = 5

    assert_matches_plain_loop(resume_member(train_to_completion([paused])[0], "eager"))


def test_muon_groups_and_warmup_agree_between_backends():
    groups = [BIAS, {"match": "2.weight", "lr": 0.03, "momentum": 0.5, "weight_decay": 0.2}]
    optimizer = {
        "name": "muon",
        "momentum": 0.9,
        "groups": groups,
        "scheduler": STEP,
        "warmup": 0.2,
    }
    config = create_job_config(optimizer, model__activation="torch.tanh", trainer__epochs=4)
    expected, *others = (
        train_to_completion(create_pack([config], mode))[0].state
        for mode in ("eager", "native", "batched")
    )
    for state in others:
        torch.testing.assert_close(state.weights, expected.weights, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(expected.history.to_array()[:, 1], [0.01, 0.01, 0.01, 0.007])


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"scheduler": {"gamma": 0.5}}, "requires a _target_"),
        ({"scheduler": configure("StepLr")}, "Cannot find"),
        ({"scheduler": configure("StepLR")}, "step_size"),
        ({"scheduler": STEP | {"gama": 1}}, "Did you mean 'gamma'"),
        ({"scheduler": STEP | {"gamma": "half"}}, "invalid arguments"),
        ({"scheduler": STEP | {"gamma": -1}}, "learning rate of -0.01 after 3 steps"),
        ({"scheduler": STEP | {"interval": "batch"}}, "step or epoch"),
        ({"scheduler": STEP | {"last_epoch": 3}}, "last_epoch must be -1"),
        ({"scheduler": STEP, "schedule": "cosine"}, "conflicts with optimizer.schedule"),
        ({"scheduler": configure("OneCycleLR", max_lr=0.1, total_steps=9)}, "ends after 9 steps"),
        ({"scheduler": CYCLIC, "name": "muon"}, "cycle_momentum=false"),
        ({"scheduler": CYCLIC | {"max_momentum": 1.5}}, "momentum of 1.5"),
        ({"scheduler": PLATEAU | {"mode": "max"}}, "conflicts with the monitored metric"),
        ({"scheduler": PLATEAU | {"interval": "step"}}, "interval must be epoch"),
        ({"scheduler": PLATEAU | {"min_lr": "low"}}, "invalid arguments"),
        ({"scheduler": f"{__name__}.WeightDecayRamp"}, "may change only lr"),
        ({"groups": [{"match": "*.bais"}]}, r"matches no trainable parameter.*0\.weight"),
        ({"groups": [{"lr": 0.1}]}, "match must be a pattern"),
        ({"groups": [{"match": "*"}, BIAS]}, "groups.1 is empty"),
        ({"groups": [BIAS | {"lr": -1}]}, "groups.0.lr must be at least 0"),
        ({"groups": [BIAS | {"clip_norm": 1}]}, "Unknown key optimizer.groups.0.clip_norm"),
        ({"groups": [BIAS | {"momentum": 0.5}]}, "would have no effect"),
        (select_target("Adam") | {"groups": [BIAS | {"beta": 1}]}, "Did you mean 'betas'"),
        (select_target("Adam") | {"groups": [BIAS | {"lr": -1}]}, "Invalid learning rate"),
    ],
)
def test_invalid_settings_are_refused_before_training(optimizer, message):
    with pytest.raises(UserError, match=message):
        create_pack([create_job_config(optimizer)], "native")


@pytest.mark.parametrize("optimizer", [{"groups": [BIAS]}, {"scheduler": CYCLIC}])
def test_triton_refuses_groups_and_cycled_momentum(optimizer):
    (member,) = create_pack([create_job_config(optimizer)], "batched")
    assert "optimizer.groups" in PlacementGroup(member.spec).requirements.unsupported_reason
