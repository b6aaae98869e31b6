"""The batched backend: all of a pack's members take each step together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from adaptnet.backends import time_estimates
from adaptnet.backends.batched.autograd import AutogradStepper
from adaptnet.backends.batched.lookahead import LookaheadPack
from adaptnet.backends.batched.pack import Pack
from adaptnet.backends.batched.scoring import Scorer, group_members_for_scoring
from adaptnet.backends.batched.stepper import PackStepper
from adaptnet.backends.least_squares import LeastSquaresSession
from adaptnet.backends.protocol import Backend, EpochResult, Session, SplitScores
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.spec.metric_tracking import ScoreFunction
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.time_estimates import TimeEstimate, get_longest

_MIN_FLOPS_PER_THREAD = 6e6  # of the largest matmul
# Fitted to an H100's steps. By dtype: the matmuls' speed, and the time for each activation, which
# passes through global memory several times. Those of float64 are scaled from float32's.
_GPU_COSTS = {"float32": (4e13, 26e-12), "bfloat16": (6e14, 13e-12), "float64": (4e13, 52e-12)}
_LAYER_LAUNCH_SECONDS, _MEMBER_STEP_SECONDS = 29e-6, 45e-9


class BatchedBackend(Backend):
    name = "torch"

    def get_stepper_class(self) -> type[PackStepper]:
        return AutogradStepper

    def get_session_factory(self, is_closed_form: bool) -> Callable[..., Session]:
        if is_closed_form:
            return TorchLeastSquaresSession
        return partial(BatchedSession, stepper_class=self.get_stepper_class())

    def estimate_pack_bytes(self, estimates: Sequence[ResourceEstimate], device_type: str) -> int:
        data_bytes = {estimate.data_key: estimate.data_bytes for estimate in estimates}
        # A CPU reads a single data set in place.
        is_copied = device_type != "cpu" or len(data_bytes) > 1 or estimates[0].is_expanded
        member_bytes = sum(estimate.batched_bytes[device_type] for estimate in estimates)
        return member_bytes + is_copied * sum(data_bytes.values())

    def estimate_time(
        self, estimates: Sequence[ResourceEstimate], device_type: str, core_count: int = 1
    ) -> TimeEstimate:
        longest = get_longest(estimates)
        if device_type == "cpu":
            _, thread_count = self.select_thread_counts(longest, core_count, core_count)
            return time_estimates.estimate_cpu_time(estimates, thread_count, uses_autograd=True)
        launch_seconds = _LAYER_LAUNCH_SECONDS * (len(longest.widths) - 1)
        flops, activation_seconds = _GPU_COSTS[longest.dtype]
        step_seconds = _MEMBER_STEP_SECONDS + longest.step_flops / flops
        step_seconds += sum(longest.widths) * longest.batch_size * activation_seconds
        busy_seconds = longest.step_count * len(estimates) * step_seconds
        host_seconds = time_estimates.estimate_gpu_host_seconds(estimates)
        critical_path_seconds = longest.step_count * launch_seconds + busy_seconds
        return TimeEstimate(critical_path_seconds, busy_seconds, host_seconds)

    def select_thread_counts(
        self, estimate: ResourceEstimate, core_count: int, max_torch_thread_count: int
    ) -> tuple[int, int]:
        useful_count = max(1, int(estimate.max_matmul_flops / _MIN_FLOPS_PER_THREAD))
        return 1, min(useful_count, max_torch_thread_count)


@dataclass(eq=False)
class BatchedSession(Session):
    """Trains members in a `Pack`, which it rebuilds once enough of them have stopped."""

    stepper_class: type[PackStepper]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._pack: Pack | None = None
        self._slots: dict[int, int] = {}  # the pack's row for each active member in it
        self._epoch = 0  # The pack's own count may run ahead.

    def _rebuild_pack(self) -> Pack:
        self.close()  # The activations are freed before the next pack's are allocated.
        # A kill between two members' checkpoints leaves them at different steps.
        step_count = self.states[self.next_index].step_count
        indices = list(self._slots) or [
            index for index in self.active_indices if self.states[index].step_count == step_count
        ]
        specs = self.specs
        has_custom_optimizer = bool(specs[0].config.optimizer._target_)
        if has_custom_optimizer:  # Neighbors with equal settings share an instance.
            indices.sort(key=lambda i: (repr(specs[i].config.optimizer), specs[i].total_steps))
        # A custom optimizer's state cannot be copied aside while the device runs ahead.
        looks_ahead = self.context.device.type != "cpu" and not has_custom_optimizer
        looks_ahead &= self.states[indices[0]].plateau is None  # Its rates depend on the scores.
        pack = self._pack = (LookaheadPack if looks_ahead else Pack)(
            [specs[index] for index in indices],
            [self.states[index] for index in indices],
            self.context,
            self.stepper_class,
        )
        self._slots = {index: slot for slot, index in enumerate(indices)}
        self._epoch = pack.epoch
        return pack

    def run_steps(self, max_evaluation_count: int) -> list[EpochResult]:
        if self._pack is None or not self._slots or self._pack.should_shrink():
            self._pack = self._rebuild_pack()
        if (scores := self._pack.poll_scores()) is None:
            return []
        epoch = self._epoch = self._epoch + 1
        results = []
        for index, slot in self._slots.items():
            is_evaluated = self.specs[index].get_evaluation_epoch(epoch) == epoch
            results.append(EpochResult(index, epoch, [scores[slot]] if is_evaluated else []))
        return results

    def store_best_weights(self, row_indices: Mapping[int, int]) -> None:
        if self._pack:
            self._pack.store_best_weights([self._slots[index] for index in row_indices])

    def release_members(self, indices: Sequence[int]) -> None:
        super().release_members(indices)
        if self._pack:
            self._pack.release_members([self._slots.pop(i) for i in indices if i in self._slots])

    def evaluate_best_weights(self, indices: Sequence[int]) -> list[SplitScores]:
        specs, scores = [self.specs[index] for index in indices], []
        for group in group_members_for_scoring(specs, self.context.device):
            weights = torch.stack([self.states[index].best_weights for index in indices[group]])
            splits = list(specs[group.start].dataset.splits)
            weights = weights.to(self.context.device)
            scores += _score_splits(specs[group], self.stepper_class, weights, splits)
        return scores

    def close(self) -> None:
        if self._pack:
            self._pack.close()
        self._pack = None


def _score_splits(
    specs: Sequence[TrainingSpec],
    stepper_class: type[PackStepper],
    weights: Tensor,
    splits: Sequence[str],
) -> list[SplitScores]:
    """Score each row of the (M, P) `weights` on `splits`."""
    by_split = [Scorer(specs, weights, split, stepper_class)().tolist() for split in splits]
    return [dict(zip(splits, rows, strict=True)) for rows in zip(*by_split, strict=True)]


class TorchLeastSquaresSession(LeastSquaresSession):
    def _create_score_function(self, spec: TrainingSpec) -> ScoreFunction:
        score = partial(_score_splits, [spec], AutogradStepper)
        return lambda weights, splits: score(weights[None], splits)[0]
