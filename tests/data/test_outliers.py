import numpy as np
import pytest
from table_samples import prepare_file_dataset, write_columns

rng = np.random.default_rng(0)
X = rng.normal(size=600)


def test_summary_gives_the_target_range_and_the_line_of_an_outlier(tmp_path):
    y = np.linspace(1000.5, 30_000, 600)
    y[77] = 500_000
    summary = prepare_file_dataset(write_columns(tmp_path, x=X, y=y)).description
    assert "1000.5 to 500000" in summary and "500000 (line 79)" in summary


def test_sentinels_are_reported_in_targets_and_inputs(tmp_path):
    is_sentinel = rng.random(600) < 0.15
    path = write_columns(
        tmp_path, x=np.where(is_sentinel, 9999, X), y=np.where(is_sentinel, -200, X)
    )
    assert "'data.missing=[-200,9999]'" in prepare_file_dataset(path).description
    assert "Note: left out" in prepare_file_dataset(path, missing=[-200, 9999]).description


@pytest.mark.parametrize(
    "y", [np.exp(1.5 * X), np.where(X > 1, 100 + X, 0), np.round(5 * X), X.clip(-1, 1)]
)
def test_heavy_tails_zeros_and_clipping_are_not_outliers(tmp_path, y):
    assert "Note" not in prepare_file_dataset(write_columns(tmp_path, x=X, y=y)).description
