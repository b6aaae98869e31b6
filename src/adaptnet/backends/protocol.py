"""The interface between the training loop and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from adaptnet.backends.process_group import SINGLE_PROCESS, ProcessGroup
from adaptnet.backends.resource_estimates import ResourceEstimate
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState
from adaptnet.backends.time_estimates import TimeEstimate

SplitScores = dict[str, list[float]]  # the values of `metric_names`, by split


@dataclass(frozen=True)
class ExecutionContext:
    device: torch.device
    process_group: ProcessGroup = SINGLE_PROCESS
    thread_count: int = 1
    is_sweep: bool = False  # whether other jobs train in this process


class EpochResult(NamedTuple):
    member_index: int
    epoch: int  # the last one that the member has completed
    history_rows: list[list[float]]  # one for each evaluation since its previous result


@dataclass(eq=False)
class Session(ABC):
    """Trains jobs with one `pack_key`, and updates the tensors of their states in place."""

    specs: Sequence[TrainingSpec]
    states: Sequence[TrainingState]
    context: ExecutionContext

    target = ""  # what a compiled session's code runs on
    # Whether it can give a member the state of any epoch of its last result, once that has stopped.
    can_rewind = False

    def __post_init__(self) -> None:
        self.active_indices = dict.fromkeys(range(len(self.specs)))  # an ordered set

    @property
    def next_index(self) -> int:
        """The member that `run_steps` advances, where members train one at a time."""
        return next(iter(self.active_indices))

    def list_next_indices(self) -> Collection[int]:
        """Return the members for which `run_steps` may return several evaluations."""
        return [self.next_index]

    @abstractmethod
    def run_steps(self, max_evaluation_count: int) -> list[EpochResult]:
        """Train briefly, and return a result for each member that has completed an epoch.

        Args:
            max_evaluation_count: The most evaluations of a member. With 0, the call also
                stays within one epoch. A session may always return after one epoch.
        """

    def store_best_weights(self, row_indices: Mapping[int, int]) -> None:
        """Keep as `best_weights` those that produced a history row of the last results.

        Args:
            row_indices: An index into `history_rows`, by member index.
        """
        for index in row_indices:
            self.states[index].best_weights.copy_(self.states[index].evaluation_weights)

    def sync_state(self, index: int) -> None:  # noqa: B027
        """Update a member's state after its callbacks, which may have changed Python state."""

    def release_members(self, indices: Sequence[int]) -> None:
        """Stop training these members, and leave their states on the host."""
        for index in indices:
            del self.active_indices[index]

    @abstractmethod
    def evaluate_best_weights(self, indices: Sequence[int]) -> list[SplitScores]:
        """Score each of these released members on every split."""

    def close(self) -> None:  # noqa: B027
        """Free the buffers and threads, and restore any global state."""


class Backend(ABC):
    """A way to train, and its costs. It has no state, and creating it imports nothing slow."""

    name: str  # the value of `trainer.backend`
    trains_sequentially = False  # whether a pack's members take turns, and share no work
    releases_gil = False  # whether Python's share of the time is only the jobs' files
    is_thread_safe = True
    max_pack_size = 4096
    compile_seconds = 0.0  # of a GPU's kernel for one network, without a cache

    def create_session(
        self,
        specs: Sequence[TrainingSpec],
        states: Sequence[TrainingState],
        context: ExecutionContext,
    ) -> Session:
        return self.get_session_factory(specs[0].config.is_closed_form)(specs, states, context)

    @abstractmethod
    def get_session_factory(self, is_closed_form: bool) -> Callable[..., Session]:
        """Return a constructor that takes the arguments of `create_session`."""

    @abstractmethod
    def estimate_pack_bytes(self, estimates: Sequence[ResourceEstimate], device_type: str) -> int:
        """Estimate the memory that a pack takes on its device."""

    @abstractmethod
    def estimate_time(
        self, estimates: Sequence[ResourceEstimate], device_type: str, core_count: int = 1
    ) -> TimeEstimate:
        """Estimate the time that a pack trains for."""

    @abstractmethod
    def select_thread_counts(
        self, estimate: ResourceEstimate, core_count: int, max_torch_thread_count: int
    ) -> tuple[int, int]:
        """Return the number of threads for the backend's own kernels, and for PyTorch's."""

    def is_suited(self, estimate: ResourceEstimate, job_count: int) -> bool:
        """Return whether `auto` may take it on a GPU, for one of a sweep's `job_count` jobs."""
        return True
