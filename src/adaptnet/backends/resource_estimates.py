"""A job's memory and arithmetic, estimated before anything is allocated."""

from collections.abc import Hashable
from dataclasses import dataclass

from adaptnet.backends.spec.training_spec import TrainingSpec

# Elementwise work, as the matmul work that takes as long.
_UPDATE_FLOPS_PER_WEIGHT, _FLOPS_PER_ACTIVATION = 40, 20
_MUON_FLOPS_PER_WEIGHT_AND_UNIT = 25

# The native backend takes a large batch in chunks, and keeps the weights of a call's epochs.
MAX_TRAINING_CHUNK_SIZE, WEIGHT_HISTORY_BYTES = 320, 2**21
SCORING_CHUNK_SIZE = 192  # rows: whole tiles for every vector width

# Batched scoring.
CHUNK_ROWS = {"cpu": 256, "cuda": 2048}  # a forward pass that stays in the cache, or fills a GPU
MAX_BUFFERED_OUTPUTS = 2**15  # for each member

_CUSTOM_MOMENT_COUNT = 2  # assumed for each weight of a custom optimizer
_ORDER_BYTES_PER_ROW = 16  # a member's row order, and this epoch's permutation of it
_HISTORY_BYTES_PER_EVALUATION = 300
_METRICS_BYTES_PER_OUTPUT = 100  # the float64 terms of each metric


def _estimate_training_chunk_size(spec: TrainingSpec) -> int:
    """Return the most rows in one pass of the native backend."""
    if spec.config.model.norm == "batch" or spec.config.model._target_ or spec.criterion.objective:
        return spec.batch_size
    return min(spec.batch_size, MAX_TRAINING_CHUNK_SIZE)


def estimate_step_flops(spec: TrainingSpec) -> int:
    """Estimate one step's work, with elementwise operations as their equivalent in matmuls."""
    network = spec.network
    flops_per_weight = 6 * spec.batch_size + _UPDATE_FLOPS_PER_WEIGHT  # 1 forward, 2 backward
    if spec.config.optimizer.name == "muon":
        flops_per_weight += _MUON_FLOPS_PER_WEIGHT_AND_UNIT * max(network.widths[1:])
    activation_count = sum(network.widths) * spec.batch_size
    return flops_per_weight * network.vector_size + _FLOPS_PER_ACTIVATION * activation_count


@dataclass(frozen=True)
class ResourceEstimate:
    """It refers to none of the job's data, so a plan can hold one for every job."""

    weight_bytes: int
    step_bytes: int  # touched by every step, so best kept in the cache
    batched_bytes: dict[str, int]  # in a batched pack, without the data, by device type
    state_bytes: int  # while it waits for its turn on the native backend
    workspace_bytes: int  # on the native backend, shared by a pack's members
    data_key: Hashable  # equal for jobs that share their rows
    data_bytes: int
    is_expanded: bool  # whether the rows pass through a basis or bins
    step_flops: int
    dtype: str  # of the matmuls
    max_matmul_flops: int  # of one product
    epoch_count: int
    evaluation_count: int
    step_count: int
    widths: tuple[int, ...]  # of the inputs, the hidden layers and the outputs
    batch_size: int
    is_graph_capturable: bool  # whether a GPU can replay its steps without Python

    @classmethod
    def from_spec(cls, spec: TrainingSpec) -> "ResourceEstimate":
        config, dataset, batch_size = spec.config, spec.dataset, spec.batch_size
        item_bytes, output_count = dataset.dtype.itemsize, dataset.encoder.output_count
        weight_bytes = spec.network.vector_size * item_bytes
        row_bytes = 2 * sum(spec.network.widths) * item_bytes  # activations and their gradients
        moment_count = _CUSTOM_MOMENT_COUNT if config.optimizer._target_ else spec.moment_count
        moment_bytes = (moment_count + (config.optimizer.ema is not None)) * weight_bytes
        order_bytes = _ORDER_BYTES_PER_ROW * spec.rows_per_epoch

        step_bytes = 3 * weight_bytes + moment_bytes + row_bytes * batch_size
        state_bytes = (2 + len(spec.snapshot_epochs)) * weight_bytes + moment_bytes
        state_bytes += _HISTORY_BYTES_PER_EVALUATION * spec.evaluation_count
        # Also a copy for packing or saving, and the short batch.
        pack_bytes = step_bytes + state_bytes + order_bytes + weight_bytes
        pack_bytes += row_bytes * (spec.rows_per_epoch % batch_size)
        batched_bytes = {"cpu": pack_bytes, "cuda": pack_bytes + weight_bytes + moment_bytes}
        for device_type, chunk_size in CHUNK_ROWS.items():
            max_output_count = max(MAX_BUFFERED_OUTPUTS, chunk_size * output_count)
            scored_count = min(spec.rows_per_epoch * output_count, max_output_count)
            metrics_bytes = _METRICS_BYTES_PER_OUTPUT * scored_count
            batched_bytes[device_type] += row_bytes * chunk_size + metrics_bytes

        # The padded layout of the state and the gradient, and the copies made while saving.
        workspace_bytes = 6 * weight_bytes + 3 * moment_bytes + WEIGHT_HISTORY_BYTES + order_bytes
        workspace_bytes += row_bytes * max(_estimate_training_chunk_size(spec), SCORING_CHUNK_SIZE)
        return cls(
            weight_bytes=weight_bytes,
            step_bytes=step_bytes,
            batched_bytes=batched_bytes,
            state_bytes=state_bytes,
            workspace_bytes=workspace_bytes,
            data_key=config.data,
            data_bytes=dataset.expanded_bytes,
            is_expanded=dataset.transform is not None,
            step_flops=estimate_step_flops(spec),
            dtype=config.trainer.dtype,
            max_matmul_flops=2 * batch_size * spec.network.max_layer_size,
            epoch_count=spec.total_epochs,
            evaluation_count=spec.evaluation_count,
            step_count=spec.total_steps,
            widths=(dataset.input_count, *config.model.hidden_widths, output_count),
            batch_size=batch_size,
            is_graph_capturable=not (spec.eager_reason or config.optimizer._target_),
        )
