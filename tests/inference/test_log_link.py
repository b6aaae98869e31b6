"""Counts and amounts: the log link, and predictions that keep the target's sign."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import PoissonRegressor, TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance
from table_samples import prepare_frame_dataset, train_on_frame

import adaptnet
from adaptnet import UserError
from adaptnet.data import target_transforms
from adaptnet.inference.export import export_model
from adaptnet.inference.intervals import calibrate_intervals
from adaptnet.inference.saved_network import SavedNetwork
from adaptnet.models.losses import poisson_deviance, tweedie_deviance
from adaptnet.models.tasks import create_task
from adaptnet.storage import checkpoints


def make_claims(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    mean = np.exp(frame["a"] - frame["b"] / 2)
    return frame.assign(
        count=rng.poisson(mean), cost=1e6 * rng.gamma(2, mean), w=rng.uniform(0.5, 2, rows)
    )


def fit_model(frame, target="count", data=(), model=(), optimizer=(), **trainer):
    data = {"task": "regression", "features": ["a", "b"], **dict(data)}
    sections = {"model": {"name": "mlp", "width": 8, **dict(model)}, "optimizer": dict(optimizer)}
    trainer = {"epochs": 8, "backend": "torch", **trainer}
    return train_on_frame(frame, target, data=data, trainer=trainer, **sections)


def select_test_rows(frame, target="count"):
    return frame.iloc[prepare_frame_dataset(frame, target, task="regression").test.row_indices]


LINEAR = {"name": "linear", "width": 64}


@pytest.mark.parametrize(("target", "power"), [("count", 1), ("count", 1.5), ("cost", 2)])
def test_linear_model_matches_sklearn_glm(target, power):
    frame = make_claims()
    loss = {"loss": "tweedie", "tweedie_power": power} if power > 1 else {"loss": "poisson"}
    data = {"val_fraction": 0, "test_fraction": 0, "weight": "w"}
    model = fit_model(
        frame, target, data, LINEAR, {"lr": 0.05}, epochs=250, batch_size=None, **loss
    )
    x, y, unit = frame[["a", "b"]], frame[target], np.average(frame[target], weights=frame["w"])
    glm = PoissonRegressor() if power == 1 else TweedieRegressor(power=power, link="log")
    glm.set_params(alpha=0, tol=1e-8).fit(x, y, sample_weight=frame["w"])

    actual = list(model.coefficients()[f"log({target})"].values())
    np.testing.assert_allclose(actual, [glm.intercept_, *glm.coef_], atol=1e-3)
    deviance = mean_tweedie_deviance(y, model.predict(x), sample_weight=frame["w"], power=power)
    assert model.metrics["train"]["loss"] == pytest.approx(deviance / unit ** (2 - power), 1e-5)


@pytest.mark.parametrize("loss", ["mse", "poisson", "tweedie"])
def test_backends_agree_and_metrics_match_predictions(loss):
    frame, names = make_claims(), ["count", "cost"]
    native, reference = (
        fit_model(frame, names, {"weight": "w"}, loss=loss, backend=backend, dtype="float64")
        for backend in ("native", "torch")
    )
    assert native.metrics["test"] == pytest.approx(reference.metrics["test"], rel=1e-8)
    test = select_test_rows(frame)
    predicted = native.predict(test)
    squares = np.average((predicted - test[names].to_numpy()) ** 2, axis=0, weights=test["w"])
    assert native.metrics["test"]["rmse"] == pytest.approx(squares.mean() ** 0.5, rel=1e-9)
    assert predicted[:, 0].min() >= 0 and predicted[:, 1].min() > 0


@pytest.mark.parametrize("power", [1, 1.1, 1.9, 2])
def test_extreme_output_has_finite_restoring_gradient(power):
    z, y = torch.tensor([-1e4, -100, 100, 1e4], requires_grad=True), torch.full((4,), 3.0)
    losses = poisson_deviance(z, y) if power == 1 else tweedie_deviance(z, y, power)
    losses.sum().backward()
    assert losses.isfinite().all() and z.grad.square().isfinite().all()
    assert z.grad.sign().tolist() == [-1, -1, 1, 1]


def test_log_link_starts_near_mean_and_is_bounded():
    frame = make_claims()
    model = fit_model(frame, "cost", optimizer={"lr": 0}, loss="tweedie", epochs=1)
    assert np.median(model.predict(frame)) == pytest.approx(frame["cost"].mean(), rel=0.4)
    model = fit_model(frame, "cost", loss="tweedie")
    with pytest.warns(adaptnet.DataWarning):
        extreme = model.predict({"a": [1e9, -1e9], "b": [0, 0]})
    assert (extreme > 0).all() and (extreme <= 10 * frame["cost"].max()).all()


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({7: -1, 9: -2}, {}, "negative in 2 of 300 rows, first in data row 8.*trainer.loss=mse"),
        ({}, {"tweedie_power": 2}, "needs targets above 0.*power below 2"),
        ({}, {"data": {"task": "classification"}}, "add data.task=regression"),
        ({}, {"tweedie_power": 1}, "trainer.tweedie_power"),
    ],
)
def test_invalid_log_link_settings_are_rejected(change, settings, message):
    frame = make_claims()
    frame.loc[list(change), "count"] = list(change.values())
    with pytest.raises(UserError, match=message):
        fit_model(frame, loss="tweedie", **settings)


@pytest.mark.parametrize("sign", [1, -1])
def test_sign_is_kept_unless_linear_or_disabled(sign):
    frame = make_claims().assign(cost=lambda rows: sign * rows["cost"])
    assert (sign * fit_model(frame, "cost").predict(frame)).min() > 0
    assert (sign * fit_model(frame, "cost", {"keep_sign": False}).predict(frame)).min() < 0
    assert (sign * fit_model(frame, "cost", model=LINEAR, epochs=40).predict(frame)).min() < 0


def test_offset_or_mixed_sign_target_has_no_bounds():
    frame = make_claims()
    for values in (frame["a"] + 10, frame["a"]):
        assert prepare_frame_dataset(frame.assign(y=values), "y").encoder.target_bounds == ()


@pytest.fixture(scope="module", params=["mse", "poisson"])
def saved_model(request, tmp_path_factory):
    overrides = {"trainer.loss": request.param, "trainer.epochs": 8, "model.width": 8}
    return adaptnet.train(
        make_claims()[["a", "b", "cost"]],
        target="cost",
        overrides=overrides,
        folder=tmp_path_factory.mktemp("run"),
        verbose=False,
    )


def test_verdict_intervals_and_export_match_predictions(saved_model, tmp_path):
    frame = make_claims(seed=1)[["a", "b"]].clip(-2.5, 2.5)
    assert saved_model.verdict["scores"]["model"]["rmse"] == pytest.approx(
        saved_model.metrics["test"]["rmse"], rel=1e-5
    )
    predictions = saved_model.predict(frame, interval=0.8)
    assert predictions["cost_low"].between(0, predictions["cost"]).all()
    export_model(saved_model, tmp_path / "model.pt2")
    x = torch.tensor(frame.to_numpy("float32"))
    exported = torch.export.load(tmp_path / "model.pt2").module()(x)[:, 0]
    assert exported.min() > 0
    np.testing.assert_allclose(exported, predictions["cost"], rtol=1e-4, atol=5)


@pytest.mark.parametrize("loss", ["mse", "poisson"])
def test_count_intervals_are_clipped_at_zero(loss):
    frame, new = make_claims(1500), make_claims(seed=1).clip(-2.5)
    data, model = (
        prepare_frame_dataset(frame[["a", "b", "count"]], "count"),
        fit_model(frame, loss=loss, epochs=3),
    )
    model.calibration = calibrate_intervals([model.predict_held_out(data, data.val)])
    predictions = model.predict(new, interval=0.9)
    assert predictions["count_low"].min() == 0
    assert (
        0.85
        < new["count"].between(predictions["count_low"], predictions["count_high"]).mean()
        < 0.97
    )


@pytest.mark.parametrize("outer_loss", ["mse", "poisson"])
def test_rescaled_member_converts_between_links(saved_model, outer_loss):
    frame = make_claims(seed=1)[["a", "b", "cost"]].clip(-2.5, None)
    config = replace(
        saved_model.config, trainer=replace(saved_model.config.trainer, loss=outer_loss)
    )
    outer = target_transforms.apply_link_and_bounds(
        prepare_frame_dataset(frame, "cost"), config
    ).encoder
    member = SavedNetwork(
        checkpoints.load_checkpoint(saved_model.folder / "checkpoints/best.pt")
    ).build_rescaled_module(outer)
    rows = frame[frame["a"].between(0, 2) & frame["b"].between(-2, 0)]
    outputs = member.double()(torch.from_numpy(outer.transform(rows))).detach()
    np.testing.assert_allclose(
        create_task(outer).decode(outputs)[:, 0], saved_model.predict(rows), 1e-5
    )
