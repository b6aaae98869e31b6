import numpy as np
import pytest
from tensorboard.plugins.hparams import metadata
from training_helpers import TINY, assert_same_run, read_curves, read_events, read_results

import adaptnet
from adaptnet.backends import devices
from adaptnet.sweeps import resume

SWEEP = ["train", "-m", *TINY]


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 1)


def index_run_directories(directory, *keys):
    rows = read_results(directory)
    directories = {tuple(row[key] for key in keys): directory / row["folder"] for row in rows}
    assert len(directories) == len(rows)
    return directories


def assert_same_sweep(grown, reference, *keys):
    actual, expected = index_run_directories(grown, *keys), index_run_directories(reference, *keys)
    assert actual.keys() == expected.keys()
    for values, directory in actual.items():
        assert_same_run(directory, expected[values])


def read_hparam_names(directory):
    (content,) = [
        value.metadata.plugin_data.content
        for event in read_events(directory)
        for value in event.summary.value
        if value.tag == metadata.SESSION_START_INFO_TAG
    ]
    return set(metadata.parse_session_start_info_plugin_data(content).hparams)


def test_extended_sweep_matches_a_full_sweep_without_retraining(cli, tmp_path):
    fixed = ["data.folds=2", "data.split_seed=${seed}"]
    values = ["seed=range(2)", "optimizer=adamw,sgd", "model.activation=relu,tanh"]
    cli(*SWEEP, *fixed, *values, "hydra.sweep.dir=whole")
    cli(*SWEEP, *fixed, "model.activation=relu,tanh", "hydra.sweep.dir=grown")
    modification_times = {file: file.stat().st_mtime_ns for file in tmp_path.glob("grown/**/*.pt")}
    assert "Training 12 jobs" in cli("resume", "grown", *values).out
    assert modification_times == {file: file.stat().st_mtime_ns for file in modification_times}
    keys = ("seed", "optimizer", "model.activation", "data.fold")
    assert_same_sweep(tmp_path / "grown", tmp_path / "whole", *keys)
    for directory in index_run_directories(tmp_path / "grown", *keys).values():
        assert read_hparam_names(directory) == set(keys)
    assert (tmp_path / "grown/0/fold1/activation=relu,seed=0,optimizer=adamw,fold=1").is_dir()
    assert "Training" not in cli("resume", "grown", *values).out


def test_interrupted_extension_resumes(cli, tmp_path, monkeypatch):
    cli(*SWEEP, "seed=0,1", "optimizer.lr=0.01,0.1", "trainer.epochs=6", "hydra.sweep.dir=whole")
    cli(*SWEEP, "seed=0,1", "hydra.sweep.dir=grown")

    def raise_interrupt(job):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(resume, "relabel_job", raise_interrupt)
        cli("resume", "grown", "optimizer.lr=1e-2,0.1", status=130)
    cli("resume", "grown")
    assert read_hparam_names(tmp_path / "grown/0") == {"seed", "optimizer.lr"}
    assert len(read_curves(tmp_path / "grown/0")["loss/val"]) == 4
    cli("resume", "grown", "trainer.epochs=6")
    assert_same_sweep(tmp_path / "grown", tmp_path / "whole", "seed", "optimizer.lr")


def test_random_sample_grows_by_seeds_and_samples(cli, tmp_path):
    space = ["optimizer.lr=tag(log,interval(1e-3,1e-1))", "model.activation=relu,tanh"]
    cli(*SWEEP, *space, "hydra.sweeper.samples=4", "seed=0,1", "hydra.sweep.dir=whole")
    cli(*SWEEP, *space, "hydra.sweeper.samples=2", "hydra.sweep.dir=grown")
    cli("resume", "grown", "seed=1")
    cli("resume", "grown", "hydra.sweeper.samples=4", "model.activation=relu,tanh")
    keys = ("seed", "optimizer.lr", "model.activation")
    assert_same_sweep(tmp_path / "grown", tmp_path / "whole", *keys)


def test_zipped_keys_grow_together_and_invalid_extension_changes_nothing(cli, tmp_path):
    zipped = ["model.width=2,3", "optimizer.lr=0.1,0.2", "hydra.sweep.dir=sweep"]
    cli(*SWEEP, *zipped, "hydra.sweeper.zip=[model.width,optimizer.lr]")
    stored = (tmp_path / "sweep/sweep.json").read_bytes()
    expected_errors = {
        "model.width=4,5": "as many for optimizer.lr",
        "seed=-1,2": "seed must be at least 0",
        "model.dropot=0,0.1": "model.dropout",
        "optimizer.momentum=0.5,0.9": "would have no effect",
        "model.dropout=interval(0,1)": "List values",
        "hydra.sweeper.samples=9": "was sampled",
        "model.dropout=0.1": "cannot change",
    }
    for argument, message in expected_errors.items():
        assert message in cli("resume", "sweep", argument, status=1).err
    assert "pass the sweep's directory" in cli("resume", "sweep/0", "seed=0,1", status=1).err
    assert (tmp_path / "sweep/sweep.json").read_bytes() == stored
    cli("resume", "sweep", "model.width=4", "optimizer.lr=0.3")
    pairs = list(index_run_directories(tmp_path / "sweep", "model.width", "optimizer.lr"))
    assert pairs == [("2", "0.1"), ("3", "0.2"), ("4", "0.3")]


def test_new_jobs_ignore_later_config_file_changes(cli, tmp_path):
    file = tmp_path / "conf/model/mine.yaml"
    file.parent.mkdir(parents=True)
    file.write_text("depth: 1\nactivation: tanh\n")
    cli(*SWEEP, "model=mine", "seed=0,1", "hydra.sweep.dir=sweep", "--config-dir", "conf")
    file.write_text("depth: 1\nactivation: gelu\n")
    cli("resume", "sweep", "seed=2")
    assert adaptnet.load("sweep/2").config.model.activation == "tanh"


def test_in_memory_sweep_grows_only_on_the_same_data(tmp_path):
    x = np.linspace(0, 1, 60)[:, None]
    y, quiet = np.sin(6 * x[:, 0]), {"verbose": False}
    adaptnet.train(x, y, overrides=TINY[1:], sweep={"seed": [0]}, folder=tmp_path, **quiet)
    with pytest.raises(adaptnet.UserError, match="has changed"):
        adaptnet.resume(tmp_path, {"seed": range(3)}, x=x, y=-y, **quiet)
    grown = adaptnet.resume(tmp_path, sweep={"seed": range(3)}, x=x, y=y, **quiet)
    assert [row["seed"] for row in grown.sweep.finished_rows] == [0, 1, 2]


def test_job_config_matches_its_swept_values(cli, tmp_path):
    cli(*SWEEP, "seed=0,1", "hydra.sweep.dir=sweep")
    cli("resume", "sweep", "model=shallow,mlp", "optimizer.lr=0.01,0.1")  # mlp has its own rate.
    directories = index_run_directories(tmp_path / "sweep", "model", "optimizer.lr", "seed")
    for (name, rate, _), directory in directories.items():
        config = adaptnet.load(directory).config
        assert (config.model.name, config.optimizer.lr) == (name, float(rate))
