"""Checks the event logs with TensorBoard's readers."""

import io
import shutil
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from training_helpers import read_events

from adaptnet.storage.tensorboard_events import EventFileWriter

JOB = ["train", "data.rows=50", "trainer.patience=null"]


def get_session_start(run_directory):
    (value,) = (
        value
        for event in read_events(run_directory)
        for value in event.summary.value
        if value.tag == metadata.SESSION_START_INFO_TAG
    )
    return metadata.parse_session_start_info_plugin_data(value.metadata.plugin_data.content)


def test_open_event_reader_follows_a_resumed_run(cli):
    cli(*JOB, "trainer.epochs=2", "hydra.run.dir=run")
    shutil.copy("run/checkpoints/last.pt", "epoch2.pt")
    reader = EventAccumulator("run", size_guidance={"tensors": 0})

    def read_steps():
        return [point.step for point in reader.Reload().Tensors("loss/train")]

    assert read_steps() == [1, 2]
    cli("resume", "run", "trainer.epochs=4")
    assert read_steps() == [1, 2, 3, 4]
    shutil.copy("epoch2.pt", "run/checkpoints/last.pt")  # as after a kill between checkpoints
    cli("resume", "run", "trainer.epochs=5")
    assert read_steps() == [1, 2, 3, 4, 5]


def test_hparams_have_unique_trial_ids_and_numeric_values(cli):
    for parent in "ab":
        swept = ["optimizer.clip_norm=null,0.5", "seed=0,1", f"hydra.sweep.dir={parent}/sweep"]
        cli(*JOB, "-m", "trainer.epochs=1", *swept)
    first, second, clipped = map(
        get_session_start, map(Path, ["a/sweep/0", "b/sweep/0", "a/sweep/2"])
    )
    assert first.group_name != second.group_name
    assert list(first.hparams) == ["seed"]
    assert clipped.hparams["optimizer.clip_norm"].number_value == 0.5


def test_scalar_events_equal_those_of_tensorboard(tmp_path):
    tags, steps = ["loss/train", "größe" * 30], [1, 127, 128, 16_383, 16_384, 3_000_000]
    values = np.array([[0, 1e300], [np.nan, -np.inf], *np.random.default_rng(0).random((4, 2))])
    wall_times = 1.8e9 + np.arange(6) / 3
    writer = EventFileWriter(tmp_path / "log", 0, 1)
    writer.add_scalars(tags, steps, wall_times, values)
    writer.flush()

    expected = io.BytesIO()
    for step, wall_time, row in zip(steps, wall_times, values.tolist(), strict=True):
        event = Event(wall_time=wall_time, step=step)
        for tag, value in zip(tags, row, strict=True):
            event.summary.value.add(tag=tag, simple_value=value)
        RecordWriter(expected).write(event.SerializeToString())
    (path,) = (tmp_path / "log").iterdir()
    assert path.read_bytes().endswith(expected.getvalue())
