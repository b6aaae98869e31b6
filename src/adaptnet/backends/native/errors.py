"""Makes any failure to compile a reason to fall back."""

from collections.abc import Iterator
from contextlib import contextmanager

from adaptnet.backends.equivalence.traits import EquivalenceError
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.compiler.graph import LoweringError
from adaptnet.errors import UserError


@contextmanager
def convert_to_lowering_error() -> Iterator[None]:
    """Re-raise an exception as a `LoweringError`. If custom code has a bug, the fallback raises."""
    try:
        yield
    except (LoweringError, MemoryError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        summary = f"{type(cause).__name__}: {cause}".partition("\n")[0].rstrip(".: ")
        raise LoweringError(f"compiling it raised {summary}") from error


@contextmanager
def fall_back_on_failure(spec: TrainingSpec) -> Iterator[None]:
    """Make a job train eagerly if its custom code fails to compile, or fails a run-time check."""
    try:
        yield
    except LoweringError as error:
        if not spec.needs_verification:
            raise UserError(f"Use trainer.backend=torch, since {error}.") from error
        raise EquivalenceError(str(error), spec.config) from error
