"""Training beside the caller's own threads and processes."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from training_helpers import TINY

import adaptnet
from adaptnet.backends import devices

FIT_THEN_FORK = """
import multiprocessing, numpy as np, torch, adaptnet
torch.set_num_threads(2)
x = np.random.default_rng(0).normal(size=(2000, 30))

def fit(backend):
    wide = {"model.width": 400, "model.bins": 4, "trainer.batch_size": 512, "trainer.epochs": 1}
    settings = {**wide, "trainer.backend": backend}
    return adaptnet.train(x, x[:, 0], overrides=settings, verbose=False).predict(x).shape

print(fit("native"), fit("torch"))
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(fit, ["native", "torch"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_forked_children_train_after_parent_has_trained():
    output = subprocess.check_output([sys.executable, "-c", FIT_THEN_FORK], timeout=60, text=True)
    assert output.count("(2000,)") == 4


def test_sweep_finishes_beside_blas_calls_on_another_thread(cli, monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 2)
    done, matrix = threading.Event(), np.ones((300, 300))

    def multiply():
        while not done.is_set():
            matrix @ matrix

    with ThreadPoolExecutor(1) as pool:
        pool.submit(multiply)
        try:
            assert "4 finished" in cli("train", "-m", *TINY, "model.width=3,4,5,6").out
        finally:
            done.set()


def test_concurrent_fits_match_serial_fits_and_restore_torch_settings():
    x = np.random.default_rng(0).normal(size=(300, 3))

    def fit(backend):
        settings = {"trainer.epochs": 8, "trainer.backend": backend}
        return adaptnet.train(x, x[:, 0], overrides=settings, verbose=False).predict(x).tolist()

    def get_new_thread_settings():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result(), torch.backends.mkldnn.enabled

    backends, before = ["torch", "native"] * 2, get_new_thread_settings()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fit, backends)) == [fit("torch"), fit("native")] * 2
    assert get_new_thread_settings() == before
    assert torch.get_num_threads() == before[0]
