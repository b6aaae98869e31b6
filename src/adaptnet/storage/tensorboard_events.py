"""Writes TensorBoard event files, without a background thread or an open file handle."""

import bisect
import functools
import json
import math
import os
import re
import struct
import textwrap
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from adaptnet.storage.files import write_atomically

_EVENT_FILE_PREFIX = "events.out.tfevents"
# Of a log that was rewritten. It invalidates `log_size`, so resuming logs the history again.
REWRITTEN_FILE_PREFIX = f"{_EVENT_FILE_PREFIX}.relabelled"
# A TFRecord is a length and its checksum, then the data and its checksum.
_RECORD_HEADER_BYTES, _RECORD_FOOTER_BYTES = 12, 4
_BUFFER_BYTES = 2**13


def encode_record(event: Event) -> bytes:
    """Frame `event` as a TFRecord. TensorBoard's writer has slow, pure-Python checksums."""
    data = event.SerializeToString()
    return _encode_record_header(len(data)) + data + _compute_masked_crc(data)


@functools.lru_cache(maxsize=256)
def _encode_record_header(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + _compute_masked_crc(length)


def _compute_masked_crc(data: bytes) -> bytes:
    return struct.pack("<I", _mask_crc(google_crc32c.value(data)))


def _mask_crc(crc: Any) -> Any:
    """Apply TFRecord's mask to an integer, or to a uint32 array."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class _ScalarTemplate:
    """The record of an event with a scalar for each of `tags`, and a step of `step_size` bytes.

    Filling copies of it with NumPy is several times faster than serializing each event.
    """

    def __init__(self, tags: tuple[str, ...], step_size: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=0) for tag in tags]
        event = Event(wall_time=1, step=128 ** (step_size - 1), summary=Summary(value=values))
        self._record = np.frombuffer(encode_record(event), np.uint8)
        # An event's fields are in the order above, each after a key byte. A float ends each value.
        sizes = np.array([Summary(value=[value]).ByteSize() for value in values], int)
        ends = len(self._record) - _RECORD_FOOTER_BYTES - sizes.sum() + sizes.cumsum()
        self._value_indices = (ends[:, None] + np.arange(-4, 0)).ravel()
        self._time_bytes = slice(_RECORD_HEADER_BYTES + 1, _RECORD_HEADER_BYTES + 9)
        self._step_bytes = slice(self._time_bytes.stop + 1, self._time_bytes.stop + 1 + step_size)
        self._step_shifts = 7 * np.arange(step_size)
        self._continuation_bits = np.array([0x80] * (step_size - 1) + [0])

    def fill(self, steps: Sequence[int], wall_times: np.ndarray, values: np.ndarray) -> bytes:
        records = np.empty((len(steps), len(self._record)), np.uint8)
        records[:] = self._record
        records[:, self._time_bytes] = wall_times.astype("<f8")[:, None].view(np.uint8)
        digits = np.array(steps)[:, None] >> self._step_shifts & 0x7F
        records[:, self._step_bytes] = digits | self._continuation_bits
        with np.errstate(over="ignore"):
            records[:, self._value_indices] = values.astype("<f4", order="C").view(np.uint8)
        data = records[:, _RECORD_HEADER_BYTES:-_RECORD_FOOTER_BYTES]
        events = data.view(f"V{data.shape[1]}")[:, 0].tolist()
        crcs = _mask_crc(np.fromiter(map(google_crc32c.value, events), np.uint32, len(events)))
        records[:, -_RECORD_FOOTER_BYTES:] = crcs.astype("<u4")[:, None].view(np.uint8)
        return records.tobytes()


_create_scalar_template = functools.lru_cache(maxsize=256)(_ScalarTemplate)


def _encode_summary_record(summary: Summary, step: int) -> bytes:
    return encode_record(Event(wall_time=time.time(), step=step, summary=summary))


def _encode_file_header() -> bytes:
    return encode_record(Event(wall_time=time.time(), file_version="brain.Event:2"))


def read_events(path: Path) -> Iterator[Event]:
    """Yield the events of a file, except a truncated last one."""
    log, start = path.read_bytes(), 0
    while (data_start := start + _RECORD_HEADER_BYTES) <= len(log):
        data_end = data_start + struct.unpack_from("<Q", log, start)[0]
        if (start := data_end + _RECORD_FOOTER_BYTES) > len(log):
            return
        yield Event.FromString(log[data_start:data_end])


def list_event_files(log_directory: Path, extension: str = "adaptnet") -> list[Path]:
    return sorted(log_directory.glob(f"{_EVENT_FILE_PREFIX}.*.{extension}"))


def get_log_directory(run_directory: Path, label: str) -> Path:
    """Return a subdirectory named `label`, because TensorBoard names a run by its directory."""
    name = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", label)
    return run_directory / name.encode()[:200].decode(errors="ignore")


def create_trial_id(directory: Path) -> str:
    """TensorBoard merges runs with equal trial ids, such as a/sweep/0 and b/sweep/0."""
    checksum = zlib.crc32(os.fsencode(directory.absolute()))
    return f"{directory.parent.name}/{directory.name} ({checksum:08x})"


def create_hparams_summary(hparams: Mapping[str, Any], trial_id: str) -> Summary:
    """Omit None values, so that the other values of their hparam remain numeric."""
    values = {
        key: value if isinstance(value, int | float | str) else json.dumps(value)
        for key, value in hparams.items()
        if value is not None
    }
    return hparams_pb(values, trial_id=trial_id)


class EventFileWriter:
    """Writes a run's log, which has one event file for each start of the run.

    Each checkpoint stores `byte_count`, the total over all files, and resuming truncates the log
    to it. Files are never renamed or deleted, which would stop a running TensorBoard's updates.
    """

    def __init__(
        self, log_directory: Path, resume_offset: int, next_step: int, suffix: str = "adaptnet"
    ) -> None:
        """Truncate the log to `resume_offset` bytes, which contain the steps before `next_step`."""
        try:
            log_directory.mkdir()
            old_files = []
        except FileExistsError:
            for file in log_directory.glob(f"{REWRITTEN_FILE_PREFIX}.*"):
                file.unlink()
            old_files = list_event_files(log_directory, suffix.rpartition(".")[2])
        self._path = f"{log_directory}{os.sep}{_EVENT_FILE_PREFIX}.{time.time():.6f}.{suffix}"
        sizes = [file.stat().st_size for file in old_files]
        self.byte_count = remaining = resume_offset if resume_offset <= sum(sizes) else 0
        for file, size in zip(old_files, sizes, strict=True):
            os.truncate(file, min(size, remaining))
            remaining -= min(size, remaining)
        self._pending_records = [_encode_file_header()]
        if old_files:
            # TensorBoard ignores the first START. At the second, it purges the truncated steps.
            start = SessionLog(status=SessionLog.START)
            step = next_step if self.byte_count else 0
            event = Event(wall_time=time.time(), step=step, session_log=start)
            self._pending_records += [encode_record(event)] * 2

    def add_events(self, events: Iterable[Event]) -> None:
        self._pending_records += map(encode_record, events)

    def add_config_and_hparams(
        self, config_yaml: str, hparams: Mapping[str, Any], trial_id: str
    ) -> None:
        text = Summary.Value(tag="config")
        text.metadata.plugin_data.plugin_name = "text"
        text.tensor.dtype = DT_STRING
        text.tensor.string_val.append(textwrap.indent(config_yaml, "    ").encode())
        self.add_summary(Summary(value=[text]))
        self.add_summary(create_hparams_summary(hparams, trial_id))

    def add_summary(self, summary: Summary) -> None:
        self._pending_records.append(_encode_summary_record(summary, 0))

    def add_scalars(
        self, tags: Sequence[str], steps: Sequence[int], wall_times: np.ndarray, values: np.ndarray
    ) -> None:
        """Buffer an event for each of the ascending `steps`. `values` is (steps, tags)."""
        start = 0
        while start < len(steps):  # Records have equal sizes while their steps' varints do.
            step_size = max(1, math.ceil(steps[start].bit_length() / 7))
            rows = slice(start, bisect.bisect_left(steps, 128**step_size, start))
            template = _create_scalar_template(tuple(tags), step_size)
            self._pending_records.append(template.fill(steps[rows], wall_times[rows], values[rows]))
            start = rows.stop

    def add_scalar_row(self, step: int, values_by_tag: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for tag, value in values_by_tag.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._pending_records.append(encode_record(event))

    def add_histograms(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        summary = Summary()
        for tag, array in arrays.items():
            values = array.astype(np.float64)
            edges = np.linspace(values.min(), values.max(), 31)
            histogram = HistogramProto(
                min=edges[0],
                max=edges[-1],
                num=values.size,
                sum=values.sum(),
                sum_squares=np.square(values).sum(),
                bucket_limit=edges[1:].tolist(),
                bucket=np.histogram(values, edges)[0].tolist(),
            )
            summary.value.add(tag=tag, histo=histogram)
        self._pending_records.append(_encode_summary_record(summary, step))

    def count_pending_bytes(self) -> int:
        return sum(map(len, self._pending_records))

    def flush(self) -> None:
        if self._pending_records:
            with open(self._path, "ab", _BUFFER_BYTES) as file:  # noqa: PTH123
                self.byte_count += file.write(b"".join(self._pending_records))
            self._pending_records.clear()


def log_images(run_directory: Path, images: Mapping[str, bytes]) -> None:
    """Write PNG `images` by tag to a run's log, replacing those of any previous call."""
    labeled_logs = run_directory.glob(f"*=*/{_EVENT_FILE_PREFIX}.*.adaptnet")
    directory = next((log.parent for log in labeled_logs), run_directory)
    log = _encode_file_header()
    for tag, png in images.items():
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        log += _encode_summary_record(Summary(value=[Summary.Value(tag=tag, image=image)]), 0)
    for old_file in list_event_files(directory, "figures"):
        old_file.unlink()
    write_atomically(directory / f"{_EVENT_FILE_PREFIX}.{time.time():.6f}.figures", log)
