"""Batches of convex polygons, and vectorized splitting along lines."""

from dataclasses import dataclass

import numpy as np

from adaptnet.errors import UserError


class RegionLimitError(UserError):
    """The network has more regions than the limit allows."""


@dataclass(frozen=True)
class PolygonBatch:
    """Counter-clockwise polygons, each padded to one length by repeating its first vertex."""

    vertices: np.ndarray  # (polygons, max vertex count, 2)
    vertex_counts: np.ndarray  # (polygons,)

    @classmethod
    def create_square(cls) -> "PolygonBatch":
        return cls(np.array([[[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]]]), np.array([4]))

    @classmethod
    def concatenate(cls, batches: list["PolygonBatch"]) -> "PolygonBatch":
        slots = np.arange(max(batch.vertices.shape[1] for batch in batches))
        padded = [b.vertices[:, np.where(slots < b.vertices.shape[1], slots, 0)] for b in batches]
        return cls(np.concatenate(padded), np.concatenate([b.vertex_counts for b in batches]))

    def __len__(self) -> int:
        return len(self.vertex_counts)

    def __getitem__(self, index: np.ndarray | slice) -> "PolygonBatch":
        counts = self.vertex_counts[index]
        return PolygonBatch(self.vertices[index, : counts.max(initial=1)], counts)

    @property
    def vertex_mask(self) -> np.ndarray:
        """(polygons, max vertex count): False for padding."""
        return np.arange(self.vertices.shape[1]) < self.vertex_counts[:, None]

    def compute_centers(self) -> np.ndarray:
        """Return (polygons, 2): the mean of each polygon's vertices, an interior point."""
        return (self.vertices * self.vertex_mask[..., None]).sum(1) / self.vertex_counts[:, None]

    def compute_areas(self) -> np.ndarray:
        x, y = np.moveaxis(self.vertices - self.vertices[:, :1], 2, 0)
        return (x[:, :-1] * y[:, 1:] - x[:, 1:] * y[:, :-1]).sum(1) / 2


def split_polygons(
    polygons: PolygonBatch, lines: np.ndarray, tolerances: np.ndarray, max_polygon_count: int
) -> tuple[PolygonBatch, np.ndarray]:
    """Split each polygon along its lines. Return the pieces and each one's source polygon index.

    `lines` is (polygons, 3, lines) and holds a, b, c of ax + by + c = 0. A vertex where that sum
    is within `tolerances` (polygons, lines) of zero lies on the line, so a repeated line, or one
    that only touches a vertex, splits nothing.
    """
    values = polygons.vertices @ lines[:, :2] + lines[:, 2:]
    # A pending cut pairs a piece with a line that crosses it. The pairs stay sorted by piece, and
    # a half inherits only its parent's pairs, so the work is proportional to the piece count.
    piece, unit = np.nonzero((values.max(1) > tolerances) & (values.min(1) < -tolerances))
    line, tolerance = lines[piece, :, unit], tolerances[piece, unit]
    source = np.arange(len(polygons))
    finished, sources = [], []
    count = len(polygons)
    while True:
        pending = np.bincount(piece, minlength=len(polygons))
        crossed = pending > 0
        finished.append(polygons[~crossed])
        sources.append(source[~crossed])
        count += int(crossed.sum())
        if count > max_polygon_count:
            raise RegionLimitError
        if not crossed.any():
            return PolygonBatch.concatenate(finished), np.concatenate(sources)
        chosen = (pending.cumsum() - 1 - pending // 2)[crossed]
        polygons = _bisect_batch(polygons[crossed], line[chosen], tolerance[chosen])
        source = np.tile(source[crossed], 2)
        rest = np.delete(np.arange(len(piece)), chosen)
        first_half = (crossed.cumsum() - 1)[piece[rest]]
        piece, rest = np.concatenate([first_half, first_half + len(chosen)]), np.tile(rest, 2)
        sides = np.sign(_evaluate_lines(polygons.vertices[piece], line[rest], tolerance[rest]))
        crossing = (sides.max(1) > 0) & (sides.min(1) < 0)
        piece, line, tolerance = piece[crossing], line[rest[crossing]], tolerance[rest[crossing]]


def _evaluate_lines(vertices: np.ndarray, line: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    values = vertices[..., 0] * line[:, :1] + vertices[..., 1] * line[:, 1:2] + line[:, 2:]
    return np.where(np.abs(values) > tolerance[:, None], values, 0.0)


def _bisect_batch(polygons: PolygonBatch, line: np.ndarray, tolerance: np.ndarray) -> PolygonBatch:
    """Return the positive halves of all polygons, followed by the negative halves."""
    vertices = polygons.vertices
    values = _evaluate_lines(vertices, line, tolerance)
    next_values = np.roll(values, -1, 1)
    crossed = np.sign(values) * np.sign(next_values) < 0
    fraction = np.divide(values, values - next_values, out=np.zeros_like(values), where=crossed)
    crossings = vertices + fraction[..., None] * (np.roll(vertices, -1, 1) - vertices)
    # Interleave each vertex with the crossing on its outgoing edge.
    points = np.stack([vertices, crossings], 2).reshape(len(polygons), -1, 2)
    sides = [polygons.vertex_mask & (sign * values >= 0) for sign in (1, -1)]
    masks = [np.stack([side, crossed], 2) for side in sides]
    mask = np.concatenate(masks).reshape(2 * len(polygons), -1)
    counts = mask.sum(1)
    order = np.argsort(~mask, axis=1, kind="stable")[:, : counts.max()]
    order = np.where(np.arange(counts.max()) < counts[:, None], order, order[:, :1])
    return PolygonBatch(points[np.arange(len(mask))[:, None] % len(polygons), order], counts)
