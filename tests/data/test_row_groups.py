import numpy as np
import pandas as pd
import pytest
from entity_samples import (
    count_shared_groups,
    create_countries_frame,
    create_oversampled_frame,
    create_patients_frame,
)
from scipy.sparse import coo_array, csgraph
from sklearn import datasets
from table_samples import prepare_file_dataset, prepare_frame_dataset

from adaptnet.config import DataConfig
from adaptnet.data import create_memory_source, prepare_dataset
from adaptnet.data.grouping.entities import group_by_value
from adaptnet.data.grouping.row_groups import _merge_groups
from adaptnet.errors import UserError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def prepare(frame, **settings):
    return prepare_frame_dataset(frame, "y", **{"split": "auto", **settings})


def prepare_arrays(x, y, **settings):
    config = DataConfig(name="memory", **{"split": "auto", **settings})
    return prepare_dataset(create_memory_source(x, y, config), config, "float32")


def get_input_names(dataset):
    return [item.name for item in dataset.encoder.inputs]


def label_copies(frame):
    return frame.groupby(list(frame), dropna=False).ngroup()


def assert_split_is_random(frame):
    actual, expected = prepare(frame), prepare(frame, split="random")
    assert get_input_names(actual) == get_input_names(expected)
    np.testing.assert_array_equal(actual.val.row_indices, expected.val.row_indices)
    np.testing.assert_array_equal(actual.test.row_indices, expected.test.row_indices)
    return actual


def test_copies_share_a_stratified_split():
    frame = create_oversampled_frame()
    for dataset in (
        prepare(frame),
        prepare(frame.assign(id=frame.index, empty=np.nan)),
        prepare_arrays(frame.drop(columns="y").to_numpy(np.float32), frame["y"].to_numpy()),
    ):
        assert count_shared_groups(dataset, label_copies(frame)) == 0
        assert "150 rows are copies" in dataset.description
        assert len(dataset.test) == pytest.approx(0.15 * len(frame), abs=4)
        assert dataset.test.y.sum() == pytest.approx(30, abs=6)
    assert count_shared_groups(prepare(frame, split="random"), label_copies(frame)) > 20


def test_copies_are_found_in_wide_sparse_arrays(rng):
    x = rng.random((300, 500)) < 0.02
    index = np.append(np.arange(300), np.arange(100))
    dataset = prepare_arrays(x[index], rng.normal(size=300)[index])
    assert count_shared_groups(dataset, index) == 0 and "100 rows are copies" in dataset.description


def test_copies_of_discrete_inputs_are_found_by_their_continuous_target(rng):
    frame = pd.DataFrame(rng.integers(0, 3, (300, 5))).add_prefix("c")
    frame = pd.concat([frame.assign(y=rng.normal(size=300))] * 2)
    assert count_shared_groups(prepare(frame), frame["y"]) == 0


def test_an_oversampled_class_is_found_among_chance_matches(rng):
    frame = pd.DataFrame(rng.integers(0, 4, (2000, 7))).add_prefix("c")
    frame["y"] = frame.index % 40 == 0
    frame = pd.concat([frame, *[frame[frame["y"]]] * 3])
    dataset = prepare(frame)
    assert count_shared_groups(dataset, label_copies(frame).where(frame["y"], -1)) == 1
    assert f"{frame[frame['y']].duplicated().sum()} rows are copies" in dataset.description


def test_a_few_copies_move_no_other_row(rng):
    frame = pd.DataFrame(rng.normal(size=(1000, 4))).add_prefix("x").eval("y = x0 + x1")
    frame = pd.concat([frame, frame[:12]])
    actual, expected = prepare(frame), prepare(frame, split="random")
    assert count_shared_groups(actual, frame["y"]) == 0
    assert np.setxor1d(actual.train.row_indices, expected.train.row_indices).min() >= 1000


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.parametrize(("column_count", "level_count"), [(1, 40), (3, 4), (6, 4), (14, 2)])
def test_chance_matches_of_discrete_columns_are_split_at_random(
    rng, column_count, level_count, noise
):
    x = rng.integers(0, level_count, (2000, column_count))
    y = (x.sum(axis=1) + rng.normal(0, noise, 2000)).round() + 0.5
    frame = pd.DataFrame(x).add_prefix("c").assign(y=y)
    assert frame.duplicated().sum() > 20
    assert_split_is_random(frame)


def test_chance_matches_of_correlated_columns_are_split_at_random(rng):
    latent = rng.normal(size=(3000, 1))
    frame = pd.DataFrame((2 * latent + rng.normal(0, 0.5, (3000, 9))).round()).add_prefix("q")
    assert frame.duplicated().sum() > 300
    assert_split_is_random(frame.assign(y=latent[:, 0] > 0))


def test_a_frequent_row_of_zeros_is_split_at_random(rng):
    values = rng.exponential(size=(1000, 8)) * (rng.random((1000, 1)) < 0.6)
    assert_split_is_random(pd.DataFrame(values, columns=list("abcdefgy")))


@pytest.mark.parametrize("name", ["iris", "wine", "diabetes", "breast_cancer", "digits"])
def test_public_tables_are_split_at_random(name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    dataset = assert_split_is_random(frame.rename(columns={"target": "y"}))
    assert not dataset.target_leak_warning and not dataset.recurring_column


@pytest.mark.parametrize(
    ("name", "id_format"),
    [
        ("patient_id", "P{}"),
        ("PatientID", None),
        ("subject", None),
        ("Customer No.", "{:06}"),
        ("chart", "AB-{:04}"),
        ("token", "{:032x}"),
        ("pt", None),
    ],
)
def test_rows_of_an_id_share_a_split(tmp_path, name, id_format):
    frame = create_patients_frame(id_name=name, id_format=id_format)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for dataset in (prepare(frame), prepare_file_dataset(tmp_path / "rows.csv", split="auto")):
        assert count_shared_groups(dataset, frame[name]) == 0
        assert name not in get_input_names(dataset)
        assert f"the same {name!r} (120 groups)" in dataset.description
        assert len(dataset.test) == 180 and 0.3 < dataset.test.y.mean() < 0.7


def test_rows_of_an_id_share_a_split_in_arrays(rng):
    frame = create_patients_frame(id_format=None)
    frame["patient_id"] = rng.choice(10**6, 120, replace=False)[frame["patient_id"]]
    dataset = prepare_arrays(frame.drop(columns="y").to_numpy(), frame["y"].to_numpy())
    assert count_shared_groups(dataset, frame["patient_id"]) == 0
    assert len(dataset.encoder.inputs) == 7


@pytest.mark.parametrize("id_format", ["P{}", None])
@pytest.mark.parametrize("settings", [{"ignore": "patient_id"}, {"features": ["m0", "m1", "m2"]}])
def test_an_excluded_id_still_groups_the_rows(tmp_path, settings, id_format):
    frame = create_patients_frame(id_format=id_format)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    from_file = prepare_file_dataset(tmp_path / "rows.csv", split="auto", **settings)
    for dataset in (prepare(frame, **settings), from_file):
        assert count_shared_groups(dataset, frame["patient_id"]) == 0


def test_an_ignored_column_may_hold_anything():
    frame = create_patients_frame().assign(order_id=[[1], "a", 2.5, None] * 300, note=b"\xff")
    assert len(prepare(frame, ignore=["order_id", "note"]).test) == 180


def test_folds_partition_the_entities():
    frame = create_patients_frame()
    folds = [prepare(frame, folds=4, fold=fold) for fold in range(4)]
    assert all(count_shared_groups(fold, frame["patient_id"]) == 0 for fold in folds)
    rows = np.concatenate([folds[0].test.row_indices, *(fold.val.row_indices for fold in folds)])
    assert sorted(rows) == list(range(1200))
    with pytest.raises(UserError, match=r"there are 120.*data\.split=random"):
        prepare(frame, folds=200)


def test_missing_and_placeholder_ids_form_no_group():
    frame = create_patients_frame(id_format=None).astype({"patient_id": float})
    frame.loc[frame["patient_id"] < 30, "patient_id"] = 0
    frame.loc[frame["patient_id"] > 100, "patient_id"] = np.nan
    dataset = prepare(frame)
    assert count_shared_groups(dataset, frame["patient_id"].fillna(-1)) == 2
    assert len(dataset.test) == pytest.approx(180, abs=5)


def test_nested_ids_are_grouped_by_the_outer_one():
    frame = create_patients_frame(id_format=None).eval("family_id = patient_id // 3")
    assert count_shared_groups(prepare(frame), frame["family_id"]) == 0


def test_crossed_ids_are_grouped_by_the_subject(rng):
    frame = create_patients_frame().assign(doctor_id=rng.integers(0, 40, 1200))
    dataset = prepare(frame)
    assert count_shared_groups(dataset, frame["patient_id"]) == 0 and len(dataset.test) == 180


def test_merged_groups_match_connected_components(rng):
    first, second = (group_by_value(rng.integers(0, 900, 1000).astype(float)) for _ in range(2))
    second = np.where(rng.random(1000)[second] < 0.5, second, np.arange(1000))
    edges = np.tile(np.arange(1000), 2), np.append(first, second)
    components = csgraph.connected_components(coo_array((np.ones(2000), edges)))[1]
    np.testing.assert_array_equal(_merge_groups(first, second), group_by_value(components))


@pytest.mark.parametrize("name", ["store", "store_id"])
def test_a_dozen_stores_are_a_predictor(name):
    frame = create_patients_frame(12, 100, id_name=name, id_format="S{}")
    assert not assert_split_is_random(frame).recurring_column


def test_an_integer_quantity_is_no_entity(rng):
    age = rng.integers(18, 90, 2000)
    frame = pd.DataFrame(age[:, None] + rng.normal(0, 3, (2000, 4)), columns=list("abcy"))
    assert not assert_split_is_random(frame.assign(age=age)).recurring_column


def test_countries_and_products_stay_inputs_and_are_reported(rng):
    assert assert_split_is_random(create_countries_frame()).recurring_column == "Country"
    index = rng.integers(0, 200, 2000)
    sales = pd.DataFrame({"product_id": [f"A{i}" for i in index], "x": rng.normal(size=2000)})
    sales["y"] = rng.normal(0, 10, 200)[index] + rng.normal(size=2000)
    assert assert_split_is_random(sales).recurring_column == "product_id"
    assert not prepare(sales.assign(y=rng.normal(size=2000))).recurring_column


def test_an_id_that_is_declared_a_category_stays_an_input():
    dataset = prepare(create_patients_frame(), categories="patient_id")
    assert dataset.recurring_column == "patient_id" and "patient_id" in get_input_names(dataset)


@pytest.mark.parametrize("split", ["group", "time"])
def test_nan_in_an_array_split_column_is_rejected(rng, split):
    x = np.column_stack([np.arange(60) // 3, rng.normal(size=60)])
    x[:4, 0] = np.nan
    with pytest.raises(UserError, match="x1 is empty in 4 rows"):
        prepare_arrays(x, x[:, 1], split=split, split_column="x1")
