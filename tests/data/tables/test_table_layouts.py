"""Merged cells, subtotals, hidden rows, formulas, and DataFrames that read like their files."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from table_samples import create_cars_frame, prepare_frame_dataset, read_table

from adaptnet.config import DataConfig
from adaptnet.data import create_memory_source
from adaptnet.data.readers import csv_reader
from adaptnet.errors import UserError

HEADER = ["region", "units", "y"]


def create_sales_frame(group_size=8):
    rng = np.random.default_rng(0)
    regions = np.repeat(["North", "South", "East", "West"], group_size)
    units = rng.integers(1, 30, len(regions))
    return pd.DataFrame({"region": regions, "units": units, "y": rng.gamma(9, 99, len(units)) // 1})


SALES = create_sales_frame()
ROWS = SALES.to_numpy().tolist()


def create_sheet(rows):
    sheet = openpyxl.Workbook().active
    for row in rows:
        sheet.append(row)
    return sheet


def read_sheet(directory, sheet, **settings):
    sheet.parent.save(directory / "sales.xlsx")
    return read_table(directory / "sales.xlsx", "y", **settings)


def read_frame(frame, **settings):
    return create_memory_source(frame, None, DataConfig(target=("y",), **settings))


def read_frame_as_csv(directory, frame, **options):
    frame.to_csv(directory / "sales.csv", index=False, **options)
    return read_table(directory / "sales.csv", "y")


def assert_matches_frame(source, frame=SALES):
    assert source.columns[0].levels == tuple(sorted(set(frame["region"])))
    labels = np.array(source.columns[0].levels)[source.main.x[:, 0].astype(int)]
    assert labels.tolist() == frame["region"].tolist()
    assert [column.name for column in source.columns] == ["region", "units"]
    np.testing.assert_array_equal(source.main.x[:, 1], frame["units"])
    np.testing.assert_array_equal(source.main.y[:, 0], frame["y"])


def test_merged_cells_all_have_the_value(tmp_path):
    sheet = create_sheet([["Sales report"], HEADER, [], *ROWS, ["Source: the shops"]])
    for cells in ("A1:C1", "A2:A3", "B2:B3", "C2:C3", "A36:C36"):
        sheet.merge_cells(cells)
    for row in range(4, 36, 8):
        sheet.merge_cells(f"A{row}:A{row + 7}")
    source = read_sheet(tmp_path, sheet, test_path=str(tmp_path / "sales.xlsx"))
    assert_matches_frame(source)
    np.testing.assert_array_equal(source.test.x, source.main.x)


def test_merging_fills_only_named_columns_and_merged_cells(tmp_path):
    sheet = create_sheet([["a", "b", "y"], [1, None, 5], [None, 2, 6], [3, 4, 7]])
    for cells in ("A2:B2", "C1:D1", "C2:D2", "C3:D3", "C4:D4"):
        sheet.merge_cells(cells)
    np.testing.assert_array_equal(read_sheet(tmp_path, sheet).main.x, [[1, 1], [np.nan, 2], [3, 4]])


def add_subtotals(frame, label, aggregate="sum", is_above=False):
    rows = []
    for region, group in frame.groupby("region", sort=False):
        total = [[label and label.format(region), *group[HEADER[1:]].agg(aggregate).round(2)]]
        values = group.to_numpy().tolist()
        rows += total + values if is_above else values + total
    rows.append([label and "Grand Total", *frame[HEADER[1:]].sum()])
    return pd.DataFrame(rows, columns=HEADER)


@pytest.mark.parametrize(
    "options",
    [
        *({"label": label} for label in ("{} Total", "TOTAL {}", "Subtotal", "{} Ergebnis", None)),
        {"label": "{} Average", "aggregate": "mean"},
        {"label": "Total {}", "is_above": True},
    ],
    ids=str,
)
def test_subtotals_are_skipped_and_counted(tmp_path, options):
    frame = add_subtotals(SALES, **options)
    sheet = create_sheet([HEADER, *frame.to_numpy(na_value=None).tolist()])
    european = read_frame_as_csv(tmp_path, frame, sep=";", decimal=",")
    for source in (read_sheet(tmp_path, sheet), european, read_frame(frame)):
        assert_matches_frame(source)
        assert "skipped 5 rows of totals" in source.warning_messages[0]


def test_subtotals_span_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "_BLOCK_CHARACTER_COUNT", 1)
    frame = create_sales_frame(group_size=1500)
    assert_matches_frame(read_frame_as_csv(tmp_path, add_subtotals(frame, "{} Total")), frame)


def test_sample_weights_skip_subtotals_too():
    frame = add_subtotals(SALES, "{} Total")
    source = create_memory_source(frame, None, DataConfig(target=("y",)), frame["units"])
    np.testing.assert_array_equal(source.main.weight, SALES["units"])


@pytest.mark.parametrize("label", ["North Total", "Total", "average", None])
@pytest.mark.parametrize("rows", [[8], [8, 17], list(range(1, 30, 3))], ids=len)
def test_rows_that_are_not_sums_are_kept(tmp_path, label, rows):
    frame = SALES.copy()
    frame.loc[rows, "region"] = label
    assert len(read_frame_as_csv(tmp_path, frame).main) == len(SALES)


def test_hidden_rows_and_columns_are_named(tmp_path):
    sheet = create_sheet([HEADER, *ROWS])
    assert read_sheet(tmp_path, sheet).warning_messages == ()
    sheet.row_dimensions[3].hidden = sheet.row_dimensions[5].hidden = True
    sheet.column_dimensions["B"].hidden = True
    source = read_sheet(tmp_path, sheet)
    assert_matches_frame(source)
    assert "hidden rows are read like the others (2 in sales.xlsx, row 3, 5)" in str(
        source.warning_messages
    )
    assert "hidden columns are read like the others: 'units'" in source.warning_messages


def store_formula_results(path, result):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, xml in parts.items():
            for empty in (b"<v></v>", b"<v />", b"<v/>"):
                xml = xml.replace(empty, b"<v>%d</v>" % result)
            archive.writestr(name, xml)


def test_uncached_formulas_are_rejected_where_they_are_used(tmp_path):
    sheet = create_sheet([[*HEADER, "twice"], *([*row, "=2*B2"] for row in ROWS)])
    sheet.append(["Total", "=SUM(B2:B33)", "=SUM(C2:C33)"])
    message = "row 2: the column 'twice' has a formula with no stored result"
    with pytest.raises(UserError, match=message):
        read_sheet(tmp_path, sheet)
    assert_matches_frame(read_sheet(tmp_path, sheet, ignore="twice"))
    store_formula_results(tmp_path / "sales.xlsx", 7)
    assert set(read_table(tmp_path / "sales.xlsx", "y").main.x[:, 2]) == {7}
    sheet.parent.save(tmp_path / "sales.xlsx")
    store_formula_results(tmp_path / "sales.xlsx", 0)  # as XlsxWriter does
    with pytest.raises(UserError, match=message):
        read_table(tmp_path / "sales.xlsx", "y")


def test_dataframe_reads_like_its_file(tmp_path):
    cars = create_cars_frame().rename(columns={"Price": "y"})
    times = pd.date_range("2024-03-01", periods=len(cars), freq="25h", tz="Europe/Berlin")
    cars = cars.assign(
        KM=cars["KM"].map("{:,}".format),
        Balance=cars["Balance"].astype(str).where(cars.index != 3, "?"),
        y=cars["y"].map("${:,}".format),
        listed=cars["Sold"].dt.strftime("%d/%m/%y"),
        seen=times,
        mixed_zones=[time.tz_convert("Japan") if time.day % 2 else time for time in times],
    )
    expected = read_frame_as_csv(tmp_path, cars)
    assert [column.kind for column in expected.columns].count("date") == 4
    for frame in (cars, pd.read_csv(tmp_path / "sales.csv")):
        assert read_frame(frame).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    "cells",
    [["1", "2", "3"] * 10, pd.Categorical(["2020-01-01", "2021-01-01", "2022-01-01"] * 10)],
)
def test_deliberate_dataframe_labels_stay_labels(cells):
    source = read_frame(pd.DataFrame({"a": cells, "y": ["10%", "20%"] * 15}))
    assert (source.columns[0].kind, source.targets[0].levels) == ("category", ("10%", "20%"))


def test_date_index_is_named_or_used():
    frame = SALES.set_axis(pd.date_range("2024-01-01", periods=len(SALES), name="day"))
    assert "index 'day' is not an input" in read_frame(frame).warning_messages[0]
    assert not read_frame(SALES.rename_axis("id")).warning_messages
    dataset = prepare_frame_dataset(frame, "y", split="time", split_column="day")
    assert dataset.encoder.inputs[0].name == "day"
    expected = dataset.encoder.read_values(frame.reset_index())
    np.testing.assert_array_equal(dataset.encoder.read_values(frame), expected)
