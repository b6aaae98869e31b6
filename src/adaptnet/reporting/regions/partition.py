"""Divides a square into the activation regions of a piecewise-linear network, layer by layer.

Inside one region of the first k layers, every unit of layer k + 1 is an affine function of the
input, so its hinge is a straight line there. Cutting along those lines gives the next regions.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from adaptnet.errors import UserError
from adaptnet.reporting.regions.polygons import PolygonBatch, split_polygons

# A sum this small, relative to the size of its terms, is float64 rounding.
_RELATIVE_TOLERANCE = 1e-13
# Polygons times units in one batch: bounds the memory, and keeps a batch in the cache.
_MAX_BATCH_ELEMENTS = 2**16


class AffineLayer(NamedTuple):
    weight: np.ndarray  # (units, inputs)
    bias: np.ndarray  # (units,)
    negative_slope: float = 1.0  # of the following activation; 1 if there is none


def _uses_forward_of(module: nn.Module, *module_types: type[nn.Module]) -> bool:
    """Compare `forward` methods, since a subclass that overrides it may compute anything."""
    return any(type(module).forward is module_type.forward for module_type in module_types)


def _is_affine_batch_norm(module: Any) -> bool:
    """Return whether `module` is a BatchNorm that only scales and shifts, as in eval mode."""
    is_batch_norm = _uses_forward_of(module, nn.BatchNorm1d)
    return is_batch_norm and not module.training and module.affine and module.track_running_stats


def _to_float64(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def _fuse_batch_norm(layer: AffineLayer, norm: Any) -> AffineLayer:
    factor = _to_float64(norm.weight) / np.sqrt(_to_float64(norm.running_var) + norm.eps)
    bias = (layer.bias - _to_float64(norm.running_mean)) * factor + _to_float64(norm.bias)
    return AffineLayer(layer.weight * factor[:, None], bias)


def extract_affine_layers(network: nn.Module) -> list[AffineLayer]:
    """Convert `network` to float64 layers, of which all but the last have an activation."""
    layers: list[AffineLayer] = []
    module: Any
    for _, module in network.named_modules(remove_duplicate=False):  # Modules may be shared.
        if _uses_forward_of(module, nn.Sequential, nn.Dropout, nn.Identity):
            continue
        follows_affine = bool(layers) and layers[-1].negative_slope == 1
        if _uses_forward_of(module, nn.Linear):
            weight = _to_float64(module.weight)
            bias = np.zeros(len(weight)) if module.bias is None else _to_float64(module.bias)
            if follows_affine:
                previous = layers.pop()
                weight, bias = weight @ previous.weight, weight @ previous.bias + bias
            layers.append(AffineLayer(weight, bias))
        elif follows_affine and _is_affine_batch_norm(module):
            layers[-1] = _fuse_batch_norm(layers[-1], module)
        elif follows_affine and _uses_forward_of(module, nn.ReLU, nn.LeakyReLU):
            layers[-1] = layers[-1]._replace(negative_slope=getattr(module, "negative_slope", 0.0))
        else:
            raise UserError(
                "Exact regions need an nn.Sequential of Linear layers with ReLU or LeakyReLU "
                f"between them, but this network has {type(module).__name__}. Train one network "
                "with model.activation=relu or leaky_relu, model.norm=null or batch, and no fixed "
                "basis or residual blocks."
            )
    if not layers:
        raise UserError("Exact regions need a network with at least one Linear layer.")
    if not all(np.isfinite(weight).all() and np.isfinite(bias).all() for weight, bias, _ in layers):
        raise UserError("The network's weights are not finite. Train with a lower optimizer.lr.")
    if layers[-1].negative_slope != 1:
        width = len(layers[-1].bias)
        layers.append(AffineLayer(np.eye(width), np.zeros(width)))
    return layers


def partition_square(
    layers: list[AffineLayer], plane: np.ndarray, limit: int
) -> tuple[PolygonBatch, np.ndarray]:
    """Return the regions of [-1, 1]² and their affine output maps, (regions, 3, outputs).

    `plane` is (3, inputs): the point (u, v) maps to the input (u, v, 1) @ plane. Raises
    `RegionLimitError` above `limit` regions.
    """
    abs_weights = [np.abs(layer.weight).T for layer in layers]
    finished, outputs = [], []
    region_count = 1
    # Depth first, so that the maps of wide hidden layers exist for one batch at a time.
    stack = [(0, PolygonBatch.create_square(), plane[None], np.zeros(1, int))]
    while stack:
        depth, polygons, parent_maps, parent_indices = stack.pop()
        maps = parent_maps[parent_indices]  # (polygons, 3, units)
        if depth:
            center_values = (polygons.compute_centers()[:, None] @ maps[:, :2]) + maps[:, 2:]
            maps *= np.where(center_values > 0, 1.0, layers[depth - 1].negative_slope)
        weight, bias, _ = layers[depth]
        lines = (maps.reshape(-1, maps.shape[2]) @ weight.T).reshape(len(maps), 3, -1)
        lines[:, 2] += bias
        if depth == len(layers) - 1:
            finished.append(polygons)
            outputs.append(lines)
            continue
        tolerance = _RELATIVE_TOLERANCE * (np.abs(maps).sum(1) @ abs_weights[depth] + np.abs(bias))
        # Units that cancel leave rounding error, which the next layer would treat as a hinge.
        lines *= (np.abs(lines).sum(1) > tolerance)[:, None]
        region_count -= len(polygons)
        pieces, sources = split_polygons(polygons, lines, tolerance, limit - region_count)
        region_count += len(pieces)
        batch_size = max(1, _MAX_BATCH_ELEMENTS // max(layers[depth + 1].weight.shape))
        for start in range(0, len(pieces), batch_size):
            batch = slice(start, start + batch_size)
            stack.append((depth + 1, pieces[batch], lines, sources[batch]))
    return PolygonBatch.concatenate(finished), np.concatenate(outputs)
