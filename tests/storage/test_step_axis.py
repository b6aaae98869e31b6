"""The `step` of each evaluation, in `history`, in `curves` and on TensorBoard's x axis."""

import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from training_helpers import read_curves, read_events, read_metrics

import adaptnet
from adaptnet.backends.spec.training_spec import TrainingSpec

STORED = Path(__file__).parents[1] / "stored"
# 70 training rows make 7 steps in an epoch.
JOB = ["train", "data.rows=100", "model.width=4", "trainer.batch_size=10", "trainer.patience=null"]


def read_positions(directory):
    return [step for step, _ in read_curves(Path(directory))["loss/train"]]


def read_histogram_positions(directory):
    events = read_events(Path(directory))
    return [e.step for e in events if any(value.HasField("histo") for value in e.summary.value)]


@pytest.fixture
def train_as_format2(cli, monkeypatch, tmp_path):
    """Train with a log that counts epochs, and checkpoints without the length of an epoch."""

    def train(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(TrainingSpec, "counts_steps", False)
            cli(*JOB, *arguments)
        for path in tmp_path.rglob("last.pt"):
            checkpoint = torch.load(path)
            for key in ("steps_per_epoch", "partial_epoch_steps", "counts_steps"):
                del checkpoint[key]
            torch.save(checkpoint, path)

    return train


def test_steps_stay_exact_when_a_budget_ends_within_an_epoch_and_is_extended(cli):
    cli(*JOB, "trainer.steps=16", "hydra.run.dir=run")
    cli("resume", "run", "trainer.steps=18")
    cli("resume", "run", "trainer.steps=30")
    history, expected = adaptnet.load("run").history(), [7, 14, 16, 18, 21, 28, 30]
    assert history["epoch"].tolist() == [1, 2, 3, 3, 3, 4, 5]
    assert history["step"].tolist() == read_positions("run") == expected


def test_open_reader_follows_a_run_that_changes_its_axis(cli):
    cli(*JOB, "trainer.epochs=2", "hydra.run.dir=run")
    reader = EventAccumulator("run", size_guidance={"tensors": 0})

    def assert_positions(expected):
        assert [point.step for point in reader.Reload().Tensors("loss/train")] == expected
        assert read_positions("run") == read_histogram_positions("run") == expected

    assert_positions([1, 2])
    cli("resume", "run", "trainer.steps=21")
    assert_positions([7, 14, 21])
    cli("resume", "run", "trainer.steps=null", "trainer.epochs=4")
    assert_positions([1, 2, 3, 4])


def test_earlier_run_gets_steps_and_resumes_on_one_axis(cli, train_as_format2):
    train_as_format2("trainer.steps=15", "hydra.run.dir=run")  # An epoch could have 5 to 7 steps.
    assert read_positions("run") == [1, 2, 3]
    assert adaptnet.load("run").history()["step"].tolist() == [7, 14, 15]
    cli("resume", "run", "trainer.steps=28")
    assert read_positions("run") == read_histogram_positions("run") == [7, 14, 15, 21, 28]


def test_jobs_added_to_an_earlier_sweep_share_its_axis(cli, train_as_format2):
    train_as_format2("-m", "trainer.steps=15", "seed=0,1", "hydra.sweep.dir=sweep")
    cli("resume", "sweep", "seed=2")
    for name in ("0", "1", "2", "mean"):
        assert read_positions(f"sweep/{name}") == [7, 14, 15]
    assert adaptnet.load("sweep").sweep.curves()["step"].tolist() == 3 * [7, 14, 15]


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_stored_sweep_has_a_step_column(version, tmp_path):
    directory = shutil.copytree(STORED / version / "sweep", tmp_path / "sweep")
    metrics = read_metrics(directory / "0")
    curves = adaptnet.load(directory).sweep.curves().query("job == 0")
    assert (curves["step"] == curves["epoch"] * metrics["steps"] / metrics["epochs"]).all()
    (directory / "0/metrics.json").unlink()
    assert adaptnet.load(directory / "0").history()["step"].tolist() == curves["step"].tolist()
