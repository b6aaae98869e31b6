"""The documented Python snippets and the main commands run, and every link resolves."""

import ast
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from table_samples import create_cars_frame
from training_helpers import read_metrics, read_results

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE_BLOCK = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


def read_code_blocks(page):
    """Return each block's language, file name (its `title`, or "") and text."""
    return CODE_BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))


def read_snippets(page, language):
    blocks = read_code_blocks(page)
    return "".join(text for name, title, text in blocks if name == language and not title)


def read_commands(page):
    """Return the arguments of each `adaptnet` command on the page."""
    lines = read_snippets(page, "sh").replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("adaptnet ")]


def write_example_files(page):
    """Append each block that has a title to the file of that name, in the working directory."""
    for _, title, text in read_code_blocks(page):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            with Path(title).open("a") as file:
                file.write(text)


def run_python_snippets(page):
    """Run the page's Python blocks as one notebook, and return its global variables."""
    source, variables = read_snippets(page, "python"), {"__name__": "notebook"}
    assert source, f"{page} has no Python snippet"
    exec(compile(source, page, "exec"), variables)
    return variables


@pytest.fixture(autouse=True)
def isolate_examples(tmp_path, monkeypatch):
    """Use an empty working directory, and keep the example modules from leaking between tests."""
    monkeypatch.chdir(tmp_path)
    for name in ("my_code", "my_data"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield
    for name in ("my_code", "my_data"):
        sys.modules.pop(name, None)


def test_readme_snippet_sweeps_custom_module():
    variables = run_python_snippets("README.md")
    best = variables["best"]
    assert isinstance(best.to_torch(), variables["Net"])
    assert [row["status"] for row in best.sweep.rows] == ["finished"] * 16


def test_readme_commands_and_snippets_that_load_their_runs(cli):
    create_cars_frame(120).to_csv("cars.csv", index=False)
    create_cars_frame(9, seed=1).to_csv("new.csv", index_label="id")
    commands = read_commands("README.md")
    for name, *arguments in commands:
        cli(name, *arguments, *(["trainer.epochs=3"] if name in ("train", "tune") else []))
    assert {name for name, *_ in commands} >= {"train", "tune", "predict", "inspect", "export"}
    assert len(Path("prices.csv").read_text().splitlines()) == 10

    run_python_snippets("docs/predicting.md")
    run_python_snippets("docs/run-directories.md")
    assert run_python_snippets("docs/inspection.md")["regions"].count > 1


def test_python_api_snippet():
    variables = run_python_snippets("docs/python.md")
    assert variables["model"].metrics["test"]["rmse"] < 0.2 * variables["cars"].price.std()
    assert len(variables["best"].sweep.rows) == 6
    assert variables["function"](torch.tensor([1.0, 1.0])).item() == pytest.approx(53, abs=0.01)


def test_sklearn_snippet():
    assert run_python_snippets("docs/sklearn.md")["search"].best_score_ > 0.9


def test_tuning_snippet_ensembles_custom_modules():
    assert run_python_snippets("docs/tuning.md")["model"].metrics["val"]["rmse"] < 65


def test_custom_loader_examples(cli):
    write_example_files("docs/data.md")
    commands = [words for words in read_commands("docs/data.md") if "data.path" not in str(words)]
    for index, command in enumerate(commands):
        cli(*command, "trainer.epochs=1", f"hydra.run.dir=run{index}")
    assert "my_data" in sys.modules


def test_custom_code_examples(cli, tmp_path, monkeypatch):
    page = "docs/custom-code.md"
    write_example_files(page)
    for command in read_commands(page):
        cli(*command)
    assert [row["status"] for row in read_results(tmp_path / "mine")] == ["finished"] * 4
    metrics = read_metrics(tmp_path / "quantile")
    assert metrics["test"]["coverage"] == pytest.approx(0.9, abs=0.1)
    assert len(Path("log.jsonl").read_text().splitlines()) == metrics["epochs"] < 100

    monkeypatch.syspath_prepend(tmp_path)
    assert run_python_snippets(page)["model"].metrics["test"]["rmse"] < 0.15


def test_research_workloads_compile_and_learn():
    variables = run_python_snippets("docs/research-workloads.md")
    models = [variables[name] for name in ("pinn", "toy", "autoencoder", "student", "adder")]
    assert [model.metrics["backend"] for model in models] == ["native"] * 5
    _, _, autoencoder, student, _ = models
    assert variables["max_error"] < 1e-2
    dense_count, *sparse_counts = variables["feature_counts"]
    assert dense_count == 5 < min(sparse_counts)
    assert autoencoder.to_torch().decoder.weight.detach().norm(dim=0).tolist() == pytest.approx(
        [1] * 64, abs=1e-5
    )
    assert autoencoder.metrics["test"]["error"] < 0.3 * 64 * 0.04  # of the inputs' squared norm
    assert student.metrics["test"]["rmse"] < 0.1
    curves = variables["curves"]
    memorized_index = np.argmax(curves["accuracy/train"] >= 0.99)
    assert curves["accuracy/val"][memorized_index] < 0.1 and curves["accuracy/val"][-1] > 0.95


def test_benchmark_runs_the_documented_research_workloads():
    benchmark = (ROOT / "scripts/benchmarks/peers/research_workloads.py").read_text("utf-8")
    documented = read_snippets("docs/research-workloads.md", "python")
    _docstring, *statements = ast.parse(benchmark).body
    assert set(map(ast.unparse, statements)) <= set(map(ast.unparse, ast.parse(documented).body))


def test_added_activation_trains_on_native_backend(cli, tmp_path):
    activations = run_python_snippets("docs/architecture.md")["ACTIVATIONS"]
    try:
        cli("train", "model.activation=softsign", "trainer.epochs=2", "hydra.run.dir=run")
    finally:
        del activations["softsign"]
    assert read_metrics(tmp_path / "run")["backend"] == "native"


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in read_anchors(path), f"{target}#{anchor}"


def test_classification_snippet():
    report = run_python_snippets("docs/classification.md")["report"]
    assert report["targets"]["y"]["per_class"]["fraud"]["recall"] > 0.2
