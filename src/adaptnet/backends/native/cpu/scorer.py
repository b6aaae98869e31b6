"""Scores weights on a split, in machine code."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from adaptnet.backends.native.batch_loader import RowSource, SplitTables, apply_settings
from adaptnet.backends.native.errors import convert_to_lowering_error
from adaptnet.backends.native.job_tracing import trace_job
from adaptnet.backends.native.results import compute_metrics
from adaptnet.backends.native.scoring import Scoring, emit_move
from adaptnet.backends.resource_estimates import SCORING_CHUNK_SIZE
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.cpu.operations import RowIndices, emit_gather, get_row_range
from adaptnet.compiler.cpu.program import CpuProgram
from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.graph import LoweringError
from adaptnet.compiler.tracing.tracer import VIOLATION_REASON


class IndexedRows(RowSource[CpuProgram]):
    """The rows of `tables` that `rows` lists, from `Counter.ROW` on."""

    def __init__(self, workspace: CpuWorkspace, tables: SplitTables, rows: RowIndices) -> None:
        super().__init__(workspace, tables)
        self._rows = rows

    def emit_gather(
        self, program: CpuProgram, row_count: int, x: np.ndarray, labels: np.ndarray | None
    ) -> None:
        columns = slice(program.workspace.pad_to_vectors(row_count))
        if labels is not None:
            emit_gather(program, self.tables.labels, self._rows, labels[:, columns])
        emit_gather(program, self.tables.x, self._rows, x[:, columns])


class NativeScorer(Scoring):
    """Scores one member at a time."""

    workspace: CpuWorkspace

    def __init__(self, spec: TrainingSpec, thread_count: int = 1) -> None:
        workspace = CpuWorkspace(spec.dataset.knots.numpy().dtype, thread_count)
        super().__init__(spec, workspace, SCORING_CHUNK_SIZE)
        self.spec, self._totals = spec, np.zeros_like(self.sums)
        self._programs: dict[str, CpuProgram] = {}  # by split
        self.set_spec(spec)

    def set_spec(self, spec: TrainingSpec) -> None:
        if spec.dataset is not self.spec.dataset:
            self._programs.clear()
            self.job = trace_job(spec)
        self.spec = spec
        apply_settings(self.list_settings(spec))

    @convert_to_lowering_error()
    def build_scoring_program(self, split: str, totals: np.ndarray) -> CpuProgram:
        """Build a program that writes the sums of the score terms for `weights` to `totals`."""
        tables, program = SplitTables(self.spec, split), CpuProgram(self.workspace)
        rows = get_row_range(tables.row_count, tables.row_count + self.workspace.lane_count)
        source = IndexedRows(self.workspace, tables, rows)
        program.increment_counters({Counter.ROW: 0}, reset=Counter.ROW)
        for schedule, row_count in self.job.list_scoring_blocks(split):
            self.emit_block(program, source, schedule, row_count)
        emit_move(program, self.sums, totals)
        return program

    def raise_for_violation(self) -> None:
        if self.violation:
            raise LoweringError(VIOLATION_REASON)

    def __call__(self, weights: Tensor, splits: Sequence[str]) -> dict[str, list[float]]:
        """Load `weights`, and return the values of `metric_names` on each of `splits`."""
        self.layout.copy_from_flat(self.weights, weights.numpy())
        spec, scores = self.spec, {}
        for split in splits:
            if split not in self._programs:
                self._programs[split] = self.build_scoring_program(split, self._totals)
            self._programs[split].run()
            self.raise_for_violation()
            metrics = compute_metrics(spec, self._totals, len(spec.dataset.splits[split]))
            scores[split] = [float(metric) for metric in metrics]
            scores[split] += spec.custom_metrics.evaluate_weights(spec, weights, split)
        return scores
