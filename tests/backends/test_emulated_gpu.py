"""The native backend's GPU kernel, emulated, against the torch backend."""

import gpu_checks
import pytest
import torch
from training_helpers import create_config, create_members, read_metrics, train_to_completion

from adaptnet.backends.native.gpu import pack


@pytest.fixture(autouse=True)
def emulate_gpu(monkeypatch):
    monkeypatch.setenv("ADAPTNET_EMULATE_GPU", "1")


def assert_same_members(actual_members, expected_members, tolerance):
    for actual, expected in zip(actual_members, expected_members, strict=True):
        assert (actual.status, actual.state.epoch) == (expected.status, expected.state.epoch)
        assert actual.state.history_epochs == expected.state.history_epochs
        values = [
            (x.weights, x.best_weights, x.ema_weights, x.moments, list(x.history), member.metrics)
            for member in (actual, expected)
            for x in [member.state]
        ]
        torch.testing.assert_close(*values, rtol=tolerance, atol=tolerance)


CASES = {
    "members that stop at different epochs": (
        "regression",
        {"optimizer__clip_norm": 0.5, "model__dropout": 0.2, "trainer__eval_every": 2},
        [
            {"trainer__epochs": 7, "optimizer__schedule": "cosine"},
            {"trainer__epochs": 40, "trainer__patience": 2, "optimizer__lr": 0.3, "seed": 1},
            {"trainer__epochs": 2, "model__dropout": 0.0},
        ],
    ),
    "BatchNorm, Muon, averaging and tracked metrics": (
        "multiclass",
        {
            **{"model__norm": "batch", "optimizer__name": "muon", "optimizer__ema": 0.8},
            **{"trainer__track": ["test", "weight_norm"], "trainer__class_weight": "balanced"},
        },
        [{"seed": 0}, {"seed": 1}],
    ),
    "chunks, table layers and a step budget": (
        "two_targets",
        {
            "trainer__batch_size": 300,
            "model__bins": 3,
            "model__cosines": 2,
            "trainer__epochs": "auto",
        },
        [{"trainer__steps": 11, "optimizer__name": "sgd", "optimizer__momentum": 0.5}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_pack_matches_torch_backend_in_both_thread_orders(name, monkeypatch):
    kind, shared, changes = CASES[name]
    configs = [create_config(**shared | member_changes) for member_changes in changes]
    rows = 1000 if "chunks" in name else 100
    expected, forward = (
        train_to_completion(create_members(configs, kind, rows, x)) for x in ("torch", "native")
    )
    assert {member.target for member in forward} == {"nvptx-emulated"}
    assert_same_members(forward, expected, 1e-7)

    # Nor do the bits depend on the pack, or on the steps in a launch.
    monkeypatch.setenv("ADAPTNET_EMULATE_GPU", "reversed")
    monkeypatch.setattr(pack, "_LAUNCH_SECONDS", 0)
    alone = train_to_completion(create_members(configs[-2:][:1], kind, rows, "native"))
    assert_same_members(alone, forward[-2:][:1], 0)


def test_custom_module_and_optimizer_resume_exactly(tmp_path):
    context = gpu_checks.CheckContext(tmp_path, "cpu", "native")
    settings = gpu_checks.CUSTOM_CODE["a custom module, optimizer and metric"] | {"data.rows": 52}
    assert gpu_checks.compare_custom_code_with_cpu(settings, context) < 1e-7
    assert gpu_checks.compare_resumed_sweep(context, settings) == 0


def test_command_records_target_and_refuses_unknown_mode(cli, monkeypatch, tmp_path):
    cli("train", "model=linear", "trainer.epochs=2", "hydra.run.dir=run")
    assert read_metrics(tmp_path / "run")["target"] == "nvptx-emulated"
    monkeypatch.setenv("ADAPTNET_EMULATE_GPU", "yes")
    assert "must be 0, 1 or reversed" in cli("train", "trainer.epochs=2", status=1).err
