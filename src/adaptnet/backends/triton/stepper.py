"""The `triton` backend: one launch trains every member of a pack for an epoch."""

import math
from typing import Any, cast

import numpy as np
import torch
import triton
from torch import Tensor

from adaptnet.backends import dropout
from adaptnet.backends.batched.stepper import EvaluationRows, PackBuffers, PackStepper, Predictor
from adaptnet.backends.lowered_functions import lower_activation, lower_loss, lower_update
from adaptnet.backends.process_group import ProcessGroup
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.triton import kernels
from adaptnet.backends.triton.codegen import is_interpreter_enabled, to_triton_function
from adaptnet.backends.triton.kernels import ForwardConfig, StepConfig, TileSizes
from adaptnet.backends.triton.requirements import MAX_TRITON_OUTPUT_COUNT
from adaptnet.errors import UserError
from adaptnet.models.layers import Dense
from adaptnet.models.mlp import MLP
from adaptnet.optim.optimizers import OPTIMIZERS
from adaptnet.optim.torch_optimizers import resolve_update_rule

# The largest tiles that leave a program of four warps with registers to spare.
_MAX_TILE_ROWS, _MAX_TILE_UNITS, _UPDATE_BLOCK_SIZE = 64, 32, 1024
_MAX_TILE_OUTPUTS = 2048  # rows times outputs, which the loss holds all at once
# "tf32x3" splits each operand in two, and reaches float32's accuracy with three TF32 products.
_PRECISIONS = {torch.float32: "tf32x3", torch.bfloat16: "bfloat16", torch.float64: "ieee"}
# With no limit on registers, the assembler picks a low one for small tiles, and spills.
_LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 1, "maxnreg": 255, "enable_fp_fusion": True}
_VECTOR_WIDTH = 4  # elements in one load
_MIN_DOT_SIZE = 16  # `tl.dot` takes no shorter side.
_FULL_OCCUPANCY_PROGRAMS = 512


class TritonStepper(PackStepper):
    skips_inactive_members = True
    launch_options = _LAUNCH_OPTIONS

    def __init__(
        self, buffers: PackBuffers, process_group: ProcessGroup, use_cuda_graphs: bool
    ) -> None:
        specs, weights, batches = buffers.specs, buffers.weights, buffers.batches
        first, configs = specs[0], [spec.config.optimizer for spec in specs]
        optimizer = OPTIMIZERS[first.config.optimizer.name]
        hyperparameters = [
            (*optimizer.get_hyperparameters(c), c.clip_norm or math.inf) for c in configs
        ]
        forward = _build_forward_config(first, is_training=True, has_dropout=batches.has_dropout)
        loss = lower_loss(first)
        step = StepConfig(
            loss=to_triton_function(loss) if loss else None,
            update=to_triton_function(lower_update(resolve_update_rule(first.config.optimizer))),
            moment_count=len(optimizer.moment_names),
            hyperparameter_count=len(hyperparameters[0]) - 1,
            has_row_weights=batches.row_weights is not None,
            should_clip=any(config.clip_norm for config in configs),
        )
        self._scores = weights.new_zeros(len(specs), 3)
        dropout_rates = [spec.config.model.dropout for spec in specs]
        thresholds, scales = dropout.compute_thresholds_and_scales(dropout_rates, weights)
        unused = weights  # a placeholder for a buffer that the compiled kernel does not read
        self.kernel_arguments = {
            **_build_network_arguments(first, weights, forward.tiles, program_count=len(specs)),
            "grads": torch.zeros_like(weights),
            "moments": buffers.moments,
            "x": batches.table.x,
            "x_stride": batches.table.x.stride(0),
            "y": batches.table.y,
            "y_stride": batches.table.y.shape[1],
            "row_weights": unused if batches.row_weights is None else batches.row_weights,
            "order": batches.row_indices,
            "row_count": first.rows_per_epoch,
            "batch_size": first.batch_size,
            "position_keys": batches.position_keys,
            "unit_keys": batches.unit_keys if batches.has_dropout else batches.position_keys,
            "thresholds": thresholds,
            "scales": scales,
            "unit_count": batches.unit_keys.shape[1],
            "rates": buffers.learning_rates,
            "steps_taken": buffers.steps_taken,
            "hyperparameters": torch.tensor(hyperparameters, dtype=torch.float64).to(weights),
            "active_mask": buffers.active_mask,
            "scores": self._scores,
            "member_count": len(specs),
            "FORWARD": forward,
            "STEP": step,
        }

    def run_steps(self, steps: range) -> Tensor:
        if steps.start:
            raise UserError("This run ended within an epoch. Extend it with trainer.backend=torch.")
        with _create_launch_context(self._scores):
            launch = kernels.train_epoch[(len(self._scores),)]
            launch(**self.kernel_arguments, **self.launch_options)
        return self._scores

    @staticmethod
    def create_predictor(
        spec: TrainingSpec, weights: Tensor, active_mask: Tensor, rows: EvaluationRows
    ) -> Predictor:
        forward, member_count = _build_forward_config(spec), len(weights)
        tile_count = math.ceil(rows.max_row_count / forward.tiles.rows)
        grid = member_count, min(tile_count, math.ceil(_FULL_OCCUPANCY_PROGRAMS / member_count))
        shape = member_count, spec.task.output_count
        outputs = weights.new_zeros(math.prod(shape) * rows.max_row_count, dtype=spec.score_dtype)
        arguments = {
            **_build_network_arguments(spec, weights, forward.tiles, math.prod(grid)),
            **_LAUNCH_OPTIONS,
            "x": rows.table.x,
            "x_stride": rows.table.x.stride(0),
            "spans": rows.spans,
            "active_mask": active_mask,
            "outputs": outputs,
            "FORWARD": forward,
        }

        def predict(first_row: int, row_count: int) -> Tensor:
            with _create_launch_context(weights):
                kernels.predict[grid](first_row=first_row, row_count=row_count, **arguments)
            return outputs[: math.prod(shape) * row_count].view(*shape, row_count)

        return predict


def _create_launch_context(tensor: Tensor) -> Any:
    if is_interpreter_enabled():  # It computes in NumPy, which would warn of overflows.
        return np.errstate(all="ignore")
    return torch.cuda.device(tensor.device)  # Triton launches on the current device.


def _build_network_arguments(
    spec: TrainingSpec, weights: Tensor, tiles: TileSizes, program_count: int
) -> dict[str, Any]:
    network = cast(MLP, spec.network)
    layers = [
        (layer.n_in, layer.n_out, start)
        for layer, start in zip(network.layers, network.layer_offsets, strict=True)
        if isinstance(layer, Dense)
    ]
    max_width = max(spec.config.model.hidden_widths)
    stride = max(tiles.units * math.ceil(max_width / tiles.units), tiles.outputs)
    return {
        "weights": weights,
        "size": network.vector_size,
        "layers": torch.tensor(layers, dtype=torch.int32).to(weights.device),
        "depth": len(layers) - 1,
        "scratch": weights.new_zeros(program_count, 2 * len(layers), tiles.rows, stride),
        "stride": stride,
    }


def _build_forward_config(
    spec: TrainingSpec, is_training: bool = False, has_dropout: bool = False
) -> ForwardConfig:
    activation = to_triton_function(lower_activation(spec.config.model))
    tiles, precision = _select_tile_sizes(spec), _PRECISIONS[spec.layer_dtype]
    return ForwardConfig(tiles, precision, activation, is_training, has_dropout)


def _select_tile_sizes(spec: TrainingSpec) -> TileSizes:
    def round_up(size: int, max_size: int) -> int:
        return min(max(triton.next_power_of_2(size), _MIN_DOT_SIZE), max_size)

    widths = spec.config.model.hidden_widths
    n_in, n_out = spec.dataset.input_count, spec.task.output_count
    outputs = 1 if n_out == 1 else round_up(n_out, MAX_TRITON_OUTPUT_COUNT)
    return TileSizes(
        rows=round_up(spec.batch_size, min(_MAX_TILE_ROWS, _MAX_TILE_OUTPUTS // outputs)),
        inputs=1 if n_in == 1 else round_up(n_in, _MAX_TILE_UNITS),
        units=round_up(max(widths), _MAX_TILE_UNITS),
        outputs=outputs,
        weights=_UPDATE_BLOCK_SIZE,
        alignment=_VECTOR_WIDTH if math.gcd(*widths) % _VECTOR_WIDTH == 0 else 1,
    )
