"""Each column rule: a column that it revises, new rows, and similar columns that it leaves."""

import numpy as np
import pandas as pd
import pytest
from table_samples import prepare_file_dataset, read_table, write_columns

from adaptnet.errors import UserError


def to_seconds(dates):
    return (np.array(dates, "M8[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def create_dates(first, last, count=60):
    return pd.date_range(first, last, periods=count).normalize()


def to_day_numbers(dates):
    return list((dates - pd.Timestamp("1899-12-30")).days)


def read_column(directory, name, cells, **settings):
    source = read_table(write_columns(directory, **{name: cells}), "y", **settings)
    return source.columns[0], source.main.x[:, 0]


def read_new_cells(directory, name, new_cells):
    """Parse `new_cells` as a model does that was trained on the last `read_column` file."""
    encoder = prepare_file_dataset(directory / "rows.csv").encoder
    restored = type(encoder).from_json(encoder.to_json())
    return restored.read_values(pd.DataFrame({name: new_cells}))[:, 0]


def assert_reading_is_unchanged(directory, name, cells):
    column, values = read_column(directory, name, cells)
    expected_column, expected_values = read_column(directory, name, cells, reader_version=2)
    assert column.kind == expected_column.kind
    np.testing.assert_array_equal(values, expected_values)


@pytest.mark.parametrize(
    ("name", "first", "last", "date_format"),
    [
        ("born", "1945-01-13", "1999-12-20", "%m/%d/%y"),
        ("DateOfBirth", "1925-01-13", "1960-12-20", "%d.%m.%y"),
        ("dob", "1930-01-13", "2015-12-20", "%d-%b-%y"),
        ("recorded", "1949-01-13", "1960-12-20", "%d/%m/%y"),
        ("sold", "1995-01-13", "2024-12-20", "%m/%d/%y"),
        ("sold", "2021-01-13", "2023-12-20", "%m/%d/%y"),
        ("maturity", "2025-01-13", "2075-12-20", "%m/%d/%y"),
    ],
)
def test_two_digit_years_form_one_range(tmp_path, name, first, last, date_format):
    dates = create_dates(first, last)
    _, values = read_column(tmp_path, name, dates.strftime(date_format))
    np.testing.assert_array_equal(values, to_seconds(dates))
    for date in (dates[0] - pd.Timedelta(days=400), dates[-1] + pd.Timedelta(days=400)):
        assert read_new_cells(tmp_path, name, [date.strftime(date_format)]) == to_seconds([date])


def test_four_digit_years_determine_the_century(tmp_path):
    dates = create_dates("1920-01-13", "1950-12-20")
    read_column(tmp_path, "a", dates.strftime("%m/%d/%Y"))
    values = read_new_cells(tmp_path, "a", ["01/13/30", "01/13/2030"])
    np.testing.assert_array_equal(values, to_seconds(["1930-01-13", "2030-01-13"]))
    mixed = [*dates[:50].strftime("%m/%d/%y"), *dates[50:].strftime("%m/%d/%Y")]
    np.testing.assert_array_equal(read_column(tmp_path, "a", mixed)[1], to_seconds(dates))


@pytest.mark.parametrize(
    ("markers", "date_format"),
    [
        (["9999-12-31"], "%F"),
        (["0001-01-01", "9999-12-31 23:59:59"], "%F"),
        (["1970-01-01"], "%F"),
        (["0000-00-00"] * 40, "%F"),
        (["31.12.2099", "01.01.1900"], "%d.%m.%Y"),
        (["2050-12-31"] * 3, "%F"),
        (["12/31/99"] * 3, "%m/%d/%y"),
    ],
)
def test_marker_dates_are_missing(tmp_path, markers, date_format):
    dates = create_dates("2022-01-13", "2024-12-20")
    _, values = read_column(tmp_path, "a", [*dates.strftime(date_format), *markers])
    np.testing.assert_array_equal(values, [*to_seconds(dates), *[np.nan] * len(markers)])
    assert np.isnan(read_new_cells(tmp_path, "a", [*markers, "9999-12-31", "0000-00-00"])).all()
    assert read_new_cells(tmp_path, "a", ["2035-01-01"]) == to_seconds(["2035-01-01"])


@pytest.mark.parametrize(
    "cells",
    [
        create_dates("1970-01-01", "1975-01-01").strftime("%F"),
        create_dates("1900-01-01", "2099-12-31").strftime("%F"),
        [f"{year}-01-01" for year in range(1900, 2030, 10)] * 3,
        ["1990-01-01", "2020-01-01", "2021-01-01"] * 10,
        ["1985-06-17"] * 5 + list(create_dates("2022-01-13", "2024-12-20").strftime("%F")),
    ],
)
def test_ordinary_dates_are_not_markers(tmp_path, cells):
    assert_reading_is_unchanged(tmp_path, "a", cells)


def test_marker_dates_apply_to_typed_dates(tmp_path):
    dates = np.array(["2022-03-04", "2022-05-06", "2022-07-08", "9999-12-31"], "M8[us]")
    pd.DataFrame({"a": dates, "y": range(4)}).to_parquet(path := tmp_path / "rows.parquet")
    source = read_table(path, "y", missing={"a": "2022-05-06"}, test_path=str(path))
    for rows in (source.main, source.test):
        assert np.isnan(rows.x[:, 0]).tolist() == [False, True, False, True]


def test_local_time_is_kept_if_offsets_differ(tmp_path):
    times = pd.date_range("2024-01-01", periods=60, freq="5h")
    cells = times.strftime("%FT%T") + ["+09:00", "-0800", "+05:30", "Z"] * 15
    np.testing.assert_array_equal(read_column(tmp_path, "a", cells)[1], to_seconds(times))
    for new_cells in (["2024-01-01T07:00+02:00"], [pd.Timestamp("2024-01-01 07:00", tz="Japan")]):
        assert read_new_cells(tmp_path, "a", new_cells) == to_seconds(["2024-01-01T07:00"])
    source = read_table(tmp_path / "rows.csv", "y", split="time", split_column="a")
    instants = pd.to_datetime(cells, utc=True, format="ISO8601").tz_localize(None)
    np.testing.assert_array_equal(source.split_values, to_seconds(instants))
    assert_reading_is_unchanged(tmp_path, "a", times.strftime("%FT%T+09:00"))


@pytest.mark.parametrize(
    "name", ["order_date", "OrderDate", "Date", "day", "created_at", "shipped"]
)
def test_day_numbers_are_dates(tmp_path, name):
    dates = create_dates("2021-01-13", "2023-12-20")
    column, values = read_column(tmp_path, name, [*to_day_numbers(dates), 0, 2958465])
    assert column.kind == "date"
    np.testing.assert_array_equal(values, [*to_seconds(dates), np.nan, np.nan])
    for cell in (44197.5, "44,197.5", "2021-01-01 12:00"):
        assert read_new_cells(tmp_path, name, [cell]) == to_seconds(["2021-01-01T12:00"])


@pytest.mark.parametrize(
    ("name", "first"),
    [
        *((name, 44000) for name in ("salary", "sales_to_date", "sales per day", "update")),
        ("sold", 30000),
        *(("date", first) for first in (1, 1990, 18000, 20210101)),
    ],
)
def test_other_numbers_are_not_day_numbers(tmp_path, name, first):
    assert_reading_is_unchanged(tmp_path, name, range(first, first + 28))


def test_day_numbers_follow_declared_types(tmp_path):
    dates = create_dates("1904-06-13", "2000-12-20")
    _, values = read_column(tmp_path, "a", to_day_numbers(dates), dates="a")
    np.testing.assert_array_equal(values, to_seconds(dates))
    assert read_column(tmp_path, "date", range(44000, 44030), numbers="date")[0].kind == "number"


def test_day_numbers_are_accepted_among_dates(tmp_path):
    dates = create_dates("2021-01-13", "2023-12-20")
    cells = [*dates[:50].strftime("%F"), *to_day_numbers(dates[50:])]
    np.testing.assert_array_equal(read_column(tmp_path, "a", cells)[1], to_seconds(dates))
    assert read_new_cells(tmp_path, "a", [44197]) == to_seconds(["2021-01-01"])
    assert np.isnan(read_new_cells(tmp_path, "a", [2958465]))
    with pytest.raises(UserError, match="'17' in the column 'a' is not a date"):
        read_new_cells(tmp_path, "a", [17])


@pytest.mark.parametrize("name", ["zip", "ZIP Code", "billingPostcode", "PLZ", "area_code"])
def test_named_codes_are_labels(tmp_path, name):
    column, values = read_column(tmp_path, name, [90210, 2134, 10001, None] * 10)
    assert column.levels == ("10001", "2134", "90210")
    np.testing.assert_array_equal(values[:4], [2, 1, 0, np.nan])
    new_cells = ["02134", "90,210", "10001.0", "60601", "-"]
    np.testing.assert_array_equal(read_new_cells(tmp_path, name, new_cells), [1, 2, 0, 3, np.nan])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, [90210, 21340] * 10) for name in ("price", "zip_population", "income_by_zip")),
        ("lines_of_code", [90210, 21340] * 10),
        ("zip", range(10001, 10041)),
        ("zip", [120.5, 340.25] * 10),
        ("severity_code", [1, 2, 3] * 10),
    ],
)
def test_other_numbers_are_not_codes(tmp_path, name, cells):
    assert_reading_is_unchanged(tmp_path, name, cells)


def test_codes_stay_numbers_if_declared_or_a_target(tmp_path):
    path = write_columns(tmp_path, zip=[90210, 21340] * 10)
    assert read_table(path, "y", numbers="zip").columns[0].kind == "number"
    assert read_table(path, "zip").targets[0].kind == "number"


def test_unfilled_group_labels_are_named(tmp_path):
    cells = ["North", "", "", "South", "", "", ""]
    assert "fill it down" in read_table(write_columns(tmp_path, a=cells), "y").warning_messages[0]
    for similar in (cells[::-1], cells * 2):
        assert not read_table(write_columns(tmp_path, a=similar), "y").warning_messages


def test_mixed_decimal_marks_leave_grouped_day_numbers_ambiguous(tmp_path):
    (tmp_path / "rows.csv").write_text("zip;a;date;y\n" + "90210;1,234,567;44.380;1,5\n" * 3)
    with pytest.raises(UserError, match=r"'44\.380'.*data\.decimal"):
        read_table(tmp_path / "rows.csv", "y")


def test_codes_match_without_leading_zeros(tmp_path):
    read_column(tmp_path, "a", ["00501", "10001"] * 10)
    assert read_new_cells(tmp_path, "a", ["501", "5010"]).tolist() == [0, 2]


@pytest.mark.parametrize("separator", [",", ".", " ", "'"])
def test_long_grouped_codes_are_labels(tmp_path, separator):
    codes = [1234567890123456001 + step for step in range(6)]
    cells = [f"{code:,}".replace(",", separator) for code in codes]
    column, values = read_column(tmp_path, "a", cells * 10)
    assert column.levels == tuple(map(str, codes)) and values[:6].tolist() == list(range(6))
    assert read_new_cells(tmp_path, "a", [cells[2], str(codes[3])]).tolist() == [2, 3]
    amounts = [f"{step * 10**17:,}".replace(",", separator) for step in range(1, 7)]
    assert_reading_is_unchanged(tmp_path, "a", amounts * 10)
