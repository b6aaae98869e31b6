"""The native backend against the torch one, on random shapes, with guard bytes around buffers."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from training_helpers import CPU, create_config, create_dataset, create_members, train_to_completion

from adaptnet.backends.native.cpu import thread_autotuner, trainer
from adaptnet.backends.placement import PlacementGroup
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.codegen import target
from adaptnet.compiler.cpu import workspace
from adaptnet.errors import UserError
from adaptnet.models.activations import ACTIVATIONS
from adaptnet.training import loop

KINDS = ["regression", "binary", "multiclass", "multilabel", "two_targets", "many_classes"]
# (vector bytes, registers). LLVM legalizes any vector width for the host's instruction set.
VECTOR_TARGETS = {"avx512": (64, 32), "avx2": (32, 16), "neon": (16, 32)}
GUARD_BYTES = 4096


@pytest.fixture(params=VECTOR_TARGETS)
def vector_target(request, monkeypatch):
    vector_bytes, register_count = VECTOR_TARGETS[request.param]
    emulated = replace(
        target.detect_host_target(), vector_bytes=vector_bytes, register_count=register_count
    )
    monkeypatch.setattr(target, "detect_host_target", lambda: emulated)


@pytest.fixture
def guard_buffers(monkeypatch):
    """Surround each buffer with 0xFF bytes. They read as NaN, so stray reads are detected too."""
    blocks = []

    def allocate(byte_count, offset):
        blocks.append(np.full(byte_count + 2 * GUARD_BYTES, 255, np.uint8))
        blocks[-1][GUARD_BYTES:-GUARD_BYTES] = 0
        return blocks[-1][GUARD_BYTES:-GUARD_BYTES]

    monkeypatch.setattr(workspace, "allocate_at_page_offset", allocate)
    yield
    assert blocks
    assert all((b[:GUARD_BYTES] == 255).all() and (b[-GUARD_BYTES:] == 255).all() for b in blocks)


def generate_job(case):
    rng = np.random.default_rng(case)

    def draw_size(max_size):
        return int(math.exp(rng.uniform(0, math.log(max_size + 1))))

    rows, kind = int(rng.choice([60, 200, 1100])), KINDS[case // 2 % len(KINDS)]
    changes = {
        "model__width": [draw_size(330) for _ in range(rng.integers(1, 4))],
        "model__activation": str(rng.choice(["relu", "relu", "silu", "tanh"])),
        "model__dropout": float(rng.choice([0, 0.3])),
        "model__bins": int(rng.choice([0, 0, 5, 100])),
        "model__cosines": int(rng.choice([0, 0, 3])),
        "model__input_scale": bool(rng.integers(2)),
        "optimizer__name": "sgd",
        "optimizer__clip_norm": [None, 0.3][rng.integers(2)],
        "trainer__batch_size": max(draw_size(rows), rows // 50),
        "trainer__epochs": 2,
    }
    if case % 2:  # Every other case also sets the research options.
        width = draw_size(70) + 1
        changes |= {
            "model__width": [draw_size(70) + 1, *[width] * rng.integers(1, 4)],
            "model__norm": [None, "layer", "rms", "batch"][rng.integers(4)],
            "model__residual": bool(rng.integers(2)),
            "model__init": str(rng.choice(["auto", "mup"])),
            "model__freeze": int(rng.choice([0, 0, 1, 2])),
            "optimizer__ema": [None, 0.8][rng.integers(2)],
            "trainer__batch_size": changes["trainer__batch_size"] + 3,
            "trainer__loss": str(rng.choice(["auto", "mse"])),
            "trainer__track": ["train", "test", "weight_norm"],
        }
        if rng.integers(3) == 0 and changes["model__norm"] != "batch":
            changes |= {"optimizer__name": "muon", "optimizer__momentum": 0.9}
    elif case % 7 == 0:
        changes["model__name"] = "linear"
    if kind in ("binary", "multiclass") and rng.integers(2):
        changes["trainer__class_weight"] = "balanced"
    return changes, kind, rows


def train_member(config, kind="regression", rows=100, backend="native", thread_count=1):
    members = create_members([config], kind, rows, backend)
    return train_to_completion(members, thread_count=thread_count)[0]


def assert_native_matches_torch(config, *data, tolerance=1e-9, thread_count=1):
    actual = train_member(config, *data, thread_count=thread_count)
    assert_same_training(actual, train_member(config, *data, backend="torch"), tolerance)


def assert_same_training(actual, expected, tolerance):
    np.testing.assert_allclose(actual.state.history, expected.state.history, tolerance, tolerance)
    for name in ("weights", "best_weights", "evaluation_weights", "moments"):
        pair = getattr(actual.state, name), getattr(expected.state, name)
        torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance)
    for split, scores in expected.metrics.items():
        assert actual.metrics[split] == pytest.approx(scores, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize(
    ("case", "vector_target"),
    [(case, list(VECTOR_TARGETS)[case // 12 % 3]) for case in range(72)],
    indirect=["vector_target"],
)
def test_native_matches_torch_on_random_shapes(case, vector_target, guard_buffers, monkeypatch):
    monkeypatch.setattr(thread_autotuner, "_MAX_AUTOTUNED_WEIGHT_COUNT", 0)  # to use all threads
    changes, kind, rows = generate_job(case)
    config, thread_count = create_config(**changes), 2 if case % 3 == 0 else 1
    # Muon, and norms of very narrow layers, amplify float64's rounding errors to 1e-9.
    assert_native_matches_torch(config, kind, rows, tolerance=1e-7, thread_count=thread_count)


@pytest.mark.parametrize("case", range(40, 48, 2))
def test_native_matches_torch_in_float32(case, vector_target, guard_buffers):
    changes, kind, rows = generate_job(case)
    config = create_config(**changes | {"model__activation": "silu"}, trainer__dtype="float32")
    assert_native_matches_torch(config, kind, rows, tolerance=2e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_native_matches_torch_for_each_activation(activation):
    assert_native_matches_torch(create_config(model__activation=activation, trainer__epochs=2))


@pytest.mark.parametrize("batch_size", [1, None])
def test_native_matches_torch_on_single_row_and_full_batches(batch_size):
    assert_native_matches_torch(create_config(trainer__batch_size=batch_size, trainer__epochs=1))


@pytest.mark.parametrize("kind", ["regression", "many_classes"])
def test_result_is_independent_of_thread_count(kind, monkeypatch):
    # The autotuner then switches the thread count every two steps.
    monkeypatch.setattr(thread_autotuner, "_INITIAL_TRIAL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(thread_autotuner, "_MIN_MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr(thread_autotuner, "_INITIAL_STEPS_PER_CALL", 2)
    sizes = {"model__width": [300, 150], "trainer__batch_size": 400, "trainer__dtype": "float32"}
    options = {"model__dropout": 0.1, "optimizer__clip_norm": 0.5, "model__input_scale": True}
    config = create_config(**sizes, **options, model__bins=30, trainer__epochs=3)
    expected = train_member(config, kind, 1500)
    for thread_count in (2, 5):
        actual = train_member(config, kind, 1500, thread_count=thread_count)
        assert_same_training(actual, expected, tolerance=0)


@pytest.mark.parametrize("steps_per_call", [1, 3, 11])
def test_result_is_independent_of_steps_per_call(monkeypatch, steps_per_call):
    stopping = {"trainer__epochs": 60, "trainer__patience": 4, "optimizer__lr": 0.1}
    config = create_config(**stopping, optimizer__schedule="cosine", trainer__snapshots=5)
    expected = train_member(config)
    monkeypatch.setattr(trainer, "_MAX_STEPS_PER_CALL", steps_per_call)
    actual = train_member(config)
    assert actual.state.best_epoch == actual.state.epoch - 4 < 56
    assert_same_training(actual, expected, tolerance=0)
    torch.testing.assert_close(actual.state.snapshots, expected.state.snapshots, rtol=0, atol=0)


@pytest.mark.parametrize("pause_epoch", [None, 7])
def test_call_does_not_overrun_a_stop_between_evaluations(pause_epoch):
    stopping = {"trainer__epochs": 300, "trainer__patience": 7, "trainer__eval_every": 5}
    members = []
    for seconds in (0, 10):
        config = create_config(**stopping, optimizer__lr=0.1, trainer__checkpoint_seconds=seconds)
        (member,) = create_members([config])
        member.pause_epoch = pause_epoch
        members += train_to_completion([member])
    assert members[0].state.epoch < 300
    assert_same_training(*members, tolerance=0)


def test_short_epochs_run_in_one_call():
    members = create_members([create_config(trainer__epochs=500)])
    # The loop yields once before training, and once after each call.
    assert list(loop.train_members(members, ExecutionContext(CPU))) == [[], members]
    assert members[0].state.epoch == 500


@pytest.mark.parametrize(
    ("changes", "kind", "reason"),
    [
        ({"model__activation": "torch.nn.Mish"}, "regression", None),
        ({"model__activation": "torch.nn.functional.relu_"}, "regression", None),
        ({"trainer__loss": "own_parts.squared"}, "two_targets", None),
        ({"trainer__loss": "torch.nn.SmoothL1Loss"}, "two_targets", None),
        ({"trainer__loss": "own_parts.summed_squares"}, "regression", None),
        ({"trainer__loss": "own_parts.summed_squares"}, "two_targets", None),
        ({"trainer__loss": "torch.nn.CrossEntropyLoss"}, "multiclass", None),
        ({"model__activation": "torch.nn.PReLU"}, "regression", None),
        ({"model__activation": "torch.nn.AlphaDropout"}, "regression", "random numbers"),
        ({"model__activation": "torch.nn.functional.normalize"}, "regression", None),
        ({"trainer__dtype": "bfloat16"}, "regression", "float32"),
    ],
)
def test_custom_function_compiles_or_reports_a_reason(changes, kind, reason):
    config = create_config(**changes, trainer__epochs=2)
    dataset = create_dataset(config, kind)
    actual_reason = PlacementGroup(TrainingSpec(config, dataset)).native_unsupported_reason
    if reason:
        assert reason in actual_reason
        with pytest.raises(UserError, match=reason):
            PlacementGroup(
                TrainingSpec(create_config(**changes, trainer__backend="native"), dataset)
            )
        return
    assert actual_reason is None
    actual, expected = (train_member(config, kind, backend=name) for name in ("native", "torch"))
    np.testing.assert_allclose(actual.state.history, expected.state.history, atol=1e-9)
