"""The triton backend against the torch one: on a GPU if there is one, or else interpreted."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from training_helpers import (
    CPU,
    TINY,
    assert_same_run,
    create_config,
    create_members,
    read_metrics,
    train_to_completion,
)

from adaptnet.models.activations import ACTIVATIONS

pytest.importorskip("triton")

DEVICE = torch.device("cuda", 0) if torch.cuda.device_count() else CPU
KINDS = ["regression", "binary", "multiclass", "multilabel", "two_targets"]


def assert_parity(variations, kind="regression", rows=50, tolerance=1e-10, **shared):
    shared = {"trainer__epochs": 1, **shared}
    configs = [
        create_config(seed=seed, **shared | variation) for seed, variation in enumerate(variations)
    ]
    expected = train_to_completion(create_members(configs, kind, rows))
    members = train_to_completion(create_members(configs, kind, rows, backend="triton"), DEVICE)
    for actual, reference in zip(members, expected, strict=True):
        assert actual.status == reference.status
        if actual.status == "finished":
            for name in ("weights", "best_weights", "moments", "history"):
                pair = getattr(actual.state, name), getattr(reference.state, name)
                np.testing.assert_allclose(*pair, rtol=0, atol=tolerance)
            for split, scores in reference.metrics.items():
                assert actual.metrics[split] == pytest.approx(scores, abs=tolerance)
    return members


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(activation):
    assert_parity([{}], model__activation=activation, model__dropout=0.2)


@pytest.mark.parametrize("loss", ["mse", "l1", "huber"])
def test_regression_loss(loss):
    assert_parity([{}], "two_targets", trainer__loss=loss, trainer__huber_delta=0.4)


def test_log_link():
    assert_parity([{}], "amounts", rows=40, data__task="regression", trainer__loss="tweedie")


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
def test_classification_task(kind):
    assert_parity([{}], kind, trainer__class_weight=None if kind == "multilabel" else "balanced")


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_per_member_hyperparameters_and_divergence(optimizer):
    variations = [
        {"optimizer__momentum": 0.9, "optimizer__nesterov": True, "optimizer__clip_norm": 0.1},
        {"optimizer__lr": 1e299},
        {"optimizer__weight_decay": 0.1, "optimizer__schedule": "cosine", "trainer__epochs": 2},
    ]
    members = assert_parity(variations, optimizer__name=optimizer, optimizer__beta1=0.0)
    assert [member.status for member in members] == ["finished", "diverged", "finished"]


@pytest.mark.parametrize("case", range(6))
def test_random_shapes(case):
    rng = np.random.default_rng(case)
    shape = {
        "model__width": rng.integers(1, 140, size=1 + case % 4).tolist(),
        "trainer__batch_size": [None, 70, 33][case % 3],
        "model__bins": int(rng.integers(0, 20)),
        "model__activation": "sigmoid",  # It is nonzero at 0, which exposes leaks from padding.
    }
    assert_parity([{"model__dropout": 0.3}], KINDS[case % len(KINDS)], rows=110, **shape)


def test_single_row_batches():
    assert_parity([{}], rows=12, trainer__batch_size=1)


def test_float32():
    assert_parity([{}], tolerance=1e-5, trainer__dtype="float32", model__activation="tanh")


def test_cli_trains_folds(cli, tmp_path):
    job = [*TINY, "trainer.epochs=1", "trainer.batch_size=40", "trainer.dtype=float64"]
    job += ["data.rows=101", "data.folds=2", f"trainer.device={DEVICE}"]
    for backend in ("torch", "triton"):
        cli("train", *job, f"trainer.backend={backend}", f"hydra.run.dir={backend}")
        assert read_metrics(tmp_path / backend / "fold1")["backend"] == backend
    assert_same_run(tmp_path / "triton/fold1", tmp_path / "torch/fold1", tolerance=1e-10)


@pytest.mark.parametrize(
    ("setting", "reason"), [("model=linear", "hidden layer"), ("model.cosines=2", "model.cosines")]
)
def test_unsupported_model_is_rejected(cli, setting, reason):
    error = cli("train", setting, "trainer.backend=triton", status=1).err
    assert reason in error
    assert "trainer.backend=torch" in error


def test_kernels_compile_within_gpu_resource_limits():
    script = Path(__file__).parents[2] / "scripts/triton_resources.py"
    shapes = ["8-64-64-1/128/relu", "20-128-128-128-128-10/256/gelu/0.1"]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    table = subprocess.check_output([sys.executable, script, *shapes], env=environment, text=True)
    rows = re.findall(r"sm_(\d+) \| \d+ \| (\d+) \| (\d+) kB", table)
    assert [target for target, _, _ in rows] == ["80", "90"] * len(shapes)
    for _, spilled_bytes, shared_kilobytes in rows:
        assert int(spilled_bytes) == 0
        assert int(shared_kilobytes) <= 99  # the minimum of any GPU since sm_80
