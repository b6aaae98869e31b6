"""Chooses by timing between one thread and several, which give the same result.

Threads synchronize many times a step. Whether that pays depends on the latency between the cores,
and on their other load: on busy cores, several threads are many times slower than one.
"""

import math
import time

from adaptnet.backends.native.cpu.trainer import NativeTrainer
from adaptnet.backends.process_group import ProcessGroup
from adaptnet.backends.spec.training_spec import TrainingSpec

# A larger network's threads seldom synchronize, and it is not worth holding twice.
_MAX_AUTOTUNED_WEIGHT_COUNT = 2**20
_MIN_MEASUREMENT_SECONDS = 0.02
_INITIAL_TRIAL_INTERVAL_SECONDS, _BACKOFF_FACTOR = 0.1, 4
_INITIAL_STEPS_PER_CALL = 4  # A trial starts with short calls, in case it is very slow.


class ThreadCountAutotuner:
    def __init__(self, spec: TrainingSpec, process_group: ProcessGroup, thread_count: int) -> None:
        is_small = spec.network.vector_size <= _MAX_AUTOTUNED_WEIGHT_COUNT
        self._thread_count = 1 if is_small and process_group.world_size == 1 else thread_count
        self._process_group, self._other_count = process_group, thread_count
        self.trainer = NativeTrainer(spec, process_group, self._thread_count)  # the one in use
        self._trainers = {self._thread_count: self.trainer}
        self._step_seconds: dict[int, float] = {}  # by thread count
        self._previous_step_seconds = math.inf  # of the trainer in use
        self._trial_interval, self._next_trial_time = _INITIAL_TRIAL_INTERVAL_SECONDS, 0.0
        self._max_step_count = _INITIAL_STEPS_PER_CALL
        self._measured_steps = self._measured_seconds = 0.0
        # A forward pass is about a third of a step's work.
        self._steps_per_evaluation = len(spec.dataset.source_dataset.val) / spec.batch_size / 3

    def run_steps(self, max_evaluation_count: int) -> tuple[list[list[float]], int | None]:
        """Time `NativeTrainer.run_steps`, and return its result."""
        if self._other_count == self._thread_count:
            return self.trainer.run_steps(max_evaluation_count)
        if self._measured_steps and self._measured_seconds >= _MIN_MEASUREMENT_SECONDS:
            self._select_thread_count()
        start_time, first_step = time.perf_counter(), self.trainer.steps_taken
        rows, epoch = self.trainer.run_steps(max_evaluation_count, self._max_step_count)
        self._measured_seconds += time.perf_counter() - start_time
        self._measured_steps += self.trainer.steps_taken - first_step
        self._measured_steps += len(rows) * self._steps_per_evaluation
        self._max_step_count = min(self._max_step_count * _BACKOFF_FACTOR, 2**30)
        return rows, epoch

    def _select_thread_count(self) -> None:
        now, latest_seconds = time.perf_counter(), self._measured_seconds / self._measured_steps
        seconds = min(latest_seconds, self._previous_step_seconds)  # Ignore a single slow call.
        self._step_seconds[self._thread_count] = seconds
        self._previous_step_seconds = latest_seconds
        self._measured_steps = self._measured_seconds = 0.0
        if now >= self._next_trial_time:
            self._next_trial_time = now + self._trial_interval
            self._trial_interval *= _BACKOFF_FACTOR
        elif seconds <= self._step_seconds.get(self._other_count, math.inf):
            return
        count = self._other_count
        if count not in self._trainers:
            self._trainers[count] = NativeTrainer(self.trainer.spec, self._process_group, count)
        self._trainers[count].copy_state_from(self.trainer)
        self._thread_count, self._other_count = count, self._thread_count
        self.trainer, self._max_step_count = self._trainers[count], _INITIAL_STEPS_PER_CALL
        self._previous_step_seconds = math.inf

    def close(self) -> None:
        for trainer in self._trainers.values():
            trainer.close()
