"""The batched backend's GPU paths, checked on the CPU and on the `meta` device."""

import gc
import math
import weakref

import pytest
import torch
from training_helpers import CPU, create_config, create_dataset, create_members, train_to_completion

from adaptnet.backends.batched import backend
from adaptnet.backends.batched.autograd import AutogradStepper
from adaptnet.backends.batched.lookahead import LookaheadPack
from adaptnet.backends.batched.pack import Pack
from adaptnet.backends.batched.scoring import Scorer
from adaptnet.backends.device_tables import get_device_table
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.training.member import Member

META = torch.device("meta")


def test_lookahead_matches_plain_pack_without_repacking(monkeypatch):
    stopping = {"trainer__epochs": 40, "trainer__patience": 2, "optimizer__lr": 0.05}
    configs = [create_config(seed=seed, model__dropout=0.1, **stopping) for seed in range(8)]
    expected, packs = train_to_completion(create_members(configs, backend="torch")), []

    def create_pack(*arguments):
        packs.append(LookaheadPack(*arguments))
        return packs[-1]

    monkeypatch.setattr(backend, "Pack", create_pack)
    members = train_to_completion(create_members(configs, backend="torch"))
    assert len({member.state.epoch for member in members}) > 3
    assert len(packs) == 1
    for actual, reference in zip(members, expected, strict=True):
        assert actual.state.best_epoch == reference.state.best_epoch
        assert actual.metrics["test"] == pytest.approx(reference.metrics["test"], abs=1e-12)
        torch.testing.assert_close(
            actual.state.weights, reference.state.weights, rtol=0, atol=1e-12
        )
        torch.testing.assert_close(
            actual.state.moments, reference.state.moments, rtol=0, atol=1e-12
        )


@pytest.mark.parametrize("kind", ["two_targets", "multiclass", "binary"])
def test_one_scorer_serves_data_sets_of_different_lengths(kind):
    config = create_config(trainer__class_weight=None if kind == "two_targets" else "balanced")
    members = [Member(config, create_dataset(config, kind, rows)) for rows in (100, 3000, 170)]
    weights = torch.stack([member.state.weights for member in members])
    expected = [Scorer([m.spec], m.state.weights[None], "val", AutogradStepper)() for m in members]
    actual = Scorer([member.spec for member in members], weights, "val", AutogradStepper)()
    torch.testing.assert_close(actual, torch.cat(expected))


@pytest.mark.parametrize("loss", ["mse", "own_parts.squared"])
def test_shared_table_is_freed_with_last_pack(loss):
    members = create_members(
        [create_config(seed=seed, trainer__loss=loss) for seed in (0, 1)], backend="torch"
    )
    packs = [Pack([m.spec], [m.state], ExecutionContext(CPU), AutogradStepper) for m in members]
    table = weakref.ref(packs[0].buffers.batches.table)
    assert packs[1].buffers.batches.table is table()
    gc.disable()  # Memory on a GPU cannot wait for the collector.
    try:
        while packs:
            packs.pop().close()
        assert table() is None
    finally:
        gc.enable()


def test_bfloat16_rows_are_aligned_for_tensor_cores():
    members = create_members([create_config(trainer__dtype="bfloat16")], backend="triton")
    assert get_device_table([members[0].spec], "train", META).x.stride(0) % 8 == 0


def test_overflow_in_test_split_is_not_divergence():
    (member,) = create_members([create_config(trainer__dtype="float32")])
    member.spec.dataset.splits["test"].x[0, :-1] = math.inf
    train_to_completion([member], CPU)
    assert member.status == "finished"
    assert member.metrics["test"]["rmse"] is None
    assert member.metrics["val"]["rmse"] < 2
