"""Members at one step, which a kernel trains one launch ahead of the host.

A launch stores every evaluated epoch's state in a slot. The host then judges those epochs while the
next launch runs, and takes each member's state from the slot of the epoch that it accepts.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptnet.backends.native import results
from adaptnet.backends.native.gpu.kernel import MAX_STEPS_PER_LAUNCH
from adaptnet.backends.native.gpu.launch_plan import LaunchPlan, PositionSampler, plan_launch
from adaptnet.backends.native.gpu.runner import KernelRunner, raise_for_violations
from adaptnet.backends.native.gpu.states import DeviceStates
from adaptnet.backends.pack_schedule import PackSchedule
from adaptnet.backends.protocol import EpochResult
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState

_LAUNCH_SECONDS = 0.05  # so that Ctrl-C and the curves stay prompt
_FIRST_STEP_COUNT = 2  # Later launches are sized by its duration.


@dataclass
class _Launch:
    plan: LaunchPlan
    first_slot: int
    rates: np.ndarray  # (M, slots), at the end of each slot's epoch
    results: Tensor  # (M, slots, results) on the host, once `event` has occurred
    event: Any
    get_seconds: Callable[[], float]
    served_count: int = 0  # of the slots


class BlockPack:
    """A `row` is a member's position in this pack. Its results have rows as member indices."""

    def __init__(
        self, runner: KernelRunner, specs: Sequence[TrainingSpec], states: Sequence[TrainingState]
    ) -> None:
        self._runner, self._kernel, self._specs, self._states = runner, runner.kernel, specs, states
        self.active_rows = dict.fromkeys(range(len(specs)))  # an ordered set
        self._initial_step = self._next_step = states[0].step_count
        self._step_count, self._first_slot = _FIRST_STEP_COUNT, 0
        self._sampler = PositionSampler(specs[0])
        self._total_steps = np.array([spec.total_steps for spec in specs])
        self._specs_by_length = {spec.total_steps: spec for spec in specs}
        self._schedule = PackSchedule(specs, states, [spec.update_rules[0].lr for spec in specs])
        self._validation_row_counts = np.array(
            [[len(x.dataset.splits.get("val", ()))] for x in specs]
        )
        self._finished: _Launch | None = None  # the launch whose slots the host is judging
        self._running: _Launch | None = None
        self._evaluation_slots: dict[int, list[int]] = {}  # of the last history rows, by row
        self._loaded_epochs = [state.epoch for state in states]
        with runner.device_module.stream(runner.stream):
            self._arenas = runner.create_training_arenas(specs)
            self._device_states = DeviceStates(runner, self._arenas, specs, states)

    def _has_unserved_slots(self) -> bool:
        return bool(
            self._finished and self._finished.served_count < len(self._finished.plan.epochs)
        )

    def poll(self) -> bool:
        """Keep the device busy, and return whether there are epochs to serve."""
        if self._has_unserved_slots():
            return True
        if self._running and self._running.event.query():
            self._finished, self._running = self._running, None
            step_seconds = self._finished.get_seconds() / len(self._finished.plan.steps)
            step_count = int(_LAUNCH_SECONDS / max(step_seconds, 1e-9))
            self._step_count = min(max(step_count, 1), MAX_STEPS_PER_LAUNCH)
        # Under ReduceLROnPlateau, the next launch's rates depend on the unserved epochs.
        is_blocked = self._states[0].plateau and self._has_unserved_slots()
        if not (self._running or is_blocked) and self._runner.launcher.done():
            with self._runner.device_module.stream(self._runner.stream):
                self._running = self._queue_launch()
        return self._has_unserved_slots()

    def _queue_launch(self) -> _Launch | None:
        runner, kernel, arenas = self._runner, self._kernel, self._arenas
        rows = np.fromiter(self.active_rows, np.int64)
        if not len(rows := rows[self._total_steps[rows] > self._next_step]):
            return None
        specs = [self._specs_by_length[x] for x in np.unique(self._total_steps[rows]).tolist()]
        slot_count = kernel.slot_count if specs[0].config.trainer.checkpoint_seconds else 1
        if self._states[0].plateau:
            plateaus = filter(None, (self._states[row].plateau for row in self.active_rows))
            slot_count = min(slot_count, *(x.count_evaluations_until_change() for x in plateaus))
        slots = range(self._first_slot, self._first_slot + slot_count)
        plan = plan_launch(specs, self._next_step, self._step_count, slots)
        step_count = len(plan.steps)
        schedule, sources = self._schedule, self._schedule.compute_sources(plan.steps)
        inputs = runner.upload(sources)[runner.upload(schedule.source_indices)]
        arenas.get_view(kernel.update.inputs[:, :step_count]).copy_(
            inputs * runner.upload(schedule.scales)
        )
        arenas.assign(kernel.update.steps[:step_count], plan.steps + 1)
        arenas.assign(kernel.step_table[:, :step_count], plan.step_table)
        positions = runner.upload(self._sampler.get_positions(plan.steps))
        arguments = self._next_step, step_count, positions.data_ptr()
        get_seconds = runner.launcher.result()(runner.upload(arenas.addresses[rows]), arguments)

        stored = arenas.get_view(kernel.result_slots)[:, slots.start :][:, : len(plan.epochs)]
        host_results = torch.empty(stored.shape, dtype=stored.dtype, pin_memory=stored.is_cuda)
        host_results.copy_(stored, non_blocking=True)
        (event := runner.device_module.Event()).record(runner.stream)
        self._next_step, self._first_slot = (
            self._next_step + step_count,
            kernel.slot_count - slots.start,
        )
        last_rates = sources[:, 0, plan.slot_steps][schedule.source_indices] * schedule.scales[:, 0]
        return _Launch(plan, slots.start, last_rates, host_results, event, get_seconds)

    def serve_epochs(self, max_evaluation_count: int) -> list[EpochResult]:
        """Return the next results of the finished launch, and advance the states to them."""
        launch, spec = self._finished, self._specs[0]
        assert launch
        start, epochs = launch.served_count, launch.plan.epochs
        stop = launch.served_count = min(start + max(max_evaluation_count, 1), len(epochs))
        step_counts = (launch.plan.steps[launch.plan.slot_steps[start:stop]] + 1).tolist()
        example_counts = [
            results.count_epoch_examples(spec, self._initial_step, n) for n in step_counts
        ]
        stored = launch.results.numpy()
        history = results.build_history(
            spec,
            stored[:, start:stop],
            launch.rates[:, start:stop],
            np.array(example_counts),
            self._validation_row_counts,
        )

        @functools.cache
        def select_slots(total_steps: int) -> tuple[list[int], list[int], int]:
            """Return a job's evaluations, as slots and as offsets, and the slot of its state."""
            get_epoch = self._specs_by_length[total_steps].get_evaluation_epoch
            slots = [i for i in range(start, stop) if get_epoch(epochs[i]) == epochs[i]]
            return slots, [i - start for i in slots], slots[-1] if slots else stop - 1

        epoch_results, state_slots, all_rows = [], {}, history.tolist()
        for row in self.active_rows:
            slots, offsets, state_slots[row] = select_slots(self._specs[row].total_steps)
            self._evaluation_slots[row], rows = slots, all_rows[row]
            rows = rows if len(slots) == stop - start else [rows[i] for i in offsets]
            epoch_results.append(EpochResult(row, epochs[state_slots[row]], rows))
        checked = stored[list(state_slots), list(state_slots.values())]
        raise_for_violations([self._specs[row] for row in state_slots], checked)
        self._load_states(state_slots)
        if spec.custom_metrics or spec.metric_tracker.columns:
            self._append_extra_columns([x for x in epoch_results if x.history_rows])
        return epoch_results

    def _load_states(self, slots: Mapping[int, int]) -> None:
        assert self._finished
        for row, slot in slots.items():
            self._loaded_epochs[row] = self._finished.plan.epochs[slot]
        self._device_states.load_slots(slots, self._finished.first_slot)

    def _append_extra_columns(self, epoch_results: list[EpochResult]) -> None:
        """Append the custom and the tracked metrics. With those, a call has one evaluation."""
        if not epoch_results:
            return
        rows = [result.member_index for result in epoch_results]
        specs = [self._specs[row] for row in rows]
        weights = self._device_states.fetch_evaluation_weights(rows)
        tracked = self._runner.score_weights(specs, weights, specs[0].metric_tracker.splits)
        for spec, vector, scores, result in zip(
            specs, weights, tracked, epoch_results, strict=True
        ):
            results.insert_extra_columns(
                spec, result.history_rows[-1], vector, lambda *_, x=scores: x
            )

    def store_best_weights(self, row_indices: Mapping[int, int]) -> None:
        assert self._finished
        slots = {row: self._evaluation_slots[row][index] for row, index in row_indices.items()}
        self._device_states.store_best_slots(slots, self._finished.first_slot)

    def release_members(self, rows: Sequence[int]) -> None:
        """Move the states to the host, each from the epoch that its member has stopped at."""
        epochs = {row: self._states[row].epoch for row in rows}
        if rewound := [row for row in rows if epochs[row] != self._loaded_epochs[row]]:
            assert self._finished
            stored_epochs = self._finished.plan.epochs
            self._load_states({row: stored_epochs.index(epochs[row]) for row in rewound})
        self._device_states.move_to_host(rows)
        for row in rows:
            del self.active_rows[row]
