"""Logs one member's config, hparams, scalar metrics and weight histograms to TensorBoard."""

import math
import time
from collections.abc import Container
from typing import Any

import numpy as np

from adaptnet.backends.state import compute_history_steps
from adaptnet.config import to_primitives
from adaptnet.config.keys import is_monitor_comparable
from adaptnet.storage.job import Job
from adaptnet.storage.tensorboard_events import EventFileWriter, create_trial_id, get_log_directory
from adaptnet.storage.tensorboard_rewriting import LogAxis, read_discarded_histograms
from adaptnet.training.member import Member

# HParams sorts its columns by tag, and "(" precedes digits and letters. An experiment summary could
# order them too, but TensorBoard would apply it to every sweep in its log directory.
_MONITOR_PREFIX = "(monitor)"
_HISTOGRAMS_PER_RUN = 25
_HISTOGRAM_SAMPLE_SIZE = 10_000
_SINGLE_RUN_HPARAMS = {
    "data": ["name"],
    "model": ["name", "width", "depth", "activation", "dropout"],
    "optimizer": ["name", "lr", "weight_decay"],
    "trainer": ["batch_size"],
}


def get_final_score_tag(split: str, name: str, curve_tags: Container[str]) -> str:
    """A tag that a curve also uses is put under `best/`."""
    return f"best/{split}_{name}" if (tag := f"{name}/{split}") in curve_tags else tag


class TensorBoardLogger:
    def __init__(self, job: Job, member: Member) -> None:
        """Start to record `member`, as restored from any checkpoint. This touches no file."""
        self.job, self.member = job, member
        self._restored_position = self._get_position()
        self._restored_row_count = len(member.state.history)
        self._logged_row_count = 0
        # Pairs of a history length and a wall time, between which the rows' times are interpolated.
        self._timeline = [self._restored_row_count, time.time()]
        if not job.swept_values:
            interval = math.ceil(member.spec.total_epochs / _HISTOGRAMS_PER_RUN)
            epochs = range(1, member.spec.total_epochs + 1, interval)
            member.watched_epochs |= set(map(member.spec.get_evaluation_epoch, epochs))

    def _get_position(self) -> int:
        """Return the member's progress on the log's x axis."""
        state = self.member.state
        return state.step_count if self.member.spec.counts_steps else state.epoch

    def open_log(self, resume_offset: int) -> None:
        """Open the log at `resume_offset`: the `log_size` of the restored checkpoint, or 0."""
        log_directory = get_log_directory(self.job.run_directory, self.job.label)
        spec, position = self.member.spec, self._restored_position
        axis = LogAxis(spec.counts_steps, spec.steps_per_epoch, position)
        histograms = (
            read_discarded_histograms(log_directory, resume_offset, axis) if position else []
        )
        self._writer = EventFileWriter(log_directory, resume_offset, position + 1, axis.file_suffix)
        if self._writer.byte_count:
            self._logged_row_count = self._restored_row_count
        else:  # The scalars are logged again from the history, which has no histograms.
            self._writer.add_events(histograms)

    def log_config(self, config_yaml: str) -> None:
        """Buffer the config and the hparams, unless the restored log has them."""
        if self._writer.byte_count:
            return
        trial_id = create_trial_id(self.job.run_directory)
        hparams = self.job.swept_values or self._get_single_run_hparams()
        self._writer.add_config_and_hparams(config_yaml, hparams, trial_id)

    def _get_single_run_hparams(self) -> dict[str, Any]:
        config = to_primitives(self.job.config)
        hparams: dict[str, Any] = {}
        for section, names in _SINGLE_RUN_HPARAMS.items():
            values = {name: config[section][name] for name in names}
            if target := config[section].get("_target_"):
                values = {"name": target, **config[section]["arguments"]}
            hparams |= {f"{section}.{name}": value for name, value in values.items()}
        return hparams

    def record_completed_epochs(self, start_time: float, end_time: float) -> None:
        """Buffer the new history rows, with wall times spaced evenly over the given interval."""
        member, state, timeline = self.member, self.member.state, self._timeline
        previous_count, row_count = timeline[-2], len(state.history_epochs)
        if row_count == previous_count:
            return
        if row_count > previous_count + 1:
            first_time = start_time + (end_time - start_time) / (row_count - previous_count)
            timeline += previous_count + 1, first_time
        timeline += row_count, end_time
        if state.epoch in member.watched_epochs and member.status != "diverged":
            self.encode_history()  # Steps must reach the file in order.
            self._writer.add_histograms(self._get_position(), self._sample_weights())

    def _sample_weights(self) -> dict[str, np.ndarray]:
        """Return samples by tag, taken on the device so that large layers are not copied."""
        member, samples, layer_count, layer_prefix = self.member, {}, 0, ""
        views = member.spec.network.get_named_views(member.state.evaluation_weights)
        for name, tensor in views.items():
            suffix = name.rpartition(".")[2]
            if member.spec.config.model._target_:
                tag = f"weights/{name}"
            elif suffix == "weight" and tensor.ndim == 2:
                layer_count, layer_prefix = layer_count + 1, name.removesuffix(suffix)
                tag, tensor = f"weights/layer{layer_count}", tensor.T
            elif name == f"{layer_prefix}bias":
                tag = f"biases/layer{layer_count}"
            else:
                continue
            # An odd stride avoids aliasing with a large layer's rows or columns.
            sample = tensor.flatten()[:: tensor.numel() // _HISTOGRAM_SAMPLE_SIZE | 1].cpu().numpy()
            if sample.size and np.isfinite(sample).all():
                samples[tag] = sample
        return samples

    def encode_history(self) -> int:
        """Buffer the events of the new history rows, and return the log's size with the buffer."""
        state, start = self.member.state, self._logged_row_count
        if positions := self._list_positions(start):
            self._logged_row_count = len(state.history)
            row_counts = np.arange(len(positions)) + (start + 1)
            times = np.interp(row_counts, self._timeline[::2], self._timeline[1::2])
            del self._timeline[:-2]
            columns = self.member.spec.history_columns
            self._writer.add_scalars(columns, positions, times, state.history.to_array(start))
        return self._writer.byte_count + self._writer.count_pending_bytes()

    def _list_positions(self, start: int) -> list[int]:
        """Return the x coordinate of each history row from `start` on."""
        spec, state = self.member.spec, self.member.state
        if not spec.counts_steps:
            return state.history_epochs[start:]
        partial_steps = state.partial_epoch_steps
        first_row = 0 if partial_steps else start  # Their rows are found among all.
        epochs = state.history_epochs[first_row:]
        steps = compute_history_steps(epochs, spec.steps_per_epoch, partial_steps)
        return steps[start - first_row :].tolist()

    def flush(self) -> None:
        self._writer.flush()

    def log_final_metrics(self) -> None:
        """Log the best model's metrics."""
        curve_tags, metrics = self.member.spec.history_columns, {}
        for split, scores in self.member.metrics.items():
            for name, value in scores.items():
                if value is not None:
                    metrics[get_final_score_tag(split, name, curve_tags)] = value
        split = "val" if self.member.spec.has_validation else "train"
        name = self._select_metric(scores := self.member.metrics.get(split, {}))
        if (value := scores.get(name)) is not None:
            metrics[f"{_MONITOR_PREFIX}/{split}_{name}"] = value
        self._writer.add_scalar_row(self._get_position(), metrics)

    def _select_metric(self, names: Container[str]) -> str:
        """Return the metric by which the job is compared with the others of its sweep."""
        monitor = self.member.ranking_monitor
        if monitor and is_monitor_comparable(monitor.metric, self.job.swept_values):
            return monitor.metric
        return next((name for name in ("rmse", "log_loss") if name in names), "loss")
