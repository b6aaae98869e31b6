"""Muon's step for a hidden layer's matrix, compiled from `optimizers.muon`."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from adaptnet.compiler.graph import Symbol
from adaptnet.compiler.runtime.emitter import ScheduleEmitter
from adaptnet.compiler.runtime.program import Program
from adaptnet.compiler.schedule import Schedule, build_schedule
from adaptnet.compiler.tracing.tracer import trace_function
from adaptnet.optim import optimizers

MATRIX_NAMES = ("weight", "grad", "mean")
SCALAR_NAMES = ("lr", "lr multiplier", "clip factor", "momentum", "nesterov", "weight decay")


@functools.cache
def _get_schedule(is_tall: bool, lane_dim: int, dtype: torch.dtype) -> Schedule:
    """One schedule serves all the matrices that have one orientation."""
    markers = [Symbol(5 if is_tall else 2, "rows"), Symbol(3, "columns")]
    inputs = {name: torch.ones(*map(int, markers), dtype=dtype) for name in MATRIX_NAMES}
    inputs |= {name: torch.ones((), dtype=dtype) for name in (*SCALAR_NAMES, "gain")}

    def compute() -> dict[str, Tensor]:
        weight, grad, mean, lr, multiplier, clip_factor, *rest = inputs.values()
        results = optimizers.apply_muon(
            weight[None], grad[None] * clip_factor, lr * multiplier, mean[None], *rest
        )
        return {"weight": results[0][0], "mean": results[1][0]}

    graph = trace_function(compute, inputs, dtype, marker_symbols=markers)
    return build_schedule(graph, dict.fromkeys(MATRIX_NAMES, lane_dim))


def emit_muon_step(program: Program, arrays: Mapping[str, np.ndarray], lane_dim: int) -> None:
    """Append the update. `arrays` has one for each of `MATRIX_NAMES` and `SCALAR_NAMES`."""
    workspace, (row_count, column_count) = program.workspace, arrays["weight"].shape
    gain = np.array(optimizers.compute_muon_gain(row_count, column_count), workspace.dtype)
    schedule = _get_schedule(row_count > column_count, lane_dim, torch.from_numpy(gain).dtype)
    sizes = {"rows": row_count, "columns": column_count}
    ScheduleEmitter(workspace, schedule, {**arrays, "gain": gain}, sizes).emit(program)
