"""The `Regions` result, and its construction from a partition of the square."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from adaptnet.reporting.regions.partition import AffineLayer, partition_square
from adaptnet.reporting.regions.polygons import PolygonBatch, RegionLimitError

MAX_REGIONS = 200_000
# Run time is proportional to regions times units, so a large network has a lower limit.
MAX_REGIONS_TIMES_UNITS = 100_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Regions:
    """The activation regions of a network on a line or in a plane.

    A point `t` of the box maps to the input `origin + t @ directions`. Inside region `i` the
    network's outputs are `slopes[i] @ t + offsets[i]`. On a line, regions run left to right.
    """

    box: np.ndarray  # (dimensions, 2)
    origin: np.ndarray  # (inputs,)
    directions: np.ndarray  # (dimensions, inputs)
    slopes: np.ndarray  # (count, outputs, dimensions)
    offsets: np.ndarray  # (count, outputs)
    centers: np.ndarray  # (count, dimensions): a point inside each region
    areas: np.ndarray  # (count,): lengths, on a line
    _polygon_batch: PolygonBatch
    _layers: list[AffineLayer]

    def __repr__(self) -> str:
        return f"Regions(count={self.count}, box={self.box.tolist()})"

    @property
    def count(self) -> int:
        return len(self.areas)

    @property
    def maximum(self) -> int | None:
        """Zaslavsky's bound on the count, for a network with one hidden layer."""
        if len(self._layers) != 2:
            return None
        return sum(math.comb(len(self._layers[0].bias), j) for j in range(len(self.box) + 1))

    @cached_property
    def polygons(self) -> list[np.ndarray]:
        """Each region's vertices: (vertices, 2) counter-clockwise, or (2, 1) on a line."""
        if len(self.box) == 1:
            ends = np.concatenate([self.box[0, :1], self.joints, self.box[0, 1:]])
            return list(np.stack([ends[:-1], ends[1:]], 1)[..., None])
        padded, counts = self._polygon_batch.vertices, self._polygon_batch.vertex_counts
        return [vertices[:count] for vertices, count in zip(padded, counts, strict=True)]

    @cached_property
    def joints(self) -> np.ndarray:
        """On a line, the points where regions meet, in ascending order. In a plane, empty."""
        return self._polygon_batch.vertices[1:, :, 0].min(1) if len(self.box) == 1 else np.empty(0)

    @cached_property
    def active(self) -> list[np.ndarray]:
        """For each hidden layer, (count, units): whether a unit is above zero in a region."""
        values, patterns = self.centers, []
        for depth, (weight, bias, negative_slope) in enumerate(self._layers[:-1]):
            if depth == 0:  # Express the first layer in the box's coordinates.
                weight, bias = weight @ self.directions.T, weight @ self.origin + bias
            values = values @ weight.T + bias
            patterns.append(values > 0)
            values = np.where(patterns[-1], values, negative_slope * values)
        return patterns


def compute_region_limit(layers: list[AffineLayer]) -> int:
    """Return the default maximum region count for a network."""
    return min(MAX_REGIONS, MAX_REGIONS_TIMES_UNITS // sum(len(layer.bias) for layer in layers))


def find_regions(
    layers: list[AffineLayer], box: np.ndarray, origin: np.ndarray, axes: np.ndarray, limit: int
) -> Regions:
    """Compute at most `limit` regions of the inputs `origin + t @ axes`, for `t` in `box`."""
    dimension_count = len(box)
    midpoint, half_size = box.mean(1), (box[:, 1] - box[:, 0]) / 2
    # A line is a plane in which the network ignores the second coordinate.
    plane = np.zeros((3, len(origin)))
    plane[:dimension_count], plane[2] = half_size[:, None] * axes, origin + midpoint @ axes
    try:
        polygons, maps = partition_square(layers, plane, limit)
    except RegionLimitError:
        raise RegionLimitError(
            f"The network has more than {limit:,} regions in this box. Give adaptnet.regions a "
            "smaller box or a larger limit."
        ) from None
    order = np.argsort(polygons.compute_centers()[:, 0], kind="stable")
    polygons, maps = polygons[order], maps[order]
    areas = polygons.compute_areas() * half_size.prod() / (2 if dimension_count == 1 else 1)
    polygons = PolygonBatch(polygons.vertices * half_size + midpoint, polygons.vertex_counts)
    slopes = maps[:, :dimension_count].transpose(0, 2, 1) / half_size
    offsets = maps[:, 2] - slopes @ midpoint
    centers = polygons.compute_centers()[:, :dimension_count]
    return Regions(box, origin, axes, slopes, offsets, centers, areas, polygons, layers)
