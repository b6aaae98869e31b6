import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn

from adaptnet.errors import UserError
from adaptnet.reporting.regions import regions
from adaptnet.reporting.regions.polygons import RegionLimitError

SQUARE = [[-2, 2], [-2, 2]]


def create_random_network(*widths, seed=0, activation=nn.ReLU):
    torch.manual_seed(seed)
    pairs = [(nn.Linear(a, b), activation()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*pairs))[:-1].double().requires_grad_(False)


def build_network(*layers):
    """Build a ReLU network. A layer is a list of units, and a unit is `[*weights, bias]`."""
    network = create_random_network(len(layers[0][0]) - 1, *map(len, layers), 1)
    for linear, units in zip(network[::2], layers, strict=False):
        units = torch.tensor(units, dtype=torch.float64)
        linear.weight[:], linear.bias[:] = units[:, :-1], units[:, -1]
    return network


def compute_polygon_area(polygon):
    x, y = polygon.T
    return (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def count_feasible_patterns(network, box):
    """Count the sign patterns whose linear inequalities are strictly feasible."""
    linears = [(m.weight.numpy(), m.bias.numpy()) for m in network[:-1:2]]
    count = 0
    for signs in itertools.product(
        *(itertools.product((1, -1), repeat=len(b)) for _, b in linears)
    ):
        maps, rows = np.eye(2, 3), []
        for (weight, bias), sign in zip(linears, map(np.array, signs), strict=True):
            maps = weight @ maps + np.outer(bias, [0, 0, 1])
            rows.extend(sign[:, None] * maps)
            maps = maps * (sign > 0)[:, None]
        rows = np.array(rows)
        sides = np.c_[-rows[:, :2], np.ones(len(rows))]
        count += -linprog([0, 0, -1], sides, rows[:, 2], bounds=[*box, (None, 1)]).fun > 1e-9
    return count


@pytest.mark.parametrize(
    ("units", "count"),
    [
        pytest.param([[1, 0, 0], [0, 1, 0], [1, 1, -1]], 7, id="general position"),
        pytest.param([[1, 0, -0.1], [0, 1, -0.2], [1, 1, -0.3]], 6, id="through one point"),
        pytest.param([[1, 1, 0.3], [1, 1, -0.3], [2, 2, 1]], 4, id="parallel"),
        pytest.param([[0.1, 0.7, 0.3], [0.3, 2.1, 0.9], [-0.1, -0.7, -0.3]], 2, id="duplicate"),
        pytest.param([[0, 0, 0], [0, 0, -1], [0, 0, 1], [1, 0, -9]], 1, id="dead"),
        pytest.param([[1, 0, -2], [1, 1, 4], [1, -1, 0]], 2, id="on the edge and the corners"),
    ],
)
def test_region_count_of_known_arrangements(units, count):
    assert regions(build_network(units), SQUARE).count == count


def test_repeated_or_cancelled_hinge_adds_no_region():
    first = [[0.1, 0.7, 0.3], [0.3, 2.1, 0.9]]
    assert regions(build_network(first, [[1, 0, 0], [3, -1, 0]], [[0, 1, 0]]), SQUARE).count == 2


@pytest.mark.parametrize(("inputs", "units"), [(1, 5), (1, 300), (2, 3), (2, 10), (2, 40)])
@pytest.mark.parametrize("seed", range(3))
def test_random_shallow_network_reaches_zaslavsky_bound(inputs, units, seed):
    result = regions(create_random_network(inputs, units, 1, seed=seed), [[-1e5, 1e5]] * inputs)
    expected = sum(math.comb(units, j) for j in range(inputs + 1))
    assert result.count == result.maximum == expected


@pytest.mark.parametrize("seed", range(3))
def test_deep_region_count_matches_linear_programming(seed):
    network = create_random_network(2, 4, 3, 1, seed=seed)
    box = [(-6, 5), (-4, 7)]
    assert regions(network, box).count == count_feasible_patterns(network, box)


def test_tent_map_doubles_joints_per_layer():
    network = build_network([[1, 0], [1, -0.5]], *[[[2, -4, 0], [2, -4, -0.5]]] * 9)
    np.testing.assert_allclose(
        regions(network, [0, 1]).joints, np.arange(1, 1024) / 1024, atol=1e-12
    )


@pytest.mark.parametrize("activation", [nn.ReLU, lambda: nn.LeakyReLU(0.2)])
@pytest.mark.parametrize("widths", [(2, 12, 3), (2, 16, 16, 16, 2), (2, 64, 64, 64, 1), (2, 1)])
def test_polygons_tile_box_and_match_network_outputs(widths, activation):
    network = create_random_network(*widths, activation=activation)
    result = regions(network, [[-3, 2], [-1, 3]])
    areas = np.array([compute_polygon_area(polygon) for polygon in result.polygons])
    assert areas.sum() == pytest.approx(20, rel=1e-10)
    assert (result.areas > 0).all()
    np.testing.assert_allclose(result.areas, areas, atol=1e-12)
    # An affine map that matches at the vertices and the center implies no hinge in the polygon.
    points = np.concatenate([*result.polygons, result.centers])
    region_indices = np.r_[
        np.repeat(range(result.count), [len(p) for p in result.polygons]), : result.count
    ]
    outputs = (
        np.einsum("nod,nd->no", result.slopes[region_indices], points)
        + result.offsets[region_indices]
    )
    np.testing.assert_allclose(outputs, network(torch.tensor(points)), atol=1e-10)
    if result.active:
        assert len({row.tobytes() for row in np.hstack(result.active)}) == result.count


def test_joints_and_active_units_on_line():
    result = regions(build_network([[2, -1], [-1, -0.25], [1, -5]]), [-1, 1])
    np.testing.assert_allclose(result.joints, [-0.25, 0.5])
    np.testing.assert_allclose(result.areas, [0.75, 0.75, 0.5])
    np.testing.assert_allclose(result.polygons[1], [[-0.25], [0.5]])
    assert result.active[0].tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("points", [2, 3])
def test_slice_through_high_dimensional_points(points):
    network = create_random_network(7, 20, 20, 3)
    rows = 3 * np.random.default_rng(0).normal(size=(points, 7))
    result = regions(network, through=rows)
    inputs = rows[0] + result.centers @ (rows[1:] - rows[0])
    outputs = np.einsum("nod,nd->no", result.slopes, result.centers) + result.offsets
    np.testing.assert_allclose(outputs, network(torch.tensor(inputs)), atol=1e-10)
    assert result.count > 10
    assert result.areas.sum() == pytest.approx(1)
    assert (
        regions(network, result.box, origin=rows[0], directions=rows[1:] - rows[0]).count
        == result.count
    )


def test_region_limit_is_exact():
    network = create_random_network(2, 12, 12, 1)
    count = regions(network, SQUARE).count
    assert regions(network, SQUARE, limit=count).count == count
    with pytest.raises(RegionLimitError, match=f"more than {count - 1}"):
        regions(network, SQUARE, limit=count - 1)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (create_random_network(2, 3, 1, activation=nn.Tanh), {}, "has Tanh"),
        (create_random_network(3, 3, 1), {}, "need a slice"),
        (create_random_network(3, 3, 1), {"through": np.ones((3, 3))}, "degenerate"),
        (create_random_network(3, 3, 1), {"inputs": "a"}, "no column names"),
        (create_random_network(2, 3, 1), {"box": [0, 1]}, "box must be 2 row"),
        (create_random_network(2, 3, 1), {"box": [[0, 1], [1, 0]]}, r"\[low, high\]"),
        (create_random_network(1, 3, 1), {"box": [0, np.inf]}, "finite"),
        (build_network([[np.nan, 0]]), {}, "not finite"),
    ],
)
def test_invalid_arguments_raise_user_error(network, options, message):
    with pytest.raises(UserError, match=message):
        regions(network, **options)


def test_shared_module_is_applied_twice():
    torch.manual_seed(0)
    tied, relu = nn.Linear(2, 2), nn.ReLU()
    network = nn.Sequential(tied, relu, tied, relu, nn.Linear(2, 1)).double()
    result = regions(network)
    outputs = np.einsum("nod,nd->no", result.slopes, result.centers) + result.offsets
    np.testing.assert_allclose(outputs, network(torch.tensor(result.centers)).detach())


def test_relu_subclass_with_custom_forward_is_rejected():
    class Squared(nn.ReLU):
        def forward(self, z):
            return super().forward(z) ** 2

    with pytest.raises(UserError, match="has Squared"):
        regions(nn.Sequential(nn.Linear(1, 2), Squared(), nn.Linear(2, 1)))
