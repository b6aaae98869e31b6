"""Builds small members, and reads run directories."""

import csv
import json
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from adaptnet.backends.devices import configure_compute_thread
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.placement import PlacementGroup
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.config import Config, parse_section
from adaptnet.data import create_memory_source, prepare_dataset
from adaptnet.training.loop import train_members
from adaptnet.training.member import Member

CPU = torch.device("cpu")
TINY = ["data.rows=120", "model.width=6", "trainer.epochs=4", "trainer.batch_size=16"]


def create_config(**changes):
    """Build a config from keyword arguments named `section__key`."""
    sections = {
        "data": {"val_fraction": 0.2, "test_fraction": 0.1},
        "model": {"name": "mlp", "width": [7, 5]},
        "optimizer": {},
        "trainer": {"dtype": "float64", "batch_size": 16, "epochs": 6, "patience": None},
    }
    for key, value in changes.items():
        section, _, name = key.partition("__")
        if name:
            sections[section][name] = value
        else:
            sections[section] = value
    return parse_section(Config, sections)


def create_dataset(config, kind="regression", rows=100):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    y = {
        "regression": np.sin(x[:, 0]) + x[:, 1] * x[:, 2],
        "two_targets": np.stack([x[:, 0] ** 2, 5 * x[:, 1] + x[:, 2]], axis=1),
        "amounts": np.exp(x[:, :2]).round(),
        "binary": (x[:, 0] * x[:, 1] > 0.3).astype(int),
        "multiclass": np.digitize(x[:, 0] + x[:, 1], [-1, 0, 0.5]),
        "many_classes": np.argsort(np.argsort(x[:, 0])) * 19 // rows,
        "multilabel": (x > 0).astype(int),
    }[kind]
    data = replace(config.data, task="classification") if "class" in kind else config.data
    dataset = prepare_dataset(create_memory_source(x, y, data), data, config.precision)
    return EncodedDataset(dataset, config.model)


def create_members(configs, kind="regression", rows=100, backend=None):
    dataset = create_dataset(configs[0], kind, rows)
    backend = backend or PlacementGroup(TrainingSpec(configs[0], dataset)).placement.backend.name
    return [Member(config, dataset, backend) for config in configs]


def train_to_completion(members, device=CPU, thread_count=1):
    with configure_compute_thread(torch_thread_count=1):
        for _ in train_members(members, ExecutionContext(device, thread_count=thread_count)):
            pass
    return members


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def read_results(directory):
    with (directory / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_events(directory):
    files = sorted(directory.rglob("events.out.tfevents.*"))
    return [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]


def read_curves(directory):
    """Return every scalar point that TensorBoard's reader finds, with none purged."""
    curves = defaultdict(list)
    for event in read_events(directory):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                curves[value.tag].append((event.step, value.simple_value))
    return dict(curves)


def assert_same_run(actual, expected, tolerance=0.0):
    """Compare two run directories, by default bit for bit."""
    names = sorted(file.name for file in expected.glob("checkpoints/*.pt"))
    assert "last.pt" in names
    for name in names:
        a, b = (torch.load(run / "checkpoints" / name) for run in (actual, expected))
        assert a["epoch"] == b["epoch"]
        for key in ("state_dict", "training", "history"):
            if key in a:
                torch.testing.assert_close(a[key], b[key], rtol=0, atol=tolerance, equal_nan=True)
    if not tolerance:
        assert read_metrics(actual) == read_metrics(expected)
        assert repr(read_curves(actual)) == repr(read_curves(expected))  # NaN equals NaN here


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
