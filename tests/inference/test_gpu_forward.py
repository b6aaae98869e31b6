"""Runs the GPU's start-up and its held-out predictions against test doubles."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import adaptnet
from adaptnet.backends import cuda_startup
from adaptnet.inference import gpu_forward


@pytest.mark.parametrize(("free_bytes", "expected_count"), [(2**40, 1), (0, 0)])
def test_verdict_equals_that_of_the_cpu(monkeypatch, tmp_path, free_bytes, expected_count):
    x = np.random.default_rng(0).normal(size=(200, 30))  # wide enough to screen by gradients
    overrides = {"trainer.epochs": 1, "model.bins": 4, "model.norm": "batch", "model.dropout": 0.5}

    def compute_verdict(name):
        directory = tmp_path / name
        return adaptnet.train(
            x, x[:, 0], overrides=overrides, folder=directory, verbose=False
        ).verdict

    expected, offloaded_modules = compute_verdict("cpu"), []

    class RecordedModule(gpu_forward.OffloadedModule):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            offloaded_modules.append(self)

    stub_devices = SimpleNamespace(get_free_bytes=lambda device: free_bytes)
    monkeypatch.setattr(gpu_forward, "OffloadedModule", RecordedModule)
    monkeypatch.setattr(gpu_forward, "devices", stub_devices)
    monkeypatch.setattr(gpu_forward, "find_started_gpu", lambda config: torch.device("cpu"))
    monkeypatch.setattr(gpu_forward, "_MIN_WEIGHT_COUNT", 0)
    assert compute_verdict("gpu") == expected
    assert len(offloaded_modules) == expected_count


@pytest.mark.parametrize(
    ("device_name", "expected_indices"),
    [("cuda", [1]), ("cuda:0", [0]), ("cuda:2", []), ("auto", []), ("cpu", [])],
)
def test_context_is_started_on_the_requested_gpu(monkeypatch, device_name, expected_indices):
    indices = []

    def write_integer(pointer, value):
        pointer[0] = value
        return 0

    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: write_integer(count, 2),
        cuDeviceGet=lambda device, index: write_integer(device, index) if index < 2 else 101,
        cuDevicePrimaryCtxRetain=lambda context, device: indices.append(device.value),
    )
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(cuda_startup, "start_in_thread", lambda function: function())
    cuda_startup.start_cuda_context.__wrapped__(device_name)
    assert indices == expected_indices
