import logging
import os
import random
import signal
import warnings

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch
from hydra.core.global_hydra import GlobalHydra

import adaptnet

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 2))
Y = 3 * X[:, 0] - X[:, 1] + 10


def get_global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.geterr(),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.tensor(1e-40).mul(1).item(),
        [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
        logging.root.handlers[:],
        logging.root.level,
        os.getcwd(),  # noqa: PTH109
        dict(os.environ),
        signal.getsignal(signal.SIGINT),
        GlobalHydra.instance().is_initialized(),
    )


def test_train_preserves_global_state(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    before = get_global_state()
    model = adaptnet.train(X, Y, model="linear", optimizer="lstsq", verbose=False)
    np.testing.assert_allclose(model.predict(X), Y)
    assert get_global_state() == before
    assert capfd.readouterr() == ("", "")
    np.testing.assert_array_equal(adaptnet.load(model.folder).predict(X), model.predict(X))


def test_sweep_on_a_dataframe_returns_the_best_model(tmp_path):
    frame = pd.DataFrame({"größe (m)": X[:, 0], "kind": np.where(X[:, 0] > 0, "big", "small")})
    model = adaptnet.train(
        frame,
        target="kind",
        overrides={"trainer.epochs": 30},
        sweep={"optimizer.lr": [0.0, 0.02], "seed": range(2)},
        folder=tmp_path / "sweep",
    )
    assert model.config.optimizer.lr == 0.02
    assert len(pd.DataFrame(model.sweep.rows)) == 4
    assert (model.predict(frame) == frame["kind"]).mean() > 0.95
    assert model.predict_proba(frame).sum(axis=1) == pytest.approx(1)


def test_resume_extends_a_run(tmp_path):
    adaptnet.train(data="moons", overrides=["trainer.epochs=2"], folder=tmp_path)
    assert adaptnet.resume(tmp_path, {"trainer.epochs": 3}).history()["epoch"].tolist() == [1, 2, 3]


def test_invalid_input_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match=r"Did you mean model\.width"):
        adaptnet.train(X, Y, width=3, folder=tmp_path)
    with pytest.raises(adaptnet.UserError, match="not a run's folder"):
        adaptnet.load(tmp_path)


def test_warnings_are_emitted_once_at_the_call_site(tmp_path):
    frame = pd.DataFrame({"id": range(200), "x": X[:, 0], "kind": ["a", "b"] * 100, "y": Y})
    settings = {"overrides": ["trainer.epochs=1"], "verbose": False, "folder": tmp_path}
    with pytest.warns(adaptnet.DataWarning) as caught:
        model = adaptnet.train(frame, target="y", sweep={"data.split_seed": [0, 1]}, **settings)
    assert [(str(w.message), w.filename) for w in caught] == [("Left out (a row id): id", __file__)]

    with pytest.warns(adaptnet.DataWarning) as caught:
        model.predict(pd.DataFrame({"x": [99, 0, np.nan], "kind": ["a", "c", "b"]}))
    outside, unseen, missing = (str(warning.message) for warning in caught)
    assert (
        "outside the training range" in outside and "kind in row 2" in unseen and "lack" in missing
    )
    assert {warning.filename for warning in caught} == {__file__}
    with warnings.catch_warnings(action="error"):
        model.predict(pd.DataFrame({"x": [0], "kind": ["a"]}))
