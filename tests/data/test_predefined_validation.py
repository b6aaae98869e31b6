import sys
import types

import numpy as np
import pandas as pd
import pytest

from adaptnet.config import DataConfig
from adaptnet.data import prepare_dataset, read_source
from adaptnet.errors import UserError

X = np.arange(200.0).reshape(100, 2)
ARRAYS = {"x": X, "y": X[:, 0] / 7, "x_val": X[:4] + 0.5, "y_val": np.full(4, 1.5)}
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": ARRAYS["y"]})
VAL_FRAME = FRAME[:4] + 0.5
LOADER_RESULTS = {
    "arrays": ARRAYS,
    "frames": {"x": FRAME, "x_val": VAL_FRAME.assign(y=1.5)},
    "frames and y": {**ARRAYS, "x": FRAME[["a", "b"]], "x_val": VAL_FRAME[["b", "a"]]},
}


@pytest.fixture
def create_config(tmp_path, monkeypatch):
    def create_config(loaded, **settings):
        if loaded is None:
            np.savez(tmp_path / "rows.npz", **ARRAYS)
            return DataConfig(name="arrays", path=str(tmp_path / "rows.npz"), **settings)
        monkeypatch.setitem(
            sys.modules, "loader_module", types.SimpleNamespace(load=lambda: loaded)
        )
        return DataConfig(name="custom", loader="loader_module.load", target=("y",), **settings)

    return create_config


@pytest.mark.parametrize("source_type", [*LOADER_RESULTS, "npz"])
def test_predefined_rows_replace_the_validation_split(create_config, source_type):
    config = create_config(LOADER_RESULTS.get(source_type), scaling="none")
    dataset = prepare_dataset(read_source(config), config, "float64")
    assert (len(dataset.train), len(dataset.test)) == (85, 15)
    np.testing.assert_array_equal(dataset.val.x, ARRAYS["x_val"])
    encoder = dataset.encoder
    np.testing.assert_allclose(dataset.val.y * encoder.target_scale + encoder.target_center, 1.5)


@pytest.mark.parametrize("source_type", ["table", "arrays"])
def test_val_path_provides_the_validation_split(tmp_path, source_type):
    def read_files(val_frame):
        paths = [
            str(tmp_path / f"{name}.{'csv' if source_type == 'table' else 'npz'}") for name in "tv"
        ]
        for path, frame in zip(paths, (FRAME, val_frame), strict=True):
            if source_type == "table":
                frame.to_csv(path, index=False)
            else:
                np.savez(path, x=frame[["a", "b"]], y=frame["y"])
        config = DataConfig(
            source_type, path=paths[0], val_path=paths[1], target=("y",), scaling="none"
        )
        return read_source(config), config

    dataset = prepare_dataset(*read_files(VAL_FRAME), "float64")
    assert (len(dataset.train), len(dataset.test)) == (85, 15)
    np.testing.assert_array_equal(dataset.val.x, ARRAYS["x_val"])
    assert read_files(VAL_FRAME + 1)[0].fingerprint != dataset.fingerprint


def test_resume_resolves_and_verifies_val_path(cli, tmp_path, monkeypatch):
    FRAME.to_csv("train.csv", index=False)
    VAL_FRAME.to_csv("val.csv", index=False)
    data = ["data=table", "data.path=train.csv", "data.val_path=val.csv", "data.target=y"]
    assert "4 validation" in cli("train", *data, "trainer.epochs=1", "hydra.run.dir=run").out
    assert "conflict" in cli("train", *data, "data.val_fraction=0.15", status=1).err
    monkeypatch.chdir("run")
    cli("resume", ".", "trainer.epochs=2")
    (tmp_path / "val.csv").rename("moved.csv")
    cli("resume", ".", "trainer.epochs=3", "data.val_path=moved.csv")
    (VAL_FRAME + 1).to_csv("moved.csv", index=False)
    assert "has changed" in cli("resume", ".", "trainer.epochs=4", status=1).err


def test_validation_rows_change_the_fingerprint(create_config):
    before = read_source(create_config(ARRAYS)).fingerprint
    assert read_source(create_config({**ARRAYS, "y_val": np.zeros(4)})).fingerprint != before


@pytest.mark.parametrize("missing_name", ["x_val", "y_val"])
def test_x_val_and_y_val_require_each_other(create_config, missing_name):
    with pytest.raises(UserError, match=f"no array named {missing_name}"):
        read_source(create_config({**ARRAYS, missing_name: None}))


def test_table_options_are_rejected_for_arrays(create_config):
    with pytest.raises(UserError, match=r"data\.missing is for tables"):
        read_source(create_config(ARRAYS, missing=("-1",)))


def test_misnamed_validation_array_is_rejected(create_config):
    with pytest.raises(UserError, match="has X_valid"):
        read_source(create_config({"x": X, "y": X[:, 0], "X_valid": X}))


@pytest.mark.parametrize(
    "command",
    ["train data.val_fraction=0.3", "train data.val_fraction=0.15", "train data.folds=3", "tune"],
)
def test_conflicting_validation_options_are_rejected(cli, command):
    np.savez("rows.npz", **ARRAYS)
    result = cli(*command.split(), "data=arrays", "data.path=rows.npz", status=1)
    assert "its own validation rows" in result.err
