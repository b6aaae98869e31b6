"""The exact linear regions of ReLU and leaky ReLU networks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from adaptnet.errors import UserError
from adaptnet.inference.model import Model
from adaptnet.reporting.input_slice import InputSlice, create_column_slice, create_full_input_slice
from adaptnet.reporting.regions.partition import extract_affine_layers
from adaptnet.reporting.regions.result import Regions, compute_region_limit, find_regions


def regions(
    model: Model | nn.Module,
    box: ArrayLike | None = None,
    *,
    inputs: str | Sequence[str] | None = None,
    through: ArrayLike | None = None,
    origin: ArrayLike | None = None,
    directions: ArrayLike | None = None,
    limit: int | None = None,
) -> Regions:
    """Compute the activation regions of a network on a line or in a plane.

    All coordinates are the encoded ones that `model.to_torch()` takes. With more than two inputs,
    exactly one of `inputs`, `through` and `directions` must select a slice.

    Args:
        model: A trained model or an `nn.Sequential`.
        box: A `[low, high]` pair per dimension. By default a model's training range, 0 to 1 with
            `through`, and otherwise -1 to 1.
        inputs: One or two of a model's columns. The others stay at their mean or mode.
        through: Two points for a line, or three for a plane. The first is at coordinate 0, and
            each other at 1 on its axis.
        origin: The input at coordinate 0. By default zero with `directions`.
        directions: One or two vectors that span the slice.
        limit: The region count above which `RegionLimitError` is raised.
    """
    layers = extract_affine_layers(model if isinstance(model, nn.Module) else model.to_torch())
    input_count = layers[0].weight.shape[1]
    if sum(argument is not None for argument in (inputs, through, directions)) > 1:
        raise UserError("Choose the slice with only one of inputs, through and directions.")
    start, default_box = np.zeros(input_count), np.array([-1.0, 1.0])
    if through is not None:
        points = _parse_matrix("through", through, (2, 3), input_count)
        start, axes, default_box = points[0], points[1:] - points[0], np.array([0.0, 1.0])
    elif directions is not None:
        axes = _parse_matrix("directions", directions, (1, 2), input_count)
    elif not isinstance(model, nn.Module) and (input_slice := _resolve_slice(model, inputs)):
        start, axes, default_box = input_slice.origin, input_slice.directions, input_slice.box
    elif inputs is not None:
        raise UserError(f"An nn.Module has no column names, got inputs={inputs!r}. Use directions.")
    elif input_count <= 2:
        axes = np.eye(input_count)
    else:
        raise UserError(
            f"The network has {input_count} inputs, so regions need a slice. Pass inputs=(two "
            "column names), through=(two or three encoded rows) or directions=(one or two vectors)."
        )
    if origin is not None:
        start = _parse_matrix("origin", origin, (1,), input_count)[0]
    if np.linalg.matrix_rank(axes) < len(axes):
        raise UserError("The slice is degenerate. Pass distinct, non-collinear points or inputs.")
    default_box = np.broadcast_to(default_box, (len(axes), 2))
    bounds = _parse_matrix("box", default_box if box is None else box, (len(axes),), 2)
    if (bounds[:, 0] >= bounds[:, 1]).any():
        raise UserError(f"Each pair of box must be [low, high], got {bounds.tolist()}.")
    limit = compute_region_limit(layers) if limit is None else limit
    return find_regions(layers, bounds, start, axes, limit)


def _resolve_slice(model: Model, inputs: str | Sequence[str] | None) -> InputSlice | None:
    if inputs is None:
        input_slice = create_full_input_slice(model.encoder)
    else:
        names = [inputs] if isinstance(inputs, str) else inputs
        input_slice = create_column_slice(model.encoder, names)
    if input_slice and not input_slice.is_affine:
        raise UserError(
            f"Regions need an affine slice, but {input_slice.axis_names} includes a date with "
            "seasonal features. Name other inputs, or pass through or directions."
        )
    return input_slice


def _parse_matrix(name: str, values: ArrayLike, heights: tuple[int, ...], width: int) -> np.ndarray:
    """Convert argument `name` to a finite matrix whose row count is one of `heights`."""
    rule = f"{name} must be {' or '.join(map(str, heights))} row(s) of {width} finite numbers"
    try:
        matrix = np.atleast_2d(np.asarray(values, dtype=np.float64)).copy()
    except (TypeError, ValueError):
        raise UserError(f"{rule}, got {values!r}.") from None
    if matrix.shape not in [(height, width) for height in heights] or not np.isfinite(matrix).all():
        raise UserError(f"{rule}, got {np.array2string(matrix, threshold=12)}.")
    return matrix
