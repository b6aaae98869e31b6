"""Finds out whether a module's output estimates the targets, or only its objective can score it."""

from typing import Any

import torch
from torch import Tensor

from adaptnet.backends.criterion import Criterion
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.backends.spec.job_setup import get_module_network
from adaptnet.config import Config
from adaptnet.errors import UserError
from adaptnet.models.losses import get_default_loss
from adaptnet.models.randomness import seed_global_generators
from adaptnet.models.raw_tensors import flatten_output
from adaptnet.models.state.roots import locate_model_code
from adaptnet.models.state.tracker import StateTracker

_ROW_COUNT = 7  # distinct from common widths


def adapt_dataset_to_module(config: Config, dataset: EncodedDataset) -> EncodedDataset:
    """Return `dataset`, or the variant whose encoder describes the module's output."""
    encoder, objective = dataset.encoder, config.trainer.objective
    if not encoder.has_predictions:
        return dataset
    row_format = encoder.target_format
    is_index = row_format and row_format.dtype and encoder.task == "regression"
    has_free_targets = not encoder.has_targets or (is_index and config.data.task == "auto")
    if has_free_targets and not objective:
        raise UserError(
            "The raw targets are integers, but not one class index for each row. Set "
            "trainer.objective, or data.task=regression."
            if encoder.has_targets
            else "The data has no array named y. Give the targets, or set trainer.objective."
        )
    if has_free_targets:
        return dataset.get_output_variant(has_predictions=False)
    if not config.model._target_ or not (objective or row_format):
        return dataset
    key = ("output width", repr(config.model))
    width = dataset.get_cached(key, lambda: _measure_output_width(config, dataset))
    if width == encoder.output_count:
        return dataset
    if row_format and encoder.classes and width and width >= len(encoder.classes):
        shares = encoder.class_shares + (0.0,) * (width - len(encoder.classes))
        return dataset.get_output_variant(
            classes=tuple(range(width)), class_shares=shares, has_logit_per_class=True
        )
    return dataset.get_output_variant(has_predictions=False) if objective else dataset


def _measure_output_width(config: Config, dataset: EncodedDataset) -> int | None:
    """Return None unless the module maps a batch of inputs to a matrix with as many rows."""
    examples, network = dataset.splits["train"], get_module_network(config, dataset)
    criterion = Criterion(get_default_loss(dataset.task.head), config, dataset.encoder)
    x = criterion.restore_inputs(examples.get_inputs(torch.arange(_ROW_COUNT) % len(examples)))
    with seed_global_generators(0), StateTracker(locate_model_code(config.model)).preserve():
        module = network.create_template_module(0)
        try:
            with torch.enable_grad():
                output: Any = flatten_output(module.eval()(x), _ROW_COUNT, dataset.encoder)
        except Exception:  # Its objective may call it in another way. If not, the probe reports it.
            return None
    is_matrix = isinstance(output, Tensor) and output.ndim == 2 and len(output) == _ROW_COUNT
    return output.shape[1] if is_matrix else None
