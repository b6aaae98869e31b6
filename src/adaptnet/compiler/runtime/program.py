"""The operations that every target implements, and their operands.

Machine code does not check bounds. So every operand is a NumPy view, whose shape and strides are
validated before code refers to it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from adaptnet.compiler.codegen.kernels.control import Counter
from adaptnet.compiler.codegen.kernels.elementwise import KernelBody
from adaptnet.compiler.codegen.llvm_ir import Value
from adaptnet.compiler.runtime.workspace import Workspace

BATCH_AXIS, ROW_AXIS, INNER_AXIS = range(3)  # the kinds of a contraction's axes

# Whether a reduction includes its output's old values. A counter means: unless it is 0.
Accumulate = bool | Counter
Body = Callable[..., Any] | KernelBody


class BoundsError(Exception):
    """A kernel would have accessed memory outside its buffers. This is a bug in adaptnet."""


def check_precondition(condition: object, requirement: str) -> None:
    if not condition:
        raise BoundsError(f"The native backend requires {requirement}.")


class Operand(NamedTuple):
    """An array with a dimension for each loop, followed by any that the body indexes.

    A dimension of size 1 is broadcast, or as an output reduced over. To be accessed in vectors, the
    last loop's dimension must be contiguous, and padded to whole vectors.
    """

    array: np.ndarray
    reduction: str | None = None  # "sum", "prod" or "max"
    accumulate: Accumulate = False
    has_lane_indices: bool = False  # whether the lanes of an input may have different indices


class PerStepInput(NamedTuple):
    """An input that is `series[Counter.STEP_IN_CALL]`."""

    series: np.ndarray


Input = np.ndarray | np.generic | Operand | PerStepInput | Counter
Output = np.ndarray | Operand


def copy_value(value: Value) -> Value:
    return value


class Program(Protocol):
    @property
    def workspace(self) -> Workspace: ...

    def create_empty(self) -> Self:
        """Return a new program for the same workspace."""

    def extend(self, other: Self) -> None: ...

    def emit_elementwise(
        self,
        body: Body,
        inputs: Sequence[Input],
        outputs: Sequence[Output],
        shape: Sequence[int] | None = None,
        is_vectorized: bool = True,
    ) -> None:
        """Append outputs = body(*inputs).

        Args:
            body: An `ExpressionGraph`, a `KernelBody`, or a function of `Value`s.
            inputs: An array may alias an output whose elements are in the same order.
            outputs: An array for each of the body's results.
            shape: The loops' counts, without padding. By default the shape of the first output.
            is_vectorized: Whether the last loop may run in padded vectors.
        """

    def emit_contraction(
        self,
        arrays: list[np.ndarray],
        kinds: list[int],
        sizes: Sequence[int],
        accumulate: Accumulate,
        epilogue: Body | None,
    ) -> None:
        """Append out = epilogue(Σ left · right, ...), where `arrays` is [left, right, out, ...].

        Args:
            arrays: Each has a dimension for each of `kinds`, and then one for the lanes.
            kinds: `INNER_AXIS` is summed over, and `right` is broadcast along a `ROW_AXIS`.
            sizes: The loops' counts, without padding.
            accumulate: Whether the sum is added to `out`.
            epilogue: A body, whose inputs are the sum and the remaining `arrays`.
        """

    def emit_chunks(
        self, row_count: int, chunk_size: int, emit_chunk: Callable[[Self, int, Accumulate], None]
    ) -> None:
        """Append a loop over a batch's chunks, which `Counter.BATCH_OFFSET` follows.

        Args:
            row_count: Of all chunks.
            chunk_size: The most rows in one.
            emit_chunk: Takes a program, a chunk's size, and whether it follows another chunk.
        """
