"""The eager backend. A member owns the global generators while it trains, so it trains alone."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import astuple

import torch

from adaptnet.backends.batched.backend import BatchedBackend, TorchLeastSquaresSession
from adaptnet.backends.eager.trainer import EagerTrainer, open_trainer
from adaptnet.backends.protocol import EpochResult, Session, SplitScores
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.time_estimates import TimeEstimate, get_longest

_STORE_INTERVAL_SECONDS = 0.1  # between results for epochs without an evaluation


class EagerBackend(BatchedBackend):
    """It is `trainer.backend=torch` too, and costs about as much as a batched pack of one."""

    is_thread_safe, max_pack_size = False, 1

    def estimate_time(
        self, estimates: Sequence[ResourceEstimate], device_type: str, core_count: int = 1
    ) -> TimeEstimate:
        longest = super().estimate_time([get_longest(estimates)], device_type, core_count)
        return TimeEstimate(*(len(estimates) * seconds for seconds in astuple(longest)))

    def get_session_factory(self, is_closed_form: bool) -> Callable[..., Session]:
        return TorchLeastSquaresSession if is_closed_form else EagerSession


class EagerSession(Session):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._exit_stack = ExitStack()
        self._trainers: dict[int, EagerTrainer] = {}  # at most one, by member index

    def _load_member(self, index: int) -> EagerTrainer:
        if index not in self._trainers:
            self.close()
            manager = open_trainer(self.specs[index], self.states[index], self.context)
            self._trainers[index] = self._exit_stack.enter_context(manager)
        return self._trainers[index]

    def run_steps(self, max_evaluation_count: int) -> list[EpochResult]:
        index = self.next_index
        spec, trainer = self.specs[index], self._load_member(index)
        may_skip_epochs = max_evaluation_count and spec.config.trainer.checkpoint_seconds
        deadline = time.monotonic() + _STORE_INTERVAL_SECONDS
        while True:
            row = trainer.train_epoch()
            epoch = math.ceil(trainer.steps_taken / spec.steps_per_epoch)
            if spec.get_evaluation_epoch(epoch) == epoch:
                scores = torch.tensor([*row, *trainer.run_evaluation()], dtype=torch.float64)
                self.context.process_group.broadcast_from_rank_zero(scores)
                return [EpochResult(index, epoch, [scores.tolist()])]
            if not may_skip_epochs or time.monotonic() >= deadline:
                trainer.store_state()
                return [EpochResult(index, epoch, [])]

    def sync_state(self, index: int) -> None:
        self._load_member(index).store_state()

    def evaluate_best_weights(self, indices: Sequence[int]) -> list[SplitScores]:
        scores = []
        for index in indices:
            trainer, state = self._load_member(index), self.states[index]
            splits = list(self.specs[index].dataset.splits)
            scores.append(
                trainer.score_weights(state.best_weights, splits, state.best_python_state)
            )
        return scores

    def close(self) -> None:
        self._trainers.clear()
        self._exit_stack.close()
