"""How packs share a GPU, which a CPU with delayed events simulates."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from training_helpers import CPU, TINY, assert_same_run, read_results

from adaptnet.backends import devices
from adaptnet.backends.batched import backend
from adaptnet.backends.batched.lookahead import LookaheadPack

SWEEP = ["train", "-m", *TINY, "model.activation=relu,tanh,gelu", "seed=0,1"]


@pytest.fixture
def epoch_log(monkeypatch):
    """The activation of the pack that trained each epoch, in order."""
    activations, is_ready = [], itertools.cycle([False, False, True, False, True])

    class LoggedPack(LookaheadPack):
        def train_epoch(self):
            activations.append(self.specs[0].config.model.activation)
            return super().train_epoch()

    monkeypatch.setattr(backend, "Pack", LoggedPack)
    monkeypatch.setattr(devices, "resolve_device", lambda *_: CPU)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cpu.Event, "query", lambda _: next(is_ready))
    return activations


def test_interleaved_packs_match_separate_runs(cli, tmp_path, request):
    cli(*SWEEP, "trainer.device=cpu", "trainer.backend=torch", "hydra.sweep.dir=apart")
    epoch_log = request.getfixturevalue("epoch_log")
    assert "3 packs on cuda" in cli(*SWEEP, "trainer.device=cuda", "hydra.sweep.dir=beside").out
    assert len(epoch_log) == 3 * 4
    assert len([activation for activation, _ in itertools.groupby(epoch_log)]) > 3
    for job in map(str, range(6)):
        assert_same_run(tmp_path / "beside" / job, tmp_path / "apart" / job, tolerance=1e-5)


def test_single_run_reports_progress_before_first_epoch(cli, epoch_log):
    assert "Finished after 4 epochs" in cli("train", *TINY, "trainer.device=cuda").out


def test_pack_retries_alone_after_out_of_memory(cli, tmp_path, epoch_log, monkeypatch):
    pack_class, failure_epochs = backend.Pack, []

    def create_pack(specs, *rest):
        if specs[0].config.model.activation == "tanh" and not failure_epochs:
            failure_epochs.append(len(epoch_log))
            raise torch.OutOfMemoryError("CUDA out of memory")
        return pack_class(specs, *rest)

    monkeypatch.setattr(backend, "Pack", create_pack)
    cli(*SWEEP, "trainer.device=cuda", "hydra.sweep.dir=sweep")
    assert failure_epochs[0] < 8
    assert epoch_log[8:] == ["tanh"] * 4
    assert [row["status"] for row in read_results(tmp_path / "sweep")] == ["finished"] * 6
