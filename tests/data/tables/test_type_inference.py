"""Column type inference, and consistent parsing in training and inference."""

import numpy as np
import pandas as pd
import pytest
from table_samples import prepare_file_dataset, prepare_frame_dataset, read_table, write_columns

from adaptnet.config import DataConfig
from adaptnet.data import create_memory_source, prepare_dataset
from adaptnet.errors import UserError

LONG_IDS = [7_300_000_000_000_000_001 + step for step in range(3)]
LABELS = {
    "ratings": ["Aaa", "AAA", "Baa"],
    "genotypes": ["AABB", "AaBb", "aabb", "AAbb"],
    "regions": ["NA", "EU", "APAC"],
    "padded": ["007", "010", "120"],
    "mixed padding": ["007", "7", "07"],
    "postcodes": ["00501", "10001", "60601", "94105"],
    "long codes": [str(code) for code in LONG_IDS],
    "long codes far apart": ["7300000000000000001", "1200000000000000007"],
    "cards": ["5H", "10D", "3S", "2C"],
}


def decode_labels(column, values):
    return [None if np.isnan(code) else column.levels[int(code)] for code in values]


@pytest.mark.parametrize("case_name", LABELS)
def test_labels_round_trip_unchanged(tmp_path, case_name):
    cells = LABELS[case_name] * 20
    path = write_columns(tmp_path, a=cells, y=cells)
    source = read_table(path, "y")
    assert decode_labels(source.columns[0], source.main.x[:, 0]) == cells
    encoder = prepare_file_dataset(path).encoder
    assert sorted(encoder.classes) == sorted(LABELS[case_name])
    values = encoder.read_values(pd.DataFrame({"a": cells}))
    assert decode_labels(encoder.inputs[0], values[:, 0]) == cells


def test_only_rare_case_variants_are_merged_with_a_warning(tmp_path):
    source = read_table(write_columns(tmp_path, a=["Paris", "Lyon"] * 30 + ["paris"]), "y")
    assert decode_labels(source.columns[0], source.main.x[-1]) == ["Paris"]
    assert "'paris'" in source.warning_messages[0]
    for cells in (["AABB"] * 30 + ["AaBb"], ["Aaa", "AAA", "Baa"] * 30 + ["BAA"]):
        assert set(read_table(write_columns(tmp_path, a=cells), "y").columns[0].levels) == set(
            cells
        )


@pytest.mark.parametrize(("reader_version", "level_count"), [(2, 4), (3, 3)])
def test_rare_full_width_spelling_is_merged_in_new_runs(tmp_path, reader_version, level_count):
    full_width = "".join(chr(ord(letter) + 0xFEE0) for letter in "North")
    path = write_columns(tmp_path, a=["North", "102"] * 30 + ["10²", full_width])
    source = read_table(path, "y", reader_version=reader_version)
    assert len(source.columns[0].levels) == level_count
    expected = "North" if reader_version == 3 else full_width
    assert decode_labels(source.columns[0], source.main.x[-1]) == [expected]


def test_declared_and_typed_labels_are_never_reinterpreted(tmp_path):
    cells = ["Paris"] * 30 + ["paris", "NA", "null", "?", "1", "1.0"]
    path = write_columns(tmp_path, a=cells)
    pd.DataFrame({"a": cells, "y": range(36)}).to_parquet(tmp_path / "rows.parquet")
    for source in (
        read_table(path, "y", categories="a"),
        read_table(tmp_path / "rows.parquet", "y"),
    ):
        assert decode_labels(source.columns[0], source.main.x[:, 0]) == cells


@pytest.mark.parametrize(
    "labels", [["1", "2", "3"], [" <=50K", " >50K"], [" no", " yes"], LONG_IDS]
)
def test_dataframe_labels_are_preserved(labels):
    encoder = prepare_frame_dataset(pd.DataFrame({"a": labels * 20, "y": labels * 20}), "y").encoder
    assert encoder.inputs[0].levels == tuple(map(str, labels))
    assert encoder.classes == tuple(labels)
    source = create_memory_source(range(len(labels)), labels, DataConfig())
    assert source.targets[0].levels == tuple(labels)


def test_numeric_strings_in_a_dataframe_emit_a_warning():
    frame = pd.DataFrame({"a": [str(n % 15) for n in range(90)], "y": np.arange(90) / 7})
    assert "For numbers, add data.numbers=a" in prepare_frame_dataset(frame, "y").description
    assert prepare_frame_dataset(frame, "y", numbers="a").encoder.inputs[0].high == 14


def test_integers_match_zero_padded_levels(tmp_path):
    path = write_columns(tmp_path, a=LABELS["postcodes"] * 20)
    assert prepare_file_dataset(path).encoder.read_values(pd.read_csv(path))[:4, 0].tolist() == [
        0,
        1,
        2,
        3,
    ]


def test_time_split_sorts_zero_padded_labels_numerically(tmp_path):
    path = write_columns(tmp_path, period=[f"{n:02}" for n in range(1, 121)], x=[0, 1] * 60)
    assert (
        prepare_file_dataset(path, split="time", split_column="period").test.row_indices.min()
        == 102
    )


def test_rare_na_label_is_missing(tmp_path):
    dataset = prepare_file_dataset(
        write_columns(tmp_path, a=range(41), y=["male", "female"] * 20 + ["NA"])
    )
    assert dataset.encoder.classes == ("female", "male")


NUMBERS = [
    (["$537K", "$56.7M", "$1.2bn", "$950"], [537e3, 56.7e6, 1.2e9, 950]),
    (["12k €", "1,5M €"], [12e3, 1.5e6]),
    (["950", "1.2K", "3M", "1.5B"], [950, 1200, 3e6, 1.5e9]),
    (["300 K", "310 K"], [300, 310]),
    (["45m", "30m"], [45, 30]),
    (["10h 15m", "2h", "45m", "1 hr 5 mins", "1d 30s"], [36900, 7200, 2700, 3900, 86430]),
    (["22:20", "00:05", "12:30 AM", "1:05 pm", "12:10 PM"], [1340, 5, 30, 785, 730]),
    (["1:02:03", "59:30", "3:45.5"], [3723, 3570, 225.5]),
    (["0 days 10:15:00", "1 day, 2:00:00", "0:00:07"], [36900, 93600, 7]),
    (["1970, May", "1971", "1970, February", "1970 Jan"], np.array([120, 365, 31, 0]) * 86400),
    (["1970-01-01T02:00+02:00", "1970-01-01T02:00"], [0, 7200]),
    (["1700000000000000000", "1700000001000000000"], [1.7e18, 1.700000001e18]),
    (["0.5", "0", "10"], [0.5, 0, 10]),
]


@pytest.mark.parametrize(("cells", "expected"), NUMBERS, ids=[cells[0] for cells, _ in NUMBERS])
def test_quantities_parse_identically_in_training_and_inference(tmp_path, cells, expected):
    path = write_columns(tmp_path, a=cells * 10)
    np.testing.assert_allclose(read_table(path, "y").main.x[: len(cells), 0], expected)
    encoder = prepare_file_dataset(path).encoder
    for cell, value in zip(cells, expected, strict=True):
        assert encoder.read_values(pd.DataFrame({"a": [cell]}))[0, 0] == pytest.approx(value)


def test_one_unitless_cell_does_not_make_kelvin_a_magnitude(tmp_path):
    with pytest.raises(UserError, match="'305'"):
        read_table(write_columns(tmp_path, a=[f"{n} K" for n in range(280, 300)] + ["305"]), "y")


def test_ambiguous_durations_are_rejected(tmp_path):
    with pytest.raises(UserError, match="line 2: '3:45'"):
        read_table(write_columns(tmp_path, a=["3:45", "1:02:03"] * 10), "y")
    encoder = prepare_file_dataset(write_columns(tmp_path, a=["22:20", "08:00"] * 10)).encoder
    assert encoder.read_values(pd.DataFrame({"a": ["22:20:00"]})).tolist() == [[1340]]
    with pytest.raises(UserError, match="'90'"):
        encoder.read_values(pd.DataFrame({"a": ["90"]}))


@pytest.mark.parametrize(
    ("name", "is_id"),
    [
        *((name, False) for name in ("day", "Price index", "week number", "t", "s", "valid")),
        *((name, True) for name in ("id", "PassengerId", "OBS#", "Sl. No.", "index", "rownames")),
    ],
)
def test_only_id_columns_are_excluded(name, is_id):
    frame = pd.DataFrame({name: range(1, 61), "x": [0, 1] * 30, "y": np.arange(60) / 7})
    assert (name not in prepare_frame_dataset(frame, "y").encoder.feature_names) == is_id


def test_all_parse_errors_are_reported_in_one_message(tmp_path):
    lines = ["a,b,when,y", *(f"{n},{n},01/02/2020,{n}" for n in range(40))]
    lines[3], lines[9] = "about 9,1,01/02/2020,1", "1,<3,01/02/2020,1"
    lines[20] = lines[30] = "1,1,01/02/2020,1,1"
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    with pytest.raises(UserError) as error_info:
        read_table(tmp_path / "rows.csv", "y")
    for fragment in ("line 4:", "line 10:", "line 21 has 5", "Also at 31", "day_first", "=[a,b]"):
        assert fragment in str(error_info.value)


def test_masked_cells_are_missing():
    x = np.ma.masked_equal(np.array([[1, 5], [-9, 6], [3, 7], [4, 8]] * 5), -9)
    labels = np.ma.masked_equal(np.array(["a", "b", "a", "?"] * 5), "?")
    for y in (labels, np.ma.masked_equal([0.5, 1.5, 2.5, -9] * 5, -9)):
        source = create_memory_source(x, y, DataConfig())
        assert np.isnan(source.main.x[:4, 0]).tolist() == [False, True, False, False]
        assert np.isnan(source.main.y[:4, 0]).tolist() == [False, False, False, True]
    encoder = prepare_dataset(source, DataConfig(), "float64").encoder
    assert np.isnan(encoder.read_values(x)[1, 0])
