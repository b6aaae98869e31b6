"""Appends a sum of products over any number of axes, as calls of the matmul kernel."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import as_strided

from adaptnet.compiler.cpu.call_list import CallList
from adaptnet.compiler.cpu.matmul_tiling import emit_matmul
from adaptnet.compiler.runtime.program import (
    INNER_AXIS,
    ROW_AXIS,
    Accumulate,
    Body,
)


def emit_contraction(
    program: CallList,
    arrays: list[np.ndarray],
    kinds: list[int],
    sizes: Sequence[int],
    accumulate: Accumulate,
    epilogue: Body | None,
) -> None:
    """Implement `Program.emit_contraction`."""
    kinds = list(kinds)
    for axis in reversed(range(1, len(kinds))):
        if kinds[axis - 1] == kinds[axis] and (merged := _merge_dims(arrays, axis)):
            arrays = merged
            del kinds[axis]
    if ROW_AXIS not in kinds:
        arrays, kinds = [array[None] for array in arrays], [ROW_AXIS, *kinds]

    # The kernel runs the longest axis of each of its kinds, and Python unrolls the others.
    sizes = list(map(max, arrays[0].shape, arrays[1].shape))
    by_size = sorted(range(len(kinds)), key=lambda axis: (kinds[axis], sizes[axis]))
    row_axis, inner_axis = (
        [i for i in by_size if kinds[i] == x][-1] for x in (ROW_AXIS, INNER_AXIS)
    )
    unrolled = [axis for axis in by_size if axis not in (row_axis, inner_axis)]
    arrays = [array.transpose(*unrolled, row_axis, inner_axis, -1) for array in arrays]
    for position in product(*(range(sizes[axis]) for axis in unrolled)):
        left, right, out, *extras = (_select_matrix(array, position) for array in arrays)
        pairs = zip(position, unrolled, strict=True)
        passes = [(index, sizes[axis]) for index, axis in pairs if kinds[axis] == INNER_AXIS]
        is_first = all(index == 0 for index, _ in passes)
        is_last = all(index == size - 1 for index, size in passes)
        emit_matmul(
            program,
            left[:, :, 0],
            right[0],
            out[:, 0],
            accumulate=bool(accumulate) or not is_first,
            epilogue=epilogue if is_last else None,
            epilogue_inputs=[extra[:, 0] for extra in extras] if is_last else (),
        )


def _select_matrix(array: np.ndarray, position: Sequence[int]) -> np.ndarray:
    return array[tuple(index % size for index, size in zip(position, array.shape, strict=False))]


def _merge_dims(arrays: list[np.ndarray], dim: int) -> list[np.ndarray] | None:
    """Merge `dim` with the previous one, if every array steps evenly along both or neither."""
    sizes = {array.shape[dim - 1 : dim + 1] for array in arrays} - {(1, 1)}
    merged = []
    for array in arrays:
        shape, strides = list(array.shape), list(array.strides)
        is_even = strides[dim - 1] == strides[dim] * shape[dim] or shape[dim - 1] == 1
        if len(sizes) > 1 or not is_even:
            return None
        shape[dim] *= shape[dim - 1]
        del shape[dim - 1], strides[dim - 1]
        merged.append(as_strided(array, shape, strides))
    return merged
