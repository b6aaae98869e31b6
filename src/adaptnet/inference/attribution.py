"""Divides the change of a function between a reference row and each row among the columns.

Both methods are exact for a linear function, and give 0 to a column that the function ignores.

Shapes: N rows, D encoded features, C source columns, T explained scores, and M points for each row.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

# From (N, M, D) points to (N, M, T) scores, and in the second case also to (N, M, T, D) gradients.
ScoreFunction = Callable[[np.ndarray], np.ndarray]
GradientFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

MAX_COALITION_COUNT = 32  # evaluations for each row, unless one pair of orders needs more
_INITIAL_NODE_COUNT, _NODES_PER_REFINEMENT = 5, 2
_MIN_CURVATURE_FRACTION = 0.01  # of a segment's residual


def sum_by_column(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Sum (..., D) `values` over the features of each column, which begin at `starts`."""
    return values if len(starts) == values.shape[-1] else np.add.reduceat(values, starts, axis=-1)


@functools.lru_cache(maxsize=4)
def build_coalitions(column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (M, C) masks of columns, and the (M + 2, C) map from their scores to Shapley values.

    The map's first two rows are for the empty and the full coalition, which have no mask. With few
    columns, it averages every order. Otherwise it averages fixed random orders and their reverses,
    which is exact for interactions of up to two columns.
    """
    if 2**column_count <= MAX_COALITION_COUNT:
        orders = list(itertools.permutations(range(column_count)))
    else:
        generator = np.random.default_rng(0)
        pair_count = max(1, MAX_COALITION_COUNT // (2 * column_count - 2))
        orders = [tuple(generator.permutation(column_count)) for _ in range(pair_count)]
        orders += [order[::-1] for order in orders]
    indices = {frozenset[int](): 0, frozenset(range(column_count)): 1}
    weights = np.zeros((max(MAX_COALITION_COUNT, 2 * column_count) + 2, column_count))
    for order in orders:
        prefixes = (frozenset(order[:size]) for size in range(column_count + 1))
        path = [indices.setdefault(prefix, len(indices)) for prefix in prefixes]
        weights[path[1:], order] += 1 / len(orders)
        weights[path[:-1], order] -= 1 / len(orders)
    masks = np.zeros((len(indices), column_count), bool)
    for coalition, index in indices.items():
        masks[index, list(coalition)] = True
    return masks[2:], weights[: len(indices)]


def compute_shapley_values(
    compute_scores: ScoreFunction,
    x: np.ndarray,
    reference: np.ndarray,
    starts: np.ndarray,
    end_scores: np.ndarray,
) -> np.ndarray:
    """Return (N, T, C) baseline Shapley values.

    Args:
        compute_scores: The explained function.
        x, reference: The (N, D) rows and the (D,) reference row.
        starts: The index of each column's first feature.
        end_scores: The (N, 2, T) scores of the reference row and of each row.
    """
    masks, weights = build_coalitions(len(starts))
    masks = np.repeat(masks, np.diff(starts, append=x.shape[1]), axis=1)
    points = np.empty((x.shape[1], len(x), len(masks)))  # The last axis is long, for speed.
    points[:] = reference[:, None, None]
    np.copyto(points, x.T[:, :, None], where=masks.T.copy()[:, None])
    scores = np.hstack([end_scores, compute_scores(points.transpose(1, 2, 0))])
    return (scores - scores[:, :1]).swapaxes(1, 2) @ weights


def integrate_gradients(
    compute_gradients: GradientFunction,
    x: np.ndarray,
    reference: np.ndarray,
    starts: np.ndarray,
    end_scores: np.ndarray,
    node_count: int,
    dtype: type[np.floating],
) -> np.ndarray:
    """Return (N, T, C) integrated gradients, by the trapezoidal rule on `node_count` nodes.

    A segment's residual is its change in score less its integral. The segments with the largest
    residuals are bisected. Each remaining residual is divided among the columns in proportion to
    the change of their slopes, or else to their contributions. `dtype` is that of the points, and
    the other arguments are as in `compute_shapley_values`.
    """
    rows, delta = np.arange(len(x))[:, None], (x - reference)[:, None].astype(dtype)

    def evaluate_nodes(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = nodes[:, :, None].astype(dtype) * delta
        points += reference.astype(dtype)
        scores, gradients = compute_gradients(points)
        return scores, sum_by_column(gradients * delta[:, :, None], starts)

    nodes = np.tile(np.linspace(0, 1, min(node_count, _INITIAL_NODE_COUNT)), (len(x), 1))
    scores, slopes = evaluate_nodes(nodes)
    scores, ones = scores.astype(np.float64), np.ones(len(starts), dtype)

    def sum_columns(values: np.ndarray) -> np.ndarray:  # BLAS is faster on a short axis.
        return (values.reshape(-1, len(starts)) @ ones).reshape(values.shape[:-1])

    scores[:, [0, -1]] = end_scores
    slope_parts, totals = [slopes], sum_columns(slopes)
    while True:
        order = np.argsort(nodes, axis=1)
        widths, ordered = np.diff(nodes[rows, order])[:, :, None], totals[rows, order]
        integrals = widths * (ordered[:, 1:] + ordered[:, :-1]) / 2
        residuals = np.diff(scores[rows, order], axis=1) - integrals  # (N, M - 1, T)
        if nodes.shape[1] + _NODES_PER_REFINEMENT > node_count:
            break
        worst = np.argsort(np.abs(residuals).sum(axis=2))[:, -_NODES_PER_REFINEMENT:]
        midpoints = nodes[rows, order[rows, worst]] + widths[rows, worst, 0] / 2
        new_scores, new_slopes = evaluate_nodes(midpoints)
        slope_parts.append(new_slopes)
        nodes, scores = np.hstack([nodes, midpoints]), np.hstack([scores, new_scores])
        totals = np.hstack([totals, sum_columns(new_slopes)])

    if len(slope_parts) > 1:
        slopes = np.hstack(slope_parts)[rows, order]  # (N, M, T, C)
    padded = np.pad(widths, ((0, 0), (1, 1), (0, 0)))
    contributions = _sum_nodes((padded[:, 1:] + padded[:, :-1]) / 2, slopes)
    changes = np.abs(np.diff(slopes, axis=1))
    change_totals = sum_columns(changes)
    # Where the slopes hardly change, they do not tell which column caused a residual.
    is_curved = change_totals * widths > _MIN_CURVATURE_FRACTION * np.abs(residuals)
    factors = np.divide(residuals, change_totals, np.zeros_like(residuals), where=is_curved)
    contributions += _sum_nodes(factors, changes)
    shares = np.abs(contributions)
    if (is_flat := ~shares.any(axis=-1)).any():
        shares += is_flat[:, :, None] * sum_by_column(np.abs(delta), starts)
    remainder = end_scores[:, 1] - end_scores[:, 0] - contributions.sum(axis=-1)
    shares *= (remainder / shares.sum(axis=-1).clip(1e-200))[:, :, None]
    return contributions + shares


def _sum_nodes(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Reduce (N, M, T, C) `values` to (N, T, C) float64, with (N, M, T or 1) `weights`."""
    rows = weights.astype(values.dtype).swapaxes(1, 2)[:, :, None]
    return (rows @ values.swapaxes(1, 2))[:, :, 0].astype(np.float64)
