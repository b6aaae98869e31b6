"""The training loop: a member's result does not depend on its pack."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from training_helpers import CPU, create_config, create_members, train_to_completion

from adaptnet.backends import bound_kernels, dropout
from adaptnet.backends.batches import BatchSampler
from adaptnet.models.activations import ACTIVATIONS

TASK_KINDS = ["regression", "binary", "multiclass", "multilabel", "two_targets"]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("case", range(2 * len(ACTIVATIONS)))
def test_single_job_matches_packed_job_bitwise(case, dtype):
    rng = np.random.default_rng(case)
    shared = {
        "model__activation": list(ACTIVATIONS)[case % len(ACTIVATIONS)],
        "model__width": rng.integers(1, 70, size=2).tolist(),
        "optimizer__name": ["sgd", "adam", "adamw"][case % 3],
        "trainer__batch_size": int(rng.integers(5, 50)),
        "trainer__dtype": dtype,
    }
    job_settings = {
        "model__dropout": 0.3 * (case % 4 > 0),
        "optimizer__weight_decay": 0.1 * (case % 2),
    }
    job = create_config(seed=5, **job_settings, **shared)
    diverging = {"optimizer__lr": 1e299}
    neighbors = [
        create_config(seed=1, **diverging, **shared),
        create_config(
            seed=2, model__dropout=0.5, optimizer__clip_norm=1, trainer__epochs=2, **shared
        ),
        create_config(seed=5, optimizer__schedule="cosine", trainer__epochs=9, **shared),
    ]
    kind = TASK_KINDS[case % len(TASK_KINDS)]
    (alone,) = train_to_completion(create_members([job], kind))
    diverged, _, packed, _ = train_to_completion(
        create_members([*neighbors[:2], job, neighbors[2]], kind)
    )

    assert (diverged.status, packed.status) == ("diverged", "finished")
    assert torch.equal(alone.state.weights, packed.state.weights)
    assert alone.state.history == packed.state.history
    assert alone.build_summary() == packed.build_summary()


def test_each_epoch_permutes_all_rows():
    specs = [member.spec for member in create_members([create_config(seed=s) for s in (0, 1)])]
    batches = BatchSampler(specs, CPU)
    bound = [batches.bind_batch(slice(0, size)) for size in (16, 16, 16, 16, 6)]
    orders = []
    for epoch in range(2):
        batches.start_epoch(epoch)
        for batch in bound:
            bound_kernels.run_kernels(batch.kernels)
            batches.cursor += 1
        orders += torch.cat([batch.x[:, 0] for batch in bound], dim=1).tolist()
    every_row = sorted(specs[0].dataset.splits["train"].x[:, 0].tolist())
    assert all(sorted(order) == every_row for order in orders)
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize("axis_name", ["units", "examples", "steps", "seeds", "layers"])
def test_dropout_is_unbiased_and_independent(axis_name):
    units = torch.from_numpy(dropout.compute_unit_keys(0, 60, [96, 96]))
    position_keys = torch.from_numpy(dropout.compute_position_keys(range(4), 48))
    masks = dropout.apply_dropout(
        torch.ones(4 * 48, 60, 2, 96), 0.3, position_keys.flatten(), units.flatten()
    )
    assert masks.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert masks.mean().item() == pytest.approx(1, abs=0.002)
    axis = ["seeds", "examples", "steps", "layers", "units"].index(axis_name)
    series = masks.unflatten(0, (4, 48)).movedim(axis, 0).flatten(1)
    correlations = torch.corrcoef(series) - torch.eye(len(series))
    assert correlations.abs().max() < 5 / series.shape[1] ** 0.5  # five standard errors


def test_early_stopping_keeps_the_best_weights():
    config = create_config(trainer__epochs=500, trainer__patience=4, optimizer__lr=0.1)
    (member,) = train_to_completion(create_members([config]))
    losses = [row[member.spec.history_columns.index("loss/val")] for row in member.state.history]
    assert len(losses) == np.argmin(losses) + 1 + 4 < 500
    assert member.metrics["val"]["loss"] == pytest.approx(min(losses), abs=1e-12)


@pytest.mark.parametrize("kind", ["two_targets", "binary", "multiclass"])
def test_metrics_agree_with_scikit_learn(kind):
    (member,) = train_to_completion(
        create_members([create_config(trainer__epochs=1)], kind, rows=3000)
    )
    split, encoder = member.spec.dataset.source_dataset.train, member.spec.dataset.encoder
    z = member.spec.network.create_module(member.state.best_weights)(torch.tensor(split.x)).detach()
    if kind == "two_targets":
        z[:, 0].clamp_(min=member.spec.task.output_bounds[0, 0])  # That target is never negative.
        targets, predictions = split.y * encoder.target_scale, z.numpy() * encoder.target_scale
        expected = {
            "loss": metrics.mean_squared_error(split.y, z),
            "rmse": metrics.mean_squared_error(targets, predictions) ** 0.5,
            "mae": metrics.mean_absolute_error(targets, predictions),
        }
    else:
        p = (z if kind == "multiclass" else torch.cat([0 * z, z], 1)).softmax(1).numpy()
        loss, accuracy = metrics.log_loss(split.y, p), metrics.accuracy_score(split.y, p.argmax(1))
        expected = {"loss": loss, "accuracy": accuracy, "log_loss": loss}
    assert member.metrics["train"] == pytest.approx(expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_twenty_layer_network_trains(activation):
    deep = {"model__width": 32, "model__depth": 20, "model__activation": activation}
    config = create_config(
        **deep, optimizer__lr=0.002, trainer__epochs=30, trainer__dtype="float32"
    )
    (member,) = train_to_completion(create_members([config], rows=400))
    assert member.metrics["train"]["loss"] < 0.5  # Predicting the mean scores 1.


def test_mixed_precision_tracks_float32():
    configs = [create_config(trainer__dtype=d, model__dropout=0.1) for d in ("float32", "bfloat16")]
    full, mixed = (
        train_to_completion(create_members([config], "multiclass"))[0] for config in configs
    )
    assert mixed.state.weights.dtype == torch.float32
    assert mixed.metrics["val"]["loss"] == pytest.approx(full.metrics["val"]["loss"], rel=0.05)
    assert mixed.metrics["val"]["loss"] != full.metrics["val"]["loss"]


def test_loss_curve_matches_recorded_values():
    """Guards the random streams: a change here means that old runs resume differently."""
    (member,) = train_to_completion(
        create_members([create_config(model__dropout=0.1, trainer__epochs=3)])
    )
    assert [row[0] for row in member.state.history] == pytest.approx(
        [0.9513134200418601, 0.9554792681660988, 0.8780967651185191], abs=1e-9
    )
