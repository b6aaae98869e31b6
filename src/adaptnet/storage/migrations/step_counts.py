"""Recovers the length of an epoch, for a `last.pt` that was saved without `steps_per_epoch`."""

import math
from collections.abc import Callable
from contextlib import suppress

from adaptnet.config import Config
from adaptnet.data import Dataset
from adaptnet.data_warnings import suppress_data_warnings
from adaptnet.errors import UserError
from adaptnet.storage.files import Record
from adaptnet.storage.migrations.checkpoints import add_step_counts

_row_counts: dict[int, int] = {}  # by a hash of the data, which the jobs of a sweep share


def infer_step_counts(
    checkpoint: Record, config: Config, metrics: Record, load_dataset: Callable[[], Dataset]
) -> Record:
    """Return `checkpoint` with the fields of `add_step_counts`, unless nothing implies them.

    The data is read only if the totals of steps and epochs allow several epoch lengths. If it is
    missing then, the length is the middle one of those.
    """
    if "members" in checkpoint or not (epoch_count := checkpoint["epoch"]):
        return checkpoint  # A tune's totals are those of its whole search.
    step_count = checkpoint.get("steps")
    if step_count is None and metrics.get("epochs") == epoch_count:  # format 1
        step_count = metrics["steps"]
    lengths = range(0)
    if step_count:
        min_length = max_length = math.ceil(step_count / epoch_count)
        if step_count == config.trainer.steps and epoch_count > 1:  # The last may be partial.
            max_length = (step_count - 1) // (epoch_count - 1)
        lengths = range(min_length, max_length + 1)
    length = lengths[len(lengths) // 2] if lengths else None
    if len(lengths) != 1:
        with suppress(UserError, OSError), suppress_data_warnings():
            if (key := hash((checkpoint["encoder"], repr(config.data)))) not in _row_counts:
                _row_counts[key] = len(load_dataset().train)
            length = math.ceil(_row_counts[key] / (config.trainer.batch_size or _row_counts[key]))
            if lengths:  # A fold may repeat a row.
                length = min(max(length, lengths[0]), lengths[-1])
    return add_step_counts(checkpoint, length) if length else checkpoint
