"""The native backend: which jobs it supports, and what they cost. Its session imports LLVM."""

__lazy_modules__ = [
    "adaptnet.backends.native.job_tracing",
    "adaptnet.backends.native.cpu.session",
    "adaptnet.backends.native.verification",
]

from collections.abc import Callable, Sequence

from adaptnet.backends.native.cpu.session import NativeLeastSquaresSession, NativeSession
from adaptnet.backends.native.errors import convert_to_lowering_error
from adaptnet.backends.native.job_tracing import trace_job
from adaptnet.backends.native.verification import verify_once
from adaptnet.backends.protocol import Backend, Session
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.spec.job_setup import has_custom_step_code
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.time_estimates import TimeEstimate, estimate_cpu_time, get_longest
from adaptnet.compiler.graph import LoweringError
from adaptnet.compiler.runtime.warm_up import get_jit_unsupported_reason
from adaptnet.optim.torch_optimizers import resolve_torch_optimizer

_MAX_ROW_COUNT = 2**30  # Row indices are shuffled as 32-bit integers.
_MIN_FLOPS_PER_THREAD = 1e6  # of the largest matmul


class NativeBackend(Backend):
    name = "native"
    trains_sequentially = releases_gil = True

    def get_session_factory(self, is_closed_form: bool) -> Callable[..., Session]:
        return NativeLeastSquaresSession if is_closed_form else NativeSession

    def estimate_pack_bytes(self, estimates: Sequence[ResourceEstimate], device_type: str) -> int:
        return sum(estimate.state_bytes for estimate in estimates) + estimates[0].workspace_bytes

    def estimate_time(
        self, estimates: Sequence[ResourceEstimate], device_type: str, core_count: int = 1
    ) -> TimeEstimate:
        thread_count, _ = self.select_thread_counts(get_longest(estimates), core_count, 1)
        return estimate_cpu_time(estimates, thread_count, uses_autograd=False)

    def select_thread_counts(
        self, estimate: ResourceEstimate, core_count: int, max_torch_thread_count: int
    ) -> tuple[int, int]:
        # Rounded up, since the autotuner returns to one thread where that is faster.
        return min(int(estimate.max_matmul_flops / _MIN_FLOPS_PER_THREAD) + 1, core_count), 1


def get_unsupported_reason(spec: TrainingSpec) -> str | None:
    config, trainer = spec.config, spec.config.trainer
    if trainer.backend not in ("auto", "native"):
        return f"trainer.backend is {trainer.backend}"
    if config.optimizer._target_ and isinstance(
        rule := resolve_torch_optimizer(config.optimizer), str
    ):
        return rule
    if spec.group_schedule and spec.group_schedule.unsupported_reason:
        return spec.group_schedule.unsupported_reason
    if trainer.dtype == "bfloat16" and not config.is_closed_form:
        return "it computes in float32 or float64, and trainer.dtype is bfloat16"
    if spec.rows_per_epoch > _MAX_ROW_COUNT:
        return f"it supports at most {_MAX_ROW_COUNT:,} rows"
    return spec.traits.state_reason or get_jit_unsupported_reason() or _get_lowering_failure(spec)


def _get_lowering_failure(spec: TrainingSpec) -> str | None:
    try:
        with convert_to_lowering_error():
            if has_custom_step_code(spec.config):
                verify_once(spec)
                return None
            (job := trace_job(spec)).list_scoring_blocks("train")
            if not spec.config.is_closed_form:
                job.get_gradient_schedule(spec.batch_size)
    except LoweringError as error:
        return str(error)
    return None
