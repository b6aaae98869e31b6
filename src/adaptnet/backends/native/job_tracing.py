"""Traces and schedules a job's functions, and shares the schedules between jobs."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from adaptnet.backends.devices import configure_compute_thread
from adaptnet.backends.native import job_functions, size_dependence
from adaptnet.backends.native.errors import convert_to_lowering_error
from adaptnet.backends.native.job_functions import BATCHED_INPUTS, GRADIENT, WEIGHT, BoundFunction
from adaptnet.backends.native.size_dependence import RESIZED_ROW_COUNT
from adaptnet.backends.spec import job_setup
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.graph import Graph, LoweringError, Symbol
from adaptnet.compiler.passes.layout import select_lane_dim
from adaptnet.compiler.schedule import Schedule, build_schedule
from adaptnet.compiler.tracing.tracer import trace_function
from adaptnet.data.source import iterate_blocks
from adaptnet.models.factory import build_mlp
from adaptnet.models.layers import FoldedInputScales
from adaptnet.models.losses import CustomLoss
from adaptnet.models.mlp import MLP, flatten_architecture
from adaptnet.models.randomness import global_state_lock, seed_global_generators
from adaptnet.models.state.roots import locate_training_code
from adaptnet.models.state.tracker import StateTracker

_FIRST_MARKER_WIDTH = 40
_MAX_LOSS_BLOCK_ACTIVATIONS = 2**23

_MAX_CACHED_COUNT = 512
_built_in_cache: dict[Hashable, Any] = {}  # graphs and schedules


class TracedJob(ABC):
    """Its methods may raise `LoweringError`."""

    sizes: dict[str, int]  # of the schedules' symbols, except the batch
    dropout_widths: list[int]
    key: Hashable  # equal for jobs on one dataset that have the same graphs
    variable_arguments: tuple[str, ...] = ()  # of the objective; the others are constants

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec = spec
        self.lane_dims = {
            name: select_lane_dim(slot.shape) if slot.shape.numel() else None
            for name, slot in spec.network.slots.items()
        }

    @abstractmethod
    def get_gradient_schedule(self, row_count: int) -> Schedule: ...

    @abstractmethod
    def list_scoring_blocks(self, split: str) -> list[tuple[Schedule, int]]:
        """Return a schedule and a row count for each consecutive block of the split's rows."""

    @contextmanager
    def _isolate_custom_code(self) -> Iterator[TrainingSpec]:
        """Restore what the code changes, and yield a spec with its own instance of the loss."""
        code = locate_training_code(self._spec.config)
        with seed_global_generators(0), StateTracker(code).preserve():
            yield self._spec.for_backend("native")

    @contextmanager
    def _create_module(self, weights: Tensor | None) -> Iterator[tuple[TrainingSpec, nn.Module]]:
        """Yield a new module of the real sizes, by default with the initial weights of seed 0."""
        with self._isolate_custom_code() as spec:
            network = spec.network
            yield (
                spec,
                network.create_template_module(0)
                if weights is None
                else network.create_module(weights),
            )

    @contextmanager
    def bind_function(
        self,
        batch: dict[str, Tensor],
        is_training: bool,
        weights: Tensor | None = None,
        variable_arguments: Sequence[str] = (),
    ) -> Iterator[BoundFunction]:
        with self._create_module(weights) as (spec, module):
            if is_training:
                yield job_functions.bind_gradient(
                    spec, module, batch, self.dropout_widths, variable_arguments
                )
            else:
                yield job_functions.bind_scores(spec, module, batch, variable_arguments)

    @contextmanager
    def bind_post_step(self, weights: Tensor | None = None) -> Iterator[BoundFunction]:
        with self._create_module(weights) as (spec, module):
            yield job_functions.bind_post_step(spec, module)

    def get_post_step_schedule(self) -> Schedule | None:
        def build() -> Schedule:
            with self.bind_post_step() as function:
                return self._build_schedule(self._trace(function, [], has_checks=True))

        config = self._spec.config
        if not config.trainer.post_step:
            return None
        with global_state_lock:
            return self._spec.dataset.get_cached(
                (config.trainer.post_step, repr(config.model)), build
            )

    def _sample_rows(self, row_count: int) -> dict[str, Tensor]:
        rows = torch.arange(row_count) % len(self._spec.dataset.splits["train"])
        return job_functions.select_rows(self._spec, "train", rows)

    def _trace(self, function: BoundFunction, markers: list[Symbol], has_checks: bool) -> Graph:
        weights = [WEIGHT + name for name in self.lane_dims]
        arguments = self._spec.dataset.dtype, BATCHED_INPUTS, weights, markers, has_checks
        # More threads could round the constants differently, and are far slower on busy cores.
        with configure_compute_thread(1):
            return trace_function(function.compute, function.inputs, *arguments)

    def _build_schedule(self, graph: Graph) -> Schedule:
        lane_dims = {
            p + name: dim for name, dim in self.lane_dims.items() for p in (WEIGHT, GRADIENT)
        }
        return build_schedule(graph, lane_dims | dict.fromkeys(BATCHED_INPUTS, 0))


class TracedBuiltIn(TracedJob):
    """A built-in network's code does not depend on its sizes, so one trace serves all widths."""

    def __init__(self, spec: TrainingSpec) -> None:
        super().__init__(spec)
        model, dataset, mlp = spec.config.model, spec.dataset, spec.network
        self._has_custom_code = not isinstance(mlp, MLP)
        self._mlp = mlp = (
            mlp if isinstance(mlp, MLP) else build_mlp(model, dataset.encoder, dataset.transform)
        )
        n_in, *hidden_widths, n_out = mlp.architecture.widths
        cosine_shape = mlp.architecture.cosine_shape or (0, 0)
        fixed_sizes = {n_in, n_out, *cosine_shape, n_in + math.prod(cosine_shape)}
        free_sizes = (size for size in count(_FIRST_MARKER_WIDTH) if size not in fixed_sizes)
        numbered = enumerate(dict.fromkeys(hidden_widths))
        self._markers = {width: Symbol(next(free_sizes), f"width {i}") for i, width in numbered}
        self.sizes = {marker.name: width for width, marker in self._markers.items()}
        self.dropout_widths = mlp.dropout_widths
        widths = (n_in, *(int(self._markers[width]) for width in hidden_widths), n_out)
        self._architecture = mlp.architecture._replace(widths=widths)
        for name, slot in flatten_architecture(self._architecture)[1].slots.items():
            if self.lane_dims[name] is None:  # It has dimensions if a width of 1 is a symbol.
                self.lane_dims[name] = select_lane_dim(slot.shape)
        self.key = (
            (self._architecture, model.activation, model.sine_frequency, model.freeze),
            (spec.loss, type(spec.task), dataset.dtype, self._has_custom_code and model.dropout),
            (dataset.has_row_weights, spec.class_weights is None),
        )

    def is_size_independent(self) -> bool:
        """Return whether that also holds for any custom activation and loss."""
        if not self._has_custom_code:
            return True
        with self._isolate_custom_code() as spec:
            return size_dependence.is_size_independent(spec, [*self._markers.values()])

    def _trace_module(self, is_training: bool) -> Graph:
        mlp, batch = self._mlp, self._sample_rows(RESIZED_ROW_COUNT)
        layers = mlp.create_empty_module(self._architecture, self._spec.dataset.dtype)
        module = FoldedInputScales(OrderedDict(layers.named_children()))
        for name in mlp.frozen_module_names:
            module.get_submodule(name).requires_grad_(False)
        if is_training:
            widths = [int(self._markers[width]) for width in self.dropout_widths]
            function = job_functions.bind_gradient(self._spec, module, batch, widths)
        else:
            function = job_functions.bind_scores(self._spec, module, batch)
        return self._trace(function, list(self._markers.values()), has_checks=False)

    def _get_schedule(self, is_training: bool) -> Schedule:
        def trace() -> Graph:
            with self._isolate_custom_code() if self._has_custom_code else nullcontext():
                return self._trace_module(is_training)

        # A notebook may redefine custom code before the next run.
        get_cached = self._spec.dataset.get_cached if self._has_custom_code else get_shared_trace
        with global_state_lock:
            graph = get_cached((self.key, is_training), trace)
            key = (self.key, is_training, *self.lane_dims.values())
            return get_cached(key, lambda: self._build_schedule(graph))

    def get_gradient_schedule(self, row_count: int) -> Schedule:
        return self._get_schedule(is_training=True)

    def list_scoring_blocks(self, split: str) -> list[tuple[Schedule, int]]:
        return [(self._get_schedule(is_training=False), len(self._spec.dataset.splits[split]))]


def get_shared_trace[T](key: Hashable, compute: Callable[[], T]) -> T:
    """Cache a trace of built-in code for the whole process. Hold `global_state_lock`."""
    if key not in _built_in_cache:
        if len(_built_in_cache) == _MAX_CACHED_COUNT:
            del _built_in_cache[next(iter(_built_in_cache))]
        _built_in_cache[key] = compute()
    return _built_in_cache[key]


class TracedCustomCode(TracedJob):
    """Custom code may depend on any size, so it is traced at the sizes that it runs with."""

    def __init__(self, spec: TrainingSpec) -> None:
        super().__init__(spec)
        self.sizes, self.dropout_widths = {}, spec.traits.dropout_widths
        trainer = spec.config.trainer
        loss_settings = (spec.loss, trainer.objective, trainer.class_weight is None)
        code_key = ("native", repr(spec.config.model), *loss_settings, trainer.post_step)
        arguments = trainer.objective_arguments
        numbers = tuple(name for name, x in arguments.items() if type(x) in (int, float))
        floats = tuple(name for name in numbers if type(arguments[name]) is float)
        # A number is an input of the graphs, unless the code needs it in Python, as for a size.
        for names in dict.fromkeys([numbers, floats, ()]):
            constants = {name: x for name, x in arguments.items() if name not in names}
            self.key, self.variable_arguments = (*code_key, names, repr(constants)), names
            if not names or spec.dataset.get_cached((self.key, spec.batch_sizes), self._can_trace):
                break

    def _can_trace(self) -> bool:
        with suppress(LoweringError), convert_to_lowering_error():
            self.get_gradient_schedule(self._spec.batch_size)
            self.list_scoring_blocks("train")
            return True
        return False

    def _get_schedule(self, row_count: int, is_training: bool) -> Schedule:
        def build() -> Schedule:
            batch = self._sample_rows(row_count)
            with self.bind_function(batch, is_training, None, self.variable_arguments) as function:
                return self._build_schedule(self._trace(function, [], has_checks=True))

        with global_state_lock:
            return self._spec.dataset.get_cached((self.key, row_count, is_training), build)

    def get_gradient_schedule(self, row_count: int) -> Schedule:
        return self._get_schedule(row_count, is_training=True)

    def list_scoring_blocks(self, split: str) -> list[tuple[Schedule, int]]:
        spec = self._spec
        row_count, widths = len(spec.dataset.splits[split]), spec.network.widths
        if not spec.config.trainer.has_custom_criterion:
            # The probe has shown that in evaluation a row's outputs depend on that row alone.
            schedule = self._get_schedule(RESIZED_ROW_COUNT, is_training=False)
            if schedule.is_chunkable:
                return [(schedule, row_count)]
        size = next(iterate_blocks(row_count, max(widths))).stop
        if isinstance(spec.loss, CustomLoss) and not spec.criterion.objective:
            # It may couple the rows, and a plain loop would pass it the whole split.
            size = max(size, _MAX_LOSS_BLOCK_ACTIVATIONS // sum(widths))
        sizes = [min(size, row_count - start) for start in range(0, row_count, size)]
        return [(self._get_schedule(size, is_training=False), size) for size in sizes]


def trace_job(spec: TrainingSpec) -> TracedJob:
    config = spec.config
    has_hooks = config.trainer.post_step or job_functions.has_position_keys(spec)
    if config.model._target_ or config.trainer.objective or has_hooks:
        return TracedCustomCode(spec)
    job = TracedBuiltIn(spec)
    if not job_setup.has_custom_step_code(config):
        return job
    key = ("size independence", repr(config.model), spec.loss, spec.batch_sizes)
    return job if spec.dataset.get_cached(key, job.is_size_independent) else TracedCustomCode(spec)
