"""The limits of the Triton backend that do not depend on the device. It imports no Triton."""

from dataclasses import dataclass

from adaptnet.backends.spec.job_setup import has_custom_step_code
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.models.losses import get_default_loss

MAX_TRITON_OUTPUT_COUNT = 128  # An example's outputs share one tile.
_MAX_TRITON_WEIGHT_COUNT = 2**30  # Offsets within a member are 32-bit integers.


@dataclass(frozen=True)
class TritonRequirements:
    """The properties of a job that Triton's checks read. It holds none of the job's data."""

    dtype: str
    unsupported_reason: str | None  # on any device

    @classmethod
    def from_spec(cls, spec: TrainingSpec) -> "TritonRequirements":
        return cls(spec.config.trainer.dtype, _get_unsupported_reason(spec))


def _get_unsupported_reason(spec: TrainingSpec) -> str | None:
    model, optimizer = spec.config.model, spec.config.optimizer
    if has_custom_step_code(spec.config):
        return "it does not support a custom module, activation, loss, objective or optimizer"
    if not model.hidden_widths:
        return "it requires a hidden layer"
    if model.cosines or model.input_scale:
        return "it does not support model.cosines or model.input_scale"
    if model.norm or model.residual_layer_indices or model.freeze or model.init == "mup":
        return "it does not support model.norm, model.residual, model.freeze or model.init=mup"
    if optimizer.name == "muon" or optimizer.ema is not None:
        return "it does not support optimizer=muon or optimizer.ema"
    if spec.group_schedule and not spec.group_schedule.sets_only_rate:
        return "it does not support optimizer.groups, or a scheduler that cycles the momentum"
    if spec.task.head == "softmax" and spec.loss != get_default_loss("softmax"):
        return "it supports only cross-entropy for three or more classes"
    if spec.total_steps % spec.steps_per_epoch:
        return f"trainer.steps must be a multiple of the {spec.steps_per_epoch} steps in an epoch"
    if (output_count := spec.task.output_count) > MAX_TRITON_OUTPUT_COUNT:
        return f"it supports up to {MAX_TRITON_OUTPUT_COUNT} outputs, got {output_count}"
    if (size := spec.network.vector_size) > _MAX_TRITON_WEIGHT_COUNT:
        return f"it supports up to {_MAX_TRITON_WEIGHT_COUNT:,} weights, got {size:,}"
    return None
