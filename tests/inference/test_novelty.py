"""Notes and intervals for rows that the training data does not cover."""

import io
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from table_samples import prepare_frame_dataset

import adaptnet
from adaptnet.inference.novelty import NoveltyDetector, NoveltyReport

TRAIN = ["train", "data=table", "data.path=rows.csv", "data.target=y", "hydra.run.dir=run"]
LINEAR = {"model": "linear", "optimizer": "lstsq", "verbose": False}


def create_shops(row_count=3000, level_count=150, seed=0):
    rng = np.random.default_rng(seed)
    index, x = rng.integers(0, level_count, row_count), rng.uniform(0, 1, row_count)
    y = 10 * np.sin(index) + 5 * x + rng.normal(0, 0.5, row_count)
    return pd.DataFrame({"shop": [f"shop {i}" for i in index], "x": x, "y": y})


def format_warnings(encoder, rows):
    report = NoveltyReport(NoveltyDetector(encoder))
    report.add_rows(encoder.read_values(rows), 1 + np.arange(len(rows)))
    return report.format_warnings()


def test_far_rows_are_named_by_line_and_get_no_interval(cli, tmp_path):
    rng = np.random.default_rng(0)
    area = rng.uniform(40, 200, 400).round()
    pd.DataFrame({"area": area, "y": 3 * area + rng.normal(0, 15, 400)}).to_csv(
        "rows.csv", index=False
    )
    cli(*TRAIN, "trainer.epochs=30")
    (tmp_path / "new.csv").write_text("id,area\n1,200\n2,201\n\n3,260\n4,680\n5,68000\n6,-90\n")
    outcome = cli("predict", "run", "new.csv", "--interval", 0.9, "--notes")
    assert "3 of 6 rows are far outside" in outcome.err and "201" not in outcome.err
    assert "area in line 6 (680), line 7 (68000), line 8 (-90)" in outcome.err
    table = pd.read_csv(io.StringIO(outcome.out))
    widths = table["y_high"] - table["y_low"]
    assert widths[1] == pytest.approx(widths[0], rel=0.1) and widths[2] > 2 * widths[0]
    assert widths.isna().tolist() == table["note"].notna().tolist() == [False] * 3 + [True] * 3
    assert table["y"].notna().all() and "nan" not in outcome.out


def test_line_numbers_continue_across_blocks(tmp_path):
    x = np.random.default_rng(0).normal(size=(9000, 100))
    model = adaptnet.train(x[:500], x[:500, 0], folder=tmp_path, **LINEAR)
    x[8765, 7] = 50
    with pytest.warns(adaptnet.DataWarning, match=r"^1 of 9,000 rows .* in row 8766 \(50\)"):
        model.predict(x)


@pytest.mark.parametrize("scaling", ["standard", "robust", "none"])
@pytest.mark.parametrize("distribution", ["uniform", "normal", "exponential", "lognormal"])
def test_rows_from_the_training_distribution_are_quiet(distribution, scaling):
    x = getattr(np.random.default_rng(0), distribution)(size=(2500, 4))
    frame = pd.DataFrame(x, columns=[*"abcy"])
    encoder = prepare_frame_dataset(frame[:2000], "y", scaling=scaling).encoder
    assert not format_warnings(encoder, frame[2000:])
    (warning,) = format_warnings(encoder, frame[:1].assign(b=10 * frame["b"].max()))
    assert "b in row 1" in warning


def test_rarely_lit_pixels_are_quiet():
    frame = datasets.load_digits(as_frame=True).frame
    encoder = prepare_frame_dataset(frame[:300], "target", task="classification").encoder
    assert not format_warnings(encoder, frame[300:])


def test_far_date_is_printed_as_a_date():
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=200), "y": np.arange(200) / 7})
    encoder = prepare_frame_dataset(frame, "y").encoder
    (warning,) = format_warnings(encoder, pd.DataFrame({"day": ["2020-08-01", "2202-08-01"]}))
    assert "1 of 2 rows" in warning and "day in row 2 (2202-08-01)" in warning


def test_unseen_level_differs_from_a_pooled_one(tmp_path):
    rows = create_shops()
    model = adaptnet.train(
        rows, target="y", overrides={"data.split": "random"}, folder=tmp_path, **LINEAR
    )
    assert model.encoder.inputs[0].pooled_levels
    with warnings.catch_warnings(action="error"):
        known = model.predict(create_shops(seed=1), interval=0.9)
    new = create_shops(1000, seed=2).assign(shop=lambda frame: "new " + frame["shop"])
    with pytest.warns(adaptnet.DataWarning, match=r"1,000 of 1,000 rows .* never saw.* in row 1,"):
        unseen = model.predict(new, interval=0.9)
    assert new["y"].between(unseen["y_low"], unseen["y_high"]).mean() > 0.9
    assert known.eval("y_high - y_low").median() < unseen.eval("y_high - y_low").min() / 2


def test_encoder_without_stored_pooled_levels_notes_only_an_excess():
    encoder = prepare_frame_dataset(create_shops(), "y", split="random").encoder
    shop = replace(encoder.inputs[0], pooled_levels=())
    encoder = replace(encoder, inputs=(shop, *encoder.inputs[1:]))
    assert not format_warnings(encoder, create_shops(seed=1))
    (warning,) = format_warnings(encoder, create_shops(100).assign(shop="new"))
    assert "100 of 100 rows have a category that training rarely or never saw" in warning


@pytest.mark.filterwarnings("ignore::adaptnet.DataWarning")
def test_interval_of_an_unknown_cell_spans_its_possible_values(tmp_path):
    model = adaptnet.train(create_shops(600, 3), target="y", folder=tmp_path, **LINEAR)
    rows = pd.DataFrame({"shop": ["shop 0"] * 3 + ["new"], "x": [0.01, 0.99, np.nan, 0.5]})
    table = model.predict(rows, interval=0.9)
    assert table["y_low"][2] < table["y"][0] and table["y_high"][2] > table["y"][1]
    assert np.isnan(table["y_low"][3])  # Three levels do not bound the effect of a fourth.
