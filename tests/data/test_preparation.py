import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import RobustScaler, StandardScaler
from table_samples import create_cars_frame, prepare_frame_dataset

from adaptnet import memory
from adaptnet.config import DataConfig
from adaptnet.data import Encoder, create_memory_source, prepare_dataset
from adaptnet.errors import UserError


def prepare_arrays(x, y, dtype="float64", **settings):
    config = DataConfig(**settings)
    return prepare_dataset(create_memory_source(x, y, config), config, dtype)


@pytest.mark.parametrize(
    ("scaling", "scaler"),
    [("standard", StandardScaler()), ("robust", RobustScaler(unit_variance=True))],
)
def test_scaling_is_fitted_on_the_training_rows_of_the_fold(scaling, scaler):
    x = np.random.default_rng(0).lognormal(size=(200, 3))
    dataset = prepare_arrays(x, x[:, 0], scaling=scaling, folds=4, fold=1)
    expected = scaler.fit(x[dataset.train.row_indices]).transform(x[dataset.val.row_indices])
    np.testing.assert_allclose(dataset.val.x, expected, rtol=1e-4)
    assert (dataset.val.design_matrix[:, -1] == 1).all()
    assert dataset.val.design_matrix.flags.c_contiguous
    assert dataset.train.y.mean() == pytest.approx(0) and dataset.train.y.std() == pytest.approx(1)


def test_test_rows_do_not_change_the_encoder():
    frame = create_cars_frame().astype({"KM": float, "Price": float})
    before = prepare_frame_dataset(frame)
    frame.loc[before.test.row_indices, ["Make", "KM", "Größe", "Price"]] = [
        "Fiat",
        np.nan,
        99.0,
        0.5,
    ]
    assert prepare_frame_dataset(frame).encoder.to_json() == before.encoder.to_json()


def test_folds_have_the_same_features():
    frame = create_cars_frame()
    frame.loc[:3, "Make"] = ["Fiat", "Ford", None, "Seat"]
    encoders = [prepare_frame_dataset(frame, folds=5, fold=k).encoder for k in range(5)]
    assert len({encoder.feature_names for encoder in encoders}) == 1


def test_serialized_encoder_reproduces_the_training_encoding():
    frame = create_cars_frame(200)
    frame.loc[::9, ["Make", "Sold", "Größe"]] = None
    dataset = prepare_frame_dataset(frame)
    encoder = pickle.loads(pickle.dumps(Encoder.from_json(dataset.encoder.to_json())))
    shuffled = frame.iloc[dataset.val.row_indices, ::-1].rename(columns=str.upper).assign(extra="x")
    np.testing.assert_array_equal(encoder.transform(shuffled), dataset.val.x)
    assert encoder.inputs == dataset.encoder.inputs
    names = np.array(encoder.feature_names)
    assert names[encoder.continuous].tolist() == ["Sold", "KM", "Größe", "Balance"]


def test_missing_numbers_get_the_training_median_and_an_indicator():
    x = np.random.default_rng(0).lognormal(size=(50, 1))
    x[::5] = np.nan
    dataset = prepare_arrays(x, np.arange(50.0), scaling="none")
    encoded = dataset.encoder.transform([[np.nan], [2.0]])
    assert encoded.tolist() == [[np.nanmedian(x[dataset.train.row_indices]), 1], [2, 0]]


def test_unseen_level_is_encoded_as_the_training_mean():
    dataset = prepare_frame_dataset(create_cars_frame())
    span = dataset.encoder.inputs[0].span
    encoded = dataset.encoder.transform(create_cars_frame(1).assign(Make="Tesla"))
    np.testing.assert_allclose(encoded[0, span], dataset.train.x[:, span].mean(axis=0))


def test_large_offsets_keep_precision_in_float32():
    steps = np.arange(100.0)
    dataset = prepare_arrays(1.7e15 + steps, 1e12 + steps / 7, "float32")
    for encoded in (dataset.train.x, dataset.train.y):
        expected = StandardScaler().fit_transform(steps[dataset.train.row_indices, None])
        np.testing.assert_allclose(encoded, expected, atol=1e-2)
        assert len(np.unique(encoded)) == 70


@pytest.mark.parametrize("is_flattened", [False, True])
def test_sparse_pixel_is_not_amplified_by_scaling(is_flattened):
    images = np.random.default_rng(0).integers(0, 256, (400, 8, 8), dtype=np.uint8)
    images[:, 0, 0], images[:3, 0, 0] = 0, [1, 2, 255]
    dataset = prepare_arrays(
        images.reshape(400, -1) / 255 if is_flattened else images, np.arange(400) % 2
    )
    assert max(np.abs(s.x).max() for s in (dataset.train, dataset.val, dataset.test)) < 4


@pytest.mark.parametrize(
    ("y", "task", "output_count"),
    [
        (np.arange(200) / 3, "regression", 1),
        (np.random.default_rng(0).poisson(9, 200), "regression", 1),
        (np.arange(200) % 2 == 0, "classification", 1),
        (np.arange(200) % 20, "classification", 20),
        (np.arange(600).reshape(200, 3) % 5 == 0, "multilabel", 3),
        (np.arange(400).reshape(200, 2), "regression", 2),
    ],
)
def test_task_and_output_count_are_inferred_from_the_target(y, task, output_count):
    encoder = prepare_arrays(np.arange(200.0), y).encoder
    assert (encoder.task, encoder.output_count) == (task, output_count)


def test_uninformative_columns_are_excluded_and_reported():
    frame = create_cars_frame()
    frame.insert(0, "Row", np.arange(60))
    notes = [f"seen by visitor {i}" for i in range(60)]
    frame = frame.assign(carId=np.arange(60)[::-1] * 7, wheels=4, notes=notes, blank=None)
    dataset = prepare_frame_dataset(frame)
    assert [item.name for item in dataset.encoder.inputs] == list(create_cars_frame().columns[:-1])
    for line in ("row id): Row, carId", "constant): wheels", "text): notes", "empty): blank"):
        assert line in dataset.description
    assert prepare_frame_dataset(frame, features=["Row", "KM"]).encoder.feature_names == (
        "Row",
        "KM",
    )


def test_rows_without_a_target_are_excluded_and_counted():
    dataset = prepare_frame_dataset(
        create_cars_frame().assign(Price=lambda f: f["Price"].where(f.index >= 7))
    )
    assert "left out 7 of 60 rows" in dataset.description
    assert min(s.row_indices.min() for s in (dataset.train, dataset.val, dataset.test)) == 7


def test_rare_levels_are_pooled_and_an_oversized_encoding_is_rejected(monkeypatch):
    frame = pd.DataFrame({"town": [f"t{i % 3000}" for i in range(30_000)], "Price": range(30_000)})
    assert prepare_frame_dataset(frame).encoder.feature_count == 102
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**8)
    with pytest.raises(UserError, match=r"3,000 columns needs about 7.*max_levels"):
        prepare_frame_dataset(frame, max_levels=5000)


def test_group_column_is_not_an_input():
    dataset = prepare_frame_dataset(create_cars_frame(), split="group", split_column="make")
    assert "Make" not in [item.name for item in dataset.encoder.inputs]
    assert create_cars_frame()["Make"][dataset.train.row_indices].nunique() == 1
