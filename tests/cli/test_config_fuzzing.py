"""Seeded random configs. Each trains to finite predictions, or raises a one-line `UserError`.

ADAPTNET_FUZZ_ATTEMPTS=2000 runs the long version.
"""

import os
import random

import numpy as np
import pytest

import adaptnet
from adaptnet.hydra_app.error_messages import list_known_keys

EXTREME_VALUES = [
    0,
    -1,
    1,
    2,
    3,
    0.5,
    0.999999,
    1e-300,
    1e9,
    10**30,
    1e308,
    float("nan"),
    float("inf"),
]
EXTREME_VALUES += [None, True, "", "text", [], [0], [1, 2], {"a": 1}]
KEYS = [key for key in list_known_keys() if "." in key or key == "seed"]
MODELS = [
    {"model": "linear"},
    {"model": "linear", "model.basis": "polynomial"},
    {"model": "shallow", "model.width": 4},
    {"model": "mlp", "model.width": 4},
]
CHOICES = {
    "optimizer": ["sgd", "adam", "adamw"],
    "data": ["curve", "surface", "xor", "blobs"],
    "data.rows": [7, 40, 40, 40],
    "trainer.dtype": ["float32", "float64", "bfloat16"],
    "trainer.batch_size": [1, 8, 1000, None],
}
# Each of these is valid on its own, with any of the choices above.
UNUSUAL = [
    {"model.input_scale": True},
    {"model.cosines": 2},
    {"optimizer.lr": 0},
    {"optimizer.weight_decay": 3},
    {"optimizer.clip_norm": 1e-300},
    {"optimizer.warmup": 0.999999},
    {"optimizer.schedule": "step", "optimizer.step_epochs": 1},
    {"trainer.patience": 1},
    {"trainer.snapshots": 3},
    {"data.noise": 0},
    {"data.scaling": "none"},
    {"data.test_fraction": 0},
    {"data.folds": 2},
    {"data.split": "time"},
]
# These conflict with some choices, or with each other.
CONFLICTING = [
    {"model.bins": 4},
    {"model.clip": 0.01},
    {"model.dropout": 0.999999},
    {"optimizer": "lstsq"},
    {"trainer.keep": "accuracy"},
    {"trainer.class_weight": "balanced"},
    {"data.val_fraction": 0},
    {"data.rows": 2},
]
ROUND_COUNT = 10
ATTEMPT_COUNT = int(os.environ.get("ADAPTNET_FUZZ_ATTEMPTS", 150)) // ROUND_COUNT


def sample_valid_settings(rng):
    settings = {key: rng.choice(values) for key, values in CHOICES.items()}
    return {**settings, **rng.choice(MODELS), "trainer.epochs": 2, "optimizer.schedule": "cosine"}


def assert_trains(command, settings, directory):
    model = command(overrides=settings, folder=directory, verbose=False)
    rows = np.linspace(-2, 2, 5 * model.encoder.feature_count).reshape(5, -1)
    assert np.isfinite(model.compute_outputs(model.encoder.transform(rows))).all(), settings
    assert np.isfinite(list(model.metrics["train"].values())).all(), settings


def try_training(command, settings, directory):
    try:
        assert_trains(command, settings, directory)
    except adaptnet.UserError as error:
        assert "\n" not in str(error) and "Error:" not in str(error), settings
        return "rejected"
    return "trained"


@pytest.mark.parametrize("seed", range(ROUND_COUNT))
def test_unusual_settings_train_in_any_combination(tmp_path, seed):
    rng = random.Random(seed)
    for attempt in range(ATTEMPT_COUNT // 3):
        settings = sample_valid_settings(rng)
        for unusual in rng.sample(UNUSUAL, 3):
            settings |= unusual
        assert_trains(adaptnet.train, settings, tmp_path / str(attempt))


@pytest.mark.parametrize("seed", range(ROUND_COUNT))
def test_extreme_values_train_or_are_rejected(tmp_path, seed):
    rng, outcomes = random.Random(seed), set()
    for attempt in range(ATTEMPT_COUNT):
        settings = sample_valid_settings(rng) | rng.choice(UNUSUAL) | rng.choice(CONFLICTING)
        for key in rng.sample(KEYS, rng.choice([0, 0, 1, 2])):
            settings[key] = rng.choice(EXTREME_VALUES)
        command = adaptnet.train
        if attempt % 15 == 14:
            command, settings = adaptnet.tune, settings | {"tune.effort": 0.05, "tune.folds": 3}
        outcomes.add(try_training(command, settings, tmp_path / str(attempt)))
    assert outcomes == {"trained", "rejected"}


@pytest.mark.parametrize("optimizer", ["lstsq", "adamw"])
@pytest.mark.parametrize("basis", ["identity", "polynomial", "rbf", "fourier"])
def test_input_options_on_linear_models_train_or_are_rejected(tmp_path, optimizer, basis):
    linear = {"model": "linear", "optimizer": optimizer, "model.basis": basis, "trainer.epochs": 1}
    options = {"model.bins": 4, "model.clip": 2, "model.cosines": 2, "model.input_scale": True}
    for key, value in options.items():
        is_learned = key in ("model.cosines", "model.input_scale")
        is_valid = optimizer != "lstsq" if is_learned else basis == "identity"
        outcome = try_training(adaptnet.train, {**linear, key: value}, tmp_path / key)
        assert outcome == ("trained" if is_valid else "rejected"), key
