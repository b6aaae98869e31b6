"""Fits a tune into `tune.seconds`.

A benchmark sets the initial effort. The measured time of each fold group then corrects the
estimates, and the remaining work is scaled to the remaining time. Every timing is stored, and every
decision depends only on stored timings, so a resumed tune repeats the decisions.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, Self

from adaptnet.backends.placement import count_parallel_packs
from adaptnet.backends.resource_estimates import estimate_step_flops
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.storage.files import CLOCK_FILE, read_json, write_json
from adaptnet.storage.job import Job
from adaptnet.sweeps import distributed
from adaptnet.sweeps.dataset_cache import DatasetCache
from adaptnet.tuning.bracket import (
    LENGTH_EXPONENT,
    REFITS_PER_RECIPE,
    SEMIFINALISTS_PER_FINALIST,
    Bracket,
)
from adaptnet.tuning.throughput import measure_flops_per_second

_EFFORT_GRID = [round(2 ** (step / 4), 4) for step in range(-39, 40)]  # 1/860 to about 860
_DEFAULT_LENGTH_FACTOR = 1.4  # of the last round, before it is known
_JOB_OVERHEAD_SECONDS = 0.04  # to write a job's files and set up its trainer
_FOLD_OVERHEAD_SECONDS = 0.03  # to fit a fold's linear model
_FORWARD_FRACTION = 1 / 3  # of a step's FLOPs
_PREDICTION_COST_FACTOR = 3  # relative to scoring, since an ensemble predicts in float64
_FINALIZATION_SECONDS, _MEMBER_FINALIZATION_SECONDS, _FINALIZATION_ROW_COUNT = 0.3, 0.01, 2000
_TIMING_DECAY = 0.5  # the weight of a fold group's timing, relative to that of the next
# Factors on the last round's length. A network that keeps its last epoch must end near its best.
_LENGTH_SCALE_GRID = [2 ** (step / 8) for step in range(-40, 13)]
_MAX_KEEP_LAST_LENGTH_SCALE = 1.5


@dataclass
class TimingState:
    """The content of `clock.json`."""

    flops_per_second: float  # of one worker
    lanes: int  # the number of parallel workers
    fold_seconds: float  # to encode a fold
    spent_at_start: float
    # For each fold group: `spent` (of the budget, at its end), `took` and its raw `estimate`.
    readings: list[dict[str, float]] = field(default_factory=list)


class _JobSeconds(NamedTuple):
    training: float
    overhead: float  # independent of the training length
    finalization: float  # as a member of the ensemble


_FoldGroup = tuple[Sequence[_JobSeconds], int]  # the jobs of one fold, and the number of folds


class TimeBudget:
    """`start_time` is when the command started, on the monotonic clock."""

    def __init__(
        self, bracket: Bracket, datasets: DatasetCache, state: TimingState, start_time: float
    ) -> None:
        self._bracket, self._datasets, self._state = bracket, datasets, state
        self._start_time, self._completed_group_count = start_time, 0
        self._flops_per_row: dict[int, float] = {}  # by recipe

    @classmethod
    def from_benchmark(
        cls, bracket: Bracket, datasets: DatasetCache, start_time: float, fold_seconds: float
    ) -> Self:
        job = bracket.create_job(0, fold=0)
        throughput = measure_flops_per_second(job.config, datasets[job])
        device_type = "cuda" if job.config.trainer.is_gpu_requested else "cpu"
        worker_count = distributed.get_world_size() * count_parallel_packs([device_type])
        fold_seconds += _FOLD_OVERHEAD_SECONDS
        state = TimingState(throughput, worker_count, fold_seconds, time.monotonic() - start_time)
        budget = cls(bracket, datasets, state, start_time)
        budget._save_state()
        return budget

    @classmethod
    def load(cls, bracket: Bracket, datasets: DatasetCache, start_time: float) -> Self | None:
        """Return None for a tune that has no time budget, or that an earlier version started."""
        path = bracket.job.run_directory / CLOCK_FILE
        if not bracket.config.seconds or not path.exists():
            return None
        return cls(bracket, datasets, TimingState(**read_json(path)), start_time)

    def _save_state(self) -> None:
        self._bracket.job.run_directory.mkdir(parents=True, exist_ok=True)
        write_json(self._bracket.job.run_directory / CLOCK_FILE, asdict(self._state))

    @contextmanager
    def time_fold_group(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Store the estimated and the actual seconds in which the body trains `jobs`."""
        pending = self._estimate_jobs([job for job in jobs if not job.is_complete()])
        start_time, estimate = time.monotonic(), self._estimate_group(pending, _count_folds(jobs))
        yield
        now, readings = time.monotonic(), self._state.readings
        if self._completed_group_count == len(readings):
            timing = {"spent": now - self._start_time, "took": now - start_time}
            readings.append({**timing, "estimate": estimate})
            self._save_state()
        else:  # A resumed tune continues from the time that it had spent at this point.
            self._start_time = now - readings[self._completed_group_count]["spent"]
        self._completed_group_count += 1

    @property
    def _remaining_seconds(self) -> float:
        """The remaining budget, rescaled so that it is comparable with a raw estimate."""
        elapsed, actual, estimated = self._state.spent_at_start, 0.0, 0.0
        for reading in self._state.readings[: self._completed_group_count]:
            elapsed = reading["spent"]
            actual = _TIMING_DECAY * actual + reading["took"]
            estimated = _TIMING_DECAY * estimated + reading["estimate"]
        remaining = (self._bracket.config.seconds or math.inf) - elapsed
        return remaining * (estimated / actual if actual else 1)

    def _estimate_jobs(self, jobs: Sequence[Job]) -> list[_JobSeconds]:
        return [self._estimate_job(job) for job in jobs]

    def _estimate_job(self, job: Job) -> _JobSeconds:
        bracket, trainer, recipe = self._bracket, job.config.trainer, job.swept_values["recipe"]
        if recipe not in self._flops_per_row:  # It is nearly the same in every fold.
            full_data_job = replace(job, config=replace(job.config, data=bracket.job.config.data))
            spec = TrainingSpec(job.config, self._datasets[full_data_job])
            self._flops_per_row[recipe] = estimate_step_flops(spec) / spec.batch_size
        row_seconds = self._flops_per_row[recipe] / self._state.flops_per_second
        forward_seconds = _FORWARD_FRACTION * row_seconds
        train_rows = bracket.estimate_training_rows(job.swept_values["data.fold"])
        val_rows = bracket.table.row_count / bracket.config.folds
        test_rows = len(self._datasets[bracket.job].source_dataset.test)
        epochs: float = trainer.epochs if isinstance(trainer.epochs, int) else 1
        if trainer.steps:
            epochs = trainer.steps * min(train_rows, trainer.batch_size or train_rows) / train_rows
        scored_rows = train_rows + test_rows + (1 + _PREDICTION_COST_FACTOR) * val_rows
        final_rows = min(train_rows, _FINALIZATION_ROW_COUNT) + 2 * test_rows
        return _JobSeconds(
            epochs * (train_rows * row_seconds + val_rows * forward_seconds),
            _JOB_OVERHEAD_SECONDS * self._state.lanes + scored_rows * forward_seconds,
            _MEMBER_FINALIZATION_SECONDS + _PREDICTION_COST_FACTOR * forward_seconds * final_rows,
        )

    def _estimate_group(
        self, jobs: Sequence[_JobSeconds], fold_count: int, length_scale: float = 1.0
    ) -> float:
        """Return the makespan of `jobs` when scheduled longest first, plus the folds' setup."""
        loads = [0.0] * self._state.lanes
        for seconds in sorted((length_scale * j.training + j.overhead for j in jobs), reverse=True):
            loads[loads.index(min(loads))] += seconds
        return max(loads) + fold_count * self._state.fold_seconds

    def _estimate_overrun(self, groups: Sequence[_FoldGroup], length_scale: float = 1) -> float:
        """Return the seconds by which `groups`, any refits and finalization exceed the budget."""
        finalists, member_count = groups[-1][0], self._bracket.config.folds
        if self._bracket.job.config.should_refit:
            groups, member_count = [*groups, (finalists, REFITS_PER_RECIPE)], REFITS_PER_RECIPE
        training = sum(self._estimate_group([*jobs] * n, n, length_scale) for jobs, n in groups)
        finalization = _FINALIZATION_SECONDS + member_count * sum(j.finalization for j in finalists)
        return training + finalization + self._state.fold_seconds - self._remaining_seconds

    def select_initial_effort(self) -> float:
        """Return the highest effort that is expected to fit, or else the lowest of the grid."""
        middle_fold, trainer = self._bracket.config.folds // 2, self._bracket.job.config.trainer
        jobs = self._estimate_jobs(self._bracket.create_base_recipe_jobs(middle_fold))
        exponent = LENGTH_EXPONENT if trainer.epochs == "auto" and not trainer.steps else 0

        def exceeds_budget(effort: float) -> bool:
            bracket = replace(self._bracket, effort=effort)
            groups = _plan_fold_groups(bracket, jobs, [r.recipe_count for r in bracket.rounds])
            return self._estimate_overrun(groups, length_scale=effort**exponent) > 0

        return _EFFORT_GRID[max(0, bisect_left(_EFFORT_GRID, True, key=exceeds_budget) - 1)]

    def select_semifinalist_count(self, ranked_jobs: Sequence[Job]) -> int:
        """Return how many recipes fit in the second round. `ranked_jobs` has a job for each."""
        jobs = self._estimate_jobs(ranked_jobs)

        def estimate_overrun(count: int) -> float:
            counts = [count, math.ceil(count / SEMIFINALISTS_PER_FINALIST)]
            return self._estimate_overrun(_plan_fold_groups(self._bracket, jobs, counts))

        return min(range(1, len(jobs) + 1), key=lambda count: abs(estimate_overrun(count)))

    def select_finalist_count(self, ranked_jobs: Sequence[Job], groups: Sequence[range]) -> int:
        """Return how many recipes fit in the last round, which has these fold `groups`."""
        jobs, counts = self._estimate_jobs(ranked_jobs), range(1, len(ranked_jobs) + 1)
        plans = {count: [(jobs[:count], len(folds)) for folds in groups] for count in counts}
        return min(counts, key=lambda count: abs(self._estimate_overrun(plans[count])))

    def select_length_scale(self, finalists: Sequence[Job], groups: Sequence[range]) -> float:
        """Return the factor on the finalists' length with which the last `groups` end on time."""
        jobs = self._estimate_jobs(finalists)
        plan = [(jobs, len(folds)) for folds in groups]
        limit = _MAX_KEEP_LAST_LENGTH_SCALE if self._bracket.should_keep_last_epoch else math.inf
        scales = [scale for scale in _LENGTH_SCALE_GRID if scale <= limit]
        return min(scales, key=lambda scale: abs(self._estimate_overrun(plan, scale)))

    def has_time_for(self, group_jobs: Sequence[Job]) -> bool:
        """Return whether the tune ends nearer to its budget with this fold group than without."""
        jobs, fold_count = self._estimate_jobs(group_jobs), _count_folds(group_jobs)
        slack = -self._estimate_overrun([(jobs[: len(jobs) // fold_count], 0)])
        return self._estimate_group(jobs, fold_count) / 2 < slack


def _count_folds(jobs: Iterable[Job]) -> int:
    return len({job.config.data.fold for job in jobs})


def _plan_fold_groups(
    bracket: Bracket, jobs: Sequence[_JobSeconds], recipe_counts: Sequence[int]
) -> list[_FoldGroup]:
    """Plan the last `len(recipe_counts)` rounds, cycling through `jobs` for further recipes."""
    rounds, groups = bracket.rounds, list[_FoldGroup]()
    for search_round, count in zip(rounds[-len(recipe_counts) :], recipe_counts, strict=True):
        factor = _DEFAULT_LENGTH_FACTOR if search_round == rounds[-1] else 1
        scaled = [job._replace(training=factor * job.training) for job in jobs]
        round_jobs = [scaled[index % len(jobs)] for index in range(count)]
        groups += [(round_jobs, len(folds)) for folds in bracket.group_folds(search_round)]
    return groups
