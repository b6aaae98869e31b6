"""File variants parse to the clean file's values, or raise an error that states the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
from table_samples import create_cars_frame, read_table

from adaptnet import memory
from adaptnet.data.readers import csv_reader
from adaptnet.errors import UserError

CARS = create_cars_frame()
CLEAN = CARS.to_csv(index=False)
LINES = CLEAN.splitlines()


def format_csv(frame=CARS, **options):
    return frame.to_csv(**{"index": False, **options})


def format_numbers(formatter, **options):
    numbers = {name: CARS[name].map(formatter) for name in ("KM", "Größe", "Balance", "Price")}
    return format_csv(CARS.assign(**numbers), **options)


def insert_line(index, line):
    return "\n".join([*LINES[:index], line, *LINES[index:]])


def replace_cell(column, text, row=4):
    frame = CARS.astype(str)
    frame.loc[row, column] = text
    return format_csv(frame)


def write_file(tmp_path, content, name="cars.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def assert_matches_cars(source):
    makes = np.unique(CARS["Make"], return_inverse=True)
    seconds = (CARS["Sold"] - pd.Timestamp(0)).dt.total_seconds()
    expected = CARS.assign(Make=makes[1], Sold=seconds).to_numpy(float)
    np.testing.assert_array_equal(np.hstack([source.main.x, source.main.y]), expected)
    assert [c.kind for c in source.columns] == ["category", "date", *["number"] * 3, "boolean"]
    assert source.columns[0].levels == tuple(makes[0])


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "semicolons": format_csv(sep=";"),
    "tabs": format_csv(sep="\t"),
    "pipes": format_csv(sep="|"),
    "spaces": format_csv(sep=" "),
    "spaces before quotes": format_csv(quoting=1).replace('","', '", "'),
    "decimal commas": format_csv(sep=";", decimal=","),
    "quoted decimal commas": format_csv(decimal=","),
    "thousands commas": format_numbers("{:,}".format),
    "thousands points": format_numbers(lambda v: f"{v:,}".translate({44: 46, 46: 44}), sep=";"),
    "thousands spaces": format_numbers(lambda v: f"{v:,}".translate({44: 160, 46: 44}), sep=";"),
    "money": format_numbers(lambda v: f"${v:,}" if v > 0 else f"(${-v:,})"),
    "units": format_numbers("{} kg".format),
    "typographic minus": format_numbers(lambda v: str(v).replace("-", "−")),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": format_csv(sep="\t").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-le"),
    "code page": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": f"Price\nExported,2024-01-01\n,,,,,,\n\n{CLEAN}",
    "separator line": f"sep=;\n{format_csv(sep=';')}",
    "group names": f"Car,Car,Use,Use,Money,Car,Money\n{CLEAN}",
    "units row": insert_line(1, "[name],,km,cm3,-,,$"),
    "empty rows": insert_line(9, ",,,,,,\n\n  ") + "\n,,,,,,,,\n",
    "empty columns": "\n".join(f",{line},," for line in LINES),
    "short rows": "\n".join([f"{LINES[0]},Notes", *LINES[1:]]),
    "saved index": format_csv(CARS.set_axis(np.arange(60)[::-1] * 3), index=True),
    "index saved twice": format_csv(CARS.reset_index(names="Unnamed: 0"), index=True),
    "index without a header cell": format_csv(CARS.set_axis(range(1, 61)), index=True)[1:],
    "name case and spacing": CLEAN.replace("Price", " PRICE ", 1),
    "label case and spacing": CLEAN.replace("Opel Astra", " opel\xa0astra", 2).replace(
        "ë", "e\u0308", 3
    ),
    "yes and no": CLEAN.replace("True", "Yes").replace("False", "no"),
    "day first": format_csv(date_format="%d/%m/%Y"),
    "month first": format_csv(date_format="%m/%d/%y"),
    "month names": format_csv(date_format="%d %b %Y"),
    "totals": f"{CLEAN}Total,,1,2,3,,4\nSource: the dealer\n",
    "unlabeled totals": f"{CLEAN},,{CARS['KM'].sum()},,,,{CARS['Price'].sum()}\n",
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_variant_matches_the_clean_file(tmp_path, variant):
    assert_matches_cars(read_table(write_file(tmp_path, EQUIVALENT_FILES[variant])))


def test_parquet_xlsx_and_gzip_match_the_clean_file(tmp_path):
    CARS.set_axis(np.arange(60) ** 2).to_parquet(tmp_path / "cars (1).parquet")
    with pd.ExcelWriter(tmp_path / "données.xlsx") as book:
        pd.DataFrame({"About": ["used cars"]}).to_excel(book, sheet_name="Notes")
        mixed = CARS.assign(KM=[f"{CARS['KM'][0]:,}.0", *CARS["KM"][1:]])
        mixed.to_excel(book, sheet_name="Cars", startrow=2, startcol=1)
    write_file(tmp_path, gzip.compress(CLEAN.encode()), "cars.csv.gz")
    for path in tmp_path.iterdir():
        assert_matches_cars(read_table(path))


def test_two_matching_sheets_require_data_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "cars.xlsx") as book:
        create_cars_frame(seed=1).to_excel(book, sheet_name="2022")
        CARS.to_excel(book, sheet_name="2023")
    with pytest.raises(UserError, match=r"data\.sheet"):
        read_table(tmp_path / "cars.xlsx")
    assert_matches_cars(read_table(tmp_path / "cars.xlsx", sheet=2023))


INVALID_FILES = {
    "long row": (insert_line(9, f"{LINES[9]},7"), "line 10 has 8 cells"),
    "short row": (insert_line(9, LINES[9].replace(",", "", 1)), "line 10 has 6 cells"),
    "second header": (insert_line(9, LINES[0]), "line 10 has text"),
    "description row": (insert_line(1, "brand,day,km,l,EUR,,EUR"), "line 2 has text"),
    "open quote": (insert_line(9, f'{LINES[9].rpartition(",")[0]},"7'), "line 10: a quote"),
    "word and number": (replace_cell("KM", "about 900"), "line 6: 'about 900'.*data.numbers=KM"),
    "another unit": (replace_cell("KM", "90k"), "line 6: '90k'"),
    "invalid day": (replace_cell("Sold", "2021-02-30"), "line 6: '2021-02-30'"),
    "day or month": ("d,Price\n01/02/2020,1\n03/02/2020,2", "line 2.*data.date_format"),
    "thousands or not": ("a;Price\n1;950\n2;12.500", "line 3: '12.500'.*data.decimal"),
    "two targets": (CLEAN.replace("KM", "Price"), "two columns named 'Price'"),
    "no header": ("1,2\n3,4\n5,6", "header_line=0"),
    "no rows": (LINES[0], "no rows"),
    "empty": ("", "is empty"),
    "corrupt workbook": (b"PK\x03\x04 and no more", "Cannot read"),
    "corrupt parquet": (b"PAR1 and no more", "Cannot read"),
}


@pytest.mark.parametrize("variant", INVALID_FILES)
def test_invalid_file_is_rejected_with_the_cause(tmp_path, variant):
    content, message = INVALID_FILES[variant]
    with pytest.raises(UserError, match=message):
        read_table(write_file(tmp_path, content))


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("a;y\n950;1\n12.500;2", {"decimal": "comma"}, [950, 12500]),
        ("a;y\n950;1\n12.500;2", {"decimal": "point"}, [950, 12.5]),
        ("a;y\n950;1,5\n12.500;2", {}, [950, 12500]),
        ("a;y\n2.404;37466414\n5.199;2", {}, [2.404, 5.199]),
        ("a,y\n12.5%,1\n7%,2", {}, [0.125, 0.07]),
        ("a,y\n02/01/1970,1\n03/01/1970,2", {"date_format": "day_first"}, [86400, 172800]),
        ("a,y\nJan-70,1\nFeb-70,2", {}, [0, 31 * 86400]),
        ("a,y\n19700102,1\n19700103,2", {"dates": "a", "date_format": "%Y%m%d"}, [86400, 172800]),
        ("a,y\n1970-01-01T02:00+02:00,1\n1970-01-01 00:01,2", {}, [0, 60]),
        ("a,y\n-999,1\n3,2", {"missing": [-999]}, [np.nan, 3]),
        ("a,y\n<0.1,1\n3,2", {"numbers": "a"}, [np.nan, 3]),
        ("a,y\n90210,1\n10001,2", {"categories": "a"}, [1, 0]),
        ("y,b,a\n1,2\n3,4,5", {"pad_rows": True, "ignore": "b"}, [np.nan, 5]),
        ('y,a\n1,"two\nlines"\n3,b', {}, [1, 0]),
        ("7,1\n8,2", {"header_line": 0, "target": "column2"}, [7, 8]),
        ("GDP,\n\na,2015\n7,1\n8,2", {"target": 2015}, [7, 8]),
    ],
)
def test_cells_are_parsed_according_to_settings(tmp_path, text, settings, expected):
    source = read_table(write_file(tmp_path, text), **{"target": "y", **settings})
    np.testing.assert_array_equal(source.main.x[:, 0], expected)


@pytest.mark.parametrize("marker", ["?", "n/a", "#DIV/0!", "-", "inf", "not measured", " "])
def test_missing_marker_keeps_a_column_numeric(tmp_path, marker):
    source = read_table(write_file(tmp_path, replace_cell("KM", marker)))
    np.testing.assert_array_equal(source.main.x[:, 2], CARS["KM"].where(CARS.index != 4))


def test_open_ended_counts_are_labels_with_a_warning(tmp_path):
    source = read_table(
        write_file(tmp_path, format_csv(CARS.assign(KM=["0", "1", "2", "3+"] * 15)))
    )
    assert source.columns[2].levels == ("0", "1", "2", "3+")
    assert "mixes numbers with text" in source.warning_messages[0]


def test_irregular_rows_after_the_first_block(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "_BLOCK_CHARACTER_COUNT", 1)
    lines = ["a,b,y", *(f"{i},x,{i}" for i in range(9000))]
    lines[5000] = '4999,"two\nlines",4999'
    lines[8001] = '"8,000",Citroën à Genève,8000'
    source = read_table(write_file(tmp_path, "\n".join(lines).encode("cp1252")), "y")
    np.testing.assert_array_equal(source.main.x[:, 0], np.arange(9000))
    assert source.columns[1].levels == ("Citroën à Genève", "two lines", "x")
    with pytest.raises(UserError, match="line 9003: '1 2'"):
        read_table(write_file(tmp_path, "\n".join([*lines, "1 2,x,1"])), "y")


def test_held_out_file_uses_the_training_formats(tmp_path):
    one_row = "price;Make;Sold;KM;Größe;Balance;Diesel\n9;Fiat;02/01/1970;1.234;2;0;no"
    test_path = str(write_file(tmp_path, one_row, "test.csv"))
    train = format_csv(sep=";", decimal=",", date_format="%d/%m/%Y")
    test = read_table(write_file(tmp_path, train), test_path=test_path).test
    assert test.x.tolist() == [[3, 86400, 1234, 2, 0, 0]] and test.y.tolist() == [[9]]


@pytest.mark.parametrize("index", [1, 2000], ids=["header sample", "body"])
def test_wrong_encoding_is_rejected(tmp_path, index):
    lines = ["a,y", *(f"label{row},{row}" for row in range(2000))]
    lines[index] = "Genève,1"
    with pytest.raises(UserError, match=r"is not utf-8 text.*data\.encoding"):
        read_table(write_file(tmp_path, "\n".join(lines).encode("cp1252")), "y", encoding="utf-8")


def test_file_larger_than_memory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 1000)
    with pytest.raises(UserError, match=r"needs about \d kB"):
        read_table(write_file(tmp_path, CLEAN))
