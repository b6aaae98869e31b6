"""The compiler's GPU target: in emulation, and as far as `ptxas` can check it without a card."""

import pytest
import torch
from benchmarks.synthetic_packs import create_specs
from compiled_step import assert_matches_eager, bind_step, compile_step
from gpu_step import create_gpu_runner, run_gpu_step
from random_modules import create_random_case
from torch import nn

from adaptnet.backends.native.gpu.kernel import TrainingKernel
from adaptnet.compiler.gpu import barriers
from adaptnet.compiler.gpu.cuda import get_cuda_device
from adaptnet.compiler.gpu.emulator import EmulatedDevice
from adaptnet.compiler.gpu.kernel import DeviceLimits
from adaptnet.compiler.gpu.program import Interval

SMALL_LIMITS = DeviceLimits(6000, 7024)  # Most activations are then in global memory.


def pytest_generate_tests(metafunc):
    if "case_seed" in metafunc.fixturenames:
        count = metafunc.config.getoption("random_module_count") // 3
        metafunc.parametrize("case_seed", range(count))


def test_random_module_matches_eager_in_both_thread_orders(case_seed):
    case, limits = create_random_case(case_seed), [SMALL_LIMITS] * (case_seed % 3 == 0)
    print(case.description)
    runners = [create_gpu_runner(EmulatedDevice(order, *limits)) for order in (False, True)]
    batches = case.create_batch(0), case.create_batch(1)
    assert_matches_eager(case.module, case.objective, *batches, runners=runners)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="requires a GPU")
def test_random_module_matches_eager_on_gpu(case_seed):
    case, device = create_random_case(case_seed), get_cuda_device(torch.device("cuda", 0))
    batches = case.create_batch(0), case.create_batch(1)
    assert_matches_eager(case.module, case.objective, *batches, runners=[create_gpu_runner(device)])


def compute_squared_error(module, x, y):
    return (module(x) - y).square().mean()


def create_mlp_case(widths, row_count):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:]))
    batch = torch.randn(row_count, widths[0]), torch.randn(row_count, widths[-1])
    return module, batch, compile_step(module, compute_squared_error, batch)


def test_tensor_core_products_have_float32_accuracy():
    module, batch, schedule = create_mlp_case([200, 41, 19], 70)
    actual = run_gpu_step(EmulatedDevice(), schedule, module, batch)
    eager = bind_step(module, compute_squared_error, *batch)[0]()
    exact = bind_step(module.double(), compute_squared_error, *(x.double() for x in batch))[0]()
    for name in ("gradient of 0.weight", "gradient of 2.weight"):
        assert (actual[name] - exact[name]).norm() < 3 * (eager[name] - exact[name]).norm()


@pytest.mark.parametrize("removed_index", [0, 1, 2])
def test_removed_barrier_changes_the_result(monkeypatch, removed_index):
    module, batch, schedule = create_mlp_case([9, 40, 20], 32)
    expected = run_gpu_step(EmulatedDevice(), schedule, module, batch)
    group_operations = barriers._group_operations

    def merge_two_intervals(operations):
        intervals = group_operations(operations)
        pair = slice(removed_index, removed_index + 2)
        intervals[pair] = [
            Interval([x for interval in intervals[pair] for x in interval.operations])
        ]
        return intervals

    monkeypatch.setattr(barriers, "_group_operations", merge_two_intervals)
    with pytest.raises(AssertionError, match="not equal"):
        for is_reversed in (False, True):
            actual = run_gpu_step(EmulatedDevice(is_reversed), schedule, module, batch)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_benchmark_kernel_assembles_without_spills(architecture):
    resources = pytest.importorskip("kernel_resources")
    (spec,) = create_specs("8-64-64-1/128/relu", backend="native")
    kernel = TrainingKernel.build(spec, resources.LIMITS[architecture]).code
    assert kernel.fits_shared_memory
    assert resources.assemble_kernel(kernel, architecture).spilled_bytes == 0
