"""The results of probing a job's custom code."""

from dataclasses import dataclass, field

from adaptnet.config import Config
from adaptnet.models.state.tracker import Variable


class EquivalenceError(Exception):
    """A check during training failed, so jobs must train eagerly. The message says why."""

    def __init__(self, reason: str, config: Config | None = None) -> None:
        """With a `config`, only that job must. The others in its pack do not depend on it."""
        super().__init__(reason)
        self.config = config


@dataclass(frozen=True)
class CustomCodeTraits:
    # Each reason completes "It trains eagerly:". The first rules out compiling and batching.
    state_reason: str | None = None
    batching_reason: str | None = None
    # The width of each dropout call that uses the counter-based generator.
    dropout_widths: list[int] = field(default_factory=list)
    has_draws: bool = False  # whether the module or the criterion draws from a `RandomStream`
    term_names: tuple[str, ...] = ()  # of the objective, besides its loss
    # Attributes that each step assigns before it reads them, such as a cached activation.
    scratch_variables: frozenset[Variable] = frozenset()
    unused_parameters: frozenset[str] = frozenset()
    has_cross_row_loss: bool = False  # whether a row's loss depends on the other rows of its batch
    needs_grad_in_evaluation: bool = False  # whether its forward pass fails under `torch.no_grad()`
    loss_scale: float = 1.0  # the initial magnitude of a custom criterion, and at least 1

    @property
    def eager_reason(self) -> str | None:
        """Why the `torch` backend cannot batch the job."""
        return self.state_reason or self.batching_reason
