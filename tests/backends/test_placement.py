"""The choice of device and backend, on a mock GPU."""

from dataclasses import replace

import pytest
import torch
from benchmarks.synthetic_packs import create_specs
from training_helpers import create_config, create_members

from adaptnet.backends import devices, placement
from adaptnet.backends.placement import (
    BATCHED,
    NATIVE_GPU,
    TRITON,
    Placement,
    PlacementGroup,
    assign_placements,
)
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.errors import UserError

HEAVY = {"model__width": [64, 64], "trainer__epochs": 2000, "trainer__dtype": "float32"}


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    return_values = {
        "device_count": 1,
        "is_available": True,
        "mem_get_info": (2**33, 2**33),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_device_capability": (9, 0),
    }
    monkeypatch.setattr(devices, "get_core_count", lambda: 2)
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)


def create_group(job_count, **changes):
    (member,) = create_members([create_config(**changes)])
    group = PlacementGroup(member.spec)
    group.estimates = [ResourceEstimate.from_spec(member.spec)] * job_count
    return group


def test_auto_keeps_short_jobs_on_cpu_with_message(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("CUDA was started"))
    group = create_group(1)
    (message,) = assign_placements([group])
    assert group.placement.device_type == "cpu"
    assert "trainer.device=cuda" in message


def test_long_sweep_and_requested_gpu_use_gpu():
    for group in (create_group(1024, **HEAVY), create_group(1, trainer__device="cuda")):
        assign_placements([group])
        assert group.placement.device_type == "cuda"


@pytest.mark.parametrize(
    ("measured", "job_count", "width", "expected"),
    [
        ([], 1024, 64, BATCHED),
        ([TRITON], 1024, 64, TRITON),
        ([TRITON, NATIVE_GPU], 1024, 64, NATIVE_GPU),
        ([NATIVE_GPU], 8, 64, BATCHED),
        ([TRITON, NATIVE_GPU], 1, 512, BATCHED),
    ],
)
def test_auto_takes_kernels_only_on_measured_cards(
    monkeypatch, measured, job_count, width, expected
):
    monkeypatch.setattr(placement.triton, "get_unsupported_reason", lambda *_: None)
    capabilities = {
        backend: [(9, 0) if backend in measured else (8, 0)] for backend in (TRITON, NATIVE_GPU)
    }
    monkeypatch.setattr(placement, "_MEASURED_CAPABILITIES", capabilities)
    settings = {"model__width": [width] * 2, "trainer__epochs": 10**6, "trainer__device": "cuda"}
    group = create_group(job_count, **HEAVY | settings)
    assign_placements([group])
    assert group.placement.backend is expected


def test_native_backend_on_gpu_is_obeyed_or_refused(monkeypatch):
    group = create_group(1, trainer__device="cuda", trainer__backend="native")
    assign_placements([group])
    assert group.placement == Placement(NATIVE_GPU, "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    with pytest.raises(UserError, match=r"compute capability 8\.0.*trainer.backend=torch"):
        assign_placements([group])


@pytest.mark.parametrize(
    ("shape", "job_count", "batched_microseconds", "triton_microseconds"),
    [
        ("1-16-1/32/relu", 1, 59, 11),
        ("1-16-1/32/relu", 1024, 120, 20),
        ("8-64-64-1/128/relu", 1, 83, 50),
        ("8-64-64-1/128/relu", 1024, 725, 290),
        ("20-128-128-128-128-1/256/silu", 1, 149, 795),
        ("20-128-128-128-128-1/256/silu", 1024, 5708, 5969),
    ],
)
def test_estimates_match_h100_measurements(
    shape, job_count, batched_microseconds, triton_microseconds
):
    estimate = replace(ResourceEstimate.from_spec(*create_specs(shape)), step_count=10**6)
    times = [x.estimate_time([estimate] * job_count, "cuda") for x in (BATCHED, TRITON)]
    expected = [batched_microseconds, triton_microseconds]
    assert [time.standalone_seconds for time in times] == pytest.approx(expected, rel=0.15)


def test_unusable_gpu_raises_only_if_requested(monkeypatch):
    def raise_out_of_memory(*_):
        raise RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later")

    monkeypatch.setattr(torch.cuda, "mem_get_info", raise_out_of_memory)
    with pytest.raises(UserError, match=r"out of memory\).*trainer.device=cpu"):
        devices.get_free_bytes(torch.device("cuda", 0))
    group = create_group(1024, **HEAVY)
    (message,) = assign_placements([group])
    assert (group.placement.device_type, message[:20]) == ("cpu", "Training on the CPU.")


def test_gpu_memory_estimate_counts_shared_data_once():
    (estimate,) = create_group(1).estimates
    assert (
        BATCHED.estimate_pack_bytes([estimate] * 3, "cuda")
        == 3 * estimate.batched_bytes["cuda"] + estimate.data_bytes
    )
    assert BATCHED.estimate_pack_bytes([estimate] * 3, "cpu") == 3 * estimate.batched_bytes["cpu"]
