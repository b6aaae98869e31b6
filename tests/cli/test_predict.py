"""`predict` and `evaluate`, on models trained in memory."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from table_samples import create_cars_frame, train_on_frame

import adaptnet.api
from adaptnet.cli import evaluate, export, predict
from adaptnet.errors import UserError

GRADES = ["Poor", "Average", "Good"] * 20


@pytest.fixture(scope="module")
def price_model():
    return train_on_frame(create_cars_frame(200))


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(command, model, rows, *options):
        monkeypatch.setattr(command, "load", lambda folder, trust: model)
        text = rows if isinstance(rows, str) else rows.to_csv(index=False)
        (tmp_path / "rows.csv").write_text(text, encoding="utf-8")
        command.main(["run", "rows.csv", *options])
        return capfd.readouterr()

    return run


def test_columns_are_matched_by_name_in_any_dialect(run, price_model):
    rows = create_cars_frame(seed=1)
    reordered = rows.iloc[:, -2::-1].rename(columns=str.lower).assign(extra="x")
    out, _ = run(
        predict, price_model, reordered.to_csv(sep=";", decimal=",", date_format="%d/%m/%Y")
    )
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out))["Price"], price_model.predict(rows))


def test_missing_columns_are_named(run, price_model):
    with pytest.raises(UserError, match="lacks the columns 'KM', 'Diesel'"):
        run(predict, price_model, create_cars_frame().drop(columns=["KM", "Diesel"]))


def test_novel_rows_are_predicted_and_counted(run, price_model):
    rows = (
        create_cars_frame(1)
        .iloc[[0] * 4]
        .assign(KM=[9e5, 1e6, 5e4, 5e4], Make=["Škoda"] * 3 + ["Tesla"])
    )
    out, err = run(predict, price_model, rows)
    assert np.isfinite(pd.read_csv(io.StringIO(out))["Price"]).sum() == 4
    assert "2 of 4 rows are far outside the training range" in err
    assert "KM in line 2 (900000), line 3 (1000000)" in err and "Make in line 5" in err


@pytest.mark.parametrize(
    ("text", "grades", "x"),
    [
        ("grade,x\nGood,1\nPoor,2\nGood,3\nAverage,4\n", "Good Poor Good Average", [1, 2, 3, 4]),
        ("grade,x\nGood,1\nPoor,2\nGood,3\nTotal,6\n", "Good Poor Good Total", [1, 2, 3, 6]),
        ("grade,x\nGood,1\n,\n\nPoor,2\n\n", "Good ? Poor", [1, np.nan, 2]),
    ],
)
def test_each_row_gets_one_prediction(run, text, grades, x):
    model = train_on_frame(pd.DataFrame({"grade": GRADES, "x": range(60), "Price": range(60)}))
    expected = model.predict(pd.DataFrame({"grade": grades.split(), "x": x}))
    np.testing.assert_allclose(np.array(run(predict, model, text).out.split()[1:], float), expected)


def test_blank_line_in_single_column_file_is_row(run):
    model = train_on_frame(create_cars_frame()[["KM", "Price"]])
    out, _ = run(predict, model, "KM\n\n1\n\n \n5\n")
    expected = model.predict([np.nan, 1, np.nan, np.nan, 5])
    np.testing.assert_allclose(np.array(out.split()[1:], float), expected)


def test_evaluate_keeps_known_label_and_skips_total_row(run):
    model = train_on_frame(pd.DataFrame({"grade": GRADES, "Price": range(60)}))
    text = "grade,Price\nGood,1\nPoor,2\nGood,3\nAverage,4\nTotal,10\n"
    assert json.loads(run(evaluate, model, text, "--json").out)["rows"] == 4


def test_single_row_is_parsed_with_training_formats(run):
    frame = create_cars_frame(200)
    german = {
        "Sold": frame["Sold"].dt.strftime("%d/%m/%Y"),
        "Größe": ["1,5", "2,5", "3"] * 66 + [""] * 2,
    }
    text = frame[["Sold", "Größe", "Price"]].assign(**german)
    model = train_on_frame(text, data={"dates": "Sold", "numbers": "Größe"})
    out, _ = run(predict, model, 'Sold,Größe\n02/03/2021,"1,250"')
    expected = model.predict(pd.DataFrame({"Sold": ["2021-03-02"], "Größe": [1.25]}))
    assert float(out.split()[1]) == pytest.approx(expected[0])


def test_ambiguous_date_error_names_working_option(run, price_model):
    rows = create_cars_frame(1).assign(Sold="02/03/2021")
    with pytest.raises(UserError, match="--date-format=day_first"):
        run(predict, price_model, rows)
    out, _ = run(predict, price_model, rows, "--date-format=month_first")
    assert float(out.split()[1]) == pytest.approx(
        price_model.predict(rows.assign(Sold="2021-02-03"))[0]
    )


def test_formulas_in_labels_and_names_are_escaped(run):
    frame = (
        create_cars_frame().drop(columns="Price").assign(**{"=kind": ["=1+1", "a;b", "-5"] * 20})
    )
    model = train_on_frame(frame, "=kind")
    table = pd.read_csv(io.StringIO(run(predict, model, frame).out), dtype={"'=kind": str})
    assert list(table) == ["'=kind", "p_-5", "p_=1+1", "p_a;b"]
    expected = [label.replace("=", "'=") for label in model.predict(frame)]
    assert table["'=kind"].tolist() == expected and "'=1+1" in expected
    np.testing.assert_allclose(table.iloc[:, 1:], model.predict_proba(frame))


def test_output_is_written_atomically(run, price_model, tmp_path):
    run(predict, price_model, create_cars_frame(), "-o", "out.parquet")
    before = (tmp_path / "out.parquet").read_bytes()
    np.testing.assert_allclose(
        pd.read_parquet("out.parquet")["Price"], price_model.predict(create_cars_frame())
    )
    with pytest.raises(UserError, match="line 61"):
        run(
            predict,
            price_model,
            create_cars_frame().assign(KM=[*range(59), "a lot"]),
            "-o",
            "out.parquet",
        )
    with pytest.raises(UserError, match="is the input"):
        run(predict, price_model, create_cars_frame(), "-o", str(tmp_path / "rows.csv"))
    assert (tmp_path / "out.parquet").read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.parquet", "rows.csv"]


def test_regression_scores_match_sklearn(run, price_model):
    rows = create_cars_frame(seed=1)
    incomplete = pd.concat([rows, rows[:2].assign(Price=None)])
    report = json.loads(run(evaluate, price_model, incomplete, "--json").out)["targets"]["Price"]
    constant = np.full(60, price_model.encoder.target_center[0])
    for name, predicted in (("model", price_model.predict(rows)), ("baseline", constant)):
        functions = (metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)
        expected = [function(rows["Price"], predicted) for function in functions]
        assert list(report[name].values()) == pytest.approx(expected)
    assert f"{report['model']['rmse']:.6g}" in run(evaluate, price_model, rows).out


@pytest.mark.parametrize("target", ["Diesel", "Make", "Doors"])
def test_classification_scores_match_sklearn(run, target):
    train, rows = (create_cars_frame(201, seed).assign(Doors=[5, 2, 3] * 67) for seed in (0, 1))
    model = train_on_frame(train, target, data={"task": "classification"})
    report = json.loads(run(evaluate, model, rows, "--json").out)["targets"][target]
    y, predicted, probabilities = rows[target], model.predict(rows), model.predict_proba(rows)
    binary = target == "Diesel"
    assert report["model"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, predicted),
            "log_loss": metrics.log_loss(y, probabilities),
            "auc": metrics.roc_auc_score(
                y, probabilities[:, 1] if binary else probabilities, multi_class="ovr"
            ),
            "f1": metrics.f1_score(y, predicted, average="binary" if binary else "macro"),
        }
    )
    assert report["confusion"] == metrics.confusion_matrix(y, predicted).tolist()
    assert report["baseline"]["auc"] == 0.5
    assert "Confusion matrix" in run(evaluate, model, rows).out


def test_multilabel_columns_and_scores(run):
    frame = create_cars_frame().assign(Old=lambda f: (f["KM"] > 1e5).astype(int))
    model = train_on_frame(frame, ["Diesel", "Old"])
    table = pd.read_csv(io.StringIO(run(predict, model, frame).out))
    assert list(table) == ["Diesel", "Old", "p_Diesel", "p_Old"]
    report = json.loads(run(evaluate, model, frame, "--json").out)["targets"]["Old"]["model"]
    assert report["log_loss"] == pytest.approx(metrics.log_loss(frame["Old"], table["p_Old"]))


def test_predict_reads_npz_test_arrays(run, monkeypatch, capfd):
    frame = create_cars_frame()[["KM", "Balance", "Price"]]
    model, x = train_on_frame(frame), frame.to_numpy()[:, :2]
    np.savez("rows.npz", x=x, x_test=x[:5])
    monkeypatch.setattr(predict, "load", lambda folder, trust: model)
    predict.main(["run", "rows.npz", "--test"])
    np.testing.assert_allclose(
        np.array(capfd.readouterr().out.split()[1:], float), model.predict(x[:5])
    )


def test_saved_run_predicts_and_is_never_overwritten(tmp_path, capfd):
    rows, folder = tmp_path / "cars.csv", tmp_path / "run"
    create_cars_frame().to_csv(rows, index=False)
    settings = {"trainer.epochs": 2}
    model = adaptnet.api.train(
        rows, target="Price", overrides=settings, folder=folder, verbose=False
    )
    with pytest.raises(UserError, match="part of a run"):
        predict.main([str(folder), str(rows), "-o", str(folder / "checkpoints" / "best.pt")])
    with pytest.raises(UserError, match="TorchScript"):
        export.main([str(folder), "-o", str(folder / "checkpoints" / "best.pt")])
    predict.main([str(folder), str(rows)])
    written = pd.read_csv(io.StringIO(capfd.readouterr().out))
    np.testing.assert_allclose(written["Price"], model.predict(create_cars_frame()))


@pytest.mark.parametrize("target", ["Price", "Diesel", "Make"])
def test_scores_use_weight_column(run, target):
    rng = np.random.default_rng(0)
    model = train_on_frame(
        create_cars_frame(100).assign(w=rng.random(100)), target, data={"weight": "w"}
    )
    rows = create_cars_frame(seed=1).assign(w=rng.integers(0, 4, 60) / 2)
    y, weighted = rows[target], {"sample_weight": rows["w"]}
    predicted = model.predict(rows.drop(columns="w"))
    if target == "Price":
        scorers = {"rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
        expected = {name: scorer(y, predicted, **weighted) for name, scorer in scorers.items()}
    else:
        probabilities = model.predict_proba(rows)
        ranking = probabilities[:, 1] if target == "Diesel" else probabilities
        expected = {
            "accuracy": metrics.accuracy_score(y.astype(str), predicted.astype(str), **weighted),
            "log_loss": metrics.log_loss(y, probabilities, **weighted),
            "auc": metrics.roc_auc_score(y, ranking, multi_class="ovr", **weighted),
        }
    scores = json.loads(run(evaluate, model, rows, "--json").out)["targets"][target]["model"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert "count equally" in run(evaluate, model, rows.drop(columns="w")).err


IDS = ["00123", "12345678901234567890123", "1.50", "", "NA", " a, b", "-1,5", "=1+1"]


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.parquet"])
def test_passthrough_columns_are_unchanged(run, price_model, output):
    rows = create_cars_frame(len(IDS)).assign(id=IDS)
    run(predict, price_model, rows, "--keep", "ID", "--keep", "Price", "-o", output)
    if output.endswith("parquet"):
        written, expected = pd.read_parquet(output).fillna(""), IDS
    else:
        separator = "," if output.endswith("csv") else "\t"
        written = pd.read_csv(output, sep=separator, dtype=str, keep_default_na=False)
        expected = [*IDS[:-1], "'=1+1"]
    assert list(written) == ["id", "Price_input", "Price"] and written["id"].tolist() == expected
    assert written["Price_input"].tolist() == rows["Price"].astype(str).tolist()
    np.testing.assert_allclose(written["Price"].astype(float), price_model.predict(rows))
    with pytest.raises(UserError, match="--keep: there is no column 'idd'"):
        run(predict, price_model, rows, "--keep", "idd")


@pytest.mark.parametrize("name", ["rows.parquet", "rows.xlsx"])
def test_passthrough_columns_of_typed_files(run, price_model, capfd, name):
    long_id = 2**62 + 1 if name.endswith("parquet") else 10**15
    rows = create_cars_frame(2).assign(
        n=[long_id, 7], code=["007", "1.234"], on=pd.Timestamp("2024-02-03").date()
    )
    (rows.to_parquet if name.endswith("parquet") else rows.to_excel)(name, index=False)
    run(predict, price_model, rows)
    predict.main(["run", name, "--keep=n", "--keep=code", "--keep=on"])
    kept = [line.rpartition(",")[0] for line in capfd.readouterr().out.splitlines()]
    assert kept == ["n,code,on", f"{long_id},007,2024-02-03", "7,1.234,2024-02-03"]


@pytest.mark.parametrize("columns", [["KM", "Balance"], ["KM", "Make", "Sold", "Diesel"]])
def test_predict_accepts_dictionaries_and_keep(columns):
    model, rows = (
        train_on_frame(create_cars_frame()[[*columns, "Price"]]),
        create_cars_frame(5, seed=1).iloc[::-1, ::-1],
    )
    expected = model.predict(rows)
    for records in (rows.to_dict("list"), rows.to_dict("records")):
        np.testing.assert_allclose(model.predict(records), expected)
    np.testing.assert_allclose(model.predict(rows.to_dict("records")[0]), expected[:1])
    predictions = model.predict(rows, keep="Make")
    pd.testing.assert_frame_equal(predictions, rows[["Make"]].assign(Price=expected))
    with pytest.raises(UserError, match="a value for each row"):
        model.predict({"KM": [1, 2], "Balance": [3]})
