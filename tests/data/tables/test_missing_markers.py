"""Missing-value markers for single columns, and the note that suggests them."""

import shlex

import numpy as np
import pandas as pd
import pytest
from table_samples import prepare_file_dataset, read_table, write_columns

import adaptnet
from adaptnet.errors import UserError

rng = np.random.default_rng(0)
GLUCOSE = np.where(np.arange(200) % 10, rng.normal(120, 25, 200).round(), 0)
CHILDREN = np.arange(200) % 4


@pytest.mark.parametrize("missing", [{"A": [0, -1], "label": "none"}, ["a=0", "label=none", -1]])
def test_markers_apply_to_their_column_only(tmp_path, missing):
    labels = ["none", "some", "all"]
    path = write_columns(tmp_path, a=[0, -1, 2], b=[0, 1, 2], label=labels, other=labels)
    source = read_table(path, "y", missing=missing, test_path=str(path))
    for rows in (source.main, source.test):
        assert np.argwhere(np.isnan(rows.x)).tolist() == [[0, 0], [0, 2], [1, 0]]


@pytest.mark.parametrize(
    ("missing", "message"),
    [({"glucos": 0}, "no column 'glucos'. Did you mean"), ({"glucose": None}, "must map")],
)
def test_invalid_mapping_is_rejected(tmp_path, missing, message):
    with pytest.raises(UserError, match=message):
        read_table(write_columns(tmp_path, glucose=GLUCOSE), "y", missing=missing)


@pytest.mark.parametrize("name", ["glucose", "Größe (mg/dl)"])
def test_suggested_override_marks_isolated_zeros(cli, tmp_path, name):
    path = write_columns(tmp_path, **{name: GLUCOSE}, children=CHILDREN)
    note = prepare_file_dataset(path).description.partition("Note: ")[2].splitlines()[0]
    assert note.startswith(f"0 in {name!r} (10.0%) may mark")
    (override,) = shlex.split(note.partition("If so, add ")[2])
    data = ("data=table", f"data.path={path}", "data.target=y", override)
    cli("train", *data, "trainer.epochs=1", "hydra.run.dir=run")
    settings = {"data.missing": {name: 0}, "trainer.epochs": 1}
    from_python = adaptnet.train(pd.read_csv(path), target="y", overrides=settings, verbose=False)
    for model in (adaptnet.load("run"), from_python):
        values = model.encoder.read_values({name: 0, "children": 0})
        np.testing.assert_array_equal(values, [[np.nan, 0]])


@pytest.mark.parametrize(
    "cells",
    [
        rng.poisson(6, 200) * (CHILDREN > 0),
        rng.lognormal(5, 1, 200).round() * (CHILDREN > 0),
        GLUCOSE * (CHILDREN == 1),
        [0, 10, 11, 12] * 50,
    ],
    ids=["counts", "amounts", "mostly zero", "few values"],
)
def test_ordinary_zeros_are_not_named(tmp_path, cells):
    assert "may mark" not in prepare_file_dataset(write_columns(tmp_path, a=cells)).description
