"""Tensor dimensions as products of axes, so that a reshape moves no data.

After `x.view(-1, width)`, the first dimension still consists of a batch axis and another axis.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from adaptnet.compiler.graph import AxisMap, Symbol


class Axis(NamedTuple):
    size: int
    target: AxisMap


Dimension = tuple[Axis, ...]  # outermost first; empty for a size of 1


def get_dimension_size(dimension: Dimension) -> int:
    return dimension[0].size if len(dimension) == 1 else math.prod(a.size for a in dimension)


def create_broadcast_dimension(size: int) -> Dimension:
    return (Axis(size, None),) if size != 1 else ()


def scale_step(target: AxisMap, factor: int) -> AxisMap:
    return target and (target[0], target[1] * factor)


def coalesce_axes(dimension: Dimension) -> Dimension:
    """Merge adjacent axes that together step evenly along one axis of the node."""
    merged: list[Axis] = []
    for axis in dimension:
        if merged and merged[-1].target == scale_step(axis.target, axis.size):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.target)
        else:
            merged.append(axis)
    return tuple(merged)


def get_strides(dimension: Dimension) -> set[int]:
    """Return the distances in the dimension at which each of its axes advances."""
    return {math.prod(axis.size for axis in dimension[i + 1 :]) for i in range(len(dimension))}


def split_axes(dimension: Dimension, strides: set[int]) -> Dimension:
    """Split the axes so that one advances at each of `strides`, which must divide one another."""
    result, start = [], 1
    for axis in reversed(dimension):
        stop = start * axis.size
        edges = [*sorted(stride for stride in strides if start <= stride < stop), stop]
        if len(edges) == 2:
            result.append(axis)
        else:
            for low, high in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                result.append(Axis(high // low, scale_step(axis.target, low // start)))
        start = stop
    return tuple(reversed(result))


def prefer_symbol(sizes: Sequence[int]) -> int:
    """Return one of these equal `sizes`: a symbol if there is one."""
    return next((size for size in sizes if type(size) is Symbol), sizes[0])


class AxisOverflowError(Exception):
    """A strided view crosses unevenly from the axis `args[0]` into the previous one."""


def locate_strided_view(
    sizes: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int
) -> tuple[tuple[Dimension, ...], tuple[int, ...]]:
    """Express a strided view of row-major memory that has axes of `sizes`, in those axes.

    Returns:
        The view's dimensions, and its offset along each axis.
    """
    axis_strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    offsets = [offset // stride % size for stride, size in zip(axis_strides, sizes, strict=True)]
    max_indices, dimensions = list(offsets), []
    for size, stride in zip(shape, strides, strict=True):
        if not stride:
            dimensions.append(create_broadcast_dimension(size))
            continue
        axes: list[Axis] = []
        while size > 1:
            index = next(i for i, axis_stride in enumerate(axis_strides) if axis_stride <= stride)
            step, remainder = divmod(stride, axis_strides[index])
            if remainder:
                raise AxisOverflowError(index + 1)
            count = size
            if max_indices[index] + step * (size - 1) >= sizes[index]:
                count, remainder = divmod(sizes[index], step)
                if remainder or count < 2 or size % count or max_indices[index] >= step:
                    raise AxisOverflowError(index)
            max_indices[index] += step * (count - 1)
            axes.insert(0, Axis(sizes[index] if count == sizes[index] else count, (index, step)))
            size, stride = size // count, stride * count
        dimensions.append(tuple(axes))
    return tuple(dimensions), tuple(offsets)
