import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import adaptnet
from adaptnet.cli.main import run_command
from adaptnet.models.ensemble import Ensemble
from adaptnet.reporting.figures import plot
from adaptnet.reporting.figures.two_inputs import plot_output_surface
from adaptnet.reporting.input_slice import create_full_input_slice
from adaptnet.reporting.regions import result

COMMON_FIGURES = {"loss", "importance", "network"}


def get_figure_names(directory):
    pngs, svgs = (
        {p.stem for p in directory.glob(f"figures/*.{suffix}")} for suffix in ("png", "svg")
    )
    assert pngs == svgs
    return pngs


def get_svg_texts(directory, name):
    return {node.text for node in ElementTree.parse(directory / "figures" / f"{name}.svg").iter()}


def evaluate_in_browser(report, script):
    """Open `report` in Chromium, and return the value of the JavaScript function body `script`."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    probe = report.with_name("probe.html")
    code = f"onload = () => document.body.textContent = JSON.stringify((() => {{{script}}})())"
    probe.write_text(f"{report.read_text('utf-8')}<script>{code}</script>", "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={report.parent / 'profile'}", probe.as_uri()]
    page = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    return json.loads(re.search("<body>(.*)</body>", page, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("features", "target", "settings", "expected"),
    [
        (["age"], "price", {"model": "linear"}, {"fit", "loss_surface", "predictions"}),
        (["age"], "band", {"model": "mlp"}, {"fit", "units", "confusion", "health"}),
        (["age", "km", "fuel"], "price", {}, {"slice", "predictions", "health"}),
    ],
)
def test_report_has_figures_for_input_count_and_task(
    train_run, features, target, settings, expected
):
    model = train_run(features, target, **settings).model
    before = dict(matplotlib.rcParams.copy())
    page = adaptnet.inspect(model.folder).read_text("utf-8")
    assert get_figure_names(model.folder) == COMMON_FIGURES | expected
    assert (model.folder / "regions.json").exists() == (len(features) == 1)
    assert all(equation in page for equation in model.equations())
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert (
        set(EventAccumulator(str(model.folder)).Reload().Tags()["images"])
        == COMMON_FIGURES | expected
    )
    assert dict(matplotlib.rcParams.copy()) == before


def test_regions_json_count_matches_grid_search(train_run):
    model = train_run(["age", "km"], model__width=4).model
    page = adaptnet.inspect(model.folder).read_text("utf-8")
    stored = json.loads((model.folder / "regions.json").read_text())
    grid = torch.cartesian_prod(*(torch.linspace(*pair, 1000) for pair in stored["box"]))
    patterns = (model.to_torch()[0](grid) > 0).numpy() @ [1, 2, 4, 8]
    assert stored["count"] == np.count_nonzero(np.bincount(patterns))
    assert stored["count"] == adaptnet.regions(model).count
    assert f"{stored['count']} of at most 11" in page
    assert {"surface", "planes"} <= get_figure_names(model.folder)


def test_names_are_escaped_and_slider_selects_frame(train_run, table):
    table["<script>"], table["$x_$"] = table.age, table.km
    directory = train_run(
        ["<script>", "$x_$"], "band", model="linear", trainer__snapshots=5
    ).model.folder
    report = adaptnet.inspect(directory)
    assert {"<script>", "$x_$", "band = $mid$", "band = <b>"} <= get_svg_texts(directory, "surface")
    assert {"<script>", "$x_$"} <= get_svg_texts(directory, "importance")
    actual = evaluate_in_browser(
        report,
        """const [slider, stage] = ["#slider", "#stage"].map(id => document.querySelector(id));
        const last = stage.innerHTML;
        slider.value = 0; slider.dispatchEvent(new Event("input"));
        return [document.querySelector("output").textContent, stage.innerHTML !== last,
          [...document.images].every(image => image.naturalWidth),
          document.querySelector(".equation").textContent.includes("<script>")];""",
    )
    assert actual == ["epoch 0", True, True, True]


def test_report_without_data_omits_data_figures(train_run, tmp_path):
    directory = train_run(["age"], model__width=3, trainer__snapshots=3).model.folder
    (tmp_path / "cars.csv").unlink()
    before = set(directory.rglob("*"))
    assert run_command(["inspect", str(directory), "-o", str(tmp_path / "out")]) == 0
    assert get_figure_names(tmp_path / "out") == {"fit", "units", "loss", "network"}
    assert "needs the data is left out" in (tmp_path / "out/report.html").read_text("utf-8")
    assert set(directory.rglob("*")) == before


def test_exceeding_region_limit_warns_and_deletes_stale_json(train_run, monkeypatch):
    directory = train_run(["age", "km"], model__width=16).model.folder
    adaptnet.inspect(directory)
    assert (directory / "regions.json").exists()
    monkeypatch.setattr(result, "MAX_REGIONS", 5)
    page = adaptnet.inspect(directory).read_text("utf-8")
    assert "regions are left out. The network has more than 5 regions" in page
    assert not (directory / "regions.json").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("report.html", "<title>adaptnet</title>"),
        ("regions.json", '{"count": 3, "box": [[0, 1]], "zaslavsky_maximum": 4, "note": "edited"}'),
        ("figures/loss.png", "Matplotlib"),
    ],
)
def test_user_file_is_not_overwritten(train_run, tmp_path, name, content):
    directory, user_file = train_run(["age"], model__width=3).model.folder, tmp_path / "out" / name
    user_file.parent.mkdir(parents=True)
    user_file.write_text(content)
    with pytest.raises(adaptnet.UserError, match=name):
        adaptnet.inspect(directory, output=tmp_path / "out")
    assert [file for file in (tmp_path / "out").rglob("*") if file.is_file()] == [user_file]
    assert user_file.read_text() == content


def test_earlier_report_is_replaced_and_user_json_is_kept(train_run, tmp_path, monkeypatch):
    directory = train_run(["age"], model__width=3, model__activation="tanh").model.folder
    (tmp_path / "regions.json").write_text('["north", "south"]')
    with monkeypatch.context() as patch:  # The first release signed no figure.
        patch.setattr(plot, "SIGNATURE", "Matplotlib")
        adaptnet.inspect(directory, output=tmp_path)
    adaptnet.inspect(directory, output=tmp_path).unlink()
    assert adaptnet.inspect(directory, output=tmp_path).exists()
    assert (tmp_path / "regions.json").read_text() == '["north", "south"]'


def test_class_with_leading_underscore_is_in_legend(train_run, table):
    table["grade"] = pd.qcut(table.price, 5, labels=["_low", "b", "c", "d", "e"]).astype(str)
    run = train_run(["age", "km"], "grade", model="linear")
    surface = plot_output_surface(run, create_full_input_slice(run.model.encoder), None)
    labels = {text.get_text().strip() for text in surface.figure.legends[0].get_texts()}
    assert labels == set(table.grade)


def test_sweep_report_has_plots_and_sortable_table(tmp_path):
    sweep = {"model.width": [16, 2, 100], "optimizer.lr": [0.01, 1e20], "seed": [0, 1]}
    adaptnet.train(overrides=["trainer.epochs=3"], sweep=sweep, folder=tmp_path, verbose=False)
    report = adaptnet.inspect(tmp_path)
    assert get_figure_names(tmp_path) == {"sweep_plot", "sweep_metric", "sweep_curves"}
    assert {*sweep, "diverged", "1e+20"} <= get_svg_texts(tmp_path, "sweep_metric")
    assert report.read_text("utf-8").count("<td>2 diverged</td>") == 3
    widths = evaluate_in_browser(
        report,
        """const table = [...document.querySelectorAll("table")].pop();
        const heading = [...table.rows[0].cells].find(cell => cell.textContent === "model.width");
        return [0, 1].map(() => (heading.click(),
          [...table.tBodies[0].rows].map(row => +row.cells[heading.cellIndex].textContent)));""",
    )
    ascending = [2] * 4 + [16] * 4 + [100] * 4
    assert widths == [ascending, ascending[::-1]]


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("three_joints", "unit 3"),
        ("universal_approximation", "hidden units"),
        ("inductive_bias", "jagged"),
        ("learned_basis", "polynomial basis, degree 3"),
        ("depth_vs_width", "5 × 15, 1,021 parameters"),
        ("extrapolation", "beyond the training range"),
    ],
)
def test_experiment_figure_is_first_section(name, expected_text, tmp_path):
    overrides = [f"hydra.{mode}.dir={tmp_path}" for mode in ("run", "sweep")]
    assert (
        run_command(["train", f"experiment={name}", "trainer.epochs=2", "seed=0", *overrides]) == 0
    )
    page = (tmp_path / "report.html").read_text("utf-8")
    assert re.search('<h2 id="(.*?)"', page)[1] == name
    assert expected_text in get_svg_texts(tmp_path, name)


def test_directory_without_run_is_rejected(tmp_path, capsys):
    assert run_command(["inspect", str(tmp_path)]) == 1
    assert "is not a run's folder" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_does_not_import_torch():
    code = "import sys; from adaptnet.cli.main import run_command;"
    code += "run_command(['inspect', '-h']); sys.exit('torch' in sys.modules)"
    assert b"--trust" in subprocess.check_output([sys.executable, "-c", code])


def test_custom_loader_requires_trust(tmp_path, monkeypatch):
    (tmp_path / "inspected_loader.py").write_text(
        "import pathlib, numpy as np\n"
        "def rows():\n"
        "    pathlib.Path('called').touch()\n"
        "    x = np.linspace(0, 1, 50)\n"
        "    return x[:, None], x**2\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    overrides = ["data=custom", "data.loader=inspected_loader.rows", "model=linear"]
    adaptnet.train(overrides=[*overrides, "optimizer=lstsq"], folder="run", verbose=False)
    (tmp_path / "called").unlink()
    assert "--trust" in adaptnet.inspect("run").read_text("utf-8")
    assert not (tmp_path / "called").exists()
    assert run_command(["inspect", "run", "--trust"]) == 0
    assert "predictions" in get_figure_names(tmp_path / "run")


def test_ensemble_report_shows_first_member_and_no_regions(train_run, monkeypatch):
    model = train_run(["age"], model__width=3).model
    to_torch = type(model).to_torch

    def to_ensemble(self):
        return Ensemble([to_torch(self), to_torch(self)], [0.5, 0.5], self.task, 1.0).float()

    monkeypatch.setattr(type(model), "to_torch", to_ensemble)
    assert "averages 2 networks" in adaptnet.inspect(model.folder).read_text("utf-8")
    assert get_figure_names(model.folder) == COMMON_FIGURES | {
        "fit",
        "units",
        "predictions",
        "health",
    }
    assert not (model.folder / "regions.json").exists()
