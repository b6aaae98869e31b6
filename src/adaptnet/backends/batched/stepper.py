"""The interface between a pack and the code that steps it: autograd or Triton."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass

import torch
from torch import Tensor

from adaptnet.backends.batches import BatchSampler
from adaptnet.backends.device_tables import DeviceTable
from adaptnet.backends.process_group import ProcessGroup
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.state import TrainingState

# Maps (first_row, row_count) to the (M, K, row_count) outputs.
Predictor = Callable[[int, int], Tensor]


@dataclass(frozen=True)
class PackBuffers:
    """A pack's members and tensors, at fixed addresses. Each epoch refills the schedule's."""

    specs: Sequence[TrainingSpec]
    states: Sequence[TrainingState]  # for the state of a custom optimizer
    active_indices: AbstractSet[int]  # of the members that are still running
    weights: Tensor  # (M, P)
    moments: Tensor  # (moments, M, P)
    ema_weights: Tensor | None  # (M, P), under `optimizer.ema`
    active_mask: Tensor  # (M,); a stepper may skip the members whose entry is 0
    batches: BatchSampler
    learning_rates: Tensor  # (steps, M)
    group_inputs: Tensor | None  # (steps, rows, M), if a rate does not describe a step
    steps_taken: Tensor  # an int64 scalar: the steps before the next `run_steps`
    has_constant_rates: bool


@dataclass(frozen=True)
class EvaluationRows:
    """The rows of one split that each of M members predicts."""

    table: DeviceTable
    spans: Tensor  # (M, 2): each member's first row in the table, and its row count
    chunk_size: int  # the rows in one forward pass
    max_row_count: int  # in one call of a `Predictor`; a multiple of `chunk_size`

    def compute_indices(self, first_row: int, row_count: int) -> Tensor:
        """Return (M, row_count) table indices. Past its last row, a member repeats that row."""
        starts, lengths = self.spans.T[:, :, None]
        rows = torch.arange(first_row, first_row + row_count, device=starts.device)
        return starts + torch.minimum(rows, lengths - 1)


class PackStepper(ABC):
    """Trains and predicts with a pack's members. The training loop decides when each stops."""

    # Whether stopped members cost nothing, so that a smaller pack would be no faster.
    skips_inactive_members = False
    can_capture_scoring = True  # whether a CUDA graph can always capture its predictor

    @abstractmethod
    def __init__(
        self, buffers: PackBuffers, process_group: ProcessGroup, use_cuda_graphs: bool
    ) -> None: ...

    @abstractmethod
    def run_steps(self, steps: range) -> Tensor:
        """Run `steps` of an epoch. Return (M, 3): the mean loss, the last rate and the last ‖g‖."""

    def close(self) -> None:  # noqa: B027
        """Break reference cycles, so that GPU memory is freed without a garbage collection."""

    @staticmethod
    @abstractmethod
    def create_predictor(
        spec: TrainingSpec, weights: Tensor, active_mask: Tensor, rows: EvaluationRows
    ) -> Predictor:
        """Create a predictor, in evaluation mode, that reads the (M, P) `weights` at each call."""
