import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from table_samples import create_cars_frame, train_on_frame

from adaptnet.errors import UserError
from adaptnet.inference.export import export_model


def build_input(frame, encoding):
    """Apply the documented encoding rules without using adaptnet."""
    columns, specs = [], encoding["input"]["columns"]
    for spec in specs:
        cells, rule = frame[spec["source"]], spec["rule"]
        if rule == "date":
            cells = (cells - pd.Timestamp(0)).dt.total_seconds()
        if rule in ("number", "boolean", "date"):
            column = filled = cells.astype(float).fillna(spec["fill"])
        elif rule in ("sin", "cos"):
            column = getattr(np, rule)(2 * np.pi * filled / spec["period"])
        elif rule == "effect":
            column = cells.map(dict(zip(spec["levels"], spec["values"], strict=True))).fillna(0)
        elif rule == "missing":
            column = cells.isna()
        else:
            is_known = cells.isin(encoding["levels"][spec["source"]])
            is_level = (cells == spec["level"]).astype(float) if rule == "level" else 0 * is_known
            column = is_level.where(is_known, spec["unseen"]).where(cells.notna(), spec["fill"])
        columns.append(column)
    return np.array(columns, encoding["dtype"]).T


def export_onnx(model, frame, directory):
    encoding_path, _ = export_model(model, directory / "model.onnx")
    x = build_input(frame, json.loads(encoding_path.read_text(encoding="utf-8")))
    return directory / "model.onnx", x


def make_incomplete_cars(seed):
    frame = create_cars_frame(200, seed).assign(Gear=["auto", "manual"] * 100)
    frame.loc[::9, ["Make", "Sold", "Größe"]] = None
    frame.loc[1::9, "Gear"] = "cvt" if seed else "auto"
    return frame


@pytest.mark.parametrize(("target", "activation"), [("Diesel", "rbf"), ("Make", "gelu")])
def test_onnx_probabilities_match_predict_proba(run_onnx, tmp_path, target, activation):
    model = train_on_frame(
        make_incomplete_cars(0), target, model={"activation": activation}, data={"max_levels": 2}
    )
    rows = make_incomplete_cars(1)
    for result in run_onnx(*export_onnx(model, rows, tmp_path)):
        np.testing.assert_allclose(result, model.predict_proba(rows), atol=1e-5)
        assert result.dtype == np.float32
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("model", [{}, {"name": "linear", "basis": "fourier"}])
def test_onnx_preserves_precision_of_large_offsets(run_onnx, tmp_path, model):
    frame = pd.DataFrame({"t": 1.7e12 + np.arange(50.0), "Price": 1e10 + np.arange(50.0) ** 0.5})
    model = train_on_frame(frame, model=model)
    for result in run_onnx(*export_onnx(model, frame, tmp_path)):
        np.testing.assert_allclose(result[:, 0], model.predict(frame), rtol=0, atol=1e-4)


def test_pt2_file_runs_without_adaptnet(tmp_path):
    model, rows = (
        train_on_frame(make_incomplete_cars(0), model={"activation": "sine"}),
        make_incomplete_cars(1),
    )
    np.save(tmp_path / "x.npy", build_input(rows, export_model(model, tmp_path / "model.pt2")[1]))
    code = (
        "import sys; sys.modules['adaptnet'] = None; import numpy, torch;"
        "x = torch.tensor(numpy.load('x.npy'));"
        "numpy.save('y.npy', torch.export.load('model.pt2').module()(x).numpy()[:, 0])"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model.predict(rows), rtol=1e-4)


@pytest.mark.parametrize(("name", "message"), [("m.h5", r"\.onnx"), ("m.pt", "TorchScript.*pt2")])
def test_unknown_suffix_error_lists_formats(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        export_model(train_on_frame(create_cars_frame()), tmp_path / name)
