"""Every version must load runs of each released format. The fixtures are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from training_helpers import read_curves, read_metrics

import adaptnet

STORED = Path(__file__).parents[1] / "stored"
STORED_DIRECTORIES = sorted(path for path in STORED.glob("format*/*") if path.is_dir())


@pytest.fixture(params=STORED_DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}")
def stored_run(request, tmp_path):
    """Return a copy of the directory, input rows, and the predictions recorded for them."""
    expected = json.loads((request.param.parent / "predictions.json").read_text())
    return shutil.copytree(request.param, tmp_path / "stored"), *expected[request.param.name]


def test_predictions_match_the_recorded_values(stored_run):
    directory, rows, expected = stored_run
    assert adaptnet.load(directory).predict(rows).tolist() == pytest.approx(expected, rel=1e-5)


def test_stored_run_resumes_restarts_and_extends(cli, stored_run):
    directory, rows, expected = stored_run
    runs = [file.parents[1] for file in sorted(directory.rglob("last.pt"))]
    for file in directory.rglob("metrics.json"):
        file.unlink()
    cli("resume", directory)
    assert adaptnet.load(directory).predict(rows).tolist() == pytest.approx(expected, rel=1e-5)

    shutil.rmtree(runs[-1] / "checkpoints")  # This run restarts from epoch 0.
    (directory / "metrics.json").unlink(missing_ok=True)
    cli("resume", directory)
    # Format 1 used another random stream for dropout.
    tolerance = 0.1 if adaptnet.load(directory).config.model.dropout else 1e-3
    assert adaptnet.load(directory).predict(rows).tolist() == pytest.approx(expected, rel=tolerance)

    cli("resume", runs[0], "trainer.epochs=5")
    assert read_metrics(runs[0])["epochs"] == 5
    assert [step for step, _ in read_curves(runs[0])["loss/train"]] == [1, 2, 3, 4, 5]


def test_newer_format_is_rejected(cli, stored_run):
    directory = stored_run[0]
    for file in directory.rglob("*.pt"):
        torch.save({**torch.load(file), "format": 99}, file)
    with pytest.raises(adaptnet.UserError, match="Upgrade adaptnet"):
        adaptnet.load(directory)
    for file in (*directory.glob("run.json"), *directory.glob("sweep.json")):
        file.write_text(json.dumps({**json.loads(file.read_text()), "format": 99}))
    assert "Upgrade adaptnet" in cli("resume", directory, status=1).err


def test_run_records_versions_device_and_data_fingerprint(cli, tmp_path):
    cli("train", "trainer.epochs=1", "trainer.device=cpu", "hydra.run.dir=run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert record["environment"]["torch"] == torch.__version__
    assert record["environment"]["adaptnet"] == adaptnet.__version__
    assert record["environment"]["device"] == "cpu"
    assert record["data_fingerprint"] == adaptnet.load("run").load_dataset().fingerprint


def test_migration_does_not_import_custom_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()")
    file = shutil.copytree(STORED / "format1/run", tmp_path / "run") / "checkpoints/best.pt"
    checkpoint = torch.load(file)
    torch.save(
        {**checkpoint, "config": checkpoint["config"].replace('"relu"', '"planted.f"')}, file
    )
    with pytest.raises(adaptnet.UserError, match="cannot name code"):
        adaptnet.load("run")
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize("name", ["objective", "hook"])
def test_format_2_run_with_custom_code_predicts_and_resumes(cli, tmp_path, name):
    """`objective` standardized targets under data.scaling=none. `hook` now runs eagerly."""
    source = STORED / "custom_code_format2"
    rows, expected = json.loads((source / "predictions.json").read_text())[name]
    directory = shutil.copytree(source / name, tmp_path / name)
    before = adaptnet.load(directory, trust=True)
    assert before.predict(rows).tolist() == pytest.approx(expected, rel=1e-5)
    history = before.history()

    cli("resume", directory, "trainer.epochs=5", "--trust")
    after = adaptnet.load(directory, trust=True)
    assert after.encoder.target_scale == before.encoder.target_scale != 1
    assert after.history()["loss/train"][:3].tolist() == history["loss/train"].tolist()
    assert after.metrics["epochs"] == 5 and ("eager_reason" in after.metrics) == (name == "hook")
    if name == "objective":
        assert after.history()["mse/val"][:3].tolist() == history["loss/val"].tolist()
    else:
        states = torch.load(directory / "checkpoints/last.pt")["own_optimizer"]["state"]
        assert [state["step"] for state in states.values()] == [5] * 4
