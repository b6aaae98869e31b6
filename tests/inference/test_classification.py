"""Per-class scores, thresholds and calibrated probabilities, against scikit-learn."""

import io
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV, calibration_curve
from sklearn.frozen import FrozenEstimator
from table_samples import prepare_frame_dataset, train_on_frame
from torch.nn import functional

import adaptnet
from adaptnet.inference.class_calibration import find_f1_thresholds
from adaptnet.inference.export import export_model
from adaptnet.inference.held_out import HeldOutPredictions
from adaptnet.sklearn import AdaptNetClassifier

QUICK = {"trainer.epochs": 10, "trainer.batch_size": 128, "optimizer.lr": 0.02, "model.width": 8}
ARGUMENTS = [f"{key}={value}" for key, value in QUICK.items()]
TABLE = ["data=table", "data.path=rows.csv", "data.target=y", "hydra.run.dir=run"]


def create_payments(row_count=3000, seed=0, labels=("fraud", "legit")):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, row_count))
    logits = np.column_stack([2 * a - 3, 0 * a, 2 * b])[:, : len(labels)]
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return pd.DataFrame({"a": a, "b": b, "y": np.array(labels)[y]})


def train(directory, rows, overrides=None, **arguments):
    if (
        isinstance(rows, pd.DataFrame) and "sweep" not in arguments
    ):  # so that the data can be reloaded
        rows.to_csv(rows := directory.with_name(f"{directory.name}.csv"), index=False)
    arguments |= {"overrides": QUICK | (overrides or {}), "folder": directory, "verbose": False}
    return adaptnet.train(rows, target="y", **arguments)


def compute_calibration_error(is_positive, probabilities):
    actual, expected = calibration_curve(is_positive, probabilities, n_bins=10, strategy="quantile")
    return np.abs(actual - expected).mean()


def weighted_cross_entropy(output, target):
    weight = torch.tensor([0.1])
    return functional.binary_cross_entropy_with_logits(
        output, target, reduction="none", pos_weight=weight
    )


class OutputClassifier(ClassifierMixin, BaseEstimator):
    """Presents a network's outputs to scikit-learn as decision values."""

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, x):
        return x[:, 0]

    predict = decision_function


@pytest.mark.parametrize("labels", [("fraud", "legit"), ("fraud", "legit", "refund")])
@pytest.mark.parametrize("threshold", [None, 0.2, "f1"])
def test_per_class_scores_match_sklearn(cli, labels, threshold):
    create_payments(labels=labels).assign(w=1.0).to_csv("rows.csv", index=False)
    new = create_payments(500, 1, labels).assign(w=np.arange(500) % 3 + 1)
    new.to_csv("new.csv", index=False)
    assert "precision" in cli("train", *TABLE, *ARGUMENTS, "data.weight=w").out
    flags = ["--positive-class", "fraud", *(["--threshold", threshold] if threshold else [])]
    report = json.loads(cli("evaluate", "run", "new.csv", "--json", *flags).out)
    table = pd.read_csv(io.StringIO(cli("predict", "run", "new.csv", *flags).out))
    target, weighted = report["targets"]["y"], {"sample_weight": new["w"]}
    expected = metrics.precision_recall_fscore_support(
        new["y"], table["y"], average=None, **weighted
    )
    np.testing.assert_allclose(pd.DataFrame(target["per_class"])[list(labels)], expected)
    assert target["model"]["f1"] == pytest.approx(expected[2][0])
    auc = metrics.roc_auc_score(new["y"] == "fraud", table["p_fraud"], **weighted)
    assert target["model"]["auc"] == pytest.approx(auc)

    model, options = adaptnet.load("run"), {"positive_class": "fraud", "threshold": threshold}
    assert model.predict(new, **options).tolist() == table["y"].tolist()
    assert model.evaluate(new, **options)["targets"]["y"]["per_class"] == target["per_class"]
    if threshold:
        assert ((table["y"] == "fraud") == (table["p_fraud"] >= target["threshold"])).all()
    if threshold == "f1":
        val = pd.read_csv("rows.csv").iloc[model.load_dataset().val.row_indices]
        curve = metrics.precision_recall_curve(val["y"] == "fraud", model.predict_proba(val)[:, 0])
        best_f1 = (2 * curve[0] * curve[1] / (curve[0] + curve[1]).clip(1e-9)).max()
        scores = model.evaluate(val[["a", "b"]], val["y"], **options)["targets"]["y"]["model"]
        assert scores["f1"] == pytest.approx(best_f1)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(("fraud", "legit"), "fraud"), (("spam", "ham"), "spam"), (("no", "yes"), "yes"), ((0, 1), 1)],
)
def test_default_positive_class_is_the_rare_one_unless_labels_imply_it(labels, expected):
    rows = create_payments(300, labels=labels)
    target = train_on_frame(rows, "y").evaluate(rows)["targets"]["y"]
    assert target["positive_class"] == expected
    assert target["model"]["f1"] == target["per_class"][str(expected)]["f1"]


def test_multilabel_thresholds_apply_to_each_label(tmp_path):
    rows = create_payments().eval("y = y == 'fraud'\nz = b > 1")
    settings = {"overrides": QUICK, "folder": tmp_path, "verbose": False}
    model = adaptnet.train(rows, target=["y", "z"], **settings)
    thresholds = [t["threshold"] for t in model.evaluate(rows, threshold="f1")["targets"].values()]
    assert thresholds[0] != thresholds[1]
    assert (model.predict(rows, threshold="f1") == (model.predict_proba(rows) >= thresholds)).all()


def test_f1_threshold_does_not_split_ties():
    probabilities, is_positive = (
        np.array([[0.9, 0.5, 0.5, 0.5, 0.1]]).T,
        np.array([[1, 1, 0, 0, 0]]).T,
    )
    weight = np.array([1, 1, 2, 2, 1])
    assert find_f1_thresholds(probabilities, is_positive, weight) == pytest.approx([0.7])


def test_held_out_sample_keeps_rare_rows_and_their_frequency():
    rows = pd.DataFrame({"a": np.arange(60_000) / 7, "y": np.arange(60_000) % 500 == 0})
    dataset = prepare_frame_dataset(rows, "y")
    sample = HeldOutPredictions.from_split(dataset, dataset.train, lambda rows: rows)
    assert sample.y.sum() == dataset.train.y.sum() and len(sample.y) < 11_000
    assert np.average(sample.y[:, 0], weights=sample.weight) == pytest.approx(0.002, rel=0.02)


def test_invalid_decision_options_are_rejected():
    rows = create_payments(200, labels=("fraud", "legit", "refund"))
    model = train_on_frame(rows, "y", data={"val_fraction": 0})
    cases = [
        ({"threshold": 0.5}, "needs the class"),
        ({"threshold": 50, "positive_class": "fraud"}, "from 0 to 1"),
        ({"positive_class": "frod"}, "Did you mean 'fraud'"),
        ({"threshold": "f1", "positive_class": "fraud"}, "validation rows"),
    ]
    for options, message in cases:
        with pytest.raises(adaptnet.UserError, match=message):
            model.predict(rows, **options)
    with pytest.raises(adaptnet.UserError, match="for classification"):
        train_on_frame(rows, "a").predict(rows, threshold=0.5)


def test_calibration_with_an_offset_matches_platt_scaling_and_keeps_labels(tmp_path):
    rows, new = create_payments(6000), create_payments(5000, seed=1)
    model = train(tmp_path / "run", rows, {"trainer.loss": weighted_cross_entropy})
    val, outputs = model.load_dataset().val, model.compute_outputs(model.encoder.transform(new))
    val_outputs = model.compute_outputs(val.x)
    frozen = FrozenEstimator(OutputClassifier().fit(val_outputs, val.y.ravel()))
    platt = CalibratedClassifierCV(frozen, method="sigmoid").fit(val_outputs, val.y.ravel())
    probabilities = model.predict_proba(new)
    np.testing.assert_allclose(probabilities, platt.predict_proba(outputs), atol=2e-3)
    assert compute_calibration_error(new["y"] == "legit", expit(outputs[:, 0])) > 0.1
    assert ((model.predict(new) == "legit") == (outputs[:, 0] > 0)).all()
    assert model.verdict["scores"]["model"]["accuracy"] == pytest.approx(
        model.metrics["test"]["accuracy"]
    )
    assert (pickle.loads(pickle.dumps(model)).predict_proba(new) == probabilities).all()


@pytest.mark.parametrize("labels", [("fraud", "legit"), ("fraud", "legit", "refund")])
def test_squared_error_is_calibrated_and_exported(tmp_path, run_onnx, labels):
    model = train(tmp_path / "run", create_payments(6000, 0, labels), {"trainer.loss": "mse"})
    new = create_payments(5000, 1, labels)
    probabilities, outputs = (
        model.predict_proba(new),
        model.compute_outputs(model.encoder.transform(new)),
    )
    assert compute_calibration_error(new["y"] == "fraud", probabilities[:, 0]) < 0.025
    logits = outputs if len(labels) > 2 else np.hstack([0 * outputs, outputs])
    assert compute_calibration_error(new["y"] == "fraud", softmax(logits, axis=1)[:, 0]) > 0.1
    assert (model.predict(new) == np.array(labels)[logits.argmax(axis=1)]).all()
    if len(labels) > 2:
        export_model(model, tmp_path / "model.onnx")
        for actual in run_onnx(tmp_path / "model.onnx", new[["a", "b"]].to_numpy(np.float32)):
            np.testing.assert_allclose(actual, probabilities, atol=1e-4)


def test_cross_entropy_probabilities_are_unchanged(tmp_path):
    model, new = train(tmp_path, create_payments()), create_payments(50, seed=1)
    outputs = model.compute_outputs(model.encoder.transform(new))
    np.testing.assert_allclose(model.predict_proba(new)[:, 1], expit(outputs[:, 0]))


@pytest.mark.parametrize("kind", ["tune", "other_job", "seeds", "no_validation", "estimator"])
def test_every_kind_of_model_is_calibrated(tmp_path, kind):
    rows, new, loss = create_payments(4000), create_payments(4000, seed=1), {"trainer.loss": "mse"}
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    if kind == "tune":
        overrides = QUICK | loss | {"tune.effort": 0.1, "tune.folds": 3, "tune.recipes": [{}]}
        model = adaptnet.tune(
            path, target="y", overrides=overrides, folder=tmp_path / "run", verbose=False
        )
        expected = model.predict(new, threshold="f1")
        (tmp_path / "run/classes.npz").unlink()
        assert (
            adaptnet.load(tmp_path / "run").predict(new, threshold="f1") == expected
        ).mean() > 0.99
    elif kind == "other_job":
        best = train(tmp_path / "run", path, loss, sweep={"seed": [0, 1]}).folder
        model = adaptnet.load(best.with_name(str(1 - int(best.name))))
    elif kind == "seeds":
        model = train(tmp_path / "run", rows, loss, sweep={"seed": [0, 1]}).sweep.ensemble()
    elif kind == "no_validation":
        model = train(tmp_path / "run", rows, loss | {"data.val_fraction": 0})
    else:
        model = AdaptNetClassifier(8, loss="mse", epochs=10).fit(rows[["a", "b"]], rows["y"])
    probabilities = model.predict_proba(new[["a", "b"]])
    assert compute_calibration_error(new["y"] == "fraud", probabilities[:, 0]) < 0.035


def test_run_of_an_earlier_format_keeps_its_probabilities(tmp_path):
    create_payments().to_csv(path := tmp_path / "rows.csv", index=False)
    new, directory = create_payments(50, seed=1), tmp_path / "old"
    shutil.copytree(train(tmp_path / "run", path, {"trainer.loss": "mse"}).folder, directory)
    (directory / "classes.npz").unlink()
    file = directory / "checkpoints/best.pt"
    torch.save({**torch.load(file), "format": 2}, file)
    model = adaptnet.load(directory)
    assert set(model.predict(new, threshold="f1")) == {"fraud", "legit"}
    outputs = model.compute_outputs(model.encoder.transform(new))
    np.testing.assert_allclose(model.predict_proba(new)[:, 1], expit(outputs[:, 0]))
