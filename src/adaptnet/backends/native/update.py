"""The optimizer step, with gradient clipping before it and the EMA update after it."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from adaptnet.backends.lowered_functions import hoist_update, lower_builtin
from adaptnet.backends.native import muon
from adaptnet.backends.native.batch_loader import Settings
from adaptnet.backends.native.job_functions import GRADIENT, WEIGHT
from adaptnet.backends.native.job_tracing import trace_job
from adaptnet.backends.native.scoring import Scoring
from adaptnet.backends.native.weight_layout import BLOCK_SIZE
from adaptnet.backends.spec import job_setup
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.compiler.codegen.expressions import emit_expression
from adaptnet.compiler.codegen.kernels.elementwise import KernelBody
from adaptnet.compiler.codegen.kernels.vector_math import sqrt
from adaptnet.compiler.codegen.llvm_ir import Value, where
from adaptnet.compiler.expression import ExpressionGraph
from adaptnet.compiler.runtime.emitter import ScheduleEmitter
from adaptnet.compiler.runtime.program import (
    Input,
    Operand,
    PerStepInput,
    Program,
    copy_value,
)
from adaptnet.compiler.runtime.workspace import Workspace
from adaptnet.compiler.tracing.tracer import VIOLATION
from adaptnet.optim import optimizers
from adaptnet.optim.torch_optimizers import TorchOptimizer


class _Group(NamedTuple):
    """The code and the buffers of one parameter group."""

    spans: list[slice]  # of the tensors that are updated elementwise
    muon_names: list[str]
    muon_scalars: dict[str, np.ndarray]
    step_graph: ExpressionGraph
    weight_graph: ExpressionGraph
    hyperparameters: np.ndarray
    step_inputs: list[np.ndarray]  # of `step_graph`: the rates, the steps and the hyperparameters
    per_step: np.ndarray  # the outputs of `step_graph`


class Update:
    def __init__(self, spec: TrainingSpec, scoring: Scoring, max_step_count: int) -> None:
        """Allocate the buffers for calls of up to `max_step_count` steps."""
        workspace, layout = scoring.workspace, scoring.layout
        self._layout, self._lane_dims = layout, scoring.job.lane_dims
        zeros = workspace.allocate_zeros
        config, rule = spec.config.optimizer, spec.update_rules[0]
        self._should_clip = config.clip_norm is not None
        self._ema_weights = None if config.ema is None else scoring.weights
        self.weights = scoring.weights if config.ema is None else layout.allocate_vector()
        self._post_step: ScheduleEmitter | None = None
        if post_step := scoring.job.get_post_step_schedule():
            arrays = {WEIGHT + name: x for name, x in layout.get_views(self.weights).items()}
            arrays[VIOLATION] = scoring.violation
            self._post_step = ScheduleEmitter(workspace, post_step, arrays, {})
        self.grads = layout.allocate_vector(has_buffers=False)
        self.moments = [layout.allocate_vector(has_buffers=False) for _ in rule.moment_names]
        self._lr_multipliers: np.ndarray | None = None
        if spec.config.model.init == "mup" and not config._target_:
            self._lr_multipliers = layout.allocate_vector(has_buffers=False)
            factors = job_setup.compute_lr_multipliers(spec.config, spec.dataset, spec.network)
            layout.copy_from_flat(self._lr_multipliers, np.asarray(factors))

        # As in `torch.optim`, a parameter that gets no gradient is skipped.
        names = set(scoring.job.get_gradient_schedule(spec.batch_size).list_outputs(GRADIENT))
        self._gradient_mask = layout.allocate_vector(has_buffers=False)  # 0 in the padding
        for view in layout.get_views(self._gradient_mask).values():
            view[...] = 1

        schedule, column_count = spec.group_schedule, workspace.pad_to_vectors(max_step_count)
        name_sets = [names.intersection(x.names) for x in schedule.groups] if schedule else [names]
        row_count = len(name_sets) * (2 if schedule and schedule.cycles_momentum else 1)
        series = zeros(row_count + 1, column_count, dtype=np.float64)
        self.inputs, self.steps = series[:-1], series[-1]  # See `set_inputs`.

        self._squares = zeros(workspace.pad_to_vectors(len(self.grads) // BLOCK_SIZE))  # by block
        self._max_norm, self._ema_rate, self._squared_norm = zeros(), zeros(), zeros()
        self._clip_factor = zeros()
        self._clip_factor[...] = 1
        self._groups = [
            self._create_group(spec, workspace, index, x) for index, x in enumerate(name_sets)
        ]

    def _create_group(
        self, spec: TrainingSpec, workspace: Workspace, index: int, names: set[str]
    ) -> _Group:
        rules, is_muon = spec.update_rules, spec.config.optimizer.name == "muon"
        muon_names = [x for x in spec.network.matrix_names[:-1] if x in names] if is_muon else []
        scalars = {name: workspace.allocate_zeros() for name in muon.SCALAR_NAMES}
        scalars["clip factor"], scalars["lr multiplier"][...] = self._clip_factor, 1

        # Values that are equal for all weights, such as Adam's bias corrections, are computed in
        # float64 for all of a call's steps at once.
        step_graph, weight_graph = hoist_update(rules[index])
        values = np.array(rules[index].hyperparameters, np.float64)
        hyperparameters = [values[i, ...] for i in range(len(values))]
        if len(self.inputs) > len(rules):
            hyperparameters[rules[index].momentum_index] = self.inputs[len(rules) + index]
        return _Group(
            spans=self._layout.merge_spans(names.difference(muon_names)),
            muon_names=muon_names,
            muon_scalars=scalars,
            step_graph=step_graph,
            weight_graph=weight_graph,
            hyperparameters=values,
            step_inputs=[self.inputs[index], self.steps, *hyperparameters],
            per_step=workspace.allocate_matrix(len(step_graph.outputs), len(self.steps)),
        )

    def list_settings(self, spec: TrainingSpec) -> Settings:
        config, schedule = spec.config.optimizer, spec.group_schedule
        settings: Settings = [
            (self._max_norm, config.clip_norm or math.inf),
            (self._ema_rate, 1 - (config.ema or 0)),
        ]
        configs = [group.config for group in schedule.groups] if schedule else [config]
        for group, rule, config in zip(self._groups, spec.update_rules, configs, strict=True):
            values = config.momentum, config.nesterov, config.weight_decay
            pairs = zip(("momentum", "nesterov", "weight decay"), values, strict=True)
            settings.append((group.hyperparameters, rule.hyperparameters))
            settings += [(group.muon_scalars[name], value) for name, value in pairs]
        return settings

    def list_state_vectors(self) -> list[np.ndarray]:
        """Return the weights, each moment, and any moving average."""
        averages = [] if self._ema_weights is None else [self._ema_weights]
        return [self.weights, *self.moments, *averages]

    def set_inputs(self, steps: np.ndarray, inputs: np.ndarray) -> None:
        """Set the next call's zero-based `steps`, and their `GroupSchedule.compute_inputs`."""
        self.inputs[:, : len(steps)], self.steps[: len(steps)] = inputs, steps + 1

    def start_call(self, program: Program, step_count: int) -> None:
        for group in self._groups:
            outputs = list(group.per_step)
            program.emit_elementwise(group.step_graph, group.step_inputs, outputs, [step_count])

    def measure_squared_norm(self, program: Program, out: np.ndarray) -> None:
        """Append the calls that write the gradient's squared norm to the 0-dimensional `out`."""
        blocks = [vector.reshape(-1, BLOCK_SIZE) for vector in (self.grads, self._gradient_mask)]
        sums = Operand(self._squares[: len(blocks[0]), None], "sum")
        program.emit_elementwise(_square, blocks, [sums], blocks[0].shape)
        total = Operand(out[None], "sum")
        program.emit_elementwise(copy_value, [self._squares], [total], self._squares.shape)

    def emit_step(self, program: Program) -> None:
        if self._should_clip:
            self.measure_squared_norm(program, self._squared_norm)
            inputs: list[Input] = [self._squared_norm, self._max_norm]
            program.emit_elementwise(_compute_clip_factor, inputs, [self._clip_factor])
        for group in self._groups:
            if group.muon_names:
                self._step_matrices(program, group)
            for span in group.spans:
                self._step_elementwise(program, group, span)
        if self._post_step:
            self._post_step.emit(program)
        if (average := self._ema_weights) is not None:
            inputs = [average, self.weights, PerStepInput(self.steps), self._ema_rate]
            program.emit_elementwise(_update_ema, inputs, [average])

    def _step_matrices(self, program: Program, group: _Group) -> None:
        layout, scalars, rates = self._layout, group.muon_scalars, group.step_inputs[0]
        program.emit_elementwise(copy_value, [PerStepInput(rates)], [scalars["lr"]])
        views = [layout.get_views(x) for x in (self.weights, self.grads, self.moments[0])]
        for name in group.muon_names:
            arrays = scalars | {
                key: x[name] for key, x in zip(muon.MATRIX_NAMES, views, strict=True)
            }
            if self._lr_multipliers is not None:
                arrays["lr multiplier"] = self._lr_multipliers[layout.spans[name].start, ...]
            muon.emit_muon_step(program, arrays, self._lane_dims[name] or 0)

    def _step_elementwise(self, program: Program, group: _Group, span: slice) -> None:
        weights, moments = self.weights[span], [moment[span] for moment in self.moments]
        inputs: list[Input] = [weights, self.grads[span], *moments]
        inputs += [PerStepInput(series) for series in group.per_step]
        if self._should_clip:
            inputs.append(self._clip_factor)
        if self._lr_multipliers is not None:
            inputs.append(self._lr_multipliers[span])
        has_multipliers = self._lr_multipliers is not None
        body = KernelBody(_apply_update, (group.weight_graph, self._should_clip, has_multipliers))
        program.emit_elementwise(body, inputs, [weights, *moments])


def load_moments(spec: TrainingSpec, state: TrainingState) -> Tensor:
    """Return a built-in optimizer's moments in `state`, or a copy of those of `torch.optim`."""
    if not isinstance(rule := spec.update_rules[0], TorchOptimizer):
        return state.moments
    layout = spec.network.trainable_size, state.weights.dtype
    return rule.load_moments(state.optimizer_state or {"state": {}}, *layout)


def get_program_key(spec: TrainingSpec) -> Hashable:
    """Return a key that is equal for the members of a pack that can run the same programs."""
    optimizer, update = spec.config.optimizer, spec.update_rules[0].update
    graphs = trace_job(spec).key if spec.config.trainer.objective_arguments else None
    return bool(spec.dropout_widths), optimizer.clip_norm is None, update, graphs


def _emit_function(function: Callable[..., Any], *inputs: Value) -> list[Value]:
    return emit_expression(lower_builtin(function), *inputs)


def _square(value: Value, mask: Value) -> Value:
    return where(mask > 0, value * value, 0)


def _compute_clip_factor(squared_norm: Value, max_norm: Value) -> list[Value]:
    return _emit_function(optimizers.compute_clip_factor, sqrt(squared_norm), max_norm)


def _apply_update(
    update: ExpressionGraph, should_clip: bool, has_multipliers: bool, *inputs: Value
) -> list[Value]:
    weight, grad, *others = inputs
    multiplier = others.pop() if has_multipliers else None
    grad = grad * others.pop() if should_clip else grad
    new, *moments = emit_expression(update, weight, grad, *others)
    # Every optimizer's step is proportional to its learning rate.
    return [weight + multiplier * (new - weight) if multiplier else new, *moments]


def _update_ema(average: Value, weight: Value, step: Value, rate: Value) -> list[Value]:
    step = step.cast_to(weight.element_type)
    return _emit_function(optimizers.update_ema, average, weight, step, rate)
