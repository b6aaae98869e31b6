"""Compares the machine code of custom code with eager PyTorch, on real rows."""

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends.equivalence.batched_comparison import are_close
from adaptnet.backends.native.errors import convert_to_lowering_error
from adaptnet.backends.native.job_functions import ARGUMENT, GRADIENT, BoundFunction, select_rows
from adaptnet.backends.native.job_tracing import TracedBuiltIn, trace_job
from adaptnet.backends.resource_estimates import MAX_TRAINING_CHUNK_SIZE, SCORING_CHUNK_SIZE
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.executable import Executable
from adaptnet.compiler.graph import BATCH, FLOAT32, LoweringError
from adaptnet.compiler.schedule import Schedule
from adaptnet.data.source import iterate_blocks

_PERTURBATION = 0.03  # the standard deviation of a weight's relative change


def get_mismatch_reason(spec: TrainingSpec, weights: Tensor | None = None) -> str | None:
    """Return why the job cannot be compiled, or None. By default it has its initial `weights`."""
    try:
        with convert_to_lowering_error():
            _verify_schedules(spec, weights)
    except LoweringError as error:
        return str(error)
    return None


def verify_once(spec: TrainingSpec) -> None:
    """Raise `LoweringError` unless jobs with these graphs have matched eager PyTorch."""
    key = (trace_job(spec).key, spec.batch_sizes, "mismatch")
    if reason := spec.dataset.get_cached(key, lambda: get_mismatch_reason(spec)):
        raise LoweringError(reason)


def _verify_schedules(spec: TrainingSpec, weights: Tensor | None) -> None:
    job, rng = trace_job(spec), np.random.default_rng(0)
    workspace = CpuWorkspace(spec.dataset.knots.numpy().dtype)
    # Only the compiled code gets these as tensors.
    values = spec.config.trainer.objective_arguments
    arguments = {
        ARGUMENT + x: torch.tensor(values[x], dtype=torch.float64) for x in job.variable_arguments
    }

    # Rounding can move a unit across a kink, but seldom in two batches. At an exact fit the loss
    # and the gradient are rounding errors themselves, so the second attempt perturbs the weights.
    perturbed, size = None if weights is None else weights.clone(), spec.network.trainable_size
    if perturbed is not None:
        perturbed[:size] *= torch.from_numpy(rng.normal(1, _PERTURBATION, size))

    def is_equivalent(
        weights: Tensor | None, schedule: Schedule, row_count: int, is_training: bool
    ) -> bool:
        rows = torch.from_numpy(rng.integers(len(spec.dataset.splits["train"]), size=row_count))
        chunk_size = MAX_TRAINING_CHUNK_SIZE if is_training else SCORING_CHUNK_SIZE
        executable = Executable(workspace, schedule, job.sizes | {BATCH: row_count}, chunk_size)
        with job.bind_function(select_rows(spec, "train", rows), is_training, weights) as function:
            return is_close_to_eager(function, executable, get_tolerated_dtype(schedule))

    def get_tolerated_dtype(schedule: Schedule) -> torch.dtype:
        """A float64 job may compute some values in float32, as `torch.rand` does by default."""
        bodies = (step.body.operations for step in schedule.steps if step.body)
        has_float32 = any(
            x.dtype == FLOAT32 and x.primitive != "cast" for body in bodies for x in body
        )
        return torch.float32 if has_float32 else spec.dataset.dtype

    def is_close_to_eager(
        function: BoundFunction, executable: Executable, dtype: torch.dtype
    ) -> bool:
        actual = {name: x.detach().clone() for name, x in function.inputs.items()}
        actual |= executable(function.inputs | arguments)
        expected = function.compute()
        gradients = [name for name in expected if name.startswith(GRADIENT)]
        groups = [gradients, *([name] for name in expected.keys() - gradients)]
        return expected.keys() <= actual.keys() and all(
            are_close([actual[x] for x in names], [expected[x] for x in names], dtype)
            for names in filter(None, groups)
        )

    if post_step := job.get_post_step_schedule():
        # The weights that it has already projected would not show a difference.
        with job.bind_post_step(perturbed) as function:
            if not is_close_to_eager(
                function, Executable(workspace, post_step, {}, 1), spec.dataset.dtype
            ):
                raise LoweringError(
                    "its compiled trainer.post_step gives other values than PyTorch"
                )
    checks = [(job.get_gradient_schedule(count), count, True) for count in spec.batch_sizes]
    if len({frozenset(schedule.list_outputs(GRADIENT)) for schedule, _, _ in checks}) > 1:
        raise LoweringError("the parameters that it uses depend on the batch size")
    blocks = {split: job.list_scoring_blocks(split) for split in spec.dataset.splits}
    schedule, row_count = blocks["val" if spec.has_validation else "train"][0]
    if isinstance(job, TracedBuiltIn) or not spec.config.trainer.has_custom_criterion:
        row_count = next(iterate_blocks(row_count, max(spec.network.widths))).stop
    checks.append((schedule, row_count, False))
    for check in checks:
        if not (is_equivalent(weights, *check) or is_equivalent(perturbed, *check)):
            raise LoweringError("its compiled code gives other values than PyTorch")
