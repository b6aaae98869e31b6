import numpy as np
import pytest
from table_samples import (
    create_cars_frame,
    prepare_file_dataset,
    prepare_frame_dataset,
    read_table,
    write_columns,
)

from adaptnet.config import DataConfig
from adaptnet.data import Encoder, create_memory_source, prepare_dataset, read_source
from adaptnet.errors import UserError

ALL_ROWS = {"val_fraction": 0, "test_fraction": 0}


@pytest.mark.parametrize("scaling", ["standard", "robust"])
@pytest.mark.parametrize("target", ["Price", "Diesel"])
def test_integer_weights_encode_like_repeated_rows(scaling, target):
    rng = np.random.default_rng(0)
    frame, counts = create_cars_frame(120), rng.integers(0, 5, 120)
    frame["Dealer"] = [f"d{number}" for number in rng.integers(0, 30, 120)]
    frame.loc[::7, ["KM", "Make"]] = np.nan
    settings = {"scaling": scaling, "max_levels": 25, **ALL_ROWS}
    weighted = prepare_frame_dataset(frame.assign(n=counts), target, weight="n", **settings)
    repeated = prepare_frame_dataset(frame.loc[frame.index.repeat(counts)], target, **settings)
    np.testing.assert_array_equal(weighted.train.weight, counts[counts > 0])
    assert weighted.encoder.feature_names == repeated.encoder.feature_names
    for name in ("design_matrix", "y"):
        rows = np.repeat(getattr(weighted.train, name), counts[counts > 0], axis=0)
        np.testing.assert_allclose(rows, getattr(repeated.train, name), atol=1e-9)
    np.testing.assert_allclose(weighted.encoder.class_shares, repeated.encoder.class_shares)
    assert repeated.train.weight is None


def test_uniform_small_weights_match_no_weights():
    unweighted = prepare_frame_dataset(create_cars_frame(), scaling="robust")
    weighted = prepare_frame_dataset(
        create_cars_frame().assign(w=1e-4), weight="w", scaling="robust"
    )
    np.testing.assert_allclose(weighted.test.x, unweighted.test.x, atol=1e-9)


def test_weight_column_is_split_with_its_rows_and_is_not_an_input(tmp_path):
    weight = np.arange(40) / 4 + 1
    path = write_columns(tmp_path, x=np.arange(40) % 7, w=weight)
    data = prepare_file_dataset(path, weight="W")
    for split in (data.train, data.val, data.test):
        np.testing.assert_array_equal(split.weight, weight[split.row_indices])
    encoder = Encoder.from_json(data.encoder.to_json())
    assert encoder.feature_names == ("x",) and encoder.weight.name == "w"
    path = write_columns(tmp_path, x=np.arange(40) % 7, w=weight[::-1])
    assert read_table(path, "y", weight="w").fingerprint != data.fingerprint


@pytest.mark.parametrize("key", ["path", "val_path"])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([1, 2, -1, 1], r"is negative \(rows.csv, line 4\)"),
        ([1, "", 1, 1], r"is missing.*\(rows.csv, line 3\)"),
        ([1, 2, 3, "many"], r"not a number \(rows.csv, line 5\)"),
        ([0, 0, 0, 0], "is zero in every row of rows.csv"),
    ],
)
def test_invalid_weights_are_rejected_with_line_numbers(tmp_path, key, cells, message):
    valid = write_columns(tmp_path, x=range(4), w=[1, 2, 1, 1]).rename(tmp_path / "valid.csv")
    paths = {"path": valid, key: str(write_columns(tmp_path, x=range(4), w=cells))}
    with pytest.raises(UserError, match=message):
        read_table(target="y", weight="w", **paths)


def test_row_without_a_target_needs_no_weight(tmp_path):
    path = write_columns(tmp_path, x=range(4), w=[1, None, 2, 3], y=[0.5, None, 1, 2])
    assert prepare_file_dataset(path, weight="w", **ALL_ROWS).train.weight.tolist() == [1, 2, 3]


@pytest.mark.parametrize("settings", [{"weight": "Price"}, {"weight": "KM", "features": "KM"}])
def test_weight_column_cannot_be_a_target_or_feature(settings):
    with pytest.raises(UserError, match=r"in both data\.weight and"):
        prepare_frame_dataset(create_cars_frame(), **settings)


def test_weight_arrays_are_read_and_validated(tmp_path):
    x, weight = np.arange(20.0), np.arange(1.0, 21)
    held_out = {"x_val": x[:2], "y_val": x[:2], "w_val": [5, 6], "x_test": x[:3], "y_test": x[:3]}
    np.savez(tmp_path / "rows.npz", x=x, y=x / 3, w=weight, **held_out)
    config = DataConfig("arrays", path=str(tmp_path / "rows.npz"), weight="w")
    data = prepare_dataset(read_source(config), config, "float32")
    weights = [split.weight.tolist() for split in (data.train, data.val, data.test)]
    assert weights == [weight.tolist(), [5, 6], [1, 1, 1]]
    assert "no array w_test" in data.description
    with pytest.raises(UserError, match="one weight for each of 20 rows"):
        create_memory_source(x, x, DataConfig("memory"), weight[1:])
    with pytest.raises(UserError, match=r"is negative \(row 1\)"):
        create_memory_source(x, x, DataConfig("memory"), weight - 2)
