"""Custom models, optimizers, losses, metrics and callbacks, compared with plain PyTorch loops."""

import copy
from pathlib import Path

import numpy as np
import own_parts
import pytest
import torch
from sklearn.metrics import max_error, roc_auc_score
from training_helpers import CPU, create_config, create_members, train_to_completion

from adaptnet import custom_code
from adaptnet.backends import bound_kernels
from adaptnet.backends.batches import BatchSampler
from adaptnet.backends.placement import get_backend
from adaptnet.errors import UserError
from adaptnet.models.activations import ACTIVATIONS, Activation
from adaptnet.optim import custom_optimizer


def create_target_settings(section, target, **arguments):
    path = target if "." in target else f"own_parts.{target}"
    values = {"name": "own", "_target_": path, "arguments": arguments}
    return {f"{section}__{key}": value for key, value in values.items()}


RESIDUAL = create_target_settings("model", "Residual")
RMSPROP = create_target_settings(
    "optimizer", "torch.optim.RMSprop", lr=0.003, alpha=0.9, momentum=0.5
)


def iterate_batches(member):
    batches, size = BatchSampler([member.spec], CPU), member.spec.batch_size
    bound = [
        batches.bind_batch(slice(0, min(size, member.spec.rows_per_epoch - start)))
        for start in range(0, member.spec.rows_per_epoch, size)
    ]
    for epoch in range(member.spec.total_epochs):
        batches.start_epoch(epoch)
        for batch in bound:
            bound_kernels.run_kernels(batch.kernels)
            batches.cursor += 1
            yield batch.x[0, :-1].T.clone(), batch.target[0].T.clone()


def run_plain_loop(member, module, optimizer, objective=None):
    config = member.spec.config.optimizer
    steps = member.spec.total_epochs * member.spec.steps_per_epoch
    cosine = config.schedule == "cosine"
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps) if cosine else None
    for x, y in iterate_batches(member):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = objective(module, x, y) if objective else (module(x) - y).square().mean()
            loss.backward()
            if config.clip_norm:
                torch.nn.utils.clip_grad_norm_(module.parameters(), config.clip_norm)
            return loss

        if isinstance(optimizer, own_parts.SharpnessAware):
            closure()
        optimizer.step(closure)
        if schedule:
            schedule.step()
    return module.state_dict()


def train_alone(config, *arguments, **options):
    return train_to_completion(create_members([config], *arguments, **options))[0]


def get_state_dict(member):
    return member.spec.network.state_dict(member.state.weights)


def assert_weights_match(member, expected, tolerance=1e-9):
    torch.testing.assert_close(get_state_dict(member), dict(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("optimizer", "arguments"),
    [
        ("torch.optim.RMSprop", {"alpha": 0.9, "momentum": 0.5, "eps": 1e-4}),
        ("torch.optim.Adafactor", {"eps": [1e-4, 1e-3]}),
        ("own_parts.SharpnessAware", {"momentum": 0.5}),
        ("torch.optim.LBFGS", {"max_iter": 2, "history_size": 3}),
    ],
)
def test_batched_custom_optimizer_matches_plain_loop(optimizer, arguments):
    extras = [{}, {"optimizer__schedule": "cosine", "optimizer__clip_norm": 0.5}]
    configs = [
        create_config(
            seed=seed,
            trainer__epochs=2,
            **RESIDUAL,
            **create_target_settings("optimizer", optimizer, lr=lr, **arguments),
            **extra,
        )
        for seed, lr, extra in zip((3, 4), (0.003, 0.01), extras, strict=True)
    ]
    members = create_members(configs)
    assert members[0].spec.pack_key == members[1].spec.pack_key
    is_packed = get_backend(members[0].spec).max_pack_size > 1
    assert is_packed == (optimizer != "torch.optim.LBFGS")
    for pack in [members] if is_packed else [members[:1], members[1:]]:
        train_to_completion(pack)
    for member in members:
        torch.manual_seed(member.spec.config.seed)
        module = own_parts.Residual(3, 1).double()
        optimizer_class = custom_code.locate(optimizer, "")
        reference = optimizer_class(module.parameters(), **member.spec.config.optimizer.arguments)
        assert_weights_match(member, run_plain_loop(member, module, reference))


def test_tied_and_frozen_weights_match_plain_loop_with_objective():
    settings = {
        **create_target_settings("model", "Quirky"),
        "trainer__objective": "own_parts.sparse",
    }
    members = create_members(
        [create_config(seed=s, optimizer__weight_decay=0.1, **settings) for s in (0, 1)]
    )
    assert members[1].spec.eager_reason is None
    module = members[1].spec.network.create_template_module(1)
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.1)
    assert_weights_match(
        train_to_completion(members)[1],
        run_plain_loop(members[1], module, optimizer, own_parts.sparse),
    )


def test_dropout_is_independent_of_pack_size():
    settings = {**create_target_settings("model", "Residual", dropout=0.3), **RMSPROP}
    configs = [create_config(seed=seed, **settings) for seed in range(3)]
    alone, swept = train_alone(configs[1]), train_to_completion(create_members(configs))[1]
    assert alone.spec.dropout_widths == [6, 6]
    assert_weights_match(swept, get_state_dict(alone))
    assert alone.metrics["test"] == pytest.approx(swept.metrics["test"], abs=1e-9)


def test_optimizer_randomness_depends_only_on_job_seed():
    configs = [
        create_config(seed=seed, **create_target_settings("optimizer", "Langevin", lr=0.01))
        for seed in range(2)
    ]
    state = torch.get_rng_state()
    alone, swept = train_alone(configs[1]), train_to_completion(create_members(configs))[1]
    assert_weights_match(swept, get_state_dict(alone))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("task_name", "custom_settings"),
    [
        ("two_targets", {"trainer__loss": "own_parts.squared"}),
        ("regression", {"trainer__loss": "torch.nn.MSELoss"}),
        ("multiclass", {"trainer__loss": "torch.nn.CrossEntropyLoss"}),
        ("binary", {"trainer__loss": "torch.nn.BCEWithLogitsLoss"}),
        ("regression", {"model__activation": "torch.nn.functional.gelu"}),
        ("regression", {"model__activation": "torch.nn.GELU"}),
    ],
)
def test_custom_loss_and_activation_match_built_in_equivalents(task_name, custom_settings):
    shared = {"model__activation": "gelu", "model__dropout": 0.2, "model__bins": 3}
    shared |= {"model__cosines": 2, "model__input_scale": True, "trainer__epochs": 2}
    if task_name in ("binary", "multiclass"):
        shared["trainer__class_weight"] = "balanced"
    built_in = train_alone(create_config(**shared), task_name, backend="native")
    custom = train_alone(create_config(**shared | custom_settings), task_name, backend="torch")
    assert_weights_match(custom, get_state_dict(built_in))
    np.testing.assert_allclose(custom.state.history, built_in.state.history, atol=1e-9)


def test_registered_activation_needs_no_backend_code(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "swish", Activation(own_parts.silu, gain=1.55))
    added, existing = (train_alone(create_config(model__activation=a)) for a in ("swish", "silu"))
    assert_weights_match(added, get_state_dict(existing))


def test_activation_parameters_are_trained():
    slopes = get_state_dict(train_alone(create_config(model__activation="torch.nn.PReLU")))
    assert len({slopes["1.weight"].item(), slopes["3.weight"].item(), 0.25}) == 3


@pytest.mark.parametrize(
    ("name", "cause"), [("Branching", "vmap"), ("Noisy", "random"), ("Unregistered", "model.shift")]
)
def test_unbatchable_module_trains_eagerly_and_reproducibly(name, cause):
    configs = [
        create_config(seed=seed, **create_target_settings("model", name)) for seed in (5, 5, 6)
    ]
    members = create_members(configs)
    assert cause in members[0].spec.eager_reason
    assert get_backend(members[0].spec).max_pack_size == 1
    first, repeated, other = (train_to_completion([member])[0].state.weights for member in members)
    assert torch.equal(first, repeated) and not torch.equal(first, other)
    if name != "Noisy":
        module = members[0].spec.network.build_initial_module(5)
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0)
        assert_weights_match(members[0], run_plain_loop(members[0], module, optimizer))


def test_batch_norm_trains_with_single_row_remainder():
    member = train_alone(create_config(trainer__batch_size=69, **RESIDUAL))
    assert len(member.spec.dataset.splits["train"]) == 70
    assert member.status == "finished"


def test_bfloat16_approximates_float32():
    configs = [create_config(trainer__dtype=d, **RESIDUAL) for d in ("float32", "bfloat16")]
    full, mixed = (train_alone(config).metrics["train"]["loss"] for config in configs)
    assert mixed == pytest.approx(full, rel=0.1) and mixed != full


def compute_auc(probabilities, target):
    return roc_auc_score(target, probabilities[:, 1])


@pytest.mark.parametrize("task_name", ["regression", "binary"])
def test_custom_metric_receives_full_split_in_original_units(task_name):
    metric = own_parts.worst_error if task_name == "regression" else compute_auc
    config = create_config(
        trainer__metrics=[custom_code.get_import_path(metric)], trainer__epochs=1
    )
    member = train_alone(config, task_name, rows=3000)
    split, scale = member.spec.dataset.source_dataset.val, member.spec.dataset.encoder.target_scale
    module = member.spec.network.create_module(member.state.best_weights)
    z = module(torch.tensor(split.x)).detach().numpy()
    expected = (
        max_error(split.y * scale, z * scale)
        if task_name == "regression"
        else roc_auc_score(split.y, z)
    )
    assert member.metrics["val"][metric.__name__] == pytest.approx(expected)
    column = member.spec.history_columns.index(f"{metric.__name__}/val")
    assert member.state.history[0][column] == pytest.approx(expected)


def test_callback_runs_every_epoch_and_stops_only_its_job():
    calls = []

    def record_call(config, epoch, scores, network):
        calls.append((config.seed, epoch, scores, copy.deepcopy(network.state_dict())))
        return "a logger's handle"

    callbacks = ["own_parts.stop_at_three", custom_code.get_import_path(record_call)]
    stopped, other = train_to_completion(
        create_members([create_config(seed=s, trainer__callbacks=callbacks) for s in (0, 1)])
    )
    assert (stopped.status, stopped.state.epoch, other.state.epoch) == ("finished", 3, 6)
    _, _, scores, weights = next(call for call in calls if call[:2] == (0, 3))
    assert list(scores.values()) == stopped.state.history[-1]
    assert_weights_match(stopped, weights, tolerance=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            create_target_settings("model", "Faulty"),
            r"(?s)own_parts.py.*x.no_such_method\(\).*AttributeError",
        ),
        (create_target_settings("model", "Flat"), r"\(batch, n_out\)"),
        (create_target_settings("model", "Residual", widht=3), "widht"),
        (
            create_target_settings("model", "Missing"),
            "Cannot find model._target_=own_parts.Missing",
        ),
        (create_target_settings("optimizer", "torch.optim.RMSprop", beta=1), "beta"),
        (
            create_target_settings("optimizer", "torch.optim.RMSprop", lr=-1),
            "Invalid learning rate",
        ),
        ({"trainer__loss": "torch.nn.functional.mse_loss"}, "for each example"),
        ({"trainer__metrics": ["own_parts.silu", "torch.nn.functional.silu"]}, "Rename"),
    ],
)
def test_invalid_custom_code_is_rejected_before_training(settings, message):
    with pytest.raises(UserError, match=message) as caught:
        create_members([create_config(**settings)])
    assert str(Path(custom_code.__file__).parent) not in str(
        caught.value
    )  # no frames of the package


@pytest.mark.parametrize("name", custom_optimizer._ELEMENTWISE_OPTIMIZER_NAMES)
def test_shared_optimizer_state_survives_repacking(name):
    settings = create_target_settings("optimizer", f"torch.optim.{name}", lr=0.01)
    settings |= {"trainer__epochs": 5, "trainer__callbacks": ["own_parts.stop_at_three"]}
    members = train_to_completion(
        create_members([create_config(seed=seed, **settings) for seed in range(3)])
    )
    assert [member.state.epoch for member in members] == [3, 5, 5]  # so the pack was rebuilt
    module = members[2].spec.network.build_initial_module(2)
    optimizer = getattr(torch.optim, name)(module.parameters(), lr=0.01)
    assert_weights_match(members[2], run_plain_loop(members[2], module, optimizer))


@pytest.mark.parametrize(
    ("loss", "has_cross_row_loss"),
    [("own_parts.squared", False), ("custom_cases.weigh_by_batch_mean", True)],
)
def test_batches_are_sharded_only_for_row_independent_loss(monkeypatch, loss, has_cross_row_loss):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    (member,) = create_members([create_config(trainer__loss=loss, model__dropout=0.2)])
    assert member.spec.requires_unsharded_batches == has_cross_row_loss
