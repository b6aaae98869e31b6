"""Every version must load the pickles of each release. The fixtures are never rewritten."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import adaptnet
from adaptnet.sklearn import AdaptNetRegressor

PICKLES = sorted((Path(__file__).parents[1] / "stored/pickles").glob("*/*.pkl"))


def list_imported_names(data):
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(data)).load()
    return {name for name in names if not name.startswith("numpy")}


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_released_pickle_predicts_identically_and_round_trips(path):
    rows, expected = json.loads((path.parent / "predictions.json").read_text())[path.stem]
    rows = pd.DataFrame(rows) if isinstance(rows, dict) else rows
    loaded = pickle.loads(path.read_bytes())
    for predictor in (loaded, pickle.loads(pickle.dumps(loaded))):
        predict = predictor.predict_proba if path.stem == "classifier" else predictor.predict
        np.testing.assert_allclose(predict(rows), expected, rtol=1e-6)
        model = getattr(predictor, "model_", predictor)
        assert model.metrics["status"] == "finished"
        if model is not predictor:
            assert len(model.history()["loss/val"]) == 3
            assert clone(predictor).get_params()["norm"] is None
        if path.stem == "sweep":
            assert len(model.sweep.ranking()[0].rows) == 2
        if path.stem == "regressor" and path.parent.name != "format1":
            assert model.predict(rows, interval=0.5).shape == (3, 3)


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_released_modules_rankings_and_regions_give_their_recorded_values(format_name):
    path = Path(__file__).parents[1] / f"stored/pickled_objects/{format_name}.pkl"
    objects = pickle.loads(path.read_bytes())  # Each is paired with what it gave in its release.
    for module, expected in objects["modules"].values():
        x = torch.tensor(objects["x"], dtype=next(module.parameters()).dtype)
        for copy in (module, pickle.loads(pickle.dumps(module))):
            np.testing.assert_allclose(copy(x).detach(), expected, rtol=1e-5, atol=1e-6)

    ranking, expected = objects["ranking"]
    assert [group.mean for group in ranking] == expected
    regions, expected = objects["regions"]
    assert [polygon.tolist() for polygon in regions.polygons] == expected["polygons"]
    assert [pattern.tolist() for pattern in regions.active] == expected["active"]
    if format_name != "format1":
        ensemble, expected = objects["ensemble"]
        np.testing.assert_allclose(ensemble.predict(objects["x"]), expected, rtol=1e-6)


def test_pickle_refers_only_to_stable_entry_points(tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 2))
    estimator = AdaptNetRegressor(4, epochs=2).fit(x, x[:, 0])
    estimator.predict(x)
    assert list_imported_names(pickle.dumps(estimator)) == {
        "adaptnet.pickling.restore",
        "adaptnet.sklearn.AdaptNetRegressor",
    }
    overrides = {"trainer.epochs": 2, "trainer.monitor": "mae"}
    model = adaptnet.train(
        x, x[:, 0], overrides=overrides, sweep={"seed": [0, 1]}, folder=tmp_path, verbose=False
    )
    data = pickle.dumps([model, model.sweep.ensemble()])
    assert list_imported_names(data) == {"adaptnet.pickling.restore"}
    copy, ensemble = pickle.loads(data)
    assert (copy.sweep, copy.verdict, copy.folder) == (model.sweep, model.verdict, model.folder)
    pd.testing.assert_frame_equal(copy.predict(x, interval=0.5), model.predict(x, interval=0.5))
    np.testing.assert_array_equal(ensemble.predict(x), model.sweep.ensemble().predict(x))
