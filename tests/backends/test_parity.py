"""Each member, on both CPU backends, against an nn.Sequential under autograd and torch.optim."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional
from training_helpers import CPU, create_config, create_members, train_to_completion

from adaptnet.backends import bound_kernels
from adaptnet.backends.batched import updaters
from adaptnet.backends.batches import BatchSampler
from adaptnet.backends.dropout import apply_dropout
from adaptnet.models.activations import ACTIVATIONS

STEP_COUNT = 100
REFERENCE_ACTIVATIONS = {
    "rbf": lambda z: torch.exp(-(z**2)),
    "sine": torch.sin,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
LOSSES = {
    "mse": ("two_targets", functional.mse_loss),
    "l1": ("regression", functional.l1_loss),
    "huber": ("two_targets", lambda z, y, **kw: functional.huber_loss(z, y, delta=0.4, **kw)),
    "binary": ("binary", functional.binary_cross_entropy_with_logits),
    "multilabel": ("multilabel", functional.binary_cross_entropy_with_logits),
    "softmax": ("multiclass", lambda z, y, **kw: functional.cross_entropy(z, y[:, 0], **kw)),
}
VARIATIONS = [
    {"optimizer__lr": 0.01},
    {"optimizer__lr": 0.03, "optimizer__weight_decay": 0.02, "optimizer__momentum": 0.5},
    {"optimizer__lr": 0.002, "optimizer__momentum": 0.9, "optimizer__nesterov": True},
]


def create_reference_optimizer(config, parameters):
    shared = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.name == "sgd":
        return torch.optim.SGD(
            parameters, momentum=config.momentum, nesterov=config.nesterov, **shared
        )
    optimizer_class = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[config.name]
    return optimizer_class(parameters, betas=(config.beta1, config.beta2), eps=config.eps, **shared)


def create_reference_schedule(member, optimizer):
    config, schedulers = member.spec.config.optimizer, torch.optim.lr_scheduler
    steps = member.spec.total_epochs * member.spec.steps_per_epoch
    if config.schedule == "step":
        period = config.step_epochs * member.spec.steps_per_epoch
        return schedulers.StepLR(optimizer, period, config.step_factor)
    if config.schedule == "cosine":
        return schedulers.CosineAnnealingLR(optimizer, steps)
    warmup_steps = max(1, int(config.warmup * steps))
    return schedulers.LinearLR(optimizer, 1 / warmup_steps, total_iters=warmup_steps - 1)


def compute_reference_class_weights(member):
    setting, y = member.spec.config.trainer.class_weight, member.spec.dataset.source_dataset.train.y
    if setting is None:
        return None
    classes = np.unique(y)
    class_weight = setting if setting == "balanced" else dict(zip(classes, setting, strict=True))
    weights = compute_class_weight(class_weight, classes=classes, y=y)
    return torch.from_numpy(weights / weights[y].mean())


@pytest.fixture(params=["native", "torch"])
def assert_parity(request):
    return partial(assert_matches_reference, request.param)


def assert_matches_reference(backend, loss="mse", variations=VARIATIONS, **changes):
    kind, reference_loss = LOSSES[loss]
    if kind in ("regression", "two_targets"):
        changes |= {"trainer__loss": loss, "trainer__huber_delta": 0.4}
    changes["trainer__epochs"] = STEP_COUNT if "trainer__batch_size" in changes else STEP_COUNT // 5
    configs = [
        create_config(seed=i, **changes | variation) for i, variation in enumerate(variations)
    ]
    members = create_members(configs, kind, backend=backend)
    sampler = BatchSampler([m.spec for m in members], CPU)
    network = max((m.spec.network for m in members), key=lambda network: len(network.layers))
    nets = [network.create_module(m.state.weights) for m in members]
    pairs = list(zip(members, nets, strict=True))
    optimizers = [
        create_reference_optimizer(m.spec.config.optimizer, net.parameters()) for m, net in pairs
    ]
    schedules = [create_reference_schedule(*pair) for pair in zip(members, optimizers, strict=True)]
    name = configs[0].model.activation
    activation = REFERENCE_ACTIVATIONS.get(name) or getattr(functional, name)

    class_weights = compute_reference_class_weights(members[0])

    def run_reference_step(i, batch):
        h, unit_keys = batch.x[i, :-1].T, iter(batch.unit_keys)
        for module in nets[i]:
            if isinstance(module, nn.Dropout):
                rate = configs[i].model.dropout
                h = apply_dropout(h, rate, batch.position_keys[i], next(unit_keys))
            else:
                h = module(h) if list(module.parameters()) else activation(h)
        losses = reference_loss(h, batch.target[i].T, reduction="none").reshape(len(h), -1)
        weighted = losses
        if class_weights is not None:
            weighted = losses * class_weights[batch.target[i].T.long()]
        optimizers[i].zero_grad()
        weighted.mean().backward()
        if limit := configs[i].optimizer.clip_norm:
            nn.utils.clip_grad_norm_(nets[i].parameters(), limit)
        optimizers[i].step()
        schedules[i].step()
        return weighted.mean().item() * len(h)

    rows, size = members[0].spec.rows_per_epoch, members[0].spec.batch_size
    batches = [sampler.bind_batch(slice(0, min(size, rows - i))) for i in range(0, rows, size)]
    assert len(batches) * members[0].spec.total_epochs == STEP_COUNT
    train_to_completion(members)
    for epoch in range(members[0].spec.total_epochs):
        totals = torch.zeros(len(members), dtype=torch.float64)
        sampler.start_epoch(epoch)
        for batch in batches:
            bound_kernels.run_kernels(batch.kernels)
            sampler.cursor.add_(1)
            totals += totals.new_tensor([run_reference_step(i, batch) for i in range(len(members))])
        actual = totals.new_tensor([member.state.history[epoch][0] for member in members])
        torch.testing.assert_close(actual, totals / rows, rtol=0, atol=1e-9)

    for member, net in pairs:
        actual_net = network.create_module(member.state.weights)
        torch.testing.assert_close(actual_net.state_dict(), net.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("assert_parity", "activation"),
    [("torch", "gelu"), *(("native", name) for name in ACTIVATIONS)],
    indirect=["assert_parity"],
)
def test_activation_with_per_member_dropout(assert_parity, activation):
    variations = [
        {**v, "model__dropout": p} for v, p in zip(VARIATIONS, (0, 0.2, 0.5), strict=True)
    ]
    assert_parity(model__activation=activation, variations=variations)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("loss", LOSSES)
def test_loss_and_optimizer(assert_parity, loss, optimizer):
    assert_parity(loss, optimizer__name=optimizer, model__activation="tanh")


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_optimizer_update_without_fused_kernels(monkeypatch, optimizer):
    monkeypatch.delitem(updaters.FUSED_UPDATERS, optimizer)
    assert_matches_reference("torch", optimizer__name=optimizer, model__activation="tanh")


@pytest.mark.parametrize(
    ("loss", "weights"),
    [("binary", "balanced"), ("softmax", "balanced"), ("softmax", [1, 5, 0.5, 2])],
)
def test_class_weights(assert_parity, loss, weights):
    assert_parity(loss, trainer__class_weight=weights)


def test_per_member_schedule_and_clipping(assert_parity):
    variations = [
        {"optimizer__schedule": "cosine", "optimizer__clip_norm": 0.1},
        {"optimizer__schedule": "step", "optimizer__step_epochs": 7},
        {"optimizer__warmup": 0.3, "optimizer__clip_norm": 0.5},
    ]
    assert_parity(variations=variations, optimizer__name="sgd")


@pytest.mark.parametrize("cosines", [0, 3])
def test_cosine_features_and_input_scales(assert_parity, cosines):
    variations = [
        {**v, "model__frequency": f} for v, f in zip(VARIATIONS, (0.1, 0.5, 2), strict=True)
    ]
    table = {"model__bins": 4, "model__clip": 3, "model__input_scale": True}
    assert_parity(variations=variations, model__cosines=cosines, model__activation="silu", **table)


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_per_member_fused_adam_on_large_networks(assert_parity, optimizer):
    wide = {"model__width": [130, 130], "model__activation": "tanh"}
    assert_parity(optimizer__name=optimizer, optimizer__schedule="cosine", **wide)


def test_linear_model_with_full_batches(assert_parity):
    assert_parity(model__name="linear", optimizer__name="sgd", trainer__batch_size=None)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_module_matches_reference(activation):
    z = torch.linspace(-4, 4, 17)
    expected = REFERENCE_ACTIVATIONS.get(activation) or getattr(functional, activation)
    torch.testing.assert_close(ACTIVATIONS[activation].create_module()(z), expected(z))
