"""The TensorBoard log of one setting: its mean curves, their bands, and its row in HParams."""

import functools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from adaptnet.storage.lock import remove_directory_if_empty
from adaptnet.storage.tensorboard_events import (
    EventFileWriter,
    create_hparams_summary,
    create_trial_id,
    list_event_files,
)

_EXTENSION = "mean"  # which no reader of a job's log matches
_BAND_STATISTICS = ("mean", "min", "max")
_SPLIT_SUFFIXES = ("/train", "/val", "/test")


class MeanCurves(NamedTuple):
    tags: list[str]
    positions: np.ndarray  # (points,) epochs or steps
    statistics: np.ndarray  # (3, tags, points): the mean, minimum and maximum over the jobs


def write_mean_run(
    log_directory: Path,
    hparams: Mapping[str, Any],
    curves: MeanCurves | None,
    scores: Mapping[str, float],
) -> None:
    """Replace the log in `log_directory`. `scores` are logged at the end of `curves`."""
    writer, end = EventFileWriter(log_directory, 0, 0, _EXTENSION), 0
    writer.add_summary(create_hparams_summary(hparams, create_trial_id(log_directory)))
    if curves:
        tags, positions, statistics = curves
        indices = [index for index, tag in enumerate(tags) if tag.endswith(_SPLIT_SUFFIXES)]
        writer.add_summary(_create_band_layout(tuple(tags[index] for index in indices)))
        # A band has its own copy of the mean. Its chart would warn of each job's run otherwise.
        band_tags = [_get_band_tag(tags[i], name) for name in _BAND_STATISTICS for i in indices]
        values = np.concatenate([statistics[0], *statistics[:, indices]]).T
        wall_times, end = np.full(len(positions), time.time()), int(positions[-1])
        writer.add_scalars([*tags, *band_tags], positions.tolist(), wall_times, values)
    writer.add_scalar_row(end, scores)
    writer.flush()


def delete_mean_run(log_directory: Path) -> None:
    if event_files := list_event_files(log_directory, _EXTENSION):
        for file in event_files:
            file.unlink()
        remove_directory_if_empty(log_directory)


def _get_band_tag(tag: str, statistic: str) -> str:
    return f"spread/{tag}/{statistic}"


@functools.lru_cache(maxsize=16)
def _create_band_layout(tags: tuple[str, ...]) -> Summary:
    """Describe a chart for each of `tags` in the Custom Scalars tab, which alone draws bands."""
    layout = layout_pb2.Layout()
    category = layout.category.add(title="Mean over seeds and folds, from lowest to highest job")
    for tag in tags:
        value, lower, upper = (_get_band_tag(tag, name) for name in _BAND_STATISTICS)
        category.chart.add(title=tag).margin.series.add(value=value, lower=lower, upper=upper)
    entry = Summary.Value(tag=metadata.CONFIG_SUMMARY_TAG)
    entry.metadata.plugin_data.plugin_name = metadata.PLUGIN_NAME
    entry.tensor.dtype = DT_STRING
    entry.tensor.string_val.append(layout.SerializeToString())
    return Summary(value=[entry])
