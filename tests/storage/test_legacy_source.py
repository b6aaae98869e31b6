"""Runs that started with the legacy table reader keep its parsing in inference and on resume."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import adaptnet

rng = np.random.default_rng(0)
X = rng.normal(size=80).round(3)
# Raw cells, and cells that the current reader parses as the legacy reader parsed the raw ones.
CHANGED_COLUMNS = {
    "letter case": (["AABB", "AABB", "AaBb", "Ccdd"] * 20, ["AABB", "AABB", "AABB", "Ccdd"] * 20),
    "NA": (["EU", "NA", "APAC", "EU"] * 20, ["EU", "", "APAC", "EU"] * 20),
    "padded": (["007", "010", "120", "007"] * 20, [7, 10, 120, 7] * 20),
    "millions": (["$1.5M", "$2M", "$3M", "$4M"] * 20, [1.5, 2, 3, 4] * 20),
}


def write_rows(cells, x=X):
    pd.DataFrame({"a": cells, "x": x, "y": np.arange(80) % 4 + X}).to_csv("rows.csv", index=False)


def train_with_legacy_encoder(cli, run_directory, *settings, unit=""):
    data = ("data=table", "data.path=rows.csv", "data.target=y", *settings)
    cli("train", *data, "trainer.epochs=2", f"hydra.run.dir={run_directory}")
    for file in run_directory.rglob("*.pt"):
        checkpoint = torch.load(file)
        encoder = json.loads(checkpoint["encoder"])
        del encoder["reader"]
        encoder["inputs"][0]["unit"] = unit
        torch.save(checkpoint | {"encoder": json.dumps(encoder)}, file)


@pytest.mark.parametrize("case_name", CHANGED_COLUMNS)
def test_predict_and_resume_preserve_legacy_parsing(cli, tmp_path, case_name):
    raw_cells, legacy_cells = CHANGED_COLUMNS[case_name]
    write_rows(legacy_cells)
    train_with_legacy_encoder(cli, tmp_path / "run", unit="$M" if case_name == "millions" else "")
    before = adaptnet.load("run").encoder
    expected = adaptnet.load("run").predict(pd.read_csv("rows.csv"))
    write_rows(raw_cells)
    predictions = cli("predict", "run", "rows.csv").out.split()[1:]
    np.testing.assert_allclose(np.array(predictions, float), expected)

    cli("resume", "run", "trainer.epochs=3")
    resumed = adaptnet.load("run")
    assert resumed.metrics["epochs"] == 3 and resumed.encoder.inputs == before.inputs
    write_rows(raw_cells, X + 0.01)
    assert "has changed" in cli("resume", "run", "trainer.epochs=4", status=1).err


def test_resume_preserves_the_task_and_input_columns(cli, tmp_path):
    pd.DataFrame({"day": range(80), "x": X, "y": [1, 2, 2, 5] * 20}).to_csv("rows.csv", index=False)
    train_with_legacy_encoder(cli, tmp_path / "run", "data.task=classification", "data.ignore=day")
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["settings"]["data"] |= {"task": "auto", "ignore": []}
    full_config = replace(adaptnet.load("run").config.data, ignore=())
    record["data_fingerprint"] = adaptnet.data.read_source(full_config).fingerprint
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    cli("resume", "run", "trainer.epochs=3")
    encoder = adaptnet.load("run").encoder
    assert (encoder.classes, encoder.feature_names) == ((1, 2, 5), ("x",))


def train_format_1_sweep(cli, tmp_path, *settings):
    raw_cells, legacy_cells = CHANGED_COLUMNS["NA"]
    write_rows(legacy_cells)
    train_with_legacy_encoder(
        cli, tmp_path / "sweep", "-m", "seed=0,1", "hydra.sweep.dir=sweep", *settings
    )
    for file in (*tmp_path.glob("sweep/sweep.json"), *tmp_path.rglob("run.json")):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 1}))
    write_rows(raw_cells)


def test_extended_cross_validation_sweep_preserves_legacy_parsing(cli, tmp_path):
    train_format_1_sweep(cli, tmp_path, "data.folds=2")
    cli("resume", "sweep", "seed=2")
    assert adaptnet.load("sweep/2/fold1").encoder.inputs[0].levels == ("EU", "APAC")


def test_sweep_without_checkpoints_uses_the_current_reader(cli, tmp_path):
    train_format_1_sweep(cli, tmp_path)
    for job in "01":
        shutil.rmtree(tmp_path / "sweep" / job)
    cli("resume", "sweep")
    assert "NA" in adaptnet.load("sweep/1").encoder.inputs[0].levels
