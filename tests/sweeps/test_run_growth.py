"""A single run that grows into a sweep, against a sweep that was started as one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from training_helpers import TINY, assert_same_run, read_results

import adaptnet
from adaptnet.storage import run_relocation
from adaptnet.storage.sweep_manifest import Sweep

STORED = Path(__file__).parents[1] / "stored"


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_grown_run_equals_a_sweep_and_is_not_retrained(cli):
    cli("train", *TINY, "seed=1", "hydra.run.dir=run")
    Path("run/notes.txt").write_text("mine")
    before = read_files("run")
    cli("resume", "run", "seed=range(3)")
    cli("train", "-m", *TINY, "seed=1,0,2", "hydra.sweep.dir=sweep")
    assert read_results(Path("run")) == read_results(Path("sweep"))
    assert_same_run(Path("run/2"), Path("sweep/2"))
    after = read_files("run")
    for name in ("checkpoints/best.pt", "checkpoints/last.pt", "metrics.json"):
        assert after[f"0/{name}"] == before[name]
    names = {path.name for path in Path("run").iterdir()} - {".lock"}
    assert names == {"0", "1", "2", "mean", "notes.txt", "results.csv", "sweep.json"}


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_stored_run_grows(version, tmp_path):
    directory = shutil.copytree(STORED / version / "run", tmp_path / "run")
    rows, expected = json.loads((STORED / version / "predictions.json").read_text())["run"]
    assert len(adaptnet.resume(directory, sweep={"seed": [7]}, verbose=False).sweep.rows) == 2
    old, new = (adaptnet.load(directory / name) for name in "01")
    assert old.predict(rows).tolist() == pytest.approx(expected, rel=1e-5)
    assert (new.config.seed, new.config.data, new.config.model) == (
        7,
        old.config.data,
        old.config.model,
    )
    np.testing.assert_allclose(new.encoder.center, old.encoder.center)


@pytest.mark.parametrize("is_committed", [False, True])
def test_move_survives_a_kill(cli, monkeypatch, is_committed):
    cli("train", *TINY, "hydra.run.dir=run")
    weights, save_manifest = Path("run/checkpoints/best.pt").read_bytes(), Sweep.save_manifest

    def copy_directory_as_if_killed(sweep):
        if is_committed:
            save_manifest(sweep)
        shutil.copytree("run", "killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "save_manifest", copy_directory_as_if_killed)
        with pytest.raises(KeyboardInterrupt):
            adaptnet.resume("run", sweep={"seed": range(2)})
    for directory in map(Path, ["run", "killed"]):
        assert adaptnet.load(directory).metrics["status"] == "finished"
        cli("resume", directory, *([] if is_committed else ["seed=0,1"]))
        assert [row["status"] for row in read_results(directory)] == 2 * ["finished"]
        assert (
            directory / run_relocation.FIRST_JOB_NAME / "checkpoints/best.pt"
        ).read_bytes() == weights
        assert not (directory / "checkpoints").exists()


def test_rejected_or_empty_growth_leaves_the_run_unchanged(cli):
    cli("train", *TINY, "hydra.run.dir=run")
    before = read_files("run")
    assert "trainer.monitor" in cli("resume", "run", "trainer.monitor=mae,x", status=1).err
    cli("resume", "run", "seed=range(1)")
    assert read_files("run") == before
    Path("run/0").mkdir()
    assert "would be overwritten" in cli("resume", "run", "seed=0,1", status=1).err


@pytest.mark.parametrize("has_command", [True, False])
def test_new_jobs_keep_the_settings_of_user_config_files(cli, has_command):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\nmodel: {activation: tanh}\ndata:\n  split_seed: ${seed}\nnote: hello"
    )
    cli("train", "--config-dir", "conf", "experiment=mine", *TINY, "hydra.run.dir=run")
    if not has_command:  # as in formats 1 and 2
        record = json.loads(Path("run/run.json").read_text())
        del record["command"]
        Path("run/run.json").write_text(json.dumps(record))
    cli("resume", "run", "seed=0,1")
    cli("resume", "run", "seed=2")
    settings = json.loads(Path("run/2/run.json").read_text())["settings"]
    assert (settings["model"]["activation"], settings["note"]) == ("tanh", "hello")
    assert settings["data"]["split_seed"] == (2 if has_command else 0)
