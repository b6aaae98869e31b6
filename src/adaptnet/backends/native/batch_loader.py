"""Gathers a split's rows into the inputs of a schedule, through the fixed input transform."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import ArrayLike

from adaptnet.backends.native.job_functions import (
    X,
    Y,
    get_extra_columns,
)
from adaptnet.backends.native.job_tracing import get_shared_trace
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.graph import BATCH
from adaptnet.compiler.runtime.emitter import ScheduleEmitter
from adaptnet.compiler.runtime.program import Program
from adaptnet.compiler.runtime.workspace import Workspace
from adaptnet.compiler.schedule import Schedule, build_schedule
from adaptnet.compiler.tracing.tracer import trace_function
from adaptnet.models.input_transform import TabularTransform
from adaptnet.models.randomness import global_state_lock

_ENCODED, _TRANSFORM = "encoded", "transform/"

# The arrays whose values differ between the members of a pack, each with one member's value.
Settings = list[tuple[np.ndarray, ArrayLike]]


def apply_settings(settings: Settings) -> None:
    for array, value in settings:
        array[...] = value


class SplitTables:
    """A split's rows. `labels` has the targets, and then a column for each of `extra_names`."""

    def __init__(self, spec: TrainingSpec, split: str) -> None:
        examples, transform = spec.dataset.splits[split], spec.dataset.transform
        self.row_count = len(examples)
        self.transform = transform if isinstance(transform, TabularTransform) else None
        x = examples.encoded_inputs if self.transform else examples.x
        self.x = x.contiguous().numpy()[:, :-1]
        columns = get_extra_columns(spec, split)
        self.extra_names = list(columns)
        labels = torch.cat([examples.y, *columns.values()], dim=1) if columns else examples.y
        self.labels = labels.to(spec.dataset.dtype).contiguous().numpy()
        self.target_count = examples.y.shape[1]


class RowSource[P: Program](ABC):
    """Supplies the rows of a split. Each target gathers them in its own way."""

    def __init__(self, workspace: Workspace, tables: SplitTables) -> None:
        self.tables, self.transform_arrays = tables, {}
        for name, buffer in tables.transform.named_buffers() if tables.transform else ():
            dtype = workspace.dtype if buffer.is_floating_point() else np.int32
            self.transform_arrays[name] = workspace.allocate_tensor(buffer.shape, 0, dtype)
        apply_settings(self.list_settings(tables))

    def list_settings(self, tables: SplitTables) -> Settings:
        buffers = tables.transform.named_buffers() if tables.transform else ()
        return [(self.transform_arrays[name], buffer.numpy()) for name, buffer in buffers]

    @abstractmethod
    def emit_gather(
        self, program: P, row_count: int, x: np.ndarray, labels: np.ndarray | None
    ) -> None:
        """Append the calls that copy the next `row_count` rows to the columns of the matrices."""


class BatchLoader:
    """Holds a chunk of rows. It serves the tables of any split of any member of a pack."""

    def __init__(
        self, workspace: Workspace, schedule: Schedule, tables: SplitTables, chunk_size: int
    ) -> None:
        self._reads_labels = not schedule.ports.keys().isdisjoint((Y, *tables.extra_names))
        self._reads_rows = self._reads_labels or X in schedule.ports  # A sampler's step reads none.
        self._workspace, self._chunk_size = workspace, chunk_size
        transform, target_count = tables.transform, tables.target_count
        self._labels = workspace.get_scratch_matrix(
            (Y, chunk_size), tables.labels.shape[1], chunk_size
        )
        self._encoded = workspace.get_scratch_matrix(
            (_ENCODED, chunk_size), tables.x.shape[1], chunk_size
        )
        x = self._encoded
        if transform:
            x = workspace.get_scratch_matrix((X, chunk_size), transform.feature_count, chunk_size)
        self.arrays = {X: x.T, Y: self._labels[:target_count].T}
        self.arrays |= zip(tables.extra_names, self._labels[target_count:], strict=True)

    def emit_load[P: Program](self, source: RowSource[P], program: P, row_count: int) -> None:
        if not self._reads_rows:
            return
        labels = self._labels if self._reads_labels else None
        source.emit_gather(program, row_count, self._encoded, labels)
        if transform := source.tables.transform:
            arrays = {_ENCODED: self._encoded.T, X: self.arrays[X]}
            arrays |= {_TRANSFORM + name: x for name, x in source.transform_arrays.items()}
            schedule = _get_transform_schedule(transform)
            emitter = ScheduleEmitter(self._workspace, schedule, arrays, {BATCH: self._chunk_size})
            emitter.emit(program, row_count)


def _get_transform_schedule(transform: TabularTransform) -> Schedule:
    def build() -> Schedule:
        encoded = transform.softness.new_zeros(2, len(transform.order))
        inputs = {_TRANSFORM + name: buffer for name, buffer in transform.named_buffers()}
        graph = trace_function(
            lambda: {X: transform(encoded)},
            inputs | {_ENCODED: encoded},
            encoded.dtype,
            batched=[_ENCODED],
            has_checks=False,
        )
        return build_schedule(graph, {X: 0})

    # Transforms with equal shapes differ only in their buffers' values.
    key = (_TRANSFORM, len(transform.order), transform.feature_count, transform.softness.dtype)
    with global_state_lock:
        return get_shared_trace(key, build)
