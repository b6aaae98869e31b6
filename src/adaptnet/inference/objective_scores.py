"""Computes `trainer.objective` on new rows, as validation does."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from adaptnet.backends.batch_loss import BatchLoss, autocast
from adaptnet.backends.criterion import Criterion
from adaptnet.backends.random_stream import RandomStream
from adaptnet.config import Config
from adaptnet.data.raw_tensors import validate_integer_magnitude
from adaptnet.data.source import RawRows, iterate_blocks
from adaptnet.models.losses import get_default_loss
from adaptnet.models.randomness import seed_global_generators
from adaptnet.models.tasks import Task


def compute_objective_terms(
    network: nn.Module,
    transform: Callable[[Tensor], Tensor] | None,
    config: Config,
    task: Task,
    rows: RawRows,
    max_width: int,
) -> dict[str, float | None]:
    """Return the mean of the loss and of each named term, or None if it is not finite.

    Args:
        rows: The result of `Encoder.read_values`, with unscaled targets or class indices.
    """
    encoder, totals = task.encoder, defaultdict[str, float](float)
    validate_integer_magnitude(rows.x, encoder.input_format, config.precision, "x")
    validate_integer_magnitude(rows.y, encoder.target_format, config.precision, "y")
    criterion = Criterion(get_default_loss(task.head), config, encoder)
    batch_loss, y = BatchLoss(network, criterion), _encode_targets(task, rows, criterion.dtype)
    with seed_global_generators(config.seed), torch.enable_grad():
        for block in iterate_blocks(len(rows), max_width):
            x = torch.tensor(encoder.encode(rows.x[block]), dtype=criterion.dtype)
            x = transform(x) if transform else x
            with (
                autocast(config.trainer.dtype, x.device),
                RandomStream.for_evaluation(torch.arange(block.start, block.stop)),
            ):
                terms = batch_loss.compute_terms(x, y[block].clone(), None)
            for name, term in terms.items():
                totals[name] += term.item() * len(x)
    return {name: x / len(rows) if np.isfinite(x) else None for name, x in totals.items()}


def _encode_targets(task: Task, rows: RawRows, dtype: torch.dtype) -> Tensor:
    encoder = task.encoder
    if not encoder.has_targets:
        return torch.zeros(len(rows), 1, dtype=dtype)
    if task.head == "softmax":
        return torch.tensor(rows.y[:, 0]).long()
    y = (rows.y - encoder.target_center) / encoder.target_scale if task.is_regression else rows.y
    return torch.tensor(y, dtype=dtype)
