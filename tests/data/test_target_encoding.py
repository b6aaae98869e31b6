import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error
from sklearn.preprocessing import TargetEncoder

import adaptnet
from adaptnet.config import DataConfig
from adaptnet.data import create_memory_source, prepare_dataset
from adaptnet.sklearn import AdaptNetRegressor

LEVEL_COUNT = 300
EFFECTS = np.random.default_rng(0).normal(size=LEVEL_COUNT)


def create_table(row_count, seed=1, effect_scale=1.0):
    rng = np.random.default_rng(seed)
    codes, size = rng.integers(LEVEL_COUNT, size=row_count), rng.normal(size=row_count)
    y = 50 + effect_scale * EFFECTS[codes] + size + rng.normal(0, 0.3, row_count)
    return pd.DataFrame({"town": [f"town {code}" for code in codes], "size": size, "y": y})


def encode_table(frame, pretrained=None, **options):
    config = DataConfig(name="table", target=("y",), **{"split": "random"} | options)
    return prepare_dataset(create_memory_source(frame, None, config), config, "float64", pretrained)


def get_effects(dataset, split):
    return getattr(dataset, split).x[:, dataset.encoder.inputs[0].effect_span]


def test_held_out_effects_match_sklearn_target_encoder():
    dataset = encode_table(frame := create_table(3000))
    train, test = (frame.iloc[split.row_indices] for split in (dataset.train, dataset.test))
    reference = TargetEncoder(smooth=0.09 + 1).fit(train[["town"]], train.y)  # the true variances
    expected = reference.transform(test[["town"]])[:, 0]
    assert np.corrcoef(get_effects(dataset, "test")[:, 0], expected)[0, 1] > 0.9995
    np.testing.assert_array_equal(dataset.encoder.transform(test), dataset.test.x)


@pytest.mark.parametrize("class_count", [0, 2, 3, 20])
def test_held_out_targets_do_not_affect_any_feature(class_count):
    frame = create_table(2000).assign(day=np.arange(2000))
    if class_count:
        frame["y"] = pd.qcut(frame.y, class_count, labels=False)
    options = {"split": "time", "split_column": "day"}
    options["task"] = "classification" if class_count else "regression"
    original = encode_table(frame, **options)
    for rows in (original.val.row_indices, original.test.row_indices):
        frame.loc[rows, "y"] = frame.y.to_numpy()[rows[::-1]]
    permuted = encode_table(frame, **options)
    assert get_effects(original, "val").shape[1] == {0: 1, 2: 1, 3: 3, 20: 16}[class_count]
    for split in ("train", "val", "test"):
        np.testing.assert_array_equal(getattr(permuted, split).x, getattr(original, split).x)


@pytest.mark.parametrize("has_copies", [False, True])
def test_training_effects_of_uninformative_column_are_uncorrelated_with_target(has_copies):
    frame = create_table(1500, effect_scale=0)
    frame = pd.concat([frame] * 3, ignore_index=True) if has_copies else frame
    first = encode_table(frame, split="auto" if has_copies else "random")
    continued = encode_table(frame, first.encoder, split="auto" if has_copies else "random")
    for dataset in (first, continued):
        assert abs(np.corrcoef(get_effects(dataset, "train").T, dataset.train.y.T)[0, 1]) < 0.1


def test_unseen_and_missing_levels_have_no_effect():
    frame = create_table(1500)
    frame.loc[::50, "town"] = None
    encoder = encode_table(frame).encoder
    rows = encoder.transform({"town": ["elsewhere", None, "town 7"], "size": [0, 0, 0]})
    columns = dict(zip(encoder.feature_names, rows.T.tolist(), strict=True))
    assert (
        columns["town effect on y"][:2] == [0, 0]
        and columns["town effect on y"][2] * EFFECTS[7] > 0
    )
    assert columns["town missing"] == [0, 1, 0] and columns["town=(other)"][0] == 1


@pytest.mark.parametrize("options", [{"max_levels": LEVEL_COUNT}, {"target_encoding": False}])
def test_options_disable_effects(options):
    assert not encode_table(create_table(1500), **options).encoder.inputs[0].effects


@pytest.mark.parametrize("interface", ["train", "tune", "estimator"])
def test_rare_levels_keep_their_information(cli, interface):
    train, test = create_table(3000), create_table(2000, seed=2)
    if interface == "estimator":
        model = AdaptNetRegressor(width=16, epochs=20, random_state=0)
        model.fit(train.drop(columns="y"), train.y)
    else:
        overrides = {"trainer.epochs": 20, "model.width": 16}
        overrides |= {"tune.folds": 3, "tune.effort": 0.1} if interface == "tune" else {}
        model = getattr(adaptnet, interface)(train, target="y", overrides=overrides, verbose=False)
    error = root_mean_squared_error(test.y, model.predict(test.drop(columns="y")))
    assert error < 0.65  # Pooling two thirds of the levels gives 0.9.
    if interface != "estimator":
        assert model.metrics["val"]["rmse"] == pytest.approx(error, rel=0.25)


def test_run_from_before_target_encoding_resumes_with_pooled_levels(cli, tmp_path):
    create_table(1000).to_csv("rows.csv", index=False)
    data = ["data=table", "data.path=rows.csv", "data.target=y", "data.target_encoding=false"]
    cli("train", *data, "trainer.epochs=1", "hydra.run.dir=run")
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    record.pop("reader_version", None)
    del record["settings"]["data"]["target_encoding"]
    path.write_text(json.dumps(record))
    cli("resume", "run", "trainer.epochs=2")
    model = adaptnet.load("run")
    assert model.metrics["epochs"] == 2 and not model.encoder.inputs[0].effects
