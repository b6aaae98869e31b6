"""Rewrites a job's TensorBoard log, for new hparams or for another x axis."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import metadata

from adaptnet.storage.files import write_atomically
from adaptnet.storage.tensorboard_events import (
    REWRITTEN_FILE_PREFIX,
    create_hparams_summary,
    encode_record,
    list_event_files,
    read_events,
)

_EPOCHS_SUFFIX, _STEPS_SUFFIX = "adaptnet", "steps.adaptnet"  # A file's name gives its x axis.


class LogAxis(NamedTuple):
    counts_steps: bool
    steps_per_epoch: int
    end: int  # the job's progress on this axis

    @property
    def file_suffix(self) -> str:
        return _STEPS_SUFFIX if self.counts_steps else _EPOCHS_SUFFIX

    def convert_events(self, path: Path) -> Iterator[Event]:
        """Yield the events of a file on this axis, except those after `end`."""
        is_source_steps, epoch_length = has_step_axis(path), self.steps_per_epoch
        for event in read_events(path):
            if is_source_steps and not self.counts_steps:
                event.step = -(-event.step // epoch_length)
            elif self.counts_steps and not is_source_steps:
                event.step *= epoch_length
                if 0 < event.step - self.end < epoch_length:  # The last epoch was partial.
                    event.step = self.end
            if event.step <= self.end:
                yield event


def has_step_axis(event_file: Path) -> bool:
    return event_file.name.endswith(_STEPS_SUFFIX)


def list_current_files(event_files: Sequence[Path]) -> list[Path]:
    """Omit empty files, and the sources that an interrupted rewrite has left beside its output."""
    rewritten = [file for file in event_files if file.name.startswith(REWRITTEN_FILE_PREFIX)]
    return rewritten[-1:] or [file for file in event_files if file.stat().st_size]


def read_discarded_histograms(
    log_directory: Path, resume_offset: int, axis: LogAxis
) -> list[Event]:
    """Return the histograms of a log that resuming at `resume_offset` replaces as a whole."""
    return [
        event
        for file in list_current_files(list_event_files(log_directory))
        if not resume_offset or file.name.startswith(REWRITTEN_FILE_PREFIX)
        for event in axis.convert_events(file)
        if event.summary.value and event.summary.value[0].HasField("histo")
    ]


def write_relabeled_log(
    log_directory: Path, event_files: Sequence[Path], hparams: Mapping[str, Any]
) -> Path:
    """Merge `event_files` into one file in `log_directory` with new `hparams`, and return it."""
    sources = list_current_files(event_files)
    events = (_replace_hparams(event, hparams) for file in sources for event in read_events(file))
    suffix = _STEPS_SUFFIX if any(map(has_step_axis, sources)) else _EPOCHS_SUFFIX
    return _write_log(log_directory, events, suffix)


def write_converted_log(event_files: Sequence[Path], axis: LogAxis) -> Path:
    """Merge `event_files` into one file on `axis` beside them, and return it."""
    sources = list_current_files(event_files)
    events = (event for file in sources for event in axis.convert_events(file))
    return _write_log(sources[0].parent, events, axis.file_suffix)


def _write_log(log_directory: Path, events: Iterable[Event], suffix: str) -> Path:
    log_directory.mkdir(exist_ok=True)
    path = log_directory / f"{REWRITTEN_FILE_PREFIX}.{suffix}"
    write_atomically(path, list(map(encode_record, events)))
    return path


def _replace_hparams(event: Event, hparams: Mapping[str, Any]) -> Event:
    if (values := event.summary.value) and values[0].tag == metadata.SESSION_START_INFO_TAG:
        content = values[0].metadata.plugin_data.content
        trial_id = metadata.parse_session_start_info_plugin_data(content).group_name
        event.summary.CopyFrom(create_hparams_summary(hparams, trial_id))
    return event
