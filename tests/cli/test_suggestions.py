"""Overrides suggested by data errors and warnings work after a real shell has parsed them."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import adaptnet

pytestmark = pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")

TRAIN = ("train", "data=table", "data.path=rows.csv", "data.target=y", "trainer.epochs=1")
NAMES = ["FIRST APPEARANCE", "Gross ($)", "it's ${x}, `ok`!", 'a "b" \\', "größe", "007", "null"]
COUNTS = [str(n) for n in range(40)]
_QUOTED_PATTERN = r"""(?:"[^"]*"|'[^']*')+"""
_SUGGESTION_PATTERN = re.compile(
    rf"""(?=["'](?:data|trainer)\.){_QUOTED_PATTERN}|(?:(?:data|trainer)\.|--)[\w-]+=(?:{_QUOTED_PATTERN}|\S+)"""
)


def extract_suggestions(message):
    """Return the overrides and flags in `message`, as a shell parses them."""
    suggestions = " ".join(_SUGGESTION_PATTERN.findall(message))
    stdout = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {suggestions}"], text=True)
    return stdout.splitlines()


def write_table(columns, name="rows.csv", **options):
    frame = pd.DataFrame({"x": np.arange(40) % 7, "y": np.arange(40) / 8} | columns)
    frame.to_csv(name, index=False, **options)


def load_inputs(directory):
    return {item.name: item for item in adaptnet.load(directory).encoder.inputs}


@pytest.mark.parametrize("name", NAMES)
def test_suggestion_quotes_any_column_name(cli, name):
    write_table(
        {name: ["about 9", *COUNTS[1:]], "other": ["<3", *COUNTS[1:]], "set": ["~1", *COUNTS[1:]]}
    )
    numbers, _ = extract_suggestions(cli(*TRAIN, "data.numbers=set", status=1).err)
    cli(*TRAIN, "data.numbers=set", numbers, "hydra.run.dir=run")
    assert load_inputs("run")[name].kind == load_inputs("run")["set"].kind == "number"


INVALID_TABLES = {
    "text among numbers": ({"a b": ["about 9", *COUNTS[1:]]}, {}),
    "text among dates": ({"a b": ["2020-02-30", *["2020-02-03", "2020-02-04"] * 19, ""]}, {}),
    "text in the target": ({"y": ["about 9", *COUNTS[1:]]}, {}),
    "day or month": ({"a": ["01/02/2020", "03/02/2020"] * 20}, {}),
    "thousands": ({"a": ["950", "12.500"] * 20, "y": range(40)}, {"sep": ";"}),
    "classes or amounts": ({"y": [1, 2, 2, 5] * 10}, {}),
    "class or missing": ({"y": ["Europe", "Asia", "NA", "Asia"] * 10}, {}),
}


@pytest.mark.parametrize("case", INVALID_TABLES)
def test_each_suggestion_resolves_the_error(cli, case):
    write_table(INVALID_TABLES[case][0], **INVALID_TABLES[case][1])
    suggestions = extract_suggestions(cli(*TRAIN, status=1).err)
    assert suggestions[0]
    for suggestion in suggestions:
        cli(*TRAIN, suggestion)


def test_combined_suggestions_resolve_the_error(cli):
    write_table({"z": np.arange(40) / 4}, header=False)
    cli(*TRAIN, *extract_suggestions(cli(*TRAIN, status=1).err))
    write_table({"kind of": ["a", "b"] * 20})
    two_targets = (*TRAIN, "data.target=[y,'kind of']")
    cli(*two_targets, *extract_suggestions(cli(*two_targets, status=1).err))
    with pd.ExcelWriter("rows.xlsx") as workbook:
        for sheet in ("Q1 '24", "Q2 '24"):
            pd.read_csv("rows.csv").to_excel(workbook, sheet_name=sheet)
    two_sheets = (*TRAIN, "data.path=rows.xlsx")
    cli(*two_sheets, *extract_suggestions(cli(*two_sheets, status=1).err))


def test_wrong_reader_error_suggests_data_table(cli):
    write_table({})
    as_arrays = ("train", "data=arrays", "data.path=rows.csv", "data.target=y", "trainer.epochs=1")
    assert "use data=table" in cli(*as_arrays, status=1).err
    cli(*as_arrays, "data=table")


SUSPICIOUS_TABLES = {
    "marker": {"y": [-200, -200, *np.arange(38) / 8]},
    "extreme target": {"y": [1234.5678, *np.arange(39) / 8]},
    "codes": {"a ($)": [f"{n % 20:03}" for n in range(40)]},
    "mixed": {"a ($)": ["0", "1", "2", "3+"] * 10},
    "NA": {"y": ["EU", "NA", "APAC", "EU"] * 10},
}


@pytest.mark.parametrize("case", SUSPICIOUS_TABLES)
def test_suggestion_resolves_the_warning(cli, case):
    write_table(SUSPICIOUS_TABLES[case])
    note = next(line for line in cli(*TRAIN).out.splitlines() if line.startswith("Note:"))
    assert note not in cli(*TRAIN, *extract_suggestions(note)).out


def test_failed_encoding_is_not_suggested(cli, tmp_path):
    (tmp_path / "rows.csv").write_bytes("x,y\n\u0081,1\n".encode())
    assert "=cp1252" not in cli(*TRAIN, "data.encoding=cp1252", status=1).err


def test_predict_suggests_working_flags(cli):
    write_table({"a": COUNTS, "b": COUNTS})
    cli(*TRAIN, "hydra.run.dir=run")
    markers = ["-x", "n.d.", *NAMES[:5]]
    write_table({"a": [*markers, *COUNTS[7:]], "b": [*COUNTS[1:], "<0,1"]}, "new.csv")
    message = cli("predict", "run", "new.csv", status=1).err
    assert "'a'" in message and "'b'" in message
    assert (
        len(cli("predict", "run", "new.csv", *extract_suggestions(message)).out.splitlines()) == 41
    )
