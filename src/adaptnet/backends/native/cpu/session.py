"""Trains each member from start to end, so that its weights stay in the core's cache."""

import functools
import threading
from collections.abc import Mapping, Sequence

from adaptnet.backends.least_squares import LeastSquaresSession
from adaptnet.backends.native.cpu.scorer import NativeScorer
from adaptnet.backends.native.cpu.thread_autotuner import ThreadCountAutotuner
from adaptnet.backends.native.errors import convert_to_lowering_error, fall_back_on_failure
from adaptnet.backends.native.update import get_program_key
from adaptnet.backends.native.verification import verify_once
from adaptnet.backends.process_group import SINGLE_PROCESS
from adaptnet.backends.protocol import EpochResult, Session, SplitScores
from adaptnet.backends.spec.metric_tracking import ScoreFunction
from adaptnet.backends.spec.training_spec import TrainingSpec

_MAX_KEPT_WEIGHT_COUNT, _MAX_KEPT_DATA_BYTES = 2**17, 2**24


class NativeSession(Session):
    target = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._program_keys = [get_program_key(spec) for spec in self.specs]
        positions = {key: i for i, key in enumerate(dict.fromkeys(self._program_keys))}
        indices = sorted(self.active_indices, key=lambda i: positions[self._program_keys[i]])
        self.active_indices = dict.fromkeys(indices)
        self._autotuner: ThreadCountAutotuner | None = None
        self._loaded_index = -1

    @convert_to_lowering_error()
    def _load_member(self, index: int) -> ThreadCountAutotuner:
        spec = self.specs[index]
        if self._program_keys[index] != self._program_keys[self._loaded_index]:
            self.close()
        if self._autotuner is None and (idle := self._get_idle_trainers(index)) is not None:
            self._autotuner = idle.pop(threading.get_ident(), None)
        if self._autotuner is None:
            if spec.config.trainer.objective_arguments:  # Planning verified only one of its values.
                verify_once(spec)
            is_sharded = not spec.requires_unsharded_batches
            process_group = self.context.process_group if is_sharded else SINGLE_PROCESS
            self._autotuner = ThreadCountAutotuner(spec, process_group, self.context.thread_count)
        if index != self._loaded_index:
            self._autotuner.trainer.load_member(spec, self.states[index])
            self._loaded_index = index
        return self._autotuner

    def run_steps(self, max_evaluation_count: int) -> list[EpochResult]:
        index = self.next_index
        with fall_back_on_failure(self.specs[index]):
            rows, epoch = self._load_member(index).run_steps(max_evaluation_count)
        return [EpochResult(index, epoch, rows)] if epoch else []

    def store_best_weights(self, row_indices: Mapping[int, int]) -> None:
        for index, row_index in row_indices.items():
            trainer = self._load_member(index).trainer
            trainer.copy_evaluated_weights(row_index, self.states[index].best_weights)

    def evaluate_best_weights(self, indices: Sequence[int]) -> list[SplitScores]:
        scores = []
        for index in indices:
            splits = list(self.specs[index].dataset.splits)
            with fall_back_on_failure(self.specs[index]):
                scorer = self._load_member(index).trainer.scorer
                scores.append(scorer(self.states[index].best_weights, splits))
        return scores

    def close(self) -> None:
        if self._autotuner:
            self._autotuner.close()
            idle = None if self.active_indices else self._get_idle_trainers(self._loaded_index)
            if idle is not None and not self._autotuner.trainer.scorer.violation:
                idle[threading.get_ident()] = self._autotuner
        self._autotuner = None

    def _get_idle_trainers(self, index: int) -> dict[int, ThreadCountAutotuner] | None:
        """Return the trainers that finished packs have left for this member, by thread.

        A sweep of equal jobs has many packs, each of which would otherwise build the same programs.
        Only those of the latest key are kept. None if they are too large to keep.
        """
        spec, context = self.specs[index], self.context
        is_small = spec.network.vector_size <= _MAX_KEPT_WEIGHT_COUNT
        is_small &= spec.dataset.expanded_bytes <= _MAX_KEPT_DATA_BYTES
        if not is_small or context.thread_count > 1 or context.process_group.world_size > 1:
            return None
        key, cache = (spec.pack_key, self._program_keys[index]), spec.dataset.probe_cache
        if (entry := cache.get("idle trainers")) is None or entry[0] != key:
            entry = cache["idle trainers"] = key, {}
        return entry[1]


class NativeLeastSquaresSession(LeastSquaresSession):
    target = "cpu"

    @functools.cached_property
    def _scorer(self) -> NativeScorer:
        return NativeScorer(self.specs[0])

    def _create_score_function(self, spec: TrainingSpec) -> ScoreFunction:
        self._scorer.set_spec(spec)
        return self._scorer
