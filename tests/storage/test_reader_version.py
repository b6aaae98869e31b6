"""A run that was stored without a reader version keeps version 2's reading."""

import json

import numpy as np
import pandas as pd
import pytest

import adaptnet

DATA = ("data=table", "data.path=rows.csv", "data.target=y", "trainer.epochs=2")


def write_rows():
    born = pd.date_range("1945-01-13", "1999-12-20", periods=41).strftime("%m/%d/%y")
    frame = pd.DataFrame({"shop": "a", "born": born, "zip": 90210, "y": np.arange(41) / 7})
    frame.loc[::2, "zip"] = 10001
    frame.loc[20] = ["a Total", born[20], 10001, frame["y"][:20].sum()]
    frame.to_csv("rows.csv", index=False)


def remove_reader_version(record):
    return {key: value for key, value in record.items() if key != "reader_version"}


@pytest.mark.parametrize("is_stored_before", [True, False])
def test_resume_and_evaluate_keep_the_reading(cli, tmp_path, is_stored_before):
    write_rows()
    version = ["data.reader_version=2"] if is_stored_before else []
    cli("train", "-m", *DATA, *version, "seed=0,1", "hydra.sweep.dir=sweep")
    for path in [tmp_path / "sweep/sweep.json", *tmp_path.rglob("run.json")] if version else []:
        text = path.read_text().replace('"data.reader_version=2", ', "")
        path.write_text(json.dumps(json.loads(text, object_hook=remove_reader_version)))
    cli("resume", "sweep", "seed=2", "trainer.epochs=3")
    *_, born, zip_code = adaptnet.load("sweep/2").encoder.inputs
    report = json.loads(cli("evaluate", "sweep/2", "rows.csv", "--json").out)
    actual = pd.Timestamp(born.high, unit="s").year > 2000, zip_code.kind, report["rows"]
    assert actual == ((True, "number", 41) if is_stored_before else (False, "category", 40))
