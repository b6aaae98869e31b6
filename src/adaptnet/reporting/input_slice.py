"""A line or a plane through a model's inputs, with axes in the data's names and units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from adaptnet.data import Encoder, Input
from adaptnet.errors import UserError, get_choice

_MIN_RANGE_WIDTH = 1e-12  # in scaled units; a narrower range is only rounding error


@dataclass(frozen=True)
class InputSlice:
    """The slice coordinate `t` maps to the encoded input `origin + t @ directions`."""

    axis_names: list[str]
    origin: np.ndarray  # (features,)
    directions: np.ndarray  # (dimensions, features), orthonormal
    box: np.ndarray  # (dimensions, 2): the range of the training rows
    scale: np.ndarray  # (dimensions,): data units = t * scale + center
    center: np.ndarray
    columns: tuple[Input, ...] = ()  # the source column of each axis; empty for a PCA slice

    @property
    def is_affine(self) -> bool:
        """Whether the encoded inputs are affine in `t`. A date's cyclic features are not."""
        return not any(column.cycles for column in self.columns)

    def is_date_axis(self, axis: int) -> bool:
        return bool(self.columns) and self.columns[axis].kind == "date"

    @property
    def axis_limits(self) -> np.ndarray:
        """The box in data units."""
        return self.to_data_units(self.box.T).T

    def to_data_units(self, t: np.ndarray) -> np.ndarray:
        return t * self.scale + self.center

    def to_encoded_inputs(self, t: np.ndarray) -> np.ndarray:
        x = self.origin + t @ self.directions
        for axis, column in enumerate(self.columns):
            if column.cycles:
                column.expand_values(self.to_data_units(t)[:, axis], x[:, column.span])
                x[:, column.start] = t[:, axis]
        return x

    def project_rows(self, x: np.ndarray) -> np.ndarray:
        """Project encoded rows onto the axes, in data units."""
        return self.to_data_units((x - self.origin) @ self.directions.T)

    def get_padded_box(self, padding_fraction: float) -> np.ndarray:
        """Return the box with `padding_fraction` of its size added on every side."""
        return self.box + padding_fraction * np.diff(self.box) * [-1, 1]


def is_one_dimensional(column: Input) -> bool:
    """Return whether `column` is a number, a date or a category with two levels."""
    return column.kind != "category" or len(replace(column, flagged=False).feature_names) == 1


def create_full_input_slice(encoder: Encoder) -> InputSlice | None:
    """Return the slice along all inputs, or None unless they fit on one or two axes."""
    if len(encoder.inputs) > 2 or not all(map(is_one_dimensional, encoder.inputs)):
        return None
    return create_column_slice(encoder, [column.name for column in encoder.inputs])


def create_column_slice(encoder: Encoder, names: Sequence[str]) -> InputSlice:
    """Slice along `names`, with other numbers at their mean and categories at their mode."""
    columns_by_name = {column.name: column for column in encoder.inputs}
    columns = tuple(get_choice(columns_by_name, name, "inputs") for name in names)
    if len(columns) not in (1, 2) or not all(map(is_one_dimensional, columns)):
        raise UserError(f"inputs must name one or two number columns, got {list(names)}.")
    starts = [column.start for column in columns]
    origin = encoder.encode(np.array([[_get_mean_or_mode(column) for column in encoder.inputs]]))[0]
    origin[starts] = 0
    directions = np.zeros((len(starts), encoder.feature_count))
    directions[range(len(starts)), starts] = 1
    scale, center = encoder.scale[starts], encoder.center[starts]
    ranges = np.array([(0, 1) if c.kind == "category" else (c.low, c.high) for c in columns], float)
    box = _expand_degenerate_ranges((ranges - center[:, None]) / scale[:, None])
    names = [encoder.feature_names[start] for start in starts]
    return InputSlice(names, origin, directions, box, scale, center, columns)


def create_pca_slice(x: np.ndarray) -> InputSlice:
    """Return the plane of the first two principal components of the encoded rows `x`."""
    origin = x.mean(0, dtype=float)
    centered = x - origin
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, _, components = torch.svd_lowrank(torch.from_numpy(centered), min(8, *x.shape), niter=4)
    directions = components.numpy().T[:2]
    t = centered @ directions.T
    box = _expand_degenerate_ranges(np.stack([t.min(0), t.max(0)], 1))
    names = ["first principal component", "second principal component"]
    return InputSlice(names, origin, directions, box, np.ones(2), np.zeros(2))


def _get_mean_or_mode(column: Input) -> float:
    if column.kind != "category":
        return column.fill[0]
    has_dropped_level = len(column.one_hot_levels) < len(column.levels)
    return round(column.fill[0]) if has_dropped_level else int(np.argmax(column.fill))


def _expand_degenerate_ranges(box: np.ndarray) -> np.ndarray:
    """Widen the range of a column that is constant on the training rows."""
    return np.where(np.diff(box) <= _MIN_RANGE_WIDTH, box + np.array([-1.0, 1.0]), box)
