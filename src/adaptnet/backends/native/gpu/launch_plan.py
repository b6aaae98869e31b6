"""Decides what each step of a launch does: its rows, and whether it evaluates and stores a slot."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from adaptnet.backends.batches import create_epoch_permutations
from adaptnet.backends.native.gpu.kernel import StepFlag
from adaptnet.backends.spec.training_spec import TrainingSpec


class LaunchPlan(NamedTuple):
    steps: np.ndarray  # zero-based, in the whole run
    step_table: np.ndarray  # as `TrainingKernel.step_table`
    epochs: list[int]  # the one that each stored slot ends
    slot_steps: np.ndarray  # the index in `steps` of each slot


def plan_launch(
    specs: Collection[TrainingSpec], first_step: int, max_step_count: int, slots: range
) -> LaunchPlan:
    """Plan steps that end with an epoch, unless they lie within one.

    Args:
        specs: One for each training length. An epoch is evaluated if any of them requires it.
        first_step: The steps taken so far.
        max_step_count: Of the launch.
        slots: Those that it may store epochs in.
    """
    longest = max(specs, key=lambda spec: spec.total_steps)
    epoch_length, total_steps = longest.steps_per_epoch, longest.total_steps
    stop = min(first_step + max_step_count, total_steps)
    last_epoch = longest.total_epochs if stop == total_steps else stop // epoch_length
    epoch, evaluated = first_step // epoch_length, list[int]()
    while epoch < last_epoch and len(evaluated) < len(slots):
        running = (spec for spec in specs if spec.total_epochs > epoch)
        epoch = min(spec.get_evaluation_epoch(epoch + 1) for spec in running)
        evaluated += [epoch] * (epoch <= last_epoch)
    epochs = evaluated + [last_epoch] * (epoch > last_epoch)
    ends = np.minimum(np.array(epochs, np.int64) * epoch_length, total_steps)
    steps, slot_steps = np.arange(first_step, ends[-1] if epochs else stop), ends - 1 - first_step

    table = row_counts, flags, slot_indices = np.zeros((3, len(steps)), np.int32)
    first_rows = steps % epoch_length * longest.batch_size
    row_counts[:] = np.minimum(longest.rows_per_epoch - first_rows, longest.batch_size)
    flags[first_rows == 0] = StepFlag.STARTS_EPOCH
    flags[slot_steps[: len(evaluated)]] |= StepFlag.EVALUATES.value
    flags[slot_steps] |= StepFlag.STORES_SLOT.value
    slot_indices[slot_steps] = slots[: len(epochs)]
    return LaunchPlan(steps, table, epochs, slot_steps)


class PositionSampler:
    """Lists the positions in a member's row order that each step reads. All members share them."""

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec, self._epochs, self._positions = spec, range(0), np.zeros((0, 0), np.int32)

    def get_positions(self, steps: np.ndarray) -> np.ndarray:
        """Return (steps, batch size) positions, with zeros after a short batch."""
        spec, epoch_length = self._spec, self._spec.steps_per_epoch
        epochs = range(steps[0] // epoch_length, steps[-1] // epoch_length + 1)
        if epochs != self._epochs:  # A long epoch spans many launches.
            row_count = spec.rows_per_epoch
            positions = np.zeros((len(epochs), epoch_length * spec.batch_size), np.int32)
            positions[:, :row_count] = (
                create_epoch_permutations(epochs, row_count)
                if spec.should_shuffle
                else np.arange(row_count)
            )
            self._epochs, self._positions = epochs, positions.reshape(-1, spec.batch_size)
        return self._positions[steps[0] % epoch_length :][: len(steps)]
