"""The checks of `scripts/gpu_check.py`, on a machine that has a GPU."""

import pytest
import torch
from gpu_checks import CHECKS


@pytest.mark.skipif(not torch.cuda.device_count(), reason="requires a GPU")
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: f"{check.backend}: {check.name}")
def test_gpu_check_is_within_limit(check):
    assert check.run("cuda") <= check.limit
