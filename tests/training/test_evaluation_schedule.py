"""`trainer.eval_spacing=log` on each backend, against a job that evaluates every epoch."""

import numpy as np
import pytest
import torch
from training_helpers import create_config, create_members, train_to_completion

LOG_EPOCHS = [*range(1, 12), 13, 14, 16, 18, 20, 22]


@pytest.fixture(params=["native", "torch", "eager", "emulated GPU"])
def train(request, monkeypatch):
    if request.param == "emulated GPU":
        monkeypatch.setenv("ADAPTNET_EMULATE_GPU", "1")

    def train_pack(*changes, state=None, **shared):
        if request.param == "eager":  # Only custom code trains eagerly.
            shared["model__activation"] = "torch.tanh"
        configs = [create_config(**shared | member_changes) for member_changes in changes]
        backend = "torch" if request.param in ("torch", "eager") else "native"
        members = create_members(configs, backend=backend)
        if state:
            members[0].state = state
        if request.param != "eager":
            return train_to_completion(members)
        for member in members:
            member.select_backend("torch", eager_reason="requested")
            train_to_completion([member])
        return members

    return train_pack


def test_log_spacing_records_a_subset_of_the_same_training(train):
    (dense,) = train({}, trainer__epochs=43, trainer__keep="last")
    spacing = {"trainer__eval_spacing": "log", "trainer__eval_every": 2}
    lengths = [{"trainer__epochs": 43}, {"trainer__epochs": 23}]
    full, short = train(*lengths, **spacing, trainer__keep="last")
    scheduled = [2 * epoch for epoch in LOG_EPOCHS]
    for member, length in ((full, 43), (short, 23)):
        epochs = [epoch for epoch in scheduled if epoch < length] + [length]
        assert member.state.history_epochs == epochs
        expected = dense.state.history.to_array()[np.array(epochs) - 1]
        np.testing.assert_allclose(member.state.history.to_array(), expected, atol=1e-9)

    (extended,) = train(lengths[0], state=short.state, **spacing, trainer__keep="last")
    assert extended.state.history_epochs == sorted([*full.state.history_epochs, 23])
    torch.testing.assert_close(extended.state.weights, dense.state.weights)


def test_early_stopping_ends_at_the_first_evaluation_beyond_patience(train):
    settings = {"trainer__eval_spacing": "log", "trainer__epochs": 99, "optimizer__lr": 0.0}
    (stopped,) = train({"trainer__patience": 14}, **settings)
    assert (stopped.state.best_epoch, stopped.state.epoch) == (1, 16)


def test_auto_patience_covers_15_evaluations():
    config = create_config(trainer__eval_spacing="log", trainer__patience="auto")
    (member,) = create_members([config])
    assert member.spec.get_early_stopping_epoch(10_000) == 56_234  # 10 ** (4 + 15 / 20)
