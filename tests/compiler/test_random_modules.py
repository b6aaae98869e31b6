"""Random modules, built from the supported operations, match eager PyTorch.

`--random-module-count 2000` runs more of them.
"""

import pytest
import torch
from compiled_step import assert_matches_eager, compile_step, run_compiled_step
from random_modules import create_random_case

from adaptnet.compiler.cpu import elementwise, matmul_tiling


def pytest_generate_tests(metafunc):
    if "case_seed" in metafunc.fixturenames:
        metafunc.parametrize("case_seed", range(metafunc.config.getoption("random_module_count")))


def test_random_module_matches_eager(case_seed):
    case = create_random_case(case_seed)
    print(case.description)
    assert_matches_eager(case.module, case.objective, case.create_batch(0), case.create_batch(1))


@pytest.mark.parametrize("seed", range(8))
def test_random_module_is_independent_of_thread_count(seed, monkeypatch):
    monkeypatch.setattr(elementwise, "MIN_ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(matmul_tiling, "_MIN_FLOPS_PER_THREAD", 1)
    case = create_random_case(seed)
    schedule = compile_step(case.module, case.objective, batch := case.create_batch(0))
    actual, expected = (run_compiled_step(schedule, case.module, batch, n, 128) for n in (3, 1))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
