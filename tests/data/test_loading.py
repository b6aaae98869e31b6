import gzip
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from adaptnet.config import DataConfig, parse_section
from adaptnet.data import create_memory_source, get_source_cache_key, prepare_dataset, read_source
from adaptnet.data.csv_escaping import escape_formula
from adaptnet.data.synthetic import DATASET_NAMES
from adaptnet.errors import UserError


@pytest.mark.parametrize("name", [name for name in DATASET_NAMES if name != "modular_addition"])
def test_synthetic_datasets_are_determined_by_their_seed(name):
    text = (Path(__file__).parents[2] / "configs" / "data" / f"{name}.yaml").read_text()
    values = {key: value for key, value in yaml.safe_load(text).items() if key != "defaults"}
    config = parse_section(DataConfig, values)
    first, repeated, other = (read_source(replace(config, seed=seed)) for seed in (0, 0, 1))
    assert first.fingerprint == repeated.fingerprint != other.fingerprint
    assert len(prepare_dataset(first, config, "float32").train) == 0.7 * config.rows


def test_only_reader_options_change_the_source_cache_key():
    config = DataConfig(arguments={"a": [1]})
    key = get_source_cache_key(config)
    assert hash(key) == hash(get_source_cache_key(replace(config, folds=3, split_seed=2)))
    assert key != get_source_cache_key(replace(config, noise=0.3))
    assert key != get_source_cache_key(replace(config, arguments={"a": [2]}))


def test_test_arrays_replace_the_test_fraction(tmp_path):
    x, y = np.arange(200.0).reshape(100, 2), np.array(["a", "b"] * 50)
    np.savez(tmp_path / "d.npz", x=x, y=y, x_test=x[:3] + 0.5, y_test=["b", "b", "b"])
    config = DataConfig(name="arrays", path=str(tmp_path / "d.npz"), scaling="none")
    dataset = prepare_dataset(read_source(config), config, "float32")
    assert (len(dataset.train), len(dataset.val), dataset.encoder.classes) == (85, 15, ("a", "b"))
    assert dataset.test.y.tolist() == [1, 1, 1]
    np.testing.assert_array_equal(dataset.test.x, x[:3] + 0.5)


def test_pickled_arrays_are_rejected(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.array([{}, {}]), y=np.zeros(2))
    with pytest.raises(UserError, match="plain arrays"):
        read_source(DataConfig(name="arrays", path=str(tmp_path / "d.npz")))


def test_idx_directory_reads_plain_and_gzip_files(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (8, 3, 2), dtype=np.uint8)
    for stem, opener, suffix in (("train", gzip.open, ".gz"), ("t10k", open, "")):
        for kind, array in (("images-idx3", images), ("labels-idx1", images[:, 0, 0] % 2)):
            with opener(tmp_path / f"{stem}-{kind}-ubyte{suffix}", "wb") as file:
                shape = np.array(array.shape, ">u4").tobytes()
                file.write(bytes([0, 0, 8, array.ndim]) + shape + array.tobytes())
    source = read_source(DataConfig(name="arrays", path=str(tmp_path)))
    np.testing.assert_array_equal(source.main.x, images.reshape(8, 6))
    np.testing.assert_array_equal(source.test.y[:, 0], images[:, 0, 0] % 2)


def test_loader_is_imported_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "custom_loader.py").write_text(
        "def load(n):\n    return range(n), range(0, 2 * n, 2)"
    )
    monkeypatch.chdir(tmp_path)
    config = DataConfig(name="custom", loader="custom_loader.load", arguments={"n": 4})
    assert config.has_custom_loader and not DataConfig().has_custom_loader
    assert read_source(config).main.y.ravel().tolist() == [0, 2, 4, 6]
    with pytest.raises(UserError, match=r"data\.arguments"):
        read_source(replace(config, arguments={}))


def test_home_is_expanded_and_urls_are_rejected():
    config = DataConfig(name="table", path="file:///cars.csv", test_path="~/t.csv").resolve_paths()
    assert config.test_path == str(Path.home() / "t.csv")
    with pytest.raises(UserError, match="local file"):
        read_source(config)


def test_excessive_row_count_is_rejected_with_a_memory_estimate():
    with pytest.raises(UserError, match=r"TB of memory.*data\.rows"):
        read_source(DataConfig(rows=10**12))


def test_synthetic_data_does_not_import_torch_pandas_or_pyarrow():
    code = (
        "import sys; from adaptnet.data import *; from adaptnet.config import DataConfig as C;"
        "prepare_dataset(read_source(C()), C(), 'float32');"
        "print({'torch', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_formulas_are_escaped_and_numbers_are_not():
    for cell in ("=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1"):
        assert escape_formula(cell) == f"'{cell}"
    for cell in ("-1.5e-3", "+2", "a=b", "-", ""):
        assert escape_formula(cell) == cell


def test_path_with_a_synthetic_dataset_is_rejected():
    with pytest.raises(UserError, match="add data=table"):
        read_source(DataConfig(path="cars.csv", target=("Price",)))


def test_list_target_does_not_conflict_with_an_input_named_y():
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "y": [2.0, 1.0, 7.0]})
    source = create_memory_source(frame, [0.1, 0.2, 0.3], DataConfig())
    assert [column.name for column in source.columns] == ["x", "y"]
    with pytest.raises(UserError, match="also a column of x"):
        create_memory_source(frame, frame["y"], DataConfig())
