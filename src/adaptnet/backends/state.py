"""What training changes in a member, and so what a checkpoint holds."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from adaptnet.models.module_state import PythonState
from adaptnet.optim.lr_schedulers import PlateauScheduler


class History(Sequence[list[float]]):
    """Rows of equal length in one buffer. Lists would take 5 times the memory, and slow the GC."""

    def __init__(self, rows: Iterable[list[float]] = ()) -> None:
        self._values, self._row_count = array("d"), 0
        self.extend(rows)

    def extend(self, rows: Iterable[list[float]]) -> None:
        for row in rows:
            self._values.fromlist(row)
            self._row_count += 1

    def to_array(self, start: int = 0) -> np.ndarray:
        """Copy the rows from `start` on to a (rows, columns) array."""
        rows = np.frombuffer(self._values).reshape(self._row_count, -1 if self._row_count else 0)
        return rows[start:].copy()

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.to_array()[index].tolist()
        row_index, width = range(self._row_count)[index], len(self._values) // self._row_count
        return self._values[row_index * width : (row_index + 1) * width].tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"History({list(self)})"


def compute_history_steps(
    epochs: Sequence[int], steps_per_epoch: int, partial_epoch_steps: Sequence[int]
) -> np.ndarray:
    """Return the step count at each evaluation. The arguments are as in `TrainingState`."""
    steps = np.array(epochs, np.int64) * steps_per_epoch
    for step in partial_epoch_steps:
        steps[np.searchsorted(steps, step)] = step
    return steps


@dataclass
class TrainingState:
    """While in a pack, the tensors are views of its buffers."""

    weights: Tensor  # (P,)
    best_weights: Tensor  # (P,)
    moments: Tensor  # (S, trained size)
    ema_weights: Tensor | None = None  # (P,), under `optimizer.ema`
    step_count: int = 0
    epoch: int = 0  # `trainer.steps` may have cut the last one short.
    best_epoch: int = 0
    best_score: float = math.inf
    # A row of `history_columns` for each evaluation, and the epoch of each.
    history: History = field(default_factory=History)
    history_epochs: list[int] = field(default_factory=list)
    # The ascending step counts at which a `trainer.steps` ended within an epoch.
    partial_epoch_steps: list[int] = field(default_factory=list)
    snapshots: dict[int, Tensor] = field(default_factory=dict)  # weights by epoch
    optimizer_state: dict[str, Any] | None = None  # the state of a custom or an eager optimizer
    fetch_optimizer_state: Callable[[], dict[str, Any]] | None = None  # while a device holds it
    # `total_epochs` when a callback stopped the job. Resuming with another limit continues it.
    callback_stop_epoch_limit: int | None = None
    plateau: PlateauScheduler | None = None  # not stored, since `history` determines it

    # Only eager training has these.
    python_state: PythonState | None = None
    best_python_state: PythonState | None = None
    snapshot_python_states: dict[int, PythonState] = field(default_factory=dict)  # by epoch
    generators: dict[str, Any] = field(default_factory=dict)  # the global generators' states
    gradients: dict[str, Tensor] = field(default_factory=dict)  # if `zero_grad` may keep them

    @property
    def evaluation_weights(self) -> Tensor:
        """The weights that are scored, shown and kept."""
        return self.weights if self.ema_weights is None else self.ema_weights
